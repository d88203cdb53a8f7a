"""The limits of a call, and the budget over which an algorithm anneals its step size."""

import numpy as np

from .._kernel import core
from .._utils import validation
from .._utils.validation import NO_LIMIT, BoolArray, FloatArray
from ..algorithms import Algorithm
from ..algorithms.estimation import ASSUMED_EPISODE_STEPS, MIN_TOTAL_STEPS

# Saved keys, in the order of the fields of `Budget` in the kernel's learners/budget.pxd.
_FIELDS = (
    "steps_seen",
    "episodes_seen",
    "steps_from",
    "steps_until",
    "episodes_from",
    "episodes_until",
    "budget_height",  # the fraction of the schedule that remains at the start of the budget
    "budget_is_firm",  # whether the user or a call's limits set the budget
    "prior_steps",
)
DEFAULT_STEPS = 3_000_000
PRIOR_STEPS = 50_000  # the training steps that a policy with nonzero weights is assumed to have had
_NOMINAL_STEPS = 1_000_000  # the budget when the user's simulation drives the agent and sets none
_UNITS_PER_STEP = np.array([[1], [1 / ASSUMED_EPISODE_STEPS]])  # steps and episodes


def get_user_budget(algorithm: Algorithm | None) -> int | None:
    """Return the `budget` argument of `algorithm`, or None if it has none."""
    return getattr(algorithm, "budget", None)


def validate_limits(episodes: int | None, steps: int | None, algorithm: Algorithm) -> tuple[int | None, int | None]:
    """Validate a call's `episodes` and `steps`. Two Nones in the result select the environment's default steps."""
    if episodes is None and steps is None:
        if not algorithm.traits.has_budget:
            raise TypeError(f"episodes= or steps= is required, because {algorithm.display_name} has no default budget")
        return None, get_user_budget(algorithm)
    return validation.validate_optional_count("episodes", episodes, 0), validation.validate_optional_count(
        "steps", steps, 0
    )


def allocate_budget() -> tuple[FloatArray, dict[str, FloatArray]]:
    """Return one budget as the array that the kernel reads, and as a view of each field."""
    array = np.zeros((len(_FIELDS), 1))
    return array, dict(zip(_FIELDS, array, strict=True))


def compute_remaining_fraction(budgets: dict[str, FloatArray]) -> float:
    """Return the fraction of the first learner's schedule that remains."""
    return core.get_remaining_fraction(np.array([budgets[name][:1] for name in _FIELDS], float))


def initialize_budgets(budgets: dict[str, FloatArray], algorithm: Algorithm, is_pretrained: BoolArray) -> None:
    """Set the budget of each new learner to that of `algorithm`, or to a nominal one."""
    user_budget = get_user_budget(algorithm)
    budgets["prior_steps"][:] = PRIOR_STEPS * is_pretrained
    budgets["steps_until"][:] = user_budget or _NOMINAL_STEPS
    budgets["episodes_until"][:] = NO_LIMIT
    budgets["budget_height"][:] = budgets["steps_until"] / (budgets["steps_until"] + budgets["prior_steps"])
    budgets["budget_is_firm"][:] = user_budget is not None


def renew_budgets(
    budgets: dict[str, FloatArray], algorithm: Algorithm, episodes: int | None, steps: int | None, pending_steps: int
) -> None:
    """Start a new budget from a call's limits for each learner whose current budget does not cover the call.

    A budget continues if the user set it, or if enough of it remains, as after Ctrl-C. `pending_steps` counts the
    collected steps that no update has used yet.
    """
    if get_user_budget(algorithm) is not None:
        return
    # Each array has one row for steps and one for episodes, and a column for each learner.
    call_limits = np.array([[validation.resolve_limit(steps)], [validation.resolve_limit(episodes)]], float)
    consumed = np.array([budgets["steps_seen"] + pending_steps, budgets["episodes_seen"]])
    remaining = np.array([budgets["steps_until"], budgets["episodes_until"]]) - consumed
    covers_call = ((call_limits <= remaining) & (remaining < NO_LIMIT / 2)).any(axis=0)
    is_new = ~((budgets["budget_is_firm"] != 0) & covers_call & (remaining.min(axis=0) > 0))
    if call_limits.all() and is_new.any():
        for unit, start, end in zip(("steps", "episodes"), consumed, consumed + call_limits, strict=True):
            budgets[f"{unit}_from"][is_new] = start[is_new]
            budgets[f"{unit}_until"][is_new] = end[is_new]
        total = budgets["prior_steps"] * _UNITS_PER_STEP + consumed + call_limits
        total = np.maximum(total, MIN_TOTAL_STEPS * _UNITS_PER_STEP)
        budgets["budget_height"][is_new] = (call_limits / total).min(axis=0)[is_new]
        budgets["budget_is_firm"][is_new] = True
