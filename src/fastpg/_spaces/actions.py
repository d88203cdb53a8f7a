"""Action spaces, and the mapping from a policy's samples to actions."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
lazy from gymnasium import spaces
lazy from numpy.typing import ArrayLike

from .._utils import validation
from .._utils.validation import Array, BoolArray, FloatArray

type Action = Any  # an int in a `Discrete` space, a dict or tuple of actions in a composite one, or else an array
type MaskLike = Any  # an unvalidated mask or batch of masks: an array, or dicts and sequences that may be nested

MAX_ACTION_SIZE = 2**16  # components in one action
MAX_ACTION_COUNT = 2**24  # discrete actions, summed over the groups
MIN_UNIFORM = 2.0**-53  # lower bound on a uniform variate, because normal sampling takes its logarithm
_MAX_INTEGER = 2.0**51  # largest magnitude that the kernel can round to an integer
_MAX_INTEGER_BOUND = 2**31 - 1  # an integer Box with a bound of this magnitude counts as unbounded


class ActionSpace(NamedTuple):
    """An action space. Files store the fields by name.

    A composite space, which is a `Dict` or a `Tuple`, also describes its flat form: a float64 vector with the
    components of all its parts, in order.

    Attributes
    ----------
    name : {"Discrete", "MultiDiscrete", "MultiBinary", "Box", "Dict", "Tuple"}
        Name of the corresponding Gymnasium class.
    shape : tuple of int
        Shape of an action.
    low, high : tuple of float
        Flattened, inclusive bounds of the components, which may be ±∞.
    dtype : str
        Name of the NumPy dtype of an action.
    parts : tuple of ActionSpace
        Subspaces of a composite space.
    keys : tuple
        Key of each subspace of a `Dict`.
    """

    name: str
    shape: tuple[int, ...]
    low: tuple[float, ...]
    high: tuple[float, ...]
    dtype: str = "int64"
    parts: tuple[ActionSpace, ...] = ()
    keys: tuple[Hashable, ...] = ()

    @property
    def kind(self) -> str:
        """Type of the actions: "discrete", "multi-discrete", "continuous" or "mixed"."""
        if self.parts and self.mean_count:
            return "mixed" if self.mask_size else "continuous"
        return {"Discrete": "discrete", "Box": "continuous"}.get(self.name, "multi-discrete")

    @property
    def is_discrete(self) -> bool:
        """Whether an action is a single categorical value."""
        return self.name == "Discrete"

    @property
    def is_continuous(self) -> bool:
        """Whether every component is in a `Box`, which includes one with an integer dtype."""
        return self.kind == "continuous"

    @property
    def size(self) -> int:
        """Number of components in an action."""
        return len(self.low)

    @property
    def part_keys(self) -> Sequence[Any]:
        """Key or index of each part in an action of a composite space."""
        return self.keys or range(len(self.parts))

    @property
    def group_sizes(self) -> tuple[int, ...]:
        """Number of possible values of each discrete component."""
        if self.parts:
            return tuple(size for part in self.parts for size in part.group_sizes)
        if self.name == "Box":
            return ()
        return tuple(int(high - low) + 1 for low, high in zip(self.low, self.high, strict=True))

    @property
    def group_offsets(self) -> Array:
        """Index of each group's first column in θ, which is also its offset in a flat mask."""
        return np.cumsum([0, *self.group_sizes[:-1]])

    @property
    def mask_size(self) -> int:
        """Number of flags in a flat mask, which is the number of logits."""
        return sum(self.group_sizes)

    @property
    def mean_count(self) -> int:
        """Number of continuous components."""
        return self.size if self.name == "Box" else sum(part.mean_count for part in self.parts)

    @property
    def output_count(self) -> int:
        """Number of columns of θ in a policy for this space: the logits, followed by the means."""
        return self.mask_size + self.mean_count

    @property
    def continuous_flags(self) -> BoolArray:
        """Whether each component is continuous."""
        if self.parts:
            return np.concatenate([part.continuous_flags for part in self.parts])
        return np.full(self.size, self.name == "Box")

    @property
    def component_indices(self) -> Array:
        """Index in a flat action of each discrete component and then of each continuous one, as int32."""
        return np.argsort(self.continuous_flags, kind="stable").astype(np.int32)

    @property
    def is_integer(self) -> bool:
        """Whether a flat action has an integer or boolean dtype."""
        return np.dtype(self.dtype).kind != "f"

    @property
    def integer_flags(self) -> BoolArray:
        """Whether each component has an integer or boolean dtype."""
        if self.parts:
            return np.concatenate([part.integer_flags for part in self.parts])
        return np.full(self.size, self.is_integer)

    @property
    def affine_map(self) -> FloatArray:
        """The rows `center`, `scale`, `low` and `high` of action = clip(center + scale·sample, low, high)."""
        if self.parts:
            return np.hstack([part.affine_map for part in self.parts])
        low, high = np.array([self.low, self.high], float)
        if not self.is_continuous:
            return np.array([low, np.ones(self.size), low, high])
        is_bounded = np.maximum(-low, high) < (
            _MAX_INTEGER_BOUND if self.is_integer else validation.UNBOUNDED_THRESHOLD
        )
        finite_low, finite_high = np.where(is_bounded, [low, high], [[-1], [1]])
        center = np.where(is_bounded, finite_low / 2 + finite_high / 2, np.zeros(self.size).clip(low, high))
        scale = finite_high / 2 - finite_low / 2
        dtype_limits = _get_dtype_limits(np.dtype(self.dtype))
        return np.array([center, scale, low.clip(*dtype_limits), high.clip(*dtype_limits)])

    @property
    def sample_bounds(self) -> Array:
        """The bounds at which each continuous sample is clipped, as a float32 array of shape (mean_count, 2)."""
        center, scale, low, high = self.affine_map[:, self.continuous_flags]
        bounds = (np.array([low, high]) - center) / np.where(scale > 0, scale, np.inf)
        return np.ascontiguousarray(bounds.T.clip(-1e30, 1e30), np.float32)

    def to_actions(self, flat_actions: FloatArray) -> Action:
        """Convert actions that are flat along the last axis to the structure, shape and dtype of the space."""
        if not self.parts:
            return flat_actions.astype(self.dtype).reshape(flat_actions.shape[:-1] + self.shape)
        values = []
        start = 0
        for part in self.parts:
            end = start + len(part.low)
            is_scalar = part.name == "Discrete" and flat_actions.ndim == 1
            values.append(int(flat_actions[start]) if is_scalar else part.to_actions(flat_actions[..., start:end]))
            start = end
        return dict(zip(self.keys, values, strict=True)) if self.keys else tuple(values)

    def flatten_actions(self, name: str, actions: Action, batch_shape: tuple[int, ...] = ()) -> Array:
        """Return `actions` with the shape (*batch_shape, size). Their values are not compared with the bounds.

        An action is flat, has the structure of the space, or is a scalar if its size is 1.
        """
        if self._has_part_entries(name, actions):
            entries = zip(self.part_keys, self.parts, strict=True)
            return np.concatenate(
                [part.flatten_actions(f"{name}[{key!r}]", actions[key], batch_shape) for key, part in entries], axis=-1
            )
        array = validation.validate_numeric(name, actions)
        if array.shape not in (batch_shape + self.shape, batch_shape if self.size == 1 else None):
            validation.validate_numeric(name, array, (*batch_shape, self.size))
        return array.reshape(*batch_shape, self.size)

    def _has_part_entries(self, name: str, actions: Action) -> bool:
        if not (self.keys and isinstance(actions, Mapping)):
            return self.name == "Tuple" and isinstance(actions, tuple) and len(actions) == len(self.parts)
        if set(actions) != set(self.keys):
            raise ValueError(f"{name} must have the keys {list(self.keys)}; got {list(actions)}")
        return True

    def sample_action(self, rng: np.random.Generator | None, mask: ArrayLike | None = None) -> FloatArray:
        """Sample a flat action that `mask` allows, uniformly.

        If `rng` is None, return the first allowed value of each discrete component, and the center of each other one.
        """
        action, scale, low, high = self.affine_map
        is_continuous = self.continuous_flags
        if self.mask_size:
            priorities = rng.random(self.mask_size) if rng else np.zeros(self.mask_size)
            if mask is not None:
                priorities += np.asarray(mask, bool)
            action[~is_continuous] += [group.argmax() for group in np.split(priorities, self.group_offsets[1:])]
        if rng:
            action[is_continuous] += scale[is_continuous] * rng.uniform(-1, 1, self.mean_count)
        action = action.clip(low, high)
        return np.asarray(np.where(self.integer_flags, action.round(), action))

    def to_gymnasium(self) -> spaces.Space[Any]:
        """Return the equivalent Gymnasium space."""
        if self.parts:
            parts = [part.to_gymnasium() for part in self.parts]
            return spaces.Dict(list(zip(self.part_keys, parts, strict=True))) if self.keys else spaces.Tuple(parts)
        low = np.reshape(self.low, self.shape)
        high = np.reshape(self.high, self.shape)
        dtype: Any = np.dtype(self.dtype).type
        if self.is_continuous:
            if self.is_integer and np.abs([low, high]).max() > _MAX_INTEGER:
                low, high = (bound.reshape(self.shape) for bound in self.affine_map[2:])
            return spaces.Box(low.astype(dtype), high.astype(dtype), dtype=dtype)
        if self.is_discrete:
            return spaces.Discrete(self.output_count, start=int(low), dtype=dtype)
        if self.name == "MultiBinary":
            return spaces.MultiBinary(self.shape if len(self.shape) > 1 else self.size)
        return spaces.MultiDiscrete(high - low + 1, dtype, start=low)

    def __str__(self) -> str:
        if self.parts:
            labels = [f"{key}: " for key in self.keys] or [""] * len(self.parts)
            parts = ", ".join(f"{label}{part}" for label, part in zip(labels, self.parts, strict=True))
            return f"{self.name}({parts})"
        if self.is_continuous:
            return (
                f"{self.size:,} {'integer' if self.is_integer else 'continuous'} action value{'s' * (self.size != 1)}"
            )
        if self.is_discrete:
            return f"{self.output_count:,} actions"
        return f"multi-discrete actions of sizes {self.group_sizes!r:.60}"


