"""The one way to a model: split by the family's group, fit, score, fit on everything, pack."""

import hashlib
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from heurcache.devices.names import Arch
from heurcache.errors import InvalidInput
from heurcache.evaluation.judging import Outcome, is_usable, rank_each
from heurcache.evaluation.nearest import judge_nearest
from heurcache.evaluation.scoring import held_out_entry, judge_held_out
from heurcache.families.base import Family, Problem
from heurcache.formats.base import Dataset
from heurcache.formats.tables.shortlists import shortlisted
from heurcache.model.build import open_package
from heurcache.model.model import metadata_of, network_of
from heurcache.model.package import FORMAT_VERSION, Package, check_solver_name
from heurcache.ranking.ranker import Ranker
from heurcache.ranking.verification import with_checks
from heurcache.training import learners
from heurcache.training.calibration import doubt_of, with_winners
from heurcache.training.descent import require_torch
from heurcache.training.learners.base import Job, Learner, TooFewRecords

Progress = Callable[[int, int], None]  # Called with the steps done and the steps in all.

FOLDS = 5
_FEW_GROUPS = 100
_CHECKS = 3

_log = logging.getLogger(__name__)


def train(
    job: Job,
    datasets: Sequence[Dataset],
    related: Sequence[Dataset] = (),
    progress: Progress | None = None,
) -> Package:
    """Make the job's model from those of `datasets` that bear on it. Raises `InvalidInput`.

    `related` are other devices'. They lose the held-out groups too. The same datasets, in the same
    order, and the same job give the same package.
    """
    check_solver_name(job.solver)
    datasets = [shortlisted(one)._replace(device=_device(one, job.arch)) for one in datasets]
    own = [one for one in datasets if one.solver == job.solver]
    family = _family_of(job, own)
    kind = next(one for one in learners.LEARNERS if one.takes(family, job.solver))
    kin = [one for one in datasets if one.solver != job.solver]
    kin, related = (
        [one for one in some if one.family is family and kind.is_related(job.solver, one.solver)]
        for some in (kin, related)
    )
    others = [*kin, *related]
    folds = folds_for(job, own, kind)
    learner = kind(job, own, others)
    require_torch()
    steps, total = itertools.count(1), (len(folds) + 1) * learner.steps

    def on_step() -> None:
        if progress is not None:
            progress(next(steps), total)

    noun = own[0].group_noun
    judged = _cross_validate(learner, own, others, folds, on_step)
    if not judged:
        _log.warning("too few %ss to hold any out, so the model's quality is unknown", noun)
    method = f"a fifth of the {noun}s held out"
    if len(folds) > 1:
        method = f"each fifth of the {noun}s held out in turn"
    if job.start is not None:
        method += f"; {job.start.path.name}, the starting point, may have seen them"
    package = _current(learner.fit(own, others, on_step, final=True))
    units = {job.arch.compute_units, *(one.device and one.device.compute_units for one in own)}
    metadata = package.metadata._replace(
        product=job.arch.product,
        trained_compute_units=sorted(filter(None, units)) or package.metadata.trained_compute_units,
        provenance=_provenance(job, own, related),
        held_out=[
            held_out_entry(name, ours, fixed, method, near)
            for name, (ours, fixed, near) in judged.items()
        ],
        doubt=learner.doubt(doubt_of([one for ours, *_ in judged.values() for one in ours])),
    )
    package = with_checks(package._replace(metadata=metadata), _to_check(package, own))
    return with_winners(package, own)


def fold(family: Family, problem: Problem) -> int:
    """Return the problem's fold, the same in every run and on every machine."""
    return _hash(family.group(problem)) % FOLDS


def split(datasets: Sequence[Dataset], held: int) -> tuple[list[Dataset], list[Dataset]]:
    """Return each dataset without the fold `held`, and each with only that fold."""
    kept, tests = [], []
    for dataset in datasets:
        is_held = [_hash(dataset.group(one.problem)) % FOLDS == held for one in dataset.records]
        rest = [not one for one in is_held]
        kept.append(dataset._replace(records=list(itertools.compress(dataset.records, rest))))
        tests.append(dataset._replace(records=list(itertools.compress(dataset.records, is_held))))
    return kept, tests


