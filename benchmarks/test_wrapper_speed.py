"""The cost of a step with native observation wrappers, against no wrapper and against Gymnasium's wrappers."""

import pytest
from harness import Outcome

import fastpg
from fastpg.envs import CartPole, FrameStackObservation, TabularMDP, TimeAwareObservation, jit

NATIVE_STEP_COUNT = 500_000
GYMNASIUM_STEP_COUNT = 10_000


def reset(state, rng):
    state[0] = rng.normal()


def step(state, action, rng):
    state[0] += 0.2 * (action - 0.5) + 0.05 * rng.random()
    return -abs(state[0]), False


ENVIRONMENTS = {
    "CartPole": CartPole,
    "FrozenLake": lambda: TabularMDP.from_gymnasium("FrozenLake-v1"),
    "a model with 2 inputs": lambda: jit(reset, step, state_size=2, n_actions=2, horizon=100),
    "a model with 64 inputs": lambda: jit(reset, step, state_size=64, n_actions=2, horizon=100),
}
WRAPPERS = {
    "2 frames": lambda env: FrameStackObservation(env, 2),
    "16 frames": lambda env: FrameStackObservation(env, 16),
    "the time": TimeAwareObservation,
}


@pytest.mark.parametrize("wrapper_name", WRAPPERS)
@pytest.mark.parametrize("env_name", ENVIRONMENTS)
def test_wrapped_training_against_unwrapped(compare, env_name, wrapper_name):
    base = ENVIRONMENTS[env_name]()
    wrapped = WRAPPERS[wrapper_name](base)

    def train(env, step_count):
        return Outcome(fastpg.train(env, fastpg.BatchReinforce(1e-9), steps=step_count, rng=0).steps)

    compare(
        f"`BatchReinforce` on {env_name}, with {wrapper_name}",
        lambda: train(wrapped, NATIVE_STEP_COUNT),
        unwrapped=lambda: train(base, NATIVE_STEP_COUNT),
        Gymnasium=lambda: train(wrapped.to_gymnasium(), GYMNASIUM_STEP_COUNT),
        threshold="0.33× (within 3×) for 2 frames or the time",
        min_return=None,
    )
