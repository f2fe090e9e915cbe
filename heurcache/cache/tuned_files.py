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

_CACHED_MODELS = 8


def tuned_files_in(folders: Iterable[StrPath], solver: str, arch: Arch = ANY) -> KeptFiles:
    """Join the files of every model of `solver` that could answer for `arch`.

    A model hides those in later folders when it ranks, but it must not hide their measurements.
    The shipped models always count, and count last. Raises `ModelCorrupt`.
    """
    collections = []
    for folder in dict.fromkeys(map(Path, (*folders, SHIPPED))):
        keys = [
            key
            for key in available([folder])
            if key.solver == solver and key.arch.name in (arch.name, ANY.name)
        ]
        for key in sorted(keys, key=lambda key: (key.arch != arch, key.arch == ANY)):
            path, *other_paths = locate([folder], key)
            if not other_paths:  # Only MIOpen's models are made of several files.
                collections.append(_kept_by(path, _stamp(path)))
    return merged(collections)


def _stamp(path: Path) -> tuple[int, ...]:
    """Return numbers that change whenever the file is replaced."""
    with suppress(OSError):  # Reading the file reports the cause.
        status = os.stat(path)
        return status.st_ino, status.st_mtime_ns, status.st_size
    return ()


@lru_cache(maxsize=_CACHED_MODELS)
def _kept_by(path: Path, _stamp: tuple[int, ...]) -> KeptFiles:
    return kept_files(unpack(read_file(path)).metadata.provenance, str(path))
