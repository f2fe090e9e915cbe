"""The shared memory that Triton gives a tiled matrix product. tools/check/engines.py tests it."""

from typing import Any

import numpy as np

# These feed the matrix cores straight from shared memory, if a tile has this many rows.
_ASYNCHRONOUS, _LEAST_ASYNCHRONOUS_ROWS = ("sm90", "sm100", "sm103"), 64
_BARRIER_BYTES = 1024
_GFX950_PADDING = 1 / 16


def tile_bytes(arch: str, tile: tuple[Any, Any, Any], stages: Any, bits: tuple[Any, Any]) -> Any:
    """Return what a block needs for a `tile` of m, n and k, given the two operands' `bits`.

    It takes numbers or arrays alike.
    """
    (m, n, k), (a_bytes, b_bytes) = tile, (bits[0] / 8, bits[1] / 8)
    stage = (m * a_bytes + n * b_bytes) * k
    if arch == "gfx950":
        return stage * stages * (1 + _GFX950_PADDING)
    # On sm90 the engines swap 8-bit operands, to make the longer side the rows.
    rows = np.where((arch == "sm90") & (a_bytes == 1), np.maximum(m, n), m)
    widened = n * k * (a_bytes - b_bytes)
    return np.where(
        (arch in _ASYNCHRONOUS) & (rows >= _LEAST_ASYNCHRONOUS_ROWS),
        stage * stages + widened + _BARRIER_BYTES,
        stage * np.maximum(stages - 1, 1),
    )
