"""`FrameStackObservation` and `TimeAwareObservation` give the observations of Gymnasium's wrappers of those names."""

import copy
import ctypes
import pickle
import shutil
from functools import cache, partial

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence
from numpy.testing import assert_allclose, assert_array_equal
from test_export import compile_policies

import fastpg
from fastpg import PPO, ActorCritic, BatchReinforce, Critic, NaturalGradient, Reinforce, TrustRegion, envs
from fastpg._kernel import registry
from fastpg.envs import CartPole, FrameStackObservation, TimeAwareObservation

HORIZON = 9


def reset_walk(state, rng):
    state[0] = rng.integers(0, 3)


def step_walk(state, action, rng, parameters):
    state[0] = (state[0] + action + rng.integers(0, 2)) % 3
    if state[0] == parameters.invalid_position:
        raise ValueError("invalid position")
    return parameters.scale * state[0], rng.random() < 0.1, 0.5 + state[0]


def observe_vector(state):
    return state[0] + 1.0, -state[0] - 1.0


def observe_index(state):
    return int(state[0])


def mask_walk(state):
    return True, state[0] != 1


@cache
def compile_walk(is_discrete):
    """Return a model with masks, timed steps and scratch space, whose vector bounds exclude zero."""
    vector_options = {"observe": observe_vector, "observation_size": 2, "low": [1, -3], "high": [3, -1]}
    return envs.jit(
        reset_walk,
        step_walk,
        state_size=1,
        n_actions=2,
        horizon=HORIZON,
        mask=mask_walk,
        scratch=20 if is_discrete else 3,  # The kernel packs only a small state for a batch call.
        parameters={"scale": 1.0, "invalid_position": -1.0},
        **({"observe": observe_index, "n_states": 3} if is_discrete else vector_options),
    )


@cache
def create_pointer_model():
    """Return a `Compiled` model whose observation is its state."""
    double_pointer = ctypes.POINTER(ctypes.c_double)

    @ctypes.CFUNCTYPE(ctypes.c_int, double_pointer, ctypes.c_void_p, ctypes.c_void_p)
    def reset(state, parameters, rng):
        state[0] = 1
        return 1

    @ctypes.CFUNCTYPE(ctypes.c_int, double_pointer, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, double_pointer)
    def step(state, parameters, rng, action, reward):
        state[0] += 1 + action
        reward[0] = state[0]
        return 1

    return envs.Compiled(reset, step, state_size=1, n_actions=2, horizon=HORIZON)


def create_table(observation=None, has_mask=True):
    rng = np.random.default_rng(0)
    shape = 5, 2, 3
    return envs.TabularMDP(
        rng.dirichlet(np.ones(3), shape[:2]),
        rng.integers(0, 5, shape),
        rng.normal(size=shape),
        rng.random(shape) < 0.1,
        np.full(5, 0.2),
        horizon=HORIZON,
        observation=observation,
        mask=np.array([[True, True], [True, False]])[[0, 1, 0, 0, 1]] if has_mask else None,
    )


BASES = {
    "cartpole": lambda: CartPole(14),
    "pendulum": lambda: envs.Pendulum(HORIZON),
    "table": create_table,
    "unmasked_table": lambda: create_table(np.array([0, 1, 2, 1, 0]), has_mask=False),
    "vector_table": lambda: create_table(np.arange(25.0).reshape(5, 5)),
    "candidate_table": lambda: create_table(np.arange(30.0).reshape(5, 2, 3)),
    "vector_model": lambda: compile_walk(False),
    "discrete_model": lambda: compile_walk(True),
    "pointer_model": create_pointer_model,
}
# Each function takes the module of the wrappers, which is either `fastpg.envs` or `gymnasium.wrappers`.
WRAPPINGS = {
    "stack": lambda module, env: module.FrameStackObservation(env, 2),
    "one_frame": lambda module, env: module.FrameStackObservation(env, 1),
    "zero_padding": lambda module, env: module.FrameStackObservation(env, 3, padding_type="zero"),
    "time": lambda module, env: module.TimeAwareObservation(env),
    "normalized_time": lambda module, env: module.TimeAwareObservation(env, normalize_time=True),
    "dict_time": lambda module, env: module.TimeAwareObservation(env, flatten=False),
    "time_of_stack": lambda module, env: module.TimeAwareObservation(module.FrameStackObservation(env, 2)),
    "dict_of_stack": lambda module, env: module.TimeAwareObservation(module.FrameStackObservation(env, 2), False),
    "stack_of_time": lambda module, env: module.FrameStackObservation(module.TimeAwareObservation(env), 3),
    "stack_of_stack": lambda module, env: module.FrameStackObservation(
        module.FrameStackObservation(env, 2, padding_type="zero"), 2
    ),
}
ALGORITHMS = {
    "reinforce": Reinforce(1e-4),
    "batch": BatchReinforce(1e-4),
    "actor_critic": ActorCritic(1e-4, Critic(1e-4)),
    "natural": NaturalGradient(budget=3000),
    "ppo": PPO(budget=3000),
    "trust_region": TrustRegion(budget=3000),
}


