"""`Dict` and `Tuple` action spaces, and the policy for those that mix discrete and continuous parts."""

import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import fastpg
from fastpg import PPO, Agent, LinearGaussian, LinearMixed, LinearSoftmax, envs

# The parts alternate, so that the order of the space differs from that of θ's columns.
NESTED_SPACE = spaces.Dict(
    [
        ("power", spaces.Box(-2, 6, (2,))),
        ("mode", spaces.Discrete(3, start=-1)),
        ("lots", spaces.Tuple([spaces.Box(0, 9, (), np.int32), spaces.MultiBinary(2)])),
        ("price", spaces.Box(-np.inf, np.inf, (3,), np.float64)),
        ("routes", spaces.MultiDiscrete([2, 4])),
    ]
)
GROUP_SIZES = 3, 2, 2, 2, 4
DISCRETE_INDICES = [2, 4, 5, 9, 10]
CONTINUOUS_INDICES = [0, 1, 3, 6, 7, 8]
LOGIT_COUNT = sum(GROUP_SIZES)
DISPATCH_SPACE = spaces.Dict([("amount", spaces.Box(0, 10, (1,))), ("mode", spaces.Discrete(3))])


def create_nested_policy():
    return LinearMixed(4, NESTED_SPACE, np.random.default_rng(0).normal(0, 0.5, (5, LOGIT_COUNT + 6)))


# One step with a random x in [0, 1]. Mode 2 is optimal, but is masked if x < 0.5; mode 1 is next. The best amount is
# 2 + 6x. The optimum is therefore the mean of 1 and 2.
DISPATCH_OPTIMUM = 1.5


def reset(state, rng):
    state[0] = rng.random()


def step(state, action, rng):
    if action[1] == 2 and state[0] < 0.5:
        raise ValueError("masked mode")
    return action[1] - ((action[0] - 2 - 6 * state[0]) / 2) ** 2, True


def get_mask(state):
    return True, True, state[0] >= 0.5


@pytest.fixture(scope="module")
def model():
    return envs.jit(reset, step, state_size=1, action_space=DISPATCH_SPACE, mask=get_mask, horizon=1)


@pytest.fixture(scope="module")
def trained_policy(model):
    return fastpg.train(model, steps=30_000, rng=0).policy


class Dispatch(gymnasium.Env):
    """The same problem, with a mask in the form that `spaces.Dict.sample` takes."""

    observation_space = spaces.Box(0, 1, (1,), np.float64)
    action_space = DISPATCH_SPACE

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.random(1)
        return self.state, self.get_info()

    def step(self, action):
        assert self.action_space.contains(action)
        reward, _ = step(self.state, [float(action["amount"][0]), action["mode"]], None)
        return self.state, reward, True, False, self.get_info()

    def get_info(self):
        return {"action_mask": {"amount": None, "mode": np.array(get_mask(self.state), np.int8)}}


def simulate(agent, rng):
    state = rng.random(1)
    action = agent.act(state, mask={"mode": get_mask(state)})
    agent.reward(step(state, [float(action["amount"][0]), action["mode"]], None)[0])


def act_optimally(observation):
    return {"amount": 2 + 6 * observation[0], "mode": 2 if observation[0] >= 0.5 else 1}


def act_optimally_with_flat_action(observation):
    return 2 + 6 * observation[0], 2 if observation[0] >= 0.5 else 1


