"""The PPO objective: the weighted mean of min(ρ·A, clip(ρ, 1 ± ε)·A) + entropy_coefficient·H over a minibatch."""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from .._utils.validation import Array

MAX_LOG_RATIO = 4
MASKED_LOGIT = -1e30


class Minibatch(NamedTuple):
    """The samples and coefficients for one optimizer step."""

    actions: Array  # [sample, component], with the discrete components first
    old_log_probabilities: Array
    advantages: Array
    clip: Array | float  # ε, per sample or shared
    entropy_coefficient: float
    barrier_coefficient: float
    weights: Array | float = 1


class GaussianTerms(NamedTuple):
    """The additional terms of a Gaussian policy, with one row per continuous component."""

    bounds: Array
    bound_penalties: Array
    entropy_coefficients: Array  # in addition to the minibatch's


class Objective(NamedTuple):
    """The value of the objective, its gradients and its diagnostics."""

    value: float
    log_probabilities: Array
    output_gradient: Array
    log_std_gradient: Array
    divergence: float  # an estimate of KL(π_old ‖ π)
    entropy: float


class Factor(NamedTuple):
    """One independent factor of the policy, with a row for each sample. Gradients are for the factor's outputs."""

    log_probabilities: Array
    entropies: Array
    scores: Array  # ∇ln π
    regularizers: Array  # the terms of the objective other than the surrogate
    regularizer_gradients: Array


def _evaluate_surrogate(batch: Minibatch, log_probabilities: Array) -> tuple[float, Array, float]:
    """Return the clipped surrogate, its derivative with respect to each ln π, and the divergence."""
    log_ratios = (log_probabilities - batch.old_log_probabilities).clip(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    ratios = np.exp(log_ratios)
    advantages = batch.advantages
    terms = np.minimum(ratios * advantages, ratios.clip(1 - batch.clip, 1 + batch.clip) * advantages)
    is_unclipped = np.where(advantages > 0, ratios < 1 + batch.clip, ratios > 1 - batch.clip)
    derivatives = batch.weights * ratios * advantages * is_unclipped / len(ratios)
    return np.mean(batch.weights * terms), derivatives, np.mean(batch.weights * (ratios - 1 - log_ratios))


def _evaluate_softmax(batch: Minibatch, actions: Array, logits: Array, allowed: Array) -> Factor:
    """Evaluate a masked softmax, with a log barrier: barrier_coefficient times the mean ln p of the allowed actions."""
    log_p = np.where(allowed, logits, MASKED_LOGIT)
    log_p -= np.logaddexp.reduce(log_p, axis=1, keepdims=True)
    p = np.exp(log_p)
    is_chosen = np.arange(log_p.shape[1]) == actions[:, None]
    entropy = -(p * log_p).sum(axis=1)
    uniform = allowed / allowed.sum(axis=1, keepdims=True)
    regularizers = batch.entropy_coefficient * entropy + batch.barrier_coefficient * (uniform * log_p).sum(axis=1)
    gradients = batch.entropy_coefficient * -p * (log_p + entropy[:, None]) + batch.barrier_coefficient * (uniform - p)
    return Factor(log_p[is_chosen], entropy, is_chosen - p, regularizers, gradients)


def _evaluate_gaussian(batch: Minibatch, z: Array, means: Array, log_std: Array, terms: GaussianTerms) -> Factor:
    """Evaluate a Gaussian, with a penalty of bound_penalties / 2 times each mean's squared distance from its bounds."""
    log_normalizer = np.sum(log_std + math.log(math.tau) / 2)
    excess = means - means.clip(*terms.bounds.T)
    entropy_bonus = (batch.entropy_coefficient + terms.entropy_coefficients) @ log_std
    return Factor(
        log_probabilities=-(z**2).sum(axis=1) / 2 - log_normalizer,
        entropies=np.full(len(z), log_normalizer + len(log_std) / 2),
        scores=z / np.exp(log_std),
        regularizers=entropy_bonus - excess**2 @ terms.bound_penalties / 2,
        regularizer_gradients=-terms.bound_penalties * excess,
    )


def evaluate_objective(
    batch: Minibatch, outputs: Array, masks: Array, groups: tuple[int, ...], log_std: Array, terms: GaussianTerms
) -> Objective:
    """Evaluate the objective for a softmax over each group of logits, followed by a Gaussian with ln σ = `log_std`.

    `groups` has the size of each group. It or `log_std` may be empty.
    """
    offsets = np.cumsum([0, *groups])
    factors = [
        _evaluate_softmax(batch, batch.actions[:, index], outputs[:, start:end], masks[:, start:end])
        for index, (start, end) in enumerate(pairwise(offsets))
    ]
    means = outputs[:, offsets[-1] :]
    z = (batch.actions[:, len(groups) :] - means) / np.exp(log_std)
    factors.append(_evaluate_gaussian(batch, z, means, log_std, terms))

    log_probabilities = np.sum([factor.log_probabilities for factor in factors], axis=0)
    surrogate, score_coefficients, divergence = _evaluate_surrogate(batch, log_probabilities)
    weights = batch.weights * np.ones(len(outputs)) / len(outputs)
    gradient = np.hstack(
        [
            score_coefficients[:, None] * factor.scores + weights[:, None] * factor.regularizer_gradients
            for factor in factors
        ]
    )
    entropy_gradient = weights.sum() * (batch.entropy_coefficient + terms.entropy_coefficients)
    return Objective(
        value=float(surrogate + sum(weights @ factor.regularizers for factor in factors)),
        log_probabilities=log_probabilities,
        output_gradient=gradient,
        log_std_gradient=score_coefficients @ (z**2 - 1) + entropy_gradient,
        divergence=divergence,
        entropy=float(sum(weights @ factor.entropies for factor in factors)),
    )