class EpisodeReplay(gymnasium.Env):
    """An environment with the spaces of `env.to_gymnasium()`, which replays a list of observations."""

    def __init__(self, env, observations):
        self.observation_space = env.to_gymnasium().observation_space
        self.action_space = env.action_space
        self.observations = iter(observations)

    def reset(self, *, seed=None, options=None):
        return next(self.observations), {}

    def step(self, action):
        return next(self.observations), 0.0, False, False, {}


def list_observations(episode):
    return [*episode.observations, *([episode.final_observation] if episode.truncated else [])]


def assert_same_observation(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key, value in expected.items():
            assert_same_observation(actual[key], value)
    else:
        assert np.shape(actual) == np.shape(expected)
        assert_array_equal(actual, expected)


def assert_matches_gymnasium(base, wrap, episodes, base_episodes):
    """Compare `episodes` with Gymnasium's wrappers applied to `base_episodes`, which had the same actions."""
    assert len(episodes) == len(base_episodes) > 0
    for episode, base_episode in zip(episodes, base_episodes, strict=True):
        replay = EpisodeReplay(base, list_observations(base_episode))
        wrapped = wrap(gymnasium.wrappers, gymnasium.wrappers.TimeLimit(replay, base.horizon))
        for t, observation in enumerate(list_observations(episode)):
            assert_same_observation(observation, (wrapped.step(0) if t else wrapped.reset())[0])
        for name in ("rewards", "actions", "masks", "elapsed", "final_mask"):
            assert_array_equal(getattr(episode, name), getattr(base_episode, name))


def record_random_episodes(env, **options):
    policy = fastpg.train(env, Reinforce(0), episodes=1, rng=0).policy
    return fastpg.evaluate(env, policy, episodes=40, rng=1, record=True, **options).episodes


@pytest.mark.parametrize("wrapping", WRAPPINGS)
@pytest.mark.parametrize("base_name", BASES)
def test_kernel_observations_equal_gymnasium(base_name, wrapping):
    base = BASES[base_name]()
    wrap = WRAPPINGS[wrapping]
    env = wrap(envs, base)
    is_continuous = base_name == "pendulum"

    def select_action(observation, rng):
        return np.full(1, rng.random()) if is_continuous else 0

    # A partial function runs in the interpreter, which saves the time of compiling it.
    episodes, base_episodes = (
        fastpg.evaluate(item, partial(select_action), episodes=35, rng=1, record=True).episodes for item in (env, base)
    )
    assert_matches_gymnasium(base, wrap, episodes, base_episodes)
    expected_space = wrap(gymnasium.wrappers, gymnasium.wrappers.TimeLimit(base.to_gymnasium(), base.horizon))
    assert env.observation_space == expected_space.observation_space
    policy = fastpg.train(env, Reinforce(0), episodes=1, rng=0).policy
    expected_policy = fastpg.train(env.to_gymnasium(), Reinforce(0), episodes=1, rng=0).policy
    assert policy.observation_encoder.space == expected_policy.observation_encoder.space


@pytest.mark.parametrize(("base_name", "padding"), [("cartpole", np.array([1.0, -1, 0, 2])), ("table", 3)])
def test_custom_padding_equals_gymnasium(base_name, padding):
    def wrap(module, env):
        return module.FrameStackObservation(env, 3, padding_type=padding)

    base = BASES[base_name]()
    assert_matches_gymnasium(base, wrap, record_random_episodes(wrap(envs, base)), record_random_episodes(base))
    assert_array_equal(wrap(envs, base).to_gymnasium().reset(seed=0)[0][0], padding)


@pytest.mark.parametrize("horizon", [4, 30])
def test_horizon_override_keeps_time_scale(horizon):
    base = envs.MountainCar(HORIZON)
    env = TimeAwareObservation(base, normalize_time=True)
    episode = record_random_episodes(env, horizon=horizon)[0]
    assert_allclose(np.array(list_observations(episode))[:, -1], np.arange(horizon + 1) / HORIZON, rtol=1e-7)


@pytest.mark.parametrize("horizon", [None, 4, 30])
@pytest.mark.parametrize("algorithm_name", ["reinforce", "actor_critic", "ppo"])
def test_horizon_is_terminal_only_in_training_with_time(algorithm_name, horizon):
    base = envs.MountainCar(HORIZON)
    options = {"episodes": 40, "horizon": horizon, "record": True, "rng": 0}
    for env, has_time in [(FrameStackObservation(TimeAwareObservation(base), 2), True), (base, False)]:
        run = fastpg.train(FrameStackObservation(env, 1), ALGORITHMS[algorithm_name], **options)
        complete_episodes = [episode for episode in run.episodes if len(episode) >= (horizon or HORIZON)]
        assert {(len(episode), episode.truncated) for episode in complete_episodes} == {
            (horizon or HORIZON, not has_time)
        }


@pytest.mark.parametrize("algorithm_name", ALGORITHMS)
@pytest.mark.parametrize("base_name", ["cartpole", "pendulum", "table", "discrete_model"])
def test_single_frame_trains_as_base(base_name, algorithm_name):
    base = BASES[base_name]()
    env = FrameStackObservation(base, 1)
    run, expected = (fastpg.train(item, ALGORITHMS[algorithm_name], steps=3000, rng=0) for item in (env, base))
    assert_allclose(run.returns, expected.returns, rtol=1e-6)
    assert_allclose(run.policy.theta, expected.policy.theta, atol=1e-8)
    assert run.policy.theta.any()


@pytest.mark.parametrize("algorithm_name", ALGORITHMS)
@pytest.mark.parametrize("base_name", ["cartpole", "table"])
def test_split_training_equals_one_call(base_name, algorithm_name, tmp_path):
    env = FrameStackObservation(TimeAwareObservation(BASES[base_name]()), 3)
    initial = fastpg.train(env, ALGORITHMS[algorithm_name], steps=1, rng=0).policy
    agents = [fastpg.Agent(initial.copy(), ALGORITHMS[algorithm_name], rng=1) for _ in range(2)]
    if algorithm_name in ("reinforce", "batch", "natural"):
        first, second, total = {"episodes": 101}, {"episodes": 199}, {"episodes": 300}
    else:
        first, second, total = {"steps": 1024}, {"steps": 2048}, {"steps": 3072}
    agents[0].train(env, **total)
    agents[1].train(env, **first)
    agents[1].save(tmp_path / "agent.npz")
    loaded = fastpg.load(tmp_path / "agent.npz")
    loaded.train(env, **second)
    assert_array_equal(loaded.policy.theta, agents[0].policy.theta)


@pytest.mark.parametrize("is_tabular", [True, False])
def test_discrete_frames_are_encoded_as_policy_encodes_them(is_tabular):
    env = FrameStackObservation(create_table(has_mask=False), 3)
    policy = fastpg.TabularSoftmax(125, 2) if is_tabular else fastpg.LinearSoftmax(15, 2)
    policy = fastpg.train(env, Reinforce(0), policy=policy, episodes=1, rng=0).policy
    policy.theta[:] = np.random.default_rng(0).normal(size=policy.theta.shape)
    for episode in fastpg.evaluate(env, policy, episodes=40, greedy=True, record=True, rng=0).episodes:
        assert list(episode.actions) == [policy.act(frames, greedy=True) for frames in episode.observations]


@pytest.mark.parametrize("algorithm_name", ["reinforce", "batch", "actor_critic"])
@pytest.mark.parametrize("base_name", ["cartpole", "pendulum", "unmasked_table", "tiles"])
def test_fast_paths_equal_general_loop(base_name, algorithm_name, monkeypatch):
    env = FrameStackObservation(envs.MountainCar(HORIZON) if base_name == "tiles" else BASES[base_name](), 2)
    tiles = fastpg.features.Tiles([-1.2, -0.07] * 2, [0.6, 0.07] * 2)

    def train_and_sweep():
        options = {"episodes": 70, "rng": 0, "policy": fastpg.LinearSoftmax(tiles, 3) if base_name == "tiles" else None}
        returns = fastpg.sweep(env, ALGORITHMS[algorithm_name], runs=5, workers=1, **options).returns
        return np.r_[returns.ravel(), fastpg.train(env, ALGORITHMS[algorithm_name], **options).policy.theta.ravel()]

    actual = train_and_sweep()
    monkeypatch.setattr(registry, "FAST_PATHS", [])
    assert_allclose(actual, train_and_sweep(), rtol=1e-7, atol=1e-12)


def test_frames_are_not_candidates():
    env = FrameStackObservation(CartPole(), 2)
    for algorithm in (None, Reinforce(1e-3), TrustRegion()):
        assert type(fastpg.train(env, algorithm, steps=100, rng=0).policy) is fastpg.LinearSoftmax


@pytest.mark.parametrize("base_name", ["cartpole", "table", "vector_model"])
def test_threads_do_not_change_result(base_name):
    env = TimeAwareObservation(FrameStackObservation(BASES[base_name](), 2))
    runs = [fastpg.train(env, PPO(), steps=4000, rng=0, workers=count) for count in (1, 2)]
    assert_array_equal(runs[0].policy.theta, runs[1].policy.theta)


def test_sweep_lanes_use_their_own_parameters_and_layers():
    model = compile_walk(False)

    def create_env(rng):
        env = FrameStackObservation(model, 2, padding_type=[1 + rng.random(), -1])
        return env.with_parameters(scale=rng.normal())

    options = {"episodes": 50, "rng": 0, "workers": 1}
    combined = fastpg.sweep(create_env, Reinforce(0.01), runs=5, **options)
    for index in range(5):
        single = fastpg.sweep(create_env, Reinforce(0.01), runs=[index], **options)
        assert_allclose(combined.returns[0, index], single.returns[0, 0])


def test_compiled_heuristic_receives_frames_and_parameters():
    def select_action(observation, mask, parameters):
        return int(mask[1] and observation[0, 0] < parameters.scale * observation[1, 0])

    env = FrameStackObservation(compile_walk(False), 2)
    for episode in fastpg.evaluate(env, select_action, episodes=40, rng=0, record=True).episodes:
        frames = episode.observations
        assert_array_equal(episode.actions, episode.masks[:, 1] & (frames[:, 0, 0] < frames[:, 1, 0]))


def test_heuristic_receives_dict_observation():
    env = TimeAwareObservation(create_table(has_mask=False), flatten=False)
    run = fastpg.evaluate(env, lambda item: int(item["obs"] + item["time"][0]) % 2, episodes=5, rng=0, record=True)
    for episode in run.episodes:
        assert list(episode.actions) == [(item["obs"] + t) % 2 for t, item in enumerate(episode.observations)]


def test_mixed_actions_pass_through_wrappers():
    def step(state, action, rng):
        state[0] = action[0]
        return action[1], False

    space = gymnasium.spaces.Tuple([gymnasium.spaces.Discrete(2), gymnasium.spaces.Box(0, 1, (1,))])
    base = envs.jit(reset_walk, step, state_size=1, action_space=space, mask=mask_walk, horizon=HORIZON)
    episodes = []
    for env in (WRAPPINGS["stack_of_time"](envs, base), base):
        policy = fastpg.train(env, steps=500, rng=0).policy
        policy.theta[:] = 0
        episodes.append(fastpg.evaluate(env, policy, episodes=5, greedy=True, rng=0, record=True).episodes)
    assert_matches_gymnasium(base, WRAPPINGS["stack_of_time"], *episodes)


def test_model_error_has_same_message():
    model = compile_walk(False).with_parameters(invalid_position=2.0)
    messages = []
    for env in (model, TimeAwareObservation(FrameStackObservation(model, 2))):
        with pytest.raises(RuntimeError, match="invalid position") as error:
            fastpg.train(env, Reinforce(0), episodes=50, rng=0)
        messages.append(str(error.value))
    assert messages[0] == messages[1]


def test_with_parameters_leaves_original_unchanged():
    env = TimeAwareObservation(FrameStackObservation(compile_walk(False), 2))
    episodes = record_random_episodes(env)
    assert_array_equal(record_random_episodes(env.with_parameters(scale=2.0))[0].rewards, 2 * episodes[0].rewards)
    assert_array_equal(record_random_episodes(env)[0].rewards, episodes[0].rewards)


@pytest.mark.parametrize("base_name", ["cartpole", "table"])
def test_copies_have_same_observations(base_name):
    env = TimeAwareObservation(FrameStackObservation(BASES[base_name](), 2, padding_type="zero"), normalize_time=True)
    expected = record_random_episodes(env)[0].observations
    for duplicate in (pickle.loads(pickle.dumps(env)), copy.deepcopy(env)):
        assert repr(duplicate) == repr(env)
        assert_array_equal(record_random_episodes(duplicate)[0].observations, expected)
        assert data_equivalence(duplicate.to_gymnasium().reset(seed=0), env.to_gymnasium().reset(seed=0))


def test_checkpoint_rejects_other_wrappers(tmp_path):
    options = {"steps": 500, "rng": 0, "checkpoint": tmp_path / "checkpoint.npz"}
    fastpg.train(FrameStackObservation(CartPole(), 2), PPO(), **options)
    with pytest.raises(ValueError, match="env"):
        fastpg.train(FrameStackObservation(CartPole(), 2, padding_type="zero"), PPO(), **options)


@pytest.mark.skipif(not (shutil.which("cc") and shutil.which("c++")), reason="needs C and C++ compilers")
def test_exported_policy_takes_flat_frames(tmp_path):
    env = FrameStackObservation(CartPole(), 2)
    policy = fastpg.train(env, steps=3000, rng=0).policy
    [exported] = compile_policies(tmp_path, policy)
    observations = np.concatenate([episode.observations for episode in record_random_episodes(env)])[:100]
    actions = [policy.act(frames, greedy=True) for frames in observations]
    assert [exported(frames.ravel())[0] for frames in observations] == actions
    assert set(actions) == {0, 1}


def test_gymnasium_ids_are_converted():
    assert type(FrameStackObservation("CartPole-v1", 2).env) is CartPole
    assert TimeAwareObservation("FrozenLake-v1").observation_space.shape == (17,)


def test_observation_names_are_derived():
    env = TimeAwareObservation(FrameStackObservation(TimeAwareObservation("MountainCar-v0"), 2))
    frame_names = [f"{name}[{time}]" for time in ("t-1", "t") for name in ("position", "velocity", "time")]
    assert fastpg.train(env, steps=10, rng=0).policy.observation_names == (*frame_names, "time")
    assert TimeAwareObservation(TimeAwareObservation("MountainCar-v0")).observation_names[2:] == ("time", "time_")
    assert TimeAwareObservation(create_table()).observation_names is None


@pytest.mark.parametrize(
    ("create_env", "error", "message"),
    [
        (lambda: FrameStackObservation(gymnasium.make("CartPole-v1"), 2), TypeError, "gymnasium.wrappers.FrameStack"),
        (lambda: TimeAwareObservation("Blackjack-v1"), TypeError, "gymnasium.wrappers.TimeAwareObservation"),
        (lambda: TimeAwareObservation("Unknown-v0"), ValueError, "cannot be made"),
        (lambda: TimeAwareObservation(CartPole(None)), ValueError, "must have a horizon"),
        (lambda: TimeAwareObservation(CartPole(), flatten="no"), TypeError, "flatten"),
        (lambda: FrameStackObservation(CartPole(), 0), ValueError, "stack_size must be at least 1"),
        (lambda: FrameStackObservation(CartPole(), 10**9), ValueError, "stack_size must be at most"),
        (lambda: FrameStackObservation(CartPole(), 2.5), TypeError, "stack_size must be an integer"),
        (lambda: FrameStackObservation(CartPole(), 2, padding_type="same"), ValueError, "padding_type"),
        (lambda: FrameStackObservation(CartPole(), 2, padding_type=[0, 0]), ValueError, "padding_type"),
        (lambda: FrameStackObservation(CartPole(), 2, padding_type=[9, 0, 0, 0]), ValueError, "within the bounds"),
        (lambda: FrameStackObservation(create_table(), 2, padding_type=5), ValueError, "padding_type"),
        (lambda: FrameStackObservation(TimeAwareObservation(CartPole(), False), 2), ValueError, "flatten=True"),
        (lambda: FrameStackObservation(CartPole(), 2).with_parameters(gravity=1), TypeError, "jit or Compiled"),
    ],
)
def test_invalid_arguments_are_rejected(create_env, error, message):
    with pytest.raises(error, match=message):
        create_env()
