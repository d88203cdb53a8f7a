"""Loop that runs one episode of a tabular environment from the cache, with its state and streams in registers."""

from ..envs.outcomes cimport (
    Table, get_observation_index, observe_table_state, prefetch_outcomes, sample_next_state, scale_table_draw,
)
from ..learners.learner cimport Learner
from ..math.random cimport Stream, next_uint64, sample_uniform
from ..rollout.step cimport Step, offset_step, set_reward
from ..simd.f64x4 cimport prefetch, splat, unlikely
from ..simd.width cimport Width
from ..utils.rows cimport Matrix
from .table_cache cimport get_cached_cdf, get_cached_probabilities, is_row_stale, refresh_row_noinline, sample_from_cdf


ctypedef struct TableEpisode:
    Stream env_stream
    Stream policy_stream
    Py_ssize_t state  # the bitwise complement of the state once the episode has terminated
    Step* step  # the next record to write
    Py_ssize_t stride  # bytes between consecutive records
    Py_ssize_t remaining_steps
    double gamma
    double total_reward
    bint is_latency_bound  # true if the CPU has no independent episode to overlap with this one


cdef inline bint is_simple_table(const Table* table) noexcept nogil:
    """Return whether `table` has no masks, reward noise or aliased states."""
    return table.observation_indices == NULL and table.reward_std == NULL and table.observations.base == NULL


cdef inline Table simplify_table(const Table* table) noexcept nogil:
    """Copy a simple table with literals in its unused fields, so that the compiler removes the branches on them."""
    cdef Table copy = table[0]
    copy.observation_indices = NULL
    copy.reward_std = NULL
    copy.observations = Matrix(NULL, 0)
    return copy


cdef inline void prefetch_state(
    const Table* table, const Learner* learner, Py_ssize_t state, Py_ssize_t index, Width width
) noexcept nogil:
    """Prefetch everything that a step in `state` and its update will read, so that the cache misses overlap."""
    cdef Py_ssize_t v
    for v in range(0, width.vector_count, 2):
        prefetch(get_cached_cdf(learner, index, width) + v)
    prefetch_outcomes(table, state, width.count)
    for v in range(0, width.vector_count + 1, 2):
        prefetch(learner.theta + index * width.count + min(4 * v, width.count - 1))
        prefetch(get_cached_probabilities(learner, index, width) + min(v, width.vector_count - 1))


cdef inline bint run_table_episode(
    TableEpisode* episode, const Table* table, const Learner* learner_copy, const Learner* learner, Width width
) noexcept nogil:
    """Step until the episode terminates or `remaining_steps` is 0. Return false if θ defines no valid distribution.

    `learner_copy` is a local copy of `learner`, which the compiler can keep in registers.
    """
    cdef Py_ssize_t index, action
    cdef double reward
    while episode.remaining_steps and episode.state >= 0:
        index = get_observation_index(table, episode.state)
        if unlikely(table.is_large):
            prefetch_state(table, learner_copy, episode.state, index, width)
        if is_row_stale(learner_copy, index, width) and not refresh_row_noinline(learner, index, width):
            return False
        action = sample_from_cdf(
            get_cached_cdf(learner_copy, index, width), splat(sample_uniform(episode.policy_stream)), width
        )
        observe_table_state(table, episode.state, episode.step)
        episode.state = sample_next_state(
            table, episode.state * width.count + action, action,
            scale_table_draw(table, next_uint64(episode.env_stream)),
            episode.env_stream, &reward, episode.is_latency_bound,
        )
        set_reward(episode.step, reward, episode.gamma)
        episode.step.action = action
        episode.total_reward += reward
        episode.step = offset_step(episode.step, episode.stride)
        episode.remaining_steps -= 1
    return True
