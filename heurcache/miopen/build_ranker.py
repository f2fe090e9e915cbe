"""Ranking for one build of MIOpen, with the models and the workspaces that `adapt` learnt of it."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import cast

from heurcache.cache.model_cache import ModelCache
from heurcache.cache.view import CacheView
from heurcache.devices.names import arch_of_database, parse_arch
from heurcache.errors import InvalidInput
from heurcache.families.conv import CONV, ConvFamily
from heurcache.families.conv.convolution import Convolution
from heurcache.families.conv.problem import ConvProblem
from heurcache.families.conv.rules import ConvRules
from heurcache.families.conv.solvers.versions import Build
from heurcache.formats.miopen.guesses import USER_DATABASE
from heurcache.miopen.adaptation import FOLDER, INDEX, read_adaptation
from heurcache.miopen.folders import default_user_folder, names_in
from heurcache.miopen.installation import Installation, is_device, user_folder_and_name
from heurcache.miopen.measurements import Measurements
from heurcache.ranking.ranker import Ranker

_FIND_DB_SUFFIX = ".ufdb.txt"

_log = logging.getLogger(__name__)


def named_installation(db: Path | None, arch: str | None, name: str | None) -> Installation:
    """Like `Installation.find`, but a folder that holds only adapted models tells its build too."""
    folder, name = user_folder_and_name(db, name)
    if not os.path.isdir(folder):
        raise InvalidInput(f"--db: {folder} is not a folder")
    if name is None and not _builds_with_databases(folder, arch):
        adapted = _adapted_builds(folder, arch)
        if len(adapted) == 1:
            name = adapted[0] + _FIND_DB_SUFFIX
    return Installation.find(folder, (), arch, name)


def adapted_installation(arch: str | None) -> Installation | None:
    """Return the build in MIOpen's default user folder, if it has adapted models for `arch`.

    This never runs MIOpen. So if the folder has several builds of the device, none is chosen.
    """
    folder = default_user_folder()
    if not (adapted := _adapted_builds(folder, arch)):
        return None
    builds = _builds_with_databases(folder, arch) or adapted
    if len(builds) == 1 and builds[0] in adapted:
        return Installation.find(folder, (), arch, builds[0] + _FIND_DB_SUFFIX)
    _log.warning(
        "the models that were adapted to %s are not used, since %s has the files of another build. "
        "To use them, give --name %s",
        adapted[0],
        folder,
        adapted[0] + _FIND_DB_SUFFIX,
    )
    return None


def ranker_for(
    installation: Installation, cache: ModelCache, solver: str | None, borrow: str | None
) -> Ranker:
    """Return a ranker that knows the build's version, and what `adapt` learnt of its solvers."""
    shared = CacheView(cache, str(installation.device)).ranker(solver, borrow)
    if shared.network.family is not CONV:
        return shared
    # The system databases take seconds to read, and the adaptation holds what they teach.
    without_system_db = replace(installation, system_databases=())
    measurements = Measurements(without_system_db, read_adaptation(installation))
    memory_bytes = max(installation.memory_choices_bytes, default=None)
    family = ConvFamily()
    family.rules = _LearntRules(
        measurements.build._replace(memory_bytes=memory_bytes), measurements
    )
    return Ranker(shared.model, shared.device._replace(family=family), shared.errata)


class _LearntRules(ConvRules):
    """A build's rules, with the workspaces that its records show. Nothing changes them later."""

    def __init__(self, build: Build, measurements: Measurements) -> None:
        super().__init__(build)
        self._measurements = measurements

    def workspace_bytes(self, kernel: str, problem: Convolution) -> int | None:
        return self._measurements.workspace_bytes(kernel, cast(ConvProblem, problem))

    def over_workspace(self, kernel: str, problem: Convolution, limit: float) -> str | None:
        workspace_bytes = self.workspace_bytes(kernel, problem)
        if workspace_bytes is None:
            return super().over_workspace(kernel, problem, limit)
        return f"needs {workspace_bytes:,} bytes of workspace" if workspace_bytes > limit else None


def _builds_with_databases(folder: Path, arch: str | None) -> list[str]:
    matches = filter(None, map(USER_DATABASE.fullmatch, names_in(folder)))
    return sorted({match[1] for match in matches if _is_build_of(match[1], arch)})


def _adapted_builds(folder: Path, arch: str | None) -> list[str]:
    names = names_in(folder / FOLDER) if os.path.isdir(folder / FOLDER) else []
    return [
        name
        for name in names
        if os.path.isfile(folder / FOLDER / name / INDEX) and _is_build_of(name, arch)
    ]


def _is_build_of(name: str, arch: str | None) -> bool:
    device = arch_of_database(name)
    return device is not None and is_device(device, None if arch is None else parse_arch(arch))
