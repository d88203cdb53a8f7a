"""Tests that an exported ONNX model acts as its policy does.

Each model runs in ONNX's reference evaluator and, in the slow tests, in ONNX Runtime. See .ci/onnxruntime.
"""

import json
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import onnx
import pytest
from export_cases import (
    create_policy_with_nested_mask,
    flatten_values,
    has_float32,
    make_masked_mdp,
    sample_mask,
    sample_policy,
)
from gymnasium import spaces
from helpers import fast_settings
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from onnx.reference import ReferenceEvaluator

import fastpg
from fastpg import LinearGaussian, LinearSoftmax, StateActionSoftmax, TabularSoftmax, envs
from fastpg._export.onnx_model import graph
from fastpg.cli import main
from fastpg.features import MLP, Fourier, Hinges, Raw, Stack, Tiles
from fastpg.policies.stored_masks import CALLER_PROVIDED_MASKS


class ReferenceRuntime:
    """Exports policies, and runs the latest model in the reference evaluator."""

    def __init__(self, directory):
        self.path = directory / "policy.onnx"
        self.largest_differences = {}

    def export(self, policy, **options):
        policy.export_onnx(self.path, **options)
        onnx.checker.check_model(self.path, full_check=True)
        return onnx.load(self.path)

    def run(self, observations, masks=None):
        inputs = {"observation": np.array(observations, np.float32)}
        return self.run_inputs(inputs if masks is None else inputs | {"mask": np.array(masks, bool)})

    def run_inputs(self, inputs):
        evaluator = ReferenceEvaluator(onnx.load(self.path))
        with np.errstate(all="ignore"):
            return dict(zip(evaluator.output_names, evaluator.run(None, inputs), strict=True))

    def assert_rejects(self, requirement, observations, masks=None):
        with pytest.raises(IndexError, match="out of bounds"):
            self.run(observations, masks)

    def assert_matches(self, policy, observations, masks=None):
        """Compare the outputs of the latest model with `policy`, on observations that float32 represents exactly."""
        outputs = self.run([flatten_values(observation) for observation in observations], masks)
        steps = list(zip(observations, [None] * len(observations) if masks is None else masks, strict=True))
        actions = [policy.act(*step, greedy=True) for step in steps]
        is_composite = isinstance(actions[0], dict | tuple)
        expected = {
            "action": np.array(list(map(flatten_values, actions)), float) if is_composite else np.array(actions)
        }
        if not isinstance(policy, LinearGaussian):
            expected["probabilities"] = np.array([policy.probabilities(*step) for step in steps], np.float32)
        assert list(outputs) == list(expected)
        has_mlp = "MLP" in repr(policy)  # whose layers are float32
        for name, values in expected.items():
            is_float32 = has_float32(actions[0] if name == "action" else values)
            tolerance = 2e-5 if has_mlp else 2e-7 if is_float32 else 1e-10
            assert (outputs[name].shape, outputs[name].dtype) == (values.shape, values.dtype)
            difference = np.max(np.abs(outputs[name].astype(float) - values) / np.maximum(np.abs(values), 1))
            assert difference <= tolerance, (name, policy)
            key = f"{name}, {'float32' if is_float32 else values.dtype}{', MLP' * has_mlp}"
            self.largest_differences[key] = max(self.largest_differences.get(key, 0), float(difference))


class OnnxRuntime(ReferenceRuntime):
    """Runs the latest model in a process of onnxruntime_worker.py."""

    def __init__(self, directory, worker):
        super().__init__(directory)
        self.worker = worker

    def run_inputs(self, inputs):
        pickle.dump((str(self.path), inputs), self.worker.stdin, protocol=4)
        self.worker.stdin.flush()
        reply = pickle.load(self.worker.stdout)
        if isinstance(reply, str):
            raise RuntimeError(reply)
        return reply

    def assert_rejects(self, requirement, observations, masks=None):
        with pytest.raises(RuntimeError, match=requirement):
            self.run(observations, masks)


