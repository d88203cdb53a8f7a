"""Code generation for the loop that applies an inlined user function to a batch of lanes.

The loop has the signature that the kernel calls, and LLVM vectorizes it where it can. It has no early exit, which would
prevent vectorization: a lane that raises records its exception, and the other lanes continue.
"""

import itertools
from collections.abc import Sequence

import numpy as np
from llvmlite import ir as llvm
from numba import from_dtype, njit, types

from .._kernel import core
from .._utils.model import Fields, ModelSizes, compute_header_offsets
from .._utils.validation import Array
from .llvm_utils import BYTE_POINTER, FLOAT64, INT32, INT64, emit_array_view
from .model_validation import is_scalar_tuple
from .numba_internals import (
    CodeLibrary,
    CompileResult,
    TargetContext,
    cgutils,
    compile_signature,
    create_target_context,
)
from .primitives import RNG, RNG_WORD_COUNT
from .record_types import MetricsType, ParametersType, ScratchType
from .trigonometry import declare_vector_variant

# Offsets of the rows of `results`, which has one column for each lane.
_REWARD_OFFSET, _ELAPSED_OFFSET, _LOCATION_OFFSET, _EXCEPTION_OFFSET = (core.LANE_COUNT * row for row in range(4))
# (lane_count, states, parameters, rng_states, rows, results) -> flags. Bit i of the flags is set if lane i terminated,
# and bit 32 + i if it succeeded.
_LOOP_TYPE = llvm.FunctionType(
    INT64, [INT64, FLOAT64.as_pointer(), BYTE_POINTER, INT64.as_pointer(), BYTE_POINTER, FLOAT64.as_pointer()]
)
_SUCCESS_FLAG = INT64(1 << 32)
_MAX_COPIED_STATE_SIZE = 16  # in float64 values
_STORE_WIDTH = 4  # The kernel reads a state in vectors of this many float64 values.
_symbol_counter = itertools.count()


def get_argument_type(argument_name: str, sizes: ModelSizes, fields: Fields) -> types.Type:
    """Return the Numba type of a standard argument of a user function, such as "state" or "action"."""
    match argument_name:
        case "state":
            return types.float64[::1]
        case "action":
            return (types.int64 if sizes.is_action_integer else types.float64)[::1] if sizes.action else types.int64
        case "observation":
            return types.Array(types.float64, len(shape), "C", True) if (shape := sizes.observation) else types.int64
        case "mask":
            return types.Array(types.boolean, 1, "C", True)
        case "parameters":
            return ParametersType(fields) if fields[0].name else ParametersType(fields).get_field_type("")
        case "metrics":
            return MetricsType(sizes.metric_names)
        case "scratch":
            assert sizes.scratch is not None
            dtype = sizes.scratch.dtype
            return ScratchType(dtype) if dtype.names else types.Array(from_dtype(dtype), sizes.scratch.ndim, "C")
    return RNG


def build_lane_loop(
    role: str, compiled: CompileResult, argument_names: list[str | None], sizes: ModelSizes, fields: Fields
) -> tuple[int, int, CodeLibrary]:
    """Return the addresses of the loop over `compiled` and of its single-lane variant, and the library of both.

    `argument_names` has the standard name of each argument, or None for one that keeps its default.
    """
    context = create_target_context()
    loop_name = f"fastpg_{role}_{next(_symbol_counter)}"
    library = context.codegen().create_library(loop_name)
    module = library.create_ir_module(loop_name)
    body = llvm.Function(module, _LOOP_TYPE, f"{loop_name}_lane")
    loop = llvm.Function(module, _LOOP_TYPE, loop_name)
    with context.push_code_library(library):
        _LoopBodyEmitter(role, context, body, sizes, fields).emit_body(compiled, argument_names)
    _emit_loop(loop, body, is_single_lane=role == "reset")
    loop.args[2].attributes.dereferenceable = 8 * compute_header_offsets(fields)[-1]
    declare_vector_variant(module)
    single_lane_name = loop_name
    if _should_copy_state(role, sizes):
        single_lane_name = f"{loop_name}_single"
        _emit_single_lane_step(llvm.Function(module, _LOOP_TYPE, single_lane_name), body, sizes.lane_stride)
    library.add_ir_module(module)
    library.add_linking_library(compiled.library)
    library.finalize()
    return library.get_pointer_to_function(loop_name), library.get_pointer_to_function(single_lane_name), library


