"""Vetting an ONNX graph, and extending one, on its protobuf bytes.

Importing `onnx` for this would double the time to a first pick. Field numbers are onnx.proto's.
"""

import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from heurcache._runtime.arrays import Floats
from heurcache._runtime.text import brief
from heurcache.errors import ModelCorrupt
from heurcache.onnx_graph.cost import MAX_RANK, MOST_FOLLOWED, ROWS, RULES, Node, Value, check_cost

MAX_NODES = 4096
_MAX_FIELDS = 65536  # In one message.

_FLOAT_TYPES: dict[int, np.dtype[Any]] = {
    1: np.dtype("<f4"),
    10: np.dtype("<f2"),
    11: np.dtype("<f8"),
}
_INTEGER_TYPES = {6: "i", 7: "q"}
_STRING_TYPE = 8
_NOTHING = memoryview(b"")
_HEAD = "heurcache/known"


class _Graph(NamedTuple):
    nodes: list[Node]
    constants: dict[bytes, Value]
    widths: dict[bytes, int | None]  # Of each input, where it states one.
    outputs: list[bytes]


def vet(model: bytes, widths: Sequence[int]) -> list[str]:
    """Return the graph's output names, or raise `ModelCorrupt` if it is not safe to run.

    `widths` are those of the matrices that it will be given.
    """
    graph = _read_graph(model)
    if len(graph.widths) != len(widths):
        raise ModelCorrupt(f"it has {len(graph.widths)} inputs, not {len(widths)}")
    inputs = {}
    for (name, stated), width in zip(graph.widths.items(), widths, strict=True):
        if stated not in (None, width):
            raise ModelCorrupt(f"it takes a width of {stated}, but is given {width}")
        inputs[name] = Value((ROWS, width))
    check_cost(graph.constants | inputs, graph.nodes, graph.outputs)
    return [str(name, "utf-8", "replace") for name in graph.outputs]


def stated_widths(model: bytes) -> list[int | None]:
    """Return the width of each input, where the graph states one. Raises `ModelCorrupt`."""
    return list(_read_graph(model).widths.values())


def adds_its_inputs(model: bytes) -> bool:
    """Say whether a vetted graph reads only the sum of its two inputs.

    One row of either may then stand for many.
    """
    graph = _read_graph(model)
    readers = [node for node in graph.nodes if graph.widths.keys() & node.inputs]
    found = [(node.operator, sorted(node.inputs)) for node in readers]
    return found == [(b"Add", sorted(graph.widths))] and not graph.widths.keys() & graph.outputs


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


def _read_graph(model: bytes) -> _Graph:
    nodes: list[Node] = []
    given: dict[bytes, Value] = {}
    inputs: dict[bytes, Any] = {}
    outputs: list[bytes] = []
    for number, value in _fields(memoryview(model)):
        if number == 25:
            raise ModelCorrupt("it defines ONNX functions; inline them")
        if number != 7:
            continue
        for part, content in _fields(value):
            if part == 1:
                if len(nodes) == MAX_NODES:
                    raise ModelCorrupt(f"it has more than {MAX_NODES} nodes")
                nodes.append(_read_node(content))
            elif part == 5:
                name, tensor = _read_tensor(content)
                if given.setdefault(name, tensor) is not tensor:
                    raise ModelCorrupt("two of its constants have one name")
            elif part in (11, 12):
                info = dict(_fields(content))
                name = _blob(info.get(1)).tobytes()
                if part == 11:
                    inputs[name] = info.get(2)
                else:
                    outputs.append(name)
            elif part == 15:
                raise ModelCorrupt("it holds a sparse tensor")
    if not outputs:
        raise ModelCorrupt("it is not an ONNX graph with an output")
    widths = {name: _stated_width(one) for name, one in inputs.items() if name not in given}
    return _Graph(nodes, given, widths, outputs)


def _stated_width(its_type: Any) -> int | None:
    tensor = dict(_fields(its_type or _NOTHING)).get(1)
    shape = dict(_fields(tensor or _NOTHING)).get(2)
    lengths = [dict(_fields(axis)).get(1) for _, axis in _fields(shape or _NOTHING)]
    if lengths and len(lengths) != 2:
        raise ModelCorrupt(f"it takes {len(lengths)} dimensions, not a matrix with a row an item")
    if lengths and isinstance(lengths[0], int):
        raise ModelCorrupt("it takes a fixed number of rows; export it with a dynamic first axis")
    return lengths[1] if lengths and isinstance(lengths[1], int) else None


