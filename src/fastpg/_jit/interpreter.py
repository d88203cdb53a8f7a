"""Callbacks through which the kernel runs a user function in the Python interpreter, where a debugger works."""

import ctypes
import math
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .._kernel import core
from .._utils import validation
from .._utils.model import ROLES, BatchFunction, ModelSizes, UserException, bind_arguments
from .._utils.validation import Array
from .parameters import Record
lazy from .rng import Generator

# (lane_count, states, parameters, rng_states, rows, results) -> flags. Bit i of the flags is set if lane i terminated,
# and bit 32 + i if it succeeded.
_CALLBACK_TYPE = ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_int64, *[ctypes.c_void_p] * 5)
_SUCCESS_FLAG = 1 << 32
_REWARD_ROW, _ELAPSED_ROW, _LOCATION_ROW, _EXCEPTION_ROW = range(4)  # of `results`
_PACKAGE_DIRECTORY = Path(__file__).parents[1]


def wrap_interpreted_function(
    role: str, function: Callable[..., object], sizes: ModelSizes, parameters: Record | Array | None
) -> BatchFunction:
    """Wrap `function` in a C callback that passes it `parameters`, unless that is None.

    Whether a step returns an elapsed time is unknown before it runs, so every step is timed, with a default of 1.
    """
    adapter = _CallbackAdapter(role, function, sizes, parameters)
    callback = _CALLBACK_TYPE(adapter.process_batch)
    address = ctypes.cast(callback, ctypes.c_void_p).value or 0
    return BatchFunction(address, address, callback, adapter.recover_exception, role == "step")


def _view_memory(address: int, shape: tuple[int, ...], dtype: DTypeLike = float) -> Array:
    memory = (ctypes.c_char * (math.prod(shape) * np.dtype(dtype).itemsize)).from_address(address)
    return np.ndarray(shape, dtype, memory)


def _view_lane_column(address: int, lane: int, dtype: DTypeLike = float) -> Array:
    """Return a view of column `lane` of the 8-byte array of shape (4, lanes) at `address`."""
    return _view_memory(address + 8 * lane, (3 * core.LANE_COUNT + 1,), dtype)[:: core.LANE_COUNT]


class _MetricsRecord(Record):
    """The `metrics` argument of a step, which also supports assignment by key."""

    def __setattr__(self, name: str, value: ArrayLike) -> None:
        getattr(self, name)  # raises an error for an unknown name
        super().__setattr__(name, value)

    __setitem__ = __setattr__


