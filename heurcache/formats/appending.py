"""Appending lines to a locked file, so that a run that is killed keeps what it has measured.

Both the timings of `heurcache tune` and the tables that Triton kernels record are written this way.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from heurcache._runtime.files import StrPath
from heurcache.errors import InvalidInput


class LineFile:
    """An open file that grows by whole lines.

    The stream is unbuffered, so a line has reached the operating system when `append` returns. A
    lock is held until the file is closed. It excludes other threads as well as other processes,
    provided that each has opened the file for itself.
    """

    def __init__(self, path: StrPath, stream: IO[bytes]) -> None:
        self.path = path
        self._stream = stream

    def lock(self) -> None:
        """Wait for the exclusive lock. Raises `InvalidInput` if the file cannot be locked."""
        with _reporting_errors(self.path):
            self._flock(wait=True)

    def try_lock(self) -> bool:
        """Take the exclusive lock without waiting. Return false if another writer holds it."""
        try:
            self._flock(wait=False)
        except BlockingIOError:
            return False
        except (ImportError, OSError):
            pass  # This system or file system has no locks. Appended lines still stay whole.
        return True

    def size(self) -> int:
        """Return the file's size in bytes."""
        with _reporting_errors(self.path):
            return self._stream.seek(0, os.SEEK_END)

    def read_start(self, count: int) -> bytes:
        """Return the file's first `count` bytes, or all of it if it is shorter."""
        return self._read(0, count)

    def read_end(self, count: int) -> bytes:
        """Return the file's last `count` bytes, or all of it if it is shorter."""
        return self._read(max(0, self.size() - count), count)

    def remove_end(self, count: int) -> None:
        """Remove the file's last `count` bytes."""
        with _reporting_errors(self.path):
            self._stream.truncate(self.size() - count)

    def append(self, lines: bytes) -> None:
        """Add all of `lines`, starting on a new line, or add nothing and raise `InvalidInput`."""
        size_before = self.size()
        unwritten = lines if self.read_end(1) in (b"", b"\n", b"\r") else b"\n" + lines
        with _reporting_errors(self.path):
            try:
                while unwritten:
                    unwritten = unwritten[self._stream.write(unwritten) :]
            except BaseException:
                # Part of a line must not stay: a full disk could leave a time of 125.5 as 1.
                self._stream.truncate(size_before)
                raise

    def sync(self) -> None:
        """Wait until everything that was appended is on the disk."""
        with _reporting_errors(self.path):
            os.fsync(self._stream.fileno())

    def _read(self, offset: int, count: int) -> bytes:
        with _reporting_errors(self.path):
            self._stream.seek(offset)
            return self._stream.read(count)

    def _flock(self, *, wait: bool) -> None:
        import fcntl  # Imported here, because Windows does not have it.

        fcntl.flock(self._stream, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextmanager
def open_line_file(path: StrPath) -> Iterator[LineFile]:
    """Open a file for appending, creating it and its folders if needed. Raises `InvalidInput`."""
    with _reporting_errors(path):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        stream = open(path, "a+b", buffering=0)  # noqa: SIM115
    try:
        yield LineFile(path, stream)
    finally:
        with _reporting_errors(path):  # A network file system may report a failed write only now.
            stream.close()


@contextmanager
def _reporting_errors(path: StrPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidInput(f"{path}: cannot write it: {error.strerror or error}") from error
