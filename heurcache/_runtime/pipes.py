"""Reading a pipe, which may never end.

Nothing tells an endless pipe from a long one, so the limits here lie far beyond any real log. They
are reached quickly all the same, because input that repeats itself is only counted as it arrives.
It is passed on to the reader, which is much slower, once the repetition has ended.
"""

from collections.abc import Iterator
from itertools import repeat
from typing import IO, Any

MAX_BYTES = 2**36
MAX_LINE_BYTES = 2**26
# The limits on a stretch of input that repeats the same text, and holds nothing else.
MAX_REPEATS = 2**24
MAX_REPEATED_BYTES = 2**31

_BLOCK_BYTES = 2**18  # Repeated text is noticed if it fits in a block twice.


def endless(evidence: str) -> OSError:
    """Return the error for a pipe that is taken to be endless. `open_bytes` adds its name."""
    return OSError(
        f"it seems to be endless, since {evidence}. If it does end, save it and give the file, "
        "which may be compressed."
    )


class PipeReader:
    """Passes on a pipe's content unchanged, and raises `OSError` once it exceeds a limit."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self._blocks = _within_limits(_read_blocks(pipe))
        self._unread = memoryview(b"")

    def readinto(self, buffer: Any) -> int:
        if not self._unread:
            self._unread = memoryview(next(self._blocks, b""))
        count = min(len(buffer), len(self._unread))
        buffer[:count] = self._unread[:count]
        self._unread = self._unread[count:]
        return count


def _within_limits(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Pass on the blocks. Those of a very long line are held back until it is known to end."""
    total_bytes = line_bytes = 0
    held: list[bytes] = []
    for block in blocks:
        held.append(block)
        total_bytes += len(block)
        line_bytes += len(block)
        if total_bytes > MAX_BYTES:
            raise endless(f"it is longer than {MAX_BYTES >> 30} GiB")
        if b"\n" in block or b"\r" in block:
            yield from held
            held, line_bytes = [], 0
        elif line_bytes > MAX_LINE_BYTES:
            raise endless(f"one of its lines is longer than {MAX_LINE_BYTES >> 20} MiB")
    yield from held


def _read_blocks(pipe: IO[bytes]) -> Iterator[bytes]:
    """Yield the content in blocks that are never empty, reading ahead through any repetition."""
    while block := pipe.read(_BLOCK_BYTES):
        if period := _period_of(block):
            # A block of whole periods equals the next one for as long as the repetition lasts.
            size = len(block) - len(block) % period
            repeated, remainder = block[:size], block[size:]
            block, count = remainder + pipe.read(size - len(remainder)), 1
            while block == repeated:
                count += 1
                if count * size > min(MAX_REPEATS * period, MAX_REPEATED_BYTES):
                    raise endless(f"it repeats the same text {count * size // period:,} times")
                block = pipe.read(size)
            yield from repeat(repeated, count)
        if block:
            yield block


def _period_of(block: bytes) -> int:
    """Return the length of the text that a full block repeats from end to end, or else 0."""
    if len(block) < _BLOCK_BYTES:
        return 0
    period = block.find(block[: len(block) // 2], 1)
    return period if period > 0 and block.startswith(block[period:]) else 0
