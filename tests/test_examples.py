"""Tests that the scripts in examples/ run and reproduce the published figures.

Expected values for the sampled figures come from an independent 10,000-run simulation of the settings in Sutton and
Barto's Reinforcement Learning, second edition. The tolerance is four standard errors of the difference.
"""

import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_less

import fastpg

# Step size -> (mean returns in episodes 100, 200, 400 and 1,000, their standard errors).
EXPECTED_CORRIDOR_RETURNS = {
    2**-12: ([-56.9, -50.5, -46.4, -44.2], [1.8, 1.8, 1.8, 1.8]),
    2**-13: ([-33.7, -23.7, -17.8, -14.1], [0.6, 0.5, 0.5, 0.4]),
    2**-14: ([-44.8, -32.3, -22.2, -14.7], [0.4, 0.3, 0.2, 0.2]),
    2**-9: ([-14.2, -13.8, -13.7, -13.3], [0.4, 0.4, 0.4, 0.4]),  # with a critic step size of 2⁻⁶
}


@pytest.fixture
def run_figure_script(tmp_path, monkeypatch):
    def run_script(name):
        namespace = runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"), run_name="__main__")
        assert plt.imread(f"{name}.png").std() > 0
        return namespace

    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    yield run_script
    plt.close("all")


def assert_within_sampling_error(actual, expected, standard_error, run_count):
    assert_array_less(abs(actual - np.array(expected)), 4 * np.array(standard_error) * np.sqrt(1 + 10_000 / run_count))


