"""Choosing the records to judge models on, and warning of what would make the figures mislead."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from heurcache._runtime.text import some_of
from heurcache.cache.source import device_caveats
from heurcache.devices.names import ANY, Arch, arch_of_database, parse_arch
from heurcache.errors import InvalidInput, ModelNotFound
from heurcache.evaluation.comparison import ALL, Evaluation
from heurcache.evaluation.nearest import NEAREST
from heurcache.families.base import Family, Problem, Record
from heurcache.families.conv import CONV
from heurcache.families.table import TABLE
from heurcache.formats.base import Dataset, ReadOptions, device_of
from heurcache.formats.reading import detect_format, fitted_to, read_datasets, read_for
from heurcache.formats.records import is_usable
from heurcache.formats.tables.measurements import NeedsColumns
from heurcache.formats.tuners.datasets import TUNERS_FILES
from heurcache.model.network import Network
from heurcache.ranking.ranker import Ranker


def check_comparable(rankers: Sequence[Ranker]) -> None:
    """Raise `InvalidInput` unless the models rank the same kind of candidate."""
    first, *others = (ranker.model for ranker in rankers)
    for other in others:
        if other.solver != first.solver:
            raise InvalidInput(
                f"{first.path} ranks {first.solver or 'solvers'} and {other.path} ranks "
                f"{other.solver or 'solvers'}, so they cannot be compared; see --solver"
            )


def read_with_device(paths: Sequence[str], options: ReadOptions) -> tuple[list[Dataset], Arch]:
    """Read files without a model, and return their datasets and the device that measured them.

    Raises `InvalidInput` unless the files tell one arch.
    """
    datasets = []
    with suppress(NeedsColumns):  # A table can be read only by a model's columns.
        datasets = read_datasets(paths, options)
    device = device_of(datasets)
    if device is None:
        raise InvalidInput("the files' names do not tell one arch, so give --arch or --model")
    return datasets, device


def with_compute_units(arch: str, paths: Sequence[str]) -> str:
    """Add to a bare arch, such as gfx942, the compute units that the databases' names all state."""
    devices = set(map(arch_of_database, paths))
    if len(devices) == 1 and (device := devices.pop()):
        with suppress(ModelNotFound):  # It may be a model file's name instead.
            if parse_arch(arch) == Arch(device.name):
                return str(device)
    return arch


def datasets_for(
    network: Network,
    paths: Sequence[str],
    options: ReadOptions,
    already_read: Sequence[Dataset] = (),
) -> list[Dataset]:
    """Return the files' datasets, with their candidates spelt as the model spells them.

    `already_read` saves reading the files a second time. A table's model reads them again all the
    same, by the columns that it was trained on.
    """
    if already_read and network.family is not TABLE:
        return fitted_to(network, already_read)
    return read_for(network, paths, options)


def evaluate(
    rankers: Sequence[Ranker], datasets: Sequence[Dataset], hold_out_by: Sequence[str] | None = None
) -> Evaluation:
    """Judge the models on the datasets of their solver. Raises `InvalidInput` if there is none.

    `hold_out_by` names the columns that group a table's problems, for the nearest-problem baseline.
    """
    model = rankers[0].model
    usable = [dataset for dataset in datasets if any(map(is_usable, dataset.records))]
    relevant = [dataset for dataset in usable if dataset.solver == model.solver]
    if not relevant:
        choices = {f"--solver {d.solver}" if d.solver else "no --solver" for d in usable}
        hint = "one needs two times"
        if choices:
            hint = f"there are records for {', '.join(sorted(choices))}"
        raise InvalidInput(f"no record to score {model.path.name} on: {hint}")
    by_device: dict[Arch | None, list[Record]] = {}
    for dataset in relevant:
        by_device.setdefault(_gpu_of(dataset), []).extend(filter(is_usable, dataset.records))
    grouped = relevant[0] if hold_out_by is None else relevant[0].held_out_by(hold_out_by)
    return Evaluation(rankers, by_device, grouped.group)


def notes_on(
    evaluation: Evaluation, rankers: Sequence[Ranker], datasets: Sequence[Dataset]
) -> list[str]:
    """Return what a reader should know before trusting the evaluation's figures."""
    paths = [source for dataset in datasets for source in dataset.sources]
    device = device_of(datasets)
    notes = []
    for ranker in rankers:
        model, metadata = ranker.model, ranker.network.metadata
        if seen := _trained_on(metadata.provenance.get("data"), paths):
            notes.append(
                f"{model.path.name} was trained on a file named {some_of(seen)}. If that is this "
                "one, these figures flatter it; `heurcache models` shows its held-out scores."
            )
        if device is not None and model.arch not in (device.name, ANY.name):
            notes.append(
                f"{model.path.name} is a model of {model.arch}, but these are {device}'s records."
            )
        for gpu in dict.fromkeys(filter(None, map(_gpu_of, datasets))):
            if gpu.name == model.arch:
                caveats = device_caveats(metadata, gpu)
                notes += [f"{model.path.name} is out of its domain: {why}." for why in caveats]
    nearest = evaluation.figures[ALL].get(NEAREST)
    if nearest is not None and evaluation.overall.loses_to(nearest):
        notes.append(f"{evaluation.names[0]} loses to copying the nearest other problem's winner.")
    return notes


def read_measurements_or_workloads(
    network: Network,
    paths: Sequence[str],
    options: ReadOptions,
    *,
    read_workload: Callable[[str], Sequence[Problem]],
    on_datasets: Callable[[Sequence[Dataset]], object],
) -> tuple[list[Problem], list[Record]]:
    """Return all the problems in the files, and those records that are of the model's solver.

    Each file is read as measurements if it can be, and `on_datasets` is then told what was read.
    Any other file is passed to `read_workload`.
    """
    problems: list[Problem] = []
    records: list[Record] = []
    for path in paths:
        datasets = []
        if path != "-":  # Standard input can be read only once, so it is taken for a workload.
            try:
                datasets = read_for(network, [path], options)
            except InvalidInput:
                if options.where or not _may_be_workload(path, network.input.family):
                    raise
        if not datasets:
            problems += read_workload(path)
            continue
        on_datasets(datasets)
        for dataset in datasets:
            problems += [record.problem for record in dataset.records]
            if dataset.solver == network.metadata.solver:
                records += dataset.records
    return problems, records


def _gpu_of(dataset: Dataset) -> Arch | None:
    """Return the device whose rules and compute units a dataset's convolutions are judged by."""
    return dataset.device if dataset.family is CONV else None


def _may_be_workload(path: str, family: Family) -> bool:
    if os.path.isdir(path):
        return False
    found = detect_format(path)
    # A program's log of its convolutions may hold a tuner's lines too.
    return found is None or (found is TUNERS_FILES and family is not TABLE)


def _trained_on(training_files: object, paths: Sequence[str]) -> list[str]:
    """Return the names of those paths that a model's provenance lists, compressed or not."""
    if not isinstance(training_files, list):
        return []
    known = {_uncompressed_name(str(name)) for name in training_files}
    return list(dict.fromkeys(Path(p).name for p in paths if _uncompressed_name(p) in known))


def _uncompressed_name(path: str) -> str:
    return Path(path).name.removesuffix(".bz2").removesuffix(".gz").removesuffix(".xz")
