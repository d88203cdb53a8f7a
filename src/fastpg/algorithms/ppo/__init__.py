"""Proximal policy optimization (Schulman et al., 2017), which the kernel implements."""

from dataclasses import dataclass, fields
from typing import Any

from ..._storage.migrations.fields import upgrade_ppo_state
from ..._utils import validation
from ..base import Algorithm, validate_field
from ..traits import AlgorithmTraits

MAX_ROLLOUT_STEPS = 2**28


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PPO(Algorithm):
    """Proximal policy optimization with a neural critic, which trains θ and every layer of a `features.MLP`.

    After each rollout it maximizes the mean of min(ρ·A, clip(ρ, 1 ± `clip`)·A) + `entropy`·H, where ρ = π/π_old, A is
    the standardized advantage and H is the entropy of π. An argument that is None is resolved from the problem, and
    `Run.hyperparameters` reports the values that were used.

    Parameters
    ----------
    alpha : float, optional
        Initial step size of the policy. It decays over the budget.
    clip : float, optional
        Distance of ρ from 1 beyond which a sample stops contributing to the gradient.
    epochs : int, optional
        Number of passes over each rollout.
    minibatches : int, optional
        Number of optimizer steps in each pass.
    entropy : float, optional
        Constant coefficient of the entropy bonus. By default the coefficient decays to 0 over the budget.
    gamma : float, optional
        Discount for one unit of elapsed time. By default it increases toward 1 over the budget.
    lam : float, optional
        The λ of generalized advantage estimation. By default it decreases over the budget.
    budget : int, optional
        Total steps over which the schedules run. By default it is the limit of the call that trains the agent.
    rollout_steps : int, optional
        Steps that are collected for each update, over all lanes.
    optimizer : {"soap", "adam"}, optional
        SOAP, the default, is Adam in the eigenbasis of each layer's gradients. It costs more and needs fewer steps.

    Raises
    ------
    TypeError, ValueError
        If a hyperparameter has an invalid type or is out of range.

    Examples
    --------
    >>> run = fastpg.train("CartPole-v1", PPO(clip=0.1), steps=20_000, rng=0)
    >>> run.improved, run.hyperparameters["clip"]
    (True, 0.1)
    """

    alpha: float | None = None
    clip: float | None = None
    epochs: int | None = None
    minibatches: int | None = None
    entropy: float | None = None
    gamma: float | None = None
    lam: float | None = None
    budget: int | None = None
    rollout_steps: int | None = None
    optimizer: str | None = None

    traits = AlgorithmTraits(
        "ppo_collector",
        is_online=True,
        trains_mixed_actions=True,
        has_budget=True,
        has_adaptive_defaults=True,
        records_updates=True,
        has_default_features=True,
    )

    def __post_init__(self) -> None:
        validators: dict[str, tuple[Any, ...]] = {
            "alpha": (validation.validate_number, 0),
            "clip": (validation.validate_positive,),
            "epochs": (validation.validate_count,),
            "minibatches": (validation.validate_count,),
            "entropy": (validation.validate_number, 0),
            "gamma": (validation.validate_number, 0, 1),
            "lam": (validation.validate_number, 0, 1),
            "budget": (validation.validate_count,),
            "rollout_steps": (validation.validate_count, 1, MAX_ROLLOUT_STEPS),
            "optimizer": (validation.validate_option, "soap", "adam"),
        }
        for name in self.get_hyperparameter_values():
            validate_field(self, name, *validators[name])

    def get_hyperparameter_values(self) -> dict[str, Any]:
        return {field.name: value for field in fields(PPO) if (value := getattr(self, field.name)) is not None}

    def get_kernel_settings(self) -> dict[str, Any]:
        return {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(upgrade_ppo_state(state))
