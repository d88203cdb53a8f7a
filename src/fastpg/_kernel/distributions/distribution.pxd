"""The distribution interface, which converts logits to actions and computes gradients with respect to the logits.

Outside the step records, an action is `action_size` doubles, and the actions of a batch are contiguous. A *sample* is
an action in the policy's units, before it is mapped to the environment's action space.
"""
from libc.math cimport fabs
from libc.stdint cimport int32_t

from ..rollout.step_batch cimport StepBatch
from ..utils.rows cimport Matrix


ctypedef struct ActionMap:
    # action = center + scale·sample, clipped to [low, high] and optionally rounded. Each array has one value per action
    # dimension.
    const double* center
    const double* scale
    const double* low
    const double* high
    # 0, or 1.5·2⁵², which rounds a value to an integer when added and subtracted. NULL if no dimension is rounded.
    const double* rounding_offsets


cdef struct Distribution

ctypedef void (*MakeNoise)(const Distribution*, double* uniforms, int count) noexcept nogil

cdef struct Distribution:
    # `evaluate` and `sample` write `batch.probabilities`, and return the bit set of lanes whose logits define no valid
    # distribution because they are NaN or infinite.
    unsigned (*evaluate)(const Distribution*, StepBatch*) noexcept nogil
    # Write samples to the step records and actions to `actions`. The k-th draw of a lane is uniforms[k * LANES + lane].
    # If `uniforms` is NULL, select the most probable action.
    unsigned (*sample)(const Distribution*, StepBatch*, const double* uniforms, double* actions) noexcept nogil
    # If not NULL, converts the uniforms of `count` lanes in place to the noise that `sample` expects.
    MakeNoise make_noise

    # These functions read `batch.probabilities`. `score` computes score_coefficient·∇ln π(action) +
    # entropy_coefficient·∇H, and `entropy_coefficients` may be NULL.
    void (*score)(
        const Distribution*, StepBatch*, const double* score_coefficients, const double* entropy_coefficients,
        Matrix out,
    ) noexcept nogil
    void (*fisher_diagonal)(const Distribution*, StepBatch*, Matrix out) noexcept nogil
    void (*log_probability)(const Distribution*, StepBatch*, double* out) noexcept nogil
    # An upper bound on each component of |∇ln π|; NULL if the bound is 1.
    void (*score_bound)(const Distribution*, StepBatch*, double* out) noexcept nogil

    # Copy samples to and from the step records.
    void (*write_samples)(const Distribution*, StepBatch*, const double* samples) noexcept nogil
    void (*read_samples)(const Distribution*, StepBatch*, double* samples) noexcept nogil

    # An optional replacement for the linear product and `evaluate`, set by a fast path that caches π while θ is frozen.
    unsigned (*look_up)(const Distribution*, StepBatch*) noexcept nogil
    void* context

    const ActionMap* action_map
    const int32_t* group_sizes  # logits per group for multi-discrete actions; otherwise NULL
    # For mixed actions, the index in an action of each group and then of each continuous component; otherwise NULL.
    const int32_t* component_indices
    int mean_count  # the last logits are this many Gaussian means, which a mask does not cover
    int group_count  # a mask must allow at least one action in each group
    int action_size
    int draw_count  # uniforms per action
    int logit_count  # logits per lane
    int sample_size  # values in the `sample` field of a step record; 0 for discrete actions
    int extra_parameter_count  # distribution parameters in addition to one per logit
    Py_ssize_t scratch_size  # doubles of scratch space per batch
    double* scratch

    # θ can end with an extra row of distribution parameters, such as ln σ, that no feature multiplies.
    int extra_row_count  # 0 or 1
    Py_ssize_t extra_row_offset  # the index in θ of the row's first value
    double extra_row_limit  # the maximum magnitude of a value in the row
    Py_ssize_t extra_gradient_offset  # doubles from a lane's logit gradient to its gradient for the extra row

    bint has_variable_candidates  # each step's `index` is its number of logits
    bint has_shared_theta  # all lanes of every batch use the same θ
    bint stores_probabilities  # `batch.probabilities` is read after sampling, so `sample` must write it


ctypedef void (*InitDistribution)(Distribution*) noexcept nogil


cdef inline size_t export_distribution(InitDistribution init_vtable) noexcept:
    """Return the address of `init_vtable`. The parameter type checks its signature at compile time."""
    return <size_t>init_vtable


cdef inline const double* as_noise(const Distribution* distribution, double* uniforms, int count) noexcept nogil:
    if distribution.make_noise != NULL:
        distribution.make_noise(distribution, uniforms, count)
    return uniforms


cdef inline Py_ssize_t get_mask_size(const Distribution* distribution) noexcept nogil:
    return distribution.logit_count - distribution.mean_count


cdef inline bint is_extra_row_valid(const Distribution* distribution, const double* theta) noexcept nogil:
    """Return whether every value in the extra row of `theta`, if any, is within ±`extra_row_limit`."""
    cdef Py_ssize_t k
    for k in range(distribution.extra_row_count * distribution.action_size):
        if not fabs(theta[distribution.extra_row_offset + k]) <= distribution.extra_row_limit:
            return False
    return True


cdef inline bint is_discrete(const Distribution* distribution) noexcept nogil:
    """Return whether an action is a single index, which the fast paths for discrete actions require."""
    return distribution.sample_size == 0
