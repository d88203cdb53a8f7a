"""The file suffixes of the export formats."""

from pathlib import Path
from typing import Literal

C_SUFFIXES = "", ".h", ".hh", ".hpp", ".hxx", ".c", ".cc", ".cpp", ".cxx", ".inc", ".inl", ".cu", ".cuh", ".ino"
ONNX_SUFFIX = ".onnx"


def select_format(path: Path) -> Literal["c", "onnx"]:
    """Return the format that the suffix of `path` names, or raise ValueError. A path without a suffix is C source."""
    suffix = path.suffix.lower()
    if suffix == ONNX_SUFFIX:
        return "onnx"
    if suffix in C_SUFFIXES:
        return "c"
    raise ValueError(f"the output file's suffix must be .onnx, or a C or C++ suffix such as .h or .c; got {path}")
