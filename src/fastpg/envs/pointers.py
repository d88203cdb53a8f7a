"""Environments that consist of pointers to a user's C functions."""

from collections.abc import Iterable, Sequence
from typing import Any, Self, cast

import numpy as np
from numpy.typing import ArrayLike
lazy import gymnasium

from .._jit.parameters import MAX_STATE_SIZE, NamedArrays, merge_parameters, read_parameters
from .._spaces import actions
from .._spaces.actions import ActionSpace
from .._spaces.observations import Space, create_box_space, create_discrete_space
from .._utils import validation
from .._utils.validation import FloatArray
from .model_backends import ModelBackend, ModelSpec, PointerBackend
from .native import NativeEnv


class Compiled(NativeEnv):
    """An environment that consists of C functions with the signatures in fastpg.h.

    Each function is a ctypes function pointer, a Numba `cfunc`, a PyCapsule or an integer address.

    Parameters
    ----------
    reset : function pointer
        Function that writes the initial state.
    step : function pointer
        Function that applies an action to the state and writes the reward.
    state_size : int
        Number of doubles in the state. They are set to zero before each reset.
    n_actions : int, optional
        Number of discrete actions. Pass either this or `action_space`.
    action_space : gymnasium.Space, optional
        Action space. Unless it is `Discrete`, `step` receives the action as a flat array.
    horizon : int, optional
        Number of steps after which an episode is truncated.
    observe : function pointer, optional
        Function that writes the observation. By default the observation is the state.
    n_states : int, optional
        Number of distinct observations, if `observe` writes one integer.
    observation_size : int or tuple of int, optional
        Length of the observation, if `observe` writes a vector, or (n_actions, n_features) for candidate features.
    mask : function pointer, optional
        Function that writes which actions are allowed. By default all are.
    low, high : float or array_like, optional
        Bounds of the observation. By default it is unbounded.
    observation_names : sequence of str, optional
        Name of each value in the observation, or in one candidate. A policy adopts the names when it is trained.
    parameters : array_like, dict or pandas.DataFrame, optional
        Constants, which every function receives concatenated in one array of doubles, column by column.

    Raises
    ------
    TypeError
        If a function is not a C function pointer, or unless exactly one of `n_actions` and `action_space` is passed.
    ValueError
        If the sizes or bounds of the observation are inconsistent, or if `mask` is passed for continuous actions.

    Examples
    --------
    >>> import numba
    >>> @numba.cfunc("intc(voidptr, voidptr, voidptr)")
    ... def reset(state, parameters, rng):
    ...     return 1  # FASTPG_CONTINUE
    >>> @numba.cfunc("intc(voidptr, voidptr, voidptr, int64, CPointer(float64))")
    ... def step(state, parameters, rng, action, reward):
    ...     reward[0] = action
    ...     return 2  # FASTPG_TERMINATED
    >>> fastpg.train(Compiled(reset, step, state_size=1, n_actions=2), steps=5000, rng=0).policy.act([0], greedy=True)
    1
    """

    _name = "compiled"

    def __init__(
        self,
        reset: object,
        step: object,
        *,
        state_size: int,
        n_actions: int | None = None,
        action_space: gymnasium.Space[Any] | None = None,
        horizon: int | None = None,
        observe: object = None,
        n_states: int | None = None,
        observation_size: int | Sequence[int] | None = None,
        mask: object = None,
        low: ArrayLike | None = None,
        high: ArrayLike | None = None,
        observation_names: Iterable[str] | None = None,
        parameters: NamedArrays = None,
    ) -> None:
        self._state_size = validation.validate_count("state_size", state_size, maximum=MAX_STATE_SIZE)
        if reset is None or step is None:
            raise TypeError("reset and step are both needed")
        space = _create_observation_space(self._state_size, observe is not None, n_states, observation_size, low, high)
        super().__init__(space, _read_actions(n_actions, action_space), horizon)
        if observation_names is not None:
            has_candidates = space.shape[:-1] == (self._n_actions,) and self._vector_actions is None
            name_count = space.shape[-1] if has_candidates else space.value_count
            self._observation_names = validation.validate_names("observation_names", observation_names, name_count)
        if mask is not None and self._get_actions().kind == "continuous":
            raise ValueError(f"mask needs discrete or multi-discrete actions; got {action_space}")
        self._masked = mask is not None
        functions = {"reset": reset, "step": step, "observe": observe, "mask": mask}
        spec = ModelSpec(space, self._get_actions(), self._state_size, functions, read_parameters(parameters))
        self._kernel_backend = self._link_model(spec)

    @property
    def kernel_backend(self) -> ModelBackend:
        """Interface through which fastpg runs this environment.

        :meta private:
        """
        return cast("ModelBackend", self._kernel_backend)

    def with_parameters(self, parameters: NamedArrays = None, **named: ArrayLike) -> Self:
        """Create the same model with other parameter values.

        Parameters that are not named keep their values. Nothing is recompiled, unless a fraction replaces a value that
        the model uses as an integer. In a `jit` model, an array may change its length.

        Parameters
        ----------
        parameters : array_like, dict or pandas.DataFrame, optional
            New values, in the form in which the model's parameters were passed. Columns are matched by name.
        **named : array_like
            New values by name.

        Returns
        -------
        Compiled
            A new environment. This one is unchanged.

        Raises
        ------
        ValueError
            If the model has no parameter of a name, or if an array of a model of C functions changes its shape.
        """
        backend = self.kernel_backend
        values = merge_parameters(backend.parameter_values, parameters, named)
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self), _kernel_backend=backend.with_parameters(values))
        return duplicate

    def _link_model(self, spec: ModelSpec) -> ModelBackend:
        return PointerBackend(spec, self._horizon)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError(
            "a Compiled environment cannot be pickled, because its pointers are invalid in another process; pass a "
            "function that makes it"
        )


