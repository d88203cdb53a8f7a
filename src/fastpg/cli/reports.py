"""The output of each command, as lines of text and as JSON."""

import json
import math
import platform
import re
from contextlib import closing
from dataclasses import is_dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from .._kernel import isa
from .._runtime.env_spec import as_env_spec
from .._utils.formatting import format_count, format_fields
from .._utils.samples import compute_standard_error
from ..agent import Agent
from ..policies import Policy
from ..population import Population
from ..runs import (
    NOT_IMPROVED_MESSAGE,
    Run,
    compute_metric_mean,
    format_algorithm,
    format_best_evaluation,
    format_metric,
    format_result,
    format_run_algorithm,
    format_violations,
    select_evaluated_returns,
    select_final_rates,
    select_final_returns,
)
from ..training import EnvLike
lazy from ..envs.introspection import get_declared_step_limit
lazy from ..studies.results import Sweep

_RECENT_EPISODE_COUNT = 100
_REPORTED_PACKAGES = "numpy", "gymnasium", "scipy", "matplotlib", "pandas", "numba"


class Report(NamedTuple):
    """The output of a command: `data` for --json, and `lines` otherwise."""

    data: dict[str, Any]
    lines: list[str]


def to_json(data: dict[str, Any]) -> str:
    """Serialize `data` as strict JSON, in which NaN and infinity become null."""
    finite_data = json.loads(json.dumps(data), parse_constant=lambda name: None)
    return json.dumps(finite_data, allow_nan=False)


def translate_keywords(message: str) -> str:
    """Replace the keyword arguments in a library error message, such as `horizon=`, by command-line options."""
    message = message.replace("masks=False", "--no-masks").replace("load(path, env=...)", "--env module:name")
    message = re.sub(r"\beval_env\b=?", "--eval-env", message)
    return re.sub(r"\b(horizon|steps|episodes|every|masks|candidates)=(?:True)?(?=[\s,;]|$)", r"--\1", message)


def get_version(distribution: str = "fastpg-rl") -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "(not installed)"


def report_training(run: Run[Agent], **context: object) -> Report:
    recent_returns = run.returns[-_RECENT_EPISODE_COUNT:]
    data: dict[str, Any] = context | {
        "algorithm": repr(run.agent.algorithm),
        "policy": repr(run.policy),
        "hyperparameters": {
            name: repr(value) if is_dataclass(value) else value for name, value in run.hyperparameters.items()
        },
        "episodes": len(run.returns),
        "mean_return": None,
        "final_return": None,
        "last": len(recent_returns),
        **_get_throughput(run),
    }
    if len(recent_returns):
        data["mean_return"] = float(recent_returns.mean())
        data["final_return"] = float(select_final_returns(run).mean())
        episode_text = format_count(len(run.returns), "episode")
        window = f"the last {len(recent_returns):,} of " if len(recent_returns) < len(run.returns) else ""
        # In a long run, the recent episodes are only a part of the last 10% of the steps.
        is_longer_window = len(recent_returns) > len(select_final_returns(run))
        label = "including earlier training" if is_longer_window else "most recent episodes only"
        result_lines = [
            f"mean return {_format_return(data['final_return'])} in the last 10% of the steps",
            f"{label}: mean return {_format_return(data['mean_return'])} over {window}{episode_text}",
        ]
    else:
        result_lines = [format_result(run)]
        if len(run.rewards):
            data["mean_reward"] = select_final_rates(run).compute_mean()
    result_lines += _report_metrics(run, data)
    if run.evaluations:
        data["evaluations"] = {
            "measure": run.evaluations.measure,
            "steps": run.evaluations.steps.tolist(),
            "scores": run.evaluations.scores.tolist(),
        }
    if best_evaluation := format_best_evaluation(run):
        result_lines.append(f"best evaluation: {best_evaluation}")
    data["improved"] = run.improved
    if not run.constraints and run.improved is False:
        result_lines.append(NOT_IMPROVED_MESSAGE)
    fields = {"env": context["env"], "algorithm": format_run_algorithm(run), "policy": data["policy"]}
    return Report(data, _format_report(result_lines, fields, run))


def report_evaluation(run: Run[None], **context: object) -> Report:
    data: dict[str, Any] = context | {"policy": repr(run.policy), "episodes": len(run.returns)}
    fields = {"env": context["env"], "policy": data["policy"]}
    if not len(run.returns):
        data |= {"reward_rate": run.reward_rate, **_get_throughput(run)}
        return Report(data, _format_report([format_result(run), *_report_metrics(run, data)], fields, run))
    returns, is_censored = select_evaluated_returns(run)
    data |= {
        "mean_return": float(returns.mean()),
        "standard_error": math.inf if is_censored else compute_standard_error(returns),
        "reward_rate": run.reward_rate,
        "min_return": float(returns.min()),
        "max_return": float(returns.max()),
        "mean_length": float(run.lengths.mean()),
        **_get_throughput(run),
    }
    result_lines = [format_result(run)]
    if len(returns) > 1 and not is_censored:
        result_lines.append(f"returns range from {data['min_return']:.4g} to {data['max_return']:.4g}")
    result_lines += _report_metrics(run, data)
    return Report(data, _format_report(result_lines, fields, run))


