"""The registry of kernel modules, each of which is named after its .pyx file.

A feature map or an algorithm needs no entry, because its Python class names its module.
"""

from collections.abc import Callable

from . import core

BUILT_IN_ENVIRONMENTS = [
    "acrobot",
    "cartpole",
    "continuous_mountain_car",
    "mountain_car",
    "pendulum",
]

LINEAR_PRODUCTS = {core.INDEX: "sparse", core.SPARSE: "sparse", core.DENSE: "dense", core.CANDIDATES: "candidates"}

# A policy uses the first distribution whose predicate accepts its feature kind, column count and action kind.
DISTRIBUTIONS: dict[str, Callable[[int, int, str], bool]] = {
    "gaussian": lambda kind, column_count, action: action == "continuous",
    "mixed": lambda kind, column_count, action: action == "mixed",
    "factored": lambda kind, column_count, action: action == "multi-discrete",
    "bernoulli": lambda kind, column_count, action: kind == core.DENSE and column_count == 2,
    "categorical": lambda kind, column_count, action: True,
}

# For each job on a native environment, these modules are tried in order, and each installs itself if it applies.
# Removing one leaves the episodes unchanged, and changes θ by rounding at most.
FAST_PATHS = [
    "cached_table",
    "table_reinforce",
    "table_batch",
    "short_episodes",
    "table_actor_critic",
    "packed_actor_critic",
    "dense_actor_critic",
    "forward_trace",
    "bernoulli_acting",
    "bernoulli_reinforce",
    "bernoulli_sweep",
    "gaussian_reinforce",
]
AGENT_FAST_PATHS = ["table_agents"]  # the same, for loops that the caller owns
