"""Signatures and memory layout of a user's model functions, shared by the compiled and the interpreted backend."""

import inspect
import math
from collections.abc import Callable, Collection
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from .memory import get_padded_size
from .validation import Array

_WORD_BYTES = 8


class Role(NamedTuple):
    """The calling convention of one user function, such as `reset` or `step`."""

    required_arguments: tuple[str, ...]  # passed by position
    optional_arguments: tuple[str, ...]  # passed if the function has a parameter of that name
    result_message: str = (
        "{role} must return {size} number(s), as a scalar, tuple, list or array"  # reports an invalid result
    )


_MODEL_ARGUMENTS = "parameters", "scratch"
ROLES = {
    "reset": Role(
        ("state", "rng"),
        _MODEL_ARGUMENTS,
        "reset must write into state, as in state[:] = ..., and return None, because its result is ignored",
    ),
    "step": Role(
        ("state", "action", "rng"),
        (*_MODEL_ARGUMENTS, "metrics"),
        "step must return (reward, terminated) or (reward, terminated, elapsed), where reward and elapsed are numbers "
        "and terminated is a bool; to truncate episodes, pass horizon=",
    ),
    "observe": Role(("state",), _MODEL_ARGUMENTS),
    "mask": Role(("state",), _MODEL_ARGUMENTS),
    "heuristic": Role(("observation",), ("mask", "rng", "parameters")),
    "features": Role(("observation",), ()),
}


class Field(NamedTuple):
    """The name and type of one entry of a model's `parameters`."""

    name: str  # empty if `parameters` is a single array
    dtype: str
    ndim: int


Fields = tuple[Field, ...]


class ModelSizes(NamedTuple):
    """The sizes of the arrays that a model's functions read and write."""

    state: int
    observation: tuple[int, ...]  # the shape, which is empty for a discrete observation
    mask: int  # 0 if there is no mask
    action: int  # 0 for a discrete action; for a feature map, the feature count
    is_action_integer: bool
    scratch: Array | None = None  # the initial contents: an array or one structured record
    metric_names: tuple[str, ...] = ()

    @property
    def scratch_offset(self) -> int:
        """The offset of the scratch data from the start of a lane's state, in doubles."""
        return get_padded_size(self.state)

    @property
    def scratch_size(self) -> int:
        """The padded size of the scratch data, in doubles."""
        return 0 if self.scratch is None else get_padded_size(math.ceil(self.scratch.nbytes / _WORD_BYTES))

    @property
    def metric_offset(self) -> int:
        """The offset in a lane's state of each metric's value in the latest step, which its episode totals follow."""
        return self.scratch_offset + self.scratch_size

    @property
    def lane_stride(self) -> int:
        """The stride between the states of consecutive lanes, in doubles."""
        return self.metric_offset + get_padded_size(2 * len(self.metric_names))

    def get_result_size(self, role: str) -> int:
        """Return the number of values that `observe`, `mask`, a heuristic or a feature map returns."""
        sizes = {"mask": self.mask, "heuristic": self.action or 1, "features": self.action}
        return sizes.get(role, math.prod(self.observation))

    def list_available_arguments(self, has_parameters: object) -> list[str]:
        """List the optional arguments that this model can pass to its functions."""
        availability = {
            "rng": True,
            "parameters": has_parameters,
            "scratch": self.scratch is not None,
            "mask": self.mask,
            "metrics": self.metric_names,
        }
        return [name for name, is_available in availability.items() if is_available]


class CompilationError(TypeError):
    """Raised when Numba cannot compile a user's function."""


class UserException(NamedTuple):
    """An exception from a user's function, with the innermost source location in user code."""

    error: BaseException
    file: str
    line: int
    function: str


class BatchFunction(NamedTuple):
    """A user's function, wrapped so that the kernel can call it on a batch of lanes."""

    address: int
    single_lane_address: int  # of a variant that is faster for a single lane
    owner: object  # keeps the machine code alive
    get_exception: Callable[
        [int, int], UserException | None
    ]  # takes the source location ID and exception address from the kernel
    is_timed: bool = False  # whether `step` returns the elapsed time


def compute_header_offsets(fields: Fields) -> list[int]:
    """Return each field's offset in the parameter header, followed by the header's length, in 64-bit words."""
    return [0, *accumulate(1 + field.ndim for field in fields)]


def pack_parameters(fields: Fields, values: list[Array]) -> Array:
    """Pack parameters into 64-bit words: a header, followed by the data of the arrays.

    The header holds the value of each scalar, and the byte offset and shape of each array.
    """
    header_offsets = compute_header_offsets(fields)
    header = np.zeros(header_offsets[-1], np.int64)
    data: list[Array] = []
    data_offset = header.nbytes
    for field, start, value in zip(fields, header_offsets, values, strict=False):
        raw_bytes = np.ascontiguousarray(value, field.dtype).reshape(-1).view(np.uint8)
        words = np.pad(raw_bytes, (0, -len(raw_bytes) % _WORD_BYTES)).view(np.int64)
        if field.ndim:
            header[start : start + 1 + field.ndim] = data_offset, *value.shape
            data.append(words)
            data_offset += words.nbytes
        else:
            header[start : start + 1] = words
    return np.concatenate([header, *data, [0]])


def bind_arguments(role: str, function: Callable[..., object], available: Collection[str]) -> dict[str, str | None]:
    """Map each parameter of `function` to the name of the argument that it receives, or to None to keep its default.

    The first extra parameter with an unrecognized name receives `parameters`, unless it belongs to a heuristic and
    has a default.
    """
    required, optional, _ = ROLES[role]
    supported = [name for name in optional if name in available]
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except TypeError:
        raise TypeError(f"{role} must be a function; got {function!r:.80}") from None
    bindings: dict[str, str | None] = {
        parameter.name: argument for parameter, argument in zip(parameters, required, strict=False)
    }
    is_misordered = any(name in required and name != argument for name, argument in bindings.items())
    is_invalid = is_misordered or len(parameters) < len(required)
    for parameter in parameters[len(required) :]:
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        has_default = parameter.default is not parameter.empty
        takes_parameters = (
            ("scratch" in optional or not has_default)
            and parameter.name not in optional
            and (parameter.name != "metrics" or "metrics" not in available)
            and "parameters" not in bindings.values()
        )
        argument = "parameters" if takes_parameters else parameter.name
        bindings[parameter.name] = argument if argument in supported else None
        is_invalid |= argument not in supported and not has_default
    if is_invalid:
        raise _create_signature_error(role, [parameter.name for parameter in parameters], supported)
    return bindings


def _create_signature_error(role: str, parameter_names: list[str], supported: list[str]) -> TypeError:
    required, optional, _ = ROLES[role]
    options = ["parameters", "scratch", "mask"] + ["metrics"] * ("metrics" in parameter_names)
    missing = [f"{name}=" for name in options if name in optional and name not in supported]
    message = f"{role} must be a function of ({', '.join(required)})"
    if supported:
        message += f", and may also take {' and '.join(supported)}"
    message += f"; it takes ({', '.join(parameter_names)})"
    if missing:
        message += f", and the environment has no {' or '.join(missing)}"
    return TypeError(message)
