"""Carrying tuned rows over to a new serving model, from the models that it will replace or hide."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from heurcache.cache.tuned_files import tuned_files_in
from heurcache.devices.gpus import Gpu
from heurcache.devices.names import ANY, Arch, arch_of
from heurcache.errors import InvalidProblem, ModelCorrupt
from heurcache.families.base import Record, candidate_key
from heurcache.families.serving import SERVING
from heurcache.families.serving.layer import gpu_for
from heurcache.formats.base import Dataset
from heurcache.formats.serving.kept import KeptFiles, kept_files, merged
from heurcache.formats.serving.tuned import by_precedence, records_of
from heurcache.training.learners.base import TrainingJob

_log = logging.getLogger(__name__)


class Inputs(NamedTuple):
    """The arguments of `train`, and notes for the user on what was added to them."""

    job: TrainingJob
    datasets: Sequence[Dataset]
    related: Sequence[Dataset] = ()
    notes: Sequence[str] = ()


def with_earlier_rows(
    job: TrainingJob, datasets: Sequence[Dataset], folders: Iterable[Path]
) -> Inputs:
    """Add the tuned rows of the starting model, and of the models in `folders`, to a serving job.

    The new model stores them as measured winners, but learns only from its own datasets. Where both
    have a row, its own counts. Any other job is returned as it is.
    """
    own = [data for data in datasets if data.solver == job.solver and data.family is SERVING]
    if not own or job.solver is None:
        return Inputs(job, datasets)
    earlier = _earlier_files(job, job.solver, folders)
    if not (earlier.own or earlier.releases):
        return Inputs(job, datasets)
    new = merged(kept_files(dataset.to_provenance(), dataset.name) for dataset in own)
    stored = merged([new, earlier]).to_json()
    records = _records_for(job.arch, earlier)

    def extended(dataset: Dataset) -> Dataset:
        if not any(dataset is other for other in own):
            return dataset
        added = records if dataset is own[-1] else []
        return dataset._replace(tuned_files=stored, remembered=[*dataset.remembered, *added])

    # A single configuration teaches nothing, so then the network learns from the earlier rows too.
    winners = {
        candidate_key(c) for data in own for record in data.records for c in record.candidates
    }
    related = []
    if len(winners) < 2 and records:
        related.append(Dataset(SERVING, ("earlier models",), job.solver, records))

    shipped = [f"{release.engine} {release.version}" for release in earlier.releases.values()]
    if shipped:
        credit = f"Tuned configurations of {' and '.join(shipped)}, under the Apache-2.0 licence"
        job = job._replace(credit="; ".join(filter(None, [job.credit, credit])))
    return Inputs(job, list(map(extended, datasets)), related, _notes(new, earlier))


def _earlier_files(job: TrainingJob, solver: str, folders: Iterable[Path]) -> KeptFiles:
    collections = []
    if job.start is not None:
        start = job.start.network
        collections.append(kept_files(start.metadata.provenance, start.path))
    for folder in folders:
        try:
            collections.append(tuned_files_in([folder], solver, job.arch))
        except ModelCorrupt as error:  # Training anew is the remedy for that, so it must go on.
            _log.warning("its tuned rows cannot be kept: %s", error)
    return merged(collections)


def _records_for(target: Arch, kept: KeptFiles) -> list[Record]:
    """Return a record for each row that is for a GPU that a model for `target` answers for."""
    files = []
    for file in by_precedence(kept.tuned_files):
        try:
            gpu = gpu_for(file.name.layer(1)["device"])
        except InvalidProblem:
            continue  # An export finds such a file by its name, but no ranking can ask for it.
        if _answers_for(target, gpu):
            files.append(file)
    return records_of(files)


def _answers_for(target: Arch, gpu: Gpu) -> bool:
    return target in (ANY, *arch_of(gpu).widening())


def _notes(new: KeptFiles, earlier: KeptFiles) -> list[str]:
    notes = []
    if shipped_count := sum(len(release.files) for release in earlier.releases.values()):
        notes.append(f"It also holds the {shipped_count} tuned files that the engines ship.")
    if earlier_count := len(earlier.own.keys() - new.own.keys()):
        notes.append(
            f"It also holds {earlier_count} files from your earlier models. To drop those, delete "
            "these models and train again."
        )
    return notes
