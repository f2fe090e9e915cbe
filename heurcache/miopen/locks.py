"""Keeping MIOpen and other writers out of a folder's user databases.

MIOpen takes a POSIX record lock on one lock file for each database. Up to 3.4 that file is in the
temporary folder, and in later builds it is in the user folder. We take both. A further lock in the
user folder keeps our own writers apart whatever their TMPDIR, and guards the ledger. It is always
taken first, so two of our writers never wait for each other in a circle.

MIOpen fails a convolution after waiting 60 seconds, so the locks are held only while files change.
"""

import hashlib
import os
import struct
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from heurcache._runtime.files import make_folders
from heurcache.errors import InvalidInput
from heurcache.miopen.folders import names_in, temp_folder

TIMEOUT_S = 60
LOCK_FOLDER = "miopen-lockfiles"

_RETRY_S = 0.005
# MIOpen's lock files are empty. Ours have this text, so they are never taken for a sign of a build.
_MADE_BY_US = b"heurcache\n"


class DatabaseLocks:
    """All the locks of some databases in one folder."""

    def __init__(self, folder: Path, database_names: Sequence[str]) -> None:
        self._folder = folder
        names = ("heurcache", *database_names)
        self._in_folder = [folder / LOCK_FOLDER / f"{name}.lock" for name in names]
        # Where we cannot make a lock file, no MIOpen with our rights can be using it.
        self._in_temp = list(filter(_can_be_made, _locks_in_temp_folders(folder, database_names)))

    @contextmanager
    def held(self, timeout_s: float | None = None) -> Iterator[None]:
        """Hold the databases, after waiting for at most `timeout_s`, or else `TIMEOUT_S`.

        Raises `InvalidInput` after that time, and for any `OSError`, also one inside the block.
        """
        timeout_s = TIMEOUT_S if timeout_s is None else timeout_s
        deadline = time.monotonic() + timeout_s
        try:
            with ExitStack() as stack:
                if not self._folder.is_dir():
                    make_folders(self._folder)
                for path in (*self._in_folder, *self._in_temp):
                    stack.enter_context(_holding(path, deadline))
                yield
        except TimeoutError as error:
            raise InvalidInput(
                f"{self._folder}: MIOpen or another export has held its databases for {timeout_s} s"
            ) from error
        except OSError as error:
            raise InvalidInput(
                f"{error.filename or self._folder}: cannot write it: {error.strerror or error}"
            ) from error


def databases_locked_by_miopen(folder: Path) -> list[str]:
    """Return the names of the databases for which MIOpen has left a lock file in the folder."""
    paths = (folder / LOCK_FOLDER / name for name in names_in(folder / LOCK_FOLDER))
    return [path.stem for path in paths if _is_miopens_lock(path)]


def _is_miopens_lock(path: Path) -> bool:
    return path.suffix == ".lock" and path.is_file() and path.stat().st_size == 0


def _locks_in_temp_folders(folder: Path, database_names: Sequence[str]) -> list[Path]:
    """The job may spell the folder in another way than we do, or have the default TMPDIR."""
    if sys.platform != "linux":
        return []
    spellings = {str(folder), os.path.abspath(folder), os.path.realpath(folder)}
    jobs_spelling = os.path.expanduser(os.environ.get("MIOPEN_USER_DB_PATH", "")).rstrip("/")
    if jobs_spelling and os.path.realpath(jobs_spelling) in spellings:
        spellings.add(jobs_spelling)
    hashes = [hashlib.md5(os.fsencode(text), usedforsecurity=False) for text in spellings]
    temp_folders = {os.path.realpath(temp) for temp in (temp_folder(), "/tmp")}
    return sorted(
        Path(temp, LOCK_FOLDER, f"{md5.hexdigest()}_{name}.lock")
        for temp in temp_folders
        for md5 in hashes
        for name in database_names
    )


def _can_be_made(path: Path) -> bool:
    nearest = next((place for place in (path, *path.parents[:2]) if place.exists()), None)
    return nearest is not None and os.access(nearest, os.W_OK)


def _make_lock_file(path: Path) -> None:
    """Let everyone write to it, as MIOpen does. Another user's MIOpen would fail otherwise."""
    with suppress(FileExistsError):
        path.parent.mkdir()
        path.parent.chmod(0o777)
    with suppress(FileExistsError), open(path, "xb") as stream:
        os.chmod(stream.fileno() if os.chmod in os.supports_fd else path, 0o666)
        stream.write(_MADE_BY_US)


if sys.platform == "linux":
    import fcntl

    # A `struct flock` for a write lock on the whole file.
    _WHOLE_FILE = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)

    # A forked child would keep our locks for as long as it lives, so it closes its copies.
    # `_fork_lock` guards `_open_locks`, and keeps a fork from falling between opening and listing.
    _open_locks: set[int] = set()
    _fork_lock = threading.Lock()

    def _close_inherited_locks() -> None:
        while _open_locks:
            os.close(_open_locks.pop())
        _fork_lock.release()

    os.register_at_fork(
        before=_fork_lock.acquire,
        after_in_parent=_fork_lock.release,
        after_in_child=_close_inherited_locks,
    )

    @contextmanager
    def _holding(path: Path, deadline: float) -> Iterator[None]:
        """Take an open file description lock, which excludes other threads of this process too.

        Closing any descriptor of a file drops this process's POSIX locks on it, such as that of a
        MIOpen running here. So we unlock by closing: at that moment MIOpen cannot hold the lock.
        """
        if not os.path.lexists(path):
            _make_lock_file(path)
        with _fork_lock:
            descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW)
            _open_locks.add(descriptor)
        try:
            while not _try_to_lock(descriptor):
                if time.monotonic() >= deadline:
                    raise TimeoutError
                time.sleep(_RETRY_S)
            yield
        finally:
            with _fork_lock:
                _open_locks.remove(descriptor)
                os.close(descriptor)

    def _try_to_lock(descriptor: int) -> bool:
        try:
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _WHOLE_FILE)
        except (BlockingIOError, PermissionError):
            return False
        return True

else:

    @contextmanager
    def _holding(path: Path, deadline: float) -> Iterator[None]:
        """Keep only our own writers apart. MIOpen's lock is known for Linux alone."""
        path.parent.mkdir(exist_ok=True)
        with FileLock(path.with_suffix(".held"), timeout=max(0, deadline - time.monotonic())):
            yield