def _read_actions(n_actions: int | None, action_space: gymnasium.Space[Any] | None) -> int | ActionSpace:
    """Return the number of discrete actions, or the action space if the actions are not discrete."""
    if (n_actions is None) == (action_space is None):
        raise TypeError("give either n_actions= or action_space=")
    if action_space is None:
        return validation.validate_count("n_actions", n_actions, maximum=actions.MAX_ACTION_COUNT)
    space = actions.from_gymnasium(action_space)
    if space.kind == "discrete" and space.low[0]:
        raise ValueError(f"a model's Discrete action_space must start at 0; got {action_space}")
    return space.output_count if space.kind == "discrete" else space


def _create_observation_space(
    state_size: int, has_observe: bool, n_states: int | None, size: int | Sequence[int] | None, low: Any, high: Any
) -> Space:
    if n_states is not None:
        if size is not None or (not has_observe and state_size != 1):
            raise ValueError("n_states requires an observe that returns one integer, and excludes observation_size")
        return create_discrete_space(validation.validate_count("n_states", n_states, maximum=validation.MAX_ROW_COUNT))
    if size is None:
        if has_observe and np.ndim(low) == 0:
            raise ValueError("with observe, give n_states= if it returns an integer, or observation_size= for a vector")
        size = np.shape(low) if has_observe else state_size
    shape = tuple(
        validation.validate_count("observation_size", length, maximum=MAX_STATE_SIZE) for length in np.atleast_1d(size)
    )
    if not has_observe and np.prod(shape) != state_size:
        raise ValueError(f"without observe the state is the observation, so observation_size must be {state_size}")
    low = _read_bound("low", low, shape, -np.inf)
    high = _read_bound("high", high, shape, np.inf)
    validation.reject_where("low", low, ~(low <= high), "be at most high")
    return create_box_space(low, high)


def _read_bound(name: str, bound: ArrayLike | None, shape: tuple[int, ...], default: float) -> FloatArray:
    value = default if bound is None else validation.validate_numeric(name, bound, shape if np.ndim(bound) else ())
    return np.full(shape, value, float)
