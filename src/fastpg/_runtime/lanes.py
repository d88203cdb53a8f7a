"""Lanes: instances of a Gymnasium environment that each collect one segment of every rollout.

A lane is created and seeded once for a call, and its episodes continue from one segment to the next. Its segments
depend only on its key and on the policy, not on the process that owns it.
"""

from collections.abc import Generator, Iterable
from typing import NamedTuple

import numpy as np

from .._kernel import core
from .._utils.validation import NO_LIMIT, Array, BoolArray
from ..algorithms import Algorithm, ParameterSearch
from ..episodes import Episode
from ..errors import Status
from ..features import Hinges
from ..policies import LinearPolicy, Policy
from .env_spec import EnvSpec
from .gymnasium_loop import GymnasiumLoop
from .learners import CollectingLearners, Learners
from .metric_sinks import LaneMetricSink, MetricSink, SegmentMetrics
from .python_loop import PythonLoop
from .search_loop import SearchLoop
from .simulation_loop import SimulationLoop

POLL_SECONDS = 0.05


class LaneSpec(NamedTuple):
    lane_index: int
    key: Array
    step_limit: int  # for the entire call
    is_recorded: bool
    collector_algorithm: Algorithm
    metric_names: tuple[str, ...] = ()


class SegmentRequest(NamedTuple):
    step_count: int
    restarts: bool  # whether to truncate the lane's current episode after its next step
    multipliers: Array | None = None  # of the metrics, if there are constraints


class FinishedEpisode(NamedTuple):
    last_index: int  # of its last transition in the segment
    total_reward: float
    length: int


class Segment(NamedTuple):
    status: int
    episode: int  # the index of the current episode, counted within the lane
    arrays: dict[str, Array]  # of the lane's buffer
    rewards: Array
    elapsed: Array
    episode_ends: BoolArray
    finished: list[FinishedEpisode]
    recorded: list[Episode]  # one for each transition that ends an episode, if the lane is recorded
    metrics: SegmentMetrics | None


def create_single_loop(
    learners: Learners,
    env_spec: EnvSpec,
    statistics: core.Statistics,
    recorded: list[Episode] | None,
    episode_limit: int,
    metrics: MetricSink | None = None,
) -> PythonLoop:
    """Create the collector for one Gymnasium environment or one simulation."""
    loop_class: type[PythonLoop] = SimulationLoop if env_spec.is_simulation else GymnasiumLoop
    if isinstance(learners.algorithm, ParameterSearch) and learners.is_learning:
        loop_class = SearchLoop
    return loop_class(learners, env_spec, statistics, recorded, episode_limit, metrics)


class Lane:
    """A lane that acts with the θ and the features of `policy`. The caller closes `env_spec`."""

    def __init__(self, env_spec: EnvSpec, policy: Policy, spec: LaneSpec) -> None:
        learners = CollectingLearners(policy, spec.collector_algorithm, policy.theta[None], spec.key)
        self._buffer = learners.buffer  # When it is full, the loop returns ROLLOUT_FULL.
        self._index = spec.lane_index
        self._statistics = core.Statistics(policy.theta, NO_LIMIT, spec.step_limit)
        self._total_reward = np.empty(1)
        self._length = np.empty(1, np.int64)
        self._statistics.record_returns(self._total_reward, 1, False, self._length, None)
        self._recorded: list[Episode] = []
        recorded = self._recorded if spec.is_recorded else None
        self._metrics = LaneMetricSink(spec.metric_names) if spec.metric_names else None
        self._loop = create_single_loop(learners, env_spec, self._statistics, recorded, NO_LIMIT, self._metrics)

    def collect_segment(self, request: SegmentRequest) -> Generator[None, None, Segment]:
        """Take the requested steps, and yield about every `POLL_SECONDS`."""
        self._buffer.clear_transitions(request.step_count)
        self._recorded.clear()
        if request.restarts:
            self._buffer.restarts = np.ones(1, bool)
        if self._metrics and request.multipliers is not None:
            self._metrics.multipliers[:] = request.multipliers
        status = int(Status.OK)
        finished = []
        while status == Status.OK and request.step_count and self._statistics.remaining_steps:
            self._statistics.rewind_returns(1)
            try:
                status = self._loop.run_chunk(POLL_SECONDS)
            except Exception as error:
                error.add_note(describe_location(self._index, self._statistics.episodes))
                raise
            if self._statistics.filled_bin_counts[0]:
                finished.append(
                    FinishedEpisode(self._buffer.transition_count - 1, self._total_reward[0], int(self._length[0]))
                )
            yield
        status = Status.OK if status == Status.ROLLOUT_FULL else status
        buffer = self._buffer
        transitions = buffer.read_arrays(), *buffer.read_rewards_and_elapsed(), buffer.get_episode_ends()
        metrics = self._metrics.pop_segment() if self._metrics else None
        return Segment(status, self._statistics.episodes, *transitions, finished, self._recorded[:], metrics)


def describe_location(lane: int, episode: int) -> str:
    return (
        f"Raised in episode {episode} of lane {lane}. Each lane is a separate environment with its own episode count."
    )


def get_parameters(policy: Policy) -> list[Array]:
    """Return the arrays of `policy` that an update modifies."""
    if isinstance(policy, LinearPolicy) and isinstance(policy.features, Hinges):
        return [policy.theta, policy.kernel_backend.hinge_map[1]]
    mlp = policy.kernel_backend.get_mlp()
    return [policy.theta, mlp.get_kernel_parameters()[0]] if mlp else [policy.theta]


class LaneGroup:
    """The lanes of one process. They share a copy of the policy, which receives the parameters of each request."""

    def __init__(self, env_specs: Iterable[EnvSpec], policy: Policy, specs: list[LaneSpec]) -> None:
        self._policy = policy.copy()
        self._lanes = [Lane(env_spec, self._policy, spec) for spec, env_spec in zip(specs, env_specs, strict=False)]

    def collect_segments(
        self, parameters: list[Array], requests: list[SegmentRequest]
    ) -> Generator[None, None, list[Segment]]:
        for target, values in zip(get_parameters(self._policy), parameters, strict=True):
            target[...] = values
        segments = []
        for lane, request in zip(self._lanes, requests, strict=True):
            segments.append((yield from lane.collect_segment(request)))
        return segments
