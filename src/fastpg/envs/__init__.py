"""Native environments, which the kernel steps without calling Python, and simulations that own their loop."""

from .classic import Acrobot, BuiltIn, CartPole, MountainCar, MountainCarContinuous, Pendulum
from .compiled import jit
from .native import NativeEnv
from .pointers import Compiled
from .simulation import Simulation
from .table import TabularMDP
from .textbook import Bandit, GridWorld, ShortCorridor
from .wrappers import FrameStackObservation, TimeAwareObservation

__all__ = [
    "Acrobot",
    "Bandit",
    "BuiltIn",
    "CartPole",
    "Compiled",
    "FrameStackObservation",
    "GridWorld",
    "MountainCar",
    "MountainCarContinuous",
    "NativeEnv",
    "Pendulum",
    "ShortCorridor",
    "Simulation",
    "TabularMDP",
    "TimeAwareObservation",
    "jit",
]
