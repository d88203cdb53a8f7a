"""The backend of a native environment with observation wrappers."""

import math
from collections.abc import Hashable, Mapping
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from .._kernel import core, get_vtable_address
from .._spaces.observations import Space
from .._utils.fingerprint import compute_digest
from .._utils.model import BatchFunction, ModelSizes
from .._utils.validation import Array, FloatArray
from ..features import Kind
from ..policies import Policy
from .backend import EnvBackend

# The attributes of `EnvBackend` that do not depend on the observations, which a wrapper copies from its base.
_FORWARDED_ATTRIBUTES = "clips_actions", "state_count", "parameter_values", "metric_names", "metric_offset"


class LayerKind(IntEnum):
    """The transformations of an observation, in the order of the kernel's wrapper_layers.pxd."""

    STACK_FRAMES = 0
    APPEND_TIME = 1
    ENCODE_ONE_HOT = 2
    ENCODE_INDEX = 3


class Layer(NamedTuple):
    """One transformation of a flat observation of `input_size` values, as the kernel's struct `Layer` describes it."""

    kind: LayerKind
    input_size: int
    parameter: int  # the number of frames or of categories, or the divisor of the time (0 for none)
    padding: FloatArray | None = None


def create_encoding_layer(kind: LayerKind, space: Space) -> Layer:
    """Create a layer that encodes the observations of a discrete `space`, whose components have the same range."""
    return Layer(kind, len(space.low), int(space.high[0]) + 1)


class WrapperBackend(EnvBackend):
    """The backend that applies `layers` to the observations of `inner`, to give elements of `observation_space`.

    Nested wrappers become one sequence of layers over the backend `base`, which has no wrapper. A discrete observation
    passes through the layers as one value for each component.
    """

    base: EnvBackend
    layers: tuple[Layer, ...]

    def __init__(self, inner: EnvBackend, observation_space: Space, layers: tuple[Layer, ...]) -> None:
        super().__init__("wrapper", observation_space, inner.actions, inner.has_masks)
        self.base = inner.base if isinstance(inner, WrapperBackend) else inner
        self.layers = inner.layers + layers if isinstance(inner, WrapperBackend) else layers
        for name in _FORWARDED_ATTRIBUTES:
            setattr(self, name, getattr(self.base, name))

    @property
    def sizes(self) -> ModelSizes:
        """The sizes for a heuristic. The kernel passes a dict observation as a flat vector."""
        space = self.observation_space
        return super().sizes._replace(observation=space.shape or (space.vector_size,))

    @property
    def functions(self) -> Mapping[str, BatchFunction]:
        return self.base.functions

    def get_observation_size(self, policy: Policy | None) -> int:
        """Return the length of the observation vector. A discrete one has a value per frame unless it is one-hot."""
        space = self.observation_space
        is_one_hot = self._choose_encoding(policy) == LayerKind.ENCODE_ONE_HOT
        return len(space.low) if space.kind == "discrete" and not is_one_hot else space.vector_size

    def create_kernel_env(self, policy: Policy | None, horizon: int | None) -> core.Environment:
        layers = self.layers
        if (encoding := self._choose_encoding(policy)) is not None:
            layers += (create_encoding_layer(encoding, self.observation_space),)
        kernel_env = self.base.create_kernel_env(None, horizon)
        kernel_env.set_wrapper(get_vtable_address(self.name), layers, self.get_observation_size(policy))
        return kernel_env

    def get_lane_layout(self, policy: Policy) -> tuple[Hashable, ...]:
        shapes = [
            (layer.kind, layer.input_size, 0 if layer.kind == LayerKind.APPEND_TIME else layer.parameter)
            for layer in self.layers
        ]
        space = self.observation_space
        return *super().get_lane_layout(policy), *self.base.get_lane_layout(policy), *shapes, space.vector_size

    def get_dynamics_id(self) -> str:
        return f"{self.base.get_dynamics_id()} wrapped {self._compute_layer_digest()}"

    def compute_content_digest(self) -> str:
        return f"{self.base.compute_content_digest()} wrapped {self._compute_layer_digest()}"

    def decode_observations(self, indices: Array, vectors: Array | None) -> Array:
        assert vectors is not None
        space = self.observation_space
        if space.kind != "dict":
            return _decode_vectors(space, vectors)
        boundaries = np.cumsum([part.vector_size for part in space.parts[:-1]])
        columns = map(_decode_vectors, space.parts, np.hsplit(vectors, boundaries), strict=True)
        return np.array([dict(zip(space.keys, row, strict=True)) for row in zip(*columns, strict=True)], object)

    def _choose_encoding(self, policy: Policy | None) -> LayerKind | None:
        """Return the layer that encodes discrete observations for `policy`, or None if none is needed."""
        if policy is None or self.observation_space.kind != "discrete":
            return None
        is_tabular = policy.kernel_backend.feature_kind == Kind.TABULAR
        return LayerKind.ENCODE_INDEX if is_tabular else LayerKind.ENCODE_ONE_HOT

    def _compute_layer_digest(self) -> str:
        return compute_digest([(int(kind), *fields) for kind, *fields in self.layers])


def _decode_vectors(space: Space, vectors: Array) -> Array:
    """Convert rows of values, or of one-hot vectors, to observations in a box or discrete `space`."""
    if space.kind == "discrete" and vectors.shape[1] == space.vector_size:
        vectors = vectors.reshape(len(vectors), math.prod(space.shape), -1).argmax(axis=2)
    return vectors.reshape(len(vectors), *space.shape).astype(float if space.kind == "box" else np.int64)
