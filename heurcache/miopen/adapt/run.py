"""The steps of `adapt`: gather the databases, train each model, keep the better, and publish."""

import hashlib
import logging
import shutil
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from filelock import FileLock, Timeout

from heurcache._runtime.files import make_folders
from heurcache.cache.model_cache import ModelCache
from heurcache.devices.names import Arch
from heurcache.errors import InvalidInput, ModelCorrupt, ModelNotFound
from heurcache.evaluation.contest import Contest, Scores, overall_loss
from heurcache.formats.base import Dataset
from heurcache.miopen import adaptation as store
from heurcache.miopen.adapt import sources as gathering
from heurcache.miopen.adaptation import OWN_NAMES_KEY, Adaptation, DamagedIndex
from heurcache.miopen.installation import Installation
from heurcache.miopen.solver_traits import SolverTraits
from heurcache.miopen.user_db import UserFolder
from heurcache.model.model import Model, metadata_of
from heurcache.model.package import SUFFIX, Package, check_solver_name, file_name, read_file, unpack
from heurcache.model.versions import with_versions
from heurcache.ranking.verification import save
from heurcache.training.learners.base import TooFewRecords, TrainingJob
from heurcache.training.loop import require_torch
from heurcache.training.pipeline import Progress, train
from heurcache.training.planning import solvers_to_train

_log = logging.getLogger(__name__)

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


class Listener(NamedTuple):
    """`progress` gives a context in which one model is trained, for a title."""

    on_datasets: Callable[[Sequence[Dataset]], None]
    progress: Callable[[str], AbstractContextManager[Progress]]
    on_model: Callable[[ModelReport], None]


def adapt(installation: Installation, further: Sequence[Path], listener: Listener) -> Path | None:
    """Learn from the installation's databases and from `further` databases that the user named.

    Return the folder of the models, or `None` if the databases held nothing new. This blocks for up
    to a quarter of an hour, and raises `InvalidInput`.
    """
    sources = gathering.find_sources(installation, further)
    if not sources:
        raise _nothing_to_learn(installation)
    folder = store.folder_of(installation)
    with suppress(DamagedIndex):
        previous = store.read_adaptation(installation)
        is_known = previous and all(source.digest in previous.sources for source in sources)
        if is_known and not _damaged_models(previous):
            return None
    require_torch()
    try:
        make_folders(folder)
        with FileLock(folder / "adapt.lock", timeout=0, mode=0o666):
            return _adapt_locked(installation, sources, listener)
    except Timeout as error:
        raise InvalidInput(f"another `heurcache adapt` is at work in {folder}") from error
    except OSError as error:
        raise InvalidInput(f"{error.filename or folder}: {error.strerror}") from error


def _nothing_to_learn(installation: Installation) -> InvalidInput:
    return InvalidInput(
        f"nothing to learn from: no usable system database of {installation.device.name} was found "
        f"(see --system-db), and {installation.find_db} has no measurement"
    )


def _damaged_models(adaptation: Adaptation | None) -> list[Path]:
    damaged = []
    for path in adaptation.models_folder.glob(f"*{SUFFIX}") if adaptation else ():
        try:
            unpack(read_file(path))
        except ModelCorrupt:
            damaged.append(path)
    return damaged


def _copy_sound_models(previous: Adaptation, folder: Path, arch: Arch) -> dict[str, str]:
    """Copy the models that are not damaged, and return the `inputs` that still hold."""
    damaged = _damaged_models(previous)
    for path in previous.models_folder.glob(f"*{SUFFIX}"):
        if path in damaged:
            _log.warning("%s is damaged, so it is dropped and learnt again", path)
        else:
            shutil.copy(path, folder)
    return {
        solver: digest
        for solver, digest in previous.inputs.items()
        if previous.models_folder / file_name(arch, solver or None) not in damaged
    }


