"""Argument validation.

Each `validate_*` function returns its argument in canonical form, or raises an error that names the argument, the
constraint and the value received. `name` is the argument's name in that message.
"""

import itertools
import math
import operator
import sys
from collections import Counter
from collections.abc import Iterable, Sequence, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray

type FloatArray = NDArray[np.float64]
type IntArray = NDArray[np.int64]
type BoolArray = NDArray[np.bool_]
type Array = NDArray[Any]
type Shape = tuple[int | None, ...]  # None accepts any length along that axis
type Seed = (  # the argument types of numpy.random.default_rng
    int
    | np.integer
    | Sequence[int]
    | NDArray[np.integer]
    | np.random.SeedSequence
    | np.random.BitGenerator
    | np.random.Generator
    | np.random.RandomState
    | None
)

NO_LIMIT = 2**62  # represents "no limit"; the kernel can add to it without overflowing int64
MAX_ROW_COUNT = 2**31 - 2  # the kernel uses 32-bit indices for states, actions and features
UNBOUNDED_THRESHOLD = (
    1e30  # a larger bound counts as infinite, because environments write infinity as the largest float32
)

_MIN_FAST_PATH_SIZE = 64  # of an index array
_PROBABILITY_SUM_TOLERANCE = 1e-6
_RENORMALIZATION_THRESHOLD = 1e-12


