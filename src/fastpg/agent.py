"""The `Agent` class: a policy together with the algorithm and state that train it."""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from typing import Any, Self

import numpy as np

from ._kernel import core
from ._runtime.agent_base import AgentBase
from ._runtime.agent_log import AgentLog
from ._runtime.budgets import validate_limits
from ._runtime.constraints import warn_of_violations
from ._runtime.counts import AgentCounts
from ._runtime.decisions import DecisionMixin
from ._runtime.default_steps import get_default_steps
from ._runtime.env_spec import EnvSpec, adapt_policy, as_env_spec
from ._runtime.episode_driver import EpisodeDriver
from ._runtime.episode_slots import EpisodeSlots
from ._runtime.improvement import ImprovementTest
from ._runtime.learners import create_learners
from ._runtime.metric_recorder import MetricRecorder, require_reported, resolve_metric_names
from ._runtime.monitor import Monitor, MonitorOptions
from ._runtime.multipliers import LagrangeMultipliers
from ._runtime.native_loop import CarriedEpisodes
from ._runtime.paused_episodes import PausedEpisodes
from ._runtime.probe import begin_call
from ._runtime.session import RunSession
from ._runtime.streams import create_streams, make_key
from ._runtime.workers import WorkerOptions
from ._utils import validation
from ._utils.metrics import validate_constraints, validate_metric_names
from ._utils.validation import Array, Seed
from .algorithms import PPO, Algorithm, ParameterSearch, as_algorithm
from .episodes import Episode, encode_episode
from .errors import StateError
from .loggers import Logger, validate_loggers
from .policies import Policy, as_policy
from .runs import Run
lazy from ._storage import archive, checkpoints
lazy from ._storage.archive import FilePath
lazy from ._storage.components import serialize_component
lazy from ._storage.migrations.format_1 import upgrade_agent
lazy from ._storage.migrations.format_2 import is_numpy_ppo_state, split_into_fragments


