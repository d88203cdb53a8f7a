"""Fixtures for the objects that are new in file format 2, and the code that resumes them.

fastpg 0.3.0 wrote `0.3.0/format_2.tar.xz` by running this file, after `released.py` and `released_results.py`.
Never regenerate that archive to make a test pass.
"""

import contextlib
import json
import pickle
import tarfile
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
from gymnasium import spaces

import fastpg
from fastpg import (
    PPO,
    ActorCritic,
    Agent,
    BatchReinforce,
    Critic,
    LinearGaussian,
    LinearSoftmax,
    NaturalGradient,
    Population,
    RolloutAlgorithm,
    TabularSoftmax,
    TrustRegion,
    envs,
    features,
)

# One solid archive, because the arrays are uncompressed and each is in both a file and a pickle.
ARCHIVE = Path(__file__).parent / "0.3.0" / "format_2.tar.xz"

HORIZON = 30
LANE_COUNT = 4
BUDGET = 2000
SAVED_STEPS = LANE_COUNT * (7 * HORIZON + 28)  # every lane is two steps before its horizon
STEPS_PAST_UPDATE = 60  # enough to complete the pending rollout, which triggers one update

ALGORITHM_ARGUMENTS = {
    "trust-default": (TrustRegion, {}),
    "trust-explicit": (
        TrustRegion,
        {"divergence": 0.02, "gamma": 0.95, "lam": 0.8, "budget": BUDGET, "rollout_steps": 96},
    ),
    "ppo-default": (PPO, {}),
    "ppo-explicit": (
        PPO,
        {
            "alpha": 0.02,
            "clip": 0.1,
            "epochs": 3,
            "minibatches": 2,
            "entropy": 0.01,
            "gamma": 0.95,
            "lam": 0.8,
            "budget": BUDGET,
            "rollout_steps": 96,
        },
    ),
}
HYPERPARAMETER_NAMES = {name: list(ALGORITHM_ARGUMENTS[f"{name}-explicit"][1]) for name in ("trust", "ppo")}

# Each environment's observations, and the mask, at which its policy is evaluated.
POINTS = np.random.default_rng(0).uniform(-1, 1, (8, 1))
PROBES = {
    "softmax": (np.column_stack([POINTS / 10 - 0.5, POINTS[::-1] / 100]), None),
    "gaussian": (np.column_stack([np.cos(3 * POINTS), np.sin(3 * POINTS), POINTS[::-1]]), None),
    "factored": (POINTS, None),
    "masked": (POINTS, np.array([True, False, True])),
    "table": (np.arange(8), None),
    "masked-table": (np.arange(8), None),
    "candidates": (np.random.default_rng(1).uniform(-1, 1, (8, 3, 1)), None),
}
NATIVE_AGENTS = [
    (env_name, algorithm_name)
    for env_name in PROBES
    for algorithm_name in ALGORITHM_ARGUMENTS
    # On candidates the critic has 192 hinges, which take 300 kB for each agent.
    if env_name != "candidates" or algorithm_name in ("trust-explicit", "ppo-default")
]

EMBEDDED_ALGORITHMS = ["trust-explicit", "ppo-explicit"]
EMBEDDED_STEPS = 2 * 96 + 45  # two updates, a partial rollout, and seven steps of an episode

POPULATIONS = {
    "population-separate": (NaturalGradient(lam=0.9, budget=400), False),
    "population-shared": (ActorCritic(0.05, Critic(0.05), gamma=0.9, trace=0.8), True),
}

SWEEP_ALGORITHMS = {"default": None, "ppo": PPO()}
SWEEP_STEPS, SWEEP_PAUSE_STEPS, SWEEP_BIN_STEPS = 3000, 2500, 500
CARTPOLE_OBSERVATIONS = np.random.default_rng(2).uniform(-0.1, 0.1, (8, 4))


@dataclass(frozen=True)
class Momentum(RolloutAlgorithm):
    """A user-defined algorithm with hyperparameters and state."""

    rate: float = 0.1
    decays: tuple = (0.5, 0.9)

    def update(self, policy, rollout, state):
        gradient = policy.gradient(rollout.observations, rollout.actions, rollout.rewards / rollout.rewards.size)
        state["velocity"] = self.decays[0] * state.get("velocity", 0) + gradient
        policy.theta += self.rate * state["velocity"]


