"""Daemon threads for all that might not return, so that a caller can always walk away.

No job ever queues: without an idle thread it gets a new one. The idle list needs no lock, since
single list operations are atomic with and without the GIL.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue

from heurcache._runtime.forking import call_after_fork
from heurcache.errors import HeurcacheError

IDLE_S = 10.0

# Wakes one waiter. Unlike an Event it is written in C, so it is quick, and Ctrl-C cannot tear it.
Signal = SimpleQueue[None]
_Inbox = SimpleQueue[tuple[Callable[[], object], Signal | None]]

# Last in, first out: OpenMP and BLAS keep a team of threads for each thread that calls them.
_idle: list[_Inbox] = []
_log = logging.getLogger("heurcache")


def start(job: Callable[[], object], done: Signal | None = None) -> None:
    """Run `job` on another thread, and signal `done` once that thread is free again."""
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        inbox.put((job, done))
        try:
            threading.Thread(
                target=_serve, args=(inbox,), name="heurcache worker", daemon=True
            ).start()
        except RuntimeError as error:
            raise HeurcacheError(f"the dispatcher cannot start a thread: {error}") from error
    else:
        inbox.put((job, done))


def time_until(moment: float) -> float:
    """Return the seconds left until a `time.perf_counter` reading, as a timeout that locks take."""
    return min(max(moment - time.perf_counter(), 0.0), threading.TIMEOUT_MAX / 2)


def wait(signal: Signal, until: float) -> bool:
    """Take a signal, or return False at `until`."""
    try:
        signal.get(timeout=time_until(until))
    except Empty:
        return False
    return True


def _serve(inbox: _Inbox) -> None:
    while True:
        try:
            job, done = inbox.get(timeout=IDLE_S)
        except Empty:
            with contextlib.suppress(ValueError):  # Taken just now, so a job is on its way.
                _idle.remove(inbox)
                return
            continue
        try:
            job()
        except Exception:
            _log.exception("the dispatcher's background work failed")
        del job  # An idle thread must not keep arrays alive.
        _idle.append(inbox)
        if done is not None:
            done.put(None)


call_after_fork(_idle.clear)  # The child has none of the idle threads.
