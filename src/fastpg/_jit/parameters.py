"""Validation and type selection for a model's parameters and scratch space."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._utils import validation
from .._utils.model import Field, Fields
from .._utils.validation import Array

type NamedArrays = Mapping[str, ArrayLike] | ArrayLike | None  # `parameters` or `scratch` as the user passes it
type ParameterValues = Mapping[str, Array]  # A single unnamed array has the key "".

MAX_STATE_SIZE = 2**24  # also limits the scratch space and each axis of an observation


class Record:
    """Attribute and item access to named parameters or scratch arrays, for interpreted functions."""

    def __init__(self, label: str, arrays: Mapping[str, Array]) -> None:
        vars(self).update(_label=label, _arrays=arrays)

    def __getattr__(self, name: str) -> Any:
        if name not in self._arrays:
            raise AttributeError(f"there is no {self._label} {name!r}; there are {', '.join(self._arrays)}")
        array = self._arrays[name]
        return array if array.ndim else array.item()

    __getitem__ = __getattr__

    def __setattr__(self, name: str, value: ArrayLike) -> None:
        self._arrays[name][...] = value

    def __repr__(self) -> str:
        return f"{self._label}({', '.join(f'{name}={self[name]!r}' for name in self._arrays)})"


def read_parameters(parameters: NamedArrays) -> ParameterValues:
    """Validate and copy a mapping, a named tuple or a single array of parameters."""
    if parameters is not None and hasattr(parameters, "_asdict"):
        parameters = parameters._asdict()
    if not isinstance(parameters, Mapping):
        values = np.array(validation.validate_floats("parameters", () if parameters is None else parameters), ndmin=1)
        return {"": values} if values.size else {}
    if not all(isinstance(name, str) and name for name in parameters):
        raise TypeError(f"the keys of parameters must be non-empty strings; got {list(parameters)!r:.80}")
    return {name: _read_array(f"parameters[{name!r}]", value) for name, value in parameters.items()}


def merge_parameters(
    current: ParameterValues, parameters: NamedArrays, keywords: Mapping[str, ArrayLike]
) -> ParameterValues:
    """Return `current` updated by `parameters` and `keywords`. A dtype changes only if it cannot hold the new value."""
    updates = {**read_parameters(parameters), **read_parameters(keywords)}
    if unknown_names := updates.keys() - current.keys():
        expected = "one array" if "" in current else ", ".join(current) or "none"
        received = min(unknown_names) or "an array"
        raise ValueError(f"parameters must match the model's parameters ({expected}); got {received}")
    for name, value in updates.items():
        if can_represent(Field(name, current[name].dtype.name, value.ndim), value):
            updates[name] = value.astype(current[name].dtype)
    return {**current, **updates}


def _read_array(name: str, value: Any) -> Array:
    """Copy a scalar or an array as bool, int64 or float64."""
    if hasattr(value, "__float__") and not isinstance(value, int | np.ndarray | np.generic) and not np.ndim(value):
        value = validation.validate_number(name, value)
    array = validation.validate_numeric(name, value)
    if array.dtype.kind in "iu" and array.max(initial=0) < 2**63:
        return np.array(array, np.int64, order="C")
    if array.dtype == bool:
        return np.array(array, bool, order="C")
    return validation.validate_floats(name, array).copy()


def get_original_fields(values: ParameterValues) -> Fields:
    return tuple(Field(name, value.dtype.name, value.ndim) for name, value in values.items())


def get_float_fields(values: ParameterValues) -> Fields:
    """Choose float64 for every parameter that it represents exactly, except boolean arrays.

    An integer type could overflow or truncate, and a later fractional value would need recompilation.
    """
    fields = []
    for field, value in zip(get_original_fields(values), values.values(), strict=True):
        float_field = field._replace(dtype="float64")
        is_boolean_array = field.ndim and field.dtype == "bool"
        fields.append(float_field if can_represent(float_field, value) and not is_boolean_array else field)
    return tuple(fields)


def can_represent(field: Field, value: Array) -> bool:
    """Return whether the type of `field` holds `value` exactly."""
    with np.errstate(invalid="ignore"):
        return value.ndim == field.ndim and np.array_equal(value.astype(field.dtype).astype(value.dtype), value)


def to_interpreter_argument(values: ParameterValues) -> Record | Array | None:
    """Copy `values` into the `parameters` argument of an interpreted function. Named arrays are read-only."""
    copies = {name: value.copy() for name, value in values.items()}
    for name, value in copies.items():
        value.flags.writeable = not name
    if not values or "" in values:
        return copies.get("")
    return Record("parameter", copies)


def read_scratch(scratch: NamedArrays) -> Array | None:
    """Return the initial contents of the scratch space: an array, or one record with a field for each name."""
    if scratch is None:
        return None
    if not isinstance(scratch, Mapping):
        if np.ndim(scratch):
            return _read_scratch_array("scratch", scratch)
        return np.zeros(validation.validate_count("scratch", scratch, maximum=MAX_STATE_SIZE))
    arrays = {name: _read_scratch_array(f"scratch[{name!r}]", value) for name, value in scratch.items()}
    dtype = np.dtype([(name, array.dtype, array.shape) for name, array in arrays.items()], align=True)
    record = np.zeros((), dtype)
    for name, array in arrays.items():
        record[name] = array
    return record if arrays else None


def _read_scratch_array(name: str, value: ArrayLike) -> Array:
    """Convert Python integers to floats, so that an accumulator that starts at 0 is not truncated."""
    array = _read_array(name, value)
    return array.astype(float) if array.dtype == np.int64 and not hasattr(value, "dtype") else array
