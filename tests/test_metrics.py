"""Metrics besides the reward: their sources, and their values in runs, comparisons and logs."""

import csv
import json
import pickle
from functools import cache

import gymnasium
import numba
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import fastpg
from fastpg import envs
from fastpg.cli import main

ALGORITHMS = [
    fastpg.PPO(),
    fastpg.TrustRegion(),
    fastpg.NaturalGradient(),
    fastpg.Reinforce(0.01),
    fastpg.ActorCritic(0.01, fastpg.Critic(0.1)),
]


# In every model here, "double" is twice the reward and "one" is 1 at each step, which gives their expected values.
def reset(state, rng):
    state[0] = rng.random()


def step(state, action, rng, parameters, metrics):
    reward = action + float(state[0] > 0.5)
    metrics.double += reward
    metrics["double"] += reward
    metrics.one = 1
    state[0] = rng.random()
    return reward, rng.random() < parameters.stop


def create_model(stop=0.1, **options):
    return envs.jit(
        reset, step, state_size=1, n_actions=2, metrics=["double", "one"], parameters={"stop": stop}, **options
    )


get_model = cache(create_model)


class InfoEnv(gymnasium.Env):
    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {"one": 100}

    def step(self, action):
        info = {"one": True} | ({"double": np.float32(2)} if action else {})
        return np.zeros(1, np.float32), float(action), self.np_random.random() < 0.1, False, info


def simulate(agent, rng):
    for _ in range(rng.integers(1, 20)):
        action = agent.act([rng.random()])
        agent.reward(action, metrics={"double": action, "one": 1})
        agent.reward(0, metrics={"double": action})


PYTHON_ENVS = {
    "instance": InfoEnv,
    "factory": lambda: InfoEnv,
    "simulation": lambda: envs.Simulation(simulate, spaces.Box(0, 1, (1,)), spaces.Discrete(2)),
    "converted": lambda: get_model().to_gymnasium(),
    **{mode.name: lambda mode=mode: SyncVectorEnv([InfoEnv] * 3, autoreset_mode=mode) for mode in AutoresetMode},
}


def assert_totals(run):
    assert len(run.returns) > 5
    np.testing.assert_array_equal(run.metrics["double"], 2 * run.returns)
    np.testing.assert_array_equal(run.metrics["one"], run.lengths)


@pytest.mark.parametrize("constraints", [None, {"double": 5}])
@pytest.mark.parametrize("algorithm", ALGORITHMS, ids=lambda algorithm: type(algorithm).__name__)
@pytest.mark.filterwarnings("ignore:the constraint on")
def test_model_totals_align_with_unpenalized_returns(algorithm, constraints):
    run = fastpg.train(get_model(), algorithm, steps=3000, rng=0, record=True, constraints=constraints)
    assert_totals(run)
    assert [episode.rewards.sum() for episode in run.episodes[: len(run.returns)]] == run.returns.tolist()


@pytest.mark.parametrize("algorithm", [fastpg.PPO(), fastpg.Reinforce(0.01)], ids=["PPO", "Reinforce"])
@pytest.mark.parametrize("kind", PYTHON_ENVS)
@pytest.mark.filterwarnings("ignore:the constraint on")
def test_python_totals_align_with_unpenalized_returns(kind, algorithm):
    env = PYTHON_ENVS[kind]()
    run = fastpg.train(env, algorithm, steps=2500, rng=0, metrics=["one"], constraints={"double": 1})
    assert_totals(run)
    assert run.constraints["double"].multiplier > 0
    assert_totals(fastpg.evaluate(env, run.policy, steps=500, rng=0, metrics=["one", "double"]))


def test_paused_episodes_keep_their_totals(tmp_path):
    fastpg.train(get_model(), steps=1003, rng=0).agent.save(tmp_path / "agent.npz")
    assert_totals(fastpg.load(tmp_path / "agent.npz").train(get_model(), steps=1000, workers=2))


def test_continuing_rates_align_with_reward_bins():
    training = fastpg.train(get_model(0.0), steps=7000, rng=0)
    for run in training, fastpg.evaluate(get_model(0.0), training.policy, steps=7000, rng=0):
        assert len(run.rewards) == 1000
        np.testing.assert_allclose(run.metrics["double"], 2 * run.rewards)
        np.testing.assert_allclose(run.metrics["one"], 1)
        assert "1 per unit time" in str(run)


def test_interpreted_model_equals_compiled_model(monkeypatch):
    policy = fastpg.LinearSoftmax(1, 2)
    expected = fastpg.evaluate(get_model(), policy, episodes=20, rng=0)
    monkeypatch.setattr(numba.config, "DISABLE_JIT", True)
    run = fastpg.evaluate(create_model(), policy, episodes=20, rng=0)
    assert_totals(run)
    np.testing.assert_array_equal(run.returns, expected.returns)


