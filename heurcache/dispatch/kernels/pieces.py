"""Splits a convolution into pieces with bounded scratch memory, and runs them in parallel.

The pieces are shared between the caller and a few helper threads of our own, which sleep when they
are idle. We avoid the thread pools of OpenBLAS and onnxruntime for two reasons. They spin after a
job, which takes cores from whichever kernel runs next, and neither survives a fork in the middle of
a job.

The caller always works on the pieces too, and it waits only for pieces that a helper has already
begun. So helpers that are busy with one call never hold up another.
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

from heurcache._runtime.forking import renew_after_fork
from heurcache._runtime.lock import SignalSafeLock
from heurcache.families.conv.problem import ConvProblem

Array = NDArray[Any]
Box = tuple[slice, ...]  # A piece of an index space, as one slice for each axis.

# The size of one piece's scratch array. It is 4 MiB, which is about what a last-level cache holds
# for each thread.
SCRATCH_FLOATS = 2**20
# The bounds on a piece's work, in multiply-adds. Below the minimum (about 0.1 ms), waking a helper
# costs more than it saves. Above the maximum (about 25 ms), a piece would keep a fork or an exit
# waiting.
_MIN_WORK = 2**22
_MAX_WORK = 2**30
# Moving one float to or from memory takes about as long as this many multiply-adds.
_MOVE_COST = 16
# More pieces than threads let the others make up for a thread that starts late.
_PIECES_PER_THREAD = 4

_Piece = TypeVar("_Piece")

# Each piece holds the GIL for a moment, so threads beyond these would mostly wait for it.
_MAX_THREADS = 16


def work_of(problem: ConvProblem) -> int:
    """Estimate a convolution's cost, in multiply-adds."""
    outputs = math.prod(problem.output_shape)
    moved = outputs + math.prod(problem.input_shape)
    return outputs * math.prod(problem.weight_shape[1:]) + _MOVE_COST * moved


