"""The check of whether a policy satisfies its constraints."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from .._utils.samples import estimate_series_mean
from ..runs import Constraint, Run, compute_metric_mean, select_final_rates, select_final_returns, select_metric
from .multipliers import LagrangeMultipliers

_RELATIVE_TOLERANCE = 0.02  # of the limit
_ZERO_LIMIT_TOLERANCE = 0.01  # of the metric's largest mean, because a stochastic policy never reaches exactly 0
_MAX_STANDARD_ERRORS = 2  # by which sampling noise may raise the mean of a constraint that is met


def add_constraints(run: Run[Any], lagrange: LagrangeMultipliers) -> Run[Any]:
    """Return `run` with the status of each constraint in the final phase of training."""
    multipliers = lagrange.get_multipliers()
    peaks = lagrange.get_peaks()
    constraints = {}
    for name, limit in lagrange.limits.items():
        metric_run = select_metric(run, name)
        value = compute_metric_mean(run, name)
        samples = select_final_returns(metric_run) if len(run.returns) else select_final_rates(metric_run).values
        noise = _MAX_STANDARD_ERRORS * np.nan_to_num(estimate_series_mean(samples).standard_error)
        tolerance = _RELATIVE_TOLERANCE * abs(limit) or _ZERO_LIMIT_TOLERANCE * peaks[name]
        constraints[name] = Constraint(limit, value, multipliers[name], bool(value <= limit + tolerance + noise))
    return replace(run, constraints=constraints)


def warn_of_violations(run: Run[Any]) -> None:
    for name, constraint in run.constraints.items():
        if not (constraint.is_met or math.isnan(constraint.value)):
            warnings.warn(
                f"the constraint on {name!r} was not met: its mean at the end of training is {constraint.value:.4g}, "
                f"and its limit is {constraint.limit:.4g}; it may be infeasible, or training may need more steps",
                RuntimeWarning,
                skip_file_prefixes=(str(Path(__file__).parents[1]),),
            )


def compute_violation(means: Mapping[str, float], lagrange: LagrangeMultipliers) -> float:
    """Return the sum of the relative amounts by which the `means` of an evaluation exceed their limits.

    The tolerance is half that of a run, because selecting the highest score favors a policy that uses all of it.
    """
    peaks = lagrange.get_peaks()
    violation = 0.0
    for name, limit in lagrange.limits.items():
        if limit:
            violation += max((means[name] - limit) / abs(limit) - _RELATIVE_TOLERANCE / 2, 0)
        else:
            violation += max(means[name] / (peaks[name] or 1) - _ZERO_LIMIT_TOLERANCE / 2, 0)
    return violation
