"""The `train` function, which trains one policy on one environment."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from contextlib import closing
from typing import Any

lazy import gymnasium

from ._runtime.env_spec import as_env_spec
from ._runtime.streams import make_key
from ._storage.archive import FilePath
from ._utils import validation
from ._utils.metrics import validate_constraints
from ._utils.validation import Seed
from .agent import Agent
from .algorithms import PPO, Algorithm, as_algorithm
from .defaults import choose_algorithm, choose_policy
from .envs import NativeEnv, Simulation
from .loggers import Logger
from .policies import Policy, as_policy
from .runs import Run

type EnvLike = (
    str
    | NativeEnv
    | Simulation
    | gymnasium.Env[Any, Any]
    | gymnasium.vector.VectorEnv[Any, Any, Any]
    | Callable[..., Any]
)


def train(
    env: EnvLike,
    algorithm: Algorithm | None = None,
    *,
    policy: Policy | None = None,
    episodes: int | None = None,
    steps: int | None = None,
    target: float | None = None,
    horizon: int | None = None,
    rng: Seed = None,
    record: bool = False,
    masks: bool | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    progress: bool | None = None,
    callback: Callable[[Run[Agent]], object] | None = None,
    checkpoint: FilePath | None = None,
    eval_every: int | None = None,
    eval_env: EnvLike | None = None,
    eval_episodes: int | None = None,
    loggers: Iterable[Logger] | None = None,
    log_every: int | None = None,
    metrics: Iterable[str] | None = None,
    constraints: Mapping[str, float] | None = None,
) -> Run[Agent]:
    """Train a policy on an environment.

    Only `env` is required. The algorithm, the policy and the number of steps then follow from the environment, and
    printing the result shows what was selected. Training stops as soon as `episodes`, `steps` or `target` is reached.

    Parameters
    ----------
    env : str, NativeEnv, gymnasium.Env or callable
        A Gymnasium id, an environment from `fastpg.envs`, a Gymnasium environment or vector environment, or a function
        that returns an environment. The task may be episodic or continuing.
    algorithm : Algorithm, optional
        Learning algorithm. The default is `NaturalGradient` for episodic tasks with a tabular or sparse policy,
        `TrustRegion` if each observation has one row of features per action, and `PPO` otherwise. With such rows, a
        `Simulation` with long episodes gets `ParameterSearch`. With `constraints`, the default is always `PPO`.
    policy : Policy, optional
        Initial policy, which is updated in place. By default, a new policy is created for the spaces of `env`.
    episodes : int, optional
        Maximum number of episodes.
    steps : int, optional
        Maximum number of environment steps. `PPO`, `TrustRegion` and `NaturalGradient` select a number of steps if
        neither `episodes` nor `steps` is given. The other algorithms require one of the two.
    target : float, optional
        Recent mean return at which training stops. On a continuing task, it is compared with the reward rate.
    horizon : int, optional
        Number of steps after which an episode is truncated. By default, the limit of the environment applies.
    rng : int or numpy.random.Generator, optional
        Seed for the environment and the policy, of any type that `numpy.random.default_rng` accepts. By default, each
        call gives a different result.
    record : bool, default=False
        Whether to store every `Episode` in `Run.episodes`.
    masks : bool, optional
        Whether to restrict the actions to the environment's action mask, which is read from "action_mask" in
        Gymnasium's `info` or observation, or from `env.action_masks()`. By default, masks are applied if `policy` was
        trained with them.
    workers : int, optional
        Number of parallel workers for `PPO` or `TrustRegion`: threads for a native environment, and processes for a
        Gymnasium id or function. The result does not depend on this number.
    executor : concurrent.futures.Executor or distributed.Client, optional
        Executor that provides the worker processes. The result does not depend on it.
    progress : bool, optional
        Whether to show a progress bar. By default, a bar appears in a terminal or notebook after one second.
    callback : callable, optional
        Function that is called every `log_every` steps as ``callback(run)``, with the `Run` so far. It can stop
        training by raising `StopIteration`.
    checkpoint : str or path-like, optional
        File to which the agent is saved periodically, at the end and on Ctrl-C. To resume, open the file with `load`
        and call `Agent.train`.
    eval_every : int, optional
        Number of steps between evaluations of the policy, which do not change training. The final policy is also
        evaluated. The results are `Run.evaluations` and `Run.best_policy`.
    eval_env : str, NativeEnv, Simulation, gymnasium.Env or callable, optional
        Environment for the evaluations. By default, a separate instance of `env`.
    eval_episodes : int, optional
        Number of episodes in each evaluation. The default is 100 on a native environment, and otherwise 10. A
        continuing task is evaluated for 1,000 times as many steps, and for at least 10,000.
    loggers : list, optional
        Objects with a method ``log(step, metrics)``, such as `CSVLogger` and `TensorBoardLogger`.
    log_every : int, optional
        Number of steps between calls of the loggers and of `callback`, which are also called at the end. The
        default is a round number of at most a tenth of the limit, and at least 10.
    metrics : list of str, optional
        Names of quantities to record in `Run.metrics`: keys of a Gymnasium environment's `info`, or of the
        `metrics` that a `Simulation` passes to ``agent.reward``. A key that is absent at a step counts as 0.
        The metrics of an `envs.jit` model are always recorded.
    constraints : dict, optional
        Upper limit on the mean of each named metric: on its total per episode, or on its rate per unit time if the
        task is continuing. A Lagrange multiplier penalizes each of these metrics, and `Run.returns` excludes the
        penalty. If a limit is not met, `Run.feasible` is False and there is a `RuntimeWarning`.

    Returns
    -------
    Run
        The trained `policy`, the `agent` that can continue training, the `returns` of all episodes and other
        statistics.

    Raises
    ------
    TypeError
        If an argument has the wrong type, or the algorithm requires `episodes` or `steps` and neither is given.
    ValueError
        If an argument is out of range, or `policy` does not match the spaces of `env`. Also if `env` never
        reports one of `metrics`.
    TrainingError
        If an update overflows, or episodes do not end although the algorithm needs complete episodes.
    StateError
        If another thread is training `policy`.
    CheckpointError
        If `checkpoint` is an existing file from a different training run.

    See Also
    --------
    evaluate : Measure a policy without training it.
    sweep : Train several algorithms with many seeds.
    Agent : Train from your own simulation loop.

    Notes
    -----
    Any exception that interrupts training, including `KeyboardInterrupt`, has the partial `Run` as its `run` attribute.

    Examples
    --------
    >>> run = fastpg.train("CartPole-v1", steps=50_000, rng=0)
    >>> run.improved
    True
    >>> run.policy.act([0.0, 0.0, 0.1, 0.5], greedy=True)  # the pole falls to the right, so the policy pushes right
    1
    """
    key = make_key(rng)
    if algorithm is not None:
        algorithm = as_algorithm(algorithm)
    elif constraints is not None and validate_constraints(constraints):
        algorithm = PPO()
    with closing(as_env_spec(env, horizon, masks, policy, key)) as env_spec:
        if algorithm is None:
            limits = (
                validation.validate_optional_count("episodes", episodes, 0),
                validation.validate_optional_count("steps", steps, 0),
            )
            algorithm = choose_algorithm(env_spec, None if policy is None else as_policy(policy), key, *limits)
        if policy is None:
            policy = choose_policy(env_spec, algorithm, key, validation.validate_optional_count("steps", steps, 0))
        agent = Agent._from_key(policy, algorithm, key)
        return agent.train(
            env_spec.as_borrowed(),
            episodes=episodes,
            steps=steps,
            target=target,
            horizon=horizon,
            record=record,
            workers=workers,
            executor=executor,
            progress=progress,
            callback=callback,
            checkpoint=checkpoint,
            eval_every=eval_every,
            eval_env=eval_env,
            eval_episodes=eval_episodes,
            loggers=loggers,
            log_every=log_every,
            metrics=metrics,
            constraints=constraints,
        )
