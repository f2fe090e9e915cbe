"""Taking turns at tuning, without ever waiting for a thread or a process that is stuck.

Two searches at once would spoil each other's timings or repeat each other's work, so they take
turns. But the holder of a turn may itself be waiting for us, for example in a kernel that all ranks
must run together. A waiter therefore waits only for as long as the holder keeps finishing timings,
and then goes ahead without the turn. Nothing relies on a turn for its correctness.
"""

import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from heurcache._runtime.forking import renew_after_fork
from heurcache.triton.launch import WarnOnce, log

# How long a waiter waits for the holder's next timing. Most compilations take less. If one takes
# more, the only cost is that the waiter starts to time configurations too.
MAX_STALL_S = 10.0
_LOCK_FILE_COUNT = 256  # Keys share this many lock files, so that the files do not pile up.


class ThreadTurns:
    """Lets one thread of the process tune at a time."""

    def __init__(self) -> None:
        self.renew()
        renew_after_fork(self)

    def renew(self) -> None:
        self._lock = threading.RLock()  # A hook may launch another autotuned kernel.
        self._last_timing = object()

    def note_timing(self) -> None:
        """Tell the waiting threads that a timing has finished."""
        self._last_timing = object()

    @contextmanager
    def turn(self) -> Iterator[None]:
        lock = self._lock
        has_turn = _wait(lambda: lock.acquire(timeout=MAX_STALL_S), lambda: self._last_timing)
        try:
            yield
        finally:
            if has_turn:
                lock.release()


thread_turns = ThreadTurns()


@contextmanager
def process_turn(
    folder: Path, subject: object, progress: Callable[[], object], warn: WarnOnce
) -> Iterator[None]:
    """Wait for any other process that is tuning `subject`, and make others wait meanwhile.

    The result of `progress` must change whenever that process finishes a timing.
    """
    path = folder / ".locks" / str(zlib.crc32(repr(subject).encode()) % _LOCK_FILE_COUNT)
    lock = FileLock(path)

    def try_to_acquire() -> bool:
        try:
            lock.acquire(MAX_STALL_S)
        except Timeout:
            return False
        return True

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        has_turn = _wait(try_to_acquire, progress)
    except (OSError, NotImplementedError) as error:
        warn("lock", f"tuning without regard to other processes: {error}")
        has_turn = False
    try:
        yield
    finally:
        if has_turn:
            lock.release()


def _wait(try_to_acquire: Callable[[], bool], progress: Callable[[], object]) -> bool:
    """Try until the lock is acquired, or until a whole try passes with no progress."""
    before = progress()
    while not try_to_acquire():
        after = progress()
        if after == before:
            log.info("no longer waiting for a search that timed nothing in %g s", MAX_STALL_S)
            return False
        before = after
    return True
