"""A group of short episodes of a tabular environment, which run on the stack instead of in lanes."""
from libc.stdint cimport int32_t, int64_t, uint64_t

from ..envs.alias cimport Outcome, scale_draws
from ..envs.outcomes cimport (
    Table, add_reward_noise, get_observation_index, observe_table_state, sample_initial_state, sample_outcome,
    scale_table_draw,
)
from ..learners.learner cimport Learner
from ..math.random cimport (
    Stream, next_u64x4, next_uint64, sample_four_normals, sample_normal, sample_uniform, seed_four_streams, to_uniforms,
)
from ..rollout.step cimport Step, set_reward
from ..rollout.trajectory cimport Trajectory
from ..runner.job cimport Job, Run
from ..runner.lanes cimport POLICY_STREAM_OFFSET
from ..simd.f64x4 cimport splat, store, u64x4, unlikely
from ..simd.width cimport Width
from .table_cache cimport get_cached_cdf, is_row_stale, refresh_row_noinline, sample_from_cdf


cdef enum:
    GROUP_SIZE = 32
    # The length of the group's arrays. It has padding for a vector that starts at any episode, which also keeps the
    # records of one episode in different cache sets.
    GROUP_STRIDE = GROUP_SIZE + 4
    MAX_SHORT_LENGTH = 64


ctypedef struct EpisodeGroup:
    uint64_t env_streams[4 * GROUP_STRIDE]  # interleaved, so that four streams advance at once
    uint64_t policy_streams[4 * GROUP_STRIDE]
    int32_t states[GROUP_STRIDE]  # the bitwise complement of the state once the episode has terminated
    int32_t lengths[GROUP_STRIDE]
    double total_rewards[GROUP_STRIDE]
    Step steps[(MAX_SHORT_LENGTH + 1) * GROUP_STRIDE]  # [time, episode], with a row for the final observations
    Job* job
    Run* run
    int count
    int start  # the episodes from `start` to `end` have the same θ
    int end
    int max_length
    int64_t remaining_steps  # in the step budget
    int status  # of the latest call of `algorithm.learn`


ctypedef struct Variates:
    # The random numbers of each episode for one step.
    double uniforms[GROUP_STRIDE]  # for the action
    uint64_t words[GROUP_STRIDE]  # for the outcome, scaled for the alias table
    double noises[GROUP_STRIDE]  # for the reward


cdef inline Stream get_group_env_stream(EpisodeGroup* group, Py_ssize_t index) noexcept nogil:
    return Stream(&group.env_streams[index], GROUP_STRIDE)


cdef inline Stream get_group_policy_stream(EpisodeGroup* group, Py_ssize_t index) noexcept nogil:
    return Stream(&group.policy_streams[index], GROUP_STRIDE)


cdef inline Trajectory get_group_trajectory(EpisodeGroup* group, Py_ssize_t index) noexcept nogil:
    return Trajectory(<char*>&group.steps[index], NULL, GROUP_STRIDE * sizeof(Step), group.lengths[index], 0)


cdef inline const Table* get_group_table(const EpisodeGroup* group) noexcept nogil:
    return <const Table*>group.run.environment.context


cdef inline void reset_group(EpisodeGroup* group) noexcept nogil:
    """Seed the run's next `group.count` episodes as the lanes would, and sample their initial states."""
    cdef Table table = get_group_table(group)[0]
    cdef const uint64_t* key = group.run.learner.counters.key
    cdef int64_t first_episode = group.run.learner.counters.episode_count
    cdef Py_ssize_t count = group.count
    cdef Py_ssize_t i
    for i in range(0, count, 4):
        seed_four_streams(get_group_env_stream(group, i), key, first_episode + i)
        seed_four_streams(get_group_policy_stream(group, i), key, first_episode + i + POLICY_STREAM_OFFSET)
    for i in range(count):
        group.states[i] = sample_initial_state(&table, get_group_env_stream(group, i))
        group.total_rewards[i] = 0


