cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.pycapsule cimport PyCapsule_GetContext, PyCapsule_New, PyCapsule_SetContext
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.math cimport INFINITY
from libc.stdint cimport int64_t, uint8_t
from libc.stdlib cimport free

from fastpg._kernel.distributions.distribution cimport get_mask_size, is_discrete
from fastpg._kernel.features cimport feature_map
from fastpg._kernel.policy.policy cimport Policy
from fastpg._kernel.rollout.step cimport Step, get_step_field
from fastpg._kernel.rollout.trajectory cimport Trajectory, reserve_trajectory
from fastpg._kernel.runner cimport episode_slots
from fastpg._kernel.runner.buffer_layout cimport free_trajectories, get_critic_state_size
from fastpg._kernel.runner.scratch cimport free_workspace, init_workspace
from fastpg._kernel.simd.f64x4 cimport align_to_cache_line
from fastpg._kernel.utils.buffers cimport get_address
from fastpg._kernel.utils.cancellation cimport Cancellation
from fastpg._kernel.utils.lock cimport LOCK_LONG, LOCK_SHORT, acquire_spinlock, release_spinlock
from fastpg._kernel.utils.rows cimport Matrix
from fastpg._kernel.utils.status cimport BAD_OBSERVATION, BUSY, OK, ROLLOUT_FULL
from fastpg.capi cimport fastpg_agents

import numpy


cdef enum:
    # Both are measured in the units of `Workspace.step_cost`.
    MIN_NOGIL_COST = 1 << 20  # for less work, releasing the GIL does not pay off
    QUERY_CHUNK_COST = 1 << 24  # work between two checks for signals

cdef object empty_array = numpy.empty


cdef void release_capsule_owner(object capsule) noexcept:
    Py_DECREF(<object>PyCapsule_GetContext(capsule))


