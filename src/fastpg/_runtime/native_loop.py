"""The collector for native environments, whose loop runs in the kernel."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._jit import runtime_errors
from .._kernel import core, get_vtable_address, registry
from .._utils.signals import defer_interrupts
from .._utils.validation import NO_LIMIT, Array
from ..episodes import Episode
from ..errors import format_step_location
from .declared_arrays import DeclaredArrays, restore_arrays
from .env_spec import EnvSpec
from .heuristics import link_heuristic
from .interfaces import Collector
from .learners import Learners
from .metric_recorder import MetricRecorder
from .paused_episodes import PausedEpisodes

# The episodes that an online learner continues in its next call, and the algorithm's arrays for their slots.
type CarriedEpisodes = tuple[PausedEpisodes, DeclaredArrays]


class NativeLoop(Collector):
    """A collector with one run on each of `env_specs`. Its `fast_paths` lists the fast paths that it has installed."""

    resumes_episodes = True
    is_pausable = True

    def __init__(
        self,
        learners: Learners,
        carried: CarriedEpisodes | None,
        env_specs: Sequence[EnvSpec],
        statistics: list[core.Statistics],
        recorded: list[Episode] | None,
        in_sweep: bool,
        run_numbers: Sequence[int] = (),
        metrics: MetricRecorder | None = None,
    ) -> None:
        self._learners = learners
        self._carried = carried if learners.is_online else None
        self._env_specs = env_specs
        self._statistics = statistics
        self._step_limit = statistics[0].steps + statistics[0].remaining_steps  # A lower limit is only a pause.
        self._recorded = recorded
        self._run_numbers = run_numbers
        # The kernel appends the steps of each recorded episode, and whether it was truncated.
        self._records: list[tuple[dict[str, Array], bool]] | None = None if recorded is None else []

        distinct_specs = {id(env_spec): env_spec for env_spec in env_specs}
        kernel_envs = {
            key: spec.env.kernel_backend.create_kernel_env(None if spec.heuristic else learners.policy, spec.horizon)
            for key, spec in distinct_specs.items()
        }
        environments = [kernel_envs[id(env_spec)] for env_spec in env_specs]
        self._state_size = environments[0].state_size
        self._job = core.NativeJob(
            get_vtable_address("native"), learners.kernel, environments, statistics, self._records, in_sweep
        )
        if learners.buffer:
            learners.buffer.reserve_capacity(1, environments[0].action_count)
        self._resume_episodes()

        env_spec = env_specs[0]
        self._heuristic = link_heuristic(env_spec.heuristic, env_spec.env) if env_spec.heuristic else None
        if heuristic := self._heuristic:
            takes_index = not env_spec.env.kernel_backend.sizes.observation
            is_interpreted = heuristic.fields is None
            address = heuristic.functions["heuristic"].address
            self._job.set_heuristic(address, heuristic.parameters, takes_index, is_interpreted)
        if metrics:
            self._job.set_metrics(metrics.kernel, env_spec.env.kernel_backend.metric_offset)
        # A fast path keeps the totals of episodes, but neither penalizes nor counts the metrics of single steps.
        needs_step_metrics = metrics and (metrics.lagrange or learners.is_online)
        candidates = ["heuristic"] if heuristic else [] if needs_step_metrics else registry.FAST_PATHS
        self.fast_paths = [name for name in candidates if self._job.install_fast_path(get_vtable_address(name))]
        self._job.open()

    def _resume_episodes(self) -> None:
        """Pass the job those of an online learner's paused episodes that belong to its environments."""
        if self._carried is None:
            return
        paused, declared = self._carried
        env_specs = self._env_specs
        identity = (
            "" if len(env_specs) > 1 else f"{env_specs[0].env.kernel_backend.get_dynamics_id()} {env_specs[0].horizon}"
        )
        state_counts = np.array([env_spec.env.kernel_backend.state_count or 1 for env_spec in env_specs])
        horizons = np.array([env_spec.horizon or NO_LIMIT for env_spec in env_specs])
        paused.bind_environment(identity, self._state_size, state_counts, horizons)
        if self._learners.rollout_learner:
            self._learners.rollout_learner.set_paused_episodes(paused.records)
        self._job.set_episode_slots(paused.records, paused.states, declared.arrays)

    def run_chunk(self, seconds: float, stop_flag: Array | None = None) -> int:
        """Collect and learn for about `seconds`, and return a status, which for a single run includes its failure."""
        deadline = time.perf_counter() + seconds
        rollouts = self._learners.rollout_learner
        statistics = self._statistics[0]
        first_episode = statistics.episodes
        try:
            self._apply_restarts()  # An interrupt may have left some pending.
            while True:
                status = self._collect_steps(seconds, stop_flag)
                if status in runtime_errors.USER_FUNCTION_STATUSES:
                    raise self._create_fault_error(status)
                if status or not (rollouts and rollouts.is_full and self._learners.is_learning):
                    return status
                status = self._learners.update_if_due()
                seconds = deadline - time.perf_counter()
                self._apply_restarts()
                if status or seconds <= 0:
                    return status
        finally:
            if self._recorded is not None and self._records:
                if not statistics.remaining_steps and statistics.steps < self._step_limit:
                    # At a pause, the kernel has also recorded the episodes that will continue.
                    del self._records[statistics.episodes - first_episode :]
                self._recorded += [self._build_episode(*record) for record in self._records]
                self._records.clear()

    def close(self) -> None:
        """Do nothing, because the kernel leaves nothing open."""

    def get_run_statuses(self, status: int) -> list[int]:
        return self._job.get_statuses() if len(self._env_specs) > 1 else [status]

    @property
    def is_paused(self) -> bool:
        return True

    def get_episode_state(self) -> dict[str, Any]:
        if self._carried is None:
            return {}
        paused, declared = self._carried
        return {"paused": paused.get_state(), "actors": declared.get_named_views()}

    def restore_episode_state(self, saved: Mapping[str, Any]) -> None:
        if self._carried:
            paused, declared = self._carried
            paused.restore_state(saved["paused"])
            restore_arrays(declared.get_named_views(), saved["actors"])
            declared.rebuild_row_sets(declared.get_named_views())
            self._resume_episodes()

    def _apply_restarts(self) -> None:
        """Abandon the episodes of the lanes that the latest `TrustRegion` update has flagged."""
        rollouts = self._learners.rollout_learner
        if self._carried and rollouts and "restarts" in rollouts.algorithm_state:
            with defer_interrupts():
                if (restarts := rollouts.pop_restarts()) is not None:
                    self._carried[0].discard_episodes(restarts)

    def _collect_steps(self, seconds: float, stop_flag: Array | None) -> int:
        return self._job.run_chunk(seconds, stop_flag) or (
            self._job.get_statuses()[0] if len(self._env_specs) == 1 else 0
        )

    def _create_fault_error(self, status: int) -> BaseException:
        """Return the error for a failure in the user's model or heuristic."""
        run, episode, step = self._job.get_failure_location()
        location = format_step_location(episode, step) + (
            f" of run {self._run_numbers[run]}" if self._run_numbers else ""
        )
        functions = {
            **self._env_specs[run].env.kernel_backend.functions,
            **(self._heuristic.functions if self._heuristic else {}),
        }
        return runtime_errors.create_function_error(functions, self._job.get_fault(), status, location)

    def _build_episode(self, steps: dict[str, Array], is_truncated: bool) -> Episode:
        """Convert recorded `steps` to an `Episode`. A truncated one has an extra step, for its final observation."""
        env_spec = self._env_specs[0]
        observations = env_spec.env.kernel_backend.decode_observations(steps["indices"], steps.get("observations"))
        length = len(observations) - is_truncated
        masks = steps.get("masks")
        elapsed = steps.get("elapsed", np.ones(0))[:length]
        return Episode(
            observations[:length],
            steps["actions"][:length].astype(float if env_spec.actions.mean_count else np.int64),
            steps["rewards"][:length],
            None if masks is None else masks[:length],
            elapsed if (elapsed != 1).any() else None,
            final_observation=observations[-1] if is_truncated else None,
            final_mask=masks[-1] if is_truncated and masks is not None else None,
        )
