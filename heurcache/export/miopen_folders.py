"""Where MIOpen keeps its databases, and changing the user's without losing a line."""

import hashlib
import importlib.util
import os
import re
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from heurcache._runtime.files import write_atomically
from heurcache._runtime.text import brief
from heurcache.devices.names import Arch, arch_of_database
from heurcache.errors import InvalidInput
from heurcache.formats.miopen.guesses import (
    USER_DATABASE,
    Exported,
    items_of,
    read_ledger,
    write_ledger,
)

MAX_BYTES = 2**30  # AMD's own largest database has a tenth of this.
LOCK_TIMEOUT_S = 60

_GET_A_NAME = (
    "MIOpen reads only the exact name, which holds its build's version. Run one small convolution "
    "on the GPU with MIOPEN_USER_DB_PATH set to this folder and MIOPEN_FIND_MODE=1, as in\n"
    '  python -c "import torch; torch.backends.cudnn.benchmark = True; '
    'torch.nn.Conv2d(3, 5, 3).cuda()(torch.ones(1, 3, 9, 9).cuda())"\n'
    "or give the name of such a file, as in --name gfx942130.HIP.3_5_2_9d056e8e328.ufdb.txt"
)


def user_folder() -> Path:
    return Path(os.environ.get("MIOPEN_USER_DB_PATH") or "~/.config/miopen").expanduser()


def base_name(folder: Path, device: Arch | None, given: str | None = None) -> tuple[str, Arch]:
    """Return the user databases' name without `.ufdb.txt`, and the device that it stands for."""
    if given is None:  # The files beside a database tell its name too.
        listed = [*_listed(folder), *_listed(folder / "miopen-lockfiles")]
        names = [name.removesuffix(".time").removesuffix(".lock") for name in listed]
    else:
        names = [Path(given).name]
    matches = filter(None, map(USER_DATABASE.fullmatch, names))
    found = {match[1]: arch for match in matches if (arch := arch_of_database(match[1]))}
    fitting = {name: arch for name, arch in found.items() if is_device(arch, device)}
    if len(fitting) == 1:
        return fitting.popitem()
    if fitting:
        choices = "".join(f"\n  --name {name}.ufdb.txt" for name in fitting)
        raise InvalidInput(
            f"{folder} has databases of several MIOpen builds or devices. The one in use is the "
            f"last to have changed. Choose it:{choices}"
        )
    if given is not None:
        fault = f"is for {found.popitem()[1]}, not {device}" if found else "is no user database's"
        raise InvalidInput(f"the name {brief(given)} {fault}. {_GET_A_NAME}")
    others = f", only for {', '.join(sorted(set(map(str, found.values()))))}" if found else ""
    raise InvalidInput(
        f"{folder} has no database that MIOpen wrote for {device or 'a GPU'}{others}. {_GET_A_NAME}"
    )


def is_device(arch: Arch | None, wanted: Arch | None) -> bool:
    return wanted is None or (arch is not None and wanted in (arch, Arch(arch.name)))


def has_only_sqlite(folder: Path, base: str) -> bool:
    """Say whether this MIOpen keeps its perf-db in SQLite, and so would not read a text one."""
    stem = base.partition(".")[0]
    return any(folder.glob(f"{stem}_*.udb")) and not (folder / f"{base}.udb.txt").exists()


def system_databases(device: Arch, given: Sequence[Path] = ()) -> list[Path]:
    """Return the databases that MIOpen may consult, of the files and folders given or installed.

    Where it has none for the device's compute units, it takes the arch's nearest.
    """
    found: list[Path] = []
    for place in given or _installed():
        if given and place.is_file():
            found.append(place)
            continue
        before = len(found)
        for kinds in ((".HIP.fdb.txt",), (".db.txt", ".db")):
            distances = {
                place / name: abs((arch.compute_units or 0) - (device.compute_units or 0))
                for name in _listed(place)
                if re.sub(r"\.(bz2|gz|xz)$", "", name).endswith(kinds)
                and (arch := arch_of_database(name))
                and arch.name == device.name
            }
            found += [path for path, far in distances.items() if far == min(distances.values())]
        if given and len(found) == before:
            raise InvalidInput(f"--system-db: {place} has no system database of {device.name}")
    return list({os.path.realpath(path): path for path in found}.values())


def _installed() -> list[Path]:
    if named := os.environ.get("MIOPEN_SYSTEM_DB_PATH"):
        return [Path(named)]
    roots = [Path(os.environ.get("ROCM_PATH") or "/opt/rocm"), Path("/usr")]
    if (torch := importlib.util.find_spec("torch")) and torch.origin:
        package = Path(torch.origin).parent  # PyTorch's wheels bring a MIOpen of their own.
        roots += [package, *package.parent.glob("_rocm_sdk_libraries*")]
    return [root / "share" / "miopen" / "db" for root in roots]


