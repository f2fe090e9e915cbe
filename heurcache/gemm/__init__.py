"""What limits a tile of CUTLASS's warp-specialised GEMM on SM90, and a ranking from that alone."""

from heurcache.gemm.limits import Registers, Waves, sm90_registers, sm90_stages, wave_quantisation
from heurcache.gemm.tiles import Tile, sm90_features, sm90_rank, sm90_tiles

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
