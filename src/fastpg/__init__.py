"""Policy-gradient learning on a CPU."""

from typing import TYPE_CHECKING
lazy from importlib import metadata

from . import envs, features
from ._kernel import isa
from ._runtime.agent_base import get_include
from ._runtime.decisions import Decision
from ._storage.migrations import pickle_paths as _pickle_paths
from .agent import Agent
from .algorithms import (
    PPO,
    ActorCritic,
    Algorithm,
    BatchReinforce,
    Critic,
    Decay,
    NaturalGradient,
    ParameterSearch,
    Reinforce,
    Rollout,
    RolloutAlgorithm,
    RunningMean,
    TrustRegion,
)
from .comparisons import Comparison
from .defaults import policy_for
from .episodes import Episode
from .errors import CheckpointError, StateError, TrainingError
from .evaluation import evaluate
from .loggers import CSVLogger, TensorBoardLogger
from .policies import LinearGaussian, LinearMixed, LinearSoftmax, Policy, StateActionSoftmax, TabularSoftmax
from .runs import Run
from .training import train
lazy from . import exact, reference
lazy from .estimates import gradients
lazy from .explanation import explain
lazy from .imitation import clone_behavior
lazy from .loading import load
lazy from .policy_plots import plot_policy
lazy from .population import Population
lazy from .returns import discounted_returns, gae
lazy from .studies.results import Sweep
lazy from .sweeps import sweep

__all__ = [
    "PPO",
    "ActorCritic",
    "Agent",
    "Algorithm",
    "BatchReinforce",
    "CSVLogger",
    "CheckpointError",
    "Comparison",
    "Critic",
    "Decay",
    "Decision",
    "Episode",
    "LinearGaussian",
    "LinearMixed",
    "LinearSoftmax",
    "NaturalGradient",
    "ParameterSearch",
    "Policy",
    "Population",
    "Reinforce",
    "Rollout",
    "RolloutAlgorithm",
    "Run",
    "RunningMean",
    "StateActionSoftmax",
    "StateError",
    "Sweep",
    "TabularSoftmax",
    "TensorBoardLogger",
    "TrainingError",
    "TrustRegion",
    "clone_behavior",
    "discounted_returns",
    "envs",
    "evaluate",
    "exact",
    "explain",
    "features",
    "gae",
    "get_include",
    "gradients",
    "isa",
    "load",
    "plot_policy",
    "policy_for",
    "reference",
    "sweep",
    "train",
]

_pickle_paths.register_old_modules()

if not TYPE_CHECKING:  # A type checker would otherwise accept any misspelled name.

    def __getattr__(name: str) -> str:
        if name == "__version__":
            return metadata.version("fastpg-rl")
        raise AttributeError(f"module 'fastpg' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
