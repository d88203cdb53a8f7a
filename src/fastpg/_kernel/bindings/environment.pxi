cimport cython
from cpython.pycapsule cimport PyCapsule_GetName, PyCapsule_GetPointer
from libc.math cimport INFINITY
from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.stdlib cimport free
from libc.string cimport memcpy

from fastpg._kernel.envs cimport environment as envs
from fastpg._kernel.envs.alias cimport Outcome, build_alias_table, compute_alias_mask, is_alias_rare
from fastpg._kernel.envs.model cimport LaneFunctions, Model
from fastpg._kernel.envs.outcomes cimport Table
from fastpg._kernel.envs.wrapper_layers cimport APPEND_TIME, STACK_FRAMES, Layer, Wrapper
from fastpg._kernel.math.random cimport sample_uniform, seed_stream
from fastpg._kernel.rollout.step cimport Layout, Step, make_layout
from fastpg._kernel.rollout.step_batch cimport BatchFunction
from fastpg._kernel.simd.f64x4 cimport round_up4
from fastpg._kernel.utils.buffers cimport as_matrix, get_address
from fastpg._kernel.utils.status cimport OK
from fastpg.capi cimport fastpg_mask, fastpg_observe, fastpg_reset, fastpg_step

import numpy


cdef enum:
    LARGE_TABLE_BYTES = 1 << 19  # a larger table does not fit in a core's private cache


