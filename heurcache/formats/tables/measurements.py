"""Reading a user's own tables of measurements, by the columns that the user names."""

import logging
import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from heurcache._runtime.files import StrPath, label, open_text
from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput
from heurcache.families.base import Record
from heurcache.families.table import TABLE
from heurcache.formats.base import Dataset, Format, ReadOptions
from heurcache.formats.tables.columns import MAX_NAMED_COLUMNS, MergedColumn, distinct_rows
from heurcache.formats.tables.combining import combine_runs, describe_counts
from heurcache.formats.tables.devices import DEVICE_COLUMNS, DeviceCheck
from heurcache.formats.tables.rows import FORMAT_COLUMN, read_rows
from heurcache.formats.tables.table import Table, read_table
from heurcache.formats.tables.times import parse_unit, read_times_ms
from heurcache.formats.tables.where import parse_filter

# Columns of the tables that heurcache records from Triton kernels.
DEVICE_COLUMN = "device"
TYPE_COLUMN = "dtype"  # The element type of the first tensor.
TYPES_COLUMN = "dtypes"  # The element types of all the tensors.

# CUTLASS's profiler also times runs whose results are wrong, and its rows end up in people's own
# tables. These columns hold its verdict.
_DISPOSITION_COLUMN, _STATUS_COLUMN = "Disposition", "Status"
_BAD_VERDICT = re.compile(
    r"(?i)incorrect|failed|not.(run|supported)|(invalid|internal|misaligned).*"
)

_log = logging.getLogger(__name__)


class NeedsColumns(InvalidInput):
    """A table was given without the options that say what its columns hold."""


class _TableFormat:
    def accepts(self, prefix: str) -> bool:
        """Return false: any text may be a table, so only a file's name or the options can tell."""
        return False

    def read(self, paths: Sequence[str], options: ReadOptions) -> list[Dataset]:
        if options.solver is None or options.problem is None or options.config is None:
            raise _needs_columns_error(paths[0], options)
        records = read_records(
            paths, options.problem, options.config, options.time, options.time_unit, options.where
        )
        dataset = Dataset(
            family=TABLE,
            sources=tuple(map(label, paths)),
            solver=options.solver,
            records=records,
            counts=describe_counts(records),
            time_column=options.time,
            time_unit=options.time_unit,
            where=tuple(options.where),
        )
        return [dataset]


TABLES: Format = _TableFormat()


def _needs_columns_error(path: str, options: ReadOptions) -> NeedsColumns:
    needed = {"--solver": options.solver, "--problem": options.problem, "--config": options.config}
    missing = [flag for flag, value in needed.items() if value is None]
    message = f"{label(path)}: a table needs {', '.join(missing)}"
    if not options.time:
        message += ", and --time unless each row is a winner"
    if not (options.problem or options.config):
        message += ". It is no tuner's file that heurcache knows."
    return NeedsColumns(message)


def has_table_suffix(path: str, *more_suffixes: str) -> bool:
    """Say whether a file's name has a table's suffix, as `runs.csv` and `runs.csv.gz` do."""
    table_suffixes = (".csv", ".tsv", ".jsonl", *more_suffixes)
    return any(suffix in table_suffixes for suffix in Path(path.lower()).suffixes)


def has_named_columns(path: str, options: ReadOptions) -> bool:
    """Say whether a file is a CSV or TSV table that has all the columns that the options name."""
    if not (options.problem and options.config):
        return False
    wanted = [*options.problem, *options.config]
    if options.time:
        wanted.append(options.time)
    try:
        with open_text(path) as stream:
            return read_rows(stream, path, wanted).separator is not None
    except InvalidInput:
        return False


def read_records(
    paths: Sequence[StrPath],
    problem: Sequence[str],
    config: Sequence[str],
    time: str | None = None,
    time_unit: str | None = None,
    where: Sequence[str] = (),
) -> list[Record]:
    """Read tables into one record for each problem. Raises `InvalidInput`.

    `problem`, `config` and `time` name the columns. Without `time`, each row is a winner. Only rows
    that pass every filter in `where` are read, and repeated runs are combined. Problems and
    configurations come out sorted, so the order of the rows makes no difference.
    """
    _check_column_names(problem, config, time, time_unit)
    if not paths:
        raise InvalidInput("no table was given")
    collector = _RunCollector(problem, config, time, time_unit, where)
    for path in paths:
        collector.read(path)
    return collector.records()


