"""The measured winner of every problem that a model was trained on, found in microseconds.

A winner is stored under its problem's address (see `Family.address`). An address has two parts: a
stem that many problems share, such as a convolution's shape, and a variant, such as its batch size,
data type and direction. Stems are sorted and compressed in blocks, so a look-up decompresses only
one block. Whole addresses are compared, so a match is exact.

Even that look-up is too slow to make on every pick, so a filter comes first. It holds a mark, which
is the CRC-32 of a problem's row, for each problem on which the network may miss the measured
winner. A problem that is not marked needs no look-up until someone asks whether it was measured.
A table's model marks every problem, because its callers mostly pass candidates of their own. If the
file has no marks at all, the filter tells nothing, and every problem must be looked up.

The member `measured.bin` holds, in this order:

1. The number of marks and the length of the header, each a little-endian uint32.
2. The marks, as sorted little-endian uint32.
3. The header, as JSON compressed by zlib. It is a list of three lists: every variant, the first
   stem of each block, and the offsets at which the blocks start and the last one ends.
4. The blocks, each compressed by zlib. For each stem a block has a line break and then three fields
   with tabs between them: the stem, the numbers of its variants (each as the difference from the
   one before), and the index of each variant's winner among the model's candidates.
"""

import json
import struct
import zlib
from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from heurcache._runtime.sharing import remember
from heurcache.errors import ModelCorrupt
from heurcache.model.package import MAX_METADATA_BYTES, MEASURED

# A stem and a variant.
Address = tuple[str, str]

mark_of = zlib.crc32

_PREAMBLE = struct.Struct("<II")
_STEMS_PER_BLOCK = 32
_COMPRESSION_LEVEL = 9

_MARK_BITS = 32
# The table of marks' prefixes has at least 2**3 slots for each mark, so that most slots are empty.
_SPARE_PREFIX_BITS = 3
_MAX_PREFIX_BITS = 20

# Stems that were looked up stay parsed, at a few hundred bytes each. A stem with a long line
# displaces all the others, so that many long ones are never held at once.
_MAX_CACHED_STEMS = 4096
_LONG_LINE_BYTES = 4096

# The sorted numbers of a stem's variants, and the winner of each.
_StemEntry = tuple["array[int]", "array[int]"]

# Whatever reading a damaged header or block can raise.
_PARSE_ERRORS = (LookupError, OverflowError, RecursionError, TypeError, ValueError, zlib.error)


class _Header(NamedTuple):
    variant_numbers: dict[str, int]
    first_stems: list[str]
    block_offsets: list[int]


