"""Fitting of a policy to a dataset, and calibration of the exploration that remains in it."""

from dataclasses import replace
from functools import partial

import numpy as np

from .._spaces.actions import ActionSpace
from .._utils.validation import FloatArray
from ..features import Hinges, Kind
from ..policies import GaussianPolicy, Policy
from .dataset import Dataset
from .losses import compute_loss, compute_residuals, compute_softmax, smooth_labels
from .models import Fit, Loss, NetworkSchedule, fit_dense, fit_hinges, fit_network, fit_sparse

# The exploration of a decision is the probability that a softmax does not select its greedy action.
_MIN_MEAN_EXPLORATION = 0.01
# A few near ties can account for the mean, and leave no gradient in other decisions, so the median has a minimum too.
_MIN_MEDIAN_EXPLORATION = 0.0005
_MIN_CANDIDATE_EXPLORATION = 0.03  # a larger median, because the steps of `TrustRegion` do not escape saturation
_MIN_LOGIT_FACTOR = 2.0**-20
_BISECTION_STEPS = 14
_MIN_RELATIVE_STD = 0.25  # of a Gaussian, as a fraction of the standard deviation of the expert's actions
_CONSTANT_RELATIVE_STD = 0.1  # the same, as a fraction of the magnitude of an action that never varies
_CONSTANT_TOLERANCE = 1e-9  # relative to the magnitude; an action with a smaller standard deviation is constant
_MIN_INTEGER_STD = 0.25  # in the environment's units, so that a rounded sample can differ from the rounded mean
_STD_PER_MEDIAN_ERROR = 1.4826  # for a normal distribution


def fit_policy(policy: Policy, dataset: Dataset, actions: ActionSpace, schedule: NetworkSchedule) -> None:
    """Fit `policy` to `dataset` in place, starting from its current parameters.

    The loss is the cross-entropy of the logits plus the squared error of the means. Afterwards, the logits are scaled
    down if they explore too little, and σ is set.
    """
    weights = policy.theta[:-1] if actions.mean_count else policy.theta.reshape(len(policy.theta), -1)
    logit_count = dataset.allowed.shape[1]
    bounds = actions.sample_bounds.astype(float)
    choices = replace(dataset, targets=dataset.targets[:, :logit_count])
    amounts = dataset.targets[:, logit_count:].clip(*bounds.T)
    # A flexible policy gets smoothed labels, so that it explores in every state. They would move the decision boundary
    # of a policy that is linear in dense features.
    is_flexible = _is_sparse(policy) or policy.kernel_backend.get_mlp() is not None
    if logit_count and is_flexible:
        choices = smooth_labels(choices, _MIN_MEAN_EXPLORATION)
    # The optimizers work in units of `scales`, because an action can have any magnitude and offset.
    scales, min_stds = _measure_amounts(amounts)
    if actions.mean_count and (mlp := policy.kernel_backend.get_mlp()):
        residuals = compute_residuals(mlp(dataset.inputs) @ weights[:, logit_count:], amounts, bounds)
        weights[-1, logit_count:] -= residuals.mean(axis=0)  # the weights of the constant feature
        scales = np.maximum(scales, residuals.std(axis=0))

    weights[:, logit_count:] /= scales
    scaled_dataset = replace(dataset, targets=np.hstack([choices.targets, amounts / scales]))
    fit = _fit_weights(
        policy, weights, scaled_dataset, partial(compute_loss, bounds=bounds / scales[:, None]), schedule
    )
    weights[:, logit_count:] *= scales

    if logit_count:
        has_linear_candidates = policy.kernel_backend.feature_kind == Kind.CANDIDATES and not is_flexible
        min_median = _MIN_CANDIDATE_EXPLORATION if has_linear_candidates else _MIN_MEDIAN_EXPLORATION
        weights[fit.rows, :logit_count] *= _find_logit_factor(fit.outputs[:, :logit_count], choices, min_median)
    if isinstance(policy, GaussianPolicy):
        residuals = compute_residuals(fit.outputs[:, logit_count:] * scales, amounts, bounds)
        policy.log_std = np.log(_choose_stds(residuals, min_stds, actions))


def _find_logit_factor(logits: FloatArray, dataset: Dataset, min_median: float) -> float:
    """Return the largest factor of `logits`, up to 1, at which the mean and the median exploration are sufficient."""
    has_alternative = dataset.allowed & (dataset.allowed_counts > 1)
    entry_weights = has_alternative / dataset.allowed_counts  # Their sum is 1 for each such decision.
    decision_count = entry_weights.sum()

    def is_saturated(factor: float) -> bool:
        probabilities, _ = compute_softmax(factor * logits, dataset)
        exploration = 1 - dataset.reduce_groups(np.maximum, probabilities)
        has_low_mean = np.vdot(entry_weights, exploration) < _MIN_MEAN_EXPLORATION * decision_count
        has_low_median = entry_weights[exploration < min_median].sum() > decision_count / 2
        return bool(has_low_mean or has_low_median)

    if not is_saturated(1.0):
        return 1.0
    low, high = _MIN_LOGIT_FACTOR, 1.0
    for _ in range(_BISECTION_STEPS):
        middle = (low * high) ** 0.5
        low, high = (low, middle) if is_saturated(middle) else (middle, high)
    return low


def _measure_amounts(amounts: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the scale of each continuous component of the expert's actions, and the smallest σ that explores it."""
    magnitudes = np.maximum(abs(amounts).max(axis=0), 1)
    stds = amounts.std(axis=0)
    is_constant = stds < _CONSTANT_TOLERANCE * magnitudes
    min_stds = np.where(is_constant, _CONSTANT_RELATIVE_STD * magnitudes, _MIN_RELATIVE_STD * stds)
    return np.where(is_constant, magnitudes, stds), min_stds


def _choose_stds(residuals: FloatArray, min_stds: FloatArray, actions: ActionSpace) -> FloatArray:
    """Return the typical error of each mean, or a larger σ if that is needed to explore."""
    is_continuous = actions.continuous_flags
    integer_stds = actions.integer_flags * _MIN_INTEGER_STD / np.maximum(actions.affine_map[1], 0.5)
    typical_errors = _STD_PER_MEDIAN_ERROR * np.median(abs(residuals), axis=0)
    return np.asarray(np.max([typical_errors, min_stds, integer_stds[is_continuous]], axis=0))


def _fit_weights(policy: Policy, weights: FloatArray, dataset: Dataset, loss: Loss, schedule: NetworkSchedule) -> Fit:
    if mlp := policy.kernel_backend.get_mlp():
        return fit_network(mlp, weights, dataset, loss, schedule)
    if isinstance(features := policy.kernel_backend.features, Hinges):
        return fit_hinges(policy, features, weights, dataset, loss)
    return (fit_sparse if _is_sparse(policy) else fit_dense)(policy, weights, dataset, loss)


def _is_sparse(policy: Policy) -> bool:
    return policy.kernel_backend.feature_kind in (Kind.TABULAR, Kind.SPARSE)
