"""The `Run` class, which holds the result of one call of `train` or `evaluate`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ._storage.migrations.fields import upgrade_run_state
from ._utils.extras import import_optional
from ._utils.formatting import format_count, format_fields
from ._utils.samples import Mean, Rates, compute_standard_error, estimate_mean, estimate_series_mean
from ._utils.trends import MIN_BIN_COUNT, MIN_SAMPLE_COUNT, has_rate_improved, has_return_improved
from ._utils.validation import Array, FloatArray, IntArray
from .algorithms import Algorithm
from .episodes import Episode
from .policies import Policy
lazy from .plots import plot_run

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes


UPDATE_DTYPE = np.dtype([("step", "f8"), ("entropy", "f8"), ("step_size", "f8")])
NOT_IMPROVED_MESSAGE = "The final policy is not significantly better than the initial policy."
_DEFAULT_ROW_COUNT = 100  # in the data frame of a run without recorded updates
_FINAL_PHASE_START = 0.9  # the fraction of the training steps after which returns measure the final policy
_FINAL_PHASE_DIVISOR = 10  # the same final phase, as one tenth of the reward bins
_MIN_REPLICATIONS = 5  # independent sub-environments, which give a better interval than batches of steps
_CENSORED_LENGTH_RATIO = 2  # an unfinished episode counts if it is this many times longer than every finished one


class UnfinishedEpisode(NamedTuple):
    """The earliest episode that the step limit of an evaluation interrupted.

    Attributes
    ----------
    earlier_count : int
        Number of episodes that started before it.
    total_reward : float
        Sum of its rewards so far.
    length : int
        Number of its steps so far.
    """

    earlier_count: int
    total_reward: float
    length: int


class MetricSeries(NamedTuple):
    """The values of one metric that correspond to a run's `returns`, `rewards`, `reward_rate` and `unfinished`."""

    totals: FloatArray
    rates: FloatArray
    overall_rate: float
    unfinished_total: float


class Constraint(NamedTuple):
    """The status of one constraint at the end of a training call.

    Attributes
    ----------
    limit : float
        Upper bound on the mean of the metric.
    value : float
        Mean of the metric over the last 10% of the steps: its total per episode, or its rate on a continuing task.
    multiplier : float
        Final Lagrange multiplier, in units of reward per unit of the metric. It is 0 if the limit is not binding.
    is_met : bool
        Whether `value` exceeds `limit` by at most 2% of the limit plus two standard errors. For a limit of 0, 1% of
        the largest mean during training replaces the 2%.
    """

    limit: float
    value: float
    multiplier: float
    is_met: bool


@dataclass(frozen=True, eq=False)
class Evaluations:
    """The results of the periodic evaluations of a training call. `len` gives their number.

    Attributes
    ----------
    steps : ndarray of int of shape (n_evaluations,)
        Value of `Agent.steps` at each evaluation, which includes the steps of earlier calls.
    scores : ndarray of shape (n_evaluations,)
        Score of the policy at each of those steps.
    measure : {"mean return", "reward rate"}
        Meaning of `scores`. A continuing task is scored by its reward rate.
    metrics : dict of ndarray of shape (n_evaluations,), or None
        Mean total or rate of each metric in each evaluation, or None if there are no metrics.
    violations : ndarray of shape (n_evaluations,), or None
        Sum of the relative amounts by which each evaluation exceeds the limits of the constraints, beyond a tolerance
        of 1%. It is 0 for a feasible policy. The attribute is None if there are no constraints.
    """

    steps: IntArray
    scores: FloatArray
    measure: str = "mean return"
    metrics: dict[str, FloatArray] | None = None
    violations: FloatArray | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    @property
    def best_index(self) -> int | None:
        """The index of the first highest score, or None if every score is NaN or there are none.

        With constraints, only the evaluations with the smallest violation are candidates.
        """
        indices = np.flatnonzero(~np.isnan(self.scores))
        if self.violations is not None and len(indices):
            indices = indices[self.violations[indices] == self.violations[indices].min()]
        return int(indices[self.scores[indices].argmax()]) if len(indices) else None

    def __len__(self) -> int:
        return len(self.steps)