@cython.final
cdef class EpisodeSlots:
    """Episodes in progress in a loop that the caller owns.

    A method's `slot_indices` lists the slots that the call applies to. None selects slots 0, 1, … in order, one for
    each row of the other arguments.
    """
    cdef episode_slots.EpisodeSlots* c
    cdef const episode_slots.AgentApiVTable* runner
    cdef fastpg_agents agents[2]
    cdef void* memory
    cdef double* observation_buffer  # one observation, followed by its mask
    cdef object learners, arrays, statistics
    cdef readonly Py_ssize_t failed_index  # the row of the latest failure

    def __cinit__(self, size_t runner_address, Learners learners, bint shares_learner, int64_t max_episode_steps):
        cdef const Policy* policy = &learners.c.policy
        self.runner = <episode_slots.AgentApiVTable*>runner_address
        self.learners = learners
        self.memory = allocate_zeroed(sizeof(episode_slots.EpisodeSlots))
        self.c = <episode_slots.EpisodeSlots*>align_to_cache_line(self.memory)
        self.observation_buffer = <double*>allocate_zeroed(
            policy.features.input_size * sizeof(double) + policy.column_count
        )
        self.c.shares_learner = shares_learner
        self.c.max_episode_steps = max_episode_steps
        self.c.workspace.layout.action_count = policy.column_count
        self.c.is_open_ended = True
        init_workspace(&self.c.workspace, &learners.c)
        cdef bint has_candidates = policy.features.kind == feature_map.CANDIDATES
        self.c.workspace.policy.linear.has_variable_candidates = has_candidates
        self.c.workspace.policy.distribution.has_variable_candidates = has_candidates
        self.runner.init_agents(&self.agents[0], self.c)

    def __dealloc__(self):
        if self.memory != NULL:
            free_trajectories(self.c.trajectories, self.c.capacity, self.c.slab)
            free_workspace(&self.c.workspace)
        free(self.memory)
        free(self.observation_buffer)

    cdef void reallocate_records(self, Py_ssize_t capacity, Py_ssize_t action_count, bint has_mask) except *:
        if self.runner.reallocate_records(self.c, max(capacity, 1), action_count, has_mask) != OK:
            raise MemoryError()

    def attach_statistics(self, Statistics statistics):
        """Prepare for a call of `train`, which ends every episode itself and may record a history in `statistics`."""
        self.statistics = statistics
        self.c.is_open_ended = False
        self.c.workspace.history = &statistics.c.history if statistics.c.history.capacity else NULL

    def bind_arrays(self, Py_ssize_t count, states, list slot_arrays):
        """Use `states` and `slot_arrays`, which have a row for each of `count` slots and may have spare rows."""
        if len(states) > self.c.capacity or self.c.slab == NULL:
            self.reallocate_records(len(states), self.c.workspace.layout.action_count, self.c.workspace.layout.has_mask)
        self.arrays = (states, slot_arrays[:])
        self.c.states = <episode_slots.EpisodeSlot*>get_address(states)
        self.c.count = count
        bind_matrices(self.c.workspace.slot_arrays, slot_arrays)

    def install_fast_path(self, size_t installer_address):
        """Call the installer at `installer_address`, and return whether its fast path applies."""
        return (<episode_slots.InstallAgentFastPath>installer_address)(self.c)

    def discard_episodes(self, slot_indices):
        for i in slot_indices:
            episode_slots.discard_episode(self.c, i)

    @property
    def draw_count(self):
        return self.c.workspace.policy.distribution.draw_count

    @property
    def extra_parameter_count(self):
        return self.c.workspace.policy.distribution.extra_parameter_count

    @property
    def capsule(self):
        capsule = PyCapsule_New(&self.agents[0], "fastpg.agents", release_capsule_owner)
        Py_INCREF(self)
        PyCapsule_SetContext(capsule, <void*>self)
        return capsule

    @property
    def address(self):
        return <size_t>&self.agents[0]

    cdef inline int acquire_lock(self, bint is_long_call) noexcept:
        if not acquire_spinlock(self.c.workspace.learners.lock, LOCK_LONG if is_long_call else LOCK_SHORT):
            return BUSY
        if is_long_call:
            self.c.workspace.cancellation = Cancellation(poll_python, INFINITY, 0, False, NULL)
        return OK

    cdef inline int release_lock(self, const episode_slots.AgentCall* call, int status) noexcept nogil:
        """Record the `failed_index` of `call`, release the lock on θ, and return `status`."""
        self.failed_index = call.failed_index
        self.c.workspace.cancellation.poll = NULL
        release_spinlock(self.c.workspace.learners.lock)
        return status

    cdef inline bint should_keep_gil(self, Py_ssize_t step_count) noexcept:
        return step_count * self.c.workspace.step_cost < MIN_NOGIL_COST

    def act_single(self, observation, mask, double elapsed, bint greedy=False, int64_t slot_index=0):
        """Return the action of one slot, as an integer or an array, or else an error status.

        Only arguments that need no conversion are supported. For others, it returns BAD_OBSERVATION, and the caller can
        convert them and call `act`.
        """
        cdef const Policy* policy = &self.c.workspace.policy
        cdef int64_t index
        cdef double discrete_action = 0
        cdef uint8_t* mask_buffer = (
            NULL if mask is None else <uint8_t*>(self.observation_buffer + policy.features.input_size)
        )
        cdef episode_slots.Observations observations = episode_slots.Observations(
            &index, Matrix(<char*>self.observation_buffer, 0), Matrix(<char*>mask_buffer, 0), &elapsed, 0
        )
        cdef episode_slots.AgentCall call = episode_slots.AgentCall(
            1, &slot_index, &observations, &discrete_action, 1,
            episode_slots.GREEDY if greedy else episode_slots.SAMPLED, 0,
        )
        if policy.features.kind == feature_map.CANDIDATES or not (
            read_index(observation, &index) if policy.features.kind == feature_map.INDEX
            else read_floats(observation, self.observation_buffer, policy.features.input_size)
        ):
            return BAD_OBSERVATION
        if mask is not None and not (
            policy.distribution.group_count and read_mask(mask, mask_buffer, get_mask_size(&policy.distribution))
        ):
            return BAD_OBSERVATION
        if is_discrete(&policy.distribution):
            return (
                self.acquire_lock(False)
                or self.release_lock(&call, self.runner.act(self.c, &call))
                or <int>discrete_action
            )
        action = empty_array(policy.distribution.action_size)
        call.actions = <double*>get_address(action)
        return self.acquire_lock(False) or self.release_lock(&call, self.runner.act(self.c, &call)) or action

    def get_latest_sample(self, Py_ssize_t slot_index):
        """Return the sample from which the latest vector action of slot `slot_index` was computed."""
        cdef const Trajectory* trajectory = self.c.trajectories + slot_index
        cdef const Step* step = get_step(trajectory, max(trajectory.length - 1, 0))
        cdef const double* sample = get_step_field(step, self.c.workspace.layout.sample)
        return [sample[k] for k in range(self.c.workspace.policy.distribution.sample_size)]

    def reward_single(self, double reward, int64_t slot_index=0):
        cdef episode_slots.AgentCall call = episode_slots.AgentCall(
            1, &slot_index, NULL, NULL, 1, episode_slots.SAMPLED, 0
        )
        return self.acquire_lock(False) or self.release_lock(&call, self.runner.add_rewards(self.c, &call, &reward))

    def act(self, slot_indices, Observations observations, actions, bint greedy=False):
        cdef episode_slots.AgentCall call = episode_slots.AgentCall(
            observations.count, <int64_t*>get_address(slot_indices), &observations.c,
            <double*>get_address(actions), 1, episode_slots.GREEDY if greedy else episode_slots.SAMPLED, 0,
        )
        cdef int status = self.acquire_lock(False)
        if status != OK or self.should_keep_gil(call.count):
            return status or self.release_lock(&call, self.runner.act(self.c, &call))
        with nogil:
            status = self.release_lock(&call, self.runner.act(self.c, &call))
        return status

    def reward(self, slot_indices, rewards):
        cdef episode_slots.AgentCall call = episode_slots.AgentCall(
            len(rewards), <int64_t*>get_address(slot_indices), NULL, NULL, 1, episode_slots.SAMPLED, 0
        )
        cdef const double* reward_data = <double*>get_address(rewards)
        return self.acquire_lock(False) or self.release_lock(&call, self.runner.add_rewards(self.c, &call, reward_data))

    def end(self, slot_indices, Py_ssize_t count, Observations final_observations, double elapsed):
        cdef episode_slots.AgentCall call = episode_slots.AgentCall(
            count, <int64_t*>get_address(slot_indices), NULL, NULL, elapsed, episode_slots.SAMPLED, 0
        )
        if final_observations is not None:
            call.observations = &final_observations.c
        cdef int status = self.acquire_lock(False)
        if status != OK or (
            count == 1 and self.should_keep_gil(self.c.trajectories[episode_slots.get_slot_index(&call, 0)].length)
        ):
            return status or self.release_lock(&call, self.runner.end_episodes(self.c, &call))
        status = self.release_lock(&call, OK) or self.acquire_lock(True)  # switch to the long lock
        if status == OK:
            with nogil:
                status = self.release_lock(&call, self.runner.end_episodes(self.c, &call))
        return raise_if_interrupted(status)

    def replay_episode(
        self, Observations observations, actions, rewards, Observations final_observation, double elapsed,
        Py_ssize_t step_index,
    ):
        """Replay an episode in slot 0, starting at `step_index`, and return a status.

        If the status is ROLLOUT_FULL, `failed_index` is the step at which to resume.
        """
        cdef const double* reward_data = <double*>get_address(rewards)
        cdef episode_slots.Observations step_observation
        cdef double* samples = <double*>get_address(actions)
        cdef episode_slots.AgentCall call = episode_slots.AgentCall(
            1, NULL, &step_observation, NULL, elapsed, episode_slots.REPLAYED, 0
        )
        cdef const episode_slots.Observations* final_data = NULL if final_observation is None else &final_observation.c
        cdef int status = self.acquire_lock(True)
        if status != OK:
            return status
        if step_index == 0 and self.c.states.has_begun:
            return self.release_lock(&call, BUSY)
        with nogil:
            while status == OK and step_index < observations.count:
                step_observation = observations.slice_from(step_index)
                call.actions = samples + step_index * self.c.workspace.policy.distribution.action_size
                status = (
                    self.runner.act(self.c, &call) or self.runner.add_rewards(self.c, &call, reward_data + step_index)
                )
                step_index += status == OK
            call.observations = final_data
            status = status or self.runner.end_episodes(self.c, &call)
            if status != OK and status != ROLLOUT_FULL:
                episode_slots.discard_episode(self.c, 0)
            call.failed_index = step_index
            self.release_lock(&call, status)
        return raise_if_interrupted(status)

    def run_query(
        self, Observations observations, *, probabilities=None, uniforms=None, actions=None, samples=None,
        log_probabilities=None, score_coefficients=None, gradient=None, scores=None,
    ):
        """Evaluate the policy at `observations`, and return a status. The arrays are the fields of a `Query`."""
        cdef episode_slots.Query query = episode_slots.Query(
            as_matrix(probabilities), <double*>get_address(uniforms), <double*>get_address(actions),
            <double*>get_address(samples), <double*>get_address(log_probabilities),
            <double*>get_address(score_coefficients), <double*>get_address(gradient), as_matrix(scores),
        )
        cdef Py_ssize_t start = 0
        cdef Py_ssize_t chunk_size = QUERY_CHUNK_COST // self.c.workspace.step_cost + 1
        cdef int status = OK
        while status == OK and start < observations.count:
            PyErr_CheckSignals()
            status = self.runner.run_query(
                self.c, &observations.c, &query, start, min(start + chunk_size, observations.count)
            )
            start += chunk_size
        return status

    def read_episodes(self):
        """Return the length of each episode in progress, and the concatenated steps of all of them."""
        lengths = numpy.empty(self.c.count, numpy.int64)
        cdef int64_t* length_data = <int64_t*>get_address(lengths)
        cdef Py_ssize_t i
        for i in range(self.c.count):
            length_data[i] = self.c.trajectories[i].length
        return lengths, read_steps(&self.c.workspace, self.c.trajectories, self.c.count)

    def write_episodes(self, lengths, dict steps, Py_ssize_t action_count):
        """Restore episodes in progress into new slots, from the values that `read_episodes` returns."""
        cdef Trajectory* trajectory
        self.reallocate_records(self.c.capacity, action_count, "masks" in steps)
        for i, length in enumerate(lengths.tolist()):
            trajectory = self.c.trajectories + <Py_ssize_t>i
            if length > trajectory.capacity and (
                reserve_trajectory(trajectory, length, self.c.workspace.layout.size) != OK
            ):
                raise MemoryError()
            trajectory.length = length
        write_steps(&self.c.workspace, self.c.trajectories, self.c.count, steps)
