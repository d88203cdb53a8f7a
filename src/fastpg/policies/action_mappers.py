"""Conversion between an environment's actions and the kernel's rows of floats, and validation of action masks.

A sample is a draw from the policy's distribution, in the policy's own units. An action is a member of the environment's
action space.
"""

import math
from abc import ABC, abstractmethod

import numpy as np
lazy from numpy.typing import ArrayLike

from .._spaces import actions as action_spaces
from .._spaces.actions import Action, ActionSpace, MaskLike
from .._spaces.masks import flatten_mask, has_part_entries, is_nested, split_mask
from .._utils import validation
from .._utils.validation import Array, BoolArray, FloatArray
from .backend import KernelBackend

DEFAULT_ACTION_DTYPE = "int64"


class ActionMapper(ABC):
    """The part of a policy that converts actions and validates masks for one type of action space.

    Attributes
    ----------
    space : ActionSpace or None
        The action space. It is None for discrete actions.
    first_action : int
        Value of the first discrete action.
    dtype : str
        Name of the dtype of an array of discrete actions.
    """

    space: ActionSpace | None

    def __init__(self, backend: KernelBackend, space: ActionSpace | None) -> None:
        self._backend = backend
        self.space = space
        self.first_action = 0
        self.dtype = DEFAULT_ACTION_DTYPE
        if space is not None:
            backend.set_action_space(space)

    def validate_space(self, env_space: ActionSpace) -> None:
        """Raise ValueError unless the actions of `env_space` have the policy's type and sizes."""
        space = self.space or action_spaces.create_discrete_actions(self._backend.theta.shape[-1])
        if (space.kind, space.size, space.group_sizes) != (env_space.kind, env_space.size, env_space.group_sizes):
            env_actions = env_space.output_count if space.is_discrete and env_space.is_discrete else env_space
            raise ValueError(f"policy has {space}, but the environment has {env_actions}")
        is_permuted = space.keys != env_space.keys and set(space.keys) == set(env_space.keys)
        if is_permuted or (space.continuous_flags != env_space.continuous_flags).any():
            raise ValueError(f"policy has {space}, but the environment has its actions in another order: {env_space}")

    def allocate_actions(self, count: int) -> FloatArray:
        """Allocate `count` uninitialized rows, into which the kernel writes actions."""
        return np.empty((count, self.space.size if self.space else 1))

    def are_allowed(self, masks: BoolArray, samples: FloatArray) -> BoolArray:
        """Return whether each row of `masks` allows the corresponding row of `samples`."""
        if self.space:
            samples = samples[:, ~self.space.continuous_flags] + self.space.group_offsets
        return np.asarray(np.take_along_axis(masks, samples.astype(np.int64), 1).all(axis=1))

    def flatten_mask(self, mask: MaskLike) -> MaskLike:
        """Concatenate a mask that has an entry for each group or part. Return any other mask unchanged."""
        return mask

    def flatten_masks(self, masks: MaskLike) -> MaskLike:
        """Flatten either one mask that applies to a whole batch, or the mask of each observation in the batch."""
        return masks

    @abstractmethod
    def adopt_space(self, env_space: ActionSpace) -> None:
        """Map samples into `env_space` from now on, for every agent that has this policy."""

    @abstractmethod
    def to_action(self, row: FloatArray) -> Action:
        """Convert one row that the kernel has written to a member of the action space."""

    @abstractmethod
    def to_actions(self, rows: FloatArray) -> Action:
        """Convert rows that the kernel has written to a batch of members of the action space."""

    @abstractmethod
    def to_samples(self, name: str, actions: ArrayLike, batch_shape: tuple[int, ...], action_count: int) -> FloatArray:
        """Validate `actions`, which are in the policy's own units, and return a row of floats for each.

        `action_count` is the number of discrete actions or candidates. `name` is used in error messages.
        """

    @abstractmethod
    def validate_masks(self, name: str, masks: MaskLike, shape: tuple[int, ...]) -> BoolArray:
        """Return flat `masks` as a bool array of the given shape, in which every mask allows at least one action."""


