cimport cython
from libc.stdint cimport int32_t, uint8_t
from libc.stdlib cimport free

from fastpg._kernel.distributions.distribution cimport ActionMap, Distribution, InitDistribution
from fastpg._kernel.features cimport feature_map
from fastpg._kernel.learners cimport workspace as workspace_types
from fastpg._kernel.linear.product cimport InitLinear, Linear
from fastpg._kernel.policy cimport critic as critics
from fastpg._kernel.utils.buffers cimport as_matrix, get_address
from fastpg._kernel.utils.lock cimport LOCK_LONG, LOCK_SHORT, acquire_spinlock, release_spinlock
from fastpg._kernel.utils.rows cimport Matrix, get_matrix_row
from fastpg._kernel.utils.status cimport BUSY, OK


cdef void init_linear(Linear* linear, size_t vtable_address, FeatureMap features, int column_count) noexcept:
    linear.active_count = features.c.active_count
    linear.column_count = column_count
    (<InitLinear>vtable_address)(linear)


cdef void bind_matrices(Matrix* matrices, list arrays) except *:
    for i, array in enumerate(arrays):
        matrices[i] = as_matrix(array)


@cython.final
cdef class SharedPolicyState:
    """The state that all learners of one policy share: the lock on θ, the default masks and the action map."""
    cdef int32_t lock
    cdef workspace_types.DefaultMasks masks
    cdef ActionMap action_map
    cdef object mask_rows, action_map_rows

    def set_default_masks(self, bint is_required, rows):
        cdef const uint8_t* mask_data = <uint8_t*>get_address(rows)
        if not acquire_spinlock(&self.lock, LOCK_SHORT):
            return BUSY
        self.masks = workspace_types.DefaultMasks(is_required, mask_data)
        self.mask_rows = rows
        release_spinlock(&self.lock)
        return OK

    def set_action_map(self, rows, bint is_rounded):
        """Set the action map from `rows`, which are the fields of an `ActionMap`, each padded to whole vectors."""
        cdef Matrix matrix = as_matrix(rows)
        cdef const double* rounding_offsets = get_matrix_row(matrix, 4) if is_rounded else NULL
        if not acquire_spinlock(&self.lock, LOCK_SHORT):
            return BUSY
        self.action_map = ActionMap(
            center=get_matrix_row(matrix, 0), scale=get_matrix_row(matrix, 1), low=get_matrix_row(matrix, 2),
            high=get_matrix_row(matrix, 3), rounding_offsets=rounding_offsets,
        )
        self.action_map_rows = rows
        release_spinlock(&self.lock)
        return OK


@cython.final
cdef class Learners:
    """A group of learners with the same policy structure. They act without learning until `set_algorithm`."""
    cdef workspace_types.Learners c
    cdef list owners
    cdef object arrays

    def __init__(
        self, FeatureMap features, size_t linear_address, size_t distribution_address, int column_count, group_sizes,
        component_indices, int mean_count, SharedPolicyState shared_state,
    ):
        cdef Distribution* distribution = &self.c.policy.distribution
        self.owners = [features, shared_state, group_sizes, component_indices]
        self.c.lock = &shared_state.lock
        self.c.default_masks = &shared_state.masks
        init_linear(&self.c.policy.linear, linear_address, features, column_count)
        distribution.group_sizes = <int32_t*>get_address(group_sizes)
        distribution.component_indices = <int32_t*>get_address(component_indices)
        distribution.mean_count = mean_count
        distribution.action_map = &shared_state.action_map
        distribution.group_count = 1 if group_sizes is None else len(group_sizes)
        distribution.logit_count = column_count
        (<InitDistribution>distribution_address)(distribution)
        distribution.extra_row_offset = features.c.size * column_count
        self.c.policy.features = features.c
        self.c.policy.column_count = column_count
        self.c.policy.row_count = features.c.size + distribution.extra_row_count
        self.c.settings.gamma = self.c.settings.score_scale = self.c.settings.batch = 1

    def __dealloc__(self):
        free(self.c.cache)

    def set_critic(self, FeatureMap features, size_t linear_address, str input_kind):
        self.owners.append(features)
        self.c.critic.features = features.c
        self.c.critic.input_kind = {
            "features": critics.POLICY_FEATURES,
            "observation": critics.OBSERVATION,
            "index": critics.INDEX_AS_SCALAR,
            "mean candidate": critics.MEAN_CANDIDATE,
            "state": critics.CRITIC_STATE,
        }[input_kind]
        init_linear(&self.c.critic.linear, linear_address, features, 1)

    def set_algorithm(self, size_t vtable_address, dict settings):
        """Set the algorithm and its `settings`, and return the declarations of the arrays that it needs."""
        default_settings: dict = self.c.settings
        self.c.settings = default_settings | settings
        self.c.learning = True
        self.c.policy.has_entropy = self.c.settings.entropy != 0
        return (<workspace_types.InitAlgorithmVTable>vtable_address)(&self.c.algorithm, &self.c)

    def set_algorithm_context(self, context, bint ignores_features):
        """Pass the struct at `context.address` to the algorithm. Only runners created afterwards use it."""
        self.owners.append(context)
        self.c.algorithm.context = <void*><size_t>context.address
        self.c.algorithm.ignores_features = ignores_features

    def bind_arrays(self, thetas, counters, critic_weights, list declared_arrays):
        """Use the given arrays, each of which has one row per learner."""
        self.arrays = (thetas, counters, critic_weights, declared_arrays[:])
        self.c.count = len(thetas)
        self.c.thetas = as_matrix(thetas)
        self.c.counters = as_matrix(counters)
        self.c.critics = as_matrix(critic_weights)
        bind_matrices(self.c.arrays, declared_arrays)

    def record_estimates(self, estimates):
        self.owners.append(estimates)
        self.c.gradient_estimates = as_matrix(estimates)

    def acquire_lock(self):
        """Lock θ until `release_lock`, and return a status. Other callers receive BUSY in the meantime."""
        return OK if acquire_spinlock(self.c.lock, LOCK_LONG) else BUSY

    def release_lock(self):
        release_spinlock(self.c.lock)

    def call_with_lock(self, function, *arguments):
        """Call `function` with θ locked and return its status, or return BUSY if θ is already locked.

        No signal handler can run between the call and the acquisition or release of the lock.
        """
        if not acquire_spinlock(self.c.lock, LOCK_LONG):
            return BUSY
        try:
            return function(*arguments)
        finally:
            release_spinlock(self.c.lock)

    def set_mode(self, bint learning, bint greedy):
        if not acquire_spinlock(self.c.lock, LOCK_SHORT):
            return BUSY
        self.c.learning = learning
        self.c.greedy = greedy
        release_spinlock(self.c.lock)
        return OK
