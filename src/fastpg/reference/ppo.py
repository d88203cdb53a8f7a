"""A float64 implementation of the kernel's PPO. `PPOLearner.update` lists the stages of an update in order."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._runtime.budgets import PRIOR_STEPS
from .._runtime.streams import CRITIC_WEIGHTS, derive_generator, make_key
from .._spaces.actions import create_discrete_actions
from .._utils.validation import Array, Seed
from ..algorithms import PPO
from ..algorithms.ppo.config import DEFAULT_HIDDEN_SIZES, Problem, resolve_config
from ..episodes import Episode
from ..features import MLP, Kind
from ..features.mlp import MAX_DENSE_INPUTS
from ..policies import Policy
from .budget import Budget
from .features import feature_vector
from .network import Network, OptimizerStep
from .normalization import (
    Normalization,
    compute_typical_magnitude,
    find_active_inputs,
    find_initial_fraction,
    update_normalization,
)
from .ppo_loss import GaussianTerms, Minibatch, Objective, evaluate_objective
from .ppo_targets import (
    NO_ROW,
    Statistics,
    Transitions,
    compute_advantages,
    compute_discounts,
    compute_moments,
    compute_novelty_bonus,
    find_outliers,
    limit_truncated_values,
    standardize_advantages,
    update_value_normalization,
)

_FIRST_UPDATE_STREAM = 2**63
_UINT64_MODULUS = 2**64


class Sample(NamedTuple):
    """The data of one step that the policy's objective uses."""

    inputs: Array  # one row, or one for each allowed candidate
    mask: Array
    action: Array


