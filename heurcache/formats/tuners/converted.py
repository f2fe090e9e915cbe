"""Writing and reading the table of `heurcache convert`, which has a row for each run.

The header alone says what each column is:

    problem,m,n,k,configuration,BLOCK_M,num_warps,time_ms,winner,kernel,device,table_format

The columns `problem` and `configuration` number the distinct problems and configurations. The
columns that follow each of them describe it.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from heurcache._runtime.files import StrPath, atomic_writer, open_text
from heurcache._runtime.text import brief
from heurcache.formats.tables.append import format_cell, format_line
from heurcache.formats.tables.rows import FORMAT_COLUMN, FORMAT_VERSION, MAX_LINE_CHARS
from heurcache.formats.tables.table import read_table
from heurcache.formats.tables.times import read_times_ms
from heurcache.formats.tuners.base import FAILED, Run, Tuner, TunerFile, split_cells

_PROBLEM = "problem"
_CONFIG = "configuration"
_TIME = "time_ms"
_WINNER = "winner"


def write_runs(path: StrPath, runs: Sequence[Run]) -> None:
    """Write the whole table, or write nothing and raise `InvalidInput`."""
    problem_names = list(dict.fromkeys(name for run in runs for name in run.problem))
    config_names = list(dict.fromkeys(name for run in runs for name in run.config))
    label_names = ["kernel"]  # These columns are named after the fields of `Run` that they hold.
    if "device" not in problem_names or any(run.device for run in runs):
        label_names.append("device")
    if any(run.family for run in runs):
        label_names.append("family")

    problem_numbers: dict[tuple[str, ...], int] = {}
    config_numbers: dict[tuple[str, ...], int] = {}
    with atomic_writer(path) as stream:

        def write_row(cells: Iterable[object]) -> None:
            stream.write(format_line(cells).encode("utf-8", "backslashreplace"))

        write_row(map(format_cell, _header(problem_names, config_names, label_names)))
        for run in runs:
            labels = [format_cell(getattr(run, name)) for name in label_names]
            problem = _format_cells(run.problem, problem_names)
            config = _format_cells(run.config, config_names)
            has_failed = run.time_ms == FAILED
            winner = None
            if run.is_winner:
                winner = "false" if has_failed else "true"
            write_row(
                [
                    problem_numbers.setdefault((*labels, *problem), len(problem_numbers) + 1),
                    *problem,
                    config_numbers.setdefault(config, len(config_numbers) + 1),
                    *config,
                    None if has_failed else run.time_ms,
                    winner,
                    *labels,
                    FORMAT_VERSION,
                ]
            )


def is_converted_table(path: StrPath) -> bool:
    """Say whether a file starts with the header that `write_runs` writes."""
    with open_text(path) as stream:
        names = split_cells(stream.readline(MAX_LINE_CHARS))
    return names[:1] == [_PROBLEM] and names[-1] == FORMAT_COLUMN and _CONFIG in names


def _header(
    problem_names: Sequence[str], config_names: Sequence[str], label_names: Sequence[str]
) -> list[str]:
    """Return the header. A name that is already taken gets underscores until it is unique."""
    last_columns = [_TIME, _WINNER, *label_names, FORMAT_COLUMN]
    taken = {_PROBLEM, _CONFIG, *last_columns}

    def unique(name: str) -> str:
        name = re.sub(r"[\r\n]+", " ", name)  # A header must be one line.
        while name in taken:
            name += "_"
        taken.add(name)
        return name

    problem_columns = [unique(name) for name in problem_names]
    config_columns = [unique(name) for name in config_names]
    return [_PROBLEM, *problem_columns, _CONFIG, *config_columns, *last_columns]


def _format_cells(values: Mapping[str, Any], names: Sequence[str]) -> tuple[str, ...]:
    return tuple(format_cell(values[name]) if name in values else "" for name in names)


def _read_runs(file: TunerFile) -> Iterator[Run]:
    table = read_table(file.path, None)
    columns = list(table.columns)
    markers = [column for column in columns if column in (_PROBLEM, _CONFIG, _TIME)]
    if markers != [_PROBLEM, _CONFIG, _TIME] or columns[0] != _PROBLEM:
        raise file.error(
            f"its columns are not in the order that convert wrote: "
            f"{_PROBLEM} first, then {_CONFIG}, then {_TIME}"
        )
    config_at, time_at = columns.index(_CONFIG), columns.index(_TIME)
    problem_columns = _by_original_name(columns[1:config_at], columns)
    config_columns = _by_original_name(columns[config_at + 1 : time_at], columns)
    # Before the time, a column with one of these names belongs to the problem or configuration.
    label_columns = [name for name in ("kernel", "device", "family") if name in columns[time_at:]]

    times_ms = read_times_ms(table, _TIME, "ms").tolist()
    for line_number, row, time_ms in zip(
        table.line_numbers, table.mappings(), times_ms, strict=True
    ):
        labels = {name: str(row[name] or "") for name in label_columns}
        winner = row.get(_WINNER)
        if winner not in (None, True, False):
            raise file.error(f"line {line_number}: {_WINNER} is {brief(winner)}, not true or false")
        if winner is not None and not winner:
            time_ms = FAILED
        elif winner and time_ms == FAILED:  # A winner whose time is empty was not timed.
            time_ms = None
        yield Run(
            kernel=labels.get("kernel", ""),
            problem={name: row[column] for name, column in problem_columns.items()},
            config={name: row[column] for name, column in config_columns.items()},
            time_ms=time_ms,
            device=labels.get("device", ""),
            is_winner=winner is not None,
            extra_cells=row,
            family=labels.get("family", ""),
        )


def _by_original_name(columns: Sequence[str], all_columns: Sequence[str]) -> dict[str, str]:
    """Key each column by the name that it had before `_header` made it unique."""
    by_name = {}
    for column in columns:
        shorter = column.removesuffix("_")
        by_name[shorter if shorter in all_columns else column] = column
    return by_name


CONVERTED = Tuner(
    name="converted table",
    signatures=(
        FORMAT_COLUMN,  # This quick test spares most files the slow one that follows.
        rf"(?m)^(?=.*\b{FORMAT_COLUMN}\b)(?=.*\b{_PROBLEM}\b)(?=.*\b{_CONFIG}\b)",
    ),
    read_runs=_read_runs,
)
