"""The interface between a policy and the kernel."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from .._kernel import core, get_vtable_address
from .._kernel.registry import DISTRIBUTIONS, LINEAR_PRODUCTS
from .._spaces.actions import ActionSpace, create_discrete_actions
from .._utils import validation
from .._utils.memory import pad_rows
from .._utils.validation import Array, FloatArray
from ..errors import Status, TrainingError, create_error
from ..features import MLP, FeatureMap, Hinges, Kind

_MAX_ABS_LOG_STD = 300  # as in the kernel
_MAX_MULTI_LANE_FEATURES = 1 << 16  # from this feature count, queries use one episode slot, to bound their memory
_ROUNDING_OFFSET = 1.5 * 2.0**52  # adding and subtracting it rounds a double to an integer
_DISCRETE_ACTIONS = create_discrete_actions(1)  # its size is irrelevant to the selection of a distribution


class HingeMap(NamedTuple):
    """A kernel feature map for `Hinges`, with the writable parameter array that it reads."""

    kernel_map: core.FeatureMap
    parameters: Array


class KernelBackend:
    """The parameters and the lock of one policy, and the factory of the kernel objects that use them.

    Attributes
    ----------
    theta : ndarray
        The policy's parameters, aligned for the kernel.
    feature_kind : Kind
        Representation of the features that θ multiplies.
    features : FeatureMap or None
        The feature map. It is None for a table, and for candidates that θ multiplies directly.
    mean_count : int
        Number of Gaussian means, which are the last columns of θ. If there are any, the last row of θ holds ln σ.
    shared_state : core.Shared
        The lock on θ, the default masks and the action map, which all learners of the policy share.
    """

    _action_space: ActionSpace | None = None  # None for discrete actions
    mean_count = 0

    def __init__(self, theta: FloatArray, feature_kind: Kind, features: FeatureMap | None) -> None:
        self.theta = theta
        self.feature_kind = feature_kind
        self.features = features
        self.shared_state = core.SharedPolicyState()

    def get_mlp(self) -> MLP | None:
        """Return the feature map if it is an `MLP`, whose layers `PPO` trains together with θ."""
        return self.features if isinstance(self.features, MLP) else None

    def set_action_space(self, space: ActionSpace) -> None:
        """Make every learner of this policy map its samples into `space`, which is not `Discrete`."""
        is_rounded = space.integer_flags & space.continuous_flags
        rows = pad_rows(np.vstack([space.affine_map, _ROUNDING_OFFSET * is_rounded]))
        self.check_status(self.shared_state.set_action_map(rows, bool(is_rounded.any())))
        self._action_space = space
        self.mean_count = space.mean_count

    def get_kernel_features(self) -> core.FeatureMap:
        """Return the kernel's implementation of the policy's feature map."""
        row_count = len(self.theta)
        if self.feature_kind == Kind.TABULAR:
            return core.FeatureMap(0, Kind.TABULAR, 0, row_count, 1, None, None)
        if self.features is None:
            return core.FeatureMap(0, Kind.CANDIDATES, row_count, row_count, row_count, None, None)
        if self.feature_kind == Kind.CANDIDATES:
            sizes = self.features.n_inputs, row_count, row_count
            return core.FeatureMap(
                get_vtable_address("mlp"), Kind.CANDIDATES, *sizes, *self.features.get_kernel_parameters()
            )
        return self.hinge_map.kernel_map if isinstance(self.features, Hinges) else self.features.kernel_map

    @cached_property
    def hinge_map(self) -> HingeMap:
        """This policy's own kernel map for its `Hinges`. All of its learners read it, and `set_hinges` updates it."""
        assert isinstance(self.features, Hinges)
        float_parameters, integer_parameters = self.features.get_kernel_parameters()
        return HingeMap(self.features.create_kernel_map(float_parameters, integer_parameters), float_parameters)

    def set_hinges(self, hinges: FeatureMap) -> None:
        """Replace the features by `hinges`, which must have the same sizes. The caller must hold the lock on θ."""
        self.hinge_map.parameters[:] = hinges.get_kernel_parameters()[0]
        self.features = hinges

    def create_learners(self) -> core.Learners:
        """Create kernel learners from the policy's feature map, linear product and distribution."""
        features = self.get_kernel_features()
        column_count = self.theta[0].size
        space = self._action_space
        action_kind = (space or _DISCRETE_ACTIONS).kind
        distribution = next(
            name for name, accepts in DISTRIBUTIONS.items() if accepts(features.kind, column_count, action_kind)
        )
        group_sizes = np.array(space.group_sizes, np.int32) if space and not space.is_continuous else None
        product = LINEAR_PRODUCTS[features.kind]
        return core.Learners(
            features,
            get_vtable_address(product),
            get_vtable_address(distribution),
            column_count,
            group_sizes,
            space.component_indices if space and action_kind == "mixed" else None,
            self.mean_count,
            self.shared_state,
        )

    @cached_property
    def query_slots(self) -> core.EpisodeSlots:
        """Idle episode slots, in whose step records the kernel evaluates the policy outside training."""
        learners = self.create_learners()
        learners.bind_arrays(self.theta[None], None, None, [])
        slots = core.EpisodeSlots(get_vtable_address("agent_api"), learners, True, 0)
        is_small = self.feature_kind == Kind.TABULAR or len(self.theta) < _MAX_MULTI_LANE_FEATURES
        slot_count = core.LANE_COUNT if is_small else 1
        slots.bind_arrays(slot_count, np.zeros(slot_count, core.EPISODE_SLOT), [])
        return slots

    def check_status(self, status: int, where: str = "") -> None:
        """Raise the exception for a negative kernel `status`. `where` is a phrase such as "in episode 3"."""
        if status >= 0:
            return
        if status in (Status.BAD_THETA, Status.DIVERGED):
            if self.features:
                self.features.raise_pending_error()
                self.features.validate_parameter_arrays()
            validation.validate_floats(
                "policy.theta", self.theta
            )  # the kernel never writes a non-finite value, but a user can
            if self.mean_count:
                raise create_gaussian_error(self.theta[-1], where)
        raise create_error(status, where)

    def validate_theta(self) -> FloatArray:
        """Return θ after validating that it defines a distribution."""
        if self.mean_count and abs(self.theta[-1]).max() > _MAX_ABS_LOG_STD:
            raise create_gaussian_error(self.theta[-1], "")
        return validation.validate_floats("policy.theta", self.theta)


def create_gaussian_error(log_std: FloatArray, where: str) -> BaseException:
    """Create the exception for a Gaussian policy that has overflowed, naming `log_std` if that is the cause."""
    extreme_log_std = log_std[abs(log_std).argmax()]
    if abs(extreme_log_std) <= _MAX_ABS_LOG_STD:
        return create_error(Status.BAD_GAUSSIAN, where)
    failure = f"{'overflowed' if extreme_log_std > 0 else 'collapsed'} {where}".strip()
    return TrainingError(
        f"σ has {failure}: log_std is {extreme_log_std:.4g}, beyond ±{_MAX_ABS_LOG_STD}; use a smaller alpha"
    )
