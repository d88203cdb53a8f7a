"""An adapter that exposes a native environment through Gymnasium's interface."""

from typing import Any, Protocol

import gymnasium
import numpy as np
from numpy.typing import ArrayLike

from .._jit.runtime_errors import create_function_error
from .._kernel import core
from .._spaces.observations import Space
from .._utils import validation
from .._utils.validation import Array, FloatArray
from ..errors import StateError, format_step_location
from .backend import EnvBackend

_RESET_STEP = -1  # the step index of an error during reset


class _NativeEnv(Protocol):
    """The members of `NativeEnv` that the adapter uses."""

    @property
    def kernel_backend(self) -> EnvBackend: ...
    @property
    def horizon(self) -> int | None: ...


class AsGymnasium(gymnasium.Env[Any, Any]):
    """A Gymnasium environment that steps the native environment `native`."""

    def __init__(self, env: _NativeEnv) -> None:
        self.native = env
        self._backend = backend = env.kernel_backend
        self.action_space = backend.actions.to_gymnasium()
        self.observation_space = _to_gymnasium_space(backend.observation_space)
        self._discrete_action_count = 0 if backend.has_vector_actions else backend.output_count
        self._integer_flags = backend.actions.integer_flags
        self._simulator = core.Simulator(backend.create_kernel_env(None, env.horizon))
        self._step_index: int | None = None  # None between episodes
        self._reset_count = 0

    @property
    def state(self) -> FloatArray | int:
        """The state vector, or the state index of a finite MDP."""
        state_index, vector = self._simulator.get_state()
        return np.array(vector)[list(self._backend.state_indices) or slice(None)] if vector else state_index

    @state.setter
    def state(self, state: ArrayLike) -> None:
        vector = np.array(self._simulator.get_state()[1])
        if len(vector):
            indices = list(self._backend.state_indices) or slice(None)
            vector[indices] = validation.validate_floats("state", state, vector[indices].shape)
            self._check_status(self._simulator.set_state(0, vector), self._step_index or 0)
        else:
            self._simulator.set_state(
                int(validation.validate_indices("state", state, self._backend.state_count, ())), []
            )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        key = self.np_random.integers(2**64, size=3, dtype=np.uint64)
        self._check_status(self._simulator.reset(key), _RESET_STEP)
        self._reset_count += 1
        self._step_index = 0
        return self._get_observation_and_info()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._step_index is None:
            raise StateError("call reset() before step(), and again after each episode")
        if type(action) is not int or not 0 <= action < self._discrete_action_count:
            action = self._validate_action(action)
        status, reward, terminated = self._simulator.step(action)
        self._check_status(status, self._step_index)
        truncated = self._step_index + 1 == self.native.horizon
        self._step_index = None if terminated or truncated else self._step_index + 1
        observation, info = self._get_observation_and_info()
        if (elapsed := self._simulator.elapsed) is not None:
            info["elapsed"] = elapsed
        if names := self._backend.metric_names:
            info.update(zip(names, self._simulator.get_state()[1][self._backend.metric_offset :], strict=False))
        return observation, reward, terminated, truncated, info

    def _validate_action(self, action: ArrayLike) -> FloatArray | int:
        """Convert `action` for the kernel. A continuous action is clipped to its bounds, as Gymnasium's are."""
        if not self._backend.has_vector_actions:
            return int(validation.validate_indices("action", action, self._discrete_action_count, ()))
        space = self._backend.actions
        if space.parts:
            action = space.flatten_actions("action", action)
        values = validation.validate_floats(
            "action", action, None if np.size(action) == space.size else space.shape
        ).flatten()
        if self._integer_flags.any():
            is_invalid = self._integer_flags & ((values < space.low) | (values > space.high) | (values % 1 != 0))
            validation.reject_where("action", values, is_invalid, "be an integer within the bounds of the action space")
        return values if self._backend.clips_actions else values.clip(space.low, space.high)

    def _get_observation_and_info(self) -> tuple[Array | int, dict[str, Any]]:
        index, vector, mask = self._simulator.get_observation()
        space = self._backend.observation_space
        info = {} if mask is None else {"action_mask": mask.astype(np.int8)}
        return vector.reshape(space.shape) if space.kind == "box" else index, info

    def _check_status(self, status: int, step_index: int) -> None:
        if status < 0:
            episode_index = self._reset_count if step_index == _RESET_STEP else self._reset_count - 1
            raise create_function_error(
                self._backend.functions,
                self._simulator.get_fault(),
                status,
                format_step_location(episode_index, step_index),
            )

    def __reduce__(self) -> tuple[type[AsGymnasium], tuple[_NativeEnv]]:
        """Pickle only the native environment, so a copy must be reset before it is stepped."""
        return type(self), (self.native,)


def _to_gymnasium_space(space: Space) -> gymnasium.Space[Any]:
    if space.kind != "box":
        return gymnasium.spaces.Discrete(space.vector_size)
    return gymnasium.spaces.Box(
        np.reshape(space.low, space.shape), np.reshape(space.high, space.shape), dtype=np.float64
    )
