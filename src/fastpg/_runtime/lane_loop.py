"""The collector with which PPO and TrustRegion use several instances of a Gymnasium id or factory.

Each instance is a lane, which a worker may own. Step k of a call belongs to lane k mod `lane_count`, and the steps are
counted and added to the rollout in that order. The number of workers therefore changes no result.
"""

import bisect
import itertools
import time
import warnings
from collections.abc import Generator
from contextlib import ExitStack, closing

import numpy as np

from .._kernel import core
from .._utils.validation import NO_LIMIT, Array
from ..envs.introspection import list_layers
from ..episodes import Episode
from ..errors import Status
from .env_spec import EnvSpec, recreate_env_spec
from .interfaces import Collector, RolloutLearner
from .interleaving_probe import can_interleave_episodes
from .lanes import FinishedEpisode, LaneGroup, LaneSpec, Segment, SegmentRequest, describe_location, get_parameters
from .learners import Learners
from .metric_recorder import MetricRecorder
from .payload import Payload, get_entry_point
from .reset_probe import has_sequential_resets
from .streams import create_streams
from .workers import WorkerOptions
lazy from ..envs.variable_monitor import VariableMonitor
lazy from .lane_workers import LaneWorker, WorkerFailure, start_workers

_MAX_HISTORY_BYTES = 1 << 28


def count_lanes(
    learner: RolloutLearner, env_spec: EnvSpec, step_limit: int, episode_limit: int, workers: WorkerOptions
) -> int:
    """Return the number of environments for a call with these limits. It does not depend on `workers`."""
    count = learner.count_gymnasium_lanes(env_spec, step_limit, episode_limit)
    if count > 1 and env_spec.is_simulation:
        if can_interleave_episodes(env_spec.env.simulation):
            return count
        if workers.is_parallel:
            warnings.warn("simulate keeps state outside its episode, so one process runs it", stacklevel=1)
        return 1
    if count > 1 and has_sequential_resets(env_spec):
        if workers.is_parallel:
            warnings.warn("env advances through a sequence at each reset, so one process steps it", stacklevel=1)
        return 1
    return count


