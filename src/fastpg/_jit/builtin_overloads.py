"""Numba implementations of common Python constructs that Numba lacks. Importing this module registers them."""

import operator
from collections.abc import Callable

import numpy as np
from llvmlite import ir as llvm
from numba import types
from numba.extending import intrinsic, overload

from .numba_internals import Signature, TargetContext

_SCALAR_TYPES = types.Float, types.Integer, types.Boolean
_SEQUENCE_TYPES = types.Array, types.List, types.UniTuple


def _is_mixed_tuple(values: types.Type) -> bool:
    return isinstance(values, types.Tuple) and len(values) > 0 and all(isinstance(x, _SCALAR_TYPES) for x in values)


@intrinsic
def _to_float_tuple(context, values):
    float_tuple = types.UniTuple(types.float64, len(values))

    def emit_cast(
        context: TargetContext, builder: llvm.IRBuilder, signature: Signature, arguments: list[llvm.Value]
    ) -> llvm.Value:
        return context.cast(builder, arguments[0], signature.args[0], float_tuple)

    return float_tuple(values), emit_cast


@overload(operator.setitem, jit_options={"forceinline": True})
def _overload_assign_mixed_tuple(array, index, values):
    """Support `state[:] = 0.5, rng.integers(24)`, whose tuple mixes floats with integers or booleans."""
    if not (isinstance(array, types.Array) and array.dtype == types.float64 and _is_mixed_tuple(values)):
        return None

    def assign(array, index, values):
        array[index] = _to_float_tuple(values)

    return assign


@overload(operator.getitem, jit_options={"forceinline": True})
def _overload_index_mixed_tuple(values, index):
    """Support `(-1, 0, 0.5)[action]`, whose result is a float."""
    if _is_mixed_tuple(values) and isinstance(index, types.Integer) and any(isinstance(x, types.Float) for x in values):
        return lambda values, index: _to_float_tuple(values)[index]
    return None


def _register_list_reduction(reduce: Callable[..., object]) -> None:
    """Support a NumPy reduction of a list of numbers, such as `np.mean([a, b])`."""

    @overload(reduce)
    def overload_reduction(a):
        is_supported = isinstance(a, types.List) and isinstance(a.dtype, _SCALAR_TYPES)
        return (lambda a: reduce(np.array(a))) if is_supported else None


for _reduction in np.sum, np.mean, np.std, np.min, np.max, np.argmin, np.argmax:
    _register_list_reduction(_reduction)


@overload(any)
def _overload_any(values):
    def compute_any(values):
        for value in values:  # noqa: SIM110 (this is the implementation of any)
            if value:
                return True
        return False

    return compute_any if isinstance(values, _SEQUENCE_TYPES) else None


@overload(all)
def _overload_all(values):
    def compute_all(values):
        for value in values:  # noqa: SIM110 (this is the implementation of all)
            if not value:
                return False
        return True

    return compute_all if isinstance(values, _SEQUENCE_TYPES) else None


@overload(np.clip, jit_options={"forceinline": True})
def _overload_clip_scalar(a, a_min, a_max):
    """Support `np.clip` on a scalar. As in NumPy, a bound may be None, and NaN propagates."""
    if not isinstance(a, _SCALAR_TYPES):
        return None
    if isinstance(a_min, types.NoneType):
        return lambda a, a_min, a_max: np.minimum(a, a_max)
    if isinstance(a_max, types.NoneType):
        return lambda a, a_min, a_max: np.maximum(a, a_min)
    return lambda a, a_min, a_max: np.minimum(np.maximum(a, a_min), a_max)
