"""Work that users saved with a release, and how each piece goes on. No step of that depends on a random draw.

Run by the release itself, this file wrote the folder with the release's number. Never rewrite one to make a test pass.
"""

import contextlib
import json
import pickle
from concurrent.futures import Future
from pathlib import Path

import gymnasium
import numpy as np

import fastpg
from fastpg import (
    ActorCritic,
    Agent,
    BatchReinforce,
    Critic,
    Decay,
    Episode,
    LinearSoftmax,
    NaturalGradient,
    Population,
    Reinforce,
    RunningMean,
    StateActionSoftmax,
    TabularSoftmax,
    features,
)

ALGORITHMS = {
    "reinforce": Reinforce(Decay(0.05, 0.5, 10), gamma=0.9, baseline=RunningMean(), discount_gradient=True),
    "batch": BatchReinforce(0.05, gamma=0.9, batch=5),
    "adam": BatchReinforce(0.05, batch=5, optimizer="adam", baseline=Critic(0.05), entropy=0.01),
    "traces": ActorCritic(0.05, Critic(0.05), gamma=0.9, trace=0.8, discount_gradient=True),
    "average": ActorCritic(0.05, Critic(0.05), reward_alpha=0.1),
    "natural": NaturalGradient(lam=0.9, budget=400),
}
POLICIES = {
    "table": lambda: TabularSoftmax(50, 5),
    "dense": lambda: LinearSoftmax(features.Raw(2, bias=True), 5),
    "tiles": lambda: LinearSoftmax(features.Tiles([0, 0], [1, 1], tilings=3, side=2), 5),
    "candidates": lambda: StateActionSoftmax(3),
}
AGENTS = [(kind, name) for kind in POLICIES for name in ALGORITHMS]
POPULATIONS = [("table", name, False) for name in ALGORITHMS]
POPULATIONS += [("tiles", "traces", True), ("dense", "adam", False), ("candidates", "batch", True)]
NATIVE = [("table", name) for name in ("batch", "adam", "natural")] + [("pair", "batch")]
PAUSED = ["table", "car", "jit"]
GRID = np.random.default_rng(0).random((20, 2))


def observe(kind, t):
    """The observation at time t, which has two to five rows where they are candidates."""
    if kind == "table":
        return 7 * t % 11
    if kind == "candidates":
        return [[(t + a) % 3 / 2, a / 4, (t * a) % 5 - 2.0] for a in range(2 + t % 4)]
    return [t % 7 / 7, t % 5 / 5, 0.1, -0.1][: 4 if kind == "pair" else 2]


def mask_at(kind, t):
    return None if kind == "candidates" or t % 3 == 0 else [1, t % 2, 1, 0, 1]


def begin(agent, kind):
    """Leaves an unfinished batch, and an episode of four steps."""
    for t in range(46):
        agent.act(observe(kind, t), mask_at(kind, t), elapsed=1 + t % 2 / 2)
        agent.reward(t % 4 - 1.0)
        if t % 6 == 5:
            agent.end(observe(kind, t) if t % 12 == 5 else None)


def go_on(agent, kind):
    """Moves θ by way of all that was saved beside it."""
    agent.reward(2.0)
    agent.end(observe(kind, 3))
    for k in range(6):
        agent.learn(Episode([observe(kind, 4 * t + k) for t in range(4)], [0, 1, 1, 0], [1.0, k, -2.0, 3.0]))
    return agent.policy.theta


def step_all(population, kind, t, mask=None):
    population.act([observe(kind, t + 4 * i) for i in range(len(population))], mask=mask)
    population.reward(np.arange(len(population)) % 3 + t % 4 - 1.0)


def begin_all(population, kind):
    for t in range(27):
        step_all(population, kind, t)
        if t % 4 == 3:
            population.end([0, 2, 3] if t == 7 else None)
    population.reset([1], parent=2)


def go_on_all(population, kind):
    """A mask that allows one action leaves nothing to chance."""
    population.reward(2.0)
    population.end()
    for t in range(0, 64, 4):
        step_all(population, kind, t, mask=np.arange(2 if kind == "candidates" else 5) == 1)
        population.end()
    return population.theta


def ring(horizon=9, **options):
    moves = np.eye(50)[(np.arange(50)[:, None] + np.arange(5)) % 50]
    rewards = np.arange(250).reshape(50, 5) % 7 - 3.0
    return fastpg.envs.TabularMDP.from_dense(moves, rewards, start=np.eye(50)[0], horizon=horizon, **options)