def _should_copy_state(role: str, sizes: ModelSizes) -> bool:
    return role == "step" and sizes.lane_stride <= _MAX_COPIED_STATE_SIZE


def _emit_loop(loop: llvm.Function, body: llvm.Function, is_single_lane: bool) -> None:
    lane_count, *pointers = loop.args
    for pointer in pointers:
        pointer.add_attribute("noalias")
    builder = llvm.IRBuilder(loop.append_basic_block())
    flags = cgutils.alloca_once_value(builder, INT64(0))
    with cgutils.for_range(builder, INT64(1) if is_single_lane else lane_count) as iteration:
        lane_flags = builder.shl(builder.call(body, [iteration.index, *pointers]), iteration.index)
        builder.store(builder.or_(builder.load(flags), lane_flags), flags)
    builder.ret(builder.load(flags))


def _emit_single_lane_step(function: llvm.Function, body: llvm.Function, lane_stride: int) -> None:
    """Step one lane and store its state in full vectors, because a vector load after narrower stores stalls the CPU."""
    builder = llvm.IRBuilder(function.append_basic_block())
    _, states, *other_pointers = function.args
    local_state = cgutils.alloca_once(builder, FLOAT64, lane_stride)
    for i in range(lane_stride):
        builder.store(builder.load(builder.gep(states, [INT64(i)])), builder.gep(local_state, [INT64(i)]))
    flags = builder.call(body, [INT64(0), local_state, *other_pointers])
    vector_pointer_type = llvm.VectorType(FLOAT64, _STORE_WIDTH).as_pointer()
    for i in range(0, lane_stride, _STORE_WIDTH):
        source = builder.bitcast(builder.gep(local_state, [INT64(i)]), vector_pointer_type)
        target = builder.bitcast(builder.gep(states, [INT64(i)]), vector_pointer_type)
        builder.store(builder.load(source, align=8), target, align=8)
    builder.ret(flags)


