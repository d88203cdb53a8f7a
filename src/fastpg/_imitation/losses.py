"""The imitation loss."""

from dataclasses import replace

import numpy as np

from .._utils.validation import Array, FloatArray
from .dataset import Dataset

_MIN_SHIFTED_LOGIT = -60  # avoids subnormal probabilities, on which arithmetic is slow


def compute_softmax(logits: FloatArray, dataset: Dataset) -> tuple[FloatArray, FloatArray]:
    """Return the probabilities and their logarithms. Both are 0 for a masked action."""
    maxima = dataset.reduce_groups(np.maximum, np.where(dataset.allowed, logits, -np.inf))
    shifted = (logits - maxima) * dataset.allowed
    exponentials = np.exp(np.maximum(shifted, _MIN_SHIFTED_LOGIT)) * dataset.allowed
    totals = dataset.reduce_groups(np.add, exponentials)
    return exponentials / totals, (shifted - np.log(totals)) * dataset.allowed


def compute_residuals(means: FloatArray, targets: FloatArray, bounds: Array) -> FloatArray:
    """Return mean − target, or 0 where the target is at one of the `bounds` and the mean is clipped to it."""
    low, high = bounds.T
    is_censored = ((targets <= low) & (means < low)) | ((targets >= high) & (means > high))
    return np.where(is_censored, 0, means - targets)


def compute_loss(outputs: FloatArray, dataset: Dataset, bounds: Array) -> tuple[float, FloatArray]:
    """Return the mean loss over the steps, and its gradient with respect to `outputs`.

    The loss is −Σ target·ln π for the logits, plus ½·Σ residual² for the means that follow them.
    """
    logit_count = dataset.allowed.shape[1]
    gradient = compute_residuals(outputs[:, logit_count:], dataset.targets[:, logit_count:], bounds)
    loss = float(np.vdot(gradient, gradient)) / 2
    if logit_count:
        targets = dataset.targets[:, :logit_count]
        probabilities, log_probabilities = compute_softmax(outputs[:, :logit_count], dataset)
        loss -= float(np.vdot(targets, log_probabilities))
        gradient = np.hstack([probabilities - targets, gradient])
    return loss / dataset.step_count, gradient / dataset.step_count


def smooth_labels(dataset: Dataset, probability: float) -> Dataset:
    """Mix the targets with a uniform distribution, so that a certain action loses `probability` to the other ones."""
    counts = dataset.allowed_counts
    uniform_weights = probability * counts / np.maximum(counts - 1, 1)
    return replace(dataset, targets=dataset.targets + uniform_weights * (dataset.allowed / counts - dataset.targets))
