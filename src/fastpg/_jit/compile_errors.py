"""Short messages for compilation errors, with the cause and the user's source line from Numba's long report."""

import linecache
import re
from pathlib import Path
from types import FunctionType

import numba

from .rng import SUPPORTED_METHODS_HINT

_LIBRARY_DIRECTORIES = Path(numba.__file__).parent, Path(__file__).parents[1]
_BOILERPLATE_PATTERN = r"\x1b\[[\d;]*m|Failed in nopython mode pipeline \(step: .*\)\n"  # and terminal color codes


def format_compile_error(role: str, function: FunctionType, error: Exception, hint: str) -> str:
    """Format `error` with the first line of user code that it names, or else with the first line of `function`."""
    report = re.sub(_BOILERPLATE_PATTERN, "", str(error))
    lines = [f"Numba cannot compile {role}: {_extract_cause(report)}"]
    definition = function.__code__.co_filename, function.__code__.co_firstlineno
    for path, line_number in *re.findall(r'File "(.*)", line (\d+)', report), definition:
        if int(line_number) > 0 and not any(map(Path(path).resolve().is_relative_to, _LIBRARY_DIRECTORIES)):
            source = linecache.getline(path, int(line_number)).strip()
            lines.append(f"line {line_number} of {path}" + (f":\n    {source}" if source else ""))
            break
    if "fastpg.Rng" in _strip_traceback(report):
        lines.append(SUPPORTED_METHODS_HINT)
    if "pandas" in report or re.search(r"Unknown attribute '(i?loc|i?at)'", report):
        lines.append("Pass a DataFrame as parameters=, and read a value as parameters.column[row].")
    elif "index type float" in report:
        lines.append("An index must be an integer: write int(x).")
    elif hint:
        lines.append(hint)
    return "\n".join(lines)


def _strip_traceback(report: str) -> str:
    return report.partition('File "')[0]


def _extract_cause(report: str) -> str:
    call = re.search(r"No implementation of function .* found for signature:\s+>>> (.*)", _strip_traceback(report))
    if call:
        reason = re.search(r"raised a specific error:\s+\w+: (?!No implementation)(.+)", report)
        return f"no implementation of {call[1]:.200}" + (f" ({reason[1]:.200})" if reason else "")
    first_paragraph = report.strip().partition("\n\n")[0]
    return f"{' '.join(first_paragraph.split()):.300}"
