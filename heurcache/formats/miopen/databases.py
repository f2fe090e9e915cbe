"""Reading MIOpen's databases.

A find-db holds the time of each solver for a problem, and a perf-db holds each solver's tuned
configuration. In both, a record is a line of the form `key=solver:values;solver:values`. This
module calls each `solver:values` an item.
"""

import io
import logging
import math
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TextIO, cast

from heurcache._runtime.files import StrPath, is_pipe, label, open_text
from heurcache._runtime.pipes import endless
from heurcache.devices.names import arch_of_database
from heurcache.errors import InvalidInput, InvalidProblem
from heurcache.families.base import Record
from heurcache.families.conv import CONV
from heurcache.families.conv.convolution import recast
from heurcache.families.conv.keys import (
    is_find_key,
    is_perf_key,
    parse_find_key,
    parse_perf_key,
    without_strides,
)
from heurcache.families.conv.problem import ConvProblem
from heurcache.formats.base import Dataset, Format, ReadOptions
from heurcache.formats.miopen.guesses import Item, guesses_in, is_guessed_time
from heurcache.formats.miopen.sqlite_db import SQLITE_MAGIC, read_sqlite

MAX_LINE_CHARS = 2**20  # A record with every solver that MIOpen has takes about 10,000 characters.
MAX_PIPED_LINES = 20_000  # A pipe is taken to be endless after so many stray lines in a row.

_RECORD_START = re.compile(r"(?m)^\s*([\w-]+)\s*=[^:=\n]+:")
_DATABASE_SUFFIXES = {"db", "udb", "fdb", "ufdb"}

# The causes for which a line or an item is skipped, as the user is told them.
_DAMAGED_LINE = "damaged line"
_DAMAGED_ITEM = "damaged item"
_GUESS = "exported prediction"
_NO_TIME = "time of zero or less"
_IMPOSSIBLE_SHAPE = "impossible shape"
_NOT_PACKED = "tensors not packed"
_REPEATED_KEY = "repeated key"
_REPEATED_SOLVER = "repeated solver"

_log = logging.getLogger(__name__)


class _DatabaseFormat:
    def accepts(self, prefix: str) -> bool:
        is_sqlite = prefix.startswith(SQLITE_MAGIC.decode())
        return is_sqlite or any(map(_is_key, _RECORD_START.findall(prefix)))

    def read(self, paths: Sequence[str], options: ReadOptions) -> list[Dataset]:
        datasets = [dataset for path in paths for dataset in read_database(path)]
        if not datasets:
            raise InvalidInput(
                f"{', '.join(map(label, paths))}: it holds no measurement, only the guesses that "
                "`heurcache export miopen` wrote. `heurcache plan --budget` says how to measure."
            )
        return datasets


DATABASES: Format = _DatabaseFormat()


def is_database(path: StrPath) -> bool:
    """Say whether a file is a database, even if its first lines do not show it.

    It is one if it is named as MIOpen names its databases, or if any line starts with a key.
    Searching the lines raises `InvalidInput` if the file cannot be read.
    """
    if _DATABASE_SUFFIXES.intersection(Path(path).name.lower().split(".")[1:]):
        return True
    return any(_is_key(without_strides(key)) for key, _ in records_in(path))


def read_database(path: StrPath) -> list[Dataset]:
    """Read a find-db or a perf-db, as text or SQLite, compressed or not. Its content tells which.

    A find-db gives one dataset, with solvers and times in the file's order. A perf-db gives a
    dataset of winners for each solver. Guesses that heurcache exported are left out, so the list is
    empty if the file holds nothing else. Raises `InvalidInput` if the file cannot be read, or if it
    holds no valid record.
    """
    collector = _RecordCollector(guesses_in(path))
    for key, items in records_in(path):
        collector.add(key, items)

    source, skipped = label(path), collector.skipped
    record_count = sum(map(len, collector.records_by_solver.values()))
    summary = f"{source}: {_counted(record_count, 'record')}"
    if skipped:
        causes = [_counted(count, cause) for cause, count in skipped.most_common()]
        summary += f"; skipped {', '.join(causes)}"
    if record_count == 0:
        if _GUESS not in skipped:
            finding = summary if skipped else f"{source}: it is empty"
            raise InvalidInput(
                f"{finding}. "
                "Expected a MIOpen find-db or perf-db: lines of key=solver:values, or SQLite."
            )
        _log.warning("%s", summary)
    return [
        Dataset(CONV, (source,), solver, records, arch_of_database(path), skipped, summary)
        for solver, records in collector.records_by_solver.items()
    ]


def records_in(path: StrPath) -> Iterator[tuple[str, list[str]]]:
    """Yield each key of a database of any kind, with its items. Neither is checked."""
    with open_text(path) as text:
        stream = cast(io.BufferedReader, text.buffer)
        if stream.peek(len(SQLITE_MAGIC)).startswith(SQLITE_MAGIC):
            yield from read_sqlite(path, stream)
        else:
            records = map(_split_record, _non_blank_lines(text))
            yield from _refusing_endless_text(records) if is_pipe(path) else records


def _split_record(line: str) -> tuple[str, list[str]]:
    key, _, items = line.partition("=")
    return key.strip().lstrip("\N{BYTE ORDER MARK}"), items.split(";")


def _refusing_endless_text(
    records: Iterable[tuple[str, list[str]]],
) -> Iterator[tuple[str, list[str]]]:
    stray_lines = 0
    for key, items in records:
        stray_lines = 0 if _is_key(without_strides(key)) else stray_lines + 1
        if stray_lines > MAX_PIPED_LINES:
            raise endless(f"{MAX_PIPED_LINES:,} lines in a row are not a database's records")
        yield key, items


