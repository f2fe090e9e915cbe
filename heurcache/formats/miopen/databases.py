"""Reading MIOpen's find-dbs (solvers' times) and perf-dbs (tuned configurations)."""

import io
import logging
import math
import re
import sqlite3
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import IO, NamedTuple, TextIO, cast

from heurcache._runtime.files import StrPath, label, open_text
from heurcache.devices.names import arch_of_database
from heurcache.errors import InvalidInput, InvalidProblem
from heurcache.families.base import Record
from heurcache.families.conv import CONV
from heurcache.families.conv.convolution import recast
from heurcache.families.conv.keys import (
    PERF_FIELDS,
    is_find_key,
    is_perf_key,
    parse_find_key,
    parse_perf_key,
    without_strides,
)
from heurcache.families.conv.problem import ConvProblem
from heurcache.formats.base import Dataset, Format, ReadOptions
from heurcache.formats.miopen.guesses import Item, guesses_in, is_guessed_time

_log = logging.getLogger(__name__)

# A record with every solver that MIOpen has takes some 10,000 characters.
MAX_LINE = 2**20

SQLITE_MAGIC = b"SQLite format 3\0"
MAX_BYTES = 2**30  # MIOpen's largest perf-db is under a tenth of this.

_QUERY = (
    f"SELECT perf_db.solver, perf_db.params, {', '.join(f'config.{one}' for one in PERF_FIELDS)} "
    "FROM perf_db LEFT JOIN config ON perf_db.config = config.id ORDER BY perf_db.rowid"
)

_DATABASE_SUFFIXES = {"db", "udb", "fdb", "ufdb"}

_DAMAGED_LINE = "damaged line"
_DAMAGED_ITEM = "damaged item"
_GUESS = "exported prediction"
_NO_TIME = "time of zero or less"
_IMPOSSIBLE = "impossible shape"
_NOT_PACKED = "tensors not packed"
_REPEATED_KEY = "repeated key"
_REPEATED_SOLVER = "repeated solver"


class _Databases:
    def accepts(self, prefix: str) -> bool:
        keys = re.findall(r"(?m)^\s*([\w-]+)\s*=[^:=\n]+:", prefix)
        return prefix.startswith(SQLITE_MAGIC.decode()) or any(
            is_find_key(key) or is_perf_key(key) for key in keys
        )

    def read(self, paths: Sequence[str], options: ReadOptions) -> list[Dataset]:
        datasets = [dataset for path in paths for dataset in read_database(path)]
        if not datasets:
            raise InvalidInput(
                f"{', '.join(map(label, paths))}: no measurement, only the guesses that "
                "`heurcache export miopen` wrote. `heurcache plan --budget` says how to measure."
            )
        return datasets


DATABASES: Format = _Databases()


def is_database(path: StrPath) -> bool:
    """Say whether a file is a database, even if its first lines do not show it.

    It is one if it is named as MIOpen names its databases, or if any line starts with a key.
    Raises `InvalidInput` if the file cannot be read.
    """
    if _DATABASE_SUFFIXES.intersection(Path(path).name.lower().split(".")[1:]):
        return True
    return any(_is_key(without_strides(key)) for key, _ in records_in(path))


def _is_key(text: str) -> bool:
    return is_find_key(text) or is_perf_key(text)


def read_database(path: StrPath) -> list[Dataset]:
    """Read a find-db or a perf-db, text or SQLite, compressed or not. Its content tells which.

    A find-db gives one dataset, with solvers and times in the file's order. A perf-db gives one for
    each solver, of its tuned winners. Exported guesses are left out, and may be all there is.
    Raises `InvalidInput` if the file cannot be read or holds no sound record.
    """
    reader = _Reader(guesses_in(path))
    for key, items in records_in(path):
        reader.add(key, items)
    name, skipped = label(path), reader.skipped
    summary = f"{name}: {_count(sum(map(len, reader.records.values())), 'record')}"
    if skipped:
        summary += "; skipped " + ", ".join(_count(n, cause) for cause, n in skipped.most_common())
    if not reader.records and _GUESS in skipped:
        _log.warning("%s", summary)
    elif not reader.records:
        raise InvalidInput(
            f"{summary if skipped else f'{name}: it is empty'}. "
            "Expected a MIOpen find-db or perf-db: lines of key=solver:values, or SQLite."
        )
    return [
        Dataset(CONV, (name,), solver, records, arch_of_database(path), skipped, summary)
        for solver, records in reader.records.items()
    ]


def records_in(path: StrPath) -> Iterator[tuple[str, list[str]]]:
    """Yield each key of any database with its `solver:values` items, unchecked."""
    with open_text(path) as text:
        stream = cast(io.BufferedReader, text.buffer)
        if stream.peek(len(SQLITE_MAGIC)).startswith(SQLITE_MAGIC):
            yield from read_sqlite(path, stream)
        else:
            for line in _lines(text):
                key, _, value = line.partition("=")
                yield key.strip().lstrip("\ufeff"), value.split(";")


class Timing(NamedTuple):
    """One item of a find-db's record."""

    solver: str
    time_ms: float
    workspace_bytes: int
    is_guess: bool

    @property
    def is_measured(self) -> bool:
        """False for our own guesses, and for the times of 0 that AMD's databases hold."""
        return self.time_ms > 0 and not self.is_guess