def create_discrete_actions(count: int, start: int = 0) -> ActionSpace:
    """Create a discrete space of `count` actions that are numbered from `start`."""
    return ActionSpace("Discrete", (), (start,), (start + count - 1,))


def create_multi_discrete_actions(group_sizes: Sequence[int]) -> ActionSpace:
    """Create a multi-discrete space in which component i has `group_sizes[i]` values."""
    group_count = len(group_sizes)
    return ActionSpace("MultiDiscrete", (group_count,), (0,) * group_count, tuple(size - 1 for size in group_sizes))


def create_continuous_actions(size: int, limit: float = math.inf, dtype: str = "float64") -> ActionSpace:
    """Create a continuous space of `size` components in [−`limit`, `limit`]."""
    return ActionSpace("Box", (size,), (-limit,) * size, (limit,) * size, dtype)


def create_composite_actions(parts: Sequence[ActionSpace], keys: Sequence[Hashable] = ()) -> ActionSpace:
    """Create a `Dict` space if there are `keys`, and otherwise a `Tuple` space."""
    validation.validate_count("the number of parts in a Dict or Tuple action space", len(parts))
    if keys and (len(keys) != len(parts) or len(set(keys)) != len(parts)):
        raise ValueError(f"a Dict action space must have {len(parts)} distinct keys; got {keys!r:.80}")
    low = tuple(float(bound) for part in parts for bound in part.low)
    high = tuple(float(bound) for part in parts for bound in part.high)
    validation.validate_count("the number of components in an action", len(low), maximum=MAX_ACTION_SIZE)
    space = ActionSpace("Dict" if keys else "Tuple", (len(low),), low, high, "float64", tuple(parts), tuple(keys))
    validation.validate_count("the number of actions", space.output_count, maximum=MAX_ACTION_COUNT)
    return space