class Timing(NamedTuple):
    """One item of a find-db's record. `is_guess` says whether heurcache predicted its time."""

    solver: str
    time_ms: float
    workspace_bytes: int
    is_guess: bool

    @property
    def is_measured(self) -> bool:
        """Whether the time is real: it is no guess, and not one of the zeros in AMD's databases."""
        return self.time_ms > 0 and not self.is_guess


def parse_timing(item: str) -> Timing | None:
    """Read a find-db's item, `solver:time,workspace,algorithm`. Return `None` if it is damaged."""
    solver, _, values = item.strip().partition(":")
    fields = values.split(",")
    if solver.startswith("miopenConvolution"):  # The old form is `algorithm:solver,time,...`.
        solver = fields.pop(0)
    if len(fields) < 3:  # The line was cut short, perhaps in the middle of the time.
        return None
    time, workspace, algorithm = fields[:3]
    # A time that was written with a decimal comma shifts the other fields along by one.
    if not workspace.strip().isdigit() or algorithm.strip().isdigit():
        return None
    try:
        time_ms, workspace_bytes = float(time), int(workspace)
    except ValueError:
        return None
    solver = sys.intern(solver.strip())
    if not (math.isfinite(time_ms) and _is_printable_ascii(solver)):
        return None
    return Timing(solver, time_ms, workspace_bytes, is_guessed_time(time.strip()))


class _RecordCollector:
    """Makes records of a database's lines, and counts what it skips.

    As in MIOpen, the first of a repeated key or solver is the one that counts. A find-db's records
    are listed under the solver `None`.
    """

    def __init__(self, guesses: set[Item]) -> None:
        self.records_by_solver: dict[str | None, list[Record]] = defaultdict(list)
        self.skipped: Counter[str] = Counter()
        self._guesses = guesses
        self._timed_problems: set[ConvProblem] = set()
        self._tuned_problems: set[ConvProblem] = set()

    def add(self, key: str, items: list[str]) -> None:
        """Add one line of a find-db or of a perf-db."""
        is_find_db = "-" in key  # The fields of a perf-db's key are joined by `x` alone.
        parse_key = parse_find_key if is_find_db else parse_perf_key
        try:
            problem = recast(parse_key(key), ConvProblem)
        except InvalidProblem:
            self.skipped[_why_key_is_invalid(key)] += 1
            return
        seen = self._timed_problems if is_find_db else self._tuned_problems
        if problem in seen:
            self.skipped[_REPEATED_KEY] += 1
            return
        items = [item for item in map(str.strip, items) if item]
        if not items:
            self.skipped[_DAMAGED_LINE] += 1
        items = self._without_guesses(key, items)

        if is_find_db:
            if times_ms := self._time_by_solver(items):
                record = Record(problem, tuple(times_ms), tuple(times_ms.values()))
                self.records_by_solver[None].append(record)
                seen.add(problem)
        else:
            for solver, config in self._config_by_solver(items).items():
                self.records_by_solver[solver].append(Record(problem, (config,), None))
                seen.add(problem)

    def _without_guesses(self, key: str, items: list[str]) -> list[str]:
        """Drop the items that the ledger lists."""
        if not self._guesses:
            return items
        measured = [item for item in items if (key, item) not in self._guesses]
        if len(measured) < len(items):
            self.skipped[_GUESS] += len(items) - len(measured)
        return measured

    def _time_by_solver(self, items: Iterable[str]) -> dict[str, float]:
        times_ms: dict[str, float] = {}
        for timing in map(parse_timing, items):
            if timing is None:
                self.skipped[_DAMAGED_ITEM] += 1
            elif timing.is_guess:
                self.skipped[_GUESS] += 1
            elif timing.time_ms <= 0:
                self.skipped[_NO_TIME] += 1
            elif timing.solver in times_ms:
                self.skipped[_REPEATED_SOLVER] += 1
            else:
                times_ms[timing.solver] = timing.time_ms
        return times_ms

    def _config_by_solver(self, items: Iterable[str]) -> dict[str, str]:
        configs: dict[str, str] = {}
        for item in items:
            solver, _, config = (part.strip() for part in item.partition(":"))
            is_cut_short = "<" in config and ">" not in config
            if is_cut_short or not (_is_printable_ascii(solver) and _is_printable_ascii(config)):
                self.skipped[_DAMAGED_ITEM] += 1
            elif solver in configs:
                self.skipped[_REPEATED_SOLVER] += 1
            else:
                configs[sys.intern(solver)] = sys.intern(config)
        return configs


def _is_key(text: str) -> bool:
    return is_find_key(text) or is_perf_key(text)


def _why_key_is_invalid(key: str) -> str:
    if without_strides(key) != key:
        return _NOT_PACKED
    return _IMPOSSIBLE_SHAPE if _is_key(key) else _DAMAGED_LINE


def _non_blank_lines(text: TextIO) -> Iterator[str]:
    """Yield the lines that are not blank. An overlong line is replaced by a line with no key."""
    while line := text.readline(MAX_LINE_CHARS):
        if len(line) == MAX_LINE_CHARS and not line.endswith("\n"):
            while line and not line.endswith("\n"):
                line = text.readline(MAX_LINE_CHARS)
            yield "="
        elif not line.isspace():
            yield line


def _is_printable_ascii(text: str) -> bool:
    return bool(text) and text.isascii() and text.isprintable()


def _counted(count: int, phrase: str) -> str:
    """Return text such as "1 repeated key" or "2 times of zero or less"."""
    noun, of, rest = phrase.partition(" of ")
    plural = noun if count == 1 else f"{noun}s"
    return f"{count:,} {plural}{of}{rest}"
