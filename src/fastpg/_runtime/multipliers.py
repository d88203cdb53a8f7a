"""Lagrange multipliers, which keep the mean of each constrained metric at or below its limit.

The algorithm learns from reward − Σ λ·metric. A proportional-integral controller (Stooke, Achiam and Abbeel, 2020) sets
each λ from the metric's excess over its limit in the latest window of steps. The integral term alone would oscillate
wherever the optimum is a mixed policy.

The controller has no units. It divides the excess by its recent root mean square, and integrates in the logarithm of λ,
so it needs only a rough estimate of the ratio of reward to metric.
"""

import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from .._kernel import core
from .._utils import validation
from .._utils.metrics import validate_constraints, validate_metric_names
from .._utils.validation import Array, FloatArray
from .declared_arrays import get_field_views, restore_arrays

_INTEGRAL_GAIN = 0.1  # times the square root of the schedule's remaining fraction, because the policy slows down
_PROPORTIONAL_GAIN = 0.5
_MAX_ERROR = 4.0  # of the normalized excess
_AVERAGING_RATE = 0.1  # of the moving averages over windows
# A metric oscillates if the lag-1 autocorrelation of its changes exceeds this. For sampling noise, it is −0.5.
_MAX_CORRELATION = -0.2
_DAMPING_FRACTION = 0.7  # the remaining fraction of the schedule at which damping starts
_DAMPING_RATE = 12  # the increase of −ln(step size factor) per unit of the schedule
_MAX_DAMPING = 3
# In units of the reward's standard deviation per standard deviation of the metric:
_LINEAR_RANGE = 0.1  # below this, λ is proportional to the controller's output, so that it can reach 0
_MAX_MULTIPLIER = 1000
_MAX_INTEGRAL = math.log1p(_MAX_MULTIPLIER / _LINEAR_RANGE)
_MIN_RELATIVE_STD = 1e-5  # relative to the mean; a smaller standard deviation may be a rounding error
_LENGTH_HALF_LIFE = 16  # in episodes, of the moving average of their length
_WINDOW_FACTOR = 3  # without rollouts, a window has this multiple of the square root of the call's limit
_MIN_WINDOW_EPISODES = 4

# Saved keys. Those of `_WINDOW` are in the order of the fields of `Window` in the kernel's runner/metrics.pxd.
_WINDOW = np.dtype([(name, "f8") for name in ("samples", "steps", "elapsed", "episodes", "episode_steps")])
_SHARED = np.dtype(
    [
        (name, "f8")
        for name in ("length_sum", "length_count", "window_steps", "window_episodes", "damping", "remaining_fraction")
    ]
)
_CONTROLLER = np.dtype(
    [
        ("multiplier", "f8"),
        ("integral", "f8"),
        ("excess", "f8"),  # of the metric's mean over its limit, in the latest window
        ("magnitude", "f8"),  # the moving root mean square of `excess`
        ("change", "f8"),  # of `excess`, divided by `magnitude`
        ("change_variance", "f8"),
        ("change_autocovariance", "f8"),
        ("reward_scale", "f8"),
        ("scale", "f8"),  # of the metric
        ("peak", "f8"),
    ]
)


