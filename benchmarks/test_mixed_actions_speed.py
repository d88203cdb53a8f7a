"""PPO on mixed actions against the same outputs of one kind, and `Policy.act` on a batch against NumPy."""

import numpy as np
import pytest
from gymnasium import spaces
from harness import Outcome

import fastpg

INPUT_COUNT = 8


def reset(state, rng):
    for i in range(INPUT_COUNT):
        state[i] = rng.random()


def step(state, action, rng):
    reward = -abs(action[0] - state[0]) - abs(action[-1] - state[1])
    reset(state, rng)
    return reward, False


@pytest.mark.parametrize("size", [1, 16])
def test_mixed_actions_against_one_kind(compare, size):
    choices = spaces.MultiDiscrete([3] * size)
    amounts = spaces.Box(-1, 1, (size,))
    mixed, discrete, continuous = (
        fastpg.envs.jit(reset, step, state_size=INPUT_COUNT, action_space=space, horizon=50)
        for space in (spaces.Tuple([choices, amounts]), choices, amounts)
    )

    def train(env):
        return Outcome(fastpg.train(env, steps=200_000, rng=0).steps)

    compare(
        f"`PPO` with {size} choices and {size} amounts",
        lambda: train(mixed),
        only_choices=lambda: train(discrete),
        only_amounts=lambda: train(continuous),
        threshold="",
        min_return=None,
    )


@pytest.mark.parametrize("row_count", [1, 100, 1_000_000])
def test_batch_act_against_numpy(compare, row_count):
    rng = np.random.default_rng(0)
    mlp = fastpg.features.MLP(INPUT_COUNT, rng=rng)
    policy = fastpg.LinearSoftmax(mlp, 3, rng.normal(size=(mlp.n_features, 3)))
    observations = rng.normal(size=(row_count, INPUT_COUNT))
    call_count = max(10_000 // row_count, 1)

    def act_with_fastpg():
        for _ in range(call_count):
            policy.act(observations, greedy=True)
        return Outcome(call_count * row_count)

    def act_with_numpy():
        for _ in range(call_count):
            hidden = ((observations - mlp.center) / mlp.scale).astype(np.float32)
            for weights, biases in zip(mlp.weights, mlp.biases, strict=True):
                hidden = np.maximum(hidden @ weights + biases, 0)
            (hidden @ policy.theta[:-1] + policy.theta[-1]).argmax(axis=1)
        return Outcome(call_count * row_count)

    compare(f"`Policy.act` on {row_count:,} rows", act_with_fastpg, numpy=act_with_numpy, threshold="", min_return=None)
