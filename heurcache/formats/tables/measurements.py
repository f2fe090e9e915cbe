"""Tables as problems, configurations and one time for each pair of them."""

import logging
import re
from array import array
from collections.abc import Hashable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from heurcache._runtime.files import StrPath, label, open_text
from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput
from heurcache.families.base import Record, candidate_key
from heurcache.families.table import TABLE
from heurcache.families.table.values import Value, is_number, meaning
from heurcache.formats.base import Dataset, Format, Head, ReadOptions
from heurcache.formats.tables.rows import FORMAT_COLUMN, read_rows
from heurcache.formats.tables.table import Column, Indexes, Table, read_table
from heurcache.formats.tables.times import parse_unit, times_ms
from heurcache.formats.tables.where import parse_filter

DEVICE_COLUMN = "device"
# In a recorded table: the first tensor's element type, and every tensor's.
TYPE_COLUMN, TYPES_COLUMN = "dtype", "dtypes"
MAX_SIDE_COLUMNS = 128
LARGEST_NUMBER = 2**63
LONGEST_TEXT = 4096

# CUTLASS's profiler times wrong results too, and its rows end up in people's own tables.
_VERDICT_COLUMNS = ("Disposition", "Status")
_UNSOUND = re.compile(r"(?i)incorrect|failed|not.(run|supported)|(invalid|internal|misaligned).*")
# Text in a column of numbers is a slip of the hand, unless it fills this share of the rows.
_LEAST_TEXT_SHARE = 0.005

_log = logging.getLogger(__name__)


class Measurements(NamedTuple):
    """Pair i is `problems[problem_of[i]]` with `configs[config_of[i]]`, sorted by problem.

    `times_ms` is inf where a run failed, and `None` where each pair is a winner.
    """

    problems: list[dict[str, Any]]
    configs: list[dict[str, Any]]
    problem_of: Indexes
    config_of: Indexes
    times_ms: NDArray[np.float64] | None

    def starts(self) -> Indexes:
        """Return where each problem's pairs start, and last where they all end."""
        return np.searchsorted(self.problem_of, np.arange(len(self.problems) + 1))

    def records(self) -> list[Record]:
        """Return a record for each problem."""
        configs = [self.configs[index] for index in self.config_of.tolist()]
        times = self.times_ms
        return [
            Record(
                problem,
                tuple(configs[start:stop]),
                None if times is None else tuple(times[start:stop].tolist()),
            )
            for problem, (start, stop) in zip(self.problems, pairwise(self.starts()), strict=True)
        ]

    def summary(self) -> str:
        text = f"{len(self.problems)} problems, {len(self.configs)} configurations"
        if self.times_ms is None:
            return f"{text}, {len(self.config_of)} winners"
        failed = int(np.isinf(self.times_ms).sum())
        return f"{text}, {len(self.times_ms)} timings" + (f" ({failed} failed)" if failed else "")

    def of_problems(self, chosen: NDArray[np.bool_]) -> "Measurements":
        """Return the chosen problems, with only the configurations that they name."""
        return self.of_pairs(chosen[self.problem_of])

    def of_pairs(self, pairs: NDArray[np.bool_]) -> "Measurements":
        problems, problem_of = np.unique(self.problem_of[pairs], return_inverse=True)
        configs, config_of = np.unique(self.config_of[pairs], return_inverse=True)
        return Measurements(
            [self.problems[index] for index in problems],
            [self.configs[index] for index in configs],
            problem_of,
            config_of,
            None if self.times_ms is None else self.times_ms[pairs],
        )


class NeedsColumns(InvalidInput):
    """A table was given without the options that say what its columns are."""


