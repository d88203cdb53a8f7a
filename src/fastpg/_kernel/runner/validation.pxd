"""Validation of a caller's observations, and their storage in step records."""
from libc.math cimport INFINITY
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy, memset

from ..distributions.distribution cimport get_mask_size
from ..features.feature_map cimport CANDIDATES, INDEX
from ..learners.workspace cimport DefaultMasks, Workspace
from ..rollout.step cimport Layout, Step, get_record_mask, get_step_field, is_valid_mask, set_reward
from ..simd.f64x4 cimport unlikely
from ..simd.vectors cimport copy_and_check_finite
from ..utils.rows cimport get_matrix_row
from ..utils.status cimport BAD_ELAPSED, BAD_MASK, BAD_OBSERVATION, OK
from .buffer_layout cimport get_critic_state_size, reallocate_records
from .episode_slots cimport EpisodeSlots, Observations


cdef enum:
    CANDIDATE_COUNT_LIMIT = 1 << 24  # exclusive


cdef inline int ensure_layout(EpisodeSlots* slots, const Observations* observations, bint is_acting) noexcept nogil:
    """Widen the record layout if `observations` need a mask field or more candidates than it has."""
    cdef const Layout* layout = &slots.workspace.layout
    cdef bint needs_mask = (
        observations.masks.base != NULL or is_acting and slots.workspace.learners.default_masks.is_required
    )
    if not unlikely(needs_mask > layout.has_mask or observations.candidate_count > layout.action_count):
        return OK
    if observations.candidate_count >= CANDIDATE_COUNT_LIMIT:
        return BAD_OBSERVATION
    cdef Py_ssize_t action_count = layout.action_count
    if observations.candidate_count > action_count:  # grow geometrically, so that the records are rarely reallocated
        action_count = max(observations.candidate_count, action_count * 3 // 2)
    return reallocate_records(slots, slots.capacity, action_count, needs_mask or layout.has_mask)


cdef inline double get_elapsed(const Observations* observations, Py_ssize_t row) noexcept nogil:
    return 1 if observations.elapsed == NULL else observations.elapsed[row]


cdef inline int store_mask(
    const Workspace* workspace, const Observations* observations, Py_ssize_t row, Step* step, bint is_acting
) noexcept nogil:
    """Store the caller's mask in `step`, or a default mask if there is none.

    To act without a mask, a policy that was trained with masks needs `default_masks.rows`.
    """
    cdef const DefaultMasks* default_masks = workspace.learners.default_masks
    cdef const uint8_t* mask = <uint8_t*>get_matrix_row(observations.masks, row)
    cdef Py_ssize_t action_count = observations.candidate_count or get_mask_size(&workspace.policy.distribution)
    if mask == NULL and is_acting and default_masks.is_required:
        if default_masks.rows == NULL:
            return BAD_MASK
        mask = default_masks.rows + step.index * action_count
    if mask == NULL:
        memset(get_record_mask(step, &workspace.layout), 1, action_count)
        return OK
    memcpy(get_record_mask(step, &workspace.layout), mask, action_count)
    return OK if is_valid_mask(step, &workspace.layout, action_count) else BAD_MASK


cdef inline int store_values(
    const Workspace* workspace, const Observations* observations, Py_ssize_t row, Step* step
) noexcept nogil:
    """Copy a continuous observation or its candidates to `step`. Return BAD_OBSERVATION if any is not finite."""
    cdef const double* values = get_matrix_row(observations.values, row)
    cdef Py_ssize_t value_count = workspace.policy.features.input_size
    if workspace.policy.features.kind == CANDIDATES:
        if observations.candidate_count < 1:
            return BAD_OBSERVATION
        step.index = observations.candidate_count
        value_count *= observations.candidate_count
        if not copy_and_check_finite(
            get_step_field(step, workspace.layout.critic_state), values + value_count, get_critic_state_size(workspace)
        ):
            return BAD_OBSERVATION
    return OK if copy_and_check_finite(get_step_field(step, sizeof(Step)), values, value_count) else BAD_OBSERVATION


cdef inline int validate_and_store(
    const Workspace* workspace, const Observations* observations, Py_ssize_t row, Step* step, bint is_acting
) noexcept nogil:
    """Validate one `row` of `observations`, and initialize the record `step` with it."""
    cdef int status = OK
    cdef int64_t index
    if observations.elapsed != NULL and unlikely(not 0 <= observations.elapsed[row] < INFINITY):
        return BAD_ELAPSED
    set_reward(step, 0, workspace.settings.gamma)
    if workspace.policy.features.kind != INDEX:
        status = store_values(workspace, observations, row, step)
    else:
        index = observations.indices[row]
        step.index = index
        status = OK if <size_t>index < <size_t>workspace.policy.row_count else BAD_OBSERVATION
    return status or (store_mask(workspace, observations, row, step, is_acting) if workspace.layout.has_mask else OK)
