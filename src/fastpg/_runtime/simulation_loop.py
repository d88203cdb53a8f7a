"""The collector for a `Simulation`, whose code calls the collector's agent instead of being stepped."""

import copy
from collections.abc import Callable, Generator, Mapping, Sequence
from functools import lru_cache
from math import inf
from time import perf_counter
from typing import Any

import numpy as np

from .._spaces.actions import MaskLike, create_discrete_actions
from .._spaces.observations import Observation
from .._utils import validation
from .._utils.validation import Array
from ..envs.simulation import SimulationExit, SimulationRunner
from ..errors import StateError, Status
from .heuristics import PythonHeuristic
from .interfaces import RngState
from .python_loop import PythonLoop, RecordedStep

# A simulation is rejected after this many consecutive episodes without a decision, or this long before its first one.
_MAX_EMPTY_EPISODES = 10_000
_FIRST_DECISION_TIMEOUT = 2.0  # seconds
_UNIT_TIME = 1.0  # the default `elapsed`, which needs no validation
# `act` reads the clock about this often, and at least once in this many steps.
_CLOCK_INTERVAL = 0.001  # seconds
_MAX_CLOCK_STEPS = 64

_get_candidate_actions = lru_cache(256)(create_discrete_actions)


class SimulationAgent:
    """The `agent` argument of `simulate`, which has only the methods that a simulation may call."""

    __slots__ = "act", "end", "reward"

    def __init__(self, loop: SimulationLoop) -> None:
        self.act: Callable[..., Any] = loop.act
        self.reward: Callable[..., None] = loop.reward
        self.end: Callable[..., None] = loop.end

    def detach(self) -> None:
        """Disconnect from the loop. The `finally` blocks of an episode's abandoned generators may run much later."""
        self.act = _reject_late_decision
        self.reward = self.end = _ignore_late_call


def _reject_late_decision(*arguments: object, **options: object) -> None:
    raise StateError("act() was called on the agent of an episode that has ended")


def _ignore_late_call(*arguments: object, **options: object) -> None:
    """Do nothing."""


