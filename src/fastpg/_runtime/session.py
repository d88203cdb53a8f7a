"""The driver of a call, which runs a collector in chunks between which Python reads results and handles Ctrl-C."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from .._kernel import core
from .._utils import validation
from .._utils.threads import use_thread_pool
from .._utils.validation import NO_LIMIT, Array
from ..episodes import Episode
from ..errors import Status, create_error
from ..runs import Run
from .env_spec import EnvSpec
from .interfaces import Collector
from .learners import Learners
from .metric_recorder import MetricRecorder
from .native_loop import CarriedEpisodes, NativeLoop
from .progress import Progress
from .recorder import ImprovementCallback, RunRecorder
from .stop_iteration import StopIterationGuard
from .target import STEPS_BETWEEN_CHECKS, Target
from .threaded_loop import ThreadedLoop
from .workers import SERIAL, WorkerOptions
lazy from ..envs.instance_checks import reserve_env
lazy from .lane_loop import LaneLoop, count_lanes
lazy from .lanes import create_single_loop
lazy from .vector_loop import VectorLoop

CHUNK_SECONDS = 0.05
_SHORT_EPISODE_STEPS = 1000
_MAX_REPLAY_STEPS = 10_000  # of a native episode that a pause may interrupt, unless pauses are further apart


class Session:
    """The collection for one run on each of `env_specs`. Only native environments support more than one run.

    Parameters
    ----------
    learners : Learners
        One learner for each run.
    env_specs : sequence of EnvSpec
        The environment of each run. The caller closes them.
    statistics : list of Statistics
        The limits and the curves of each run.
    carried : CarriedEpisodes or None
        The episodes that an online learner continues on a native environment.
    episode_limit : int
        The number of episodes after which each run ends.
    recorded : list of Episode, optional
        The list to which recorded episodes are appended.
    workers : WorkerOptions, optional
        The threads or the executor that may share the collection.
    in_sweep : bool, default=False
        Whether the results must equal those of a sweep, which uses one Gymnasium environment for each run.
    run_numbers : sequence of int, optional
        The number of each run in its sweep, for error messages.
    metrics : MetricRecorder, optional
        The recorder of a single run's metrics.
    """

    def __init__(
        self,
        learners: Learners,
        env_specs: Sequence[EnvSpec],
        statistics: list[core.Statistics],
        carried: CarriedEpisodes | None,
        episode_limit: int,
        *,
        recorded: list[Episode] | None = None,
        workers: WorkerOptions = SERIAL,
        in_sweep: bool = False,
        run_numbers: Sequence[int] = (),
        metrics: MetricRecorder | None = None,
    ) -> None:
        if learners.critic_state_size:
            raise ValueError("a Critic with its own features needs state= with the candidates, which only act() takes")
        self._learners = learners
        self._env_specs = env_specs
        self._statistics = statistics
        self._episode_limit = episode_limit
        self._metrics = metrics
        self.collector: Collector
        if not env_specs[0].is_native:
            self.collector = self._create_gymnasium_collector(recorded, workers, in_sweep)
        elif (
            workers.thread_count > 1
            and carried
            and learners.rollout_learner
            and learners.is_learning
            and recorded is None
            and metrics is None
        ):
            self.collector = ThreadedLoop(learners, carried, env_specs[0], statistics[0], workers.thread_count)
        else:
            self.collector = NativeLoop(
                learners, carried, env_specs, statistics, recorded, in_sweep, run_numbers, metrics
            )

    def _create_gymnasium_collector(
        self, recorded: list[Episode] | None, workers: WorkerOptions, in_sweep: bool
    ) -> Collector:
        learners = self._learners
        env_spec = self._env_specs[0]
        statistics = self._statistics[0]
        metrics = self._metrics
        if env_spec.is_vectorized:
            if env_spec.heuristic:
                raise TypeError(
                    "a function cannot be evaluated on a vector environment; pass a single environment or its id"
                )
            return VectorLoop(learners, env_spec, statistics, recorded, self._episode_limit, metrics)
        if learners.rollout_learner:
            if env_spec.env_factory and learners.is_learning and not in_sweep:
                count = count_lanes(
                    learners.rollout_learner, env_spec, statistics.remaining_steps, self._episode_limit, workers
                )
                if count > 1:
                    return LaneLoop(
                        learners, env_spec, statistics, recorded, self._episode_limit, count, workers, metrics
                    )
            learners.rollout_learner.set_restartable_lanes(1)
        return create_single_loop(learners, env_spec, statistics, recorded, self._episode_limit, metrics)

    def run_chunk(self, seconds: float, stop_flag: Array | None = None) -> int:
        """Collect and learn for about `seconds`, or until `stop_flag` is set, and return a status."""
        return self._learners.call_with_blas_limit(lambda: self.collector.run_chunk(seconds, stop_flag))

    def has_learned_nothing(self, index: int) -> bool:
        """Return whether run `index` needs complete episodes, but spent all its steps in one that has no horizon."""
        statistics = self._statistics[index]
        needs_episodes = self._learners.is_learning and not self._learners.is_online
        is_in_first_episode = statistics.steps > 0 and not statistics.episodes
        return needs_episodes and is_in_first_episode and not self._env_specs[index].has_horizon

    def close(self) -> None:
        self._learners.end_call(self.collector.resumes_episodes)
        self.collector.close()


class SessionMonitor(Protocol):
    """An observer for which a `RunSession` pauses at fixed step counts."""

    @property
    def next_pause(self) -> int:
        """The step count of the call at which to pause next."""

    @property
    def awaits_episode_end(self) -> bool:
        """Whether also to pause when the current episode ends."""

    def handle_pause(self, recorder: RunRecorder) -> bool:
        """Evaluate and log if either is due, and return whether the callback is due."""

    def handle_end(self, recorder: RunRecorder) -> None:
        """Evaluate and log the final step, unless `handle_pause` has done so."""

    def run_callback(self, build_run: Callable[[], Run[Any]]) -> bool:
        """Call the user's callback, if there is one, and return whether training continues."""

    def add_evaluations(self, run: Run[Any]) -> Run[Any]:
        """Return `run` with the evaluations so far."""