class LaneLoop(Collector):
    """A collector that merges the segments of its lanes. This process owns the first lanes; lane 0 is `env_spec`."""

    start_steps: list[int]

    def __init__(
        self,
        learners: Learners,
        env_spec: EnvSpec,
        statistics: core.Statistics,
        recorded: list[Episode] | None,
        episode_limit: int,
        lane_count: int,
        workers: WorkerOptions,
        metrics: MetricRecorder | None = None,
    ) -> None:
        assert learners.rollout_learner
        self._learners = learners
        self._learner = learners.rollout_learner
        self._env_spec = env_spec
        self._statistics = statistics
        self._recorded = recorded
        self._workers = workers
        self._metrics = metrics
        self._key = learners.create_call_stream()[:3]
        self._step_limit = statistics.remaining_steps  # A lower limit in `statistics` is only a pause.
        self._episode_limit = episode_limit
        self._lane_count = lane_count
        self._local_lanes: dict[LaneGroup, list[int]] = {}
        self._remote_lanes: dict[LaneWorker, list[int]] = {}
        # The parameters and requests sent to the workers so far, or None once they exceed `_MAX_HISTORY_BYTES`.
        self._history: list[tuple[list[Array], list[SegmentRequest]]] | None = []
        self._unfinished: list[Episode] = []  # recorded episodes that the step limit has truncated
        self.start_steps = []
        self._monitor: VariableMonitor | None = None  # of the variables that the workers have copies of
        self._snapshot: object = None
        self._are_workers_stale = False
        self._stack = ExitStack()
        self._generator = self._run_lanes()

    @property
    def _remaining_steps(self) -> int:
        return self._step_limit - self._statistics.steps

    def run_chunk(self, seconds: float, stop_flag: Array | None = None) -> int:
        if self._monitor and self._monitor.take_snapshot() != self._snapshot:  # A callback has changed a variable.
            self._are_workers_stale = True
        status = self._run_until(time.perf_counter() + seconds)
        self._snapshot = self._monitor.take_snapshot() if self._monitor else None
        return status

    def _run_until(self, deadline: float) -> int:
        for status in self._generator:
            if status is not None or time.perf_counter() > deadline:
                return status or Status.OK
        return Status.OK

    def close(self) -> None:
        with self._stack:
            self._generator.close()
            self._learner.unlink_slots(range(self._lane_count))

    def _run_lanes(self) -> Generator[int | None]:
        """Yield a status wherever the current chunk must end, and None wherever it may end."""
        yield from self._create_lanes()
        self._learner.unlink_slots(range(self._lane_count))
        self._learner.set_restartable_lanes(self._lane_count)
        while self._remaining_steps:
            step_count = self._plan_step_count()
            lane_indices = (self._statistics.steps + np.arange(step_count)) % self._lane_count
            segments = yield from self._collect_segments(np.bincount(lane_indices, minlength=self._lane_count).tolist())
            for lane, segment in enumerate(segments):
                try:
                    self._learners.raise_for_status(segment.status, segment.episode)
                except Exception as error:
                    error.add_note(describe_location(lane, segment.episode))
                    raise
            yield from self._add_segments(segments, lane_indices)

    def _plan_step_count(self) -> int:
        """Return the steps to collect next: the rest of the rollout, or about as many as the call's limits allow."""
        statistics = self._statistics
        rollout_steps = self._learner.size - (self._learner.transition_count if self._learners.is_learning else 0)
        mean_length = statistics.steps // (statistics.episodes + self._lane_count) + 1  # including unfinished ones
        episode_steps = max((self._episode_limit - statistics.episodes) * mean_length, self._lane_count)
        return max(min(rollout_steps, self._remaining_steps, episode_steps), 0)

    def _create_lanes(self) -> Generator[None]:
        env_specs = [self._env_spec]
        second = recreate_env_spec(self._env_spec)
        if second.env.unwrapped is self._env_spec.env.unwrapped:  # The factory always returns the same instance.
            self._lane_count = 1
        else:
            env_specs.append(self._stack.enter_context(closing(second)))
        if self._workers.is_parallel and self._lane_count > 1:
            try:
                yield from self._create_remote_lanes()
            except WorkerFailure as failure:
                _warn_of_failure(failure)
        local_count = min((indices[0] for indices in self._remote_lanes.values()), default=self._lane_count)
        self._create_local_lanes(list(range(local_count)), env_specs, 0)

    def _create_remote_lanes(self) -> Generator[None]:
        worker_count = min(max(self._workers.thread_count, 2), self._lane_count) - 1
        workers = yield from start_workers(self._workers.executor, worker_count, self._stack)
        env = self._env_spec.env
        self._payload = Payload(self._env_spec._replace(env=None), env)
        self._monitor = VariableMonitor(
            (self._env_spec.env_factory, get_entry_point(env), *map(type, list_layers(env)))
        )
        shards = np.array_split(np.arange(self._lane_count), len(workers) + 1)[1:]
        for worker, shard in zip(workers, shards, strict=True):
            indices = shard.tolist()
            specs = [self._create_lane_spec(index, 0) for index in indices]
            worker.create_lanes(self._payload, self._learners.policy, specs)
            self._remote_lanes[worker] = indices

    def _create_local_lanes(self, indices: list[int], env_specs: list[EnvSpec], first_step: int) -> LaneGroup:
        """Create the lanes of `indices`, on `env_specs` and then on new environments."""
        new_env_specs = (self._stack.enter_context(closing(recreate_env_spec(self._env_spec))) for _ in indices)
        specs = [self._create_lane_spec(index, first_step) for index in indices]
        group = LaneGroup(itertools.chain(env_specs, new_env_specs), self._learners.policy, specs)
        self._local_lanes[group] = indices
        return group

    def _create_lane_spec(self, index: int, first_step: int) -> LaneSpec:
        """Return the specification of a lane that starts when the call has taken `first_step` steps."""
        first_lane_step = first_step + (index - first_step) % self._lane_count
        step_limit = len(range(first_lane_step, self._step_limit, self._lane_count))
        key = create_streams(self._key, [first_lane_step])[0, :3]
        step_limit = NO_LIMIT if self._step_limit == NO_LIMIT else step_limit
        names = self._metrics.names if self._metrics else ()
        return LaneSpec(index, key, step_limit, self._recorded is not None, self._learner.collector_algorithm, names)

    def _collect_segments(self, step_counts: list[int]) -> Generator[None, None, list[Segment]]:
        parameters = get_parameters(self._learners.policy)
        restarts = self._learner.pop_restarts()
        multipliers = self._metrics.lagrange.values.copy() if self._metrics and self._metrics.lagrange else None
        requests = [
            SegmentRequest(count, restarts is not None and bool(restarts[index : index + 1].any()), multipliers)
            for index, count in enumerate(step_counts)
        ]
        segments: dict[int, Segment] = {}
        for worker, indices in self._remote_lanes.items():
            worker.request_segments(parameters, [requests[index] for index in indices])
        for group, indices in self._local_lanes.items():
            results = yield from group.collect_segments(parameters, [requests[index] for index in indices])
            segments.update(zip(indices, results, strict=True))
        for worker, indices in list(self._remote_lanes.items()):
            try:
                results = yield from worker.receive_segments()
                if self._are_workers_stale and not self._payload.is_loaded_locally:
                    raise WorkerFailure("a variable that env reads has changed since the call began")
            except WorkerFailure as failure:
                _warn_of_failure(failure)
                group = yield from self._recover_lanes(self._remote_lanes.pop(worker))
                results = yield from group.collect_segments(parameters, [requests[index] for index in indices])
            segments.update(zip(indices, results, strict=True))
        if self._remote_lanes and self._history is not None:
            self._history.append(([array.copy() for array in parameters], requests))
            if len(self._history) * sum(array.nbytes for array in parameters) > _MAX_HISTORY_BYTES:
                self._history = None
        return [segments[index] for index in range(self._lane_count)]

    def _recover_lanes(self, indices: list[int]) -> Generator[None, None, LaneGroup]:
        """Restore a failed worker's lanes by repeating its requests. With no history, start new lanes instead."""
        if self._history is None:
            self._learner.unlink_slots(indices)
            return self._create_local_lanes(indices, [], self._statistics.steps)
        group = self._create_local_lanes(indices, [], 0)
        for parameters, requests in self._history:
            yield from group.collect_segments(parameters, [requests[index] for index in indices])
        return group

    def _add_segments(self, segments: list[Segment], lane_indices: Array) -> Generator[int | None]:
        """Add the steps to the rollout in order, and pause wherever they reach a limit of the chunk."""
        statistics = self._statistics
        counters = self._learners.counters
        arrays = [segment.arrays for segment in segments]
        indices = np.arange(len(lane_indices)) // self._lane_count
        rewards, elapsed = np.empty((2, len(lane_indices)))
        finished: list[tuple[int, FinishedEpisode]] = []
        recorded: dict[int, Episode] = {}
        metrics = self._metrics
        metric_values = np.empty((len(lane_indices), len(metrics.names) if metrics else 0))
        metric_totals: dict[int, Array] = {}  # by the position of the episode's last step
        for lane, segment in enumerate(segments):
            positions = np.flatnonzero(lane_indices == lane)
            rewards[positions] = segment.rewards
            elapsed[positions] = segment.elapsed
            finished += [(positions[episode.last_index], episode) for episode in segment.finished]
            recorded.update(zip(positions[segment.episode_ends], segment.recorded, strict=False))
            if metrics and segment.metrics:
                rewards[positions] = segment.metrics.rewards
                metric_values[positions] = segment.metrics.values
                last_positions = [positions[episode.last_index] for episode in segment.finished]
                metric_totals.update(zip(last_positions, segment.metrics.totals, strict=True))
                metrics.seen_keys |= segment.metrics.seen_keys
        finished.sort()

        start = 0
        while True:
            end = min(len(lane_indices), start + statistics.remaining_steps)
            episode_count = bisect.bisect_left(finished, end, key=lambda entry: entry[0])
            episodes = finished[: min(episode_count, statistics.remaining_episodes)]
            finished = finished[len(episodes) :]
            if len(episodes) == statistics.remaining_episodes:
                end = episodes[-1][0] + 1
            if self._learners.is_learning:
                self._learner.merge_arrays(arrays, lane_indices[start:end], indices[start:end])
            else:
                self._learner.unlink_slots(range(self._lane_count))
            statistics.record_steps(rewards[start:end], elapsed[start:end])
            for position, episode in episodes:
                self.start_steps.append(statistics.steps - end + position - episode.length * self._lane_count)
                statistics.record_episode(episode.total_reward, episode.length)
            if metrics:
                metrics.kernel.record_steps(metric_values[start:end], rewards[start:end], elapsed[start:end])
                for position, episode in episodes:
                    metrics.kernel.record_episode(metric_totals[position], episode.length)
            counters["steps"] += end - start
            counters["episodes"] += len(episodes)
            if self._recorded is not None:
                self._recorded += [recorded.pop(position) for position, _ in episodes]
                # The positions of each lane's last step in the call.
                last_steps = range(end + self._remaining_steps - self._lane_count, end)
                self._unfinished += [recorded.pop(position) for position in last_steps if position in recorded]
                if not self._remaining_steps:
                    self._recorded += self._unfinished
            status = self._learners.update_if_due()
            yield status if status or not (statistics.remaining_episodes and statistics.remaining_steps) else None
            if (start := end) == len(lane_indices):
                return


def _warn_of_failure(failure: Exception) -> None:
    warnings.warn(f"a worker has failed, so training continues with its lanes in this process: {failure}", stacklevel=1)