class SimulationLoop(PythonLoop):
    """A collector that calls `simulate` once per episode, in a coroutine that pauses inside `act`.

    A step is complete at the next call of `act` or at the end of the episode, since only then is its reward known.
    """

    # `act` and `reward` read these. Slots are faster than the large dictionary of the other attributes.
    __slots__ = (
        "_add_reward",
        "_first_action",
        "_is_step_open",
        "_length",
        "_needs_general_path",
        "_next_check",
        "_record_step",
        "_reward",
        "_select_action",
        "_total_reward",
    )

    is_pausable = True
    _episode_index = 0  # selects the generator of the next episode
    _is_step_open: bool  # whether an action has been selected whose step is not complete
    _reward: float  # of the open step
    _step_metrics: Array  # of the open step
    _length: int  # the number of complete steps in the episode
    _ending: tuple[Observation, MaskLike, float] | None  # the arguments of `end`, if a step was open
    _next_check: int  # the length at which `act` next checks the clock and `_max_length`
    _max_length: int  # the length at which `act` truncates the episode

    def restore_environment(self, rng_state: RngState) -> None:
        self._episode_index = validation.validate_count("episode_index", rng_state["episode_index"], 0)
        self._run_to_first_pause()

    def close(self) -> None:
        super().close()
        self._env_spec.env.close()

    def act(self, observation: Observation, mask: MaskLike = None, elapsed: float = _UNIT_TIME) -> Any:
        """Complete the previous step, and return the action for `observation`."""
        if elapsed is not _UNIT_TIME and not (type(elapsed) is float and 0 <= elapsed < inf):
            elapsed = validation.validate_number("elapsed", elapsed, 0)
        reward = self._reward
        if self._is_step_open:
            self._reward = 0.0
            self._total_reward += reward
            self._length = length = self._length + 1
            if reward:
                self._add_reward(reward)
            if self._record_step(reward, elapsed) or length >= self._next_check:
                self._handle_step_boundary(observation, mask, reward, elapsed)
        else:
            self._begin_first_step()
        if self._needs_general_path:
            return self._act_generally(observation, mask, reward, elapsed)
        action = self._select_action(observation, mask, elapsed)
        if type(action) is not int:
            return self._to_env_action(action)
        if action < 0:
            return self._convert_action(self._retry_until_selected(observation, mask, action, elapsed))
        return action + self._first_action

    def reward(self, reward: float, metrics: Mapping[str, float] | None = None) -> None:
        """Add `reward` and `metrics` to the current step. Those before the first decision belong to the first step."""
        if type(reward) is not float or reward - reward:  # The difference is NaN unless `reward` is finite.
            reward = validation.validate_number("reward", reward)
        self._reward += reward
        if metrics is not None:
            if not isinstance(metrics, Mapping):
                raise TypeError(f"metrics must be a dict of numbers, such as {{'cycles': 0.5}}; got {metrics!r:.80}")
            if self._metrics:
                self._step_metrics += self._metrics.read_values(metrics, "metrics")

    def _record_step_with_metrics(self, reward: float, elapsed: float) -> bool:
        self._record_metrics(self._step_metrics, reward, elapsed)
        self._step_metrics = np.zeros(len(self._step_metrics))
        return self._statistics.record_step(reward, elapsed)

    def end(self, final_observation: Observation = None, *, elapsed: float = 1.0, mask: MaskLike = None) -> None:
        """End the episode. It is truncated if there is a `final_observation`, and otherwise it terminates."""
        elapsed = validation.validate_number("elapsed", elapsed, 0)
        if self._is_step_open:  # The step is completed when `simulate` returns, so later rewards still count.
            self._ending = *copy.deepcopy((final_observation, mask)), elapsed
            self._is_step_open = False
        self._has_ended = True

    def _run_episodes(self) -> Generator[int]:
        env_spec = self._env_spec
        policy = self._policy
        self._select_action = self._episode_slots.kernel.act_single
        self._add_reward = self._episode_slots.kernel.reward_single
        self._record_step: Callable[[float, float], bool] = (
            self._record_step_with_metrics if self._metrics else self._statistics.record_step
        )
        self._to_env_action: Any = policy.action_mapper.space and policy.action_mapper.space.to_actions
        self._first_action = policy.action_mapper.first_action
        self._heuristic = None
        if env_spec.heuristic:
            self._heuristic = PythonHeuristic(env_spec.heuristic, env_spec.actions, True, self._call_stream)
        needs_encoding = policy.observation_encoder.space is not None
        self._clock_time = perf_counter()
        self._clock_steps = 1
        self._needs_general_path = self._has_custom_actions or self._recorded is not None or needs_encoding
        self._runner: SimulationRunner = env_spec.env
        self._runner.start_coroutine(self._simulate_episodes)
        while True:
            yield self._runner.resume()

    def _simulate_episodes(self) -> None:
        """Run episodes in the coroutine, until the runner is closed."""
        statistics = self._statistics
        timeout = perf_counter() + _FIRST_DECISION_TIMEOUT
        empty_count = 0
        has_acted = False
        while True:
            if self.is_pause_requested:
                self.rng_state = {"episode_index": self._episode_index}
                self._yield_status(Status.OK)
                self.rng_state = None
            self._simulate_episode()
            has_acted = has_acted or self._length > 0
            empty_count = 0 if self._length else empty_count + 1
            is_call_over = statistics.episodes >= self._episode_limit
            if empty_count == _MAX_EMPTY_EPISODES or (not has_acted and (is_call_over or perf_counter() > timeout)):
                raise ValueError(
                    f"simulate never called agent.act in {empty_count:,} episodes; it must run the model to the end "
                    "of an episode before it returns, for example with SimPy's env.run()"
                )
            if not (statistics.remaining_steps and statistics.remaining_episodes) or perf_counter() > self._deadline:
                self._yield_status(Status.OK)

    def _simulate_episode(self) -> None:
        self._reward = self._total_reward = 0.0
        if self._metrics:
            self._step_metrics = np.zeros(len(self._metrics.names))
        self._length = 0
        self._max_length = self._env_spec.horizon or self._max_episode_steps
        self._next_check = 1
        self._ending = None
        self._is_step_open = self._has_ended = self._is_exiting = False
        self._steps: list[RecordedStep] = []
        self._decision: tuple[Any, Any, Any] | None = None  # the observation, mask and action of the open step
        rng = self._create_episode_rng()
        self._episode_index += 1
        episode = self._statistics.episodes
        agent = SimulationAgent(self)
        try:
            self._runner.simulation.simulate(agent, rng)
        except SimulationExit:
            pass
        except Exception as error:
            error.add_note(f"Raised in simulate, at step {self._length} of episode {episode}.")
            raise
        finally:
            agent.detach()
        if self._runner.is_closing():
            raise SimulationExit
        self.end()
        if self._ending:
            self._complete_last_step(*self._ending)
        elif not self._length:
            self._handle_empty_episode()

    def _complete_last_step(self, final_observation: Observation, mask: MaskLike, elapsed: float) -> None:
        self._total_reward += self._reward
        self._length += 1
        self._add_reward(self._reward)
        self._record_step(self._reward, elapsed)
        self._finish_episode(final_observation, mask, self._reward, elapsed, is_finished=True)

    def _handle_empty_episode(self) -> None:
        """Count an episode without decisions in an evaluation. Training has no step to learn from, and skips it."""
        if self._learners.algorithm is None:
            self._statistics.record_episode(self._reward, 0)
            if self._metrics:
                self._metrics.record_empty_episode(self._step_metrics)

    def _create_episode_rng(self) -> np.random.Generator:
        return np.random.default_rng([self._seed or 0, self._episode_index])

    def _yield_status(self, status: int) -> None:
        try:
            self._runner.pause(status)
        except SimulationExit:
            self._is_step_open = False
            self._is_exiting = True
            raise

    def _begin_first_step(self) -> None:
        if self._is_exiting:  # SimPy, for one, runs other pending events before it propagates an exception.
            raise SimulationExit
        if self._has_ended:
            raise StateError("act() was called after end(); simulate must run only one episode")
        self._is_step_open = True
        self._add_reward(0.0)  # opens the kernel's episode, even if the kernel selects no action

    def _handle_step_boundary(self, observation: Observation, mask: MaskLike, reward: float, elapsed: float) -> None:
        """Truncate the episode at `observation` if it has reached a limit, and otherwise check the clock."""
        is_call_over = self._statistics.steps >= self._step_limit
        if not is_call_over and self._length != self._max_length:
            self._check_clock()
            return
        is_finished = self._length == self._env_spec.horizon
        if not is_finished and not is_call_over and self._length == self._max_episode_steps:
            self._yield_status(Status.ENDLESS)
        self._finish_episode(observation, mask, reward, elapsed, is_finished=is_finished)
        self._is_exiting = True
        raise SimulationExit

    def _check_clock(self) -> None:
        """End the chunk if it has reached its deadline or a pause, and schedule the next check."""
        now = perf_counter()
        is_early = now - self._clock_time < _CLOCK_INTERVAL
        self._clock_steps = min(2 * self._clock_steps, _MAX_CLOCK_STEPS) if is_early else 1
        self._clock_time = now
        self._next_check = min(self._length + self._clock_steps, self._max_length)
        if now > self._deadline or self._statistics.remaining_steps <= 0:
            self._yield_status(Status.OK)

    def _convert_action(self, action: Any) -> Any:
        return self._to_env_action(action) if self._to_env_action else action + self._first_action

    def _finish_episode(
        self, final_observation: Observation, mask: MaskLike, reward: float, elapsed: float, *, is_finished: bool
    ) -> None:
        self._is_step_open = False
        self._record_decision(reward, elapsed)
        must_end = is_finished or self._keeps_unfinished
        if must_end and (status := self._end_episode(0, final_observation, mask, self._steps, elapsed)):
            self._yield_status(status)
        self._count_episode(self._total_reward, self._length, is_finished)

    def _retry_until_selected(self, observation: Observation, mask: MaskLike, action: Any, elapsed: float) -> Any:
        """Return the action, after the kernel's fast call has returned the error status `action`."""
        buffer = self._learners.buffer
        while type(action) is int and action < 0:
            status, action = self._retry_action(observation, mask, action, self._length, elapsed, "mask")
            if status:  # After ROLLOUT_FULL, a lane is resumed with an empty buffer.
                self._yield_status(status)
                action = status
            if buffer and (restarts := buffer.pop_restarts()) is not None and restarts.any():
                self._max_length = self._next_check = self._length + 1
        return action

    def _act_generally(self, observation: Observation, mask: MaskLike, reward: float, elapsed: float) -> Any:
        """Select an action with support for heuristics, recording, and observations that need encoding."""
        self._record_decision(reward, elapsed)
        if mask is None and "action_mask" in self._env_spec.space.keys:
            mask = observation["action_mask"]
        mask = None if mask is None else self._policy.action_mapper.flatten_mask(mask)
        if self._has_custom_actions:
            action, sample = self._select_custom_action(observation, mask)
        else:
            action = self._select_action(self._policy.encode(observation), mask, elapsed)
            action = self._convert_action(self._retry_until_selected(observation, mask, action, elapsed))
            sample = None if self._recorded is None else self._get_sample(0, action)
        if self._recorded is not None:
            self._decision = *copy.deepcopy((observation, mask)), sample
        return action

    @property
    def _has_custom_actions(self) -> bool:
        """Whether `_select_custom_action` selects the actions, instead of the policy."""
        return self._heuristic is not None

    def _select_custom_action(self, observation: Observation, mask: MaskLike) -> tuple[Any, Any]:
        """Return the heuristic's action, as an element of the action space and in the policy's units."""
        assert self._heuristic
        if self._env_spec.has_variable_candidates:
            self._heuristic.set_actions(_get_candidate_actions(len(observation)))
        return self._heuristic(observation, mask)

    def _record_decision(self, reward: float, elapsed: float) -> None:
        if self._decision:
            self._steps.append((*self._decision, reward, elapsed))
            self._decision = None

    def _stack_observations(self, observations: Sequence[Observation]) -> list[Observation] | Array:
        if self._env_spec.has_variable_candidates:
            return [np.array(observation, float) for observation in observations]
        return super()._stack_observations(observations)

    def _stack_masks(
        self, masks: Sequence[MaskLike], observations: Sequence[Observation]
    ) -> list[Array] | Array | None:
        """Allow every action in a step that has no mask, unless no step has one."""
        if all(mask is None for mask in masks):
            return None
        is_ragged = self._env_spec.has_variable_candidates
        counts = map(len, observations) if is_ragged else [self._env_spec.actions.output_count] * len(masks)
        rows = [
            np.ones(count, bool) if mask is None else np.array(mask, bool)
            for mask, count in zip(masks, counts, strict=True)
        ]
        return rows if is_ragged else np.array(rows)
