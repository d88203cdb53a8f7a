"""Environments that consist of Python functions compiled by Numba."""

import pickle
from collections.abc import Callable, Iterable
from typing import Any

lazy import cloudpickle

from .._jit.parameters import NamedArrays, read_parameters, read_scratch
from .._storage.migrations.fields import extract_model_parameters
from .._utils.metrics import validate_metric_names
from .._utils.model import ROLES, bind_arguments
from .._utils.validation import Array
from .model_backends import JitBackend, ModelSpec
from .native import NativeEnv
from .pointers import Compiled


class _Jitted(Compiled):
    """The environment that `jit` returns. Unpickling it recompiles its functions."""

    _scratch: Array | None = None
    _metric_names: tuple[str, ...] = ()

    def __init__(
        self,
        reset: object,
        step: Callable[..., object],
        *,
        scratch: NamedArrays = None,
        metrics: Iterable[str] | None = None,
        **options: Any,
    ) -> None:
        self._scratch = read_scratch(scratch)
        if metric_names := validate_metric_names(metrics):
            self._metric_names = metric_names
            if "metrics" not in bind_arguments("step", step, ROLES["step"].optional_arguments).values():
                raise TypeError(
                    f"with metrics={list(metric_names)}, step must have a parameter named metrics, "
                    "as in step(state, action, rng, metrics)"
                )
        super().__init__(reset, step, **options)

    def _link_model(self, spec: ModelSpec) -> JitBackend:
        return JitBackend(spec, self._scratch, self._metric_names)

    def __repr__(self) -> str:
        return f"jit({self.kernel_backend.user_functions['step'].__name__}, horizon={self._horizon})"

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the functions by value, because another process would import them with different globals."""
        backend = self.kernel_backend
        model_state = {"_values": backend.parameter_values, "_given": cloudpickle.dumps(backend.user_functions)}
        return NativeEnv.__getstate__(self) | model_state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        functions = state.pop("_given")
        if isinstance(functions, bytes):
            functions = pickle.loads(functions)
        values = state.pop("_values") if "_values" in state else read_parameters(extract_model_parameters(state))
        state.pop("_known_identity", None)  # a cached digest
        vars(self).update(state)
        spec = ModelSpec(self._space, self._get_actions(), self._state_size, functions, values)
        self._kernel_backend = self._link_model(spec)


def jit(reset: Callable[..., object], step: Callable[..., object], **options: Any) -> Compiled:
    """Create an environment from Python functions, which Numba compiles with the helpers that they call.

    Globals are read once, during this call. With NUMBA_DISABLE_JIT=1 the functions run in the Python interpreter,
    where a debugger works.

    Parameters
    ----------
    reset : callable
        Function `reset(state, rng)` that writes the initial state into the float64 array `state`, which is zeroed
        beforehand. `rng` has the common methods of `numpy.random.Generator`.
    step : callable
        Function `step(state, action, rng)` that updates `state` in place and returns `(reward, terminated)`, or
        `(reward, terminated, elapsed)` with the duration of the step.
    **options : dict
        Keyword arguments that describe the model. `state_size` and one of `n_actions` and `action_space` are required.

        state_size : int
            Length of `state`.
        n_actions : int
            Number of discrete actions.
        action_space : gymnasium.Space
            Action space. Unless it is `Discrete`, `step` receives the action as a flat array.
        observe : callable, optional
            Function `observe(state)` that returns the observation. By default the observation is the state.
        n_states : int, optional
            Number of distinct observations, if `observe` returns an integer.
        observation_size : int or tuple of int, optional
            Length of the observation, if `observe` returns a vector, or (n_actions, n_features) for candidate features.
        low, high : float or array_like, optional
            Bounds of the observation. By default it is unbounded.
        observation_names : sequence of str, optional
            Name of each value in the observation, or in one candidate. A policy adopts the names when it is trained.
        mask : callable, optional
            Function `mask(state)` that returns a boolean for each action, which is true if the action is allowed.
        horizon : int, optional
            Number of steps after which an episode is truncated.
        parameters : dict, pandas.DataFrame or array_like, optional
            Named scalars and arrays, or one array, which any of the functions can take as an extra argument. The
            columns of a DataFrame are read by name, as in `parameters.price[t]`.
        scratch : int, array_like or dict, optional
            Workspace: a number of floats, an array of initial values, or a dict of such arrays. Each episode gets its
            own copy, which is passed to the functions that have a parameter named `scratch`.
        metrics : list of str, optional
            Names of quantities to record besides the reward. `step` then has a parameter named `metrics`, whose
            attributes are 0 at the start of each step, and adds to them, as in ``metrics.cycles += 0.5``. The results
            are in `Run.metrics`, and `train` can constrain them.

    Returns
    -------
    Compiled
        The environment.

    Raises
    ------
    TypeError
        If Numba cannot compile a function, or a function has the wrong parameters or return type.
    ValueError
        If the options are inconsistent.
    ImportError
        If Numba is not installed.

    Examples
    --------
    >>> def reset(state, rng):
    ...     state[0] = rng.normal()
    >>> def step(state, action, rng, parameters):
    ...     state[0] += 0.2 * (action - 1) + rng.normal(0.0, parameters.noise)
    ...     return -abs(state[0]), False
    >>> jit(reset, step, state_size=1, n_actions=3, horizon=50, parameters={"noise": 0.05})
    jit(step, horizon=50)
    """
    return _Jitted(reset, step, **options)
