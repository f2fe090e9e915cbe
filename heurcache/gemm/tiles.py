"""The tiles that SM90 can run, and their order for a problem when there is no model."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput
from heurcache.gemm.formulas import H100_SMS, ceil_div
from heurcache.gemm.limits import (
    M_STEPS,
    element_bytes,
    sm90_registers,
    sm90_stages,
    wave_quantisation,
    whole,
)

_LARGEST_SIDE = 256
_N_STEP = 16  # The instruction takes any multiple of 8, but the TMA epilogue does not.
_K_BYTES = 128  # One row of the widest shared-memory swizzle.
_LEAST_STAGES = 2

# Costs, in multiply-adds. They are rounded from the H100's peak rates, not fitted to timings.
_LOAD_COST = 64  # One element of A or B.
_STORE_COST = 128  # One element of the output.
_SHALLOW_PIPELINE = 1.1  # With two stages, the loads can hardly run ahead.


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    schedule: str


def sm90_tiles(*, dtype: str = "fp16") -> Iterator[Tile]:
    """Yield each tile of up to 256 by 256 that does not spill and has two stages or more."""
    tile_k = _K_BYTES // element_bytes(dtype)
    tiles = (
        Tile(tile_m, tile_n, tile_k, schedule)
        for schedule, m_step in M_STEPS.items()
        for tile_m in range(m_step, _LARGEST_SIDE + 1, m_step)
        for tile_n in range(_N_STEP, _LARGEST_SIDE + 1, _N_STEP)
    )
    return (tile for tile in tiles if not any(_faults(tile, dtype)))


def sm90_features(
    m: int, n: int, tile: Tile, *, dtype: str = "fp16", sm_count: int = H100_SMS, batch: int = 1
) -> dict[str, float]:
    """Return a tile's limits for a problem by name, as columns for a table of timings."""
    tile = _as_tile(tile)
    registers = sm90_registers(tile.m, tile.n, tile.schedule)
    waves = wave_quantisation(m, n, tile.m, tile.n, sm_count=sm_count, batch=batch)
    return {
        "accumulators": registers.accumulators,
        "consumer_registers": registers.consumer,
        "spills": registers.spills,
        "stages": sm90_stages(*tile, dtype=dtype),
        "tiles": waves.tiles,
        "waves": waves.waves,
        "wave_efficiency": waves.efficiency,
    }


def sm90_rank(
    m: int,
    n: int,
    k: int,
    tiles: Iterable[Tile] | None = None,
    *,
    dtype: str = "fp16",
    sm_count: int = H100_SMS,
    batch: int = 1,
) -> list[Tile]:
    """Return `tiles`, or all of `sm90_tiles`, by estimated time for (m, k) times (k, n).

    Those that spill follow all that do not, and those that do not fit in shared memory come last.
    """
    k = whole("k", k)

    def cost(tile: Tile) -> tuple[bool, bool, float]:
        faults = _faults(tile, dtype)
        waves = wave_quantisation(m, n, tile.m, tile.n, sm_count=sm_count, batch=batch).waves
        depth = ceil_div(k, tile.k) * tile.k
        mainloop: float = (tile.m * tile.n + _LOAD_COST * (tile.m + tile.n)) * depth
        if sm90_stages(*tile, dtype=dtype) == _LEAST_STAGES:
            mainloop *= _SHALLOW_PIPELINE
        store = _STORE_COST * tile.m * tile.n
        if tile.schedule.lower() == "pingpong":  # One warp group stores while the other multiplies.
            return *faults, waves * max(mainloop, store) + min(mainloop, store)
        return *faults, waves * (mainloop + store)

    if tiles is not None and not isinstance(tiles, Iterable):
        raise InvalidInput(f"tiles must be a list of tiles, not {brief(tiles)}")
    return sorted(sm90_tiles(dtype=dtype) if tiles is None else map(_as_tile, tiles), key=cost)


def _faults(tile: Tile, dtype: str) -> tuple[bool, bool]:
    """Say whether it has too few stages, and whether it spills."""
    too_large = sm90_stages(*tile, dtype=dtype) < _LEAST_STAGES
    return too_large, sm90_registers(tile.m, tile.n, tile.schedule).spills


def _as_tile(tile: object) -> Tile:
    if not isinstance(tile, (tuple, list)) or len(tile) != len(Tile._fields):
        raise InvalidInput(f"a tile is (m, n, k, schedule), not {brief(tile)}")
    return Tile(*tile)
