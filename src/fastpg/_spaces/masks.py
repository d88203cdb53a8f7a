"""Conversion of nested action masks to a flat array, which has a flag for each value of each discrete component."""

from collections.abc import Mapping

import numpy as np

from .._utils import validation
from .._utils.validation import Array
from .actions import ActionSpace, MaskLike


def flatten_mask(mask: MaskLike, space: ActionSpace) -> MaskLike:
    """Concatenate a mask that has a row for each group, or an entry for each part of a `Dict` or `Tuple` space.

    Any other mask is returned unchanged. The lengths of the rows must be the group sizes of `space`.
    """
    if space.parts and has_part_entries(mask, space):
        return _concatenate_part_masks(mask, space)
    if not is_nested(mask):
        return mask
    rows = split_mask(mask)
    if (lengths := tuple(map(np.size, rows))) != space.group_sizes:
        raise ValueError(
            f"mask must have shape ({space.mask_size},), or rows of lengths {space.group_sizes!r:.60}; "
            f"got rows of lengths {lengths!r:.60}"
        )
    return np.hstack([validation.validate_numeric("mask", row) for row in rows])


def has_part_entries(mask: MaskLike, space: ActionSpace) -> bool:
    """Return whether `mask` has the structure of a `Dict` or `Tuple` space, as for Gymnasium's `sample`."""
    if space.name != "Tuple":
        return space.name == "Dict" and isinstance(mask, Mapping)
    if not isinstance(mask, tuple | list) or len(mask) != len(space.parts):
        return False
    entries = zip(space.parts, mask, strict=True)
    return all(entry is None or (part.mask_size and hasattr(entry, "__len__")) for part, entry in entries)


def _concatenate_part_masks(mask: MaskLike, space: ActionSpace) -> Array:
    """Concatenate the masks of the parts, which may have leading axes. A part without a mask is unrestricted."""
    if space.keys and (unknown := [key for key in mask if key not in space.keys]):
        raise ValueError(f"mask must have only the keys {list(space.keys)}; got {unknown[0]!r}")
    entries = [mask.get(key) for key in space.keys] if space.keys else mask
    flat_masks = []
    for key, part, entry in zip(space.part_keys, space.parts, entries, strict=True):
        name = f"mask[{key!r}]"
        if entry is None:
            entry = np.ones(part.mask_size, bool)
        elif part.name == "Box":
            raise ValueError(f"{name} must be None, because continuous actions cannot be masked; got {entry!r:.60}")
        elif not part.is_discrete and getattr(entry, "shape", ())[-1:] != (part.mask_size,):
            entry = flatten_mask(entry, part)
        flags = validation.validate_numeric(name, entry)
        flat_masks.append(validation.validate_numeric(name, flags, (*flags.shape[:-1], part.mask_size)))
    batch_shape = np.broadcast_shapes(*(flags.shape[:-1] for flags in flat_masks))
    return np.concatenate([np.broadcast_to(flags, batch_shape + flags.shape[-1:]) for flags in flat_masks], axis=-1)


def split_mask(mask: MaskLike) -> list[MaskLike]:
    """Return the innermost rows of a nested mask, in row-major order."""
    return [row for part in mask for row in split_mask(part)] if is_nested(mask) else [mask]


def is_nested(mask: object) -> bool:
    """Return whether `mask` is a nonempty sequence of sequences."""
    if isinstance(mask, np.ndarray):
        if mask.dtype.kind != "O" or mask.ndim != 1:
            return mask.ndim > 1 and len(mask) > 0
    elif not isinstance(mask, tuple | list):
        return False
    return len(mask) > 0 and (isinstance(mask[0], tuple | list | dict | None) or getattr(mask[0], "ndim", 0) > 0)
