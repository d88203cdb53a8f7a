"""Validation of raw observations and masks, and their conversion to the kernel's arrays."""

import math
from collections.abc import Mapping, Sequence
from operator import length_hint
from typing import Any

import numpy as np

from .._kernel import core
from .._spaces.actions import MaskLike
from .._spaces.observations import Observation, Space, create_box_space, create_discrete_space
from .._utils import validation
from .._utils.validation import Array, BoolArray, FloatArray, IntArray
from ..features import Kind
from .action_mappers import ActionMapper
from .backend import KernelBackend
from .stored_masks import StoredMasks

type ObservationBatch = Any  # an array or a possibly nested sequence of observations

MAX_CANDIDATE_VALUES = 2**24  # in one observation of a `StateActionSoftmax`


class ObservationEncoder:
    """The part of a policy that encodes observations, and finds the action mask of each.

    In the methods, `name` and `mask_name` are the names of the arguments in error messages. If `acting` is true, an
    observation whose mask is required but unknown is an error; otherwise all actions are allowed for it.

    Attributes
    ----------
    space : Space or None
        Space of the raw observations, or None if they need no encoding.
    stored_masks : StoredMasks or None
        The masks from the latest training, or None if that environment had no masks.
    names : tuple of str or None
        Name of each value in a flattened raw observation, or in one candidate.
    candidate_count : int or None
        For a `StateActionSoftmax`, the number of candidates in an observation of the latest environment.
    """

    _observation_ndim: int  # of one encoded observation

    def __init__(self, backend: KernelBackend, action_mapper: ActionMapper) -> None:
        self._backend = backend
        self._action_mapper = action_mapper
        self.space: Space | None = None
        self.stored_masks: StoredMasks | None = None
        self.names: tuple[str, ...] | None = None
        self.candidate_count: int | None = None

    def encode_observation(self, observation: Observation, name: str) -> int | FloatArray:
        """Validate one raw observation, and return it as a state index or an array of floats."""
        is_labelled = self.names is not None and hasattr(observation, "keys")
        return self._encode_values(self.arrange_values(observation, name) if is_labelled else observation, name)

    def _encode_values(self, observation: Observation, name: str) -> int | FloatArray:
        raise NotImplementedError

    def resolve_space(self, env_space: Space) -> Space | None:
        """Return the value of `space` for an environment, or raise ValueError if its observations do not match."""
        raise NotImplementedError

    def create_default_space(self, candidate_count: int | None) -> Space:
        """Create the space of the observations that need no encoding."""
        raise NotImplementedError

    def count_inputs(self) -> int:
        """Return the number of values in an encoded observation or in one candidate, or 0 for a table."""
        features = self._backend.features
        return features.n_inputs if features else 0

    def count_raw_values(self) -> int:
        """Return the number of values in a flattened raw observation, or in one candidate."""
        return self.space.value_count if self.space else max(self.count_inputs(), 1)

    def adopt_names(self, names: tuple[str, ...]) -> None:
        """Adopt an environment's `names`, or raise ValueError if they are this policy's names in another order."""
        if self.names and names != self.names and set(names) == set(self.names):
            raise ValueError(
                f"policy takes its inputs in the order {self.names!r:.200}, but the environment's are {names!r:.200}"
            )
        self.names = names if len(names) == self.count_raw_values() else None

    def find_named_inputs(self, labels: Sequence[object], name: str) -> list[int] | None:
        """Return the position of each of `names` in `labels`, or None if the values are to be read by position.

        That is so if no label is a name, or if there is one label for each input and no name is at another position.
        """
        if self.names is None:
            return None
        positions = {label: position for position, label in enumerate(labels)}
        missing = [label for label in self.names if label not in positions]
        if not missing:
            return [positions[label] for label in self.names]
        is_aligned = all(positions.get(label, index) == index for index, label in enumerate(self.names))
        if len(missing) < len(self.names) and not (is_aligned and len(labels) == len(self.names)):
            raise ValueError(f"{name} must have every input in {self.names!r:.200}; it lacks {missing!r:.200}")
        return None

    def arrange_values(self, observations: ObservationBatch, name: str) -> ObservationBatch:
        """Convert labelled values, and a batch with an array for each part, to observations in positional form.

        The entries of a DataFrame, Series or dict are selected by `names`, or by the keys of a dict space.
        """
        if self.space and self.space.parts:
            return self.space.split_columns(observations)
        if self.names is None:
            return observations
        if isinstance(observations, list | tuple) and observations and hasattr(observations[0], "keys"):
            return [self.arrange_values(item, f"{name}[{i}]") for i, item in enumerate(observations)]
        if not hasattr(observations, "keys") or self.find_named_inputs(list(observations.keys()), name) is None:
            return observations
        columns = [validation.validate_numeric(f"{name}[{label!r}]", observations[label]) for label in self.names]
        values = np.stack(np.broadcast_arrays(*columns), axis=-1)
        shape = self.space.shape if self.space else (len(self.names),) * min(self._observation_ndim, 1)
        return values.reshape(values.shape[:-1] + shape)

    def count_actions(self, encoded: Array) -> int:
        """Return the number of logits, and of flags in a mask, for each observation in the batch `encoded`."""
        return int(self._backend.theta.shape[-1]) - self._backend.mean_count

    def count_outputs(self, encoded: Array) -> int:
        """Return the number of logits and means for each observation in the batch `encoded`."""
        return self.count_actions(encoded) + self._backend.mean_count

    def is_single(self, observation: ObservationBatch) -> bool:
        """Return whether `observation` is one observation rather than a batch."""
        if self.space is None:
            return validation.validate_numeric("observation", observation).ndim <= self._observation_ndim
        return self.space.is_single(observation)

    def encode_batch(self, observations: ObservationBatch, name: str) -> Array:
        """Encode a sequence of observations, with one row for each."""
        if not hasattr(observations, "__len__"):
            raise TypeError(f"{name} must be a sequence; got {observations!r}")
        if isinstance(observations, Mapping):
            raise TypeError(f"{name} must be a sequence of observations, such as a list of dicts; got one dict")
        rows = enumerate(validation.to_positional(observations))
        return np.array([self.encode_observation(observation, f"{name}[{i}]") for i, observation in rows])

    def encode_step(
        self, observation: Observation, mask: MaskLike, name: str, mask_name: str, *, acting: bool = False
    ) -> tuple[Array, BoolArray | None]:
        """Encode one observation and its mask, and return them as a batch of one."""
        encoded = np.asarray(self.encode_observation(observation, name))[None]
        mask = self.select_mask(observation, mask)
        if mask is None:
            return encoded, self.get_stored_masks(encoded, mask_name, acting)
        mapper = self._action_mapper
        return encoded, mapper.validate_masks(mask_name, mapper.flatten_mask(mask), (self.count_actions(encoded),))[
            None
        ]

    def encode_steps(
        self, observations: ObservationBatch, masks: MaskLike, name: str, mask_name: str, *, acting: bool = False
    ) -> tuple[Array, BoolArray | None]:
        """Encode a sequence of observations and their masks. A single mask applies to every observation."""
        observations = self.arrange_values(observations, name)
        encoded = self.encode_batch(observations, name)
        if masks is None and self._has_mask_in_observation:
            masks = [self.select_mask(observation, None) for observation in observations]
        if masks is None:
            return encoded, self.get_stored_masks(encoded, mask_name, acting)
        mapper = self._action_mapper
        shape = len(encoded), self.count_actions(encoded)
        masks = mapper.flatten_masks(masks)
        if validation.validate_numeric(mask_name, masks).ndim == 1:
            masks = np.broadcast_to(mapper.validate_masks(mask_name, masks, shape[1:]), shape)
        return encoded, mapper.validate_masks(mask_name, masks, shape)

    def encode_nested_steps(
        self, observations: ObservationBatch, masks: MaskLike, name: str, mask_name: str, *, acting: bool = False
    ) -> tuple[tuple[int, ...], Array, BoolArray | None]:
        """Encode observations with any number of leading axes, and return that shape and the flattened batch."""
        observations = self.arrange_values(observations, name)
        batch_shape = self._get_batch_shape(observations)
        if not batch_shape:
            return batch_shape, *self.encode_step(observations, masks, name, mask_name, acting=acting)
        if len(batch_shape) > 1:
            observations = _merge_batch_axes(observations, batch_shape)
            if isinstance(masks, Mapping):
                masks = self._action_mapper.flatten_masks(masks)
            masks = _merge_batch_axes(masks, batch_shape)
        return batch_shape, *self.encode_steps(observations, masks, name, mask_name, acting=acting)

    def to_kernel(
        self,
        encoded: Array,
        masks: BoolArray | None = None,
        elapsed: FloatArray | None = None,
        critic_states: FloatArray | None = None,
    ) -> core.Observations:
        """Wrap validated arrays for the kernel.

        `critic_states` are the inputs of a critic that has its own features, when the observations are candidates.
        """
        feature_kind = self._backend.feature_kind
        if feature_kind == Kind.TABULAR:
            return core.Observations(len(encoded), encoded, None, masks, elapsed, 0)
        values = encoded if critic_states is None else np.hstack([encoded.reshape(len(encoded), -1), critic_states])
        candidate_count = encoded.shape[1] if feature_kind == Kind.CANDIDATES else 0
        return core.Observations(len(encoded), None, values, masks, elapsed, candidate_count)

    def select_mask(self, observation: Observation, mask: MaskLike) -> MaskLike:
        """Return `mask`. If that is None and the policy was trained with masks, return any mask in `observation`."""
        if mask is None and self._has_mask_in_observation and isinstance(observation, Mapping):
            return self._action_mapper.flatten_mask(observation.get("action_mask"))
        return mask

    def store_masks(self, masks: StoredMasks | None) -> None:
        """Set the masks that apply when a caller passes none, for every agent that has this policy."""
        backend = self._backend
        table = None
        if masks is not None and backend.feature_kind == Kind.TABULAR and masks.allowed.shape == backend.theta.shape:
            table = masks.allowed
        backend.check_status(backend.shared_state.set_default_masks(masks is not None, table))
        self.stored_masks = masks

    def get_stored_masks(self, encoded: Array, name: str, acting: bool) -> BoolArray | None:
        """Return the stored mask of each observation in `encoded`, or None if the policy was trained without masks."""
        masks = self.stored_masks
        if masks is None:
            return None
        action_count = self.count_actions(encoded)
        if masks.allowed.shape[1] != action_count:
            allowed = np.zeros((len(encoded), action_count), bool)
        elif masks.observations is None:
            allowed = masks.get_by_index(self._decode_indices(encoded))
        else:
            allowed = masks.get_by_vector(encoded)
        is_unknown = ~np.asarray(allowed.any(axis=1))
        if acting and is_unknown.any():
            raise ValueError(
                f"{name} is needed: this policy was trained with masks, and stores none for that observation"
            )
        return np.asarray(allowed | is_unknown[:, None])

    @property
    def _has_mask_in_observation(self) -> bool:
        return self.stored_masks is not None and self.space is not None and "action_mask" in self.space.keys

    def _get_batch_shape(self, observations: ObservationBatch) -> tuple[int, ...]:
        if self.is_single(observations):
            return ()
        observations = validation.to_positional(observations)
        if isinstance(observations, np.ndarray) and observations.dtype != object:
            ndim = self._observation_ndim if self.space is None else len(self.space.shape) + bool(self.space.parts)
            return tuple(observations.shape[: max(observations.ndim - ndim, 1)])
        return (len(observations), *(self._get_batch_shape(observations[0]) if len(observations) else ()))

    def _decode_indices(self, encoded: Array) -> IntArray:
        """Recover discrete observations from their encodings, with −1 for a value that is not an integer."""
        if encoded.ndim == 2 and self.space is not None:
            return np.asarray(encoded.argmax(axis=1))
        values = (encoded if encoded.ndim == 1 else encoded[:, 0]).clip(-1, validation.MAX_ROW_COUNT)
        return np.where(values % 1 == 0, values, -1).astype(np.int64)


