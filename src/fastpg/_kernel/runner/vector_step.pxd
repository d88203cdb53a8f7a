"""The vector step, in which all active lanes are observed, sample an action and step, with one call per stage."""
from libc.stdint cimport int64_t, uint64_t

from ..distributions.distribution cimport MakeNoise, as_noise
from ..learners.learner cimport TRUNCATED, Transitions
from ..learners.workspace cimport LEARNING_BATCH, NEXT_BATCH
from ..math.random cimport Stream, copy_stream, next_u64x4, sample_uniform, to_uniforms
from ..policy.critic cimport map_critic_features
from ..policy.policy cimport map_features, sample_policy
from ..rollout.step cimport Step, offset_step, set_reward
from ..rollout.step_batch cimport LANES, StepBatch, make_lane_set, pop_lowest_bit
from ..simd.f64x4 cimport load, store, unlikely
from ..utils.status cimport BAD_THETA, DIVERGED, OK
from .job cimport Job
from .lane_metrics cimport get_step_metrics, penalize_step
from .lanes cimport (
    fail_lanes, get_acting_batch, get_episode_steps, get_policy_stream, observe_lanes, record_step_time,
    should_continue, step_lanes,
)
from .metrics cimport count_metric_step
from .statistics cimport count_step, count_steps


cdef enum:
    NOISE_BUFFER_STEPS = 16  # a power of two
    INITIAL_NOISE_STEPS = 4  # the first draw is shorter, because the episode may be short


cdef inline const double* draw_uniforms(Job* job) noexcept nogil:
    """Draw the noise for one action from each lane's policy stream, or return NULL if the policy is greedy."""
    cdef double* row = job.workspace.uniforms
    cdef int lane
    if unlikely(job.workspace.learners.greedy):
        return NULL
    for _ in range(job.workspace.policy.distribution.draw_count):
        if job.envs.count == 1:
            row[0] = sample_uniform(get_policy_stream(job, 0))
        else:
            for lane in range(0, job.envs.count, 4):
                store(row + lane, to_uniforms(next_u64x4(get_policy_stream(job, lane))))
        row += LANES
    return as_noise(&job.workspace.policy.distribution, job.workspace.uniforms, job.envs.count)


cdef inline const double* get_buffered_noise(Job* job, MakeNoise make_noise) noexcept nogil:
    """Return the noise for the current step of a sequential episode, refilling the buffer when it is exhausted.

    The buffer's lanes hold consecutive steps, so that the noise transform is vectorized over time.
    """
    cdef int64_t t = get_episode_steps(job, 0)
    cdef int64_t position = t & (NOISE_BUFFER_STEPS - 1)
    cdef double* rows = job.workspace.uniforms + position
    cdef int step_count = INITIAL_NOISE_STEPS if t == 0 else NOISE_BUFFER_STEPS - position
    if unlikely(position == 0 or t == INITIAL_NOISE_STEPS):
        draw_step_uniforms(job, rows, step_count)
        make_noise(&job.workspace.policy.distribution, rows, step_count)
    return rows


cdef inline void draw_step_uniforms(Job* job, double* rows, int step_count) noexcept nogil:
    """Draw the uniform variates for `step_count` consecutive steps from the policy stream of lane 0."""
    cdef uint64_t words[4]
    cdef Stream stream = Stream(&words[0], 1)
    cdef int k, step
    copy_stream(stream, get_policy_stream(job, 0))
    for step in range(step_count):
        rows[step] = sample_uniform(stream)
        for k in range(1, job.workspace.policy.distribution.draw_count):
            rows[k * LANES + step] = sample_uniform(stream)
    copy_stream(get_policy_stream(job, 0), stream)


cdef inline int take_step(Job* job, StepBatch* batch, Step** next_steps, Py_ssize_t stride) noexcept nogil:
    """Sample actions from the features in `batch`, and pass them to `step_and_record`."""
    cdef MakeNoise make_noise = job.workspace.policy.distribution.make_noise
    cdef const double* noise = (
        get_buffered_noise(job, make_noise) if job.is_sequential and make_noise else draw_uniforms(job)
    )
    fail_lanes(job, sample_policy(&job.workspace.policy, batch, noise, job.workspace.actions), BAD_THETA)
    return step_and_record(job, batch, next_steps, stride)


cdef inline int step_and_record(Job* job, StepBatch* batch, Step** next_steps, Py_ssize_t stride) noexcept nogil:
    """Step the environments, record the rewards, and point `next_steps` at the records `stride` bytes ahead."""
    cdef int status = step_lanes(job)
    cdef Py_ssize_t lane_count = batch.count
    cdef Py_ssize_t lane
    cdef double gamma = job.workspace.settings.gamma
    cdef bint is_timed = job.envs.environments[0].is_timed and status == OK
    cdef Step* step
    if lane_count > 3:
        for lane in range(0, lane_count, 4):
            store(job.total_rewards + lane, load(job.total_rewards + lane) + load(job.envs.rewards + lane))
    else:  # a vector load directly after so few scalar stores would stall store forwarding
        for lane in range(lane_count):
            job.total_rewards[lane] += job.envs.rewards[lane]
    for lane in range(lane_count):
        step = batch.steps[lane]
        set_reward(step, job.envs.rewards[lane], gamma)
        next_steps[lane] = offset_step(step, stride)
    if unlikely(is_timed):
        for lane in range(lane_count):
            record_step_time(job, lane, offset_step(next_steps[lane], -stride))
    if unlikely(job.metrics != NULL):
        for lane in range(lane_count):
            penalize_step(job, lane, offset_step(next_steps[lane], -stride))
    job.step_count += 1
    return status


