"""Tests of third-party objects: introspection, ownership and closing, copying, and process resource limits."""

import multiprocessing
import os
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Discrete
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TimeLimit
from helpers import ScriptedEnv, register_env, run_python
from numpy.testing import assert_array_equal

import fastpg
from fastpg import Reinforce, TabularSoftmax
from fastpg.cli import main

ALGORITHM = Reinforce(1e-3)
requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="requires the resource limits of Linux")
pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|swig|Swig):DeprecationWarning")


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_vector_env_step_limit_is_respected(mode):
    env = gymnasium.make_vec("MountainCar-v0", 2, vectorization_mode=mode, max_episode_steps=3000)
    policy = fastpg.LinearSoftmax(2, 3, [[0, 0, 0], [1e6, 0, -1e6]])  # always decelerates, so it never reaches the goal
    assert fastpg.train(env, Reinforce(0), policy=policy, episodes=2, rng=0).lengths.tolist() == [3000, 3000]
    env.close()


def make_fixed_length_env(length):
    return ScriptedEnv(Discrete(1), [0] * length)


def test_sub_environments_may_have_different_step_limits():
    env = SyncVectorEnv(
        [lambda: TimeLimit(make_fixed_length_env(2000), 5), lambda: TimeLimit(make_fixed_length_env(2000), 1500)]
    )
    assert fastpg.train(env, ALGORITHM, episodes=2).lengths.tolist() == [5, 1500]


def test_autoreset_mode_is_read_per_vector_env():
    for env in [SyncVectorEnv([partial(make_fixed_length_env, 3)] * 2, autoreset_mode=mode) for mode in AutoresetMode]:
        wrapped = gymnasium.vector.VectorWrapper(env)
        assert fastpg.train(wrapped, ALGORITHM, episodes=9).returns.tolist() == [3] * 9
        assert sum(len(sub_env.received) for sub_env in env.envs) in (27, 30)


class SequenceMaskEnv(gymnasium.Env):
    """Environment that allows only action 1, omits the terminal mask, and validates actions against its space."""

    observation_space = Discrete(2)
    num_envs = 5  # must not cause detection as a vector environment

    def __init__(self, mask_type=list, **options):
        self.action_space = Discrete(3, **options)
        self.mask_type = mask_type

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return 0, {"action_mask": self.mask_type([0, 1, 0])}

    def step(self, action):
        assert self.action_space.contains(action)
        self.step_count += 1
        is_done = self.step_count == 2
        return 1, float(action), is_done, False, {} if is_done else {"action_mask": self.mask_type([0, 1, 0])}


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
@pytest.mark.parametrize("mask_type", [list, tuple, np.int8])
def test_any_mask_sequence_is_accepted_despite_num_envs_attribute(mode, mask_type):
    env = (
        SequenceMaskEnv(mask_type)
        if mode is None
        else SyncVectorEnv([partial(SequenceMaskEnv, mask_type)] * 3, autoreset_mode=mode)
    )
    assert fastpg.train(env, ALGORITHM, episodes=7, masks=True).returns.tolist() == [2] * 7


def test_masks_are_read_from_list_of_infos():
    env = gymnasium.wrappers.vector.DictInfoToList(SyncVectorEnv([SequenceMaskEnv] * 3))
    assert fastpg.train(env, ALGORITHM, episodes=7, masks=True).returns.tolist() == [2] * 7


def test_actions_use_action_space_dtype():
    env = SyncVectorEnv([partial(SequenceMaskEnv, dtype=np.int8)] * 3)
    assert len(fastpg.train(env, ALGORITHM, episodes=7).returns) == 7


class OpenCountingEnv(ScriptedEnv):
    open_count = 0

    def __init__(self, rewards=(1.0, 1.0)):
        super().__init__(Discrete(1), [0, 0], rewards)
        OpenCountingEnv.open_count += 1

    def close(self):
        OpenCountingEnv.open_count -= 1


def run_sweep(env, **options):
    return fastpg.sweep(env, ALGORITHM, **{"runs": 2, "episodes": 3, "rng": 0} | options)


def assert_raises(error_type, function, *arguments, **options):
    with pytest.raises(error_type):
        function(*arguments, **options)