def reset(state, rng):
    state[0] = 1.0


def step(state, action, rng):
    state[0] += 1.0
    return state[0], False


def paused_env(kind):
    """Its episodes last 30 steps."""
    if kind == "jit":
        return fastpg.envs.jit(reset, step, state_size=1, n_actions=2, horizon=30)
    return ring(30) if kind == "table" else fastpg.envs.MountainCar(30)


class OnePiece:
    """An executor that does its first piece of work, and never the rest."""

    used = False

    def submit(self, function, *arguments):
        future = Future()
        if not self.used:
            future.set_result(function(*arguments))
        self.used = True
        return future


def interrupt(done, total):
    raise KeyboardInterrupt


def stoppable_sweep(env, **options):
    return fastpg.sweep(env, [Reinforce(1e-3), Reinforce(1e-2)], runs=2, steps=1500, rng=0, workers=1, **options)


def write_sweeps(folder):
    runs = [1, 1] if folder.name in ("0.1.0", "0.2.0") else [1, 2]  # 0.3.0 rejects duplicate run numbers
    sweeps = {
        "mixed": fastpg.sweep("MountainCar-v0", [NaturalGradient(), Reinforce(0.01)], runs=2, steps=900, every=300),
        "default": fastpg.sweep("CartPole-v1", runs=2, steps=3000, every=1000, rng=0),
        "failed": fastpg.sweep("CartPole-v1", Reinforce(1e308), runs=runs, episodes=5, snapshots=True, rng=0),
    }
    for name, sweep in sweeps.items():
        sweep.save(folder / f"sweep-{name}.npz")
    for name, env in {"id": "CartPole-v1", "instance": gymnasium.make("CartPole-v1", max_episode_steps=5)}.items():
        with contextlib.suppress(KeyboardInterrupt):
            stoppable_sweep(env, checkpoint=folder / f"checkpoint-{name}.npz", executor=OnePiece(), callback=interrupt)
    seen = {"mixed": [-0.5, 0.01], "default": [0.1, 0.2, 0.0, -0.1]}
    return {name: sweeps[name].policy(0, 1).probabilities(seen[name]) for name in seen}


def write(folder):
    expected, pickles = {}, {}

    def keep(name, agent):
        agent.save(folder / f"{name}.npz")
        pickles[name] = pickle.dumps(agent)
        expected[name] = agent.policy.theta.copy()

    for kind, name in AGENTS:
        begin(agent := Agent(POLICIES[kind](), ALGORITHMS[name], rng=0), kind)
        keep(f"{kind}-{name}", agent)
        expected[f"{kind}-{name} then"] = go_on(agent, kind)
    for kind, name in NATIVE:
        env = ring(mask=np.eye(5)[np.arange(50) % 3 + 2] == 0) if name == "adam" else ring()
        agent = fastpg.train("CartPole-v1" if kind == "pair" else env, ALGORITHMS[name], episodes=8, rng=0).agent
        keep(f"native-{kind}-{name}", agent)
        expected[f"native-{kind}-{name} then"] = go_on(agent, kind)
    for kind in PAUSED:
        keep(f"paused-{kind}", fastpg.train(paused_env(kind), ALGORITHMS["traces"], steps=50, rng=0).agent)
    for kind, name, shared in POPULATIONS:
        begin_all(population := Population(POLICIES[kind](), ALGORITHMS[name], 5, shared, rng=0), kind)
        pickles[f"population-{kind}-{name}"] = pickle.dumps(population)
        expected[f"population-{kind}-{name}"] = population.theta.copy()
        expected[f"population-{kind}-{name} then"] = go_on_all(population, kind)
    policy = LinearSoftmax(features.Tiles([0, 0], [1, 1], tilings=6, side=3), 2)
    policy.theta[:, 1] = np.arange(len(policy.theta)) % 7 / 7
    policy.save(folder / "tiles.npz")
    pickles["tiles"], expected["tiles"] = pickle.dumps(policy), policy.probabilities(GRID)
    expected |= write_sweeps(folder)
    (folder / "pickles.pickle").write_bytes(pickle.dumps(pickles))
    (folder / "expected.json").write_text(json.dumps({name: value.tolist() for name, value in expected.items()}) + "\n")


if __name__ == "__main__":
    (release := Path(__file__).with_name(fastpg.__version__)).mkdir()
    write(release)
