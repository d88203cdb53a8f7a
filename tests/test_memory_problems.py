"""With the default algorithm, the observation wrappers solve problems whose observations omit part of the state."""

import math

import numpy as np
import pytest

import fastpg
from fastpg.envs import FrameStackObservation, TimeAwareObservation, jit

pytestmark = pytest.mark.slow

ITEM_COUNT = 30
CAPACITY = 30
MAX_WEIGHT = 10
MAX_VALUE = 10


def reset_cartpole(state, rng):
    for i in range(4):
        state[i] = rng.uniform(-0.05, 0.05)


def step_cartpole(state, action, rng):
    """Apply the dynamics of Gymnasium's CartPole-v1."""
    position, velocity, angle, angular_velocity = state[0], state[1], state[2], state[3]
    sine, cosine = math.sin(angle), math.cos(angle)
    push = (20.0 * action - 10.0 + 0.05 * angular_velocity**2 * sine) / 1.1
    angular_acceleration = (9.8 * sine - cosine * push) / (0.5 * (4 / 3 - 0.1 * cosine**2 / 1.1))
    state[0] = position + 0.02 * velocity
    state[1] = velocity + 0.02 * (push - 0.05 * angular_acceleration * cosine / 1.1)
    state[2] = angle + 0.02 * angular_velocity
    state[3] = angular_velocity + 0.02 * angular_acceleration
    return 1.0, abs(state[0]) > 2.4 or abs(state[2]) > math.radians(12)


def observe_positions(state):
    return state[0], state[2]


def draw_item(state, rng):
    state[1] = rng.integers(1, MAX_WEIGHT + 1)
    state[2] = rng.integers(1, MAX_VALUE + 1)


def reset_knapsack(state, rng):
    state[0] = CAPACITY
    draw_item(state, rng)


def step_knapsack(state, action, rng, parameters):
    is_packed = action == 1 and state[1] <= state[0]
    reward = state[2] * is_packed
    state[0] -= state[1] * is_packed
    draw_item(state, rng)
    state[3] += 1
    return reward, state[3] == parameters.last_step


def observe_knapsack(state):
    return state[0], state[1], state[2]


def compute_knapsack_optimum():
    """Return V(ITEM_COUNT, CAPACITY), where V(n, c) = E[max(V(n − 1, c), value + V(n − 1, c − weight))]."""
    values = np.zeros(CAPACITY + 1)
    item_values = np.arange(1, MAX_VALUE + 1)[:, None]
    for _ in range(ITEM_COUNT):
        packed = [np.r_[np.full(weight, -np.inf), values[:-weight]] for weight in range(1, MAX_WEIGHT + 1)]
        values = np.mean([np.maximum(values, item_values + row) for row in packed], axis=(0, 1))
    return values[CAPACITY]


def train_and_evaluate(env, episodes):
    policy = fastpg.train(env, rng=0).policy
    return fastpg.evaluate(env, policy, episodes=episodes, greedy=True, rng=1).returns.mean()


def test_two_frames_solve_cartpole_without_velocities():
    env = jit(
        reset_cartpole,
        step_cartpole,
        state_size=4,
        n_actions=2,
        observe=observe_positions,
        observation_size=2,
        horizon=500,
    )
    assert train_and_evaluate(env, 200) < 80
    assert train_and_evaluate(FrameStackObservation(env, 2), 200) > 490


def create_knapsack(terminates):
    """Return a model that ends after ITEM_COUNT items, by termination or else only by its horizon."""
    return jit(
        reset_knapsack,
        step_knapsack,
        state_size=4,
        n_actions=2,
        observe=observe_knapsack,
        observation_size=3,
        horizon=ITEM_COUNT,
        parameters={"last_step": ITEM_COUNT if terminates else -1},
    )


@pytest.mark.parametrize("terminates", [True, False])
def test_step_count_brings_knapsack_near_optimum(terminates):
    env = create_knapsack(terminates)
    optimum = compute_knapsack_optimum()
    assert train_and_evaluate(env, 100_000) < 0.97 * optimum
    assert 0.99 * optimum < train_and_evaluate(TimeAwareObservation(env), 100_000) < 1.003 * optimum
