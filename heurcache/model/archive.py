"""The zip container of a model file.

Reading is done here, not by `zipfile`: importing that costs more than a whole load, and it lists
any number of members before they can be counted.
"""

import io
import struct
import zlib
from collections.abc import Mapping

from heurcache.errors import ModelCorrupt
from heurcache.text import brief

_MOST_MEMBERS = 16
_STORED, _DEFLATED = 0, 8

# The fields that matter of the end record, a directory entry and a member's own header.
_END = struct.Struct("<4s6xH4xI2x")
_ENTRY = struct.Struct("<4s6xH4xIIIHHH8xI")
_HEADER = struct.Struct("<4s22xHH")


def write_archive(members: Mapping[str, bytes]) -> bytes:
    """Return a zip with no timestamps, so that the same members give the same bytes."""
    import zipfile

    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            entry = zipfile.ZipInfo(name)
            entry.create_system, entry.external_attr = 3, 0o644 << 16
            # Weights barely shrink, and inflating them would be the slowest step of a load.
            shrinks = len(zlib.compress(content)) < 0.5 * len(content)
            archive.writestr(entry, content, _DEFLATED if shrinks else _STORED)
    return buffer.getvalue()


def read_archive(data: bytes, max_bytes: int) -> dict[str, bytes]:
    """Return the members, which may inflate to `max_bytes` in all, or raise `ModelCorrupt`."""
    if not data:
        raise ModelCorrupt("it is empty")
    if data.startswith(b"version https://git-lfs"):
        raise ModelCorrupt("it is a Git LFS pointer, not the model. Run `git lfs pull`.")
    if len(data) < _END.size or not data.startswith(b"PK\x05\x06", -_END.size):
        raise ModelCorrupt("it is truncated, or not a zip file")
    _, count, at = _END.unpack_from(data, -_END.size)
    if count > _MOST_MEMBERS:
        raise ModelCorrupt("its zip directory is damaged or lists too many members")
    members: dict[str, bytes] = {}
    room = max_bytes
    try:
        for _ in range(count):
            mark, method, crc, packed_size, size, *lengths, start = _ENTRY.unpack_from(data, at)
            at += _ENTRY.size
            name = data[at : at + lengths[0]].decode(errors="replace")
            at += sum(lengths)
            own_mark, *lengths = _HEADER.unpack_from(data, start)
            start += _HEADER.size + sum(lengths)
            if (mark, own_mark) != (b"PK\x01\x02", b"PK\x03\x04"):
                raise ModelCorrupt("its zip directory is damaged")
            if name in members:
                raise ModelCorrupt(f"it holds {brief(name)} twice")
            room -= size
            if room < 0:
                raise ModelCorrupt(f"it inflates past the size limit of {max_bytes >> 20} MiB")
            content = data[start : start + packed_size]
            if method == _DEFLATED:
                content = zlib.decompressobj(-zlib.MAX_WBITS).decompress(content, size + 1)
            elif method != _STORED:
                raise ModelCorrupt(f"its member {brief(name)} is neither stored nor deflated")
            if len(content) != size or zlib.crc32(content) != crc:
                raise ModelCorrupt(f"its member {brief(name)} is damaged: it fails its checksum")
            members[name] = content
    except (struct.error, zlib.error) as error:
        raise ModelCorrupt(f"its zip data is damaged: {error}") from error
    return members
