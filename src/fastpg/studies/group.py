"""The runs of a sweep that train in one session, and the state from which they resume after a pause."""

import copy
import time
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import numpy as np

from .._kernel import core
from .._runtime.declared_arrays import DeclaredArrays, restore_arrays
from .._runtime.learners import create_learners
from .._runtime.native_loop import CarriedEpisodes
from .._runtime.paused_episodes import PausedEpisodes
from .._runtime.probe import begin_call
from .._runtime.session import CHUNK_SECONDS, Session
from .._utils.fingerprint import compute_digest
from .._utils.validation import Array, resolve_limit
from ..algorithms import PPO, TrustRegion
from ..errors import Status, create_error
from ..features import MLP, FeatureMap, Hinges
from .outcomes import Outcome
from .plan import Plan, Setup
lazy from ..envs.identity import compute_state_digest

_CURVE_PROGRESS = np.dtype([("filled", "i8"), ("total", "f8"), ("count", "f8")])
_RUN_PROGRESS = np.dtype(
    [("episodes", "i8"), ("steps", "i8"), ("returns", _CURVE_PROGRESS), ("rewards", _CURVE_PROGRESS)]
)
_PAUSE_TIMEOUT = 1  # seconds for which a pause waits for a Gymnasium episode to end
_GIL_RELEASE_SECONDS = 0.0005

PausedState = dict[str, Any]  # plain values and arrays, by saved key


