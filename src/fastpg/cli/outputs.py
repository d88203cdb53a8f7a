"""The output files of a command. No output overwrites another, and partial results never overwrite an existing file."""

import itertools
import os
import shlex
from argparse import Namespace
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from .._storage.archive import replace_file, require_writable
from .._utils.extras import import_optional
from ..policies import Policy
from .algorithms import to_flag

if TYPE_CHECKING:
    from matplotlib.axes import Axes

type SaveFunction = Callable[[Path], None]
type PlotFunction = Callable[..., Axes]  # called with the keyword argument `ax`

_MAX_STEM_LENGTH = 50  # of the file name for partial results, before its suffixes
_PLOT_DPI = 150


def validate_paths(options: Namespace) -> None:
    """Reject an output path that is not writable, or that has a conflicting use, and an unknown --plot format."""
    names = "save", "checkpoint", "plot", "save_best", "log_csv"
    paths = {name: path for name in names if (path := getattr(options, name, None))}
    for name, path in paths.items():
        try:
            require_writable(Path(os.path.realpath(path)))
        except OSError as error:
            raise ValueError(f"{to_flag(name)} cannot write {path}: {error.strerror}") from None
    for name in ("save_best", "log_csv"):
        for other_name in (*names, "resume"):
            if name in paths and other_name != name and _is_same_file(paths[name], getattr(options, other_name)):
                raise ValueError(
                    f"{to_flag(name)} and {to_flag(other_name)} both name {paths[name]}; "
                    f"choose another path for {to_flag(name)}"
                )
    if options.plot:
        for name in ("save", "checkpoint", "resume", "file"):
            if _is_same_file(options.plot, getattr(options, name, None)):
                other_argument = "the file to evaluate" if name == "file" else f"--{name}"
                raise ValueError(
                    f"--plot and {other_argument} both name {options.plot}; choose another path for --plot"
                )
        formats = import_optional("matplotlib.backend_bases").FigureCanvasBase.get_supported_filetypes()
        if options.plot.suffix[1:].lower() not in formats:
            raise ValueError(f"--plot must have an image extension, such as .png, .svg or .pdf; got {options.plot}")


def validate_export_path(options: Namespace) -> None:
    if _is_same_file(options.output, options.file) or options.output.suffix == ".npz":
        raise ValueError(
            f"output must not be the input file or an .npz file; got {options.output}. Use policy.h or policy.onnx"
        )


def write_results(options: Namespace, save: SaveFunction | None, plot: PlotFunction) -> None:
    if save and options.save:
        save(options.save)
    if options.plot:
        _write_plot(options.plot, plot, options.env)


def save_best_policy(options: Namespace, policy: Policy | None, *, is_partial: bool) -> None:
    """Write --save-best if there is a best policy. That of an interrupted run never overwrites an existing file."""
    if options.save_best and policy is not None:
        with suppress(OSError) if is_partial else nullcontext():  # the original error is the one to report
            policy.save(_find_unused_path(options.save_best) if is_partial else options.save_best)


def save_partial_results(
    error: BaseException,
    options: Namespace,
    save: SaveFunction | None,
    plot: PlotFunction | None,
    resume_instruction: str,
) -> None:
    """Write the results that `error` interrupted, and set `error.resume_hint` if a file can be resumed."""
    is_interrupt = isinstance(error, KeyboardInterrupt)
    resume_path = options.checkpoint if is_interrupt else None
    if save and options.save and not _is_same_file(options.save, resume_path):
        with suppress(OSError):  # the original error is the one to report
            save_path = _find_unused_path(options.save)
            save(save_path)
            resume_path = resume_path or save_path
    if plot and options.plot and is_interrupt:
        _write_plot(_find_unused_path(options.plot), plot, options.env)
    if resume_path and resume_path.exists():
        if resume_path == options.checkpoint and options.command == "sweep":
            vars(error)["resume_hint"] = "to resume, repeat the command"
        else:
            vars(error)["resume_hint"] = f"to resume, {resume_instruction} {quote_path(resume_path)}"


def quote_path(path: Path) -> str:
    return shlex.quote(str(path))


def _is_same_file(path: Path, other_path: Path | None) -> bool:
    if other_path is None:
        return False
    if path.exists() and other_path.exists():
        return path.samefile(other_path)
    return path.resolve() == other_path.resolve()


def _find_unused_path(path: Path) -> Path:
    """Return `path` if it does not exist, and otherwise the first unused name of the form stem.unfinished-N.suffix."""
    stem = path.stem[:_MAX_STEM_LENGTH]
    alternatives = (path.with_name(f"{stem}.unfinished-{number}{path.suffix}") for number in itertools.count(1))
    return next(candidate for candidate in itertools.chain([path], alternatives) if not candidate.exists())


def _write_plot(path: Path, plot: PlotFunction, title: str) -> None:
    """Render a plot to `path` without pyplot, so that no display is required."""
    figure = import_optional("matplotlib.figure").Figure(layout="constrained")
    plot(ax=figure.subplots()).set_title(title, parse_math=False)
    replace_file(path, lambda file: figure.savefig(file, format=path.suffix[1:].lower(), dpi=_PLOT_DPI))
