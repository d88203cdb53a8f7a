"""The arrays that hold one quantity of a run, the reward or a metric, by episode and by bin of steps."""

import numpy as np

from .._kernel import core
from .._utils import validation
from .._utils.validation import Array, FloatArray, IntArray
from .learners import Learners

_MAX_CHUNK_EPISODES = 1 << 16
_MAX_PREALLOCATED_EPISODES = 1 << 24  # Preallocated pages use no memory until they are written.
_MAX_REWARD_BINS = 1000


class SeriesRecorder:
    """The arrays to which the kernel's `statistics` write. For a metric, a "return" is its total in an episode.

    Attributes
    ----------
    statistics : Statistics
        The limits and counters.
    rates : ndarray
        The rate in each bin of steps. Only the first `statistics.filled_bin_counts[1]` are valid.
    """

    def __init__(self, learners: Learners, episodes: int | None, steps: int | None) -> None:
        self._episode_limit = validation.resolve_limit(episodes)
        self.statistics = core.Statistics(learners.theta[0], self._episode_limit, validation.resolve_limit(steps))

        chunk_capacity = min(_MAX_CHUNK_EPISODES, self._episode_limit, self.statistics.remaining_steps)
        self._chunk_returns = np.empty(chunk_capacity)
        self._chunk_lengths = np.empty(chunk_capacity, np.int64)
        self.statistics.record_returns(self._chunk_returns, 1, False, self._chunk_lengths, None)
        self._returns: FloatArray = np.empty(0)
        self._lengths: IntArray = np.empty(0, np.int64)
        self._episode_count = 0

        has_reward_curve = (learners.is_online or not learners.algorithm) and steps
        self._bin_steps = max(-(-(steps or 0) // _MAX_REWARD_BINS), 1)
        self.rates = np.empty(_MAX_REWARD_BINS if has_reward_curve else 0)
        self._durations = np.empty(len(self.rates))
        self.statistics.record_rewards(self.rates, self._bin_steps, None, self._durations)

    @property
    def returns(self) -> FloatArray:
        return self._returns[: self._episode_count]

    @property
    def lengths(self) -> IntArray:
        return self._lengths[: self._episode_count]

    @property
    def chunk_returns(self) -> FloatArray:
        """The returns of the episodes that finished in the latest chunk."""
        return self._chunk_returns[: self.statistics.filled_bin_counts[0]]

    def begin_chunk(self, max_episode_count: int) -> None:
        """Reset the chunk's arrays, and limit the chunk to `max_episode_count` episodes."""
        self.statistics.rewind_returns(min(len(self._chunk_returns), max_episode_count))

    def end_chunk(self) -> None:
        """Append the chunk's episodes to `returns` and `lengths`."""
        count = self.statistics.filled_bin_counts[0]
        self._returns = self._append_values(self._returns, self._chunk_returns[:count])
        self._lengths = self._append_values(self._lengths, self._chunk_lengths[:count])
        self._episode_count += count

    def _append_values(self, array: Array, values: Array) -> Array:
        """Write `values` after the recorded episodes, and return `array` or its larger replacement."""
        start = self._episode_count
        end = start + len(values)
        if end > len(array):
            limit = self._episode_limit
            larger = np.empty(limit if limit <= _MAX_PREALLOCATED_EPISODES else min(2 * end, limit), array.dtype)
            larger[:start] = array[:start]
            array = larger
        array[start:end] = values
        return array
