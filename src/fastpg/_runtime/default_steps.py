"""The default number of steps for a call that sets no limit."""

import numpy as np

from .._kernel import core
from ..algorithms import Algorithm, NaturalGradient
from .budgets import DEFAULT_STEPS
from .env_spec import EnvSpec

# For NaturalGradient on a native tabular environment.
_STEPS_PER_TABLE_ENTRY = 4000
_MIN_TABULAR_STEPS = 10_000_000
_MAX_TABULAR_STEPS = 20_000_000
# For a native environment that is deterministic except for the initial state.
_STEPS_PER_INPUT = 30_000
_MIN_DETERMINISTIC_STEPS = 200_000

_GYMNASIUM_STEPS = 1_000_000
_NO_HORIZON_STEPS = 5_000_000
_TRIAL_STEPS = 100


def get_default_steps(env_spec: EnvSpec, algorithm: Algorithm, has_constraints: bool = False) -> int:
    """Return the steps to train for if `algorithm.budget` is None. A stochastic environment needs many more."""
    if isinstance(algorithm, NaturalGradient):
        if not (env_spec.is_native and env_spec.space.n_states):
            return DEFAULT_STEPS
        entry_count = env_spec.space.n_states * env_spec.actions.output_count
        return min(max(_STEPS_PER_TABLE_ENTRY * entry_count, _MIN_TABULAR_STEPS), _MAX_TABULAR_STEPS)
    if not env_spec.is_native:
        return _GYMNASIUM_STEPS
    if not has_constraints and _is_deterministic(env_spec):  # A constraint needs precise means.
        return min(max(_STEPS_PER_INPUT * env_spec.space.vector_size, _MIN_DETERMINISTIC_STEPS), DEFAULT_STEPS)
    return DEFAULT_STEPS if env_spec.has_horizon else _NO_HORIZON_STEPS


def _is_deterministic(env_spec: EnvSpec) -> bool:
    """Return whether equal states and actions give equal transitions under two random streams, in a short trial."""
    first, second = simulators = [
        core.Simulator(env_spec.env.kernel_backend.create_kernel_env(None, None)) for _ in range(2)
    ]
    key = np.arange(3, dtype=np.uint64)
    rng = np.random.default_rng(0)
    needs_reset = True
    for t in range(_TRIAL_STEPS):
        if needs_reset and (
            first.reset(key, 2 * t) or second.reset(key, 2 * t + 1) or second.set_state(*first.get_state())
        ):
            return False
        action = env_spec.actions.sample_action(rng, first.get_observation()[2])
        is_discrete = env_spec.actions.kind == "discrete"
        results = [simulator.step(action[0] if is_discrete else action.copy()) for simulator in simulators]
        status, _, terminated = results[0]
        if status or results[0] != results[1] or first.elapsed != second.elapsed:
            return False
        if repr(first.get_state()) != repr(second.get_state()):
            return False
        needs_reset = terminated or (t + 1) % (env_spec.horizon or _TRIAL_STEPS) == 0
    return True
