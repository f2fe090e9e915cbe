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
    as_float32,
    extents,
    run_pieces,
    split_into_boxes,
    window,
    work_of,
)
from heurcache.families.conv.problem import ConvProblem

# The interpolation points for each size of output tile, besides the point at infinity. For a tile
# of 4, these give several times less rounding error than the customary 0, 1, -1, 2, -2.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
# With fewer tiles than this, a piece spends its time reading the transformed filters.
_MIN_TILES = 96
_FILTER_SIZE = 3
_TAPS = _FILTER_SIZE * _FILTER_SIZE
# The estimated cost of one transformed filter value, in multiply-adds.
_FILTER_TRANSFORM_COST = 16
# An input may be at most this many times larger than the small ones around it. The rounding error
# of an output is about a millionth of the largest input in its tile.
_MAX_DYNAMIC_RANGE = 4096
_SAMPLED_INPUTS = 251  # A prime, so that the sample falls on many different channels.


class _Unsuitable(Exception):
    """The transforms would spread an infinity, a NaN or an outlier's error over a whole tile."""


def winograd(tile: int, problem: ConvProblem, x: Array, w: Array) -> Array:
    """Convolve with 3x3 filters, computing `tile` x `tile` outputs at a time."""
    try:
        return _winograd(tile, problem, x, w)
    except _Unsuitable:
        return im2col_gemm(problem, x, w)


def _winograd(tile: int, problem: ConvProblem, x: Array, w: Array) -> Array:
    y = np.empty(problem.output_shape, x.dtype.type)
    batch, filters, height, width = y.shape
    channels = x.shape[1]
    span = tile + _FILTER_SIZE - 1  # The side of the input tile that one output tile reads.
    input_transform, filter_transform, output_transform = _transforms(tile)

    taps = as_float32(w.reshape(filters, channels, _TAPS).T).reshape(_TAPS, -1)
    weights = np.empty((span * span, channels * filters), np.float32)

    def transform_filters(rows: Box) -> None:
        matmul(filter_transform[rows], taps, weights[rows])

    def compute_piece(box: Box) -> None:
        count, rows, columns = extents(box)
        outputs = [slice(tile_range.start * tile, tile_range.stop * tile) for tile_range in box[1:]]
        source = window(problem, x[box[0]], outputs, channels_last=True)
        image_stride, channel_stride, row_stride, column_stride = source.strides
        tiles = np.lib.stride_tricks.as_strided(
            source,
            (span, span, count, rows, columns, channels),
            (
                row_stride,
                column_stride,
                image_stride,
                row_stride * tile,
                column_stride * tile,
                channel_stride,
            ),
        )
        values: Array = as_float32(tiles).reshape(span * span, -1)
        if _has_outlier(values):
            raise _Unsuitable
        # Transform the input tiles, multiply them by the filters, and transform them back.
        values = matmul(input_transform, values)
        values = matmul(
            values.reshape(span * span, -1, channels), weights.reshape(-1, channels, filters)
        )
        values = matmul(output_transform, values.reshape(span * span, -1))
        if not np.isfinite(values).all():
            raise _Unsuitable
        # Join the tiles into images: (image, tile row, row, tile column, column, filter).
        values = values.reshape(tile, tile, count, rows, columns, filters).transpose(
            2, 3, 0, 4, 1, 5
        )
        values = values.reshape(count, rows * tile, columns * tile, filters)
        target = y[box[0], :, *outputs]
        # The last tiles may reach past the edge of the output.
        target[...] = values[:, : target.shape[2], : target.shape[3]].transpose(0, 3, 1, 2)

    run_pieces(
        transform_filters,
        split_into_boxes(
            (span * span,), weights.size * _FILTER_TRANSFORM_COST, min_cells=span * span
        ),
    )
    grid = (batch, math.ceil(height / tile), math.ceil(width / tile))
    max_cells = SCRATCH_FLOATS // (span * span * max(channels, filters))
    run_pieces(
        compute_piece,
        split_into_boxes(grid, work_of(problem) // 2, min_cells=_MIN_TILES, max_cells=max_cells),
    )
    return y


def _has_outlier(values: Array) -> bool:
    """Compare the largest magnitude with the lower quartile of a sample of the nonzero ones."""
    flat = values.ravel()
    largest = max(float(flat.max()), -float(flat.min()))
    sample = np.abs(flat[np.arange(_SAMPLED_INPUTS) * flat.size // _SAMPLED_INPUTS])
    nonzero = np.sort(sample[sample > 0])
    small = float(nonzero[len(nonzero) // 4]) if len(nonzero) else 0.0
    return largest > _MAX_DYNAMIC_RANGE * small


@cache
def _transforms(tile: int) -> tuple[Array, Array, Array]:
    """Return the input, filter and output transforms. Each acts on a flattened square tile."""

    def evaluate(terms: int) -> Array:
        finite = np.vander(np.array(_POINTS[tile], float), terms, increasing=True)
        return np.vstack([finite, np.eye(terms)[-1]])

    # Correlation is the transpose of polynomial multiplication by evaluation and interpolation.
    sides = (
        np.linalg.inv(evaluate(tile + _FILTER_SIZE - 1)).T,
        evaluate(_FILTER_SIZE),
        evaluate(tile).T,
    )
    input_transform, filter_transform, output_transform = (
        as_float32(np.kron(side, side)) for side in sides
    )
    return input_transform, filter_transform, output_transform
