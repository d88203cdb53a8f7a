"""Numba types for a model's `parameters`, `scratch` and `metrics`: pointers from which fields are loaded on access."""

import functools
import operator

import numpy as np
from llvmlite import ir as llvm
from numba import from_dtype, types
from numba.extending import intrinsic, lower_getattr_generic, lower_setattr_generic, models, overload, register_model

from .._utils.model import Field, Fields, compute_header_offsets
from .._utils.validation import Array
from . import builtin_overloads  # noqa: F401 (registers the overloads)
from .frames import InvalidColumnError
from .llvm_utils import INT64, emit_array_view
from .numba_internals import AttributeTemplate, Signature, TargetContext, errors, infer_getattr
from .parameters import ROW_COUNT_MESSAGE, InvalidField, format_unknown_name, loaded_fields, select_columns


class RecordType(types.Type):
    """A pointer to fields, each with a name, a type and a byte offset."""

    label: str  # names a field in error messages

    def __init__(self, field_types: dict[str, types.Type], offsets: list[int], name_suffix: str = "") -> None:
        self.field_types = field_types
        self.offsets = dict(zip(field_types, offsets, strict=False))
        declarations = ", ".join(f"{name}: {field_type}" for name, field_type in field_types.items())
        super().__init__(f"{self.label}({declarations}){name_suffix}")

    def get_field_type(self, name: str) -> types.Type:
        if name not in self.field_types:
            raise errors.TypingError(format_unknown_name(self.label, name, self.field_types))
        return self.field_types[name]

    def get_field_pointer(
        self, context: TargetContext, builder: llvm.IRBuilder, base: llvm.Value, name: str
    ) -> llvm.Value:
        field_type = self.field_types[name]
        element_type = context.get_data_type(getattr(field_type, "dtype", field_type))
        return builder.bitcast(builder.gep(base, [INT64(self.offsets[name])]), element_type.as_pointer())

    def load_field(self, context: TargetContext, builder: llvm.IRBuilder, base: llvm.Value, name: str) -> llvm.Value:
        field_type = self.field_types[name]
        pointer = self.get_field_pointer(context, builder, base, name)
        if isinstance(field_type, types.Array):
            return emit_array_view(context, builder, field_type, *self.locate_array(builder, base, pointer, name))
        return context.unpack_value(builder, field_type, pointer)

    def locate_array(
        self, builder: llvm.IRBuilder, base: llvm.Value, field_pointer: llvm.Value, name: str
    ) -> tuple[llvm.Value, list[llvm.Value]]:
        """Return the data pointer and the shape of the array field `name`."""
        raise NotImplementedError


