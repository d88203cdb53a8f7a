"""The mask that an exported policy applies if its caller passes none, as `Policy.act` does."""

from typing import NamedTuple

import numpy as np

from .._spaces.actions import MaskLike
from .._spaces.masks import flatten_mask
from .._spaces.observations import Space
from .._utils.validation import BoolArray, FloatArray, IntArray
from ..policies.stored_masks import StoredMasks
from .policy_spec import PolicySpec


class RequiredMask(NamedTuple):
    """There is no default, so the caller must pass the mask."""


class MaskInObservation(NamedTuple):
    """Flag j of the mask is at index `columns[j]` of the flattened observation, or is true if that index is −1."""

    columns: IntArray


class MasksByState(NamedTuple):
    """Row i of `allowed` is the mask of table row i, or otherwise of the observation `first_state` + i."""

    allowed: BoolArray
    first_state: float


class MasksByVector(NamedTuple):
    """Row i of `allowed` is the mask of the encoded observation `keys[i]`. The keys are sorted and distinct."""

    allowed: BoolArray
    keys: FloatArray


type DefaultMask = RequiredMask | MaskInObservation | MasksByState | MasksByVector


def find_default_mask(policy: PolicySpec, observation_dtype: type[np.floating]) -> DefaultMask | None:
    """Return the source of the default mask, or None if the policy was trained without masks.

    Stored observations are rounded to `observation_dtype`, so that they equal the caller's.
    """
    masks = policy.masks
    space = policy.space
    mask_size = policy.actions.mask_size
    if masks is None or not mask_size:
        return None
    if "action_mask" in space.keys:
        return MaskInObservation(_find_mask_columns(policy))
    if not masks.is_fixed or masks.allowed.shape[1] != mask_size:
        return RequiredMask()
    if masks.observations is None:
        return MasksByState(masks.allowed, float(space.low[0] if space.kind == "discrete" else 0))
    with np.errstate(over="ignore"):  # an infinite key matches no valid observation
        vectors = masks.observations.reshape(len(masks.allowed), -1).astype(observation_dtype).astype(float)
    keys = np.unique(vectors + 0.0, axis=0)  # + 0.0 turns −0.0 into 0.0
    return MasksByVector(StoredMasks(masks.allowed, vectors).get_by_vector(keys), keys)


def _find_mask_columns(policy: PolicySpec) -> IntArray:
    position = policy.space.keys.index("action_mask")
    start = sum(part.value_count for part in policy.space.parts[:position])
    mask_space = policy.space.parts[position]
    columns = start + np.arange(mask_space.value_count)
    if mask_space.parts and policy.actions.parts:
        # Flatten the indices as a mask is flattened. A part without a mask becomes 1, which the shift turns into −1.
        columns = np.asarray(flatten_mask(_unflatten_values(mask_space, columns + 2), policy.actions), np.int64) - 2
    if len(columns) != (mask_size := policy.actions.mask_size):
        raise ValueError(f'the observation\'s "action_mask" must have {mask_size} elements; got {len(columns)}')
    return columns


def _unflatten_values(space: Space, values: IntArray) -> MaskLike:
    """Return flat `values` in the structure of an observation of `space`."""
    if not space.parts:
        return values.reshape(space.shape)
    ends = np.cumsum([part.value_count for part in space.parts])
    parts = tuple(map(_unflatten_values, space.parts, np.split(values, ends[:-1]), strict=True))
    return dict(zip(space.keys, parts, strict=True)) if space.keys else parts
