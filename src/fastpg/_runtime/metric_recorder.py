"""Selection and recording of the metrics of one call."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from .._kernel import core
from .._utils.validation import IntArray
from ..runs import MetricSeries
from .env_spec import EnvSpec
from .learners import Learners
from .metric_sinks import MetricSink
from .multipliers import LagrangeMultipliers
from .series import SeriesRecorder


def resolve_metric_names(env_spec: EnvSpec, requested: Iterable[str]) -> tuple[str, ...]:
    """Return the metrics to record: all those of a native environment, and otherwise the `requested` ones."""
    names = tuple(dict.fromkeys(requested))
    if not env_spec.is_native:
        return names
    declared: tuple[str, ...] = env_spec.env.kernel_backend.metric_names
    for name in names:
        if name not in declared:
            remedy = (
                f"its metrics are {list(declared)}"
                if declared
                else "declare it with envs.jit(..., metrics=[...]), or pass a Gymnasium instance that has it in info"
            )
            raise ValueError(f"{env_spec.env!r} has no metric {name!r}; {remedy}")
    return declared


class MetricRecorder(MetricSink):
    """The totals and rates of each metric in one call, which `lagrange` constrains unless it is None."""

    def __init__(
        self,
        names: tuple[str, ...],
        env_spec: EnvSpec,
        learners: Learners,
        episodes: int | None,
        steps: int | None,
        lagrange: LagrangeMultipliers | None = None,
    ) -> None:
        self.series = {name: SeriesRecorder(learners, episodes, steps) for name in names}
        super().__init__(names, core.Metrics([series.statistics for series in self.series.values()]))
        self.source = "the metrics= argument of agent.reward" if env_spec.is_simulation else "info"
        if env_spec.is_native:
            self.seen_keys.update(names)
        self.lagrange = lagrange
        if lagrange:
            lagrange.bind_metrics(names, self.kernel)

    def begin_chunk(self, max_episode_count: int) -> None:
        for series in self.series.values():
            series.begin_chunk(max_episode_count)

    def end_chunk(self) -> None:
        for series in self.series.values():
            series.end_chunk()

    def validate_totals(self) -> None:
        """Reject a non-finite value from a model, whose metrics the kernel does not check."""
        for name, series in self.series.items():
            if not math.isfinite(total := series.statistics.total_reward):
                raise ValueError(f"metric {name!r} must be finite at every step; its total is {total}")

    def build_series(self, order: IntArray | slice, bin_count: int) -> dict[str, MetricSeries]:
        """Return the results so far, with the episodes in `order`."""
        return {
            name: MetricSeries(
                series.returns[order],
                series.rates[:bin_count],
                series.statistics.reward_rate,
                series.statistics.total_reward - float(np.sum(series.returns)),
            )
            for name, series in self.series.items()
        }


def require_reported(recorders: Sequence[MetricRecorder], optional_names: Iterable[str] = ()) -> None:
    """Reject a metric that no step of any of `recorders` has reported, unless there was no step."""
    seen_keys = {key for recorder in recorders for key in recorder.seen_keys}
    for recorder in recorders:
        for name, series in recorder.series.items():
            if series.statistics.steps and name not in seen_keys and name not in optional_names:
                raise ValueError(
                    f"metric {name!r} must be a key of {recorder.source} in at least one step; "
                    f"got only the keys {sorted(map(str, seen_keys))}"
                )
