"""Training of one work unit of a sweep, in a thread or in an executor's process."""

import math
import signal
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np

from .._kernel import core
from .._runtime.payload import Payload, ReceivedPayload
from .._utils.signals import handle_signal
from .._utils.validation import Array, IntArray
from ..algorithms import PPO, Algorithm, NaturalGradient, RolloutAlgorithm
from ..envs import TabularMDP
from ..policies import TabularSoftmax
from .group import Group, PausedState
from .outcomes import Outcome, allocate_outcome
from .plan import Plan, Setup
lazy from .._utils.pickling import serialize_error

_CACHE_BYTES = 1 << 20  # the runs of a group should fit in the private cache of one core
# The number of arrays of the size of θ that one run accesses: θ, its accumulators and its cached probabilities.
_THETA_ARRAY_COUNT = 3
_NATURAL_GRADIENT_THETA_ARRAY_COUNT = 7
_MIN_LANE_COUNT = 4  # even if the runs do not fit in the cache, unless θ has at least `_LARGE_THETA_BYTES`
_LARGE_THETA_BYTES = 1 << 24

SLICE_SECONDS = 2.5  # the minimum duration of a time slice
_RESULT_BYTES_PER_SECOND = (
    2e7  # a time slice lasts one second longer per this many bytes of results, to amortize transfers
)
_SLICE_TO_SETUP_RATIO = 20  # each time slice repeats the setup of its runs, so it lasts at least this many setup times


class WorkUnit(NamedTuple):
    """A batch of runs of one algorithm. If the first runs are `paused`, `paused_rows` has their partial results."""

    algorithm_index: int
    runs: IntArray
    theta_shape: tuple[int, ...]
    records_rewards: bool
    paused: PausedState | None = None
    paused_rows: Outcome | None = None


class WorkResult(NamedTuple):
    """The results of a work unit, whose runs are trained in order."""

    outcome: Outcome
    finished_count: int
    started_count: int  # includes the finished runs
    paused: PausedState | None  # the state of the runs that have started but not finished


def choose_lane_count(algorithm: Algorithm, setup: Setup) -> int:
    """Return the number of runs to train as one vectorized group.

    A rollout, or a large batch on features, fills the lanes with the episodes of a single run. Runs on a large table
    would evict each other's data from the CPU caches. Both cases train one run at a time.
    """
    if not setup.env_spec.is_native or isinstance(algorithm, PPO | RolloutAlgorithm):
        return 1
    theta_bytes = setup.policy.theta.nbytes
    array_count = _NATURAL_GRADIENT_THETA_ARRAY_COUNT if isinstance(algorithm, NaturalGradient) else _THETA_ARRAY_COUNT
    cached_run_count = _CACHE_BYTES // (theta_bytes * array_count)
    is_tabular = isinstance(setup.env_spec.env, TabularMDP) and isinstance(setup.policy, TabularSoftmax)
    has_large_batch = getattr(algorithm, "batch", 1) >= core.LANE_COUNT
    if cached_run_count < 2 if is_tabular else has_large_batch:
        return 1
    min_lane_count = _MIN_LANE_COUNT if theta_bytes < _LARGE_THETA_BYTES else 1
    return min(max(cached_run_count, min_lane_count), core.LANE_COUNT)


def train_unit(plan: Plan, unit: WorkUnit, stop_flag: Array, use_time_slices: bool) -> WorkResult:
    """Train until the runs finish, `stop_flag` is set, or, with `use_time_slices`, one time slice has elapsed."""
    with handle_signal(
        signal.SIGINT, lambda: stop_flag.fill(1)
    ):  # Ctrl-C in a terminal also signals a pool's processes
        return _UnitTrainer(plan, unit, stop_flag, use_time_slices).train_runs()


def train_unit_on_executor(
    payload: Payload | ReceivedPayload, unit: WorkUnit, stop_path: str, use_time_slices: bool, allow_remote: bool
) -> WorkResult | bytes | None:
    """Call `train_unit` with the plan in `payload` and the stop flag in the file at `stop_path`.

    If that file does not exist, the sweep has ended or runs on another machine. In that case, train for one time slice
    if `allow_remote` is true, and otherwise return None. In another process, `payload` is a `ReceivedPayload`,
    and an exception is returned as a pickle, because its class may not be importable.
    """
    try:
        stop_flag: Array = np.memmap(stop_path, np.uint8, "r+")
    except OSError:
        if not allow_remote:
            return None
        stop_flag = np.zeros(1, np.uint8)
        use_time_slices = True
    is_same_process = isinstance(payload, Payload)
    try:
        plan = payload.load(lambda plan: plan.create_example_env_spec(unit.runs[0]))
        return train_unit(plan, unit, stop_flag, use_time_slices)
    except Exception as error:
        if is_same_process:
            raise
        return serialize_error(error)


