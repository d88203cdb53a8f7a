"""Fingerprints of environments, by which interrupted work recognizes its environment when it resumes."""

import hashlib
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from .._spaces import actions
from .._utils.fingerprint import ContentHasher, combine_digests, get_package_name
from .introspection import GymnasiumEnv, get_defining_attributes, list_layers
from .masks import MaskFinder
from .native import NativeEnv
from .simulation import SimulationRunner
from .simulation_probe import compute_simulation_digest
from .to_gymnasium import AsGymnasium

_PROBE_STEP_COUNT = 100


def get_hashed_attributes(value: object) -> Mapping[str, object] | None:
    """Return the attributes to hash for an environment or a space, or None for any other object."""
    if isinstance(value, SimulationRunner):
        return vars(value.simulation)
    if isinstance(value, NativeEnv):
        return {"dynamics": value.kernel_backend.compute_content_digest(), "horizon": value.horizon}
    return {"native": value.native} if isinstance(value, AsGymnasium) else get_defining_attributes(value)


def compute_attribute_digests(env: GymnasiumEnv) -> dict[str, str]:
    """Hash each attribute of `env`, and each function and global that its code uses."""
    return ContentHasher(
        {"env": env}, get_hashed_attributes, user_packages=map(get_package_name, list_layers(env))
    ).get_digests()


def compute_state_digest(env: GymnasiumEnv) -> str | None:
    """Hash all the data in `env`, or return None if Python cannot read some of it."""
    hasher = ContentHasher({"env": env}, get_hashed_attributes, follows_code=False)
    return None if hasher.opaque_objects else combine_digests(hasher.get_digests())


def compute_trajectory_digest(env: Any, has_masks: bool) -> str:
    """Hash the trajectory of a single or vector environment for a fixed seed and fixed random actions."""
    if isinstance(env, SimulationRunner):
        return compute_simulation_digest(env.simulation)
    is_vector = isinstance(env, gymnasium.vector.VectorEnv)
    space = actions.from_gymnasium(env.single_action_space if is_vector else env.action_space)
    rng = np.random.default_rng(0)
    checksum = hashlib.sha256()
    mask_finder = MaskFinder(env) if has_masks else None
    observation, info = env.reset(seed=0)
    initial_observation = observation  # None except in the first step of an episode
    for _ in range(_PROBE_STEP_COUNT):
        masks = None
        if mask_finder:
            masks = (
                mask_finder.get_vector_masks(observation, info)
                if is_vector
                else [mask_finder.get_mask(observation, info)]
            )
        if masks is None:
            masks = [None] * (env.num_envs if is_vector else 1)
        flat_actions = np.array([space.sample_action(rng, mask) for mask in masks])
        action = space.to_actions(flat_actions if is_vector else flat_actions[0])
        if space.is_discrete and not is_vector:
            action = int(action)
        *outcome, info = env.step(action)
        checksum.update(
            combine_digests(
                ContentHasher({"step": (initial_observation, outcome)}, follows_code=False).get_digests()
            ).encode()
        )
        observation, _, terminated, truncated = outcome
        initial_observation = None
        if np.any(terminated) or np.any(truncated):
            observation, info = env.reset()
            initial_observation = observation
    return checksum.hexdigest()[:32]