class IndexEncoder(ObservationEncoder):
    """The encoder of `TabularSoftmax`, which converts an observation to a row index of θ."""

    _observation_ndim = 0

    def _encode_values(self, observation: Observation, name: str) -> int:
        return (self.space or create_discrete_space(len(self._backend.theta))).to_index(observation, name)

    def encode_batch(self, observations: ObservationBatch, name: str) -> Array:
        if self.space is None:
            return validation.validate_indices(name, observations, len(self._backend.theta), (None,))
        if self.space.is_array_batch(observations):
            return self.space.to_indices(observations, name)
        return super().encode_batch(observations, name)

    def resolve_space(self, env_space: Space) -> Space | None:
        state_count = len(self._backend.theta)
        if env_space.n_states is None:
            raise ValueError(
                "a TabularSoftmax policy needs discrete observations; use LinearSoftmax for this environment"
            )
        if env_space.n_states != state_count:
            raise ValueError(f"policy has {state_count} states, but the environment has {env_space.n_states}")
        return None if env_space == create_discrete_space(state_count) else env_space

    def create_default_space(self, candidate_count: int | None) -> Space:
        return create_discrete_space(len(self._backend.theta))


class VectorEncoder(ObservationEncoder):
    """The encoder of the linear policies, which converts an observation to the input vector of a feature map."""

    _observation_ndim = 1

    def _encode_values(self, observation: Observation, name: str) -> FloatArray:
        if self.space is not None:
            return self.space.to_vector(observation, name)
        return validation.validate_floats(
            name, np.atleast_1d(validation.validate_numeric(name, observation)), (self.count_inputs(),)
        )

    def is_single(self, observation: ObservationBatch) -> bool:
        return super().is_single(observation) and not (self._accepts_scalars and np.size(observation) > 1)

    def encode_batch(self, observations: ObservationBatch, name: str) -> Array:
        if self.space is not None:
            if self.space.is_array_batch(observations):
                return self.space.to_vectors(observations, name)
            return super().encode_batch(observations, name)
        array = validation.validate_numeric(name, observations)
        input_count = self.count_inputs()
        return validation.validate_floats(
            name, array[:, None] if array.ndim == 1 == input_count else array, (None, input_count)
        )

    def resolve_space(self, env_space: Space) -> Space | None:
        input_count = self.count_inputs()
        if env_space.vector_size == input_count:
            is_flat = env_space.kind == "box" and len(env_space.shape) <= 1
            return None if is_flat else env_space
        if input_count == 1 and env_space.kind == "discrete" and not env_space.shape:
            return None  # the input is the integer itself, not its one-hot vector
        raise ValueError(
            f"policy takes {input_count} inputs, but the environment's observations have {env_space.vector_size}"
        )

    def create_default_space(self, candidate_count: int | None) -> Space:
        return create_box_space(np.full(self.count_inputs(), -np.inf), np.inf)

    @property
    def _accepts_scalars(self) -> bool:
        return self.space is None and self.count_inputs() == 1

    def _get_batch_shape(self, observations: ObservationBatch) -> tuple[int, ...]:
        if self._accepts_scalars and np.shape(observations)[-1:] != (1,):
            return tuple(np.shape(observations))
        return super()._get_batch_shape(observations)