def parse_timing(item: str) -> Timing | None:
    """Read `solver:time,workspace,algorithm`, or return `None` if it is damaged."""
    solver, _, values = item.strip().partition(":")
    fields = values.split(",")
    if solver.startswith("miopenConvolution"):  # The old form, keyed by algorithm.
        solver = fields.pop(0)
    # With fewer fields the line was cut short, perhaps inside the time. A second field that is no
    # number, or a third that is one, tells of a decimal comma.
    if len(fields) < 3 or not fields[1].strip().isdigit() or fields[2].strip().isdigit():
        return None
    try:
        time_ms, workspace_bytes = float(fields[0]), int(fields[1])
    except ValueError:
        return None
    solver = sys.intern(solver.strip())
    if not (math.isfinite(time_ms) and _is_name(solver)):
        return None
    return Timing(solver, time_ms, workspace_bytes, is_guessed_time(fields[0].strip()))


class _Reader:
    """Collects records. As in MIOpen, the first of a repeated key or solver counts."""

    def __init__(self, guesses: set[Item]) -> None:
        self._guesses = guesses
        self.records: dict[str | None, list[Record]] = defaultdict(list)
        self.skipped: Counter[str] = Counter()
        self._timed: set[ConvProblem] = set()
        self._tuned: set[ConvProblem] = set()

    def add(self, key: str, items: list[str]) -> None:
        timed = "-" in key
        try:
            problem = recast((parse_find_key if timed else parse_perf_key)(key), ConvProblem)
        except InvalidProblem:
            well_spelt = is_find_key(key) or is_perf_key(key)
            cause = _IMPOSSIBLE if well_spelt else _DAMAGED_LINE
            self.skipped[cause if without_strides(key) == key else _NOT_PACKED] += 1
            return
        seen = self._timed if timed else self._tuned
        if problem in seen:
            self.skipped[_REPEATED_KEY] += 1
            return
        items = [item for item in map(str.strip, items) if item]
        if not items:
            self.skipped[_DAMAGED_LINE] += 1
        if self._guesses and (guessed := [one for one in items if (key, one) in self._guesses]):
            self.skipped[_GUESS] += len(guessed)
            items = [item for item in items if item not in guessed]
        if timed and (times := self._times(items)):
            self.records[None].append(Record(problem, tuple(times), tuple(times.values())))
            seen.add(problem)
        elif not timed and (winners := self._winners(items)):
            for solver, winner in winners.items():
                self.records[solver].append(Record(problem, (winner,), None))
            seen.add(problem)

    def _times(self, items: Iterable[str]) -> dict[str, float]:
        times: dict[str, float] = {}
        for timing in map(parse_timing, items):
            if timing is None:
                self.skipped[_DAMAGED_ITEM] += 1
            elif timing.is_guess:
                self.skipped[_GUESS] += 1
            elif timing.time_ms <= 0:
                self.skipped[_NO_TIME] += 1
            elif timing.solver in times:
                self.skipped[_REPEATED_SOLVER] += 1
            else:
                times[timing.solver] = timing.time_ms
        return times

    def _winners(self, items: Iterable[str]) -> dict[str, str]:
        winners: dict[str, str] = {}
        for item in items:
            solver, _, configuration = (part.strip() for part in item.partition(":"))
            cut_short = "<" in configuration and ">" not in configuration
            if cut_short or not (_is_name(solver) and _is_name(configuration)):
                self.skipped[_DAMAGED_ITEM] += 1
            elif solver in winners:
                self.skipped[_REPEATED_SOLVER] += 1
            else:
                winners[sys.intern(solver)] = sys.intern(configuration)
        return winners


def _lines(text: TextIO) -> Iterator[str]:
    """Yield the lines that are not blank. One that is too long comes as a line with no key."""
    while line := text.readline(MAX_LINE):
        if len(line) == MAX_LINE and not line.endswith("\n"):
            while (rest := text.readline(MAX_LINE)) and not rest.endswith("\n"):
                pass
            yield "="
        elif not line.isspace():
            yield line


def _is_name(text: str) -> bool:
    return bool(text) and text.isascii() and text.isprintable()


def _count(number: int, noun: str) -> str:
    head, of, tail = noun.partition(" of ")
    return f"{number:,} {head}{'' if number == 1 else 's'}{of}{tail}"


def read_sqlite(path: StrPath, stream: IO[bytes]) -> list[tuple[str, list[str]]]:
    """Return each key with its `solver:params` items. `stream` is the file, decompressed."""
    items: dict[str, list[str]] = {}
    try:
        with closing(_connect(path, stream)) as connection:
            connection.text_factory = lambda data: data.decode(errors="replace")
            tables = connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
            if missing := {"config", "perf_db"} - {name for (name,) in tables}:
                raise InvalidInput(
                    f"{label(path)}: SQLite, but not a MIOpen perf-db: "
                    f"it has no table {' or '.join(sorted(missing))}"
                )
            for solver, params, *fields in connection.execute(_QUERY):
                item = f"{solver or ''}:{'' if params is None else params}"
                items.setdefault("x".join(map(str, fields)), []).append(item)
    except sqlite3.Error as error:
        raise InvalidInput(f"{label(path)}: cannot read it as a SQLite perf-db: {error}") from error
    return list(items.items())


def _connect(path: StrPath, stream: IO[bytes]) -> sqlite3.Connection:
    if Path(f"{path}-wal").is_file():  # The newest rows are in the log beside the file.
        return sqlite3.connect(f"{Path(path).absolute().as_uri()}?mode=ro", uri=True)
    # A copy in memory takes no lock on the user's file and leaves nothing beside it.
    image = bytearray()
    while block := stream.read(2**20):
        image += block
        if len(image) > MAX_BYTES:
            raise InvalidInput(f"{label(path)}: a SQLite perf-db may take {MAX_BYTES:,} bytes")
    image[18:20] = b"\1\1"  # SQLite opens no image that is marked for write-ahead logging.
    connection = sqlite3.connect(":memory:")
    connection.deserialize(image)
    return connection
