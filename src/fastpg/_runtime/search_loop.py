"""The collector of `ParameterSearch`, which runs each episode of a simulation with its own θ and seed."""

from typing import Any

import numpy as np

from .._kernel import core
from .._spaces.actions import MaskLike
from .._spaces.observations import Observation
from .._utils.signals import defer_interrupts
from ..algorithms.search import get_trial_theta, initialize_search, update_search
from ..episodes import Episode
from ..errors import Status, create_error
from ..policies import StateActionSoftmax
from .env_spec import EnvSpec
from .learners import Learners
from .metric_sinks import MetricSink
from .numpy_learner import NumpyLearner
from .simulation_loop import SimulationLoop

_COVARIANCE_STRIDE = 8  # every eighth decision is included in the covariance of the candidates
_FRACTION_TOLERANCE = 1e-9
_EPISODE_STREAM, _DIRECTION_STREAM, _RANDOM_ACTION_STREAM = range(3)


class SearchLoop(SimulationLoop):
    """A collector whose greedy actions follow the search's trial θ. The kernel collects no transitions.

    An episode that the step limit truncates is not learned from, and the next call repeats it.
    """

    def __init__(
        self,
        learners: Learners,
        env_spec: EnvSpec,
        statistics: core.Statistics,
        recorded: list[Episode] | None,
        episode_limit: int,
        metrics: MetricSink | None = None,
    ) -> None:
        policy = learners.policy
        if not env_spec.is_simulation or not isinstance(policy, StateActionSoftmax) or policy.features:
            raise ValueError(
                "ParameterSearch requires an envs.Simulation with candidate actions, and a StateActionSoftmax "
                f"without a feature map; got {env_spec.env!r} and {policy!r}"
            )
        assert isinstance(learners.rollout_learner, NumpyLearner)
        self._search_learners = learners
        self._learner = learners.rollout_learner
        acting_learners = Learners(policy, None, learners.theta, learners.counters["key"])
        super().__init__(acting_learners, env_spec, statistics, recorded, episode_limit, metrics)

    def _create_episode_rng(self) -> np.random.Generator:
        """Select the trial for the next episode, and return its generator, which both episodes of a pair share."""
        theta = self._policy.theta
        state = self._learner.algorithm_state
        is_current = "center" in state and np.array_equal(state["theta"], theta)
        if not is_current or self._get_remaining_fraction() > state["remaining_fraction"] + _FRACTION_TOLERANCE:
            state = initialize_search(theta)
        self._state = state | {name: state[name].copy() for name in ("covariance_sum", "covariance_count")}
        self._trial_theta = get_trial_theta(state)
        self._tie_rng = None if self._trial_theta.any() else self._create_rng(_RANDOM_ACTION_STREAM)
        return self._create_rng(_EPISODE_STREAM)

    def _get_remaining_fraction(self) -> float:
        """Return the remaining fraction of the current budget. A new budget starts a new search from the policy's θ."""
        return self._learner.remaining_fraction / float(self._learner.budget["budget_height"][0])

    def _create_rng(self, stream: int) -> np.random.Generator:
        counters = self._search_learners.counters[0]
        return np.random.default_rng([*counters["key"].tolist(), int(counters["updates"]), stream])

    def _select_custom_action(self, observation: Observation, mask: MaskLike) -> tuple[Any, Any]:
        encoded, masks = self._policy.observation_encoder.encode_step(observation, mask, "observation", "mask")
        allowed = None if masks is None else np.flatnonzero(masks[0])
        candidates = encoded[0] if allowed is None else encoded[0, allowed]
        if self._length % _COVARIANCE_STRIDE == 0 or self._state["covariance_count"] < _COVARIANCE_STRIDE:
            deviations = candidates - candidates[0]  # exactly zero for a feature that all candidates share
            deviations -= deviations.mean(axis=0)
            self._state["covariance_sum"] += deviations.T @ deviations / len(candidates)
            self._state["covariance_count"] += len(candidates) > 1
        index = self._tie_rng.integers(len(candidates)) if self._tie_rng else (candidates @ self._trial_theta).argmax()
        action = int(index if allowed is None else allowed[index]) + self._first_action
        return action, action

    @property
    def _has_custom_actions(self) -> bool:
        return True

    def _handle_empty_episode(self) -> None:
        self._search_learners.counters["updates"] += 1  # selects the next seed for the same pair

    def _count_episode(self, total_reward: float, length: int, is_finished: bool) -> None:
        super()._count_episode(total_reward, length, is_finished)
        counters = self._search_learners.counters
        with defer_interrupts():  # θ, the state and the counters must change atomically.
            counters["steps"] += length
            self._learner.budget["steps_seen"] += length
            if is_finished:
                self._learner.budget["episodes_seen"] += 1
                counters["episodes"] += 1
                self._update_policy(total_reward)

    def _update_policy(self, total_reward: float) -> None:
        counters = self._search_learners.counters
        with np.errstate(all="ignore"):
            is_finite = np.isfinite(total_reward) and np.isfinite(self._state["covariance_sum"]).all()
            if not is_finite:
                raise create_error(Status.BAD_UPDATE, f"in update {counters['updates'][0]} of ParameterSearch")
            rng = self._create_rng(_DIRECTION_STREAM)
            state = update_search(self._state, total_reward, self._get_remaining_fraction(), rng)
        self._learner.algorithm_state = state
        self._policy.theta = state["theta"]
        counters["updates"] += state["trial_count"] % 2 == 0
