"""An agent that converts observations to steps and passes them to the update of its algorithm."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
lazy import gymnasium

from .._spaces import actions
from .._storage.migrations.fields import upgrade_reference_agent_state
from .._utils.validation import Seed
from ..algorithms import ActorCritic, BatchReinforce, Critic, NaturalGradient, Reinforce, as_algorithm
from ..algorithms.base import validate_action_support
from ..envs.masks import MaskFinder
from ..features import Kind, as_feature_map
from ..policies import LinearGaussian, LinearPolicy, Policy, StateActionSoftmax, as_policy
from .distributions import Gaussian, Softmax, Step
from .features import feature_vector
from .learners import Learner
from .natural import NaturalLearner
from .softmax import Array, Features
lazy from ..episodes import Episode


class Agent(Learner):
    """A NumPy implementation of `fastpg.Agent` for the textbook algorithms.

    The agent trains its own copy of θ and does not modify the policy's.

    Parameters
    ----------
    policy : Policy
        Policy that supplies the initial θ and the features.
    algorithm : Reinforce, BatchReinforce, ActorCritic or NaturalGradient
        Algorithm and its hyperparameters. For `PPO`, use `PPOLearner`.
    rng : int or Generator, optional
        Seed for sampling actions and for seeding the environment.

    Attributes
    ----------
    theta : ndarray
        Current policy parameters θ, with the shape of ``policy.theta``.
    average_reward : float
        Estimate of the average reward, which `ActorCritic` updates if `reward_alpha` is set.

    Raises
    ------
    TypeError
        If `algorithm` is not of a supported class.
    """

    def __init__(
        self, policy: Policy, algorithm: Reinforce | BatchReinforce | ActorCritic | NaturalGradient, rng: Seed = None
    ) -> None:
        if not isinstance(as_algorithm(algorithm), Reinforce | BatchReinforce | ActorCritic | NaturalGradient):
            raise TypeError(
                "algorithm must be Reinforce, BatchReinforce, ActorCritic or NaturalGradient "
                f"(for PPO, use reference.PPOLearner); got {algorithm!r}"
            )
        self.policy = as_policy(policy)
        self.algorithm = algorithm
        self._rng = np.random.default_rng(rng)
        self._steps: list[Step] = []  # the steps of the current episode that have not been learned from
        self._may_be_continuing = True  # Outside `train`, the caller may never end the episode.
        critic = algorithm.get_critic_spec()
        self._critic_map = None
        critic_feature_count = 0
        if isinstance(critic, Critic) and critic.features is not None:
            self._critic_map = as_feature_map(critic.features)
            critic_feature_count = self._critic_map.n_features
        elif isinstance(critic, Critic):
            critic_feature_count = len(policy.theta)
            if isinstance(policy, StateActionSoftmax):
                critic_feature_count += 1  # a constant feature
            elif isinstance(policy, LinearGaussian):
                critic_feature_count -= 1  # The last row of θ is ln σ.
        validate_action_support(algorithm, policy.action_mapper.space)
        group_sizes = policy.action_mapper.space.group_sizes if policy.action_mapper.space else ()
        pi = Gaussian() if isinstance(policy, LinearGaussian) else Softmax(group_sizes)
        super().__init__(np.array(policy.theta), pi, critic_feature_count)
        if isinstance(algorithm, NaturalGradient):
            active_count = len(self.w) if isinstance(policy, LinearPolicy | StateActionSoftmax) else 1
            if isinstance(policy, LinearPolicy) and policy.kernel_backend.feature_kind == Kind.SPARSE:
                active_count = int(feature_vector(policy.features, np.zeros(policy.features.n_inputs)).sum())
            is_dense = policy.kernel_backend.feature_kind in (Kind.DENSE, Kind.CANDIDATES)
            self.natural = NaturalLearner(
                self, algorithm, active_count, is_dense, policy.kernel_backend.get_kernel_features().bounds
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(upgrade_reference_agent_state(state))

    @property
    def critic_weights(self) -> Array | None:
        """The critic's weights w, or None if the algorithm has no critic."""
        return self.w if len(self.w) else None

    def act(
        self,
        observation: object,
        mask: ArrayLike | None = None,
        elapsed: float = 1.0,
        *,
        state: ArrayLike | None = None,
    ) -> Any:
        """Apply any update that the new observation completes, and sample an action.

        Parameters
        ----------
        observation : object
            Observation from the environment.
        mask : array_like of bool, optional
            True for each allowed action.
        elapsed : float, default=1.0
            Time since the previous observation.
        state : array_like, optional
            Input to the critic's feature map, for a `StateActionSoftmax` policy.

        Returns
        -------
        int or ndarray
            Action in the environment's action space.
        """
        step = self._begin_step(observation, mask, elapsed, state)
        may_learn_segment = isinstance(self.algorithm, NaturalGradient) and self._may_be_continuing
        if may_learn_segment and len(self._steps) - 1 >= self.natural.get_max_segment_length():
            self.natural.learn_episode(self._steps[:-1], step, has_ended=False)
            self._steps = [step]
        step.action = self.pi.sample_action(self.theta, step, self._rng)
        space = self.policy.action_mapper.space
        if space is None:
            return self.policy.action_mapper.first_action + int(step.action[0])
        center, scale, low, high = space.affine_map
        action = np.clip(center + scale * step.action, low, high)
        return space.to_actions(np.where(space.integer_flags, np.rint(action), action))

    def reward(self, reward: float) -> None:
        """Add a reward to the most recent action.

        A reward before the episode's first action is ignored.

        Parameters
        ----------
        reward : float
            Reward to add.
        """
        if self._steps:
            self._steps[-1].reward += float(reward)

    def end(
        self,
        final_observation: object = None,
        *,
        elapsed: float = 1.0,
        mask: ArrayLike | None = None,
        state: ArrayLike | None = None,
    ) -> None:
        """End the episode and learn from it.

        Parameters
        ----------
        final_observation : object, optional
            Last observation of a truncated episode. If None, the episode terminated.
        elapsed : float, default=1.0
            Time since the previous observation.
        mask : array_like of bool, optional
            Action mask of `final_observation`.
        state : array_like, optional
            Input to the critic's feature map at `final_observation`, for a `StateActionSoftmax` policy.
        """
        steps = self._steps
        self._steps = []
        if not steps:
            return
        steps[-1].elapsed = elapsed
        if isinstance(self.algorithm, Reinforce):
            self.update_reinforce(self.algorithm, steps)
        elif isinstance(self.algorithm, BatchReinforce):
            self.update_batch_reinforce(self.algorithm, steps)
        else:
            final_step = None if final_observation is None else self._create_step(final_observation, mask, state)
            if isinstance(self.algorithm, NaturalGradient):
                self.natural.learn_episode(steps, final_step)
            else:
                self.update_actor_critic(self.algorithm, steps[-1], final_step, is_last=True)

    def learn(self, episode: Episode) -> None:
        """Learn from a recorded episode as if this agent had sampled its actions.

        Parameters
        ----------
        episode : Episode
            Complete episode.
        """
        elapsed = 1.0
        for t, observation in enumerate(episode.observations):
            mask, state = (None if series is None else series[t] for series in (episode.masks, episode.states))
            step = self._begin_step(observation, mask, elapsed, state)
            step.action = np.ravel(episode.actions[t]) - self.policy.action_mapper.first_action
            self.reward(episode.rewards[t])
            elapsed = 1.0 if episode.elapsed is None else float(episode.elapsed[t])
        self.end(episode.final_observation, elapsed=elapsed, mask=episode.final_mask, state=episode.final_state)

    def train(self, env: gymnasium.Env[Any, Any], episodes: int, *, masks: bool = False) -> Array:
        """Run episodes in an environment and learn from them.

        Parameters
        ----------
        env : gymnasium.Env
            Environment to train in.
        episodes : int
            Number of episodes.
        masks : bool, default=False
            Whether to read action masks from the environment.

        Returns
        -------
        ndarray of shape (episodes,)
            Undiscounted return of each episode.
        """
        if isinstance(self.algorithm, NaturalGradient) and self.algorithm.budget is None and episodes:
            self.natural.budget.start_schedule(episodes=episodes)
        if self.policy.action_mapper.space:
            self.policy = self.policy.copy()
            self.policy.action_mapper.adopt_space(actions.from_gymnasium(env.action_space))
        returns = np.zeros(episodes)
        mask_finder = MaskFinder(env) if masks else None
        self._may_be_continuing = False
        for k in range(episodes):
            observation, info = env.reset(seed=int(self._rng.integers(2**63)) if k == 0 else None)
            terminated = truncated = False
            while not (terminated or truncated):
                action = self.act(observation, mask_finder.get_mask(observation, info) if mask_finder else None)
                observation, reward, terminated, truncated, info = env.step(action)
                self.reward(float(reward))
                returns[k] += float(reward)
            self.end(
                None if terminated else observation,
                mask=mask_finder.get_mask(observation, info) if mask_finder else None,
            )
        self._may_be_continuing = True
        return returns

    def _begin_step(self, observation: object, mask: ArrayLike | None, elapsed: float, state: Any) -> Step:
        step = self._create_step(observation, mask, state)
        if self._steps:
            self._steps[-1].elapsed = elapsed
            if isinstance(self.algorithm, ActorCritic):
                self.update_actor_critic(self.algorithm, self._steps.pop(), step, is_last=False)
        self._steps.append(step)
        return step

    def _create_step(self, observation: object, mask: ArrayLike | None, state: Any) -> Step:
        """Return a step with the policy and critic features. Callers may reuse arrays, so it copies them."""
        encoded = np.array(self.policy.encode(observation))
        mask = self.policy.observation_encoder.select_mask(observation, mask)
        if (
            mask is None
            and (stored_masks := self.policy.observation_encoder.get_stored_masks(encoded[None], "mask", acting=False))
            is not None
        ):
            mask = stored_masks[0]
        mask = None if mask is None else np.array(self.policy.action_mapper.flatten_mask(mask), bool)
        x: Features
        if isinstance(self.policy, StateActionSoftmax):
            x = (
                np.array([feature_vector(self.policy.features, row) for row in encoded])
                if self.policy.features
                else encoded
            )
            critic_x = np.append((x if mask is None else x[mask]).mean(axis=0), 1.0)
            return Step(x, mask, critic_x if self._critic_map is None else feature_vector(self._critic_map, state))
        x = feature_vector(self.policy.features, encoded) if isinstance(self.policy, LinearPolicy) else int(encoded)
        return Step(x, mask, x if self._critic_map is None else feature_vector(self._critic_map, encoded))
