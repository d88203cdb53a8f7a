"""The base class of the policies."""

import copy
import os
from collections.abc import Iterable
from typing import Any, ClassVar, Self

import numpy as np
lazy from numpy.typing import ArrayLike

from .._spaces import actions as action_spaces
from .._spaces.actions import Action, ActionSpace, MaskLike
from .._spaces.observations import Observation, Space
from .._utils import validation
from .._utils.memory import allocate_aligned_zeros, require_memory
from .._utils.subclasses import reject_overrides
from .._utils.validation import Array, BoolArray, FloatArray, Seed
from ..features import FeatureMap, Kind
from .action_mappers import DEFAULT_ACTION_DTYPE, ActionMapper, create_action_mapper
from .backend import KernelBackend
from .encoders import ObservationBatch, ObservationEncoder
lazy from .._export import PolicySpec, write_header, write_onnx
lazy from .._storage import archive

_UNPICKLED_ATTRIBUTES = {"kernel_backend", "action_mapper", "observation_encoder", "_masked_rollout"}


class Policy:
    """The base class of the policies.

    Create a `TabularSoftmax`, `LinearSoftmax`, `StateActionSoftmax`, `LinearGaussian` or `LinearMixed` instead.

    Parameters
    ----------
    shape : tuple of int
        Shape of θ.
    theta : array_like or None
        Initial value of θ, or None for zeros.
    features : FeatureMap, optional
        Feature map that θ multiplies.
    action_space : ActionSpace, optional
        Space of multi-discrete, continuous or mixed actions. By default the actions are discrete.
    """

    kernel_backend: KernelBackend
    """The parameters, the lock and the kernel objects.

    :meta private:
    """
    action_mapper: ActionMapper
    """The converter between samples and actions.

    :meta private:
    """
    observation_encoder: ObservationEncoder
    """The encoder of observations and masks.

    :meta private:
    """

    _encoder_type: ClassVar[type[ObservationEncoder]] = ObservationEncoder
    _masked_rollout: tuple[Array, BoolArray] | None = None  # the observations and masks of the update in progress

    def __init__(
        self,
        shape: tuple[int, ...],
        theta: ArrayLike | None,
        features: FeatureMap | None = None,
        action_space: ActionSpace | None = None,
    ) -> None:
        self._create_components(allocate_aligned_zeros(shape), features, action_space)
        if theta is not None:
            self.theta = theta

    @property
    def theta(self) -> FloatArray:
        """The parameter array θ, which training updates in place. Assignment copies the values into it."""
        return self._theta

    @theta.setter
    def theta(self, values: ArrayLike) -> None:
        array = validation.validate_floats("theta", values)
        self._theta[...] = array if array.ndim == 0 else validation.validate_floats("theta", array, self._theta.shape)

    @property
    def n_actions(self) -> Any:
        """Number of actions as an int, or a tuple with the size of each discrete component of an action."""
        space = self.action_mapper.space
        return space.group_sizes if space else int(self._theta.shape[-1])

    @property
    def observation_names(self) -> tuple[str, ...] | None:
        """Name of each value in a flattened observation or in one candidate, or None.

        Training adopts the names of an environment that has them, and they can also be assigned. The methods of a
        policy with names select the columns of a DataFrame, or the entries of a dict or Series, by name.
        """
        return self.observation_encoder.names

    @observation_names.setter
    def observation_names(self, names: Iterable[str] | None) -> None:
        encoder = self.observation_encoder
        count = encoder.count_raw_values()
        encoder.names = None if names is None else validation.validate_names("observation_names", names, count)

    def encode(self, observation: Observation, name: str = "observation") -> Any:
        """Convert one raw observation to the policy's input.

        Parameters
        ----------
        observation : int, array_like, tuple or dict
            Observation, as the environment returns it.
        name : str, default="observation"
            Name of the observation in error messages.

        Returns
        -------
        int or ndarray
            A row index of θ for `TabularSoftmax`, an array of shape (n_candidates, n_features) for
            `StateActionSoftmax`, and otherwise a vector of shape (n_inputs,) in which discrete components are one-hot.

        Raises
        ------
        TypeError, ValueError
            If `observation` does not match the policy's observation space.
        """
        return self.observation_encoder.encode_observation(observation, name)

    def probabilities(self, observation: ObservationBatch, mask: ArrayLike | None = None) -> FloatArray:
        """Return the action probabilities π(· | observation).

        Parameters
        ----------
        observation : int, array_like, tuple or dict
            One observation, or a batch with any number of leading axes.
        mask : array_like of bool, optional
            True for each allowed action: one mask, or one for each observation. By default any stored masks apply.

        Returns
        -------
        ndarray of shape (..., n_actions)
            Probabilities, which are exactly 0 for masked actions. For multi-discrete actions, the probabilities of the
            groups are concatenated, like the columns of θ.

        Raises
        ------
        ValueError
            If `observation` or `mask` is invalid, or θ is not finite.
        """
        return self._compute_distribution(observation, mask)

    def act(
        self, observation: ObservationBatch, mask: ArrayLike | None = None, *, greedy: bool = False, rng: Seed = None
    ) -> Action:
        """Select an action for one observation or for each in a batch, without learning.

        Parameters
        ----------
        observation : int, array_like, tuple, dict or pandas.DataFrame
            One observation, or a batch with any number of leading axes.
        mask : array_like of bool, optional
            True for each allowed action: one mask, or one for each observation. A policy that was trained on a tabular
            environment's masks stores them. One that was trained on any other masks requires `mask`, unless the
            observation contains it.
        greedy : bool, default=False
            Whether to return the mean, or the most probable action, instead of a sample. Ties go to the lowest index.
        rng : int or Generator, optional
            Seed or generator for sampling. A batch gets the same actions as consecutive calls with one generator.

        Returns
        -------
        int, ndarray, dict or tuple
            A member of the action space. For a batch, each array in it also has the leading axes of the batch.

        Raises
        ------
        ValueError
            If `observation` is invalid, or if `mask` is invalid or is required and missing.

        Examples
        --------
        >>> fastpg.LinearSoftmax(1, 2, theta=[[-1.0, 1.0]]).act([[-3.0], [0.5], [2.0]], greedy=True)
        array([0, 1, 1])
        """
        encoder = self.observation_encoder
        batch_shape, encoded, masks = encoder.encode_nested_steps(observation, mask, "observation", "mask", acting=True)
        backend = self.kernel_backend
        actions = self.action_mapper.allocate_actions(len(encoded))
        uniforms = None
        if not validation.validate_flag("greedy", greedy):
            uniforms = validation.validate_rng(rng).random((len(encoded), backend.query_slots.draw_count))
            np.maximum(uniforms, action_spaces.MIN_UNIFORM, out=uniforms)
        status = backend.query_slots.run_query(encoder.to_kernel(encoded, masks), uniforms=uniforms, actions=actions)
        backend.check_status(status)
        if not batch_shape:
            return self.action_mapper.to_action(actions[0])
        return self.action_mapper.to_actions(actions.reshape(*batch_shape, actions.shape[1]))

    def log_probability(
        self, observations: ObservationBatch, actions: ArrayLike, masks: ArrayLike | None = None
    ) -> Any:
        """Return ln π(action | observation).

        Parameters
        ----------
        observations : int, array_like, tuple or dict
            One observation, or a batch with any number of leading axes.
        actions : array_like
            The action for each observation, in the policy's own units.
        masks : array_like of bool, optional
            True for each allowed action: one mask, or one for each observation. By default any stored masks apply.

        Returns
        -------
        float or ndarray
            Log-probability or log-density of each action, with the shape of the leading axes. It is −∞ for a masked
            action.

        Raises
        ------
        ValueError
            If an argument is invalid, or the shapes of the arguments do not match.
        """
        batch_shape, encoded, allowed, samples = self._encode_decisions(observations, actions, masks)
        log_probabilities = np.empty(len(encoded))
        backend = self.kernel_backend
        batch = self.observation_encoder.to_kernel(encoded, allowed)
        backend.check_status(backend.query_slots.run_query(batch, samples=samples, log_probabilities=log_probabilities))
        if allowed is not None:
            log_probabilities[~self.action_mapper.are_allowed(allowed, samples)] = -np.inf
        return log_probabilities.reshape(batch_shape)[()]

    def score(self, observation: ObservationBatch, action: ArrayLike, mask: ArrayLike | None = None) -> FloatArray:
        """Return the score ∇θ ln π(action | observation).

        Parameters
        ----------
        observation : int, array_like, tuple or dict
            One observation, or a batch with any number of leading axes.
        action : array_like
            The action for each observation, in the policy's own units.
        mask : array_like of bool, optional
            True for each allowed action: one mask, or one for each observation. By default any stored masks apply.

        Returns
        -------
        ndarray
            The scores. Their shape is that of the leading axes followed by that of θ.

        Raises
        ------
        ValueError
            If an argument is invalid, or the result would not fit in memory.
        """
        names = "observation", "action", "mask"
        batch_shape, encoded, allowed, samples = self._encode_decisions(observation, action, mask, names)
        require_memory(len(encoded) * self._theta.nbytes, "these scores", "use gradient for their weighted sum")
        scores = np.zeros((len(encoded), *self._theta.shape))
        backend = self.kernel_backend
        batch = self.observation_encoder.to_kernel(encoded, allowed)
        backend.check_status(backend.query_slots.run_query(batch, samples=samples, scores=scores))
        return scores.reshape(batch_shape + self._theta.shape)

    def gradient(
        self, observations: ObservationBatch, actions: ArrayLike, weights: ArrayLike, masks: ArrayLike | None = None
    ) -> FloatArray:
        """Return the weighted sum of scores, Σ weight·∇θ ln π(action | observation).

        Parameters
        ----------
        observations : int, array_like, tuple or dict
            One observation, or a batch with any number of leading axes.
        actions : array_like
            The action for each observation, in the policy's own units.
        weights : array_like
            The coefficient of each score, with the shape of the leading axes.
        masks : array_like of bool, optional
            True for each allowed action: one mask, or one for each observation. By default any stored masks apply.

        Returns
        -------
        ndarray
            The sum over all leading axes, with the shape of θ.

        Raises
        ------
        ValueError
            If an argument is invalid, or the shapes of the arguments do not match.
        """
        batch_shape, encoded, allowed, samples = self._encode_decisions(observations, actions, masks)
        coefficients = validation.validate_floats("weights", weights, batch_shape)
        gradient = np.zeros(self._theta.shape)
        backend = self.kernel_backend
        batch = self.observation_encoder.to_kernel(encoded, allowed)
        status = backend.query_slots.run_query(
            batch, samples=samples, score_coefficients=coefficients, gradient=gradient
        )
        backend.check_status(status)
        return gradient

    def copy(self) -> Self:
        """Return an independent copy of the policy.

        Returns
        -------
        Policy
            A policy of the same class, with its own copy of θ and of any `features.MLP`.
        """
        return copy.copy(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the policy to an `.npz` file that `fastpg.load` opens.

        Parameters
        ----------
        path : str or path-like
            File to write. An existing file is replaced atomically.

        Raises
        ------
        ValueError
            If θ is not finite.
        OSError
            If the file cannot be written.
        """
        archive.write_archive(path, {"kind": "policy", "policy": self.to_saved_tree()})

    def export_c(self, path: str | os.PathLike[str], name: str = "policy", *, candidates: int | None = None) -> None:
        """Write a C99 or C++ header with a function that selects actions as this policy does.

        The header depends only on `<math.h>`, and its first comment explains how to call the function.

        Parameters
        ----------
        path : str or path-like
            File to write, with the suffix of a C or C++ header or source file, such as `.h`. An existing file is
            replaced atomically.
        name : str, default="policy"
            Prefix of the identifiers. The function is `name_act`, and the macros for array sizes begin with `NAME`.
        candidates : int, optional
            For a `StateActionSoftmax`, the number of rows in an observation. By default it is that of the environment
            on which the policy was trained.

        Raises
        ------
        ValueError
            If `path`, `name` or `candidates` is invalid, or θ is not finite.
        TypeError
            If the policy is a subclass that overrides a method.

        Examples
        --------
        >>> from pathlib import Path
        >>> fastpg.TabularSoftmax(5, 2).export_c("walker.h", name="walker")
        >>> "static inline int walker_act(" in Path("walker.h").read_text()
        True
        """
        write_header(self._create_export_spec(candidates), path, name)

    def export_onnx(self, path: str | os.PathLike[str], *, candidates: int | None = None) -> None:
        """Write an ONNX model that selects this policy's greedy actions. It requires the `onnx` extra.

        The model contains the normalization, the masks and the mapping to the action space. Its input `observation` is
        float32 with the shape (batch, n), and is flattened as for `export_c`. If the policy was trained with masks,
        there is also an input `mask`. The output `action` is in the environment's units, and a softmax adds the output
        `probabilities`.

        Parameters
        ----------
        path : str or path-like
            File to write, with the suffix `.onnx`. An existing file is replaced atomically.
        candidates : int, optional
            For a `StateActionSoftmax`, the maximum number of rows in an observation; the input `mask` then marks the
            rows in use. By default it is the number in the environment on which the policy was trained.

        Raises
        ------
        ValueError
            If `path` or `candidates` is invalid, θ is not finite, or the model would exceed ONNX's limit of 2 GB.
        TypeError
            If the policy is a subclass that overrides a method.
        ImportError
            If the package `onnx` is not installed.

        Examples
        --------
        >>> import onnx
        >>> fastpg.LinearSoftmax(4, 2).export_onnx("policy.onnx")
        >>> [output.name for output in onnx.load("policy.onnx").graph.output]
        ['action', 'probabilities']
        """
        write_onnx(self._create_export_spec(candidates), path, is_padded=candidates is not None)

    def _create_export_spec(self, candidates: int | None) -> PolicySpec:
        reject_overrides(self, "export a built-in policy instead")
        backend = self.kernel_backend
        encoder = self.observation_encoder
        has_candidates = backend.feature_kind == Kind.CANDIDATES
        if candidates is not None and not has_candidates:
            raise ValueError(f"candidates is for a StateActionSoftmax; got {self!r}")
        space = encoder.space or encoder.create_default_space(candidates)
        action_space = self.action_mapper.space or action_spaces.create_discrete_actions(
            space.shape[0] if has_candidates else self.n_actions, self.action_mapper.first_action
        )
        return PolicySpec(
            label=repr(self),
            theta=backend.validate_theta(),
            kind=backend.feature_kind,
            features=backend.features,
            space=space,
            actions=action_space,
            masks=encoder.stored_masks,
            observation_names=encoder.names,
        )

    def to_saved_tree(self) -> dict[str, Any]:
        """Return the policy as the tree of JSON values and arrays that a file stores.

        :meta private:
        """
        class_name, arguments = self.get_constructor_spec()
        encoder = self.observation_encoder
        mapper = self.action_mapper
        features = self.kernel_backend.features
        masks = encoder.stored_masks
        tree: dict[str, Any] = {
            "class": class_name,
            "arguments": arguments | {"theta": validation.validate_floats("theta", self.theta)},
            "space": encoder.space,
            "first_action": mapper.first_action,
        }
        if mapper.space:
            tree["actions"] = _serialize_action_space(mapper.space)
        tree["masks"] = masks and {"allowed": masks.allowed, "observations": masks.observations}
        if mapper.dtype != DEFAULT_ACTION_DTYPE:
            tree["action_dtype"] = mapper.dtype
        if features and (hinges := features.get_hinge_arrays()):
            tree["hinges"] = hinges
        if encoder.names:
            tree["observation_names"] = encoder.names
        if encoder.candidate_count:
            tree["candidates"] = encoder.candidate_count
        return tree

    def get_constructor_spec(self) -> tuple[str, dict[str, Any]]:
        """Return the name of the built-in class of this policy, and its serialized arguments other than θ.

        :meta private:
        """
        raise TypeError(f"{self!r} cannot be saved")

    def adopt_env_spaces(self, space: Space, action_space: ActionSpace) -> None:
        """Adopt an environment's observation and action spaces, or raise ValueError if the sizes do not match.

        :meta private:
        """
        encoder = self.observation_encoder
        self.action_mapper.validate_space(action_space)
        encoder.space = encoder.resolve_space(space.match_key_order(encoder.space) if encoder.space else space)
        self.action_mapper.adopt_space(action_space)

    def create_view(self, theta: FloatArray | None = None) -> Self:
        """Create a policy with its own lock and spaces, which uses this θ or `theta` without copying it.

        :meta private:
        """
        state = self.__getstate__()
        view = object.__new__(type(self))
        if theta is None:
            view._restore_state(state, self._theta, self.kernel_backend.features)
        else:
            view._restore_state(state, theta, _acquire_features(state))
        return view

    def get_rollout_view(self, observations: Array, masks: BoolArray | None, previous_view: Self | None) -> Self:
        """Return a view that takes a rollout's encoded observations. It is `previous_view` if that is still valid.

        :meta private:
        """
        view = previous_view
        if (
            view is None
            or view.kernel_backend.features is not self.kernel_backend.features
            or view.action_mapper.space is not self.action_mapper.space
            or view.action_mapper.first_action != self.action_mapper.first_action
        ):
            view = self.create_view()
            view.observation_encoder.space = None
            view.observation_encoder.names = None
            view.observation_encoder.store_masks(None)
        view._masked_rollout = None if masks is None else (observations, masks)
        return view

    def adopt_view_features(self, view: Self) -> None:
        """Adopt the features of a rollout's `view`, if the update has replaced them.

        :meta private:
        """
        features = view.kernel_backend.features
        if features and features is not self.kernel_backend.features:
            self.kernel_backend.set_hinges(features)

    def copy_with_features(self, features: FeatureMap) -> Self:
        """Create a policy of the same built-in class with other `features`, and with this θ if its shape matches.

        :meta private:
        """
        class_name, arguments = self.get_constructor_spec()
        current_features = self.kernel_backend.features
        theta = self._theta if current_features and features.n_features == current_features.n_features else None
        arguments["features" if "features" in arguments else "n_features"] = features
        constructor: Any = next(base for base in type(self).__mro__ if base.__name__ == class_name)
        policy: Self = constructor(**arguments, theta=theta)
        policy.observation_encoder.space = self.observation_encoder.space  # its key order is the order of the inputs
        policy.observation_encoder.names = self.observation_encoder.names
        return policy

    def _get_feature_kind(self, features: FeatureMap | None) -> Kind:
        return features.feature_kind if features else Kind.TABULAR

    def _create_components(
        self, theta: FloatArray, features: FeatureMap | None, action_space: ActionSpace | None
    ) -> None:
        self._theta = theta
        self.kernel_backend = KernelBackend(theta, self._get_feature_kind(features), features)
        self.action_mapper = create_action_mapper(self.kernel_backend, action_space)
        self.observation_encoder = self._encoder_type(self.kernel_backend, self.action_mapper)

    def _compute_distribution(self, observation: ObservationBatch, mask: MaskLike) -> FloatArray:
        """Return the probabilities of any softmax and then the means of any Gaussian, over any leading axes."""
        if mask is None and self._masked_rollout and observation is self._masked_rollout[0]:
            mask = self._masked_rollout[1]
        encoder = self.observation_encoder
        batch_shape, encoded, allowed = encoder.encode_nested_steps(observation, mask, "observation", "mask")
        outputs = np.zeros((len(encoded), encoder.count_outputs(encoded)))
        backend = self.kernel_backend
        backend.check_status(backend.query_slots.run_query(encoder.to_kernel(encoded, allowed), probabilities=outputs))
        return outputs.reshape(*batch_shape, outputs.shape[1])

    def _encode_decisions(
        self,
        observations: ObservationBatch,
        actions: ArrayLike,
        masks: MaskLike,
        names: tuple[str, str, str] = ("observations", "actions", "masks"),
    ) -> tuple[tuple[int, ...], Array, BoolArray | None, FloatArray]:
        """Validate a batch, and return its leading shape and its flattened observations, masks and samples."""
        observation_name, action_name, mask_name = names
        if masks is None and self._masked_rollout:
            rollout_observations, masks = self._masked_rollout
            if observations is not rollout_observations:
                raise ValueError(
                    f"{mask_name} is needed: this rollout has masks, so pass the same part of rollout.masks"
                )
        encoder = self.observation_encoder
        batch_shape, encoded, allowed = encoder.encode_nested_steps(observations, masks, observation_name, mask_name)
        samples = self.action_mapper.to_samples(action_name, actions, batch_shape, encoder.count_actions(encoded))
        return batch_shape, encoded, allowed, samples

    def __getstate__(self) -> dict[str, Any]:
        """Return θ, the attributes of a subclass, and each setting that differs from its default."""
        encoder = self.observation_encoder
        mapper = self.action_mapper
        settings = {
            "_features": self.kernel_backend.features,
            "_actions": mapper.space,
            "first_action": mapper.first_action or None,
            "_action_dtype": None if mapper.dtype == DEFAULT_ACTION_DTYPE else mapper.dtype,
            "_space": encoder.space,
            "_masks": encoder.stored_masks,
            "_observation_names": encoder.names,
            "_candidates": encoder.candidate_count,
        }
        state = {key: value for key, value in settings.items() if value is not None}
        return state | {name: value for name, value in vars(self).items() if name not in _UNPICKLED_ATTRIBUTES}

    def __setstate__(self, state: dict[str, Any]) -> None:
        theta = allocate_aligned_zeros(state["_theta"].shape)
        theta[...] = state["_theta"]
        self._restore_state(dict(state), theta, _acquire_features(state))

    def _restore_state(self, state: dict[str, Any], theta: FloatArray, features: FeatureMap | None) -> None:
        """Initialize the policy from `state`, which is consumed. `theta` and `features` replace those in it."""
        self._create_components(theta, features, state.pop("_actions", None))
        mapper = self.action_mapper
        mapper.first_action = state.pop("first_action", 0)
        mapper.dtype = state.pop("_action_dtype", DEFAULT_ACTION_DTYPE)
        encoder = self.observation_encoder
        encoder.space = state.pop("_space", None)
        encoder.names = state.pop("_observation_names", None)
        encoder.candidate_count = state.pop("_candidates", None)
        if masks := state.pop("_masks", None):
            encoder.store_masks(masks)
        for name, value in state.items():
            if name not in ("_theta", "_features", "_kind"):
                vars(self)[name] = value


class PolicySnapshot:
    """The state of a policy at one moment. It is far cheaper than a copy, because it creates no kernel objects."""

    def __init__(self, policy: Policy) -> None:
        state = policy.__getstate__()
        self._policy_type = type(policy)
        self._state = state | {"_theta": policy.theta.copy(), "_features": _acquire_features(state)}

    def copy(self) -> Policy:
        """Create an independent policy with the recorded state."""
        policy = object.__new__(self._policy_type)
        policy.__setstate__(self._state)
        return policy


def _acquire_features(state: dict[str, Any]) -> FeatureMap | None:
    """Return the feature map of a policy's `state` for use by another policy, which copies an `MLP`."""
    features: FeatureMap | None = state.get("_features")
    return None if features is None else features.acquire_ownership()


def _serialize_action_space(space: ActionSpace) -> dict[str, Any]:
    """Return the saved form of `space`. The bounds are arrays, because JSON cannot represent infinity."""
    if space.parts:
        return {"parts": [_serialize_action_space(part) for part in space.parts], "keys": space.keys}
    return {
        "name": space.name,
        "shape": space.shape,
        "low": np.array(space.low),
        "high": np.array(space.high),
        "dtype": space.dtype,
    }
