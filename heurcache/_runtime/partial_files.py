"""The hidden files that hold a write until it is complete, and the removal of abandoned ones.

A writer holds an exclusive `flock` on its partial file until that has been renamed or removed. The
system releases the lock when the writer dies, so a partial file that can be locked is abandoned.
Where there are no locks, nothing can be locked, and so nothing is removed.
"""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from heurcache._runtime.text import pattern

if os.name == "posix":
    import fcntl

_NAME = pattern(r"\.[0-9a-f]{16}\.partial", re.ASCII)


@contextmanager
def partial_file(folder: Path) -> Iterator[tuple[Path, IO[bytes]]]:
    """Create a partial file, and provide its path and stream. It is removed when the block ends.

    The file stays locked for the whole block, even after the caller has closed the stream.
    """
    while True:
        path = folder / f".{os.urandom(8).hex()}.partial"
        with ExitStack() as stack:
            stack.callback(path.unlink, missing_ok=True)
            stream = stack.enter_context(open(path, "xb"))
            if os.name == "posix":
                descriptor = os.dup(stream.fileno())
                stack.callback(os.close, descriptor)
                if not _claim(path, descriptor):
                    continue
            yield path, stream
            return


def remove_abandoned_partials(folder: Path) -> None:
    """Remove the partial files that killed writers left in a folder. This never fails or waits."""
    if os.name != "posix":
        return
    with suppress(OSError):
        for name in filter(_NAME.fullmatch, os.listdir(folder)):
            with suppress(OSError):
                _remove_if_abandoned(folder / name)


def _claim(path: Path, descriptor: int) -> bool:
    """Lock a new file. Return false if another writer has already taken it for an abandoned one."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return True  # This file system has no locks.
    return path.exists()


def _remove_if_abandoned(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            path.unlink()
    finally:
        os.close(descriptor)
