"""The input `mask`, and the nodes that supply the policy's default mask if the caller omits it."""

import numpy as np

from ...features import Kind
from ..default_masks import MaskInObservation, MasksByState, MasksByVector, RequiredMask, find_default_mask
from ..policy_spec import PolicySpec
from .graph import GraphBuilder, Tensor
from .observations import Observations

_DESCRIPTION = "True for each allowed action, with a row for each observation."


def add_mask(graph: GraphBuilder, policy: PolicySpec, observations: Observations, is_padded: bool) -> Tensor | None:
    """Return the bool mask of shape (batch, mask size), or None if the model has no masks.

    `is_padded` adds an optional mask to a policy that was trained without masks, for its unused candidate rows.
    """
    mask_size = policy.actions.mask_size
    match find_default_mask(policy, np.float32):
        case RequiredMask():
            return graph.add_input("mask", bool, ("batch", mask_size), _DESCRIPTION)
        case MaskInObservation(columns):
            default = graph.add_node(
                "Or", graph.cast(graph.select_columns(observations.raw, columns), bool), columns < 0
            )
        case MasksByState(allowed, first_state):
            if policy.kind == Kind.TABULAR:
                states = graph.cast(observations.encoded, np.float64)
            else:
                states = graph.add_node("Sub", graph.select_columns(observations.raw, 0), first_state)
            rows = graph.add_node("Floor", graph.add_node("Clip", states, 0.0, len(allowed) - 1.0))
            is_stored = graph.add_node("Unsqueeze", graph.add_node("Equal", rows, states), [1])
            default = graph.add_node("And", graph.add_node("Gather", allowed, graph.cast(rows, np.int64)), is_stored)
        case MasksByVector() as masks:
            default = _add_vector_lookup(graph, masks, observations.encoded)
        case None if is_padded:
            default = graph.add_node("Or", _add_false_column(graph, observations.raw), np.ones(mask_size, bool))
        case _:
            return None

    # An initializer makes the input optional. It has no rows, so the leading rows are then those of the default.
    mask = graph.add_input("mask", bool, ("mask_batch", mask_size), f"Optional. {_DESCRIPTION}")
    graph.add_constant(np.zeros((0, mask_size), bool), mask)
    batch_size = graph.add_node("Gather", graph.add_node("Shape", observations.raw), [0])
    mask_count = graph.add_node("Gather", graph.add_node("Shape", mask), [0])
    is_omitted = graph.cast(graph.add_node("Equal", mask_count, 0), np.int64)
    default_rows = graph.add_node("Slice", default, [0], graph.add_node("Mul", batch_size, is_omitted), [0])
    return graph.add_node("Concat", mask, default_rows, axis=0)


def _add_false_column(graph: GraphBuilder, raw: Tensor) -> Tensor:
    """Return a bool tensor of shape (batch, 1) that is all false, because validated observations are finite."""
    return graph.add_node("Equal", graph.select_columns(raw, [0]), np.inf)


def _add_vector_lookup(graph: GraphBuilder, masks: MasksByVector, vectors: Tensor) -> Tensor:
    """Look up each vector by an unrolled binary search. The mask of a vector that is not stored is all false."""
    keys = graph.add_constant(masks.keys)
    last_row = len(masks.keys) - 1

    def compare_with_keys(rows: Tensor) -> Tensor:
        """Return the sign of the first nonzero element of vector − key, or 0, with shape (batch, 1)."""
        row_keys = graph.add_node("Gather", keys, graph.add_node("Squeeze", rows, [1]))
        signs = graph.cast(graph.add_node("Sign", graph.add_node("Sub", vectors, row_keys)), np.float32)
        first_difference = graph.add_node("ArgMax", graph.add_node("Abs", signs), axis=1)
        return graph.cast(graph.add_node("GatherElements", signs, first_difference, axis=1), np.int64)

    # Invariant: the key in `rows` is the first key, or is at most the vector.
    rows = graph.cast(_add_false_column(graph, vectors), np.int64)
    for bit in reversed(range(last_row.bit_length())):
        probes = graph.add_node("Min", graph.add_node("Add", rows, 1 << bit), last_row)
        rows = graph.add_node("Where", graph.add_node("Less", compare_with_keys(probes), 0), rows, probes)
    is_stored = graph.add_node("Equal", compare_with_keys(rows), 0)
    row_masks = graph.add_node("Gather", masks.allowed, graph.add_node("Squeeze", rows, [1]))
    return graph.add_node("And", row_masks, is_stored)
