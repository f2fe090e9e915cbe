"""Making a race happen, in a cache that need not know about it.

These change the whole process, so they are for the runner's children only.
"""

import functools
import os
import queue
import sys
import threading
from _thread import allocate_lock
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple
from unittest import mock

from heurcache.stress.bench import blaming

_holds: dict[str, Callable[[], object]] = {}
_on_block: dict[int, Callable[[], object]] = {}  # By thread.


@contextmanager
def held_open(path: Path, wait: Callable[[], object]) -> Iterator[None]:
    """Make every thread that opens `path` call `wait` first, and so hold its load open."""
    _listen_for_opens()
    _holds[str(path)] = wait
    try:
        yield
    finally:
        del _holds[str(path)]


@functools.cache
def _listen_for_opens() -> None:
    def listen(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and (wait := _holds.get(str(arguments[0]))):
            wait()

    sys.addaudithook(listen)


class _WatchedLock:
    """A real lock that tells when a thread must wait for it, which no timeout can tell for sure."""

    def __init__(self) -> None:
        self._lock = allocate_lock()

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        if self._lock.acquire(False):
            return True
        if blocking and timeout < 0 and (tell := _on_block.get(threading.get_ident())):
            tell()
        return self._lock.acquire(blocking, timeout)

    __enter__ = acquire

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lock, name)


@contextmanager
def watched_locks() -> Iterator[None]:
    """Watch the locks, events and conditions that are made within the block."""
    with mock.patch.multiple(threading, Lock=_WatchedLock, _allocate_lock=_WatchedLock):
        yield


def when_blocked(tell: Callable[[], object]) -> None:
    """Call `tell` whenever this thread is about to wait for a watched lock."""
    _on_block[threading.get_ident()] = tell


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.number}"


def trace(call: Callable[[], object], files: tuple[str, ...], at: Callable[[Line], None]) -> None:
    """Run `call`, and `at` before each line that it runs in files whose paths start so."""

    def each_line(frame: FrameType, event: str, _: object) -> Any:
        if event == "line":
            at(Line(frame.f_code.co_filename, frame.f_lineno))
        return each_line

    before = sys.gettrace()
    sys.settrace(lambda f, *_: each_line if f.f_code.co_filename.startswith(files) else None)
    try:
        call()
    finally:
        sys.settrace(before)


def preempt(
    first: Callable[[], object],
    second: Callable[[], object],
    line: Line,
    allowed: Callable[[], bool] = lambda: True,
) -> None:
    """Stop `first` at `line`, run `second` until it ends or must wait, and then finish both.

    If `first` does not reach the line at an `allowed` moment, `second` runs after it.
    """
    settled: queue.SimpleQueue[None] = queue.SimpleQueue()
    errors: list[Exception] = []

    def run_second() -> None:
        when_blocked(lambda: settled.put(None))
        try:
            second()
        except Exception as error:
            errors.append(error)
        finally:
            del _on_block[threading.get_ident()]
            settled.put(None)

    thread = threading.Thread(target=run_second, name="second", daemon=True)

    def at(reached: Line) -> None:
        if reached == line and thread.ident is None and allowed():
            thread.start()
            settled.get()

    with blaming("the first thread"):
        trace(first, (line.file,), at)
    if thread.ident is None:
        thread.start()
    thread.join()
    with blaming("the second thread"):
        if errors:
            raise errors[0]
