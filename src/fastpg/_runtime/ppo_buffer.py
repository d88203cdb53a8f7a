"""The buffer in which the kernel collects PPO's transitions. `_kernel/rollout/buffer.pxd` describes its arrays."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from .._kernel import core, load_module
from .._utils import validation
from .._utils.validation import Array, BoolArray, IntArray
from ..algorithms import Algorithm, AlgorithmTraits
from ..algorithms.estimation import NO_ROW, TRANSITION
from ..features import Kind
from ..features.mlp import MAX_DENSE_INPUTS
from ..policies import Policy
from .interfaces import TransitionBuffer

_TABLE_DTYPES = {"values": "f8", "indices": "i4", "row_ends": "i8"}
# The saved key and the dtype of each array, in the kernel's order.
_DTYPES: dict[str, Any] = {"transitions": TRANSITION, "actions": "f4", "masks": "u1", "latest_rows": "i8"}
_DTYPES |= {f"{table}_{name}": dtype for table in ("observation", "feature") for name, dtype in _TABLE_DTYPES.items()}
_ARRAY_INDICES = {name: index for index, name in enumerate(_DTYPES)}

type TableShape = tuple[int, bool]  # the width, and whether the table is sparse


@dataclass(frozen=True, eq=False, repr=False)
class CollectForPPO(Algorithm):
    """An algorithm that only collects transitions in a `PPOBuffer`. A separate learner updates the policy."""

    traits = AlgorithmTraits("ppo_collector", is_online=True, trains_mixed_actions=True)


def get_table_shapes(policy: Policy) -> tuple[TableShape, TableShape | None]:
    """Return the shapes of the critic's inputs and the policy's, with None if the policy shares the critic's."""
    if policy.kernel_backend.feature_kind == Kind.TABULAR:
        return (len(policy.theta), True), None
    width = policy.observation_encoder.count_inputs()
    if policy.kernel_backend.feature_kind == Kind.CANDIDATES:
        return _get_shape(2 * width + 1), _get_shape(width)
    if policy.kernel_backend.get_mlp():
        return _get_shape(width), None
    feature_count = policy.kernel_backend.get_kernel_features().size
    return _get_shape(width), (
        feature_count,
        True,
    ) if policy.kernel_backend.feature_kind == Kind.SPARSE else _get_shape(feature_count)


def _get_shape(width: int) -> TableShape:
    return width, width > MAX_DENSE_INPUTS


