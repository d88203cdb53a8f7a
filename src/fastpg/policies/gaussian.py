"""The Gaussian policy for continuous actions."""

from typing import Any

lazy from numpy.typing import ArrayLike

from .._spaces import actions
from .._utils import validation
from .._utils.validation import FloatArray
from ..features import FeatureMap, as_feature_map
from .encoders import ObservationBatch
from .linear import GaussianPolicy


class LinearGaussian(GaussianPolicy):
    """A Gaussian policy with mean `features(observation) @ theta[:-1]` and standard deviation `exp(theta[-1])`.

    On a bounded `Box`, the policy works in units in which the bounds are ±1. The environment receives the sample
    clipped to the bounds, and rounded if the dtype is an integer type. Learning uses the unmodified sample.

    Parameters
    ----------
    features : FeatureMap or int
        Feature map, or an int n to use the n values of the observation as the features.
    n_outputs : int
        Number of components in an action.
    theta : array_like of shape (n_features + 1, n_outputs), optional
        Initial weights, with ln σ in the last row. By default they are 0.

    Raises
    ------
    TypeError, ValueError
        If an argument has an invalid type, value or shape.

    Examples
    --------
    >>> LinearGaussian(2, 1, theta=[[1.0], [10.0], [0.0]]).act([2.0, 3.0], greedy=True)
    array([32.])
    """

    def __init__(self, features: FeatureMap | int, n_outputs: int, theta: ArrayLike | None = None) -> None:
        feature_map = as_feature_map(features)
        space = actions.create_continuous_actions(
            validation.validate_count("n_outputs", n_outputs, maximum=actions.MAX_ACTION_SIZE)
        )
        super().__init__((feature_map.n_features + 1, space.size), theta, feature_map, space)

    @property
    def n_outputs(self) -> int:
        """Number of components in an action."""
        return int(self._theta.shape[1])

    @property
    def n_actions(self) -> Any:
        """Undefined for continuous actions, so reading it raises AttributeError."""
        raise AttributeError("LinearGaussian has continuous actions, and no n_actions; use n_outputs for their size")

    def probabilities(self, observation: ObservationBatch, mask: ArrayLike | None = None) -> FloatArray:
        """Raise TypeError, because a Gaussian has a density instead of probabilities.

        Parameters
        ----------
        observation : object
            Ignored.
        mask : object, optional
            Ignored.

        Raises
        ------
        TypeError
            Always. Use `log_probability`, or `mean` and `log_std`.
        """
        raise TypeError("LinearGaussian has a density and no probabilities; use log_probability, or mean and log_std")

    def get_constructor_spec(self) -> tuple[str, dict[str, Any]]:
        return "LinearGaussian", {"features": self.features.to_saved_tree(), "n_outputs": self.n_outputs}

    def __repr__(self) -> str:
        return f"LinearGaussian({self.features!r}, {self.n_outputs})"