def _listed(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except FileNotFoundError:
        return []
    except OSError as error:
        raise InvalidInput(f"{folder}: cannot list it: {error.strerror}") from error


class UserDatabase:
    """One text database, byte for byte as it was read. `guesses` are its exported lines, by key."""

    def __init__(self, path: Path, exported: Exported | None) -> None:
        self.path, self._content = path, _read(path)
        self._exported = exported or Exported(_digest(self._content), [])
        self._lines = (self._content or b"").splitlines(keepends=True)
        self._ours = set(self._exported.lines)
        texts = list(map(_text, self._lines))
        self.guesses = {_key(text): text for text in texts if text in self._ours}
        self.other_keys = {_key(text) for text in texts if text not in self._ours}

    def edited(self, keys: Collection[str], lines: Sequence[str]) -> bytes | None:
        """Return the content with `lines` as the only guesses for `keys`; `None` for no file."""
        unwanted = {line for key, line in self.guesses.items() if key in keys}.difference(lines)
        content = b"".join(line for line in self._lines if _text(line) not in unwanted)
        if new := [line for line in lines if line != self.guesses.get(_key(line))]:
            gap = b"\n" if content and not content.endswith(b"\n") else b""
            return content + gap + "".join(f"{line}\n" for line in new).encode()
        if not unwanted:
            return self._content
        before = self._exported.before
        if not content and before is None and not self.path.is_symlink():
            return None
        return content[:-1] if _digest(content[:-1]) == before else content  # Without the gap.

    def listing(self, lines: Sequence[str]) -> Exported:
        return self._exported._replace(lines=list(dict.fromkeys([*self._exported.lines, *lines])))

    def replace(self, content: bytes | None) -> None:
        if content == self._content:
            return
        if _read(self.path) != self._content:
            raise InvalidInput(f"{self.path} changed meanwhile. Try again while no job runs.")
        if content is None:
            self.path.unlink()
        else:
            write_atomically(self.path, content)
        # It holds a count of the clock, which after a restart can make MIOpen read at every call.
        Path(f"{self.path}.time").unlink(missing_ok=True)


class UserFolder:
    """A folder of user databases with its ledger. Get one from `open_folder`."""

    def __init__(self, path: Path) -> None:
        self.path, self.ledger = path, read_ledger(path)

    def database(self, name: str) -> UserDatabase:
        return UserDatabase(self.path / name, self.ledger.get(name))

    def write(self, edits: Mapping[UserDatabase, tuple[Collection[str], Sequence[str]]]) -> None:
        """Make these lines the only guesses for these keys, in each database.

        A line is in the ledger before it is in a database, and until it has left it. So wherever
        this stops, no guess passes for a measurement.
        """
        self._keep({one.path.name: one.listing(lines) for one, (_, lines) in edits.items()})
        try:
            for database, (keys, lines) in edits.items():
                database.replace(database.edited(keys, lines))
        finally:
            with suppress(InvalidInput):  # A ledger that lists too much is trimmed the next time.
                self._keep({one.path.name: self._remaining(one.path) for one in edits})

    def _remaining(self, path: Path) -> Exported:
        """MIOpen adds to a perf-db's line, so a guess may live on in a line that has changed."""
        before, lines = self.ledger.get(path.name, Exported(None, []))
        present = items_of(map(_text, (_read(path) or b"").splitlines()))
        return Exported(before, [line for line in lines if items_of([line]) & present])

    def _keep(self, entries: Mapping[str, Exported]) -> None:
        ledger = {name: one for name, one in {**self.ledger, **entries}.items() if one.lines}
        if ledger != self.ledger:
            write_ledger(self.path, ledger)
            self.ledger = ledger


@contextmanager
def open_folder(path: Path) -> Iterator[UserFolder]:
    """Hold the folder against this machine's other exports, such as those of a job's ranks."""
    owner = os.fsencode(f"{os.path.expanduser('~')} {os.path.realpath(path)}")
    try:
        lock = Path(tempfile.gettempdir(), f"heurcache-{_digest(owner)}.lock")
        with FileLock(lock, timeout=LOCK_TIMEOUT_S):
            yield UserFolder(path)
    except Timeout as error:
        raise InvalidInput(f"{path}: another export has held it for {LOCK_TIMEOUT_S} s") from error
    except OSError as error:
        raise InvalidInput(f"{error.filename or path}: {error.strerror or error}") from error


def _read(path: Path) -> bytes | None:
    if not path.exists():
        return None
    if not path.is_file() or path.stat().st_size > MAX_BYTES:
        raise InvalidInput(f"{path}: a user database is a file of at most {MAX_BYTES:,} bytes")
    content = path.read_bytes()
    if b"\0" in content[:64]:
        raise InvalidInput(f"{path} is compressed, UTF-16 or damaged. MIOpen reads plain text.")
    return content


def _digest(content: bytes | None) -> str | None:
    return None if content is None else hashlib.sha256(content).hexdigest()


def _text(line: bytes) -> str:
    return line.decode("utf-8-sig", "replace").strip()


def _key(text: str) -> str:
    return text.partition("=")[0].strip()
