"""Selection of the default algorithm, policy and features for an environment."""

import math
from typing import Any

import numpy as np
lazy import gymnasium

from ._runtime.default_steps import get_default_steps
from ._runtime.env_spec import EnvSpec, describe_problem
from ._runtime.streams import POLICY_WEIGHTS, derive_generator, derive_probe_key
from ._spaces import actions as action_spaces
from ._spaces import observations as observation_spaces
from ._spaces.actions import ActionSpace
from ._spaces.observations import Space
from ._utils.validation import Array, FloatArray
from .agent import Agent
from .algorithms import PPO, ActorCritic, Algorithm, Critic, NaturalGradient, ParameterSearch, TrustRegion
from .algorithms.base import validate_action_support
from .algorithms.ppo.config import choose_hidden_sizes, resolve_config
from .algorithms.trust_region.settings import INITIAL_STD_NORM
from .envs import FrameStackObservation, TabularMDP
from .features import MLP, FeatureMap, Hinges, Kind, Raw, Tiles
from .policies import (
    GaussianPolicy,
    LinearGaussian,
    LinearMixed,
    LinearPolicy,
    LinearSoftmax,
    Policy,
    StateActionSoftmax,
    TabularSoftmax,
)
from .policies.stored_masks import CALLER_PROVIDED_MASKS
from .runs import Run
lazy from .envs.simulation_probe import is_reproducible

PROBE_STEPS = 1000  # taken by a random policy to measure the observations
_LONG_EPISODE_STEPS = 200
_MAX_SEARCH_EPISODE_STEPS = 20_000
_SEARCH_EPISODES_PER_FEATURE = 8
_MAX_TABULAR_STATES = 10**6
_MAX_TILED_INPUTS = 3  # more inputs would give too many tiles to visit
_MAX_INFORMATIVE_BOUND = 1e6  # a larger bound does not indicate the scale of an observation
_MIN_RELATIVE_STD = 1e-9  # relative to the mean; an observation with a smaller standard deviation is constant
# Distances from the mean observation of a random policy, in standard deviations:
_TILING_RADIUS_STDS = 8  # the range that a trained policy is assumed to visit
_MAX_BOUND_STDS = 25  # a more distant bound is ignored


def choose_algorithm(
    env_spec: EnvSpec, policy: Policy | None, key: Array, episodes: int | None = None, steps: int | None = None
) -> Algorithm:
    """Select `TrustRegion` for candidates, `NaturalGradient` for episodic tasks with tables or tiles, or else `PPO`.

    With candidate actions, a linear policy with a least-squares critic needs far fewer steps than an MLP. A tabular
    critic can be exact, so it gets a smaller λ and a larger γ. `episodes` and `steps` are the limits of the call.
    """
    if env_spec.actions.kind == "mixed":
        return PPO()
    if _has_candidates(env_spec) and not (policy and policy.kernel_backend.get_mlp()):
        return _choose_for_simulation(env_spec, key, episodes, steps) if env_spec.is_simulation else TrustRegion()
    if policy and isinstance(policy.kernel_backend.features, Hinges) and policy.kernel_backend.theta[:-1].any():
        return TrustRegion()  # It bounds the change of a trained policy, whose many weights PPO would all move at once.
    default_kind = Kind.TABULAR if _is_tabular(env_spec.space) else Kind.DENSE
    feature_kind = policy.kernel_backend.feature_kind if policy else default_kind
    is_timed = (
        env_spec.is_native
        and env_spec.env.kernel_backend.functions
        and env_spec.env.kernel_backend.functions["step"].is_timed
    )
    if feature_kind not in (Kind.TABULAR, Kind.SPARSE) or is_timed or not _is_episodic(env_spec, key):
        return PPO()  # whose discount, unlike that of NaturalGradient, does not depend on the unit of time
    return NaturalGradient(gamma=0.9995, lam=0.9) if feature_kind == Kind.TABULAR else NaturalGradient()


