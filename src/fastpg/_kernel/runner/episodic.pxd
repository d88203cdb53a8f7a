"""The native loop for algorithms that learn from complete episodes.

The lanes hold either the runs of a sweep or consecutive episodes of one run. A run always learns from episode k after
episode k − 1, whichever ends first, so results do not depend on the lane count or on pauses.
"""
from libc.stdint cimport INT64_MAX, int64_t

from ..learners.learner cimport OUT_OF_STEPS, RUNNING, TRUNCATED, Counters, Episode, update_theta_version
from ..learners.pending_steps cimport flush_pending
from ..rollout.step_batch cimport LANES, make_lane_set, pop_lowest_bit
from ..rollout.trajectory cimport free_trajectory, get_episode_step_limit
from ..simd.f64x4 cimport find_highest_bit, unlikely
from ..utils.status cimport ENDLESS, OK, is_isolated_failure
from .job cimport Job, PendingEpisode, Run
from .lane_metrics cimport add_metrics_to_curves, count_saved_totals, get_saved_totals, save_metric_totals
from .lanes cimport (
    advance_lanes, begin_episode, end_episode, get_episode_steps, get_episode_time, poll_if_due, release_lane,
)
from .metrics cimport add_window_sample, count_metric_episode
from .statistics cimport (
    Statistics, add_reward_to_curve, count_episode, count_reward, get_remaining_episodes, get_remaining_steps,
    has_budget,
)

cdef enum:
    MAX_SEQUENTIAL_EPISODES = 4  # a fast path may run episodes one at a time if an update needs at most this many
    MAX_RECORD_BYTES = 1 << 27  # memory for step records (128 MiB) at which the lane count is reduced
    SURPLUS_STEP_ALLOWANCE = 65536  # pending steps that never count as wasted
    LANE_REDUCTION_FACTOR = 8


cdef inline void discard_episodes(Job* job) noexcept nogil:
    """Discard all pending episodes. If needed, they are rerun from the same random streams."""
    cdef int i
    job.free_list = NULL
    job.envs.count = 0
    job.uncounted_steps = 0
    job.next_event_step = INT64_MAX
    for i in reversed(range(job.initialized_count)):
        job.episodes[i].next = job.free_list
        job.free_list = &job.episodes[i]
    for i in range(job.run_count):
        job.runs[i].oldest = NULL
        job.runs[i].pending_count = 0
    if job.on_resume != NULL:
        job.on_resume(job)


cdef inline bint should_reduce_lanes(const Job* job) noexcept nogil:
    """Return whether pending episodes use MAX_RECORD_BYTES, or exceed twice a single run's remaining step budget."""
    if job.run_count > 1:
        return job.max_lanes > 1 and job.allocated_bytes >= MAX_RECORD_BYTES
    return job.runs[0].pending_count > 1 and (
        job.allocated_bytes >= MAX_RECORD_BYTES
        or (job.uncounted_steps - SURPLUS_STEP_ALLOWANCE) // 2 > get_remaining_steps(job.runs[0].statistics)
    )


