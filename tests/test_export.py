"""Tests that a compiled C header selects the same actions as the policy that exported it."""

import ctypes
import itertools
import re
import shutil
import subprocess

import gymnasium
import numpy as np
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
from gymnasium.envs.toy_text import TaxiEnv
from numpy.testing import assert_allclose

import fastpg
from fastpg import LinearGaussian, LinearSoftmax, StateActionSoftmax, TabularSoftmax
from fastpg.cli import main
from fastpg.features import MLP, Hinges, Raw, Stack

pytestmark = pytest.mark.skipif(not (shutil.which("cc") and shutil.which("c++")), reason="needs C and C++ compilers")

STRICT_FLAGS = ["-pedantic", "-Wall", "-Wextra", "-Wshadow", "-Wconversion", "-Wfloat-equal", "-Werror"]
SIZE_NAMES = "OBSERVATION", "MASK", "UNIFORMS", "ACTION"


class ExportedPolicy:
    """ctypes wrapper for the `act` function of one exported header."""

    def __init__(self, library, name):
        self.function = getattr(library, f"call_{name}")
        self.function.argtypes = [ctypes.c_void_p] * 4
        self.sizes = dict(zip(SIZE_NAMES, (ctypes.c_int * 4).in_dll(library, f"sizes_{name}"), strict=True))

    def __call__(self, observation, mask=None, uniforms=None):
        """Return the action, or the status code if it is nonzero."""
        inputs = zip((observation, mask, uniforms), (float, np.uint8, float), strict=True)
        arrays = [None if array is None else np.array(array, dtype) for array, dtype in inputs]
        arrays.append(np.full(self.sizes["ACTION"], np.nan))
        status = self.function(*(None if array is None else array.ctypes.data for array in arrays))
        assert np.isnan(arrays[3]).all() == (status != 0)
        return status or arrays[3].tolist()


def compile_policies(directory, *policies, **options):
    """Compile the headers of `policies` as C99 and C++, including each twice, and return a wrapper for each."""
    names = [f"p{i}" for i in range(len(policies))]
    lines = [f'#include "{name}.h"' for name in names * 2]
    for name, policy in zip(names, policies, strict=True):
        policy.export_c(directory / f"{name}.h", name, **options)
        lines += [
            f"int sizes_{name}[] = {{{', '.join(f'{name.upper()}_{size}_SIZE' for size in SIZE_NAMES)}}};",
            f"int call_{name}(const double *o, const unsigned char *m, const double *u, double *a)",
            f"{{ return {name}_act(o, m, u, a); }}",
        ]
    (directory / "all.c").write_text("\n".join(lines) + "\n")
    subprocess.run(["c++", "-xc++", "-std=c++11", *STRICT_FLAGS, "-fsyntax-only", "all.c"], cwd=directory, check=True)
    build_command = ["cc", "-std=c99", "-O2", *STRICT_FLAGS, "-shared", "-fPIC", "all.c", "-lm", "-o", "all.so"]
    subprocess.run(build_command, cwd=directory, check=True)
    library = ctypes.CDLL(directory / "all.so")
    return [ExportedPolicy(library, name) for name in names]


def assert_same_actions(exported, policy, observation, mask=None, seed=0):
    flat_observation, uniforms = (
        flatten_values(observation),
        np.random.default_rng(seed).random(exported.sizes["UNIFORMS"]),
    )
    assert len(flat_observation) == exported.sizes["OBSERVATION"]
    for random_inputs, expected in [
        (None, policy.act(observation, mask, greedy=True)),
        (uniforms, policy.act(observation, mask, rng=seed)),
    ]:
        tolerance = 2e-7 if has_float32(expected) else 1e-9
        absolute_tolerance = 1e-5 if "MLP" in repr(policy) else 1e-9  # the kernel computes an MLP in float32
        assert_allclose(
            exported(flat_observation, mask, random_inputs),
            flatten_values(expected),
            rtol=tolerance,
            atol=absolute_tolerance,
        )


@pytest.mark.parametrize("seed", range(4))
def test_header_matches_policy_for_random_configurations(seed, tmp_path):
    rng = np.random.default_rng(seed)
    cases = [sample_policy(rng) for _ in range(40)]
    for exported, (policy, observation_space, space) in zip(
        compile_policies(tmp_path, *(case[0] for case in cases)), cases, strict=True
    ):
        observation_space.seed(seed)
        assert (exported.sizes["MASK"], exported.sizes["ACTION"]) == (sum(space.group_sizes), space.size)
        for trial in range(16):
            mask = None
            if space.group_sizes and trial % 2:
                mask = sample_mask(rng, space.group_sizes)
            assert_same_actions(exported, policy, observation_space.sample(), mask, trial)


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1"])
def test_export_command_exports_saved_default_agent(name, tmp_path, capsys):
    run = fastpg.train(name, steps=5000, rng=0)
    run.agent.save(tmp_path / "agent.npz")
    assert main(["export", str(tmp_path / "agent.npz"), str(tmp_path / "command.h"), "--name", "p0"]) == 0
    assert "p0_act" in capsys.readouterr().out
    (exported,), env = compile_policies(tmp_path, run.policy), gymnasium.make(name)
    assert (tmp_path / "command.h").read_bytes() == (tmp_path / "p0.h").read_bytes()
    for seed in range(20):
        assert_same_actions(exported, run.policy, env.reset(seed=seed)[0], seed=seed)


