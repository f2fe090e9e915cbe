"""The shared memory that Triton allocates for a tiled matrix product.

`tools/check/engines.py` tests this estimate.
"""

from typing import Any

import numpy as np

# These architectures feed the matrix cores asynchronously, straight from shared memory, provided
# that a tile has enough rows.
_ASYNCHRONOUS_ARCHS = ("sm90", "sm100", "sm101", "sm103", "sm107", "sm110")
_MIN_ASYNCHRONOUS_ROWS = 64
_BARRIER_BYTES = 1024
# The share by which gfx950 pads its buffers.
_GFX950_PADDING = 1 / 16


def tile_bytes(arch: str, tile: tuple[Any, Any, Any], stages: Any, bits: tuple[Any, Any]) -> Any:
    """Return the bytes that one block needs for a `tile` of (m, n, k).

    `bits` gives the widths of the elements of the two operands. Any of the numbers may be arrays.
    """
    m, n, k = tile
    a_bytes, b_bytes = bits[0] / 8, bits[1] / 8
    stage_bytes = (m * a_bytes + n * b_bytes) * k
    if arch == "gfx950":
        return stage_bytes * stages * (1 + _GFX950_PADDING)
    # On sm90, vLLM and SGLang swap 8-bit operands so that the longer side becomes the rows.
    rows = np.where((arch == "sm90") & (a_bytes == 1), np.maximum(m, n), m)
    is_asynchronous = (arch in _ASYNCHRONOUS_ARCHS) & (rows >= _MIN_ASYNCHRONOUS_ROWS)
    # The extra room that a tile of B takes once it is widened to the type of A.
    widening_bytes = n * k * (a_bytes - b_bytes)
    return np.where(
        is_asynchronous,
        stage_bytes * stages + widening_bytes + _BARRIER_BYTES,
        stage_bytes * np.maximum(stages - 1, 1),
    )
