"""The `evaluate` function, which runs policies and heuristics without training them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, overload

from ._runtime.env_spec import adapt_policy, as_env_spec
from ._runtime.heuristics import takes_mask
from ._runtime.learners import Learners
from ._runtime.metric_recorder import MetricRecorder, require_reported, resolve_metric_names
from ._runtime.session import RunSession
from ._runtime.streams import make_key
from ._utils import validation
from ._utils.metrics import validate_metric_names
from ._utils.validation import Array, Seed
from .comparisons import Comparison
from .defaults import create_zero_policy
from .policies import Policy, as_policy
from .runs import Run
from .training import EnvLike

type PolicyOrHeuristic = Policy | Callable[..., object]
type PolicyCollection = Mapping[str, PolicyOrHeuristic] | Sequence[PolicyOrHeuristic]


@overload
def evaluate(env: EnvLike, policy: PolicyOrHeuristic, **options: Any) -> Run[None]: ...
@overload
def evaluate(env: EnvLike, policy: PolicyCollection, **options: Any) -> Comparison: ...
def evaluate(  # type: ignore[misc]
    env: EnvLike,
    policy: PolicyOrHeuristic | PolicyCollection,
    *,
    episodes: int | None = None,
    steps: int | None = None,
    horizon: int | None = None,
    rng: Seed = None,
    greedy: bool = False,
    record: bool = False,
    masks: bool | None = None,
    metrics: Iterable[str] | None = None,
) -> Run[None] | Comparison:
    """Measure the performance of one or more policies or heuristics, without training them.

    At least one of `episodes` and `steps` is required, and evaluation stops as soon as either is reached.

    Parameters
    ----------
    env : str, NativeEnv, gymnasium.Env or callable
        Any environment that `train` accepts. A continuing task requires `steps`.
    policy : Policy, callable, dict or list
        A policy, or a heuristic: a function that maps an observation to an action. A heuristic may also have the
        parameters `mask`, `rng` and `parameters` (those of a model). On a native environment, Numba compiles it.
        A dict or list of policies and heuristics is evaluated with common random numbers, so that their differences
        have a low variance.
    episodes : int, optional
        Maximum number of episodes for each policy.
    steps : int, optional
        Maximum number of environment steps for each policy.
    horizon : int, optional
        Number of steps after which an episode is truncated. By default, the limit of the environment applies.
    rng : int or numpy.random.Generator, optional
        Seed for the environment and the policy, of any type that `numpy.random.default_rng` accepts. By default, each
        call gives a different result.
    greedy : bool, default=False
        Whether a policy selects its most probable action instead of sampling one.
    record : bool, default=False
        Whether to store every `Episode` in `Run.episodes`.
    masks : bool, optional
        Whether to restrict the actions to the environment's action mask. By default, masks are applied if the policy
        was trained with them or the heuristic has a `mask` parameter.
    metrics : list of str, optional
        Names of quantities to record in `Run.metrics`: keys of a Gymnasium environment's `info`, or of the
        `metrics` that a `Simulation` passes to ``agent.reward``. A key that is absent at a step counts as 0.
        The metrics of an `envs.jit` model are always recorded.

    Returns
    -------
    Run or Comparison
        A `Run` for a single policy or heuristic. For a dict or list, a `Comparison`, which holds one `Run` per entry
        and estimates their differences.

    Raises
    ------
    TypeError
        If neither `episodes` nor `steps` is given, or an argument has the wrong type.
    ValueError
        If an argument is out of range, `policy` is an empty collection, or a policy does not match the spaces of `env`.
        Also if `env` never reports one of `metrics`.
    TrainingError
        If an episode does not end and neither `horizon` nor `steps` limits it.

    See Also
    --------
    train : Train a policy.

    Examples
    --------
    >>> def follow_pole(observation):
    ...     return observation[2] + observation[3] > 0
    >>> bool(evaluate("CartPole-v1", follow_pole, episodes=100, rng=0).returns.mean() > 400)
    True
    """
    if episodes is None and steps is None:
        raise TypeError("evaluate() requires episodes= or steps= as a stopping condition")
    recorders: list[MetricRecorder] = []
    evaluate_policy = partial(
        _evaluate_policy,
        env,
        episodes=validation.validate_optional_count("episodes", episodes, 0),
        steps=validation.validate_optional_count("steps", steps, 0),
        horizon=horizon,
        key=make_key(rng),
        greedy=validation.validate_flag("greedy", greedy),
        record=record,
        masks=masks,
        metrics=validate_metric_names(metrics),
        recorders=recorders,
    )
    if not isinstance(policy, Mapping | list | tuple):
        run = evaluate_policy(_validate_policy(policy))
        require_reported(recorders)
        return run
    policies = {name: _validate_policy(entry) for name, entry in _assign_names(policy).items()}
    runs = {name: evaluate_policy(entry) for name, entry in policies.items()}
    require_reported(recorders)  # A policy need not cause an event that another one does.
    return Comparison(runs, by_steps=episodes is None)


def _validate_policy(policy: object) -> PolicyOrHeuristic:
    if callable(policy) and not isinstance(policy, Policy | type):
        return policy
    return as_policy(policy)


def _assign_names(policies: PolicyCollection) -> dict[str, PolicyOrHeuristic]:
    """Key a collection by name. Entries of a list get their function or class name, plus their index if it repeats."""
    if not policies:
        raise ValueError(f"policy must contain at least one policy or function; got {policies!r}")
    if isinstance(policies, Mapping):
        return {str(name): policy for name, policy in policies.items()}
    names = [getattr(policy, "__name__", type(policy).__name__) for policy in policies]
    return {f"{name} {index}" if names.count(name) > 1 else name: policies[index] for index, name in enumerate(names)}


def _evaluate_policy(
    env: EnvLike,
    policy: PolicyOrHeuristic,
    *,
    episodes: int | None,
    steps: int | None,
    horizon: int | None,
    key: Array,
    greedy: bool,
    record: bool,
    masks: bool | None,
    metrics: tuple[str, ...],
    recorders: list[MetricRecorder],
) -> Run[None]:
    view = policy.create_view() if isinstance(policy, Policy) else None
    heuristic = None if isinstance(policy, Policy) else policy
    if heuristic and masks is None and takes_mask(heuristic):
        masks = True
    with closing(as_env_spec(env, horizon, masks, view, key)) as env_spec:
        view = view or create_zero_policy(env_spec)
        fitted_env_spec = adapt_policy(view, env_spec)._replace(heuristic=heuristic)
        learners = Learners(view, None, view.theta[None], key)
        learners.set_mode(False, greedy)
        names = resolve_metric_names(env_spec, metrics)
        recorder = MetricRecorder(names, env_spec, learners, episodes, steps) if names else None
        run = RunSession(learners, fitted_env_spec, episodes, steps, record, None, metrics=recorder).run_to_completion()
        if recorder:
            recorders.append(recorder)
    return replace(run, policy=policy)  # type: ignore[arg-type]
