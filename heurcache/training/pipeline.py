"""The steps that make every model: hold out, fit, score, fit again on everything, and package."""

import itertools
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from heurcache.devices.names import Arch
from heurcache.errors import InvalidInput
from heurcache.evaluation.contest import without_stored_winners
from heurcache.evaluation.judging import Outcome, judge, rank_each
from heurcache.evaluation.nearest import judge_nearest
from heurcache.evaluation.scoring import held_out_entry, judge_held_out
from heurcache.families.base import Family, Problem
from heurcache.families.conv.solvers.versions import Version, version_in
from heurcache.formats.base import Dataset
from heurcache.formats.miopen.models import package_at
from heurcache.formats.reading import fitted_to
from heurcache.formats.tables.shortlists import shortlisted
from heurcache.model.build import open_package
from heurcache.model.metadata import Metadata
from heurcache.model.network import Network
from heurcache.model.package import FORMAT_VERSION, Package, check_solver_name
from heurcache.model.versions import learnt_versions, with_versions
from heurcache.ranking.ranker import Ranker
from heurcache.ranking.verification import with_checks
from heurcache.training import learners
from heurcache.training.calibration import calibrate
from heurcache.training.folds import folds_for, split
from heurcache.training.learners.base import Learner, TooFewRecords, TrainingJob
from heurcache.training.loop import require_torch
from heurcache.training.measured_winners import with_winners
from heurcache.training.target import measuring_device

# It is called with the number of steps done and the total number of steps.
Progress = Callable[[int, int], None]
# It is called with each model that is fitted without a fold, its training data, and that fold.
OnFold = Callable[[Ranker, Sequence[Dataset], Sequence[Dataset]], None]

_TEST_VECTORS = 3  # How many problems a model's file holds, with their scores, to verify it by.

_log = logging.getLogger(__name__)


@dataclass
class _HeldOutOutcomes:
    """The outcomes on one dataset's held-out records, gathered over all the folds."""

    model: list[Outcome] = field(default_factory=list)
    fixed_order: list[Outcome] = field(default_factory=list)
    nearest: list[Outcome] = field(default_factory=list)
    start: list[Outcome] = field(default_factory=list)


def train(
    job: TrainingJob,
    datasets: Sequence[Dataset],
    related: Sequence[Dataset] = (),
    progress: Progress | None = None,
    on_fold: OnFold | None = None,
    *,
    score_start: bool = False,
) -> Package:
    """Train the job's model, and return it with its held-out scores. Raises `InvalidInput`.

    `datasets` count as measured on the job's arch, and those of unrelated solvers are ignored.
    `related` are datasets of other devices. A held-out group is withheld from them too. The same
    job and the same datasets, in the same order, give the same package. With `score_start`, the
    starting model is scored on the same held-out records, which needs its file.
    """
    check_solver_name(job.solver)
    start = None if job.start is None else job.start.network
    datasets = [
        shortlisted(dataset)._replace(device=measuring_device(dataset, job.arch))
        for dataset in datasets
    ]
    own = [dataset for dataset in datasets if dataset.solver == job.solver]
    family = _common_family(job, own, start)
    learner_class = next(cls for cls in learners.LEARNERS if cls.takes(family, job.solver))

    def is_relevant(dataset: Dataset) -> bool:
        return dataset.family is family and learner_class.is_related(job.solver, dataset.solver)

    other_solvers = [d for d in datasets if d.solver != job.solver and is_relevant(d)]
    other_devices = list(filter(is_relevant, related))
    others = [*other_solvers, *other_devices]

    folds = folds_for(job, own, learner_class)
    learner = learner_class(job, own, others)
    require_torch()
    on_step = _step_counter(progress, total=(len(folds) + 1) * learner.steps)

    rival = None
    if score_start and start is not None:
        rival = without_stored_winners(package_at(Path(start.path))[0])
    held_out = _cross_validate(learner, own, others, folds, on_step, on_fold, rival)
    noun = own[0].group_noun
    if not held_out:
        _log.warning("too few %ss to hold any out, so the model's quality is unknown", noun)

    package = _in_current_format(learner.fit(own, others, on_step, final=True))
    method = _describe_method(job, noun, folds)
    model_outcomes = [outcome for outcomes in held_out.values() for outcome in outcomes.model]
    metadata = package.metadata._replace(
        product=job.arch.product,
        trained_compute_units=_compute_units(job.arch, own, package.metadata, start),
        provenance=_provenance(job, own, other_devices, start),
        held_out=[
            held_out_entry(
                name, outcomes.model, outcomes.fixed_order, method, outcomes.nearest, outcomes.start
            )
            for name, outcomes in held_out.items()
        ],
        doubt=learner.doubt(calibrate(model_outcomes)),
    )
    metadata = with_versions(metadata, _miopen_versions(job.arch, own, start))
    package = with_checks(package._replace(metadata=metadata), _test_problems(package, own))
    return with_winners(package, own)


def _step_counter(progress: Progress | None, total: int) -> Callable[[], None]:
    """Return a function that reports one more step to `progress` each time it is called."""
    steps = itertools.count(1)

    def on_step() -> None:
        if progress is not None:
            progress(next(steps), total)

    return on_step


