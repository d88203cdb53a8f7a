"""Lane management for the native runner: beginning, advancing and ending episodes."""
from libc.math cimport fabs
from libc.stdint cimport INT64_MAX, int64_t, uint64_t

from ..envs.environment cimport Environment, copy_lane_state, get_env_stream, reset_lane
from ..learners.learner cimport OUT_OF_STEPS, RUNNING, TERMINATED, TRUNCATED, Episode
from ..learners.workspace cimport ACTING_BATCH
from ..math.elementary cimport power
from ..math.random cimport Stream, copy_stream, seed_stream
from ..rollout.step cimport Step, get_step_field, set_reward
from ..rollout.step_batch cimport LANES, StepBatch, pop_lowest_bit
from ..rollout.trajectory cimport Trajectory, get_step, reserve_trajectory
from ..simd.f64x4 cimport unlikely
from ..utils.cancellation cimport poll_cancellation
from ..utils.status cimport INTERRUPTED, OK
from .job cimport Job, PendingEpisode
from .lane_metrics cimport save_metric_totals


cdef extern from *:
    # Episode k has the environment stream k, and the policy stream k + POLICY_STREAM_OFFSET.
    const uint64_t POLICY_STREAM_OFFSET "(1ULL << 62)"

cdef enum:
    RUNNER_POLL_COST = 1 << 20  # approximate operations between polls for cancellation
    INITIAL_RECORD_COUNT = 64
    INITIAL_LARGE_RECORD_COUNT = 4
    LARGE_RECORD_BYTES = 256


cdef inline StepBatch* get_acting_batch(Job* job) noexcept nogil:
    return &job.workspace.batches[ACTING_BATCH]


cdef inline Stream get_policy_stream(Job* job, int lane) noexcept nogil:
    return Stream(&job.streams[lane], LANES)


cdef inline int64_t get_episode_steps(const Job* job, int lane) noexcept nogil:
    return job.step_count - job.lanes[lane].start_step


cdef inline int record_failure(Job* job, int lane, int status, int steps_ago) noexcept nogil:
    """Return `status`. If it is an error, store the lane's run, episode and step in `job.failure`."""
    if unlikely(status != OK):
        job.failure.run = job.lanes[lane].run - job.runs
        job.failure.episode = job.lanes[lane].ordinal
        job.failure.step = get_episode_steps(job, lane) - steps_ago
    return status


cdef inline int observe_lanes(Job* job, Step** steps, unsigned lanes) noexcept nogil:
    cdef int status = job.envs.environments[0].observe(&job.envs, steps, &job.workspace.layout, lanes)
    return record_failure(job, job.envs.failed_lane, status, 1)


cdef inline int step_lanes(Job* job) noexcept nogil:
    cdef int status = job.envs.environments[0].step(&job.envs, job.workspace.actions)
    return record_failure(job, job.envs.failed_lane, status, 0)


cdef inline void record_step_time(Job* job, int lane, Step* step) noexcept nogil:
    """Apply the elapsed time that a timed environment reported for `step`, as `act(elapsed=...)` does."""
    cdef double elapsed = job.envs.elapsed[lane]
    step.discount = power(job.workspace.settings.gamma, elapsed)
    job.transitions.elapsed[lane] = elapsed
    job.lanes[lane].total_time += elapsed
    if job.workspace.layout.elapsed:
        get_step_field(step, job.workspace.layout.elapsed)[0] = elapsed


cdef inline void record_single_step(Job* job, Step* step) noexcept nogil:
    """Record the reward of `step` when only lane 0 is active."""
    set_reward(step, job.envs.rewards[0], job.workspace.settings.gamma)
    job.total_rewards[0] += job.envs.rewards[0]
    if unlikely(job.envs.environments[0].is_timed):
        record_step_time(job, 0, step)


cdef inline double get_episode_time(const PendingEpisode* pending, int64_t step_count) noexcept nogil:
    return pending.total_time if unlikely(pending.run.environment.is_timed) else step_count


cdef inline void fail_lanes(Job* job, unsigned lanes, int status) noexcept nogil:
    """End the episodes of the lanes in the bitmask `lanes` with the error `status`."""
    job.ended |= lanes
    while unlikely(lanes):
        job.lanes[pop_lowest_bit(&lanes)].episode.status = status


cdef inline int extend_records(Job* job, int lane) noexcept nogil:
    """Grow the lane's trajectory if it is full, and schedule the lane's next event."""
    cdef PendingEpisode* pending = job.lanes[lane]
    cdef Trajectory* trajectory = &pending.episode.steps
    cdef int64_t episode_steps = get_episode_steps(job, lane)
    cdef int64_t old_capacity = trajectory.capacity
    cdef int64_t record_size = job.workspace.layout.size
    # Capped so that adding `job.step_count` cannot overflow.
    cdef int64_t remaining_steps = min(pending.step_limit - episode_steps, 1LL << 60)
    cdef int64_t min_capacity = INITIAL_LARGE_RECORD_COUNT if record_size > LARGE_RECORD_BYTES else INITIAL_RECORD_COUNT
    cdef int status
    trajectory.length = episode_steps - pending.unrecorded_steps if job.stride else 0
    if trajectory.length == old_capacity:
        status = reserve_trajectory(trajectory, max(2 * old_capacity, min_capacity) if job.stride else 1, record_size)
        if status != OK:
            return status
        job.allocated_bytes += (trajectory.capacity - old_capacity) * record_size
    get_acting_batch(job).steps[lane] = get_step(trajectory, trajectory.length)
    job.event_steps[lane] = (
        job.step_count
        + (min(remaining_steps, trajectory.capacity - trajectory.length) if job.stride else remaining_steps)
    )
    job.next_event_step = min(job.next_event_step, job.event_steps[lane])
    return OK


