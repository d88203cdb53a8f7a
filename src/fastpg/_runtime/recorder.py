"""Accumulation of one run's results over the chunks of a call, and construction of its `Run`."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from .._utils.validation import Array, IntArray
from ..episodes import Episode
from ..runs import UPDATE_DTYPE, Run, UnfinishedEpisode
from .constraints import add_constraints
from .interfaces import Collector
from .learners import Learners
from .metric_recorder import MetricRecorder
from .series import SeriesRecorder

_MAX_RECORDED_UPDATES = 512

type ImprovementCallback = Callable[[Run[Any]], bool | None]


class RunRecorder(SeriesRecorder):
    """The arrays to which the kernel's `statistics` write the results of one run.

    Attributes
    ----------
    statistics : Statistics
        The run's limits and counters.
    episodes : list of Episode or None
        The list to which the collector appends recorded episodes, or None if `record` is false.
    metrics : MetricRecorder or None
        The recorder of the metrics, if there are any.
    """

    def __init__(
        self,
        learners: Learners,
        episodes: int | None,
        steps: int | None,
        record: bool,
        agent: object,
        test_improvement: ImprovementCallback | None,
        metrics: MetricRecorder | None,
    ) -> None:
        super().__init__(learners, episodes, steps)
        self._learners = learners
        self._agent = agent
        self._test_improvement = test_improvement
        self.episodes: list[Episode] | None = [] if record else None
        self.metrics = metrics

        self._records_updates = bool(learners.algorithm and learners.algorithm.traits.records_updates)
        self._updates = np.empty(_MAX_RECORDED_UPDATES if self._records_updates else 0, UPDATE_DTYPE)
        self.statistics.record_history(self._updates)
        self._initial_budget_steps = learners.count_budget_steps() if self._records_updates else 0
        self._start_time = time.perf_counter()

    def begin_chunk(self, max_episode_count: int) -> None:
        super().begin_chunk(max_episode_count)
        if self.metrics:
            self.metrics.begin_chunk(max_episode_count)

    def end_chunk(self) -> None:
        super().end_chunk()
        if self.metrics:
            self.metrics.end_chunk()

    def record_update(self, budget_steps: float, algorithm_state: dict[str, Array]) -> None:
        if self._records_updates:
            entropy = float(algorithm_state["entropy"])
            self.statistics.record_update(budget_steps, entropy, float(algorithm_state["step_size"]))

    def build_run(self, collector: Collector) -> Run[Any]:
        """Return the results so far."""
        statistics = self.statistics
        returns = self.returns
        lengths = self.lengths
        episodes = None if self.episodes is None else self.episodes[:]
        start_steps = collector.start_steps
        unfinished = sub_environment_rates = None
        order: IntArray | slice = slice(None)
        if collector.evaluation and start_steps is not None:
            unfinished = collector.evaluation.find_unfinished_episode(start_steps)
            sub_environment_rates = collector.evaluation.compute_rates(statistics.steps)
            order = _sort_by_start(start_steps, len(returns))
            returns = returns[order]
            lengths = lengths[order]
            episodes = episodes and [episodes[i] for i in order] + episodes[len(order) :]
        elif self._learners.algorithm is None:
            unfinished = self._find_unfinished_episode()
        bin_count = self._count_reward_bins()
        create_run = partial(
            Run,
            returns,
            lengths,
            statistics.steps,
            time.perf_counter() - self._start_time,
            self._learners.policy,
            self._agent,
            episodes,
            self.rates[:bin_count],
            self._bin_steps,
            statistics.reward_rate,
            self._copy_updates(),
            statistics.elapsed,
            self._learners.get_hyperparameters(),
            self._durations[:bin_count],
            unfinished,
        )
        test_improvement = self._test_improvement
        if start_steps is not None and self._agent is not None:
            test_improvement = partial(_test_in_start_order, create_run, start_steps)
        run = create_run(None, test_improvement, sub_environment_rates)
        if self.metrics is None:
            return run
        series = self.metrics.build_series(order, bin_count)
        if collector.evaluation:
            for name, total in zip(series, collector.evaluation.unfinished_metrics, strict=False):
                series[name] = series[name]._replace(unfinished_total=total)
        run = replace(run, _metric_series=series)
        return add_constraints(run, self.metrics.lagrange) if self.metrics.lagrange and run.steps else run

    def _count_reward_bins(self) -> int:
        """Return the length of the reward curve. Without an online learner, it is 0 unless every bin was recorded."""
        bin_count = self.statistics.filled_bin_counts[1]
        is_complete = bin_count == self.statistics.steps // self._bin_steps
        return bin_count if self._learners.is_online or is_complete else 0

    def _copy_updates(self) -> Array | None:
        """Return the recorded updates, with their steps counted from the start of the call."""
        if not self._records_updates:
            return None
        updates = self._updates[: self.statistics.recorded_update_count].copy()
        if len(updates):
            updates["step"] = (updates["step"] - self._initial_budget_steps).clip(0, self.statistics.steps)
        return updates

    def _find_unfinished_episode(self) -> UnfinishedEpisode | None:
        """Return the episode that the step limit truncated, in an evaluation that runs one episode at a time."""
        length = self.statistics.steps - int(self.lengths.sum())
        if not length:
            return None
        return UnfinishedEpisode(self._episode_count, self.statistics.total_reward - float(self.returns.sum()), length)


def _sort_by_start(start_steps: list[int], episode_count: int) -> IntArray:
    """Return the indices that sort the first `episode_count` finished episodes by start time."""
    return np.argsort(start_steps[:episode_count], kind="stable")


def _test_in_start_order(
    create_run: Callable[[IntArray], Run[Any]], start_steps: list[int], run: Run[Any]
) -> bool | None:
    """Compute `run.improved` for overlapping episodes. Sorting them here keeps that cost out of each callback."""
    return create_run(_sort_by_start(start_steps, len(run.returns))).improved