class DiscreteMapper(ActionMapper):
    """The mapper for a single categorical action."""

    def adopt_space(self, env_space: ActionSpace) -> None:
        self.first_action = int(env_space.low[0])
        self.dtype = env_space.dtype

    def to_action(self, row: FloatArray) -> int:
        return int(row[0]) + self.first_action

    def to_actions(self, rows: FloatArray) -> Array:
        indices = rows[..., 0].astype(np.int64)
        return (indices + self.first_action if self.first_action else indices).astype(self.dtype, copy=False)

    def to_samples(self, name: str, actions: ArrayLike, batch_shape: tuple[int, ...], action_count: int) -> FloatArray:
        return (
            validation.validate_indices(name, actions, action_count, batch_shape, self.first_action)
            .astype(float)
            .reshape(-1, 1)
        )

    def validate_masks(self, name: str, masks: MaskLike, shape: tuple[int, ...]) -> BoolArray:
        return validation.validate_masks(name, masks, shape)


class VectorMapper(ActionMapper):
    """The mapper for actions with several components: a categorical one for each group of logits, and Gaussian ones."""

    space: ActionSpace

    def adopt_space(self, env_space: ActionSpace) -> None:
        if env_space != self.space:
            self.validate_space(env_space)
            self._validate_units(env_space)
            self._backend.set_action_space(env_space)
            self.space = env_space

    def to_action(self, row: FloatArray) -> Action:
        return self.space.to_actions(row)

    def to_actions(self, rows: FloatArray) -> Action:
        return self.space.to_actions(rows)

    def to_samples(self, name: str, actions: ArrayLike, batch_shape: tuple[int, ...], action_count: int) -> FloatArray:
        space = self.space
        rows = space.flatten_actions(name, actions, batch_shape).reshape(math.prod(batch_shape), space.size)
        if space.mask_size:
            is_discrete = ~space.continuous_flags
            sizes = np.ones(space.size)
            sizes[is_discrete] = space.group_sizes
            is_valid = (rows >= 0) & (rows < sizes) & (rows == np.floor(rows))
            validation.reject_where(
                name, rows, is_discrete & ~is_valid, "be an integer from 0 to its group's size minus 1"
            )
        return validation.validate_floats(name, rows)

    def flatten_mask(self, mask: MaskLike) -> MaskLike:
        return flatten_mask(mask, self.space) if self.space.mask_size else mask

    def flatten_masks(self, masks: MaskLike) -> MaskLike:
        space = self.space
        if not isinstance(masks, list) and has_part_entries(masks, space):
            return self.flatten_mask(masks)
        if not is_nested(masks) or getattr(masks, "shape", ())[1:] == (space.mask_size,):
            return masks
        if tuple(map(np.size, split_mask(masks))) == space.group_sizes:
            return self.flatten_mask(masks)
        return [self.flatten_mask(mask) for mask in masks]

    def validate_masks(self, name: str, masks: MaskLike, shape: tuple[int, ...]) -> BoolArray:
        if not self.space.mask_size:
            raise ValueError(
                f"{name} must be None, because the continuous actions of a LinearGaussian cannot be masked"
            )
        allowed = validation.validate_flags(name, masks, shape)
        is_empty = ~np.logical_or.reduceat(allowed, self.space.group_offsets, axis=-1)
        if is_empty.any():
            *row, group = np.argwhere(is_empty)[0].tolist()
            raise ValueError(
                f"{name}{row or ''} must allow at least one action in each group; it allows none in group {group}"
            )
        return allowed

    def _validate_units(self, env_space: ActionSpace) -> None:
        """Raise ValueError if adopting `env_space` would change the meaning of a trained θ's continuous actions."""
        space = self.space
        has_adopted_space = space != action_spaces.create_continuous_actions(space.size)
        is_rescaled = (space.affine_map[:2] != env_space.affine_map[:2]) & space.continuous_flags
        if has_adopted_space and self._backend.theta.any() and is_rescaled.any():
            raise ValueError(
                f"policy's actions are from {space.low!r:.60} to {space.high!r:.60}, but the environment's are from "
                f"{env_space.low!r:.60} to {env_space.high!r:.60}; to rescale them, pass its theta to a new policy"
            )


def create_action_mapper(backend: KernelBackend, space: ActionSpace | None) -> ActionMapper:
    """Create the mapper for `space`, which is None for discrete actions."""
    return (DiscreteMapper if space is None else VectorMapper)(backend, space)
