"""The base class of the algorithms, and the step-size schedule and baselines that they take as arguments."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from .._spaces.actions import ActionSpace
from .._utils import validation
from .._utils.subclasses import reject_overrides
from ..features import FeatureMap, as_feature_map
from .traits import AlgorithmTraits

_CUSTOM_ALGORITHM_HINT = "a subclass can only set hyperparameters; derive a new algorithm from fastpg.RolloutAlgorithm"


class _FrozenValue:
    """Equality, hashing and repr for frozen dataclasses.

    `dataclass` could generate these methods for each class, but that slows down the import.
    """

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash((type(self), *vars(self).values()))

    @property
    def display_name(self) -> str:
        """Class name in printed output and error messages.

        :meta private:
        """
        return type(self).__name__

    def get_hyperparameter_values(self) -> dict[str, Any]:
        """Return the hyperparameters by name, as the repr shows them.

        :meta private:
        """
        return vars(self)

    def __repr__(self) -> str:
        # The inherited `rollout_steps` is listed after the subclass's own fields.
        settings = sorted(self.get_hyperparameter_values().items(), key=lambda item: item[0] == "rollout_steps")
        return f"{self.display_name}({', '.join(f'{name}={value!r}' for name, value in settings)})"


@dataclass(frozen=True, eq=False, repr=False)
class Decay(_FrozenValue):
    """A decaying step size, which is initial·(1 + k/after)^−power at update k = 0, 1, 2, ….

    Parameters
    ----------
    initial : float
        Step size of the first update.
    power : float
        Exponent of the asymptotic decay.
    after : float
        Approximate number of updates before the decay becomes significant.

    Raises
    ------
    TypeError, ValueError
        If a hyperparameter has an invalid type or is out of range.

    Examples
    --------
    >>> fastpg.train("CartPole-v1", fastpg.Reinforce(Decay(1e-3, 0.5, 100)), episodes=500, rng=0).improved
    True
    """

    initial: float
    power: float
    after: float

    def __post_init__(self) -> None:
        validate_field(self, "initial", validation.validate_number, 0)
        validate_field(self, "power", validation.validate_number, 0)
        validate_field(self, "after", validation.validate_positive)


@dataclass(frozen=True, eq=False, repr=False)
class RunningMean(_FrozenValue):
    """A baseline that is the mean of all returns that have weighted a score, including the current episode's.

    Examples
    --------
    >>> agent = fastpg.Agent(fastpg.TabularSoftmax(1, 2), fastpg.Reinforce(0.1, baseline=RunningMean()))
    >>> agent.learn(fastpg.Episode([0], [1], [2.0]))
    >>> agent.policy.theta  # the first return is its own baseline
    array([[0., 0.]])
    """


@dataclass(frozen=True, eq=False, repr=False)
class Critic(_FrozenValue):
    """A linear value function w·x. The weights w start at 0, and each update adds α·δ·x to them.

    Parameters
    ----------
    alpha : float or Decay
        Step size α.
    features : FeatureMap or int, optional
        Feature map that computes x. By default it is the policy's. For `StateActionSoftmax`, x is by default the mean
        of the candidates followed by a constant 1, and this map is applied to the `state` argument of `act`.

    Raises
    ------
    TypeError, ValueError
        If a hyperparameter has an invalid type or is out of range.

    Examples
    --------
    >>> agent = fastpg.Agent(fastpg.TabularSoftmax(1, 2), fastpg.Reinforce(0.1, baseline=Critic(0.5)))
    >>> agent.learn(fastpg.Episode([0], [1], [2.0]))
    >>> agent.critic_weights
    array([1.])
    """

    alpha: float | Decay
    features: FeatureMap | int | None = None

    def __post_init__(self) -> None:
        validate_field(self, "alpha", validate_step_size)
        if self.features is not None:
            object.__setattr__(self, "features", as_feature_map(self.features))


def validate_field(instance: object, name: str, validator: Callable[..., object], *constraints: object) -> None:
    """Replace the field `name` of a frozen dataclass by `validator(name, value, *constraints)`."""
    object.__setattr__(instance, name, validator(name, getattr(instance, name), *constraints))


def validate_step_size(name: str, value: object) -> float | Decay:
    return value if isinstance(value, Decay) else validation.validate_number(name, value, 0)


def to_decay_fields(alpha: float | Decay) -> dict[str, float]:
    """Return a step size as the fields of the kernel's decay schedule."""
    return vars(alpha) if isinstance(alpha, Decay) else {"initial": alpha, "power": 0, "after": 1}


class Algorithm(_FrozenValue):
    """The base class of the algorithms."""

    traits: ClassVar[AlgorithmTraits]
    """The class-level properties that the runtime reads.

    :meta private:
    """

    def get_kernel_settings(self) -> dict[str, Any]:
        """Return the hyperparameters for the kernel, which reads those that its `Settings` struct has a field for.

        :meta private:
        """
        return {field.name: getattr(self, field.name) for field in fields(self)}  # type: ignore[arg-type]

    def get_critic_spec(self) -> Critic | None:
        """Return the linear critic that the kernel must allocate, or None.

        :meta private:
        """
        return None

    def validate_code_loaded(self) -> None:
        """Raise `MissingCode` if this is a placeholder for a user's algorithm that was loaded without its class.

        :meta private:
        """


def validate_action_support(algorithm: Algorithm, actions: ActionSpace | None) -> None:
    """Raise ValueError unless `algorithm` can train a policy for `actions`, which is None for discrete actions."""
    if actions and actions.kind == "mixed" and not algorithm.traits.trains_mixed_actions:
        raise ValueError(
            f"{algorithm.display_name} cannot train actions that have both discrete and continuous parts; "
            f"use PPO for {actions}"
        )


def validate_kernel_algorithm(value: _FrozenValue) -> None:
    """Raise TypeError if `value` or any nested value overrides behavior, because the kernel never calls Python."""
    if isinstance(value, Algorithm) and not hasattr(value, "traits"):
        raise TypeError(
            f"{type(value).__name__} is not an algorithm that the kernel implements; {_CUSTOM_ALGORITHM_HINT}"
        )
    reject_overrides(value, _CUSTOM_ALGORITHM_HINT, is_sealed=True)
    for part in vars(value).values():
        if isinstance(part, _FrozenValue):
            validate_kernel_algorithm(part)
