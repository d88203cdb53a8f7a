"""The backends of environments that consist of a user's functions."""

import copy
import ctypes
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from .._jit.linking import link_functions, replace_parameters
from .._jit.parameters import ParameterValues
from .._kernel import core, load_module
from .._spaces.actions import ActionSpace
from .._spaces.observations import Space
from .._utils import validation
from .._utils.fingerprint import compute_digest
from .._utils.model import BatchFunction, ModelSizes
from .._utils.validation import Array
from ..policies import Policy
from .backend import EnvBackend

_PROBE_STEP_COUNT = 300
_VALID_ADDRESSES = range(1 << 16, 1 << 63)
# Saved agents and sweeps contain digests of this text.
_ACTION_SPACE_FORMAT = "ActionSpace(name={!r}, shape={!r}, low={!r}, high={!r}, dtype={!r})"


class ModelSpec(NamedTuple):
    """The validated arguments that define a model."""

    observation_space: Space
    actions: ActionSpace
    state_size: int
    user_functions: dict[str, Any]  # "reset", "step", "observe" and "mask"; the last two may be None
    parameter_values: ParameterValues


class ModelBackend(EnvBackend):
    """Base class of the backends that call a user's functions."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__("compiled", spec.observation_space, spec.actions, spec.user_functions["mask"] is not None)
        self.state_size = spec.state_size
        self.user_functions = spec.user_functions
        self.parameter_values = spec.parameter_values
        self._dynamics_id: str | None = None

    def with_parameters(self, parameter_values: ParameterValues) -> Self:
        duplicate = copy.copy(self)
        duplicate._set_parameters(parameter_values)
        return duplicate

    def get_lane_layout(self, policy: Policy) -> tuple[Hashable, ...]:
        return *super().get_lane_layout(policy), self.state_size, self.user_functions["observe"] is None

    def get_dynamics_id(self) -> str:
        if self._dynamics_id is None:
            self._dynamics_id = self.compute_content_digest()
        return self._dynamics_id

    def compute_content_digest(self) -> str:
        space = self.observation_space
        layout: tuple[object, ...] = self.state_size, self.output_count, np.array(space.low), np.array(space.high)
        if self.has_vector_actions:
            layout += (_ACTION_SPACE_FORMAT.format(*self.actions),)
        contents = self._identify_functions(), list(self.parameter_values.items()), space.shape, layout
        return f"compiled {compute_digest(contents)}"

    def _set_parameters(self, parameter_values: ParameterValues) -> None:
        self.parameter_values = parameter_values
        self._dynamics_id = None

    def _identify_functions(self) -> object:
        """Return the functions' contribution to the content digest."""
        raise NotImplementedError


class PointerBackend(ModelBackend):
    """The backend of a model that consists of C function pointers."""

    def __init__(self, spec: ModelSpec, horizon: int | None) -> None:
        super().__init__(spec)
        self._horizon = horizon
        self._addresses = [_get_function_address(role, function) for role, function in self.user_functions.items()]

    def create_kernel_env(self, policy: Policy | None, horizon: int | None) -> core.Environment:
        kernel_env = super().create_kernel_env(policy, horizon)
        loops = zip(self._addresses, load_module("lane_functions").addresses, strict=True)
        reset, step, observe, mask = (loop_address if address else 0 for address, loop_address in loops)
        parameters = np.concatenate([np.zeros(0), *(value.ravel() for value in self.parameter_values.values())])
        observation_count = self.observation_space.n_states or 0
        addresses = [reset, step, observe, mask, step]
        kernel_env.set_model(addresses, parameters, self.state_size, 0, observation_count, False, self.user_functions)
        kernel_env.set_lane_functions(*self._addresses)
        return kernel_env

    def _set_parameters(self, parameter_values: ParameterValues) -> None:
        """Reject an array with a new shape, because C functions do not receive shapes."""
        for (name, current), value in zip(self.parameter_values.items(), parameter_values.values(), strict=True):
            validation.validate_numeric(f"parameters[{name!r}]" if name else "parameters", value, current.shape)
        super()._set_parameters(parameter_values)

    def _identify_functions(self) -> str:
        """Hash a trajectory with fixed seeds and actions, because the code at a pointer cannot be inspected."""
        simulator = core.Simulator(self.create_kernel_env(None, None))
        rng = np.random.default_rng(0)
        trajectory = []
        terminated = True
        for t in range(_PROBE_STEP_COUNT):
            needs_reset = terminated or t % (self._horizon or _PROBE_STEP_COUNT) == 0
            if needs_reset and simulator.reset(np.full(3, t, np.uint64)):
                break
            index, vector, mask = simulator.get_observation()
            action = self.actions.sample_action(rng, mask)
            status, reward, terminated = simulator.step(action if self.has_vector_actions else action[0])
            trajectory.append((index, vector, mask, reward, terminated))
            if status:
                break
        return compute_digest(trajectory)


class JitBackend(ModelBackend):
    """The backend of a model that consists of Python functions. The constructor compiles them."""

    def __init__(self, spec: ModelSpec, scratch: Array | None, metric_names: tuple[str, ...]) -> None:
        super().__init__(spec)
        self._scratch = scratch
        self.metric_names = metric_names
        self.metric_offset = self.sizes.metric_offset
        self._linked = link_functions(self.user_functions, self.sizes, self.parameter_values)
        self.user_functions = self._linked.frozen_functions
        if scratch is not None or metric_names:
            self.state_indices = tuple(range(self.state_size))

    @property
    def sizes(self) -> ModelSizes:
        return super().sizes._replace(state=self.state_size, scratch=self._scratch, metric_names=self.metric_names)

    @property
    def functions(self) -> Mapping[str, BatchFunction]:
        return self._linked.functions

    def create_kernel_env(self, policy: Policy | None, horizon: int | None) -> core.Environment:
        kernel_env = super().create_kernel_env(policy, horizon)
        functions = self.functions
        addresses = [functions[role].address if role in functions else 0 for role in self.user_functions]
        kernel_env.set_model(
            [*addresses, functions["step"].single_lane_address],
            self._linked.parameters,
            self.state_size,
            self.sizes.lane_stride - self.sizes.scratch_offset,
            self.observation_space.n_states or 0,
            functions["step"].is_timed,
            functions,
        )
        return kernel_env

    def get_lane_layout(self, policy: Policy) -> tuple[Hashable, ...]:
        return *super().get_lane_layout(policy), self.sizes.lane_stride, self.functions["step"].is_timed

    def _set_parameters(self, parameter_values: ParameterValues) -> None:
        super()._set_parameters(parameter_values)
        self._linked = replace_parameters(self._linked, self.sizes, parameter_values)

    def _identify_functions(self) -> tuple[object, ...]:
        return self._linked.digest, self._scratch, *self.metric_names


def _get_function_address(role: str, function: Any) -> int:
    """Return the address of a ctypes pointer, a PyCapsule, a Numba `cfunc` or an integer, or 0 for None."""
    if function is None:
        return 0
    if isinstance(function, ctypes._CFuncPtr):  # type: ignore[attr-defined]
        address = ctypes.cast(function, ctypes.c_void_p).value
    elif type(function).__name__ == "PyCapsule":
        address = core.get_capsule_address(function)
    else:
        address = getattr(function, "address", function)
    if type(address) is not int or address not in _VALID_ADDRESSES:
        raise TypeError(f"{role} must be a C function pointer (for Python functions, use jit); got {function!r}")
    return address