class ParametersType(RecordType):
    """Named parameters. An array's offset and shape are read from the header at run time, so its length can vary.

    With `frame_name`, the same pointer gives access to the entries of the DataFrame or dict of that name.
    """

    label = "parameter"

    def __init__(self, fields: Fields, frame_name: str = "") -> None:
        self.all_fields = fields
        self.frame_name = frame_name
        self.fields = {field.name: field for field in fields}
        if frame_name:
            self.fields = select_columns(self.fields, frame_name)
        offsets = dict(zip(fields, compute_header_offsets(fields), strict=False))
        field_types = {name: _to_numba_type(field, readonly=bool(field.name)) for name, field in self.fields.items()}
        field_offsets = [8 * offsets[field] for field in self.fields.values()]
        super().__init__(field_types, field_offsets, f" at {field_offsets}" if frame_name else "")

    @property
    def key(self) -> tuple[object, ...]:
        """The identity by which Numba interns this type, including the messages that its name omits."""
        return (
            self.name,
            self.frame_name,
            self.all_fields,
            *(getattr(field, "message", "") for field in self.all_fields),
        )

    def get_field_type(self, name: str) -> types.Type:
        if isinstance(field := self.fields.get(name), InvalidField):
            raise InvalidColumnError(field.message)
        if field is None and select_columns(self.fields, name):
            return ParametersType(self.all_fields, f"{self.frame_name}.{name}" if self.frame_name else name)
        if field is None and name == "shape":
            self.list_column_names()
            return types.UniTuple(types.int64, 2)
        return super().get_field_type(name)

    def load_field(self, context: TargetContext, builder: llvm.IRBuilder, base: llvm.Value, name: str) -> llvm.Value:
        if name in self.fields:
            loaded_fields.add(self.fields[name])
            return super().load_field(context, builder, base, name)
        field_type = self.get_field_type(name)
        if isinstance(field_type, ParametersType):
            return base
        shape = self.load_row_count(context, builder, base), INT64(len(self.fields))
        return context.make_tuple(builder, field_type, shape)

    def list_column_names(self) -> list[str]:
        """List the valid columns, or raise TypingError unless every field is one-dimensional."""
        if any(field.ndim != 1 for field in self.fields.values()):
            raise errors.TypingError(ROW_COUNT_MESSAGE)
        names = [name for name, field in self.fields.items() if not isinstance(field, InvalidField)]
        if not names:
            self.get_field_type(next(iter(self.fields)))  # raises the error of the first column
        return names

    def load_row_count(
        self, context: TargetContext, builder: llvm.IRBuilder, base: llvm.Value, *, allows_empty: bool = True
    ) -> llvm.Value:
        """Load the common length of the columns. The generated code raises TypeError if their lengths differ.

        `allows_empty` ignores empty columns, such as one that `with_parameters` has replaced with an `InvalidColumn`.
        """
        lengths = [self._locate_column(context, builder, base, name)[1][0] for name in self.list_column_names()]
        row_count = functools.reduce(builder.or_, lengths)
        for length in lengths:
            differs = builder.icmp_signed("!=", length, row_count)
            if allows_empty:
                differs = builder.and_(differs, builder.icmp_signed("!=", length, INT64(0)))
            with builder.if_then(differs, likely=False):
                context.call_conv.return_user_exc(builder, TypeError, (ROW_COUNT_MESSAGE,))
        return row_count

    def get_transposed_type(self) -> types.Type:
        """Return the type of the matrix that has a row for each column of the table."""
        dtypes = {self.get_field_type(name).dtype for name in [*self.list_column_names(), *self.fields]}
        if dtypes not in ({types.float64}, {types.int64}):
            raise errors.TypingError("to index a table by position, convert it with .to_numpy(float)")
        return types.Array(dtypes.pop(), 2, "C", readonly=True)

    def load_transposed(self, context: TargetContext, builder: llvm.IRBuilder, base: llvm.Value) -> llvm.Value:
        """View the columns as the rows of one matrix, which is possible because they are packed consecutively."""
        loaded_fields.update(self.fields.values())
        data, _ = self._locate_column(context, builder, base, next(iter(self.fields)))
        shape = [INT64(len(self.fields)), self.load_row_count(context, builder, base, allows_empty=False)]
        return emit_array_view(context, builder, self.get_transposed_type(), data, shape)

    def _locate_column(
        self, context: TargetContext, builder: llvm.IRBuilder, base: llvm.Value, name: str
    ) -> tuple[llvm.Value, list[llvm.Value]]:
        return self.locate_array(builder, base, self.get_field_pointer(context, builder, base, name), name)

    def locate_array(
        self, builder: llvm.IRBuilder, base: llvm.Value, field_pointer: llvm.Value, name: str
    ) -> tuple[llvm.Value, list[llvm.Value]]:
        words = builder.bitcast(field_pointer, INT64.as_pointer())
        word_count = 1 + self.field_types[name].ndim
        offset, *shape = (builder.load(builder.gep(words, [INT64(i)])) for i in range(word_count))
        return builder.gep(base, [offset]), shape


class ScratchType(RecordType):
    """Named scratch arrays of fixed shapes. Numba's record type is unsuitable: it cannot hold a boolean array."""

    label = "scratch"

    def __init__(self, dtype: np.dtype[np.void]) -> None:
        assert dtype.fields is not None
        names = list(dtype.fields)
        self.shapes = {name: dtype[name].shape for name in names}
        field_types = {name: _to_numba_type(Field(name, dtype[name].base.name, dtype[name].ndim)) for name in names}
        super().__init__(field_types, [dtype.fields[name][1] for name in names], str(list(self.shapes.values())))

    def locate_array(
        self, builder: llvm.IRBuilder, base: llvm.Value, field_pointer: llvm.Value, name: str
    ) -> tuple[llvm.Value, list[llvm.Value]]:
        return field_pointer, list(map(INT64, self.shapes[name]))


class MetricsType(RecordType):
    """The float value of each metric in the current step."""

    label = "metric"

    def __init__(self, names: tuple[str, ...]) -> None:
        super().__init__(dict.fromkeys(names, types.float64), [8 * index for index in range(len(names))])


