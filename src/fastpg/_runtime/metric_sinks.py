"""The objects to which a loop in Python passes the metrics of each step."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .._kernel import core
from .._utils import validation
from .._utils.validation import NO_LIMIT, BoolArray, FloatArray

type Info = Mapping[str, Any] | list[Mapping[str, Any]]  # the list comes from the DictInfoToList wrapper


class MetricSink:
    """A reader of the metrics `names`, which passes them to `kernel`.

    Attributes
    ----------
    seen_keys : set
        Every key that a step has reported, whether or not it is a metric.
    """

    def __init__(self, names: tuple[str, ...], kernel: core.Metrics) -> None:
        self.names = names
        self.kernel = kernel
        self.seen_keys: set[object] = set()
        self._totals = np.zeros(len(names))  # of the current episode, in a loop that runs one at a time

    def read_values(self, info: Mapping[str, Any], label: str = "info") -> FloatArray:
        """Return the value of each metric in `info`, or 0 if it is absent. `label` names `info` in an error."""
        self.seen_keys.update(info)
        values = np.zeros(len(self.names))
        for index, name in enumerate(self.names):
            value = info.get(name, 0.0)
            if type(value) is not float or not math.isfinite(value):
                value = validation.validate_number(f"{label}[{name!r}]", value)
            values[index] = value
        return values

    def read_vector_values(self, info: Info, is_active: BoolArray) -> FloatArray:
        """Return one row of values for each sub-environment. It is 0 where the boolean array `is_active` is false."""
        values = np.zeros((len(is_active), len(self.names)))
        if isinstance(info, list):
            for row in np.flatnonzero(is_active):
                values[row] = self.read_values(info[row].get("final_info", info[row]))
            return values
        is_continuing = is_active & ~np.asarray(info.get("_final_info", False))
        # In same-step mode, final_info covers the ended episodes, whose other entries come from the reset.
        for source, rows in (info, is_continuing), (info.get("final_info"), is_active):
            if not isinstance(source, Mapping):
                continue
            self.seen_keys.update(key for key in source if not str(key).startswith("_") or key in self.names)
            for index, name in enumerate(self.names):
                if name in source:
                    is_present = rows & source.get(f"_{name}", True)
                    column = np.where(is_present, source[name], values[:, index])
                    values[:, index] = validation.validate_floats(f"info[{name!r}]", column, rows.shape)
        return values

    def record_step(self, values: FloatArray, reward: float, elapsed: float) -> float:
        """Record a step of the current episode, and return its penalty."""
        self._totals += values
        self._store_step(values, reward, elapsed)
        return self.kernel.compute_penalty(values)

    def record_empty_episode(self, totals: FloatArray) -> None:
        self._store_episode(totals, 0)

    def end_episode(self, length: int, is_finished: bool) -> None:
        """End the current episode. It is recorded only if `is_finished`."""
        if is_finished:
            self._store_episode(self._totals, length)
        self._totals = np.zeros(len(self.names))

    def _store_step(self, values: FloatArray, reward: float, elapsed: float) -> None:
        self.kernel.record_step(values, reward, elapsed)

    def _store_episode(self, totals: FloatArray, length: int) -> None:
        self.kernel.record_episode(totals, length)


class SegmentMetrics(NamedTuple):
    """The metrics of one segment of a lane."""

    values: FloatArray  # [step, metric]
    rewards: FloatArray  # without the penalty
    totals: list[FloatArray]  # one for each finished episode
    seen_keys: set[object]


class LaneMetricSink(MetricSink):
    """A sink that stores a lane's metrics, so that the caller can record those of all lanes in a fixed order."""

    def __init__(self, names: tuple[str, ...]) -> None:
        super().__init__(names, core.Metrics([core.Statistics(np.zeros(0), NO_LIMIT, NO_LIMIT) for _ in names]))
        self.multipliers = np.zeros(len(names))
        self.kernel.set_constraints(self.multipliers, None, None, None)
        self._values: list[FloatArray] = []
        self._rewards: list[float] = []
        self._episode_totals: list[FloatArray] = []

    def pop_segment(self) -> SegmentMetrics:
        """Remove and return the steps and episodes so far."""
        values = np.reshape(self._values, (-1, len(self.names)))
        segment = SegmentMetrics(values, np.array(self._rewards, float), self._episode_totals, self.seen_keys)
        self._values = []
        self._rewards = []
        self._episode_totals = []
        return segment

    def _store_step(self, values: FloatArray, reward: float, elapsed: float) -> None:
        self._values.append(values)
        self._rewards.append(reward)

    def _store_episode(self, totals: FloatArray, length: int) -> None:
        self._episode_totals.append(totals)