@dataclass(frozen=True, eq=False, repr=False)
class Run[AgentType]:
    """The result of one call of `train` or `evaluate`.

    Printing a run shows its final performance, followed by the algorithm and the policy that were used.

    Attributes
    ----------
    returns : ndarray of shape (n_episodes,)
        Undiscounted return of each episode that finished during the call. After `evaluate`, the episodes are in the
        order in which they started.
    lengths : ndarray of int of shape (n_episodes,)
        Number of steps in each of those episodes.
    steps : int
        Number of environment steps in the call.
    seconds : float
        Wall-clock duration of the call.
    policy : Policy
        Policy that was trained, or the policy or heuristic that was evaluated.
    agent : Agent or None
        Agent that was trained, which can continue with `Agent.train`. It is None after `evaluate`.
    episodes : list of Episode or None
        Observations, actions and rewards of each episode if the call had ``record=True``, otherwise None.
    reward_rate : float
        Total reward divided by `elapsed`.
    elapsed : float
        Total simulated time. It equals `steps` unless a model reports the duration of each step.
    rewards : ndarray of shape (n_bins,)
        Reward rate in each bin of `reward_every` steps. `PPO`, `TrustRegion` and `ActorCritic` record it when training
        has a step limit. An evaluation with `steps` records it if no episode ends or if steps have durations. Otherwise
        it is empty.
    reward_every : int
        Number of steps in one bin of `rewards`.
    reward_durations : ndarray of shape (n_bins,)
        Simulated time in each bin of `rewards`.
    unfinished : UnfinishedEpisode or None
        After `evaluate`, the `total_reward` and `length` of the earliest episode that `steps` interrupted, if any.
    updates : structured ndarray of shape (n_updates,) or None
        For `PPO`, `TrustRegion` and `NaturalGradient`, a record of up to 512 evenly spaced updates. The fields are
        "step" (the number of steps in the call so far), "entropy" (the mean entropy of the policy) and "step_size" (the
        mean KL divergence between the policies before and after the update).
    hyperparameters : dict
        Hyperparameters of the algorithm, including the values that it resolved from the problem. For `PPO`, "alpha" and
        "entropy" are the initial values of their schedules, and "gamma" is the value at the last update.
    evaluations : Evaluations
        Arrays `steps` and `scores`, with one entry per evaluation. They are empty unless the call had `eval_every`.
    best_policy : Policy or None
        Copy of the policy that had the highest score in `evaluations`, or None if there is no such score. With
        constraints, it is the best feasible policy, or the one with the smallest violation if none was feasible.
    constraints : dict of Constraint
        The `limit`, final `value`, `multiplier` and `is_met` of each constraint, by the name of its metric.

    See Also
    --------
    train : Train a policy.
    evaluate : Measure a policy without training it.

    Examples
    --------
    >>> run = fastpg.train("CartPole-v1", fastpg.Reinforce(1e-4), episodes=10, rng=0)
    >>> len(run.returns), run.steps == int(run.lengths.sum())
    (10, True)
    """

    # Pickles use the field names as keys.
    returns: FloatArray
    lengths: IntArray
    steps: int
    seconds: float
    policy: Policy
    agent: AgentType
    episodes: list[Episode] | None
    rewards: FloatArray
    reward_every: int
    reward_rate: float = math.nan
    updates: Array | None = None
    elapsed: float = math.nan
    hyperparameters: dict[str, Any] = field(default_factory=dict)
    reward_durations: FloatArray | None = None
    unfinished: UnfinishedEpisode | None = None
    _start_order: IntArray | None = None  # the indices that sort `returns` by start time, if episodes ran concurrently
    _test_improvement: Callable[[Run[Any]], bool | None] | None = None
    _sub_environment_rates: Rates | None = None  # of an evaluation on a vector environment
    evaluations: Evaluations = Evaluations(np.zeros(0, np.int64), np.zeros(0))
    best_policy: Policy | None = None
    constraints: dict[str, Constraint] = field(default_factory=dict)
    _metric_series: dict[str, MetricSeries] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        """Store the value of `improved` instead of the environment and the initial policy that determine it."""
        overrides = {"improved": self.improved, "_test_improvement": None} if self._test_improvement else {}
        state = vars(self) | overrides
        if not self.evaluations:  # The class attributes provide the defaults.
            state.pop("evaluations", None)
            state.pop("best_policy", None)
        if not self._metric_series:
            del state["constraints"], state["_metric_series"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"constraints": {}, "_metric_series": {}} | upgrade_run_state(state))

    @property
    def metrics(self) -> dict[str, FloatArray]:
        """The values of each metric by name.

        Each array holds the metric's total in each episode, aligned with `returns`. If no episode finished, as on a
        continuing task, it holds the metric's rate per unit time in each bin of steps, aligned with `rewards`.
        """
        return {
            name: series.totals if len(self.returns) else series.rates for name, series in self._metric_series.items()
        }

    @property
    def feasible(self) -> bool | None:
        """Whether every constraint is met at the end of training, or None if there are no constraints."""
        return all(constraint.is_met for constraint in self.constraints.values()) if self.constraints else None

    @cached_property
    def improved(self) -> bool | None:
        """Whether the final policy is significantly better than the initial policy.

        The value is None after `evaluate`, or if there are too few results to decide. On a native environment, the
        first access evaluates both policies. A Gymnasium environment is not stepped again, so the test compares the
        first results of training with the last.
        """
        if self.agent is None:
            return None
        if self._test_improvement:
            return self._test_improvement(self)
        is_timed = self.elapsed != self.steps and not math.isnan(self.elapsed)
        # If all episodes have the same length, the reward rate can replace the return. With timed steps it must.
        has_rate = len(self.rewards) >= MIN_BIN_COUNT and len(np.unique(self.lengths)) <= 1
        if len(self.returns) >= 2 * MIN_SAMPLE_COUNT and not (has_rate and is_timed):
            order = slice(None) if self._start_order is None else self._start_order
            return has_return_improved(self.returns[order], self.returns)
        return has_rate_improved(get_rates(self)) if has_rate else None

    def plot(self, **options: Any) -> "Axes":
        """Plot the learning curve.

        The curve shows the episode returns, or the reward rate on a continuing task. If it is averaged, the original
        values appear as a faint line. Unless `ax` is given, the entropy and KL divergence in `updates` are plotted in
        two panels below it.

        Parameters
        ----------
        **options : dict
            Any of the following. Other keywords are passed to `matplotlib.axes.Axes.plot`.

            ax : matplotlib.axes.Axes, optional
                Axes to draw on. By default, a new figure is created.
            axis : {"episodes", "steps"}, default="episodes"
                Unit of the x axis.
            points : int, default=250
                Maximum number of points in the curve. Adjacent values are averaged.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that contain the learning curve.

        Raises
        ------
        ValueError
            If an option is invalid, or the run has neither returns nor reward rates.
        ImportError
            If Matplotlib is not installed.
        """
        return plot_run(
            self.returns,
            self.lengths,
            get_rates(self),
            self.reward_every,
            self.updates,
            evaluations=self.evaluations,
            step_count=self.steps,
            **options,
        )

    def to_frame(self) -> "pandas.DataFrame":
        """Return the learning progress as a table.

        Returns
        -------
        pandas.DataFrame
            A table with one row per record in `updates` and one for the end of the run, or with up to 100 evenly
            spaced rows if there are no such records. Unknown values are NaN. The columns are:

            - ``step`` and ``episode``: the numbers of steps and of finished episodes so far.
            - ``return``: the mean return of the episodes that ended since the previous row.
            - ``reward``: the reward rate since the previous row.
            - ``entropy`` and ``step_size``: the fields of `updates`.
            - One for each metric, with its mean total or its rate since the previous row. If another column has its
              name, it gets the prefix ``metrics/``.

        Raises
        ------
        ImportError
            If pandas is not installed.
        """
        updates = np.zeros(0, UPDATE_DTYPE) if self.updates is None else self.updates
        row_steps = updates["step"] if len(updates) else np.linspace(0, self.steps, _DEFAULT_ROW_COUNT + 1)[1:].round()
        row_steps = np.unique(np.append(row_steps, self.steps)).astype(np.int64)
        episode_ends = _compute_episode_ends(self.lengths, self.steps)
        episode_counts, mean_returns = _average_by_row(self.returns, episode_ends, row_steps)
        columns: dict[str, Array] = {"step": row_steps, "episode": episode_counts, "return": mean_returns}
        columns["reward"] = _average_rates_by_row(self, row_steps)
        for name in "entropy", "step_size":
            columns[name] = np.full(len(row_steps), np.nan)
            columns[name][row_steps.searchsorted(updates["step"])] = updates[name]
        for name, values in self.metrics.items():
            columns[f"metrics/{name}" if name in columns else name] = (
                _average_by_row(values, episode_ends, row_steps)[1]
                if len(self.returns)
                else _average_rates_by_row(select_metric(self, name), row_steps)
            )
        frame: pandas.DataFrame = import_optional("pandas").DataFrame(columns)
        return frame

    def __repr__(self) -> str:
        length = f"{format_count(self.steps, 'step')}, {format_count(len(self.returns), 'episode')}"
        fields: dict[str, object] = {"length": length}
        if best_evaluation := format_best_evaluation(self):
            fields = {"best": best_evaluation} | fields
        if getattr(self.agent, "algorithm", None):
            fields["algorithm"] = format_run_algorithm(self)
        fields["policy"] = getattr(self.policy, "__name__", self.policy)
        fields = {f"metric {name}": format_metric(self, name) for name in self._metric_series} | fields
        # Meeting a constraint can require a lower return than the initial policy had.
        lines = [NOT_IMPROVED_MESSAGE] if not self.constraints and self.improved is False else []
        lines += format_violations(self)
        lines += format_fields(fields)
        title = f"{'Evaluation' if self.agent is None else 'Training'} run: {format_result(self)}"
        return "\n  ".join([title, *lines])