def _read_node(message: Any) -> Node:
    operator, inputs, outputs, attributes = b"", [], [], {}
    for number, value in _fields(message):
        if number == 1:
            inputs.append(_blob(value).tobytes())
        elif number == 2:
            outputs.append(_blob(value).tobytes())
        elif number == 4:
            operator = _blob(value).tobytes()
        elif number == 5:
            name, attribute = _read_attribute(value)
            attributes[name] = attribute
        elif number == 7 and _blob(value).tobytes() not in (b"", b"ai.onnx"):
            raise ModelCorrupt("it uses an operator from outside the standard ONNX set")
    if operator not in RULES:
        spelt = brief(str(operator, "utf-8", "replace"))
        raise ModelCorrupt(f"it uses the operator {spelt}, which models may not use")
    if operator == b"Cast" and attributes.get(b"to") == _STRING_TYPE:
        raise _text_refused()
    return Node(operator, inputs, outputs, attributes)


def _read_attribute(message: Any) -> tuple[bytes, Any]:
    """Return its name, and an integer, bytes, a `Value` or a list. A float's value is not kept."""
    name = b""
    listed: list[int] = []
    single: Any = None
    for number, value in _fields(message):
        if number == 1:
            name = _blob(value).tobytes()
        elif number == 3:
            (single,) = _integers(value)[-1:] or [0]
        elif number == 4:
            single = _blob(value).tobytes()
        elif number in (5, 10):
            if single is not None:  # Protobuf would merge the two.
                raise _malformed()
            single = _read_tensor(value)[1]
        elif number in (2, 7):
            _vet_floats(value, _FLOAT_TYPES[1])
            listed += bytes(len(value) // 4)
        elif number == 8:
            listed += _integers(value)
        elif number in (6, 11, 22, 23):
            raise ModelCorrupt("it holds a subgraph or a sparse tensor")
    if name.startswith(b"value_string"):
        raise _text_refused()
    return name, listed if single is None else single


def _read_tensor(message: Any) -> tuple[bytes, Value]:
    name, data_type, raw, shape, listed = b"", 0, None, [], []
    for number, value in _fields(message):
        if number == 1:
            shape += _integers(value)
        elif number == 2 and isinstance(value, int):
            data_type = value
        elif number == 8:
            name = _blob(value).tobytes()
        elif number == 9:
            raw = _blob(value)
        elif number in (4, 10):
            _vet_floats(value, _FLOAT_TYPES[1 if number == 4 else 11])
        elif number in (5, 7):
            listed.append(value)
        elif number == 13 or (number == 14 and value != 0):
            raise ModelCorrupt("it refers to ONNX external data; embed the weights")
    count = math.prod(shape[:MAX_RANK])
    # onnxruntime allocates what a tensor says that it holds before it looks at the data.
    if len(shape) > MAX_RANK or (shape and min(shape) < 0) or count > 4 * len(message):
        raise _malformed()
    if data_type == _STRING_TYPE:
        raise _text_refused()
    numbers: Sequence[int] | None = None
    if raw is not None and data_type in _FLOAT_TYPES:
        _vet_floats(raw, _FLOAT_TYPES[data_type])
    elif data_type in _INTEGER_TYPES and len(shape) < 2 and count <= MOST_FOLLOWED:
        layout = f"<{count}{_INTEGER_TYPES[data_type]}"
        if raw is None:
            numbers = [number for value in listed for number in _integers(value)]
        elif len(raw) == struct.calcsize(layout):
            numbers = struct.unpack(layout, raw)
    return name, Value(tuple(shape), numbers)


def _integers(value: Any) -> list[int]:
    """Return the signed integers of one field, which holds one or packs several."""
    if isinstance(value, int):
        return [value if value < 2**63 else (value + 2**63) % 2**64 - 2**63]
    if len(value) > _MAX_FIELDS:
        raise _malformed()
    at, found = 0, []
    while at < len(value):
        number, at = _varint(value, at)
        found += _integers(number)
    return found


def _vet_floats(data: Any, dtype: np.dtype[Any]) -> None:
    if len(_blob(data)) % dtype.itemsize:
        raise _malformed()
    if 0 in np.isfinite(np.frombuffer(data, dtype)).tobytes():  # Quicker than `all` on a few.
        raise ModelCorrupt("it holds weights that are NaN or infinite")


def _fields(message: Any) -> list[tuple[int, Any]]:
    """Return each field's number, and its value as an integer or as bytes."""
    fields: list[tuple[int, Any]] = []
    at, end = 0, len(_blob(message))
    for _ in range(_MAX_FIELDS):
        if at == end:
            return fields
        # Most tags and sizes take one byte, and a call for each would double the time of a vetting.
        tag = message[at]
        at += 1
        if tag > 127:
            tag, at = _varint(message, at - 1)
        wire = tag & 7
        if wire not in (0, 2):
            size = {1: 8, 5: 4}.get(wire, end + 1)
        elif at < end and (size := message[at]) < 128:
            at += 1
        else:
            size, at = _varint(message, at)
        if wire == 0:
            fields.append((tag >> 3, size))
            continue
        if at + size > end:
            raise _malformed()
        fields.append((tag >> 3, message[at : at + size]))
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


def _text_refused() -> ModelCorrupt:
    return ModelCorrupt("it holds text, and models may compute only with numbers")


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
