"""Constraints on the means of metrics, on problems whose optima are derived in each test."""

import pickle
from functools import cache

import numpy as np
import pytest
from gymnasium import spaces
from scipy.optimize import linprog

import fastpg
from fastpg import envs


def reset_offer(state, rng):
    state[0] = rng.random()


def step_offer(state, action, rng, parameters, metrics):
    reward = parameters.reward_unit * state[0] * action
    metrics.accepted += parameters.metric_unit * action + parameters.offset
    metrics.value += state[0] * action
    state[0] = rng.random()
    return reward, False


@cache
def get_offers(horizon=20):
    """Return a model in which each step offers a uniform value. Accepting the best fraction q yields q·(1 − q/2)."""
    parameters = {"reward_unit": 1.0, "metric_unit": 1.0, "offset": 0.0}
    options = {"state_size": 1, "n_actions": 2, "metrics": ["accepted", "value"]}
    return envs.jit(reset_offer, step_offer, horizon=horizon, parameters=parameters, **options)


def reset_table(state, rng):
    state[0] = 0


def step_table(state, action, rng, parameters, metrics):
    index = int(state[0])
    metrics.first += parameters.costs[0, index, action]
    metrics.second += parameters.costs[1, index, action]
    state[0] = rng.random() < parameters.transition[index, action]
    return parameters.rewards[index, action], False


def step_effort(state, action, rng, metrics):
    reward = state[0] * action[0]
    metrics.energy += action[0] ** 2
    state[0] = rng.random()
    return reward, False


def pull_arm(state, action, rng, metrics):
    metrics.cost += (0.0, 1.0, 3.0)[action]
    return (0.0, 1.0, 1.5)[action] + rng.normal(0, 0.3), True


@cache
def get_bandit():
    return envs.jit(reset_table, pull_arm, state_size=1, n_actions=3, metrics=["cost"])


def assert_solved(reward, optimum, costs, limits):
    assert reward > 0.97 * optimum
    assert np.all(np.asarray(costs) < 1.02 * np.asarray(limits))


def test_mixed_optimum_of_continuing_table_with_two_constraints():
    rewards = np.array([[0.2, 1.0, 0.7], [0.5, 1.4, 1.2]])
    costs = np.array([[[0, 1, 0], [0, 1, 0]], [[0, 0, 1], [0, 0, 1]]], float)
    transition = np.array([[0.5, 0.3, 0.4], [0.6, 0.4, 0.5]])  # the probability that the next state is 1
    limits = [0.3, 0.4]
    # The linear program over state-action frequencies (Altman, Constrained Markov Decision Processes, 1999).
    balance = [np.repeat([0, 1], 3) - transition.ravel(), np.ones(6)]
    optimum = -linprog(-rewards.ravel(), costs.reshape(2, 6), limits, balance, [0, 1]).fun
    parameters = {"rewards": rewards, "costs": costs, "transition": transition}
    model = envs.jit(
        reset_table,
        step_table,
        state_size=1,
        n_states=2,
        n_actions=3,
        metrics=["first", "second"],
        parameters=parameters,
    )
    run = fastpg.train(model, steps=1_000_000, rng=0, constraints={"second": limits[1], "first": limits[0]})
    result = fastpg.evaluate(model, run.policy, steps=500_000, rng=1)
    assert_solved(result.reward_rate, optimum, [values.mean() for values in result.metrics.values()], limits)
    assert run.feasible


def test_continuous_optimum():
    # By Cauchy-Schwarz, the maximum of E[x·a] with E[a²] ≤ c is √(c·E[x²]), and E[x²] = 1/3.
    model = envs.jit(
        reset_offer, step_effort, state_size=1, action_space=spaces.Box(-2, 2, (1,)), horizon=20, metrics=["energy"]
    )
    run = fastpg.train(model, steps=600_000, rng=0, constraints={"energy": 5})
    result = fastpg.evaluate(model, run.policy, episodes=10_000, rng=1)
    assert_solved(result.returns.mean(), 20 * np.sqrt(0.25 / 3), result.metrics["energy"].mean(), 5)


@pytest.mark.parametrize("offset", [0, -0.3, -5])
def test_threshold_optimum_with_positive_zero_and_negative_limit(offset):
    model = get_offers().with_parameters(offset=offset)
    run = fastpg.train(model, steps=500_000, rng=0, constraints={"accepted": 20 * (0.3 + offset)})
    result = fastpg.evaluate(get_offers(), run.policy, episodes=10_000, rng=1)
    assert_solved(result.returns.mean(), 20 * 0.3 * (1 - 0.3 / 2), result.metrics["accepted"].mean(), 6)
    assert run.constraints["accepted"].multiplier == pytest.approx(0.7, abs=0.2)  # the value of the marginal offer
    assert run.feasible


@pytest.mark.parametrize("limit", [0.2, 0.7, 2.7])
def test_short_run_reaches_a_mixture_of_two_arms(limit):
    """The arms have costs 0, 1, 3 and rewards 0, 1, 1.5. The optimum mixes the two whose costs enclose the limit."""
    run = fastpg.train(get_bandit(), steps=50_000, constraints={"cost": limit}, rng=0)
    probabilities = run.policy.probabilities([0.0])
    assert probabilities @ [0, 1, 3] == pytest.approx(limit, rel=0.06)
    assert probabilities @ [0, 1, 1.5] > 0.94 * np.interp(limit, [0, 1, 3], [0, 1, 1.5])


