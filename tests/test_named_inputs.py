"""Named inputs, and `Policy.act` on a batch."""

import pickle

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, iterate

import fastpg
from fastpg import LinearGaussian, LinearSoftmax, StateActionSoftmax, TabularSoftmax, envs

RNG = np.random.default_rng(0)
BATCH_CASES = {
    "table": (TabularSoftmax(5, 3, RNG.normal(size=(5, 3))), RNG.integers(5, size=70)),
    "two actions": (LinearSoftmax(4, 2, RNG.normal(size=(4, 2))), RNG.normal(size=(70, 4))),
    "multi-discrete": (LinearSoftmax(4, (2, 3), RNG.normal(size=(4, 5))), RNG.normal(size=(70, 4))),
    "continuous": (LinearGaussian(4, 3, RNG.normal(size=(5, 3))), RNG.normal(size=(70, 4))),
    "one input": (LinearGaussian(1, 1, RNG.normal(size=(2, 1))), RNG.normal(size=70)),
    "candidates": (StateActionSoftmax(2, RNG.normal(size=2)), RNG.normal(size=(70, 6, 2))),
}


def create_named_policy():
    policy = LinearGaussian(2, 1, [[1.0], [10.0], [0.0]])
    policy.observation_names = ["price", "charge"]
    return policy


def reset(state, rng):
    state[0] = rng.normal()


def step(state, action, rng):
    return state[0] * action, True


@pytest.mark.parametrize("greedy", [False, True])
@pytest.mark.parametrize("case", BATCH_CASES)
def test_batch_equals_consecutive_calls(case, greedy):
    policy, observations = BATCH_CASES[case]
    rng = np.random.default_rng(1)
    expected = np.array([policy.act(observation, greedy=greedy, rng=rng) for observation in observations])
    np.testing.assert_allclose(policy.act(observations, greedy=greedy, rng=1), expected, rtol=1e-12)
    nested = policy.act(observations.reshape(7, 10, *observations.shape[1:]), greedy=greedy, rng=1)
    np.testing.assert_allclose(nested, expected.reshape(7, 10, *expected.shape[1:]), rtol=1e-12)


def test_batch_applies_one_mask_or_one_for_each_observation():
    policy = TabularSoftmax(2, 3, [[3, 2, 1], [1, 2, 3]])
    assert policy.act([0, 1], [False, True, True], greedy=True).tolist() == [1, 2]
    assert policy.act([0, 1], [[0, 0, 1], [1, 1, 0]], greedy=True).tolist() == [2, 1]


def test_batch_requires_the_masks_of_training():
    env = envs.jit(reset, step, state_size=1, n_actions=2, mask=lambda state: (True, state[0] > 0))
    policy = fastpg.train(env, steps=100, rng=0).policy
    with pytest.raises(ValueError, match="mask is needed"):
        policy.act([[0.0], [1.0]])


def test_empty_batch_gives_no_actions():
    assert LinearGaussian(2, 3).act(np.zeros((0, 2))).shape == (0, 3)


def test_batch_of_dict_observations_is_a_list_or_a_dataframe():
    space = spaces.Dict(day=spaces.Discrete(3), stock=spaces.Box(0, 9, ()))
    policy = fastpg.policy_for(space, spaces.Discrete(3, start=5))
    policy.theta = np.random.default_rng(0).normal(size=policy.theta.shape)
    rows = [{"day": i % 3, "stock": float(i)} for i in range(9)]
    expected = [policy.act(row, greedy=True) for row in rows]
    assert policy.act(rows, greedy=True).tolist() == expected
    assert policy.act(pd.DataFrame(rows).assign(note="text"), greedy=True).tolist() == expected


def test_labelled_values_are_selected_by_name():
    policy = create_named_policy()
    frame = pd.DataFrame({"note": ["a", "b"], "charge": [1, 2], "price": [3.0, 4.0]}, index=[7, 5])
    assert policy.act(frame, greedy=True).tolist() == [[13], [24]]
    assert policy.mean(frame).tolist() == [[13], [24]]
    assert policy.act(frame.iloc[1], greedy=True).tolist() == [24]
    assert policy.act({"charge": 2, "price": 4}, greedy=True).tolist() == [24]
    assert policy.act({"charge": 2, "price": [4, 5]}, greedy=True).tolist() == [[24], [25]]


@pytest.mark.parametrize("columns", [None, ["a", "b"], ["price", "energy"]])
def test_dataframe_with_other_labels_is_read_by_position(columns):
    assert create_named_policy().act(pd.DataFrame([[3.0, 1.0]], columns=columns), greedy=True).tolist() == [[13]]


def test_missing_column_is_named():
    with pytest.raises(ValueError, match=r"lacks \['charge'\]"):
        create_named_policy().act(pd.DataFrame({"Charge": [1.0], "price": [1.0]}))


