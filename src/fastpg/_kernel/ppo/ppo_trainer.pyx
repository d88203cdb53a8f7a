"""PPO's update, built for each vector width. Start reading at `run_update`, at the end of `update.pxi`.

`Trainer` does not validate its arguments; its caller must allocate or check them.
"""
cimport cython

from ..estimation.schedule cimport compute_restart_probability
from ..math.random cimport sample_uniform
from ..network.layers cimport MAX_NORMALIZED_INPUT, view_layers
from ..rollout.buffer cimport get_row_start
from ..runner.job cimport PausedEpisode
from ..utils.arena cimport free_arena
from ..utils.background cimport wait_for_exit
from ..utils.buffers cimport get_address

include "../bindings/signals.pxi"
include "../network/products.pxi"
include "../network/gradient_products.pxi"
include "inputs.pxi"
include "optimizer.pxi"
include "network.pxi"
include "working_copy.pxi"
include "losses.pxi"
include "epochs.pxi"
include "output_scales.pxi"
include "update.pxi"


cdef uint64_t FIRST_RESTART_STREAM = FIRST_UPDATE_STREAM + (1ULL << 61)


cdef void draw_restarts(
    const Learner* learner, double rollout_steps, double episode_steps, Py_ssize_t lane_count, uint8_t* restarts,
    PausedEpisode* paused,
) noexcept nogil:
    cdef double lane_steps = learner.budget.step_count / lane_count
    cdef double probability
    cdef uint64_t words[4]
    cdef Stream stream = Stream(&words[0], 1)
    cdef Py_ssize_t lane
    seed_stream(stream, learner.counters.key, FIRST_RESTART_STREAM + learner.counters.update_count)
    for lane in range(lane_count):
        probability = compute_restart_probability(
            &learner.config.estimation, lane_steps, rollout_steps / lane_count, episode_steps, lane, lane_count
        )
        restarts[lane] = sample_uniform(stream) < probability
        if restarts[lane] and paused != NULL:
            paused[lane].length = 0
            paused[lane].finished_count += 1


cdef void bind_basis(BasisState* basis, dict arrays, str side) except *:
    basis.covariance = <float*>get_address(arrays.get(f"{side}_covariance"))
    basis.eigenvectors = <float*>get_address(arrays.get(f"{side}_eigenvectors"))


cdef void bind_network(NetworkState* state, parameters, sizes, theta, list optimizers) except *:
    cdef OptimizerState* optimizer
    if parameters is not None:
        view_layers(&state.layers, <double*>get_address(parameters), <int32_t*>get_address(sizes))
    state.theta = <double*>get_address(theta)
    state.output_count = theta.size // len(theta)
    for i, arrays in enumerate(optimizers):
        optimizer = &state.optimizers[i]
        optimizer.first_moment = <float*>get_address(arrays["first_moment"])
        optimizer.second_moment = <float*>get_address(arrays["second_moment"])
        optimizer.gradient_power = <float*>get_address(arrays["gradient_power"])
        bind_basis(&optimizer.left, arrays, "left")
        bind_basis(&optimizer.right, arrays, "right")


@cython.final
cdef class Trainer:
    cdef Learner learner
    cdef dict owners

    def __init__(self, buffer, tuple policy, tuple critic, budget, statistics, counters, column_slots):
        """Bind the arrays that an update reads and writes.

        `policy` and `critic` are each (MLP parameters, layer sizes, θ, optimizer arrays). The first two are None for a
        linear network.
        """
        cdef Learner* learner = &self.learner
        self.owners = {"arguments": (buffer, policy, critic, budget, statistics, counters, column_slots)}
        learner.rollout = <Rollout*><size_t>buffer.address
        learner.rollout.update = run_update
        learner.rollout.trainer = learner
        learner.budget = <Budget*>get_address(budget)
        learner.statistics = <Statistics*>get_address(statistics)
        learner.counters = <Counters*>get_address(counters)
        learner.column_slots = <int32_t*>get_address(column_slots)
        bind_network(&learner.policy, policy[0], policy[1], policy[2], policy[3])
        bind_network(&learner.critic, critic[0], critic[1], critic[2], critic[3])
        if learner.rollout.shares_inputs:
            learner.critic.layers.center = learner.policy.layers.center
            learner.critic.layers.scale = learner.policy.layers.scale

    def __dealloc__(self):
        wait_for_exit(&self.learner.thread)
        free_arena(&self.learner.arena)

    def configure(self, dict config, group_sizes, bounds, component_indices):
        """Set the `Config`, the arrays of the `ActionLayout` and the current rollout's size."""
        cdef Learner* learner = &self.learner
        self.owners["layout"] = group_sizes, bounds, component_indices
        learner.config = config | {"estimation": config}
        learner.layout = ActionLayout(
            group_sizes=<int32_t*>get_address(group_sizes),
            group_count=len(group_sizes),
            bounds=<float*>get_address(bounds),
            mean_count=len(bounds),
            component_indices=<int32_t*>get_address(component_indices),
        )
        learner.rollout.target_count = compute_rollout_steps(&learner.config, learner.budget)

    def update(self, bint uses_threads, restarts, paused_episodes, double episode_steps):
        """Learn from the rollout, and return a status. Ctrl-C raises an exception and leaves the state unchanged.

        If `restarts` is not None, it receives a flag for each lane that must restart. If `paused_episodes` is also
        given, those lanes' episodes are discarded here, so that no signal can separate that from the update.
        """
        cdef Learner* learner = &self.learner
        cdef Cancellation cancellation = Cancellation(poll_python, INFINITY, 0, False, NULL)
        cdef Py_ssize_t rollout_steps = learner.rollout.count
        cdef int status
        learner.uses_threads = uses_threads
        with nogil:
            status = run_update(learner, &cancellation)
        learner.uses_threads = False
        if status == OK and restarts is not None:
            draw_restarts(
                learner, rollout_steps, episode_steps, len(restarts), <uint8_t*>get_address(restarts),
                <PausedEpisode*>get_address(paused_episodes),
            )
        return raise_if_interrupted(status)