class Winners:
    """Reads `measured.bin`. The header and the blocks are parsed only when they are first needed.

    Threads share it without a lock. Two of them may both parse the header or a stem, and they then
    store equal results.
    """

    def __init__(self, member: bytes, candidates: int, path: str) -> None:
        self._candidate_count = candidates
        self._path = path
        try:
            mark_count, header_bytes = _PREAMBLE.unpack_from(member)
            self._marks = np.frombuffer(member, "<u4", mark_count, _PREAMBLE.size).astype(np.uint32)
        except (struct.error, ValueError) as error:
            raise self._damaged(error) from error
        self.has_marks = mark_count > 0
        # `bisect` is quicker on a memoryview than numpy is for a single mark.
        self._marks_view = self._marks.data

        # This table says which prefixes (top bits) occur among the marks. It shows most problems
        # to be unmarked with one read of memory.
        prefix_bits = min(max(1, mark_count).bit_length() + _SPARE_PREFIX_BITS, _MAX_PREFIX_BITS)
        self._prefix_shift = _MARK_BITS - prefix_bits
        prefix_occurs = np.zeros(2**prefix_bits, np.uint8)
        prefix_occurs[self._marks >> self._prefix_shift] = 1
        self._prefix_occurs = prefix_occurs.tobytes()

        rest = memoryview(member)[_PREAMBLE.size + self._marks.nbytes :]
        self._compressed_header = rest[:header_bytes]
        self._blocks = rest[header_bytes:]
        self._header: _Header | None = None
        self._cached_stems: dict[str, _StemEntry] = {}

    def is_marked(self, row: bytes) -> bool:
        """Say whether the network's pick for this problem could differ from a measured winner."""
        mark = mark_of(row)
        if not self._prefix_occurs[mark >> self._prefix_shift]:
            return False
        marks = self._marks_view
        position = bisect_left(marks, mark)
        return position < len(marks) and marks[position] == mark

    def marked(self, rows: Iterable[bytes]) -> NDArray[np.intp]:
        """Return the positions of the rows for which `is_marked` is true."""
        marks = np.fromiter(map(mark_of, rows), np.uint32)
        nearest = self._marks.take(self._marks.searchsorted(marks), mode="clip")
        return np.flatnonzero(nearest == marks)

    def find(self, address: Address, compute_units: int | None) -> int | None:
        """Return the winner's index among the model's candidates, if the problem was measured.

        A winner that was measured on a device with these compute units comes before the arch's.
        Raises `ModelCorrupt` if the member turns out to be damaged.
        """
        stem, variant = address
        try:
            header = self._header
            if header is None:
                header = self._header = self._read_header()
            arch_variant = header.variant_numbers.get(variant)
            if arch_variant is None:
                return None
            device_variant = header.variant_numbers.get(
                on_device(variant, compute_units), arch_variant
            )
            variants, winners = self._cached_stems.get(stem) or self._read_stem(header, stem)
            for wanted in (device_variant, arch_variant):
                position = bisect_left(variants, wanted)
                if position < len(variants) and variants[position] == wanted:
                    if winners[position] >= self._candidate_count:
                        raise IndexError("a winner is not one of the model's candidates")
                    return winners[position]
            return None
        except _PARSE_ERRORS as error:
            raise self._damaged(error) from error

    def _read_stem(self, header: _Header, stem: str) -> _StemEntry:
        """Parse and cache a stem's line. A stem that was never measured has no variants."""
        line = b""
        block = bisect_right(header.first_stems, stem) - 1
        if block >= 0:
            start, stop = header.block_offsets[block], header.block_offsets[block + 1]
            text = _decompress(self._blocks[start:stop])
            _, _, after_stem = text.partition(f"\n{stem}\t".encode())
            line, _, _ = after_stem.partition(b"\n")
        differences, winners = line.split(b"\t") if line else (b"", b"")
        entry = (
            array("I", accumulate(map(int, differences.split()))),
            array("I", map(int, winners.split())),
        )
        limit = _MAX_CACHED_STEMS if len(line) < _LONG_LINE_BYTES else 1
        return remember(self._cached_stems, stem, entry, limit)

    def _read_header(self) -> _Header:
        variants, first_stems, block_offsets = json.loads(_decompress(self._compressed_header))
        variant_numbers = {variant: number for number, variant in enumerate(variants)}
        return _Header(variant_numbers, first_stems, block_offsets)

    def _damaged(self, error: Exception) -> ModelCorrupt:
        return ModelCorrupt(f"{self._path}: its member {MEASURED} is malformed: {error}")


def on_device(variant: str, compute_units: int | None) -> str:
    """Return the variant under which a device's winner is stored if it differs from the arch's."""
    return f"{variant}@{compute_units}"


def pack_winners(winners: Mapping[Address, int], marks: Iterable[int]) -> bytes:
    """Return the content of `measured.bin`. Stems must be ASCII, with no tab or line break."""
    variants = sorted({variant for _, variant in winners})
    variant_numbers = {variant: number for number, variant in enumerate(variants)}
    winners_by_stem: dict[str, dict[int, int]] = defaultdict(dict)
    for (stem, variant), winner in sorted(winners.items()):
        winners_by_stem[stem][variant_numbers[variant]] = winner

    lines = [_line_of(stem, stem_winners) for stem, stem_winners in winners_by_stem.items()]
    blocks = [
        zlib.compress("".join(lines[start : start + _STEMS_PER_BLOCK]).encode(), _COMPRESSION_LEVEL)
        for start in range(0, len(lines), _STEMS_PER_BLOCK)
    ]
    first_stems = list(winners_by_stem)[::_STEMS_PER_BLOCK]
    block_offsets = list(accumulate(map(len, blocks), initial=0))
    header_json = json.dumps([variants, first_stems, block_offsets])
    header = zlib.compress(header_json.encode(), _COMPRESSION_LEVEL)

    sorted_marks = np.array(sorted(set(marks)), "<u4")
    preamble = _PREAMBLE.pack(len(sorted_marks), len(header))
    return b"".join([preamble, sorted_marks.tobytes(), header, *blocks])


def _line_of(stem: str, winners: Mapping[int, int]) -> str:
    """Write a stem's line, given the winner for each variant's number in increasing order."""
    differences = " ".join(str(number - before) for before, number in pairwise((0, *winners)))
    indexes = " ".join(map(str, winners.values()))
    return f"\n{stem}\t{differences}\t{indexes}"


def _decompress(data: memoryview) -> bytes:
    decompressor = zlib.decompressobj()
    text = decompressor.decompress(data, MAX_METADATA_BYTES)
    if not decompressor.eof:
        raise ValueError("a part is cut short, or inflates past the limit")
    return text