def _report_metrics(run: Run[Any], data: dict[str, Any]) -> list[str]:
    """Add the metrics and constraints of `run` to `data`, if it has any, and return their lines of text."""
    if run.metrics:
        data["metrics"] = {name: compute_metric_mean(run, name) for name in run.metrics}
    if run.constraints:
        data["constraints"] = {name: constraint._asdict() for name, constraint in run.constraints.items()}
    return [f"metric {name}: {format_metric(run, name)}" for name in run.metrics] + format_violations(run)


def report_sweep(sweep: Sweep, **context: object) -> Report:
    finished_count = int(sweep.done.sum())
    data: dict[str, Any] = context | {"seed": sweep.seed, "runs": len(sweep.runs), "finished": finished_count}
    if not sweep.done.all():
        result = f"{finished_count:,} of {sweep.done.size:,} runs are finished; to resume, repeat the sweep command"
    elif sweep.returns.size:
        summary = sweep.summary()
        data |= summary.to_dict()
        for row, algorithm in zip(data["algorithms"], sweep.algorithms, strict=True):
            alpha = getattr(algorithm, "alpha", None)
            row |= {"algorithm": repr(algorithm), "alpha": getattr(alpha, "initial", alpha)}
        result = repr(summary)
    else:
        result = "the sweep has no learning curves, because its runs are shorter than one bin"
    fields = context | {f"algorithm {i}": format_algorithm(algorithm) for i, algorithm in enumerate(sweep.algorithms)}
    return Report(data | _get_throughput(sweep), _format_report([result], fields, sweep))


def report_c_export(policy: Policy, header: Path, name: str) -> Report:
    data = {"policy": repr(policy), "header": str(header), "function": f"{name}_act"}
    return Report(data, format_fields({key: data[key] for key in ("header", "function", "policy")}))


def report_onnx_export(policy: Policy, model: Path) -> Report:
    data = {"model": str(model), "policy": repr(policy)}
    return Report(data, format_fields(data))


def report_saved_object(saved: Agent | Policy | Population | Sweep) -> Report:
    data: dict[str, Any]
    if isinstance(saved, Policy):
        data = {"kind": "policy", "policy": repr(saved), "parameters": saved.theta.size}
        return Report(data, format_fields(data))
    if isinstance(saved, Agent):
        learners = saved._learners
        data = {"kind": "agent", "algorithm": repr(saved.algorithm), "policy": repr(saved.policy)}
        data["parameters"] = saved.policy.theta.size
        data |= {"episodes": saved.episodes, "steps": saved.steps, "updates": int(learners.counters["updates"][0])}
        algorithm_text = format_algorithm(saved.algorithm, learners.get_hyperparameters())
        return Report(data, format_fields(data | {"algorithm": algorithm_text}))
    if isinstance(saved, Population):
        data = {"kind": "population", "algorithm": repr(saved.algorithm), "policy": repr(saved._policy)}
        data |= {"agents": saved.size, "shared": saved.shared}
        return Report(data, format_fields(data | {"algorithm": format_algorithm(saved.algorithm)}))
    env = saved.state.plan.env
    return report_sweep(saved, kind="sweep", env="(not saved)" if callable(env) else str(env))


def report_env(name: str, env: EnvLike) -> Report:
    with closing(as_env_spec(env)) as env_spec:
        horizon = env_spec.horizon if env_spec.is_native else get_declared_step_limit(env_spec.env)
    space, actions = env_spec.space, env_spec.actions
    data = {
        "kind": "environment",
        "env": name,
        "native": env_spec.is_native,
        "observations": f"{space.vector_size:,} numbers" if space.n_states is None else f"{space.n_states:,} states",
        "actions": actions.output_count if actions.kind == "discrete" else str(actions),
        "horizon": horizon,
    }
    fields = data | {"horizon": "unlimited" if horizon is None else format_count(horizon, "step")}
    fields["observations"] = (
        f"vector of length {space.vector_size:,}" if space.n_states is None else format_count(space.n_states, "state")
    )
    if actions.kind == "discrete":
        fields["actions"] = format_count(actions.output_count, "discrete action")
    return Report(data, format_fields(fields))


def report_build() -> Report:
    data = {
        "version": get_version(),
        "isa": isa,
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        **{name: get_version(name) for name in _REPORTED_PACKAGES},
    }
    labels = {"version": "fastpg", "isa": "instruction set"}
    return Report(data, format_fields({labels.get(key, key): value for key, value in data.items()}))


def _get_throughput(result: Run[Any] | Sweep) -> dict[str, float]:
    steps_per_second = result.steps / result.seconds if result.seconds else 0.0
    return {"steps": int(result.steps), "seconds": result.seconds, "steps_per_second": steps_per_second}


def _format_report(result_lines: list[str], fields: dict[str, object], result: Run[Any] | Sweep) -> list[str]:
    """Return the result, a blank line, and a table of `fields` and the throughput."""
    template = "{steps:,} steps in {seconds:.3g} s, {steps_per_second:,.0f} steps per second"
    return [*result_lines, "", *format_fields(fields | {"speed": template.format(**_get_throughput(result))})]


def _format_return(value: float) -> str:
    return f"{value:.1f}" if abs(value) >= 10 else f"{value:.3g}"
