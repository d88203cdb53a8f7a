"""Imports of optional dependencies."""

from importlib import import_module
from types import ModuleType

_EXTRAS = {"matplotlib": "plot", "pandas": "frame", "numba": "jit", "onnx": "onnx", "tensorboardX": "tensorboard"}


def import_optional(module_name: str) -> ModuleType:
    """Import a module of an optional dependency, or raise ImportError with installation instructions."""
    package = module_name.partition(".")[0]
    try:
        import_module(package)
    except ImportError as error:
        extra = _EXTRAS[package]
        raise ImportError(
            f"this feature requires {package} (fastpg's '{extra}' extra); run `pip install {package}`, "
            f'or `pip install ".[{extra}]"` in a clone of the repository'
        ) from error
    return import_module(module_name)
