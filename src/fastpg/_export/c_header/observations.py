"""C code that validates a raw observation and encodes it as the table index `row` or the input vector `x`."""

import numpy as np

from ...features import Kind
from ..layout import iterate_leaves
from ..policy_spec import PolicySpec
from .c_source import Tables, render_block

_CONTINUOUS = """
    for (long i = 0; i < $size; i++) {
        if (!isfinite(observation[$start + i])) return -2;
        $encode
    }
"""
_DISCRETE = """
    for (long i = 0; i < $size; i++) {
        double digit = observation[$start + i] - low[i];
        if (!(digit >= 0 && digit < count[i]) || digit > floor(digit)) return -2;
        $encode
    }
"""


def render_encoding(policy: PolicySpec) -> str:
    is_tabular = policy.kind == Kind.TABULAR
    buffer_size = (
        policy.space.vector_size if policy.features and policy.space.kind != "box" else 0
    )  # A Box needs no copy.
    if is_tabular:
        blocks = ["long row = 0;"]
    elif buffer_size:
        blocks = [f"double x[{buffer_size}] = {{0}};"]
    else:
        blocks = ["const double *x = observation;"]
    offset = 0
    for label, leaf, start in iterate_leaves(policy.space):
        tables: Tables = {}
        if leaf.kind != "box":
            tables = {"low": np.array(leaf.low, float), "count": np.array(leaf.category_counts, float)}
        if is_tabular:
            statement = "row = row * (long)count[i] + (long)digit;"
        elif leaf.kind == "discrete":
            tables["offset"] = offset + np.cumsum([0, *leaf.category_counts[:-1]])
            statement = "x[offset[i] + (long)digit] = 1;"
        elif buffer_size:
            statement = f"x[{offset} + i] = observation[{start} + i];"
        else:
            statement = "/* x points to the observation, so no copy is needed. */"
        if leaf.low:
            template = _CONTINUOUS if leaf.kind == "box" else _DISCRETE
            blocks.append(render_block(label, template, tables, size=len(leaf.low), start=start, encode=statement))
        offset += leaf.vector_size
    return "\n".join(blocks)
