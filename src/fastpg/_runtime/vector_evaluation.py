"""The results of an evaluation on a vector environment that the kernel's statistics do not record."""

from collections.abc import Sequence

import numpy as np

from .._utils.samples import Rates
from .._utils.validation import Array, IntArray
from ..runs import UnfinishedEpisode


class VectorEvaluation:
    """The totals of each sub-environment, and the earliest episode that the step limit truncated."""

    def __init__(self, env_count: int) -> None:
        self._rewards = np.zeros(env_count)
        self._durations = np.zeros(env_count)
        self._first_truncated: tuple[int, float, int] | None = None  # start step, total reward and length
        self.unfinished_metrics: list[float] = []  # that episode's total of each metric

    def add_step(self, indices: IntArray | None, rewards: Array, durations: Array | None) -> None:
        """Add a step of the sub-environments at `indices`, or of all if it is None. Durations default to 1."""
        selection = slice(None) if indices is None else indices
        self._rewards[selection] += rewards
        self._durations[selection] += 1 if durations is None else durations

    def add_truncated_episode(self, start_step: int, total_reward: float, length: int, metrics: list[float]) -> None:
        if self._first_truncated is None or start_step < self._first_truncated[0]:
            self._first_truncated = start_step, total_reward, length
            self.unfinished_metrics = metrics

    def compute_rates(self, step_count: int) -> Rates:
        """Return the reward rate of each sub-environment that has taken one of the `step_count` steps."""
        durations = self._durations[:step_count].copy()
        return Rates(self._rewards[:step_count] / np.where(durations > 0, durations, np.inf), durations)

    def find_unfinished_episode(self, start_steps: Sequence[int]) -> UnfinishedEpisode | None:
        """Return the earliest truncated episode, ranked among the `start_steps` of the finished episodes."""
        if self._first_truncated is None:
            return None
        start_step, total_reward, length = self._first_truncated
        return UnfinishedEpisode(int(np.count_nonzero(np.array(start_steps) < start_step)), total_reward, length)