def test_header_matches_mlp_policy_for_each_head(tmp_path):
    rng = np.random.default_rng(0)
    policies = [
        fastpg.LinearSoftmax(MLP(3, (20, 7, 40), rng=0), 4),
        fastpg.LinearGaussian(MLP(200, (5,), rng=1), 2),
        fastpg.LinearGaussian(Stack(Raw(2), MLP(2, rng=2)), 1),
        fastpg.StateActionSoftmax(MLP(3, (6, 6), rng=3)),
    ]
    policies[0].features.center, policies[0].features.scale = [1, -2, 0], [0.5, 2, 3]
    policies[3].observation_encoder.candidate_count = 5
    for policy in policies:
        policy.theta = rng.normal(0, 0.5, policy.theta.shape)
    for exported, policy, shape in zip(
        compile_policies(tmp_path, *policies), policies, [3, 200, 2, (5, 3)], strict=True
    ):
        for seed in range(30):
            assert_same_actions(exported, policy, rng.normal(size=shape), seed=seed)


@pytest.mark.parametrize("linear", [False, True])
def test_header_matches_policy_with_wide_hinges(linear, tmp_path):
    rng = np.random.default_rng(0)
    policy = LinearGaussian(Hinges(600, 16, linear=linear), 1, rng.normal(size=(18 + 600 * linear, 1)))
    assert_same_actions(*compile_policies(tmp_path, policy), policy, rng.normal(0, 6, 600))


def test_header_uses_stored_masks_when_mask_is_null(tmp_path):
    rng = np.random.default_rng(0)
    vectors, candidates = np.array([[1, 0.5], [-0.0, 2], [1, -1], [-3, 0]]), rng.normal(size=(4, 3, 2))
    cases = [(TabularSoftmax(4, 3), None), (LinearSoftmax(4, 3), None), (LinearSoftmax(1, 3), None)]
    cases += [(LinearSoftmax(2, 3), vectors), (StateActionSoftmax(2), candidates)]
    for policy, observation in cases:
        fastpg.train(make_masked_mdp(observation), fastpg.Reinforce(0.1), policy=policy, episodes=1, rng=0)
        policy.theta = rng.normal(size=policy.theta.shape)
    for exported, (policy, observation) in zip(
        compile_policies(tmp_path, *(case[0] for case in cases)), cases, strict=True
    ):
        for state, seed in itertools.product(range(4), range(8)):
            policy_input = state if observation is None else observation[state]
            assert_same_actions(exported, policy, policy_input, seed=seed)
            assert_same_actions(exported, policy, policy_input, [0, 1, 1], seed)
        assert exported(flatten_values(policy_input) + 0.5) in (-2, -3)


def test_header_reads_mask_from_observation_or_requires_argument(tmp_path):
    space = spaces.Dict({"a": spaces.Box(0, 1, (2,)), "action_mask": spaces.MultiBinary(3)})
    mask_in_observation = fastpg.policy_for(space, spaces.Discrete(3))
    taxi = fastpg.train(gymnasium.wrappers.TimeLimit(TaxiEnv(), 50), masks=True, steps=100, rng=0).policy
    first, second = compile_policies(tmp_path, mask_in_observation, taxi)
    assert [first([0, 0, 0, 0, 1]), first([0, 0, 0, 0, 1], [0, 1, 0]), first([0] * 5)] == [[2], [1], -3]
    assert [second([7]), second([7], [0, 0, 0, 1, 0, 0])] == [-3, [3]]


def test_mixed_header_reads_nested_mask_and_fails_without_writing_action(tmp_path):
    space = spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1)])
    nested, large_mean, large_logit = compile_policies(
        tmp_path,
        create_policy_with_nested_mask(),
        fastpg.LinearMixed(1, space, [[0, 0, 1e200], [0, 0, 0]]),
        fastpg.LinearMixed(1, space, [[1e200, 0, 0], [0, 0, 0]]),
    )
    assert nested([0.5, 0, 0, 1, 0, 1]) == [1, 2, 0, 2]
    assert 'offset 3: action["d"], integer' in (tmp_path / "p0.h").read_text()
    assert [large_mean([1e200]), large_logit([1e200]), large_mean([0], [0, 0])] == [-6, -6, -3]


def test_invalid_input_returns_error_status_without_writing_action(tmp_path):
    table, overflowing, gaussian = compile_policies(
        tmp_path, TabularSoftmax(3, (2, 2)), LinearSoftmax(1, 2, [[1e300, 0]]), LinearGaussian(1, 1, [[1e200], [0]])
    )
    assert [table(values) for values in (None, [3], [-1], [0.5], [np.nan])] == [-1, -2, -2, -2, -2]
    assert [table([0], None, values) for values in ([0, 1], [-0.1, 0], [np.nan, 0])] == [-1] * 3
    assert table([0], [1, 1, 0, 0]) == gaussian([0], [1]) == -3
    assert overflowing([np.inf]) == -2
    assert overflowing([1e300]) == gaussian([1e200]) == -6


