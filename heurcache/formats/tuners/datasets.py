"""Tuners' runs as datasets: of one device, and of the kernels that a model is to learn."""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from heurcache._runtime.text import brief, some_of
from heurcache.devices.names import Arch, parse_arch
from heurcache.errors import InvalidInput, ModelNotFound
from heurcache.families.base import Record
from heurcache.families.serving import SERVING
from heurcache.families.table import TABLE
from heurcache.formats.base import Dataset, Format, Head, ReadOptions
from heurcache.formats.serving.tuned import device_among
from heurcache.formats.tables.measurements import (
    MAX_SIDE_COLUMNS,
    TABLES,
    is_sheet,
    measurements_of_runs,
)
from heurcache.formats.tables.rows import Rows
from heurcache.formats.tables.table import Table
from heurcache.formats.tables.where import parse_filter
from heurcache.formats.tuners.base import FAILED, Run
from heurcache.formats.tuners.gathering import Gathered, gather, tuner_in, tuner_of

_KERNEL = "kernel"
_KERNELS = "kernels"  # In the provenance of a model that learnt from tuners' files.
_LONGEST_SEARCHED_TABLE = 2**20
_LEAST_GROUPS = 5  # With fewer, problems are held out one by one.


class _Tuners:
    def claims(self, head: Head) -> bool:
        # A log may be long before a tuner speaks, but a table of millions of rows is not searched.
        is_long_table = is_sheet(head.path) and os.path.getsize(head.path) > _LONGEST_SEARCHED_TABLE
        if not (tuner_in(head, head) if is_long_table else tuner_of(head.path)):
            return False
        return _KERNELS in (head.options.learnt or {}) or not TABLES.claims(head)

    def read(self, paths: Sequence[str], options: ReadOptions) -> list[Dataset]:
        found = chosen_runs(paths, options)
        datasets = {
            name: _dataset(found, runs, name, options)
            for name, runs in _by_solver(found, options).items()
        }
        idle = [name for name, one in datasets.items() if not any(map(_teaches, one.records))]
        if options.learnt is not None:  # Two models can be compared on any problem.
            idle = []
        summary = found.describe()
        if len(idle) == len(datasets):
            raise InvalidInput(
                f"{summary}\nNo problem has two configurations and a time: nothing to rank."
            )
        if idle:
            summary += f"\n  left out, with no problem that has two configurations: {some_of(idle)}"
        return [one._replace(summary=summary) for k, one in datasets.items() if k not in idle]


TUNERS_FILES: Format = _Tuners()


def chosen_runs(paths: Sequence[str], options: ReadOptions) -> Gathered:
    """Read the runs that pass `--where` and `--device`."""
    filters = [parse_filter(text) for text in options.where]
    tested = list(dict.fromkeys(one.column for one in filters))
    found = gather(paths, [*tested, *(options.problem or ()), *(options.config or ())])
    runs = found.runs
    if options.device is not None:
        named = sorted({run.device for run in runs} - {""})
        wanted = [one for one in named if options.device.lower() in one.lower()]
        if not wanted:
            listed = f"Choose among: {'; '.join(named)}" if named else "The files name none"
            raise InvalidInput(f"--device: no device {brief(options.device)}. {listed}")
        wanted = [options.device] if options.device in named else wanted
        runs = [run for run in runs if run.device in wanted]
    if filters:
        spelt = _spelt(tested, runs, some_of(found.sources), len(tested))
        cells = ([str(_values(run).get(name, "")) for name in spelt] for run in runs)
        table = Table(some_of(found.sources), Rows(tested, enumerate(cells, 1)))
        for test in filters:
            table.keep(test.passes(table))
        runs = [runs[line - 1] for line in table.lines.tolist()]
        if not runs:
            raise InvalidInput(f"no run passes --where {' and '.join(map(str, filters))}")
    return found._replace(runs=runs)


