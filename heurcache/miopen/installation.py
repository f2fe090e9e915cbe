"""`Installation`: one build of MIOpen on one kind of GPU, and the databases that it reads."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from heurcache._runtime.files import StrPath
from heurcache._runtime.text import brief
from heurcache.devices.memory import named_memory_bytes, possible_memory_bytes
from heurcache.devices.names import Arch, arch_of_database, parse_arch
from heurcache.errors import InvalidInput
from heurcache.families.conv.solvers.versions import NEWEST_MEASURED, Build, Version, version_in
from heurcache.formats.miopen.guesses import USER_DATABASE
from heurcache.miopen.folders import default_user_folder, names_in, system_databases
from heurcache.miopen.locks import databases_locked_by_miopen
from heurcache.miopen.probe import probe_database_names

_HOW_TO_GET_A_NAME = (
    "MIOpen reads only the exact name, which holds its build's version. Run this command where "
    "PyTorch or MIOpenDriver can use the GPU, or give the name of a file that your MIOpen wrote, "
    "as in --name gfx942130.HIP.3_5_2_9d056e8e328.ufdb.txt"
)


@dataclass(frozen=True)
class Installation:
    """`name` is that of the user databases without `.ufdb.txt`, such as `gfx942130.HIP.3_5_2_9d0`.

    It tells the device and MIOpen's version. `memory_choices_bytes` lists the amounts of memory
    that the GPU may have, the least first, and is empty where nothing is known of them.
    """

    user_folder: Path
    name: str
    device: Arch
    version: Version
    memory_choices_bytes: Sequence[int]
    system_databases: Sequence[Path]

    @classmethod
    def find(
        cls,
        db: StrPath | None = None,
        system_db: StrPath | Iterable[StrPath] = (),
        arch: str | None = None,
        name: str | None = None,
        *,
        running_version: Version | None = None,
    ) -> "Installation":
        """Find what MIOpen would use, wherever an argument does not say. Raises `InvalidInput`.

        `db` is the user folder, or one database in it. If neither `name` nor the folder's files
        tell which build is meant, the local MIOpen is run once, which blocks for some seconds.
        With `running_version`, the files that other versions of MIOpen left are passed over.
        """
        folder, name = user_folder_and_name(db, name)
        wanted = None if arch is None else parse_arch(arch)
        if name:
            name, device = _given_name(name, wanted)
        else:
            name, device = _discovered_name(folder, wanted, running_version)
        version = version_in(name) or NEWEST_MEASURED
        named_memory = named_memory_bytes(arch, device) if arch else None
        memory_choices = [named_memory] if named_memory else possible_memory_bytes(device)
        places = [system_db] if isinstance(system_db, (str, os.PathLike)) else system_db
        system = system_databases(device, version, [Path(place).expanduser() for place in places])
        return cls(folder, name, device, version, memory_choices, system)

    @property
    def build(self) -> Build:
        """What the name tells of which solvers can run."""
        return Build(self.version, xnack="_xnack" in self.name)

    @property
    def find_db(self) -> Path:
        return self.user_folder / f"{self.name}.ufdb.txt"

    @property
    def perf_db(self) -> Path:
        return self.user_folder / f"{self.name}.udb.txt"

    def reads_text_perf_db(self) -> bool:
        """Say false for a MIOpen that keeps its user perf-db in SQLite."""
        stem = self.name.partition(".")[0]
        return self.perf_db.exists() or not any(self.user_folder.glob(f"{stem}_*.udb"))


def user_folder_and_name(db: StrPath | None, name: str | None) -> tuple[Path, str | None]:
    """Return the user folder, and the database's name if `name` or `db` itself gives one."""
    path = default_user_folder() if db is None else Path(db).expanduser()
    if USER_DATABASE.fullmatch(path.name) or path.is_file():
        return path.parent, Path(name or path).name
    return path, name and Path(name).name


def is_device(arch: Arch | None, wanted: Arch | None) -> bool:
    """Say whether a database's device is the wanted one, whose compute units may be unstated."""
    return wanted is None or (arch is not None and wanted in (arch, Arch(arch.name)))


def _given_name(file_name: str, wanted: Arch | None) -> tuple[str, Arch]:
    for name, device in _builds_among([file_name]).items():
        if not is_device(device, wanted):
            raise InvalidInput(f"the name {brief(file_name)} is for {device}, not {wanted}")
        return name, device
    raise InvalidInput(f"the name {brief(file_name)} is no user database's. {_HOW_TO_GET_A_NAME}")


def _discovered_name(
    folder: Path, wanted: Arch | None, version: Version | None
) -> tuple[str, Arch]:
    # The files that MIOpen leaves beside a database tell its name too.
    file_names = [name.removesuffix(".time") for name in names_in(folder)]
    present = _builds_among([*file_names, *databases_locked_by_miopen(folder)])
    fitting = {
        name: device
        for name, device in present.items()
        if is_device(device, wanted) and version in (None, version_in(name))
    }
    if len(fitting) == 1:
        return fitting.popitem()
    local = _builds_among(probe_database_names())
    for name, device in local.items():
        if is_device(device, wanted) and (name in fitting or not fitting):
            return name, device
    if fitting:
        choices = "".join(f"\n  --name {name}.ufdb.txt" for name in fitting)
        raise InvalidInput(
            f"{folder} has databases of several MIOpen builds or devices. The one in use is the "
            f"last to have changed. Choose it:{choices}"
        )
    others = f", only for {', '.join(sorted(set(map(str, present.values()))))}" if present else ""
    elsewhere = "".join(f", and the local GPU is {device}" for device in local.values())
    raise InvalidInput(
        f"{folder} has no database that MIOpen wrote for {wanted or 'a GPU'}{others}{elsewhere}. "
        f"{_HOW_TO_GET_A_NAME}"
    )


def _builds_among(file_names: Iterable[str]) -> dict[str, Arch]:
    """Return the device of each user database, by the database's name without its suffix."""
    matches = filter(None, map(USER_DATABASE.fullmatch, file_names))
    return {match[1]: device for match in matches if (device := arch_of_database(match[1]))}