def _cross_validate(
    learner: Learner,
    own: Sequence[Dataset],
    others: Sequence[Dataset],
    folds: Sequence[int],
    on_step: Callable[[], None],
    on_fold: OnFold | None,
    start: Ranker | None,
) -> dict[str, _HeldOutOutcomes]:
    """Fit a model without each fold, and judge it, the baselines and `start` on that fold.

    The result is keyed by dataset name, and leaves out a dataset of which nothing was scored.
    """
    by_dataset = {dataset.name: _HeldOutOutcomes() for dataset in own}
    for held in folds:
        training, held_out = split(own, held)
        other_training, _ = split(others, held)
        try:
            package = learner.fit(training, other_training, on_step, final=False)
        except TooFewRecords:
            continue
        ranker = Ranker(open_package(_in_current_format(package)))
        if on_fold is not None:
            on_fold(ranker, training, held_out)
        for trained, tested in zip(training, held_out, strict=True):
            # The baselines learn from the same dataset, or from all if the fold took all of it.
            seen = trained.records or [record for part in training for record in part.records]
            seen_sample = learner.sample_to_score(seen, ranker.model)
            scored = learner.sample_to_score(tested.records, ranker.model)
            of_model, of_fixed_order = judge_held_out(ranker, seen_sample, scored)
            outcomes = by_dataset[tested.name]
            outcomes.model += of_model
            outcomes.fixed_order += of_fixed_order
            if trained.family.is_tabular:
                outcomes.nearest += judge_nearest(trained.family, seen, scored)
            if start is not None:
                (respelt,) = fitted_to(start.network, [tested._replace(records=scored)])
                outcomes.start += judge(start, respelt.records)
    return {name: outcomes for name, outcomes in by_dataset.items() if outcomes.model}


def _describe_method(job: TrainingJob, noun: str, folds: Sequence[int]) -> str:
    """Say how the held-out scores were obtained. `noun` is what a group of problems is called."""
    if len(folds) > 1:
        method = f"each fifth of the {noun}s held out in turn"
    else:
        method = f"a fifth of the {noun}s held out"
    if job.start is not None:
        method += f"; {job.start.network.file_name}, the starting point, may have seen them"
    return method


def _in_current_format(package: Package) -> Package:
    return package._replace(metadata=package.metadata._replace(format=FORMAT_VERSION))


def _common_family(job: TrainingJob, own: Sequence[Dataset], start: Network | None) -> Family:
    """Return the family of problems, after checking that the datasets and `start` agree on it."""
    if not own:
        raise TooFewRecords(f"too few records: the files hold none of {job.solver or 'solvers'}")
    source_by_family = {dataset.family.name: dataset.name for dataset in own}
    if start is not None:
        if start.metadata.solver != job.solver:
            ranks = f"{job.solver}'s configurations" if job.solver else "solvers"
            raise InvalidInput(f"cannot start from {start.path}: it is not a model of {ranks}")
        source_by_family.setdefault(start.family.name, start.file_name)
    if len(source_by_family) > 1:
        listed = " and ".join(f"{source} is of {name}" for name, source in source_by_family.items())
        raise InvalidInput(f"a model learns one family of problems, but {listed}")
    return own[0].family


def _compute_units(
    arch: Arch, own: Sequence[Dataset], fitted: Metadata, start: Network | None
) -> Sequence[int]:
    """Return the compute-unit counts of the measured devices, or the learner's if none is known."""
    devices = [arch, *(dataset.device for dataset in own)]
    counts = {device.compute_units for device in devices if device and device.compute_units}
    if counts and start is not None and start.metadata.arch == arch.name:
        counts.update(start.metadata.trained_compute_units)
    return sorted(counts) or fitted.trained_compute_units


def _miopen_versions(arch: Arch, own: Sequence[Dataset], start: Network | None) -> list[Version]:
    """Return the versions that the databases' names state, and those of the starting model.

    What was measured on another arch does not count, since one version has other solvers there.
    """
    versions = list(filter(None, map(version_in, _file_names(own))))
    if start is not None and start.metadata.arch == arch.name:
        versions += learnt_versions(start.metadata)
    return versions


def _provenance(
    job: TrainingJob, own: Sequence[Dataset], related: Sequence[Dataset], start: Network | None
) -> dict[str, Any]:
    """Return what the model's file says about where the model came from."""
    provenance: dict[str, Any] = {
        "data": _file_names(own),
        "records": sum(len(dataset.records) for dataset in own),
        "seed": job.seed,
    }
    for dataset in own:
        provenance |= dataset.to_provenance()
    if related:
        provenance["related_data"] = _file_names(related)
    credits = [job.credit]
    if start is not None:
        provenance["started_from"] = {"file": start.file_name, "sha256": start.digest}
        # Whoever measured the starting model's data is owed credit for this model too.
        credits.append(start.metadata.provenance.get("credit"))
    if any(credits):
        provenance["credit"] = "; ".join(dict.fromkeys(str(credit) for credit in credits if credit))
    return provenance


def _file_names(datasets: Iterable[Dataset]) -> list[str]:
    return list(dict.fromkeys(name for dataset in datasets for name in dataset.file_names))


def _test_problems(package: Package, own: Sequence[Dataset]) -> list[Problem]:
    """Return a few problems that the model can rank, spread evenly through the datasets."""
    problems = [record.problem for dataset in own for record in dataset.records]
    # More are tried than are needed, since the model may have no candidate for some.
    sample = problems[:: 1 + len(problems) // (4 * _TEST_VECTORS)]
    rankings = rank_each(Ranker(open_package(package)), sample)
    rankable = list(itertools.compress(sample, rankings))
    return rankable[:: max(1, len(rankable) // _TEST_VECTORS)][:_TEST_VECTORS]
