"""Where MIOpen keeps its databases, by MIOpen's own rules."""

import ctypes
import importlib.util
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from heurcache.devices.names import Arch, arch_of_database
from heurcache.errors import InvalidInput
from heurcache.families.conv.solvers.versions import Version

# The file systems that MIOpen takes for networked, by the numbers that statfs(2) gives them.
_NETWORK_FILE_SYSTEMS = {
    0x6969: "NFS",
    0x517B: "SMB",
    0xFE534D42: "SMB2",
    0xFF534D42: "CIFS",
    0x73757245: "Coda",
    0x7461636F: "OCFS2",
    0x5346414F: "AFS",
    0x0BD00BD0: "Lustre",
    0x00C36400: "Ceph",
}

FIND_DB_SUFFIXES = (".HIP.fdb.txt",)
PERF_DB_SUFFIXES = (".db.txt", ".db")

# A gfx942 of up to this many compute units is an MI308X or a partition of an MI300X. MIOpen 3.6
# gives it the MI300X's system databases, though the MI300A's are nearer by count.
_MAX_SMALL_GFX942_UNITS = 80
_MI300X_UNITS = 304


def temp_folder() -> Path:
    """Return the temporary folder as C++ finds it, which Python's `tempfile` does not quite do."""
    named = map(os.environ.get, ("TMPDIR", "TMP", "TEMP", "TEMPDIR"))
    return Path(next(filter(None, named), "/tmp"))


def default_user_folder() -> Path:
    """Return the folder in which a MIOpen with this process's environment keeps user databases."""
    if named := os.environ.get("MIOPEN_USER_DB_PATH"):
        return Path(named).expanduser()
    folder = Path("~/.config/miopen").expanduser()
    has_no_home = sys.platform == "linux" and os.environ.get("HOME", "") in ("", "/")
    if has_no_home or _file_system_of(folder) in _NETWORK_FILE_SYSTEMS:
        return temp_folder() / ".config" / "miopen"
    return folder


def _file_system_of(path: Path) -> int | None:
    """Return statfs(2)'s number for the file system that holds `path`, or would hold it."""
    if sys.platform != "linux":
        return None
    fields = (ctypes.c_ulong * 32)()  # Room for a `struct statfs`, whose first field is the number.
    for place in (path, *path.parents):
        if ctypes.CDLL(None).statfs(os.fsencode(place), fields) == 0:
            return int(fields[0]) & 0xFFFFFFFF
    return None


def installed_system_folders() -> list[Path]:
    """Return the folders in which a system database may be installed, the likeliest first.

    MIOpen looks beside its own library, and PyTorch's wheels bring a MIOpen of their own.
    """
    if named := os.environ.get("MIOPEN_SYSTEM_DB_PATH"):
        return [Path(named)]
    roots: list[Path] = []
    if (torch := importlib.util.find_spec("torch")) and torch.origin:
        package = Path(torch.origin).parent
        roots += [package, *sorted(package.parent.glob("_rocm_sdk_libraries*"))]
    roots += [rocm_folder(), Path("/usr")]
    return [root / "share" / "miopen" / "db" for root in roots]


def rocm_folder() -> Path:
    return Path(os.environ.get("ROCM_PATH") or "/opt/rocm")


def system_databases(device: Arch, version: Version, given: Sequence[Path] = ()) -> list[Path]:
    """Return the system find-db and perf-db that this MIOpen reads for the device.

    They are taken from the `given` files and folders, or else from where MIOpen is installed.
    """
    if not given:
        installed = (_chosen_in(folder, device, version) for folder in installed_system_folders())
        return next(filter(None, installed), [])
    found: list[Path] = []
    for place in given:
        if place.is_file():
            named = arch_of_database(place)
            chosen = [place] if named is None or named.name == device.name else []
        else:
            chosen = _chosen_in(place, device, version)
        if not chosen:
            raise InvalidInput(f"--system-db: {place} has no system database of {device.name}")
        found += chosen
    return list({os.path.realpath(path): path for path in found}.values())


def _chosen_in(folder: Path, device: Arch, version: Version) -> list[Path]:
    """MIOpen takes the database of the device's arch whose count of compute units is nearest."""
    units = device.compute_units or 0
    chosen = []
    for suffixes in (FIND_DB_SUFFIXES, PERF_DB_SUFFIXES):
        units_by_path = {
            folder / name: arch.compute_units or 0
            for name in names_in(folder)
            if re.sub(r"\.(bz2|gz|xz)$", "", name).endswith(suffixes)
            and (arch := arch_of_database(name))
            and arch.name == device.name
        }
        counts = set(units_by_path.values())
        wanted = _nearest(counts, units)
        if device.name == "gfx942" and units <= _MAX_SMALL_GFX942_UNITS:
            if version >= (3, 6):
                wanted = _nearest(counts, _MI300X_UNITS)
            elif units not in counts:
                # Which release brought that rule is not known, so neither database may be hidden.
                wanted |= _nearest(counts, _MI300X_UNITS)
        chosen += [path for path, count in units_by_path.items() if count in wanted]
    return chosen


def _nearest(counts: set[int], units: int) -> set[int]:
    distance = min((abs(count - units) for count in counts), default=0)
    return counts & {units - distance, units + distance}


def names_in(folder: Path) -> list[str]:
    """Return the names in a folder, sorted. A folder that does not exist has none."""
    try:
        return sorted(os.listdir(folder))
    except FileNotFoundError:
        return []
    except OSError as error:
        raise InvalidInput(f"{folder}: cannot list it: {error.strerror}") from error
