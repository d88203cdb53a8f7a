"""The algorithm vtable that writes PPO's transitions to a `Rollout`, from which `ppo_trainer.pyx` learns."""
from libc.math cimport sqrt
from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.stdlib cimport free
from libc.string cimport memset

from ..distributions.distribution cimport Distribution
from ..features.feature_map cimport INDEX, SPARSE
from ..learners.learner cimport Learner, Transitions
from ..learners.workspace cimport AlgorithmVTable, Learners, Workspace, get_algorithm_address
from ..rollout.buffer cimport NO_ROW, InputTable, Rollout, Transition, clear_rollout
from ..rollout.step_batch cimport LANES, StepBatch, get_lane_mask
from ..simd.f64x4 cimport unlikely
from ..utils.buffers cimport get_address
from ..utils.byte_array cimport ByteArray, append_bytes, extend_bytes, reserve_bytes
from ..utils.rows cimport get_lane_row

include "input_table.pxi"


cdef inline Py_ssize_t count_candidates(const Workspace* workspace, const StepBatch* batch, int lane) noexcept nogil:
    return batch.steps[lane].index if workspace.policy.linear.has_variable_candidates else workspace.layout.action_count


cdef int64_t append_candidate_summary(
    Rollout* rollout, const Workspace* workspace, const StepBatch* batch, int lane
) noexcept nogil:
    """Append the critic's inputs: the mean and standard deviation of the allowed candidates, and their number."""
    cdef Py_ssize_t count = 0
    cdef Py_ssize_t width = workspace.policy.features.input_size
    cdef Py_ssize_t i, candidate
    cdef const uint8_t* mask = get_lane_mask(batch.masks, lane)
    cdef double* means = <double*>rollout.scratch.data
    cdef double* squares = means + width
    cdef const double* values
    cdef double deviation, weight
    memset(means, 0, 2 * width * sizeof(double))
    for candidate in range(count_candidates(workspace, batch, lane)):
        if mask == NULL or mask[candidate]:
            count += 1
            weight = 1.0 / count
            values = get_lane_row(batch.observations, lane) + candidate * width
            for i in range(width):  # Welford's recurrence
                deviation = values[i] - means[i]
                means[i] += deviation * weight
                squares[i] += deviation * (values[i] - means[i])
    for i in range(width):
        squares[i] = sqrt(squares[i] / max(count, 1))
    means[2 * width] = count
    return append_row(&rollout.observations, means)


cdef inline int64_t append_observation(
    Rollout* rollout, const Workspace* workspace, const StepBatch* batch, int lane
) noexcept nogil:
    if unlikely(rollout.has_candidates):
        return append_candidate_summary(rollout, workspace, batch, lane)
    if unlikely(workspace.policy.features.kind == INDEX):
        return append_binary_row(&rollout.observations, &batch.steps[lane].index, 1)
    return append_row(&rollout.observations, get_lane_row(batch.observations, lane))


cdef void append_features(
    Rollout* rollout, const Workspace* workspace, const StepBatch* batch, int lane, Transition* transition,
    float* action,
) noexcept nogil:
    """Append the policy's inputs. Only allowed candidates are kept, so `action` becomes an index among those."""
    cdef const uint8_t* mask = get_lane_mask(batch.masks, lane)
    cdef InputTable* table = &rollout.features
    cdef Py_ssize_t candidate
    transition.policy_row = table.row_count
    if rollout.has_candidates:
        for candidate in range(count_candidates(workspace, batch, lane)):
            if candidate == batch.steps[lane].action:
                action[0] = table.row_count - transition.policy_row
            if mask == NULL or mask[candidate]:
                append_row(table, get_lane_row(batch.observations, lane) + candidate * table.width)
    elif workspace.policy.features.kind == SPARSE:
        append_binary_row(table, <int32_t*>get_lane_row(batch.features, lane), workspace.policy.features.active_count)
    else:
        append_row(table, get_lane_row(batch.features, lane))
    transition.policy_row_count = table.row_count - transition.policy_row


cdef bint append_mask(Rollout* rollout, const uint8_t* mask) noexcept nogil:
    """Append the next transition's `mask`, after all-ones masks for any earlier transitions that had none."""
    cdef Py_ssize_t missing_bytes = rollout.count * rollout.mask_size - rollout.masks.size
    if not reserve_bytes(&rollout.masks, missing_bytes + rollout.mask_size):
        return False
    memset(extend_bytes(&rollout.masks, missing_bytes), 1, missing_bytes)
    append_bytes(&rollout.masks, mask, rollout.mask_size)
    return True


