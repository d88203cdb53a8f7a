"""Periodic evaluation during training, on a separate environment and with separate random streams."""

import math
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import numpy as np

from .._utils.validation import Array
from ..policies import Policy
from ..runs import Evaluations, Run, select_evaluated_returns, select_metric
from .constraints import compute_violation
from .env_spec import EnvSpec, adapt_policy, as_env_spec, recreate_env_spec
from .learners import Learners
from .metric_recorder import MetricRecorder, resolve_metric_names
from .session import RunSession
from .streams import create_streams
lazy from ..envs.cloning import EnvPrototype
lazy from .interleaving_probe import can_interleave_episodes

_STREAM_INDEX = 1 - 2**62  # next to that of `derive_probe_key`
_DEFAULT_NATIVE_EPISODES = 100
_DEFAULT_PYTHON_EPISODES = 10
# Without a horizon, an evaluation is limited to this many steps per requested episode, and to at least `_MIN_STEPS`.
_CONTINUING_STEPS = 1000
_EPISODIC_STEPS = 10_000
_MIN_STEPS = 10_000
_LENGTH_MARGIN = 2  # the steps per episode also allow this multiple of the longest training episode
_EVAL_ENV_HINT = "pass eval_env= with a second instance, a Gymnasium id, or a function that creates a new instance"


class _ScoreHistory:
    """The scores under one measure, and a copy of the first policy that had the highest. NaN is never the highest.

    A smaller violation of the constraints takes precedence over a higher score.
    """

    def __init__(self) -> None:
        self.scores: list[float] = []
        self.metrics: list[dict[str, float]] = []
        self.violations: list[float] = []
        self.best_policy: Policy | None = None
        self._best_rank = -math.inf, -math.inf

    def add_score(
        self, score: float, policy: Policy, metrics: dict[str, float] | None = None, violation: float = 0
    ) -> None:
        rank = -violation, score
        if not math.isnan(score) and (self.best_policy is None or rank > self._best_rank):
            self.best_policy = policy.copy()
            self._best_rank = rank
        self.scores.append(score)
        self.metrics.append(metrics or {})
        self.violations.append(violation)