@pytest.fixture(scope="module", params=["reference", pytest.param("onnxruntime", marks=pytest.mark.slow)])
def runtime(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("onnx")
    if request.param == "reference":
        yield ReferenceRuntime(directory)
        return
    if not (python := os.environ.get("FASTPG_ONNXRUNTIME_PYTHON")):
        pytest.skip("needs FASTPG_ONNXRUNTIME_PYTHON, an interpreter that has onnxruntime; run .ci/onnxruntime")
    command = [python, "-I", Path(__file__).with_name("onnxruntime_worker.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        yield (instance := OnnxRuntime(directory, worker))
    print("\nlargest differences:", json.dumps(instance.largest_differences, indent=2, sort_keys=True))


def round_to_float32(observation):
    if isinstance(observation, dict):
        return {key: round_to_float32(part) for key, part in observation.items()}
    if isinstance(observation, tuple):
        return tuple(map(round_to_float32, observation))
    return observation.astype(np.float32) if observation.dtype.kind == "f" else observation


def get_input_names(model):
    return [value.name for value in model.graph.input]


@settings(fast_settings, max_examples=150)
@given(seed=st.integers(0, 2**32 - 1), batch_size=st.integers(1, 8), is_masked=st.booleans())
def test_model_passes_checker_and_matches_random_policy(runtime, seed, batch_size, is_masked):
    rng = np.random.default_rng(seed)
    policy, observation_space, action_space = sample_policy(rng)
    masks = None
    if is_masked and action_space.group_sizes:
        policy.observation_encoder.store_masks(CALLER_PROVIDED_MASKS)
        masks = [sample_mask(rng, action_space.group_sizes) for _ in range(batch_size)]
    assert get_input_names(runtime.export(policy)) == ["observation", "mask"][: 1 + (masks is not None)]
    observation_space.seed(seed)
    runtime.assert_matches(policy, [round_to_float32(observation_space.sample()) for _ in range(batch_size)], masks)


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1"])
def test_export_command_writes_model_of_saved_default_agent(runtime, name, tmp_path, capsys):
    run = fastpg.train(name, steps=5000, rng=0)
    run.agent.save(tmp_path / "agent.npz")
    assert main(["export", str(tmp_path / "agent.npz"), str(tmp_path / "command.ONNX")]) == 0
    assert "command.ONNX" in capsys.readouterr().out
    runtime.export(run.policy)
    assert (tmp_path / "command.ONNX").read_bytes() == runtime.path.read_bytes()
    env = gymnasium.make(name)
    runtime.assert_matches(run.policy, [env.reset(seed=seed)[0] for seed in range(50)])


def test_normalization_with_large_mean_loses_no_precision(runtime):
    rng = np.random.default_rng(0)
    center, scale = [1e7 + 0.3], [1.7]  # float32 would round the center by 0.3
    mlp = MLP(1, rng=0)
    mlp.center, mlp.scale = center, scale
    maps = Raw(1, center=center, scale=scale), Hinges(1, center=center, scale=scale), Fourier(1e7 - 4.7, 1e7 + 5, 3)
    for features in *maps, mlp:
        policy = LinearGaussian(features, 1, rng.normal(size=(features.n_features + 1, 1)))
        runtime.export(policy)
        runtime.assert_matches(policy, 1e7 + np.arange(-20.0, 20)[:, None])


def test_large_tile_coding_matches_at_tile_boundaries(runtime):
    tiles = Tiles([0, -1], [1, 2], 10, 100)
    policy = LinearGaussian(tiles, 1, np.random.default_rng(0).normal(size=(tiles.n_features + 1, 1)))
    boundaries = np.linspace([-0.01, -1.03], [1.01, 2.03], 1021).astype(np.float32)
    runtime.export(policy)
    assert runtime.path.stat().st_size < 1.01 * policy.theta.nbytes
    runtime.assert_matches(policy, np.vstack([boundaries, np.nextafter(boundaries[::5], np.float32(-9))]))


def test_table_accepts_largest_exact_integers(runtime):
    space = spaces.MultiDiscrete([300, 300], start=[2**24 - 299, -(2**24)])
    policy = fastpg.policy_for(space, spaces.Discrete(3))
    policy.theta = np.random.default_rng(0).normal(size=policy.theta.shape)
    runtime.export(policy)
    runtime.assert_matches(policy, [space.start + offset for offset in ([0, 0], [299, 299], [298, 1])])


def test_ties_go_to_lowest_index(runtime):
    runtime.export(TabularSoftmax(2, (3, 2, 3), [[0] * 8, [0, 1, 1, 0, 1, 5, 2, 5]]))
    assert runtime.run([[0], [1]])["action"].tolist() == [[0, 0, 0], [1, 1, 0]]
    rng = np.random.default_rng(0)
    for policy in StateActionSoftmax(37), StateActionSoftmax(MLP(37, rng=0)):
        policy.theta = rng.normal(size=policy.theta.shape)
        runtime.export(policy, candidates=7)
        assert not runtime.run(np.tile(rng.normal(size=(9, 37)), 7))["action"].any()


def test_model_uses_stored_masks_unless_mask_is_passed(runtime):
    rng = np.random.default_rng(0)
    vectors = np.array([[1, 0.5], [-0.0, 2], [1, -1], [-3, 0]])
    candidates = rng.integers(-9, 9, (4, 3, 2)) / 4
    cases = [(TabularSoftmax(4, 3), None), (LinearSoftmax(4, 3), None), (LinearSoftmax(1, 3), None)]
    for policy, table in [*cases, (LinearSoftmax(2, 3), vectors), (StateActionSoftmax(2), candidates)]:
        fastpg.train(make_masked_mdp(table), fastpg.Reinforce(0.1), policy=policy, episodes=1, rng=0)
        policy.theta = rng.normal(size=policy.theta.shape)
        observations = range(4) if table is None else table
        assert get_input_names(runtime.export(policy)) == ["observation", "mask"]
        runtime.assert_matches(policy, observations)
        runtime.assert_matches(policy, observations, [[0, 1, 1]] * 4)
        runtime.assert_rejects("mask must allow|discrete space", [flatten_values(observations[1]) + 0.5])
        runtime.assert_rejects("mask must allow", [flatten_values(observations[1])], [[0, 0, 0]])


@pytest.mark.parametrize("state_count", [1, 2, 37, 64])
def test_stored_masks_are_found_for_observations_that_float32_rounds(runtime, state_count):
    rng = np.random.default_rng(0)
    vectors = np.column_stack([rng.integers(3, size=state_count) / 10, rng.normal(size=state_count)])
    masks = np.array([sample_mask(rng, [5]) for _ in vectors])
    start = np.full(state_count, 1 / state_count)
    transitions = np.tile(start, (state_count, 5, 1))
    env = envs.TabularMDP.from_dense(
        transitions, np.zeros(masks.shape), start=start, horizon=3, mask=masks, observation=vectors
    )
    runtime.export(fastpg.train(env, fastpg.Reinforce(0.1), policy=LinearSoftmax(2, 5), episodes=1, rng=0).policy)
    assert_array_equal(runtime.run(vectors)["probabilities"] > 0, masks)


def test_model_reads_mask_from_observation(runtime):
    space = spaces.Dict({"a": spaces.Box(0, 1, (2,)), "action_mask": spaces.MultiBinary(3)})
    runtime.export(fastpg.policy_for(space, spaces.Discrete(3)))
    observations = [[0, 0, 0, 0, 1], [0, 0, 0, 1, 1]]
    assert runtime.run(observations)["action"].tolist() == [2, 1]
    assert runtime.run(observations, [[0, 1, 0], [1, 0, 0]])["action"].tolist() == [1, 0]
    runtime.assert_rejects("mask must allow", [[0] * 5])


def test_mixed_model_reads_nested_mask_from_observation(runtime):
    policy = create_policy_with_nested_mask()
    assert 'offset 3: action["d"], integer' in runtime.export(policy).doc_string
    assert runtime.run([[0.5, 0, 0, 1, 0, 1]])["action"].tolist() == [[1, 2, 0, 2]]
    runtime.assert_matches(policy, [{"x": [0.5], "action_mask": {"d": [1, 0, 1], "a": [0, 1]}}])


def test_unused_candidate_rows_can_be_masked(runtime):
    runtime.export(StateActionSoftmax(2, [1, 0]), candidates=3)
    assert runtime.run([[-2, 0, -1, 0, 0, 0]], [[1, 1, 0]])["action"].tolist() == [1]
    assert runtime.run([[-2, 0, -1, 0, 0, 0]])["action"].tolist() == [2]


def test_invalid_input_is_runtime_error(runtime):
    runtime.export(TabularSoftmax(3, 2))
    for value in 3, -1, 0.5:
        runtime.assert_rejects("observation must be in its discrete space", [[0], [value]])
    runtime.export(LinearSoftmax(Tiles(0, 1), 2))
    for value in np.nan, np.inf, -np.inf:
        runtime.assert_rejects("observation must be finite", [[0], [value]])
    runtime.export(LinearGaussian(1, 1, [[1e300], [0]]))
    runtime.assert_rejects("must not overflow", [[1e30]])
    policy = LinearSoftmax(1, (2, 3), [[1e300, 0, 0, 0, 0]])
    policy.observation_encoder.store_masks(CALLER_PROVIDED_MASKS)
    runtime.export(policy)
    runtime.assert_rejects("must not overflow", [[1e30]], [[1] * 5])
    runtime.assert_rejects("mask must allow", [[0]], [[1, 1, 0, 0, 0]])
    assert_allclose(runtime.run([[1e30]], [[0, 1, 0, 1, 1]])["probabilities"], [[0, 1, 0, 0.5, 0.5]])


def test_model_describes_its_input(tmp_path):
    policy = fastpg.policy_for(spaces.Dict({"a": spaces.Box(0, 1, (2,)), "b": spaces.Discrete(3)}), spaces.Discrete(2))
    policy.observation_names = names = ["größe", 'say "*/"', "line\nbreak"]
    model = ReferenceRuntime(tmp_path).export(policy)
    assert 'offset 2: observation["b"], integer, shape ()' in model.doc_string
    assert {entry.key: json.loads(entry.value) for entry in model.metadata_props} == {"observation_names": names}


def compute_squares(x):
    return (x[0] ** 2,)


@pytest.mark.parametrize(
    ("make_policy", "message"),
    [
        (lambda: LinearSoftmax(Stack(1, fastpg.features.jit(compute_squares, 1, 1)), 2), "jit(compute_squares,"),
        (lambda: StateActionSoftmax(2), "candidates= is required"),
        (lambda: fastpg.policy_for(spaces.Discrete(2, start=2**24), spaces.Discrete(2)), "within ±16,777,216"),
        (lambda: TabularSoftmax(1000, 2), "at most 2 GiB"),
        (lambda: LinearSoftmax(MLP(100, rng=0), 2), "at most 2 GiB"),
    ],
)
def test_export_error_names_cause_and_preserves_existing_file(make_policy, message, tmp_path, monkeypatch):
    monkeypatch.setattr(graph, "MAX_CONSTANT_BYTES", 10_000)
    (path := tmp_path / "policy.onnx").write_text("old")
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        make_policy().export_onnx(path)
    assert path.read_text() == "old"


def test_export_rejects_wrong_suffix_and_option(tmp_path, capsys):
    policy = TabularSoftmax(2, 2)
    for name in "policy.h", "policy.npz", "policy":
        with pytest.raises(ValueError, match=r"path must have the suffix \.onnx"):
            policy.export_onnx(tmp_path / name)
    with pytest.raises(ValueError, match="use export_onnx"):
        policy.export_c(tmp_path / "policy.onnx")
    policy.save(tmp_path / "saved.npz")
    assert main(["export", str(tmp_path / "saved.npz"), str(tmp_path / "policy.onnx"), "--name", "a"]) == 1
    assert "--name applies only to a C header" in capsys.readouterr().err
    assert os.listdir(tmp_path) == ["saved.npz"]


def test_missing_package_names_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match="'onnx' extra"):
        TabularSoftmax(2, 2).export_onnx(tmp_path / "policy.onnx")
