"""The tuned files of vLLM and SGLang that the models in some folders keep."""

import os
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from heurcache._runtime.files import StrPath
from heurcache.cache.locate import available, locate
from heurcache.cache.settings import SHIPPED
from heurcache.devices.names import ANY, Arch
from heurcache.formats.serving.kept import KeptFiles, kept_files, merged
from heurcache.model.package import read_file, unpack

_CACHED_RESULTS = 8


def tuned_files_in(folders: Iterable[StrPath], solver: str, arch: Arch = ANY) -> KeptFiles:
    """Join the files of every model of `solver` that could answer for `arch`.

    A model hides those in later folders when it ranks, but it must not hide their measurements.
    The shipped models always count, and count last. Raises `ModelCorrupt`.
    """
    models = []
    for folder in dict.fromkeys(map(Path, (*folders, SHIPPED))):
        keys = [
            key
            for key in available([folder])
            if key.solver == solver and key.arch.name in (arch.name, ANY.name)
        ]
        for key in sorted(keys, key=lambda key: (key.arch != arch, key.arch == ANY)):
            path, *other_paths = locate([folder], key)
            if not other_paths:  # Only MIOpen's models are made of several files.
                models.append((path, _stamp(path)))
    return _kept_by(tuple(models))


def _stamp(path: Path) -> tuple[int, ...]:
    """Return numbers that change whenever the file is replaced."""
    with suppress(OSError):  # Reading the file reports the cause.
        status = os.stat(path)
        return status.st_ino, status.st_mtime_ns, status.st_size
    return ()


@lru_cache(maxsize=_CACHED_RESULTS)
def _kept_by(models: tuple[tuple[Path, tuple[int, ...]], ...]) -> KeptFiles:
    """Join the files of these models. Each comes with its stamp, so a replaced one is read anew."""
    return merged(
        kept_files(unpack(read_file(path)).metadata.provenance, str(path)) for path, _ in models
    )
