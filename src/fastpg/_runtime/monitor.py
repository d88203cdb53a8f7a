"""The evaluations, log entries and callbacks of a training call, which happen at fixed step counts."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Self

from .._utils import validation
from .._utils.validation import NO_LIMIT
from ..loggers import Logger
from ..runs import Run
from .counts import AgentCounts
from .env_spec import EnvSpec
from .evaluator import Evaluator
from .learners import Learners
from .metric_recorder import MetricRecorder
from .recorder import RunRecorder
from .reporting import Schedule, Totals, compute_metrics, flush_loggers, write_metrics
from .session import SessionMonitor

# The largest default interval between reports. Each is some tens of milliseconds of training.
_PYTHON_INTERVAL = 1000
_NATIVE_ROLLOUT_INTERVAL = 20_000
_NATIVE_INTERVAL = 2_000_000


class MonitorOptions(NamedTuple):
    """The arguments of `train` that observe a run."""

    callback: Callable[[Run[Any]], object] | None
    loggers: tuple[Logger, ...]
    log_every: int | None
    eval_every: int | None
    eval_env: object
    eval_episodes: int | None

    def validate(self) -> Self:
        """Return the options with validated counts."""
        if self.callback is not None and not callable(self.callback):
            raise TypeError(f"callback must be a function of the Run so far; got {self.callback!r}")
        for name, value in ("eval_env", self.eval_env), ("eval_episodes", self.eval_episodes):
            if value is not None and self.eval_every is None:
                raise TypeError(f"{name}= requires eval_every= as the number of steps between evaluations")
        return self._replace(
            log_every=validation.validate_optional_count("log_every", self.log_every),
            eval_every=validation.validate_optional_count("eval_every", self.eval_every),
            eval_episodes=validation.validate_optional_count("eval_episodes", self.eval_episodes),
        )


class Monitor(SessionMonitor):
    """The observer of one call. A *report* writes a log entry and calls the callback.

    Reports and evaluations have independent schedules, so evaluation never changes when a callback runs.
    """

    def __init__(
        self,
        options: MonitorOptions,
        learners: Learners,
        counts: AgentCounts,
        env_spec: EnvSpec,
        horizon: int | None,
        limit: int,
        metrics: MetricRecorder | None,
    ) -> None:
        """`limit` is the smaller of the call's episode and step limits, and so a lower bound on its steps."""
        self._options = options
        self._learners = learners
        self._counts = counts
        self._first_step = counts.steps
        max_interval = _PYTHON_INTERVAL
        if env_spec.is_native:
            max_interval = _NATIVE_ROLLOUT_INTERVAL if learners.rollout_learner else _NATIVE_INTERVAL
        self._reports = Schedule(options.log_every, self._first_step, limit, max_interval)
        # By default, the callback waits up to this many steps for the first episode, whose return it may read.
        self._max_callback_delay = (
            0 if options.log_every else max_interval if env_spec.has_horizon else _PYTHON_INTERVAL
        )
        has_reports = options.loggers or options.callback is not None
        self._next_report = self._reports.get_next_step(self._first_step) if has_reports else NO_LIMIT
        self._evaluator = None
        self._next_evaluation = NO_LIMIT
        if options.eval_every:
            self._evaluator = Evaluator(learners, env_spec, options.eval_env, options.eval_episodes, horizon, metrics)
            self._next_evaluation = Schedule(options.eval_every).get_next_step(self._first_step)
        self._reported_step = self._evaluated_step = self._first_step
        self._logged_totals = 0.0, 0.0, 0  # the call's reward, elapsed time and episodes at the previous log entry
        self._logged_metric_totals: dict[str, float] = {}
        self._is_episodic = env_spec.has_horizon or env_spec.has_terminal_state
        self._awaited_episode: int | None = None  # the episode count at which a postponed evaluation runs

    @property
    def next_pause(self) -> int:
        next_evaluation = NO_LIMIT if self.awaits_episode_end else self._next_evaluation
        next_step = min(self._next_report, next_evaluation)
        return NO_LIMIT if next_step == NO_LIMIT else next_step - self._first_step

    @property
    def awaits_episode_end(self) -> bool:
        return self._awaited_episode is not None

    def handle_pause(self, recorder: RunRecorder) -> bool:
        step = self._counts.steps
        is_evaluation_due = step >= self._next_evaluation
        if is_evaluation_due and self._evaluator and self._evaluator.needs_episode_boundary:
            if self._awaited_episode is None:
                self._awaited_episode = recorder.statistics.episodes + 1
            is_evaluation_due = recorder.statistics.episodes >= self._awaited_episode
        is_report_due = step >= self._next_report
        self._record_metrics(recorder, is_evaluation_due, is_report_due)
        return is_report_due and bool(len(recorder.returns) or recorder.statistics.steps >= self._max_callback_delay)

    def handle_end(self, recorder: RunRecorder) -> None:
        step = self._counts.steps
        self._record_metrics(recorder, step > self._evaluated_step, step > self._reported_step)

    def run_callback(self, build_run: Callable[[], Run[Any]]) -> bool:
        try:
            if self._options.callback is not None:
                self._options.callback(build_run())
        except StopIteration:
            return False
        return True

    def add_evaluations(self, run: Run[Any]) -> Run[Any]:
        if self._evaluator is None:
            return run
        return replace(run, evaluations=self._evaluator.evaluations, best_policy=self._evaluator.best_policy)

    def close(self) -> None:
        """Flush the loggers, and close the evaluation environment."""
        try:
            flush_loggers(self._options.loggers)
        finally:
            if self._evaluator:
                self._evaluator.close()

    def _record_metrics(self, recorder: RunRecorder, is_evaluation_due: bool, is_report_due: bool) -> None:
        """Evaluate and report as requested, and write one log entry with the metrics of both."""
        step = self._counts.steps
        metrics = {}
        if is_report_due:
            self._reported_step = step
            self._next_report = self._reports.get_next_step(step)
            if self._options.loggers:
                metrics = self._compute_training_metrics(recorder)
        if is_evaluation_due and self._evaluator:
            self._evaluated_step = step
            self._next_evaluation = Schedule(self._options.eval_every).get_next_step(step)
            self._awaited_episode = None
            metrics |= self._evaluator.evaluate_policy(step, int(recorder.lengths.max(initial=0)))
        if metrics:
            write_metrics(self._options.loggers, step, metrics)

    def _compute_training_metrics(self, recorder: RunRecorder) -> dict[str, float]:
        statistics = recorder.statistics
        reward, elapsed, first_episode = self._logged_totals
        returns = recorder.returns[first_episode:]
        self._logged_totals = statistics.total_reward, statistics.elapsed, len(recorder.returns)
        totals = Totals(
            statistics.total_reward - reward,
            statistics.elapsed - elapsed,
            len(returns),
            float(returns.sum()),
            int(recorder.lengths[first_episode:].sum()),
        )
        entry = compute_metrics(self._learners, self._counts.episodes, totals)
        return entry | self._summarize_metrics(recorder.metrics, totals) if recorder.metrics else entry

    def _summarize_metrics(self, metrics: MetricRecorder, totals: Totals) -> dict[str, float]:
        """Return the multipliers, and each metric's mean total or its rate over the steps that `totals` covers."""
        entry = {}
        for name, series in metrics.series.items():
            increase = series.statistics.total_reward - self._logged_metric_totals.get(name, 0)
            self._logged_metric_totals[name] = series.statistics.total_reward
            if totals.episode_count:
                entry[f"metrics/{name}"] = float(series.returns[-totals.episode_count :].mean())
            elif totals.elapsed and not (self._is_episodic or self._counts.episodes):
                entry[f"metrics/{name}"] = increase / totals.elapsed
        multipliers = metrics.lagrange.get_multipliers() if metrics.lagrange else {}
        return entry | {f"multipliers/{name}": value for name, value in multipliers.items()}