class _UnitTrainer:
    """The state of one call of `train_unit`."""

    def __init__(self, plan: Plan, unit: WorkUnit, stop_flag: Array, use_time_slices: bool) -> None:
        self._plan = plan
        self._unit = unit
        self._stop_flag = stop_flag
        self._outcome = self._allocate_rows(len(unit.runs))
        slice_seconds = SLICE_SECONDS + sum(array.nbytes for array in self._outcome) / _RESULT_BYTES_PER_SECOND
        self._deadline = time.perf_counter() + slice_seconds if use_time_slices else math.inf
        self._finished_count = 0

    def train_runs(self) -> WorkResult:
        with closing(self._create_groups()) as groups:
            while self._should_start_group():
                start_time = time.perf_counter()
                group = next(groups)
                if not self._finished_count:
                    self._deadline += _SLICE_TO_SETUP_RATIO * (time.perf_counter() - start_time)
                with closing(group):
                    paused = self._train_group(group)
                    is_finished = group.is_over
                    group.write_results()
                started_count = self._finished_count + len(group.runs)
                if not is_finished:
                    return WorkResult(self._outcome, self._finished_count, started_count, paused)
                self._finished_count = started_count
        return WorkResult(self._outcome, self._finished_count, self._finished_count, None)

    def _should_start_group(self) -> bool:
        if self._finished_count == len(self._unit.runs):
            return False
        # The first group starts even after the deadline, so that every time slice makes progress.
        return not (self._should_pause() if self._finished_count else self._stop_flag[0])

    def _should_pause(self) -> bool:
        return bool(self._stop_flag[0]) or time.perf_counter() > self._deadline

    def _train_group(self, group: Group) -> PausedState | None:
        """Train until `group` finishes or pauses. If it is not resumable, it pauses only for the stop flag."""
        try:
            while not group.is_over:
                group.run_chunk(self._stop_flag)
                if self._should_pause() and not group.is_over:
                    paused = group.pause_runs(self._stop_flag)
                    if self._stop_flag[0] or (paused and self._can_resume(paused)):
                        return paused
                    self._deadline = math.inf if paused else time.perf_counter() + SLICE_SECONDS
        except Exception as error:
            error.add_note(
                f"Raised by algorithm {self._unit.algorithm_index}, in one of the runs {group.runs.tolist()}."
            )
            raise
        return None

    def _can_resume(self, paused: PausedState) -> bool:
        trial_rows = self._allocate_rows(len(paused["runs"]))
        trial_rows.features[:] = self._outcome.features[self._finished_count]
        if group := self._resume_group(paused, trial_rows):
            group.close()
        return group is not None

    def _resume_group(self, paused: PausedState, rows: Outcome) -> Group | None:
        """Recreate a paused group that writes to `rows`, or return None if its environments or policies differ now."""
        algorithm_index = self._unit.algorithm_index
        setups = [self._plan.create_setup(algorithm_index, run, rows.features[0]) for run in paused["runs"].tolist()]
        if len(setups) > 1 and not all(
            setup.env_spec.is_native and _can_share_lanes(setup, setups[0]) for setup in setups
        ):
            for setup in setups:
                setup.close()
            return None
        group = Group(self._plan, algorithm_index, paused["runs"], setups, rows)
        is_resumed = False
        try:
            is_resumed = group.resume_runs(paused)
        finally:
            if not is_resumed:
                group.close()
        return group if is_resumed else None

    def _create_groups(self) -> Generator[Group]:
        """Yield the paused group if it is resumable, and then the other runs in groups that can share lanes."""
        unit = self._unit
        start = 0
        if unit.paused and unit.paused_rows:
            paused_count = len(unit.paused["runs"])
            self._outcome.set_rows(slice(paused_count), unit.paused_rows)
            if group := self._resume_group(unit.paused, self._outcome.get_rows(slice(paused_count))):
                start = paused_count
                yield group
            else:  # restart the paused runs, and train them to completion without time slices
                self._outcome.set_rows(slice(paused_count), self._allocate_rows(paused_count))
                self._deadline = math.inf
        for setups in self._batch_compatible_setups(unit.runs[start:]):
            rows = slice(start, start + len(setups))
            start = rows.stop
            yield Group(self._plan, unit.algorithm_index, unit.runs[rows], setups, self._outcome.get_rows(rows))

    def _batch_compatible_setups(self, runs: IntArray) -> Iterator[list[Setup]]:
        """Yield the setups of `runs` in order, in batches that can share lanes."""
        algorithm_index = self._unit.algorithm_index
        batch: list[Setup] = []
        for run in runs.tolist():
            setup = self._plan.create_setup(algorithm_index, run)
            if batch and not _can_share_lanes(setup, batch[0]):
                try:
                    yield batch
                except GeneratorExit:
                    setup.close()
                    raise
                batch = []
            batch.append(setup)
            if len(batch) == choose_lane_count(self._plan.algorithms[algorithm_index], batch[0]):
                yield batch
                batch = []
        if batch:
            yield batch

    def _allocate_rows(self, run_count: int) -> Outcome:
        return allocate_outcome(self._plan, run_count, [self._unit.theta_shape], self._unit.records_rewards).get_rows(0)


def _can_share_lanes(setup: Setup, other_setup: Setup) -> bool:
    return setup is other_setup or _get_layout_key(setup) == _get_layout_key(other_setup)


def _get_layout_key(setup: Setup) -> tuple[object, ...]:
    env_spec, policy = setup
    layout = env_spec.env.kernel_backend.get_lane_layout(policy) if env_spec.is_native else None
    return (
        layout,
        type(policy),
        policy.theta.shape,
        getattr(policy, "features", None),
        policy.observation_encoder.space,
        policy.action_mapper.space,
    )
