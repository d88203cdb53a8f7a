"""Episode groups against the lanes, which recording selects. Both must give the same bits for any split of a budget."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import fastpg
from fastpg import BatchReinforce, Critic, RunningMean, TabularSoftmax, envs

STATE_COUNT = 7
BATCH_ALGORITHMS = st.builds(
    lambda estimator, **options: BatchReinforce(0.05, **estimator, **options),
    st.sampled_from([{}, {"weight": "trajectory"}, {"discount_gradient": True}]),
    batch=st.sampled_from([1, 2, 5, 16, 31, 32, 33, 70]),
    baseline=st.sampled_from([None, RunningMean(), Critic(0.1)]),
    entropy=st.sampled_from([0.0, 0.1]),
    optimizer=st.sampled_from(["sgd", "adam"]),
)


@st.composite
def draw_problem(draw):
    """Draw a noisy bandit, or a table that may have masks, aliased states, sparse rewards or no horizon."""
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    action_count = draw(st.sampled_from([2, 3, 6, 9]))
    variant = draw(st.sampled_from(["plain", "masked", "aliased", "sparse", "bandit"]))
    horizon = draw(st.sampled_from([1, 2, 9, 64, 65, None]))
    if variant == "bandit":
        return envs.Bandit(rng.normal(size=action_count), horizon=horizon or 1), TabularSoftmax(1, action_count)
    shape = STATE_COUNT, action_count, draw(st.sampled_from([1, 3] if horizon else [3]))
    rewards = rng.normal(size=shape) * (rng.random(shape) < (0.05 if variant == "sparse" else 1))
    terminal = rng.random(shape) < draw(st.sampled_from([0.05, 0.4]))
    # Without a horizon, each step terminates with a probability of at least 1/6, so each call finishes an episode.
    terminal[..., 0] |= horizon is None
    probabilities = (rng.dirichlet(np.ones(shape[2]), shape[:2]) + 1 / shape[2]) / 2
    options = {
        "masked": {"mask": np.eye(STATE_COUNT, action_count, k=1) == 0},
        "aliased": {"observation": np.arange(STATE_COUNT) % 3},
    }
    outcomes = probabilities, rng.integers(STATE_COUNT, size=shape), rewards, terminal
    env = envs.TabularMDP(*outcomes, rng.dirichlet(np.ones(STATE_COUNT)), horizon, **options.get(variant, {}))
    return env, TabularSoftmax(3 if variant == "aliased" else STATE_COUNT, action_count)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(draw_problem(), BATCH_ALGORITHMS, st.lists(st.integers(100, 1500), min_size=1, max_size=3))
def test_groups_match_lanes(problem, algorithm, budgets):
    env, policy = problem
    recorded = fastpg.train(env, algorithm, policy=policy.copy(), steps=sum(budgets), rng=0, record=True)
    agent = fastpg.Agent(policy, algorithm, rng=0)
    runs = [agent.train(env, steps=steps) for steps in budgets]
    assert_array_equal(np.concatenate([run.returns for run in runs]), recorded.returns)
    assert_array_equal(np.concatenate([run.lengths for run in runs]), recorded.lengths)
    assert_array_equal(policy.theta, recorded.policy.theta)
    assert_array_equal(agent.critic_weights, recorded.agent.critic_weights)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(draw_problem(), BATCH_ALGORITHMS)
def test_run_of_a_sweep_does_not_depend_on_its_group(problem, algorithm):
    env, policy = problem
    result = fastpg.sweep(env, algorithm, policy=policy, runs=5, episodes=150, workers=1, rng=0)
    assert_array_equal(result.replay(0, 3).policy.theta, result.theta[0][3])
