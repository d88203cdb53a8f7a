"""The constants that are specific to PPO, and the functions that resolve them from the problem.

Below, f is the remaining fraction of the budget. The values come from a search on the problems in `benchmarks/`.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..._kernel import core
from ...features import Kind
from ...policies import Policy
from ..estimation import ASSUMED_EPISODE_STEPS, MIN_TOTAL_STEPS, EstimationConfig, Schedules
from . import PPO

DEFAULT_HIDDEN_SIZES = 32, 32
MAX_PYTHON_LANES = 8  # each lane needs an instance of the user's environment
LONG_HORIZON = 2000  # above this horizon, a rollout rarely contains an initial state unless lanes restart
_MIN_LONG_HORIZON_LANES = 4  # the first of these lanes never restarts
_MIN_EPISODES_PER_LANE = 4  # in a budget, so that a run's returns show its progress
_MIN_STEPS_PER_LANE = 8  # in a rollout
_MAX_ROLLOUT_VALUES = 1 << 25  # observation values in a default rollout, which bounds its memory


class Problem(NamedTuple):
    """The properties of an environment that determine the settings. The defaults describe an external simulation."""

    is_native: bool = False
    horizon: int | None = None
    observation_size: int = 1
    episode_steps: int | None = None  # measured by a probe run, if there is no horizon
    has_constraints: bool = False

    @property
    def has_long_horizon(self) -> bool:
        return (self.horizon or 0) > LONG_HORIZON

    def estimate_steps(self, steps: float, episodes: float) -> float:
        """Estimate the steps of a call that stops after `steps` steps or `episodes` episodes, whichever is first."""
        return min(steps, episodes * (self.horizon or ASSUMED_EPISODE_STEPS))


@dataclass(frozen=True)
class Config(EstimationConfig):
    """The settings of PPO, with the defaults for a native environment. The kernel reads all but `optimizer` by name."""

    alpha: float = 0.0035  # the policy's step size is alpha·f
    critic_alpha: float = 0.018  # the critic's step size is critic_alpha·f
    # Step size of ln σ relative to the policy's, so that σ can change by orders of magnitude.
    log_std_alpha_ratio: float = 4.0
    clip: float = 0.13
    # Advantage above which the clip range widens in proportion, so that a rare reward is not clipped first.
    tail_advantage: float = 3.0
    epochs: int = 4
    minibatches: int = 8
    entropy: float = 0.025  # the entropy coefficient is entropy·f ** entropy_power
    entropy_power: float = 2.0
    # Coefficient, times f², of a softmax's mean ln p, which unlike the entropy can restore an action whose p is near 0.
    barrier: float = 0.015
    # The policy's step size is reduced while the KL divergence exceeds divergence_limit·f.
    divergence_limit: float = 0.12
    # Reward loss from the noise, in standard errors, at which a small σ loses its entropy bonus and can shrink.
    max_noise_cost: float = 1.0
    # The fraction f ** min_std_power of that bonus always remains, because an action cost would shrink σ too early.
    min_std_power: float = 2.0
    optimizer: str = "soap"
    first_moment_decay: float = 0.82
    second_moment_decay: float = 0.99  # also the decay of SOAP's covariances
    # Minimum weight of a rollout that has no rare reward, so that the optimizer still adapts.
    min_second_moment_weight: float = 0.03
    basis_interval: int = 10  # optimizer steps between power iterations
    rollout_factor: float = 2.8  # a rollout has rollout_factor·√budget steps
    min_rollout_steps: int = 32
    max_rollout_steps: int = 1 << 15


# If Python steps the environment, a step costs far more than the update from it, and episodes tend to be long.
_PYTHON_ENV_CONFIG = Config(
    alpha=0.0015,
    critic_alpha=0.004,
    clip=0.2,
    epochs=6,
    continuing=Schedules(50, 1e4, 0.9, 0.8),
    terminating=Schedules(3000, 1e4, 0.95, 0.8),
    divergence_limit=0.04,
    initial_std=0.6,
    min_std_power=1.5,
)
_MIN_FINAL_HORIZON = 1000  # with this horizon, 10% more reward is worth a delay of up to 95 steps
# Until the critic is accurate, the trace length 1 / (1 − λ) must span the effect of an action.
_TRACES_PER_HORIZON = 15
_MAX_LAM = 0.985
# A continuing simulation may never recover from a bad first update. With no budget, its first rollouts are very short.
_WARM_UP_UPDATES = 8
_OPEN_ENDED_WARM_UP_UPDATES = 50
# In a simulator whose episodes can terminate early, the termination time dominates a long-horizon return.
_TERMINATING_HORIZON = 100
_TERMINATING_LAMS = 0.93, 0.9
_LINEAR_ALPHA = 0.02  # larger, because with no hidden layers only θ changes the outputs
_TABLE_CRITIC_ALPHA = 0.05
# With few inputs and a small budget, narrow layers reach the same return in half the time. They are not used for a
# budget of at most MIN_TOTAL_STEPS, which later calls are likely to extend.
_SMALL_BUDGET = 60_000
_SMALL_INPUT_COUNT = 8
# A multiplier changes once per update. With fewer updates, the policy saturates before the multiplier has settled.
_MIN_CONSTRAINED_UPDATES = 200


def resolve_config(algorithm: PPO, policy: Policy, problem: Problem, total_steps: float) -> Config:
    """Return the settings for a budget of about `total_steps`. Arguments of `algorithm` override the defaults."""
    config = _PYTHON_ENV_CONFIG
    if problem.is_native:
        config = Config(epochs=4 if total_steps <= 300_000 else 2 if total_steps <= 1_000_000 else 1)
    config = _adapt_schedules(config, problem)
    if not (problem.is_native or problem.horizon):
        update_count = _OPEN_ENDED_WARM_UP_UPDATES if total_steps == math.inf else _WARM_UP_UPDATES
        config = replace(config, continuing_warm_up_updates=update_count)
    if problem.has_long_horizon:
        config = replace(config, first_lane_interval_growth=math.inf)
    max_steps = min(config.max_rollout_steps, _MAX_ROLLOUT_VALUES // problem.observation_size // 128 * 128)
    if problem.has_constraints and total_steps < max_steps * _MIN_CONSTRAINED_UPDATES:
        max_steps = int(total_steps / _MIN_CONSTRAINED_UPDATES) // core.LANE_COUNT * core.LANE_COUNT
    config = replace(config, max_rollout_steps=max_steps)
    if policy.kernel_backend.get_mlp() is None:
        config = replace(config, alpha=_LINEAR_ALPHA)
    if policy.kernel_backend.feature_kind == Kind.TABULAR:
        config = replace(config, critic_alpha=_TABLE_CRITIC_ALPHA, novelty_weight=0.0)

    arguments = {name: value for name, value in algorithm.get_hyperparameter_values().items() if name != "budget"}
    if steps := arguments.pop("rollout_steps", None):
        arguments |= {"min_rollout_steps": steps, "max_rollout_steps": steps}
    if (lam := arguments.pop("lam", None)) is not None:
        config = config.with_lam(lam)
    if "entropy" in arguments:
        arguments |= {"entropy_power": 0.0, "barrier": 0.0}
    return replace(config, **arguments)


def _adapt_schedules(config: Config, problem: Problem) -> Config:
    """If episodes are known to end, use the terminating λ from the start, and limit the discount to the horizon.

    A truncation is bootstrapped, so only the discount makes the policy collect its rewards before the horizon.
    """
    if not (problem.horizon or problem.episode_steps):
        return config
    terminating = config.terminating
    initial_horizon = config.continuing.initial_horizon
    if not problem.horizon:
        return replace(config, continuing=replace(terminating, initial_horizon=initial_horizon))
    horizon = min(max(problem.horizon, initial_horizon), terminating.initial_horizon)
    terminating = replace(terminating, initial_horizon=horizon, final_horizon=max(horizon, _MIN_FINAL_HORIZON))
    if problem.is_native:
        return replace(
            config, continuing=replace(terminating, initial_horizon=initial_horizon), terminating=terminating
        )
    # Steps are too expensive to spend on the local optimum of a short horizon, so start with a long one, unless
    # terminations make it noisy.
    lam = min(max(1 - _TRACES_PER_HORIZON / horizon, terminating.final_lam), _MAX_LAM)
    continuing = replace(terminating, initial_lam=lam)
    lams = (min(lam, limit) for limit in _TERMINATING_LAMS)
    terminating = Schedules(min(horizon, _TERMINATING_HORIZON), terminating.final_horizon, *lams)
    return replace(config, continuing=continuing, terminating=terminating)


def choose_hidden_sizes(problem: Problem, total_steps: float) -> tuple[int, ...]:
    """Return the hidden layer sizes of the default policy."""
    if not problem.is_native:
        return 64, 64
    is_small = MIN_TOTAL_STEPS < total_steps <= _SMALL_BUDGET and problem.observation_size <= _SMALL_INPUT_COUNT
    return (16, 16) if is_small else DEFAULT_HIDDEN_SIZES


def choose_lane_count(problem: Problem, total_steps: float, rollout_steps: int) -> int:
    """Return the number of episodes to run at once, which is a power of two."""
    episode_steps = problem.horizon or max(problem.episode_steps or 0, ASSUMED_EPISODE_STEPS)
    min_count = _MIN_LONG_HORIZON_LANES if problem.has_long_horizon else 1
    lane_count = min(
        core.LANE_COUNT if problem.is_native else MAX_PYTHON_LANES,
        max(total_steps / (_MIN_EPISODES_PER_LANE * episode_steps), min_count),
        rollout_steps / _MIN_STEPS_PER_LANE,
    )
    return 1 << int(math.log2(max(lane_count, 1)))