CALLS = {
    "train": lambda: fastpg.train("OpenCounting-v0", episodes=2),
    "class": lambda: fastpg.train(OpenCountingEnv, ALGORITHM, episodes=2),
    "agent": lambda: fastpg.Agent(TabularSoftmax(1, 2)).train("OpenCounting-v0", episodes=2),
    "evaluate": lambda: fastpg.evaluate("OpenCounting-v0", TabularSoftmax(1, 2), episodes=2),
    "sweep": lambda: run_sweep("OpenCounting-v0", checkpoint="checkpoint.npz").replay(0, 1),
    "function": lambda: run_sweep(lambda rng: OpenCountingEnv()).policy(0, 1),
    "error": lambda: assert_raises(ValueError, run_sweep, lambda rng: OpenCountingEnv([np.nan] * 2)),
    "incompatible policy": lambda: assert_raises(
        ValueError, fastpg.evaluate, "OpenCounting-v0", TabularSoftmax(9, 9), episodes=1
    ),
    "exact": lambda: assert_raises(TypeError, fastpg.exact.optimal_value, "OpenCounting-v0", 1),
    **{
        name: lambda name=name: main([*name.split(), f"{__name__}:OpenCountingEnv"])
        for name in ("info", "train --steps 9")
    },
    "sweep command": lambda: main(["sweep", f"{__name__}:OpenCountingEnv", "--steps", "9"]),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_internally_created_envs_are_closed(call, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    OpenCountingEnv.open_count = 0
    with register_env("OpenCounting-v0", OpenCountingEnv):
        assert call() != 1
    assert OpenCountingEnv.open_count == 0


def test_user_supplied_env_is_not_closed():
    OpenCountingEnv.open_count = 0
    env = OpenCountingEnv()
    fastpg.train(env, ALGORITHM, episodes=1)
    run_sweep(env)
    with pytest.raises(ValueError, match="new environment on each call"):
        run_sweep(lambda rng: env)
    assert OpenCountingEnv.open_count == 1


def test_sweep_rejects_async_env_and_leaves_it_usable():
    make_env = partial(AsyncVectorEnv, [partial(make_fixed_length_env, 2)] * 2)
    with pytest.raises(TypeError, match="pass a function"):
        run_sweep(env := make_env())
    assert fastpg.train(env, ALGORITHM, episodes=4).returns.tolist() == [2] * 4
    env.close()
    assert (run_sweep(lambda rng: make_env()).returns == 2).all()
    assert all("Async" not in child.name for child in multiprocessing.active_children())


@pytest.fixture(scope="module")
def pool():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        yield executor


def make_lunar_lander(**options):
    pytest.importorskip("Box2D")
    return gymnasium.make("LunarLander-v3", **options)


@pytest.mark.parametrize("is_used", [False, True])
def test_sweep_preserves_attribute_change_in_reconstructed_env(pool, is_used):
    env = make_lunar_lander()
    env.unwrapped.gravity = -2.0
    expected = run_sweep(lambda rng: make_lunar_lander(gravity=-2.0)).returns
    assert not np.array_equal(expected, run_sweep(make_lunar_lander()).returns)
    if is_used:
        env = make_lunar_lander(gravity=-2.0)
        fastpg.train(env, ALGORITHM, episodes=1)
    assert_array_equal(run_sweep(env).returns, expected)
    assert_array_equal(run_sweep(env, executor=pool).returns, expected)


def test_sweep_rejects_env_with_uncopyable_modification():
    env = make_lunar_lander()
    env.unwrapped.world.gravity = (0, -2)
    with pytest.raises(ValueError, match=r"world\.gravity.*pass a function"):
        run_sweep(env)


def make_registered_env(rng):
    return gymnasium.make("Custom-v0")


@pytest.mark.parametrize("env", ["Custom-v0", make_registered_env])
def test_registered_env_ids_propagate_to_spawned_workers(pool, env):
    for length in (2, 3):
        with register_env("Custom-v0", lambda length: make_fixed_length_env(length), kwargs={"length": length}):
            assert (run_sweep(env, executor=pool).returns == length).all()


@requires_linux
def test_allocation_check_respects_address_space_limit():
    code = f"""
import resource, fastpg
resource.setrlimit({resource.RLIMIT_AS}, (10**9, 10**9))
fastpg.TabularSoftmax(10**8, 2)
"""
    assert "1.6 GB, but the memory limit of this process is 1.0 GB" in run_python("-c", code).stderr


@requires_linux
def test_worker_count_respects_cpu_affinity():
    code = f"""
import os, threading, fastpg
os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])
report = lambda done, total: print(threading.active_count())
fastpg.sweep("CartPole-v1", fastpg.Reinforce(1e-4), runs=99, episodes=99, callback=report)
"""
    assert set(run_python("-c", code).stdout.split()) == {"2"}  # the main thread, and one worker
