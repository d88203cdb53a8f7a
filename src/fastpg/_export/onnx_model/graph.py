"""A builder of ONNX graphs, in which a tensor is identified by its name."""

from collections.abc import Sequence

import numpy as np
lazy import onnx
lazy from numpy.typing import ArrayLike, DTypeLike

from ..._utils.validation import Array

type Tensor = str
type Operand = Tensor | float | Sequence[int] | Array  # a tensor, or the value of a constant
type Shape = Sequence[int | str]  # a str names a dynamic axis

# Opset 13 is the first in which Softmax normalizes along a single axis. ONNX 1.8 introduced it with IR version 7.
OPSET_VERSION = 13
IR_VERSION = 7
MAX_CONSTANT_BYTES = 2**31 - 2**24  # protobuf's limit on a message, less a reserve for the nodes and the metadata


def validate_model_size(byte_count: int) -> None:
    if byte_count > MAX_CONSTANT_BYTES:
        raise ValueError(
            f"an ONNX file holds at most 2 GiB, so the policy's arrays must have at most {MAX_CONSTANT_BYTES:,} bytes; "
            f"got at least {byte_count:,}"
        )


class GraphBuilder:
    """The nodes, constants, inputs and outputs of a graph under construction."""

    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[Tensor, Array] = {}
        self._constant_bytes = 0
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []

    def add_input(self, name: str, dtype: DTypeLike, shape: Shape, description: str) -> Tensor:
        self._inputs.append(onnx.helper.make_tensor_value_info(name, _to_element_type(dtype), shape, description))
        return name

    def add_output(self, name: str, values: Tensor, dtype: DTypeLike, shape: Shape, description: str) -> None:
        """Declare the output `name`, which is `values` converted to `dtype`."""
        element_type = _to_element_type(dtype)
        self._nodes.append(onnx.helper.make_node("Cast", [values], [name], name, to=element_type))
        self._outputs.append(onnx.helper.make_tensor_value_info(name, element_type, shape, description))

    def add_constant(self, values: ArrayLike, name: str | None = None) -> Tensor:
        """Add an initializer. One with the `name` of an input is the default value of that input."""
        array = np.asarray(values)
        self._constant_bytes += array.nbytes
        validate_model_size(self._constant_bytes)
        name = name or f"constant_{len(self._constants)}"
        self._constants[name] = array
        return name

    def add_node(
        self, operator: str, *operands: Operand, name: str | None = None, **attributes: int | Sequence[int]
    ) -> Tensor:
        """Apply `operator`, and return its output. A Python float is a float64 constant, and an int is an int64."""
        inputs = [operand if isinstance(operand, str) else self.add_constant(operand) for operand in operands]
        output = f"{operator}_{len(self._nodes)}"
        node = onnx.helper.make_node(operator, inputs, [output], name or output)
        node.attribute.extend(onnx.helper.make_attribute(key, value) for key, value in attributes.items())
        self._nodes.append(node)
        return output

    def cast(self, values: Tensor, dtype: DTypeLike) -> Tensor:
        return self.add_node("Cast", values, to=_to_element_type(dtype))

    def select_columns(self, matrix: Tensor, columns: ArrayLike) -> Tensor:
        return self.add_node("Gather", matrix, np.asarray(columns, np.int64), axis=1)

    def concatenate_columns(self, matrices: Sequence[Tensor]) -> Tensor:
        return self.add_node("Concat", *matrices, axis=1) if len(matrices) > 1 else matrices[0]

    def merge_columns(self, matrices: Sequence[Tensor], columns: Sequence[Array]) -> Tensor:
        """Return the matrix whose columns with the indices `columns[i]` are those of `matrices[i]`."""
        if len(matrices) == 1:
            return matrices[0]
        return self.select_columns(self.concatenate_columns(matrices), np.argsort(np.concatenate(columns, axis=None)))

    def require_all(self, flags: Tensor, requirement: str, values: Tensor) -> Tensor:
        """Return the float64 `values`, through a node that fails unless all `flags` are true.

        ONNX has no assertion, but it defines an out-of-range index of Gather as an error. That node's name is
        `requirement`, which ONNX Runtime includes in its error message.
        """
        failures = self.cast(self.add_node("Not", flags), np.float32)
        failure_count = self.cast(self.add_node("ReduceSum", failures, keepdims=0), np.int64)
        return self.add_node("Add", values, self.add_node("Gather", np.zeros(1), failure_count, name=requirement))

    def require_finite(self, values: Tensor, requirement: str) -> Tensor:
        return self.require_all(self.add_node("Less", self.add_node("Abs", values), np.inf), requirement, values)

    def create_model(self, description: str, metadata: dict[str, str]) -> onnx.ModelProto:
        model = onnx.helper.make_model(
            onnx.helper.make_graph(self._nodes, "policy", self._inputs, self._outputs),
            opset_imports=[onnx.helper.make_opsetid("", OPSET_VERSION)],
            ir_version=IR_VERSION,
            producer_name="fastpg",
            doc_string=description,
        )
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(array, name) for name, array in self._constants.items()
        )
        onnx.helper.set_model_props(model, metadata)
        return model


def _to_element_type(dtype: DTypeLike) -> int:
    return int(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