def _by_solver(found: Gathered, options: ReadOptions) -> dict[str, list[Run]]:
    """Choose the kernels for each model. With no solver named, each has a model of its own."""
    by_kernel = defaultdict(list)
    for run in found.runs:
        by_kernel[run.kernel].append(run)
    if options.solver is None:
        if len(named := {_solver_name(k): runs for k, runs in by_kernel.items()}) < len(by_kernel):
            raise InvalidInput("two of the kernels' names would make one model's, so give --solver")
        return named
    learnt = (options.learnt or {}).get(_KERNELS)
    kernels = [one for one in by_kernel if isinstance(learnt, list) and one in learnt]
    kernels = kernels or [one for one in by_kernel if _solver_name(one) == options.solver]
    others = [one or "unnamed" for one in by_kernel if one not in kernels]
    if kernels and others:
        found.notes.append(f"took {some_of(kernels)} and left other kernels: {some_of(others)}")
    elif len(others) > 1:
        found.notes.append(
            f"--solver names none of the kernels, so all are taken, and `{_KERNEL}` is part of "
            f"the problem: {some_of(others, 10)}"
        )
    return {options.solver: [run for kernel in kernels or by_kernel for run in by_kernel[kernel]]}


def _teaches(record: Record) -> bool:
    return record.times_ms is None or (len(record.times_ms) > 1 and min(record.times_ms) < math.inf)


def _values(run: Run) -> dict[str, Any]:
    whose = {_KERNEL: run.kernel, "device": run.device, "time_ms": run.time_ms}
    return {**whose, **run.cells, **run.config, **run.problem}


def _spelt(names: Sequence[str], runs: Sequence[Run], where: str, least: int) -> list[str]:
    """Return the names as the runs spell them, or raise if they have fewer than `least` of them."""
    shapes = {(id(run.problem), id(run.config), id(run.cells)): run for run in runs}
    known = dict.fromkeys(name for run in shapes.values() for name in _values(run))
    folded = {name.casefold(): name for name in known}
    missing = [name for name in names if name.casefold() not in folded]
    if len(names) - len(missing) < least:
        listed = some_of(list(known), 60)
        raise InvalidInput(f"{where}: no column {brief(missing[0])}. Its columns are: {listed}")
    return [name if name in known else folded.get(name.casefold(), name) for name in names]


def _dataset(found: Gathered, runs: list[Run], solver: str, options: ReadOptions) -> Dataset:
    devices = sorted({run.device for run in runs} - {""})
    if len(devices) > 1:
        raise InvalidInput(
            f"{some_of(found.sources)}: timings from unlike devices are never mixed. "
            f"Choose with --device among: {'; '.join(devices)}"
        )
    if len({run.winner for run in runs}) > 1:
        raise InvalidInput(
            f"{some_of(found.sources)}: winners alone cannot be learnt or scored beside timings. "
            "Give the files of one kind."
        )
    kernels = list(dict.fromkeys(run.kernel for run in runs))
    problems, problem_of = _side(runs, "problem", options, found, len(kernels) > 1)
    configs, config_of = _side(runs, "config", options, found, False)
    if runs[0].winner:
        won = np.array([run.time_ms != FAILED for run in runs])
        places = np.array(problem_of)[won], np.array(config_of)[won]
        data = measurements_of_runs(problems, configs, *places, None)
        data = data.of_pairs(np.ones(len(data.config_of), np.bool_))
    else:
        times = np.array([run.time_ms for run in runs], np.float64)
        data = measurements_of_runs(problems, configs, problem_of, config_of, times)
    if repeats := len(runs) - len(set(zip(problem_of, config_of, strict=True))):
        found.notes.append(f"{solver}: {repeats} runs repeat a problem and a configuration")
    provenance: dict[str, Any] = {"summary": data.summary(), _KERNELS: kernels}
    provenance |= {} if runs[0].winner else {"time": "time_ms"}
    provenance |= {"device": devices[0]} if devices else {}
    provenance |= {"where": list(options.where)} if options.where else {}
    dataset = Dataset(
        TABLE,
        found.sources,
        solver,
        data.records(),
        _arch(devices[0]) if devices else None,
        Counter(+found.skipped),
        provenance=provenance,
        hold_out_by=_held_together(problems),
    )
    is_serving = options.problem is None and {run.family for run in runs} == {SERVING.name}
    return _as_serving(dataset) if is_serving else dataset


