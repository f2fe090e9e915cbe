"""The table that `heurcache convert` writes: a row a run. Its header says what each column is.

    problem,m,n,k,configuration,BLOCK_M,num_warps,time_ms,winner,kernel,device,table_format

`problem` and `configuration` number the distinct ones, and the columns after each describe it.
"""

import csv
import io
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from heurcache._runtime.files import StrPath, atomic_writer
from heurcache.formats.tables.append import format_cell
from heurcache.formats.tables.rows import FORMAT_COLUMN, FORMAT_VERSION
from heurcache.formats.tables.table import read_table
from heurcache.formats.tables.times import read_times_ms
from heurcache.formats.tuners.base import FAILED, Run, Tuner, TunerFile

_PROBLEM, _CONFIG, _TIME, _WINNER = "problem", "configuration", "time_ms", "winner"


def write_runs(path: StrPath, runs: Sequence[Run]) -> None:
    """Write the table whole or not at all. Raises `InvalidInput`."""
    problem = list(dict.fromkeys(name for run in runs for name in run.problem))
    config = list(dict.fromkeys(name for run in runs for name in run.config))
    labels = ["kernel", "device", *(["family"] if any(run.family for run in runs) else [])]
    if "device" in problem and not any(run.device for run in runs):
        labels.remove("device")
    after = [_TIME, _WINNER, *labels, FORMAT_COLUMN]
    taken = {_PROBLEM, _CONFIG, *after}

    def free(name: str) -> str:
        while name in taken:
            name += "_"
        taken.add(name)
        return name

    header = [_PROBLEM, *map(free, problem), _CONFIG, *map(free, config), *after]
    problems: dict[tuple[str, ...], int] = {}
    configs: dict[tuple[str, ...], int] = {}
    with atomic_writer(path) as stream:
        text = io.TextIOWrapper(stream, "utf-8", "backslashreplace", newline="")
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(map(format_cell, header))
        for run in runs:
            whose = [format_cell(getattr(run, label)) for label in labels]
            what, how = _cells(run.problem, problem), _cells(run.config, config)
            writer.writerow(
                [
                    problems.setdefault((*whose, *what), len(problems) + 1),
                    *what,
                    configs.setdefault(how, len(configs) + 1),
                    *how,
                    None if run.time_ms == FAILED else run.time_ms,
                    ("false" if run.time_ms == FAILED else "true") if run.is_winner else None,
                    *whose,
                    FORMAT_VERSION,
                ]
            )
        text.detach()


def _cells(values: Mapping[str, Any], names: Sequence[str]) -> tuple[str, ...]:
    return tuple(format_cell(values[name]) if name in values else "" for name in names)


def _runs(source: TunerFile) -> Iterator[Run]:
    table = read_table(source.path, None)
    names = list(table.columns)
    places = [names.index(name) for name in (_PROBLEM, _CONFIG, _TIME) if name in names]
    if len(places) < 3 or places != sorted(places) or places[0]:
        raise source.error(
            f"its columns are not in the order that convert wrote: "
            f"{_PROBLEM} first, then {_CONFIG}, then {_TIME}"
        )
    problem, config = (
        {_unclashed(name, names): name for name in names[start + 1 : stop]}
        for start, stop in pairwise(places)
    )
    labels = [one if one in names[places[2] :] else "" for one in ("kernel", "device", "family")]
    for row, time in zip(table.mappings(), read_times_ms(table, _TIME, "ms").tolist(), strict=True):
        winner = row.get(_WINNER)
        kernel, device, family = (str(row[name] or "") if name else "" for name in labels)
        if winner is not None:
            time = FAILED if not winner else None if time == FAILED else time
        yield Run(
            kernel,
            {ours: row[name] for ours, name in problem.items()},
            {ours: row[name] for ours, name in config.items()},
            time,
            device,
            winner is not None,
            row,
            family,
        )


def _unclashed(name: str, names: Sequence[str]) -> str:
    """Undo the underscore that kept a column from taking another's name."""
    return name.removesuffix("_") if name.removesuffix("_") in names else name


CONVERTED = Tuner(
    "converted table",
    (
        FORMAT_COLUMN,
        "(?m)^" + "".join(rf"(?=.*\b{one}\b)" for one in (FORMAT_COLUMN, _PROBLEM, _CONFIG)),
    ),
    _runs,
)
