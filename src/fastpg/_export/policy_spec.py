"""The description of a policy from which an exported file is generated."""

from typing import NamedTuple

from .._spaces.actions import ActionSpace
from .._spaces.observations import Space
from .._utils.validation import FloatArray
from ..features import FeatureMap, Kind
from ..policies.stored_masks import StoredMasks


class PolicySpec(NamedTuple):
    """The parameters, spaces and stored masks of a policy."""

    label: str  # for the file's description
    theta: FloatArray
    kind: Kind
    features: FeatureMap | None  # None if the policy has no feature map
    space: Space  # of raw observations
    actions: ActionSpace
    masks: StoredMasks | None
    observation_names: tuple[str, ...] | None = None
