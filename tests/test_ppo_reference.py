"""Tests of the kernel's PPO against the NumPy reference, and of its gradients against finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from ppo_cases import CASES, draw_episodes

from fastpg import PPO, Agent, reference
from fastpg.policies import GaussianPolicy
from fastpg.reference.normalization import Normalization, compute_typical_magnitude
from fastpg.reference.ppo_loss import Minibatch

ROLLOUT_STEPS = 150  # so that a minibatch has a full chunk of 64 samples and a partial one
# Relative to a step, or to a tensor that starts at zero. SOAP divides the float32 rounding errors in a covariance's
# null space by its ε, which is a thousandth of the gradient.
TOLERANCES = {"adam": 1e-3, "soap": 2e-2}
parametrize_cases = pytest.mark.parametrize("name", CASES)


def pair_arrays(agent, learner):
    """Yield a name, the kernel's array and the reference's, for the parameters and then for the optimizers."""
    kernel = agent._learners.rollout_learner
    networks = [
        ("policy", kernel.policy_network, learner.actor, learner.normalization),
        ("critic", kernel.critic, learner.critic, learner.critic_normalization),
    ]
    for name, actual, expected, normalization in networks:
        theta = actual.theta.reshape(len(actual.theta), -1)
        yield f"{name} theta", theta[: len(expected.theta)], expected.theta
        if expected.log_std is not None:
            yield "log_std", theta[-1, -len(expected.log_std) :], expected.log_std
        for index, layer in enumerate(expected.layers):
            yield f"{name} weights {index}", actual.mlp.weights[index], layer[:-1]
            yield f"{name} biases {index}", actual.mlp.biases[index], layer[-1]
        if normalization:
            owner = kernel.policy_network.mlp if kernel.feature_shape is None else actual.mlp
            yield f"{name} center", owner.center, normalization.center
            yield f"{name} scale", owner.scale, normalization.scale
        for index, (arrays, expected_arrays) in enumerate(zip(actual.optimizers, expected.optimizers, strict=True)):
            assert arrays.keys() == expected_arrays.keys()
            yield from ((f"{name} optimizer {index} {key}", arrays[key], expected_arrays[key]) for key in arrays)


@parametrize_cases
@pytest.mark.parametrize("optimizer", ["soap", "adam"])
def test_each_update_matches_reference(name, optimizer):
    case = CASES[name]
    rng = np.random.default_rng(0)
    algorithm = PPO(budget=1000, rollout_steps=ROLLOUT_STEPS, epochs=2, minibatches=2, clip=0.02, optimizer=optimizer)
    agent = Agent(case.make_policy(), algorithm, rng=3)
    learner = reference.PPOLearner(case.make_policy(), algorithm, rng=3)
    initial_theta = learner.theta.copy()
    for update in range(4):  # the bases are refreshed in the first and the third
        episodes = draw_episodes(case, agent.policy, ROLLOUT_STEPS, rng)
        previous_theta = learner.theta.copy()
        for episode in episodes:
            agent.learn(episode)
        learner.update(episodes)
        change = np.linalg.norm(learner.theta - previous_theta)
        assert np.linalg.norm(agent.policy.theta - learner.theta) <= TOLERANCES[optimizer] * change
        for key, value in vars(learner.statistics).items():
            assert_allclose(
                agent._learners.rollout_learner.algorithm_state[key], value, rtol=1e-3, atol=1e-6, err_msg=key
            )
        for key, actual, expected in pair_arrays(agent, learner):
            tolerance = TOLERANCES[optimizer] * (1 if "optimizer" in key or "theta" in key or "bias" in key else 0.1)
            assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected) + 1e-7, (update, key)
            expected[...] = actual  # so that rounding errors do not accumulate from one update to the next
    assert (learner.theta != initial_theta).any()


@parametrize_cases
def test_reference_gradient_matches_finite_differences(name):
    case = CASES[name]
    rng = np.random.default_rng(1)
    policy = case.make_policy()
    learner = reference.PPOLearner(policy, PPO(budget=1000))
    _, _, samples = learner._encode_episodes(draw_episodes(case, policy, 24, rng))
    rows = np.vstack([sample.inputs for sample in samples])
    normalization = Normalization(np.zeros(1), abs(rows).max(axis=0) + 1e-3)
    samples = [sample._replace(inputs=normalization.apply(sample.inputs)) for sample in samples]
    for tensor in learner.actor.get_tensors():
        tensor += rng.normal(0, 0.1, tensor.shape)
    old_log_probabilities = [learner._compute_log_probability(sample) + rng.normal(0, 0.2) for sample in samples]
    actions = np.array([sample.action for sample in samples])
    minibatch = Minibatch(
        actions, np.array(old_log_probabilities), rng.normal(size=24), 0.2, 0.3, barrier_coefficient=0.1
    )

    _, gradients = learner.evaluate_objective(samples, minibatch)
    for tensor, gradient in zip(learner.actor.get_tensors(), gradients, strict=True):
        step = 1e-7 * rng.normal(size=tensor.shape)
        values = []
        for change in step, -2 * step:
            tensor += change
            values.append(learner.evaluate_objective(samples, minibatch)[0].value)
        tensor += step
        assert (values[0] - values[1]) / 2 == pytest.approx(np.sum(gradient * step), rel=1e-5, abs=1e-14)
        assert gradient.any()


@pytest.mark.parametrize(
    "name", [name for name in CASES if name not in ("outliers", "diverging")]
)  # these two cases have no weights
def test_kernel_gradient_matches_finite_differences_of_log_probability(name):
    """After one Adam step from ρ = 1, the first moment is (1 − β₁) times the gradient of the mean of A·ln π."""
    case = CASES[name]._replace(can_terminate=True, is_timed=False)
    rng = np.random.default_rng(2)
    policy = case.make_policy()
    policy.theta += rng.normal(0, 0.003, policy.theta.shape)
    if isinstance(policy, GaussianPolicy):
        policy.log_std = -1.8  # within its limits, so the step unit of the mean is 1
    algorithm = PPO(alpha=0, gamma=0, entropy=0, epochs=1, minibatches=1, rollout_steps=40, optimizer="adam")
    agent = Agent(policy, algorithm, rng=0)
    episodes = draw_episodes(case, policy, 40, rng)
    episodes[0] = type(episodes[0])(
        *(getattr(episodes[0], key) for key in ("observations", "actions", "rewards", "masks"))
    )
    for episode in episodes:
        agent.learn(episode)
    rewards = np.concatenate([episode.rewards for episode in episodes])
    advantages = (rewards - rewards.mean()) / rewards.std()  # since γ = 0 and the critic starts at 0
    kernel = agent._learners.rollout_learner

    def compute_objective():
        log_probabilities = [
            policy.log_probability(episode.observations, episode.actions, episode.masks) for episode in episodes
        ]
        value = np.mean(advantages * np.concatenate(log_probabilities))
        if name in ("gaussian", "continuing", "mixed", "linear mixed"):  # whose first mean is bounded
            means = np.vstack([policy.mean(episode.observations) for episode in episodes])[:, 0]
            value -= kernel.config.bound_penalty / 2 * np.mean((means - means.clip(-1, 1)) ** 2) / np.exp(2 * -1.8)
        return value

    mlp = policy.kernel_backend.get_mlp()
    gradient = kernel.policy_network.optimizers[0]["first_moment"] / (1 - kernel.config.first_moment_decay)
    parameters = mlp.weights[0] if mlp else policy.theta[: len(gradient)].reshape(gradient.shape)
    gradient = gradient[: len(parameters)]
    if not mlp and name != "table":  # the kernel's gradient is with respect to θ times the scale of its feature
        learner = reference.PPOLearner(policy, PPO(budget=1))
        rows = np.vstack([sample.inputs for sample in learner._encode_episodes(episodes)[2]])
        gradient = gradient * compute_typical_magnitude(rows, 1)[:, None]
    step = gradient / np.linalg.norm(gradient) * (3e-5 * np.linalg.norm(parameters) if mlp else 1e-6)
    values = []
    for change in step, -2 * step:
        parameters += change
        values.append(compute_objective())
    assert (values[0] - values[1]) / 2 == pytest.approx(np.sum(gradient * step), rel=0.02 if mlp else 1e-4)
