"""Turning tuners' runs into datasets, each of one device and of the kernels for one model."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from heurcache._runtime.text import some_of
from heurcache.devices.names import Arch, parse_arch
from heurcache.errors import InvalidInput, ModelNotFound
from heurcache.families.base import Record
from heurcache.families.serving import SERVING
from heurcache.families.table import TABLE
from heurcache.formats.base import Dataset, Format, ReadOptions
from heurcache.formats.records import is_usable
from heurcache.formats.serving.tuned import device_among
from heurcache.formats.tables.columns import MAX_NAMED_COLUMNS
from heurcache.formats.tables.combining import combine_runs, describe_counts
from heurcache.formats.tuners.base import FAILED, Run
from heurcache.formats.tuners.detection import match_tuner
from heurcache.formats.tuners.gathering import GatheredRuns
from heurcache.formats.tuners.selection import (
    KERNEL_COLUMN,
    device_names,
    match_columns,
    read_selected_runs,
    row_of_run,
)

_MIN_HOLD_OUT_GROUPS = 5  # With fewer groups than this, problems are held out one by one.
_MAX_SOLVER_NAME_CHARS = 160
_MAX_KERNELS_LISTED = 10

_RunPart = Literal["problem", "config"]


class _TunersFormat:
    def accepts(self, prefix: str) -> bool:
        return match_tuner(prefix, prefix) is not None

    def read(self, paths: Sequence[str], options: ReadOptions) -> list[Dataset]:
        gathered = read_selected_runs(paths, options)
        datasets, left_out = [], []
        for solver, runs in _runs_by_solver(gathered, options).items():
            dataset = _make_dataset(runs, solver, gathered, options)
            # Training needs a choice between configurations, but two models can be compared on
            # any problem.
            if options.for_model or any(map(is_usable, dataset.records)):
                datasets.append(dataset)
            else:
                left_out.append(solver)
        summary = gathered.describe()
        if not datasets:
            raise InvalidInput(
                f"{summary}\nNo problem has two configurations and a time, so there is nothing "
                "to rank."
            )
        if left_out:
            summary += (
                f"\n  left out, with no problem that has two configurations: {some_of(left_out)}"
            )
        return [dataset._replace(summary=summary) for dataset in datasets]


TUNERS_FILES: Format = _TunersFormat()


def _runs_by_solver(gathered: GatheredRuns, options: ReadOptions) -> dict[str, list[Run]]:
    """Return the runs for each model, and add a note to `gathered` on any choice that was made.

    If no solver is named, each kernel gets a model of its own. Otherwise the one model gets the
    kernels that it was trained on, or else the kernel of its own name, or else all the kernels.
    """
    by_kernel = defaultdict(list)
    for run in gathered.runs:
        by_kernel[run.kernel].append(run)
    if options.solver is None:
        by_solver = {_solver_name(kernel): runs for kernel, runs in by_kernel.items()}
        if len(by_solver) < len(by_kernel):
            raise InvalidInput(
                "two kernels differ only in punctuation, so their models would get the same file "
                "name. Choose one with --where kernel=NAME, or give --solver to train one model."
            )
        return by_solver

    chosen = [kernel for kernel in by_kernel if kernel in (options.model_kernels or ())]
    if not chosen:
        chosen = [kernel for kernel in by_kernel if _solver_name(kernel) == options.solver]
    others = [kernel or "unnamed" for kernel in by_kernel if kernel not in chosen]
    if chosen and others:
        gathered.notes.append(f"took {some_of(chosen)} and left other kernels: {some_of(others)}")
    elif len(others) > 1:
        gathered.notes.append(
            f"--solver names none of the kernels, so all are taken, and `{KERNEL_COLUMN}` is part "
            f"of the problem: {some_of(others, _MAX_KERNELS_LISTED)}"
        )
    return {options.solver: [run for kernel in chosen or by_kernel for run in by_kernel[kernel]]}


def _make_dataset(
    runs: list[Run], solver: str, gathered: GatheredRuns, options: ReadOptions
) -> Dataset:
    """Return the dataset of one model's runs, and add a note to `gathered` if any are repeats."""
    source = some_of(gathered.sources)
    devices = device_names(runs)
    if len(devices) > 1:
        raise InvalidInput(
            f"{source}: timings from unlike devices are never mixed. "
            f"Choose with --device among: {'; '.join(devices)}"
        )
    if len({run.is_winner for run in runs}) > 1:
        raise InvalidInput(
            f"{source}: some of the files hold timings and others hold winners alone, and the two "
            "cannot be used together. Give the files of one kind."
        )
    kernels = tuple(dict.fromkeys(run.kernel for run in runs))
    problems, problem_of_run = _tabulate(runs, "problem", options, source, len(kernels) > 1)
    configs, config_of_run = _tabulate(runs, "config", options, source, with_kernel=False)
    if repeats := len(runs) - len(set(zip(problem_of_run, config_of_run, strict=True))):
        gathered.notes.append(f"{solver}: {repeats} runs repeat a problem and a configuration")

    only_winners = runs[0].is_winner
    if only_winners:
        worked = np.array([run.time_ms != FAILED for run in runs])
        records = combine_runs(
            problems,
            configs,
            np.array(problem_of_run)[worked],
            np.array(config_of_run)[worked],
            times_ms=None,
        )
    else:
        times_ms = np.array([run.time_ms for run in runs], np.float64)
        records = combine_runs(problems, configs, problem_of_run, config_of_run, times_ms)

    device_name = devices[0] if devices else None
    dataset = Dataset(
        family=TABLE,
        sources=gathered.sources,
        solver=solver,
        records=records,
        device=_arch_of_device(device_name) if device_name else None,
        skipped=Counter({cause: count for cause, count in gathered.skipped.items() if count}),
        hold_out_by=_hold_out_columns(problems),
        counts=describe_counts(records),
        names_devices=device_name is not None,
        device_name=device_name,
        time_column=None if only_winners else "time_ms",
        where=tuple(options.where),
        kernels=kernels,
    )
    is_serving = options.problem is None and all(run.family == SERVING.name for run in runs)
    return _as_serving_dataset(dataset) if is_serving else dataset


