"""The native loop for algorithms that learn from transitions.

Each lane holds an episode slot, whose episode may pause at any step. There is one slot per run of a sweep, or several
slots that share a single run. Shared slots step in a fixed round-robin order, regardless of each call's budget, so
pauses do not affect results.
"""
from libc.stdint cimport INT64_MAX, int64_t

from ..envs.environment cimport get_env_stream, get_state_field
from ..learners.learner cimport OUT_OF_STEPS, RUNNING, TRUNCATED
from ..math.random cimport Stream, copy_stream
from ..rollout.step_batch cimport LANES, pop_lowest_bit
from ..rollout.trajectory cimport MAX_EPISODE_STEPS
from ..utils.rows cimport get_matrix_row
from ..utils.status cimport ENDLESS, INTERRUPTED, OK
from .job cimport Job, PausedEpisode, PendingEpisode, Run
from .lane_metrics cimport get_saved_totals
from .lanes cimport (
    advance_lanes, begin_episode, end_episode, get_episode_steps, get_policy_stream, init_lane, poll_if_due,
)
from .metrics cimport count_metric_episode
from .statistics cimport count_episode, get_remaining_episodes, get_remaining_steps, has_budget


cdef inline int64_t count_allowed_steps(const Job* job, const Run* run) noexcept nogil:
    """Return how many steps `run` may take before its budget is exhausted or its rollout is full."""
    if run.status != OK or not has_budget(run.statistics):
        return 0
    if job.workspace.algorithm.count_steps_until_update == NULL or not job.workspace.learners.learning:
        return get_remaining_steps(run.statistics)
    cdef int64_t steps_until_update = job.workspace.algorithm.count_steps_until_update(&job.workspace, &run.learner)
    return max(min(get_remaining_steps(run.statistics), steps_until_update), 0)


cdef inline void pause_episode(Job* job, int lane) noexcept nogil:
    """Save the episode in `lane` to its slot's `PausedEpisode`."""
    cdef Py_ssize_t slot = job.transitions.slot_indices[lane]
    cdef Py_ssize_t i
    cdef PausedEpisode* paused = job.paused + slot
    cdef PendingEpisode* pending = job.lanes[lane]
    copy_stream(Stream(&paused.environment_stream[0], 1), get_env_stream(&job.envs, lane))
    copy_stream(Stream(&paused.policy_stream[0], 1), get_policy_stream(job, lane))
    paused.length = get_episode_steps(job, lane)
    paused.total_reward = job.total_rewards[lane]
    paused.table_state = job.envs.table_states[lane]
    pending.episode.steps.length = paused.length - pending.unrecorded_steps if job.stride else 0
    for i in range(job.envs.environments[lane].state_size):
        get_matrix_row(job.paused_states, slot)[i] = get_state_field(&job.envs, lane, i)[0]


cdef inline int resume_episode(Job* job, int lane, PendingEpisode* pending, PausedEpisode* paused) noexcept nogil:
    """Restore the episode `paused` into `lane`."""
    cdef Py_ssize_t i
    copy_stream(get_env_stream(&job.envs, lane), Stream(&paused.environment_stream[0], 1))
    copy_stream(get_policy_stream(job, lane), Stream(&paused.policy_stream[0], 1))
    job.envs.table_states[lane] = paused.table_state
    pending.unrecorded_steps = paused.length - pending.episode.steps.length
    for i in range(pending.run.environment.state_size):
        get_state_field(&job.envs, lane, i)[0] = get_matrix_row(job.paused_states, paused - job.paused)[i]
    cdef int64_t length = paused.length
    paused.length = 0  # so that the episode is discarded if it fails
    return init_lane(job, lane, pending, length, paused.total_reward)


