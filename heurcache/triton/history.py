"""What one kernel has timed on one kind of device, kept as a recorded table."""

import heapq
import math
import os
import zlib
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from heurcache.errors import InvalidInput
from heurcache.families.table.values import Value, meaning
from heurcache.formats.tables.append import Appender
from heurcache.formats.tables.table import read_table
from heurcache.triton.launch import TIME_COLUMN, Row, Warnings

Times = dict[int, float]

_LOCK_FILES = 256
# Far longer than a search takes. After it a rank tunes alone, rather than hang behind a stuck one.
_LONGEST_WAIT_S = 600
_UNLIKE = 2.0  # Another type or flag is as far off as a size four times as large.


def default_folder() -> Path:
    """Read anew for each key, so a program may set the variables after importing heurcache."""
    if named := os.environ.get("HEURCACHE_TRITON_DIR"):
        return Path(named).expanduser()
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "heurcache")


class History:
    """Times by problem and by place in `candidates`. One thread at a time may use it.

    Processes may share the file. A fault of the disk is logged, and memory then serves alone.
    """

    def __init__(
        self, path: Path, problem: Iterable[str], candidates: Sequence[Row], warn: Warnings
    ) -> None:
        self._table, self._warn = Appender(path), warn
        self.path = self._table.path
        self._problem = list(problem)
        self._config = list(dict.fromkeys(name for one in candidates for name in one))
        self._places: dict[Hashable, int] = {}
        for place, one in enumerate(candidates):
            self._places.setdefault(_cells(one, self._config), place)
        self._times: dict[tuple[Value, ...], Times] = {}

    def place(self, candidate: Row) -> int:
        """Return the place of the first candidate that a table cannot tell from this one."""
        return self._places[_cells(candidate, self._config)]

    def times(self, problem: Row) -> Times:
        """Return what is known of `problem`, with inf for a failure. `add` and `read` extend it."""
        return self._times.setdefault(_cells(problem, self._problem), {})

    def nearest(self, problem: Row, count: int) -> list[Times]:
        """Return the times of the other problems that are most like this one."""
        own = _cells(problem, self._problem)
        others = (one for one, times in self._times.items() if times and one != own)
        chosen = heapq.nsmallest(count, others, key=lambda one: sum(map(_distance, one, own)))
        return [self._times[one] for one in chosen]

    def add(self, row: Row) -> None:
        self._take(row)
        try:
            self._table.append(row)
        except InvalidInput as error:
            self._warn("write", f"its timings will not outlast this process: {error}")

    @contextmanager
    def claim(self, problem: Row) -> Iterator[None]:
        """Wait for any process that is tuning `problem`, take up its rows, and keep others out."""
        name = repr((self.path.name, _cells(problem, self._problem))).encode()
        path = self.path.parent / ".locks" / str(zlib.crc32(name) % _LOCK_FILES)
        with ExitStack() as stack:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(path, _LONGEST_WAIT_S))
            except (OSError, NotImplementedError) as error:  # filelock's Timeout is an OSError.
                self._warn("lock", f"tuning without regard to other processes: {error}")
            self._read()
            yield

    def _read(self) -> None:
        import fcntl  # Windows lacks it, and Triton too.

        with suppress(OSError), open(self.path, "rb") as stream:
            with suppress(OSError):
                fcntl.flock(stream, fcntl.LOCK_SH)  # No row is half written meanwhile.
            if not stream.read(1):
                return
            try:
                wanted = list(dict.fromkeys([*self._problem, *self._config, TIME_COLUMN]))
                rows = list(read_table(self.path, wanted).mappings())
            except InvalidInput as error:
                aside = self.path.with_suffix(".damaged")
                self._warn("read", f"tuning afresh, and moving the table to {aside}: {error}")
                self.path.replace(aside)
                return
            for row in rows:
                self._take(row)

    def _take(self, row: Row) -> None:
        place, time = self._places.get(_cells(row, self._config)), row[TIME_COLUMN]
        if place is not None and isinstance(time, (int, float)):
            self.times(row).setdefault(place, time if time > 0 else math.inf)


def _cells(row: Row, names: Sequence[str]) -> tuple[Value, ...]:
    return tuple(meaning(row.get(name)) for name in names)


def _distance(one: Value, other: Value) -> float:
    if isinstance(one, (int, float)) and isinstance(other, (int, float)) and min(one, other) > 0:
        return abs(math.log2(one) - math.log2(other))
    return 0 if one == other else _UNLIKE