cdef inline void draw_group_variates(
    EpisodeGroup* group, const Table* table, const int32_t* active, Py_ssize_t active_count, Variates* variates
) noexcept nogil:
    """Draw the variates that `table` needs for each active episode.

    Vectors also advance the streams of other episodes. They are used if those have ended, and are not too many.
    """
    cdef bint needs_words = table.outcome_count > 1 or table.reward_std != NULL
    cdef Py_ssize_t start = group.start
    cdef Py_ssize_t end = group.end
    cdef Py_ssize_t i, k
    if end == group.count and 3 * active_count > end - start:
        for i in range(start, end, 4):
            store(variates.uniforms + i, to_uniforms(next_u64x4(get_group_policy_stream(group, i))))
            if needs_words:
                (<u64x4*>(variates.words + i))[0] = scale_draws(
                    next_u64x4(get_group_env_stream(group, i)), table.outcome_count, table.alias_mask
                )
            if table.reward_std != NULL:
                store(variates.noises + i, sample_four_normals(get_group_env_stream(group, i)))
    else:
        for k in range(active_count):
            i = active[k]
            variates.uniforms[i] = sample_uniform(get_group_policy_stream(group, i))
            if needs_words:
                variates.words[i] = scale_table_draw(table, next_uint64(get_group_env_stream(group, i)))
            if table.reward_std != NULL:
                variates.noises[i] = sample_normal(get_group_env_stream(group, i))


cdef inline bint run_in_lockstep(EpisodeGroup* group, Table table, Width width) noexcept nogil:
    """Step the episodes from `group.start` to `group.end` together, until they terminate or reach `max_length`.

    Return false if θ defines no valid distribution. An ended episode leaves the list `active` without a branch.
    """
    cdef Learner learner = group.run.learner
    cdef double gamma = group.job.workspace.settings.gamma
    cdef int32_t active[GROUP_SIZE]
    cdef Py_ssize_t outcome_rows[GROUP_SIZE]
    cdef Variates variates
    cdef const Outcome* outcome
    cdef Step* steps = &group.steps[0]
    cdef Py_ssize_t active_count = group.end - group.start
    cdef Py_ssize_t i, k, state, index, action, previous_count
    cdef int length = 0
    cdef double reward
    for k in range(active_count):
        active[k] = group.start + k
    while active_count and length < group.max_length:
        length += 1
        draw_group_variates(group, &table, active, active_count, &variates)
        for k in range(active_count):
            i = active[k]
            state = group.states[i]
            index = get_observation_index(&table, state)
            if is_row_stale(&learner, index, width) and not refresh_row_noinline(&group.run.learner, index, width):
                return False
            action = sample_from_cdf(get_cached_cdf(&learner, index, width), splat(variates.uniforms[i]), width)
            observe_table_state(&table, state, steps + i)
            steps[i].action = action
            outcome_rows[k] = state * width.count + action
        previous_count = active_count
        active_count = 0
        for k in range(previous_count):
            i = active[k]
            outcome = sample_outcome(&table, outcome_rows[k], variates.words[i], False)
            state = outcome.next_state
            reward = outcome.reward
            if table.reward_std != NULL:
                reward = add_reward_noise(&table, reward, steps[i].action, variates.noises[i])
            group.states[i] = state
            set_reward(steps + i, reward, gamma)
            group.total_rewards[i] += reward
            group.lengths[i] = length
            active[active_count] = i
            active_count += state >= 0
        steps += GROUP_STRIDE
    return True


cdef inline bint charge_episode(EpisodeGroup* group, Py_ssize_t index) noexcept nogil:
    """Subtract an episode's steps from the budget, and return whether it reached its end within the budget."""
    group.remaining_steps -= group.lengths[index]
    if unlikely(group.remaining_steps < 0):
        return False
    return group.max_length == group.run.environment.horizon or group.states[index] < 0