def from_gymnasium(space: spaces.Space[Any]) -> ActionSpace:
    """Convert and validate a Gymnasium action space, or raise TypeError if its type is not supported."""
    if isinstance(space, spaces.Dict):
        return create_composite_actions(list(map(from_gymnasium, space.spaces.values())), list(space.spaces))
    if isinstance(space, spaces.Tuple):
        return create_composite_actions(list(map(from_gymnasium, space.spaces)))
    if isinstance(space, spaces.Discrete):
        return validate_action_space(
            create_discrete_actions(int(space.n), int(space.start))._replace(dtype=np.dtype(space.dtype).name)
        )
    low: Array
    high: Array
    if isinstance(space, spaces.MultiBinary):
        name = "MultiBinary"
        low = np.zeros(space.shape, int)
        high = np.ones(space.shape, int)
    elif isinstance(space, spaces.MultiDiscrete):
        name = "MultiDiscrete"
        low = space.start
        high = space.start.astype(np.int64) + space.nvec.astype(np.int64) - 1
    elif isinstance(space, spaces.Box):
        name = "Box"
        low = np.where(space.bounded_below, space.low, -np.inf)
        high = np.where(space.bounded_above, space.high, np.inf)
    else:
        raise TypeError(f"actions must be Discrete, MultiDiscrete, MultiBinary, Box, Dict or Tuple; got {space}")
    flat_low, flat_high = (tuple(np.ravel(bound).tolist()) for bound in (low, high))
    return validate_action_space(
        ActionSpace(name, tuple(map(int, space.shape)), flat_low, flat_high, np.dtype(space.dtype).name)
    )


