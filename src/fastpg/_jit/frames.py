"""Conversion of pandas objects to a model's parameters. pandas is never imported here."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, TypeGuard

import numpy as np

from .._utils.validation import Array

if TYPE_CHECKING:
    import pandas

_NUMERIC_OBJECT_DTYPES = {"boolean": bool, "integer": np.int64} | dict.fromkeys(
    ("floating", "mixed-integer-float", "decimal"), float
)  # by the result of `pandas.api.types.infer_dtype`
_REMEDIES_BY_KIND = {"M": ".dt.hour or .dt.day_of_week", "m": ".dt.total_seconds()"}
_TEXT_REMEDY = "pandas.to_numeric, or .astype('category').cat.codes for labels"


class InvalidColumnError(ValueError):
    """Raised when a model reads a column that has no valid numbers."""


class InvalidColumn(np.ndarray[tuple[int], np.dtype[np.uint8]]):
    """An empty placeholder for a column that is an error, with `message`, only if the model reads it."""

    message: str

    @classmethod
    def from_message(cls, message: str) -> InvalidColumn:
        column = np.zeros(0, np.uint8).view(cls)
        column.message = message
        return column

    def __array_finalize__(self, source: object) -> None:
        self.message = getattr(source, "message", "")

    def __reduce_ex__(self, protocol: object) -> tuple[Callable[[str], InvalidColumn], tuple[str]]:
        return InvalidColumn.from_message, (self.message,)

    def ravel(self, order: object = "C") -> NoReturn:
        """Raise the error. A model of C functions flattens and concatenates all parameters, so it reads each one."""
        raise InvalidColumnError(self.message)


def is_frame(value: object) -> TypeGuard["pandas.DataFrame"]:
    module = sys.modules.get("pandas")
    return module is not None and isinstance(value, module.DataFrame)


def is_column(value: object) -> bool:
    """Return whether `value` is a one-dimensional pandas object: a Series, an Index or an extension array."""
    module = sys.modules.get("pandas")
    return module is not None and isinstance(value, module.Series | module.Index | module.api.extensions.ExtensionArray)


def has_named_columns(value: object) -> TypeGuard["pandas.DataFrame"]:
    """Return whether `value` is a DataFrame with a string as a column label. Any other DataFrame is a matrix."""
    return is_frame(value) and any(isinstance(label, str) for label in value.columns)


def has_named_entries(value: Any) -> bool:
    """Return whether `value` is a Series whose labels are names, unlike integers, times or dates written as text."""
    if not is_column(value) or not hasattr(value, "index") or value.index.inferred_type != "string":
        return False
    return any(label.isidentifier() for label in value.index.dropna())


def read_entries(name: str, series: Any) -> dict[str, Any]:
    """Return the entries of a Series by label."""
    if series.index.has_duplicates:
        label = series.index[series.index.duplicated()][0]
        raise ValueError(f"{name} has more than one entry named {label!r}; rename them, or pass .to_numpy()")
    return dict(series.items())


def read_columns(name: str, frame: "pandas.DataFrame") -> dict[str, Array]:
    """Convert each column of `frame` to an array, or to an `InvalidColumn` if it cannot be converted."""
    if not len(frame):
        raise ValueError(f"{name} must have at least one row; got an empty DataFrame")
    columns: dict[str, Array] = {}
    for label, column in frame.items():
        key = str(label) or repr(label)  # The empty key is reserved for a single unnamed array.
        try:
            if key in columns:
                raise ValueError(f"{name} has more than one column named {key!r}; rename or drop the duplicates")
            columns[key] = read_column(f"{name}[{key!r}]", column)
        except (TypeError, ValueError) as error:
            columns[key] = InvalidColumn.from_message(str(error))
    return columns


def read_column(name: str, column: object) -> Array:
    """Convert a Series, an Index or an extension array to a NumPy array of finite numbers, in positional order."""
    pd = sys.modules["pandas"]
    series = pd.Series(column)
    if series.isna().all() or _get_numpy_dtype(series.dropna()) is not None:
        _reject_rows(name, series, series.isna().to_numpy(), "have no missing values", "fillna, interpolate or dropna")
    if (dtype := _get_numpy_dtype(series)) is None:
        remedy = _REMEDIES_BY_KIND.get(series.dtype.kind, _TEXT_REMEDY)
        raise TypeError(f"{name} must contain real numbers; got dtype {series.dtype}. Derive numbers with {remedy}")
    array: Array = series.to_numpy(dtype)
    _reject_rows(name, series, np.isinf(array), "be finite", "clip or replace")
    return array


def _get_numpy_dtype(series: "pandas.Series[Any]") -> np.dtype[Any] | None:
    """Return the dtype for the values of a Series without missing values, or None if they are not real numbers."""
    array = series.to_numpy() if series.dtype.name == "category" or series.dtype.kind in "biuf" else None
    if array is not None and array.dtype.kind in "biuf":
        return np.dtype(array.dtype)
    inferred_type = sys.modules["pandas"].api.types.infer_dtype(series if array is None else array)
    return np.dtype(_NUMERIC_OBJECT_DTYPES[inferred_type]) if inferred_type in _NUMERIC_OBJECT_DTYPES else None


def _reject_rows(name: str, series: "pandas.Series[Any]", is_invalid: Array, constraint: str, remedy: str) -> None:
    if is_invalid.any():
        row = int(is_invalid.argmax())
        raise ValueError(
            f"{name} must {constraint}; got {series.iloc[row]} at index {series.index[row]} "
            f"({is_invalid.sum():,} of {len(series):,} rows). Use {remedy}"
        )