def test_distribution_is_the_product_of_a_softmax_and_a_gaussian():
    policy = create_nested_policy()
    softmax = LinearSoftmax(4, GROUP_SIZES, policy.theta[:-1, :LOGIT_COUNT])
    gaussian = LinearGaussian(4, 6, policy.theta[:, LOGIT_COUNT:])
    rng = np.random.default_rng(1)
    observations = rng.normal(size=(37, 4))
    masks = np.ones((37, LOGIT_COUNT), bool)
    masks[::2, [1, 12]] = False
    choices = softmax.act(observations, masks, rng=rng)
    amounts = gaussian.act(observations, rng=rng)
    samples = np.empty((37, 11))
    samples[:, DISCRETE_INDICES] = choices
    samples[:, CONTINUOUS_INDICES] = amounts

    assert_allclose(policy.probabilities(observations, masks), softmax.probabilities(observations, masks))
    assert_allclose(policy.mean(observations), gaussian.mean(observations))
    assert_array_equal(policy.log_std, gaussian.log_std)
    expected = softmax.log_probability(observations, choices, masks) + gaussian.log_probability(observations, amounts)
    assert_allclose(policy.log_probability(observations, samples, masks), expected)
    assert_allclose(policy.log_probability(observations[0], samples[0], masks[0]), expected[0])
    softmax_scores = np.pad(softmax.score(observations, choices, masks), [(0, 0), (0, 1), (0, 0)])
    scores = np.concatenate([softmax_scores, gaussian.score(observations, amounts)], axis=2)
    assert_allclose(policy.score(observations, samples, masks), scores, atol=1e-12)
    assert_allclose(policy.gradient(observations, samples, np.arange(37), masks), np.tensordot(range(37), scores, 1))


def test_samples_follow_the_distribution():
    policy = create_nested_policy()
    observation = np.array([0.3, -0.2, 0.1, 0.4])
    actions = policy.act(np.tile(observation, (20_000, 1)), rng=0)
    counts = np.bincount(actions["mode"] + 1)
    assert stats.chisquare(counts, 20_000 * policy.probabilities(observation)[:3]).pvalue > 1e-3
    z = (actions["price"] - policy.mean(observation)[3:]) / np.exp(policy.log_std[3:])
    assert stats.kstest(z.ravel(), stats.norm.cdf).pvalue > 1e-3
    correlations = np.corrcoef(np.c_[z, actions["mode"], actions["routes"]].T)
    assert abs(correlations - np.eye(6)).max() < 4 / np.sqrt(20_000)


def test_actions_are_members_of_the_space():
    policy = create_nested_policy()
    rng = np.random.default_rng(2)
    observations = rng.normal(0, 3, (50, 4))
    assert all(NESTED_SPACE.contains(policy.act(observation, rng=rng)) for observation in observations)
    assert gymnasium.vector.utils.batch_space(NESTED_SPACE, 50).contains(policy.act(observations, rng=rng))
    greedy = policy.act(observations, greedy=True)
    means = policy.mean(observations)
    assert_allclose(greedy["power"], (2 + 4 * means[:, :2]).clip(-2, 6), atol=1e-6)
    assert_array_equal(greedy["lots"][0], np.rint(4.5 + 4.5 * means[:, 2]).clip(0, 9))
    assert_array_equal(greedy["mode"], policy.probabilities(observations)[:, :3].argmax(axis=1) - 1)


def test_forms_of_a_mask_are_equivalent():
    policy = create_nested_policy()
    flat = [0, 1, 1, 1, 1, 1, 0, 1, 1, 1, 0, 0, 1]
    expected = policy.probabilities(np.ones(4), flat)
    assert_array_equal(expected > 0, flat)
    by_part = {"mode": [0, 1, 1], "lots": (None, [[1, 1], [1, 0]]), "routes": ([1, 1], [1, 0, 0, 1])}
    by_group = [0, 1, 1], [1, 1], [1, 0], [1, 1], [1, 0, 0, 1]
    for mask in by_part, by_part | {"power": None}, by_group:
        assert_array_equal(policy.probabilities(np.ones(4), mask), expected)
        assert_array_equal(policy.probabilities(np.ones((2, 4)), mask), [expected] * 2)
        assert_array_equal(policy.probabilities(np.ones((2, 4)), [mask] * 2), [expected] * 2)
    modes = policy.act(np.ones((2, 4)), {"mode": [[1, 0, 0], [0, 0, 1]]})["mode"]
    assert modes.tolist() == [-1, 1]


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ({"mod": [1, 1, 1]}, "got 'mod'"),
        ({"mode": [1, 1]}, r"mask\['mode'\] must have shape \(3,\)"),
        ({"amount": [1]}, "continuous actions cannot be masked"),
        ({"mode": [0, 0, 0]}, "at least one action"),
        ([1, 1, 1, 1], r"must have shape \(3,\)"),
    ],
)
def test_invalid_mask_is_rejected(mask, message):
    for actor in LinearMixed(1, DISPATCH_SPACE), Agent(LinearMixed(1, DISPATCH_SPACE), PPO()):
        with pytest.raises(ValueError, match=message):
            actor.act([0.0], mask)


