"""The limits on a tile of CUTLASS's warp-specialised GEMM on SM90, and a ranking based on them."""

from heurcache.gemm.sm90 import (
    Registers,
    Tile,
    Waves,
    sm90_features,
    sm90_rank,
    sm90_registers,
    sm90_stages,
    sm90_tiles,
    wave_quantisation,
)

__all__ = [
    "Registers",
    "Tile",
    "Waves",
    "sm90_features",
    "sm90_rank",
    "sm90_registers",
    "sm90_stages",
    "sm90_tiles",
    "wave_quantisation",
]
