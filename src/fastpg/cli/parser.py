"""The argument parser, with the options and help text of each command."""

import argparse
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from .algorithms import ALGORITHMS
from .commands import DEFAULT_EVALUATION_EPISODES, DEFAULT_SWEEP_EPISODES, DEFAULT_TRAIN_EPISODES
from .reports import get_version

_INTEGER_LIMIT = 2**128
_USAGE_ERROR_STATUS = 2
_METRIC: dict[str, Any] = {"action": "append", "metavar": "NAME", "help": "record this key of info; may be repeated"}
_ENV_HELP = (
    "a Gymnasium id such as CartPole-v1, or module:name for an environment, an environment class or a factory "
    "function; the module may be in the current directory"
)
_EXAMPLES = {
    "train": """
  fastpg train CartPole-v1                                   # the default algorithm, with no tuning
  fastpg train CartPole-v1 --alpha 1e-4 --plot curve.png     # REINFORCE
  fastpg train my_module:make_env --steps 1e6 --save agent.npz
  fastpg train CartPole-v1 --eval-every 1e4 --save-best best.npz --log-csv log.csv
  fastpg train CartPole-v1 --resume agent.npz --checkpoint agent.npz""",
    "sweep": """
  fastpg sweep CartPole-v1 --alpha 1e-5 1e-4 1e-3 --runs 20 --episodes 2000 --plot study.png
  fastpg sweep fastpg.envs:ShortCorridor --alpha 2^-14 2^-13 --gamma 1 --checkpoint study.npz""",
    "evaluate": """
  fastpg evaluate CartPole-v1 agent.npz --episodes 1000 --greedy
  fastpg evaluate CartPole-v1 study.npz --pick 1 17 --json""",
    "export": """
  fastpg export agent.npz policy.h
  fastpg export agent.npz policy.onnx
  fastpg export study.npz best.h --pick 1 17 --name best""",
    "info": """
  fastpg info                # the version and build
  fastpg info Acrobot-v1     # an environment
  fastpg info agent.npz      # a saved file""",
}


