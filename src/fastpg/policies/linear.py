"""The base classes of the policies that multiply the features of an observation by θ."""

from typing import Any

lazy from numpy.typing import ArrayLike

from .._utils import validation
from .._utils.validation import FloatArray
from ..features import FeatureMap
from .base import Policy
from .encoders import ObservationBatch, VectorEncoder


class LinearPolicy(Policy):
    """The base class of `LinearSoftmax`, `LinearGaussian` and `LinearMixed`."""

    _encoder_type = VectorEncoder

    @property
    def features(self) -> FeatureMap:
        """The feature map that θ multiplies."""
        features = self.kernel_backend.features
        assert features is not None
        return features

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_kind": self.kernel_backend.feature_kind}


class GaussianPolicy(LinearPolicy):
    """The base class of the policies with Gaussian components, whose θ has a last row for ln σ."""

    @property
    def log_std(self) -> FloatArray:
        """Log standard deviation of each continuous component, as a writable view of the last row of θ."""
        return self._theta[-1, -self.kernel_backend.mean_count :]

    @log_std.setter
    def log_std(self, values: ArrayLike) -> None:
        array = validation.validate_floats("log_std", values)
        self.log_std[:] = array if array.ndim == 0 else validation.validate_floats("log_std", array, self.log_std.shape)

    def mean(self, observation: ObservationBatch) -> FloatArray:
        """Return the mean of each continuous component of the action.

        Parameters
        ----------
        observation : array_like, tuple or dict
            One observation, or a batch with any number of leading axes.

        Returns
        -------
        ndarray of shape (..., n_means)
            The mean, in the policy's own units.

        Raises
        ------
        ValueError
            If `observation` is invalid, or θ is not finite.
        """
        return self._compute_distribution(observation, None)[..., -self.kernel_backend.mean_count :]
