"""The arrays that hold θ and an algorithm's state, with the kernel object that operates on them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np

from .._kernel import core, get_vtable_address
from .._kernel.registry import LINEAR_PRODUCTS
from .._storage.migrations.format_2 import upgrade_learner
from .._utils import validation
from .._utils.blas import call_with_one_thread
from .._utils.memory import allocate_aligned_zeros
from .._utils.signals import defer_interrupts
from .._utils.validation import NO_LIMIT, Array, FloatArray
from ..algorithms import PPO, Algorithm, Critic, RolloutAlgorithm
from ..algorithms.base import validate_action_support
from ..errors import Status, create_error
from ..features import Kind, Raw, as_feature_map
from ..policies import LinearPolicy, Policy
from .budgets import compute_remaining_fraction, initialize_budgets, renew_budgets
from .declared_arrays import Declaration, DeclaredArrays, get_field_views, resize_array, restore_arrays
from .env_spec import EnvSpec
from .interfaces import RolloutLearner, TransitionBuffer
from .numpy_buffer import NumpyBuffer
from .numpy_learner import NumpyLearner
from .ppo_buffer import CollectForPPO, PPOBuffer
from .ppo_learner import PPOLearner
from .streams import create_streams

type UpdateCallback = Callable[[float, dict[str, Array]], None]  # receives the budget's steps and the algorithm's state

_COUNT_KEYS = "updates", "episodes", "steps", "steps_to_replay", "batch_episodes", "gymnasium_calls"


def create_learners(policy: Policy, algorithm: Algorithm | None, theta: FloatArray, keys: Array) -> Learners:
    """Create the subclass of `Learners` that trains with `algorithm`."""
    learners_class = RolloutLearners if isinstance(algorithm, PPO | RolloutAlgorithm) else Learners
    return learners_class(policy, algorithm, theta, keys)


class Learners:
    """One learner for each row of `theta`, which the kernel updates. With `algorithm=None`, they only select actions.

    Attributes
    ----------
    buffer : TransitionBuffer or None
        The storage for collected transitions, in the subclasses.
    rollouts : RolloutLearner or None
        The same object as `buffer` in `RolloutLearners`, and otherwise None.
    critic_state_size : int
        The size of the state that the caller passes to the critic along with the candidates, or 0.
    """

    buffer: TransitionBuffer | None = None
    rollout_learner: RolloutLearner | None = None

    def __init__(self, policy: Policy, algorithm: Algorithm | None, theta: FloatArray, keys: Array) -> None:
        self.policy = policy
        self.algorithm = algorithm
        self.theta = theta
        self.is_online = bool(algorithm and algorithm.traits.is_online)
        self.is_learning = algorithm is not None
        self.kernel = policy.kernel_backend.create_learners()
        self.counters = np.zeros(len(theta), core.COUNTERS)
        self.counters["key"] = keys
        self.critic: FloatArray | None = None
        self.critic_state_size = 0
        self.declarations: list[Declaration | None] = []
        if algorithm is not None:
            validate_action_support(algorithm, policy.action_mapper.space)
            if critic := algorithm.get_critic_spec():
                self._set_critic(critic)
            self.declarations = self.kernel.set_algorithm(
                get_vtable_address(algorithm.traits.kernel_name), algorithm.get_kernel_settings()
            )
        self.declared = DeclaredArrays(self.declarations, len(theta), per_slot=False)
        self._bind_arrays()
        self._create_buffer()
        if algorithm and algorithm.traits.has_budget:
            weights = theta[:, :-1] if policy.kernel_backend.mean_count else theta
            initialize_budgets(self._get_budgets(), algorithm, weights.reshape(len(theta), -1).any(axis=1))
            self._apply_budgets()

    def _set_critic(self, critic: Critic) -> None:
        policy = self.policy
        critic_features = None if critic.features is None else as_feature_map(critic.features)
        if policy.kernel_backend.feature_kind == Kind.CANDIDATES:
            features = (critic_features or Raw(len(policy.theta) + 1)).kernel_map
            input_kind = "state" if critic_features else "mean candidate"
            self.critic_state_size = critic_features.n_inputs if critic_features else 0
        elif critic_features is None:
            features = policy.kernel_backend.get_kernel_features()
            input_kind = "features"
        else:
            input_count = policy.features.n_inputs if isinstance(policy, LinearPolicy) else 1
            if critic_features.n_inputs != input_count:
                raise ValueError(
                    f"the critic's features must have n_inputs={input_count}, the size of an observation; "
                    f"got {critic_features.n_inputs}"
                )
            features = critic_features.kernel_map
            input_kind = "observation" if isinstance(policy, LinearPolicy) else "index"
        self.kernel.set_critic(features, get_vtable_address(LINEAR_PRODUCTS[features.kind]), input_kind)
        self.critic = allocate_aligned_zeros((len(self.theta), features.size))

    def _bind_arrays(self) -> None:
        self.kernel.bind_arrays(self.theta, self.counters, self.critic, self.declared.arrays)

    def _create_buffer(self) -> None:
        """Do nothing. A subclass creates its `buffer` here, before the budgets are initialized."""

    def set_mode(self, learning: bool, greedy: bool = False) -> None:
        self.policy.kernel_backend.check_status(self.kernel.set_mode(learning, greedy))
        self.is_learning = learning

    @contextmanager
    def lock_theta(self) -> Iterator[None]:
        """Lock θ, so that any other caller that uses it fails."""
        self.policy.kernel_backend.check_status(self.kernel.acquire_lock())
        try:
            yield
        finally:
            self.kernel.release_lock()

    @property
    def lane_count(self) -> int:
        """Number of concurrent episodes of an online learner on a native environment."""
        return 1

    @property
    def pending_step_count(self) -> int:
        """Number of steps in `buffer` that no update has used yet."""
        return self.buffer.transition_count if self.buffer else 0

    def call_with_blas_limit[Result](self, function: Callable[[], Result]) -> Result:
        """Call `function`, with BLAS limited to one thread if it may run updates in NumPy."""
        return function()

    def watch_updates(self, callback: UpdateCallback) -> AbstractContextManager[None]:
        """Return a context in which `callback` is called after each update from a rollout."""
        return nullcontext()

    def update_if_due(self) -> int:
        """Run an update for each full rollout, and return a status."""
        return 0

    def get_hyperparameters(self) -> dict[str, Any]:
        """Return the algorithm's hyperparameters, with the resolved `budget`."""
        if self.algorithm is None:
            return {}
        values = (
            self.rollout_learner.get_hyperparameters()
            if self.rollout_learner
            else dict(self.algorithm.get_hyperparameter_values())
        )
        if self.algorithm.traits.has_budget and values["budget"] is None:
            budgets = self._get_budgets()
            step_count = int(budgets["steps_until"][0] - budgets["steps_from"][0])
            values["budget"] = step_count if step_count < NO_LIMIT // 2 else None
        return values

    def begin_call(self, env_spec: EnvSpec, episodes: int | None, steps: int | None) -> None:
        """Prepare the budgets for a training call with these limits."""
        if self.algorithm is None:
            return
        self.algorithm.validate_code_loaded()
        if self.algorithm.traits.has_budget:
            with defer_interrupts():  # The fields of a budget must change atomically.
                renew_budgets(self._get_budgets(), self.algorithm, episodes, steps, self.pending_step_count)
                self._apply_budgets()

    def end_call(self, resumes_episodes: bool) -> None:
        """Release the lanes of a call. `resumes_episodes` says whether its episodes continue in the next call."""

    def create_call_stream(self) -> Array:
        """Count a call on a Gymnasium environment, and return a random stream that is unique to that call."""
        self.counters["gymnasium_calls"] += 1
        return np.asarray(create_streams(self.counters["key"][0], [-1 - int(self.counters["gymnasium_calls"][0])])[0])

    def count_budget_steps(self) -> float:
        """Return the steps that the first learner has collected under all of its budgets."""
        return float(self._get_budgets()["steps_seen"][0]) + self.pending_step_count

    @property
    def remaining_fraction(self) -> float:
        """The fraction of the first learner's schedule that remains, or 1 if the algorithm has no budget."""
        has_budget = self.algorithm and self.algorithm.traits.has_budget
        return compute_remaining_fraction(self._get_budgets()) if has_budget else 1.0

    def _get_budgets(self) -> dict[str, Array]:
        return self.declared.get_named_views()

    def _apply_budgets(self) -> None:
        """Do nothing, because the kernel reads the budgets directly."""

    def raise_any_fault(self) -> None:
        """Raise the error of a user's feature map if it has failed, which the kernel reports as an overflow."""
        for owner in self.policy, self.algorithm and self.algorithm.get_critic_spec():
            if features := getattr(owner, "features", None):
                features.raise_pending_error()

    def raise_for_status(self, status: int, episode: int) -> None:
        """Raise the error for a single learner's `status` if that is negative."""
        if status < 0:
            self.raise_any_fault()
            self._raise_status_error(status, episode)

    def _raise_status_error(self, status: int, episode: int) -> None:
        self.policy.kernel_backend.check_status(status, f"in episode {episode}")

    def validate_critic_states(self, name: str, values: object, count: int) -> FloatArray | None:
        """Validate the `count` states for the critic of a `StateActionSoftmax`, passed as the parameter `name`."""
        if (values is None) != (self.critic_state_size == 0):
            raise ValueError(
                f"{name}= must be passed if and only if the policy is a StateActionSoftmax whose Critic has features"
            )
        if values is None:
            return None
        states = validation.validate_numeric(name, values)
        return validation.validate_floats(
            name, states[:, None] if states.ndim == 1 else states, (count, self.critic_state_size)
        )

    def get_arrays(self) -> list[Array]:
        """Return every array that has a row for each learner."""
        return [array for array in (self.theta, self.counters, self.critic, *self.declared.arrays) if array is not None]

    def resize_arrays(self, used_count: int, capacity: int) -> None:
        """Reallocate the arrays for `capacity` learners, and copy the first `used_count`."""
        self.theta, self.counters, self.critic, *self.declared.arrays = (  # type: ignore[assignment]
            None if array is None else resize_array(array, used_count, capacity)
            for array in (self.theta, self.counters, self.critic, *self.declared.arrays)
        )
        self._bind_arrays()

    def get_state(self, count: int | None = None) -> dict[str, Any]:
        """Return views of all state except θ by saved key, for the first `count` learners."""
        return self._get_common_arrays(count) | {
            name: array[:count] for name, array in self.declared.get_named_views().items()
        }

    def restore_state(self, saved: Mapping[str, Any], count: int | None = None) -> None:
        """Validate and restore the result of `get_state`."""
        self._restore_arrays(self.get_state(count), upgrade_learner(saved))

    def _get_common_arrays(self, count: int | None) -> dict[str, Array]:
        critic = {} if self.critic is None else {"critic": self.critic}
        return {name: array[:count] for name, array in (get_field_views(self.counters) | critic).items()}

    def _restore_arrays(self, arrays: dict[str, Array], saved: Mapping[str, Any]) -> None:
        """Fill `arrays` from `saved`, and validate the values that the kernel uses without checking."""
        restore_arrays(arrays, saved)
        for name in _COUNT_KEYS:
            validation.validate_indices(name, arrays[name], NO_LIMIT)
        is_tabular_softmax = (
            self.policy.kernel_backend.feature_kind == Kind.TABULAR and self.policy.action_mapper.space is None
        )
        validation.validate_indices("batch_is_uncentred", arrays["batch_is_uncentred"], 2 if is_tabular_softmax else 1)
        self.declared.rebuild_row_sets(arrays)


