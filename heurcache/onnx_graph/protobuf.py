"""Just enough of protobuf's wire format to read an untrusted ONNX graph and to append to one.

A message is a run of fields. Each field starts with a tag, which holds the field's number and its
wire type. Tags, integers and sizes are varints: seven bits to a byte, lowest first, with the top
bit set on every byte but the last.
"""

from typing import Any

from heurcache.errors import ModelCorrupt

# The most fields that one message may have, and the most bytes in one packed list of integers.
_MAX_FIELDS = 65536

# A tag's lowest bits are the wire type, and the rest are the field's number.
_WIRE_TYPE_BITS = 3
_WIRE_TYPE_MASK = 0b111
_VARINT = 0
_FIXED64 = 1
_LENGTH_DELIMITED = 2
_FIXED32 = 5

_PAYLOAD_BITS = 7
_PAYLOAD_MASK = 0x7F
_CONTINUES = 0x80
_MAX_VARINT_BYTES = 10


def read_fields(message: Any) -> list[tuple[int, Any]]:
    """Return the number and the value of each field. A value is an integer or a memoryview."""
    fields: list[tuple[int, Any]] = []
    offset, end = 0, len(as_bytes(message))
    for _ in range(_MAX_FIELDS):
        if offset == end:
            return fields
        # Most tags and sizes take one byte. Those are read here, because calling `_read_varint`
        # for each of them would double the time that it takes to vet a graph.
        tag = message[offset]
        if tag < _CONTINUES:
            offset += 1
        else:
            tag, offset = _read_varint(message, offset)
        number, wire_type = tag >> _WIRE_TYPE_BITS, tag & _WIRE_TYPE_MASK
        if wire_type in (_VARINT, _LENGTH_DELIMITED):
            if offset < end and (varint := message[offset]) < _CONTINUES:
                offset += 1
            else:
                varint, offset = _read_varint(message, offset)
            if wire_type == _VARINT:
                fields.append((number, varint))
                continue
            size = varint
        elif wire_type == _FIXED32:
            size = 4
        elif wire_type == _FIXED64:
            size = 8
        else:
            raise malformed()
        if offset + size > end:
            raise malformed()
        fields.append((number, message[offset : offset + size]))
        offset += size
    raise ModelCorrupt(f"one of its messages has more than {_MAX_FIELDS} fields")


def as_bytes(value: object) -> memoryview:
    """Return the value of a field that must hold bytes, a string or a message."""
    if not isinstance(value, memoryview):
        raise malformed()
    return value


def as_integers(value: Any) -> list[int]:
    """Return the signed 64-bit integers of a field, which holds one or packs several."""
    if isinstance(value, int):
        return [_signed(value)]
    if len(value) > _MAX_FIELDS:
        raise malformed()
    offset, integers = 0, []
    while offset < len(value):
        varint, offset = _read_varint(value, offset)
        integers.append(_signed(varint))
    return integers


def malformed() -> ModelCorrupt:
    return ModelCorrupt("it is not a well-formed ONNX graph")


def integer_field(number: int, value: int) -> bytes:
    """Encode a field that holds an integer, which must not be negative."""
    return _encode_varint(number << _WIRE_TYPE_BITS | _VARINT) + _encode_varint(value)


def bytes_field(number: int, value: str | bytes) -> bytes:
    """Encode a field that holds a string, bytes or an encoded message."""
    data = value.encode() if isinstance(value, str) else value
    tag = _encode_varint(number << _WIRE_TYPE_BITS | _LENGTH_DELIMITED)
    return tag + _encode_varint(len(data)) + data


def _signed(varint: int) -> int:
    """Read the lowest 64 bits as a number in two's complement."""
    return varint if varint < 2**63 else (varint + 2**63) % 2**64 - 2**63


def _read_varint(message: memoryview, offset: int) -> tuple[int, int]:
    """Return the varint at `offset`, and the offset that follows it."""
    value = shift = 0
    for byte in message[offset : offset + _MAX_VARINT_BYTES]:
        value |= (byte & _PAYLOAD_MASK) << shift
        offset += 1
        if byte < _CONTINUES:
            return value, offset
        shift += _PAYLOAD_BITS
    raise malformed()


def _encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value > _PAYLOAD_MASK:
        encoded.append(value & _PAYLOAD_MASK | _CONTINUES)
        value >>= _PAYLOAD_BITS
    encoded.append(value)
    return bytes(encoded)