cdef inline int run_episodic_steps(Job* job) noexcept nogil:
    """Take vector steps for an algorithm that learns from complete episodes, or for an evaluation."""
    cdef StepBatch* batch = get_acting_batch(job)
    cdef int status = OK
    batch.count = job.envs.count
    while status == OK and should_continue(job):
        status = observe_lanes(job, batch.steps, make_lane_set(batch.count))
        if status == OK:
            map_features(&job.workspace.policy, batch)
            status = take_step(job, batch, batch.steps, job.stride)
    return status


cdef inline int observe_batch(Job* job, StepBatch* batch, const StepBatch* previous) noexcept nogil:
    """Observe the lanes of `batch`, and compute their features. A terminated lane repeats its step from `previous`."""
    cdef unsigned terminated = job.envs.terminated
    cdef int status = observe_lanes(job, batch.steps, make_lane_set(batch.count) & ~terminated)
    cdef int lane
    while unlikely(terminated):
        lane = pop_lowest_bit(&terminated)
        batch.steps[lane] = previous.steps[lane]
    if status == OK:
        map_features(&job.workspace.policy, batch)
        map_critic_features(&job.workspace.critic, &job.workspace.policy, batch)
    return status


cdef inline void learn_from_vector_step(Job* job, StepBatch* current, StepBatch* next_batch) noexcept nogil:
    """Pass the latest transitions to the online algorithm, and fail the lanes that it rejects as DIVERGED."""
    cdef Transitions* transitions = &job.transitions
    cdef int lane
    transitions.current = current
    transitions.next = next_batch
    transitions.terminated = job.envs.terminated
    transitions.truncated = 0
    transitions.failed = job.ended
    if unlikely(job.step_count == job.next_event_step):
        for lane in range(current.count):
            if get_episode_steps(job, lane) == job.lanes[lane].step_limit and job.lanes[lane].limit_reason == TRUNCATED:
                transitions.truncated |= 1U << lane & ~job.envs.terminated
    job.workspace.algorithm.learn_online(&job.workspace, transitions)
    fail_lanes(job, transitions.failed & ~job.ended, DIVERGED)


cdef inline void count_vector_step(Job* job, int lane_count) noexcept nogil:
    """Add the latest step of each lane that has not failed to its run's statistics."""
    cdef double* elapsed_times = job.transitions.elapsed
    cdef int lane
    if unlikely(job.metrics != NULL):
        for lane in range(lane_count):
            if not job.ended >> lane & 1:
                count_metric_step(job.metrics, get_step_metrics(job, lane), job.envs.rewards[lane], elapsed_times[lane])
    if job.slots_per_run > 1 and not job.ended:
        if count_steps(job.runs[0].statistics, job.envs.rewards, elapsed_times, lane_count):
            return
    for lane in range(lane_count):
        if not unlikely(job.ended >> lane & 1):
            count_step(job.lanes[lane].run.statistics, job.envs.rewards[lane], elapsed_times[lane])


cdef inline int run_online_steps(Job* job) noexcept nogil:
    """Take vector steps for an algorithm that learns from each transition.

    The current and next step batches swap roles, so that the features of each observation are computed once.
    """
    cdef StepBatch* current = &job.workspace.batches[LEARNING_BATCH]
    cdef StepBatch* next_batch = &job.workspace.batches[NEXT_BATCH]
    cdef Py_ssize_t stride = job.workspace.layout.size
    cdef int64_t start_step = job.step_count
    cdef int lane_count = job.envs.count
    cdef int lane
    current.count = next_batch.count = lane_count
    for lane in range(lane_count):
        current.steps[lane] = get_acting_batch(job).steps[lane]
        current.thetas[lane] = next_batch.thetas[lane] = get_acting_batch(job).thetas[lane]
    cdef int status = observe_batch(job, current, current)
    while status == OK and should_continue(job):
        status = take_step(job, current, next_batch.steps, stride) or observe_batch(job, next_batch, current)
        if unlikely(status != OK):
            break
        if job.workspace.learners.learning:
            learn_from_vector_step(job, current, next_batch)
        count_vector_step(job, lane_count)
        current, next_batch = next_batch, current
        stride = job.stride or -stride  # if steps are not stored, two records alternate
    for lane in range(lane_count):
        get_acting_batch(job).steps[lane] = offset_step(
            get_acting_batch(job).steps[lane], (job.step_count - start_step) * job.stride
        )
    return status
