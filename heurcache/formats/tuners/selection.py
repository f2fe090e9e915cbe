"""Selecting among tuners' runs by `--device` and `--where`, as if the runs were a table's rows."""

from collections.abc import Sequence
from typing import Any

from heurcache._runtime.text import brief, some_of
from heurcache.errors import InvalidInput
from heurcache.formats.base import ReadOptions
from heurcache.formats.device_choice import matching_devices
from heurcache.formats.tables.rows import Rows
from heurcache.formats.tables.table import Table
from heurcache.formats.tables.where import Filter, parse_filter
from heurcache.formats.tuners.base import Run
from heurcache.formats.tuners.gathering import GatheredRuns, gather

KERNEL_COLUMN = "kernel"

_MAX_COLUMNS_LISTED = 60


def read_selected_runs(paths: Sequence[str], options: ReadOptions) -> GatheredRuns:
    """Read the runs that pass `--device` and `--where`. Raises `InvalidInput` if none does."""
    filters = [parse_filter(text) for text in options.where]
    named_columns = [row_filter.column for row_filter in filters]
    named_columns += [*(options.problem or ()), *(options.config or ())]
    gathered = gather(paths, named_columns)
    runs = gathered.runs
    if options.device is not None:
        runs = _runs_on_device(runs, options.device)
    if filters:
        runs = _runs_that_pass(runs, filters, some_of(gathered.sources))
    return gathered._replace(runs=runs)


def device_names(runs: Sequence[Run]) -> list[str]:
    """Return the distinct devices that the runs name, in order."""
    return sorted({run.device for run in runs if run.device})


def row_of_run(run: Run) -> dict[str, Any]:
    """Return all the values of a run that an option can name. On a clash, the problem's wins."""
    row = {KERNEL_COLUMN: run.kernel, "device": run.device, "time_ms": run.time_ms}
    return {**row, **run.extra_cells, **run.config, **run.problem}


def match_columns(
    names: Sequence[str], runs: Sequence[Run], source: str, *, min_found: int
) -> list[str]:
    """Return column names in the letter case that the runs use. Unknown names stay as they are.

    Raises `InvalidInput` if the runs have fewer than `min_found` of the columns.
    """
    # Runs share their mappings, so it is enough to look at one run of each combination.
    samples = {(id(run.problem), id(run.config), id(run.extra_cells)): run for run in runs}
    known = dict.fromkeys(name for run in samples.values() for name in row_of_run(run))
    by_folded_name = {name.casefold(): name for name in known}
    missing = [name for name in names if name.casefold() not in by_folded_name]
    if len(names) - len(missing) < min_found:
        listed = some_of(list(known), _MAX_COLUMNS_LISTED)
        raise InvalidInput(f"{source}: no column {brief(missing[0])}. Its columns are: {listed}")
    return [name if name in known else by_folded_name.get(name.casefold(), name) for name in names]


def _runs_on_device(runs: Sequence[Run], wanted: str) -> list[Run]:
    """Return the runs of the device named `wanted`, or else of all whose names contain it."""
    devices = device_names(runs)
    matches = matching_devices(wanted, devices)
    if not matches:
        choices = f"Choose among: {'; '.join(devices)}" if devices else "The files name none"
        raise InvalidInput(f"--device: no device {brief(wanted)}. {choices}")
    return [run for run in runs if run.device in matches]


def _runs_that_pass(runs: Sequence[Run], filters: Sequence[Filter], source: str) -> list[Run]:
    """Filter runs by making a table of the tested columns, in which line `n` is the `n`th run."""
    tested = list(dict.fromkeys(row_filter.column for row_filter in filters))
    columns = match_columns(tested, runs, source, min_found=len(tested))
    cells = ([str(row.get(name, "")) for name in columns] for row in map(row_of_run, runs))
    table = Table(source, Rows(tested, enumerate(cells, 1)))
    for row_filter in filters:
        table.keep_rows(row_filter.passes(table))
    if len(table) == 0:
        raise InvalidInput(f"no run passes --where {' and '.join(map(str, filters))}")
    return [runs[line_number - 1] for line_number in table.line_numbers.tolist()]
