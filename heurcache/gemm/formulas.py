"""The limits of CUTLASS's warp-specialised GEMM on SM90, as arithmetic without any checks.

Each function takes integers, or numpy arrays of integers. To serve both, conditions are written as
arithmetic on booleans, where true is 1. Stored table models use these results as features, so no
result here may change.

In such a kernel, a producer warp group loads tiles of A and B, and consumer warp groups multiply
them. Under the cooperative schedule, two consumers share each output tile. Under the pingpong
schedule, each consumer has a tile of its own.
"""

from typing import Any

import numpy as np

H100_SMS = 132  # This is for the SXM module. The PCIe card has 114.
SHARED_BYTES = 232_448

_WARP_GROUP_THREADS = 128
_WARP_GROUP_ROWS = 64

# CUTLASS gives each thread so many registers. If a consumer holds many accumulators, it moves
# registers from the one producer to the two consumers.
_PRODUCER_REGISTERS = 40
_CONSUMER_REGISTERS = 232
_MANY_ACCUMULATORS = 208
_MOVED_REGISTERS = 8
# The registers that a consumer needs besides its accumulators. `tools/check/ptxas.py` compiles
# tiles on both sides of the resulting limit.
_WORKING_REGISTERS = 32

_ALIGNMENT_BYTES = 128
_STAGE_BARRIER_BYTES = 16

_MAX_EPILOGUE_COLUMNS = 32
_MIN_EPILOGUE_BUFFERS, _MAX_EPILOGUE_BUFFERS = 3, 4
# The epilogue's barriers are padded to the alignment of its buffers, which is this many rows.
_EPILOGUE_BARRIER_ROWS = 16
_OUTPUT_ELEMENT_BYTES = 2


def ceil_div(size: Any, step: Any) -> Any:
    return -(-size // step)


def accumulators(tile_m: Any, tile_n: Any, pingpong: Any) -> Any:
    """Return the number of 32-bit accumulators that each consumer thread holds."""
    return tile_m * tile_n // (_WARP_GROUP_THREADS * _consumers_per_tile(pingpong))


def register_split(accumulator_count: Any) -> tuple[Any, Any]:
    """Return the registers of a producer thread, and of a consumer with so many accumulators."""
    moved = _MOVED_REGISTERS * (accumulator_count >= _MANY_ACCUMULATORS)
    return _PRODUCER_REGISTERS - 2 * moved, _CONSUMER_REGISTERS + moved


def spills(accumulator_count: Any) -> Any:
    """Say whether a consumer with so many accumulators needs more registers than it gets."""
    _, consumer_registers = register_split(accumulator_count)
    return accumulator_count + _WORKING_REGISTERS > consumer_registers


def epilogue_bytes(tile_m: Any, tile_n: Any, pingpong: Any) -> Any:
    """Return the shared memory of the TMA epilogue, for 16-bit C and D, which share buffers."""
    # The epilogue writes a tile in subtiles of this size.
    rows = _WARP_GROUP_ROWS * _consumers_per_tile(pingpong)
    columns = np.gcd(np.minimum(tile_n, _MAX_EPILOGUE_COLUMNS), tile_n)
    subtiles = ceil_div(tile_m, rows) * (tile_n // columns)
    # A tile that fits in a single subtile takes one buffer fewer.
    is_single_subtile = tile_m * tile_n <= rows * columns
    buffers = np.clip(subtiles, _MIN_EPILOGUE_BUFFERS, _MAX_EPILOGUE_BUFFERS) - is_single_subtile
    return (buffers * rows + _EPILOGUE_BARRIER_ROWS) * columns * _OUTPUT_ELEMENT_BYTES


def stages(tile_m: Any, tile_n: Any, tile_k: Any, element_bytes: Any, reserved_bytes: Any) -> Any:
    """Return how many pairs of tiles of A and B fit in shared memory beside `reserved_bytes`."""
    stage_bytes = _aligned((tile_m + tile_n) * tile_k * element_bytes) + _STAGE_BARRIER_BYTES
    return np.maximum(SHARED_BYTES - _aligned(reserved_bytes), 0) // stage_bytes


def _consumers_per_tile(pingpong: Any) -> Any:
    return 2 - pingpong


def _aligned(size: Any) -> Any:
    return ceil_div(size, _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
