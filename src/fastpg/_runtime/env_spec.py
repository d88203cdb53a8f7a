"""Conversion of the `env` argument to an environment with its spaces, horizon and mask setting."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
lazy import gymnasium

from .._spaces import actions, observations
from .._spaces.actions import ActionSpace
from .._spaces.observations import Space
from .._utils import validation
from .._utils.validation import Array
from ..algorithms.ppo.config import Problem
from ..envs import NativeEnv, TabularMDP
from ..envs.classic import NATIVE_IMPLEMENTATIONS
from ..envs.simulation import Simulation, SimulationRunner, convert_spaces
from ..envs.wrappers import ObservationWrapper
from ..policies import Policy, StateActionSoftmax
from ..policies.stored_masks import CALLER_PROVIDED_MASKS
lazy from ..envs import ids
lazy from ..envs.instance_checks import finalize_spaces
lazy from ..envs.introspection import get_declared_step_limit

_NO_MASKS = "the policy was trained under masks, but {!r} provides none; pass masks=False to allow every action"


class EnvSpec(NamedTuple):
    """An environment instance and the settings under which a call uses it.

    Pickled sweeps hold these fields by position, so their order must not change.
    """

    env: Any  # a NativeEnv, SimulationRunner, gymnasium.Env or gymnasium.vector.VectorEnv
    space: Space
    actions: ActionSpace
    horizon: int | None
    masks: bool | None = False  # whether to apply the environment's masks; None keeps the policy's setting
    owns_env: bool = False  # whether fastpg created the environment, and must close it
    env_factory: tuple[object, int | None] | None = (
        None  # the id or factory, and the horizon, that create another instance
    )
    heuristic: Callable[..., Any] | None = None  # a function that selects the actions in place of the policy

    @property
    def is_native(self) -> bool:
        return isinstance(self.env, NativeEnv)

    @property
    def is_simulation(self) -> bool:
        return isinstance(self.env, SimulationRunner)

    @property
    def has_variable_candidates(self) -> bool:
        """Whether an observation has any number of candidate rows. `space` and `actions` then describe one row."""
        return self.is_simulation and self.env.simulation.action_space is None

    @property
    def is_vectorized(self) -> bool:
        return not self.is_native and isinstance(self.env, gymnasium.vector.VectorEnv)

    @property
    def episode_limit(self) -> int | None:
        """The horizon, or else the `max_episode_steps` of a Gymnasium environment."""
        return self.horizon if self.horizon is not None or self.is_native else get_declared_step_limit(self.env)

    @property
    def has_horizon(self) -> bool:
        return self.episode_limit is not None

    @property
    def has_terminal_state(self) -> bool:
        """Whether the environment is tabular and has a transition that terminates the episode."""
        env = self.env.base_env if isinstance(self.env, ObservationWrapper) else self.env
        return isinstance(env, TabularMDP) and env.has_terminal_state

    def close(self) -> None:
        if self.owns_env and not self.is_native:
            self.env.close()

    def as_borrowed(self) -> EnvSpec:
        """Return a copy whose `close` leaves the environment open."""
        return self._replace(owns_env=False)


def as_env_spec(
    env: Any,
    horizon: int | None = None,
    masks: bool | None = None,
    policy: object = None,
    key: Array | None = None,
) -> EnvSpec:
    """Convert an environment, a Gymnasium id or a factory to an `EnvSpec`, which the caller must close.

    `horizon` replaces the step limit of a native environment or an id, and is an additional limit on a Gymnasium
    instance. With `masks=None`, the environment's masks apply if `policy` was trained under masks. `key` seeds the
    Generator of a factory that takes one.
    """
    horizon = validation.validate_optional_count("horizon", horizon)
    masks = None if masks is None else validation.validate_flag("masks", masks)
    if isinstance(env, EnvSpec):
        return env
    uses_masks = True if masks is None and requires_masks(policy) else masks
    is_factory = isinstance(env, type) or (callable(env) and not hasattr(env, "unwrapped"))
    if is_factory and takes_generator("env", env):
        env = partial(_call_with_generator, env, key)
    owns_env = is_factory or isinstance(env, str)
    env_factory = (env, horizon) if owns_env else None
    if is_factory:
        env = env()
    if isinstance(env, str):
        env = _create_from_id(env.strip(), horizon, bool(uses_masks))
    if isinstance(env, Simulation):
        return EnvSpec(SimulationRunner(env), *convert_spaces(env), horizon, masks, True, (env, horizon))
    if isinstance(env, NativeEnv):
        env.reject_unsupported_overrides()
        if masks and not env.kernel_backend.has_masks:
            raise ValueError(f"masks=True needs an environment that has an action_mask, and {env!r} has none")
        return EnvSpec(
            env, env.kernel_backend.observation_space, env.kernel_backend.actions, horizon or env.horizon, masks
        )
    try:
        return _from_gymnasium(env, horizon, uses_masks)._replace(owns_env=owns_env, env_factory=env_factory)
    except Exception:
        if owns_env and hasattr(env, "close"):
            env.close()
        raise


def recreate_env_spec(env_spec: EnvSpec) -> EnvSpec:
    """Create another instance of an environment that came from an id or a factory. The caller must close it."""
    assert env_spec.env_factory
    return as_env_spec(*env_spec.env_factory, env_spec.masks)


def describe_problem(env_spec: EnvSpec) -> Problem:
    """Return the properties of the environment from which PPO resolves its settings."""
    is_tabular = env_spec.space.n_states is not None
    return Problem(env_spec.is_native, env_spec.episode_limit, 1 if is_tabular else env_spec.space.vector_size)


def takes_generator(name: str, factory: Callable[..., object]) -> bool:
    """Return whether `factory` has one required parameter, which receives a Generator. Raise TypeError for more."""
    required = [
        parameter.name
        for parameter in inspect.signature(factory).parameters.values()
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    if len(required) > (0 if isinstance(factory, type) else 1):
        raise TypeError(f"{name} needs arguments ({', '.join(required)}); pass a factory function that supplies them")
    return bool(required)


def _call_with_generator(factory: Callable[[np.random.Generator], object], key: Array | None) -> object:
    return factory(np.random.default_rng(key))


def requires_masks(policy: object) -> bool:
    """Return whether `policy` requires a mask with each observation."""
    return (
        isinstance(policy, Policy)
        and policy.observation_encoder.stored_masks is not None
        and not policy.observation_encoder.stored_masks.is_fixed
    )


def adapt_policy(policy: Policy, env_spec: EnvSpec) -> EnvSpec:
    """Give `policy` the environment's encoding and masks, and return `env_spec` under the policy's stored masks."""
    if env_spec.is_simulation:
        _adapt_to_simulation(policy, env_spec)
        return env_spec._replace(masks=False)
    policy.adopt_env_spaces(env_spec.space, env_spec.actions)
    if env_spec.is_native and (names := env_spec.env.observation_names):
        policy.observation_encoder.adopt_names(names)
    masks = policy.observation_encoder.stored_masks
    if env_spec.masks is not None:
        masks = CALLER_PROVIDED_MASKS if env_spec.masks else None
    if env_spec.is_native and env_spec.env.kernel_backend.has_masks:
        masks = env_spec.env.kernel_backend.stored_masks
    elif env_spec.is_native and masks is not None:
        masked_env = env_spec.env.with_stored_masks(masks) if isinstance(env_spec.env, TabularMDP) else None
        if masked_env is None:
            raise ValueError(_NO_MASKS.format(env_spec.env))
        env_spec = env_spec._replace(env=masked_env)
    if masks is not policy.observation_encoder.stored_masks:
        policy.observation_encoder.store_masks(masks)
    return env_spec


def _adapt_to_simulation(policy: Policy, env_spec: EnvSpec) -> None:
    """Give `policy` the simulation's spaces. Masks need no setting, because the simulation passes them to `act`."""
    if not env_spec.has_variable_candidates:
        policy.adopt_env_spaces(env_spec.space, env_spec.actions)
        if "action_mask" in env_spec.space.keys and env_spec.actions.kind != "continuous":
            policy.observation_encoder.store_masks(CALLER_PROVIDED_MASKS)
        return
    feature_count = env_spec.space.shape[1]
    if not isinstance(policy, StateActionSoftmax) or policy.n_features != feature_count:
        raise ValueError(
            f"with action_space=None, policy must be a StateActionSoftmax with {feature_count} features; got {policy!r}"
        )