def split_into_boxes(
    shape: Sequence[int], work: int, *, min_cells: int = 1, max_cells: int | None = None
) -> list[Box]:
    """Split an index space into boxes that share `work` about evenly.

    Each box is contiguous in C order, and has at most `max_cells` cells. A box with fewer than
    `min_cells` is inefficient, and is made only in order to give every thread a piece.
    """
    cells = math.prod(shape)
    count = _box_count(cells, work, min_cells, max_cells)
    if count == 1:
        return [tuple(slice(0, extent) for extent in shape)]
    cells_per_box = ceil_div(cells, count)

    # Find the axis to split. A box spans all of the axes after it, which hold `inner_cells` cells,
    # and has a single index on each axis before it.
    axis, inner_cells = len(shape) - 1, 1
    while axis > 0 and inner_cells * shape[axis] <= cells_per_box:
        inner_cells *= shape[axis]
        axis -= 1
    length = shape[axis]
    parts = min(length, ceil_div(count, math.prod(shape[:axis])))
    if max_cells is not None:
        parts = max(parts, ceil_div(length, max(max_cells // inner_cells, 1)))
    outer_axes = ([slice(i, i + 1) for i in range(extent)] for extent in shape[:axis])
    split_axis = [slice(length * i // parts, length * (i + 1) // parts) for i in range(parts)]
    inner_axes = ([slice(0, extent)] for extent in shape[axis + 1 :])
    return list(itertools.product(*outer_axes, split_axis, *inner_axes))


def _box_count(cells: int, work: int, min_cells: int, max_cells: int | None) -> int:
    """Return how many boxes to aim for. It is a multiple of the number of threads worth using."""
    worthwhile_pieces = max(1, work // _MIN_WORK)
    threads = min(thread_count(), worthwhile_pieces)
    count = 1 if threads == 1 else min(worthwhile_pieces, threads * _PIECES_PER_THREAD)
    count = max(count, work // _MAX_WORK)
    count = min(count, cells // min_cells)
    if max_cells is not None:
        count = max(count, ceil_div(cells, max(max_cells, 1)))
    return ceil_div(max(count, 1), threads) * threads


def ceil_div(numerator: int, denominator: int) -> int:
    return (numerator + denominator - 1) // denominator


def extents(box: Sequence[slice]) -> tuple[int, ...]:
    """Return the length of a box along each axis."""
    return tuple(span.stop - span.start for span in box)


def as_float32(array: Array) -> Array:
    """Return `array` as aligned, contiguous, native float32, copying only if it is not."""
    array = np.ascontiguousarray(array, np.float32)
    return array if array.flags.aligned else array.copy()


def window(
    problem: ConvProblem, x: Array, outputs: Sequence[slice], *, channels_last: bool = False
) -> Array:
    """Return the part of the zero-padded `x` that these output positions read.

    The result's axes are channels first, and it may be a view of `x`. With `channels_last` it is
    always a copy, whose memory is laid out with the channels innermost.
    """
    axes = problem.weight_shape[2:], problem.stride, problem.padding, problem.dilation
    shape, sources, targets = [], [], []
    for span, size, taps, stride, padding, dilation in zip(
        outputs, x.shape[2:], *axes, strict=True
    ):
        start = span.start * stride - padding
        stop = (span.stop - 1) * stride - padding + (taps - 1) * dilation + 1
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
    """Return a read-only view of the inputs that each filter tap reads: (N, C, *taps, *outputs)."""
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
    """Return how many threads one kernel run may use.

    This is the number of usable cores, limited by `OMP_NUM_THREADS` if that is set.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    limit = int(asked) if asked.isdecimal() and int(asked) else _MAX_THREADS
    return min(limit, cores or 1, _MAX_THREADS)


def run_pieces(work: Callable[[_Piece], None], pieces: Sequence[_Piece]) -> None:
    """Call `work` on every piece, and raise the first error once no piece is running."""
    if len(pieces) < 2:
        with np.errstate(all="ignore"):
            for piece in pieces:
                work(piece)
        return
    queue = _PieceQueue(work, pieces)
    _helpers.invite(queue, len(pieces) - 1)
    queue.run_until_empty()
    queue.finish()


class _PieceQueue:
    """The pieces of one `run_pieces` call, which the caller and the helpers take in turn.

    `_lock` guards `_waiting`, `_running` and `_errors`. No piece runs under it. After the first
    error, no further piece is started.
    """

    def __init__(self, work: Callable[[Any], None], pieces: Sequence[Any]) -> None:
        self._lock = SignalSafeLock()
        self._waiting = [(work, piece) for piece in reversed(pieces)]
        self._running = 0
        self._errors: list[BaseException] = []
        self._all_done: SimpleQueue[None] = SimpleQueue()

    def run_until_empty(self) -> None:
        # An infinity or a NaN in the input is valid data, so numpy must not warn about it.
        with np.errstate(all="ignore"):
            while self._run_next():
                pass

    def finish(self) -> None:
        """Wait until no piece is running, and raise the first error if there was one."""
        self._all_done.get()
        if self._errors:
            # Keep no error here. Its traceback refers to this object and to the arrays.
            del self._errors[1:]
            raise self._errors.pop()

    def _run_next(self) -> bool:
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
        del work  # `work` refers to the arrays, which the caller may be about to free.
        with self._lock:
            self._running -= 1
            if not (self._running or self._waiting):
                self._all_done.put(None)
        return True


class _Helpers:
    """The helper threads. They are daemons, and start when they are first needed.

    `_lock` guards `_started`, and adding to `_invitations`.
    """

    def __init__(self) -> None:
        self.renew()

    def renew(self) -> None:
        """Start with no helper threads. A forked child also calls this."""
        self._lock = SignalSafeLock()
        self._started = 0
        self._invitations: SimpleQueue[_PieceQueue] = SimpleQueue()

    def invite(self, queue: _PieceQueue, wanted: int) -> None:
        """Ask up to `wanted` helpers to take pieces from `queue`. This does not wait for them."""
        wanted = min(wanted, thread_count() - 1)
        with self._lock:
            while self._started < wanted:
                helper = threading.Thread(target=self._serve, name="heurcache-helper", daemon=True)
                try:
                    helper.start()
                except RuntimeError:
                    # The process is out of threads or is exiting, so the caller does the work.
                    break
                self._started += 1
            # Limit the backlog, so that it cannot grow without bound while helpers are stuck.
            for _ in range(min(wanted, 2 * self._started - self._invitations.qsize())):
                self._invitations.put(queue)

    def _serve(self) -> None:
        while True:
            self._invitations.get().run_until_empty()


_helpers = _Helpers()
renew_after_fork(_helpers)
