"""Build script for the kernel: `_core`, and each module under `_kernel` for the baseline and, on x86-64, for AVX2.

The modules in `VECTOR_WIDTH_MODULES` are also built for AVX-512. The environment variable FASTPG_BUILD, such as
"avx2,avx512" or "baseline", selects the instruction sets. Only modules whose sources changed are rebuilt.
"""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import Cython
from Cython.Build import cythonize
from Cython.Build.Dependencies import DependencyTree
from Cython.Compiler.Main import CompilationOptions, Context, default_options
from setuptools import Extension, setup

PACKAGE = Path("src/fastpg")
HEADERS = sorted(PACKAGE.rglob("*.h"))
CHECKED = os.environ.get("FASTPG_CHECKED") == "1"
SANITIZED = os.environ.get("FASTPG_SANITIZED") == "1"  # for .ci/sanitize
JOB_COUNT = min(os.cpu_count() or 1, 8)

# -O3 is repeated because CFLAGS replaces Python's flags. Contraction is off so that every FMA is explicit.
FLAGS = ["-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fno-wrapv", "-Wno-psabi"]
FLAGS += ["-fno-tree-vectorize", "-fno-tree-slp-vectorize", "-fno-unswitch-loops"]  # the source is already vectorized
FLAGS += ["-fomit-frame-pointer", "-fstrict-overflow"]  # Python's default flags disable these
FLAGS += ["-Wno-unused-function", "-g1" if CHECKED else "-g0"]
LINK_FLAGS = ["-fsanitize=address,undefined,float-cast-overflow"] if SANITIZED else []
if SANITIZED:
    FLAGS += ["-O1", "-fno-omit-frame-pointer", *LINK_FLAGS]
else:  # constant widths are specialized only where inlined; a sanitizer would instrument every inlined copy
    FLAGS += ["-DCYTHON_INLINE=inline __attribute__((always_inline))"]

AVX2_FLAGS = ["-mavx2", "-mfma", "-mbmi", "-mbmi2", "-mpopcnt"]
AVX512_FLAGS = [*AVX2_FLAGS, "-mavx512f", "-mavx512vl", "-mavx512dq"]
VECTOR_WIDTH_MODULES = {"mlp", "ppo_trainer"}
FALLBACK_FLAGS = ["-O1", "-fpeel-loops"]  # for the few x86-64 CPUs without AVX2; -O3 takes three times as long to build

# Preprocessor condition that must hold for the compiler and its target -> requirement to report if it does not.
REQUIREMENTS = {
    "defined __clang__ || __GNUC__ >= 11": "gcc 11 or later, or clang",
    "defined __unix__ || defined __APPLE__": "a POSIX system, such as Linux or WSL",
    "__SIZEOF_LONG__ == 8 && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__": "a 64-bit little-endian target",
    # These options remove the kernel's checks for NaN and infinity, or reorder its floating-point operations.
    "!(__FAST_MATH__ || __FINITE_MATH_ONLY__ || __ASSOCIATIVE_MATH__ || __RECIPROCAL_MATH__)": (
        "IEEE 754 arithmetic: remove -ffast-math, -Ofast and similar options"
    ),
}

# These are set here because a `# cython:` header does not apply to function bodies in .pxd files.
DIRECTIVES = {
    "language_level": 3,
    "boundscheck": CHECKED,
    "wraparound": False,
    "cdivision": True,
    "auto_pickle": False,
    "binding": False,
}


class ModuleDependencyTree(DependencyTree):
    """A dependency tree that also follows `from package cimport module`, which Cython's own parser misses."""

    _FROM_CIMPORT = re.compile(r"^\s*from\s+([\w.]+)\s+cimport\s+(\([^)]*\)|.*)", re.MULTILINE)

    def immediate_dependencies(self, filename: str) -> set[str]:
        dependencies = set(super().immediate_dependencies(filename))
        for package, names in self._FROM_CIMPORT.findall(Path(filename).read_text("utf-8")):
            prefix = package if package.endswith(".") else f"{package}."
            # A name that is not a module has no .pxd file.
            paths = (self.find_pxd(prefix + name, filename) for name in re.findall(r"\w+", names))
            dependencies.update(path for path in paths if path)
        return dependencies


def get_compiler_command() -> list[str]:
    """Return the compiler command that setuptools will run, including any flags that select a target."""
    command = os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc"
    flags = [os.environ.get(name, "") for name in ("CFLAGS", "CPPFLAGS", "ARCHFLAGS")]
    return shlex.split(" ".join([command, *flags]))


