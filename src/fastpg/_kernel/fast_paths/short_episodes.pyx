"""Fast path that runs short episodes in groups, because assigning a lane would cost more than the episode.

It applies to `Reinforce` and to batch algorithms wherever `cached_table` runs on a tabular environment, with no episode
recording or snapshots. An episode falls back to the lanes if it is long, exceeds the budget, or has an inlined update
that could fail. The lanes rerun it from the same random streams with the same arithmetic, so the results are
bit-identical.
"""

from libc.math cimport fabs
from libc.stdint cimport int64_t

from ..envs.environment cimport TABLE
from ..envs.outcomes cimport Table, observe_table_state
from ..learners.backward_pass cimport ReturnIterator, accumulate_return, advance_iterator, reset_iterator
from ..learners.batch_update cimport FROZEN_CRITIC
from ..learners.learner cimport TERMINATED, TRUNCATED, Counters, Episode, Learner, update_theta_version
from ..learners.pending_steps cimport flush_pending
from ..learners.per_step_update cimport is_pass_bounded
from ..learners.score_coefficients cimport (
    commit_running_mean, discount_coefficients, init_coefficients, init_iterator, needs_coefficients,
    skip_zero_coefficients,
)
from ..learners.settings cimport CRITIC, RUNNING_MEAN, Settings, compute_step_size
from ..learners.workspace cimport BATCH_REINFORCE, REINFORCE, UPDATE_POLL_COST, Workspace, get_array
from ..policy.critic cimport POLICY_FEATURES
from ..rollout.step cimport Step
from ..rollout.trajectory cimport get_step
from ..runner.episodic cimport can_begin_episode, handle_run_error
from ..runner.job cimport Job, Run, get_fast_path_address
from ..runner.lanes cimport poll_if_due
from ..runner.statistics cimport Statistics, count_episode, count_reward, get_remaining_episodes, get_remaining_steps
from ..simd.f64x4 cimport f64x4, unlikely
from ..simd.width cimport Width, dispatch_vector_count, dispatch_width
from ..utils.status cimport OK
from .episode_group cimport (
    GROUP_SIZE, GROUP_STRIDE, MAX_SHORT_LENGTH, EpisodeGroup, charge_episode, get_group_env_stream,
    get_group_policy_stream, get_group_table, get_group_trajectory, reset_group, run_in_lockstep,
)
from .table_cache cimport get_cached_probabilities, store_softmax
from .table_episode cimport TableEpisode, is_simple_table, run_table_episode, simplify_table
from .table_steps cimport ActionCounts, accumulate_coefficients, get_action_counts, update_theta_row


cdef enum:
    # The longest mean episode for which a group is faster than the lanes, in general and for a wide batch.
    MAX_MEAN_LENGTH = 6
    MAX_WIDE_MEAN_LENGTH = 16
    MIN_WIDE_BATCH = 16  # episodes in lockstep that hide each other's latency

cdef extern from *:
    const double MAX_SAFE_MAGNITUDE "1e100"  # below this, no product in an episode's update can overflow


cdef inline bint subtract_table_values(
    ReturnIterator iterator, const Settings* settings, const double* frozen_critic
) noexcept nogil:
    """Train the tabular critic and subtract the values in `frozen_critic` from the returns, as `subtract_values` does.

    Return false, with no side effects, unless all magnitudes are so small that the rest of the update cannot fail.
    """
    cdef double* critic = iterator.episode.learner.critic
    cdef double alpha = compute_step_size(settings.critic_alpha, iterator.episode.learner.counters.update_count)
    cdef double value
    cdef double magnitude = fabs(iterator.step_size) + fabs(iterator.entropy_coefficient)
    cdef ReturnIterator update_iterator = iterator
    cdef Step* step
    while iterator.remaining_steps:
        step = advance_iterator(&iterator)
        magnitude += fabs(step.reward) + fabs(critic[step.index])
    if not (magnitude < MAX_SAFE_MAGNITUDE and alpha <= 1):
        return False
    while update_iterator.remaining_steps:
        step = advance_iterator(&update_iterator)
        value = frozen_critic[step.index]
        critic[step.index] += alpha * (step.reward - critic[step.index])
        step.reward -= value
    return True


cdef inline bint prepare_coefficients(
    ReturnIterator* iterator, const Settings* settings, const double* frozen_critic
) noexcept nogil:
    """Do as `precompute_coefficients` does. Return false, with no side effects, if the update could fail."""
    init_coefficients(iterator, settings)
    if settings.baseline == CRITIC and unlikely(not subtract_table_values(iterator[0], settings, frozen_critic)):
        return False
    if settings.discount_gradient:
        discount_coefficients(iterator)
        reset_iterator(iterator, settings.is_forward)
    return iterator.episode.status == OK