def format_algorithm(algorithm: Algorithm, resolved_values: Mapping[str, object] | None = None) -> str:
    """Format an algorithm with the values that it resolved from the problem, omitting any that are unresolved."""
    if not algorithm.traits.has_adaptive_defaults:
        return repr(algorithm)
    arguments = [
        f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value!r}"
        for name, value in (resolved_values or algorithm.get_hyperparameter_values()).items()
        if value is not None and name != "hidden_sizes"  # the policy shows the hidden sizes
    ]
    return f"{algorithm.display_name}({', '.join(arguments)})"


def format_run_algorithm(run: Run[Any]) -> str:
    """Format the algorithm of a training run with its resolved hyperparameters."""
    return format_algorithm(run.agent.algorithm, run.hyperparameters)


def format_result(run: Run[Any]) -> str:
    """Return a phrase that states the performance of the final policy."""
    if run.agent is None and run.steps:
        return _format_evaluation_result(run)
    if len(returns := select_final_returns(run)):
        return f"mean return {returns.mean():.4g} over the last {format_count(len(returns), 'episode')}"
    rates = select_final_rates(run)
    if not len(rates.values):
        return "no episode finished, so there is no return"
    step_count = len(rates.values) * run.reward_every
    return f"reward rate {rates.compute_mean():.4g} over the last {format_count(step_count, 'step')}"


