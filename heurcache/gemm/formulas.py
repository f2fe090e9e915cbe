"""SM90's limits as unchecked arithmetic, on whole numbers or on numpy arrays of them alike.

Stored table models take these as features, so no result here may change.
"""

from typing import Any

import numpy as np

H100_SMS = 132  # The SXM module. The PCIe card has 114.
SHARED_BYTES = 232_448

_WARP_GROUP_THREADS = 128
_HEAVY_ACCUMULATORS = 208
# What a consumer needs beside its accumulators. tools/check/ptxas.py tests both sides of it.
_WORKING_REGISTERS = 32
_ALIGNMENT_BYTES = 128
_STAGE_BARRIER_BYTES = 16


def ceil_div(size: Any, step: Any) -> Any:
    return -(-size // step)


def accumulators(tile_m: Any, tile_n: Any, pingpong: Any) -> Any:
    """32-bit accumulators a thread. Two warp groups share a tile, unless they play pingpong."""
    return tile_m * tile_n // (_WARP_GROUP_THREADS * (2 - pingpong))


def register_split(held: Any) -> tuple[Any, Any]:
    """Registers of a producer thread and of a consumer thread that holds `held` accumulators."""
    heavy = held >= _HEAVY_ACCUMULATORS
    return 40 - 16 * heavy, 232 + 8 * heavy


def spills(held: Any) -> Any:
    return held + _WORKING_REGISTERS > register_split(held)[1]


def epilogue_bytes(tile_m: Any, tile_n: Any, pingpong: Any) -> Any:
    """Shared memory of the TMA epilogue, with 16-bit C and D, which then share their buffers."""
    rows, columns = 64 * (2 - pingpong), np.gcd(np.minimum(tile_n, 32), tile_n)
    buffers = np.clip(ceil_div(tile_m, rows) * (tile_n // columns), 3, 4) - (
        tile_m * tile_n <= rows * columns
    )
    # The barriers are padded to the buffers' alignment, which is 16 rows.
    return (buffers * rows + 16) * columns * 2


def stages(tile_m: Any, tile_n: Any, tile_k: Any, element_bytes: Any, reserved_bytes: Any) -> Any:
    """How many tiles of A and B fit in shared memory at once."""
    stage = _aligned((tile_m + tile_n) * tile_k * element_bytes) + _STAGE_BARRIER_BYTES
    return np.maximum(SHARED_BYTES - _aligned(reserved_bytes), 0) // stage


def _aligned(size: Any) -> Any:
    return ceil_div(size, _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
