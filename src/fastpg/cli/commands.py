"""The subcommands. Each validates its output paths before it starts any work."""

import os
import re
from argparse import Namespace
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import fastpg

from .._runtime.streams import make_key
from ..agent import Agent
from ..algorithms import PPO, Algorithm
from ..errors import CheckpointError
from ..loggers import CSVLogger, Logger, TensorBoardLogger
from ..policies import Policy
from . import outputs, reports
from .algorithms import choose_default_algorithm, create_algorithms, get_algorithm_options, to_flag
from .environments import is_seeded_factory, open_env, resolve_sweep_env, resolve_train_env
from .reports import Report
lazy from .._export import select_format
lazy from ..studies.results import Sweep

DEFAULT_TRAIN_EPISODES = 10_000
DEFAULT_SWEEP_EPISODES = 1000
DEFAULT_EVALUATION_EPISODES = 100
_EPISODE_BIN_COUNT = 1000  # in the learning curve of a sweep
_STEP_BIN_COUNT = 100  # fewer, so that episodes end in each bin


def run_train(options: Namespace) -> Report:
    outputs.validate_paths(options)
    saved = _load_resumed(options)
    seed = options.seed or 0
    env = resolve_train_env(options.env, seed)
    algorithm: Algorithm | None
    if isinstance(saved, Agent):
        algorithm = saved.algorithm
        train = partial(saved.train, env)
        context = {"env": options.env, "seed": None}
    else:
        choose_default = PPO if options.constraint else partial(choose_default_algorithm, env, options, saved)
        algorithm = create_algorithms(options, choose_default)[0]
        train = partial(fastpg.train, env, algorithm, policy=saved, rng=seed)
        context = {"env": options.env, "seed": seed}
    arguments = _get_training_arguments(options, algorithm, DEFAULT_TRAIN_EPISODES)
    arguments |= _create_monitoring_arguments(options, seed)
    arguments |= {"metrics": options.metric, "constraints": options.constraint and dict(options.constraint)}
    try:
        run = train(target=options.target, **arguments)
    except CheckpointError:
        path = outputs.quote_path(options.checkpoint)
        raise ValueError(
            f"--checkpoint {path} contains a different run; choose another path, or continue it with --resume {path}"
        ) from None
    except BaseException as error:
        if (partial_run := vars(error).get("run")) and partial_run.steps:
            plot = partial_run.plot if len(partial_run.returns) else None
            outputs.save_partial_results(error, options, partial_run.agent.save, plot, "add --resume")
            outputs.save_best_policy(options, partial_run.best_policy, is_partial=True)
            vars(error)["report"] = reports.report_training(partial_run, **context, interrupted=True)
        else:
            outputs.save_partial_results(error, options, None, None, "add --resume")
        raise
    try:
        outputs.save_best_policy(options, run.best_policy, is_partial=False)
    finally:
        outputs.write_results(options, run.agent.save, run.plot)
    return reports.report_training(run, **context, interrupted=False)


def run_sweep(options: Namespace) -> Report:
    outputs.validate_paths(options)
    algorithms: Any = create_algorithms(
        options, lambda: choose_default_algorithm(resolve_train_env(options.env, 0), options)
    )
    if options.plot_kind == "alpha" and not (options.plot and options.alpha):
        raise ValueError("--plot-kind alpha requires --plot and --alpha")
    arguments = _get_training_arguments(options, algorithms[0], DEFAULT_SWEEP_EPISODES)
    every = _resolve_bin_size(options.every, arguments["episodes"], arguments["steps"])
    try:
        result = fastpg.sweep(
            resolve_sweep_env(options.env),
            algorithms,
            runs=options.runs,
            rng=options.seed or 0,
            every=every,
            **arguments,
        )
    except CheckpointError as error:
        mismatch = re.search(r"differs in .+?(?=[,;.)](?:\s|$))", str(error))
        contents = f"a sweep that {mismatch[0]}" if mismatch else "something other than a sweep"
        raise ValueError(
            f"--checkpoint {outputs.quote_path(options.checkpoint)} contains {contents}; "
            "choose another path, or repeat the command that created the file"
        ) from None
    except BaseException as error:
        partial_sweep = vars(error).get("sweep")
        save = partial_sweep.save if partial_sweep and partial_sweep.steps else None
        outputs.save_partial_results(error, options, save, None, "repeat the command with --checkpoint")
        raise
    outputs.write_results(options, result.save, partial(result.plot, options.plot_kind))
    return reports.report_sweep(result, env=options.env)


def run_evaluate(options: Namespace) -> Report:
    outputs.validate_paths(options)
    policy, sweep = _load_policy(options)
    seed = options.seed or 0
    with ExitStack() as stack:
        if sweep is None:
            env = stack.enter_context(open_env(options.env, seed))
        elif is_seeded_factory(options.env):  # each run of the sweep had a different problem
            env = stack.enter_context(closing(sweep.state.plan.create_env_spec(options.pick[1]))).env
        else:
            env = stack.enter_context(open_env(options.env))
        episodes = options.episodes or (None if options.steps else DEFAULT_EVALUATION_EPISODES)
        arguments = {name: getattr(options, name) for name in ("steps", "horizon", "greedy", "masks")}
        run = fastpg.evaluate(env, policy, episodes=episodes, rng=seed, metrics=options.metric, **arguments)
    outputs.write_results(options, None, run.plot)
    return reports.report_evaluation(run, env=options.env, seed=seed, greedy=options.greedy)


