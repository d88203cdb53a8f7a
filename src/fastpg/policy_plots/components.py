"""The scalar components of a batch of actions, of which a policy plot shows one."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from .._spaces.actions import Action, ActionSpace, create_discrete_actions
from .._utils import validation
from .._utils.validation import FloatArray
from ..policies import Policy


class Component(NamedTuple):
    """One scalar component of the actions."""

    name: str
    values: FloatArray  # in each action of the batch
    choices: range  # the possible values, which is empty for a continuous component


def select_component(policy: Policy, actions: Action, key: object) -> tuple[Component, slice]:
    """Return the component of `actions` that has the name or index `key`, and its columns of the probabilities."""
    mapper = policy.action_mapper
    space = mapper.space or create_discrete_actions(policy.n_actions, mapper.first_action)
    components = list(_split_actions(space, actions, ""))
    names = [component.name for component in components]
    if not isinstance(key, str):
        index = validation.validate_count("component", key, -len(names), len(names) - 1) % len(names)
    elif key in names:
        index = names.index(key)
    else:
        raise ValueError(f"component must be an index or one of {names!r:.300}; got {key!r}")
    start = sum(len(component.choices) for component in components[:index])
    return components[index], slice(start, start + len(components[index].choices))


def _split_actions(space: ActionSpace, actions: Action, name: str) -> Iterator[Component]:
    """Yield the components in the order of the space, with names such as "mode", "power[1]" and "action[0]"."""
    if isinstance(actions, Mapping):
        for part, key in zip(space.parts, space.keys, strict=True):
            yield from _split_actions(part, actions[key], f"{name}.{key}" if name else str(key))
        return
    name = name or "action"
    if isinstance(actions, tuple):
        for i, part in enumerate(space.parts):
            yield from _split_actions(part, actions[i], f"{name}[{i}]")
        return
    columns = np.reshape(actions, (-1, space.size)).astype(float).T
    for i, (values, low, high) in enumerate(zip(columns, space.low, space.high, strict=True)):
        choices = range(0) if space.is_continuous else range(int(low), int(high) + 1)
        yield Component(f"{name}[{i}]" if space.size > 1 else name, values, choices)
