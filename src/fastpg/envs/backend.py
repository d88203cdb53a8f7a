"""The interface through which the rest of fastpg runs a native environment."""

from collections.abc import Hashable, Mapping
from types import MappingProxyType

import numpy as np

from .._jit.parameters import ParameterValues
from .._kernel import core, get_vtable_address
from .._spaces.actions import ActionSpace
from .._spaces.observations import Space
from .._utils.model import BatchFunction, ModelSizes
from .._utils.validation import Array
from ..features import Kind
from ..policies import Policy
from ..policies.stored_masks import CALLER_PROVIDED_MASKS, StoredMasks


class EnvBackend:
    """The dynamics of a native environment, in the form that the kernel needs. `name` is the kernel module's."""

    clips_actions = False  # whether the kernel's step handles out-of-bounds actions itself
    state_indices: tuple[int, ...] = ()  # of the user-visible state in the kernel's; empty if they are the same
    state_count = 0  # nonzero only for a finite MDP
    parameter_values: ParameterValues = MappingProxyType({})  # of a user's model
    metric_names: tuple[str, ...] = ()
    metric_offset = 0  # the state field at which the metrics of the latest step start; their episode totals follow

    def __init__(self, name: str, observation_space: Space, actions: ActionSpace, has_masks: bool) -> None:
        self.name = name
        self.observation_space = observation_space
        self.actions = actions
        self.has_masks = has_masks
        self.output_count = actions.output_count
        self.has_vector_actions = actions.kind != "discrete"

    @property
    def sizes(self) -> ModelSizes:
        """The sizes of the arguments and results of user functions, such as a heuristic."""
        observation_shape = self.observation_space.shape if self.observation_space.kind == "box" else ()
        mask_size = self.actions.mask_size if self.has_masks else 0
        action_size = self.actions.size if self.has_vector_actions else 0
        return ModelSizes(0, observation_shape, mask_size, action_size, self.actions.is_integer)

    @property
    def functions(self) -> Mapping[str, BatchFunction]:
        """The user functions that can report an exception, by role."""
        return {}

    @property
    def stored_masks(self) -> StoredMasks | None:
        """The masks that a policy trained here stores. A model's depend on its state, so `act` must be passed them."""
        return CALLER_PROVIDED_MASKS if self.has_masks else None

    def get_observation_size(self, policy: Policy | None) -> int:
        """Return the length of the observation vector that `policy` receives, or 0 if it receives an index."""
        if self.observation_space.kind == "box":
            return self.observation_space.vector_size
        if policy is None or policy.kernel_backend.feature_kind == Kind.TABULAR:
            return 0
        is_one_hot = policy.observation_encoder.space is not None
        return self.observation_space.vector_size if is_one_hot else 1

    def create_kernel_env(self, policy: Policy | None, horizon: int | None) -> core.Environment:
        """Create a kernel environment that produces observations for `policy` and truncates at `horizon`."""
        observation_size = self.get_observation_size(policy)
        kernel_env = core.Environment(get_vtable_address(self.name), observation_size, self.output_count, horizon or 0)
        if self.has_vector_actions:
            group_sizes = self.actions.group_sizes
            kernel_env.set_action_layout(self.actions.size, np.array(group_sizes, np.int32) if group_sizes else None)
        return kernel_env

    def get_lane_layout(self, policy: Policy) -> tuple[Hashable, ...]:
        """Return a key that is equal for environments that can run in the lanes of one vector."""
        return self.name, self.actions, self.get_observation_size(policy), self.has_masks, self.observation_space.kind

    def get_dynamics_id(self) -> str:
        """Return a string that is equal for the same dynamics, so that a paused episode can resume in a copy."""
        return self.name

    def compute_content_digest(self) -> str:
        """Hash the entire environment. This is slower than `get_dynamics_id`, and less likely to collide."""
        return self.get_dynamics_id()

    def decode_observations(self, indices: Array, vectors: Array | None) -> Array:
        """Convert observations from the kernel's step records to the shape and dtype of the observation space."""
        if self.observation_space.kind == "box" and vectors is not None:
            return vectors.reshape(len(vectors), *self.observation_space.shape)
        return indices.astype(np.int64)
