"""The environment interface, which resets, steps and observes the lanes of a `VectorEnv`, one episode per lane."""
from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.stdlib cimport calloc

from ..math.random cimport Stream, copy_stream
from ..rollout.step cimport Layout, Step
from ..rollout.step_batch cimport LANES
from ..simd.f64x4 cimport align_to_cache_line, f64x4, round_up4
from ..utils.status cimport NO_MEMORY, OK


cdef enum:
    # Values of `Environment.kind`.
    TABLE
    BUILT_IN
    COMPILED
    WRAPPED  # a table or a built-in environment with observation wrappers; a wrapped model is COMPILED


cdef struct VectorEnv

# Step four lanes, whose state field i is state[i * field_stride], and return the condition that they terminated.
ctypedef f64x4 (*VectorDynamics)(f64x4* state, Py_ssize_t field_stride, f64x4 action, f64x4* reward) noexcept nogil


ctypedef struct Environment:
    int (*reset)(VectorEnv*, int lane) noexcept nogil  # called with the lane's state zeroed
    int (*step)(VectorEnv*, const double* actions) noexcept nogil  # sets each state, reward and `terminated` bit
    # Write the observations of `lanes` to their step records.
    int (*observe)(VectorEnv*, Step** steps, const Layout*, unsigned lanes) noexcept nogil
    # Update the derived state fields after a user sets the state; may be NULL.
    void (*derive_observation)(VectorEnv*, int lane) noexcept nogil
    VectorDynamics dynamics  # only for built-in environments, whose states have the layout [field, lane]
    const void* context
    int kind
    int action_count  # the number of discrete actions, or of policy outputs for multi-discrete and continuous actions
    int action_size  # values per action, or 0 for a discrete action
    double action_limit  # if nonzero, a built-in environment has one continuous action in ±action_limit
    Py_ssize_t state_size
    Py_ssize_t observation_size  # values per observation
    int64_t horizon  # 0 for no step limit
    double reward_bound  # an upper bound on |reward|
    bint has_same_sign_rewards  # rewards cannot cancel in a sum
    bint observes_state  # the observation is a prefix of the state
    bint has_mask
    bint is_timed  # each step reports its elapsed time
    const void* wrapper  # a `Wrapper`, or NULL if there are no observation wrappers


cdef struct VectorEnv:
    uint64_t streams[4 * LANES]
    # These four arrays are the `results` of a `BatchFunction`, which depends on their order.
    double rewards[LANES]
    double elapsed[LANES]
    int64_t source_locations[LANES]  # where in the user's code an exception was raised
    size_t exceptions[LANES]

    int32_t table_states[LANES]
    const Environment* environments[LANES]  # may differ in `context` and `horizon`
    double* states  # field i of a lane is states[i * field_stride + lane * lane_stride]
    Py_ssize_t field_stride
    Py_ssize_t lane_stride
    int count
    unsigned terminated  # a bit set of lanes
    bint is_mixed  # the lanes do not all have the same environment
    int failed_lane  # the lane and the function of the most recent failure in user code
    int failed_function
    void* memory


# A built-in environment returns the (low, high) bounds of each observation value.
ctypedef list (*InitEnvironment)(Environment*)


cdef inline size_t export_environment(InitEnvironment init_vtable) noexcept:
    """Return the address of `init_vtable`. The parameter type checks its signature at compile time."""
    return <size_t>init_vtable


cdef inline int init_vector_env(VectorEnv* envs, const Environment* environment) noexcept nogil:
    cdef Py_ssize_t size = round_up4(environment.state_size)
    envs.memory = calloc(LANES * size + 8, sizeof(double))
    envs.states = <double*>align_to_cache_line(envs.memory)
    envs.environments[0] = environment
    envs.field_stride = LANES if environment.dynamics != NULL else 1
    envs.lane_stride = 1 if environment.dynamics != NULL else size
    return NO_MEMORY if envs.memory == NULL else OK


cdef inline Stream get_env_stream(VectorEnv* envs, int lane) noexcept nogil:
    return Stream(&envs.streams[lane], LANES)


cdef inline double* get_state_field(const VectorEnv* envs, int lane, Py_ssize_t i) noexcept nogil:
    return envs.states + i * envs.field_stride + lane * envs.lane_stride


cdef inline int set_failed_lane(VectorEnv* envs, int lane, int status) noexcept nogil:
    envs.failed_lane = lane
    return status


cdef inline int reset_lane(VectorEnv* envs, int lane) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(envs.environments[lane].state_size):
        get_state_field(envs, lane, i)[0] = 0
    return envs.environments[lane].reset(envs, lane)


cdef inline void copy_lane_state(VectorEnv* envs, int target, int source) noexcept nogil:
    cdef Py_ssize_t i
    envs.environments[target] = envs.environments[source]
    envs.table_states[target] = envs.table_states[source]
    copy_stream(get_env_stream(envs, target), get_env_stream(envs, source))
    for i in range(envs.environments[source].state_size):
        get_state_field(envs, target, i)[0] = get_state_field(envs, source, i)[0]
