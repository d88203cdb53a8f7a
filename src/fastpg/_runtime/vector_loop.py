"""The collector for a Gymnasium vector environment, with one episode slot for each sub-environment."""

import copy
import time
from collections.abc import Generator, Sequence
from functools import cached_property
from typing import Any, TypeGuard

import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import iterate

from .._kernel import core
from .._spaces.actions import Action
from .._utils import validation
from .._utils.validation import Array, BoolArray, IntArray
from ..envs.instance_checks import validate_spaces_unchanged
from ..envs.introspection import get_autoreset_mode
from ..envs.masks import MISSING_MASK_MESSAGE, extract_mask, extract_vector_masks
from ..episodes import Episode
from ..errors import Status
from ..features import Kind
from .env_spec import EnvSpec
from .learners import Learners
from .metric_sinks import Info, MetricSink
from .python_loop import PythonLoop, RecordedStep, prefix_errors, read_elapsed
from .vector_evaluation import VectorEvaluation

type Masks = Array | Sequence[Any] | None  # one for each sub-environment, as the environment provides them


class VectorLoop(PythonLoop):
    """A collector that counts the first `episode_limit` episodes to start.

    Counting the first to finish would favor short episodes.
    """

    start_steps: list[int]

    def __init__(
        self,
        learners: Learners,
        env_spec: EnvSpec,
        statistics: core.Statistics,
        recorded: list[Episode] | None,
        episode_limit: int,
        metrics: MetricSink | None = None,
    ) -> None:
        self._env_count = int(env_spec.env.num_envs)
        super().__init__(learners, env_spec, statistics, recorded, episode_limit, metrics, self._env_count)
        self.start_steps = []
        self.evaluation = VectorEvaluation(self._env_count) if learners.algorithm is None else None
        self._vector_step = 0  # the number of calls of `env.step`
        # The current episode of each sub-environment.
        self._total_rewards = np.zeros(self._env_count)
        self._metric_totals = np.zeros((self._env_count, len(metrics.names) if metrics else 0))
        self._start_vector_steps = [0] * self._env_count
        self._recorded_steps: list[list[RecordedStep]] = [[] for _ in range(self._env_count)]

    def _run_episodes(self) -> Generator[int]:
        env = self._env_spec.env
        env_count = self._env_count
        statistics = self._statistics
        mode = get_autoreset_mode(env)
        observations, info = env.reset(seed=self._seed)
        validate_spaces_unchanged(env, self._env_spec.space, self._env_spec.actions)
        masks = self._read_masks(observations, info)
        elapsed = None  # the duration of each sub-environment's latest step, if `info` has any
        active = list(range(min(env_count, self._episode_limit)))  # the sub-environments whose current episode counts
        unstarted_count = max(self._episode_limit - env_count, 0)
        resetting: list[int] = []  # in next-step mode, the sub-environments whose next step is a reset
        while True:
            remaining_steps = self._step_limit - statistics.steps
            if remaining_steps < len(active):
                started = [i for i in active[remaining_steps:] if self._count_episode_steps(i)]
                if status := self._truncate_episodes(started, observations, masks, elapsed):
                    yield status
                active = active[:remaining_steps]
            indices = None if len(active) == env_count else np.array(active, np.int64)
            try:
                status, actions = self._select_actions(indices, observations, masks, elapsed)
            except TypeError, ValueError:
                with prefix_errors(f"at step {self._vector_step} of the vector environment"):
                    raise
            if status:
                yield status

            previous = [] if self._recorded is None else copy.deepcopy(self._split_observations(observations))
            observations, rewards, terminated, truncated, info = env.step(actions)
            rewards, elapsed = self._record_vector_step(indices, rewards, info)
            if self._recorded is not None:
                for i in active:
                    sample = self._get_sample(i, actions[i] if self._env_spec.actions.is_discrete else None)
                    step = previous[i], _get_mask(masks, i), sample, rewards[i], _get_duration(elapsed, i)
                    self._recorded_steps[i].append(step)
            masks = self._read_masks(observations, info)

            is_done = np.logical_or(terminated, truncated)
            ended = is_done.nonzero()[0].tolist()
            finished = [i for i in ended if i in active]
            for i in finished:
                observation = mask = None
                if not terminated[i]:
                    observation, mask = self._get_final_step(i, mode, observations, masks, info)
                if status := self._end_episode(
                    i, observation, mask, self._recorded_steps[i], _get_duration(elapsed, i)
                ):
                    yield status
                self.start_steps.append(self._compute_start_step(i))
                statistics.record_episode(self._total_rewards[i], self._count_episode_steps(i))
                if self._metrics:
                    self._metrics.kernel.record_episode(self._metric_totals[i], self._count_episode_steps(i))
                active.remove(i)
                if not statistics.remaining_episodes and (statistics.steps < self._step_limit or i != finished[-1]):
                    yield Status.OK
            if statistics.steps >= self._step_limit:
                yield self._truncate_episodes(active, observations, masks, elapsed)

            starting = resetting if mode == AutoresetMode.NEXT_STEP else finished
            for i in starting[:unstarted_count]:
                self._start_episode(i)
                unstarted_count -= 1
                active = sorted([*active, i])
            resetting = finished
            if ended and mode == AutoresetMode.DISABLED:
                observations, masks = self._reset_sub_environments(is_done, masks)
            if statistics.remaining_steps <= 0 or time.perf_counter() > self._deadline:
                is_endless = any(self._count_episode_steps(i) >= self._max_episode_steps for i in active)
                yield Status.ENDLESS if is_endless else Status.OK

    def _start_episode(self, index: int) -> None:
        self._total_rewards[index] = 0
        if self._metrics:
            self._metric_totals[index] = 0
        self._start_vector_steps[index] = self._vector_step
        self._recorded_steps[index] = []

    def _count_episode_steps(self, index: int) -> int:
        return self._vector_step - self._start_vector_steps[index]

    def _compute_start_step(self, index: int) -> int:
        """Return a key that sorts a sub-environment's current episode by start time, and then by `index`."""
        return self._start_vector_steps[index] * self._env_count + index

    def _record_vector_step(self, indices: IntArray | None, rewards: Any, info: Info) -> tuple[Array, Array | None]:
        """Record a step of the sub-environments at `indices`, and return the validated rewards and durations of all."""
        rewards = np.ascontiguousarray(validation.validate_numeric("rewards", rewards, (self._env_count,)), np.float64)
        active_rewards = rewards if indices is None else rewards[indices]
        if self._episode_slots.kernel.reward(indices, active_rewards):
            validation.validate_floats(f"at step {self._vector_step} of the vector environment, rewards", rewards)
        elapsed = _read_durations(info, self._env_count)
        active_durations = _select_durations(elapsed, indices)
        self._statistics.record_steps(active_rewards, active_durations)
        if self._metrics:
            self._record_vector_metrics(indices, info, active_rewards, active_durations)
        if self.evaluation:
            self.evaluation.add_step(indices, active_rewards, active_durations)
        self._total_rewards += rewards
        self._vector_step += 1
        return rewards, elapsed

    def _record_vector_metrics(
        self, indices: IntArray | None, info: Info, rewards: Array, elapsed: Array | None
    ) -> None:
        """Record the metrics of the sub-environments at `indices`, and subtract their penalties from the rewards."""
        assert self._metrics
        is_active = np.zeros(self._env_count, bool)
        is_active[slice(None) if indices is None else indices] = True
        with prefix_errors(f"at step {self._vector_step} of the vector environment"):
            values = self._metrics.read_vector_values(info, is_active)
        self._metric_totals += values
        values = values[is_active]
        self._metrics.kernel.record_steps(values, rewards, elapsed)
        penalties = np.array([self._metrics.kernel.compute_penalty(row) for row in values])
        if penalties.any():
            self._episode_slots.kernel.reward(indices, -penalties)

    def _truncate_episodes(self, indices: list[int], observations: Any, masks: Masks, elapsed: Array | None) -> int:
        """End the episodes that the step limit cuts off. An online learner and an evaluation use them."""
        if self.evaluation:
            for i in indices:
                total_reward = float(self._total_rewards[i])
                length = self._count_episode_steps(i)
                metrics = self._metric_totals[i].tolist()
                self.evaluation.add_truncated_episode(self._compute_start_step(i), total_reward, length, metrics)
        if self._keeps_unfinished:
            for i in indices:
                final = self._split_observations(observations)[i], _get_mask(masks, i)
                if status := self._end_episode(i, *final, self._recorded_steps[i], _get_duration(elapsed, i)):
                    return status
        return Status.OK

    def _reset_sub_environments(self, is_done: BoolArray, masks: Masks) -> tuple[Any, Masks]:
        """Reset the sub-environments flagged in `is_done`, and return the observations and masks of all."""
        observations, info = self._env_spec.env.reset(options={"reset_mask": is_done})
        new_masks = self._read_masks(observations, info)
        if masks is None or new_masks is None:
            return observations, None
        return observations, [new if done else old for old, new, done in zip(masks, new_masks, is_done, strict=True)]

    def _read_masks(self, observations: Any, info: Info) -> Masks:
        if self._mask_finder is None:
            return None
        masks = self._mask_finder.get_vector_masks(observations, info)
        return [None] * self._env_count if masks is None else masks

    def _get_final_step(
        self, index: int, mode: AutoresetMode, observations: Any, masks: Masks, info: Info
    ) -> tuple[Any, Any]:
        """Return the observation and the mask at which a sub-environment's episode was truncated."""
        if mode != AutoresetMode.SAME_STEP:
            return self._split_observations(observations)[index], _get_mask(masks, index)
        observation = info[index]["final_obs"] if isinstance(info, list) else info["final_obs"][index]
        if masks is None:
            return observation, None
        actions = self._env_spec.actions
        if isinstance(info, list):
            return observation, extract_mask(observation, info[index].get("final_info", {}), actions)
        final_masks = extract_vector_masks(None, info.get("final_info", {}), self._env_count, actions)
        return observation, extract_mask(observation, {}, actions) if final_masks is None else final_masks[index]

    def _validate_masks(self, indices: IntArray | None, encoded: Array, masks: Masks) -> Array | None:
        """Return the validated masks of the sub-environments at `indices`, whose observations are `encoded`."""
        if masks is None:
            return self._policy.observation_encoder.get_stored_masks(encoded, "action_mask", acting=True)
        if not isinstance(masks, np.ndarray) or masks.dtype == object:
            masks = list(masks) if indices is None else [masks[i] for i in indices]
            if any(mask is None for mask in masks):
                raise ValueError(MISSING_MASK_MESSAGE)
        elif indices is not None:
            masks = masks[indices]
        return self._policy.action_mapper.validate_masks(
            "mask", masks, (len(encoded), self._policy.observation_encoder.count_actions(encoded))
        )

    @cached_property
    def _idle_action(self) -> Array:
        return self._env_spec.actions.sample_action(None) - self._policy.action_mapper.first_action

    def _select_actions(
        self, indices: IntArray | None, observations: Any, masks: Masks, elapsed: Array | None
    ) -> tuple[int, Action]:
        """Return a status and all actions. Sub-environments outside `indices` get their first allowed action."""
        policy = self._policy
        if (
            indices is None
            or policy.observation_encoder.space is None
            or (masks is None and policy.observation_encoder.stored_masks is not None)
        ):
            all_encoded = self._encode_observations(observations)
            encoded = all_encoded if indices is None else all_encoded.take(indices, 0)
        else:  # An idle sub-environment may hold a terminal observation, which need not be valid.
            rows = self._split_observations(observations)
            active_rows = [rows[i] for i in indices]
            all_encoded = encoded = (
                policy.observation_encoder.encode_batch(active_rows, "observations") if active_rows else np.zeros(0)
            )
        status = int(Status.OK)
        samples = policy.action_mapper.allocate_actions(len(encoded))
        if len(encoded):
            active_masks = self._validate_masks(indices, encoded, masks)
            batch = policy.observation_encoder.to_kernel(encoded, active_masks, _select_durations(elapsed, indices))
            status = self._episode_slots.act(indices, batch, samples)
        if status == Status.BAD_OBSERVATION:
            policy.observation_encoder.encode_batch(
                observations, "observations"
            )  # raises an error that names the invalid value
        if indices is None:
            return status, policy.action_mapper.to_actions(samples)
        if masks is None:
            masks = policy.observation_encoder.get_stored_masks(all_encoded, "action_mask", acting=False)
        actions = np.tile(self._idle_action, (self._env_count, 1))
        if masks is not None:
            for i in np.setdiff1d(np.arange(self._env_count), indices).tolist():
                actions[i] = self._env_spec.actions.sample_action(None, masks[i]) - policy.action_mapper.first_action
        actions[indices] = samples
        return status, policy.action_mapper.to_actions(actions)

    def _encode_observations(self, observations: Any) -> Array:
        """Encode a batch. Arrays in the kernel's format skip validation, because the kernel rejects invalid values."""
        policy = self._policy
        shape = self._env_spec.space.shape
        if policy.observation_encoder.space is not None:
            return policy.observation_encoder.encode_batch(self._split_observations(observations), "observations")
        if policy.kernel_backend.feature_kind == Kind.TABULAR:
            if _is_numeric_array(observations, (self._env_count,)) and observations.dtype == np.int64:
                return observations.copy()  # so that no other thread can change an index after its range check
        elif _is_numeric_array(observations, (self._env_count, *shape)) and shape:
            return np.ascontiguousarray(observations, np.float64)
        return policy.observation_encoder.encode_batch(observations, "observations")

    def _split_observations(self, observations: Any) -> Array | list[Any]:
        """Return a sequence with the observation of each sub-environment."""
        if isinstance(observations, np.ndarray):
            return observations
        return list(iterate(self._env_spec.env.observation_space, observations))