def test_default_learner_reaches_the_optimum_of_a_model(model, trained_policy):
    assert isinstance(trained_policy, LinearMixed)
    assert fastpg.evaluate(model, trained_policy, episodes=10_000, rng=0).returns.mean() > 0.97 * DISPATCH_OPTIMUM


@pytest.mark.parametrize(
    "create_env",
    [
        lambda: Dispatch,
        Dispatch,
        lambda: gymnasium.vector.SyncVectorEnv([Dispatch] * 4),
        lambda: gymnasium.vector.SyncVectorEnv([Dispatch] * 4, autoreset_mode="SameStep"),
        lambda: envs.Simulation(simulate, Dispatch.observation_space, DISPATCH_SPACE),
    ],
    ids=["factory", "instance", "vector", "same-step vector", "simulation"],
)
def test_default_learner_trains_python_environments(create_env, model):
    policy = fastpg.train(create_env(), steps=4000, masks=True, rng=0).policy
    returns = fastpg.evaluate(model, policy, episodes=2000, greedy=True, rng=0).returns
    assert returns.mean() > 0.9 * DISPATCH_OPTIMUM


def test_embedded_agent_learns_and_resumes_from_a_file(model, tmp_path):
    def run_episodes(agent, episode_count):
        rng = np.random.default_rng(episode_count)
        for _ in range(episode_count):
            simulate(agent, rng)
            agent.end()

    agent = Agent(LinearMixed(fastpg.features.MLP(1, rng=0), DISPATCH_SPACE), PPO(budget=4000), rng=0)
    run_episodes(agent, 1001)
    agent.act([0.7], [1, 0, 1])
    decision = agent.decide([0.2], [1, 1, 0])
    agent.save(tmp_path / "agent.npz")
    copies = fastpg.load(tmp_path / "agent.npz"), pickle.loads(pickle.dumps(agent))
    for learner in agent, *copies:
        learner.resolve(decision.id, 1.0)
        learner.end()
        run_episodes(learner, 3000)
    assert all(np.array_equal(copy.policy.theta, agent.policy.theta) for copy in copies)
    assert fastpg.evaluate(model, agent.policy, episodes=2000, greedy=True, rng=0).returns.mean() > 1.35


def test_sweep_reproduces_its_runs_from_a_file(model, tmp_path):
    result = fastpg.sweep(model, {"ppo": PPO()}, runs=2, steps=3000, rng=0)
    result.save(tmp_path / "sweep.npz")
    loaded = fastpg.load(tmp_path / "sweep.npz")
    assert_array_equal(loaded.theta, result.theta)
    assert result.theta[0][0].any()


def test_policy_keeps_its_space_in_a_file(tmp_path):
    policy = create_nested_policy()
    policy.save(tmp_path / "policy.npz")
    for copy in fastpg.load(tmp_path / "policy.npz"), pickle.loads(pickle.dumps(policy)), policy.copy():
        assert list(copy.action_space) == list(NESTED_SPACE)
        assert copy.action_space == NESTED_SPACE
        assert repr(copy.act(np.ones(4), rng=0)) == repr(policy.act(np.ones(4), rng=0))