cdef inline unsigned process_reinforce_group(void* operands, Width width) noexcept nogil:
    """Run each episode and update θ from it. Return how many were completed."""
    cdef EpisodeGroup* group = <EpisodeGroup*>operands
    # These are copies, so the compiler need not reload them after each store to θ.
    cdef Table table = get_group_table(group)[0]
    cdef Settings settings = group.job.workspace.settings
    cdef Learner learner = group.run.learner
    cdef TableEpisode table_episode
    cdef Episode episode
    cdef ReturnIterator iterator
    cdef f64x4 registers[2]
    cdef f64x4* row
    cdef const Step* step
    cdef int i
    for i in range(group.count):
        table_episode = TableEpisode(
            get_group_env_stream(group, i), get_group_policy_stream(group, i), group.states[i], &group.steps[i],
            GROUP_STRIDE * sizeof(Step), group.max_length, settings.gamma, 0, False,
        )
        if unlikely(not run_table_episode(&table_episode, &table, &learner, &group.run.learner, width)):
            return i
        group.states[i] = table_episode.state
        group.lengths[i] = group.max_length - table_episode.remaining_steps
        group.total_rewards[i] = table_episode.total_reward
        if unlikely(not charge_episode(group, i)):
            return i

        episode = Episode(get_group_trajectory(group, i), &learner, group.run.environment.reward_bound, 0, OK)
        init_iterator(&iterator, &episode, &settings, compute_step_size(settings.alpha, learner.counters.update_count))
        if needs_coefficients(&settings) and unlikely(not prepare_coefficients(&iterator, &settings, learner.critic)):
            return i
        if unlikely(not is_pass_bounded(&iterator)):
            return i
        skip_zero_coefficients(&iterator)
        while iterator.remaining_steps:
            step = accumulate_return(&iterator)
            row = &registers[0] if width.is_small else get_cached_probabilities(&learner, step.index, width)
            update_theta_row(row, &learner, step, &iterator, width)
            store_softmax(&learner, step.index, row, width)
        if settings.baseline == RUNNING_MEAN:
            commit_running_mean(&iterator)
        learner.counters.update_count += 1
        learner.counters.episode_count += 1
    return group.count


cdef inline int accumulate_episodes(EpisodeGroup* group, int end, bint has_coefficients) noexcept nogil:
    """Add the episodes from `group.start` to `end` to the batch, and return the index of the first that was not."""
    cdef const Workspace* workspace = &group.job.workspace
    cdef Learner* learner = &group.run.learner
    cdef ActionCounts counts = get_action_counts(workspace, learner)
    cdef const double* frozen_critic = get_array(workspace, learner, FROZEN_CRITIC)
    cdef Episode episode
    cdef ReturnIterator iterator
    cdef int i = group.start
    while i < end and charge_episode(group, i):
        episode = Episode(get_group_trajectory(group, i), learner, group.run.environment.reward_bound, 0, OK)
        init_iterator(&iterator, &episode, &workspace.settings, 1)
        if has_coefficients and unlikely(not prepare_coefficients(&iterator, &workspace.settings, frozen_critic)):
            break
        if not has_coefficients or workspace.settings.baseline != CRITIC:  # a critic needs every visited row
            skip_zero_coefficients(&iterator)
        accumulate_coefficients(counts, iterator)
        if has_coefficients and workspace.settings.baseline == RUNNING_MEAN:
            commit_running_mean(&iterator)
        i += 1
    learner.counters.has_uncentered_counts |= i > group.start
    learner.counters.batch_episode_count += i - group.start
    learner.counters.episode_count += i - group.start
    return i


cdef bint learn_by_vtable(EpisodeGroup* group, int index) noexcept nogil:
    """Pass an episode to `algorithm.learn`, set `group.status`, and return whether the episode was completed."""
    cdef Learner* learner = &group.run.learner
    cdef int64_t update_count = learner.counters.update_count
    cdef Episode episode = Episode(
        steps=get_group_trajectory(group, index),
        learner=learner,
        reward_bound=group.run.environment.reward_bound,
        end_reason=TERMINATED if group.states[index] < 0 else TRUNCATED,
        status=OK,
    )
    cdef Episode* episode_ptr = &episode
    if not charge_episode(group, index):
        return False
    observe_table_state(
        get_group_table(group), max(group.states[index], 0), get_step(&episode.steps, episode.steps.length)
    )
    group.job.workspace.algorithm.learn(&group.job.workspace, &episode_ptr, 1)
    update_theta_version(learner, update_count)
    group.status = episode.status
    learner.counters.episode_count += episode.status == OK
    return episode.status == OK


cdef inline unsigned run_lockstep_for_width(void* operands, Width width) noexcept nogil:
    cdef EpisodeGroup* group = <EpisodeGroup*>operands
    cdef const Table* table = get_group_table(group)
    if is_simple_table(table):
        return run_in_lockstep(group, simplify_table(table), width)
    return run_in_lockstep(group, table[0], width)