class PPOBuffer(TransitionBuffer):
    """A `TransitionBuffer` whose arrays belong to its `kernel` object. `kernel_learners`, if given, collect into it."""

    def __init__(self, policy: Policy, kernel_learners: core.Learners | None = None) -> None:
        self._policy = policy
        self.observation_shape, self.feature_shape = get_table_shapes(policy)
        self._has_candidates = policy.kernel_backend.feature_kind == Kind.CANDIDATES
        self._action_size = policy.action_mapper.space.size if policy.action_mapper.space else 1
        self._logit_count = policy.theta[0].size - policy.kernel_backend.mean_count
        self.kernel = load_module("ppo_collector").RolloutBuffer(
            self.observation_shape, self.feature_shape, self._has_candidates, self._action_size, self._logit_count
        )
        self.address: int = self.kernel.address
        if kernel_learners is not None:
            ignores_features = self.feature_shape is None or self._has_candidates
            kernel_learners.set_algorithm_context(self, ignores_features)

    @property
    def size(self) -> int:
        return int(self.kernel.target_count)

    @property
    def transition_count(self) -> int:
        return int(self.kernel.count)

    @property
    def is_full(self) -> bool:
        return bool(self.kernel.count >= self.kernel.target_count)

    def reserve_capacity(self, slot_count: int, action_count: int) -> None:
        """Do nothing, since the kernel grows the arrays itself."""

    def clear_transitions(self, size: int) -> None:
        self.kernel.clear(size)

    def read_array(self, name: str) -> Array:
        return np.frombuffer(self.kernel.read_array(_ARRAY_INDICES[name]), _DTYPES[name])

    def get_episode_ends(self) -> BoolArray:
        return np.asarray(self.read_array("transitions")["ends_episode"] != 0)

    def _merge_transitions(
        self, sources: Sequence[PPOBuffer], source_indices: IntArray, indices: IntArray, slot_indices: IntArray
    ) -> None:
        """For each k, append transition `indices[k]` of `sources[source_indices[k]]` to slot `slot_indices[k]`."""
        arrays = (np.ascontiguousarray(array, np.int64) for array in (source_indices, indices, slot_indices))
        self.kernel.merge_transitions([source.kernel for source in sources], *arrays)

    def merge_arrays(self, lanes: Sequence[Mapping[str, Array]], lane_indices: IntArray, indices: IntArray) -> None:
        buffers = [PPOBuffer(self._policy) for _ in lanes]
        for buffer, arrays in zip(buffers, lanes, strict=True):
            buffer.write_arrays(arrays)
        self._merge_transitions(buffers, lane_indices, indices, lane_indices)

    def unlink_slots(self, slot_indices: Iterable[int]) -> None:
        self.kernel.unlink_slots(list(slot_indices))

    def read_rewards_and_elapsed(self) -> tuple[Array, Array]:
        transitions = self.read_array("transitions")
        return transitions["reward"], transitions["elapsed"]

    def interleave_shards(self, shards: Mapping[tuple[int, ...], Self], slot_indices: IntArray) -> tuple[Array, Array]:
        vector_step_count = sum(shard.transition_count for shard in shards.values()) // len(slot_indices)
        shard_indices, indices = np.empty((2, vector_step_count, len(slot_indices)), np.int64)
        rewards, elapsed = np.empty((2, vector_step_count, len(slot_indices)))
        for shard_index, (positions, shard) in enumerate(shards.items()):
            transitions = shard.read_array("transitions").reshape(vector_step_count, -1)
            shard_indices[:, positions] = shard_index
            indices[:, positions] = np.arange(shard.transition_count).reshape(vector_step_count, -1)
            rewards[:, positions] = transitions["reward"]
            elapsed[:, positions] = transitions["elapsed"]
        slots = np.tile(slot_indices, vector_step_count)
        self._merge_transitions(list(shards.values()), shard_indices.ravel(), indices.ravel(), slots)
        return rewards.ravel(), elapsed.ravel()

    def read_arrays(self) -> dict[str, Array]:
        return {name: self.read_array(name) for name in _DTYPES}

    def write_arrays(self, arrays: Mapping[str, Array]) -> None:
        """Replace the contents by those of `read_arrays`, with no validation."""
        self.kernel.write_arrays([arrays[name].tobytes() for name in _DTYPES])

    def validate_arrays(self, arrays: Mapping[str, Any]) -> None:
        """Reject saved arrays that would make the kernel read out of bounds."""
        for name, dtype in _DTYPES.items():
            if not isinstance(arrays[name], np.ndarray) or arrays[name].dtype != dtype or arrays[name].ndim != 1:
                raise ValueError(f"{name} must be a one-dimensional array of {np.dtype(dtype)}")
        transitions = arrays["transitions"]
        row_count = _count_valid_rows(arrays, "observation", self.observation_shape)
        policy_row_count = _count_valid_rows(arrays, "feature", self.feature_shape or (1, False))
        if self.feature_shape is None:
            policy_row_count = row_count
        validation.validate_indices("row", transitions["row"], row_count)
        validation.validate_indices("next_row", transitions["next_row"] - NO_ROW, row_count + 1)
        validation.validate_indices("latest_rows", arrays["latest_rows"] - NO_ROW, row_count + 1)
        first_rows = transitions["policy_row"]
        counts = transitions["policy_row_count"]
        validation.validate_indices("policy_row", first_rows, policy_row_count)
        validation.validate_indices("policy_row_count", counts - 1, policy_row_count if self._has_candidates else 1)
        validation.validate_indices("policy_row + policy_row_count", first_rows + counts, policy_row_count + 1)
        validation.validate_floats("actions", arrays["actions"], (len(transitions) * self._action_size,))
        flag_count = len(arrays["masks"])
        if flag_count > len(transitions) * self._logit_count or flag_count % max(self._logit_count, 1):
            raise ValueError(
                f"masks must have at most {len(transitions)} rows of {self._logit_count} values; "
                f"got {flag_count} values"
            )


def _count_valid_rows(arrays: Mapping[str, Array], table: str, shape: TableShape) -> int:
    """Return the number of rows in a saved table, or raise ValueError if its arrays are inconsistent."""
    values, indices, row_ends = (arrays[f"{table}_{name}"] for name in _TABLE_DTYPES)
    width, is_sparse = shape
    if is_sparse:
        validation.validate_indices(f"{table}_indices", indices, width, values.shape)
        validation.validate_indices(f"{table}_row_ends", row_ends, len(values) + 1)
        if (np.diff(row_ends) >= 0).all() and row_ends.max(initial=0) == len(values):
            return len(row_ends)
    elif len(values) % width == 0 and len(indices) == len(row_ends) == 0:
        return len(values) // width
    raise ValueError(f"the {table} table must consist of complete rows of width {width}")
