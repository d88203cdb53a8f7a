"""Lookups in Gymnasium's registry, and its transfer to worker processes."""

import os
import pickle
import platform
from collections.abc import Mapping
from functools import partial
from typing import Any, NoReturn

import gymnasium
from gymnasium.envs.registration import EnvSpec

from .._utils.fingerprint import compute_digest
from .._utils.pickling import serialize
from .classic import NATIVE_IMPLEMENTATIONS, BuiltIn

_CLASSIC_CONTROL = "gymnasium.envs.classic_control"
_ORIGINAL_ENTRY_POINTS = {
    "CartPole-v1": "cartpole:CartPoleEnv",
    "MountainCar-v0": "mountain_car:MountainCarEnv",
    "Acrobot-v1": "acrobot:AcrobotEnv",
    "Pendulum-v1": "pendulum:PendulumEnv",
    "MountainCarContinuous-v0": "continuous_mountain_car:Continuous_MountainCarEnv",
}


def make_env(env_id: str, **options: Any) -> gymnasium.Env[Any, Any]:
    try:
        return gymnasium.make(env_id, **options)
    except (gymnasium.error.Error, ModuleNotFoundError) as error:
        raise ValueError(f"env {env_id!r} cannot be made: {error}") from None


def create_native_implementation(env_id: str) -> BuiltIn | None:
    """Create the native implementation of `env_id` with the registered time limit.

    Return None if there is none, or if the id has been registered again with other dynamics.
    """
    spec = gymnasium.registry.get(env_id)
    native_class = NATIVE_IMPLEMENTATIONS.get(env_id)
    if spec is None or native_class is None or spec.kwargs or spec.additional_wrappers:
        return None
    is_original = spec.entry_point == f"{_CLASSIC_CONTROL}.{_ORIGINAL_ENTRY_POINTS[env_id]}"
    return native_class(spec.max_episode_steps) if is_original else None


def export_registry() -> tuple[tuple[str, int], dict[str, bytes | str]]:
    """Pickle each registration for another process. One that cannot be pickled is represented by its digest."""
    specs: dict[str, bytes | str] = {}
    for env_id, spec in list(gymnasium.registry.items()):
        try:
            specs[env_id] = serialize(spec)
        except Exception:
            specs[env_id] = compute_digest(spec)
    return _get_process_identity(), specs


def import_registry(origin: tuple[str, int], specs: Mapping[str, bytes | str]) -> None:
    """Install the result of `export_registry`. An id that cannot be reproduced raises an error when it is made."""
    if origin == _get_process_identity():
        return
    for env_id, spec in specs.items():
        try:
            if isinstance(spec, bytes):
                gymnasium.registry[env_id] = pickle.loads(spec)
            elif compute_digest(gymnasium.registry.get(env_id)) != spec:
                raise pickle.PicklingError("its entry point or kwargs cannot be pickled")
        except Exception as error:
            gymnasium.registry[env_id] = EnvSpec(env_id, partial(_reject_id, env_id, str(error)))


def _reject_id(env_id: str, reason: str, /, **options: object) -> NoReturn:
    raise ValueError(f"the registration of env {env_id!r} cannot be sent to a worker process: {reason}")


def _get_process_identity() -> tuple[str, int]:
    return platform.node(), os.getpid()
