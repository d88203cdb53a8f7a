"""The observations of a policy plot: their accepted forms, their subsampling, and their values by name."""

from collections.abc import Mapping
from operator import length_hint
from typing import Any, NamedTuple

import numpy as np

from .._jit import frames
from .._spaces.actions import MaskLike
from .._spaces.observations import Space
from .._utils import validation
from .._utils.validation import FloatArray, IntArray
from ..episodes import Episode
from ..policies import Policy, StateActionSoftmax
from ..policies.encoders import ObservationBatch
from ..runs import Run

MAX_OBSERVATION_COUNT = 50_000  # in the sample from a larger batch; more would not change the figure visibly


class Input(NamedTuple):
    """The value of one input at each point of a plot."""

    label: str
    values: FloatArray


class ObservationSample:
    """A validated batch of at most `MAX_OBSERVATION_COUNT` observations.

    A point of the plot is an observation or, for a `StateActionSoftmax`, an allowed candidate.

    Attributes
    ----------
    observations : sequence
        The observations, in a form that the policy's methods accept.
    masks : array_like or None
        Their masks. For candidates, this is an array that also excludes any padding.
    """

    def __init__(self, policy: Policy, observations: object, mask: MaskLike) -> None:
        encoder = policy.observation_encoder
        batch, self.masks = _subsample(*_read_batch(policy, observations, mask))
        self._frame = batch if frames.is_frame(batch) else None
        space = encoder.space
        self._names: tuple[object, ...] = policy.observation_names or ()
        if not self._names and space and space.keys:
            self._names = tuple(_list_value_names(space, ""))
        self.observations = _to_observations(policy, batch)
        if encoder.is_single(self.observations):
            raise ValueError(f"observations must be a batch of observations; got only one: {observations!r:.80}")
        shape, encoded, allowed = encoder.encode_nested_steps(
            self.observations, self.masks, "observations", "mask", acting=True
        )
        if isinstance(policy, StateActionSoftmax):
            self.observations = encoded
            self.masks = np.ones(encoded.shape[:2], bool) if allowed is None else allowed
            self._values = encoded[self.masks]
        else:
            self._values = _flatten_values(space, self.observations).reshape(np.prod(shape), -1)

    def select_input(self, name: str, key: object) -> Input:
        """Return the input or DataFrame column `key`. `name` is the argument's name in error messages."""
        columns = [] if self._frame is None else list(self._frame.columns)
        input_count = self._values.shape[1]
        names = self._names or (columns if len(columns) == input_count else ())
        if not isinstance(key, str):
            index = validation.validate_count(name, key, -input_count, input_count - 1) % input_count
            default_label = f"input {index}" if input_count > 1 else "observation"
            return Input(
                str(names[index]) if names and names[index] != index else default_label, self._values[:, index]
            )
        if key in names:
            return Input(key, self._values[:, names.index(key)])
        if self._frame is not None and key in columns:
            column = self._frame.iloc[:, columns.index(key)]
            return Input(key, frames.read_column(f"observations[{key!r}]", column).astype(float))
        if known_names := list(dict.fromkeys([*names, *columns])):
            raise ValueError(f"{name} must be an index or one of {known_names!r:.300}; got {key!r}")
        raise ValueError(
            f"{name} must be an index, because the inputs have no names; got {key!r}. Set policy.observation_names"
        )


def _read_batch(policy: Policy, observations: Any, mask: MaskLike) -> tuple[ObservationBatch, MaskLike]:
    """Return a non-empty DataFrame or sequence of observations, and `mask` or else any recorded masks."""
    if isinstance(observations, Run):
        if observations.episodes is None:
            raise ValueError("observations is a Run without recorded episodes; pass record=True to evaluate")
        observations = observations.episodes
    elif isinstance(observations, Episode):
        observations = [observations]
    elif isinstance(observations, Mapping):
        observations = _merge_columns(policy, observations)
    if isinstance(observations, str) or not hasattr(observations, "__len__"):
        raise TypeError(f"observations must be a batch of observations, an Episode or a Run; got {observations!r:.80}")
    if isinstance(observations, list | tuple) and observations and isinstance(observations[0], Episode):
        if mask is None and all(episode.masks is not None for episode in observations):
            mask = _concatenate([episode.masks for episode in observations])
        observations = _concatenate([episode.observations for episode in observations])
    if not len(observations):
        raise ValueError("observations must contain at least one observation; got none")
    return observations if frames.is_frame(observations) else validation.to_positional(observations), mask