class _Tables:
    def claims(self, head: Head) -> bool:
        """Say whether it has the very columns that are asked for, whatever wrote it."""
        _, _, problem, config, time, *_ = head.options
        if not (problem and config):
            return False
        try:
            with open_text(head.path) as stream:
                wanted = [*problem, *config, *filter(None, [time])]
                return read_rows(stream, head.path, wanted).separator is not None
        except InvalidInput:
            return False

    def read(self, paths: Sequence[str], options: ReadOptions) -> list[Dataset]:
        solver, _, problem, config, time, time_unit, where, *_ = options
        if solver is None or problem is None or config is None:
            given = {"--solver": solver, "--problem": problem, "--config": config}
            missing = ", ".join(name for name, value in given.items() if value is None)
            timed = "" if time else ", and --time unless each row is a winner"
            unknown = "" if problem or config else ". It is no tuner's file that heurcache knows."
            raise NeedsColumns(f"{label(paths[0])}: a table needs {missing}{timed}{unknown}")
        data = read_measurements(paths, problem, config, time, time_unit, where)
        stated = {"time": time, "time_unit": time_unit, "where": list(where)}
        provenance = {name: value for name, value in stated.items() if value}
        provenance["summary"] = data.summary()
        sources = tuple(map(label, paths))
        return [Dataset(TABLE, sources, solver, data.records(), provenance=provenance)]


TABLES: Format = _Tables()


def is_sheet(path: str, *more: str) -> bool:
    """Say whether a file is named as tables are, or with one of `more` suffixes."""
    return not {".csv", ".tsv", ".jsonl", *more}.isdisjoint(Path(path.lower()).suffixes)


def measurements_of(records: Sequence[Record]) -> Measurements:
    """Undo `Measurements.records`. Problems and candidates must be mappings of plain values."""
    problems: dict[Hashable, int] = {}
    configs: dict[Hashable, int] = {}
    listed: tuple[list[Any], list[Any]] = ([], [])
    by_identity: dict[int, int] = {}  # Records share their candidates, which are slow to hash.
    problem_of, config_of, times = array("q"), array("q"), array("d")
    for problem, candidates, timed in records:
        number = problems.setdefault(candidate_key(problem), len(problems))
        listed[0][number : number + 1] = [problem]
        for one in candidates:
            if id(one) not in by_identity:
                by_identity[id(one)] = place = configs.setdefault(candidate_key(one), len(configs))
                listed[1][place : place + 1] = [one]
            config_of.append(by_identity[id(one)])
        problem_of.extend([number] * len(candidates))
        times.extend(timed or ())
    order = sorted(range(len(configs)), key=lambda i: [*map(_sort_key, listed[1][i].values())])
    places = np.argsort(order)[np.array(config_of)]
    pairs = np.lexsort((places, problem_of))
    return Measurements(
        listed[0],
        [listed[1][index] for index in order],
        np.array(problem_of)[pairs],
        places[pairs],
        np.array(times)[pairs] if times else None,
    )