cdef inline int assign_lane(Job* job, int lane, Py_ssize_t slot) noexcept nogil:
    """Resume the slot's paused episode in `lane`.

    Begin a new episode instead if none is paused, or if the learner has finished other episodes since the pause.
    """
    cdef PendingEpisode* pending = &job.episodes[slot]
    cdef PausedEpisode* paused = job.paused + slot
    cdef Run* run = &job.runs[slot // job.slots_per_run]
    cdef int64_t episode_index = run.learner.counters.episode_count
    if job.total_slot_count > 1:
        episode_index = paused.finished_count * job.total_slot_count + job.first_slot + slot
    pending.run = run
    pending.step_limit = run.environment.horizon
    pending.limit_reason = TRUNCATED
    if pending.step_limit == 0:  # under a step budget, the episode may be continuing
        pending.step_limit = INT64_MAX if run.statistics.has_step_budget else MAX_EPISODE_STEPS
        pending.limit_reason = ENDLESS
    job.transitions.learners[lane] = &run.learner
    job.transitions.slot_indices[lane] = slot
    job.transitions.elapsed[lane] = 1
    if paused.length and paused.episode_index == episode_index:
        pending.step_limit = max(pending.step_limit, paused.length + 1)
        return resume_episode(job, lane, pending, paused)
    paused.length = 0
    paused.episode_index = episode_index
    if job.workspace.algorithm.begin_episode != NULL:
        job.workspace.algorithm.begin_episode(&job.workspace, slot)
    return begin_episode(job, lane, pending, episode_index)


cdef inline int assign_lanes(Job* job) noexcept nogil:
    """Assign lanes to the runs that have steps remaining, or to as many of a single run's slots as may take a step."""
    cdef const Run* first_run = &job.runs[0]
    cdef int64_t next_slot = first_run.learner.counters.step_count % job.slots_per_run
    cdef int64_t max_lanes = job.max_lanes
    cdef int64_t i
    cdef int status = OK
    if job.slots_per_run > 1:
        max_lanes = min(max_lanes, count_allowed_steps(job, first_run), get_remaining_episodes(first_run.statistics))
    job.envs.count = 0
    job.next_event_step = INT64_MAX
    for i in range(job.run_count * job.slots_per_run):
        if status == OK and job.envs.count < max_lanes and count_allowed_steps(job, &job.runs[i // job.slots_per_run]):
            job.envs.count += 1
            status = assign_lane(job, job.envs.count - 1, (next_slot + i) % job.slots_per_run if next_slot else i)
    return status


cdef inline int64_t count_allowed_vector_steps(const Job* job) noexcept nogil:
    """Return how many vector steps the active lanes may take, given that each may end an episode in every lane."""
    cdef int64_t step_count = INT64_MAX
    cdef int64_t lanes_per_run = job.envs.count if job.slots_per_run > 1 else 1
    cdef const Run* run
    cdef int lane
    for lane in range(job.envs.count):
        if job.lanes[lane].episode.end_reason != RUNNING:
            return 0
    for lane in range(job.envs.count if lanes_per_run == 1 else 1):
        run = job.lanes[lane].run
        step_count = min(
            step_count, count_allowed_steps(job, run) if get_remaining_episodes(run.statistics) >= lanes_per_run else 0
        )
    return step_count if lanes_per_run == 1 else step_count // lanes_per_run


cdef inline int replace_episode(Job* job, int lane) noexcept nogil:
    """End the episode in `lane`, and begin its slot's next episode if the run has steps remaining."""
    cdef PendingEpisode* pending = job.lanes[lane]
    cdef Run* run = pending.run
    cdef int status = end_episode(job, lane)
    run.status = run.status or pending.episode.status
    if status != OK or pending.episode.status != OK:
        return status
    count_episode(run.statistics, pending.total_reward, pending.length)
    if job.metrics != NULL:
        count_metric_episode(job.metrics, get_saved_totals(job, pending), pending.length)
    run.learner.counters.episode_count += 1
    job.paused[job.transitions.slot_indices[lane]].finished_count += 1
    status = OK if job.record_episode == NULL else job.record_episode(job, &pending.episode)
    pending.episode.steps.length = 0
    return (
        status or (assign_lane(job, lane, job.transitions.slot_indices[lane]) if count_allowed_steps(job, run) else OK)
    )


cdef inline int run_assigned_lanes(Job* job) noexcept nogil:
    """Step the active lanes until one needs reassignment, and then pause their episodes.

    If only some of a run's slots have lanes, take a single vector step.
    """
    cdef bint is_partial = job.envs.count < job.slots_per_run
    cdef int64_t step_count = 1 if is_partial else count_allowed_vector_steps(job)
    cdef int64_t start_steps[LANES]
    cdef int status = OK
    cdef int i
    for i in range(job.run_count):
        start_steps[i] = job.runs[i].statistics.step_count
    while status == OK and step_count:
        status = advance_lanes(job, step_count)
        while status == OK and job.ended:
            status = replace_episode(job, pop_lowest_bit(&job.ended))
        status = status or poll_if_due(job)
        step_count = 0 if is_partial or job.workspace.cancellation.is_past_deadline else count_allowed_vector_steps(job)
    for i in range(job.run_count):
        job.runs[i].learner.counters.step_count += job.runs[i].statistics.step_count - start_steps[i]
    if status == OK or status == INTERRUPTED:
        for i in range(job.envs.count):
            if job.lanes[i].episode.end_reason == RUNNING:
                pause_episode(job, i)
    return status


cdef inline int record_unfinished(Job* job) noexcept nogil:
    """Pass the recorded steps of each paused episode to `job.record_episode`."""
    cdef int status = OK
    cdef int slot
    for slot in range(job.slots_per_run):
        if job.episodes[slot].episode.steps.length and job.paused[slot].length:
            job.episodes[slot].episode.end_reason = OUT_OF_STEPS
            status = status or job.record_episode(job, &job.episodes[slot].episode)
    return status


cdef inline int run_transitions(Job* job) noexcept nogil:
    """Run and learn from transitions until the budgets are exhausted, a rollout is full or the deadline passes."""
    if job.on_resume != NULL:
        job.on_resume(job)
    cdef int status = assign_lanes(job)
    while status == OK and job.envs.count:
        status = run_assigned_lanes(job)
        if job.workspace.cancellation.is_past_deadline:
            break
        status = status or assign_lanes(job)
    if job.on_pause != NULL:
        job.on_pause(job)
    if status == OK and job.record_episode != NULL and get_remaining_steps(job.runs[0].statistics) == 0:
        status = record_unfinished(job)
    return status
