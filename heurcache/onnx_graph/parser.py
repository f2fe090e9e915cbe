"""Parsing an untrusted ONNX graph, and refusing whatever a model may not contain.

A model may not contain functions, subgraphs, sparse tensors, external data, text, weights that are
not finite, or operators that have no rule in `shape_rules`.
"""

import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from heurcache._runtime.text import brief
from heurcache.errors import ModelCorrupt
from heurcache.onnx_graph.protobuf import as_bytes, as_integers, malformed, read_fields
from heurcache.onnx_graph.schema import (
    AttributeField,
    DataLocation,
    DataType,
    DimensionField,
    GraphField,
    ModelField,
    NodeField,
    TensorField,
    TensorTypeField,
    TypeField,
    ValueInfoField,
)
from heurcache.onnx_graph.shape_rules import RULES
from heurcache.onnx_graph.shapes import MAX_RANK, MAX_TRACKED_INTEGERS, Node, Value

MAX_NODES = 4096

_FLOAT_DTYPES: dict[int, np.dtype[Any]] = {
    DataType.FLOAT: np.dtype("<f4"),
    DataType.FLOAT16: np.dtype("<f2"),
    DataType.DOUBLE: np.dtype("<f8"),
}
_INTEGER_STRUCT_CODES = {DataType.INT32: "i", DataType.INT64: "q"}
# No tensor can store more elements than this in one byte.
_MAX_ELEMENTS_PER_BYTE = 4
_FORBIDDEN_ATTRIBUTE_FIELDS = (
    AttributeField.GRAPH,
    AttributeField.GRAPHS,
    AttributeField.SPARSE_TENSOR,
    AttributeField.SPARSE_TENSORS,
)
_EMPTY_MESSAGE = memoryview(b"")


class Graph(NamedTuple):
    """The structure of a graph, without its weights."""

    nodes: list[Node]
    constants: dict[bytes, Value]
    input_widths: dict[bytes, int | None]  # None where an input does not state its width.
    outputs: list[bytes]


def parse_graph(model: bytes) -> Graph:
    """Parse a serialised ONNX model, or raise `ModelCorrupt`."""
    nodes: list[Node] = []
    constants: dict[bytes, Value] = {}
    input_types: dict[bytes, Any] = {}
    outputs: list[bytes] = []
    for model_field, graph in read_fields(memoryview(model)):
        if model_field == ModelField.FUNCTIONS:
            raise ModelCorrupt("it defines ONNX functions; inline them")
        if model_field != ModelField.GRAPH:
            continue
        # The graph may come in several pieces, which protobuf merges.
        for field, value in read_fields(graph):
            if field == GraphField.NODE:
                if len(nodes) == MAX_NODES:
                    raise ModelCorrupt(f"it has more than {MAX_NODES} nodes")
                nodes.append(_parse_node(value))
            elif field == GraphField.INITIALIZER:
                name, tensor = _parse_tensor(value)
                if name in constants:
                    raise ModelCorrupt("two of its constants have one name")
                constants[name] = tensor
            elif field in (GraphField.INPUT, GraphField.OUTPUT):
                info = dict(read_fields(value))
                name = as_bytes(info.get(ValueInfoField.NAME)).tobytes()
                if field == GraphField.INPUT:
                    input_types[name] = info.get(ValueInfoField.TYPE)
                else:
                    outputs.append(name)
            elif field == GraphField.SPARSE_INITIALIZER:
                raise ModelCorrupt("it holds a sparse tensor")
    if not outputs:
        raise ModelCorrupt("it is not an ONNX graph with an output")
    # Older exporters list the constants among the inputs too.
    input_widths = {
        name: _stated_width(input_type)
        for name, input_type in input_types.items()
        if name not in constants
    }
    return Graph(nodes, constants, input_widths, outputs)


def _stated_width(input_type: Any) -> int | None:
    """Return the width of an input, which must be a matrix with any number of rows."""
    tensor_type = dict(read_fields(input_type or _EMPTY_MESSAGE)).get(TypeField.TENSOR_TYPE)
    shape = dict(read_fields(tensor_type or _EMPTY_MESSAGE)).get(TensorTypeField.SHAPE)
    lengths = [
        dict(read_fields(dimension)).get(DimensionField.DIM_VALUE)
        for _, dimension in read_fields(shape or _EMPTY_MESSAGE)
    ]
    if not lengths:
        return None
    if len(lengths) != 2:
        raise ModelCorrupt(f"it takes {len(lengths)} dimensions, not a matrix with a row an item")
    rows, width = lengths
    if isinstance(rows, int):
        raise ModelCorrupt("it takes a fixed number of rows; export it with a dynamic first axis")
    return width if isinstance(width, int) else None


