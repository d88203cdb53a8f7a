"""Gymnasium's observation wrappers that give a policy memory, for native environments."""

import copy
import math
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
lazy import gymnasium

from .._jit.parameters import MAX_STATE_SIZE, NamedArrays
from .._spaces.observations import Space, create_box_space
from .._utils import validation
from .._utils.validation import Array
from .native import NativeEnv
from .pointers import Compiled
from .wrapper_backend import Layer, LayerKind, WrapperBackend, create_encoding_layer
lazy from . import ids


class ObservationWrapper(NativeEnv):
    """Base class of the native environments that transform the observations of another.

    Parameters
    ----------
    env : NativeEnv
        The environment to wrap.
    space : Space
        Space of the transformed observations.
    layers : tuple of Layer
        The transformations that the kernel applies.
    """

    _name = "wrapper"

    def __init__(self, env: NativeEnv, space: Space, layers: tuple[Layer, ...]) -> None:
        backend = env.kernel_backend
        super().__init__(space, backend.actions if backend.has_vector_actions else backend.output_count, env.horizon)
        self._env = env
        self._layers = layers

    @property
    def env(self) -> NativeEnv:
        """The wrapped environment."""
        return self._env

    @property
    def base_env(self) -> NativeEnv:
        """The environment inside all the wrappers."""
        return self._env.base_env if isinstance(self._env, ObservationWrapper) else self._env

    @property
    def observation_space(self) -> gymnasium.Space[Any]:
        """Observation space, as a Gymnasium space."""
        return self.to_gymnasium().observation_space

    def with_parameters(self, parameters: NamedArrays = None, **named: ArrayLike) -> Self:
        """Create the same wrappers around the same model with other parameter values.

        Parameters
        ----------
        parameters : array_like or dict, optional
            New values, in the form in which the model's parameters were passed.
        **named : array_like
            New values by name.

        Returns
        -------
        NativeEnv
            A new environment. This one is unchanged.

        Raises
        ------
        TypeError
            If the wrapped environment is not a `jit` or `Compiled` model.
        ValueError
            If the model has no parameter of a name.
        """
        if not isinstance(self._env, Compiled | ObservationWrapper):
            raise TypeError(f"with_parameters needs a jit or Compiled model inside the wrappers; got {self._env!r}")
        duplicate = copy.copy(self)  # without the cached backend
        duplicate._env = self._env.with_parameters(parameters, **named)
        return duplicate

    def to_gymnasium(self) -> gymnasium.Env[Any, Any]:
        """Create a Gymnasium environment with the same dynamics and observations.

        Returns
        -------
        gymnasium.Env
            Gymnasium's wrapper of the same name, around the result of the wrapped environment's `to_gymnasium`.

        Raises
        ------
        TypeError
            If a subclass overrides behavior that the kernel would ignore.
        """
        self.reject_unsupported_overrides()
        return self._apply_gymnasium_wrapper(self._env.to_gymnasium())

    def _apply_gymnasium_wrapper(self, env: gymnasium.Env[Any, Any]) -> gymnasium.Env[Any, Any]:
        raise NotImplementedError

    def _create_backend(self) -> WrapperBackend:
        return WrapperBackend(self._env.kernel_backend, self._space, self._layers)


