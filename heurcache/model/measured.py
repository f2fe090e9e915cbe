"""The winners of the problems that a model was trained on, kept whole and found in microseconds.

A problem's address is a stem, which many problems share, and a variant. Stems are sorted and
deflated in blocks, so a look-up inflates one block, and a match is exact. Even that is too slow
for every pick, so the problems that the network gets wrong also leave a 32-bit mark: a problem
whose mark is absent needs no look-up until someone asks whether it was measured. In a table every
problem leaves one, since callers mostly pass candidates of their own. A member with no marks tells
nothing.

The member is two little-endian uint32 (the count of marks, the header's length), the sorted marks,
the header (deflated JSON), and the blocks. A block has a line for each stem: the stem, the steps
between its variants' numbers, and their winners' indexes, with tabs between.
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

Address = tuple[str, str]

mark_of = zlib.crc32

_COUNTS = struct.Struct("<II")
_STEMS_IN_BLOCK = 32
# Stems that were looked up stay inflated: a few hundred bytes each, and never many long ones.
_MOST_STEMS, _LONG_LINE = 4096, 4096

_Stem = tuple["array[int]", "array[int]"]  # Its variants' numbers, and their winners.


class _Header(NamedTuple):
    variants: dict[str, int]
    first_stems: list[str]
    offsets: list[int]


class Winners:
    """Threads share it. Two of them may both read the header at first, to the same effect."""

    def __init__(self, member: bytes, candidates: int, path: str) -> None:
        self._candidates, self._path = candidates, path
        try:
            marks, header_bytes = _COUNTS.unpack_from(member)
            self._marks = np.frombuffer(member, "<u4", marks, _COUNTS.size).astype(np.uint32)
        except (struct.error, ValueError) as error:
            raise self._damaged(error) from error
        self._mark_list, self.has_marks = self._marks.data, marks > 0
        # Tells most problems that they have no mark with one read of memory.
        self._shift = 32 - min(max(1, marks).bit_length() + 3, 20)
        taken = np.zeros(1 << (32 - self._shift), np.uint8)
        taken[self._marks >> self._shift] = 1
        self._taken = taken.tobytes()
        rest = memoryview(member)[_COUNTS.size + self._marks.nbytes :]
        self._deflated_header, self._blocks = rest[:header_bytes], rest[header_bytes:]
        self._header: _Header | None = None
        self._stems: dict[str, _Stem] = {}

    def is_marked(self, row: bytes) -> bool:
        """Say whether the network's pick may not be this problem's measured winner."""
        mark = mark_of(row)
        if not self._taken[mark >> self._shift]:
            return False
        marks = self._mark_list
        place = bisect_left(marks, mark)
        return place < len(marks) and marks[place] == mark

    def marked(self, rows: Iterable[bytes]) -> NDArray[np.intp]:
        """Return the positions of the rows that are marked."""
        marks = np.fromiter(map(mark_of, rows), np.uint32)
        return np.flatnonzero(
            self._marks.take(self._marks.searchsorted(marks), mode="clip") == marks
        )

    def find(self, address: Address, compute_units: int | None) -> int | None:
        """Return the winner's index among the model's candidates, if the problem was measured."""
        stem, variant = address
        try:
            header = self._header = self._header or self._read_header()
            number = header.variants.get(variant)
            if number is None:
                return None
            numbers, winners = self._stems.get(stem) or self._read_stem(header, stem)
            for one in (header.variants.get(on_device(variant, compute_units), number), number):
                place = bisect_left(numbers, one)
                if place < len(numbers) and numbers[place] == one:
                    return range(self._candidates)[winners[place]]
            return None
        except (
            LookupError,
            OverflowError,
            RecursionError,
            TypeError,
            ValueError,
            zlib.error,
        ) as error:
            raise self._damaged(error) from error

    def _read_stem(self, header: _Header, stem: str) -> _Stem:
        block, line = bisect_right(header.first_stems, stem), b""
        if block:
            text = _inflate(self._blocks[header.offsets[block - 1] : header.offsets[block]])
            line = text.partition(f"\n{stem}\t".encode())[2].partition(b"\n")[0]
        steps, winners = (map(int, part.split()) for part in (line or b"\t").split(b"\t"))
        found = array("I", accumulate(steps)), array("I", winners)
        return remember(self._stems, stem, found, _MOST_STEMS if len(line) < _LONG_LINE else 1)

    def _read_header(self) -> _Header:
        variants, first_stems, offsets = json.loads(_inflate(self._deflated_header))
        return _Header({one: i for i, one in enumerate(variants)}, first_stems, offsets)

    def _damaged(self, error: Exception) -> ModelCorrupt:
        return ModelCorrupt(f"{self._path}: its member {MEASURED} is malformed: {error}")


def on_device(variant: str, compute_units: int | None) -> str:
    """Name the variant under which a device keeps a winner that differs from the arch's."""
    return f"{variant}@{compute_units}"


def pack_winners(winners: Mapping[Address, int], marks: Iterable[int]) -> bytes:
    """Return the member. A stem is ASCII, with no tab or line break."""
    variants = {one: i for i, one in enumerate(sorted({variant for _, variant in winners}))}
    by_stem: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for (stem, variant), winner in sorted(winners.items()):
        by_stem[stem].append((variants[variant], winner))
    lines = []
    for stem, found in by_stem.items():
        numbers, indexes = zip(*found, strict=True)
        steps = (now - before for before, now in pairwise((0, *numbers)))
        lines.append(f"\n{stem}\t{' '.join(map(str, steps))}\t{' '.join(map(str, indexes))}")
    blocks = [
        zlib.compress("".join(lines[start : start + _STEMS_IN_BLOCK]).encode(), 9)
        for start in range(0, len(lines), _STEMS_IN_BLOCK)
    ]
    offsets = list(accumulate(map(len, blocks), initial=0))
    listed = [list(variants), list(by_stem)[::_STEMS_IN_BLOCK], offsets]
    header = zlib.compress(json.dumps(listed).encode(), 9)
    sorted_marks = np.array(sorted(set(marks)), "<u4")
    counts = _COUNTS.pack(len(sorted_marks), len(header))
    return b"".join([counts, sorted_marks.tobytes(), header, *blocks])


def _inflate(data: memoryview) -> bytes:
    inflater = zlib.decompressobj()
    text = inflater.decompress(data, MAX_METADATA_BYTES)
    if not inflater.eof:
        raise ValueError("a part is cut short, or inflates past the limit")
    return text
