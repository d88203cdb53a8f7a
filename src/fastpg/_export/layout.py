"""The layouts of the flattened observation and action of an exported policy."""

import json
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from .._spaces.actions import ActionSpace
from .._spaces.observations import Space
from .policy_spec import PolicySpec


class Leaf(NamedTuple):
    """A space that has no subspaces, with the index of its first value in the flattened observation."""

    label: str
    space: Space
    start: int


def iterate_leaves(space: Space, label: str = "observation", start: int = 0) -> Iterator[Leaf]:
    if not space.parts:
        yield Leaf(label, space, start)
    for key, subspace in zip(space.part_keys, space.parts, strict=True):
        yield from iterate_leaves(subspace, _format_subscript(label, key), start)
        start += subspace.value_count


def format_observation_layout(policy: PolicySpec) -> str:
    """Return a line with the offset, type and shape of each leaf, followed by a line for each named input."""
    lines = [
        f"offset {start}: {label}, {'real' if leaf.kind == 'box' else 'integer'}, shape {leaf.shape}"
        for label, leaf, start in iterate_leaves(policy.space)
    ]
    lines += [f"  input {i}: {quote_for_comment(name)}" for i, name in enumerate(policy.observation_names or ())]
    return "\n".join(lines)


def format_action_layout(space: ActionSpace, label: str = "action", start: int = 0) -> str:
    """Return a line with the offset, type and shape of each leaf of a flattened action."""
    if not space.parts:
        return f"offset {start}: {label}, {'integer' if space.is_integer else 'real'}, shape {space.shape}"
    lines = []
    for key, part in zip(space.part_keys, space.parts, strict=True):
        lines.append(format_action_layout(part, _format_subscript(label, key), start))
        start += part.size
    return "\n".join(lines)


def _format_subscript(label: str, key: Hashable) -> str:
    subscript = quote_for_comment(key) if isinstance(key, str) else quote_for_comment(repr(key))[1:-1]
    return f"{label}[{subscript}]"


def quote_for_comment(text: str) -> str:
    """Return `text` as an ASCII JSON string that cannot end a C comment or contain a trigraph."""
    return json.dumps(text).replace("*", r"\u002a").replace("?", r"\u003f")