cdef int process_frozen_group(EpisodeGroup* group) noexcept nogil:
    """Run the episodes of each batch in lockstep, and then learn from them. Return how many were completed.

    `BatchReinforce` is inlined, except with masks and for the last episode of a batch, which updates θ. If another
    algorithm updates θ, the group ends, because its remaining episodes were sampled from the old θ.
    """
    cdef const Workspace* workspace = &group.job.workspace
    cdef const Counters* counters = group.run.learner.counters
    cdef bint is_batch_reinforce = workspace.algorithm.kind == BATCH_REINFORCE
    cdef int64_t batch_end = group.count
    cdef int64_t update_count
    cdef int i = 0
    cdef int inline_end
    while i < group.count:
        if is_batch_reinforce:
            batch_end = i + max(min(workspace.settings.batch - counters.batch_episode_count, GROUP_SIZE + 1), 1)
        group.start = i
        group.end = min(batch_end, group.count)
        if not dispatch_vector_count(run_lockstep_for_width, group, workspace.policy.column_count):
            return i
        if is_batch_reinforce and not workspace.layout.has_mask:
            inline_end = min(batch_end - 1, group.end)
            if needs_coefficients(&workspace.settings):
                i = accumulate_episodes(group, inline_end, True)
            else:
                i = accumulate_episodes(group, inline_end, False)
            if i < inline_end:
                return i
        update_count = counters.update_count
        while i < group.end:
            if not learn_by_vtable(group, i):
                return i
            i += 1
            if not is_batch_reinforce and counters.update_count != update_count:
                group.count = group.end = i
    return i


cdef inline void record_group_statistics(const EpisodeGroup* group, int count) noexcept nogil:
    """Add `count` episodes to the run's statistics, working on a local copy that stays in registers."""
    cdef Run* run = group.run
    cdef Statistics statistics = run.statistics[0]
    cdef int64_t initial_steps = statistics.step_count
    cdef int i
    statistics.returns.snapshots = NULL
    for i in range(count):
        statistics.step_count += group.lengths[i]
        count_episode(&statistics, group.total_rewards[i], group.lengths[i])
        count_reward(&statistics, group.total_rewards[i], group.lengths[i])
    cdef int64_t step_count = statistics.step_count - initial_steps
    run.statistics[0] = statistics
    run.learner.counters.step_count += step_count
    run.mean_length += count * (<double>step_count / max(count, 1) - run.mean_length) / GROUP_SIZE
    group.job.cost_since_poll += step_count * group.job.step_cost


cdef bint process_group(EpisodeGroup* group) noexcept nogil:
    """Run and learn from the run's next episodes. Return whether all of them were completed."""
    cdef Workspace* workspace = &group.job.workspace
    cdef int completed_count
    group.count = min(get_remaining_episodes(group.run.statistics), GROUP_SIZE)
    group.remaining_steps = get_remaining_steps(group.run.statistics)
    reset_group(group)
    if workspace.algorithm.kind == REINFORCE:
        completed_count = dispatch_width(process_reinforce_group, group, workspace.policy.column_count)
    else:
        completed_count = process_frozen_group(group)
    flush_pending(workspace)
    record_group_statistics(group, completed_count)
    return completed_count == group.count


cdef bint has_short_episodes(const Job* job, const Run* run) noexcept nogil:
    if job.workspace.algorithm.kind != BATCH_REINFORCE or job.workspace.settings.batch < MIN_WIDE_BATCH:
        return run.mean_length <= MAX_MEAN_LENGTH
    return run.mean_length <= MAX_WIDE_MEAN_LENGTH or 0 < run.environment.horizon <= MAX_SHORT_LENGTH


cdef int run_short_episodes(Job* job, Run* run) noexcept nogil:
    cdef int status = OK
    cdef EpisodeGroup group
    group.job = job
    group.run = run
    group.max_length = min(run.environment.horizon or MAX_SHORT_LENGTH, MAX_SHORT_LENGTH)
    group.status = OK
    while status == OK and has_short_episodes(job, run) and can_begin_episode(job, run):
        if run.learner.counters.steps_to_replay or not process_group(&group):
            break
        status = poll_if_due(job)
    return status or handle_run_error(run, group.status)


cdef int install_fast_path(Job* job) noexcept nogil:
    cdef const Workspace* workspace = &job.workspace
    cdef const Settings* settings = &workspace.settings
    cdef int i
    if job.runs[0].learner.cache == NULL or job.envs.environments[0].kind != TABLE or job.record_episode != NULL:
        return False
    if (
        workspace.algorithm.kind != REINFORCE and workspace.algorithm.count_episodes_until_update == NULL
        or not workspace.learners.learning
    ):
        return False
    if MAX_SHORT_LENGTH * workspace.step_cost >= UPDATE_POLL_COST:  # an update could need polling
        return False
    if settings.baseline == CRITIC and workspace.critic.input_kind != POLICY_FEATURES:
        return False
    for i in range(job.run_count):
        if job.runs[i].statistics.returns.snapshots:
            return False
    job.run_short_episodes = run_short_episodes
    return True


vtable_address = get_fast_path_address(install_fast_path)