def validate_count(name: str, value: object, minimum: int = 1, maximum: int = NO_LIMIT) -> int:
    """Validate an integer in [minimum, maximum]. A float with an integral value, such as 1e6, is accepted."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be an integer; got {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}; got {value}")
    if value > maximum:
        raise ValueError(f"{name} must be at most {maximum}; got {value}")
    return operator.index(value)


def validate_optional_count(name: str, value: object, minimum: int = 1) -> int | None:
    """Validate an integer of at least `minimum`, or None."""
    return None if value is None else validate_count(name, value, minimum)


def resolve_limit(limit: int | None) -> int:
    """Return `limit`, or `NO_LIMIT` if it is None."""
    return NO_LIMIT if limit is None else limit


def validate_number(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> float:
    """Validate a finite real number in [low, high]. An array with one element is accepted."""
    if isinstance(value, np.ndarray) and value.size == 1:
        _reject_masked_entries(name, value)
        value = value.item()
    if not hasattr(value, "__float__") or isinstance(value, np.ndarray | np.str_ | np.complexfloating):
        raise TypeError(f"{name} must be a number; got {value!r}")
    result = float(value) if not isinstance(value, int) or abs(value) < 1e308 else math.inf
    if not math.isfinite(result):
        raise ValueError(f"{name} must be finite; got {value}")
    if not low <= result <= high:
        constraint = f"at least {low}" if high == math.inf else f"in [{low}, {high}]"
        raise ValueError(f"{name} must be {constraint}; got {value}")
    return result


def validate_positive(name: str, value: object) -> float:
    """Validate a finite real number above 0."""
    result = validate_number(name, value)
    if result <= 0:
        raise ValueError(f"{name} must be above 0; got {value}")
    return result


def validate_flag(name: str, value: object) -> bool:
    """Validate a boolean. The integers 0 and 1 are accepted."""
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False; got {value!r}")
    return bool(value)


def validate_option(name: str, value: object, *options: str) -> str:
    """Validate a string that is one of `options`."""
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be {' or '.join(map(repr, options))}; got {value!r}")
    return value


def validate_rng(rng: Seed) -> np.random.Generator:
    """Validate an `rng` argument and convert it to a Generator."""
    try:
        return np.random.default_rng(rng)
    except (TypeError, ValueError) as error:
        raise type(error)(f"rng must be None, a seed of at least 0 or a NumPy Generator; got {rng!r}") from None


def reject_where(name: str, values: Array, is_invalid: Array | np.bool_, constraint: str) -> None:
    """Raise ValueError for the first element of `values` at which `is_invalid` is true.

    `constraint` is a verb phrase that follows "must" in the message, such as "be finite".
    """
    if is_invalid.any():
        index = tuple(int(i) for i in np.argwhere(is_invalid)[0])
        element_name = f"{name}[{', '.join(map(str, index))}]" if index else name
        raise ValueError(f"{element_name} must {constraint}; got {values[index]}")


def _reject_masked_entries(name: str, values: object) -> None:
    """Reject masked entries of a `numpy.ma` array, because `np.asarray` would silently use the underlying data."""
    masked = sys.modules.get("numpy.ma")  # Importing it is slow, and no masked array exists until it is imported.
    if masked is None or type(values) is np.ndarray:
        return
    if isinstance(values, masked.MaskedArray) and masked.is_masked(values):
        raise ValueError(f"{name} has masked entries, which have no value; fill or remove them")
    if not isinstance(values, list | tuple):
        return
    item_types = set(map(type, values))
    if item_types <= {list, tuple}:  # Checking all rows together is much faster than one call for each.
        if item_types:
            _reject_masked_entries(name, list(itertools.chain.from_iterable(values)))
    elif any(issubclass(cls, (list, tuple, masked.MaskedArray)) for cls in item_types):
        for item in values:
            _reject_masked_entries(name, item)


def validate_names(name: str, values: object, count: int) -> tuple[str, ...]:
    """Validate a sequence of `count` distinct strings."""
    if isinstance(values, str | Set) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a sequence of strings; got {values!r:.80}")
    names = list(values)
    if not all(isinstance(item, str) for item in names):
        raise TypeError(f"{name} must contain only strings; got {names!r:.80}")
    if len(names) != count:
        raise ValueError(f"{name} must have {count} names, one for each input; got {len(names)}: {names!r:.80}")
    if duplicates := [item for item, frequency in Counter(names).items() if frequency > 1]:
        raise ValueError(f"{name} must be distinct; {duplicates[0]!r} is repeated")
    return tuple(map(str, names))


def to_positional(values: Any) -> Any:
    """Convert a pandas object to an array or list, which is indexed by position. Return other values unchanged."""
    if not hasattr(values, "__array__") or isinstance(values, np.ndarray | np.generic):
        return values
    array = np.asarray(values)
    return array.tolist() if array.dtype == object else array


def validate_numeric(name: str, values: object, shape: Shape | None = None) -> Array:
    """Validate an array of real numbers, and keep its dtype."""
    _reject_masked_entries(name, values)
    try:
        array = np.asarray(values)
    except ValueError:
        raise ValueError(f"{name} must be a rectangular array; its rows differ in length") from None
    if array.dtype.kind not in "biuf":
        if array.dtype.kind != "O" or not all(isinstance(x, int | float | np.number) for x in array.flat):
            raise TypeError(f"{name} must contain real numbers; got {values!r:.80}")
        array = np.array([validate_number(name, x) for x in array.flat]).reshape(array.shape)
    if shape is not None and array.shape != shape and not _matches_shape(array.shape, shape):
        raise ValueError(f"{name} must have shape {str(shape).replace('None', 'any')}; got {array.shape}")
    return array if array.flags.aligned else array.copy()


def _matches_shape(actual: tuple[int, ...], expected: Shape) -> bool:
    return len(actual) == len(expected) and all(n in (None, m) for n, m in zip(expected, actual, strict=True))


def validate_floats(name: str, values: object, shape: Shape | None = None) -> FloatArray:
    """Validate an array of finite numbers, and convert it to C-contiguous float64."""
    array = np.asarray(validate_numeric(name, values, shape), np.float64, order="C")
    reject_where(name, array, ~np.isfinite(array), "be finite")
    return array


def validate_indices(
    name: str, values: object, size: int | Array, shape: Shape | None = None, start: int | Array = 0
) -> IntArray:
    """Validate an array of integers in [start, start + size), and return `values - start`."""
    array = validate_numeric(
        name, values, shape
    ).copy()  # The copy prevents another thread from changing validated values.
    has_fast_path = (
        array.size > _MIN_FAST_PATH_SIZE and array.dtype == np.int64 and type(size) is int and not np.any(start)
    )
    if has_fast_path and array.view(np.uint64).max() < size:  # The unsigned comparison checks both bounds.
        return array
    is_invalid = ~((array >= start) & (array < start + size))
    if array.dtype.kind == "f":
        is_invalid |= array != np.floor(array)
    if is_invalid.any():
        reject_where(name, array, is_invalid, f"be an integer from {start} to {start + size - 1}")
    return np.asarray(array.astype(np.int64) - start, order="C")


def validate_distinct(name: str, values: IntArray) -> None:
    """Raise ValueError if `values` has duplicates."""
    if not (values[1:] > values[:-1]).all():
        sorted_values = np.sort(values)
        if len(duplicates := sorted_values[1:][sorted_values[1:] == sorted_values[:-1]]):
            raise ValueError(f"{name} must be distinct, but has {duplicates[0]} more than once")


def validate_flags(name: str, values: object, shape: Shape | None = None) -> BoolArray:
    """Validate an array of booleans. The numbers 0 and 1 are accepted."""
    array = validate_numeric(name, values, shape)
    if array.dtype != bool:
        reject_where(name, array, (array != 0) & (array != 1), "be 0 or 1")
    return np.asarray(array, bool, order="C")


def validate_masks(name: str, values: object, shape: Shape) -> BoolArray:
    """Validate action masks along the last axis. Each mask must allow at least one action."""
    array = validate_flags(name, values, shape)
    reject_where(name, array.view(np.uint8), ~array.any(-1), "allow at least one action")
    return array


def validate_probabilities(name: str, values: object, shape: Shape) -> FloatArray:
    """Validate probabilities along the last axis, and renormalize sums that differ from 1 by rounding error."""
    array = validate_floats(name, values, shape)
    reject_where(name, array, array < 0, "be at least 0")
    totals = array.sum(-1)
    errors = abs(totals - 1)
    reject_where(name, totals, errors > _PROBABILITY_SUM_TOLERANCE, "sum to 1")
    # Rows that are already normalized stay unchanged, which makes this function idempotent.
    return np.asarray(array / np.where(errors < _RENORMALIZATION_THRESHOLD, 1, totals)[..., None])
