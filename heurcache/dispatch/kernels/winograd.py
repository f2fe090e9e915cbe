"""Winograd's minimal filtering, F(2x2, 3x3) and F(4x4, 3x3), as four matrix products.

See Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2016).
"""

import math
from functools import cache

import numpy as np

from heurcache.dispatch.kernels.direct import im2col_gemm, matmul
from heurcache.dispatch.kernels.pieces import (
    SCRATCH_FLOATS,
    Array,
    Box,
    cut,
    extents,
    floats,
    spread,
    window,
    work_of,
)
from heurcache.families.conv.problem import ConvProblem

# Interpolation points by output tile, besides infinity. For 4, these round several times less
# than the customary 0, 1, -1, 2, -2.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
# With fewer tiles than this, a piece spends its time reading the transformed filters.
_LEAST_TILES = 96


class _NotFinite(Exception):
    pass


def winograd(tile: int, problem: ConvProblem, x: Array, w: Array) -> Array:
    """Compute `tile` x `tile` outputs at a time."""
    try:
        return _winograd(tile, problem, x, w)
    except _NotFinite:  # The transforms would smear an infinity or NaN over its whole tile.
        return im2col_gemm(problem, x, w)


def _winograd(tile: int, problem: ConvProblem, x: Array, w: Array) -> Array:
    y = np.empty(problem.output_shape, x.dtype.type)
    batch, filters, height, width = y.shape
    channels, span = x.shape[1], tile + 2
    from_input, from_filter, to_output = _transforms(tile)

    taps = floats(w.reshape(filters, channels, 9).T).reshape(9, -1)
    weights = np.empty((span * span, channels * filters), np.float32)

    def transform(rows: Box) -> None:
        matmul(from_filter[rows], taps, weights[rows])

    def work(box: Box) -> None:
        count, rows, columns = extents(box)
        outputs = [slice(run.start * tile, run.stop * tile) for run in box[1:]]
        source = window(problem, x[box[0]], outputs, channels_last=True)
        image, channel, down, across = source.strides
        tiles = np.lib.stride_tricks.as_strided(
            source,
            (span, span, count, rows, columns, channels),
            (down, across, image, down * tile, across * tile, channel),
        )
        step = matmul(from_input, floats(tiles).reshape(span * span, -1))
        step = matmul(
            step.reshape(span * span, -1, channels), weights.reshape(-1, channels, filters)
        )
        step = matmul(to_output, step.reshape(span * span, -1))
        if not np.isfinite(step).all():
            raise _NotFinite
        step = step.reshape(tile, tile, count, rows, columns, filters).transpose(2, 3, 0, 4, 1, 5)
        step = step.reshape(count, rows * tile, columns * tile, filters)
        target = y[box[0], :, *outputs]
        target[...] = step[:, : target.shape[2], : target.shape[3]].transpose(0, 3, 1, 2)

    spread(transform, cut((span * span,), weights.size * 16, least=span * span))
    grid = (batch, math.ceil(height / tile), math.ceil(width / tile))
    most = SCRATCH_FLOATS // (span * span * max(channels, filters))
    spread(work, cut(grid, work_of(problem) // 2, least=_LEAST_TILES, most=most))
    return y


@cache
def _transforms(tile: int) -> tuple[Array, Array, Array]:
    """Return the input, filter and output transforms, each acting on a flattened square."""

    def evaluate(terms: int) -> Array:
        finite = np.vander(np.array(_POINTS[tile], float), terms, increasing=True)
        return np.vstack([finite, np.eye(terms)[-1]])

    # Correlation is the transpose of polynomial multiplication by evaluation and interpolation.
    sides = np.linalg.inv(evaluate(tile + 2)).T, evaluate(3), evaluate(tile).T
    from_input, from_filter, to_output = (floats(np.kron(side, side)) for side in sides)
    return from_input, from_filter, to_output