def _read_durations(info: Info, env_count: int) -> Array | None:
    """Return the elapsed time of each sub-environment's step, or None if `info` has none."""
    if isinstance(info, list):
        return np.array([read_elapsed(env_info.get("final_info", env_info)) for env_info in info])
    durations = None
    for source in info, info.get("final_info"):  # In same-step mode, final_info covers the ended episodes.
        if isinstance(source, dict) and "elapsed" in source:
            durations = np.where(source.get("_elapsed", True), source["elapsed"], 1 if durations is None else durations)
    if durations is None:
        return None
    durations = validation.validate_floats("info['elapsed']", durations, (env_count,))
    validation.reject_where("info['elapsed']", durations, durations < 0, "be at least 0")
    return durations


def _select_durations(elapsed: Array | None, indices: IntArray | None) -> Array | None:
    return elapsed if indices is None or elapsed is None else elapsed[indices]


def _get_duration(elapsed: Array | None, index: int) -> float:
    return 1.0 if elapsed is None else float(elapsed[index])


def _get_mask(masks: Masks, index: int) -> Any:
    return None if masks is None else masks[index]


def _is_numeric_array(value: object, shape: tuple[int, ...]) -> TypeGuard[Array]:
    return type(value) is np.ndarray and value.shape == shape and value.dtype.kind in "biuf"
