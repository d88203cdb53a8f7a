"""Policies, which map an observation to a distribution over actions through a function that is linear in θ."""

from .._utils.subclasses import reject_overrides
from .base import Policy
from .gaussian import LinearGaussian
from .linear import GaussianPolicy, LinearPolicy
from .mixed import LinearMixed
from .softmax import LinearSoftmax, StateActionSoftmax, TabularSoftmax

__all__ = [
    "GaussianPolicy",
    "LinearGaussian",
    "LinearMixed",
    "LinearPolicy",
    "LinearSoftmax",
    "Policy",
    "StateActionSoftmax",
    "TabularSoftmax",
    "as_policy",
]

_CUSTOM_POLICY_HINT = "use a built-in policy, and customize it through its features, masks or theta"


def as_policy(policy: object) -> Policy:
    """Return `policy`, or raise TypeError unless it is a built-in policy with no overridden behavior."""
    if not isinstance(policy, Policy):
        raise TypeError(f"policy must be a Policy, such as fastpg.TabularSoftmax(n_states, n_actions); got {policy!r}")
    if not isinstance(policy, TabularSoftmax | LinearSoftmax | StateActionSoftmax | LinearGaussian | LinearMixed):
        raise TypeError(f"{type(policy).__name__} is not a policy that the kernel implements; {_CUSTOM_POLICY_HINT}")
    reject_overrides(policy, _CUSTOM_POLICY_HINT)
    return policy