class _CallbackAdapter:
    """An adapter between the kernel's raw addresses and the arguments and results of one user function."""

    def __init__(
        self, role: str, function: Callable[..., object], sizes: ModelSizes, parameters: Record | Array | None
    ) -> None:
        self._role = role
        self._function = function
        self._sizes = sizes
        self._parameters = parameters
        self._standard_names = bind_arguments(
            role, function, sizes.list_available_arguments(parameters is not None)
        )  # by parameter name
        self._errors: dict[int, BaseException] = {}  # by id

    def process_batch(self, lane_count: int, states: int, _: int, rng_states: int, rows: int, results: int) -> int:
        flags = 0
        for lane in range(lane_count):
            lane_results = _view_lane_column(results, lane)
            try:
                terminated = self._process_lane(lane, states, rng_states, rows, lane_results)
                flags |= (_SUCCESS_FLAG | terminated) << lane
            except BaseException as error:
                self._errors[id(error)] = error
                lane_results.view(np.int64)[_EXCEPTION_ROW] = id(error)
                break
        return flags

    def recover_exception(self, location_code: int, exception_id: int) -> UserException | None:
        """Return a recorded exception with its innermost frame in user code, or None if there is none."""
        if (error := self._errors.pop(exception_id, None)) is None:
            return None
        function_path = getattr(getattr(self._function, "__code__", None), "co_filename", "")
        frames = traceback.extract_tb(error.__traceback__)
        external = [frame for frame in frames if _PACKAGE_DIRECTORY not in Path(frame.filename).parents]
        if not external:
            return UserException(error, "", 0, "")
        user_frames = [
            frame for frame in external if frame.filename == function_path or "site-packages" not in frame.filename
        ]
        innermost = (user_frames or external)[-1]
        return UserException(error, innermost.filename, innermost.lineno or 0, innermost.name)

    def _process_lane(self, lane: int, states: int, rng_states: int, rows: int, lane_results: Array) -> bool:
        """Call the function for one lane, and return whether the episode terminated.

        The function gets copies, because a view that a traceback retains would outlive the kernel's memory.
        """
        lane_stride = self._sizes.lane_stride
        requested = self._standard_names.values()
        state = _view_memory(states + 8 * lane * lane_stride, (lane_stride,)) if "state" in requested else np.zeros(0)
        state_copy = state.copy()
        arguments = self._read_arguments(lane, state_copy, rows)
        if "rng" in requested:
            rng_state = _view_lane_column(rng_states, lane, np.uint64)
            arguments["rng"] = Generator(rng_state)
        result = self._call_function(arguments)
        if "metrics" in requested:
            values, totals = self._view_metrics(state_copy)
            totals += values
        state[:] = state_copy
        if "rng" in requested:
            rng_state[:] = arguments["rng"].words
        if self._role == "step":
            return self._store_step_result(result, lane_results)
        if self._role != "reset":
            self._store_array_result(result, lane, states, rows)
        elif result is not None:
            raise TypeError(ROLES["reset"].result_message)
        return False

    def _call_function(self, arguments: dict[str, Any]) -> object:
        positional_count = len(ROLES[self._role].required_arguments)
        names = list(self._standard_names.items())
        positional = [arguments[standard_name] for _, standard_name in names[:positional_count] if standard_name]
        keywords = {name: arguments[standard_name] for name, standard_name in names[positional_count:] if standard_name}
        return self._function(*positional, **keywords)

    def _read_arguments(self, lane: int, state: Array, rows: int) -> dict[str, Any]:
        """Return every argument other than `rng` that the function can request, by its standard name."""
        sizes = self._sizes
        arguments: dict[str, Any] = {"parameters": self._parameters}
        if self._role in ("heuristic", "features"):
            observation_address, mask_address = _view_memory(rows, (2, core.LANE_COUNT), np.uintp)[:, lane].tolist()
            observation = _view_memory(observation_address, sizes.observation).copy()
            arguments["mask"] = _view_memory(mask_address, (sizes.mask,), bool).copy() if sizes.mask else None
            return arguments | {"observation": observation if observation.ndim else int(observation)}
        if self._role == "step":
            actions = _view_memory(rows, (lane + 1, sizes.action or 1))
            action = actions[lane].astype(int if sizes.is_action_integer else float)
            arguments["action"] = action if sizes.action else int(action[0])
            values = self._view_metrics(state)[0]
            values[:] = 0
            arguments["metrics"] = _MetricsRecord(
                "metric", {name: values[i, ...] for i, name in enumerate(sizes.metric_names)}
            )
        if sizes.scratch is not None:
            scratch: Array = np.ndarray(sizes.scratch.shape, sizes.scratch.dtype, state[sizes.scratch_offset :].data)
            if self._role == "reset":
                scratch[...] = sizes.scratch
            names = scratch.dtype.names
            arguments["scratch"] = Record("scratch", {name: scratch[name] for name in names}) if names else scratch
        return arguments | {"state": state[: sizes.state]}

    def _view_metrics(self, state: Array) -> Array:
        """Return two rows of a lane's `state`: each metric's value in the step, and its total in the episode."""
        count = len(self._sizes.metric_names)
        return state[self._sizes.metric_offset :][: 2 * count].reshape(2, count)

    def _store_step_result(self, result: object, lane_results: Array) -> bool:
        """Store the reward and the elapsed time, and return the `terminated` flag."""
        if (
            not isinstance(result, tuple)
            or len(result) not in (2, 3)
            or not isinstance(result[1], int | np.bool_ | np.integer)
            or (len(result) == 3 and isinstance(result[2], bool | np.bool_))
        ):
            raise TypeError(f"{ROLES['step'].result_message}; got {result!r:.80}")
        lane_results[_REWARD_ROW] = result[0]
        lane_results[_ELAPSED_ROW] = result[2] if len(result) == 3 else 1
        return bool(result[1])

    def _store_array_result(self, result: object, lane: int, states: int, rows: int) -> None:
        expected_size = self._sizes.get_result_size(self._role)
        values = validation.validate_numeric("its result", result).ravel()
        if len(values) != expected_size:
            raise ValueError(f"it returned {len(values)} values, and {expected_size} are needed")
        if self._role == "heuristic":
            address = states + 8 * lane * expected_size
        else:
            index = lane + core.LANE_COUNT if self._role == "features" else lane
            address = int(_view_memory(rows, (index + 1,), np.uintp)[index])
        _view_memory(address, (expected_size,), bool if self._role == "mask" else float)[:] = values