class CollectingLearners(Learners):
    """A learner that fills a buffer for a `RolloutLearner`, whose `collector_algorithm` it takes, and never updates."""

    buffer: TransitionBuffer

    def _create_buffer(self) -> None:
        if isinstance(self.algorithm, CollectForPPO):
            self.buffer = PPOBuffer(self.policy, self.kernel)
        else:
            self.buffer = NumpyBuffer(self.policy, 1, self.declared, self._bind_arrays)


class RolloutLearners(Learners):
    """A single learner whose transitions the kernel collects, and which `rollouts` updates from each full rollout."""

    algorithm: PPO | RolloutAlgorithm
    rollout_learner: RolloutLearner

    def __init__(self, policy: Policy, algorithm: Algorithm | None, theta: FloatArray, keys: Array) -> None:
        super().__init__(policy, algorithm, theta, keys)
        self._update_callbacks: list[UpdateCallback] = []

    def _create_buffer(self) -> None:
        if isinstance(self.algorithm, PPO):
            self.rollout_learner = PPOLearner(self.policy, self.algorithm, self.counters, self.kernel)
        else:
            self.rollout_learner = NumpyLearner(
                self.policy, self.algorithm, self.counters, self.declared, self._bind_arrays
            )
        self.buffer = self.rollout_learner

    def set_mode(self, learning: bool, greedy: bool = False) -> None:
        self.policy.kernel_backend.check_status(self.kernel.set_mode(learning, greedy))
        if learning != self.is_learning:
            self.rollout_learner.unlink_all_slots()  # While learning is off, episodes continue without being collected.
        self.is_learning = learning

    @property
    def lane_count(self) -> int:
        return self.rollout_learner.lane_count

    def call_with_blas_limit[Result](self, function: Callable[[], Result]) -> Result:
        return call_with_one_thread(function) if self.rollout_learner.uses_blas and self.is_learning else function()

    @contextmanager
    def watch_updates(self, callback: UpdateCallback) -> Iterator[None]:
        self._update_callbacks.append(callback)
        try:
            yield
        finally:
            self._update_callbacks.remove(callback)

    def update_if_due(self) -> int:
        while self.is_learning and self.rollout_learner.is_full:
            if status := self.kernel.call_with_lock(self.rollout_learner.run_update):
                return status
            for callback in self._update_callbacks:
                callback(float(self.rollout_learner.budget["steps_seen"][0]), self.rollout_learner.algorithm_state)
        return 0

    def begin_call(self, env_spec: EnvSpec, episodes: int | None, steps: int | None) -> None:
        self.rollout_learner.set_environment(env_spec)
        super().begin_call(env_spec, episodes, steps)

    def end_call(self, resumes_episodes: bool) -> None:
        self.rollout_learner.set_restartable_lanes(0)
        if not resumes_episodes:
            self.rollout_learner.unlink_all_slots()

    def _get_budgets(self) -> dict[str, Array]:
        return self.rollout_learner.budget

    def _apply_budgets(self) -> None:
        self.rollout_learner.resolve_settings()

    def _raise_status_error(self, status: int, episode: int) -> None:
        if status == Status.DIVERGED:
            if self.policy.kernel_backend.features:
                self.policy.kernel_backend.features.validate_parameter_arrays()
            raise create_error(
                Status.BAD_UPDATE, f"in update {self.counters['updates'][0]} of {self.algorithm.display_name}"
            )
        super()._raise_status_error(status, episode)

    def get_state(self, count: int | None = None) -> dict[str, Any]:
        return self._get_common_arrays(count) | {"rollout": self.rollout_learner.get_state()}

    def restore_state(self, saved: Mapping[str, Any], count: int | None = None) -> None:
        saved = upgrade_learner(saved)
        self.rollout_learner.restore_state(saved["rollout"])
        self._restore_arrays(self._get_common_arrays(count), saved)
