"""The cost of a DataFrame as `parameters` against a dict of arrays, and of `plot_policy` on small and large batches."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from harness import Outcome

import fastpg
from fastpg.policy_plots import plot_policy

ROW_COUNTS = 1_000, 1_000_000


def reset(state, rng, parameters):
    state[0] = rng.integers(len(parameters.price) - 100)


def step(state, action, rng, parameters):
    state[0] += 1
    return action * parameters.price[int(state[0])], False


def create_frame(row_count):
    times = pd.date_range("2000", periods=row_count, freq="min")
    return pd.DataFrame({"price": np.random.default_rng(0).normal(size=row_count), "time": times, "zone": "north"})


def create_envs(frame):
    options = {"state_size": 1, "n_actions": 2, "horizon": 100}
    return [fastpg.envs.jit(reset, step, parameters=p, **options) for p in (frame, {"price": frame.price.to_numpy()})]


@pytest.mark.parametrize("row_count", ROW_COUNTS)
def test_frame_step_against_arrays(compare, row_count):
    frame_env, array_env = create_envs(create_frame(row_count))

    def evaluate(env):
        return Outcome(fastpg.evaluate(env, fastpg.LinearSoftmax(1, 2), steps=2_000_000, rng=0).steps)

    compare(
        f"`evaluate` with a DataFrame of {row_count:,} rows",
        lambda: evaluate(frame_env),
        arrays=lambda: evaluate(array_env),
        threshold="0.95× (equal)",
        min_return=None,
    )


@pytest.mark.parametrize("row_count", ROW_COUNTS)
def test_with_parameters_against_arrays(compare, row_count):
    frame = create_frame(row_count)
    frame_env, array_env = create_envs(frame)

    def replace_parameters(env, parameters):
        env.with_parameters(parameters)
        return Outcome(1)

    compare(
        f"`with_parameters` with a DataFrame of {row_count:,} rows",
        lambda: replace_parameters(frame_env, frame),
        arrays=lambda: replace_parameters(array_env, {"price": frame.price.to_numpy()}),
        threshold="none",
        min_return=None,
        unit="ms",
    )


@pytest.mark.parametrize("y", [None, 1])
@pytest.mark.parametrize("row_count", ROW_COUNTS)
def test_plot_policy(compare, row_count, y):
    rng = np.random.default_rng(0)
    policy = fastpg.LinearSoftmax(4, 3, theta=rng.normal(size=(4, 3)))
    observations = rng.normal(size=(row_count, 4))

    def draw_plot():
        plt.close(plot_policy(policy, observations, 0, y).figure)
        return Outcome(1)

    compare(f"`plot_policy`, {row_count:,} rows, y={y}", draw_plot, threshold="none", min_return=None, unit="ms")
