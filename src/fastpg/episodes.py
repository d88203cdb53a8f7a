"""Recorded episodes, and their validation and encoding for the kernel."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ._kernel import core
from ._utils import validation
from ._utils.validation import FloatArray
from .policies import Policy


@dataclass(frozen=True, eq=False)
class Episode:
    """A recorded episode of T steps.

    At step t the policy observed `observations[t]`, selected `actions[t]` and received `rewards[t]`.

    Parameters
    ----------
    observations : sequence of length T
        The observation at each step.
    actions : array_like of shape (T,) or (T, action_size)
        The action at each step. Multi-discrete and continuous actions are in the policy's units and are not clipped,
        so that `Agent.learn` reproduces the original update.
    rewards : array_like of shape (T,)
        The reward that followed each action.
    masks : array_like of bool, shape (T, n_actions), optional
        The actions that were allowed at each step.
    elapsed : array_like of shape (T,), optional
        The time from each decision to the next. By default every step takes one unit of time.
    final_observation : int, array_like or dict, optional
        The observation at which the episode was truncated. None means that the episode terminated.
    final_mask : array_like of bool, shape (n_actions,), optional
        The actions that were allowed at `final_observation`.
    states : array_like of shape (T, state_size), optional
        The critic's input at each step, which `Agent.act` takes as `state`.
    final_state : array_like of shape (state_size,), optional
        The critic's input at `final_observation`.

    Examples
    --------
    >>> Episode(observations=[0, 1], actions=[1, 0], rewards=[0.0, 1.0], final_observation=2).truncated
    True
    """

    observations: Any
    actions: Any
    rewards: Any
    masks: Any = None
    elapsed: Any = None
    final_observation: Any = None
    final_mask: Any = None
    states: Any = None
    final_state: Any = None

    def __post_init__(self) -> None:
        if hasattr(self.observations, "columns"):  # A policy with named inputs selects them by these labels.
            object.__setattr__(self, "_column_labels", list(self.observations.columns))
        for name in ("observations", "actions", "rewards", "masks", "elapsed", "states"):
            object.__setattr__(self, name, validation.to_positional(getattr(self, name)))

    def __len__(self) -> int:
        return len(self.rewards)

    @property
    def truncated(self) -> bool:
        """Whether the episode was truncated, and therefore has a final observation."""
        return self.final_observation is not None


class EncodedEpisode(NamedTuple):
    """The arguments of `EpisodeSlots.replay_episode`."""

    observations: core.Observations
    actions: FloatArray
    rewards: FloatArray
    final_observation: core.Observations | None
    final_elapsed: float


def encode_episode(
    episode: Episode, policy: Policy, validate_critic_states: Callable[[str, Any, int], FloatArray | None]
) -> EncodedEpisode:
    """Validate `episode`, and encode it for `policy`.

    `validate_critic_states(name, states, count)` validates the inputs of a critic that has its own features.
    """
    if not isinstance(episode, Episode):
        raise TypeError(f"episode must be a fastpg.Episode(observations, actions, rewards); got {episode!r:.80}")
    rewards = validation.validate_floats("rewards", episode.rewards, (None,))
    if not len(rewards):
        raise ValueError("episode must have at least one step; got 0 rewards")
    observations = episode.observations
    if columns := policy.observation_encoder.find_named_inputs(vars(episode).get("_column_labels", ()), "observations"):
        observations = [[row[column] for column in columns] for row in observations]
    encoded, masks = policy.observation_encoder.encode_steps(
        observations, episode.masks, "observations", "masks", acting=True
    )
    if len(encoded) != len(rewards):
        raise ValueError(f"observations and rewards must have the same length; got {len(encoded)} and {len(rewards)}")
    actions = policy.action_mapper.to_samples(
        "actions", episode.actions, rewards.shape, policy.observation_encoder.count_actions(encoded)
    )
    if masks is not None:
        is_masked = ~policy.action_mapper.are_allowed(masks, actions)
        validation.reject_where("actions", np.asarray(episode.actions), is_masked, "be allowed by its mask")
    elapsed = np.ones(len(encoded) + 1)
    if episode.elapsed is not None:
        elapsed[1:] = validation.validate_floats("elapsed", episode.elapsed, rewards.shape)
        validation.reject_where("elapsed", elapsed[1:], elapsed[1:] < 0, "be at least 0")
    final = None
    if episode.truncated:
        state = validate_critic_states("final_state", None if episode.final_state is None else [episode.final_state], 1)
        encoded_final, final_mask = policy.observation_encoder.encode_step(
            episode.final_observation, episode.final_mask, "final_observation", "final_mask"
        )
        final = policy.observation_encoder.to_kernel(encoded_final, final_mask, None, state)
    observations = policy.observation_encoder.to_kernel(
        encoded, masks, elapsed, validate_critic_states("states", episode.states, len(encoded))
    )
    return EncodedEpisode(observations, actions, rewards, final, elapsed[-1])