class FrameStackObservation(ObservationWrapper):
    """A native environment whose observation is the latest `stack_size` observations of `env`, oldest first.

    The observations and spaces are those of `gymnasium.wrappers.FrameStackObservation`: a new first axis holds the
    frames. Discrete frames therefore form a `MultiDiscrete` observation, for which the default policy is a table if
    there are few enough combinations, and otherwise takes one-hot frames. The frames are never candidate actions.

    Parameters
    ----------
    env : NativeEnv or str
        A native environment, or a Gymnasium id that has a native implementation.
    stack_size : int
        Number of frames.
    padding_type : {"reset", "zero"} or array_like, default="reset"
        The frames before the start of an episode: its first observation, the observation within the bounds that is
        closest to zero, or the given observation.

    Raises
    ------
    TypeError
        If `env` is not native, or `stack_size` is not an integer.
    ValueError
        If `stack_size` is not positive, or `padding_type` is not one of the options or an observation of `env`.

    Examples
    --------
    >>> env = FrameStackObservation("MountainCar-v0", 2)
    >>> env.observation_space.shape
    (2, 2)
    >>> env.observation_names
    ('position[t-1]', 'velocity[t-1]', 'position[t]', 'velocity[t]')
    """

    def __init__(self, env: NativeEnv | str, stack_size: int, *, padding_type: str | ArrayLike = "reset") -> None:
        env = _validate_env(env, "FrameStackObservation")
        frame_space = env.kernel_backend.observation_space
        frame_size = len(frame_space.low)
        self._stack_size = validation.validate_count("stack_size", stack_size, maximum=MAX_STATE_SIZE // frame_size)
        padding = _read_padding(padding_type, frame_space)
        self._padding_type = padding_type if isinstance(padding_type, str) else padding
        space = Space(
            kind="box" if frame_space.shape else "discrete",  # Gymnasium stacks MultiDiscrete frames as a Box.
            shape=(self._stack_size, *frame_space.shape),
            low=frame_space.low * self._stack_size,
            high=frame_space.high * self._stack_size,
        )
        flat_padding = None if padding is None else np.array(padding, float).flatten()
        super().__init__(env, space, (Layer(LayerKind.STACK_FRAMES, frame_size, self._stack_size, flat_padding),))
        if names := _get_value_names(env):
            suffixes = [f"[t-{lag}]" if lag else "[t]" for lag in reversed(range(self._stack_size))]
            self._observation_names = tuple(name + suffix for suffix in suffixes for name in names)

    @property
    def stack_size(self) -> int:
        """Number of frames."""
        return self._stack_size

    def _apply_gymnasium_wrapper(self, env: gymnasium.Env[Any, Any]) -> gymnasium.Env[Any, Any]:
        padding_type: Any = self._padding_type
        if not isinstance(padding_type, str):
            padding_type = padding_type.astype(env.observation_space.dtype)[()]
        return gymnasium.wrappers.FrameStackObservation(env, self._stack_size, padding_type=padding_type)

    def __repr__(self) -> str:
        padding_type = np.asarray(self._padding_type).tolist()
        options = "" if padding_type == "reset" else f", padding_type={padding_type!r}"
        return f"{type(self).__name__}({self._env!r}, {self._stack_size}{options})"


class TimeAwareObservation(ObservationWrapper):
    """A native environment whose observation is that of `env`, followed by the number of steps taken in the episode.

    The observations and spaces are those of `gymnasium.wrappers.TimeAwareObservation`. The bound and the scale of the
    time come from the horizon of `env`, so a `horizon` argument of `train` or `evaluate` does not change its meaning.

    Training treats the horizon as a termination, and so maximizes the return within the horizon. Without this wrapper,
    a critic would add its estimate of the rewards after the horizon.

    Parameters
    ----------
    env : NativeEnv or str
        A native environment with a horizon, or a Gymnasium id that has a native implementation.
    flatten : bool, default=True
        Whether the observation is one vector, in which each discrete value is one-hot. Otherwise it is a dict with the
        keys "obs" and "time", and no other wrapper can be applied to the result.
    normalize_time : bool, default=False
        Whether to divide the step count by the horizon.

    Raises
    ------
    TypeError
        If `env` is not native.
    ValueError
        If `env` has no horizon.

    Examples
    --------
    >>> env = TimeAwareObservation("MountainCar-v0")
    >>> env.observation_names
    ('position', 'velocity', 'time')
    >>> print(env.observation_space.high[-1])
    200.0
    """

    def __init__(self, env: NativeEnv | str, flatten: bool = True, normalize_time: bool = False) -> None:
        env = _validate_env(env, "TimeAwareObservation")
        self._flatten = validation.validate_flag("flatten", flatten)
        self._normalize_time = validation.validate_flag("normalize_time", normalize_time)
        if env.horizon is None:
            raise ValueError(
                f"env must have a horizon, which bounds the time, and {env!r} has none; create it with horizon="
            )
        inner_space = env.kernel_backend.observation_space
        time_space = create_box_space([0], [1 if self._normalize_time else env.horizon])
        space = Space("dict", parts=(inner_space, time_space), keys=("obs", "time"))
        layers = [Layer(LayerKind.APPEND_TIME, inner_space.vector_size, env.horizon if self._normalize_time else 0)]
        if inner_space.kind == "discrete":
            validation.validate_count("the one-hot size of env's observation", space.vector_size, 1, MAX_STATE_SIZE)
            layers.insert(0, create_encoding_layer(LayerKind.ENCODE_ONE_HOT, inner_space))
        super().__init__(env, create_box_space(*space.bounds) if self._flatten else space, tuple(layers))
        if self._flatten and (names := _get_value_names(env)):
            self._observation_names = _append_time_name(names, inner_space)

    def _apply_gymnasium_wrapper(self, env: gymnasium.Env[Any, Any]) -> gymnasium.Env[Any, Any]:
        assert self._horizon is not None
        limited_env = gymnasium.wrappers.TimeLimit(env, self._horizon)  # from which the wrapper reads the horizon
        return gymnasium.wrappers.TimeAwareObservation(limited_env, self._flatten, self._normalize_time)

    def __repr__(self) -> str:
        options = ", flatten=False" * (not self._flatten) + ", normalize_time=True" * self._normalize_time
        return f"{type(self).__name__}({self._env!r}{options})"


def _validate_env(env: object, wrapper_name: str) -> NativeEnv:
    """Return `env`, or the native implementation of an id, after checking that it can be wrapped."""
    native_env = ids.create_from_id(env.strip()) if isinstance(env, str) else env
    if not isinstance(native_env, NativeEnv):
        if isinstance(env, str) and isinstance(native_env, gymnasium.Env):
            native_env.close()
        raise TypeError(
            f"env must be a native environment or the id of one; got {env!r}. For a Gymnasium environment, use "
            f"gymnasium.wrappers.{wrapper_name}"
        )
    native_env.reject_unsupported_overrides()
    if native_env.kernel_backend.observation_space.kind == "dict":
        raise ValueError(f"env must not have dict observations, so create it with flatten=True; got {env!r}")
    return native_env


def _read_padding(padding_type: str | ArrayLike, space: Space) -> Array | None:
    """Return the observation in `space` that precedes an episode, or None to repeat its first observation."""
    low = np.reshape(space.low, space.shape)
    high = np.reshape(space.high, space.shape)
    if isinstance(padding_type, str):
        is_zero = validation.validate_option("padding_type", padding_type, "reset", "zero") == "zero"
        return np.asarray(np.clip(0, low, high)) if is_zero else None
    if space.kind == "discrete":
        return np.array(validation.validate_indices("padding_type", padding_type, high + 1, space.shape))
    padding = np.array(validation.validate_floats("padding_type", padding_type, space.shape))
    is_outside = (padding < low) | (padding > high)
    validation.reject_where("padding_type", padding, is_outside, "be within the bounds of env's observations")
    return padding


def _get_value_names(env: NativeEnv) -> tuple[str, ...] | None:
    """Return a name for each value in an observation of `env`. The names of a candidate are repeated for each row."""
    names = env.observation_names
    value_count = math.prod(env.kernel_backend.observation_space.shape)
    if names is None or len(names) == value_count:
        return names
    return tuple(f"{name}[{row}]" for row in range(value_count // len(names)) for name in names)


def _append_time_name(names: tuple[str, ...], space: Space) -> tuple[str, ...]:
    """Return the names of the flattened observation of `space`, whose values have `names`, and then of the time."""
    if space.kind == "discrete":
        counts = zip(names, space.category_counts, strict=True)
        names = tuple(f"{name}={category}" for name, count in counts for category in range(count))
    time_name = "time"
    while time_name in names:
        time_name += "_"
    return *names, time_name
