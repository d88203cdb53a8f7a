"""The base class of the collectors that run Gymnasium environments and simulations in Python."""

import copy
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from .._kernel import core
from .._spaces.actions import MaskLike
from .._spaces.observations import Observation
from .._utils import validation
from .._utils.validation import NO_LIMIT, Array, FloatArray
from ..envs.masks import MaskFinder
from ..episodes import Episode
from ..errors import Status
from .env_spec import EnvSpec
from .episode_slots import EpisodeSlots
from .interfaces import Collector
from .learners import Learners
from .metric_sinks import MetricSink
from .streams import create_streams

_MAX_EPISODE_STEPS = core.max_episode_steps
_MAX_LIMIT_DIVISOR = 10  # Concurrent episodes share `_MAX_EPISODE_STEPS`, but each gets at least a tenth.
_SEED_SHIFT = np.uint64(33)  # leaves a seed of 31 bits

type RecordedStep = tuple[Any, Any, Any, float, float]  # observation, mask, action, reward and elapsed time


@contextmanager
def prefix_errors(location: str) -> Iterator[None]:
    """Prepend `location` to the message of a TypeError or ValueError about a value from the environment."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise type(error)(f"{location}, {error}") from None


def read_elapsed(info: Mapping[str, Any] | None) -> float:
    """Return the duration of a step, which is `info["elapsed"]` or by default 1."""
    return validation.validate_number("info['elapsed']", info["elapsed"], 0) if info and "elapsed" in info else 1.0


class PythonLoop(Collector):
    """A collector whose loop is a Python generator.

    Each call starts new episodes. Only an online learner learns from an episode that the step limit truncates.
    """

    def __init__(
        self,
        learners: Learners,
        env_spec: EnvSpec,
        statistics: core.Statistics,
        recorded: list[Episode] | None,
        episode_limit: int,
        metrics: MetricSink | None = None,
        slot_count: int = 1,
    ) -> None:
        self._metrics = metrics
        self._learners = learners
        self._policy = learners.policy
        self._env_spec = env_spec
        self._statistics = statistics
        self._recorded = recorded
        self._episode_limit = episode_limit
        self._step_limit = (
            statistics.steps + statistics.remaining_steps
        )  # A lower limit in `statistics` is only a pause.
        self._call_stream = learners.create_call_stream()
        self._seed: int | None = int(self._call_stream[0] >> _SEED_SHIFT)
        self._keeps_unfinished = learners.is_online or learners.algorithm is None

        # An episode that reaches this length is reported as never ending. The environment's `max_episode_steps` can
        # only raise it, because the environment may not enforce that limit.
        env_limit = env_spec.episode_limit
        self._max_episode_steps = max(_MAX_EPISODE_STEPS // min(slot_count, _MAX_LIMIT_DIVISOR), (env_limit or 0) + 1)
        if self._keeps_unfinished and statistics.remaining_steps < NO_LIMIT:
            self._max_episode_steps = NO_LIMIT

        slot_streams = create_streams(self._call_stream[:3], range(slot_count))
        self._episode_slots = EpisodeSlots(
            learners, slot_streams, max_episode_steps=env_limit and max(env_limit, _MAX_EPISODE_STEPS)
        )
        self._episode_slots.kernel.attach_statistics(statistics)
        self._mask_finder = MaskFinder(env_spec.env) if env_spec.masks else None
        self._deadline = 0.0
        self._generator = self._run_episodes()

    def run_chunk(self, seconds: float, stop_flag: Array | None = None) -> int:
        self._deadline = time.perf_counter() + seconds
        return next(self._generator)

    def close(self) -> None:
        self._generator.close()

    def get_episode_state(self) -> dict[str, Any]:
        return {"actors": self._episode_slots.get_state()}

    def restore_episode_state(self, saved: Mapping[str, Any]) -> None:
        self._episode_slots.restore_state(saved["actors"])

    def _run_to_first_pause(self) -> None:
        """Advance a new loop to the start of its first episode, where a saved state can be restored."""
        self.is_pause_requested = True
        self.run_chunk(0)
        self.is_pause_requested = False

    def _run_episodes(self) -> Generator[int]:
        """Yield a status at each pause. The generator is not resumed after an error or the end of the budget."""
        raise NotImplementedError

    def _end_episode(
        self, slot_index: int, final_observation: Any, mask: Any, steps: list[RecordedStep], elapsed: float
    ) -> int:
        """End and record the episode in a slot, and return a status.

        `final_observation` is None unless the episode was truncated. Its `mask` may allow no action.
        """
        policy = self._policy
        final_batch = final_masks = None
        if final_observation is not None:
            with prefix_errors(f"at the end of episode {self._statistics.episodes}"):
                encoded = np.asarray(policy.encode(final_observation, "observation"))[None]
                # Only a critic of candidates reads the final mask.
                if policy.action_mapper.space is None and np.any(mask):
                    encoded, final_masks = policy.observation_encoder.encode_step(
                        final_observation, mask, "observation", "action_mask"
                    )
            final_batch = policy.observation_encoder.to_kernel(encoded, final_masks)
        status = self._episode_slots.end(np.array([slot_index]) if slot_index else None, 1, final_batch, elapsed)
        if self._recorded is not None and status == Status.OK:
            final_mask = None if final_masks is None or not self._env_spec.masks else final_masks[0].copy()
            self._recorded.append(self._build_episode(steps, final_observation, final_mask))
        return status

    def _count_episode(self, total_reward: float, length: int, is_finished: bool) -> None:
        """Record an episode that has ended. One that a step limit or a restart truncated is not counted."""
        if self._metrics:
            self._metrics.end_episode(length, is_finished)
        if is_finished:
            self._statistics.record_episode(total_reward, length)
        elif self._learners.buffer:  # The kernel has counted this truncation as an episode.
            self._learners.counters["episodes"] -= 1

    def _record_metrics(self, values: FloatArray, reward: float, elapsed: float) -> None:
        """Record the metrics of a step in the first slot, and subtract their penalty from the learner's reward."""
        assert self._metrics
        if penalty := self._metrics.record_step(values, reward, elapsed):
            self._episode_slots.kernel.reward_single(-penalty)

    def _retry_action(
        self, observation: Any, mask: Any, status: int, step: int, elapsed: float, mask_name: str = "action_mask"
    ) -> tuple[int, Any]:
        """Return a new status and the action, after the kernel's fast call has failed with `status`.

        This path converts and validates `observation` and `mask`, and updates from a full rollout.
        """
        if status not in (Status.BAD_OBSERVATION, Status.BAD_MASK, Status.ROLLOUT_FULL):
            return status, None
        policy = self._policy
        try:
            encoded, masks = policy.observation_encoder.encode_step(
                observation, mask, "observation", mask_name, acting=True
            )
        except TypeError, ValueError:  # Candidates always take this path, so the context is entered only on failure.
            with prefix_errors(f"at step {step} of episode {self._statistics.episodes}"):
                raise
        actions = policy.action_mapper.allocate_actions(1)
        status = self._episode_slots.act(
            None, policy.observation_encoder.to_kernel(encoded, masks, np.array([elapsed])), actions
        )
        if status:  # `actions` is then uninitialized, and may be NaN.
            return status, None
        return status, actions[0] if policy.action_mapper.space else int(actions[0, 0])

    def _get_sample(self, slot_index: int, action: Any) -> Any:
        """Return the latest `action` of an episode slot in the policy's units."""
        if self._policy.action_mapper.space is None:
            return action
        dtype = float if self._policy.kernel_backend.mean_count else np.int64
        return np.array(self._episode_slots.kernel.get_latest_sample(slot_index), dtype)

    def _build_episode(self, steps: list[RecordedStep], final_observation: Any, final_mask: Array | None) -> Episode:
        observations, masks, actions, rewards, durations = zip(*steps, strict=True)
        return Episode(
            self._stack_observations(observations),
            np.array(actions),
            np.array(rewards),
            self._stack_masks(masks, observations),
            np.array(durations) if any(duration != 1 for duration in durations) else None,
            copy.deepcopy(final_observation),
            final_mask,
        )

    def _stack_observations(self, observations: Sequence[Observation]) -> list[Observation] | Array:
        return list(observations) if isinstance(observations[0], dict | tuple) else np.array(observations)

    def _stack_masks(
        self, masks: Sequence[MaskLike], observations: Sequence[Observation]
    ) -> list[Array] | Array | None:
        return np.array(masks, bool) if self._env_spec.masks else None