def _merge_columns(policy: Policy, columns: Mapping[str, Any]) -> ObservationBatch:
    """Convert a dict that has a sequence of values for each input to a sequence of observations."""
    encoder = policy.observation_encoder
    if encoder.space and encoder.space.keys and all(np.ndim(column) for column in columns.values()):
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    batch = encoder.arrange_values(columns, "observations")
    if isinstance(batch, Mapping):
        raise ValueError(f"observations must have a sequence of values for each named input; got {columns!r:.80}")
    return batch


def _concatenate(batches: list[ObservationBatch]) -> ObservationBatch:
    if all(isinstance(batch, np.ndarray) and batch.shape[1:] == batches[0].shape[1:] for batch in batches):
        return np.concatenate(batches)
    return [row for batch in batches for row in batch]


def _subsample(batch: ObservationBatch, mask: MaskLike) -> tuple[ObservationBatch, MaskLike]:
    """Select rows at random, with a fixed seed. A constant stride could coincide with the length of the episodes."""
    row_count = len(batch)
    mask = validation.to_positional(mask)
    if row_count <= MAX_OBSERVATION_COUNT:
        return batch, mask
    rows = np.sort(np.random.default_rng(0).choice(row_count, MAX_OBSERVATION_COUNT, replace=False))
    return _take_rows(batch, rows), _take_mask_rows(mask, rows, row_count)


def _take_mask_rows(mask: MaskLike, rows: IntArray, row_count: int) -> MaskLike:
    """Select `rows` of a batch of masks, or of the batch for each part. Return a single mask unchanged."""
    if isinstance(mask, Mapping):
        return {key: _take_mask_rows(part, rows, row_count) for key, part in mask.items()}
    if length_hint(mask) == row_count:
        return _take_rows(mask, rows)
    return tuple(_take_mask_rows(part, rows, row_count) for part in mask) if isinstance(mask, tuple) else mask


def _take_rows(batch: ObservationBatch, rows: IntArray) -> ObservationBatch:
    return batch.take(rows, axis=0) if hasattr(batch, "take") else [batch[row] for row in rows]


def _to_observations(policy: Policy, batch: ObservationBatch) -> ObservationBatch:
    """Select the columns of a DataFrame by name if possible, and otherwise by position."""
    encoder = policy.observation_encoder
    if not frames.is_frame(batch):
        return encoder.arrange_values(batch, "observations")
    selected = validation.to_positional(encoder.arrange_values(batch, "observations"))
    is_scalar = (
        not encoder.count_inputs() if encoder.space is None else not (encoder.space.shape or encoder.space.parts)
    )
    return np.ravel(selected) if is_scalar and np.shape(selected)[1:] == (1,) else selected


def _flatten_values(space: Space | None, observations: ObservationBatch) -> FloatArray:
    """Return a row of raw values for each observation, in which a discrete component is one value."""
    if space is None or not space.parts:
        return np.asarray(observations, float).reshape(len(observations), -1)
    parts = zip(space.parts, space.part_keys, strict=True)
    return np.hstack([_flatten_values(part, [row[key] for row in observations]) for part, key in parts])


def _list_value_names(space: Space, name: str) -> list[str]:
    """Name the flattened values of a dict space, such as "price", "queues[0]" and "battery.charge"."""
    if not space.parts:
        return [name] if space.value_count == 1 else [f"{name}[{i}]" for i in range(space.value_count)]
    part_names = [f"{name}.{key}" if name else str(key) for key in space.part_keys]
    return [value for part in zip(space.parts, part_names, strict=True) for value in _list_value_names(*part)]
