"""Heuristics: user functions from an observation to an action, which `evaluate` runs instead of a policy."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._jit.linking import LinkedFunctions, link_functions, link_interpreted_functions
from .._spaces.actions import ActionSpace
from .._utils import validation
from .._utils.model import CompilationError, bind_arguments
from .._utils.validation import Array
from ..envs import NativeEnv


def takes_mask(function: Callable[..., object]) -> bool:
    """Return whether `function` has a required `mask` parameter."""
    mask = list(bind_arguments("heuristic", function, ["mask", "rng", "parameters"]).values()).count("mask")
    return bool(mask) and inspect.signature(function).parameters["mask"].default is inspect.Parameter.empty


def link_heuristic(function: Callable[..., object], env: NativeEnv) -> LinkedFunctions:
    """Compile a plain function with Numba if possible, and otherwise wrap it to run in the interpreter."""
    python_function = getattr(function, "py_func", function)
    backend = env.kernel_backend
    if backend.observation_space.kind == "dict":
        python_function = _add_observation_decoding(python_function, env)
    elif inspect.isfunction(python_function):
        # Compiled code can return only a flat action, so any other result is a TypeError that the interpreter avoids.
        with suppress(TypeError if backend.actions.parts else CompilationError):
            return link_functions({"heuristic": python_function}, backend.sizes, backend.parameter_values)
    if backend.actions.parts:
        python_function = _flatten_result(python_function, backend.actions)
    return link_interpreted_functions({"heuristic": python_function}, backend.sizes, backend.parameter_values)


def _flatten_result(function: Callable[..., object], actions: ActionSpace) -> Callable[..., object]:
    """Wrap a heuristic that may return a dict or a nested tuple, so that it returns a flat action."""

    @wraps(function)
    def call_heuristic(*arguments: object, **keywords: object) -> Array:
        return actions.flatten_actions("its action", function(*arguments, **keywords))

    return call_heuristic


def _add_observation_decoding(function: Callable[..., object], env: NativeEnv) -> Callable[..., object]:
    """Return a function that converts the kernel's flat observation to a dict, and passes it to `function`."""

    @wraps(function)
    def call_with_dict(vector: Array, *arguments: object, **keywords: object) -> object:
        [observation] = env.kernel_backend.decode_observations(np.zeros(1), vector[None])
        return function(observation, *arguments, **keywords)

    return call_with_dict


class PythonHeuristic:
    """A wrapper that calls a heuristic on Gymnasium observations and validates its actions as the kernel does."""

    def __init__(self, function: Callable[..., object], actions: ActionSpace, is_masked: bool, seed: Array) -> None:
        roles = bind_arguments("heuristic", function, ["rng", "mask"] if is_masked else ["rng"])
        self._function = function
        self._takes_mask = "mask" in roles.values()
        self._keywords: dict[str, Any] = {"rng": np.random.default_rng(seed)} if "rng" in roles.values() else {}
        self.set_actions(actions)

    def set_actions(self, actions: ActionSpace) -> None:
        """Set the space against which later actions are validated."""
        self._actions = actions
        self._center, self._scale, self._low, self._high = actions.affine_map
        self._is_discrete = ~actions.continuous_flags
        self._is_rounded = actions.integer_flags & actions.continuous_flags
        self._group_offsets = actions.group_offsets

    def __call__(self, observation: object, mask: ArrayLike | None) -> tuple[Any, Any]:
        """Return the action in two forms: as an element of the action space, and in the policy's units."""
        if self._takes_mask:
            self._keywords["mask"] = np.ones(self._actions.mask_size, bool) if mask is None else np.asarray(mask, bool)
        action: Any = self._function(observation, **self._keywords)
        space = self._actions
        if (
            type(action) is int
            and space.kind == "discrete"
            and mask is None
            and space.low[0] <= action <= space.high[0]
        ):
            return action, action
        name = "the heuristic's action"
        values = space.flatten_actions(name, action) if space.parts else np.ravel(action)
        values = validation.validate_floats(name, values, (space.size,))
        clipped = np.where(self._is_rounded, values.round(), values).clip(self._low, self._high)
        sample = (clipped - self._center) / np.where(self._scale, self._scale, 1)
        if space.is_continuous:
            return space.to_actions(clipped), sample
        choices = sample[self._is_discrete].astype(np.int64)
        is_invalid = self._is_discrete & ((values != clipped) | (values % 1 != 0))
        if is_invalid.any() or (mask is not None and not np.asarray(mask)[self._group_offsets + choices].all()):
            raise ValueError(f"{name} {action!r} is outside the action space, or is masked")
        if space.is_discrete:
            return int(values[0]), int(values[0])
        return space.to_actions(clipped), sample if space.mean_count else choices