class Evaluator:
    """The evaluations of one training call. All use the same random numbers, so their scores are paired.

    A task without a horizon counts as continuing until an episode ends. Both measures are recorded until then, so that
    a reward rate is never compared with a return.

    Attributes
    ----------
    needs_episode_boundary : bool
        Whether an evaluation must wait until the training episode ends, because the simulation has shared state.
    """

    def __init__(
        self,
        learners: Learners,
        training_spec: EnvSpec,
        eval_env: object,
        episodes: int | None,
        horizon: int | None,
        training_metrics: MetricRecorder | None,
    ) -> None:
        self._lagrange = training_metrics.lagrange if training_metrics else None
        constrained_names = tuple(self._lagrange.limits) if self._lagrange else ()
        self._policy = learners.policy
        training_key = learners.counters["key"][0]
        self._key = create_streams(training_key, [_STREAM_INDEX])[0, :3]
        with _preserve_global_generators(), ExitStack() as stack:
            env_spec = self._open_env(training_spec, eval_env, horizon, training_key)
            if _shares_instance(env_spec, training_spec):
                raise ValueError(f"evaluation cannot use {training_spec.env}, which training steps; {_EVAL_ENV_HINT}")
            stack.callback(env_spec.close)
            try:
                adapt_policy(self._policy.create_view(), env_spec)
            except ValueError as error:
                raise ValueError(f"eval_env does not match the policy: {error}") from None
            names = training_metrics.names if training_metrics and not env_spec.is_native else constrained_names
            self._metric_names = resolve_metric_names(env_spec, names)
            self.needs_episode_boundary = (
                env_spec.is_simulation
                and training_spec.is_simulation
                and not can_interleave_episodes(env_spec.env.simulation)
            )
            stack.pop_all()
        self._env_spec = env_spec
        self._uses_training_task = eval_env is None
        self._episodes = episodes or (_DEFAULT_NATIVE_EPISODES if env_spec.is_native else _DEFAULT_PYTHON_EPISODES)
        self._is_episodic = env_spec.has_horizon or env_spec.has_terminal_state
        self._steps: list[int] = []
        self._returns = _ScoreHistory()
        self._rates = _ScoreHistory()

    @property
    def evaluations(self) -> Evaluations:
        measure = "mean return" if self._is_episodic else "reward rate"
        history = self._history
        count = len(self._steps)  # An interrupt can leave a score without its step.
        metrics = {name: np.array([means[name] for means in history.metrics[:count]]) for name in self._metric_names}
        violations = np.array(history.violations[:count]) if self._lagrange else None
        scores = np.array(history.scores[:count], float)
        return Evaluations(np.array(self._steps, np.int64), scores, measure, metrics or None, violations)

    @property
    def best_policy(self) -> Policy | None:
        return self._history.best_policy

    @property
    def _history(self) -> _ScoreHistory:
        return self._returns if self._is_episodic else self._rates

    def evaluate_policy(self, step: int, max_training_length: int) -> dict[str, float]:
        """Score the current policy, and return the metric to log. `max_training_length` is 0 if no episode ended."""
        self._is_episodic |= self._uses_training_task and max_training_length > 0
        try:
            with _preserve_global_generators():
                run = self._run_episodes(self._get_step_limit(max_training_length))
        except Exception as error:
            error.add_note(f"Raised in the evaluation at step {step:,}.")
            raise
        self._is_episodic |= len(run.returns) > 0
        self._add_scores(self._returns, run, lambda result: float(select_evaluated_returns(result)[0].mean()))
        if not self._is_episodic:
            self._add_scores(self._rates, run, lambda result: result.reward_rate)
        self._steps.append(step)
        means = {f"eval_metrics/{name}": mean for name, mean in self._history.metrics[-1].items()}
        return {"eval_return" if self._is_episodic else "eval_reward_rate": self._history.scores[-1]} | means

    def _add_scores(self, history: _ScoreHistory, run: Run[Any], measure: Callable[[Run[Any]], float]) -> None:
        means = {name: measure(select_metric(run, name)) for name in self._metric_names}
        violation = compute_violation(means, self._lagrange) if self._lagrange else 0.0
        history.add_score(measure(run), self._policy, means, violation)

    def close(self) -> None:
        self._env_spec.close()

    def _open_env(self, training_spec: EnvSpec, eval_env: object, horizon: int | None, key: Array) -> EnvSpec:
        if eval_env is not None and eval_env is not training_spec.env:
            try:
                return as_env_spec(eval_env, horizon, training_spec.masks, self._policy, key)
            except (TypeError, ValueError) as error:
                error_class = TypeError if isinstance(error, TypeError) else ValueError
                raise error_class(f"eval_env is invalid: {error}") from error
        if training_spec.is_native:  # The state of its episodes belongs to each call.
            return training_spec
        if training_spec.env_factory:
            return recreate_env_spec(training_spec)
        try:
            env = EnvPrototype(training_spec.env).copy()
        except (TypeError, ValueError) as error:
            raise TypeError(f"{training_spec.env} cannot be copied for evaluation; {_EVAL_ENV_HINT}") from error
        # The copy is not closed, because its `close` could release a resource that the original still uses.
        return training_spec._replace(env=env, owns_env=False)

    def _get_step_limit(self, max_training_length: int) -> int | None:
        if self._env_spec.has_horizon:
            return None
        episode_steps = _EPISODIC_STEPS if self._is_episodic else _CONTINUING_STEPS
        return max(self._episodes * max(episode_steps, _LENGTH_MARGIN * max_training_length), _MIN_STEPS)

    def _run_episodes(self, step_limit: int | None) -> Run[Any]:
        policy = self._policy.create_view()
        # A session closes a simulation's runner, so each evaluation needs a new one.
        env_spec = recreate_env_spec(self._env_spec) if self._env_spec.is_simulation else self._env_spec.as_borrowed()
        with closing(env_spec):
            fitted_spec = adapt_policy(policy, env_spec)
            learners = Learners(policy, None, policy.theta[None], self._key)
            learners.set_mode(False)
            names = self._metric_names
            metrics = MetricRecorder(names, env_spec, learners, self._episodes, step_limit) if names else None
            session = RunSession(learners, fitted_spec, self._episodes, step_limit, False, None, metrics=metrics)
            return session.run_to_completion()


def _shares_instance(first: EnvSpec, second: EnvSpec) -> bool:
    """Return whether both wrap the same Gymnasium instance."""
    if any(env_spec.is_native or env_spec.is_simulation for env_spec in (first, second)):
        return False
    return first.env.unwrapped is second.env.unwrapped


@contextmanager
def _preserve_global_generators() -> Iterator[None]:
    """Restore the state of `random` and `numpy.random` on exit, because the training environment may draw from them."""
    python_state = random.getstate()
    numpy_state = np.random.get_state(legacy=False)  # noqa: NPY002
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
