"""The collector for a single Gymnasium environment, which Python steps through all of its wrappers."""

import copy
import time
from collections.abc import Generator
from typing import Any

import numpy as np
lazy import gymnasium

from .._utils import validation
from ..envs.instance_checks import validate_spaces_unchanged
from ..envs.masks import MISSING_MASK_MESSAGE
from ..errors import Status
from .heuristics import PythonHeuristic
from .interfaces import RngState
from .python_loop import PythonLoop, RecordedStep, prefix_errors, read_elapsed

_SCALAR_TYPES = {float, int, np.float64}  # of a reward that the kernel reads without conversion


def _reseed_generator(env: gymnasium.Env[Any, Any], seed: list[int]) -> None:
    """Reseed an environment's generator without a seeded reset, which could also rewind its data."""
    generator = env.unwrapped.np_random
    if isinstance(generator, np.random.Generator):
        env.unwrapped.np_random = np.random.default_rng(seed)
    elif isinstance(generator, np.random.RandomState):
        generator.seed(seed)


class GymnasiumLoop(PythonLoop):
    """A collector that runs one episode at a time. On request, it pauses after each reset."""

    is_pausable = True
    _validated_action_space: object = None

    def restore_environment(self, rng_state: RngState) -> None:
        env = self._env_spec.env
        env.reset(seed=self._seed)
        env.np_random.bit_generator.state = rng_state
        self._seed = None
        self._run_to_first_pause()

    def _reset_environment(self, is_first: bool) -> Generator[int, None, tuple[Any, Any]]:
        """Start an episode, pause there if requested, and return the observation and the info."""
        env_spec = self._env_spec
        env = env_spec.env
        seed = self._seed if is_first else None
        if seed is None and self._learners.algorithm is None:  # Evaluated policies get common random numbers.
            _reseed_generator(env, [self._seed or 0, self._statistics.episodes])
        pauses = self.is_pause_requested and seed is None and isinstance(env.np_random, np.random.Generator)
        rng_state = env.np_random.bit_generator.state if pauses else None
        observation, info = env.reset(seed=seed)
        if env.action_space is not self._validated_action_space:
            validate_spaces_unchanged(env, env_spec.space, env_spec.actions)
            self._validated_action_space = env.action_space
        if rng_state:
            self.rng_state = rng_state
            yield Status.OK
            self.rng_state = None
        return observation, info

    def _run_episodes(self) -> Generator[int]:
        # The step loop is one function that reads only local variables, for speed.
        env_spec = self._env_spec
        policy = self._policy
        statistics = self._statistics
        buffer = self._learners.buffer
        mask_finder = self._mask_finder
        metrics = self._metrics
        select_action = self._episode_slots.kernel.act_single
        add_reward = self._episode_slots.kernel.reward_single
        step_env = env_spec.env.step
        record_step = statistics.record_step
        get_time = time.perf_counter
        encode = policy.encode if policy.observation_encoder.space else None
        to_env_action = policy.action_mapper.space and policy.action_mapper.space.to_actions
        first_action = policy.action_mapper.first_action
        is_recording = self._recorded is not None
        heuristic = None
        if env_spec.heuristic:
            heuristic = PythonHeuristic(env_spec.heuristic, env_spec.actions, bool(mask_finder), self._call_stream)
        mask = None
        is_first = True
        while True:
            observation, info = yield from self._reset_environment(is_first)
            is_first = False
            total_reward = 0.0
            length = 0
            max_length = env_spec.horizon or self._max_episode_steps
            steps: list[RecordedStep] = []
            elapsed = 1.0
            while True:
                if mask_finder and (mask := mask_finder.get_mask(observation, info)) is None:
                    raise ValueError(MISSING_MASK_MESSAGE)
                if heuristic:
                    with prefix_errors(f"at step {length} of episode {statistics.episodes}"):
                        action, sample = heuristic(observation, mask)
                else:
                    try:
                        action = select_action(encode(observation) if encode else observation, mask, elapsed)
                    except TypeError, ValueError:
                        action = int(Status.BAD_OBSERVATION)
                    while type(action) is int and action < 0:
                        status, action = self._retry_action(observation, mask, action, length, elapsed)
                        if status:  # After ROLLOUT_FULL, a lane is resumed with an empty buffer.
                            yield status
                            action = status
                        if buffer and (restarts := buffer.pop_restarts()) is not None and restarts.any():
                            max_length = length + 1
                    action = to_env_action(action) if to_env_action else action + first_action
                    sample = self._get_sample(0, action) if is_recording else None
                decision = (*copy.deepcopy((observation, mask)), sample) if is_recording else None
                observation, reward, terminated, truncated, info = step_env(action)
                if type(reward) not in _SCALAR_TYPES or add_reward(reward):
                    reward = validation.validate_number(
                        f"the reward at step {length} of episode {statistics.episodes}", reward
                    )
                    add_reward(reward)
                elapsed = read_elapsed(info) if info else 1.0
                if metrics:
                    self._record_metrics(metrics.read_values(info or {}), reward, elapsed)
                if decision:
                    steps.append((*decision, float(reward), elapsed))
                total_reward += reward
                length += 1
                is_at_limit = record_step(reward, elapsed)
                is_call_over = is_at_limit and statistics.steps >= self._step_limit
                if is_call_over or terminated or truncated or length == max_length:
                    break
                if is_at_limit or get_time() > self._deadline:
                    yield Status.OK
            is_finished = terminated or truncated or length == env_spec.horizon
            if not is_finished and not is_call_over and length == self._max_episode_steps:
                yield Status.ENDLESS
            final_observation = None if terminated else observation
            mask = mask_finder.get_mask(final_observation, info) if mask_finder and not terminated else None
            must_end = is_finished or self._keeps_unfinished
            if must_end and (status := self._end_episode(0, final_observation, mask, steps, elapsed)):
                yield status
            self._count_episode(total_reward, length, is_finished)
            if is_at_limit or not statistics.remaining_episodes or get_time() > self._deadline:
                yield Status.OK
