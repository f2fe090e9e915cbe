"""Cutting a convolution into pieces that bound scratch memory, and running them side by side.

The pieces are spread over the caller and a few shared helper threads. OpenBLAS's and onnxruntime's
own pools spin after a job and take cores from whichever kernel runs next, and neither survives a
fork in mid-job. These helpers sleep when idle. The caller always works too and waits only for
pieces that a helper has begun, so busy helpers never hold up another call.
"""

import itertools
import math
import os
import threading
from collections.abc import Callable, Sequence
from functools import cache
from queue import SimpleQueue
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from heurcache._runtime.forking import reset_after_fork
from heurcache.families.conv.problem import ConvProblem

Array = NDArray[Any]
Box = tuple[slice, ...]

# The floats in one piece's scratch array: 4 MiB, which a last-level cache holds for each thread.
SCRATCH_FLOATS = 2**20
# Multiply-adds. Below the first (0.1 ms), waking a helper costs more than it saves. Above the
# second (25 ms), a piece would keep a fork or an exit waiting.
_LEAST_WORK = 2**22
_MOST_WORK = 2**30
# Moving one float to or from memory takes about as long as this many multiply-adds.
_MOVE_COST = 16
# More pieces than threads let the others make up for a thread that starts late.
_PIECES_PER_THREAD = 4

_Piece = TypeVar("_Piece")

# Each piece holds the GIL for a moment, so threads beyond these would mostly wait for it.
_MOST_THREADS = 16


def work_of(problem: ConvProblem) -> int:
    """Estimate a convolution's cost, in multiply-adds."""
    outputs = math.prod(problem.output_shape)
    moved = outputs + math.prod(problem.input_shape)
    return outputs * math.prod(problem.weight_shape[1:]) + _MOVE_COST * moved


def cut(shape: Sequence[int], work: int, *, least: int = 1, most: int | None = None) -> list[Box]:
    """Cut an index space into boxes, each contiguous in C order, that share `work` about evenly.

    A box has at most `most` cells. One with fewer than `least` is inefficient, and is made only to
    give every thread a piece.
    """
    cells = math.prod(shape)
    worthwhile = max(1, work // _LEAST_WORK)
    threads = min(thread_count(), worthwhile)
    wanted = 1 if threads == 1 else min(worthwhile, threads * _PIECES_PER_THREAD)
    count = min(max(wanted, work // _MOST_WORK), cells // least)
    if most is not None:
        count = max(count, -(-cells // max(most, 1)))
    count = -(-max(count, 1) // threads) * threads
    if count == 1:
        return [tuple(slice(0, extent) for extent in shape)]
    size = -(-cells // count)

    axis, inner = len(shape) - 1, 1
    while axis and inner * shape[axis] <= size:
        inner *= shape[axis]
        axis -= 1
    length = shape[axis]
    parts = min(length, -(-count // math.prod(shape[:axis])))
    if most is not None:
        parts = max(parts, -(-length // max(most // inner, 1)))
    runs = [slice(length * i // parts, length * (i + 1) // parts) for i in range(parts)]
    outer = ([slice(i, i + 1) for i in range(extent)] for extent in shape[:axis])
    whole = ([slice(0, extent)] for extent in shape[axis + 1 :])
    return list(itertools.product(*outer, runs, *whole))


def extents(box: Sequence[slice]) -> tuple[int, ...]:
    return tuple(run.stop - run.start for run in box)


def floats(array: Array) -> Array:
    """Return `array` as aligned, contiguous, native float32, copying only if it is not."""
    array = np.ascontiguousarray(array, np.float32)
    return array if array.flags.aligned else array.copy()


def window(
    problem: ConvProblem, x: Array, outputs: Sequence[slice], *, channels_last: bool = False
) -> Array:
    """Return the part of the zero-padded `x` that these output positions read, channels first.

    The result may be a view of `x`. With `channels_last` it is a copy, laid out so in memory.
    """
    axes = problem.weight_shape[2:], problem.stride, problem.padding, problem.dilation
    shape, sources, targets = [], [], []
    for run, size, taps, stride, padding, dilation in zip(outputs, x.shape[2:], *axes, strict=True):
        start = run.start * stride - padding
        stop = (run.stop - 1) * stride - padding + (taps - 1) * dilation + 1
        first = max(start, 0)
        last = max(min(stop, size), first)
        shape.append(stop - start)
        sources.append(slice(first, last))
        targets.append(slice(first - start, last - start))
    inside = x[:, :, *sources]
    if channels_last:
        padded = np.moveaxis(np.zeros((len(x), *shape, x.shape[1]), np.float32), -1, 1)
    elif inside.shape[2:] == tuple(shape):
        return inside
    else:
        padded = np.zeros((*x.shape[:2], *shape), np.float32)
    padded[:, :, *targets] = inside
    return padded


def patches(problem: ConvProblem, x: Array, outputs: Sequence[slice]) -> Array:
    """Return a read-only view of what each filter tap meets: (N, C, *taps, *outputs)."""
    source = window(problem, x, outputs)
    steps = source.strides[2:]
    return np.lib.stride_tricks.as_strided(
        source,
        (*source.shape[:2], *problem.weight_shape[2:], *extents(outputs)),
        (
            *source.strides[:2],
            *(step * dilation for step, dilation in zip(steps, problem.dilation, strict=True)),
            *(step * stride for step, stride in zip(steps, problem.stride, strict=True)),
        ),
        writeable=False,
    )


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
    job = _PieceQueue(work, pieces)
    _helpers.invite(job, len(pieces) - 1)
    job.take_part()
    job.finish()


class _PieceQueue:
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
        self.reset_thread_state()

    def reset_thread_state(self) -> None:
        self._lock = threading.Lock()
        self._started = 0
        self._jobs: SimpleQueue[_PieceQueue] = SimpleQueue()

    def invite(self, job: _PieceQueue, wanted: int) -> None:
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
reset_after_fork(_helpers)