def test_zero_limit_on_nonnegative_metric():
    run = fastpg.train(get_offers(), steps=100_000, rng=0, constraints={"accepted": 0})
    assert run.feasible
    assert fastpg.evaluate(get_offers(), run.policy, episodes=1000, rng=1).metrics["accepted"].mean() < 0.1


def test_slack_constraint_does_not_change_training():
    algorithm = fastpg.PPO(rollout_steps=384)  # because the default size depends on whether there are constraints
    run = fastpg.train(get_offers(), algorithm, steps=20_000, rng=0, constraints={"accepted": 25})
    assert run.constraints["accepted"].multiplier == 0
    unconstrained = fastpg.train(get_offers(), algorithm, steps=20_000, rng=0)
    np.testing.assert_array_equal(run.policy.theta, unconstrained.policy.theta)


def test_infeasible_constraint_is_reported():
    with pytest.warns(RuntimeWarning, match="the constraint on 'accepted' was not met"):
        run = fastpg.train(
            get_offers(), steps=30_000, rng=0, constraints={"accepted": -1, "value": 100}, eval_every=9000
        )
    assert run.feasible is False
    assert run.constraints["value"].is_met
    assert "The constraint on accepted was not met." in str(run)
    assert "(infeasible)" in str(run)
    assert pickle.loads(pickle.dumps(run)).constraints == run.constraints


def test_best_policy_is_feasible():
    run = fastpg.train(get_offers(), steps=100_000, rng=0, constraints={"accepted": 6}, eval_every=4000)
    evaluations = run.evaluations
    is_feasible = evaluations.metrics["accepted"] <= 6 * 1.01
    assert not is_feasible[evaluations.scores.argmax()]
    assert evaluations.scores[evaluations.best_index] == evaluations.scores[is_feasible].max()
    assert fastpg.evaluate(get_offers(), run.best_policy, episodes=2000, rng=1).metrics["accepted"].mean() < 6.6


@pytest.mark.filterwarnings("ignore:the constraint on")
class TestReproducibility:
    def test_units_do_not_change_training(self):
        scaled_model = get_offers().with_parameters(reward_unit=2.0**20, metric_unit=2.0**-10)
        scaled = fastpg.train(scaled_model, steps=10_000, rng=0, constraints={"accepted": 6 * 2.0**-10})
        run = fastpg.train(get_offers(), steps=10_000, rng=0, constraints={"accepted": 6})
        np.testing.assert_allclose(scaled.policy.theta, run.policy.theta, atol=1e-4)
        assert scaled.constraints["accepted"].multiplier == pytest.approx(
            2**30 * run.constraints["accepted"].multiplier
        )

    @pytest.mark.parametrize(
        "algorithm",
        [fastpg.PPO(), fastpg.Reinforce(0.01), fastpg.ActorCritic(0.01, fastpg.Critic(0.1))],
        ids=lambda algorithm: type(algorithm).__name__,
    )
    def test_pauses_and_checkpoints_do_not_change_training(self, algorithm, tmp_path):
        def stop_early(run):
            if run.steps >= 4321:
                raise StopIteration

        options = {"steps": 10_000, "rng": 0, "constraints": {"accepted": 6}}
        expected = fastpg.train(get_offers(), algorithm, **options)
        path = tmp_path / "agent.npz"
        first = fastpg.train(get_offers(), algorithm, callback=stop_early, log_every=149, checkpoint=path, **options)
        resumed = fastpg.load(path).train(get_offers(), steps=10_000 - first.steps, workers=2)
        assert resumed.constraints["accepted"].multiplier == expected.constraints["accepted"].multiplier > 0
        np.testing.assert_array_equal(resumed.policy.theta, expected.policy.theta)

    def test_worker_processes_do_not_change_training(self):
        options = {"steps": 3000, "rng": 0, "constraints": {"accepted": 6}}
        serial = fastpg.train(get_offers().to_gymnasium, **options)
        parallel = fastpg.train(get_offers().to_gymnasium, workers=2, loggers=[], log_every=149, **options)
        assert parallel.constraints == serial.constraints
        np.testing.assert_array_equal(parallel.metrics["accepted"], serial.metrics["accepted"])

    def test_empty_dict_removes_constraints(self):
        agent = fastpg.train(get_offers(), steps=1000, rng=0, constraints={"accepted": 6}).agent
        assert agent.train(get_offers(), steps=1000, constraints={}).feasible is None
        assert "constraints" not in agent.__getstate__()


def test_parameter_search_rejects_constraints():
    simulation = envs.Simulation(lambda agent, rng: agent.act([[0.0], [1.0]]), spaces.Box(0, 1, (1,)), None)
    with pytest.raises(ValueError, match="ParameterSearch does not support constraints"):
        fastpg.train(simulation, fastpg.ParameterSearch(), steps=10, constraints={"late": 1})
