"""Evaluation of a heuristic: a user function that maps observations to actions and replaces the policy."""
from libc.math cimport isfinite, rint
from libc.stdint cimport uint64_t, uint8_t

from ..distributions.distribution cimport ActionMap, Distribution
from ..envs.model cimport HEURISTIC, decode_status, set_model_error
from ..policy.policy cimport gather_observation_ptrs
from ..rollout.step_batch cimport LANES, StepBatch, get_lane_mask, make_lane_set
from ..utils.rows cimport get_lane_row
from ..utils.status cimport BAD_ACTION, OK
from .job cimport Job, get_fast_path_address
from .lanes cimport get_acting_batch, observe_lanes, record_failure, should_continue
from .vector_step cimport step_and_record


cdef inline bint is_allowed(double action, Py_ssize_t action_count, const uint8_t* mask) noexcept nogil:
    return 0 <= action < action_count and action == rint(action) and (mask == NULL or mask[<Py_ssize_t>action])


cdef bint validate_action(
    const Distribution* distribution, double* action, double* sample, const uint8_t* mask
) noexcept nogil:
    """Return whether `action` is valid, and write its value in the policy's units to `sample`.

    Continuous actions are clipped in place, as the policy's are.
    """
    cdef const ActionMap* action_map = distribution.action_map
    cdef int position, k
    if not distribution.sample_size:
        sample[0] = action[0]
        return is_allowed(action[0], distribution.logit_count, mask)
    for position in range(distribution.action_size):  # the groups are first
        k = position if distribution.component_indices == NULL else distribution.component_indices[position]
        if not isfinite(action[k]):
            return False
        if position >= distribution.group_count:
            if action_map.rounding_offsets != NULL and action_map.rounding_offsets[k]:
                action[k] = rint(action[k])
            action[k] = min(max(action[k], action_map.low[k]), action_map.high[k])
        elif not is_allowed(action[k] - action_map.low[k], distribution.group_sizes[position], mask):
            return False
        elif mask != NULL:
            mask += distribution.group_sizes[position]
        sample[k] = (action[k] - action_map.center[k]) / (action_map.scale[k] or 1)
    return True


cdef int call_heuristic(Job* job, StepBatch* batch) noexcept nogil:
    """Call the heuristic for every lane of `batch`, and validate its actions.

    As a `BatchFunction`, it receives the action buffer as `states`. Its `rows` are LANES observation pointers followed
    by LANES mask pointers.
    """
    cdef const Distribution* distribution = &job.workspace.policy.distribution
    cdef double* actions = job.workspace.actions
    cdef double* samples = job.workspace.uniforms  # this buffer is otherwise unused with a heuristic
    cdef const void* rows[2 * LANES]
    cdef double indices[LANES]
    cdef int action_size = distribution.action_size
    cdef int lane
    gather_observation_ptrs(&job.workspace.policy, batch)
    for lane in range(batch.count):
        indices[lane] = batch.steps[lane].index
        rows[LANES + lane] = get_lane_mask(batch.masks, lane)
        rows[lane] = &indices[lane] if job.heuristic.takes_index else get_lane_row(batch.observations, lane)
    cdef uint64_t lane_flags = job.heuristic.function(
        batch.count, actions, job.heuristic.context, job.streams, rows, job.envs.rewards
    )
    cdef int status = decode_status(&job.envs, HEURISTIC, lane_flags, 0, batch.count)
    if status == OK:
        for lane in range(batch.count):
            if not validate_action(
                distribution, actions + lane * action_size, samples + lane * action_size,
                get_lane_mask(batch.masks, lane),
            ):
                return set_model_error(&job.envs, HEURISTIC, lane, BAD_ACTION)
    if status == OK and job.stride:
        distribution.write_samples(distribution, batch, samples)
    return status


cdef int run_heuristic(Job* job) noexcept nogil:
    cdef StepBatch* batch = get_acting_batch(job)
    cdef int status = OK
    batch.count = job.envs.count
    while status == OK and should_continue(job):
        status = observe_lanes(job, batch.steps, make_lane_set(batch.count))
        if status == OK:
            status = call_heuristic(job, batch)
            status = record_failure(job, job.envs.failed_lane, status, 0)
        status = status or step_and_record(job, batch, batch.steps, job.stride)
    return status


cdef int install_heuristic(Job* job) noexcept nogil:
    job.run_steps = run_heuristic
    return True


vtable_address = get_fast_path_address(install_heuristic)
