"""The observation wrappers of an environment, as a sequence of layers that transform its observation in place."""
from .environment cimport Environment


cdef enum:
    # Values of `Layer.kind`, in the order of `LayerKind` in the Python module `wrapper_backend`.
    STACK_FRAMES
    APPEND_TIME
    ENCODE_ONE_HOT
    ENCODE_INDEX


ctypedef struct Layer:
    int kind
    Py_ssize_t input_size
    # The number of frames to stack or of categories to encode, or the divisor of the time (0 for none).
    Py_ssize_t count
    const double* padding  # the frame before the first step, or NULL to repeat the initial observation
    Py_ssize_t state_offset  # of a stack's fields: the step count at its latest observation, and then its frames


ctypedef struct Wrapper:
    Environment base  # the environment without wrappers; its state is a prefix of the lane's state
    Layer* layers
    int layer_count
    Py_ssize_t state_offset  # the padded size of the base's state, and the index of the step count that follows it
    bint is_horizon_terminal  # whether the last step before the horizon terminates the episode
