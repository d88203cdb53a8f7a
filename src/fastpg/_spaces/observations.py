"""Observation spaces, and the encoding of an observation as a state index or a vector. Gymnasium is optional."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
lazy from gymnasium import spaces
lazy from numpy.typing import ArrayLike

from .._utils import validation
from .._utils.validation import Array, FloatArray, IntArray

type Observation = Any  # a number, an array, or a tuple or dict of observations; its `Space` defines the structure


class Space(NamedTuple):
    """An observation space. Files and pickles store the fields in this order.

    Attributes
    ----------
    kind : {"box", "discrete", "binary", "tuple", "dict"}
        Type of the space. "discrete" covers both `Discrete` and `MultiDiscrete`.
    shape : tuple of int
        Shape of an observation. It is empty for a tuple or dict space.
    low, high : tuple of float
        Flattened, inclusive bounds of the components. They are integers in a discrete or binary space.
    parts : tuple of Space
        Subspaces of a tuple or dict space.
    keys : tuple
        Key of each subspace of a dict space.
    """

    kind: str
    shape: tuple[int, ...] = ()
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    parts: tuple[Space, ...] = ()
    keys: tuple[Hashable, ...] = ()

    @property
    def category_counts(self) -> list[int]:
        """Number of possible values of each discrete component."""
        return [int(high - low) + 1 for low, high in zip(self.low, self.high, strict=True)]

    @property
    def n_states(self) -> int | None:
        """Number of distinct observations, or None if any component is continuous."""
        if self.kind == "box":
            return None
        sizes = [part.n_states or 0 for part in self.parts] if self.parts else self.category_counts
        return math.prod(sizes) or None

    @property
    def vector_size(self) -> int:
        """Length of an observation that is encoded as a vector."""
        if self.parts:
            return sum(part.vector_size for part in self.parts)
        return sum(self.category_counts) if self.kind == "discrete" else len(self.low)

    @property
    def part_keys(self) -> Sequence[Any]:
        """Key or index of each part in a dict or tuple observation."""
        return self.keys or range(len(self.parts))

    @property
    def value_count(self) -> int:
        """Number of values in a flattened observation, in which a discrete component is one value."""
        return sum(part.value_count for part in self.parts) if self.parts else len(self.low)

    @property
    def bounds(self) -> FloatArray:
        """Lower and upper bounds of the encoded vector, as two rows."""
        if self.parts:
            return np.hstack([part.bounds for part in self.parts])
        return np.array(
            [self.low, self.high] if self.kind == "box" else [[0.0] * self.vector_size, [1.0] * self.vector_size]
        )

    def to_index(self, observation: Observation, name: str = "observation") -> int:
        """Encode a discrete observation as a state index, in which the last component varies fastest."""
        state_index = 0
        if self.parts:
            for part, value, part_name in self._split_observation(observation, name):
                state_index = state_index * (part.n_states or 0) + part.to_index(value, part_name)
        else:
            for size, category in zip(self.category_counts, self._to_categories(observation, name), strict=True):
                state_index = state_index * size + category
        return state_index

    def to_vector(self, observation: Observation, name: str = "observation") -> FloatArray:
        """Encode an observation as a flat vector, in which each discrete component is one-hot."""
        if self.parts:
            parts = self._split_observation(observation, name)
            return np.concatenate([part.to_vector(value, part_name) for part, value, part_name in parts])
        if self.kind == "box":
            return validation.validate_floats(name, observation, self.shape).ravel()
        categories = self._to_categories(observation, name)
        if self.kind == "binary":
            return np.array(categories, float)
        vector = np.zeros(self.vector_size)
        vector[np.cumsum([0, *self.category_counts[:-1]]) + categories] = 1
        return vector

    def is_array_batch(self, observations: object) -> bool:
        """Return whether `observations` is a numeric array with one leading axis, in a space without parts."""
        if self.parts or not isinstance(observations, np.ndarray):
            return False
        return observations.dtype != object and observations.ndim > 0 and observations.shape[1:] == self.shape

    def to_indices(self, observations: Array, name: str) -> IntArray:
        """Apply `to_index` to each observation in a batch that satisfies `is_array_batch`."""
        return np.asarray(
            np.ravel_multi_index(tuple(self._to_category_rows(observations, name).T), self.category_counts)
        )

    def to_vectors(self, observations: Array, name: str) -> FloatArray:
        """Apply `to_vector` to each observation in a batch that satisfies `is_array_batch`."""
        if self.kind == "box":
            return validation.validate_floats(name, observations).reshape(len(observations), self.vector_size)
        categories = self._to_category_rows(observations, name)
        if self.kind == "binary":
            return categories.astype(float)
        vectors = np.zeros((len(observations), self.vector_size))
        np.put_along_axis(vectors, np.cumsum([0, *self.category_counts[:-1]]) + categories, 1, axis=1)
        return vectors

    def split_columns(self, value: Any) -> Any:
        """Convert a DataFrame, or a batch with an array for each part, to a list of tuple or dict observations.

        A Gymnasium vector environment returns such a batch. Any other `value` is returned unchanged.
        """
        if hasattr(value, "columns"):
            if not self.keys:
                return list(value.itertuples(index=False, name=None))
            return value[[key for key in self.keys if key in value]].to_dict("records")
        rows = self._list_rows(value)
        return value if rows is None else rows

    def _list_rows(self, value: Any) -> list[Observation] | None:
        """Return the observations in a batch that has an array for each part, or None if `value` is not one."""
        if not self.parts:
            return list(value) if self.is_array_batch(value) else None
        keys = self.part_keys
        has_keys = isinstance(value, Mapping) and value.keys() == set(keys) if self.keys else isinstance(value, tuple)
        if not has_keys or len(value) != len(self.parts):
            return None
        columns: list[Any] = [part._list_rows(value[key]) for part, key in zip(self.parts, keys, strict=True)]
        if any(column is None for column in columns) or len(set(map(len, columns))) > 1:
            return None
        return [dict(zip(keys, row, strict=True)) if self.keys else row for row in zip(*columns, strict=True)]

    def match_key_order(self, other: Space) -> Space:
        """Return this space with each nested dict in the key order of the dict in `other` that has the same keys."""
        if not self.parts or len(self.parts) != len(other.parts) or set(self.keys) != set(other.keys):
            return self
        parts = [self.parts[self.keys.index(key)] for key in other.keys] if self.keys else self.parts
        return self._replace(parts=tuple(map(Space.match_key_order, parts, other.parts, strict=True)), keys=other.keys)

    def is_single(self, value: object) -> bool:
        """Return whether `value` is one observation rather than a batch. Only the first part of a tuple is examined."""
        if self.kind == "tuple" and isinstance(value, tuple | list | np.ndarray) and len(value):
            return self.parts[0].is_single(value[0])
        if self.parts or isinstance(value, dict):
            return not isinstance(value, list | tuple | np.ndarray)
        if isinstance(value, list | tuple) and value and isinstance(value[0], dict):
            return False
        return np.ndim(np.asarray(value, object)) <= len(self.shape)

    def _to_categories(self, observation: Observation, name: str) -> list[int]:
        """Validate a discrete observation, and return the zero-based value of each component."""
        if type(observation) is int and not self.shape and self.low[0] <= observation <= self.high[0]:
            return [observation - int(self.low[0])]
        return [int(category) for category in self._validate_categories(observation, name, self.shape).flat]

    def _to_category_rows(self, observations: Array, name: str) -> IntArray:
        categories = self._validate_categories(observations, name, observations.shape)
        return categories.reshape(len(observations), len(self.low))

    def _validate_categories(self, values: object, name: str, shape: tuple[int, ...]) -> IntArray:
        counts = np.reshape(self.category_counts, self.shape)
        low = np.reshape(self.low, self.shape).astype(np.int64)
        return validation.validate_indices(name, values, counts, shape, low)

    def _split_observation(self, observation: Observation, name: str) -> list[tuple[Space, Observation, str]]:
        """Return the subspace, the value and the name of each part of a tuple or dict observation."""
        if self.kind == "dict":
            if hasattr(observation, "to_dict") and all(key in observation for key in self.keys):  # a row of a DataFrame
                observation = {key: observation[key] for key in self.keys}
            if not isinstance(observation, Mapping) or set(observation) != set(self.keys):
                raise ValueError(f"{name} must be a dict with the keys {list(self.keys)}; got {observation!r:.80}")
        elif not isinstance(observation, tuple | list | np.ndarray) or len(observation) != len(self.parts):
            raise ValueError(f"{name} must have {len(self.parts)} parts; got {observation!r:.80}")
        keys = self.part_keys
        return [(part, observation[key], f"{name}[{key!r}]") for part, key in zip(self.parts, keys, strict=True)]


def create_discrete_space(size: int, start: int = 0) -> Space:
    """Create the space of the `size` integers from `start`."""
    return Space("discrete", (), (start,), (start + size - 1,))


def create_box_space(low: ArrayLike, high: ArrayLike) -> Space:
    """Create a continuous space whose shape is the broadcast shape of `low` and `high`."""
    low, high = np.broadcast_arrays(np.asarray(low, float), np.asarray(high, float))
    return Space("box", low.shape, tuple(low.ravel().tolist()), tuple(high.ravel().tolist()))


def from_gymnasium(space: spaces.Space[Any]) -> Space:
    """Convert a Gymnasium observation space, or raise TypeError if its type is not supported."""
    if isinstance(space, spaces.Discrete):
        return create_discrete_space(int(space.n), int(space.start))
    if isinstance(space, spaces.Box):
        return create_box_space(space.low, space.high)
    if isinstance(space, spaces.MultiDiscrete):
        low = space.start.ravel()
        high = (space.start + space.nvec - 1).ravel()
        return Space("discrete", space.shape, tuple(low.tolist()), tuple(high.tolist()))
    if isinstance(space, spaces.MultiBinary):
        size = math.prod(space.shape)
        return Space("binary", tuple(map(int, space.shape)), (0,) * size, (1,) * size)
    if isinstance(space, spaces.Tuple):
        return Space("tuple", parts=tuple(map(from_gymnasium, space.spaces)))
    if isinstance(space, spaces.Dict):
        return Space("dict", parts=tuple(map(from_gymnasium, space.spaces.values())), keys=tuple(space.spaces))
    raise TypeError(f"observations must be Box, Discrete, MultiDiscrete, MultiBinary, Tuple or Dict; got {space}")
