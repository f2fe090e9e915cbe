"""Loading a model from its files, and telling later whether they have changed."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

from heurcache._runtime import gate
from heurcache._runtime.sharing import remember
from heurcache.cache.locate import Key, locate
from heurcache.devices.names import ANY, Arch, parse_arch
from heurcache.errors import HeurcacheError, ModelCorrupt
from heurcache.model.errata import Erratum
from heurcache.model.model import Model, load_model, metadata_of, network_of
from heurcache.model.package import SUFFIX, digest_of, read_file
from heurcache.ranking.eligibility import Device
from heurcache.ranking.ranker import Ranker

# A file written this shortly before we looked can be written again with the same timestamps.
_TIMESTAMP_GRAIN_NS = 2 * 10**9
_MOST_RANKERS = 8
_MOST_LISTED = 3

_Stamp = tuple[tuple[int, ...], ...]


class Source:
    """What the cache holds: a model, the files that it came from, and each device's ranker."""

    def __init__(self, folders: Sequence[str], key: Key) -> None:
        self._key = key
        self._paths = paths = locate(folders, key)
        self._stamp = _stamp(paths)
        self.model = build_model(paths, key)
        self._rankers: dict[tuple[Arch, int | None], Ranker] = {}
        metadata = metadata_of(self.model)
        stated = Key(metadata.device, metadata.solver)
        if stated != key:
            raise ModelCorrupt(
                f"{paths[0]}: its metadata says that it is {stated}, not {key}. Give it back its "
                "own name; borrow= lets one arch's model answer for another."
            )

    def ranker(self, device: Arch, memory_bytes: int | None, errata: tuple[Erratum, ...]) -> Ranker:
        """Return the device's ranker; a new one if its errata have changed."""
        ranker = self._rankers.get((device, memory_bytes))
        if ranker is None or ranker.errata != errata:
            family = network_of(self.model).input.family
            if memory_bytes is not None:
                family = family.with_memory(memory_bytes)
            caveats = tuple(self._caveats(device))
            ranker = Ranker(self.model, Device(device, caveats, family), errata)
            remember(self._rankers, (device, memory_bytes), ranker, _MOST_RANKERS)
        return ranker

    def has_changed(self, folders: Sequence[str]) -> bool:
        """Say whether loading again would give anything but this model."""
        try:
            if locate(folders, self._key) != self._paths:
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

    def _caveats(self, device: Arch) -> list[str]:
        arch = parse_arch(str(self._key.arch))
        is_sibling = arch.product is not None and arch.name == device.name
        if arch not in (*device.widening(), ANY) and not is_sibling:
            return [f"{device} has no model of its own, and borrows that of {arch}"]
        trained = metadata_of(self.model).trained_compute_units
        if trained and device.compute_units not in (None, arch.compute_units, *trained):
            counts = " and ".join(map(str, trained))
            if len(trained) > _MOST_LISTED:
                counts = f"{len(trained)} other counts, {min(trained)} to {max(trained)}"
            units = f"{device.compute_units} compute units"
            return [f"the device has {units}, and the model learnt from {counts}"]
        if arch.product and device.product not in (None, arch.product):
            return [f"the device is {device}, and the model learnt from {arch}"]
        return []

    def __str__(self) -> str:
        return f"{self.model.path} ({self.model.digest[:12]})"


def build_model(paths: tuple[Path, ...], key: Key) -> Model:
    """Make a model of the files that `locate` found."""
    # A pass goes around the whole, so that a fork catches no import half-way either.
    if paths[0].name.endswith(SUFFIX):
        data = read_file(paths[0])  # Outside it: every encoder waits for a fork that waits.
        with gate.Pass():
            return load_model(paths[0], data)
    with gate.Pass():
        # Late, since it imports onnx, which would double the time to a first pick.
        from heurcache.formats.miopen.models import load_miopen_model

        return load_miopen_model(paths, key.arch.name, key.solver)


def _stamp(paths: Sequence[Path]) -> _Stamp | None:
    """Return what changes when the files do, or `None` if that cannot be relied on."""
    settled = time.time_ns() - _TIMESTAMP_GRAIN_NS
    try:
        stats = [os.stat(path) for path in paths]
    except OSError:
        return None
    if any(max(one.st_mtime_ns, one.st_ctime_ns) > settled for one in stats):
        return None
    return tuple((s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats)
