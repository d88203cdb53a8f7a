"""The policy for actions that have both discrete and continuous components."""

from typing import Any

lazy import gymnasium
lazy from numpy.typing import ArrayLike

from .._spaces import actions
from .._spaces.actions import ActionSpace
from .._utils.validation import FloatArray
from ..features import FeatureMap, as_feature_map
from .encoders import ObservationBatch
from .linear import GaussianPolicy


class LinearMixed(GaussianPolicy):
    """A policy for a `Dict` or `Tuple` action space that has both discrete and `Box` parts. `PPO` trains it.

    It is the product of a `LinearSoftmax` for the discrete components and a `LinearGaussian` for the others, on the
    same features. The first columns of θ give the logits, and the remaining ones the means, each in the order of the
    space. The last row of θ has ln σ in the columns of the means, and is otherwise unused.

    A mask covers only the discrete components. It is flat, or a dict or tuple with a mask or None for each part.

    Parameters
    ----------
    features : FeatureMap or int
        Feature map, or an int n to use the n values of the observation as the features.
    action_space : gymnasium.spaces.Dict or gymnasium.spaces.Tuple
        Space of `Discrete`, `MultiDiscrete`, `MultiBinary` and `Box` parts, which may be nested.
    theta : array_like of shape (n_features + 1, n_logits + n_means), optional
        Initial weights. By default they are 0.

    Raises
    ------
    TypeError, ValueError
        If an argument has an invalid type, value or shape.

    Examples
    --------
    >>> from gymnasium import spaces
    >>> space = spaces.Dict(mode=spaces.Discrete(2), power=spaces.Box(0, 10))
    >>> LinearMixed(1, space, theta=[[0.0, 1.0, 0.2], [0.0, 0.0, 0.0]]).act([2.0], greedy=True)
    {'mode': 1, 'power': array([7.], dtype=float32)}
    """

    def __init__(
        self,
        features: FeatureMap | int,
        action_space: gymnasium.Space[Any] | ActionSpace,
        theta: ArrayLike | None = None,
    ) -> None:
        feature_map = as_feature_map(features)
        space = action_space if isinstance(action_space, ActionSpace) else actions.from_gymnasium(action_space)
        if space.kind != "mixed":
            alternative = "LinearGaussian" if space.is_continuous else "LinearSoftmax"
            raise ValueError(
                f"action_space must have both discrete and Box parts; got {space}, which needs a {alternative}"
            )
        super().__init__((feature_map.n_features + 1, space.output_count), theta, feature_map, space)

    @property
    def action_space(self) -> gymnasium.Space[Any]:
        """Action space, as a Gymnasium space."""
        return self._space.to_gymnasium()

    def probabilities(self, observation: ObservationBatch, mask: ArrayLike | None = None) -> FloatArray:
        """Return the probabilities of the discrete components.

        Parameters
        ----------
        observation : array_like, tuple or dict
            One observation, or a batch with any number of leading axes.
        mask : array_like of bool, dict or tuple, optional
            True for each allowed choice: one mask, or one for each observation.

        Returns
        -------
        ndarray of shape (..., n_logits)
            The concatenated probabilities of the components, which are exactly 0 for masked choices.

        Raises
        ------
        ValueError
            If `observation` or `mask` is invalid, or θ is not finite.
        """
        return self._compute_distribution(observation, mask)[..., : self._space.mask_size]

    def get_constructor_spec(self) -> tuple[str, dict[str, Any]]:
        return "LinearMixed", {"features": self.features.to_saved_tree(), "action_space": self._space}

    def to_saved_tree(self) -> dict[str, Any]:
        """Return the saved tree, in which the action space appears only under "actions".

        :meta private:
        """
        tree = super().to_saved_tree()
        del tree["arguments"]["action_space"]
        return tree

    @property
    def _space(self) -> ActionSpace:
        assert self.action_mapper.space is not None
        return self.action_mapper.space

    def __repr__(self) -> str:
        return f"LinearMixed({self.features!r}, {self.action_space})"
