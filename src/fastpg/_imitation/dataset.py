"""The labeled steps to which a policy is fitted."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .._utils.validation import Array, BoolArray, FloatArray, IntArray


@dataclass(frozen=True)
class Dataset:
    """Encoded observations and the expert's labels. A step has one row, or with candidates one row per candidate.

    Attributes
    ----------
    inputs : ndarray of shape (row_count, input_count) or (row_count,)
        The input vector of each row, or its state index for a table.
    targets : ndarray of shape (row_count, output_count)
        The expert's probability of each discrete action, followed by its continuous actions in the policy's units.
    allowed : bool ndarray of shape (row_count, logit_count)
        The action masks.
    row_counts : ndarray of shape (step_count,)
        Number of rows in each step.
    group_sizes : tuple of int or None
        Sizes of the softmax groups in a row. It is None for candidates, where the rows of a step are one group.
    """

    inputs: Array
    targets: FloatArray
    allowed: BoolArray
    row_counts: IntArray
    group_sizes: tuple[int, ...] | None

    @property
    def step_count(self) -> int:
        return len(self.row_counts)

    @cached_property
    def row_offsets(self) -> IntArray:
        """Index of the first row of each step."""
        return np.cumsum(self.row_counts) - self.row_counts

    def select_steps(self, indices: IntArray) -> Dataset:
        """Return a dataset of the steps at `indices`."""
        counts = self.row_counts[indices]
        new_offsets = np.cumsum(counts) - counts
        rows = np.repeat(self.row_offsets[indices] - new_offsets, counts) + np.arange(counts.sum())
        return Dataset(self.inputs[rows], self.targets[rows], self.allowed[rows], counts, self.group_sizes)

    def reduce_groups(self, operation: np.ufunc, values: Array) -> Array:
        """Reduce `values`, which are shaped like `allowed`, over each softmax group, and broadcast the result back."""
        sizes, offsets = self._groups
        return np.repeat(operation.reduceat(values.ravel(), offsets), sizes).reshape(values.shape)

    @cached_property
    def allowed_counts(self) -> FloatArray:
        """Number of allowed actions in the softmax group of each entry of `allowed`."""
        return self.reduce_groups(np.add, self.allowed.astype(float))

    @cached_property
    def _groups(self) -> tuple[IntArray, IntArray]:
        """The size of each softmax group, and its offset in the flattened `allowed`."""
        sizes = self.row_counts if self.group_sizes is None else np.tile(self.group_sizes, self.step_count)
        return sizes, np.cumsum(sizes) - sizes


def concatenate_datasets(datasets: Sequence[Dataset]) -> Dataset:
    """Return one dataset with the steps of all `datasets`, which must have the same `group_sizes`."""
    return Dataset(
        np.concatenate([dataset.inputs for dataset in datasets]),
        np.concatenate([dataset.targets for dataset in datasets]),
        np.concatenate([dataset.allowed for dataset in datasets]),
        np.concatenate([dataset.row_counts for dataset in datasets]),
        datasets[0].group_sizes,
    )