def run_export(options: Namespace) -> Report:
    outputs.validate_export_path(options)
    is_onnx = select_format(options.output) == "onnx"
    if is_onnx and options.name is not None:
        raise ValueError(f"--name applies only to a C header; got the ONNX file {options.output}")
    policy, _ = _load_policy(options)
    if is_onnx:
        policy.export_onnx(options.output, candidates=options.candidates)
        return reports.report_onnx_export(policy, options.output)
    name = "policy" if options.name is None else options.name
    policy.export_c(options.output, name, candidates=options.candidates)
    return reports.report_c_export(policy, options.output, name)


def run_info(options: Namespace) -> Report:
    subject = options.subject
    if subject is None:
        return reports.report_build()
    if subject.endswith(".npz") or os.path.isfile(os.path.expanduser(subject)):
        return reports.report_saved_object(fastpg.load(subject))
    with open_env(subject) as env:
        return reports.report_env(subject, env)


COMMANDS = {"train": run_train, "sweep": run_sweep, "evaluate": run_evaluate, "export": run_export, "info": run_info}


def _get_training_arguments(options: Namespace, algorithm: Algorithm | None, default_episodes: int) -> dict[str, Any]:
    """Return the keyword arguments that `train` and `sweep` have in common."""
    names = "episodes", "steps", "horizon", "masks", "workers", "progress", "checkpoint"
    arguments = {name: getattr(options, name) for name in names}
    has_limit = options.episodes is not None or options.steps is not None
    if not has_limit and algorithm is not None and not algorithm.traits.has_budget:
        arguments["episodes"] = default_episodes
    return arguments


def _create_monitoring_arguments(options: Namespace, seed: int) -> dict[str, object]:
    """Return the keyword arguments of `train` for evaluation and logging."""
    for name in "eval_env", "eval_episodes", "save_best":
        if getattr(options, name) is not None and options.eval_every is None:
            raise ValueError(f"{to_flag(name)} requires --eval-every, the number of steps between evaluations")
    if options.log_every and not (options.log_csv or options.tensorboard):
        raise ValueError("--log-every requires --log-csv or --tensorboard")
    eval_env = None if options.eval_env is None else resolve_train_env(options.eval_env, seed)
    loggers: list[Logger] = [CSVLogger(options.log_csv)] if options.log_csv else []
    if options.tensorboard:
        loggers.append(TensorBoardLogger(options.tensorboard))
    counts = {name: getattr(options, name) for name in ("eval_every", "eval_episodes", "log_every")}
    return counts | {"eval_env": eval_env, "loggers": loggers}


def _resolve_bin_size(every: int | None, episodes: int | None, steps: int | None) -> int | None:
    """Validate --every, or derive it from the length of a run if that is known."""
    run_length = episodes or steps
    if not run_length:
        return every
    if every is None:
        return max(run_length // (_EPISODE_BIN_COUNT if episodes else _STEP_BIN_COUNT), 1)
    if every > run_length:
        raise ValueError(f"--every must be at most the length of a run, {run_length:,}; got {every:,}")
    return every


def _load_file(path: Path) -> Agent | Policy | Sweep:
    """Load a saved file, and reject a population."""
    saved: Agent | Policy | Sweep | fastpg.Population = fastpg.load(path)
    if isinstance(saved, fastpg.Population):
        raise ValueError(f"{path} contains a population; save a single policy with population.policy(i).save(path)")
    return saved


def _load_policy(options: Namespace) -> tuple[Policy, Sweep | None]:
    """Return the policy that FILE and --pick select, and the sweep that contains it, if any."""
    saved = _load_file(options.file)
    if isinstance(saved, Agent | Policy):
        if options.pick:
            raise ValueError(f"--pick requires a sweep, but {options.file} contains a single policy")
        return saved.policy if isinstance(saved, Agent) else saved, None
    if not options.pick:
        raise ValueError(f"{options.file} contains a sweep; select one of its policies with --pick ALGORITHM RUN")
    # The environment is imported only after the file is known to contain a sweep.
    sweep: Sweep = fastpg.load(options.file, env=resolve_sweep_env(options.env)) if options.env else saved
    algorithm_index, run = options.pick
    if not sweep.done[sweep.state.get_algorithm_index(algorithm_index), sweep.state.get_run_index(run)]:
        raise ValueError(
            f"the sweep in {options.file} was stopped before run {run} of algorithm {algorithm_index} ended"
        )
    return sweep.policy(algorithm_index, run), sweep


def _load_resumed(options: Namespace) -> Agent | Policy | None:
    """Load the agent or policy that --resume names, if any."""
    if options.resume is None:
        return None
    saved = _load_file(options.resume)
    if isinstance(saved, Agent):
        _validate_resume_options(options, saved)
        saved.learning = True
    elif not isinstance(saved, Policy):
        raise ValueError(f"{options.resume} contains a sweep; to resume it, repeat its `fastpg sweep` command")
    return saved


def _validate_resume_options(options: Namespace, agent: Agent) -> None:
    """Reject options that conflict with the algorithm or seed of `agent`. Its original options may be repeated."""
    conflicts = [] if _is_same_algorithm(options, agent.algorithm) else list(get_algorithm_options(options))
    is_same_seed = np.array_equal(make_key(options.seed or 0), agent._learners.counters["key"][0])
    if is_seeded_factory(options.env):
        if options.seed is None and not is_same_seed:
            raise ValueError(f"{options.env} depends on the seed; pass the --seed that created {options.resume}")
    elif options.seed is not None and not is_same_seed:
        conflicts.append("seed")
    if conflicts:
        flags = ", ".join(map(to_flag, conflicts))
        raise ValueError(f"--resume uses the algorithm and random state saved in {options.resume}; omit {flags}")


def _is_same_algorithm(options: Namespace, algorithm: Algorithm) -> bool:
    default = algorithm if algorithm.traits.has_adaptive_defaults else None
    try:
        return create_algorithms(options, lambda: default)[0] == algorithm
    except ValueError:
        return False
