"""Compilation of user functions into lane loops for the kernel, with a cache of compiled models."""

import inspect
from collections.abc import Hashable, Mapping
from functools import wraps
from types import FunctionType
from typing import Any, NamedTuple

import numba
from numba import types
from numba.extending import overload

from .._utils.fingerprint import compute_digest
from .._utils.model import BatchFunction, CompilationError, Fields, ModelSizes, bind_arguments
from .compile_errors import format_compile_error
from .dataflow import ENTRY_POINT
from .frames import InvalidColumnError
from .frozen_functions import Helper, OverloadedHelper, compute_code_digest, freeze_functions
from .lane_loop import build_lane_loop, get_argument_type
from .model_validation import (
    reject_global_generators,
    reject_rebound_state,
    validate_plain_function,
    validate_return_type,
)
from .numba_internals import (
    CompilerBase,
    CompileResult,
    PassManager,
    compile_signature,
    override_bounds_checking,
    restrict_signatures,
)
from .pipelines import CheckedCompiler, TypeChecker, TypeCheckPassed
from .precompiled import reject_changed_globals
from .source_locations import recover_exception
from .trigonometry import TrigonometryCompiler

_MAX_CACHED_MODELS = 64
_JIT_OPTIONS = {"boundscheck": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_ARRAY_ACTION_HINT = "The action is an array: write action[0] where step needs a scalar."


class CompiledModel(NamedTuple):
    """The result of `compile_model`. Both dicts are keyed by role, such as "step"."""

    frozen_functions: dict[str, Any]  # the Python functions, with their globals frozen
    digest: str
    fields: Fields  # the parameter types that the functions were compiled for
    functions: dict[str, BatchFunction]


_model_cache: dict[Hashable, CompiledModel] = {}


def compile_model(
    user_functions: Mapping[str, object], sizes: ModelSizes, float_fields: Fields, original_fields: Fields
) -> CompiledModel:
    """Compile `user_functions`, or return the cached model that has the same code and global values.

    Each parameter has its type in `float_fields`, unless the functions compile only for its type in `original_fields`.
    """
    frozen = freeze_functions(user_functions)
    code_digest = compute_code_digest(frozen.functions)
    reject_changed_globals(frozen)
    callable_ids = tuple(map(id, frozen.uncopied_callables))  # The cached model keeps these objects alive.
    key = code_digest, callable_ids, compute_digest(sizes), float_fields, original_fields
    if (model := _model_cache.get(key)) is None:
        with override_bounds_checking(check_everywhere=bool(frozen.uncopied_callables)):
            compiler = _ModelCompiler(_compile_helpers(frozen.functions), sizes)
            fields, functions = compiler.compile_with_fallback(float_fields, original_fields)
        if len(_model_cache) >= _MAX_CACHED_MODELS:
            _model_cache.clear()
        model = _model_cache[key] = CompiledModel(frozen.functions, code_digest, fields, functions)
    return model


def _compile_helpers(frozen_functions: Mapping[str, object]) -> dict[str, FunctionType]:
    """Return copies of `frozen_functions` that call a new Numba dispatcher in place of each helper."""
    dispatchers = []

    def create_dispatcher(helper: Helper) -> object:
        if isinstance(helper, OverloadedHelper):
            for selector, options in helper.overloads:
                _register_overload(helper.function, selector, options)
            return helper.function
        pipeline_class = CheckedCompiler if helper.options else TrigonometryCompiler
        dispatcher = numba.njit(**_JIT_OPTIONS, pipeline_class=pipeline_class, **helper.options)(helper.function)
        dispatchers.append((dispatcher, helper.signatures))
        return dispatcher

    functions = freeze_functions(frozen_functions, create_dispatcher).functions
    for dispatcher, signatures in reversed(dispatchers):
        restrict_signatures(dispatcher, signatures)
    return {role: function for role, function in functions.items() if function is not None}


def _register_overload(function: FunctionType, selector: FunctionType, options: dict[str, Any]) -> None:
    """Register a frozen `@overload` for `function`, the model's private copy, for which Numba has cached nothing."""

    @wraps(selector)
    def select_implementation(*arguments: types.Type, **keywords: types.Type) -> object:
        selected = selector(*arguments, **keywords)
        if selected is None:
            return None
        *signature, implementation = selected if isinstance(selected, tuple) else [selected]
        implementation = implementation.function if isinstance(implementation, Helper) else implementation
        implementation = _compile_helpers({"implementation": implementation})["implementation"]
        return (*signature, implementation) if signature else implementation

    jit_options = options["jit_options"] | {"boundscheck": True, "pipeline_class": CheckedCompiler}
    overload(function, **options | {"jit_options": jit_options})(select_implementation)


class _ModelCompiler:
    def __init__(self, functions: dict[str, FunctionType], sizes: ModelSizes) -> None:
        self._functions = functions
        self._sizes = sizes

    def compile_with_fallback(
        self, float_fields: Fields, original_fields: Fields
    ) -> tuple[Fields, dict[str, BatchFunction]]:
        """Compile for `float_fields`. If that fails, use the original type of each parameter that cannot be a float."""
        try:
            return float_fields, self._compile_functions(float_fields)
        except CompilationError:
            if float_fields == original_fields:
                raise
        fields = original_fields
        for i, float_field in enumerate(float_fields):
            candidate = (*fields[:i], float_field, *fields[i + 1 :])
            if candidate != fields and self._can_infer_types(candidate):
                fields = candidate
        return fields, self._compile_functions(fields)

    def _can_infer_types(self, fields: Fields) -> bool:
        """Return whether type inference succeeds, which takes far less time than compilation."""
        for role in self._functions:
            try:
                self._compile_function(role, fields, TypeChecker)
            except CompilationError:
                return False
            except TypeCheckPassed:
                pass
        return True

    def _compile_functions(self, fields: Fields) -> dict[str, BatchFunction]:
        results = {role: self._compile_function(role, fields, _EntryPointCompiler) for role in self._functions}
        return {role: self._wrap_in_loop(role, compiled, fields) for role, compiled in results.items()}

    def _map_arguments(self, role: str, fields: Fields) -> dict[str, str | None]:
        return bind_arguments(role, self._functions[role], self._sizes.list_available_arguments(fields))

    def _compile_function(self, role: str, fields: Fields, pipeline_class: type[CompilerBase]) -> CompileResult:
        argument_names = self._map_arguments(role, fields)
        function = validate_plain_function(role, self._functions[role])
        parameters = inspect.signature(function).parameters
        argument_types = tuple(
            get_argument_type(standard_name, self._sizes, fields)
            if standard_name
            else types.Omitted(parameters[name].default)
            for name, standard_name in argument_names.items()
        )
        dispatcher = numba.njit(**_JIT_OPTIONS, forceinline=True, pipeline_class=pipeline_class)(function)
        try:
            return compile_signature(dispatcher, argument_types)
        except InvalidColumnError:
            raise
        except Exception as error:  # Numba also reports unsupported code as AttributeError, AssertionError and others.
            hint = _ARRAY_ACTION_HINT if role == "step" and self._sizes.action else ""
            raise CompilationError(format_compile_error(role, function, error, hint)) from None

    def _wrap_in_loop(self, role: str, compiled: CompileResult, fields: Fields) -> BatchFunction:
        """Validate a compiled function, and wrap it in a loop over lanes."""
        return_type = compiled.signature.return_type
        reject_global_generators(role, compiled.library.get_llvm_str())
        validate_return_type(role, return_type, self._sizes.get_result_size(role))
        if role in ("reset", "step"):
            reject_rebound_state(role, self._functions[role])
        argument_names = list(self._map_arguments(role, fields).values())
        address, single_lane_address, library = build_lane_loop(role, compiled, argument_names, self._sizes, fields)
        is_timed = role == "step" and len(return_type) == 3
        return BatchFunction(address, single_lane_address, (library, compiled), recover_exception, is_timed)


class _EntryPointCompiler(TrigonometryCompiler):
    """The pipeline for a function that the kernel calls: its arguments never overlap, and its results become floats."""

    def define_pipelines(self) -> list[PassManager]:
        self.state.metadata[ENTRY_POINT] = True
        return super().define_pipelines()