def read_measurements(
    paths: Sequence[StrPath],
    problem: Sequence[str],
    config: Sequence[str],
    time: str | None = None,
    time_unit: str | None = None,
    where: Sequence[str] = (),
) -> Measurements:
    """Read the rows that pass `where` and combine repeats. The rows' order makes no difference."""
    _check_names(problem, config, time, time_unit)
    if not paths:
        raise InvalidInput("no table was given")
    unit = None if time_unit is None else parse_unit(time_unit)
    filters = [parse_filter(text) for text in where]
    named = [*problem, *config, *([] if time is None else [time]), *(f.column for f in filters)]
    spellings = {name: _Spellings() for name in (*problem, *config)}
    times = []
    devices: set[str] = set()
    may_mix = TYPE_COLUMN in problem and TYPES_COLUMN not in (*problem, *config)
    optional = [DEVICE_COLUMN, *_VERDICT_COLUMNS, *[TYPES_COLUMN] * may_mix]
    mixes = _Spellings()
    for path in paths:
        table = read_table(path, list(dict.fromkeys(named)), optional)
        for test in filters:
            table.keep(test.passes(table))
        if time is None:
            table.keep(_sound_runs(table))
        for name, known in spellings.items():
            known.add(table, table.columns[name], name in problem)
        if may_mix:
            column = table.columns[TYPES_COLUMN]
            is_ours = any(table.columns[FORMAT_COLUMN].cells)
            blank = column._replace(cells=[""] * len(column.cells))
            mixes.add(table, column if is_ours else blank, of_problem=False)
        if time is not None:
            times.append(np.where(_sound_runs(table), times_ms(table, time, unit), np.inf))
        if DEVICE_COLUMN not in problem and any(table.columns[FORMAT_COLUMN].cells):
            column = table.columns[DEVICE_COLUMN]
            devices.update(column.cells[code] for code in np.unique(column.codes))
    if len(devices) > 1:
        raise InvalidInput(
            f"the timings come from unlike devices, {brief(sorted(devices))}. "
            f"Choose one with --where '{DEVICE_COLUMN}=...'."
        )
    of_problems = {name: spellings[name] for name in problem}
    if may_mix and _tells_apart(mixes, spellings[TYPE_COLUMN]):
        _log.warning(
            "added %s to --problem: runs of one %s differ in it", TYPES_COLUMN, TYPE_COLUMN
        )
        of_problems[TYPES_COLUMN] = mixes
    problems, problem_of = _distinct(of_problems)
    configs, config_of = _distinct({name: spellings[name] for name in config})
    if not problems:
        raise InvalidInput(f"no row passes --where {' and '.join(map(str, filters))}")
    timed = np.concatenate(times) if times else None
    data = measurements_of_runs(problems, configs, problem_of, config_of, timed)
    if data.times_ms is not None and np.isinf(data.times_ms).all():
        raise InvalidInput(f"--time {brief(time)}: that column holds no positive number")
    return data


def measurements_of_runs(
    problems: list[dict[str, Any]],
    configs: list[dict[str, Any]],
    problem_of: ArrayLike,
    config_of: ArrayLike,
    times: NDArray[np.float64] | None,
) -> Measurements:
    """Sort runs, and combine those that repeat a problem and a configuration."""
    numbered = np.multiply(problem_of, len(configs)) + np.asarray(config_of)
    pairs, pair_of = np.unique(numbered, return_inverse=True)
    combined = None if times is None else _combined(pair_of, times)
    return Measurements(problems, configs, *np.divmod(pairs, len(configs)), combined)


def _sound_runs(table: Table) -> NDArray[np.bool_]:
    sound = np.ones(len(table), np.bool_)
    if any(table.columns[_VERDICT_COLUMNS[0]].cells):
        for column in (table.columns[name] for name in _VERDICT_COLUMNS):
            sound &= np.array([not _UNSOUND.fullmatch(cell) for cell in column.cells])[column.codes]
    return sound


class _Spellings:
    """One column across files. Values that mean the same share a number and one spelling."""

    def __init__(self) -> None:
        self._numbers: dict[Value, int] = {}
        self._values: list[Value] = []
        self._parts: list[Indexes] = []

    def add(self, table: Table, column: Column, of_problem: bool) -> None:
        values = table.values(column)
        counts = np.bincount(column.codes, minlength=len(values))
        used = np.flatnonzero(counts).tolist()
        _check_cells(table, column, {code: values[code] for code in used}, counts, of_problem)
        numbers = np.zeros(len(values), np.intp)
        for code in used:
            value = values[code]
            numbers[code] = number = self._numbers.setdefault(meaning(value), len(self._values))
            if number == len(self._values):
                self._values.append(value)
            self._values[number] = min(self._values[number], value, key=repr)
        self._parts.append(numbers[column.codes])

    def sorted(self) -> tuple[list[Value], Indexes]:
        """Return the values in order, and each row's place among them."""
        values = self._values
        if all(is_number(value) or meaning(value) is None for value in values) and any(
            map(is_number, values)
        ):
            values = [value if is_number(value) else None for value in values]
        order = sorted(range(len(values)), key=lambda number: _sort_key(values[number]))
        return [values[i] for i in order], np.argsort(order)[np.concatenate(self._parts)]


