"""Conversion of algorithms, feature maps, policies and environments to and from trees of JSON values and arrays.

Deserialization calls the constructors, which validate the values.
"""

from collections.abc import Hashable, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

from .. import algorithms, envs, features
from .._spaces import actions
from .._spaces.actions import ActionSpace
from .._spaces.observations import Space
from .._utils import validation
from ..features.compiled import Jitted
from ..policies import LinearGaussian, LinearMixed, LinearSoftmax, Policy, StateActionSoftmax, TabularSoftmax
from ..policies.stored_masks import read_masks
from .user_algorithms import deserialize_user_algorithm, serialize_user_algorithm

_ALGORITHMS: list[Any] = [
    cls for cls in vars(algorithms).values() if is_dataclass(cls) and cls is not algorithms.RolloutAlgorithm
]
_FEATURE_MAPS = [cls for cls in features.FeatureMap.__subclasses__() if cls.__module__.startswith("fastpg.")]
_CLASSIC_ENVS = [envs.BuiltIn, *envs.classic.NATIVE_IMPLEMENTATIONS.values()]
_TABLES = [envs.TabularMDP, envs.Bandit]
_POLICIES = [TabularSoftmax, LinearSoftmax, StateActionSoftmax, LinearGaussian, LinearMixed]
_INTEGER_DTYPES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
# The only classes that a file can name.
_CLASSES: dict[str, Any] = {
    cls.__name__: cls for cls in (*_ALGORITHMS, *_FEATURE_MAPS, *_CLASSIC_ENVS, *_TABLES, *_POLICIES)
}


def serialize_component(component: object) -> Any:
    """Return the class name and constructor arguments of `component`. Any other value is returned unchanged."""
    cls = next((cls for cls in type(component).__mro__ if _CLASSES.get(cls.__name__) is cls), None)
    if isinstance(component, algorithms.RolloutAlgorithm) and cls is not type(component):
        return serialize_user_algorithm(component)
    if cls is None:
        return component
    if isinstance(component, Policy | features.FeatureMap):
        return component.to_saved_tree()
    return {
        "class": cls.__name__,
        "arguments": {
            name: serialize_component(value) for name, value in _get_constructor_arguments(component).items()
        },
    }


def deserialize_component(tree: Any, user_code: Sequence[object] = ()) -> Any:
    """Construct the component that `tree` describes.

    `user_code` holds the user's algorithms and compiled feature maps, because a file contains no code.
    """
    if isinstance(tree, list) and any(isinstance(item, dict) for item in tree):
        return [deserialize_component(item, user_code) for item in tree]
    if not isinstance(tree, dict):
        return tree
    if "rule" in tree:
        return deserialize_user_algorithm(tree, user_code)
    cls, arguments = (
        _CLASSES[tree["class"]],
        {name: deserialize_component(item, user_code) for name, item in tree["arguments"].items()},
    )
    if cls in _POLICIES and not getattr(arguments["theta"], "ndim", 0):  # a scalar would fill a θ of any size
        raise ValueError(f"theta must be an array; got {arguments['theta']!r:.80}")
    if cls is LinearMixed:
        arguments["action_space"] = _deserialize_action_space(tree["actions"])
    component = getattr(cls, "from_saved_arguments", cls)(**arguments)
    if cls is Jitted:
        return next(
            (item for item in user_code if isinstance(item, Jitted) and item.matches_saved_map(component)), component
        )
    if isinstance(component, Policy):
        component.observation_encoder.space = tree["space"] and component.observation_encoder.resolve_space(
            _deserialize_observation_space(tree["space"])
        )
        component.observation_names = tree.get("observation_names")
        component.action_mapper.first_action = validation.validate_count(
            "first_action", tree["first_action"], -validation.NO_LIMIT
        )
        if "action_dtype" in tree:
            component.action_mapper.dtype = validation.validate_option(
                "action_dtype", tree["action_dtype"], *_INTEGER_DTYPES
            )
        if isinstance(component, StateActionSoftmax) and "candidates" in tree:
            component.observation_encoder.candidate_count = validation.validate_count("candidates", tree["candidates"])
        if component.action_mapper.space:
            component.action_mapper.adopt_space(_deserialize_action_space(tree["actions"]))
        component.observation_encoder.store_masks(read_masks(**tree["masks"]) if tree.get("masks") else None)
    return component


def _get_constructor_arguments(component: Any) -> dict[str, Any]:
    if isinstance(component, envs.Bandit):
        return {
            "means": component.means,
            "std": 0 if (std := component.kernel_backend.arrays.reward_std) is None else std,
            "horizon": component.horizon,
        }
    if isinstance(component, envs.TabularMDP):
        names = "probability", "next_state", "reward", "terminal", "start", "horizon", "observation", "mask"
        return {name: getattr(component, name) for name in names}
    if type(component) is envs.BuiltIn:
        return {"name": component.kernel_backend.name, "horizon": component.horizon}
    if isinstance(component, envs.NativeEnv):
        return {"horizon": component.horizon}
    return {field.name: getattr(component, field.name) for field in fields(component) if field.init}


def _deserialize_action_space(tree: dict[str, Any]) -> ActionSpace:
    if "parts" in tree:
        parts = [_deserialize_action_space(part) for part in tree["parts"]]
        return actions.create_composite_actions(parts, _deserialize_keys(tree["keys"]))
    low, high = (tuple(tree[name].tolist()) for name in ("low", "high"))
    return actions.validate_action_space(ActionSpace(tree["name"], tuple(tree["shape"]), low, high, tree["dtype"]))


def _deserialize_keys(keys: list[Any]) -> tuple[Hashable, ...]:
    return tuple(tuple(key) if isinstance(key, list) else key for key in keys)


def _deserialize_observation_space(values: list[Any]) -> Space:
    kind, shape, low, high, parts, keys = values
    keys = _deserialize_keys(keys)
    return Space(kind, tuple(shape), tuple(low), tuple(high), tuple(map(_deserialize_observation_space, parts)), keys)