def _choose_for_simulation(env_spec: EnvSpec, key: Array, episodes: int | None, steps: int | None) -> Algorithm:
    """Select the algorithm for a simulation with candidate actions, from the length of one random episode.

    The candidates show only part of a simulation's state, so a critic cannot predict a delayed cost. In a long episode,
    a short trace would therefore learn to postpone costs. `ParameterSearch` avoids that bias, if the budget has enough
    episodes and the seed determines them. Otherwise a long trace reduces it.
    """
    min_episode_count = _SEARCH_EPISODES_PER_FEATURE * env_spec.space.shape[1]
    total_steps = steps or (math.inf if episodes else get_default_steps(env_spec, TrustRegion()))
    max_length = int(min(total_steps / min_episode_count, _MAX_SEARCH_EPISODE_STEPS))
    trial = _run_random_policy(env_spec, key, episodes=1, steps=max(max_length, _LONG_EPISODE_STEPS))
    if trial.steps < _LONG_EPISODE_STEPS:
        return TrustRegion()
    has_enough_episodes = trial.steps < max_length and (episodes or math.inf) >= min_episode_count
    if has_enough_episodes and is_reproducible(env_spec.env.simulation):
        return ParameterSearch()
    return TrustRegion(gamma=0.999, lam=0.995)


def _has_candidates(env_spec: EnvSpec) -> bool:
    """Return whether each observation has one row of features per discrete action."""
    if isinstance(env_spec.env, FrameStackObservation):  # Its rows are frames, even if there is one for each action.
        return False
    actions = env_spec.actions
    has_row_per_action = actions.kind == "discrete" and env_spec.space.shape[:-1] == (actions.output_count,)
    return has_row_per_action and (env_spec.is_native or env_spec.is_simulation)


def _is_episodic(env_spec: EnvSpec, key: Array) -> bool:
    if env_spec.has_horizon:
        return True
    if isinstance(env_spec.env, TabularMDP):
        return env_spec.env.has_terminal_state
    return len(_run_random_policy(env_spec, key, episodes=1).returns) > 0


def choose_policy(env_spec: EnvSpec, algorithm: Algorithm, key: Array, steps: int | None) -> Policy:
    """Create a tabular policy if the observations are discrete and few enough, and otherwise a linear policy.

    Only `PPO`, `TrustRegion` and `NaturalGradient` get a feature map. The other algorithms get the raw observation,
    because the user chose their `alpha` for its scale.
    """
    space, actions = env_spec.space, env_spec.actions
    validate_action_support(algorithm, actions)
    if isinstance(algorithm, PPO) and not _is_tabular(space):
        return _create_mlp_policy(env_spec, algorithm, key, steps)
    if _has_candidates(env_spec):
        return StateActionSoftmax(space.shape[1])
    if tabular_policy := _create_tabular_policy(space, actions):
        return tabular_policy
    if isinstance(algorithm, TrustRegion):
        hinge_count = Hinges.count_for(space.vector_size, algorithm.budget or steps or math.inf)
        policy = _create_linear_policy(Hinges(space.vector_size, hinge_count), actions)
        if isinstance(policy, LinearGaussian):
            policy.log_std = np.log(INITIAL_STD_NORM / math.sqrt(actions.size))
        return policy
    if isinstance(algorithm, NaturalGradient):
        return _create_linear_policy(
            choose_features_from_observations(space.bounds, _sample_observations(env_spec, key)), actions
        )
    return _create_linear_policy(space.vector_size, actions)


def _create_mlp_policy(env_spec: EnvSpec, algorithm: PPO, key: Array, steps: int | None) -> Policy:
    problem = describe_problem(env_spec)
    total_steps = algorithm.budget or steps or get_default_steps(env_spec, algorithm)
    input_count = env_spec.space.shape[1] if _has_candidates(env_spec) else env_spec.space.vector_size
    mlp = MLP(input_count, choose_hidden_sizes(problem, total_steps), rng=derive_generator(key, POLICY_WEIGHTS))
    policy = StateActionSoftmax(mlp) if _has_candidates(env_spec) else _create_linear_policy(mlp, env_spec.actions)
    if isinstance(policy, GaussianPolicy):
        config = resolve_config(algorithm, policy, problem, total_steps)
        policy.log_std = math.log(config.initial_std + config.final_std)
    return policy


def policy_for(observation_space: gymnasium.Space[Any], action_space: gymnasium.Space[Any]) -> Policy:
    """Create a policy for a pair of Gymnasium spaces.

    The policy is tabular if the observations are discrete. Otherwise it is linear, with features that follow from the
    bounds of the observations. If an observation is a dict with an "action_mask" entry, the policy applies that mask.

    Parameters
    ----------
    observation_space : gymnasium.Space
        Observation space of the environment.
    action_space : gymnasium.Space
        Action space of the environment.

    Returns
    -------
    Policy
        An untrained policy that accepts elements of `observation_space` and returns elements of `action_space`.

    Raises
    ------
    TypeError or ValueError
        If either space is not supported.

    Examples
    --------
    >>> from gymnasium import spaces
    >>> policy_for(spaces.Discrete(5), spaces.MultiDiscrete([3, 2]))
    TabularSoftmax(5, (3, 2))
    """
    space = observation_spaces.from_gymnasium(observation_space)
    actions = action_spaces.from_gymnasium(action_space)
    policy = _create_tabular_policy(space, actions)
    if policy is None:
        policy = _create_linear_policy(_choose_features_from_bounds(*space.bounds), actions)
    policy.adopt_env_spaces(space, actions)
    if "action_mask" in space.keys and actions.kind != "continuous":
        policy.observation_encoder.store_masks(CALLER_PROVIDED_MASKS)
    return policy


