"""The data that an agent keeps for each open decision, and its saved form."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from .._utils import validation
from .._utils.validation import NO_LIMIT, Array, BoolArray, FloatArray
from ..features import Kind
from .learners import Learners

# The saved key and the dtype of each array field of `DecisionRecord`, in order.
_SAVED_DTYPES = {"observations": "f8", "masks": "?", "critic_states": "f8", "samples": "f8", "parameters": "f8"}


class DecisionRecord(NamedTuple):
    """The step of one decision. Each array has a leading axis of length 1, and shares no memory with the caller."""

    observation: Array  # encoded
    mask: BoolArray | None
    critic_state: FloatArray | None
    sample: FloatArray
    parameters: FloatArray | None  # of the behavior distribution, if the algorithm learns from rollouts
    log_probability: float  # of `sample` under the behavior policy


def serialize_records(records: Collection[DecisionRecord]) -> dict[str, Any]:
    """Concatenate each field of `records`, and store the size of every record's part, which is 0 for None."""
    saved: dict[str, Any] = {"log_probabilities": np.array([record.log_probability for record in records], float)}
    for field_index, (key, dtype) in enumerate(_SAVED_DTYPES.items()):
        parts = [np.ravel(() if (field := record[field_index]) is None else field) for record in records]
        saved[key] = {
            "values": np.concatenate([np.zeros(0), *parts]).astype(dtype),
            "sizes": np.array([len(part) for part in parts], np.int64),
        }
    return saved


def deserialize_records(
    saved: Mapping[str, Any], count: int, learners: Learners, extra_parameter_count: int
) -> Iterator[DecisionRecord]:
    """Yield the `count` records in `saved`. Every index and shape is validated, because the kernel checks none."""
    policy = learners.policy
    mapper = policy.action_mapper
    log_probabilities = validation.validate_floats("log_probabilities", saved["log_probabilities"], (count,))
    columns = [_split_column(key, saved[key], count) for key in _SAVED_DTYPES]
    for values, mask, state, sample, parameters, log_probability in zip(*columns, log_probabilities, strict=True):
        observation = _restore_observation(values[0], learners)
        action_count = policy.observation_encoder.count_actions(observation)
        actions = sample if mapper.space else sample[:, 0] + mapper.first_action
        parameter_count = policy.observation_encoder.count_outputs(observation) + extra_parameter_count
        yield DecisionRecord(
            observation,
            mapper.validate_masks("masks", mask, (1, action_count)) if mask.size else None,
            learners.validate_critic_states("critic_states", state if state.size else None, 1),
            mapper.to_samples("samples", actions, (1,), action_count),
            validation.validate_floats("parameters", parameters, (1, parameter_count))
            if learners.rollout_learner
            else None,
            float(log_probability),
        )


def _split_column(key: str, column: Mapping[str, Any], count: int) -> Iterator[FloatArray]:
    """Yield a copy of each record's part of a saved column, with shape (1, size)."""
    sizes = validation.validate_indices(f"the sizes of {key}", column["sizes"], NO_LIMIT, (count,)).tolist()
    values = validation.validate_floats(key, np.asarray(column["values"], float), (sum(sizes),))
    offset = 0
    for size in sizes:
        yield values[None, offset : offset + size].copy()
        offset += size


def _restore_observation(values: FloatArray, learners: Learners) -> Array:
    """Convert the flat `values` of one encoded observation to a validated batch of one."""
    policy = learners.policy
    feature_kind = policy.kernel_backend.feature_kind
    if feature_kind == Kind.TABULAR:
        return validation.validate_indices("observations", values, len(policy.theta), (1,))
    input_count = policy.observation_encoder.count_inputs()
    if feature_kind == Kind.CANDIDATES:
        return policy.observation_encoder.encode_batch(values.reshape(1, -1, input_count), "observations")
    return values.reshape(1, input_count)
