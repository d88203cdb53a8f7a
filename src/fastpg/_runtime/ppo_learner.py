"""The state of a PPO learner: its critic, optimizers, budget and buffer, and the kernel's trainer that updates them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._kernel import core, load_module
from .._spaces.actions import create_discrete_actions
from .._storage.migrations.format_2 import is_numpy_ppo_state
from .._utils import validation
from .._utils.threads import has_thread_pool
from .._utils.validation import NO_LIMIT, Array, FloatArray
from ..algorithms import PPO
from ..algorithms.estimation import INITIAL_STATE
from ..algorithms.ppo.config import DEFAULT_HIDDEN_SIZES, Problem, choose_lane_count, resolve_config
from ..features import MLP, Kind
from ..features.mlp import MAX_DENSE_INPUTS
from ..policies import Policy
from .budgets import allocate_budget
from .declared_arrays import get_field_views, restore_arrays
from .env_spec import EnvSpec, describe_problem
from .interfaces import RolloutLearner
from .ppo_buffer import CollectForPPO, PPOBuffer, TableShape
from .streams import CRITIC_WEIGHTS, derive_generator

# Saved keys, in the order of the fields of `Statistics` in the kernel's ppo/state.pxd.
_INITIAL_STATISTICS = INITIAL_STATE | {
    "optimizer_steps": 0,
    "step_size_factor": 1,
    "value_mean": 0,
    "value_std": 1,
    "noise_cost": 0,
    "entropy": 0,
    "step_size": 0,
}
_STATISTICS = np.dtype([(name, "f8") for name in _INITIAL_STATISTICS])


class Network:
    """A linear head θ on an optional MLP, with the optimizer's arrays for each tensor in the kernel's order."""

    def __init__(
        self, mlp: MLP | None, theta: FloatArray, inputs: TableShape, mean_count: int, uses_soap: bool
    ) -> None:
        self.mlp = mlp
        self.theta = theta
        input_count, is_sparse = inputs
        output_count = theta[0].size
        shapes = [(input_count, output_count)]
        if mlp:
            shapes = [(len(weights) + 1, weights.shape[1]) for weights in mlp.weights]
            shapes.append((output_count, mlp.n_features))
        # An update sees only the active rows of a sparse first layer, so that layer is never rotated.
        self.optimizers = [
            _allocate_optimizer(shape, uses_soap and not (is_sparse and i == 0)) for i, shape in enumerate(shapes)
        ]
        if mean_count:
            self.optimizers.append(_allocate_optimizer((1, mean_count), False))

    def get_kernel_arguments(self) -> tuple[Any, ...]:
        return *(self.mlp.get_kernel_parameters() if self.mlp else (None, None)), self.theta, self.optimizers

    def restore_optimizers(self, saved: list[Mapping[str, Any]]) -> None:
        for arrays, saved_arrays in zip(self.optimizers, saved, strict=True):
            restore_arrays(arrays, saved_arrays)


def _allocate_optimizer(shape: tuple[int, int], is_rotated: bool) -> dict[str, Array]:
    arrays: dict[str, Array] = {name: np.zeros(shape, np.float32) for name in ("first_moment", "second_moment")}
    arrays["gradient_power"] = np.zeros(1, np.float32)
    for side, size in zip(("left", "right"), shape, strict=True):
        if is_rotated and 1 < size <= MAX_DENSE_INPUTS + 1:
            arrays[f"{side}_covariance"] = np.zeros((size, size), np.float32)
            arrays[f"{side}_eigenvectors"] = np.eye(size, dtype=np.float32)
    return arrays


class PPOLearner(PPOBuffer, RolloutLearner):
    """A `RolloutLearner` whose updates run in the kernel."""

    collector_algorithm = CollectForPPO()
    needs_episode_steps = True

    def __init__(self, policy: Policy, algorithm: PPO, counters: Array, kernel_learners: core.Learners) -> None:
        super().__init__(policy, kernel_learners)
        self._algorithm = algorithm
        self._counters = counters
        self._budget_array, self.budget = allocate_budget()
        self._statistics = np.array([tuple(_INITIAL_STATISTICS.values())], _STATISTICS)
        self.algorithm_state = get_field_views(self._statistics.reshape(()))
        self._problem = Problem()
        self._lane_count = 1
        self._restartable_count = 0
        self._paused_episodes: Array | None = None

        uses_soap = algorithm.optimizer != "adam"
        policy_inputs = self.feature_shape or self.observation_shape
        self.policy_network = Network(
            policy.kernel_backend.get_mlp(), policy.theta, policy_inputs, policy.kernel_backend.mean_count, uses_soap
        )
        self.critic = self._create_critic(uses_soap)
        column_slots = np.zeros(max(self.observation_shape[0], policy_inputs[0]), np.int32)
        networks = self.policy_network.get_kernel_arguments(), self.critic.get_kernel_arguments()
        self._trainer = load_module("ppo_trainer").Trainer(
            self.kernel, *networks, self._budget_array, self._statistics, counters, column_slots
        )

    def _create_critic(self, uses_soap: bool) -> Network:
        """Create a table of values for a tabular policy, and otherwise an MLP of the policy's or the default sizes."""
        input_count = self.observation_shape[0]
        mlp = None
        if self._policy.kernel_backend.feature_kind != Kind.TABULAR:
            sizes = self.policy_network.mlp.hidden_sizes if self.policy_network.mlp else DEFAULT_HIDDEN_SIZES
            mlp = MLP(input_count, sizes, rng=derive_generator(self._counters["key"][0], CRITIC_WEIGHTS))
        theta = np.zeros((mlp.n_features if mlp else input_count, 1))
        return Network(mlp, theta, self.observation_shape, 0, uses_soap)

    def _estimate_steps(self) -> float:
        limits = (self.budget[f"{unit}_until"][0] - self.budget[f"{unit}_from"][0] for unit in ("steps", "episodes"))
        return float(self.budget["steps_from"][0] + self._problem.estimate_steps(*limits))

    @property
    def lane_count(self) -> int:
        return self._lane_count

    def count_gymnasium_lanes(self, env_spec: EnvSpec, step_limit: int, episode_limit: int) -> int:
        total_steps = self._problem.estimate_steps(step_limit, episode_limit)
        return min(self._lane_count, choose_lane_count(self._problem, total_steps, self.size))

    def set_environment(self, env_spec: EnvSpec) -> None:
        previous = self._problem
        self._problem = describe_problem(env_spec)._replace(
            episode_steps=previous.episode_steps, has_constraints=previous.has_constraints
        )

    def set_constrained(self, has_constraints: bool) -> None:
        self._problem = self._problem._replace(has_constraints=has_constraints)

    def set_episode_steps(self, step_count: int | None) -> None:
        self._problem = self._problem._replace(episode_steps=step_count)

    def resolve_settings(self) -> None:
        total_steps = self._estimate_steps() if self.budget["budget_is_firm"][0] else math.inf
        self.config = resolve_config(self._algorithm, self._policy, self._problem, total_steps)
        if self.budget["prior_steps"][0]:
            self.algorithm_state["seeks_novelty"][...] = 0
        actions = self._policy.action_mapper.space or create_discrete_actions(self._logit_count)
        group_sizes = np.array(actions.group_sizes, np.int32)
        self._trainer.configure(self.config.to_dict(), group_sizes, actions.sample_bounds, actions.component_indices)
        self._lane_count = choose_lane_count(self._problem, self._estimate_steps(), self.size)

    def set_restartable_lanes(self, lane_count: int) -> None:
        self._restartable_count = lane_count
        self._paused_episodes = None
        self.restarts = None

    def set_paused_episodes(self, records: Array) -> None:
        self.kernel.unlink_slots(np.flatnonzero(records["length"] == 0))
        self.set_restartable_lanes(len(records))
        self._paused_episodes = records

    def unlink_all_slots(self) -> None:
        self.kernel.unlink_all_slots()

    def _can_restart_lanes(self) -> bool:
        """Allow restarts until they could bias the returns: until an episode ends, or in a long horizon terminates."""
        if self._problem.has_long_horizon:
            return bool(self._restartable_count and not self.algorithm_state["has_terminated"])
        # With no step limit or horizon, the caller waits for episodes to end, which restarts would delay.
        has_limit = self._problem.horizon or self.budget["steps_until"][0] < NO_LIMIT / 2
        return bool(self._restartable_count and has_limit and not self._counters["episodes"][0])

    def run_update(self) -> int:
        restarts = np.zeros(self._restartable_count, bool) if self._can_restart_lanes() else None
        episode_steps = 0 if self._problem.has_long_horizon else self._problem.horizon or self._problem.episode_steps
        status = int(self._trainer.update(has_thread_pool(), restarts, self._paused_episodes, episode_steps or 0))
        self.restarts = restarts if self._paused_episodes is None else None
        return status

    def get_hyperparameters(self) -> dict[str, Any]:
        """Return the values in use. A scheduled γ or λ is that of the latest update."""
        config = self.config
        mlp = self._policy.kernel_backend.get_mlp()
        scheduled_gamma = float(self.algorithm_state["gamma"]) or 1 - 1 / config.continuing.initial_horizon
        gamma = config.gamma if config.gamma >= 0 else scheduled_gamma
        values = {name: getattr(config, name) for name in ("alpha", "clip", "epochs", "minibatches", "entropy")}
        values |= {
            "gamma": gamma,
            "lam": float(self.algorithm_state["lam"]) or config.continuing.initial_lam,
            "budget": int(self._estimate_steps() - self.budget["steps_from"][0]),
        }
        values |= {"rollout_steps": self.size, "optimizer": config.optimizer, "critic_alpha": config.critic_alpha}
        return values | ({"hidden_sizes": mlp.hidden_sizes} if mlp else {})

    def get_state(self) -> dict[str, Any]:
        return {
            "problem": {
                "is_native": self._problem.is_native,
                "horizon": self._problem.horizon,
                "observation_size": self._problem.observation_size,
                "episode_steps": self._problem.episode_steps,
            },
            "budget": self.budget,
            "statistics": get_field_views(self._statistics),
            "buffer": self.read_arrays(),
            "policy_optimizers": self.policy_network.optimizers,
            "critic_optimizers": self.critic.optimizers,
            "critic_theta": self.critic.theta,
            "critic_layers": self.critic.mlp and self.critic.mlp.__getstate__(),
        }

    def restore_state(self, saved: Mapping[str, Any]) -> None:
        restore_arrays(self.budget, saved["budget"])
        if not is_numpy_ppo_state(saved):
            self._restore_learned_state(saved)
        self.resolve_settings()

    def _restore_learned_state(self, saved: Mapping[str, Any]) -> None:
        problem = saved["problem"]
        self._problem = Problem(
            validation.validate_flag("is_native", problem["is_native"]),
            validation.validate_optional_count("horizon", problem["horizon"]),
            validation.validate_count("observation_size", problem["observation_size"]),
            validation.validate_optional_count("episode_steps", problem["episode_steps"]),
        )
        restore_arrays(get_field_views(self._statistics), saved["statistics"])
        restore_arrays({"critic_theta": self.critic.theta}, saved)
        if self.critic.mlp:
            for name in ("weights", "biases", "center", "scale"):
                setattr(self.critic.mlp, name, saved["critic_layers"][name])
        self.policy_network.restore_optimizers(saved["policy_optimizers"])
        self.critic.restore_optimizers(saved["critic_optimizers"])
        self.validate_arrays(saved["buffer"])
        self.write_arrays(saved["buffer"])
