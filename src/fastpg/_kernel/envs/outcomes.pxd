"""A finite MDP as a `Table` of outcomes. Each step samples an outcome with one word of the environment's stream."""
from libc.stdint cimport int32_t, uint32_t, uint64_t

from ..math.random cimport Stream, sample_normal, sample_uniform
from ..rollout.step cimport Step
from ..simd.f64x4 cimport prefetch, unlikely
from ..utils.rows cimport Matrix, get_matrix_row
from .alias cimport Outcome, scale_draw, select_outcome
from .environment cimport VectorEnv


cdef enum:
    MAX_PREFETCH_BYTES = 1024


ctypedef struct Table:
    const Outcome* outcomes  # [state, action, outcome]
    Py_ssize_t outcome_count  # outcomes per state-action pair
    uint32_t alias_mask
    const int32_t* initial_states
    const double* initial_cdf  # the cumulative probabilities of `initial_states`, or NULL if they are uniform
    Py_ssize_t initial_state_count
    const int32_t* observation_indices  # each state's discrete observation, or NULL if it equals the state
    Matrix observations  # each state's vector observation and mask, laid out for `Layout.by_reference`
    const double* reward_std  # the standard deviation of each action's reward, or NULL
    bint has_rare_aliases  # most draws do not select an alias
    bint is_large  # the outcomes exceed a core's private cache


cdef inline const Table* get_table(const VectorEnv* envs, int lane) noexcept nogil:
    return <const Table*>envs.environments[lane].context


cdef inline int32_t get_observation_index(const Table* table, int32_t state) noexcept nogil:
    return state if table.observation_indices == NULL else table.observation_indices[state]


cdef inline void observe_table_state(const Table* table, int32_t state, Step* step) noexcept nogil:
    step.index = get_observation_index(table, state)
    if table.observations.base != NULL:
        step.observation_ptr = <char*>get_matrix_row(table.observations, state)


cdef inline int32_t sample_initial_state(const Table* table, Stream stream) noexcept nogil:
    cdef Py_ssize_t low = 0
    cdef Py_ssize_t span = table.initial_state_count
    cdef Py_ssize_t half
    cdef double threshold = sample_uniform(stream) if span > 1 else 0
    if table.initial_cdf == NULL:
        low = min(<Py_ssize_t>(threshold * span), span - 1)
        span = 1
    while span > 1:
        half = span >> 1
        low += half & -<Py_ssize_t>(table.initial_cdf[low + half - 1] < threshold)
        span -= half
    return table.initial_states[low]


cdef inline uint64_t scale_table_draw(const Table* table, uint64_t word) noexcept nogil:
    return scale_draw(word >> 32, table.outcome_count, table.alias_mask)


cdef inline void prefetch_outcomes(const Table* table, Py_ssize_t state, Py_ssize_t action_count) noexcept nogil:
    """Prefetch the outcomes of all actions in `state`, or only the last cache line if they exceed the size limit."""
    cdef Py_ssize_t size = action_count * table.outcome_count * sizeof(Outcome)
    cdef Py_ssize_t offset
    cdef const char* start = <char*>table.outcomes + state * size
    if size <= MAX_PREFETCH_BYTES:
        for offset in range(0, size, 64):
            prefetch(start + offset)
    prefetch(start + size - 1)


cdef inline const Outcome* sample_outcome(
    const Table* table, Py_ssize_t row, uint64_t scaled_draw, bint is_latency_bound
) noexcept nogil:
    """Return an outcome of `row`, which is state·action_count + action.

    `is_latency_bound` means that the caller needs the result immediately, so a predictable branch is faster than
    branchless selection.
    """
    cdef const Outcome* outcomes = table.outcomes + row * table.outcome_count
    if table.outcome_count > 1:
        return select_outcome(outcomes, scaled_draw, table.alias_mask, is_latency_bound and table.has_rare_aliases)
    return outcomes


cdef inline double add_reward_noise(const Table* table, double reward, int action, double noise) noexcept nogil:
    return reward + table.reward_std[action] * noise


cdef inline int32_t sample_next_state(
    const Table* table, Py_ssize_t row, int action, uint64_t scaled_draw, Stream stream, double* reward,
    bint is_latency_bound,
) noexcept nogil:
    """Set `reward`, and return the next state, or its bitwise complement if the episode terminates."""
    cdef const Outcome* outcome = sample_outcome(table, row, scaled_draw, is_latency_bound)
    cdef int32_t next_state = outcome.next_state
    if unlikely(table.reward_std != NULL):
        reward[0] = add_reward_noise(table, outcome.reward, action, sample_normal(stream))
    else:
        reward[0] = outcome.reward
    return next_state