cdef inline void reduce_lanes(Job* job) noexcept nogil:
    """Free all step records, reduce `max_lanes`, and discard the pending episodes."""
    cdef int i
    for i in range(job.initialized_count):
        free_trajectory(&job.episodes[i].episode.steps)
    job.allocated_bytes = 0
    job.max_lanes = max(job.max_lanes // LANE_REDUCTION_FACTOR, 1)
    job.max_pending = job.max_lanes
    discard_episodes(job)


cdef inline bint is_evaluation(const Job* job) noexcept nogil:
    return job.workspace.algorithm.learn == NULL


cdef inline bint tracks_reward_curve(const Job* job, const Run* run) noexcept nogil:
    """Return whether an evaluation records a reward curve: if steps are timed, or no episode is certain to end."""
    if not (is_evaluation(job) and run.statistics.has_step_budget):
        return False
    return run.environment.is_timed or not (
        run.statistics.episode_count or 0 < run.environment.horizon <= get_remaining_steps(run.statistics)
    )


cdef inline int run_to_bin_end(Job* job) noexcept nogil:
    """Step the only active lane, at most to the end of the current reward bin, and add its rewards to that bin."""
    cdef PendingEpisode* pending = job.lanes[0]
    cdef Statistics* statistics = pending.run.statistics
    cdef double previous_reward = job.total_rewards[0]
    cdef double elapsed = get_episode_time(pending, get_episode_steps(job, 0))
    cdef int64_t steps_to_bin_end = statistics.rewards.bin_end - statistics.step_count - get_episode_steps(job, 0)
    if job.metrics != NULL:
        save_metric_totals(job, 0)
    cdef int status = advance_lanes(job, steps_to_bin_end if steps_to_bin_end > 0 else INT64_MAX)
    elapsed = get_episode_time(pending, get_episode_steps(job, 0)) - elapsed
    cdef int64_t position = statistics.step_count + get_episode_steps(job, 0)
    add_reward_to_curve(&statistics.rewards, job.total_rewards[0] - previous_reward, elapsed, position)
    if job.metrics != NULL:
        add_metrics_to_curves(job, elapsed, position)
    return status


cdef inline int64_t get_max_pending(const Job* job, const Run* run) noexcept nogil:
    """Return how many episodes `run` may have pending: the number that its current θ is expected to sample."""
    cdef int64_t max_pending = min(get_remaining_episodes(run.statistics), job.max_pending if job.run_count == 1 else 1)
    if not can_begin_episode(job, run):
        return 0
    if tracks_reward_curve(job, run):
        return 1
    if not job.workspace.learners.learning or max_pending == 1:
        return max_pending
    if job.workspace.algorithm.count_episodes_until_update == NULL:
        return 1
    cdef int64_t episodes_until_update = job.workspace.algorithm.count_episodes_until_update(
        &job.workspace, &run.learner, run.mean_length
    )
    return max(min(max_pending, episodes_until_update), 1)


cdef inline void set_step_limit(const Job* job, PendingEpisode* pending) noexcept nogil:
    """Set the episode's `step_limit` and `limit_reason` from the horizon and the remaining step budget."""
    cdef const Run* run = pending.run
    cdef int64_t allowed_steps = get_remaining_steps(run.statistics) + run.learner.counters.steps_to_replay
    pending.step_limit = run.environment.horizon
    pending.limit_reason = TRUNCATED
    if pending.step_limit == 0:
        pending.step_limit = get_episode_step_limit(job.workspace.layout.size)
        pending.limit_reason = ENDLESS
    if allowed_steps < pending.step_limit or (
        is_evaluation(job) and run.statistics.has_step_budget and not run.environment.horizon
    ):
        pending.step_limit = allowed_steps
        pending.limit_reason = OUT_OF_STEPS


cdef inline int begin_next_episode(Job* job, Run* run) noexcept nogil:
    """Begin the run's next episode in a free lane. Reuse the most recently freed records, which are still cached."""
    cdef PendingEpisode* pending = job.free_list
    if pending == NULL:
        pending = &job.episodes[job.initialized_count]
        job.initialized_count += 1
    job.free_list = pending.next
    pending.next = NULL
    pending.run = run
    set_step_limit(job, pending)
    if job.envs.count == 0:
        job.next_event_step = INT64_MAX
    job.envs.count += 1
    cdef int status = begin_episode(
        job, job.envs.count - 1, pending, run.learner.counters.episode_count + run.pending_count
    )
    if run.oldest == NULL:
        run.oldest = pending
    else:
        run.newest.next = pending
    run.newest = pending
    run.pending_count += 1
    return status


cdef inline int try_short_episodes(Job* job, Run* run) noexcept nogil:
    return OK if job.run_short_episodes == NULL or run.pending_count else job.run_short_episodes(job, run)


cdef inline bint can_begin_episode(const Job* job, const Run* run) noexcept nogil:
    return run.status == OK and has_budget(run.statistics) and not job.workspace.cancellation.is_past_deadline


cdef inline int fill_lanes(Job* job, unsigned* idle_runs) noexcept nogil:
    """Begin episodes for the runs in the bitmask `idle_runs`. A run stays idle if no lane is free."""
    cdef int status = OK
    cdef int64_t max_pending
    cdef Run* run
    while idle_runs[0] and job.envs.count < job.max_lanes:
        run = &job.runs[pop_lowest_bit(idle_runs)]
        status = status or try_short_episodes(job, run)
        max_pending = get_max_pending(job, run)
        while status == OK and run.pending_count < max_pending and job.envs.count < job.max_lanes:
            status = begin_next_episode(job, run)
    return status


cdef inline void add_step_count(const Job* job, Run* run, int64_t step_count) noexcept nogil:
    run.statistics.step_count += step_count
    run.learner.counters.step_count += step_count * job.workspace.learners.learning


cdef inline void end_evaluation(Job* job, PendingEpisode* pending) noexcept nogil:
    """Count the unfinished last episode of an evaluation, if it ends exactly at the step budget.

    An episode that exceeded the budget is discarded, to be rerun with a lower step limit.
    """
    cdef Run* run = pending.run
    if pending.length == get_remaining_steps(run.statistics):
        add_step_count(job, run, pending.length)
        count_reward(run.statistics, pending.total_reward, get_episode_time(pending, pending.length))
        if job.metrics != NULL:
            count_saved_totals(job, pending, get_episode_time(pending, pending.length))
        if job.record_episode != NULL:
            run.status = job.record_episode(job, &pending.episode)
    discard_episodes(job)


cdef inline bint accept_episode(Job* job, PendingEpisode* pending) noexcept nogil:
    """Record the episode and return True if it fits in the step budget.

    Otherwise charge the rest of the budget and return False. The next training call replays the episode.
    """
    cdef Run* run = pending.run
    cdef int64_t remaining_steps = get_remaining_steps(run.statistics)
    if unlikely(
        pending.episode.end_reason == OUT_OF_STEPS
        or pending.length - run.learner.counters.steps_to_replay > remaining_steps
    ):
        if is_evaluation(job):
            end_evaluation(job, pending)
            return False
        run.learner.counters.steps_to_replay += remaining_steps
        add_step_count(job, run, remaining_steps)
        if run.pending_count:
            discard_episodes(job)
        return False
    if job.record_episode != NULL and pending.episode.status == OK:
        pending.episode.status = job.record_episode(job, &pending.episode)
    return True


cdef inline PendingEpisode* pop_finished(Job* job, Run* run) noexcept nogil:
    """Remove and return the run's oldest pending episode if it has ended, and otherwise return NULL."""
    cdef PendingEpisode* pending = run.oldest
    if pending == NULL or pending.episode.end_reason == RUNNING:
        return NULL
    run.oldest = pending.next
    run.pending_count -= 1
    job.uncounted_steps -= pending.length
    pending.next = job.free_list
    job.free_list = pending  # safe, because no episode begins before this one has been learned from
    return pending


cdef inline int handle_run_error(Run* run, int status) noexcept nogil:
    """Stop `run` and return OK if `status` affects only that run. Return any other status unchanged."""
    if is_isolated_failure(status):
        run.status = status
        status = OK
    return status


cdef inline void count_episode_metrics(Job* job, const PendingEpisode* pending) noexcept nogil:
    cdef const double* totals = get_saved_totals(job, pending)
    cdef double elapsed = get_episode_time(pending, pending.length)
    count_metric_episode(job.metrics, totals, pending.length)
    count_saved_totals(job, pending, elapsed)
    add_window_sample(job.metrics, totals, pending.total_reward, pending.length, elapsed)


cdef inline int finalize_episode(Job* job, PendingEpisode* pending, int64_t previous_update_count) noexcept nogil:
    """Add the episode to the statistics, or handle its error. Discard the run's later episodes if θ was updated."""
    cdef Run* run = pending.run
    cdef Counters* counters = run.learner.counters
    cdef int status = pending.episode.status
    if status == OK:
        add_step_count(job, run, max(pending.length - counters.steps_to_replay, 0))
        count_episode(run.statistics, pending.total_reward, pending.length)
        count_reward(run.statistics, pending.total_reward, get_episode_time(pending, pending.length))
        if unlikely(job.metrics != NULL):
            count_episode_metrics(job, pending)
        counters.episode_count += 1
        counters.steps_to_replay = 0
        run.mean_length += 0.25 * (pending.length - run.mean_length)  # exponential moving average
    else:
        status = handle_run_error(run, status)
    update_theta_version(&run.learner, previous_update_count)
    if (
        run.pending_count
        and (counters.update_count != previous_update_count or run.status != OK or not has_budget(run.statistics))
    ):
        discard_episodes(job)
    return status


cdef inline int learn_from_oldest(Job* job, unsigned* runs) noexcept nogil:
    """Learn, in one call, from the oldest finished episode of each run in the bitmask `runs`.

    Runs with no further finished episode are removed from `runs`.
    """
    cdef Episode* episodes[LANES]
    cdef int64_t update_counts[LANES]
    cdef unsigned unvisited_runs = runs[0]
    cdef int count = 0
    cdef int status = OK
    cdef int i
    cdef PendingEpisode* pending
    cdef Run* run
    while unvisited_runs and status == OK:
        i = pop_lowest_bit(&unvisited_runs)
        run = &job.runs[i]
        pending = pop_finished(job, run)
        runs[0] ^= <unsigned>(pending == NULL or run.oldest == NULL) << i
        if pending == NULL or not accept_episode(job, pending):
            continue
        if unlikely(pending.episode.status != OK):
            status = finalize_episode(job, pending, run.learner.counters.update_count)
        else:
            episodes[count] = &pending.episode
            update_counts[count] = run.learner.counters.update_count
            count += 1
    if count and job.workspace.learners.learning:
        job.workspace.algorithm.learn(&job.workspace, episodes, count)
    for i in range(count):
        status = finalize_episode(job, <PendingEpisode*>episodes[i], update_counts[i]) or status
    return status


cdef inline int run_until_episodes_end(Job* job, unsigned* finished_runs) noexcept nogil:
    """Step the lanes until episodes end, and add their runs to the bitmask `finished_runs`.

    A sweep waits for two thirds of its lanes, so that their updates can be interleaved.
    """
    cdef int status = OK
    cdef int straggler_count = job.envs.count // 3 if job.run_count > 1 else job.envs.count - 1
    cdef int lane
    while status == OK and job.envs.count > straggler_count:
        if unlikely(should_reduce_lanes(job)):
            reduce_lanes(job)
            finished_runs[0] = make_lane_set(job.run_count)
            break
        status = (
            run_to_bin_end(job) if unlikely(tracks_reward_curve(job, &job.runs[0])) else advance_lanes(job, INT64_MAX)
        )
        while job.ended and status == OK:
            lane = find_highest_bit(job.ended)
            job.ended ^= 1U << lane
            finished_runs[0] |= 1U << (job.lanes[lane].run - job.runs)
            status = end_episode(job, lane)
            release_lane(job, lane)
        status = status or poll_if_due(job)
    return status


cdef inline int learn_from_episode(Job* job, PendingEpisode* pending) noexcept nogil:
    """Learn from a finished episode of a job with a single run, and add it to the statistics."""
    cdef Episode* episode = &pending.episode
    cdef int64_t update_count = job.runs[0].learner.counters.update_count
    if not accept_episode(job, pending):
        return OK
    if episode.status == OK and job.workspace.learners.learning:
        job.workspace.algorithm.learn(&job.workspace, &episode, 1)
    return finalize_episode(job, pending, update_count)


cdef inline int learn_from_finished(Job* job, unsigned runs) noexcept nogil:
    """Learn from the episodes of `runs` in order, up to the first unfinished one. Their records can then be reused."""
    cdef PendingEpisode* pending = pop_finished(job, &job.runs[0]) if job.run_count == 1 else NULL
    cdef int status = OK
    while pending != NULL:
        status = learn_from_episode(job, pending)
        pending = pop_finished(job, &job.runs[0]) if status == OK else NULL
    while status == OK and runs and job.run_count > 1:
        status = learn_from_oldest(job, &runs)
    flush_pending(&job.workspace)
    return status


cdef inline bint should_run_sequentially(const Job* job) noexcept nogil:
    """Return whether the job has a single run whose θ is updated too often to benefit from several lanes."""
    cdef const Run* run = &job.runs[0]
    if job.run_count > 1 or run.pending_count or not job.workspace.learners.learning:
        return False
    if job.workspace.algorithm.count_episodes_until_update == NULL:
        return True
    return job.prefers_sequential and (
        job.workspace.algorithm.count_episodes_until_update(&job.workspace, &run.learner, run.mean_length)
        <= MAX_SEQUENTIAL_EPISODES
    )


cdef inline int run_sequentially(Job* job) noexcept nogil:
    """Run one episode at a time while `should_run_sequentially` holds, without queue or lane management."""
    cdef Run* run = &job.runs[0]
    cdef PendingEpisode* pending = &job.episodes[0]
    cdef int status = OK
    job.envs.count = 1
    job.initialized_count = max(job.initialized_count, 1)
    job.is_sequential = True
    pending.run = run
    while status == OK and should_run_sequentially(job):
        status = try_short_episodes(job, run)
        if status != OK or not can_begin_episode(job, run):
            break
        set_step_limit(job, pending)
        job.next_event_step = INT64_MAX
        job.ended = 0
        status = begin_episode(job, 0, pending, run.learner.counters.episode_count)
        while status == OK and not job.ended:
            status = advance_lanes(job, INT64_MAX) or poll_if_due(job)
        status = status or end_episode(job, 0) or learn_from_episode(job, pending)
        flush_pending(&job.workspace)
    job.is_sequential = False
    discard_episodes(job)
    return status


cdef inline int run_episodes(Job* job) noexcept nogil:
    """Run and learn from episodes until the budgets are exhausted, the deadline passes or an error occurs."""
    cdef unsigned idle_runs = make_lane_set(job.run_count)
    cdef unsigned finished_runs
    cdef int status = OK
    discard_episodes(job)
    while status == OK:
        status = (run_sequentially(job) if should_run_sequentially(job) else OK) or fill_lanes(job, &idle_runs)
        if status != OK or job.envs.count == 0:
            break
        finished_runs = 0
        status = run_until_episodes_end(job, &finished_runs) or learn_from_finished(job, finished_runs)
        idle_runs |= finished_runs
        if unlikely(job.allocated_bytes >= MAX_RECORD_BYTES) and job.run_count > 1 and job.envs.count == 0:
            reduce_lanes(job)  # otherwise every run would retain the records of its longest episode
    return status