def test_figure_2_5_matches_independent_simulation(run_figure_script):
    """Compare the percentage of runs that select the optimal arm at steps 100, 250 and 1,000, with α = 0.1."""
    namespace = run_figure_script("figure_2_5")
    sweep = namespace["study"]
    with_baseline, _, without_baseline, _ = namespace["optimal"][:, np.array([100, 250, 1000]) // sweep.every]
    assert_within_sampling_error(with_baseline, [47.1, 74.2, 85.6], 0.5, len(sweep.runs))
    assert_within_sampling_error(without_baseline, [32.4, 41.7, 48.4], 0.5, len(sweep.runs))


@pytest.mark.parametrize("name", ["figure_13_1", "figure_13_2"])
def test_short_corridor_figures_match_independent_simulation(run_figure_script, name):
    sweep = run_figure_script(name)["study"]
    assert not sweep.failed.any()
    for algorithm, returns in zip(sweep.algorithms, sweep.returns, strict=True):
        assert_within_sampling_error(
            returns[:, [99, 199, 399, 999]].mean(axis=0), *EXPECTED_CORRIDOR_RETURNS[algorithm.alpha], len(returns)
        )


def test_grid_world_matches_published_optimal_values(run_figure_script):
    """Expected values are from figure 3.4a of Zhao's Mathematical Foundations, which rounds to one decimal."""
    expected = [
        [5.8, 5.6, 6.2, 6.5, 5.8],
        [6.5, 7.2, 8.0, 7.2, 6.5],
        [7.2, 8.0, 10.0, 8.0, 7.2],
        [8.0, 10.0, 10.0, 10.0, 8.0],
        [7.2, 9.0, 10.0, 9.0, 8.1],
    ]
    assert_allclose(run_figure_script("grid_world")["values"], expected, rtol=0, atol=0.06)


def test_baselines_and_returns_to_go_reduce_variance_without_bias(run_figure_script):
    namespace = run_figure_script("gradient_variance")
    variances = namespace["variances"]
    assert (
        (namespace["errors"] < 3).all() and variances[0, 0] > variances[0, 1] and (variances[1:] < variances[0]).all()
    )
    assert_allclose(variances[:, 1], variances[:, 2])


def test_exact_ascent_matches_published_convergence_rates(run_figure_script):
    gaps = run_figure_script("exact_ascent")["gaps"]
    assert_allclose(gaps[0][15_000] / gaps[0][30_000], 2, rtol=0.05)
    step_counts = [(gaps[0.2] > threshold).sum() for threshold in (1e-6, 1e-8, 1e-10)]
    assert_allclose(step_counts[2] - step_counts[1], step_counts[1] - step_counts[0], rtol=0.1)


def run_example(name, **options):
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"), **options)


def test_job_shop_beats_first_in_first_out_with_small_budget():
    example = run_example("job_shop")
    example["simulate"].__globals__["JOB_COUNT"] = 150
    run = fastpg.train(example["job_shop"], steps=20_000, rng=0)
    policies = {"learned": run.policy, "first in": example["select_first"], "rule": example["apply_atc_rule"]}
    comparison = fastpg.evaluate(example["job_shop"], policies, episodes=20, greedy=True, rng=1)
    assert comparison.difference("learned", "first in").low > 0 and comparison.difference("rule", "first in").low > 0


@pytest.mark.slow
def test_job_shop_reaches_atc_rule_from_scratch_and_from_clone():
    costs = {name: -run.returns.mean() for name, run in run_example("job_shop")["main"]().items()}
    assert costs["trained from scratch"] < 1.1 * costs["ATC rule"]
    assert costs["trained from the ATC rule"] < 1.02 * costs["ATC rule"]


def test_lost_sales_approaches_optimum_with_small_budget():
    env = run_example("lost_sales")["make"](penalty=4)
    policy = fastpg.train(env, steps=300_000, rng=0).policy
    assert 4.7 < -fastpg.evaluate(env, policy, steps=500_000, rng=1).reward_rate < 4.73 * 1.05


def test_battery_beats_thresholds_on_unseen_months_within_its_limit():
    example = run_example("battery")
    run, comparison, upper_bound = example["main"](steps=1_000_000)
    assert run.feasible
    assert comparison.difference("learned", "thresholds").low > 0
    assert 0.65 * upper_bound < comparison["learned"].returns.mean() < upper_bound
    assert comparison["learned"].metrics["cycles"].mean() < 1.1 * example["CYCLE_LIMIT"]


@pytest.mark.parametrize(("high_price", "cycle_count"), [(100, 4), (11, 0)])
def test_battery_program_matches_profit_of_alternating_prices(high_price, cycle_count):
    """Each MWh is bought at 10 and sold at `high_price`, up to the limit of 4 cycles, if that covers the losses."""
    prices = np.tile([10.0, high_price], 168)
    expected = 4 * cycle_count * (0.93 * high_price - 10 / 0.93)
    assert run_example("battery")["solve_with_foresight"](prices) == pytest.approx(expected, abs=1e-6)


def test_uniform_policy_matches_published_criss_cross_cost():
    run = fastpg.evaluate(run_example("criss_cross")["make"](0.6), fastpg.LinearSoftmax(3, 2), steps=20_000_000, rng=0)
    assert -run.reward_rate == pytest.approx(3.016, abs=0.03)


def test_tetris_policy_learns_from_candidate_features():
    namespace = run_example("tetris")
    env = namespace["make"]()
    assert namespace["lines_cleared"](env, fastpg.train(env, steps=30_000, rng=0).policy, games=10) > 300


def test_self_play_outperforms_random_opponent():
    results = run_example("self_play")["results"]
    assert (results > 0).mean() > 0.6 > 0.35 > (results < 0).mean()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "max_cost_ratio"), [("lost_sales", 1.02), ("criss_cross", 1.1)])
def test_default_algorithm_approaches_known_optimal_costs(name, max_cost_ratio):
    namespace = run_example(name, run_name="__main__")
    assert all(
        namespace["costs"][key] < max_cost_ratio * optimum for key, optimum in namespace["OPTIMAL_COSTS"].items()
    )


@pytest.mark.slow
def test_default_algorithm_approaches_published_tetris_score():
    namespace = run_example("tetris", run_name="__main__")
    assert namespace["learned"] > 0.6 * namespace["published"]
