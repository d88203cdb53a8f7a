"""Nodes that validate a batch of raw observations, and encode it as table indices or input vectors."""

from typing import NamedTuple

import numpy as np

from ..._spaces.observations import Space
from ...features import Kind
from ..layout import iterate_leaves
from ..policy_spec import PolicySpec
from .graph import GraphBuilder, Tensor

_MAX_EXACT_INTEGER = 2**24  # float32 represents every integer up to this magnitude


class Observations(NamedTuple):
    """The tensors of a validated batch of observations."""

    raw: Tensor  # float64, (batch, raw size)
    encoded: Tensor  # for a table, int64 row indices of shape (batch,); otherwise float64, (batch, vector size)


def add_encoding(graph: GraphBuilder, policy: PolicySpec) -> Observations:
    """Add the input `observation`, and the nodes that validate and encode it."""
    space = policy.space
    shape = "batch", space.value_count
    observation = graph.add_input("observation", np.float32, shape, "The flattened observation of the environment.")
    raw = _add_validation(graph, space, graph.cast(observation, np.float64))
    if policy.kind == Kind.TABULAR:
        return Observations(raw, _add_row_index(graph, space, raw))
    return Observations(raw, _add_one_hot_encoding(graph, space, raw))


def _add_validation(graph: GraphBuilder, space: Space, raw: Tensor) -> Tensor:
    raw = graph.require_finite(raw, "observation must be finite")
    columns: list[int] = []
    bounds: list[tuple[float, float]] = []
    for label, leaf, start in iterate_leaves(space):
        if leaf.kind == "box":
            continue
        if (largest := max(map(abs, leaf.low + leaf.high), default=0)) > _MAX_EXACT_INTEGER:
            raise ValueError(
                f"the integers of {label} must be within ±{_MAX_EXACT_INTEGER:,}, because an ONNX model takes them "
                f"as float32; got a bound of magnitude {largest:,}. Use export_c, or a space that starts at 0"
            )
        columns += range(start, start + len(leaf.low))
        bounds += zip(leaf.low, leaf.high, strict=True)
    if not columns:
        return raw
    low, high = np.array(bounds, float).T
    values = graph.select_columns(raw, columns)
    nearest = graph.add_node("Min", graph.add_node("Max", graph.add_node("Floor", values), low), high)
    return graph.require_all(graph.add_node("Equal", values, nearest), "observation must be in its discrete space", raw)


def _add_row_index(graph: GraphBuilder, space: Space, raw: Tensor) -> Tensor:
    """Compute the mixed-radix index in which the last component varies fastest."""
    leaves = [leaf.space for leaf in iterate_leaves(space)]
    low = np.array([bound for leaf in leaves for bound in leaf.low], np.int64)
    counts = [count for leaf in leaves for count in leaf.category_counts]
    strides = np.cumprod([1, *counts[:0:-1]])[::-1]
    digits = graph.add_node("Sub", graph.cast(raw, np.int64), low)
    return graph.add_node("ReduceSum", graph.add_node("Mul", digits, strides), [1], keepdims=0)


def _add_one_hot_encoding(graph: GraphBuilder, space: Space, raw: Tensor) -> Tensor:
    """Replace each discrete component by its one-hot vector, and keep the other components."""
    leaves = [leaf.space for leaf in iterate_leaves(space)]
    if all(leaf.kind != "discrete" for leaf in leaves):
        return raw
    categories = [  # of each raw component, with one NaN if it is not encoded
        np.arange(low, high + 1.0) if leaf.kind == "discrete" else np.array([np.nan])
        for leaf in leaves
        for low, high in zip(leaf.low, leaf.high, strict=True)
    ]
    column_categories = np.concatenate(categories)
    repeated = graph.select_columns(raw, np.repeat(np.arange(len(categories)), list(map(len, categories))))
    one_hot = graph.cast(graph.add_node("Equal", repeated, column_categories), np.float64)
    is_copied = np.isnan(column_categories)
    if not is_copied.any():
        return one_hot
    return graph.add_node("Add", one_hot, graph.add_node("Mul", repeated, is_copied.astype(float)))