def _is_tabular(space: Space) -> bool:
    return space.n_states is not None and (space.n_states <= _MAX_TABULAR_STATES or space.n_states == space.vector_size)


def _create_tabular_policy(space: Space, actions: ActionSpace) -> Policy | None:
    """Create a policy with separate parameters for each state, or return None if `space` is not tabular."""
    state_count = space.n_states
    if not state_count or not _is_tabular(space):
        return None
    if not actions.mean_count:
        return TabularSoftmax(state_count, actions.output_count if actions.is_discrete else actions.group_sizes)
    if space.kind == "discrete" and not space.shape and 1 < state_count <= _MAX_TABULAR_STATES:
        return _create_linear_policy(Tiles(space.low[0] - 0.5, space.high[0] + 0.5, 1, state_count), actions)
    return _create_linear_policy(space.vector_size, actions)


def _create_linear_policy(features: FeatureMap | int, actions: ActionSpace) -> LinearPolicy:
    if actions.kind == "mixed":
        return LinearMixed(features, actions)
    if actions.kind == "continuous":
        return LinearGaussian(features, actions.size)
    return LinearSoftmax(features, actions.output_count if actions.is_discrete else actions.group_sizes)


def _choose_features_from_bounds(low: FloatArray, high: FloatArray) -> FeatureMap:
    """Select tiles for a few bounded inputs, and otherwise scale each bounded input to [-1, 1]."""
    is_bounded = (low > -_MAX_INFORMATIVE_BOUND) & (high < _MAX_INFORMATIVE_BOUND) & (low < high)
    if is_bounded.all() and len(low) <= _MAX_TILED_INPUTS:
        return Tiles(low, high)
    low, high = np.where(is_bounded, [low, high], [[-1], [1]])
    return Raw(len(low), bias=True, center=(low + high) / 2, scale=(high - low) / 2)


def create_zero_policy(env_spec: EnvSpec) -> Policy:
    """Create a tabular or linear policy with θ = 0, which takes raw observations and acts at random."""
    space, actions = env_spec.space, env_spec.actions
    if env_spec.has_variable_candidates:
        return StateActionSoftmax(space.shape[1])
    return _create_tabular_policy(space, actions) or _create_linear_policy(space.vector_size, actions)


def _run_random_policy(
    env_spec: EnvSpec, key: Array, *, episodes: int | None = None, steps: int = PROBE_STEPS, record: bool = False
) -> Run[Agent]:
    """Take up to `steps` random steps. The agent is an actor-critic, because that records unfinished episodes."""
    agent = Agent._from_key(create_zero_policy(env_spec), ActorCritic(0, Critic(0)), derive_probe_key(key))
    agent.learning = False
    return agent.train(env_spec.as_borrowed(), episodes=episodes, steps=steps, record=record, progress=False)


def _sample_observations(env_spec: EnvSpec, key: Array) -> FloatArray:
    """Return the encoded observations of a random policy, one per row."""
    run = _run_random_policy(env_spec, key, record=True)
    return np.vstack(
        [
            run.policy.observation_encoder.encode_batch(episode.observations, "observations")
            for episode in run.episodes or []
        ]
    )


def choose_features_from_observations(bounds: FloatArray, observations: FloatArray) -> FeatureMap:
    """Select tiles for a few inputs, and otherwise standardize the inputs. `bounds` has the rows (low, high)."""
    mean = observations.mean(0)
    std = observations.std(0)
    std = np.where(std > _MIN_RELATIVE_STD * abs(mean), std, np.maximum(abs(mean), 1))
    if len(mean) > _MAX_TILED_INPUTS:
        return Raw(len(mean), bias=True, center=mean, scale=std)
    is_informative = (abs(bounds - mean) <= _MAX_BOUND_STDS * std) & (bounds[0] < bounds[1])
    low, high = np.where(is_informative, bounds, [mean - _TILING_RADIUS_STDS * std, mean + _TILING_RADIUS_STDS * std])
    return Tiles(low, high)
