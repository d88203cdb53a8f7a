"""Wrote the files in format_1/, which stand for those that users hold. Never rewrite them to make a test pass."""

import json
from pathlib import Path

import fastpg
from fastpg import ActorCritic, BatchReinforce, Critic, Decay, NaturalGradient, Reinforce, RunningMean

ALGORITHMS = {
    "reinforce": Reinforce(Decay(1e-3, 0.5, 10), baseline=RunningMean()),
    "batch": BatchReinforce(0.01, batch=5, optimizer="adam", baseline=Critic(0.01)),
    "actor_critic": ActorCritic(0.01, Critic(0.01), trace=0.8),
    "natural": NaturalGradient(gamma=0.99, lam=0.9, budget=10_000),
}


def finish_episode(agent):
    """Moves θ by way of what the file keeps beside it: the episode in flight, the batch, traces and moments."""
    agent.reward(2.0)
    agent.end()
    for _ in range(2):
        agent.learn(fastpg.Episode([[0.1, 0.2, 0.0, -0.1]] * 2, [0, 1], [1.0, 3.0]))
    return agent.policy.theta


def main():
    folder, expected = Path(__file__).with_name("format_1"), {}
    folder.mkdir()
    features = fastpg.features.Tiles([0], [1], tilings=2, side=2)
    policy = fastpg.LinearSoftmax(features, 2)
    policy.theta[:, 1] = range(features.n_features)
    policy.save(folder / "policy.npz")
    expected["policy"] = {"theta": policy.theta.tolist(), "at_0.7": policy.probabilities([0.7]).tolist()}
    for name, algorithm in ALGORITHMS.items():
        agent = fastpg.train("CartPole-v1", algorithm, episodes=67, rng=0).agent
        agent.act([0.0, 0.1, 0.0, -0.2])
        agent.save(folder / f"{name}.npz")
        expected[name] = {"theta": agent.policy.theta.tolist(), "then": finish_episode(agent).tolist()}
    sweep = fastpg.sweep(fastpg.envs.Bandit([0, 1]), [Reinforce(0.1), Reinforce(0.2)], runs=[3, 5], episodes=4, rng=7)
    sweep.save(folder / "sweep.npz")
    expected["sweep"] = {"theta": sweep.theta.tolist(), "returns": sweep.returns.tolist()}
    (folder / "contents.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()
