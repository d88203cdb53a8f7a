"""The base class of native environments."""

from typing import Any

lazy import gymnasium

from .._spaces.actions import ActionSpace, create_discrete_actions
from .._spaces.observations import Space
from .._utils import validation
from .._utils.subclasses import reject_overrides
from .backend import EnvBackend
lazy from .to_gymnasium import AsGymnasium

_CUSTOM_DYNAMICS_HINT = "write other dynamics with fastpg.envs.jit, as a TabularMDP or as a gymnasium.Env"
_UNSUPPORTED_METHODS = "reset", "step", "observe", "mask", "reward"
_CACHE_ATTRIBUTES = "_kernel_backend", "_latest_masked"


class NativeEnv:
    """Base class of the immutable environments that the kernel steps without calling Python.

    Parameters
    ----------
    space : Space
        Observation space.
    actions : int or ActionSpace
        Number of discrete actions, or a multi-discrete or continuous action space.
    horizon : int or None
        Number of steps after which an episode is truncated, or None for no limit.
    """

    # Pickles contain the names of the instance attributes of this class and its subclasses.
    _name: str  # of the kernel module that steps the environment
    _masked = False
    _vector_actions: ActionSpace | None = None  # None for discrete actions
    _observation_names: tuple[str, ...] | None = None
    _kernel_backend: EnvBackend | None = None

    def __init__(self, space: Space, actions: int | ActionSpace, horizon: int | None) -> None:
        self._space = space
        self._horizon = validation.validate_optional_count("horizon", horizon)
        self._n_actions = actions if isinstance(actions, int) else actions.output_count
        if not isinstance(actions, int):
            self._vector_actions = actions

    @property
    def n_actions(self) -> Any:
        """Number of discrete actions, or a tuple of the size of each group for multi-discrete actions."""
        if self._vector_actions is None:
            return self._n_actions
        if self._vector_actions.mean_count:
            raise AttributeError(f"{type(self).__name__} has continuous actions and no n_actions; see its action_space")
        return self._vector_actions.group_sizes

    @property
    def action_space(self) -> gymnasium.Space[Any]:
        """Action space, as a Gymnasium space."""
        space: gymnasium.Space[Any] = self._get_actions().to_gymnasium()
        return space

    @property
    def observation_names(self) -> tuple[str, ...] | None:
        """Name of each value in an observation or in one candidate, or None if they have no names."""
        return self._observation_names

    @property
    def horizon(self) -> int | None:
        """Number of steps after which an episode is truncated, or None for no limit."""
        return self._horizon

    @property
    def kernel_backend(self) -> EnvBackend:
        """Interface through which fastpg runs this environment.

        :meta private:
        """
        if self._kernel_backend is None:
            self._kernel_backend = self._create_backend()
        return self._kernel_backend

    def to_gymnasium(self) -> gymnasium.Env[Any, Any]:
        """Create a Gymnasium environment with the same dynamics.

        Returns
        -------
        gymnasium.Env
            An environment that runs one step for each call to `step`.

        Raises
        ------
        TypeError
            If a subclass overrides behavior that the kernel would ignore.
        """
        self.reject_unsupported_overrides()
        return AsGymnasium(self)

    def reject_unsupported_overrides(self, is_sealed: bool = False) -> None:
        """Raise TypeError if a subclass defines a member that the kernel would ignore.

        With `is_sealed`, also reject any new public method or numeric attribute.

        :meta private:
        """
        if not hasattr(self, "_name"):
            raise TypeError(f"{type(self).__name__} has no implementation in fastpg's kernel; {_CUSTOM_DYNAMICS_HINT}")
        reject_overrides(self, _CUSTOM_DYNAMICS_HINT, reserved_names=_UNSUPPORTED_METHODS, is_sealed=is_sealed)

    def _get_actions(self) -> ActionSpace:
        return self._vector_actions or create_discrete_actions(self._n_actions)

    def _create_backend(self) -> EnvBackend:
        return EnvBackend(self._name, self._space, self._get_actions(), self._masked)

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_") and type(self).__module__.startswith("fastpg."):
            raise AttributeError(f"{name} cannot be set, because a {type(self).__name__} is immutable; make a new one")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _CACHE_ATTRIBUTES}

    def __repr__(self) -> str:
        return f"{type(self).__name__}(horizon={self._horizon})"