def _as_serving(dataset: Dataset) -> Dataset:
    """Make a table of the engines' files what those files are read as."""
    known: dict[int, dict[str, Any]] = {}

    def stated(values: Any) -> dict[str, Any]:
        return known.setdefault(id(values), {k: v for k, v in values.items() if v is not None})

    records = [
        Record(SERVING.accept(stated(problem)), tuple(map(stated, candidates)), times_ms)
        for problem, candidates, times_ms in dataset.records
    ]
    device = device_among(records) if records else None
    return dataset._replace(family=SERVING, records=records, device=device, hold_out_by=())


def _held_together(problems: Sequence[Mapping[str, Any]]) -> tuple[str, ...]:
    """A kernel is mostly tuned for many batch sizes of one layer, which are held out together."""
    names = {name.lower(): name for name in problems[0]}
    choices: list[tuple[str, ...]]
    if names.keys() >= set("mnk"):  # Either may be the batch: some libraries are column-major.
        choices = [(names[side], names["k"]) for side in "nm"]
    elif "conv_kind" in names:
        choices = [tuple(name for name in "ckrs" if name in problems[0])]
    else:  # Any one size may be, and the likeliest is that with the most values.
        sizes = [name for name in problems[0] if re.fullmatch(r"(key|size[0-9]*)_\w+", name)]
        choices = [tuple(other for other in sizes if other != name) for name in sizes]
    counts = {one: len({tuple(map(p.get, one)) for p in problems}) for one in choices}
    fewest = min(counts, key=counts.__getitem__, default=())
    return fewest if counts.get(fewest, 0) >= _LEAST_GROUPS else ()


def _side(
    runs: Sequence[Run], side: str, options: ReadOptions, found: Gathered, with_kernel: bool
) -> tuple[list[dict[str, Any]], list[int]]:
    """Return the distinct problems or configurations, all with the same names, and each run's."""
    given: Sequence[str] | None = getattr(options, side)
    distinct: dict[int, Mapping[str, Any]] = {id(getattr(r, side)): getattr(r, side) for r in runs}
    own = dict.fromkeys(name for one in distinct.values() for name in one)
    columns = {name: name for name in ([_KERNEL] if with_kernel else []) + list(own)}
    if given is not None:
        is_typed = options.learnt is None
        # A model may know of columns that these runs leave out.
        least = len(given) if is_typed else int(side == "config")
        picked = dict(zip(given, _spelt(given, runs, some_of(found.sources), least), strict=True))
        # A model passes over what it does not read, so unlike problems need not be merged.
        rest = {name: name for name in columns if name not in picked.values()}
        columns = picked if is_typed or side == "config" else picked | rest
    if not 0 < len(columns) <= MAX_SIDE_COLUMNS:
        raise InvalidInput(
            f"{some_of(found.sources)}: the {side} must have 1 to {MAX_SIDE_COLUMNS} columns, "
            f"not {len(columns)}"
        )
    numbers: dict[tuple[Any, ...], int] = {}
    known: dict[object, int] = {}
    places = []
    for run in runs:
        key = id(run) if given else (id(getattr(run, side)), run.kernel)
        if key not in known:
            values = _values(run) if given else {_KERNEL: run.kernel} if with_kernel else {}
            values |= getattr(run, side)
            known[key] = numbers.setdefault(tuple(map(values.get, columns.values())), len(numbers))
        places.append(known[key])
    return [dict(zip(columns, row, strict=True)) for row in numbers], places


def _solver_name(kernel: str) -> str:
    return re.sub(r"\W+", "_", kernel, flags=re.ASCII)[:160] or _KERNEL


def _arch(device: str) -> Arch | None:
    target = re.search(r"\b(gfx[0-9a-f]{3,4}|sm[0-9]{2,3})\b", device)
    with suppress(ModelNotFound):
        arch = parse_arch(target[1] if target else device)
        return arch if arch.name.startswith(("gfx", "sm")) else None
    return None