class CandidateEncoder(ObservationEncoder):
    """The encoder of `StateActionSoftmax`, whose observation has a row of values for each candidate action."""

    _observation_ndim = 2

    def _encode_values(self, observation: Observation, name: str) -> FloatArray:
        candidates = validation.validate_floats(name, observation, (None, self.count_inputs()))
        if not len(candidates):
            raise ValueError(f"{name} must have at least one candidate")
        return candidates

    def count_inputs(self) -> int:
        features = self._backend.features
        return features.n_inputs if features else len(self._backend.theta)

    def count_actions(self, encoded: Array) -> int:
        return int(encoded.shape[1])

    def is_single(self, observation: ObservationBatch) -> bool:
        if isinstance(observation, list | tuple) and observation and np.ndim(observation[0]) == 2:
            return False  # a batch, whose steps may have different numbers of candidates
        return super().is_single(observation)

    def encode_batch(self, observations: ObservationBatch, name: str) -> Array:
        encoded = validation.validate_floats(name, observations, (None, None, self.count_inputs()))
        validation.validate_count(f"the number of candidates in {name}", encoded.shape[1])
        return encoded

    def encode_steps(
        self, observations: ObservationBatch, masks: MaskLike, name: str, mask_name: str, *, acting: bool = False
    ) -> tuple[Array, BoolArray | None]:
        """Encode a sequence of steps, padding those that have fewer candidates with masked ones."""
        observations = validation.to_positional(self.arrange_values(observations, name))
        masks = validation.to_positional(masks)
        if _is_rectangular(observations) and (masks is None or _is_rectangular(masks)):
            return super().encode_steps(observations, masks, name, mask_name, acting=acting)
        steps = [self._encode_values(observation, f"{name}[{i}]") for i, observation in enumerate(observations)]
        if masks is not None and len(masks) != len(steps):
            raise ValueError(f"{mask_name} and {name} must have the same length; got {len(masks)} and {len(steps)}")
        encoded = np.zeros((len(steps), max(map(len, steps), default=1), self.count_inputs()))
        allowed = np.zeros(encoded.shape[:2], bool)
        for i, candidates in enumerate(steps):
            encoded[i, : len(candidates)] = candidates
            mask = None if masks is None else masks[i]
            _, step_mask = self.encode_step(candidates, mask, name, f"{mask_name}[{i}]", acting=acting)
            allowed[i, : len(candidates)] = True if step_mask is None else step_mask
        return encoded, allowed

    def create_default_space(self, candidate_count: int | None) -> Space:
        if candidate_count is None:
            candidate_count = self.candidate_count
        if candidate_count is None:
            raise ValueError(
                "candidates= is required for this policy: pass the maximum number of rows in an observation, "
                "and mask the unused rows"
            )
        input_count = self.count_inputs()
        row_count = validation.validate_count(
            "candidates", candidate_count, maximum=MAX_CANDIDATE_VALUES // input_count
        )
        return create_box_space(np.full((row_count, input_count), -np.inf), np.inf)


def _merge_batch_axes(batch: ObservationBatch, batch_shape: tuple[int, ...]) -> ObservationBatch:
    """Merge the leading axes of observations or masks into one. A mask for the whole batch is returned unchanged."""
    if batch is None:
        return None
    if isinstance(batch, np.ndarray):
        if batch.shape[: len(batch_shape)] != batch_shape:
            return batch
        return batch.reshape(math.prod(batch_shape), *batch.shape[len(batch_shape) :])
    if np.ndim(batch[0]) or isinstance(batch[0], list | tuple):
        for _ in batch_shape[1:]:
            batch = [item for row in batch for item in row]
    return batch


def _is_rectangular(rows: ObservationBatch) -> bool:
    """Return whether all `rows` have the same length and none is None."""
    if isinstance(rows, np.ndarray) and rows.dtype != object:
        return True
    return all(row is not None for row in rows) and len({length_hint(row) for row in rows}) == 1