class _LoopBodyEmitter:
    """The emitter of the loop's body, a function that takes a lane index in place of the lane count."""

    def __init__(
        self, role: str, context: TargetContext, function: llvm.Function, sizes: ModelSizes, fields: Fields
    ) -> None:
        self.role = role
        self.context = context
        self.sizes = sizes
        self.fields = fields
        function.linkage = "internal"
        function.attributes.add("alwaysinline")
        self.builder = llvm.IRBuilder(function.append_basic_block())
        self.lane, self.states, self.parameters, self.rng_states, self.rows, self.results = function.args
        self.write_backs: list[tuple[llvm.Value, llvm.Value]] = []  # pointers to a local copy and to its original
        self.metric_pointers: list[llvm.Value] = []  # into a local array, if the function takes `metrics`

    def emit_body(self, compiled: CompileResult, argument_names: list[str | None]) -> None:
        builder = self.builder
        signature = compiled.signature
        if self.role == "reset":
            self.initialize_scratch()
        arguments = list(map(self.load_argument, argument_names, signature.args, strict=True))
        status, result = self.context.call_internal_no_propagate(builder, compiled.fndesc, signature, arguments)
        for local_copy, original in self.write_backs:
            builder.store(builder.load(local_copy), original)
        self.store_status(status.code, status.is_user_exc, status.excinfoptr)
        if self.role == "step":
            self.store_reward_and_elapsed(signature.return_type, result)
            self.store_metrics()
        with builder.if_then(status.is_error, likely=False):
            builder.ret(INT64(0))
        flags = self.store_result(signature.return_type, result)
        self.context.nrt.decref(builder, signature.return_type, result)
        builder.ret(flags)

    def get_pointer(
        self, base: llvm.Value, element_type: llvm.Type, offset: int = 0, lane_stride: int = 1
    ) -> llvm.Value:
        """Return `&base[lane * lane_stride + offset]`."""
        index = self.builder.add(self.builder.mul(self.lane, INT64(lane_stride)), INT64(offset))
        return self.builder.gep(self.builder.bitcast(base, element_type.as_pointer()), [index], inbounds=True)

    def get_state_pointer(self, offset: int) -> llvm.Value:
        return self.get_pointer(self.states, FLOAT64, offset, self.sizes.lane_stride)

    def copy_to_stack(self, pointers: list[llvm.Value]) -> llvm.Value:
        """Copy values to a local array, which `emit_body` writes back after the call.

        LLVM keeps the copy in registers, so it can turn conditional stores into select instructions.
        """
        builder = self.builder
        local_array = cgutils.alloca_once(builder, pointers[0].type.pointee, len(pointers))
        for i, original in enumerate(pointers):
            local_copy = builder.gep(local_array, [INT64(i)])
            builder.store(builder.load(original), local_copy)
            self.write_backs.append((local_copy, original))
        return local_array

    def create_array(self, array_type: types.Array, data: llvm.Value, shape: tuple[int, ...]) -> llvm.Value:
        return emit_array_view(self.context, self.builder, array_type, data, list(map(INT64, shape)))

    def load_argument(self, argument_name: str | None, numba_type: types.Type) -> llvm.Value:
        if argument_name is None:
            return self.context.get_constant_null(numba_type)
        return getattr(self, f"load_{argument_name}")(numba_type)

    def load_state(self, numba_type: types.Type) -> llvm.Value:
        if _should_copy_state(self.role, self.sizes):
            data = self.copy_to_stack([self.get_state_pointer(i) for i in range(self.sizes.scratch_offset)])
        else:
            data = self.get_state_pointer(0)
        return self.create_array(numba_type, data, (self.sizes.state,))

    def load_rng(self, numba_type: types.Type) -> llvm.Value:
        words = [self.get_pointer(self.rng_states, INT64, i * core.LANE_COUNT) for i in range(RNG_WORD_COUNT)]
        return self.builder.bitcast(self.copy_to_stack(words), BYTE_POINTER)

    def load_action(self, numba_type: types.Type) -> llvm.Value:
        builder = self.builder
        size = self.sizes.action
        if not size:  # AVX2 cannot convert floats to 64-bit integers, so convert to 32 bits first.
            action = builder.fptosi(builder.load(self.get_pointer(self.rows, FLOAT64)), INT32)
            return builder.zext(action, INT64)
        floats = self.get_pointer(self.rows, FLOAT64, 0, size)
        if not self.sizes.is_action_integer:
            return self.create_array(numba_type, floats, (size,))
        integers = cgutils.alloca_once(builder, INT64, size)
        with cgutils.for_range(builder, INT64(size)) as iteration:
            integer = builder.fptosi(builder.load(builder.gep(floats, [iteration.index])), INT64)
            builder.store(integer, builder.gep(integers, [iteration.index]))
        return self.create_array(numba_type, integers, (size,))

    def load_parameters(self, numba_type: types.Type) -> llvm.Value:
        if isinstance(numba_type, ParametersType):
            return self.parameters
        return ParametersType(self.fields).load_field(self.context, self.builder, self.parameters, "")

    def load_scratch(self, numba_type: types.Type) -> llvm.Value:
        assert self.sizes.scratch is not None
        data = self.get_state_pointer(self.sizes.scratch_offset)
        if isinstance(numba_type, types.Array):
            return self.create_array(numba_type, data, self.sizes.scratch.shape)
        return self.builder.bitcast(data, BYTE_POINTER)

    def load_metrics(self, numba_type: types.Type) -> llvm.Value:
        builder = self.builder
        count = len(self.sizes.metric_names)
        local_array = cgutils.alloca_once(builder, FLOAT64, count)
        self.metric_pointers = [builder.gep(local_array, [INT64(i)]) for i in range(count)]
        for pointer in self.metric_pointers:
            builder.store(FLOAT64(0), pointer)
        return builder.bitcast(local_array, BYTE_POINTER)

    def store_metrics(self) -> None:
        """Store the step's metrics in the lane's state, and add them to the episode's totals there."""
        builder = self.builder
        for offset, pointer in enumerate(self.metric_pointers, self.sizes.metric_offset):
            value = builder.load(pointer)
            builder.store(value, self.get_state_pointer(offset))
            total = self.get_state_pointer(offset + len(self.metric_pointers))
            builder.store(builder.fadd(builder.load(total), value), total)

    def load_observation(self, numba_type: types.Type) -> llvm.Value:
        data = self.builder.load(self.get_pointer(self.rows, FLOAT64.as_pointer()))
        if isinstance(numba_type, types.Array):
            return self.create_array(numba_type, data, self.sizes.observation)
        return self.builder.fptosi(self.builder.load(data), INT64)

    def load_mask(self, numba_type: types.Type) -> llvm.Value:
        data = self.builder.load(self.get_pointer(self.rows, BYTE_POINTER, core.LANE_COUNT))
        return self.create_array(numba_type, data, (self.sizes.mask,))

    def initialize_scratch(self) -> None:
        """Copy the initial values into the scratch space, unless they are all zero: the kernel has zeroed it."""
        if self.sizes.scratch is not None and any(contents := self.sizes.scratch.tobytes()):
            constant = cgutils.global_constant(self.builder.module, "scratch", cgutils.make_bytearray(contents))
            target = self.get_state_pointer(self.sizes.scratch_offset)
            cgutils.raw_memcpy(self.builder, target, constant, INT64(len(contents)), 1)

    def store_status(self, code: llvm.Value, has_raised: llvm.Value, exception: llvm.Value) -> None:
        """Store a call's return code, which identifies a source location, and its exception's address or 0."""
        builder = self.builder
        exception_address = builder.select(has_raised, builder.ptrtoint(exception, INT64), INT64(0))
        builder.store(builder.sext(code, INT64), self.get_pointer(self.results, INT64, _LOCATION_OFFSET))
        builder.store(exception_address, self.get_pointer(self.results, INT64, _EXCEPTION_OFFSET))

    def extract_item(
        self, tuple_type: types.BaseTuple, value: llvm.Value, index: int, target_type: types.Type
    ) -> llvm.Value:
        return self.context.cast(self.builder, self.builder.extract_value(value, index), tuple_type[index], target_type)

    def store_reward_and_elapsed(self, result_type: types.BaseTuple, result: llvm.Value) -> None:
        """Store these even if the step raised, because a conditional store is slow in a vectorized loop."""
        reward = self.extract_item(result_type, result, 0, types.float64)
        self.builder.store(reward, self.get_pointer(self.results, FLOAT64, _REWARD_OFFSET))
        if len(result_type) == 3:
            elapsed = self.extract_item(result_type, result, 2, types.float64)
            self.builder.store(elapsed, self.get_pointer(self.results, FLOAT64, _ELAPSED_OFFSET))

    def store_result(self, result_type: types.Type, result: llvm.Value) -> llvm.Value:
        """Store the function's return value, and return the lane's success and termination flags."""
        builder = self.builder
        if self.role == "reset":
            return _SUCCESS_FLAG
        if self.role == "step":
            terminated = self.extract_item(result_type, result, 1, types.boolean)
            return builder.or_(_SUCCESS_FLAG, builder.zext(terminated, INT64))
        item_type = types.boolean if self.role == "mask" else types.float64
        size = self.sizes.get_result_size(self.role)
        element_type = self.context.get_data_type(item_type)
        if self.role == "heuristic":
            out = self.get_pointer(self.states, element_type, 0, size)
        else:
            offset = core.LANE_COUNT if self.role == "features" else 0
            out = builder.load(self.get_pointer(self.rows, element_type.as_pointer(), offset))
        if isinstance(result_type, types.Number | types.Boolean):
            result_type = types.Tuple([result_type])
            result = cgutils.pack_struct(builder, [result])
        if not is_scalar_tuple(result_type):
            out_type = item_type[::1]
            return self.copy_sequence(out_type, self.create_array(out_type, out, (size,)), result_type, result)
        for i in range(size):
            item = self.extract_item(result_type, result, i, item_type)
            self.context.pack_value(builder, item_type, item, builder.gep(out, [INT64(i)]))
        return _SUCCESS_FLAG

    def copy_sequence(
        self, out_type: types.Array, out: llvm.Value, sequence_type: types.Type, sequence: llvm.Value
    ) -> llvm.Value:
        """Copy `sequence` into `out`, and return the success flag if their sizes match."""
        function = _fill_from_array if isinstance(sequence_type, types.Array) else _fill_from_sequence
        compiled = compile_signature(function, (out_type, sequence_type))
        self.context.add_linking_libs([compiled.library])
        status, _ = self.context.call_internal_no_propagate(
            self.builder, compiled.fndesc, compiled.signature, [out, sequence]
        )
        self.store_status(status.code, status.is_user_exc, status.excinfoptr)
        return self.builder.select(status.is_ok, _SUCCESS_FLAG, INT64(0))


@njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)
def _fill_from_array(out: Array, values: Array) -> None:
    if values.size != len(out):
        raise ValueError("it returned the wrong number of values")
    for i, value in enumerate(values.flat):
        out[i] = value


@njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)
def _fill_from_sequence(out: Array, values: Sequence[float]) -> None:
    _fill_from_array(out, np.asarray(values))
