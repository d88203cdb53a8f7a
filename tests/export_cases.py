"""Random policies, spaces and masks for the tests of the exports."""

import numpy as np
from gymnasium import spaces

from fastpg import LinearGaussian, LinearMixed, LinearSoftmax, StateActionSoftmax, TabularSoftmax, envs, policy_for
from fastpg._spaces import actions
from fastpg._spaces.observations import from_gymnasium
from fastpg.features import MLP, Fourier, Hinges, Polynomial, RadialBasis, Raw, Stack, Tiles


def flatten_values(value):
    """Flatten an observation or an action."""
    if isinstance(value, dict | tuple):
        return np.hstack([*map(flatten_values, value.values() if isinstance(value, dict) else value)])
    return np.ravel(value)


def has_float32(action):
    if isinstance(action, dict | tuple):
        return any(map(has_float32, action.values() if isinstance(action, dict) else action))
    return np.asarray(action).dtype == np.float32


def call_random_factory(rng, *factories):
    return factories[rng.integers(len(factories))]()


def sample_discrete_space(rng):
    return call_random_factory(
        rng,
        lambda: spaces.Discrete(rng.integers(1, 6), start=rng.integers(-3, 3)),
        lambda: spaces.MultiDiscrete(rng.integers(1, 4, (2, 1)), start=rng.integers(-2, 2, (2, 1))),
        lambda: spaces.MultiBinary(int(rng.integers(1, 4))),
    )


def sample_nested_space(rng, sample_leaf):
    return call_random_factory(
        rng,
        lambda: sample_leaf(rng),
        lambda: spaces.Tuple([sample_leaf(rng), sample_leaf(rng)]),
        lambda: spaces.Dict({"b": sample_leaf(rng), "a": spaces.Tuple([sample_leaf(rng)])}),
    )


def sample_leaf_space(rng):
    shape = [(), (1,), (3,), (2, 2)][rng.integers(4)]
    return sample_discrete_space(rng) if rng.random() < 0.3 else spaces.Box(-3, 3, shape, np.float64)


def sample_feature_map(rng, input_count):
    low, high, scale = -rng.uniform(1, 4, input_count), rng.uniform(1, 4, input_count), rng.uniform(0.2, 2, input_count)
    grid_factories = [
        lambda: Tiles(low, high, int(rng.integers(1, 10)), int(rng.integers(1, 4))),
        lambda: Tiles(low, high, 3, 2, displacement=rng.integers(0, 5, input_count)),
        lambda: Fourier(low, high, int(rng.integers(0, 4))),
    ]
    return call_random_factory(
        rng,
        *grid_factories * (input_count <= 4),
        lambda: Raw(input_count),
        lambda: Raw(input_count, True, center=low, scale=scale),
        lambda: RadialBasis(rng.normal(size=(5, input_count)), scale + 1),
        lambda: Polynomial(input_count, int(rng.integers(0, 4))),
        lambda: Hinges(input_count, 32, center=low, scale=scale),
        lambda: MLP(input_count, rng.integers(1, 20, rng.integers(1, 4)).tolist(), rng=rng),
        lambda: Stack(sample_feature_map(rng, input_count), sample_feature_map(rng, input_count)),
    )


def sample_box_action_space(rng):
    return call_random_factory(
        rng,
        lambda: spaces.Box(-1, 3, (int(rng.integers(1, 6)),)),
        lambda: spaces.Box(np.array([[0, -np.inf]]), np.array([[np.inf, np.inf]]), dtype=np.float64),
        lambda: spaces.Box(2, 20, (3,), np.int64),
    )


def sample_composite_action_space(rng, *sample_functions):
    """Return a Dict or Tuple, which may be nested, with at least one part from each function in a random order."""
    parts = [sample_part(rng) for sample_part in sample_functions for _ in range(rng.integers(1, 3))]
    parts = [parts[i] for i in rng.permutation(len(parts))]
    if len(parts) > 2 and rng.random() < 0.5:
        parts[:2] = [spaces.Tuple(parts[:2])]
    return spaces.Tuple(parts) if rng.random() < 0.5 else spaces.Dict(list(zip("z*?a", parts, strict=False)))


def sample_policy(rng):
    variant = rng.integers(8)
    observation_space = sample_nested_space(rng, sample_discrete_space if variant == 0 else sample_leaf_space)
    sample_action_space = sample_box_action_space if variant >= 4 else sample_discrete_space
    if variant >= 6:
        gymnasium_action_space = sample_composite_action_space(rng, sample_box_action_space, sample_discrete_space)
    elif rng.random() < 0.25:
        gymnasium_action_space = sample_composite_action_space(rng, sample_action_space)
    else:
        gymnasium_action_space = sample_action_space(rng)
    if variant == 1:
        gymnasium_action_space = spaces.Discrete(rng.integers(1, 7), start=2)
        observation_space = spaces.Box(-3, 3, (int(gymnasium_action_space.n), int(rng.integers(1, 6))))
    space, action_space = from_gymnasium(observation_space), actions.from_gymnasium(gymnasium_action_space)
    groups = action_space.group_sizes if action_space.kind == "multi-discrete" else action_space.output_count
    if variant == 0:
        policy = TabularSoftmax(space.n_states, groups)
    elif variant == 1:
        policy = StateActionSoftmax(MLP(space.shape[1], (9, 5), rng=rng) if rng.random() < 0.5 else space.shape[1])
    elif variant >= 6:
        policy = LinearMixed(sample_feature_map(rng, space.vector_size), gymnasium_action_space)
    else:
        policy = (LinearGaussian if variant >= 4 else LinearSoftmax)(sample_feature_map(rng, space.vector_size), groups)
    policy.adopt_env_spaces(space, action_space)
    policy.theta = rng.normal(0, rng.choice([0.05, 0.5]), policy.theta.shape)
    return policy, observation_space, action_space


def create_policy_with_nested_mask():
    """Return a mixed policy whose observation masks two of its three choices, in another order than the action's."""
    choice = spaces.Discrete(2)
    action_space = spaces.Dict([("a", choice), ("b", spaces.Box(0, 4)), ("c", choice), ("d", spaces.Discrete(3))])
    mask_space = spaces.Dict([("d", spaces.MultiBinary(3)), ("a", spaces.MultiBinary(2))])
    policy = policy_for(spaces.Dict([("x", spaces.Box(0, 1)), ("action_mask", mask_space)]), action_space)
    policy.theta = 0
    return policy


def sample_mask(rng, group_sizes):
    return np.hstack([rng.permutation(size) < rng.integers(1, size + 1) for size in group_sizes])


def make_masked_mdp(observation):
    mask = [[1, 0, 1], [0, 1, 0], [1, 1, 0], [0, 0, 1]]
    transitions = np.full((4, 3, 4), 0.25)
    return envs.TabularMDP.from_dense(
        transitions, np.zeros((4, 3)), start=[0.25] * 4, horizon=3, mask=mask, observation=observation
    )