MOMENTUM = Momentum(0.3, (0.25, 0.75), rollout_steps=64)


def make_algorithm(name):
    algorithm_class, arguments = ALGORITHM_ARGUMENTS[name]
    return algorithm_class(**arguments)


def reset(state, rng):
    state[0] = rng.uniform(-1.0, 1.0)


def step_discrete(state, action, rng):
    state[0] = 0.8 * state[0] + 0.2 * (action - 1) + rng.uniform(-0.05, 0.05)
    return -abs(state[0]), False


def step_factored(state, action, rng):
    state[0] = 0.8 * state[0] + 0.2 * (action[0] - 1) + 0.1 * (action[1] - 0.5)
    return -abs(state[0]), False


def get_mask(state):
    return True, state[0] > 0, True


def get_candidates(state):
    return (-state[0],), (0.0,), (state[0],)


@cache
def make_env(name):
    """Return a native environment whose episodes all last `HORIZON` steps."""
    if name in ("softmax", "gaussian"):
        return envs.MountainCar(HORIZON) if name == "softmax" else envs.Pendulum(HORIZON)
    if name in ("table", "masked-table"):
        transitions = np.eye(8)[(np.arange(8)[:, None] + np.arange(3)) % 8]
        mask = np.eye(3)[np.arange(8) % 3] == 0 if name == "masked-table" else None
        rewards = np.arange(24).reshape(8, 3) % 7 - 3.0
        return envs.TabularMDP.from_dense(transitions, rewards, start=np.eye(8)[0], horizon=HORIZON, mask=mask)
    if name == "factored":
        return envs.jit(reset, step_factored, state_size=1, action_space=spaces.MultiDiscrete([3, 2]), horizon=HORIZON)
    options = {"mask": get_mask} if name == "masked" else {"observe": get_candidates, "observation_size": (3, 1)}
    return envs.jit(reset, step_discrete, state_size=1, n_actions=3, horizon=HORIZON, **options)


def make_policy(env_name):
    """Return a policy with few hinges, which keeps the fixtures small, or None for the environment's default."""
    return {
        "softmax": LinearSoftmax(features.Hinges(2, 32), 3),
        "gaussian": LinearGaussian(features.Hinges(3, 16), 1),
        "factored": LinearSoftmax(features.Hinges(1, 16), (3, 2)),
        "masked": LinearSoftmax(features.Hinges(1, 16), 3),
    }.get(env_name)


def evaluate_policy(policy, observations, mask=None):
    """Return the action probabilities at each observation, or a Gaussian's mean and standard deviation."""
    if isinstance(policy, LinearGaussian):
        return np.array([[policy.mean(observation), np.exp(policy.log_std)] for observation in observations])
    return np.array([policy.probabilities(observation, mask) for observation in observations])


def summarize_policy(policy, observations, mask=None):
    summary = {"theta": policy.theta.copy(), "distribution": evaluate_policy(policy, observations, mask)}
    if isinstance(hinges := getattr(policy, "features", None), features.Hinges):
        summary |= {"hinge_count": hinges.count, "center": hinges.center, "scale": hinges.scale}
    return summary


def get_counters(agent):
    """Return the agent's lifetime counts of updates, episodes and steps."""
    state = agent.__getstate__()["learners"]
    return {name: int(state[name][0]) for name in ("updates", "episodes", "steps")}


def get_hyperparameters(algorithm):
    names = HYPERPARAMETER_NAMES["ppo" if isinstance(algorithm, PPO) else "trust"]
    return {name: getattr(algorithm, name) for name in names}


def make_standalone_policies():
    """Return Gaussian and factored policies with a nonzero theta, each with observations to evaluate it at."""
    hinges = features.Hinges(1, 16, center=[0.25], scale=[2.0])
    box = spaces.Box(np.float32([-1, 0]), np.float32([1, 5]))
    policies = {
        "gaussian-raw": (LinearGaussian(features.Raw(1, bias=True), 2), POINTS),
        "gaussian-hinges": (LinearGaussian(hinges, 2), POINTS),
        "gaussian-bounded": (fastpg.policy_for(spaces.Box(-1, 1, (1,)), box), POINTS),
        "factored-hinges": (LinearSoftmax(hinges, (3, 2)), POINTS),
        "factored-table": (TabularSoftmax(8, (3, 2)), np.arange(8)),
        "factored-binary": (fastpg.policy_for(spaces.Discrete(8), spaces.MultiBinary(3)), np.arange(8)),
    }
    for policy, _ in policies.values():
        policy.theta = np.sin(np.arange(policy.theta.size)).reshape(policy.theta.shape) / 2
    return policies


