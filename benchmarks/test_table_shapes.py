"""REINFORCE on tables of several sizes and horizons, compared with the Numba peer that is written for tables."""

import pytest
import workloads
from peers import numba_peer, problems
from workloads import GAMMA

import fastpg

STEP_COUNT = 2_000_000
# States, actions, horizon, batch size, step size and threshold.
SHAPES = [
    (10, 3, 1, 1, 0.01, "1×"),
    (10, 3, 1, 5, 0.05, "1×"),
    (10, 3, 1, 256, 0.5, "1.5×"),
    (100, 4, 1, 5, 0.05, "1×"),
    (100, 4, 1, 256, 1.0, "1.5×"),
    (60, 4, 7, 256, 0.1, "2×"),
    (60, 4, 24, 256, 0.1, "2×"),
    (60, 4, 100, 256, 0.1, "2×"),
    (300, 6, 50, 64, 0.1, "2×"),
    (20_000, 3, 50, 256, 1.0, "1.3×"),
]


@pytest.mark.parametrize(("state_count", "action_count", "horizon", "batch", "alpha", "threshold"), SHAPES)
def test_table_shape_against_numba(compare, state_count, action_count, horizon, batch, alpha, threshold):
    table = problems.generate_garnet(state_count, action_count, 3, horizon, seed=0)
    env = workloads.create_native_env(table)
    episodes = STEP_COUNT // (horizon * batch) * batch
    algorithm = (
        fastpg.BatchReinforce(alpha, gamma=GAMMA, batch=batch) if batch > 1 else fastpg.Reinforce(alpha, gamma=GAMMA)
    )
    name = f"`BatchReinforce` of {batch}" if batch > 1 else "`Reinforce`"
    uniform_policy = fastpg.TabularSoftmax(state_count, action_count)
    compare(
        f"{name}, {state_count:,} states, {action_count} actions, horizon {horizon}",
        lambda: workloads.train_table(env, table, algorithm, episodes),
        numba=lambda: numba_peer.train_tabular(table, episodes, batch, alpha, GAMMA),
        threshold=threshold,
        min_return=fastpg.evaluate(env, uniform_policy, episodes=20_000, rng=0).returns.mean(),
    )