def _adapt_locked(
    installation: Installation, sources: Sequence[gathering.Source], listener: Listener
) -> Path:
    try:
        previous = store.read_adaptation(installation)
    except DamagedIndex as error:
        _log.warning("%s", error)
        previous = None
    user_find_db = UserFolder(installation.user_folder).database(installation.find_db.name)
    datasets = gathering.read_sources(sources)
    if not datasets:
        raise _nothing_to_learn(installation)
    listener.on_datasets(datasets)
    # Besides the models, the advisor needs each solver's algorithm and workspace (its traits), and
    # the records that contradict our table of solvers (the witnesses).
    traits = previous.traits if previous else SolverTraits()
    gathering.learn_traits(datasets, traits)
    witnesses = gathering.find_witnesses(datasets, installation)
    arch = Arch(installation.device.name)
    folder = store.new_generation(installation)
    try:
        inputs = _copy_sound_models(previous, folder, arch) if previous else {}
        cache = store.cache_for(previous and replace(previous, models_folder=folder))
        for solver in solvers_to_train(datasets, only=None):
            digest = _digest_of_records(datasets, solver)
            if inputs.get(solver or "") == digest or not _is_file_name(solver):
                continue
            inputs[solver or ""] = digest
            report, package = _contest(installation, solver, datasets, traits, cache, listener)
            if package is not None:
                save(package, folder)
            elif solver is not None and report.verdict == "fixed order":
                (folder / file_name(arch, solver)).unlink(missing_ok=True)
            listener.on_model(report)
        adaptation = Adaptation(
            models_folder=folder,
            traits=traits,
            witnesses=list(dict.fromkeys([*(previous.witnesses if previous else ()), *witnesses])),
            sources={source.digest for source in sources},
            inputs=inputs,
            user_records=len(user_find_db.measured),
        )
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    store.publish(adaptation, previous)
    return folder


def _contest(
    installation: Installation,
    solver: str | None,
    datasets: Sequence[Dataset],
    traits: SolverTraits,
    cache: ModelCache,
    listener: Listener,
) -> tuple[ModelReport, Package | None]:
    """Train one model, and return the package to store, which may be the incumbent's or none."""
    arch = installation.device.name
    records = sum(len(dataset.records) for dataset in datasets if dataset.solver == solver)
    incumbent = _incumbent(cache, installation.device, solver)
    incumbent_package = unpack(read_file(incumbent.path)) if incumbent else None
    absent = [] if solver else gathering.absent_solvers(datasets, traits, arch, incumbent)
    is_self_sufficient = solver is not None and records >= _ENOUGH_TUNED_RECORDS
    start = None if is_self_sufficient else incumbent
    job = TrainingJob(Arch(arch), solver, start=start, absent_solvers=absent)
    contest = Contest(incumbent_package)
    try:
        with listener.progress(f"learning {solver or 'the solvers'}") as progress:
            package = train(job, datasets, progress=progress, on_fold=contest.judge_fold)
    except TooFewRecords:
        return ModelReport(solver, records, "too few records"), None
    if not (scores := contest.scores()):
        return ModelReport(solver, records, "too few records"), None

    verdict = _verdict(scores, is_solver_model=solver is None)
    report = ModelReport(solver, records, verdict, scores)
    if verdict == "fixed order":
        return report, None
    if verdict == "incumbent" and incumbent_package is not None:
        return report, _for_build(incumbent_package, installation, absent)
    # Versions of MIOpen write some configurations differently, so the advisor converts a model's
    # names to the version in use. It must not do that to names which all came from this build.
    inherited = metadata_of(start).provenance if start else {OWN_NAMES_KEY: True}
    if solver is not None and OWN_NAMES_KEY in inherited:
        provenance = {**package.metadata.provenance, OWN_NAMES_KEY: True}
        package = package._replace(metadata=package.metadata._replace(provenance=provenance))
    return report, _for_build(package, installation, absent)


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


def _incumbent(cache: ModelCache, device: Arch, solver: str | None) -> Model | None:
    """Return the model that now answers for the device, if heurcache trained it."""
    try:
        model = cache.get_model(str(device), solver)
    except ModelNotFound:
        return None
    return model if model.path.suffix == SUFFIX and model.arch == device.name else None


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


def _digest_of_records(datasets: Sequence[Dataset], solver: str | None) -> str:
    digest = hashlib.sha256()
    for dataset in datasets:
        for problem, candidates, times_ms in dataset.records if dataset.solver == solver else ():
            digest.update(f"{problem.key}{candidates}{times_ms}".encode())
    return digest.hexdigest()


def _is_file_name(solver: str | None) -> bool:
    """A model's file is named after its solver, so a solver with a very odd name gets no model."""
    try:
        check_solver_name(solver)
    except ModelNotFound:
        return False
    return True