def _tells_apart(mixes: _Spellings, types: _Spellings) -> bool:
    """Say whether one first type was recorded with several mixes of types."""
    pairs, _ = _distinct({TYPE_COLUMN: types, TYPES_COLUMN: mixes})
    firsts = [pair[TYPE_COLUMN] for pair in pairs if pair[TYPES_COLUMN] is not None]
    return len(set(firsts)) < len(firsts)


def _sort_key(value: Value) -> tuple[float, str]:
    return (value, "") if isinstance(value, (int, float)) else (np.inf, str(value))


def _check_names(
    problem: Sequence[str], config: Sequence[str], time: str | None, time_unit: str | None
) -> None:
    for option, names in (("--problem", problem), ("--config", config)):
        if isinstance(names, str) or not all(names) or not 0 < len(names) <= MAX_SIDE_COLUMNS:
            raise InvalidInput(
                f"{option} must name 1 to {MAX_SIDE_COLUMNS} columns, not {brief(names)}"
            )
    named = [*problem, *config, time]
    for name in named:
        if named.count(name) > 1:
            raise InvalidInput(f"{brief(name)} is named twice among --problem, --config and --time")
    if time is None and time_unit is not None:
        raise InvalidInput("--time-unit needs --time")


def _check_cells(
    table: Table, column: Column, values: dict[int, Value], counts: Indexes, of_problem: bool
) -> None:
    texts = [code for code, value in values.items() if isinstance(meaning(value), str)]
    has_numbers = any(map(is_number, values.values()))
    if texts and has_numbers:
        if counts[texts].sum() <= max(1, _LEAST_TEXT_SHARE * len(table)):
            raise table.fault(column, texts[0], "but the rest of that column holds numbers")
        table.doubt(column, texts[0], "so all of that column is read as text, its numbers too")
    for code, value in values.items():
        if isinstance(value, str) and "\N{REPLACEMENT CHARACTER}" in value:
            raise table.fault(column, code, "which is not UTF-8. Save the table as UTF-8.")
        if isinstance(value, str) and len(value) > LONGEST_TEXT:
            raise table.fault(column, code, f"longer than {LONGEST_TEXT} characters")
        if isinstance(value, (int, float)) and abs(value) > LARGEST_NUMBER:
            raise table.fault(column, code, "beyond the limit of 2^63")
        # Merged cells are saved so, and would all be taken for one problem.
        if of_problem and has_numbers and not column.cells[code]:
            raise table.fault(column, code, "but a problem needs it. Fill it in, or write None.")


def _distinct(columns: dict[str, _Spellings]) -> tuple[list[dict[str, Any]], Indexes]:
    """Return the distinct rows of these columns, in order, and each row's place among them."""
    ordered = [column.sorted() for column in columns.values()]
    places = np.zeros(len(ordered[0][1]), np.intp)
    for values, codes in ordered:
        _, firsts, places = np.unique(
            places * len(values) + codes, return_index=True, return_inverse=True
        )
    cells = [[values[code] for code in codes[firsts].tolist()] for values, codes in ordered]
    return [dict(zip(columns, row, strict=True)) for row in zip(*cells, strict=True)], places


def _combined(pair_of: Indexes, times: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return each pair's median over the runs that worked, or inf if most of its runs failed."""
    ordered = times[np.lexsort((times, pair_of))]
    runs = np.bincount(pair_of)
    worked = np.bincount(pair_of[np.isfinite(times)], minlength=len(runs))
    starts = np.cumsum(runs) - runs
    middle = (
        ordered[starts + np.maximum(worked - 1, 0) // 2] / 2 + ordered[starts + worked // 2] / 2
    )
    return np.where(2 * worked >= runs, middle, np.inf)