register_model(MetricsType)(models.OpaqueModel)
register_model(ParametersType)(models.OpaqueModel)
register_model(ScratchType)(models.OpaqueModel)


def _to_numba_type(field: Field, readonly: bool = False) -> types.Type:
    scalar_type = from_dtype(np.dtype(field.dtype))
    return types.Array(scalar_type, field.ndim, "C", readonly) if field.ndim else scalar_type


@infer_getattr
class _RecordAttributes(AttributeTemplate):
    key = RecordType

    def generic_resolve(self, record: RecordType, name: str) -> types.Type:
        return record.get_field_type(name)


@lower_getattr_generic(RecordType)
def _lower_getattr(
    context: TargetContext, builder: llvm.IRBuilder, record: RecordType, base: llvm.Value, name: str
) -> llvm.Value:
    return record.load_field(context, builder, base, name)


def _assign_array(target: Array, source: Array) -> None:
    target[:] = source


@lower_setattr_generic(RecordType)
def _lower_setattr(
    context: TargetContext, builder: llvm.IRBuilder, signature: Signature, values: list[llvm.Value], name: str
) -> None:
    record, value_type = signature.args
    base, value = values
    if isinstance(record, ParametersType):
        raise errors.TypingError("parameters are read-only, because all runs share them; use the state or scratch")
    field_type = record.field_types[name]
    if isinstance(field_type, types.Array):
        arguments = record.load_field(context, builder, base, name), value
        context.compile_internal(builder, _assign_array, types.none(field_type, value_type), arguments)
    else:
        value = context.cast(builder, value, value_type, field_type)
        context.pack_value(builder, field_type, value, record.get_field_pointer(context, builder, base, name))


@intrinsic(prefer_literal=True)
def _get_field(context, record, key):
    def emit_load(
        context: TargetContext, builder: llvm.IRBuilder, signature: Signature, values: list[llvm.Value]
    ) -> llvm.Value:
        return record.load_field(context, builder, values[0], key.literal_value)

    return record.get_field_type(key.literal_value)(record, key), emit_load


@intrinsic
def _get_transposed(context, record):
    def emit_load(
        context: TargetContext, builder: llvm.IRBuilder, signature: Signature, values: list[llvm.Value]
    ) -> llvm.Value:
        return record.load_transposed(context, builder, values[0])

    return record.get_transposed_type()(record), emit_load


@overload(operator.getitem, prefer_literal=True, jit_options={"forceinline": True, "boundscheck": True})
def _overload_getitem(record, key):
    if isinstance(record, RecordType) and isinstance(key, types.StringLiteral):
        record.get_field_type(key.literal_value)  # reports an unknown name
        return lambda record, key: _get_field(record, key)
    if isinstance(record, ParametersType) and not isinstance(key, types.UnicodeType):
        if any(field.ndim != 1 for field in record.fields.values()):
            raise errors.TypingError(f"these parameters are read by name: {', '.join(record.fields)}")
        record.get_transposed_type()
        return lambda record, key: _get_transposed(record).T[key]
    return None


@overload(len, jit_options={"forceinline": True})
def _overload_len(record):
    if isinstance(record, ParametersType):
        record.list_column_names()
        return lambda record: _get_row_count(record)
    return None


@intrinsic
def _get_row_count(context, record):
    def emit_load(
        context: TargetContext, builder: llvm.IRBuilder, signature: Signature, values: list[llvm.Value]
    ) -> llvm.Value:
        return record.load_row_count(context, builder, values[0])

    return types.int64(record), emit_load


@intrinsic(prefer_literal=True)
def _set_metric(context, record, key, value):
    def emit_store(
        context: TargetContext, builder: llvm.IRBuilder, signature: Signature, values: list[llvm.Value]
    ) -> llvm.Value:
        builder.store(values[2], record.get_field_pointer(context, builder, values[0], key.literal_value))
        return context.get_dummy_value()

    return types.none(record, key, record.get_field_type(key.literal_value)), emit_store


@overload(operator.setitem, prefer_literal=True, jit_options={"forceinline": True})
def _overload_setitem(record, key, value):
    if isinstance(record, MetricsType) and isinstance(key, types.StringLiteral):
        return lambda record, key, value: _set_metric(record, key, value)
    return None
