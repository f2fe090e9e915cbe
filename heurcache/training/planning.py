"""Deciding which models a set of files can train, and what each of them starts from."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from heurcache.devices.names import parse_arch
from heurcache.errors import InvalidInput, ModelNotFound
from heurcache.families.conv.solvers.versions import Version, version_in
from heurcache.formats.base import Dataset, ReadOptions
from heurcache.model.model import Model
from heurcache.model.package import SUFFIX


def check_output_folder(folder: Path) -> None:
    """Raise `InvalidInput` now if models cannot be saved there, not after minutes of training."""
    if folder.suffix == SUFFIX and not os.path.isdir(folder):
        raise InvalidInput(f"-o takes a folder, not {folder}: a model's file names itself")
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not os.path.isdir(existing):
        raise InvalidInput(f"-o: {existing} is not a folder")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise InvalidInput(f"-o: no permission to write in {existing}")


def check_options_apply(options: ReadOptions, datasets: Sequence[Dataset], first_path: str) -> None:
    """Raise `InvalidInput` if an option was given that has no effect on any of the datasets."""
    names_columns = options.problem or options.config or options.time
    if names_columns and not any(dataset.has_columns for dataset in datasets):
        raise InvalidInput(
            f"--problem, --config and --time name columns: {first_path} is not a table"
        )
    if options.device is not None and not any(dataset.names_devices for dataset in datasets):
        raise InvalidInput("--device chooses among tune's timings, and no file holds any")


def annotated(
    datasets: Sequence[Dataset], arch: str | None, hold_out_by: Sequence[str] | None
) -> list[Dataset]:
    """Return the datasets with what the user has said about them.

    A dataset that names no device is taken to be measured on `arch`, which may be a product's name
    and so tell the compute units. `hold_out_by` names the columns that group the problems.
    """
    result = []
    for dataset in datasets:
        if arch is not None and dataset.device is None:
            dataset = dataset._replace(device=parse_arch(arch))
        result.append(dataset if hold_out_by is None else dataset.held_out_by(hold_out_by))
    return result


def newest_version_first(datasets: Sequence[Dataset]) -> list[Dataset]:
    """Sort the user databases among the datasets by MIOpen's version. The others keep their places.

    Where two datasets have a problem, the first one's winner counts, and a shell's glob puts the
    oldest version first.
    """
    versioned = filter(miopen_version_of, datasets)
    newest_first = iter(sorted(versioned, key=miopen_version_of, reverse=True))
    return [next(newest_first) if miopen_version_of(dataset) else dataset for dataset in datasets]


def miopen_version_of(dataset: Dataset) -> Version:
    """Return the version that the dataset's files are named after, or `()` if they state none."""
    return max(filter(None, map(version_in, dataset.file_names)), default=())


def solvers_to_train(datasets: Sequence[Dataset], only: str | None) -> list[str | None]:
    """Return the solver of each model that the datasets hold records for, or just `only`.

    `None` stands for the model that ranks solvers, and comes first.
    """
    present = {dataset.solver for dataset in datasets}
    if only is None:
        return sorted(present, key=lambda solver: solver or "")
    if only not in present:
        tuned = ", ".join(sorted(filter(None, present))) or "none, since only perf-dbs hold any"
        raise InvalidInput(f"no tuned configuration of {only}. Solvers that have some: {tuned}")
    return [only]


def starting_models(
    start: str, solvers: Sequence[str | None], open_model: Callable[[str, str | None], Model]
) -> dict[str | None, Model]:
    """Return the model to start from for each of the solvers that has one.

    `start` names an arch or a file, and `open_model(start, solver)` opens it. An arch need not have
    a model for every solver, but it is an error if it has none.
    """
    found: dict[str | None, Model] = {}
    errors = []
    for solver in solvers:
        try:
            model = open_model(start, solver)
        except ModelNotFound as error:
            errors.append(error)
            continue
        # With only one model to train, a mismatch is kept, so that training can explain it.
        if model.solver == solver or len(solvers) == 1:
            found[solver] = model
    if found:
        return found
    if errors:
        raise errors[0]
    raise InvalidInput(f"--from: {start} fits none of these records")