def test_extreme_uniforms_never_select_masked_action(tmp_path):
    table, gaussian = compile_policies(tmp_path, TabularSoftmax(1, 4), LinearGaussian(1, 1))
    assert [table([0], [0, 7, 1, 0], [u]) for u in (0, 1 - 2**-53)] == [[1], [2]]
    assert table([0]) == [0]  # ties resolve to the lowest index
    assert gaussian([0], None, [0, 0]) == [pytest.approx(np.sqrt(106 * np.log(2)))]


def test_observation_keys_are_escaped_in_header_comment(tmp_path):
    keys = ["*/ #error", "/*", "a??/\n#error", "größe\\", "$name"]
    policy = fastpg.policy_for(spaces.Dict({key: spaces.Discrete(2) for key in keys}), spaces.Discrete(2))
    policy.observation_names = keys
    assert compile_policies(tmp_path, policy)[0]([0] * 5) == [0]
    assert (tmp_path / "p0.h").read_text("ascii").count("#include") == 1
    assert 'input 4: "$name"' in (tmp_path / "p0.h").read_text()


def test_headers_with_same_name_fail_to_compile_together(tmp_path):
    for value in (0, 1):
        TabularSoftmax(1, 2, value).export_c(tmp_path / f"{value}.h")
    source = '#include "0.h"\n#include "1.h"\n'
    build = subprocess.run(
        ["cc", "-xc", "-fsyntax-only", "-"], input=source, cwd=tmp_path, text=True, capture_output=True
    )
    assert "redefinition" in build.stderr


def test_candidate_count_comes_from_training_or_argument(tmp_path):
    policy = StateActionSoftmax(2, [1, 0])
    with pytest.raises(ValueError, match="candidates= is required"):
        policy.export_c(tmp_path / "a.h")
    assert compile_policies(tmp_path, policy, candidates=3)[0]([1, 0, 2, 0, 9, 9], [1, 1, 0]) == [1]
    fastpg.train(make_masked_mdp(np.eye(4, 6).reshape(4, 3, 2)), policy=policy, steps=10, rng=0)
    policy.save(tmp_path / "policy.npz")
    fastpg.load(tmp_path / "policy.npz").export_c(tmp_path / "a.h")
    assert "#define POLICY_MASK_SIZE 3" in (tmp_path / "a.h").read_text()


SHORT_MASK_SPACE = spaces.Dict({"action_mask": spaces.MultiBinary(2)})


class InvertedPolicy(TabularSoftmax):
    def act(self, observation):
        return 1 - super().act(observation)


def compute_squares(x):
    return (x[0] ** 2,)


@pytest.mark.parametrize(
    ("make_policy", "options", "message"),
    [
        (lambda: LinearSoftmax(Stack(1, fastpg.features.jit(compute_squares, 1, 1)), 2), {}, "jit(compute_squares,"),
        (lambda: TabularSoftmax(1, 2), {"name": "my policy"}, "C identifier"),
        (lambda: TabularSoftmax(1, 2), {"name": "a\n"}, "C identifier"),
        (lambda: TabularSoftmax(1, 2), {"candidates": 2}, "for a StateActionSoftmax"),
        (lambda: fastpg.policy_for(SHORT_MASK_SPACE, spaces.Discrete(3)), {}, "must have 3 elements"),
        (lambda: InvertedPolicy(1, 2), {}, "InvertedPolicy"),
        (lambda: TabularSoftmax(1, 70_000), {}, "at most 65,536"),
        (lambda: TabularSoftmax(2**21, 2), {}, "at most 2,097,152"),
        (lambda: LinearGaussian(1, 1, 400), {}, "σ has overflowed"),
    ],
)
def test_export_error_names_cause_and_preserves_existing_file(make_policy, options, message, tmp_path):
    (path := tmp_path / "policy.h").write_text("old")
    with pytest.raises((TypeError, ValueError, fastpg.TrainingError), match=re.escape(message)):
        make_policy().export_c(path, **options)
    assert path.read_text() == "old"


def make_cartpole(rng):
    return gymnasium.make("CartPole-v1")


def test_export_command_selects_sweep_run_and_protects_saved_files(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    sweep = fastpg.sweep(make_cartpole, fastpg.Reinforce(1e-3), runs=2, episodes=3, rng=0)
    sweep.save("study.npz")
    sweep.policy(0, 1).export_c("expected.h")
    expected_errors = {
        "study.npz": "must not be the input file",
        "a.h": "--pick ALGORITHM RUN",
        "a.h --pick 0 1": "--env",
    }
    for arguments, message in expected_errors.items():
        assert main(["export", "study.npz", *arguments.split()]) == 1
        assert message in capsys.readouterr().err
    assert main(["export", "study.npz", "a.h", "--pick", "0", "1", "--env", "test_export:make_cartpole"]) == 0
    assert (tmp_path / "a.h").read_bytes() == (tmp_path / "expected.h").read_bytes()
