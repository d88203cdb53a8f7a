"""Extraction of action masks from a Gymnasium environment's info, observation or `action_masks` method."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from .._spaces.actions import ActionSpace, from_gymnasium
from .._spaces.masks import flatten_mask
from .introspection import GymnasiumEnv, list_layers

_MASK_KEY = "action_mask"
_MASK_METHOD = "action_masks"
MISSING_MASK_MESSAGE = (
    "info['action_mask'] is missing, as are observation['action_mask'] and env.action_masks(); one is needed under "
    "masks=True or for a policy that was trained so; pass masks=False to allow any action"
)

type VectorInfo = Mapping[str, Any] | list[Mapping[str, Any]]


class MaskFinder:
    """A reader of action masks. It tries a step's `info`, then its observation, then `env.action_masks()`."""

    def __init__(self, env: GymnasiumEnv) -> None:
        self._mask_method = next(
            (getattr(layer, _MASK_METHOD) for layer in list_layers(env) if _MASK_METHOD in dir(layer)), None
        )
        if self._mask_method is not None and not callable(self._mask_method):
            raise TypeError(f"env.action_masks must be a method that returns the mask; got {self._mask_method!r:.60}")
        self._actions = from_gymnasium(env.single_action_space if isinstance(env, VectorEnv) else env.action_space)
        if isinstance(env, VectorEnv):
            self._env_count = env.num_envs
            unwrapped = env.unwrapped
            if (
                self._mask_method is None
                and hasattr(unwrapped, "call")
                and all(unwrapped.call("has_wrapper_attr", _MASK_METHOD))
            ):
                self._mask_method = lambda: unwrapped.call(_MASK_METHOD)

    def get_mask(self, observation: object, info: Mapping[str, Any]) -> Any:
        """Return a single environment's current mask, or None."""
        mask = extract_mask(observation, info, self._actions)
        return flatten_mask(self._mask_method(), self._actions) if mask is None and self._mask_method else mask

    def get_vector_masks(self, observations: object, info: VectorInfo) -> Any:
        """Return a vector environment's current masks: one array, a list with None for a missing mask, or None."""
        masks = extract_vector_masks(observations, info, self._env_count, self._actions)
        if masks is None and self._mask_method:
            return [flatten_mask(mask, self._actions) for mask in self._mask_method()]
        return masks


def extract_mask(observation: object, info: Mapping[str, Any], actions: ActionSpace) -> Any:
    """Return the flattened mask in `info` or `observation`, or None."""
    mask = info.get(_MASK_KEY)
    if mask is None and isinstance(observation, Mapping):
        mask = observation.get(_MASK_KEY)
    return flatten_mask(mask, actions)


def extract_vector_masks(observations: object, info: VectorInfo, env_count: int, actions: ActionSpace) -> Any:
    """Return the masks in a vector environment's `info` or `observations`, or None if neither has any."""
    if isinstance(info, list) and any(_MASK_KEY in env_info for env_info in info):  # the format of DictInfoToList
        return [flatten_mask(env_info.get(_MASK_KEY), actions) for env_info in info]
    if isinstance(info, list) or _MASK_KEY not in info:
        masks = observations.get(_MASK_KEY) if isinstance(observations, Mapping) else None
        if masks is None:
            return None
        has_mask = [True] * env_count
    else:
        masks = info[_MASK_KEY]
        has_mask = info.get(f"_{_MASK_KEY}", [True] * env_count)
    if isinstance(masks, np.ndarray) and masks.ndim == 2 and masks.dtype != object and np.all(has_mask):
        return masks.copy()
    return [flatten_mask(_copy_row(masks, i), actions) if has_mask[i] else None for i in range(env_count)]


def _copy_row(masks: Any, index: int) -> Any:
    """Copy one sub-environment's mask from a batch. Gymnasium batches each part of a dict or tuple separately."""
    if isinstance(masks, Mapping):  # In `info`, the entry "_key" flags the sub-environments that have set "key".
        flags = {f"_{key}" for key in masks}
        keys = [key for key in masks if key not in flags and (f"_{key}" not in masks or masks[f"_{key}"][index])]
        return {key: _copy_row(masks[key], index) for key in keys}
    return tuple(_copy_row(part, index) for part in masks) if isinstance(masks, tuple) else copy.copy(masks[index])
