"""The `Comparison` class, which holds evaluations of several policies with common random numbers."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ._utils.formatting import format_table, format_to_precision
from ._utils.samples import Mean, compute_tail_probability, estimate_mean
from .runs import Run, estimate_rate, format_unfinished_episode, select_evaluated_returns, select_metric

_RELATIVE_ROUNDING_ERROR = 1e-12  # up to which the two margins of an interval count as equal


class Estimate(NamedTuple):
    """A point estimate with its confidence interval.

    Attributes
    ----------
    value : float
        Point estimate.
    low, high : float
        Lower and upper confidence bounds, which may be infinite.
    """

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        margins = self.value - self.low, self.high - self.value
        if not (math.isfinite(self.low) or math.isfinite(self.high)):
            return f"{format_to_precision(self.value, math.inf)} ± inf"
        margin = min((margin for margin in margins if 0 < margin < math.inf), default=0.0)
        value, low, high = (format_to_precision(number, margin) for number in self)
        if math.isclose(*margins, abs_tol=_RELATIVE_ROUNDING_ERROR * abs(self.value)):
            return f"{value} ± {format_to_precision(margin, margin)}"
        return f"{value} [{low}, {high}]"


class Comparison(Mapping[str, Run[None]]):
    """The results of evaluating several policies or heuristics with common random numbers.

    `evaluate` returns a `Comparison` when it receives a dict or list. It is a read-only mapping from the name of each
    policy to its `Run`, and it also accepts the position of a policy as a key. Printing it shows a table of the
    estimates and of their differences from the first policy, with a column for each metric.

    Attributes
    ----------
    measure : {"mean return", "reward rate"}
        Quantity that is compared. It is the reward rate if no policy finished an episode, or if steps have varying
        durations and `steps` was the only limit of the evaluation.

    See Also
    --------
    evaluate : Measure the performance of one or more policies.

    Notes
    -----
    If `steps` interrupted an unusually long episode, its partial return is included in the mean. The confidence
    interval is then unbounded above if that return is positive, below if it is negative, and on both sides if it is 0.

    Examples
    --------
    >>> import fastpg
    >>> bandit = fastpg.envs.Bandit([0.0, 1.0])
    >>> result = fastpg.evaluate(bandit, {"left": lambda state: 0, "right": lambda state: 1}, episodes=100, rng=0)
    >>> round(result.difference("right", "left").low, 6)  # the reward noise is the same for both, so it cancels
    1.0
    """

    # Pickles use the attribute names `_runs` and `measure` as keys.
    def __init__(self, runs: dict[str, Run[None]], by_steps: bool) -> None:
        is_timed = by_steps and any(run.elapsed != run.steps for run in runs.values())
        has_finished_episodes = any(len(run.returns) for run in runs.values())
        self._runs = runs
        self.measure = "mean return" if has_finished_episodes and not is_timed else "reward rate"

    def __getitem__(self, name: str | int) -> Run[None]:
        return list(self._runs.values())[name] if isinstance(name, int) else self._runs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._runs)

    def __len__(self) -> int:
        return len(self._runs)

    def estimate(self, name: str | int, confidence: float = 0.95, *, metric: str | None = None) -> Estimate:
        """Estimate the `measure` of one policy.

        Parameters
        ----------
        name : str or int
            Name or position of the policy.
        confidence : float, default=0.95
            Confidence level, in (0, 1).
        metric : str, optional
            Name of a metric to estimate instead of the reward.

        Returns
        -------
        Estimate
            A named tuple ``(value, low, high)``. The bounds are those of a Student's t interval over the episodes, or
            over batches of steps for a reward rate.

        Raises
        ------
        KeyError or IndexError
            If no policy has that name or position, or there is no such `metric`.
        ValueError
            If `confidence` is out of range.
        """
        run = self._select_run(name, metric)
        if self.measure == "reward rate":
            return _compute_interval(estimate_rate([(1, run)]), confidence)
        returns, is_censored = select_evaluated_returns(run)
        value, low, high = _compute_interval(estimate_mean(returns), confidence)
        if is_censored:
            partial_return = returns[-1]
            low = low if partial_return > 0 else -math.inf
            high = high if partial_return < 0 else math.inf
        return Estimate(value, low, high)

    def difference(
        self, name: str | int = 0, other: str | int = 1, confidence: float = 0.95, *, metric: str | None = None
    ) -> Estimate:
        """Estimate the `measure` of one policy minus that of another.

        Episodes, or batches of steps, are paired by their common random numbers. The interval is therefore usually
        narrower than the two separate intervals suggest.

        Parameters
        ----------
        name : str or int, default=0
            Name or position of the first policy.
        other : str or int, default=1
            Name or position of the policy whose measure is subtracted.
        confidence : float, default=0.95
            Confidence level, in (0, 1).
        metric : str, optional
            Name of a metric to estimate instead of the reward.

        Returns
        -------
        Estimate
            A named tuple ``(value, low, high)``. The difference is significant if the interval excludes 0.

        Raises
        ------
        KeyError or IndexError
            If no policy has that name or position, or there is no such `metric`.
        ValueError
            If `confidence` is out of range.
        """
        run = self._select_run(name, metric)
        other_run = self._select_run(other, metric)
        if self.measure == "reward rate":
            return _compute_interval(estimate_rate([(1, run), (-1, other_run)]), confidence)
        returns, is_censored = select_evaluated_returns(run)
        other_returns, is_other_censored = select_evaluated_returns(other_run)
        if is_censored or is_other_censored:
            first = self.estimate(name, confidence, metric=metric)
            second = self.estimate(other, confidence, metric=metric)
            return Estimate(first.value - second.value, first.low - second.high, first.high - second.low)
        pair_count = min(len(returns), len(other_returns))
        return _compute_interval(estimate_mean(returns[:pair_count] - other_returns[:pair_count]), confidence)

    def _select_run(self, name: str | int, metric: str | None) -> Run[None]:
        return self[name] if metric is None else select_metric(self[name], metric)

    def __repr__(self) -> str:
        reference = next(iter(self))
        metrics = list(self[reference].metrics)
        rows = [["policy", self.measure, f"difference from {reference}" if len(self) > 1 else "", *metrics]]
        footnotes = ["Intervals have 95% confidence."]
        for name, run in self.items():
            difference = "" if name == reference else str(self.difference(name, reference))
            metric_cells = [str(self.estimate(name, metric=metric)) for metric in metrics]
            rows.append([name, str(self.estimate(name)), difference, *metric_cells])
            if self.measure == "mean return" and select_evaluated_returns(run)[1]:
                footnotes.append(f"{name}: includes {format_unfinished_episode(run)}.")
        return "\n".join([*format_table(rows), *footnotes])


def _compute_interval(mean: Mean, confidence: float) -> Estimate:
    margin = mean.compute_margin(compute_tail_probability(confidence))
    return Estimate(mean.value, mean.value - margin, mean.value + margin)