def get_greedy_actions(policy, observations):
    return np.array([policy.act(observation, greedy=True) for observation in observations])


def step_embedded(agent, start, stop):
    """Run steps `start` to `stop` through `act`, `reward` and `end`, in episodes of ten steps."""
    for step in range(start, stop):
        observation = np.sin(step)
        action = agent.act([observation])
        agent.reward(float(action == (observation > 0)))
        if step % 10 == 9:
            agent.end()


def step_population(population, start, stop):
    """Run steps `start` to `stop` for all agents, in episodes of four steps."""
    for step in range(start, stop):
        observations = (3 * step + np.arange(len(population))) % 8
        population.reward((population.act(observations) == observations % 3).astype(float))
        if step % 4 == 3:
            population.end()


def run_sweep(name, **options):
    options |= {"steps": SWEEP_STEPS, "every": SWEEP_BIN_STEPS, "rng": 0, "workers": 1}
    return fastpg.sweep("CartPole-v1", SWEEP_ALGORITHMS[name], **options)


def summarize_sweep(sweep):
    """Return the results, and each run's action probabilities at the end and at every snapshot."""
    snapshots = [None, *range(sweep.snapshots.shape[2])]
    distributions = [
        [evaluate_policy(sweep.policy(0, run, snapshot), CARTPOLE_OBSERVATIONS) for snapshot in snapshots]
        for run in sweep.runs
    ]
    return {"theta": sweep.theta, "returns": sweep.returns, "distributions": np.array(distributions)}


