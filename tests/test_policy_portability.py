"""Tests of saved and exported policies against the manual's NumPy port and the reference implementation."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from helpers import ScriptedEnv, assert_replays, softmax
from numpy.testing import assert_allclose
from numpy_policy import choose_greedy_action, compute_outputs, read_policy

import fastpg
from fastpg import LinearGaussian, LinearSoftmax, Reinforce, StateActionSoftmax, TabularSoftmax, features, reference
from fastpg.cli import main
from fastpg.features import MLP, Fourier, Hinges, Polynomial, RadialBasis, Raw, Stack, Tiles

LOW = [-1, -2, -1, -3]
HIGH = [1, 2, 1, 3]
FEATURE_MAPS = {
    "raw": Raw(4),
    "affine": Raw(4, True, center=LOW, scale=HIGH),
    "tiles": Tiles(LOW, HIGH, 6, 2),
    "one-tiling": Tiles(LOW, HIGH, 1, 3),
    "displaced-tiles": Tiles(LOW, HIGH, 4, 2, displacement=[1, 1, 2, 3]),
    "fourier": Fourier(LOW, HIGH, 1),
    "radial": RadialBasis([LOW, HIGH, [0] * 4], HIGH),
    "polynomial": Polynomial(4, 3),
    "hinges": Hinges(4, 32, center=LOW, scale=[0.05, 1, 2, 3]),
    "hinges-only": Hinges(4, 16, linear=False),
    "mlp": MLP(4, (8, 5), rng=0),
    "stack": Stack(Hinges(4, 16), MLP(4, (3,), rng=0), Hinges(4, 48), Tiles(LOW, HIGH, 2, 2)),
}
DISCRETE_SPACE = spaces.Tuple(
    [spaces.Dict([("z", spaces.Discrete(3, start=-1)), ("a", spaces.MultiBinary(2))]), spaces.MultiDiscrete([2, 3])]
)
MIXED_SPACE = spaces.Dict([("z", DISCRETE_SPACE), ("a", spaces.Box(-1, 1, (2, 2)))])  # 14 inputs
MIXED_BOUNDS = spaces.Box(np.float32([-3, 2, -np.inf]), np.float32([1, np.inf, np.inf]))


def randomize_theta(policy):
    policy.theta = np.random.default_rng(0).normal(size=policy.theta.shape)
    return policy


def test_feature_maps_cover_every_public_class():
    assert {type(feature_map).__name__ for feature_map in FEATURE_MAPS.values()} == set(features.__all__) - {
        "FeatureMap",
        "jit",
    }


@pytest.mark.parametrize("name", FEATURE_MAPS)
def test_numpy_port_matches_probabilities(name, tmp_path):
    policy = randomize_theta(LinearSoftmax(FEATURE_MAPS[name], 3))
    policy.save(tmp_path / "policy.npz")
    saved = read_policy(tmp_path / "policy.npz")
    observations = np.random.default_rng(1).normal(size=(30, 4))
    logits = np.array([compute_outputs(saved, observation) for observation in observations])
    assert_allclose(softmax(logits), policy.probabilities(observations), atol=1e-5)


@pytest.mark.parametrize(
    ("policy", "observation_space", "action_space"),
    [
        (TabularSoftmax(72, 3), DISCRETE_SPACE, spaces.Discrete(3, start=5)),
        (TabularSoftmax(4, (2, 3)), spaces.Discrete(4), spaces.MultiDiscrete([2, 3], start=[-1, 4])),
        (LinearSoftmax(14, (2, 2)), MIXED_SPACE, spaces.MultiBinary(2)),
        (LinearSoftmax(1, 3), spaces.Discrete(5, start=-2), spaces.Discrete(3)),
        (LinearGaussian(MLP(14, rng=0), 3), MIXED_SPACE, MIXED_BOUNDS),
        (LinearGaussian(2, 2), spaces.Box(-1, 1, (2,)), spaces.Box(0, 9, (2, 1), np.int32)),
        (StateActionSoftmax(2), spaces.Box(-1, 1, (3, 2)), spaces.Discrete(3)),
        (StateActionSoftmax(MLP(2, rng=0)), spaces.Box(-1, 1, (3, 2)), spaces.Discrete(3, start=1)),
    ],
)
def test_numpy_port_matches_greedy_actions(policy, observation_space, action_space, tmp_path):
    observation_space.seed(0)
    observations = [observation_space.sample() for _ in range(20)]
    env = ScriptedEnv(observation_space, observations, action_space=action_space)
    agent = fastpg.train(env, Reinforce(0), policy=policy, episodes=1, rng=0).agent
    randomize_theta(policy)
    agent.save(tmp_path / "agent.npz")
    saved = read_policy(tmp_path / "agent.npz")
    for observation in observations:
        assert_allclose(choose_greedy_action(saved, observation), policy.act(observation, greedy=True), atol=1e-4)


@pytest.mark.parametrize("algorithm", [fastpg.PPO(), fastpg.TrustRegion()], ids=repr)
def test_numpy_port_matches_trained_default_policy(algorithm, tmp_path):
    policy = fastpg.train("CartPole-v1", algorithm, steps=3000, rng=0).policy
    policy.save(tmp_path / "policy.npz")
    saved = read_policy(tmp_path / "policy.npz")
    observations = np.random.default_rng(1).normal(0, 0.1, (30, 4))
    logits = np.array([compute_outputs(saved, observation) for observation in observations])
    assert_allclose(softmax(logits), policy.probabilities(observations), atol=1e-5)


def test_theta_is_array0_in_file_with_hinges(tmp_path):
    policy = randomize_theta(LinearSoftmax(Hinges(4, 16), 2))
    policy.save(tmp_path / "policy.npz")
    with np.load(tmp_path / "policy.npz") as file:
        assert np.array_equal(file["array0"], policy.theta)


@pytest.mark.parametrize("name", FEATURE_MAPS)
def test_reference_agent_matches_kernel_on_feature_map(name):
    policy = LinearSoftmax(FEATURE_MAPS[name], 2)
    for algorithm in Reinforce(1e-6), fastpg.ActorCritic(1e-6, fastpg.Critic(1e-4)):
        assert_replays("CartPole-v1", policy, algorithm, updates=2)
    reference_agent = reference.Agent(policy, fastpg.NaturalGradient(), rng=0)
    reference_agent.train(gymnasium.make("CartPole-v1"), 2)
    assert np.isfinite(reference_agent.theta).all()


@pytest.mark.parametrize("file_name", ["policy.pt", "policy.json", "policy.py"])
def test_export_rejects_suffix_of_other_format(file_name, tmp_path, capsys):
    policy = TabularSoftmax(2, 2)
    output_path = tmp_path / file_name
    policy.save(tmp_path / "policy.npz")
    assert main(["export", str(tmp_path / "policy.npz"), str(output_path)]) == 1
    assert "suffix must be .onnx, or a C" in capsys.readouterr().err
    with pytest.raises(ValueError, match="only as C source"):
        policy.export_c(output_path)
    assert not output_path.exists()


@pytest.mark.parametrize("file_name", ["policy.h", "policy.hpp", "policy.c", "policy.cpp"])
def test_export_accepts_c_suffix(file_name, tmp_path):
    TabularSoftmax(2, 2).export_c(tmp_path / file_name)
    assert "policy_act(" in (tmp_path / file_name).read_text()