@cython.final
cdef class Environment:
    """A native environment. A built-in one sets its own sizes; any other needs `set_table` or `set_model`."""
    cdef envs.Environment c
    cdef Table table
    cdef Model model
    cdef LaneFunctions functions
    cdef Wrapper wrapper
    cdef object owners, group_sizes
    cdef readonly object bounds  # the observation bounds of a built-in environment

    def __init__(self, size_t vtable_address, Py_ssize_t observation_size, int action_count, int64_t horizon):
        self.c.observation_size = observation_size
        self.c.action_count = action_count
        self.c.horizon = horizon
        self.c.reward_bound = INFINITY
        self.bounds = (<envs.InitEnvironment>vtable_address)(&self.c)

    def __dealloc__(self):
        free(self.wrapper.layers)

    def set_table(
        self, outcomes, initial_states, initial_cdf, observation_indices, observations, bint has_mask, reward_std
    ):
        self.owners = outcomes, initial_states, initial_cdf, observation_indices, observations, reward_std
        cdef Outcome* outcome_data = <Outcome*>get_address(outcomes)
        cdef Py_ssize_t outcome_count = outcomes.shape[2]
        self.table = Table(
            outcomes=outcome_data,
            outcome_count=outcome_count,
            alias_mask=compute_alias_mask(outcome_count),
            initial_states=<int32_t*>get_address(initial_states),
            initial_cdf=<double*>get_address(initial_cdf),
            initial_state_count=len(initial_states),
            observation_indices=<int32_t*>get_address(observation_indices),
            observations=as_matrix(observations),
            reward_std=<double*>get_address(reward_std),
            has_rare_aliases=is_alias_rare(outcome_data, outcomes.nbytes // sizeof(Outcome), outcome_count),
            is_large=outcomes.nbytes > LARGE_TABLE_BYTES,
        )
        self.c.context = &self.table
        self.c.has_mask = has_mask

    def set_reward_bound(self, double bound, bint has_same_sign_rewards):
        self.c.reward_bound = bound
        self.c.has_same_sign_rewards = has_same_sign_rewards

    def set_model(
        self, functions, parameters, Py_ssize_t state_size, Py_ssize_t scratch_size, int64_t observation_count,
        is_timed, owners,
    ):
        """Use a compiled `Model`. `functions` has the addresses of reset, step, observe, mask and step_single."""
        cdef size_t reset, step, observe, mask, step_single
        reset, step, observe, mask, step_single = functions
        self.owners = parameters, owners
        self.model = Model(
            <BatchFunction>reset, <BatchFunction>step, <BatchFunction>observe, <BatchFunction>mask,
            <BatchFunction>step_single, get_address(parameters), round_up4(state_size), observation_count,
        )
        self.c.context = &self.model
        self.c.has_mask = mask != 0
        self.c.is_timed = is_timed
        self.c.state_size = round_up4(state_size) + scratch_size if scratch_size else state_size
        self.c.observes_state = not observe | observation_count

    def set_lane_functions(self, size_t reset, size_t step, size_t observe, size_t mask):
        """Set the per-lane C functions that the model's batch functions call."""
        self.functions = LaneFunctions(
            <fastpg_reset>reset, <fastpg_step>step, <fastpg_observe>observe, <fastpg_mask>mask,
            <double*>self.model.context, self.model.state_size, self.c.action_size,
        )
        self.model.context = &self.functions

    def set_action_layout(self, int size, group_sizes):
        """Set the number of components in an action. `group_sizes` is None unless actions are multi-discrete."""
        self.c.action_size = size
        self.group_sizes = group_sizes

    def set_wrapper(self, size_t vtable_address, layers, Py_ssize_t observation_size):
        """Transform the observations by `layers`, to `observation_size` values. Call this once, after other setters."""
        self.owners = self.owners, layers
        self.wrapper.base = self.c
        self.wrapper.layers = <Layer*>allocate_zeroed(len(layers) * sizeof(Layer))
        self.wrapper.layer_count = len(layers)
        self.wrapper.state_offset = round_up4(self.c.state_size)
        self.c.state_size = self.wrapper.state_offset + 1
        for i, (kind, input_size, count, padding) in enumerate(layers):
            self.wrapper.layers[i] = Layer(kind, input_size, count, <double*>get_address(padding), self.c.state_size)
            if kind == STACK_FRAMES:
                self.c.state_size += 1 + count * input_size
        self.c.wrapper = &self.wrapper
        self.c.observation_size = observation_size
        # The fast paths that inline a table or built-in dynamics, or read observations from the state, do not apply.
        self.c.kind = envs.COMPILED if self.c.kind == envs.COMPILED else envs.WRAPPED
        self.c.observes_state = False
        (<envs.InitEnvironment>vtable_address)(&self.c)

    cdef void set_learning(self, bint is_learning) noexcept:
        """Make the horizon terminal for a learner that observes the time, so that it expects no reward after it."""
        cdef int i
        for i in range(self.wrapper.layer_count):
            if self.wrapper.layers[i].kind == APPEND_TIME:
                self.wrapper.is_horizon_terminal = is_learning

    @property
    def action_limit(self):
        return self.c.action_limit

    @property
    def state_size(self):
        return self.c.state_size

    @property
    def action_count(self):
        return self.c.action_count

    cdef Layout build_layout(self) except *:
        cdef bint by_reference = self.c.kind == envs.TABLE and self.table.observations.base != NULL
        cdef Layout layout = make_layout(self.c.observation_size, self.c.action_count, self.c.has_mask, by_reference)
        if self.group_sizes is not None:
            layout.group_sizes = <int32_t*>get_address(self.group_sizes)
            layout.group_count = len(self.group_sizes)
        return layout


cdef Py_ssize_t count_mask_flags(const Layout* layout) noexcept:
    """Return the length of a mask, which does not cover the continuous components of mixed actions."""
    cdef Py_ssize_t group, flag_count = 0
    if layout.group_sizes == NULL:
        return layout.action_count
    for group in range(layout.group_count):
        flag_count += layout.group_sizes[group]
    return flag_count


def pack_outcomes(probabilities, next_states, rewards, out):
    """Build the alias tables in `out` from arrays shaped [state, action, outcome]. Overwrite `probabilities`."""
    cdef Outcome* outcomes = <Outcome*>get_address(out)
    cdef double* probability_data = <double*>get_address(probabilities)
    cdef const int32_t* state_data = <int32_t*>get_address(next_states)
    cdef const double* reward_data = <double*>get_address(rewards)
    cdef Py_ssize_t outcome_count = probabilities.shape[2]
    cdef Py_ssize_t total_count = probabilities.size
    cdef Py_ssize_t i
    for i in range(total_count):
        outcomes[i].next_state = state_data[i]
        outcomes[i].reward = reward_data[i]
    for i in range(total_count // outcome_count):
        build_alias_table(outcomes + i * outcome_count, probability_data + i * outcome_count, outcome_count)


OUTCOME_SIZE = sizeof(Outcome)


def get_capsule_address(capsule):
    return <size_t>PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule))