def _tabulate(
    runs: Sequence[Run], part: _RunPart, options: ReadOptions, source: str, with_kernel: bool
) -> tuple[list[dict[str, Any]], list[int]]:
    """Return the runs' distinct problems or configurations, and each run's index among them.

    They all get the same columns, with `None` where a run has no value.
    """
    columns = _choose_columns(runs, part, options, source, with_kernel)
    has_named_columns = bool(getattr(options, part))
    index_by_row: dict[tuple[Any, ...], int] = {}
    # Runs share their mappings, so most rows need not be built again. But a column that an option
    # names can come from anywhere in the run, and then each run must be looked at.
    index_by_identity: dict[object, int] = {}
    index_of_run = []
    for run in runs:
        own_values = getattr(run, part)
        identity = id(run) if has_named_columns else (id(own_values), run.kernel)
        if identity not in index_by_identity:
            if has_named_columns:
                values = {**row_of_run(run), **own_values}
            elif with_kernel:
                values = {KERNEL_COLUMN: run.kernel, **own_values}
            else:
                values = own_values
            row = tuple(map(values.get, columns.values()))
            index_by_identity[identity] = index_by_row.setdefault(row, len(index_by_row))
        index_of_run.append(index_by_identity[identity])
    return [dict(zip(columns, row, strict=True)) for row in index_by_row], index_of_run


def _choose_columns(
    runs: Sequence[Run], part: _RunPart, options: ReadOptions, source: str, with_kernel: bool
) -> dict[str, str]:
    """Map each column of the problem or configuration to the name that it has in the runs."""
    columns = {KERNEL_COLUMN: KERNEL_COLUMN} if with_kernel else {}
    distinct = {id(getattr(run, part)): getattr(run, part) for run in runs}
    for values in distinct.values():
        columns.update({name: name for name in values})

    named: Sequence[str] | None = getattr(options, part)
    if named is not None:
        min_found = len(named)
        if options.for_model:  # A model may know columns that these runs leave out.
            min_found = 1 if part == "config" else 0
        matched = match_columns(named, runs, source, min_found=min_found)
        unnamed = {name: name for name in columns if name not in matched}
        columns = dict(zip(named, matched, strict=True))
        if options.for_model and part == "problem":
            # A model ignores columns that it does not read, and they keep unlike problems apart.
            columns |= unnamed
    if not 0 < len(columns) <= MAX_NAMED_COLUMNS:
        raise InvalidInput(
            f"{source}: the {part} must have 1 to {MAX_NAMED_COLUMNS} columns, not {len(columns)}"
        )
    return columns


def _hold_out_columns(problems: Sequence[Mapping[str, Any]]) -> tuple[str, ...]:
    """Return the columns that identify a layer, whatever its batch size.

    A kernel is usually tuned for many batch sizes of one layer, and these must be held out
    together. The batch size is taken to be the size without which the fewest groups remain.
    """
    names = {name.lower(): name for name in problems[0]}
    choices: list[tuple[str, ...]]
    if {"m", "n", "k"} <= names.keys():
        # Either m or n may be the batch size, because some libraries are column-major.
        choices = [(names["n"], names["k"]), (names["m"], names["k"])]
    elif "conv_kind" in names:  # CUTLASS's convolutions: channels, filters and filter size.
        choices = [tuple(name for name in ("c", "k", "r", "s") if name in problems[0])]
    else:
        sizes = [name for name in problems[0] if re.fullmatch(r"(key|size[0-9]*)_\w+", name)]
        choices = [tuple(size for size in sizes if size != batch_size) for batch_size in sizes]
    if not choices:
        return ()

    def group_count(columns: tuple[str, ...]) -> int:
        return len({tuple(map(problem.get, columns)) for problem in problems})

    best = min(choices, key=group_count)
    return best if group_count(best) >= _MIN_HOLD_OUT_GROUPS else ()


def _as_serving_dataset(dataset: Dataset) -> Dataset:
    """Make a converted table of vLLM's or SGLang's files read as those files themselves do."""
    by_identity: dict[int, dict[str, Any]] = {}  # Mappings that were shared stay shared.

    def without_missing(values: Any) -> dict[str, Any]:
        present = {name: value for name, value in values.items() if value is not None}
        return by_identity.setdefault(id(values), present)

    records = []
    for problem, candidates, times_ms in dataset.records:
        layer = SERVING.accept(without_missing(problem))
        records.append(Record(layer, tuple(map(without_missing, candidates)), times_ms))
    device = device_among(records) if records else None
    return dataset._replace(family=SERVING, records=records, device=device, hold_out_by=())


def _solver_name(kernel: str) -> str:
    """Return a kernel's name in a form that can be part of a model's file name."""
    return re.sub(r"\W+", "_", kernel, flags=re.ASCII)[:_MAX_SOLVER_NAME_CHARS] or "kernel"


def _arch_of_device(device_name: str) -> Arch | None:
    """Return the GPU arch that a tuner's name for a device contains or implies, if any."""
    target = re.search(r"\b(gfx[0-9a-f]{3,4}|sm[0-9]{2,3})\b", device_name)
    try:
        arch = parse_arch(target[1] if target else device_name)
    except ModelNotFound:
        return None
    return arch if arch.name.startswith(("gfx", "sm")) else None
