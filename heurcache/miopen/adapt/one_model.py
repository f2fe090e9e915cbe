"""Training one model, and choosing between it and the model in use."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from heurcache.devices.names import Arch
from heurcache.evaluation.contest import Contest, Scores, overall_loss
from heurcache.families.base import Record
from heurcache.families.conv import CONV
from heurcache.formats.base import Dataset
from heurcache.miopen.adaptation import OWN_NAMES_KEY
from heurcache.miopen.installation import Installation
from heurcache.model.model import load_model
from heurcache.model.package import Package, pack, read_file, unpack
from heurcache.model.versions import with_versions
from heurcache.ranking.ranker import Ranker
from heurcache.training.learners.base import TooFewRecords, TrainingJob
from heurcache.training.pipeline import Progress, train

# With this many tuned records, a configuration model learns from them alone. It then offers only
# configurations that this build has, written as this build writes them.
_ENOUGH_TUNED_RECORDS = 2000

Verdict = Literal["new", "incumbent", "fixed order", "too few records"]


class ModelReport(NamedTuple):
    """What became of one model. `solver` is `None` for the model that ranks solvers.

    `verdict` names what scored best, or says that there was too little to train on.
    """

    solver: str | None
    records: int
    verdict: Verdict
    scores: Sequence[Scores] = ()


class Part(NamedTuple):
    """A `Dataset` without its family, which cannot be sent to another process."""

    sources: tuple[str, ...]
    solver: str | None
    records: Sequence[Record]
    device: Arch | None


class ModelTask(NamedTuple):
    """All that it takes to learn one model. `incumbent` is the file of the model in use."""

    installation: Installation
    solver: str | None
    parts: Sequence[Part]
    incumbent: Path | None
    absent_solvers: Sequence[str]

    @property
    def record_count(self) -> int:
        return sum(len(part.records) for part in self.parts if part.solver == self.solver)


class Learnt(NamedTuple):
    """`content` is the model file to store, which may be the incumbent's, or `None` for no file."""

    report: ModelReport
    content: bytes | None


def learn(task: ModelTask, progress: Progress | None = None) -> Learnt:
    """Train the task's model, and score it against the incumbent on held-out layers."""
    solver, records = task.solver, task.record_count
    incumbent = unpack(read_file(task.incumbent)) if task.incumbent else None
    is_self_sufficient = solver is not None and records >= _ENOUGH_TUNED_RECORDS
    start = None if is_self_sufficient or not task.incumbent else Ranker(load_model(task.incumbent))
    arch = Arch(task.installation.device.name)
    job = TrainingJob(arch, solver, start=start, absent_solvers=task.absent_solvers)
    datasets = [Dataset(CONV, *part) for part in task.parts]
    contest = Contest(incumbent)
    try:
        package = train(job, datasets, progress=progress, on_fold=contest.judge_fold)
    except TooFewRecords:
        return Learnt(ModelReport(solver, records, "too few records"), None)
    if not (scores := contest.scores()):
        return Learnt(ModelReport(solver, records, "too few records"), None)

    verdict = _verdict(scores, is_solver_model=solver is None)
    report = ModelReport(solver, records, verdict, scores)
    if verdict == "fixed order":
        return Learnt(report, None)
    if verdict == "incumbent" and incumbent is not None:
        package = incumbent
    elif solver is not None and (
        start is None or OWN_NAMES_KEY in start.network.metadata.provenance
    ):
        # Versions of MIOpen write some configurations differently, so the advisor converts a
        # model's names to the version in use. It must not do so if they all came from this build.
        provenance = {**package.metadata.provenance, OWN_NAMES_KEY: True}
        package = package._replace(metadata=package.metadata._replace(provenance=provenance))
    return Learnt(report, pack(_for_build(package, task.installation, task.absent_solvers)))


def _verdict(scores: Sequence[Scores], *, is_solver_model: bool) -> Verdict:
    """Compare the held-out losses of the new model, the model in use and the fixed order."""
    new = overall_loss([entry.new for entry in scores])
    fixed_order = overall_loss([entry.fixed_order for entry in scores])
    incumbents = [entry.incumbent for entry in scores if entry.incumbent]  # All or none have one.
    if not incumbents:
        return "new" if new <= fixed_order else "fixed order"
    incumbent = overall_loss(incumbents)
    if incumbent <= new:
        return "incumbent" if incumbent <= fixed_order else "fixed order"
    # Refusing a new solver model would leave the incumbent in use, which is worse still.
    return "new" if new <= fixed_order or is_solver_model else "fixed order"


def _for_build(package: Package, installation: Installation, absent: Sequence[str]) -> Package:
    """State in the model that it has been tested on this device and this version of MIOpen."""
    metadata = with_versions(package.metadata, [installation.version])
    units = {*metadata.trained_compute_units, installation.device.compute_units}
    metadata = metadata._replace(
        compute_units=None,  # Otherwise the count would become part of the file's name.
        trained_compute_units=sorted(filter(None, units)),
        rules=metadata.rules and metadata.rules._replace(absent=absent),
    )
    return package._replace(metadata=metadata)