cdef tuple get_env_fault(const envs.VectorEnv* vector_env):
    """Return the index of the user function that failed, and the source location and address of any exception."""
    cdef int lane = vector_env.failed_lane
    return vector_env.failed_function, vector_env.source_locations[lane], vector_env.exceptions[lane]


@cython.final
cdef class Simulator:
    """A single lane of a native environment, stepped from Python."""
    cdef envs.VectorEnv vector_env
    cdef Environment environment
    cdef Layout layout
    cdef Step* record

    def __init__(self, Environment environment):
        self.environment = environment
        self.layout = environment.build_layout()
        self.vector_env.count = 1
        self.record = <Step*>allocate_zeroed(self.layout.size)
        if envs.init_vector_env(&self.vector_env, &environment.c) != OK:
            raise MemoryError()

    def __dealloc__(self):
        free(self.vector_env.memory)
        free(self.record)

    cdef int observe(self) noexcept:
        cdef unsigned observed_lanes = 1
        if self.vector_env.terminated and self.environment.c.kind == envs.COMPILED:
            observed_lanes = self.environment.c.observes_state  # a model's `observe` need not handle terminal states
        return self.environment.c.observe(&self.vector_env, &self.record, &self.layout, observed_lanes)

    def draw_uniform(self):
        return sample_uniform(envs.get_env_stream(&self.vector_env, 0))

    def reset(self, key, uint64_t episode=0):
        seed_stream(envs.get_env_stream(&self.vector_env, 0), <uint64_t*>get_address(key), episode)
        self.vector_env.terminated = 0
        return envs.reset_lane(&self.vector_env, 0) or self.observe()

    def step(self, action):
        """Take `action`, and return the status, the reward and whether the episode has terminated.

        `action` is a discrete action, or an array of floats that the environment may overwrite.
        """
        cdef double discrete_action = 0 if self.environment.c.action_size else action
        cdef const double* action_data = (
            <double*>get_address(action) if self.environment.c.action_size else &discrete_action
        )
        cdef int status = self.environment.c.step(&self.vector_env, action_data) or self.observe()
        return status, self.vector_env.rewards[0], self.vector_env.terminated != 0

    @property
    def elapsed(self):
        """The duration of the latest step, or None if the environment does not report durations."""
        return self.vector_env.elapsed[0] if self.environment.c.is_timed else None

    def get_fault(self):
        return get_env_fault(&self.vector_env)

    def get_observation(self):
        """Return the latest observation as an index and as a vector, and its mask or None."""
        cdef const char* source = self.record.observation_ptr if self.layout.by_reference else <char*>self.record
        values = numpy.empty(self.layout.observation_size)
        cdef Py_ssize_t mask_size = count_mask_flags(&self.layout)
        mask = numpy.empty(mask_size, bool) if self.layout.has_mask else None
        memcpy(get_address(values), source + self.layout.observation, self.layout.observation_size * sizeof(double))
        if mask is not None:
            memcpy(get_address(mask), source + self.layout.mask, mask_size)
        return self.record.index, values, mask

    def get_state(self):
        values = [envs.get_state_field(&self.vector_env, 0, i)[0] for i in range(self.environment.c.state_size)]
        return self.vector_env.table_states[0], values

    def set_state(self, int32_t table_state, values):
        self.vector_env.table_states[0] = table_state
        self.vector_env.terminated = 0
        for i in range(self.environment.c.state_size):
            envs.get_state_field(&self.vector_env, 0, i)[0] = values[i]
        if self.environment.c.derive_observation != NULL:
            self.environment.c.derive_observation(&self.vector_env, 0)
        return self.observe()