class Group:
    """Runs of the algorithm at `algorithm_index`, which write their results to `outcome`. `close` closes `setups`."""

    def __init__(
        self, plan: Plan, algorithm_index: int, runs: Array, setups: Sequence[Setup], outcome: Outcome
    ) -> None:
        self.runs = runs
        self._plan = plan
        self._algorithm_index = algorithm_index
        self._setups = setups
        self._outcome = outcome
        self._is_native = setups[0].env_spec.is_native
        self._labeled_counts = (0, 0)  # the snapshots of each curve whose features have been stored
        with ExitStack() as stack:
            for setup in setups:
                stack.callback(setup.close)
            self._initialize_outcome()
            self._session = self._open_session()
            stack.callback(self._session.close)
            self.close = stack.pop_all().close

    def _initialize_outcome(self) -> None:
        outcome = self._outcome
        policies = [setup.policy for setup in self._setups]
        if (shape := policies[0].theta.shape) != outcome.theta.shape[1:]:
            raise ValueError(f"every run's policy must have a theta of shape {outcome.theta.shape[1:]}; got {shape}")
        outcome.theta[:] = [policy.theta for policy in policies]
        outcome.snapshots[:, :1] = outcome.theta[:, None]
        if self._plan.has_per_run_features(self._algorithm_index):
            outcome.features[:] = getattr(policies[0], "features", None)

    def _open_session(self) -> Session:
        plan = self._plan
        outcome = self._outcome
        env_specs = [setup.env_spec for setup in self._setups]
        episodes, steps = plan.get_limits(self._algorithm_index)
        algorithm = plan.algorithms[self._algorithm_index]
        policy = self._setups[0].policy.create_view(outcome.theta[0])
        learners = self._learners = create_learners(policy, algorithm, outcome.theta, plan.derive_run_keys(self.runs))
        begin_call(learners, env_specs[0], episodes, steps)
        self._statistics = [self._create_statistics(i, episodes, steps) for i in range(len(self.runs))]
        self._trains_features = isinstance(algorithm, PPO | TrustRegion) and isinstance(
            policy.kernel_backend.features, MLP if isinstance(algorithm, PPO) else Hinges
        )
        if self._trains_features:
            outcome.features[0] = self._copy_features()
            if plan.snapshots and outcome.snapshot_features[0, 0] is None:  # Otherwise the run is being resumed.
                outcome.snapshot_features[0, 0] = outcome.features[0]
        carried: CarriedEpisodes | None = None
        if learners.is_online and self._is_native:
            slot_count = len(self.runs) * learners.lane_count
            carried = PausedEpisodes(slot_count), DeclaredArrays(learners.declarations, slot_count, per_slot=True)
        return Session(
            learners,
            env_specs,
            self._statistics,
            carried,
            resolve_limit(episodes),
            in_sweep=True,
            run_numbers=self.runs.tolist(),
        )

    def _create_statistics(self, index: int, episodes: int | None, steps: int | None) -> core.Statistics:
        plan = self._plan
        outcome = self._outcome
        statistics = core.Statistics(outcome.theta[index], resolve_limit(episodes), resolve_limit(steps))
        bin_count = max(resolve_limit(steps) // plan.every, 1) if plan.own_budgets else plan.bin_count
        returns = outcome.returns[index, :bin_count]
        snapshots = outcome.snapshots[index, 1:] if plan.snapshots else None
        episode_counts = outcome.episode_counts[index] if plan.axis == "steps" else None
        if plan.axis == "rewards":
            statistics.record_rewards(returns, plan.every, snapshots, outcome.durations[index])
        elif self._learners.is_online and outcome.rewards.size:
            statistics.record_returns(returns, plan.every, True, None, snapshots, episode_counts)
            statistics.record_rewards(outcome.rewards[index], plan.every, snapshots, outcome.durations[index])
        else:
            statistics.record_returns(returns, plan.every, plan.axis == "steps", None, snapshots, episode_counts)
        return statistics

    def _copy_features(self) -> FeatureMap | None:
        """Return a copy of the current features, which later updates do not modify."""
        features = self._learners.policy.kernel_backend.features
        return features and features.acquire_ownership()

    @property
    def is_over(self) -> bool:
        """Whether every run has failed or reached a limit."""
        runs = zip(self._statistics, self._outcome.status.tolist(), strict=True)
        return not any(
            statistics.remaining_episodes and statistics.remaining_steps and not status for statistics, status in runs
        )

    def run_chunk(self, stop_flag: Array) -> None:
        """Train for one chunk of time, or until `stop_flag` is set."""
        with self._learners.watch_updates(self._store_snapshot_features) if self._plan.snapshots else nullcontext():
            status = self._session.run_chunk(CHUNK_SECONDS, stop_flag)
        if not self._is_native:
            # NumPy releases and reacquires the GIL so often that no other thread would otherwise acquire it.
            time.sleep(_GIL_RELEASE_SECONDS)
        if status and status != Status.INTERRUPTED and not core.is_run_failure(status):
            raise create_error(status, f"in episode {self._statistics[0].episodes} of run {self.runs[0]}")
        self._learners.raise_any_fault()
        statuses = np.array(self._session.collector.get_run_statuses(status))
        has_failed = (statuses != Status.OK) & (statuses != Status.INTERRUPTED)
        if self._learners.rollout_learner:
            statuses[statuses == Status.DIVERGED] = Status.BAD_UPDATE
        if self._learners.policy.kernel_backend.mean_count:
            statuses[np.isin(statuses, (Status.BAD_THETA, Status.DIVERGED))] = Status.BAD_GAUSSIAN
        self._outcome.status[has_failed] = statuses[has_failed]

    def _store_snapshot_features(self, *_: object) -> None:
        """Label the snapshots since the previous update with the features then in use, and store the current ones."""
        if self._trains_features:
            outcome = self._outcome
            bin_counts = self._statistics[0].filled_bin_counts
            for start, end in zip(self._labeled_counts, bin_counts, strict=True):  # Both curves take snapshots.
                outcome.snapshot_features[0, 1 + start : 1 + end] = outcome.features[0]
            self._labeled_counts = bin_counts
            outcome.features[0] = self._copy_features()

    def write_results(self) -> None:
        """Write the current results to the outcome, and complete the curves if the runs are over."""
        outcome = self._outcome
        is_over = self.is_over
        for i, statistics in enumerate(self._statistics):
            if is_over and not outcome.status[i]:
                if statistics.episodes or self._plan.axis == "rewards":
                    statistics.finish_curves()
                if self._session.has_learned_nothing(i):
                    outcome.status[i] = Status.NONE_FINISHED
            outcome.episodes[i] = statistics.episodes
            outcome.steps[i] = statistics.steps
            if self._plan.snapshots:
                outcome.snapshots[i, 1 + max(statistics.filled_bin_counts) :] = outcome.theta[i]
                outcome.snapshot_features[i, 1 + max(statistics.filled_bin_counts) :] = outcome.features[i]
        self._store_snapshot_features()

    def pause_runs(self, stop_flag: Array) -> PausedState | None:
        """Return the state from which the runs can resume, or None if they cannot pause now."""
        collector = self._session.collector
        if not (collector.is_pausable and self._run_until_paused(stop_flag)):
            return None
        state = {"theta": self._outcome.theta, "status": self._outcome.status, "learners": self._learners.get_state()}
        return {
            "runs": self.runs,
            "problem": self._hash_problem(),
            "bookmark": collector.rng_state,
            **copy.deepcopy(state | collector.get_episode_state()),
            "positions": np.array([statistics.get_progress() for statistics in self._statistics], _RUN_PROGRESS),
        }

    def resume_runs(self, paused: PausedState) -> bool:
        """Restore the result of `pause`. Return False if the environments or the policies differ from those it had."""
        collector = self._session.collector
        rng_state = paused["bookmark"]
        if not collector.is_pausable or self._is_native != (rng_state is None):
            return False
        if rng_state is not None:
            collector.restore_environment(rng_state)
        if (problem := self._hash_problem()) is None or problem != paused["problem"]:
            return False
        restore_arrays({"theta": self._outcome.theta, "status": self._outcome.status}, paused)
        self._learners.restore_state(paused["learners"])
        collector.restore_episode_state(paused)
        for statistics, progress, status in zip(
            self._statistics, paused["positions"].tolist(), self._outcome.status, strict=True
        ):
            statistics.restore_progress(*progress)
            if status:
                statistics.exhaust_budget()
        self._labeled_counts = self._statistics[0].filled_bin_counts
        return True

    def _run_until_paused(self, stop_flag: Array) -> bool:
        """Train until the collector can be saved, and return whether that happened within `_PAUSE_TIMEOUT`."""
        collector = self._session.collector
        deadline = time.perf_counter() + _PAUSE_TIMEOUT
        collector.is_pause_requested = True
        while not collector.is_paused and not self.is_over and time.perf_counter() < deadline:
            self.run_chunk(stop_flag)
        collector.is_pause_requested = False
        return collector.is_paused

    def _hash_problem(self) -> str | None:
        """Hash the current state of the environments and the policy's features, or return None on failure."""
        env_state: Any
        if self._is_native:
            env_state = [
                (setup.env_spec.env.kernel_backend.get_dynamics_id(), setup.env_spec.horizon) for setup in self._setups
            ]
        else:
            env_state = compute_state_digest(self._setups[0].env_spec.env)
        return compute_digest((env_state, self._learners.policy.get_constructor_spec())) if env_state else None
