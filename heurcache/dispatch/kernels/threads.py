"""Spreads the pieces of one kernel run over the caller and a few shared helper threads.

OpenBLAS's and onnxruntime's own pools spin after a job and take cores from whichever kernel runs
next, and neither survives a fork in mid-job. These helpers sleep when idle. The caller always works
too and waits only for pieces that a helper has begun, so busy helpers never hold up another call.
"""

import os
import threading
from collections.abc import Callable, Sequence
from functools import cache
from queue import SimpleQueue
from typing import Any, TypeVar

import numpy as np

_Piece = TypeVar("_Piece")

# Each piece holds the GIL for a moment, so threads beyond these would mostly wait for it.
_MOST_THREADS = 16


@cache
def thread_count() -> int:
    """Return the threads that one kernel run may use: the usable cores, or `OMP_NUM_THREADS`."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    limit = int(asked) if asked.isdecimal() and int(asked) else _MOST_THREADS
    return min(limit, cores or 1, _MOST_THREADS)


def spread(work: Callable[[_Piece], None], pieces: Sequence[_Piece]) -> None:
    """Call `work` on every piece, and raise the first error once no piece is running."""
    if len(pieces) < 2:
        with np.errstate(all="ignore"):
            for piece in pieces:
                work(piece)
        return
    job = _Job(work, pieces)
    _helpers.invite(job, len(pieces) - 1)
    job.take_part()
    job.finish()


class _Job:
    """`_lock` guards every field. No piece runs under it."""

    def __init__(self, work: Callable[[Any], None], pieces: Sequence[Any]) -> None:
        self._lock = threading.Lock()
        self._waiting = [(work, piece) for piece in reversed(pieces)]
        self._running = 0
        self._errors: list[BaseException] = []
        self._over: SimpleQueue[None] = SimpleQueue()

    def take_part(self) -> None:
        # An infinity or NaN in the input is data, as it is to any other convolution.
        with np.errstate(all="ignore"):
            while self._run_one():
                pass

    def finish(self) -> None:
        self._over.get()
        if self._errors:
            del self._errors[1:]
            raise self._errors.pop()

    def _run_one(self) -> bool:
        with self._lock:
            if not self._waiting:
                return False
            work, piece = self._waiting.pop()
            self._running += 1
        try:
            work(piece)
        except BaseException as error:  # The caller raises it in `finish`.
            with self._lock:
                self._errors.append(error)
                self._waiting.clear()
        del work  # It holds the arrays, which the caller may be about to free.
        with self._lock:
            self._running -= 1
            if not (self._running or self._waiting):
                self._over.put(None)
        return True


class _Helpers:
    """Daemon threads, started at first need. `_lock` guards `_started`."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._started = 0
        self._jobs: SimpleQueue[_Job] = SimpleQueue()

    def invite(self, job: _Job, wanted: int) -> None:
        wanted = min(wanted, thread_count() - 1)
        with self._lock:
            while self._started < wanted:
                helper = threading.Thread(target=self._serve, name="heurcache-helper", daemon=True)
                try:
                    helper.start()
                except RuntimeError:  # Out of threads, or exiting: the caller does the work.
                    break
                self._started += 1
            for _ in range(min(wanted, 2 * self._started - self._jobs.qsize())):
                self._jobs.put(job)

    def _serve(self) -> None:
        while True:
            self._jobs.get().take_part()


_helpers = _Helpers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_helpers.forget)
