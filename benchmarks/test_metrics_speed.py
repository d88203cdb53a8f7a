"""The cost of recording and constraining metrics, against the same environment without them."""

import gymnasium
import numpy as np
import pytest
from harness import Outcome

import fastpg

NATIVE_STEPS = 500_000
GYMNASIUM_STEPS = 20_000

pytestmark = pytest.mark.filterwarnings("ignore:the constraint on")


def reset(state, rng):
    state[0] = rng.random()


def step(state, action, rng):
    reward = action * state[0]
    state[0] = rng.random()
    return reward, False


def step_with_metrics(state, action, rng, metrics):
    metrics.metric_0 += action
    return step(state, action, rng)


class InfoEnv(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, names):
        self._info = dict.fromkeys(names, 1.0)
        self._observation = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        return self._observation, {}

    def step(self, action):
        return self._observation, float(action), False, False, self._info


@pytest.mark.parametrize("is_constrained", [False, True], ids=["recorded", "constrained"])
@pytest.mark.parametrize("metric_count", [1, 16])
@pytest.mark.parametrize("kind", ["jit", "Gymnasium"])
def test_metrics_against_none(compare, kind, metric_count, is_constrained):
    names = [f"metric_{index}" for index in range(metric_count)]
    constraints = dict.fromkeys(names, 6) if is_constrained else None
    if kind == "jit":
        plain_env = fastpg.envs.jit(reset, step, state_size=1, n_actions=2)
        env = fastpg.envs.jit(reset, step_with_metrics, state_size=1, n_actions=2, metrics=names)
    else:
        plain_env = env = InfoEnv(names)
    options = {"steps": NATIVE_STEPS if kind == "jit" else GYMNASIUM_STEPS, "horizon": 20, "rng": 0}

    compare(
        f"`PPO` on a {kind} environment, {metric_count} {'constrained' if is_constrained else 'recorded'} metrics",
        lambda: Outcome(fastpg.train(env, metrics=names, constraints=constraints, **options).steps),
        without_metrics=lambda: Outcome(fastpg.train(plain_env, **options).steps),
        threshold="0.67× (within 1.5×)",
        min_return=None,
    )