def test_comparison_estimates_metrics():
    result = fastpg.evaluate(get_model(), {"on": lambda state: 1, "off": lambda state: 0}, episodes=50, rng=0)
    assert_totals(result["on"])
    np.testing.assert_allclose(result.difference(metric="double"), 2 * np.array(result.difference()))
    np.testing.assert_allclose(result.estimate("off", metric="double"), 2 * np.array(result.estimate("off")))
    assert str(result).splitlines()[0].split()[-2:] == ["double", "one"]
    with pytest.raises(KeyError, match="metric must be one of"):
        result.estimate("on", metric="triple")


def test_logs_frames_and_pickles_have_metrics(tmp_path):
    path = tmp_path / "log.csv"
    run = fastpg.train(
        get_model(), steps=4000, rng=0, loggers=[fastpg.CSVLogger(path)], log_every=1000, eval_every=1000
    )
    rows = list(csv.DictReader(path.read_text().splitlines()))
    assert len(rows) == 4
    for row in rows:
        assert float(row["metrics/double"]) == pytest.approx(2 * float(row["mean_return"]))
        assert float(row["eval_metrics/double"]) == pytest.approx(2 * float(row["eval_return"]))
    np.testing.assert_allclose(run.evaluations.metrics["double"], 2 * run.evaluations.scores)
    frame = run.to_frame()
    np.testing.assert_allclose(frame["double"], 2 * frame["return"])
    assert_totals(pickle.loads(pickle.dumps(run)))


def test_metrics_do_not_change_training():
    first, second = (fastpg.train(InfoEnv, steps=2000, rng=0, metrics=names) for names in (None, "one"))
    assert first.metrics == {}
    np.testing.assert_array_equal(first.policy.theta, second.policy.theta)


def test_sweep_accepts_model_with_metrics():
    model = pickle.loads(pickle.dumps(get_model()))
    assert_totals(fastpg.evaluate(model, lambda state: 1, episodes=10, rng=0))
    sweep = fastpg.sweep(model, fastpg.Reinforce(0.01), runs=4, episodes=20, rng=0)
    assert not sweep.failed.any()
    assert_totals(sweep.replay(0, 1))


@pytest.mark.filterwarnings("ignore:the constraint on")
def test_command_line_reports_metrics_and_constraints(capsys):
    command = f"train {__name__}:InfoEnv --steps 3000 --metric one --json --constraint"
    assert main([*command.split(), "double <= -1"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["metrics"]["double"] == pytest.approx(2 * report["final_return"])
    assert report["constraints"]["double"]["is_met"] is False


def step_with_typo(state, action, rng, metrics):
    metrics.cylces = 1
    return 0.0, True


def step_with_nan(state, action, rng, metrics):
    metrics.cycles += np.nan
    return 0.0, True


@pytest.mark.parametrize("is_interpreted", [False, True])
def test_misspelled_name_is_rejected(is_interpreted, monkeypatch):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", is_interpreted)
    with pytest.raises(RuntimeError if is_interpreted else TypeError, match="no metric 'cylces'; there are cycles"):
        fastpg.train(envs.jit(reset, step_with_typo, state_size=1, n_actions=2, metrics=["cycles"]), steps=10)


def test_invalid_models_are_rejected():
    with pytest.raises(TypeError, match=r"has no .*metrics="):
        envs.jit(reset, step_with_nan, state_size=1, n_actions=2)
    with pytest.raises(TypeError, match="must have a parameter named metrics"):
        envs.jit(reset, lambda state, action, rng: (0.0, True), state_size=1, n_actions=2, metrics=["cycles"])
    model = envs.jit(reset, step_with_nan, state_size=1, n_actions=2, metrics=["cycles"])
    with pytest.raises(ValueError, match="metric 'cycles' must be finite"):
        fastpg.train(model, steps=1000, constraints={"cycles": 1})


@pytest.mark.parametrize("kind", ["factory", "simulation", "NEXT_STEP"])
def test_unreported_key_is_rejected(kind):
    with pytest.raises(ValueError, match=r"metric 'tripple' must be a key .*\['double', 'one'\]") as caught:
        fastpg.train(PYTHON_ENVS[kind](), steps=100, rng=0, metrics=["tripple"])
    assert caught.value.run.steps == 100


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"metrics": ["triple"]}, ValueError, "has no metric 'triple'"),
        ({"metrics": [1]}, TypeError, "must be a string"),
        ({"constraints": {"triple": 1}}, ValueError, "has no metric 'triple'"),
        ({"constraints": ["one"]}, TypeError, "must be a dict of limits"),
        ({"constraints": {"one": "3"}}, TypeError, r"constraints\['one'\] must be a number"),
        ({"constraints": {"one": np.nan}}, ValueError, "must be finite"),
    ],
)
def test_invalid_arguments_are_rejected(options, error, message):
    with pytest.raises(error, match=message):
        fastpg.train(get_model(), steps=10, **options)
