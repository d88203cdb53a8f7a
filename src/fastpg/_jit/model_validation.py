"""Compile-time validation that rejects mistakes in a model which Numba would accept silently."""

import inspect
from types import FunctionType

from numba import types

from .._utils.model import ROLES
from .numba_internals import errors, get_definitions, ir, run_frontend

_SCALAR_TYPES = types.Integer | types.Float | types.Boolean
_VIEW_METHODS = "reshape", "view", "ravel", "transpose"
_GLOBAL_GENERATOR_SYMBOLS = {"np.random": "numba_get_np_random_state", "random": "numba_get_py_random_state"}


def validate_plain_function(role: str, function: object) -> FunctionType:
    if not inspect.isfunction(function):
        raise TypeError(f"{role} must be a plain function; got {function!r:.80}")
    return function


def reject_global_generators(role: str, llvm_code: str) -> None:
    """Reject a function that uses a global random generator. `llvm_code` includes all that it calls indirectly."""
    for module_name, symbol in _GLOBAL_GENERATOR_SYMBOLS.items():
        if symbol in llvm_code:
            raise TypeError(
                f"{role} draws from {module_name}, which fastpg does not seed; draw from the rng argument of reset "
                "and step, as in rng.random(), and pass it to any helper"
            )


def is_scalar_tuple(numba_type: types.Type) -> bool:
    return isinstance(numba_type, types.BaseTuple) and all(isinstance(item, _SCALAR_TYPES) for item in numba_type)


def validate_return_type(role: str, return_type: types.Type, expected_size: int) -> None:
    """Reject a `return_type` that does not suit `role`, or that has a fixed size other than `expected_size`."""
    if role == "reset":
        is_valid = return_type == types.none
    elif role == "step":
        is_valid = _is_step_result(return_type)
    elif isinstance(return_type, _SCALAR_TYPES):
        is_valid = expected_size == 1
    elif is_scalar_tuple(return_type):
        is_valid = expected_size == len(return_type)
    elif isinstance(return_type, types.BaseTuple):  # of rows, which must form a rectangular array
        lengths = {len(row) for row in return_type if isinstance(row, types.BaseTuple)}
        is_valid = len(lengths) <= 1 and not any(isinstance(row, _SCALAR_TYPES) for row in return_type)
    else:
        is_valid = isinstance(return_type, types.Array | types.List)
    if not is_valid:
        raise TypeError(
            f"{ROLES[role].result_message.format(role=role, size=expected_size)}; got {types.unliteral(return_type)}"
        )


def _is_step_result(return_type: types.Type) -> bool:
    """Return whether `return_type` can be (reward, terminated) or (reward, terminated, elapsed), in that order."""
    if not is_scalar_tuple(return_type) or len(return_type) not in (2, 3) or isinstance(return_type[1], types.Float):
        return False
    is_boolean = [isinstance(item, types.Boolean) for item in return_type]
    is_swapped = is_boolean[0] and not is_boolean[1]
    return not is_swapped and not any(is_boolean[2:])


def reject_rebound_state(role: str, function: FunctionType) -> None:
    """Reject `state = ...`, which does not change the model's state, unless the new value is a view of the state."""
    state_name = function.__code__.co_varnames[0]
    try:
        function_ir = run_frontend(function)
    except errors.NumbaError, errors.UnsupportedBytecodeError:  # The function can only be interpreted.
        return
    for block in function_ir.blocks.values():
        for assignment in block.find_insts(ir.Assign):
            if assignment.target.unversioned_name == state_name and not _may_be_view(assignment.value, function_ir):
                raise TypeError(
                    f"{role} assigns a new array to {state_name} in line {assignment.loc.line}, which does not change "
                    f"the model's state; write into it, as in {state_name}[:] = ..."
                )


def _may_be_view(value: object, function_ir: ir.FunctionIR) -> bool:
    """Return whether `value` may share memory with its source array. A user's function may return its argument."""
    definitions = get_definitions(function_ir)
    if isinstance(value, ir.Var):
        sources = [source for source in definitions[value.name] if not isinstance(source, ir.Var)]
        return any(_may_be_view(source, function_ir) for source in sources)
    if not isinstance(value, ir.Expr):
        return isinstance(value, ir.Arg)
    if value.op == "call":
        callees = definitions[value.func.name]
        return any(not hasattr(callee, "attr") or callee.attr in _VIEW_METHODS for callee in callees)
    return value.op in ("inplace_binop", "getitem", "static_getitem", "getattr")
