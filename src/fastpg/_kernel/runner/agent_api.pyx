"""The agent API, for callers that own the loop: Gymnasium training, `Agent`, `Population` and compiled code."""
from libc.stdint cimport int64_t

from ..distributions.distribution cimport get_mask_size, is_discrete
from ..features.feature_map cimport CANDIDATES
from ..learners.workspace cimport Workspace
from ..simd.f64x4 cimport unlikely
from ..utils.lock cimport LOCK_SHORT, acquire_spinlock, release_spinlock
from ..utils.rows cimport Matrix
from ..utils.status cimport BAD_ACTION, BAD_AGENT, BAD_MASK, BAD_OBSERVATION, BUSY, OK, ROLLOUT_FULL
from .acting cimport add_rewards, is_rollout_full, request_actions
from .buffer_layout cimport get_critic_state_size, reallocate_records
from .episode_end cimport end_episodes
from .episode_slots cimport GREEDY, SAMPLED, AgentApiVTable, AgentCall, EpisodeSlots, Observations
from .query cimport run_query
from fastpg.capi cimport fastpg_agents, fastpg_observation


cdef inline int unpack_observation(
    const Workspace* workspace, const fastpg_observation* observation, Observations* unpacked
) noexcept nogil:
    """Validate the sizes in `observation`, and convert it to `unpacked`.

    Arguments from compiled code have not passed the validation in Python.
    """
    cdef int64_t size = 0 if observation.numbers == NULL else observation.size
    cdef int64_t expected_size = workspace.policy.features.input_size
    unpacked[0] = Observations(
        &observation.state, Matrix(<char*>observation.numbers, 0), Matrix(<char*>observation.mask, 0),
        &observation.elapsed, 0,
    )
    if workspace.policy.features.kind == CANDIDATES:
        unpacked.candidate_count = max(size - get_critic_state_size(workspace), 0) // expected_size
        expected_size = unpacked.candidate_count * expected_size + get_critic_state_size(workspace)
    if size != expected_size or workspace.policy.features.kind == CANDIDATES and unpacked.candidate_count == 0:
        return BAD_OBSERVATION
    if observation.mask == NULL:
        return OK
    if workspace.layout.group_count and observation.mask_size == (
        unpacked.candidate_count or get_mask_size(&workspace.policy.distribution)
    ):
        return OK
    return BAD_MASK


cdef inline int acquire_slot_lock(const EpisodeSlots* slots, int64_t slot) noexcept nogil:
    """Acquire the learners' lock. Return BUSY or BAD_AGENT, without holding it, if it is taken or `slot` is invalid."""
    if not acquire_spinlock(slots.workspace.learners.lock, LOCK_SHORT):
        return BUSY
    return OK if 0 <= slot < slots.count else release_slot_lock(slots, BAD_AGENT)


cdef inline int release_slot_lock(const EpisodeSlots* slots, int status) noexcept nogil:
    """Release the learners' lock, and return `status`."""
    release_spinlock(slots.workspace.learners.lock)
    return status


cdef inline int capi_act_into(
    const fastpg_agents* agents, int64_t slot, const fastpg_observation* observation, double* action, int64_t size
) noexcept nogil:
    """Write the slot's action to `action`, first running an update if the observation fills a rollout."""
    cdef EpisodeSlots* slots = <EpisodeSlots*>agents.actors
    cdef Observations unpacked
    cdef AgentCall call = AgentCall(1, &slot, &unpacked, action, 1, GREEDY if agents.greedy == agents else SAMPLED, 0)
    if action == NULL or size != slots.workspace.policy.distribution.action_size:
        return BAD_ACTION
    if observation == NULL:
        return BAD_OBSERVATION
    cdef int status = unpack_observation(&slots.workspace, observation, &unpacked) or acquire_slot_lock(slots, slot)
    if status != OK:
        return status
    while True:
        status = request_actions(slots, &call)
        if not unlikely(status == ROLLOUT_FULL) or slots.workspace.algorithm.update == NULL:
            return release_slot_lock(slots, status)
        status = slots.workspace.algorithm.update(&slots.workspace)
        if status != OK:
            return release_slot_lock(slots, status)


cdef int capi_act(const fastpg_agents* agents, int64_t slot, const fastpg_observation* observation) noexcept nogil:
    """Return a discrete action, or a negative status."""
    cdef double action = 0
    if not is_discrete(&(<EpisodeSlots*>agents.actors).workspace.policy.distribution):
        return BAD_ACTION
    return capi_act_into(agents, slot, observation, &action, 1) or <int>action


cdef int capi_reward(const fastpg_agents* agents, int64_t slot, double reward) noexcept nogil:
    cdef EpisodeSlots* slots = <EpisodeSlots*>agents.actors
    cdef AgentCall call = AgentCall(1, &slot, NULL, NULL, 1, SAMPLED, 0)
    return acquire_slot_lock(slots, slot) or release_slot_lock(slots, add_rewards(slots, &call, &reward))


cdef inline int update_if_full(Workspace* workspace) noexcept nogil:
    if workspace.algorithm.update != NULL and workspace.learners.learning and is_rollout_full(workspace):
        return workspace.algorithm.update(workspace)
    return OK


cdef int capi_end(
    const fastpg_agents* agents, int64_t slot, const fastpg_observation* final_observation
) noexcept nogil:
    """End the slot's episode, as terminated if `final_observation` is NULL and otherwise as truncated."""
    cdef EpisodeSlots* slots = <EpisodeSlots*>agents.actors
    cdef Observations unpacked
    cdef AgentCall call = AgentCall(1, &slot, NULL, NULL, 1, SAMPLED, 0)
    cdef int status = OK
    if final_observation != NULL:
        status = unpack_observation(&slots.workspace, final_observation, &unpacked)
        call.observations = &unpacked
    status = status or acquire_slot_lock(slots, slot)
    return status or release_slot_lock(slots, vtable.end_episodes(slots, &call) or update_if_full(&slots.workspace))


cdef void init_agents(fastpg_agents* agents, EpisodeSlots* slots) noexcept nogil:
    """Initialize `agents[0]` and its greedy variant `agents[1]`."""
    agents.act = capi_act
    agents.reward = capi_reward
    agents.end = capi_end
    agents.actors = slots
    agents.act_into = capi_act_into
    agents.greedy = agents + 1
    agents[1] = agents[0]


cdef AgentApiVTable vtable = AgentApiVTable(
    request_actions, add_rewards, end_episodes, run_query, reallocate_records, init_agents
)
vtable_address = <size_t>&vtable
