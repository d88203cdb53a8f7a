"""Results and environments that users pickled with a release, which wrote `results.pickle` by running this file."""

import pickle
from pathlib import Path

import fastpg
from fastpg import ActorCritic, Critic, Reinforce, envs

ENVS = {
    "cartpole": lambda: envs.CartPole(9),
    "acrobot": lambda: envs.Acrobot(9),
    "bandit": lambda: envs.Bandit([0.0, 1.0], 0.5),
    "grid": lambda: envs.GridWorld("S.X\n..T", horizon=9),
    "corridor": lambda: envs.ShortCorridor(9),
}


def plain(sweep):
    return {"theta": sweep.theta.tolist(), "returns": sweep.returns.tolist(), "steps": sweep.steps}


if __name__ == "__main__":
    sweep = fastpg.sweep("FrozenLake-v1", [Reinforce(0.1), Reinforce(0.2)], runs=3, episodes=200, every=50, rng=0)
    default = fastpg.sweep("CartPole-v1", runs=2, steps=3000, every=1000, rng=0)
    run = fastpg.train("CartPole-v1", ActorCritic(0.01, Critic(0.01)), steps=200, record=True, rng=0)
    things = {name: make() for name, make in ENVS.items()}
    things |= {"sweep": sweep, "default": default, "summary": sweep.summary(), "run": run}
    expected = {"sweep": plain(sweep), "default": default.policy(0, 1).probabilities([0.1, 0.2, 0, -0.1]).tolist()}
    expected |= {"summary": sweep.summary().mean.tolist(), "run": [run.returns.tolist(), run.policy.theta.tolist()]}
    pickles = {name: pickle.dumps(thing) for name, thing in things.items()}
    (Path(__file__).with_name(fastpg.__version__) / "results.pickle").write_bytes(pickle.dumps((pickles, expected)))
