"""Tests of training on a `gymnasium.Env` with discrete actions."""

import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from helpers import ScriptedEnv, assert_replays, make_random_policy
from numpy.testing import assert_array_equal

import fastpg
from fastpg import Reinforce

SPACES = {
    "box": Box(-1, 1, (3,)),
    "matrix": Box(-1, 1, (2, 3)),
    "discrete": Discrete(4, start=-2),
    "multi-discrete": MultiDiscrete([2, 3], start=[1, -1]),
    "multi-binary": MultiBinary(3),
    "tuple": Tuple([Discrete(2), Discrete(3)]),
    "mixed-tuple": Tuple([Discrete(3), Box(-1, 1, (2,))]),
    "nested-dict": Dict(a=Box(-1, 1, (2,)), b=Dict(c=Discrete(2), d=MultiBinary(2))),
}


def train_reinforce(env, **options):
    return fastpg.train(env, Reinforce(0.01), **{"episodes": 1, "rng": 0, **options})


@pytest.mark.parametrize("name", SPACES)
def test_training_matches_reference_for_each_observation_space(name):
    space = SPACES[name]
    space.seed(0)
    env = ScriptedEnv(space, [space.sample() for _ in range(5)], action_space=Discrete(3, start=5))
    policy = make_random_policy(env)
    assert_replays(env, policy, Reinforce(0.01), updates=2)
    restored = pickle.loads(pickle.dumps(policy))
    assert restored.act(env.observations[0], greedy=True) == 5 + policy.probabilities(env.observations[0]).argmax()


def test_actions_include_discrete_start_offset():
    env = ScriptedEnv(Discrete(1), [0] * 30, action_space=Discrete(2, start=5))
    assert_array_equal(train_reinforce(env, record=True).episodes[0].actions, env.received)
    assert set(env.received) == {5, 6}


def test_tuple_observation_is_encoded_as_mixed_radix_index():
    theta = train_reinforce(ScriptedEnv(Tuple([Discrete(3), Discrete(4), Discrete(2)]), [(2, 1, 1)])).policy.theta
    assert theta.shape == (24, 2)
    assert np.flatnonzero(theta[:, 0]).tolist() == [(2 * 4 + 1) * 2 + 1]


def test_dict_observation_is_encoded_in_space_key_order():
    theta = train_reinforce(ScriptedEnv(Dict(a=Discrete(3), b=Discrete(4)), [{"b": 2, "a": 1}])).policy.theta
    assert np.flatnonzero(theta[:, 0]).tolist() == [1 * 4 + 2]


def test_reused_observation_buffer_is_copied():
    class BufferReusingEnv(ScriptedEnv):
        def observe(self):
            buffer[:] = super().observe()
            return buffer

    buffer = np.zeros(1)
    space = Box(0, 9, (1,), np.float64)
    observations = np.array([[1.0], [2.0], [3.0]])
    run = train_reinforce(BufferReusingEnv(space, observations), record=True)
    assert_array_equal(run.episodes[0].observations, observations)
    assert_array_equal(run.policy.theta, train_reinforce(ScriptedEnv(space, observations)).policy.theta)


def test_seed_determines_theta():
    env = gymnasium.make("CartPole-v1")
    first, repeated, other_seed = (train_reinforce(env, episodes=10, rng=seed).policy.theta for seed in (1, 1, 2))
    assert_array_equal(first, repeated)
    assert not np.array_equal(first, other_seed)


def test_training_applies_env_wrappers():
    env = gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1", max_episode_steps=3), lambda r: -2 * r)
    run = train_reinforce(env, episodes=4, record=True)
    assert_array_equal(run.returns, -6)
    assert run.episodes[0].final_observation is not None


def test_env_id_without_native_implementation_is_trained():
    assert train_reinforce("Blackjack-v1", episodes=5).policy.theta.shape == (32 * 11 * 2, 2)


def test_unsupported_action_space_is_rejected():
    with pytest.raises(TypeError, match="actions must be Discrete, MultiDiscrete, MultiBinary, Box, Dict or Tuple"):
        train_reinforce(ScriptedEnv(Discrete(2), [0], action_space=Tuple([gymnasium.spaces.Text(2)])))


@pytest.mark.parametrize(
    ("env", "name"),
    [
        (ScriptedEnv(Discrete(2), [0, 1, 2]), "observation"),
        (ScriptedEnv(Box(-1, 1, (1,)), [[0.5], [np.nan]]), "observation"),
        (ScriptedEnv(Box(-1, 1, (1,)), [[0.5], [0.5, 0.5]]), "observation"),
        (ScriptedEnv(Discrete(2), [0, 1], rewards=[1, np.inf]), "reward"),
    ],
)
def test_agent_remains_usable_after_invalid_env_output(env, name):
    valid_env = ScriptedEnv(env.observation_space, env.observations[:1])
    run = train_reinforce(valid_env)
    initial_theta = run.policy.theta.copy()
    with pytest.raises(ValueError, match=name):
        run.agent.train(env, episodes=1)
    assert_array_equal(run.policy.theta, initial_theta)
    assert run.agent.train(valid_env, episodes=1).lengths.tolist() == [1]