def format_violations(run: Run[Any]) -> list[str]:
    """Return a sentence for each constraint that is not met."""
    return [f"The constraint on {name} was not met." for name, status in run.constraints.items() if not status.is_met]


def format_metric(run: Run[Any], name: str) -> str:
    """Return a phrase that states the final policy's mean of a metric, and any constraint on it."""
    text = f"{compute_metric_mean(run, name):.4g} per {'episode' if len(run.returns) else 'unit time'}"
    if constraint := run.constraints.get(name):
        return f"{text} (limit {constraint.limit:.4g}, multiplier {constraint.multiplier:.3g})"
    return text


def select_metric(run: Run[Any], name: str) -> Run[Any]:
    """Return a copy of `run` in which the metric `name` takes the role of the reward."""
    if name not in run._metric_series:
        raise KeyError(f"metric must be one of {list(run._metric_series)}; got {name!r}")
    totals, rates, overall_rate, unfinished_total = run._metric_series[name]
    return replace(
        run,
        returns=totals,
        rewards=rates,
        reward_rate=overall_rate,
        unfinished=run.unfinished and run.unfinished._replace(total_reward=unfinished_total),
        _sub_environment_rates=None,
    )


def compute_metric_mean(run: Run[Any], name: str) -> float:
    """Return the final policy's mean total of a metric, or its rate if no episode finished."""
    metric_run = select_metric(run, name)
    if run.agent is None:
        return float(select_evaluated_returns(metric_run)[0].mean()) if len(run.returns) else metric_run.reward_rate
    if len(run.returns):
        return float(select_final_returns(metric_run).mean())
    return select_final_rates(metric_run).compute_mean() if len(run.rewards) else metric_run.reward_rate


def format_best_evaluation(run: Run[Any]) -> str | None:
    """Return a phrase that states the score and the step of `run.best_policy`, or None if there is none."""
    evaluations = run.evaluations
    if (index := evaluations.best_index) is None:
        return None
    score = f"{evaluations.measure} {evaluations.scores[index]:.4g}"
    if evaluations.violations is not None and evaluations.violations[index]:
        score += " (infeasible)"
    return f"{score} at step {evaluations.steps[index]:,}, out of {format_count(len(evaluations), 'evaluation')}"


