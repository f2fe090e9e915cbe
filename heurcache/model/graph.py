"""Vetting an ONNX graph, and extending one, on its protobuf bytes.

Importing `onnx` for this would double the time to a first pick. Field numbers are onnx.proto's.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from heurcache._runtime.text import brief
from heurcache.errors import ModelCorrupt

Floats = np.ndarray[Any, np.dtype[np.float32]]

MAX_NODES = 4096
_MAX_FIELDS = 65536  # In one message.

# No operator here loops, draws random numbers, or makes a tensor from a mere statement of its size.
OPERATORS = frozenset(
    b"""Abs Add And ArgMax ArgMin BatchNormalization Cast CastLike Ceil Celu Clip Concat Constant
    Cos CumSum DequantizeLinear Div Dropout Einsum Elu Equal Erf Exp Flatten Floor Gather
    GatherElements Gelu Gemm Greater GreaterOrEqual HardSigmoid HardSwish Identity IsNaN
    LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax LpNormalization MatMul Max Mean Min
    Mish Mod Mul Neg Not Or PRelu Pow Reciprocal ReduceL1 ReduceL2 ReduceLogSumExp ReduceMax
    ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape Round Selu Shape Sigmoid
    Sign Sin Slice Softmax Softplus Softsign Split Sqrt Squeeze Sub Sum Tanh Transpose Unsqueeze
    Where Xor""".split()
)
_FLOAT_TYPES = {1: "<f4", 10: "<f2", 11: "<f8"}
_HEAD = "heurcache/known"


def vet(model: bytes) -> list[str]:
    """Return the graph's output names, or raise `ModelCorrupt` if it is not safe to run."""
    outputs: list[str] = []
    nodes = 0
    for number, value in _fields(memoryview(model)):
        if number == 25:
            raise ModelCorrupt("it defines ONNX functions; inline them")
        if number != 7:
            continue
        for part, content in _fields(value):
            if part == 1:
                nodes += 1
                if nodes > MAX_NODES:
                    raise ModelCorrupt(f"it has more than {MAX_NODES} nodes")
                _vet_node(content)
            elif part == 5:
                _vet_tensor(content)
            elif part == 12:
                name = dict(_fields(content)).get(1)
                outputs.append(str(_blob(name), "utf-8", "replace"))
            elif part == 15:
                raise ModelCorrupt("it holds a sparse tensor")
    if not outputs:
        raise ModelCorrupt("it is not an ONNX graph with an output")
    return outputs


def with_head(model: bytes, products: Sequence[tuple[str, Floats]]) -> bytes:
    """Add a last output: the named outputs times their matrices, side by side.

    Protobuf merges concatenated messages, so the addition is simply appended.
    """
    graph = b""
    parts = [_HEAD] if len(products) == 1 else [f"{_HEAD}/{i}" for i in range(len(products))]
    for part, (source, matrix) in zip(parts, products, strict=True):
        tensor = b"".join(_number(1, size) for size in matrix.shape) + _number(2, 1)
        tensor += _text(8, f"{part}/matrix") + _text(9, matrix.astype("<f4").tobytes())
        graph += _text(5, tensor) + _node("MatMul", [source, f"{part}/matrix"], part)
    if len(parts) > 1:
        axis = _text(1, "axis") + _number(3, 1) + _number(20, 2)
        graph += _node("Concat", parts, _HEAD, _text(5, axis))
    float_tensor = _text(2, _text(1, _number(1, 1)))
    return model + _text(7, graph + _text(12, _text(1, _HEAD) + float_tensor))


def _vet_node(node: Any) -> None:
    for number, value in _fields(node):
        if number == 4 and bytes(_blob(value)) not in OPERATORS:
            operator = brief(str(value, "utf-8", "replace"))
            raise ModelCorrupt(f"it uses the operator {operator}, which models may not use")
        if number == 7 and bytes(_blob(value)) not in (b"", b"ai.onnx"):
            raise ModelCorrupt("it uses an operator from outside the standard ONNX set")
        if number == 5:
            for part, content in _fields(value):
                if part in (2, 7):
                    _vet_floats(content, "<f4")
                elif part in (5, 10):
                    _vet_tensor(content)
                elif part in (6, 11, 22, 23):
                    raise ModelCorrupt("it holds a subgraph or a sparse tensor")


def _vet_tensor(tensor: Any) -> None:
    data_type, raw = None, None
    for number, value in _fields(tensor):
        if number == 13 or (number == 14 and value != 0):
            raise ModelCorrupt("it refers to ONNX external data; embed the weights")
        if number in (4, 10):
            _vet_floats(value, "<f4" if number == 4 else "<f8")
        elif number == 2 and isinstance(value, int):
            data_type = value
        elif number == 9:
            raw = value
    if raw is not None and data_type in _FLOAT_TYPES:
        _vet_floats(raw, _FLOAT_TYPES[data_type])


def _vet_floats(data: Any, dtype: str) -> None:
    if len(_blob(data)) % np.dtype(dtype).itemsize:
        raise _malformed()
    if not np.isfinite(np.frombuffer(data, dtype)).all():
        raise ModelCorrupt("it holds weights that are NaN or infinite")


def _fields(message: Any) -> Iterator[tuple[int, Any]]:
    """Yield each field's number, and its value as an integer or as bytes."""
    at, end = 0, len(_blob(message))
    for _ in range(_MAX_FIELDS):
        if at == end:
            return
        tag, at = _varint(message, at)
        wire = tag & 7
        if wire in (0, 2):
            size, at = _varint(message, at)
            if wire == 0:
                yield tag >> 3, size
                continue
        else:
            size = {1: 8, 5: 4}.get(wire, end + 1)
        if at + size > end:
            raise _malformed()
        yield tag >> 3, message[at : at + size]
        at += size
    raise ModelCorrupt(f"one of its messages has more than {_MAX_FIELDS} fields")


def _varint(message: memoryview, at: int) -> tuple[int, int]:
    value = shift = 0
    for byte in message[at : at + 10]:
        value |= (byte & 127) << shift
        at += 1
        if byte < 128:
            return value, at
        shift += 7
    raise _malformed()


def _blob(value: object) -> memoryview:
    if not isinstance(value, memoryview):
        raise _malformed()
    return value


def _malformed() -> ModelCorrupt:
    return ModelCorrupt("it is not a well-formed ONNX graph")


def _node(operator: str, inputs: Sequence[str], output: str, attributes: bytes = b"") -> bytes:
    names = b"".join(_text(1, name) for name in inputs) + _text(2, output)
    return _text(1, names + _text(4, operator) + attributes)


def _number(field: int, value: int) -> bytes:
    return _encode_varint(field << 3) + _encode_varint(value)


def _text(field: int, value: str | bytes) -> bytes:
    data = value.encode() if isinstance(value, str) else value
    return _encode_varint(field << 3 | 2) + _encode_varint(len(data)) + data


def _encode_varint(value: int) -> bytes:
    out = bytearray()
    while value > 127:
        out.append(value & 127 | 128)
        value >>= 7
    return bytes([*out, value])