class FixtureWriter:
    """Writes the fixtures. It uses private names of 0.3.0 to interrupt training at a reproducible step."""

    def __init__(self, output_directory):
        self.output_directory, self.expected = output_directory, {}

    def store(self, name, value, **expected):
        if hasattr(value, "save"):
            value.save(self.output_directory / f"{name}.npz")
        (self.output_directory / f"{name}.pickle").write_bytes(pickle.dumps(value))
        self.expected[name] = expected

    def store_agent(self, name, agent, observations, mask=None):
        assert agent._learners.rollouts.waiting, f"{name} has no pending transitions"
        self.store(name, agent, policy=summarize_policy(agent.policy, observations, mask), counters=get_counters(agent))

    def write_native_agents(self):
        for env_name, algorithm_name in NATIVE_AGENTS:
            name, env, probe = f"{env_name}-{algorithm_name}", make_env(env_name), PROBES[env_name]
            agent = fastpg.train(
                env, make_algorithm(algorithm_name), policy=make_policy(env_name), steps=0, rng=0
            ).agent
            agent._learners.begin_call(None, BUDGET)  # as if train(steps=BUDGET) were interrupted at SAVED_STEPS
            agent.train(env, steps=SAVED_STEPS)
            assert agent._paused.records["length"].tolist() == [HORIZON - 2] * LANE_COUNT
            self.store_agent(name, agent, *probe)
            run = agent.train(env, steps=STEPS_PAST_UPDATE)
            assert len(run.updates) == 1
            self.expected[name] |= {
                "hyperparameters": get_hyperparameters(agent.algorithm),
                "resumed": summarize_policy(agent.policy, *probe),
                "resumed_returns": run.returns,
            }

    def write_embedded_agents(self):
        for algorithm_name in EMBEDDED_ALGORITHMS:
            agent = Agent(LinearSoftmax(features.Hinges(1, 16), 2), make_algorithm(algorithm_name), rng=0)
            step_embedded(agent, 0, EMBEDDED_STEPS)
            self.store_agent(name := f"embedded-{algorithm_name}", agent, POINTS)
            step_embedded(agent, EMBEDDED_STEPS, EMBEDDED_STEPS + STEPS_PAST_UPDATE)
            self.expected[name]["resumed"] = summarize_policy(agent.policy, POINTS)

    def write_user_algorithm(self):
        agent = fastpg.train(make_env("table"), MOMENTUM, steps=150, rng=0).agent
        self.store_agent("user-algorithm", agent, *PROBES["table"])
        self.expected["user-algorithm"]["resumed_theta"] = agent.train(make_env("table"), steps=150).policy.theta

    def write_policies(self):
        for name, (policy, observations) in make_standalone_policies().items():
            summary, actions = summarize_policy(policy, observations), get_greedy_actions(policy, observations)
            self.store(f"policy-{name}", policy, policy=summary, greedy_actions=actions)

    def write_populations(self):
        for name, (algorithm, shared) in POPULATIONS.items():
            population = Population(TabularSoftmax(8, 3), algorithm, 5, shared, rng=0)
            step_population(population, 0, 42)
            self.store(name, population, theta=population.theta.copy())
            step_population(population, 42, 100)
            self.expected[name]["resumed_theta"] = population.theta

    def write_results(self):
        env = make_env("softmax")
        for name in ALGORITHM_ARGUMENTS:
            algorithm = make_algorithm(name)
            self.store(f"algorithm-{name}", algorithm, hyperparameters=get_hyperparameters(algorithm))
        self.store("algorithm-kernel", [BatchReinforce(0.05, batch=5, optimizer="adam"), NaturalGradient(lam=0.9)])
        for name in "trust-default", "ppo-default":
            run = fastpg.train(env, make_algorithm(name), policy=make_policy("softmax"), steps=600, rng=0)
            arrays = {"returns": run.returns, "rewards": run.rewards, "entropy": run.updates["entropy"]}
            self.store(f"run-{name}", run, policy=summarize_policy(run.policy, *PROBES["softmax"]), **arrays)
        policies = {"uniform": TabularSoftmax(8, 3), "skewed": TabularSoftmax(8, 3, np.tile([0.0, 1.0, 2.0], (8, 1)))}
        comparison = fastpg.evaluate(make_env("table"), policies, episodes=20, rng=0)
        returns = {name: run.returns for name, run in comparison.items()}
        self.store("comparison", comparison, returns=returns, difference=comparison.difference("skewed", "uniform"))

    def write_sweeps(self):
        for name in SWEEP_ALGORITHMS:
            sweep = run_sweep(name, runs=2, snapshots=True)
            self.store(f"sweep-{name}", sweep, **summarize_sweep(sweep))

    def write_checkpoints(self):
        """Write checkpoints in which run 0 is finished, run 1 is paused and run 2 has not started."""
        from fastpg.studies import group

        run_chunk = group.Group.work

        def run_chunk_and_interrupt(self, stop):
            run_chunk(self, stop)
            if self.runs[0] == 1 and self._statistics[0].steps >= SWEEP_PAUSE_STEPS:
                stop[0] = 1

        for name in SWEEP_ALGORITHMS:
            path = self.output_directory / f"checkpoint-{name}.npz"
            with (
                mock.patch.object(group, "CHUNK_SECONDS", 1e-6),
                mock.patch.object(group.Group, "work", run_chunk_and_interrupt),
                contextlib.suppress(KeyboardInterrupt),
            ):
                run_sweep(name, runs=3, checkpoint=path)
            saved, finished = fastpg.load(path), run_sweep(name, runs=3)
            assert list(saved._paused) == [(0, 1)]
            self.expected[f"checkpoint-{name}"] = {
                "theta": saved.theta,
                "steps": saved.steps,
                "returns": finished.returns,
                "resumed": summarize_policy(finished.policy(0, 1), CARTPOLE_OBSERVATIONS),
            }

    def write_all(self):
        self.write_native_agents()
        self.write_embedded_agents()
        self.write_user_algorithm()
        self.write_policies()
        self.write_populations()
        self.write_results()
        self.write_sweeps()
        self.write_checkpoints()
        (self.output_directory / "expected.json").write_text(json.dumps(self.expected, default=np.ndarray.tolist))
        with tarfile.open(ARCHIVE, "x:xz") as archive:
            for path in sorted(self.output_directory.iterdir()):
                archive.add(path, path.name)


if __name__ == "__main__":
    # Run as `python -m data.released_0_3` in tests/. The import makes pickles name this module instead of __main__.
    from data import released_0_3

    if fastpg.__version__ != "0.3.0":
        raise SystemExit(f"these fixtures must be written by fastpg 0.3.0; got {fastpg.__version__}")
    with tempfile.TemporaryDirectory() as directory:
        released_0_3.FixtureWriter(Path(directory)).write_all()
