"""The databases that `adapt` learns from, and what they tell of the build's solvers."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from heurcache._runtime.files import open_bytes
from heurcache._runtime.text import counted
from heurcache.devices.names import arch_of_database
from heurcache.errors import InvalidInput, InvalidProblem
from heurcache.families.conv import solvers
from heurcache.families.conv.keys import format_perf_key
from heurcache.families.conv.problem import from_key
from heurcache.families.conv.solvers.shape import Conv
from heurcache.families.conv.solvers.table import SOLVERS
from heurcache.families.conv.solvers.versions import version_in
from heurcache.formats.base import Dataset
from heurcache.formats.miopen.databases import parse_timing, read_database, records_in
from heurcache.formats.miopen.guesses import USER_DATABASE
from heurcache.miopen.folders import names_in
from heurcache.miopen.installation import Installation
from heurcache.miopen.live_db import perf_keys
from heurcache.miopen.measurements import Measurements
from heurcache.miopen.rivals import may_be_newer_than_databases
from heurcache.miopen.solver_traits import SolverTraits, Witness
from heurcache.miopen.user_db import UserFolder
from heurcache.model.network import Network

_log = logging.getLogger(__name__)

# A solver that no record lists is absent from the build if it could have run this many of the
# measured problems. If no model knows it either, this many records of any kind are enough.
_MIN_CHANCES, _MIN_RECORDS_TO_LIST_ALL = 100, 1000
_MAX_PROBLEMS_SCREENED = 5000


class Source(NamedTuple):
    """One database. Its `digest` changes when its measurements do, and not for our own guesses.

    `is_named` says that the user gave it as a further database.
    """

    path: Path
    digest: str
    is_named: bool


def find_sources(installation: Installation, further: Sequence[Path]) -> list[Source]:
    """Return the databases that hold any measurement. Where two have a problem, the first counts.

    `further` are files, or folders of user databases. Raises `InvalidInput`.
    """
    given = [file for path in further for file in _files_in(path, installation)]
    paths = [installation.find_db, installation.perf_db, *given, *installation.system_databases]
    sources: dict[str, Source] = {}
    for path in paths:
        if digest := _digest(path):
            sources.setdefault(digest, Source(path, digest, path in given))
    return list(sources.values())


def _files_in(path: Path, installation: Installation) -> list[Path]:
    if path.is_dir():
        own_names = (installation.find_db.name, installation.perf_db.name)
        if files := [path / name for name in names_in(path) if name in own_names]:
            return files
        raise InvalidInput(f"{path} has no user database of the build {installation.name}")
    if not path.is_file():
        raise InvalidInput(f"{path}: no such file")
    device, version = arch_of_database(path), version_in(path.name)
    if device is not None and device.name != installation.device.name:
        raise InvalidInput(
            f"{path} was measured on {device.name}, and this MIOpen runs on "
            f"{installation.device.name}"
        )
    if version not in (None, installation.version):
        _log.warning("%s is of another version of MIOpen than %s", path, installation.name)
    return [path]


def _digest(path: Path) -> str | None:
    """Return `None` for a user database that is missing, or that has no measurement."""
    if USER_DATABASE.fullmatch(path.name):
        measured = UserFolder(path.parent).database(path.name).measured
        if not measured:
            return None
        return hashlib.sha256(repr(sorted(measured.items())).encode()).hexdigest()
    with open_bytes(path) as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def read_sources(sources: Iterable[Source]) -> list[Dataset]:
    """Return each source's datasets, without the problems that an earlier source has measured.

    Raises `InvalidInput` if a named source is unusable. Any other is passed over with a warning.
    """
    datasets = []
    seen: set[object] = set()
    for source in sources:
        for dataset in _read(source):
            records = [r for r in dataset.records if (dataset.solver, r.problem) not in seen]
            seen.update((dataset.solver, record.problem) for record in records)
            if records:
                datasets.append(dataset._replace(records=records))
    return datasets


def _read(source: Source) -> list[Dataset]:
    try:
        datasets = read_database(source.path)
    except InvalidInput as error:
        if source.is_named:
            raise
        _log.warning("passing over %s", error)
        return []
    if not (guessed := _perf_keys_of_unlisted_guesses(source.path)):
        return datasets
    kept = []
    for dataset in datasets:
        records = [r for r in dataset.records if format_perf_key(r.problem) not in guessed]
        kept.append(dataset._replace(records=records))
    dropped = sum(
        len(old.records) - len(new.records) for old, new in zip(datasets, kept, strict=True)
    )
    if dropped:
        _log.warning(
            "%s: passing over %s of guesses", source.path, counted(dropped, "configuration")
        )
    return kept


def _perf_keys_of_unlisted_guesses(path: Path) -> set[str]:
    """Find our guesses in a user perf-db that was copied without its ledger.

    A configuration bears no mark, but its problem's record in the find-db beside it does.
    """
    if not (match := USER_DATABASE.fullmatch(path.name)) or not path.name.endswith(".udb.txt"):
        return set()
    folder = UserFolder(path.parent)
    if path.name in folder.ledger:
        return set()
    return set(perf_keys(folder.database(f"{match[1]}.ufdb.txt").guessed))


def learn_traits(datasets: Sequence[Dataset], traits: SolverTraits) -> None:
    """Show every item of the datasets' find-dbs to `traits`."""
    for path in _find_dbs(datasets):
        for key, items in records_in(path):
            with suppress(InvalidProblem):
                conv = Conv(from_key(key))
                for item in items:
                    if (timing := parse_timing(item)) and timing.is_measured:
                        traits.add(conv, timing.solver, timing.workspace_bytes, item)


def find_witnesses(datasets: Sequence[Dataset], installation: Installation) -> list[Witness]:
    """Return records that prove our table of solvers wrong about this build."""
    with_all_files = replace(installation, system_databases=list(_find_dbs(datasets)))
    return Measurements(with_all_files, None).witnesses


def _find_dbs(datasets: Sequence[Dataset]) -> Iterator[Path]:
    return (Path(dataset.sources[0]) for dataset in datasets if dataset.solver is None)


def absent_solvers(
    datasets: Sequence[Dataset], traits: SolverTraits, arch: str, incumbent: Network | None
) -> list[str]:
    """Name the solvers of our table or of the `incumbent` model that the build never lists."""
    problems = [
        r.problem for dataset in datasets if dataset.solver is None for r in dataset.records
    ]
    known = set(map(str, incumbent.catalog.names)) if incumbent else set()
    unlisted = [
        solver
        for solver in sorted(SOLVERS.keys() | known)
        if solver not in traits
        and not solvers.is_naive(solver)
        and not may_be_newer_than_databases(arch, solver)
    ]
    lists_all = len(problems) >= _MIN_RECORDS_TO_LIST_ALL
    rules = incumbent.metadata.rules if incumbent else None
    absent = [
        solver
        for solver in unlisted
        if (lists_all and solver not in known) or (rules and solver in rules.absent)
    ]
    doubtful = [solver for solver in unlisted if solver not in absent]
    chances = Counter(
        solver
        for problem in problems[:: 1 + len(problems) // _MAX_PROBLEMS_SCREENED]
        for solver in doubtful
        if not solvers.why_not(arch, solver, problem)
    )
    return sorted(absent + [solver for solver in doubtful if chances[solver] >= _MIN_CHANCES])
