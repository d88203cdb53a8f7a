"""SAC and PPO on Pendulum in RLtools (C++), with float32 and one OpenBLAS thread.

The programs in ``rltools/`` hold the hyperparameters. Each is compiled on first use, once per process.
They require g++ and ``pip install --no-deps rltools scipy-openblas32``.

``Result.seconds`` is the wall time of the training loop only. ``Result.score`` is the mean return of the
deterministic policy over 1,000 episodes from Pendulum-v1's initial state distribution, the same for every seed.
"""

import atexit
import os
import platform
import shutil
import subprocess
import tempfile
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

SOURCE_DIRECTORY = Path(__file__).parent / "rltools"
INSTALL_COMMAND = "pip install --no-deps rltools scipy-openblas32"
COMPILER_FLAGS = (
    "-std=c++17",
    "-O3",
    "-march=native",
    "-ffast-math",
    # By default g++ limits vectors to 256 bits on Intel CPUs with AVX-512, which slows SAC by about 4%.
    *(("-mprefer-vector-width=512",) if platform.machine() == "x86_64" else ()),
    "-DNDEBUG",
    # The generic backend is about 10 times slower at these layer sizes.
    "-DRL_TOOLS_BACKEND_ENABLE_OPENBLAS",
    # scipy-openblas32 exports its symbols with a prefix.
    "-Dcblas_sgemm=scipy_cblas_sgemm",
    "-Dcblas_dgemm=scipy_cblas_dgemm",
)


class Result(NamedTuple):
    """Training time, environment steps taken, and mean return of the trained policy."""

    seconds: float
    steps: int
    score: float


class MissingDependencyError(RuntimeError):
    """The rltools package, the scipy-openblas32 package or g++ is not installed."""


def train_sac(steps: int, seed: int) -> Result:
    """Train SAC for `steps` environment steps, including 64 warm-up steps."""
    return _run_program("sac", steps, seed)


def train_ppo(steps: int, seed: int) -> Result:
    """Train PPO for `steps` environment steps, rounded up to a multiple of the rollout size, 2,048."""
    return _run_program("ppo", steps, seed)


def _run_program(name: str, steps: int, seed: int) -> Result:
    if steps < 1:
        raise ValueError(f"steps must be positive, got {steps}")
    if seed < 0:
        raise ValueError(f"seed must be non-negative, got {seed}")
    command = [str(_compile_program(name)), f"{steps:d}", f"{seed:d}"]
    seconds, step_count, score = _run_command(command, OPENBLAS_NUM_THREADS="1").split()
    return Result(float(seconds), int(step_count), float(score))


@cache
def _compile_program(name: str) -> Path:
    """Compile ``rltools/<name>.cpp`` into a temporary directory and return the executable's path."""
    compiler = shutil.which("g++")
    if compiler is None:
        raise MissingDependencyError("the RLtools peer requires g++, which is not on PATH")
    include_directory = _locate_package_path("rltools", "rltools/external/rl_tools/include")
    library = _locate_package_path("scipy-openblas32", "scipy_openblas32/lib/libscipy_openblas.so")
    output_directory = Path(tempfile.mkdtemp(prefix="rltools_peer_"))
    atexit.register(shutil.rmtree, output_directory, ignore_errors=True)
    executable = output_directory / name
    source = SOURCE_DIRECTORY / f"{name}.cpp"
    linker_flags = [str(library), f"-Wl,-rpath,{library.parent}"]
    _run_command([compiler, *COMPILER_FLAGS, f"-I{include_directory}", str(source), f"-o{executable}", *linker_flags])
    return executable


def _locate_package_path(package: str, relative_path: str) -> Path:
    """Return the path of an installed file or directory without importing `package` or its dependencies."""
    try:
        distribution = metadata.distribution(package)
    except metadata.PackageNotFoundError:
        raise MissingDependencyError(f"the RLtools peer requires {package}: run `{INSTALL_COMMAND}`") from None
    path = Path(str(distribution.locate_file(relative_path)))
    if not path.exists():
        raise MissingDependencyError(f"{package} {distribution.version} does not contain {relative_path}")
    return path


def _run_command(command: list[str], **environment: str) -> str:
    """Run `command` with additional environment variables and return its standard output."""
    process = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    if process.returncode:
        raise RuntimeError(f"{command[0]} exited with status {process.returncode}:\n{process.stderr}")
    return process.stdout