class PPOLearner:
    """A NumPy implementation of `fastpg.PPO` that learns from one rollout at a time.

    The learner trains its own copies of θ and of the network's layers, and does not modify the policy.

    Parameters
    ----------
    policy : Policy
        Policy that supplies the initial parameters.
    algorithm : PPO
        Hyperparameters, which must include `budget`. Unset ones take the defaults of an `Agent` with no environment.
    rng : int or Generator, optional
        Seed. A `fastpg.Agent` with the same seed has the same initial critic weights and the same minibatches.

    Attributes
    ----------
    actor : Network
        Policy network.
    critic : Network
        Value network.
    statistics : Statistics
        Running statistics that persist between updates.
    update_count : int
        Number of updates so far.

    Raises
    ------
    ValueError
        If ``algorithm.budget`` is None.
    """

    def __init__(self, policy: Policy, algorithm: PPO, rng: Seed = None) -> None:
        if algorithm.budget is None:
            raise ValueError("algorithm.budget must be set for the reference learner; got None")
        self.policy = policy
        self._key = make_key(rng)
        self.config = resolve_config(algorithm, policy, Problem(), algorithm.budget)
        self.statistics = Statistics()
        self.update_count = 0
        self._skips_policy = False
        self._is_tabular = policy.kernel_backend.feature_kind == Kind.TABULAR
        self._has_candidates = policy.kernel_backend.feature_kind == Kind.CANDIDATES
        uses_soap = self.config.optimizer == "soap"

        mlp = policy.kernel_backend.get_mlp()
        theta = np.array(policy.theta).reshape(len(policy.theta), -1)
        log_std = None
        self._actions = policy.action_mapper.space or create_discrete_actions(theta.shape[1])
        mean_count = self._actions.mean_count
        if mean_count:
            theta, log_std = theta[:-1], theta[-1, -mean_count:]
        self.gaussian_terms = GaussianTerms(self._actions.sample_bounds, *np.zeros((2, mean_count)))
        self._budget = Budget(PRIOR_STEPS if theta.any() else 0)
        self._budget.start_schedule(algorithm.budget, is_explicit=True)
        self.statistics.seeks_novelty = not theta.any()
        is_sparse = (
            policy.kernel_backend.feature_kind in (Kind.TABULAR, Kind.SPARSE)
            or (mlp.n_inputs if mlp else len(theta)) > MAX_DENSE_INPUTS
        )
        self.actor = Network(_copy_layers(mlp), theta, log_std, is_sparse, uses_soap)
        self.normalization = Normalization(mlp.center.copy(), mlp.scale.copy()) if mlp else None

        if self._is_tabular:
            self.critic = Network([], np.zeros((len(theta), 1)), None, True, uses_soap)
            self.critic_normalization = None
            return
        width = (
            2 * policy.observation_encoder.count_inputs() + 1
            if self._has_candidates
            else policy.observation_encoder.count_inputs()
        )
        sizes = mlp.hidden_sizes if mlp else DEFAULT_HIDDEN_SIZES
        critic_mlp = MLP(width, sizes, rng=derive_generator(self._key, CRITIC_WEIGHTS))
        head = np.zeros((critic_mlp.n_features, 1))
        self.critic = Network(_copy_layers(critic_mlp), head, None, width > MAX_DENSE_INPUTS, uses_soap)
        self.critic_normalization = Normalization(np.zeros(width), np.ones(width))
        if not self._has_candidates:
            self.critic_normalization = self.normalization or self.critic_normalization

    @property
    def theta(self) -> Array:
        """The current policy parameters θ, with the shape of ``policy.theta``."""
        rows = self.actor.theta
        if self.actor.log_std is not None:
            rows = np.vstack([rows, np.r_[self.policy.theta[-1, : self._actions.mask_size], self.actor.log_std]])
        return rows.reshape(self.policy.theta.shape)

    def update(self, episodes: Sequence[Episode]) -> None:
        """Apply one PPO update.

        Parameters
        ----------
        episodes : sequence of Episode
            One rollout, sampled under the current parameters.
        """
        config = self.config
        statistics = self.statistics
        remaining_fraction = self._budget.get_remaining_fraction()
        rate = 1 if self._is_first_update else config.normalization_rate
        observations, steps, samples = self._encode_episodes(episodes)
        initial_fraction = find_initial_fraction(steps.rewards, config)
        critic_inputs, is_critic_input_active = self._normalize_critic_inputs(observations, initial_fraction)
        normalization, is_policy_input_active = self._normalize_policy_inputs(observations, samples, initial_fraction)
        samples = [sample._replace(inputs=normalization.apply(sample.inputs)) for sample in samples]

        outliers = find_outliers(steps, critic_inputs, config)
        weights = outliers.weights
        discounts = compute_discounts(steps, weights, config, remaining_fraction, statistics)
        values = self.critic.compute_outputs(critic_inputs)[:, 0] + statistics.value_offset
        if config.gamma < 0 and statistics.has_terminated:
            limit_truncated_values(steps, values)
        if config.novelty_weight and statistics.seeks_novelty:
            bonus = compute_novelty_bonus(steps, outliers, config, remaining_fraction, statistics)
            steps = steps._replace(rewards=steps.rewards + bonus)
        advantages, returns = compute_advantages(steps, discounts, values, statistics.lam, outliers, config)
        returns -= statistics.value_offset
        update_value_normalization(returns, weights, rate, statistics)
        advantages = standardize_advantages(advantages, weights, config, statistics)
        # If every step has the same positive reward and none terminates, the policy needs no change. Its update is
        # skipped, unless the step size is known to anneal to 0.
        is_constant = not (np.ptp(steps.rewards) or np.ptp(discounts) or (steps.next_rows == NO_ROW).any())
        self._skips_policy = is_constant and steps.rewards[0] > 0 and self._budget.weight < 1

        critic_rate = max(remaining_fraction, 1 - self._compute_warm_up_factor())
        self._train_critic(critic_inputs[steps.rows], is_critic_input_active, returns, weights, critic_rate)
        scale = 1 if self.normalization else normalization.scale[:, None]  # A linear θ is trained on scaled features.
        self.actor.theta *= scale
        self._train_policy(samples, is_policy_input_active, advantages, weights, remaining_fraction)
        self.actor.theta /= scale
        statistics.optimizer_steps += config.epochs * min(config.minibatches, len(samples))
        statistics.update_count += 1
        self._budget.counts[0] += len(samples)
        self.update_count += 1

    def _compute_warm_up_factor(self) -> float:
        """Return a factor that grows quadratically from 0 to 1 over the warm-up updates."""
        if self._budget.prior_steps:
            warm_up_count = self.config.warm_up_updates
        else:
            warm_up_count = 0 if self.statistics.has_terminated else self.config.continuing_warm_up_updates
        update_count = self.statistics.update_count
        return (update_count / warm_up_count) ** 2 if update_count < warm_up_count else 1

    @property
    def _is_first_update(self) -> bool:
        return self.statistics.optimizer_steps == 0

    def _normalize_critic_inputs(self, observations: Array, initial_fraction: float) -> tuple[Array, Array]:
        """Update the critic's normalization, and return the normalized inputs and a mask of the active ones."""
        if not (old := self.critic_normalization):
            return observations, np.asarray(observations.any(axis=0))
        self.critic_normalization = update_normalization(
            old, observations, self.config, initial_fraction, self.update_count
        )
        self.critic.adapt_to_normalization(
            old, self.critic_normalization, observations, self._is_first_update, self.config.input_fence
        )
        return self.critic_normalization.apply(observations), find_active_inputs(observations, old)

    def _normalize_policy_inputs(
        self, observations: Array, samples: Sequence[Sample], initial_fraction: float
    ) -> tuple[Normalization, Array]:
        """Update the policy's normalization, and return it with a mask of the active inputs.

        A policy with no layers has only a scale.
        """
        is_shared = self._is_tabular or (self.normalization and not self._has_candidates)
        rows = observations if is_shared else np.vstack([sample.inputs for sample in samples])
        if not (old := self.normalization):
            return Normalization(np.zeros(1), compute_typical_magnitude(rows, 1)), np.asarray(rows.any(axis=0))
        self.normalization = update_normalization(old, rows, self.config, initial_fraction, self.update_count)
        self.actor.adapt_to_normalization(old, self.normalization, rows, self._is_first_update, self.config.input_fence)
        return self.normalization, find_active_inputs(rows, old)

    def _train_critic(self, inputs: Array, is_active: Array, returns: Array, weights: Array, rate: float) -> None:
        """Minimize the squared error of the normalized returns. A table has no bias, so its rows include the mean."""
        critic = self.critic
        mean = self.statistics.value_mean
        std = self.statistics.value_std
        bias_rows: Array | int = is_active if self._is_tabular else -1
        critic.theta[bias_rows] = 0 if self._is_first_update else critic.theta[bias_rows] - mean
        critic.theta /= std
        for step_number, _, indices in self._iterate_minibatches(len(returns)):
            errors = ((returns[indices] - mean) / std)[:, None] - critic.compute_outputs(inputs[indices])
            gradients = critic.compute_gradients(inputs[indices], weights[indices, None] * errors / len(indices))
            critic.apply_gradients(
                gradients, is_active, self.config, OptimizerStep(step_number, self.config.critic_alpha * rate)
            )
        critic.theta *= std
        critic.theta[bias_rows] += mean

    def _train_policy(
        self, samples: Sequence[Sample], is_active: Array, advantages: Array, weights: Array, remaining_fraction: float
    ) -> None:
        """Maximize the clipped objective, and then adapt the step size to the resulting KL divergence."""
        config = self.config
        statistics = self.statistics
        actions = np.array([sample.action for sample in samples])
        old_log_probabilities = np.array([self._compute_log_probability(sample) for sample in samples])
        clips = config.clip * np.maximum(abs(advantages) / config.tail_advantage, 1)
        entropy_coefficient = config.entropy * remaining_fraction**config.entropy_power
        barrier_coefficient = config.barrier * remaining_fraction**2
        advantage_std = compute_moments(advantages, weights)[1]
        is_enabled = advantage_std > 0 and not self._skips_policy
        step_size = config.alpha * remaining_fraction * self._compute_warm_up_factor() if is_enabled else 0
        step = OptimizerStep(0, step_size * statistics.step_size_factor, step_size * config.log_std_alpha_ratio)
        step = step._replace(second_moment_weight=max(advantage_std, config.min_second_moment_weight))
        if (log_std := self.actor.log_std) is not None:
            products = weights * advantages * (old_log_probabilities - old_log_probabilities.mean())
            t_statistic = products.sum() / (np.linalg.norm(products) or np.inf)
            statistics.noise_cost += config.normalization_rate * (t_statistic - statistics.noise_cost)
            amounts = actions[:, -len(log_std) :]
            max_stds, scales = self._update_gaussian_terms(amounts, weights, np.exp(log_std), remaining_fraction)
            step = step._replace(output_scales=np.r_[np.ones(self._actions.mask_size), scales])
        last_epoch = []
        for step_number, epoch, indices in self._iterate_minibatches(len(samples)):
            data = Minibatch(
                actions=actions[indices],
                old_log_probabilities=old_log_probabilities[indices],
                advantages=advantages[indices],
                clip=clips[indices],
                entropy_coefficient=entropy_coefficient,
                barrier_coefficient=barrier_coefficient,
                weights=weights[indices],
            )
            objective, gradients = self.evaluate_objective([samples[i] for i in indices], data)
            self.actor.apply_gradients(gradients, is_active, config, step._replace(number=step_number))
            if epoch == config.epochs - 1:
                last_epoch.append((objective.divergence, objective.entropy))
        statistics.step_size, statistics.entropy = np.mean(last_epoch, axis=0)
        if statistics.step_size > config.divergence_limit * remaining_fraction:
            statistics.step_size_factor = max(statistics.step_size_factor / 1.5, 0.01)
        else:
            statistics.step_size_factor = min(statistics.step_size_factor * 1.2, 1)
        if log_std is not None:
            np.clip(log_std, config.min_log_std, np.log(max_stds), out=log_std)

    def _update_gaussian_terms(
        self, actions: Array, weights: Array, stds: Array, remaining_fraction: float
    ) -> tuple[Array, Array]:
        """Set `gaussian_terms`, and return the upper limit of each σ and the step scale of each mean."""
        config = self.config
        bounds = self.gaussian_terms.bounds
        actions = actions.clip(*bounds.T)
        limit = config.initial_std * remaining_fraction + config.final_std
        root_mean_square = np.sqrt(weights @ actions**2 / len(weights))
        magnitudes = np.minimum(config.magnitude_gain * root_mean_square, np.ptp(bounds, axis=1) / 2)
        max_stds = limit * np.maximum(magnitudes, 1)
        growth_weight = np.clip(1 - self.statistics.noise_cost / config.max_noise_cost, 0, 1)
        entropy_coefficients = config.min_std_entropy * np.maximum(
            growth_weight * (stds < config.min_std_ratio * max_stds),
            remaining_fraction**config.min_std_power * (stds < config.min_std_ratio * limit),
        )
        self.gaussian_terms = GaussianTerms(bounds, config.bound_penalty / stds**2, entropy_coefficients)
        scales = np.maximum(np.minimum(stds, max_stds) / limit, np.minimum(stds / (config.min_std_ratio * limit), 1))
        return max_stds, scales

    def evaluate_objective(self, samples: Sequence[Sample], data: Minibatch) -> tuple[Objective, list[Array]]:
        """Evaluate the policy's objective and its gradient on a minibatch.

        Parameters
        ----------
        samples : sequence of Sample
            Normalized inputs and action mask of each step.
        data : Minibatch
            Actions, old log probabilities, advantages and coefficients.

        Returns
        -------
        objective : Objective
            Value of the objective, with diagnostics.
        gradients : list of ndarray
            Gradient for each array of ``actor.get_tensors()``.
        """
        inputs = np.vstack([sample.inputs for sample in samples])
        outputs = self.actor.compute_outputs(inputs)
        masks = np.zeros((len(samples), max(len(sample.mask) for sample in samples)), bool)
        for mask, sample in zip(masks, samples, strict=True):
            mask[: len(sample.mask)] = sample.mask
        log_std = np.zeros(0) if self.actor.log_std is None else self.actor.log_std
        if self._has_candidates:
            logits = np.zeros(masks.shape)
            logits[masks] = outputs[:, 0]
            objective = evaluate_objective(data, logits, masks, (masks.shape[1],), log_std, self.gaussian_terms)
            return objective, self.actor.compute_gradients(inputs, objective.output_gradient[masks][:, None])
        objective = evaluate_objective(data, outputs, masks, self._actions.group_sizes, log_std, self.gaussian_terms)
        gradients = self.actor.compute_gradients(inputs, objective.output_gradient)
        return objective, [*gradients, objective.log_std_gradient[None]] if len(log_std) else gradients

    def _compute_log_probability(self, sample: Sample) -> float:
        data = Minibatch(sample.action[None], np.zeros(1), np.zeros(1), self.config.clip, 0, 0)
        return float(self.evaluate_objective([sample], data)[0].log_probabilities[0])

    def _encode_episodes(self, episodes: Sequence[Episode]) -> tuple[Array, Transitions, list[Sample]]:
        """Return a row of the critic's inputs for each observation, the transitions between them, and the samples."""
        rows: list[Array] = []
        transitions = []
        samples = []
        for episode in episodes:
            masks = [None] * len(episode) if episode.masks is None else episode.masks
            for t, (observation, mask) in enumerate(zip(episode.observations, masks, strict=True)):
                row, sample = self._encode_step(observation, mask, episode.actions[t])
                next_row = len(rows) + 1 if t + 1 < len(episode) or episode.truncated else NO_ROW
                elapsed = 1.0 if episode.elapsed is None else episode.elapsed[t]
                transitions.append((len(rows), next_row, float(episode.rewards[t]), float(elapsed)))
                rows.append(row)
                samples.append(sample)
            if episode.truncated:
                rows.append(
                    self._encode_step(episode.final_observation, episode.final_mask, np.zeros(self._actions.size))[0]
                )
        return np.array(rows), Transitions(*map(np.array, zip(*transitions, strict=True))), samples

    def _encode_step(self, observation: object, mask: ArrayLike | None, action: ArrayLike) -> tuple[Array, Sample]:
        policy = self.policy
        x = np.array(policy.encode(observation))
        action_count = len(x) if self._has_candidates else self._actions.mask_size
        allowed = (
            np.ones(action_count, bool) if mask is None else np.array(policy.action_mapper.flatten_mask(mask), bool)
        )
        action = np.ravel(action)[self._actions.component_indices] - policy.action_mapper.first_action
        if self._has_candidates:
            x = x[allowed]
            index = np.array([allowed[: int(action[0])].sum()])
            return np.r_[x.mean(axis=0), x.std(axis=0), len(x)], Sample(x, allowed[allowed], index)
        if self._is_tabular:
            x = 1.0 * (np.arange(len(policy.theta)) == x)
        features = (
            feature_vector(policy.kernel_backend.features, x)
            if policy.kernel_backend.features and not self.normalization
            else x
        )
        return x, Sample(features[None], allowed, action)

    def _iterate_minibatches(self, sample_count: int) -> Iterator[tuple[int, int, Array]]:
        """Yield the optimizer's step number, the epoch and the indices of each minibatch, as the kernel draws them."""
        generator = _create_bit_generator(self._key, _FIRST_UPDATE_STREAM + self.update_count)
        step_number = int(self.statistics.optimizer_steps)
        minibatch_count = min(self.config.minibatches, sample_count)
        for epoch in range(self.config.epochs):
            order = np.zeros(sample_count, int)
            for i, word in enumerate(generator.random_raw(sample_count).tolist()):  # Fisher-Yates shuffle
                j = (word >> 32) * (i + 1) >> 32
                order[i] = order[j]
                order[j] = i
            for minibatch_index in range(minibatch_count):
                step_number += 1
                yield (
                    step_number,
                    epoch,
                    order[
                        minibatch_index * sample_count // minibatch_count : (minibatch_index + 1)
                        * sample_count
                        // minibatch_count
                    ],
                )


def _copy_layers(mlp: MLP | None) -> list[Array]:
    return [np.vstack(pair, dtype=float) for pair in zip(mlp.weights, mlp.biases, strict=True)] if mlp else []


def _create_bit_generator(key: Array, stream_index: int) -> np.random.SFC64:
    """Return the generator whose state is SplitMix64's hash of each word of `key` and of `stream_index`."""
    words = []
    for word in key.tolist():
        z = (word + stream_index * 0x9E3779B97F4A7C15) % _UINT64_MODULUS
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % _UINT64_MODULUS
        z = (z ^ z >> 27) * 0x94D049BB133111EB % _UINT64_MODULUS
        words.append(z ^ z >> 31)
    generator = np.random.SFC64()
    generator.state = generator.state | {"state": {"state": np.array([*words, 1], np.uint64)}}
    return generator