def _parse_node(message: Any) -> Node:
    operator = b""
    inputs, outputs, attributes = [], [], {}
    for field, value in read_fields(message):
        if field == NodeField.INPUT:
            inputs.append(as_bytes(value).tobytes())
        elif field == NodeField.OUTPUT:
            outputs.append(as_bytes(value).tobytes())
        elif field == NodeField.OP_TYPE:
            operator = as_bytes(value).tobytes()
        elif field == NodeField.ATTRIBUTE:
            name, attribute = _parse_attribute(value)
            attributes[name] = attribute
        elif field == NodeField.DOMAIN and as_bytes(value).tobytes() not in (b"", b"ai.onnx"):
            raise ModelCorrupt("it uses an operator from outside the standard ONNX set")
    if operator not in RULES:
        quoted = brief(str(operator, "utf-8", "replace"))
        raise ModelCorrupt(f"it uses the operator {quoted}, which models may not use")
    if operator == b"Cast" and attributes.get(b"to") == DataType.STRING:
        raise _holds_text()
    return Node(operator, inputs, outputs, attributes)


def _parse_attribute(message: Any) -> tuple[bytes, Any]:
    """Return an attribute's name and its value: an integer, bytes, a `Value` or a list.

    No shape depends on the value of a float, so floats become a list of as many zeros.
    """
    name = b""
    single: Any = None
    items: list[int] = []
    for field, value in read_fields(message):
        if field == AttributeField.NAME:
            name = as_bytes(value).tobytes()
        elif field == AttributeField.INT:
            integers = as_integers(value)
            single = integers[-1] if integers else 0
        elif field == AttributeField.STRING:
            single = as_bytes(value).tobytes()
        elif field in (AttributeField.TENSOR, AttributeField.TENSORS):
            if single is not None:  # Protobuf would merge the two into a tensor that we never saw.
                raise malformed()
            _, single = _parse_tensor(value)
        elif field in (AttributeField.FLOAT, AttributeField.FLOATS):
            dtype = _FLOAT_DTYPES[DataType.FLOAT]
            _check_finite(value, dtype)
            items += [0] * (len(value) // dtype.itemsize)
        elif field == AttributeField.INTS:
            items += as_integers(value)
        elif field in _FORBIDDEN_ATTRIBUTE_FIELDS:
            raise ModelCorrupt("it holds a subgraph or a sparse tensor")
    if name.startswith(b"value_string"):
        raise _holds_text()
    return name, items if single is None else single


def _parse_tensor(message: Any) -> tuple[bytes, Value]:
    """Return a tensor's name, and its shape with its contents if they could be sizes or axes."""
    name, data_type, raw_data = b"", 0, None
    shape: list[int] = []
    integer_fields = []
    for field, value in read_fields(message):
        if field == TensorField.DIMS:
            shape += as_integers(value)
        elif field == TensorField.DATA_TYPE and isinstance(value, int):
            data_type = value
        elif field == TensorField.NAME:
            name = as_bytes(value).tobytes()
        elif field == TensorField.RAW_DATA:
            raw_data = as_bytes(value)
        elif field == TensorField.FLOAT_DATA:
            _check_finite(value, _FLOAT_DTYPES[DataType.FLOAT])
        elif field == TensorField.DOUBLE_DATA:
            _check_finite(value, _FLOAT_DTYPES[DataType.DOUBLE])
        elif field in (TensorField.INT32_DATA, TensorField.INT64_DATA):
            integer_fields.append(value)
        elif field == TensorField.EXTERNAL_DATA or (
            field == TensorField.DATA_LOCATION and value != DataLocation.DEFAULT
        ):
            raise ModelCorrupt("it refers to ONNX external data; embed the weights")
    if len(shape) > MAX_RANK or (shape and min(shape) < 0):
        raise malformed()
    count = math.prod(shape)
    # onnxruntime allocates what a tensor says that it holds before it looks at the data.
    if count > _MAX_ELEMENTS_PER_BYTE * len(message):
        raise malformed()
    if data_type == DataType.STRING:
        raise _holds_text()

    integers: Sequence[int] | None = None
    if raw_data is not None and data_type in _FLOAT_DTYPES:
        _check_finite(raw_data, _FLOAT_DTYPES[data_type])
    elif data_type in _INTEGER_STRUCT_CODES and len(shape) < 2 and count <= MAX_TRACKED_INTEGERS:
        layout = f"<{count}{_INTEGER_STRUCT_CODES[data_type]}"
        if raw_data is None:
            integers = [integer for value in integer_fields for integer in as_integers(value)]
        elif len(raw_data) == struct.calcsize(layout):
            integers = struct.unpack(layout, raw_data)
    return name, Value(tuple(shape), integers)


def _check_finite(data: Any, dtype: np.dtype[Any]) -> None:
    if len(as_bytes(data)) % dtype.itemsize:
        raise malformed()
    is_finite = np.isfinite(np.frombuffer(data, dtype))
    # Searching the bytes for a zero is quicker than `is_finite.all()` on small tensors.
    if 0 in is_finite.tobytes():
        raise ModelCorrupt("it holds weights that are NaN or infinite")


def _holds_text() -> ModelCorrupt:
    return ModelCorrupt("it holds text, and models may compute only with numbers")