def validate_action_space(space: ActionSpace) -> ActionSpace:
    """Return a `space` without parts, after validating that the kernel supports it. It may be corrupt."""
    validation.validate_option("an action space's name", space.name, "Discrete", "MultiDiscrete", "MultiBinary", "Box")
    validation.validate_count("the number of components in an action", space.size, maximum=MAX_ACTION_SIZE)
    low, high = (
        validation.validate_numeric("an action's bounds", bound, (math.prod(space.shape),))
        for bound in (space.low, space.high)
    )
    validation.reject_where(
        "an action's low", low, ~(low <= high) | (low == np.inf) | (high == -np.inf), "be at most high"
    )
    if np.dtype(space.dtype).kind not in "biuf":
        raise TypeError(f"actions must be real numbers; got {space.dtype}")
    if space.is_integer and not space.is_discrete:
        is_out_of_range = (low > _MAX_INTEGER) | (high < -_MAX_INTEGER)
        validation.reject_where("an action's bounds", low, is_out_of_range, "include a value within ±2**51")
    validation.validate_count("the number of actions", space.output_count, maximum=MAX_ACTION_COUNT)
    return space


def _get_dtype_limits(dtype: np.dtype[Any]) -> tuple[float, float]:
    """Return the smallest and the largest value that both `dtype` and the kernel can represent."""
    if dtype.kind == "b":
        return 0, 1
    if dtype.kind == "f":
        max_value = min(float(np.finfo(dtype).max), 1e300)
        return -max_value, max_value
    return max(np.iinfo(dtype).min, -_MAX_INTEGER), min(np.iinfo(dtype).max, _MAX_INTEGER)