class _EarlyStop(BaseException):
    """Raised to end training immediately, when an update reaches the target or a callback raises StopIteration."""


class RunSession(Session):
    """A session of one run, with a progress bar, a monitor and early stopping, whose result is a `Run`."""

    def __init__(
        self,
        learners: Learners,
        env_spec: EnvSpec,
        episodes: int | None,
        steps: int | None,
        record: bool,
        agent: Any,  # an Agent or None, which belongs to a higher layer
        target: float | None = None,
        workers: WorkerOptions = SERIAL,
        in_sweep: bool = False,
        test_improvement: ImprovementCallback | None = None,
        monitor: SessionMonitor | None = None,
        metrics: MetricRecorder | None = None,
    ) -> None:
        self._lagrange = metrics.lagrange if metrics and learners.is_learning else None
        self._monitor = monitor
        self._step_limit = validation.resolve_limit(steps)
        self._thread_pool = use_thread_pool(workers.thread_count) if workers.is_parallel else nullcontext()
        self._target = None if target is None else Target(target)
        self._has_reached_target = False
        self._may_be_continuing = target is not None and not (env_spec.has_horizon or env_spec.has_terminal_state)
        self._recorder = RunRecorder(
            learners, episodes, steps, validation.validate_flag("record", record), agent, test_improvement, metrics
        )
        super().__init__(
            learners,
            [env_spec],
            [self._recorder.statistics],
            agent and agent._get_carried_state(),
            validation.resolve_limit(episodes),
            recorded=self._recorder.episodes,
            workers=workers,
            in_sweep=in_sweep,
            metrics=metrics,
        )

    @property
    def statistics(self) -> core.Statistics:
        return self._recorder.statistics

    def run_to_completion(
        self, progress: bool | None = False, after_chunk: Callable[[], object] | None = None
    ) -> Run[Any]:
        """Run until a limit or the target is reached, or a callback raises StopIteration. Then close the session."""
        return self._learners.call_with_blas_limit(lambda: self._run_and_close(progress, after_chunk))

    def build_run(self) -> Run[Any]:
        """Return the results so far."""
        run = self._recorder.build_run(self.collector)
        return self._monitor.add_evaluations(run) if self._monitor else run

    def _run_and_close(self, progress: bool | None, after_chunk: Callable[[], object] | None) -> Run[Any]:
        is_stopped_early = False
        try:
            with StopIterationGuard("user code"):
                self._run_chunks(progress, after_chunk)
            if self.has_learned_nothing(0) and not self._is_episode_resumable():
                raise create_error(Status.NONE_FINISHED)
        except _EarlyStop:
            is_stopped_early = True
        finally:
            self.close()
        if self._monitor and self.statistics.steps:
            with StopIterationGuard("user code"):
                self._monitor.handle_end(self._recorder)
            if not is_stopped_early:
                with self._reserve_env():
                    self._monitor.run_callback(self.build_run)
        return self.build_run()

    def _reserve_env(self) -> AbstractContextManager[None]:
        env_spec = self._env_specs[0]
        return nullcontext() if env_spec.is_native else reserve_env(env_spec.env)

    def _is_finished(self) -> bool:
        statistics = self._recorder.statistics
        return statistics.episodes >= self._episode_limit or not statistics.remaining_steps or self._has_reached_target

    def _run_chunks(self, progress: bool | None, after_chunk: Callable[[], object] | None) -> None:
        monitor = self._monitor
        statistics = self._recorder.statistics
        counts_steps = self._episode_limit == NO_LIMIT
        total, unit = (statistics.remaining_steps, "step") if counts_steps else (self._episode_limit, "episode")
        with (
            self._reserve_env(),
            Progress(progress, total, unit) as bar,
            self._learners.watch_updates(self._handle_update),
            self._thread_pool,
        ):
            while not self._is_finished():
                self._run_recorded_chunk()
                bar.set_progress(
                    statistics.steps if counts_steps else statistics.episodes, self._recorder.chunk_returns
                )
                if after_chunk:
                    after_chunk()
                is_callback_due = monitor and not self._is_finished() and monitor.handle_pause(self._recorder)
                if monitor and is_callback_due and not monitor.run_callback(self.build_run):
                    raise _EarlyStop

    def _run_recorded_chunk(self) -> None:
        """Run one chunk, which ends no later than the next pause or check of the target, and record its episodes."""
        statistics = self._recorder.statistics
        last_episode = min(self._episode_limit, self._target.next_check_episode if self._target else NO_LIMIT)
        pause_step, ends_with_episode = self._plan_pause()
        # Without rollouts, the Lagrange multipliers are updated at pauses.
        lagrange = None if self._learners.rollout_learner else self._lagrange
        if lagrange and lagrange.count_remaining() <= 0:
            lagrange.update_values(self._learners.remaining_fraction)
        if lagrange and self._learners.is_online:
            pause_step = min(pause_step, statistics.steps + lagrange.count_remaining())
        elif lagrange:
            last_episode = min(last_episode, statistics.episodes + lagrange.count_remaining())
        self._recorder.begin_chunk(1 if ends_with_episode else last_episode - statistics.episodes)
        # A learner without rollouts pauses at fixed step counts for the check of its reward rate.
        checks_rate = self._may_be_continuing and self._learners.is_online and not self._learners.rollout_learner
        step_limit = self._step_limit
        if checks_rate and not statistics.episodes:
            step_limit = min(step_limit, (statistics.steps // STEPS_BETWEEN_CHECKS + 1) * STEPS_BETWEEN_CHECKS)
        try:
            statistics.set_step_limit(min(step_limit, pause_step))
            status = self.run_chunk(CHUNK_SECONDS)
        finally:
            statistics.set_step_limit(self._step_limit)
            self._recorder.end_chunk()
        if self._metrics:
            self._metrics.validate_totals()
        self._learners.raise_for_status(status, statistics.episodes)
        if self._target:
            self._has_reached_target = self._target.check_returns(self._recorder.returns, self._recorder.lengths)
        if checks_rate and statistics.steps >= step_limit:
            self._has_reached_target |= self._check_target_rate()

    def _plan_pause(self) -> tuple[int, bool]:
        """Return the step count at which to pause for the monitor, and whether to pause after one episode."""
        if self._monitor is None:
            return NO_LIMIT, False
        pause_step = self._monitor.next_pause
        # The kernel replays an interrupted episode from its start, so repeated pauses in one take quadratic time.
        if self._env_specs[0].is_native and not self._learners.is_online:
            replay_steps = int(self._learners.counters["steps_to_replay"][0])
            if replay_steps > max(_MAX_REPLAY_STEPS, pause_step - self.statistics.steps):
                return NO_LIMIT, True
        return pause_step, self._monitor.awaits_episode_end

    def _handle_update(self, budget_steps: float, algorithm_state: dict[str, Array]) -> None:
        self._recorder.record_update(budget_steps, algorithm_state)
        if self._lagrange:
            self._lagrange.update_values(self._learners.remaining_fraction)
            self._lagrange.damp_step_size(algorithm_state, self._learners.remaining_fraction)
        if self._check_target_rate():
            raise _EarlyStop

    def _check_target_rate(self) -> bool:
        """Return whether no episode has ended and the reward rate has reached the target."""
        statistics = self._recorder.statistics
        is_continuing = self._may_be_continuing and not statistics.episodes
        return bool(self._target and is_continuing and self._target.check_rate(statistics))

    def _is_episode_resumable(self) -> bool:
        """Return whether the call was a short one within a native episode, which the next call continues."""
        counters = self._learners.counters[0]
        episode_steps = counters["steps_to_replay"]
        short_steps = _SHORT_EPISODE_STEPS if self._env_specs[0].has_terminal_state else 0
        return bool(0 < episode_steps <= max(counters["steps"] - episode_steps, short_steps))
