"""Test cases for each policy type that PPO supports, and random episodes for them."""

from typing import NamedTuple

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Tuple

from fastpg import Episode, LinearGaussian, LinearMixed, LinearSoftmax, StateActionSoftmax, TabularSoftmax
from fastpg._spaces import actions
from fastpg.features import MLP, Hinges, Raw, Tiles


def make_vector_sampler(width):
    """Return a sampler of `width` inputs with different means and scales. The first input is binary."""
    return lambda rng: np.r_[rng.integers(2), rng.normal(3, 1, width - 1) * np.geomspace(0.01, 100, width - 1)]


def draw_sparse_observation(rng):
    """Draw 300 inputs: three dense ones, a few binary ones, a few counts, and 100 that are always zero."""
    observation = np.zeros(300)
    observation[:3] = rng.normal(5, 2, 3)
    observation[rng.integers(3, 100, 4)] = 1
    observation[rng.integers(100, 200, 2)] = rng.integers(1, 9, 2)
    return observation


def draw_outliers(rng):
    """Draw four heavy-tailed inputs. The second is always 0, and the last is offset by 1e6 with probability 0.02."""
    return rng.standard_t(2, 4) * [1, 0, 1e-3, 1] + [0, 0, 1e4, 1e6 * (rng.random() < 0.02)]


def draw_candidates(rng):
    return rng.normal(2, 3, (rng.integers(1, 8), 3))


def make_bounded_gaussian():
    policy = LinearGaussian(MLP(4, (20, 7), rng=1), 2)
    policy.action_mapper.adopt_space(
        actions.from_gymnasium(Box(np.array([-2.0, -np.inf]), np.array([2.0, np.inf]), dtype=float))
    )
    policy.theta[-2:] = [[1.2, -1.3], [-1.5, -1]]  # the first mean starts outside its bounds
    return policy


def make_mixed(features):
    parts = Box(-2, 2, ()), Discrete(3), Box(-np.inf, np.inf, (2,)), MultiDiscrete([2, 4])
    policy = LinearMixed(features, Tuple(parts))
    policy.log_std = [-1.5, -4, 0]  # the second is small enough to scale the steps of its mean
    return policy


class Case(NamedTuple):
    make_policy: object
    draw_observation: object
    is_masked: bool = False
    is_timed: bool = False
    can_terminate: bool = True
    get_extra_reward: object = lambda observation, rng: 0


CASES = {
    "softmax": Case(lambda: LinearSoftmax(MLP(5, (16, 16), rng=0), 3), make_vector_sampler(5)),
    "one layer": Case(lambda: LinearSoftmax(MLP(2, (9,), rng=0), 2), make_vector_sampler(2), is_timed=True),
    "three layers": Case(
        lambda: LinearSoftmax(MLP(19, (33, 5, 18), rng=0), 18), make_vector_sampler(19), is_masked=True
    ),
    "factored": Case(lambda: LinearSoftmax(MLP(3, (12, 12), rng=0), (3, 2, 4)), make_vector_sampler(3), is_masked=True),
    "gaussian": Case(make_bounded_gaussian, make_vector_sampler(4)),
    "continuing": Case(make_bounded_gaussian, make_vector_sampler(4), is_timed=True, can_terminate=False),
    "mixed": Case(lambda: make_mixed(MLP(4, (20, 7), rng=1)), make_vector_sampler(4), is_masked=True),
    "linear mixed": Case(lambda: make_mixed(Raw(3, bias=True)), make_vector_sampler(3)),
    "mostly zeros": Case(
        lambda: LinearSoftmax(MLP(300, (16, 8), rng=0), 3), draw_sparse_observation, can_terminate=False
    ),
    "candidates": Case(lambda: StateActionSoftmax(MLP(3, (10, 6), rng=0)), draw_candidates, is_masked=True),
    "linear candidates": Case(lambda: StateActionSoftmax(3), draw_candidates),
    "outliers": Case(lambda: LinearSoftmax(MLP(4, (16, 8), rng=0), 3), draw_outliers),
    "diverging": Case(
        lambda: LinearGaussian(MLP(4, (16, 8), rng=0), 2), draw_outliers, get_extra_reward=lambda x, rng: -(x[0] ** 4)
    ),
    "rare reward": Case(
        lambda: LinearSoftmax(MLP(2, (9,), rng=0), 2),
        make_vector_sampler(2),
        get_extra_reward=lambda x, rng: 300 * (rng.random() < 0.004) - 5,
    ),
    "table": Case(lambda: TabularSoftmax(60, 3), lambda rng: int(rng.integers(40)), is_masked=True),
    "raw": Case(lambda: LinearGaussian(Raw(3, bias=True), 2), make_vector_sampler(3)),
    "tiles": Case(lambda: LinearSoftmax(Tiles([0, 0], [1, 1], 4, 6), 3), lambda rng: rng.random(2)),
    "hinges": Case(lambda: LinearSoftmax(Hinges(2, 144), 2), lambda rng: rng.normal(size=2)),
}


def draw_mask(policy, observation, rng):
    """Draw a mask that allows at least one action in each group."""
    groups = [len(observation)] if isinstance(policy, StateActionSoftmax) else np.ravel(policy.n_actions)
    return np.concatenate([(rng.random(size) < 0.6) | (np.arange(size) == rng.integers(size)) for size in groups])


def draw_action(policy, observation, mask, rng):
    if isinstance(policy, LinearGaussian):
        return rng.normal(policy.mean(observation), np.exp(policy.log_std))
    action = policy.act(observation, mask, rng=rng)
    if isinstance(policy, LinearMixed):
        means = rng.normal(policy.mean(observation), np.exp(policy.log_std))
        return np.r_[means[0], action[1], means[1:], action[3]]
    return action


def draw_episodes(case, policy, step_count, rng):
    """Draw episodes totaling `step_count` steps, with actions from `policy` and action-dependent rewards."""
    episodes = []
    for length in np.diff([0, *np.sort(rng.choice(np.arange(1, step_count), 6, replace=False)), step_count]):
        observations = [case.draw_observation(rng) for _ in range(length + 1)]
        masks = [draw_mask(policy, observation, rng) if case.is_masked else None for observation in observations]
        sampled_actions = [draw_action(policy, *pair, rng) for pair in zip(observations[:-1], masks, strict=False)]
        is_truncated = not case.can_terminate or rng.random() < 0.5
        episode = Episode(
            observations[:-1],
            np.array(sampled_actions),
            [
                np.ravel(action)[0] + rng.normal(2) + case.get_extra_reward(observation, rng)
                for observation, action in zip(observations, sampled_actions, strict=False)
            ],
            masks[:-1] if case.is_masked else None,
            rng.exponential(0.3, length) if case.is_timed else None,
            observations[-1] if is_truncated else None,
            masks[-1] if is_truncated else None,
        )
        episodes.append(episode)
    return episodes
