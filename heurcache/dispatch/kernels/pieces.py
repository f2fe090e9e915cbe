"""Cutting a convolution into pieces that bound scratch memory and can run side by side."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from heurcache.dispatch.kernels.threads import thread_count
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
