"""The class-level properties of an algorithm that determine how the runtime drives it."""

from typing import NamedTuple


class AlgorithmTraits(NamedTuple):
    """The properties that all instances of an algorithm class share.

    Attributes
    ----------
    kernel_name : str
        Name of the kernel module that implements the learner.
    is_online : bool
        Whether the learner processes each step as it arrives, instead of each complete episode.
    has_budget : bool
        Whether the algorithm has a `budget` hyperparameter, over which its schedules run. Training then needs neither
        `episodes` nor `steps`.
    has_adaptive_defaults : bool
        Whether every hyperparameter has a default, and some defaults are resolved from the problem during training.
    records_updates : bool
        Whether each update is recorded in the history of a run.
    has_default_features : bool
        Whether the default policy has a feature map that is specific to the algorithm.
    uses_training_status : bool
        For a `RolloutAlgorithm`, whether `update` reads the training status (budget, step count, update count) from
        `state`, writes its restart requests there, and never modifies the arrays of `state` in place.
    trains_mixed_actions : bool
        Whether the algorithm accepts actions that have both discrete and continuous components.
    max_lane_count : int or None
        For a `RolloutAlgorithm`, the maximum number of lanes on a native environment. None selects the kernel's limit.
    """

    kernel_name: str
    is_online: bool = False
    has_budget: bool = False
    has_adaptive_defaults: bool = False
    records_updates: bool = False
    has_default_features: bool = False
    uses_training_status: bool = False
    trains_mixed_actions: bool = False
    max_lane_count: int | None = None