cdef inline int64_t* get_latest_row(Rollout* rollout, Py_ssize_t slot) noexcept nogil:
    """Return the address of the entry for `slot` in `latest_rows`, or NULL if it cannot be allocated."""
    cdef Py_ssize_t missing_bytes = (slot + 1) * <Py_ssize_t>sizeof(int64_t) - rollout.latest_rows.size
    if unlikely(missing_bytes > 0):
        if not reserve_bytes(&rollout.latest_rows, missing_bytes):
            return NULL
        memset(extend_bytes(&rollout.latest_rows, missing_bytes), 0xFF, missing_bytes)  # NO_ROW
    return <int64_t*>rollout.latest_rows.data + slot


cdef inline bint reserve_transitions(Rollout* rollout, Py_ssize_t count) noexcept nogil:
    return (
        reserve_bytes(&rollout.transitions, count * sizeof(Transition))
        and reserve_bytes(&rollout.actions, count * rollout.action_size * sizeof(float))
    )


cdef inline bint reserve_batch(Rollout* rollout, const Workspace* workspace, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t observation_size = 1 if workspace.policy.features.kind == INDEX else rollout.observations.width
    cdef Py_ssize_t feature_rows = count * (workspace.layout.action_count if rollout.has_candidates else 1)
    cdef Py_ssize_t feature_size = (
        rollout.features.width if rollout.has_candidates else workspace.policy.features.active_count
    )
    return (
        reserve_transitions(rollout, count)
        and reserve_rows(&rollout.observations, 2 * count, 2 * count * observation_size)
        and (rollout.shares_inputs or reserve_rows(&rollout.features, feature_rows, feature_rows * feature_size))
    )


cdef void collect_transitions(Workspace* workspace, Transitions* transitions) noexcept nogil:
    cdef Rollout* rollout = <Rollout*>workspace.algorithm.context
    cdef const Distribution* distribution = &workspace.policy.distribution
    cdef StepBatch* batch = transitions.current
    cdef bint has_masks = batch.masks.bases != NULL and not rollout.has_candidates
    cdef double log_probabilities[LANES]
    cdef Py_ssize_t action_size = rollout.action_size
    cdef Py_ssize_t k
    cdef Transition* transition
    cdef int64_t* latest_row
    cdef float* action
    cdef int lane
    if not reserve_batch(rollout, workspace, batch.count):
        transitions.failed = ~0U
        return
    distribution.read_samples(distribution, batch, workspace.actions)
    distribution.log_probability(distribution, batch, log_probabilities)
    for lane in range(batch.count):
        if unlikely(transitions.failed >> lane & 1):
            continue
        latest_row = get_latest_row(rollout, transitions.slot_indices[lane])
        if unlikely(latest_row == NULL) or (has_masks and not append_mask(rollout, get_lane_mask(batch.masks, lane))):
            transitions.failed |= 1U << lane
            continue
        transition = <Transition*>extend_bytes(&rollout.transitions, sizeof(Transition))
        transition.reward = batch.steps[lane].reward
        transition.elapsed = transitions.elapsed[lane]
        transition.log_probability = log_probabilities[lane]
        transition.ends_episode = (transitions.terminated | transitions.truncated) >> lane & 1
        transition.row = latest_row[0]
        if unlikely(transition.row == NO_ROW):
            transition.row = append_observation(rollout, workspace, batch, lane)
        transition.next_row = NO_ROW
        if not transitions.terminated >> lane & 1:
            transition.next_row = append_observation(rollout, workspace, transitions.next, lane)
        latest_row[0] = NO_ROW if transition.ends_episode else transition.next_row
        transition.policy_row = transition.row
        transition.policy_row_count = 1
        action = <float*>extend_bytes(&rollout.actions, action_size * sizeof(float))
        for k in range(action_size):
            action[k] = workspace.actions[lane * action_size + k]
        if not rollout.shares_inputs:
            append_features(rollout, workspace, batch, lane, transition, action)
        rollout.count += 1


cdef inline void unlink_slot(Rollout* rollout, Py_ssize_t slot) noexcept nogil:
    if slot * <Py_ssize_t>sizeof(int64_t) < rollout.latest_rows.size:
        (<int64_t*>rollout.latest_rows.data)[slot] = NO_ROW


cdef void begin_episode(Workspace* workspace, Py_ssize_t slot) noexcept nogil:
    unlink_slot(<Rollout*>workspace.algorithm.context, slot)


cdef int64_t count_steps_due(const Workspace* workspace, const Learner* learner) noexcept nogil:
    cdef const Rollout* rollout = <Rollout*>workspace.algorithm.context
    return rollout.target_count - rollout.count


cdef int run_update(Workspace* workspace) noexcept nogil:
    cdef Rollout* rollout = <Rollout*>workspace.algorithm.context
    return rollout.update(rollout.trainer, &workspace.cancellation)


cdef list init_vtable(AlgorithmVTable* algorithm, const Learners* learners):
    algorithm.learn_online = collect_transitions
    algorithm.begin_episode = begin_episode
    algorithm.count_steps_until_update = count_steps_due
    algorithm.update = run_update
    return []


vtable_address = get_algorithm_address(init_vtable)

include "buffer_bindings.pxi"