class LagrangeMultipliers:
    """One multiplier for each of `limits`. A multiplier of `previous` continues if its limit is unchanged.

    Attributes
    ----------
    values : ndarray
        The multiplier of each metric that `bind_metrics` has received, which is 0 if it is not constrained.
    """

    def __init__(self, limits: dict[str, float], previous: Self | None = None) -> None:
        self.limits = limits
        self._controllers = np.zeros(len(limits), _CONTROLLER)
        self._shared = np.zeros((), _SHARED)
        self._allocate_window(tuple(limits))
        self._horizon: int | None = None
        self._is_online = True
        for index, name in enumerate(limits):
            if previous and previous.limits.get(name) == limits[name]:
                self._controllers[index] = previous._controllers[list(previous.limits).index(name)]

    def _allocate_window(self, metric_names: tuple[str, ...]) -> None:
        self._metric_names = metric_names
        self._indices = [metric_names.index(name) for name in self.limits]
        self._window = np.zeros((), _WINDOW)
        self._moments = np.zeros((2, len(metric_names) + 1))  # sums and sums of squares; the last column is the reward
        self.values: FloatArray = np.zeros(len(metric_names))

    def bind_metrics(self, metric_names: tuple[str, ...], kernel: core.Metrics) -> None:
        """Let `kernel`, which records `metric_names`, read the multipliers and fill the window."""
        if metric_names != self._metric_names:
            self._allocate_window(metric_names)
        self.values[self._indices] = self._controllers["multiplier"]
        kernel.set_constraints(self.values, self._window, *self._moments)

    def begin_call(self, horizon: int | None, is_online: bool, episodes: int | None, steps: int | None) -> None:
        """Size the window for a call with these limits. It never shrinks, so a resumed run keeps its windows."""
        self._horizon = horizon
        self._is_online = is_online
        key, limit = ("window_steps", steps) if steps else ("window_episodes", episodes or 0)
        self._shared[key] = max(float(self._shared[key]), _WINDOW_FACTOR * math.sqrt(limit))

    def get_multipliers(self) -> dict[str, float]:
        """Return each multiplier without its proportional term, which mostly follows the noise of the latest window."""
        return {name: _compute_multiplier(row, 0) for name, row in zip(self.limits, self._controllers, strict=True)}

    def get_peaks(self) -> dict[str, float]:
        """Return the largest magnitude that the mean of each metric has had in a window."""
        return dict(zip(self.limits, self._controllers["peak"].tolist(), strict=True))

    def count_remaining(self) -> int:
        """Return the steps until the window is full, or the episodes for an algorithm that is not online.

        An algorithm with rollouts ignores this, because its window is the rollout.
        """
        length = self._estimate_length() or math.inf
        steps = float(self._shared["window_steps"])
        episodes = float(self._shared["window_episodes"])
        if self._is_online:
            size = max(steps, episodes * (length if length < math.inf else 1))
            return math.ceil(size - float(self._window["steps"]))
        return math.ceil(max(steps / length, episodes, _MIN_WINDOW_EPISODES) - float(self._window["episodes"]))

    def update_values(self, remaining_fraction: float) -> None:
        """Update the multipliers from the window, and start the next window."""
        window = self._window
        shared = self._shared
        decay = 0.5 ** (window["episodes"] / _LENGTH_HALF_LIFE)
        shared["length_sum"] = decay * shared["length_sum"] + window["episode_steps"]
        shared["length_count"] = decay * shared["length_count"] + window["episodes"]
        if (denominator := self._get_denominator()) and np.isfinite(self._moments).all():
            *scales, reward_scale = self._compute_scales()
            for controller, index, limit in zip(self._controllers, self._indices, self.limits.values(), strict=True):
                mean = float(self._moments[0, index]) / denominator
                controller["peak"] = max(controller["peak"], abs(mean))
                if not (controller["integral"] and controller["reward_scale"] and controller["scale"]):
                    controller["reward_scale"] = reward_scale
                    controller["scale"] = scales[index]
                _update_controller(controller, mean - limit, remaining_fraction)
            self.values[self._indices] = self._controllers["multiplier"]
        window[...] = 0
        self._moments[...] = 0

    def damp_step_size(self, algorithm_state: dict[str, Array], remaining_fraction: float) -> None:
        """Reduce PPO's step size late in its schedule, while its steps make a metric oscillate around the limit.

        PPO standardizes its advantages, so it takes full steps even where λ makes all actions almost equally good.
        """
        if "step_size_factor" not in algorithm_state:
            return
        shared = self._shared
        controllers = self._controllers[self._controllers["integral"] > 0]
        if remaining_fraction >= _DAMPING_FRACTION:
            shared["damping"] = 0
        elif (controllers["change_autocovariance"] > _MAX_CORRELATION * controllers["change_variance"]).any():
            progress = max(float(shared["remaining_fraction"]) - remaining_fraction, 0)
            shared["damping"] = min(shared["damping"] + _DAMPING_RATE * progress, _MAX_DAMPING)
        shared["remaining_fraction"] = remaining_fraction
        factor = algorithm_state["step_size_factor"]
        factor[...] = min(float(factor), math.exp(-shared["damping"]))

    def _estimate_length(self) -> float | None:
        """Return the recent mean length of an episode, or None if the task seems to be continuing."""
        count = float(self._shared["length_count"])
        return float(self._shared["length_sum"]) / count if count else self._horizon

    def _get_denominator(self) -> float:
        """Return the episodes in the window, or its duration on a continuing task.

        An online algorithm counts fractions of episodes, so that it need not wait for long episodes to end.
        """
        if not self._is_online:
            return float(self._window["episodes"])
        length = self._estimate_length()
        return float(self._window["steps"] / length if length else self._window["elapsed"])

    def _compute_scales(self) -> list[float]:
        """Return the standard deviation of each metric and of the reward, or the magnitude of one that is constant."""
        means, mean_squares = self._moments / self._window["samples"]
        stds = np.sqrt(np.maximum(mean_squares - means**2, 0))
        scales: list[float] = np.where(stds > _MIN_RELATIVE_STD * abs(means), stds, abs(means)).tolist()
        return scales

    def get_state(self) -> dict[str, Any]:
        names = {"names": list(self.limits), "limits": list(self.limits.values()), "metrics": list(self._metric_names)}
        return names | self._get_arrays()

    @classmethod
    def from_state(cls, saved: Mapping[str, Any]) -> Self:
        """Validate and restore the result of `get_state`."""
        multipliers = cls(validate_constraints(dict(zip(saved["names"], saved["limits"], strict=True))))
        multipliers._allocate_window(validate_metric_names(saved["metrics"]))
        restore_arrays(multipliers._get_arrays(), saved)
        validation.validate_floats("multiplier", multipliers._controllers["multiplier"])
        return multipliers

    def _get_arrays(self) -> dict[str, Any]:
        records = self._controllers, self._shared.reshape(1), self._window.reshape(1)
        fields = {name: view for record in records for name, view in get_field_views(record).items()}
        return fields | {"moments": self._moments}