def _create_from_id(env_id: str, horizon: int | None, masks: bool) -> Any:
    """Create the native implementation of `env_id` if there is one, and otherwise the Gymnasium environment."""
    if (
        env_id in NATIVE_IMPLEMENTATIONS and "gymnasium" not in sys.modules
    ):  # Without Gymnasium, the id cannot have been overridden.
        return NATIVE_IMPLEMENTATIONS[env_id]()
    return ids.create_from_id(env_id, horizon, masks)


def _from_gymnasium(env: object, horizon: int | None, masks: bool | None) -> EnvSpec:
    if isinstance(env, gymnasium.vector.VectorEnv):
        observation_space = env.single_observation_space
        action_space = env.single_action_space
        if horizon is not None:
            raise ValueError(
                f"horizon must be None for a vector environment; got {horizon}. "
                "Set max_episode_steps on its sub-environments instead"
            )
    elif isinstance(env, gymnasium.Env):
        finalize_spaces(env)
        observation_space = env.observation_space
        action_space = env.action_space
    else:
        raise TypeError(f"env must be one of fastpg.envs, a Gymnasium environment, its id or a function; got {env!r}")
    env_spec = EnvSpec(
        env, observations.from_gymnasium(observation_space), actions.from_gymnasium(action_space), horizon, masks
    )
    if masks and env_spec.actions.kind == "continuous":
        raise ValueError(f"masks=True requires discrete or multi-discrete actions; got {action_space}")
    return env_spec