def test_policy_adopts_and_keeps_the_names_of_a_model(tmp_path):
    env = envs.jit(reset, step, state_size=2, n_actions=2, observation_names=["price", "charge"])
    policy = fastpg.train(env, steps=100, rng=0).policy
    policy.save(tmp_path / "policy.npz")
    copies = policy, policy.copy(), pickle.loads(pickle.dumps(policy)), fastpg.load(tmp_path / "policy.npz")
    assert {copy.observation_names for copy in copies} == {("price", "charge")}
    assert pickle.loads(pickle.dumps(env)).observation_names == ("price", "charge")


def test_names_in_another_order_are_rejected():
    env = envs.jit(reset, step, state_size=2, n_actions=2, observation_names=["charge", "price"])
    policy = LinearSoftmax(2, 2)
    policy.observation_names = ["price", "charge"]
    with pytest.raises(ValueError, match="in the order"):
        fastpg.evaluate(env, policy, episodes=1)


@pytest.mark.parametrize(
    ("names", "error", "message"),
    [
        (["a"], ValueError, "must have 2 names"),
        (["a", "a"], ValueError, "'a' is repeated"),
        ("ab", TypeError, "sequence of strings"),
        ({"a", "b"}, TypeError, "sequence of strings"),
        ([0, 1], TypeError, "only strings"),
    ],
)
def test_invalid_names_are_rejected(names, error, message):
    with pytest.raises(error, match=message):
        envs.jit(reset, step, state_size=2, n_actions=2, observation_names=names)


def test_every_interface_selects_labelled_values_by_name():
    policy = LinearSoftmax(2, 2, [[50.0, 0.0], [0.0, 50.0]])  # selects the larger input
    policy.observation_names = ["a", "b"]
    frame = pd.DataFrame({"b": [1.0, 0.0], "a": [0.0, 1.0], "note": "text"})
    row = frame.iloc[0]
    assert policy.act([row, frame.iloc[1]]).tolist() == policy.act(frame.to_dict("records")).tolist() == [1, 0]
    agent = fastpg.Agent(policy.copy(), fastpg.Reinforce(0.1))
    assert agent.act(row) == agent.act(dict(row)) == agent.decide(row).action == 1
    assert fastpg.Population(policy, fastpg.Reinforce(0.1), 2).act(frame).tolist() == [1, 0]

    thetas = []
    for observations in frame, frame[["a", "b"]].to_numpy():
        agent = fastpg.Agent(policy.copy(), fastpg.Reinforce(0.1))
        agent.learn(fastpg.Episode(observations, [0, 0], [1.0, 1.0]))
        thetas.append(agent.policy.theta)
    np.testing.assert_array_equal(*thetas)


def test_candidates_are_selected_by_name_in_frames_of_any_length():
    policy = StateActionSoftmax(2, [50.0, 0.0])
    policy.observation_names = ["a", "b"]
    frame = pd.DataFrame({"b": [9.0, 0.0, 0.0], "a": [0.0, 1.0, 2.0]})
    assert policy.act([frame, frame[:2]]).tolist() == [2, 1]
    assert fastpg.Agent(policy).act(frame) == 2


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize(
    "space",
    [
        spaces.Tuple([spaces.Discrete(3), spaces.Discrete(4)]),
        spaces.Dict(z=spaces.Box(0, 1, (2,)), parts=spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(2)])),
        spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [-2, 0]]),
        spaces.MultiDiscrete([200] * 3),
        spaces.MultiBinary(30),
        spaces.Box(0, 1, (2, 3)),
    ],
    ids=str,
)
def test_batch_of_a_vector_environment_equals_its_rows(space, count):
    policy = fastpg.policy_for(space, spaces.Discrete(3))
    policy.theta = np.random.default_rng(0).normal(size=policy.theta.shape)
    batched_space = batch_space(space, count)
    batched_space.seed(0)
    batch = batched_space.sample()
    expected = [policy.probabilities(row) for row in iterate(batched_space, batch)]
    np.testing.assert_allclose(policy.probabilities(batch), expected, rtol=1e-12)


def test_rows_of_a_dataframe_are_tuple_or_dict_observations():
    frame = pd.DataFrame({"day": [0, 2, 1], "stock": [0.5, 8.0, 3.0]})
    parts = {"day": spaces.Discrete(3), "stock": spaces.Box(0, 9, ())}
    policies = [
        fastpg.policy_for(space, spaces.Discrete(3)) for space in (spaces.Tuple(parts.values()), spaces.Dict(parts))
    ]
    for policy in policies:
        policy.theta = np.random.default_rng(0).normal(size=policy.theta.shape)
    expected = policies[0].probabilities([(0, 0.5), (2, 8.0), (1, 3.0)])
    for policy in policies:
        np.testing.assert_allclose(policy.probabilities(frame), expected)
    np.testing.assert_allclose(policies[1].probabilities(frame.iloc[1]), expected[1])
