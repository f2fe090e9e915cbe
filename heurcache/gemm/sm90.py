"""Registers, stages and waves of one tile, and the tiles' order when there is no model."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput
from heurcache.families.table.values import Value, folded, plain
from heurcache.gemm import formulas

# The rows that each schedule's consumers cover in one instruction.
_M_STEPS = {"cooperative": 128, "pingpong": 64}
_N_STEP = 8
_K_STEP_BYTES = 32
_ELEMENT_BYTES: dict[Value, int] = {
    **dict.fromkeys(("fp16", "bf16"), 2),
    **dict.fromkeys(("tf32", "fp32"), 4),
    **dict.fromkeys(("fp8", "fp8e4m3", "fp8e5m2", "int8", "uint8"), 1),
}
_MAX_TILE = 4096
_MAX_SIZE = 2**40

_LARGEST_SIDE = 256
_LISTED_N_STEP = 16  # The instruction takes any multiple of 8, but the TMA epilogue does not.
_K_BYTES = 128  # One row of the widest shared-memory swizzle.
_LEAST_STAGES = 2

# Costs, in multiply-adds. They are rounded from the H100's peak rates, not fitted to timings.
_LOAD_COST = 64  # One element of A or B.
_STORE_COST = 128  # One element of the output.
_SHALLOW_PIPELINE = 1.1  # With two stages, the loads can hardly run ahead.


@dataclass(frozen=True)
class Registers:
    """Registers a thread in each role, and whether the consumers need more than they get."""

    producer: int
    consumer: int
    spills: bool
    accumulators: int


@dataclass(frozen=True)
class Waves:
    """`efficiency` is the share of all waves' work that is neither padding nor an idle SM."""

    tiles: int
    waves: int
    efficiency: float


def sm90_registers(tile_m: int, tile_n: int, schedule: str) -> Registers:
    """Return CUTLASS's register split for a tile with 32-bit accumulators.

    `schedule` is `cooperative` or `pingpong`. A tile that it cannot run raises a `HeurcacheError`.
    """
    held = formulas.accumulators(*_checked_tile(tile_m, tile_n, schedule))
    return Registers(*formulas.register_split(held), formulas.spills(held), held)


def sm90_stages(
    tile_m: int,
    tile_n: int,
    tile_k: int,
    schedule: str,
    *,
    dtype: object = "fp16",
    epilogue_bytes: int | None = None,
) -> int:
    """Return how many pipeline stages fit in shared memory. A kernel needs at least two.

    `epilogue_bytes` is set aside first. The default is what a TMA epilogue takes for 16-bit output.
    """
    tile_m, tile_n, pingpong = _checked_tile(tile_m, tile_n, schedule)
    size = _element_bytes(dtype)
    tile_k = _whole("tile_k", tile_k, step=_K_STEP_BYTES // size, most=_MAX_TILE)
    if epilogue_bytes is None:
        epilogue_bytes = formulas.epilogue_bytes(tile_m, tile_n, pingpong)
    reserved = _whole("epilogue_bytes", epilogue_bytes, least=0)
    return int(formulas.stages(tile_m, tile_n, tile_k, size, reserved))


def wave_quantisation(
    m: int, n: int, tile_m: int, tile_n: int, *, sm_count: int = formulas.H100_SMS, batch: int = 1
) -> Waves:
    """Return how `batch` outputs of m by n fall into tiles, and those into waves of one an SM."""
    m, n, batch = _whole("m", m), _whole("n", n), _whole("batch", batch)
    tile_m, tile_n = _whole("tile_m", tile_m), _whole("tile_n", tile_n)
    sm_count = _whole("sm_count", sm_count)
    tiles = batch * formulas.ceil_div(m, tile_m) * formulas.ceil_div(n, tile_n)
    waves = formulas.ceil_div(tiles, sm_count)
    return Waves(tiles, waves, batch * m * n / (waves * sm_count * tile_m * tile_n))


def _element_bytes(dtype: object) -> int:
    """A type is spelt as in a table: `fp16`, `half`, `torch.float16` or the dtype itself."""
    size = _ELEMENT_BYTES.get(folded(plain(dtype)))
    if size is None:
        raise InvalidInput(
            f"dtype {brief(dtype)} is not one of {', '.join(map(str, _ELEMENT_BYTES))}"
        )
    return size


def _whole(name: str, value: Any, *, least: int = 1, step: int = 1, most: int = _MAX_SIZE) -> int:
    """Return `value` as an `int`, or raise `InvalidInput` naming it."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InvalidInput(f"{name} must be a whole number, not {brief(value)}")
    number = int(value)
    if not least <= number <= most:
        raise InvalidInput(f"{name} must be from {least} to {most}, not {brief(number)}")
    if number % step:
        raise InvalidInput(f"{name} must be a multiple of {step}, not {number}")
    return number


def _checked_tile(tile_m: int, tile_n: int, schedule: str) -> tuple[int, int, bool]:
    spelt = schedule.lower() if isinstance(schedule, str) else None
    if spelt not in _M_STEPS:
        raise InvalidInput(f"schedule {brief(schedule)} is not {' or '.join(_M_STEPS)}")
    return (
        _whole(f"a {spelt} tile_m", tile_m, step=_M_STEPS[spelt], most=_MAX_TILE),
        _whole("tile_n", tile_n, step=_N_STEP, most=_MAX_TILE),
        spelt == "pingpong",
    )


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    schedule: str


def sm90_tiles(*, dtype: object = "fp16") -> Iterator[Tile]:
    """Yield each tile of up to 256 by 256 that does not spill and has two stages or more."""
    tile_k = _K_BYTES // _element_bytes(dtype)
    tiles = (
        Tile(tile_m, tile_n, tile_k, schedule)
        for schedule, m_step in _M_STEPS.items()
        for tile_m in range(m_step, _LARGEST_SIDE + 1, m_step)
        for tile_n in range(_LISTED_N_STEP, _LARGEST_SIDE + 1, _LISTED_N_STEP)
    )
    return (tile for tile in tiles if not any(_faults(tile, dtype)))


def sm90_features(
    m: int,
    n: int,
    tile: Tile,
    *,
    dtype: object = "fp16",
    sm_count: int = formulas.H100_SMS,
    batch: int = 1,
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
    dtype: object = "fp16",
    sm_count: int = formulas.H100_SMS,
    batch: int = 1,
) -> list[Tile]:
    """Return `tiles`, or all of `sm90_tiles`, by estimated time for (m, k) times (k, n).

    Those that spill follow all that do not, and those that do not fit in shared memory come last.
    """
    k = _whole("k", k)

    def cost(tile: Tile) -> tuple[bool, bool, float]:
        faults = _faults(tile, dtype)
        waves = wave_quantisation(m, n, tile.m, tile.n, sm_count=sm_count, batch=batch).waves
        depth = formulas.ceil_div(k, tile.k) * tile.k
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


def _faults(tile: Tile, dtype: object) -> tuple[bool, bool]:
    """Say whether it has too few stages, and whether it spills."""
    too_large = sm90_stages(*tile, dtype=dtype) < _LEAST_STAGES
    return too_large, sm90_registers(tile.m, tile.n, tile.schedule).spills


def _as_tile(tile: object) -> Tile:
    if not isinstance(tile, (tuple, list)) or len(tile) != len(Tile._fields):
        raise InvalidInput(f"a tile is (m, n, k, schedule), not {brief(tile)}")
    return Tile(*tile)