class Agent(AgentBase, EpisodeDriver, DecisionMixin):
    """A learner for a simulation that calls `act`, `reward` and `end`.

    The agent holds all the state that is needed to continue training, including its random stream.

    Parameters
    ----------
    policy : Policy
        The policy to train, which is updated in place. `policy_for` creates one from two Gymnasium spaces.
    algorithm : Algorithm, default=PPO()
        The algorithm that updates the policy.
    rng : int or numpy.random.Generator, optional
        The seed, in any form that `numpy.random.default_rng` accepts.
    loggers : list, optional
        Objects with a method ``log(step, metrics)``, such as `CSVLogger` and `TensorBoardLogger`. They are not saved,
        pickled or copied with the agent.
    log_every : int, optional
        The number of steps between calls of the loggers. By default, it starts at 100 and grows to 10,000.

    Raises
    ------
    TypeError
        If `policy` is not a policy, or `algorithm` is not an algorithm.
    ValueError
        If `algorithm` cannot train this kind of policy.

    Examples
    --------
    >>> agent = fastpg.Agent(fastpg.TabularSoftmax(1, 2), fastpg.Reinforce(0.1), rng=0)
    >>> for _ in range(100):
    ...     arm = agent.act(0)
    ...     agent.reward(float(arm))
    ...     agent.end()
    >>> agent.policy.act(0, greedy=True)
    1
    """

    _is_population = False
    _stamp: str | None = None  # identifies the file that the agent was last saved to or loaded from
    _loggers: tuple[Logger, ...] = ()
    _log_every: int | None = None
    _lagrange: LagrangeMultipliers | None = None

    def __init__(
        self,
        policy: Policy,
        algorithm: Algorithm | None = None,
        *,
        rng: Seed = None,
        loggers: Iterable[Logger] | None = None,
        log_every: int | None = None,
    ) -> None:
        self._initialize(as_policy(policy), PPO() if algorithm is None else as_algorithm(algorithm), make_key(rng))
        self.set_loggers(loggers, log_every=log_every)

    @classmethod
    def _from_key(cls, policy: Policy, algorithm: Algorithm, key: Array) -> Self:
        agent = object.__new__(cls)
        agent._initialize(as_policy(policy), as_algorithm(algorithm), key)
        return agent

    def _initialize(self, policy: Policy, algorithm: Algorithm, key: Array) -> None:
        self._policy = policy
        self._algorithm = algorithm
        self._learners = create_learners(policy, algorithm, policy.theta[None], key)
        self._slots = EpisodeSlots(self._learners, create_streams(key, [-1]))
        self._kernel = self._slots.kernel
        self._counts = AgentCounts(self._learners, self._slots)
        self._paused: PausedEpisodes | None = None

    def _get_carried_state(self) -> CarriedEpisodes | None:
        """Return the state that an online learner keeps between calls on a native environment."""
        if self._paused is None and self._learners.is_online:
            self._paused = PausedEpisodes(self._learners.lane_count)
        elif self._paused and len(self._paused.records) < self._learners.lane_count:
            self._paused.grow(self._learners.lane_count)
        return None if self._paused is None else (self._paused, self._slots.declared)

    @property
    def policy(self) -> Policy:
        """The policy that this agent acts with and updates."""
        return self._policy

    @property
    def critic_weights(self) -> Array | None:
        """The critic's weights as a writable array, or None if the algorithm has no linear critic."""
        return None if self._learners.critic is None else self._learners.critic[0]

    @property
    def average_reward(self) -> float:
        """The estimate r̄ of the reward per unit time, for an average-reward algorithm."""
        return float(self._learners.counters["average_reward"][0])

    @property
    def steps(self) -> int:
        """The number of steps so far, in `train` and through `act`.

        It excludes calls of `act` that are greedy or made while `learning` is False.
        """
        return self._counts.steps

    @property
    def episodes(self) -> int:
        """The number of episodes that have ended so far, in `train` and through `end`."""
        return self._counts.episodes

    def set_loggers(self, loggers: Iterable[Logger] | None, *, log_every: int | None = None) -> None:
        """Replace the agent's loggers, for example after `load`.

        Parameters
        ----------
        loggers : list or None
            Objects with a method ``log(step, metrics)``. None or an empty list disables logging.
        log_every : int, optional
            The number of steps between calls of the loggers. By default, it starts at 100 and grows to 10,000.

        Raises
        ------
        TypeError, ValueError
            If an element of `loggers` has no method `log`, or `log_every` is not a positive integer.

        Examples
        --------
        >>> agent = fastpg.Agent(fastpg.TabularSoftmax(1, 2), fastpg.Reinforce(0.1), rng=0)
        >>> agent.set_loggers([fastpg.CSVLogger("log.csv")], log_every=500)
        """
        log_every = validation.validate_optional_count("log_every", log_every)
        self._loggers = validate_loggers(loggers)
        self._log_every = log_every
        self._log = None
        if self._loggers:
            self._log = AgentLog(self._loggers, log_every, self._learners, self._slots.kernel, self._counts)
            self._counts.saves_offsets = True
        self._kernel = self._log or self._slots.kernel

    def flush_logs(self) -> None:
        """Log the steps since the previous log entry, for example when a simulation ends.

        Examples
        --------
        >>> agent = fastpg.Agent(fastpg.TabularSoftmax(1, 2), loggers=[fastpg.CSVLogger("log.csv")])
        >>> arm = agent.act(0)
        >>> agent.end()
        >>> agent.flush_logs()
        """
        if self._log:
            self._log.flush()

    def train(
        self,
        env: Any,
        *,
        episodes: int | None = None,
        steps: int | None = None,
        target: float | None = None,
        horizon: int | None = None,
        record: bool = False,
        masks: bool | None = None,
        workers: int | None = None,
        executor: Executor | None = None,
        progress: bool | None = None,
        callback: Callable[[Run[Self]], object] | None = None,
        checkpoint: FilePath | None = None,
        eval_every: int | None = None,
        eval_env: object = None,
        eval_episodes: int | None = None,
        loggers: Iterable[Logger] | None = None,
        log_every: int | None = None,
        metrics: Iterable[str] | None = None,
        constraints: Mapping[str, float] | None = None,
    ) -> Run[Self]:
        """Continue training on an environment, as `fastpg.train` does for a new agent.

        Parameters
        ----------
        env : str, NativeEnv, gymnasium.Env, gymnasium.vector.VectorEnv or callable
            A Gymnasium id, an environment, or a function that creates one.
        episodes : int, optional
            The number of additional episodes.
        steps : int, optional
            The number of additional steps. Training stops at the first limit that it reaches.
        target : float, optional
            Stop early when recent performance reaches this value.
        horizon : int, optional
            The number of steps after which an episode is truncated. By default, the environment's limit.
        record : bool, default=False
            Whether to store every episode in `Run.episodes`.
        masks : bool, optional
            Whether to use the environment's action masks. By default they are used if the environment has them.
        workers : int, optional
            The number of threads or processes that collect steps.
        executor : concurrent.futures.Executor, optional
            An executor on which to run the workers.
        progress : bool, optional
            Whether to show a progress bar. By default it is shown in an interactive session.
        callback : callable, optional
            A function that is called every `log_every` steps with the `Run` so far. It can stop training by raising
            `StopIteration`.
        checkpoint : str or path-like, optional
            A file to which the agent is saved periodically and when the call ends.
        eval_every : int, optional
            Number of steps between evaluations of the policy, which do not change training. The final policy is also
            evaluated. The results are `Run.evaluations` and `Run.best_policy`.
        eval_env : str, NativeEnv, Simulation, gymnasium.Env or callable, optional
            Environment for the evaluations. By default, a separate instance of `env`.
        eval_episodes : int, optional
            Number of episodes in each evaluation. The default is 100 on a native environment, and otherwise 10. A
            continuing task is evaluated for 1,000 times as many steps, and for at least 10,000.
        loggers : list, optional
            Objects with a method ``log(step, metrics)``, such as `CSVLogger` and `TensorBoardLogger`. They are
            used in addition to the agent's own loggers.
        log_every : int, optional
            Number of steps between calls of the loggers and of `callback`, which are also called at the end. The
            default is a round number of at most a tenth of the limit, and at least 10.
        metrics : list of str, optional
            Names of quantities to record in `Run.metrics`: keys of a Gymnasium environment's `info`, or of the
            `metrics` that a `Simulation` passes to ``agent.reward``. A key that is absent at a step counts as 0.
            The metrics of an `envs.jit` model are always recorded.
        constraints : dict, optional
            Upper limit on the mean of each named metric: on its total per episode, or on its rate per unit time if the
            task is continuing. A Lagrange multiplier penalizes each of these metrics, and `Run.returns` excludes the
            penalty. If a limit is not met, `Run.feasible` is False and there is a `RuntimeWarning`.
            By default, the constraints of the previous call continue. An empty dict removes them.

        Returns
        -------
        Run
            The statistics of this call.

        Raises
        ------
        TypeError, ValueError
            If an argument is invalid, or the policy does not match the environment's spaces.
        StateError
            If an episode that `act` started is still in progress.
        CheckpointError
            If `checkpoint` is an existing file that belongs to a different run.
        TrainingError
            If an update would make θ non-finite.
        """
        episodes, steps = validate_limits(episodes, steps, self._algorithm)
        target = None if target is None else validation.validate_number("target", target)
        worker_options = WorkerOptions.from_arguments(workers, executor)
        all_loggers = tuple({id(logger): logger for logger in self._loggers + validate_loggers(loggers)}.values())
        log_every = self._log_every if log_every is None else log_every
        monitoring = MonitorOptions(callback, all_loggers, log_every, eval_every, eval_env, eval_episodes).validate()
        requested_metrics = validate_metric_names(metrics)
        lagrange = self._resolve_constraints(constraints)
        self._reject_overrides("train")
        self._require_no_episode("train")
        session = improvement_test = None
        try:
            with ExitStack() as stack:
                key = self._learners.counters["key"][0]
                env_spec = stack.enter_context(closing(as_env_spec(env, horizon, masks, self._policy, key)))
                if worker_options.is_parallel and not (env_spec.is_native or env_spec.env_factory):
                    raise ValueError(
                        "workers= and executor= cannot share a Gymnasium instance; pass its id or a function instead"
                    )
                if episodes is None and steps is None:
                    steps = get_default_steps(env_spec, self._algorithm, has_constraints=lagrange is not None)
                fitted_spec = adapt_policy(self._policy, env_spec)
                limit = min(validation.resolve_limit(episodes), validation.resolve_limit(steps))
                recorder = self._create_metric_recorder(fitted_spec, requested_metrics, lagrange, episodes, steps)
                monitor = None
                if callback is not None or all_loggers or eval_every:
                    self.flush_logs()
                    monitor = Monitor(monitoring, self._learners, self._counts, fitted_spec, horizon, limit, recorder)
                    stack.callback(monitor.close)
                    self._counts.saves_offsets |= bool(all_loggers or eval_every)
                self._lagrange = lagrange
                if self._learners.rollout_learner:
                    self._learners.rollout_learner.set_constrained(lagrange is not None)
                with self._open_checkpoint(checkpoint) as save_if_due:
                    if self.learning:
                        begin_call(self._learners, fitted_spec, episodes, steps)
                    improvement_test = ImprovementTest.create_if_supported(self._learners, fitted_spec, limit)
                    session = RunSession(
                        self._learners,
                        fitted_spec,
                        episodes,
                        steps,
                        record,
                        self,
                        target,
                        worker_options,
                        False,
                        improvement_test,
                        monitor,
                        recorder,
                    )
                    with self._counts.track_call(session.statistics):
                        run = session.run_to_completion(progress, save_if_due)
                if recorder:
                    # A constraint that the call inherits may have made its metric rare.
                    require_reported([recorder], run.constraints if constraints is None else ())
                    warn_of_violations(run)
                return run
        except BaseException as error:
            if session is not None:
                vars(error)["run"] = session.build_run()
            raise
        finally:
            if improvement_test:
                improvement_test.snapshot_final_policy()
            if self._log and session is not None:
                self._log.start_interval()

    def _resolve_constraints(self, constraints: Mapping[str, float] | None) -> LagrangeMultipliers | None:
        """Return the multipliers for a call, which are the current ones unless `constraints` has other limits."""
        if constraints is None:
            return self._lagrange
        limits = validate_constraints(constraints)
        if limits and isinstance(self._algorithm, ParameterSearch):
            raise ValueError("ParameterSearch does not support constraints=; use PPO() or TrustRegion() instead")
        if self._lagrange and self._lagrange.limits == limits:
            return self._lagrange
        return LagrangeMultipliers(limits, self._lagrange) if limits else None

    def _create_metric_recorder(
        self,
        env_spec: EnvSpec,
        requested: tuple[str, ...],
        lagrange: LagrangeMultipliers | None,
        episodes: int | None,
        steps: int | None,
    ) -> MetricRecorder | None:
        names = resolve_metric_names(env_spec, [*requested, *(lagrange.limits if lagrange else ())])
        if lagrange:
            lagrange.begin_call(env_spec.episode_limit, self._learners.is_online, episodes, steps)
        return MetricRecorder(names, env_spec, self._learners, episodes, steps, lagrange) if names else None

    def _open_checkpoint(self, path: FilePath | None) -> AbstractContextManager[Callable[..., None] | None]:
        if path is None:
            return nullcontext()
        return checkpoints.open_agent_checkpoint(self.save, path, self._stamp)

    def learn(self, episode: Episode) -> None:
        """Update the policy from a complete episode, as if the agent had just generated it.

        The update is on-policy. An episode from a different policy gives a biased update, because there is no
        importance correction.

        Parameters
        ----------
        episode : Episode
            The recorded episode.

        Raises
        ------
        TypeError, ValueError
            If `episode` is not an `Episode`, or does not match the policy.
        StateError
            If an episode that `act` started is still in progress.
        """
        steps = encode_episode(episode, self._policy, self._learners.validate_critic_states)
        self._require_no_episode("learn")
        self._check_status(self._slots.replay_episode(*steps))
        if self._log:
            length = len(episode.rewards)
            elapsed = length if episode.elapsed is None else np.sum(episode.elapsed)
            self._log.record_episode(float(np.sum(episode.rewards)), length, float(elapsed))

    @functools.wraps(DecisionMixin.resolve)
    def resolve(self, decision_id: int, reward: float) -> None:
        super().resolve(decision_id, reward)
        if self._log:
            self._log.record_episode(validation.validate_number("reward", reward), 1, 1.0)

    def _require_no_episode(self, method_name: str) -> None:
        if self._slots.records["begun"][0]:
            raise StateError(f"{method_name}() was called in the middle of an episode; call end() first")

    def copy(self) -> Self:
        """Return an independent copy of the agent.

        Returns
        -------
        Agent
            An agent with its own policy and state, which continues exactly as this one would.
        """
        return copy.deepcopy(self)

    def save(self, path: FilePath) -> None:
        """Save the agent to an .npz file that `fastpg.load` opens.

        Parameters
        ----------
        path : str or path-like
            The file to write. An existing file is replaced atomically.

        Raises
        ------
        OSError
            If the file cannot be written.
        """
        state = {
            name: serialize_component(component) for name, component in self.__getstate__().items() if name != "stamp"
        }
        self._stamp = archive.write_archive(path, {"kind": "agent", **state})

    def __getstate__(self) -> dict[str, Any]:
        with self._learners.lock_theta():
            return {
                "policy": self._policy,
                "algorithm": self._algorithm,
                "learning": self.learning,
                "learners": self._learners.get_state(),
                "actors": self._slots.get_state(),
                "paused": self._paused and self._paused.get_state(),
                "stamp": self._stamp,
                **self._counts.get_state(),
                **self._get_decision_state(),
                **({"constraints": self._lagrange.get_state()} if self._lagrange else {}),
            }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "learners" not in state:
            state = upgrade_agent(state)
        self._initialize(as_policy(state["policy"]), state["algorithm"], np.zeros(3, np.uint64))
        self._learners.restore_state(state["learners"])
        if isinstance(self._algorithm, PPO) and is_numpy_ppo_state(state["learners"]["rollout"]):
            self._slots.refill_rollout_buffer(
                split_into_fragments(state["learners"]["rollout"]["transitions"], self._policy)
            )
        self.learning = state["learning"]
        self._stamp = state["stamp"]
        self._counts.restore_state(state)
        self._slots.restore_state(state["actors"])
        self._restore_decision_state(state)
        if "constraints" in state:
            self._lagrange = LagrangeMultipliers.from_state(state["constraints"])
        if state["paused"] and self._learners.is_online:
            self._paused = PausedEpisodes(
                validation.validate_count("paused episodes", len(state["paused"]["length"]), maximum=core.LANE_COUNT)
            )
            self._paused.restore_state(state["paused"])

    def __repr__(self) -> str:
        return f"Agent({self._policy!r}, {self._algorithm!r})"
