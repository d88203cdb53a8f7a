"""Creation of the fastest implementation of a Gymnasium id."""

from contextlib import closing
from typing import Any

import gymnasium

from . import registry, toy_text
from .native import NativeEnv
from .table import TabularMDP


def create_from_id(env_id: str, horizon: int | None = None, masks: bool = False) -> NativeEnv | gymnasium.Env[Any, Any]:
    """Create the native implementation or the table of `env_id` if it has one, and otherwise Gymnasium's."""
    if native_env := registry.create_native_implementation(env_id):
        return native_env
    env = registry.make_env(env_id, max_episode_steps=horizon)
    if toy_text.find_conversion_error(env):
        return env
    with closing(env):
        return TabularMDP.from_gymnasium(env, masks=masks)
