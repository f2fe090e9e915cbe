"""Adding a last layer (a head) to a serialised ONNX graph.

This happens whenever a model is loaded. It writes protobuf directly, and not through
`GraphBuilder`, because importing `onnx` would double the time to a first pick.
"""

from collections.abc import Sequence

from heurcache._runtime.arrays import Floats
from heurcache.onnx_graph.protobuf import bytes_field, integer_field
from heurcache.onnx_graph.schema import (
    AttributeField,
    AttributeType,
    DataType,
    GraphField,
    ModelField,
    NodeField,
    TensorField,
    TensorTypeField,
    TypeField,
    ValueInfoField,
)

_HEAD_OUTPUT = "heurcache/known"


def with_head(model: bytes, products: Sequence[tuple[str, Floats]]) -> bytes:
    """Return the model with one more output, which comes after its own.

    Each of `products` is the name of a value and a matrix to multiply it by. The new output holds
    the results side by side.
    """
    if len(products) == 1:
        result_names = [_HEAD_OUTPUT]
    else:
        result_names = [f"{_HEAD_OUTPUT}/{index}" for index in range(len(products))]
    graph = b""
    for result_name, (source, matrix) in zip(result_names, products, strict=True):
        matrix_name = f"{result_name}/matrix"
        graph += _constant(matrix_name, matrix)
        graph += _node("MatMul", [source, matrix_name], result_name)
    if len(products) > 1:
        graph += _node("Concat", result_names, _HEAD_OUTPUT, _integer_attribute("axis", 1))
    graph += _float_output(_HEAD_OUTPUT)
    # Protobuf merges messages that are concatenated, so the addition is simply appended.
    return model + bytes_field(ModelField.GRAPH, graph)


def _constant(name: str, matrix: Floats) -> bytes:
    tensor = b"".join(integer_field(TensorField.DIMS, length) for length in matrix.shape)
    tensor += integer_field(TensorField.DATA_TYPE, DataType.FLOAT)
    tensor += bytes_field(TensorField.NAME, name)
    tensor += bytes_field(TensorField.RAW_DATA, matrix.astype("<f4").tobytes())
    return bytes_field(GraphField.INITIALIZER, tensor)


def _node(operator: str, inputs: Sequence[str], output: str, attributes: bytes = b"") -> bytes:
    node = b"".join(bytes_field(NodeField.INPUT, name) for name in inputs)
    node += bytes_field(NodeField.OUTPUT, output)
    node += bytes_field(NodeField.OP_TYPE, operator)
    return bytes_field(GraphField.NODE, node + attributes)


def _integer_attribute(name: str, value: int) -> bytes:
    attribute = bytes_field(AttributeField.NAME, name)
    attribute += integer_field(AttributeField.INT, value)
    attribute += integer_field(AttributeField.TYPE, AttributeType.INT)
    return bytes_field(NodeField.ATTRIBUTE, attribute)


def _float_output(name: str) -> bytes:
    tensor_type = integer_field(TensorTypeField.ELEM_TYPE, DataType.FLOAT)
    info = bytes_field(ValueInfoField.NAME, name)
    info += bytes_field(ValueInfoField.TYPE, bytes_field(TypeField.TENSOR_TYPE, tensor_type))
    return bytes_field(GraphField.OUTPUT, info)