@pytest.mark.parametrize("heuristic", [act_optimally, act_optimally_with_flat_action])
def test_heuristic_returns_a_dict_or_a_flat_action(model, heuristic):
    for env in model, Dispatch():
        run = fastpg.evaluate(env, heuristic, episodes=200, record=True, rng=0)
        expected = [2 if episode.observations[0, 0] >= 0.5 else 1 for episode in run.episodes]
        assert_allclose(run.returns, expected, atol=1e-9)
        assert [episode.actions[0, 1] for episode in run.episodes] == expected


@pytest.mark.parametrize(
    "heuristic", [lambda observation: (1, (0.5, 2.0)), lambda observation: (1, np.array([0.5, 2]))]
)
def test_heuristic_returns_a_nested_tuple(heuristic):
    space = spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 3, (2,))])
    env = envs.jit(reset, lambda state, action, rng: (action.sum(), True), state_size=1, action_space=space)
    assert fastpg.evaluate(env, heuristic, episodes=1).returns[0] == 3.5


def test_masked_choice_of_a_heuristic_is_rejected(model):
    for env in model, Dispatch():
        with pytest.raises(ValueError, match="masked"):
            fastpg.evaluate(env, lambda observation: (1.0, 2.0), episodes=50, masks=True, rng=0)


def test_clone_imitates_both_parts(model):
    clone = fastpg.clone_behavior(model, act_optimally, steps=1000, rng=0)
    assert fastpg.evaluate(model, clone, episodes=2000, greedy=True, rng=0).returns.mean() > 0.95 * DISPATCH_OPTIMUM


def test_model_as_gymnasium_takes_a_dict(model):
    env = model.to_gymnasium()
    observation, info = env.reset(seed=0)
    assert env.action_space == DISPATCH_SPACE
    assert info["action_mask"].tolist() == list(get_mask(observation))
    assert env.step(act_optimally(observation))[1] == pytest.approx(1 + (observation[0] >= 0.5))


@pytest.mark.parametrize(
    "algorithm",
    [
        fastpg.Reinforce(0.1),
        fastpg.BatchReinforce(0.1),
        fastpg.ActorCritic(0.1, fastpg.Critic(0.1)),
        fastpg.NaturalGradient(),
        fastpg.TrustRegion(),
        fastpg.ParameterSearch(),
    ],
    ids=lambda algorithm: type(algorithm).__name__,
)
def test_other_algorithms_reject_mixed_actions(model, algorithm):
    message = f"{type(algorithm).__name__} cannot train .* use PPO"
    with pytest.raises(ValueError, match=message):
        fastpg.train(model, algorithm, steps=10)
    with pytest.raises(ValueError, match=message):
        fastpg.sweep(model, algorithm, runs=2, steps=10)
    with pytest.raises(ValueError, match=message):
        Agent(LinearMixed(1, DISPATCH_SPACE), algorithm)


def test_parts_in_another_order_are_rejected(trained_policy):
    space = spaces.Dict(list(reversed(DISPATCH_SPACE.spaces.items())))
    with pytest.raises(ValueError, match="another order"):
        fastpg.evaluate(envs.jit(reset, step, state_size=1, action_space=space), trained_policy, episodes=1)


def reward_sum(state, action, rng):
    return action[0] - abs(action[1] - 2), True


@pytest.mark.parametrize(
    ("parts", "policy_type"),
    [
        ((spaces.Discrete(2), spaces.Discrete(4)), LinearSoftmax),
        ((spaces.Box(0, 1, ()), spaces.Box(0, 3, (), np.int64)), LinearGaussian),
    ],
)
def test_space_with_one_kind_of_part_suits_every_algorithm(parts, policy_type):
    space = spaces.Tuple(parts)
    env = envs.jit(lambda state, rng: state.fill(1), reward_sum, state_size=1, action_space=space)
    policy = fastpg.train(env, fastpg.Reinforce(0.01, baseline=fastpg.RunningMean()), episodes=3000, rng=0).policy
    assert type(policy) is policy_type
    action = policy.act([1.0], greedy=True)
    assert space.contains(action)
    assert action == (1, 2)