cdef inline int init_lane(
    Job* job, int lane, PendingEpisode* pending, int64_t length, double total_reward
) noexcept nogil:
    """Assign to `lane` an episode that has taken `length` steps. Its `run` and `step_limit` must be set."""
    job.lanes[lane] = pending
    job.envs.environments[lane] = pending.run.environment
    job.total_rewards[lane] = total_reward
    job.learners[lane] = pending.episode.learner = &pending.run.learner
    get_acting_batch(job).thetas[lane] = pending.run.learner.theta
    pending.start_step = job.step_count - length
    pending.episode.end_reason = RUNNING
    pending.episode.status = OK
    pending.ordinal = pending.run.statistics.episode_count + pending.run.pending_count
    pending.total_time = 0
    return extend_records(job, lane)


cdef inline int begin_episode(Job* job, int lane, PendingEpisode* pending, int64_t episode_index) noexcept nogil:
    """Seed the lane's random streams, assign `pending` to it, and reset its environment."""
    cdef const uint64_t* key = pending.run.learner.counters.key
    seed_stream(get_env_stream(&job.envs, lane), key, episode_index)
    seed_stream(get_policy_stream(job, lane), key, episode_index + POLICY_STREAM_OFFSET)
    pending.unrecorded_steps = 0
    return init_lane(job, lane, pending, 0, 0) or record_failure(job, lane, reset_lane(&job.envs, lane), 1)


cdef inline int end_episode(Job* job, int lane) noexcept nogil:
    """Close the episode in `lane`, which has terminated, failed or reached its step limit."""
    cdef PendingEpisode* pending = job.lanes[lane]
    cdef Episode* episode = &pending.episode
    cdef const Environment* environment = job.envs.environments[lane]
    pending.length = get_episode_steps(job, lane)
    pending.total_reward = job.total_rewards[lane]
    if unlikely(job.metrics != NULL):
        save_metric_totals(job, lane)
    episode.steps.length = pending.length - pending.unrecorded_steps if job.stride else 0
    episode.reward_bound = environment.reward_bound
    if environment.has_same_sign_rewards:
        episode.reward_bound = min(episode.reward_bound, fabs(pending.total_reward))
    episode.end_reason = TERMINATED if job.envs.terminated >> lane & 1 or episode.status else pending.limit_reason
    if episode.end_reason < 0:
        episode.status = episode.end_reason
    cdef bint needs_final_observation = episode.end_reason == TRUNCATED or (
        episode.end_reason == OUT_OF_STEPS and job.record_episode != NULL
    )
    return observe_lanes(job, get_acting_batch(job).steps, 1U << lane) if needs_final_observation else OK


cdef inline void release_lane(Job* job, int lane) noexcept nogil:
    """Deactivate `lane` by moving the last active lane into it, so that the active lanes stay contiguous."""
    cdef int last_lane = job.envs.count - 1
    job.envs.count = last_lane
    if job.on_release_lane != NULL:
        job.on_release_lane(job, lane, last_lane)
    if lane != last_lane:
        copy_lane_state(&job.envs, lane, last_lane)
        copy_stream(get_policy_stream(job, lane), get_policy_stream(job, last_lane))
        job.lanes[lane] = job.lanes[last_lane]
        job.total_rewards[lane] = job.total_rewards[last_lane]
        job.event_steps[lane] = job.event_steps[last_lane]
        job.learners[lane] = job.learners[last_lane]
        get_acting_batch(job).steps[lane] = get_acting_batch(job).steps[last_lane]
        get_acting_batch(job).thetas[lane] = get_acting_batch(job).thetas[last_lane]


cdef inline int handle_lane_events(Job* job) noexcept nogil:
    """End the lanes that have reached their step limit, and grow the trajectories that are full."""
    cdef int status = OK
    cdef int lane
    job.next_event_step = INT64_MAX
    for lane in range(job.envs.count):
        if job.event_steps[lane] > job.step_count:
            job.next_event_step = min(job.next_event_step, job.event_steps[lane])
        elif get_episode_steps(job, lane) >= job.lanes[lane].step_limit:
            job.ended |= 1U << lane
        elif not job.ended >> lane & 1:
            status = status or extend_records(job, lane)
    return status


cdef inline int advance_lanes(Job* job, int64_t max_steps) noexcept nogil:
    """Take up to `max_steps` vector steps. Stop early if an episode ends, a lane has an event or a poll is due."""
    cdef int64_t start_step = job.step_count
    cdef int64_t vector_step_cost = job.step_cost * job.envs.count
    cdef int64_t step_count = min(max_steps, job.next_event_step - start_step)
    if step_count > RUNNER_POLL_COST or step_count * vector_step_cost > RUNNER_POLL_COST:
        step_count = min(step_count, RUNNER_POLL_COST // vector_step_cost + 1)
    job.ended = job.envs.terminated = 0
    job.stop_step = start_step + step_count
    cdef int status = job.run_steps(job)
    job.ended |= job.envs.terminated
    job.uncounted_steps += (job.step_count - start_step) * job.envs.count
    job.cost_since_poll += (job.step_count - start_step) * vector_step_cost
    return status or (handle_lane_events(job) if job.step_count == job.next_event_step else OK)


cdef inline int poll_if_due(Job* job) noexcept nogil:
    """Poll for cancellation once per RUNNER_POLL_COST operations."""
    if not unlikely(job.cost_since_poll >= RUNNER_POLL_COST):
        return OK
    job.cost_since_poll = 0
    return INTERRUPTED if poll_cancellation(&job.workspace.cancellation) else OK


cdef inline bint should_continue(const Job* job) noexcept nogil:
    """Return whether `job.run_steps` should take another vector step."""
    return job.step_count < job.stop_step and not (job.ended | job.envs.terminated)