def _update_controller(controller: np.void, excess: float, remaining_fraction: float) -> None:
    """Set the multiplier in the `_CONTROLLER` record `controller` from its metric's `excess` over the limit."""
    # The magnitude excludes this excess, because it would otherwise bias the mean error when the noise is skewed.
    magnitude = max(float(controller["magnitude"]) or abs(excess), abs(excess) / _MAX_ERROR)
    error = excess / magnitude if magnitude else 0.0
    controller["magnitude"] = magnitude * math.sqrt(1 + _AVERAGING_RATE * (error**2 - 1))

    change = (excess - controller["excess"]) / magnitude if magnitude else 0.0
    for name, product in ("change_variance", change**2), ("change_autocovariance", change * controller["change"]):
        controller[name] += _AVERAGING_RATE * (product - controller[name])
    controller["excess"] = excess
    controller["change"] = change

    integral = controller["integral"] + _INTEGRAL_GAIN * math.sqrt(remaining_fraction) * error
    controller["integral"] = min(max(integral, 0), _MAX_INTEGRAL)
    controller["multiplier"] = _compute_multiplier(controller, error)


def _compute_multiplier(controller: np.void, error: float) -> float:
    """Return λ for a normalized `error`. It is linear in `error`, so that noise does not raise its mean."""
    # While all rewards are 0, any unit of reward gives the same steps.
    unit = (controller["reward_scale"] or 1) / controller["scale"] if controller["scale"] else 0
    return float(unit * _LINEAR_RANGE * max(math.exp(controller["integral"]) * (1 + _PROPORTIONAL_GAIN * error) - 1, 0))