def folds_for(job: Job, own: Sequence[Dataset], kind: type[Learner]) -> list[int]:
    """Return the folds to hold out, one after another, or raise `TooFewRecords`."""
    noun = own[0].group_noun
    groups = Counter(one.group(r.problem) for one in own for r in one.records if is_usable(r))
    folds = sorted({_hash(group) % FOLDS for group in groups})
    what = "a solver model" if job.solver is None else f"a model of {job.solver}"
    if groups.total() < kind.least_records or len(groups) < kind.least_groups:
        raise TooFewRecords(
            f"too few records to train {what}: {groups.total()} with two or more times or a tuned "
            f"winner, in {len(groups)} {noun}s. It needs {kind.least_records} in "
            f"{kind.least_groups} {noun}s, and does well from a few hundred."
        )
    if len(folds) < 2 and kind.least_groups:
        raise TooFewRecords(
            f"too few {noun}s to train {what}: all {len(groups)} fall in one fifth of the split, "
            f"so none can be held out. Add records of other {noun}s."
        )
    if len(folds) < 2:
        return []
    # Winners alone are quick to learn, and a fifth of a few groups is mostly chance.
    is_cheap = own[0].family.is_tabular and all(r.times_ms is None for r in own[0].records)
    is_few = groups.total() < kind.cross_validate_below or (is_cheap and len(groups) < _FEW_GROUPS)
    return folds if is_few else folds[:1]


def _cross_validate(
    learner: Learner,
    own: Sequence[Dataset],
    others: Sequence[Dataset],
    folds: Sequence[int],
    on_step: Callable[[], None],
) -> dict[str, tuple[list[Outcome], ...]]:
    """Return each dataset's outcomes: the model's, a fixed order's and the nearest problem's."""
    judged: dict[str, tuple[list[Outcome], ...]] = {one.name: ([], [], []) for one in own}
    for held in folds:
        kept, tests = split(own, held)
        try:
            package = learner.fit(kept, split(others, held)[0], on_step, final=False)
        except TooFewRecords:
            continue
        model = open_package(_current(package))
        for part, test in zip(kept, tests, strict=True):
            learnt = part.records or [record for one in kept for record in one.records]
            sample, scored = (learner.affordable(some, model) for some in (learnt, test.records))
            near = judge_nearest(part.family, learnt, scored) if part.family.is_tabular else []
            found = (*judge_held_out(model, sample, scored), near)
            for outcomes, more in zip(judged[test.name], found, strict=True):
                outcomes += more
    return {name: both for name, both in judged.items() if both[0]}


def _current(package: Package) -> Package:
    return package._replace(metadata=package.metadata._replace(format=FORMAT_VERSION))


def _family_of(job: Job, own: Sequence[Dataset]) -> Family:
    if not own:
        raise TooFewRecords(f"too few records: the files hold none of {job.solver or 'solvers'}")
    named = {one.family.name: one.name for one in own}
    if job.start is not None:
        if job.start.solver != job.solver:
            ranks = f"{job.solver}'s configurations" if job.solver else "solvers"
            raise InvalidInput(f"cannot start from {job.start.path}: it is not a model of {ranks}")
        named.setdefault(network_of(job.start).family.name, job.start.path.name)
    if len(named) > 1:
        listed = " and ".join(f"{source} is of {family}" for family, source in named.items())
        raise InvalidInput(f"a model learns one family of problems, but {listed}")
    return own[0].family


def _device(dataset: Dataset, arch: Arch) -> Arch:
    """Data given for an arch counts as that arch's, whatever its file is called."""
    named = dataset.device
    return named if named and named.name == arch.name and named.compute_units else arch


def _provenance(job: Job, own: Sequence[Dataset], related: Sequence[Dataset]) -> dict[str, Any]:
    def names(datasets: Sequence[Dataset]) -> list[str]:
        return list(dict.fromkeys(name for one in datasets for name in one.file_names))

    found = {"data": names(own), "records": sum(len(one.records) for one in own), "seed": job.seed}
    for dataset in own:
        found |= dataset.provenance
    if related:
        found["related_data"] = names(related)
    credits = [job.credit]
    if job.start is not None:  # Its data is still owed its credit.
        found["started_from"] = {"file": job.start.path.name, "sha256": job.start.digest}
        credits.append(metadata_of(job.start).provenance.get("credit"))
    if any(credits):
        found["credit"] = "; ".join(dict.fromkeys(str(one) for one in credits if one))
    return found


def _to_check(package: Package, own: Sequence[Dataset]) -> list[Problem]:
    """Return a few problems, far apart, that the model has an answer for."""
    problems = [record.problem for one in own for record in one.records]
    some = problems[:: 1 + len(problems) // (4 * _CHECKS)]
    answered = list(itertools.compress(some, rank_each(Ranker(open_package(package)), some)))
    return answered[:: max(1, len(answered) // _CHECKS)][:_CHECKS]


@lru_cache(maxsize=2**14)
def _hash(group: str) -> int:
    return int.from_bytes(hashlib.sha256(group.encode()).digest()[:8], "big")
