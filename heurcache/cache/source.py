"""Loading a model from its files, and telling later whether they have changed."""

import os
import time
from collections.abc import Sequence

from heurcache._runtime import gate
from heurcache.cache.locate import Key, find
from heurcache.devices.names import Arch
from heurcache.errors import HeurcacheError, ModelCorrupt
from heurcache.model.model import Model, load_model, metadata_of
from heurcache.model.package import SUFFIX, digest_of, read_file

# A file written this shortly before we looked can be written again with the same timestamps.
_TIMESTAMP_GRAIN_NS = 2 * 10**9

_Stamp = tuple[tuple[int, ...], ...]


class Source:
    """A loaded model and the files that it came from."""

    def __init__(self, folders: Sequence[str], key: Key) -> None:
        self._key = key
        self._paths = paths = find(folders, key)
        self._stamp = _stamp(paths)
        self.model = build_model(paths, key)
        metadata = metadata_of(self.model)
        stated = Key(Arch(metadata.arch, metadata.compute_units), metadata.solver)
        if stated != key:
            raise ModelCorrupt(
                f"{paths[0]}: its metadata says that it is {stated}, not {key}. Give it back its "
                "own name; borrow= lets one arch's model answer for another."
            )

    def has_changed(self, folders: Sequence[str]) -> bool:
        """Say whether loading again would give anything but this model."""
        try:
            if find(folders, self._key) != self._paths:
                return True
            stamp = _stamp(self._paths)
            if stamp is not None and stamp == self._stamp:
                return False
            if digest_of(*map(read_file, self._paths)) != self.model.digest:
                return True
        except HeurcacheError:
            return True
        self._stamp = stamp
        return False


def build_model(paths: tuple[str, ...], key: Key) -> Model:
    """Make a model of the files that `find` found."""
    # A pass goes around the whole, so that a fork catches no import half-way either.
    if paths[0].endswith(SUFFIX):
        data = read_file(paths[0])  # Outside it: every encoder waits for a fork that waits.
        with gate.Pass():
            return load_model(paths[0], data)
    with gate.Pass():
        from pathlib import Path

        from heurcache.formats.miopen.models import load_miopen_model

        return load_miopen_model(list(map(Path, paths)), key.arch.name, key.solver)


def _stamp(paths: Sequence[str]) -> _Stamp | None:
    """Return what changes when the files do, or `None` if that cannot be relied on."""
    settled = time.time_ns() - _TIMESTAMP_GRAIN_NS
    try:
        stats = [os.stat(path) for path in paths]
    except OSError:
        return None
    if any(max(one.st_mtime_ns, one.st_ctime_ns) > settled for one in stats):
        return None
    return tuple((s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats)
