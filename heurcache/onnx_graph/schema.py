"""The field numbers and constants of onnx.proto that we read or write, under their names there.

They are repeated here because importing `onnx` would double the time to a first pick. The classes
are only namespaces. They are not enums, whose members take longer to look up.
"""


class ModelField:
    GRAPH = 7
    OPSET_IMPORT = 8
    FUNCTIONS = 25


class OpsetField:
    DOMAIN = 1
    VERSION = 2


class GraphField:
    NODE = 1
    INITIALIZER = 5
    INPUT = 11
    OUTPUT = 12
    SPARSE_INITIALIZER = 15


class NodeField:
    INPUT = 1
    OUTPUT = 2
    OP_TYPE = 4
    ATTRIBUTE = 5
    DOMAIN = 7


class AttributeField:
    """onnx.proto calls the fields of single values `f`, `i`, `s`, `t` and `g`."""

    NAME = 1
    FLOAT = 2
    INT = 3
    STRING = 4
    TENSOR = 5
    GRAPH = 6
    FLOATS = 7
    INTS = 8
    TENSORS = 10
    GRAPHS = 11
    TYPE = 20
    SPARSE_TENSOR = 22
    SPARSE_TENSORS = 23


class AttributeType:
    INT = 2


class TensorField:
    DIMS = 1
    DATA_TYPE = 2
    FLOAT_DATA = 4
    INT32_DATA = 5
    INT64_DATA = 7
    NAME = 8
    RAW_DATA = 9
    DOUBLE_DATA = 10
    EXTERNAL_DATA = 13
    DATA_LOCATION = 14


class DataLocation:
    DEFAULT = 0


class DataType:
    FLOAT = 1
    INT32 = 6
    INT64 = 7
    STRING = 8
    FLOAT16 = 10
    DOUBLE = 11


class ValueInfoField:
    NAME = 1
    TYPE = 2


class TypeField:
    TENSOR_TYPE = 1


class TensorTypeField:
    ELEM_TYPE = 1
    SHAPE = 2


class DimensionField:
    DIM_VALUE = 1
