"""Loading a model from its files, and telling later whether they have changed."""

import logging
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
from heurcache.model.metadata import Metadata
from heurcache.model.model import Model, load_model, network_of
from heurcache.model.network import Network
from heurcache.model.package import SUFFIX, digest_of, read_file
from heurcache.ranking.candidates import Device
from heurcache.ranking.ranker import Ranker

_log = logging.getLogger(__name__)

# Some file systems keep coarse timestamps. A file that was written less than this long before we
# looked at it can be written again without its timestamps changing.
_TIMESTAMP_RESOLUTION_NS = 2 * 10**9
# The number of devices for which one model keeps a ranker.
_MAX_RANKERS = 8
# A caveat lists at most this many counts of compute units.
_MAX_COUNTS_LISTED = 3

# For each of a model's files: its device, inode, size, and times of modification and of change.
_FileStatus = tuple[tuple[int, ...], ...]


class Source:
    """What the cache holds for one model: the model, its files, and a ranker for each device."""

    def __init__(self, folders: Sequence[str], key: Key) -> None:
        self._key = key
        self._paths = paths = locate(folders, key)
        self._file_status = _file_status(paths)
        self._write_times_ns = _write_times_ns(paths)
        self._warned_of_partial_set = False
        self.model = build_model(paths, key)
        self._rankers: dict[tuple[Arch, int | None], Ranker] = {}
        metadata = self.network.metadata
        stated = Key(metadata.device, metadata.solver)
        if stated != key:
            raise ModelCorrupt(
                f"{paths[0]}: its metadata says that it is {stated}, not {key}. Give it back its "
                "own name; borrow= lets one arch's model answer for another."
            )

    @property
    def network(self) -> Network:
        return network_of(self.model)

    def ranker(self, device: Arch, memory_bytes: int | None, errata: tuple[Erratum, ...]) -> Ranker:
        """Return the device's ranker, which is made anew if the device's errata have changed."""
        ranker = self._rankers.get((device, memory_bytes))
        if ranker is None or ranker.errata != errata:
            family = self.network.input.family
            if memory_bytes is not None:
                family = family.with_memory(memory_bytes)
            caveats = tuple(device_caveats(self.network.metadata, device))
            ranker = Ranker(self.model, Device(device, caveats, family), errata)
            remember(self._rankers, (device, memory_bytes), ranker, _MAX_RANKERS)
        return ranker

    def has_changed(self, folders: Sequence[str]) -> bool:
        """Say whether loading again would give another model, or fail.

        Raises `ModelCorrupt` if only a part of MIOpen's set of files has been replaced so far.
        """
        try:
            if locate(folders, self._key) != self._paths:
                return True
            status = _file_status(self._paths)
            if status is not None and status == self._file_status:
                return False
            # The status has changed or cannot be trusted, so only the contents can tell.
            write_times_ns = _write_times_ns(self._paths)
            digest = digest_of(*map(read_file, self._paths))
        except HeurcacheError:
            return True
        if digest != self.model.digest:
            self._require_whole_set(write_times_ns)
            return True
        self._file_status = status
        return False

    def _require_whole_set(self, now_ns: Sequence[int]) -> None:
        """Refuse a mixture of old and new files, given the times at which they were written.

        MIOpen's files have no checksums, so such a mixture would load and give wrong answers.
        """
        before_ns = self._write_times_ns
        if not before_ns or not now_ns or now_ns == before_ns:
            return
        files = zip(self._paths, before_ns, now_ns, strict=True)
        left_over = [path.name for path, before, now in files if before == now]
        # If the files are now closer in age than they were, the loaded model was itself the
        # mixture, and the rest of its set has arrived.
        has_caught_up = max(now_ns) - min(now_ns) < max(before_ns) - min(before_ns)
        if not left_over or has_caught_up:
            return
        message = (
            f"{self._paths[0].parent}: some files of {self._key} were replaced, but not "
            f"{', '.join(left_over)}, so the old model still serves. Replace or touch the rest."
        )
        if not self._warned_of_partial_set:
            self._warned_of_partial_set = True
            _log.warning("%s", message)
        raise ModelCorrupt(message)

    def __str__(self) -> str:
        return f"{self.model.path} ({self.model.digest[:12]})"


def build_model(paths: tuple[Path, ...], key: Key) -> Model:
    """Make a model of the files that `locate` found."""
    # The whole load is inside the fork gate, so that a fork cannot catch an import half-way.
    if paths[0].name.endswith(SUFFIX):
        # The read stays outside the gate. A slow disk would hold up a fork, and while a fork
        # waits, every encoder in the process waits too.
        data = read_file(paths[0])
        with gate.Pass():
            return load_model(paths[0], data)
    with gate.Pass():
        # This is imported late because it imports onnx, which doubles the time to a first pick.
        from heurcache.formats.miopen.models import load_miopen_model

        return load_miopen_model(paths, key.arch.name, key.solver)


def device_caveats(metadata: Metadata, device: Arch) -> list[str]:
    """Say how a device differs from those that the model was trained on."""
    model_arch = parse_arch(str(metadata.device))
    is_for_device = model_arch in (*device.widening(), ANY)
    is_for_sibling_product = model_arch.product is not None and model_arch.name == device.name
    if not is_for_device and not is_for_sibling_product:
        return [f"{device} has no model of its own, and borrows that of {model_arch}"]
    trained = metadata.trained_compute_units
    if trained and device.compute_units not in (None, model_arch.compute_units, *trained):
        counts = " and ".join(map(str, trained))
        if len(trained) > _MAX_COUNTS_LISTED:
            counts = f"{len(trained)} other counts, {min(trained)} to {max(trained)}"
        units = f"{device.compute_units} compute units"
        return [f"the device has {units}, and the model learnt from {counts}"]
    if model_arch.product and device.product not in (None, model_arch.product):
        return [f"the device is {device}, and the model learnt from {model_arch}"]
    return []


def _write_times_ns(paths: Sequence[Path]) -> list[int]:
    """Return when each file was last written or moved into place, or nothing if one is missing."""
    try:
        return [max(stat.st_ctime_ns, stat.st_mtime_ns) for stat in map(os.stat, paths)]
    except OSError:
        return []


def _file_status(paths: Sequence[Path]) -> _FileStatus | None:
    """Return a value that changes when the files do, or `None` if they are too new to rely on."""
    latest_reliable_ns = time.time_ns() - _TIMESTAMP_RESOLUTION_NS
    try:
        stats = [os.stat(path) for path in paths]
    except OSError:
        return None
    if any(max(stat.st_mtime_ns, stat.st_ctime_ns) > latest_reliable_ns for stat in stats):
        return None
    return tuple(
        (stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        for stat in stats
    )
