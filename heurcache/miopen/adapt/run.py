"""The steps of `adapt`: gather the databases, train each model, keep the better, and publish."""

import hashlib
import logging
import shutil
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from heurcache._runtime.files import make_folders
from heurcache.cache.model_cache import ModelCache
from heurcache.cache.view import CacheView
from heurcache.devices.names import Arch
from heurcache.errors import InvalidInput, ModelCorrupt, ModelNotFound
from heurcache.formats.base import Dataset
from heurcache.miopen import adaptation as store
from heurcache.miopen.adapt import sources as gathering
from heurcache.miopen.adapt.one_model import ModelReport, ModelTask, Part
from heurcache.miopen.adapt.workers import ShowProgress, learn_all
from heurcache.miopen.adaptation import Adaptation, DamagedIndex
from heurcache.miopen.installation import Installation
from heurcache.miopen.solver_traits import SolverTraits
from heurcache.miopen.user_db import UserFolder
from heurcache.model.network import Network
from heurcache.model.package import SUFFIX, check_solver_name, file_name, read_file, unpack
from heurcache.ranking.verification import save
from heurcache.training.learners.config import ConfigLearner
from heurcache.training.loop import require_torch
from heurcache.training.planning import solvers_to_train

_log = logging.getLogger(__name__)


class Listener(NamedTuple):
    """Hears of the datasets that were read, of the training's progress, and of each model."""

    on_datasets: Callable[[Sequence[Dataset]], None]
    progress: ShowProgress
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
        tasks = []
        for solver in solvers_to_train(datasets, only=None):
            digest = _digest_of_records(datasets, solver)
            if inputs.get(solver or "") != digest and _is_file_name(solver):
                inputs[solver or ""] = digest
                tasks.append(_task(installation, solver, datasets, traits, cache))
        # The solver model goes first, and then the largest, so that the cores finish together.
        tasks.sort(key=lambda task: (task.solver is not None, -task.record_count))
        with closing(learn_all(tasks, listener.progress)) as results:
            for report, content in results:
                if content is not None:
                    save(unpack(content), folder)
                elif report.solver is not None and report.verdict == "fixed order":
                    (folder / file_name(arch, report.solver)).unlink(missing_ok=True)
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


def _task(
    installation: Installation,
    solver: str | None,
    datasets: Sequence[Dataset],
    traits: SolverTraits,
    cache: ModelCache,
) -> ModelTask:
    incumbent = _incumbent(cache, installation.device, solver)
    arch = installation.device.name
    absent = [] if solver else gathering.absent_solvers(datasets, traits, arch, incumbent)
    parts = [
        Part(dataset.sources, dataset.solver, dataset.records, dataset.device)
        for dataset in datasets
        if dataset.solver == solver or ConfigLearner.is_related(solver, dataset.solver)
    ]
    return ModelTask(
        installation, solver, parts, Path(incumbent.path) if incumbent else None, absent
    )


def _incumbent(cache: ModelCache, device: Arch, solver: str | None) -> Network | None:
    """Return the model that now answers for the device, if heurcache trained it."""
    try:
        network = CacheView(cache, str(device)).ranker(solver).network
    except ModelNotFound:
        return None
    is_ours = network.path.endswith(SUFFIX)
    return network if is_ours and network.metadata.arch == device.name else None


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