class _Parser(argparse.ArgumentParser):
    """An argument parser that prints a usage error on one line, and does not accept abbreviated options."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        self.exit(_USAGE_ERROR_STATUS, f"fastpg: {message} (see `{self.prog} --help`)\n")


def build_parser() -> argparse.ArgumentParser:
    first_examples = "\n".join(text.splitlines()[1].partition("#")[0].rstrip() for text in _EXAMPLES.values())
    parser = _Parser(
        prog="fastpg",
        description="Policy-gradient reinforcement learning on a CPU.",
        epilog=f"examples:\n{first_examples}",
    )
    parser.add_argument("--version", action="version", version=f"fastpg {get_version()}")
    commands = parser.add_subparsers(dest="command", required=True, title="commands")
    for name, summary, add_options in [
        ("train", "train a new policy, or resume training a saved agent", _add_train_options),
        ("sweep", "train with many seeds for each step size, and compare the results", _add_sweep_options),
        ("evaluate", "measure the return of a saved policy without training it", _add_evaluate_options),
        ("export", "write a saved policy as a C header or an ONNX model", _add_export_options),
        ("info", "show the version and build, or describe an environment or a saved file", _add_info_options),
    ]:
        description = f"{summary[0].upper()}{summary[1:]}."
        command = commands.add_parser(name, help=summary, description=description, epilog=f"examples:{_EXAMPLES[name]}")
        add_options(command)
        command.add_argument("--json", action="store_true", help="print one JSON object; NaN and infinity become null")
        command.add_argument("--traceback", action="store_true", help="show the Python traceback of an error")
    return parser


def _add_train_options(command: argparse.ArgumentParser) -> None:
    _add_env_options(command)
    _add_training_options(command, DEFAULT_TRAIN_EPISODES, "agent")
    add = command.add_argument
    add("--resume", **_FILE, help="continue training a saved agent, or start from a saved policy")
    add("--target", type=_parse_float, metavar="RETURN", help="stop when the recent mean return reaches RETURN")
    add("--metric", **_METRIC)
    add(
        "--constraint",
        action="append",
        type=_parse_constraint,
        metavar="NAME=LIMIT",
        help="keep the mean of the metric NAME at or below LIMIT; may be repeated",
    )
    add("--workers", **_COUNT, help="number of parallel workers for ppo and trust-region (default: 1)")
    _add_monitoring_options(command)
    _add_algorithm_options(command, help="step size (learning rate), such as 1e-4 or 2^-13")


def _add_monitoring_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("monitoring options").add_argument
    add("--eval-every", **_COUNT, help="evaluate the policy every N steps and at the end, without changing training")
    add("--eval-env", metavar="ENV", help="environment for the evaluations (default: a separate instance of env)")
    add("--eval-episodes", **_COUNT, help="episodes in each evaluation (default: 100 if native, otherwise 10)")
    add("--save-best", **_FILE, help="save the policy with the highest evaluation score to an .npz file")
    add("--log-csv", **_FILE, help="append the training and evaluation metrics to a CSV file")
    add("--tensorboard", type=_parse_path, metavar="DIRECTORY", help="write the metrics as TensorBoard event files")
    add("--log-every", **_COUNT, help="steps between log entries (default: automatic)")


def _add_sweep_options(command: argparse.ArgumentParser) -> None:
    _add_env_options(command)
    _add_training_options(command, DEFAULT_SWEEP_EPISODES, "sweep")
    add = command.add_argument
    add("--runs", "--seeds", **_COUNT, default=10, help="number of seeds for each step size (default: 10)")
    add("--every", **_COUNT, help="episodes or steps averaged in each point of a learning curve (default: automatic)")
    add("--workers", **_COUNT, help="number of threads (default: one per core, or 1 for an environment in Python)")
    add(
        "--plot-kind",
        choices=["curves", "alpha"],
        default="curves",
        help="plot the learning curves, or the final return against the step size (default: curves)",
    )
    alpha_help = "step sizes (learning rates) to compare, such as 1e-4 or 2^-13"
    _add_algorithm_options(command, nargs="+", action="extend", help=alpha_help)


def _add_evaluate_options(command: argparse.ArgumentParser) -> None:
    _add_env_options(command)
    _add_policy_file_options(command)
    add = command.add_argument
    add("--episodes", **_COUNT, help=f"stop after N episodes (default: {DEFAULT_EVALUATION_EPISODES} without --steps)")
    add("--steps", **_COUNT, help="stop after N steps; required for a continuing task")
    add("--greedy", action="store_true", help="select the most probable action instead of sampling one")
    add("--metric", **_METRIC)


def _add_export_options(command: argparse.ArgumentParser) -> None:
    _add_policy_file_options(command)
    add = command.add_argument
    add("output", type=_parse_path, help="output file, whose suffix selects the format: policy.h or policy.onnx")
    add("--name", help="prefix of a C header's function NAME_act (default: policy)")
    add("--env", help="module:name of a sweep's environment; required if it was defined in code, which is not saved")
    add("--candidates", **_COUNT, help="number of candidate actions in an observation (default: as in training)")


def _add_info_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("subject", nargs="?", help=f"a saved file, or {_ENV_HELP}")


def _add_policy_file_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("file", type=_parse_path, help="a saved agent, policy or sweep")
    command.add_argument(
        "--pick",
        type=partial(_parse_integer, minimum=0),
        nargs=2,
        metavar=("ALGORITHM", "RUN"),
        help="select a policy from a sweep by algorithm index and run number, both starting at 0",
    )


def _add_env_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("env", help=_ENV_HELP)
    add("--seed", type=partial(_parse_integer, minimum=0), metavar="N", help="random seed (default: 0)")
    add("--horizon", **_COUNT, help="truncate each episode after N steps (default: the environment's limit)")
    masks_help = "apply a Gymnasium environment's action masks (default: only if a saved policy was trained with them)"
    add("--masks", action=argparse.BooleanOptionalAction, help=masks_help)
    add("--plot", **_FILE, help="plot the returns to a .png, .svg or .pdf file")


def _add_training_options(command: argparse.ArgumentParser, default_episodes: int, result_name: str) -> None:
    add = command.add_argument
    add("--episodes", **_COUNT, help="stop after N episodes")
    add(
        "--steps",
        **_COUNT,
        help="stop after N steps, such as 1e6; without --episodes or --steps, ppo, trust-region and natural select a "
        f"number of steps, and the other algorithms run {default_episodes:,} episodes",
    )
    add("--save", **_FILE, help=f"save the {result_name} to an .npz file at the end or on interruption")
    add("--checkpoint", **_FILE, help="also save periodically; a file from a different run is never overwritten")
    add("--progress", action=argparse.BooleanOptionalAction, help="show a progress bar (default: in a terminal)")


def _add_algorithm_options(command: argparse.ArgumentParser, **alpha_options: Any) -> None:
    add = command.add_argument_group(
        "algorithm options",
        "The default algorithm is ppo, trust-region, natural or search, depending on the\n"
        "environment. These three derive their hyperparameters from the problem.\n"
        "--alpha without --algorithm selects reinforce. Names in brackets are the\n"
        "algorithms that accept an option.",
    ).add_argument
    flag: dict[str, Any] = {"action": "store_const", "const": True}
    add("--algorithm", choices=ALGORITHMS, help="learning algorithm")
    add("--alpha", type=_parse_float, **alpha_options)
    add("--gamma", type=_parse_float, help="discount factor (default: 0.99, or derived from the problem)")
    add("--entropy", type=_parse_float, help="entropy bonus coefficient (default: 0, or derived from the problem)")
    add(
        "--decay",
        type=_parse_float,
        nargs=2,
        metavar=("POWER", "AFTER"),
        help="[reinforce, batch, actor-critic] multiply the step size by (1 + updates/AFTER)^-POWER",
    )
    add(
        "--discount-gradient",
        **flag,
        help="[reinforce, batch, actor-critic] multiply the gradient of step t by gamma^t",
    )
    add("--baseline", choices=["mean", "critic"], help="[reinforce, batch] baseline to subtract from the returns")
    add("--critic-alpha", type=_parse_float, metavar="ALPHA", help="step size of the critic or critic baseline")
    add(
        "--order",
        choices=["backward", "forward"],
        help="[reinforce] order of the per-step updates within an episode (default: backward)",
    )
    add("--horizon-scale", **flag, help="[reinforce] multiply the step size by 1/(1 - gamma)")
    add("--batch", **_COUNT, help="[batch] episodes per update (default: 32)")
    add(
        "--weight",
        choices=["to_go", "trajectory"],
        help="[batch] weight each step by its reward-to-go or by the return of the episode (default: to_go)",
    )
    add(
        "--optimizer",
        choices=["sgd", "adam", "soap"],
        help="[batch] sgd (default) or adam; [ppo] soap (default) or adam",
    )
    add("--trace", type=_parse_float, help="[actor-critic] decay rate lambda of the eligibility traces (default: 0)")
    add(
        "--reward-alpha",
        type=_parse_float,
        metavar="ALPHA",
        help="[actor-critic] step size of the average-reward estimate, for a continuing task",
    )
    add("--lam", type=_parse_float, help="[ppo, trust-region, natural] lambda of generalized advantage estimation")
    add(
        "--budget",
        **_COUNT,
        help="[ppo, trust-region, natural, search] total steps for the learning-rate and entropy schedules",
    )
    add("--divergence", type=_parse_float, help="[trust-region] maximum mean KL divergence of an update")
    add("--rollout-steps", **_COUNT, help="[ppo, trust-region] environment steps per update")
    add("--clip", type=_parse_float, help="[ppo] clip the probability ratio to the range from 1 - CLIP to 1 + CLIP")
    add("--epochs", **_COUNT, help="[ppo] passes over each rollout")
    add("--minibatches", **_COUNT, help="[ppo] gradient steps per epoch")


def _parse_integer(text: str, minimum: int = 1) -> int:
    """Parse an integer, which may be in scientific notation."""
    try:
        if minimum <= (value := Decimal(text)) < _INTEGER_LIMIT and value == int(value):
            return int(value)
    except ArithmeticError:
        pass
    raise argparse.ArgumentTypeError(f"must be an integer of at least {minimum}; got {text!r}")


def _parse_float(text: str) -> float:
    """Parse a number, which may be a power such as 2^-13."""
    base, caret, exponent = text.partition("^")
    try:
        return float(float(base) ** float(exponent) if caret else base)
    except ArithmeticError, TypeError, ValueError:
        raise argparse.ArgumentTypeError(f"must be a number such as 0.5, 1e-4 or 2^-13; got {text!r}") from None


def _parse_constraint(text: str) -> tuple[str, float]:
    """Parse NAME=LIMIT or NAME<=LIMIT."""
    name, separator, limit = text.replace("<=", "=").rpartition("=")
    if not (separator and name.strip()) or name.endswith(">"):
        raise argparse.ArgumentTypeError(f"must be NAME=LIMIT with an upper limit, such as cycles=250; got {text!r}")
    return name.strip(), _parse_float(limit)


def _parse_path(text: str) -> Path:
    return Path(text).expanduser()


# The `add_argument` keywords of an option that takes a positive integer, and of one that takes a path.
_COUNT: dict[str, Any] = {"type": _parse_integer, "metavar": "N"}
_FILE: dict[str, Any] = {"type": _parse_path, "metavar": "FILE"}
