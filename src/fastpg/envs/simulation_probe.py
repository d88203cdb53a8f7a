"""Short trials of a simulation under random actions, whose digests identify its behavior."""

import itertools
from collections.abc import Generator
from contextlib import closing
from typing import Any

import numpy as np

from .._spaces.actions import MaskLike, create_discrete_actions
from .._spaces.masks import flatten_mask
from .._utils.fingerprint import compute_digest
from .simulation import Simulation, SimulationExit, SimulationRunner, convert_spaces

PROBE_STEP_COUNT = 500


class _RandomAgent:
    """An agent that acts at random, and pauses at each decision with a digest of what it has received."""

    def __init__(self, runner: SimulationRunner) -> None:
        simulation = runner.simulation
        observation_space, action_space = convert_spaces(simulation)
        self._space = None if simulation.action_space is None else action_space
        self._runner = runner
        self._rng = np.random.default_rng(0)
        self._total_reward = 0.0
        self._has_mask_key = "action_mask" in observation_space.keys

    def act(self, observation: Any, mask: MaskLike = None, elapsed: float = 1.0) -> Any:
        if self._runner.is_closing():
            raise SimulationExit
        self._report_values(observation, elapsed)
        if mask is None and self._has_mask_key:
            mask = observation["action_mask"]
        space = self._space or create_discrete_actions(len(observation))
        action = space.to_actions(
            space.sample_action(self._rng, flatten_mask(mask, space) if space.mask_size else None)
        )
        return int(action) if space.is_discrete else action

    def reward(self, reward: float, metrics: object = None) -> None:
        self._total_reward += float(reward)

    def end(self, final_observation: object = None, **options: object) -> None:
        self._report_values(final_observation, options)

    def _report_values(self, *values: object) -> None:
        if not self._runner.is_closing():
            self._runner.pause(compute_digest((values, self._total_reward)))


def trace_episode(simulation: Simulation, seed: int) -> Generator[str]:
    """Run one episode, and yield a digest at each of its first decisions and at its end."""
    runner = SimulationRunner(simulation)

    def run_episode() -> None:
        agent = _RandomAgent(runner)
        simulation.simulate(agent, np.random.default_rng(seed))
        agent.end()

    runner.start_coroutine(run_episode)
    with closing(runner):
        yield from itertools.islice(iter(runner.resume, None), PROBE_STEP_COUNT)


def compute_simulation_digest(simulation: Simulation) -> str:
    """Hash the first decisions of an episode with a fixed seed and fixed random actions."""
    return compute_digest(list(trace_episode(simulation, 0)))


def is_reproducible(simulation: Simulation) -> bool:
    """Return whether the seed and the actions determine the first decisions of an episode."""
    return compute_simulation_digest(simulation) == compute_simulation_digest(simulation)
