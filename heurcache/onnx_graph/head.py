"""Adding a last layer (a head) to a serialised ONNX graph.

This happens whenever a model is loaded. It writes protobuf directly, and not through
`GraphBuilder`, because importing `onnx` would double the time to a first pick.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from heurcache._runtime.arrays import Floats
from heurcache.onnx_graph.protobuf import bytes_field, integer_field, read_fields
from heurcache.onnx_graph.schema import (
    AttributeField,
    AttributeType,
    DataType,
    GraphField,
    ModelField,
    NodeField,
    OpsetField,
    TensorField,
    TensorTypeField,
    TypeField,
    ValueInfoField,
)

_HEAD_OUTPUT = "heurcache/known"

# A matrix that is too large for the processor's cache, and is nearly all zeros, is multiplied by
# looking up its nonzero entries. One look-up takes about as long as ten entries of a dense product.
_MIN_SPARSE_SIZE = 2**17
_MAX_SPARSE_DENSITY = 1 / 32
# A sparse product holds several values for each entry and each row. The head is added after the
# graph's cost has been checked, so this limit keeps those values within about `cost.MAX_VALUES`.
_MAX_SPARSE_ENTRIES = 2**15
# The nodes of a sparse product have their present form since this opset.
_MIN_SPARSE_OPSET = 13
_DATA_TYPES = {"float32": DataType.FLOAT, "int32": DataType.INT32, "int64": DataType.INT64}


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
        if _is_sparse(matrix) and _opset_of(model) >= _MIN_SPARSE_OPSET:
            graph += _sparse_product(source, matrix, result_name)
        else:
            graph += _constant(f"{result_name}/matrix", np.asarray(matrix, np.float32))
            graph += _node("MatMul", [source, f"{result_name}/matrix"], result_name)
    if len(products) > 1:
        graph += _node("Concat", result_names, _HEAD_OUTPUT, _integer_attribute("axis", 1))
    graph += _float_output(_HEAD_OUTPUT)
    # Protobuf merges messages that are concatenated, so the addition is simply appended.
    return model + bytes_field(ModelField.GRAPH, graph)


def _is_sparse(matrix: Floats) -> bool:
    if matrix.size < _MIN_SPARSE_SIZE:
        return False
    # One column settles it for nearly every dense matrix, without reading the rest.
    if np.count_nonzero(matrix[:, 0]) > _MAX_SPARSE_DENSITY * len(matrix):
        return False
    entries = int(np.count_nonzero(matrix))
    return entries <= _MAX_SPARSE_DENSITY * matrix.size and entries <= _MAX_SPARSE_ENTRIES


def _opset_of(model: bytes) -> int:
    """Return the version of the standard operators that a vetted model uses."""
    for number, value in read_fields(memoryview(model)):
        if number == ModelField.OPSET_IMPORT and isinstance(value, memoryview):
            opset = dict(read_fields(value))
            version = opset.get(OpsetField.VERSION)
            if opset.get(OpsetField.DOMAIN, b"") in (b"", b"ai.onnx") and isinstance(version, int):
                return version
    return 0


def _sparse_product(source: str, matrix: Floats, result_name: str) -> bytes:
    """Return nodes that compute `source @ matrix` from the nonzero entries of the matrix.

    A model that learnt from winners has such a matrix: each candidate weighs a few of about a
    thousand values. Columns with about the same number of entries are padded to one length, and
    are summed together.
    """
    fields: list[bytes] = []

    def constant(array: NDArray[Any]) -> str:
        name = f"{result_name}/{len(fields)}"
        fields.append(_constant(name, array))
        return name

    def node(operator: str, *inputs: str, output: str = "", **attributes: int) -> str:
        output = output or f"{result_name}/{len(fields)}"
        encoded = b"".join(_integer_attribute(name, value) for name, value in attributes.items())
        fields.append(_node(operator, inputs, output, encoded))
        return output

    # GatherElements is five times as fast as Gather, but it needs a row of indexes for each row of
    # data. Adding a column of zeros to the indexes repeats them.
    first_column = node("Gather", source, constant(np.zeros(1, np.int64)), axis=1)
    integers = node("Cast", first_column, to=DataType.INT32)
    zeros = node("Mul", integers, constant(np.zeros(1, np.int32)))

    def take(table: str, columns: NDArray[np.intp], output: str = "") -> str:
        indexes = node("Add", zeros, constant(columns.astype(np.int32).reshape(1, -1)))
        return node("GatherElements", table, indexes, output=output, axis=1)

    is_nonzero = matrix.T != 0
    entry_counts = np.maximum(is_nonzero.sum(axis=1), 1)
    bucket_of = np.ceil(np.log2(entry_counts)).astype(np.intp)
    sums = []
    for bucket in sorted(set(bucket_of.tolist())):
        columns = np.flatnonzero(bucket_of == bucket)
        # Each column's nonzero entries sort first, and some of its zeros follow as padding.
        rows = np.argsort(~is_nonzero[columns], kind="stable")[:, : entry_counts[columns].max()]
        weights = matrix[rows, columns[:, None]].astype(np.float32)
        terms = node("Mul", take(source, rows), constant(weights.reshape(1, -1)))
        terms = node("Reshape", terms, constant(np.array([-1, *rows.shape], np.int64)))
        sums.append(node("ReduceSum", terms, constant(np.array([2], np.int64)), keepdims=0))
    bucket_order = np.argsort(bucket_of, kind="stable")
    take(node("Concat", *sums, axis=1), np.argsort(bucket_order), result_name)
    return b"".join(fields)


def _constant(name: str, array: NDArray[Any]) -> bytes:
    little_endian = array.astype(array.dtype.newbyteorder("<"), copy=False)
    tensor = b"".join(integer_field(TensorField.DIMS, length) for length in array.shape)
    tensor += integer_field(TensorField.DATA_TYPE, _DATA_TYPES[array.dtype.name])
    tensor += bytes_field(TensorField.NAME, name)
    tensor += bytes_field(TensorField.RAW_DATA, little_endian.tobytes())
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
