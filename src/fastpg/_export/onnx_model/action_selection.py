"""Nodes that convert the logits and the means to the outputs `action` and `probabilities`."""

import itertools
import math

import numpy as np

from ..._spaces.actions import ActionSpace
from ..policy_spec import PolicySpec
from .graph import GraphBuilder, Tensor


def add_action_selection(graph: GraphBuilder, policy: PolicySpec, outputs: Tensor, mask: Tensor | None) -> None:
    """Add the graph's outputs. `outputs` is the product of the features and θ."""
    space = policy.actions
    probabilities = None
    values = []
    components = []
    if space.mask_size:
        logits = graph.select_columns(outputs, range(space.mask_size)) if space.mean_count else outputs
        choices, probabilities = _add_discrete_action(graph, space, logits, mask)
        values.append(graph.cast(choices, np.float64) if space.mean_count else choices)
        components.append(np.flatnonzero(~space.continuous_flags))
    if space.mean_count:
        means = (
            graph.select_columns(outputs, range(space.mask_size, space.output_count)) if space.mask_size else outputs
        )
        values.append(_add_continuous_action(graph, space, means))
        components.append(np.flatnonzero(space.continuous_flags))
    action = graph.add_node("Reshape", graph.merge_columns(values, components), [-1, *space.shape])
    description = "The greedy action, as the environment takes it."
    graph.add_output("action", action, space.dtype, ("batch", *space.shape), description)
    if probabilities:
        description = "The probability of each discrete action, concatenated over the components."
        graph.add_output("probabilities", probabilities, np.float32, ("batch", space.mask_size), description)


def _add_continuous_action(graph: GraphBuilder, space: ActionSpace, means: Tensor) -> Tensor:
    """Return clip(center + scale·mean, low, high), rounded in the components that hold integers."""
    center, scale, low, high = space.affine_map[:, space.continuous_flags]
    means = graph.require_finite(means, "the means must not overflow")
    action = graph.add_node("Add", graph.add_node("Mul", means, scale), center)
    action = graph.add_node("Min", graph.add_node("Max", action, low), high)
    is_integer = space.integer_flags[space.continuous_flags]
    return graph.add_node("Where", is_integer, graph.add_node("Round", action), action) if is_integer.any() else action


def _add_discrete_action(
    graph: GraphBuilder, space: ActionSpace, logits: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the most probable value of each component as int64, and the probabilities.

    Components with the same number of values share their nodes, so the graph stays small and needs no padding.
    """
    group_sizes = np.array(space.group_sizes)
    sizes = np.unique(group_sizes).tolist()
    components = [np.flatnonzero(group_sizes == size) for size in sizes]
    columns = [
        space.group_offsets[indices, None] + np.arange(size) for indices, size in zip(components, sizes, strict=True)
    ]
    if mask:
        logits = graph.add_node("Where", mask, logits, 0.0)  # a masked logit may overflow
    logits = graph.require_finite(logits, "the logits must not overflow")
    if mask:
        counts = graph.cast(mask, np.float32)
        is_any_allowed = graph.concatenate_columns(
            [
                graph.add_node("ReduceMax", graph.select_columns(counts, block), axes=[2], keepdims=0)
                for block in columns
            ]
        )
        requirement = "mask must allow an action, and is required if the policy stores none for the observation"
        logits = graph.require_all(graph.cast(is_any_allowed, bool), requirement, logits)
        logits = graph.add_node("Where", mask, logits, -math.inf)

    choices = []
    probabilities = []
    for block in columns:
        groups = graph.select_columns(logits, block)  # (batch, components, size)
        choices.append(graph.add_node("ArgMax", groups, axis=2, keepdims=0))  # a tie goes to the lowest index
        probabilities.append(graph.add_node("Reshape", graph.add_node("Softmax", groups, axis=2), [-1, block.size]))
    first_values = np.array(list(itertools.compress(space.low, ~space.continuous_flags)), np.int64)
    action = graph.add_node("Add", graph.merge_columns(choices, components), first_values)
    return action, graph.merge_columns(probabilities, columns)
