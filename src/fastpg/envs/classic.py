"""Environments that are built into the kernel.

The native implementations of Gymnasium's environments have the same time limits, and float64 observations.
"""

from .._kernel import core, get_vtable_address
from .._kernel.registry import BUILT_IN_ENVIRONMENTS
from .._spaces.actions import create_continuous_actions
from .._spaces.observations import create_box_space
from .._utils import validation
from .backend import EnvBackend
from .native import NativeEnv

# Indices of Gymnasium's `state` attribute in the kernel's state, where the two differ.
_STATE_INDICES = {"acrobot": (8, 9, 4, 5), "pendulum": (4, 2)}


class BuiltIn(NativeEnv):
    """An environment that is built into the kernel, selected by name.

    Parameters
    ----------
    name : str
        Name of the environment in the kernel's registry.
    horizon : int, optional
        Number of steps after which an episode is truncated.

    Raises
    ------
    ValueError
        If the kernel has no environment called `name`.

    Examples
    --------
    >>> BuiltIn("cartpole", horizon=100).horizon
    100
    """

    def __init__(self, name: str, horizon: int | None = None) -> None:
        self._name = validation.validate_option("name", name, *BUILT_IN_ENVIRONMENTS)
        kernel_env = core.Environment(get_vtable_address(name), 0, 0, 0)
        actions = (
            create_continuous_actions(1, kernel_env.action_limit, "float32")
            if kernel_env.action_limit
            else kernel_env.action_count
        )
        super().__init__(create_box_space(*zip(*kernel_env.bounds, strict=True)), actions, horizon)

    def reject_unsupported_overrides(self, is_sealed: bool = True) -> None:
        """Also reject new constants and methods, because the kernel defines all the physical constants.

        :meta private:
        """
        super().reject_unsupported_overrides(is_sealed)

    def _create_backend(self) -> EnvBackend:
        backend = super()._create_backend()
        backend.clips_actions = True
        backend.state_indices = _STATE_INDICES.get(self._name, ())
        return backend

    def __repr__(self) -> str:
        return f"BuiltIn({self._name!r}, horizon={self._horizon})" if type(self) is BuiltIn else super().__repr__()


class CartPole(BuiltIn):
    """Native implementation of Gymnasium's CartPole-v1.

    - Observation: the cart's position and velocity, and the pole's angle and angular velocity.
    - Actions: push left, push right.
    - Reward: 1 for each step.
    - Termination: the cart is beyond ±2.4, or the pole beyond ±12°.

    Parameters
    ----------
    horizon : int or None, default=500
        Number of steps after which an episode is truncated.

    Examples
    --------
    >>> CartPole().to_gymnasium().observation_space.shape
    (4,)
    """

    _name = "cartpole"
    _observation_names = "cart_position", "cart_velocity", "pole_angle", "pole_angular_velocity"

    def __init__(self, horizon: int | None = 500) -> None:
        super().__init__(self._name, horizon)


class MountainCar(BuiltIn):
    """Native implementation of Gymnasium's MountainCar-v0.

    - Observation: the car's position and velocity.
    - Actions: push left, coast, push right.
    - Reward: −1 for each step.
    - Termination: the car reaches 0.5.

    Parameters
    ----------
    horizon : int or None, default=200
        Number of steps after which an episode is truncated.

    Examples
    --------
    >>> fastpg.evaluate(MountainCar(horizon=10), fastpg.LinearSoftmax(2, 3), episodes=1).returns
    array([-10.])
    """

    _name = "mountain_car"
    _observation_names = "position", "velocity"

    def __init__(self, horizon: int | None = 200) -> None:
        super().__init__(self._name, horizon)


class Acrobot(BuiltIn):
    """Native implementation of Gymnasium's Acrobot-v1.

    - Observation: the cosine and sine of each joint's angle, and the two angular velocities.
    - Actions: a torque of −1, 0 or 1 on the second joint.
    - Reward: −1 for each step but the last, whose reward is 0.
    - Termination: the tip is a link's length above the pivot.

    Parameters
    ----------
    horizon : int or None, default=500
        Number of steps after which an episode is truncated.

    Examples
    --------
    >>> fastpg.evaluate(Acrobot(horizon=10), fastpg.LinearSoftmax(6, 3), episodes=1).returns
    array([-10.])
    """

    _name = "acrobot"
    _observation_names = "cos_angle_1", "sin_angle_1", "cos_angle_2", "sin_angle_2", "velocity_1", "velocity_2"

    def __init__(self, horizon: int | None = 500) -> None:
        super().__init__(self._name, horizon)


class Pendulum(BuiltIn):
    """Native implementation of Gymnasium's Pendulum-v1.

    - Observation: the cosine and sine of the angle from upright, and the angular velocity.
    - Action: a torque within ±2.
    - Reward: −(angle² + 0.1·velocity² + 0.001·torque²).
    - Termination: never; only the horizon ends an episode.

    Parameters
    ----------
    horizon : int or None, default=200
        Number of steps after which an episode is truncated.

    Examples
    --------
    >>> fastpg.train(Pendulum(), steps=20_000, rng=0).improved
    True
    """

    _name = "pendulum"
    _observation_names = "cos_angle", "sin_angle", "angular_velocity"

    def __init__(self, horizon: int | None = 200) -> None:
        super().__init__(self._name, horizon)


class MountainCarContinuous(BuiltIn):
    """Native implementation of Gymnasium's MountainCarContinuous-v0.

    - Observation: the car's position and velocity.
    - Action: a force within ±1.
    - Reward: −0.1·force² for each step, and 100 more for the last.
    - Termination: the car reaches 0.45.

    Parameters
    ----------
    horizon : int or None, default=999
        Number of steps after which an episode is truncated.

    Examples
    --------
    >>> print(MountainCarContinuous().to_gymnasium().action_space.high)
    [1.]
    """

    _name = "continuous_mountain_car"
    _observation_names = "position", "velocity"

    def __init__(self, horizon: int | None = 999) -> None:
        super().__init__(self._name, horizon)


NATIVE_IMPLEMENTATIONS = {
    "CartPole-v1": CartPole,
    "MountainCar-v0": MountainCar,
    "Acrobot-v1": Acrobot,
    "Pendulum-v1": Pendulum,
    "MountainCarContinuous-v0": MountainCarContinuous,
}