class _RunCollector:
    """Collects the rows of several tables, each of which is one run."""

    def __init__(
        self,
        problem: Sequence[str],
        config: Sequence[str],
        time: str | None,
        time_unit: str | None,
        where: Sequence[str],
    ) -> None:
        self._time_column = time
        self._time_unit = None if time_unit is None else parse_unit(time_unit)
        self._filters = [parse_filter(text) for text in where]
        self._problem_columns = {name: MergedColumn() for name in problem}
        self._config_columns = {name: MergedColumn() for name in config}
        self._times_by_table: list[NDArray[np.float64]] = []
        self._devices = DeviceCheck(named_columns=[*problem, *config])
        # If the user names only the first tensor's type, runs that differ in another tensor's type
        # would be merged. Collecting all the types lets `records` notice that.
        self._all_types: MergedColumn | None = None
        if TYPE_COLUMN in problem and TYPES_COLUMN not in (*problem, *config):
            self._all_types = MergedColumn()

    def read(self, path: StrPath) -> None:
        """Add the runs of one table."""
        table = self._read_filtered_table(path)
        if self._time_column is None:  # Each row is a winner, and a wrong result cannot be one.
            table.keep_rows(_has_good_verdict(table))
        for name, merged in self._problem_columns.items():
            merged.add(table, table.columns[name], is_problem=True)
        for name, merged in self._config_columns.items():
            merged.add(table, table.columns[name], is_problem=False)

        # In a table that another program wrote, `dtypes` could mean anything.
        is_ours = any(table.columns[FORMAT_COLUMN].cells)
        if self._all_types is not None:
            column = table.columns[TYPES_COLUMN]
            if not is_ours:
                column = column._replace(cells=[""] * len(column.cells))
            self._all_types.add(table, column, is_problem=False)
        self._devices.add(table, is_ours=is_ours)

        if self._time_column is not None:
            times_ms = read_times_ms(table, self._time_column, self._time_unit)
            self._times_by_table.append(np.where(_has_good_verdict(table), times_ms, np.inf))

    def records(self) -> list[Record]:
        """Combine the runs that were read."""
        self._devices.check()
        problem_columns = dict(self._problem_columns)
        if self._all_types is not None and _has_several_mixes(
            problem_columns[TYPE_COLUMN], self._all_types
        ):
            _log.warning(
                "added %s to --problem: runs of one %s differ in it", TYPES_COLUMN, TYPE_COLUMN
            )
            problem_columns[TYPES_COLUMN] = self._all_types

        problems, problem_of_run = distinct_rows(problem_columns)
        configs, config_of_run = distinct_rows(self._config_columns)
        if not problems:
            raise InvalidInput(f"no row passes --where {' and '.join(map(str, self._filters))}")
        times_ms = np.concatenate(self._times_by_table) if self._times_by_table else None
        records = combine_runs(problems, configs, problem_of_run, config_of_run, times_ms)
        if all(record.times_ms and min(record.times_ms) == math.inf for record in records):
            raise InvalidInput(
                f"--time {brief(self._time_column)}: that column holds no positive number"
            )
        return records

    def _read_filtered_table(self, path: StrPath) -> Table:
        wanted = [*self._problem_columns, *self._config_columns]
        if self._time_column is not None:
            wanted.append(self._time_column)
        wanted += [row_filter.column for row_filter in self._filters]
        optional = [*DEVICE_COLUMNS, _DISPOSITION_COLUMN, _STATUS_COLUMN]
        if self._all_types is not None:
            optional.append(TYPES_COLUMN)
        table = read_table(path, list(dict.fromkeys(wanted)), optional)
        for row_filter in self._filters:
            table.keep_rows(row_filter.passes(table))
        return table


def _has_good_verdict(table: Table) -> NDArray[np.bool_]:
    """Say for each row whether CUTLASS's profiler accepted it. In other tables, all rows pass."""
    is_good = np.ones(len(table), np.bool_)
    if any(table.columns[_DISPOSITION_COLUMN].cells):
        for name in (_DISPOSITION_COLUMN, _STATUS_COLUMN):
            column = table.columns[name]
            is_good_cell = np.array([not _BAD_VERDICT.fullmatch(cell) for cell in column.cells])
            is_good &= is_good_cell[column.codes]
    return is_good


def _has_several_mixes(first_type: MergedColumn, all_types: MergedColumn) -> bool:
    """Say whether some type of the first tensor occurs with different types of the others."""
    rows, _ = distinct_rows({TYPE_COLUMN: first_type, TYPES_COLUMN: all_types})
    first_types = [row[TYPE_COLUMN] for row in rows if row[TYPES_COLUMN] is not None]
    return len(set(first_types)) < len(first_types)


def _check_column_names(
    problem: Sequence[str], config: Sequence[str], time: str | None, time_unit: str | None
) -> None:
    for flag, names in (("--problem", problem), ("--config", config)):
        if isinstance(names, str) or not all(names) or not 0 < len(names) <= MAX_NAMED_COLUMNS:
            raise InvalidInput(
                f"{flag} must name 1 to {MAX_NAMED_COLUMNS} columns, not {brief(names)}"
            )
    all_names = [*problem, *config, time]
    for name in all_names:
        if all_names.count(name) > 1:
            raise InvalidInput(f"{brief(name)} is named twice among --problem, --config and --time")
    if time is None and time_unit is not None:
        raise InvalidInput("--time-unit needs --time")