def _format_evaluation_result(run: Run[Any]) -> str:
    if not len(run.returns):
        return f"reward rate {run.reward_rate:.4g} (no episode finished)"
    returns, is_censored = select_evaluated_returns(run)
    if is_censored:
        return f"mean return {returns.mean():.4g} so far, including {format_unfinished_episode(run)}"
    error = f" (standard error {compute_standard_error(returns):.2g})" if len(returns) > 1 else ""
    qualifier = "" if len(returns) == len(run.returns) else "the first "
    return f"mean return {returns.mean():.4g}{error} over {qualifier}{format_count(len(returns), 'episode')}"


def format_unfinished_episode(run: Run[Any]) -> str:
    assert run.unfinished
    length = format_count(run.unfinished.length, "step")
    return f"an episode that is unfinished after {length}, with a partial return of {run.unfinished.total_reward:.4g}"


def get_rates(run: Run[Any]) -> Rates:
    """Return the reward rates of `run`, with equal durations if it recorded none."""
    return Rates(run.rewards, np.ones(len(run.rewards)) if run.reward_durations is None else run.reward_durations)


def estimate_rate(terms: Sequence[tuple[int, Run[Any]]]) -> Mean:
    """Estimate the sum of sign × reward rate over the (sign, evaluation) `terms`, pairing sub-environments or bins."""
    value = sum(sign * run.reward_rate for sign, run in terms)
    replications = [sign * rates.compute_residuals() for sign, run in terms if (rates := run._sub_environment_rates)]
    if replications and len(replications[0]) >= _MIN_REPLICATIONS:
        return estimate_mean(np.sum(replications, axis=0))._replace(value=value)
    residuals = np.zeros(0)
    if bin_count := min(len(run.rewards) for _, run in terms):
        signed_residuals = [
            sign * get_rates(run).select_bins(slice(bin_count)).compute_residuals() for sign, run in terms
        ]
        residuals = np.sum(signed_residuals, axis=0)
    return estimate_series_mean(residuals)._replace(value=value)


def select_evaluated_returns(run: Run[Any]) -> tuple[FloatArray, bool]:
    """Return a sample of returns that is not biased toward short episodes, and whether its last return is partial."""
    if run.unfinished is None:
        return run.returns, False
    returns = run.returns[: run.unfinished.earlier_count]
    if len(returns) and run.unfinished.length <= _CENSORED_LENGTH_RATIO * run.lengths.max():
        return returns, False
    return np.append(returns, run.unfinished.total_reward), True


def select_final_returns(run: Run[Any]) -> FloatArray:
    """Return the returns that measure the final policy: in training, those from the last 10% of the steps."""
    if run.agent is None or not len(run.returns):
        return run.returns
    episode_ends = run.lengths.cumsum()
    return run.returns[episode_ends.searchsorted(_FINAL_PHASE_START * episode_ends[-1], "right") :]


def select_final_rates(run: Run[Any]) -> Rates:
    """Return the reward rates of the last 10% of the bins."""
    return get_rates(run).select_bins(slice(-max(len(run.rewards) // _FINAL_PHASE_DIVISOR, 1), None))


def _compute_episode_ends(lengths: IntArray, step_count: int) -> IntArray:
    """Return the step of the call at which each episode ended. The first may have started in an earlier call."""
    earlier_step_count = max(int(lengths.sum()) - step_count, 0)
    return np.asarray(lengths.cumsum() - earlier_step_count)


def _average_rates_by_row(run: Run[Any], row_steps: IntArray) -> FloatArray:
    """Return for each of `row_steps` the reward rate since the previous row."""
    bin_ends = np.arange(1, len(run.rewards) + 1) * run.reward_every
    rates, durations = get_rates(run)
    with np.errstate(invalid="ignore"):
        _, mean_rewards = _average_by_row(rates * durations, bin_ends, row_steps)
        _, mean_durations = _average_by_row(durations, bin_ends, row_steps)
        return mean_rewards / mean_durations


def _average_by_row(values: FloatArray, value_steps: IntArray, row_steps: IntArray) -> tuple[IntArray, FloatArray]:
    """Return for each of `row_steps` the number of values so far, and the mean of those since the previous row."""
    row_indices = row_steps.searchsorted(value_steps)
    counts = np.bincount(row_indices, minlength=len(row_steps))
    totals = np.bincount(row_indices, values, len(row_steps))
    return counts.cumsum(), np.divide(totals, counts, out=np.full(len(row_steps), np.nan), where=counts > 0)
