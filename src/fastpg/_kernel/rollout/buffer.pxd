"""PPO's rollout buffer: transitions in order of arrival, with each observation stored once in an `InputTable`.

A transition refers to the rows of its observation and its next observation. These indices link the steps of an episode,
so the update needs no fixed [time, lane] shape, and any number of episode slots can step in any order.
"""
from libc.stdint cimport int32_t, int64_t

from ..utils.byte_array cimport ByteArray
from ..utils.cancellation cimport Cancellation


cdef enum:
    NO_ROW = -1


ctypedef struct InputTable:
    ByteArray values  # float64: complete rows, or only the nonzero values in a sparse table
    ByteArray indices  # int32: the column of each value in a sparse table
    ByteArray row_ends  # int64: the number of values up to the end of each row in a sparse table
    Py_ssize_t width
    Py_ssize_t row_count
    bint is_sparse


ctypedef struct Transition:
    double reward
    double elapsed
    double log_probability  # ln π(action) under the behavior policy
    int64_t row  # the index of the observation in `observations`
    int64_t next_row  # NO_ROW if the episode has terminated
    int64_t policy_row  # the first of the policy's input rows
    int32_t policy_row_count  # 1, or the number of allowed candidates
    int32_t ends_episode


ctypedef struct Rollout:
    ByteArray transitions
    ByteArray actions  # float32 [transition, action_size]; with candidates, an index into the allowed ones
    ByteArray masks  # uint8 [transition, mask_size], up to the last transition that had a mask
    ByteArray latest_rows  # int64 per episode slot: the row of its current observation, or NO_ROW
    ByteArray scratch
    InputTable observations  # the critic's inputs
    InputTable features  # the policy's inputs, unless `shares_inputs`
    bint shares_inputs
    bint has_candidates
    Py_ssize_t action_size
    Py_ssize_t mask_size
    Py_ssize_t count  # the number of transitions
    Py_ssize_t target_count  # the rollout is full when `count` reaches this

    # NULL in a buffer that only collects transitions for another buffer.
    int (*update)(void* trainer, Cancellation*) noexcept nogil
    void* trainer


cdef inline Py_ssize_t get_row_start(const InputTable* table, Py_ssize_t row) noexcept nogil:
    """Return the offset of a row's first value. `row` may equal the number of rows."""
    if not table.is_sparse:
        return row * table.width
    return (<int64_t*>table.row_ends.data)[row - 1] if row else 0


cdef inline void clear_table(InputTable* table) noexcept nogil:
    table.values.size = table.indices.size = table.row_ends.size = table.row_count = 0


cdef inline void clear_rollout(Rollout* rollout) noexcept nogil:
    rollout.transitions.size = rollout.actions.size = rollout.masks.size = rollout.latest_rows.size = 0
    rollout.count = 0
    clear_table(&rollout.observations)
    clear_table(&rollout.features)