def evaluate_condition(condition: str) -> bool:
    """Evaluate the preprocessor `condition` with the compiler, whose target may differ from this machine."""
    source = f"#if !({condition})\n#error\n#endif\ntypedef int probe;\n"
    try:
        process = subprocess.run(
            [*get_compiler_command(), "-fsyntax-only", "-x", "c", "-"], input=source.encode(), capture_output=True
        )
    except OSError:
        return False
    return process.returncode == 0


def select_instruction_sets() -> dict[str, list[str]]:
    """Return the flags for each selected instruction set. Exit with a message if the compiler is unsupported."""
    for condition, requirement in REQUIREMENTS.items():
        if not evaluate_condition(condition):
            sys.exit(
                f"fastpg cannot be built with `{shlex.join(get_compiler_command())}`, because it needs {requirement}."
            )
    builds = {"baseline": []}
    if evaluate_condition("defined __x86_64__"):
        builds = {"baseline": FALLBACK_FLAGS, "avx2": AVX2_FLAGS, "avx512": AVX512_FLAGS}
    selection = os.environ.get("FASTPG_BUILD") or ",".join(builds)
    if not set(selection.split(",")) <= builds.keys():
        sys.exit(f"FASTPG_BUILD must list some of {', '.join(builds)} for this target; got {selection!r}.")
    return {isa: builds[isa] for isa in selection.split(",")}


def write_options_file() -> Path:
    """Return a file that is rewritten whenever the build options change, so that modules can depend on its mtime."""
    path = Path("build/options.txt")
    text = repr([Cython.__version__, DIRECTIVES, FLAGS, os.environ.get("CC"), os.environ.get("CFLAGS")])
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
    return path


def get_c_path(source: Path) -> Path:
    return Path("build/cython", source).with_suffix(".c")


def translate_sources(sources: list[Path]) -> None:
    """Translate the `sources` whose C file is older than one of their dependencies in this project.

    Cython's own files are ignored, because each isolated pip build reinstalls them with a new mtime.
    """
    options = CompilationOptions(default_options, include_path=["src"], language_level=3)
    tree = ModuleDependencyTree(Context.from_options(options))
    options_file = write_options_file()

    def is_stale(source: Path) -> bool:
        files = map(Path, tree.all_dependencies(str(source)))
        dependencies = [options_file, *(file for file in files if file.resolve().is_relative_to(PACKAGE.resolve()))]
        c_path = get_c_path(source)
        return not c_path.exists() or any(file.stat().st_mtime > c_path.stat().st_mtime for file in dependencies)

    if stale := [str(source) for source in sources if is_stale(source)]:
        settings = {"include_path": ["src"], "compiler_directives": DIRECTIVES, "force": True}
        cythonize(stale, build_dir="build/cython", nthreads=JOB_COUNT if len(stale) > 2 else 0, **settings)


def create_extension(name: str, source: Path, flags: list[str]) -> Extension:
    """Create an extension with a separate copy of the C file, because object files are named after their sources."""
    copy_path = Path("build/c", f"{name}.c")
    copy_path.parent.mkdir(exist_ok=True)
    shutil.copy2(get_c_path(source), copy_path)
    return Extension(
        name,
        [str(copy_path)],
        include_dirs=[str(header.parent) for header in HEADERS],
        depends=[str(header) for header in HEADERS],
        extra_compile_args=FLAGS + flags,
        extra_link_args=LINK_FLAGS,
    )


if __name__ == "__main__":  # false in the worker processes of cythonize
    if sys.platform == "darwin":  # a universal2 Python would also compile for ARM, where the AVX flags are invalid
        os.environ.setdefault("ARCHFLAGS", f"-arch {platform.machine()}")
    builds = select_instruction_sets()
    core = PACKAGE / "_core.pyx"
    kernel_sources = sorted(PACKAGE.glob("_kernel/*/*.pyx"))
    translate_sources([core, *kernel_sources])
    modules = [create_extension("fastpg._core", core, ["-O2"])] + [
        create_extension(f"fastpg._kernel.{isa}.{source.stem}", source, flags)
        for isa, flags in builds.items()
        for source in kernel_sources
        if isa != "avx512" or source.stem in VECTOR_WIDTH_MODULES
    ]
    setup(ext_modules=modules, options={"build_ext": {"parallel": JOB_COUNT}})
