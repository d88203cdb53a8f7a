"""Imports, including lazy ones, point only to the same or a lower layer."""

import ast
import graphlib
import re
from importlib.util import resolve_name
from pathlib import Path

import fastpg

# From the top down, as in docs/architecture.md. A package name includes all its modules.
LAYERS = [
    "__main__ cli",
    "__init__",
    "sweeps",
    "loading",
    "studies exact reference imitation _imitation",
    "training evaluation explanation estimates defaults policy_plots",
    "agent population comparisons",
    "_runtime runs loggers",
    "_storage",
    "envs",
    "plots",
    "policies algorithms features _spaces episodes returns _export",
    "_jit",
    "_utils errors",
    "_kernel _core",
]
LAYER_OVERRIDES = {
    "fastpg._storage.archive": "_utils",
    "fastpg._storage.temporary_files": "_utils",
    "fastpg._storage.migrations.fields": "_utils",
    "fastpg._storage.migrations.sweep_format_1": "studies",
}
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer.split()}
ROOT = Path(fastpg.__file__).parent
KERNEL = Path(__file__).resolve().parents[1] / "src" / "fastpg" / "_kernel"  # the sources are not installed
KERNEL_LAYERS = ["ppo", "estimation", "fast_paths", "runner", "learners", "envs", "policy", "distributions", "linear"]
KERNEL_LAYERS += ["features", "network", "rollout", "math", "utils", "simd"]


def get_module_name(path):
    return ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")


FILES = {get_module_name(path): path for path in ROOT.rglob("*.py")}
MODULES = {*FILES, "fastpg._core"}


def find_imports(path):
    package = ".".join(path.parent.relative_to(ROOT.parent).parts)
    names = set()
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                submodule = f"{source}.{alias.name}"
                names.add(submodule if submodule in MODULES else source)
    return names & MODULES


IMPORTS = {module: find_imports(path) for module, path in FILES.items()}


def get_layer_name(module):
    if module in LAYER_OVERRIDES:
        return LAYER_OVERRIDES[module]
    return "__init__" if module == "fastpg" else module.split(".")[1]


def test_every_module_has_layer():
    assert {get_layer_name(module) for module in MODULES} == set(DEPTH)


def test_imports_do_not_point_to_higher_layers():
    upward = [
        f"{module} imports {other}"
        for module, others in IMPORTS.items()
        for other in others
        if DEPTH[get_layer_name(other)] < DEPTH[get_layer_name(module)]
    ]
    assert not upward


def test_imports_have_no_cycle():
    graphlib.TopologicalSorter(IMPORTS).prepare()  # its CycleError lists the modules


def find_kernel_imports(path):
    names = set()
    for dots, module, members in re.findall(r"^from (\.+)([\w.]+) cimport (.*)", path.read_text("utf-8"), re.MULTILINE):
        target = path.parents[len(dots) - 1].joinpath(*module.split("."))
        names |= {target / member for member in members.split(", ")} if target.is_dir() else {target}
    return {name.relative_to(KERNEL) for name in names}


def test_kernel_imports_follow_layers_without_cycle():
    imports = {
        path.relative_to(KERNEL).with_suffix(""): find_kernel_imports(path) for path in KERNEL.rglob("*.p[xy][dx]")
    }
    assert imports[Path("learners/backward_pass")] >= {Path("learners/learner"), Path("policy/policy")}
    for module, others in imports.items():
        for other in others:
            assert KERNEL_LAYERS.index(other.parts[0]) >= KERNEL_LAYERS.index(module.parts[0]), (module, other)
    graphlib.TopologicalSorter(imports).prepare()
