"""The registers, pipeline stages and waves of a tile, and a ranking of tiles without a model."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput
from heurcache.families.table.values import Value, folded, plain
from heurcache.gemm import formulas

# A tile's sides are multiples of what the consumers cover in one instruction.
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

# `sm90_tiles` lists the tiles of these sizes.
_MAX_LISTED_SIDE = 256
_LISTED_N_STEP = 16  # The instruction takes any multiple of 8, but the TMA epilogue does not.
_LISTED_K_BYTES = 128  # This is one row of the widest shared-memory swizzle.

_MIN_STAGES = 2

# The costs of loading one element of A or B, and of storing one element of the output, counted in
# multiply-adds. They are rounded from the H100's peak rates, and were not fitted to timings.
_LOAD_COST = 64
_STORE_COST = 128
# With only two stages the loads can hardly run ahead, so the main loop is this much slower.
_TWO_STAGE_SLOWDOWN = 1.1


@dataclass(frozen=True)
class Registers:
    """The registers of each producer thread and of each consumer thread.

    `accumulators` is how many of a consumer's registers hold the output tile, and `spills` says
    whether a consumer needs more registers than it gets.
    """

    producer: int
    consumer: int
    spills: bool
    accumulators: int


@dataclass(frozen=True)
class Waves:
    """How a GEMM's output tiles fill the GPU. In one wave, each SM computes one tile.

    `efficiency` is the share of all the waves' capacity that goes to neither padding nor idle SMs.
    """

    tiles: int
    waves: int
    efficiency: float


def sm90_registers(tile_m: int, tile_n: int, schedule: str) -> Registers:
    """Return CUTLASS's register split for a tile with 32-bit accumulators.

    `schedule` is `cooperative` or `pingpong`. Raises `InvalidInput` if it cannot run the tile.
    """
    accumulators = formulas.accumulators(*_checked_tile(tile_m, tile_n, schedule))
    producer, consumer = formulas.register_split(accumulators)
    return Registers(producer, consumer, formulas.spills(accumulators), accumulators)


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
    element_bytes = _element_bytes(dtype)
    tile_k = _integer("tile_k", tile_k, step=_K_STEP_BYTES // element_bytes, maximum=_MAX_TILE)
    if epilogue_bytes is None:
        epilogue_bytes = formulas.epilogue_bytes(tile_m, tile_n, pingpong)
    reserved = _integer("epilogue_bytes", epilogue_bytes, minimum=0)
    return int(formulas.stages(tile_m, tile_n, tile_k, element_bytes, reserved))


def wave_quantisation(
    m: int, n: int, tile_m: int, tile_n: int, *, sm_count: int = formulas.H100_SMS, batch: int = 1
) -> Waves:
    """Return how many tiles, and how many waves of tiles, `batch` outputs of m by n take."""
    m, n, batch = _integer("m", m), _integer("n", n), _integer("batch", batch)
    tile_m, tile_n = _integer("tile_m", tile_m), _integer("tile_n", tile_n)
    sm_count = _integer("sm_count", sm_count)
    tiles = batch * formulas.ceil_div(m, tile_m) * formulas.ceil_div(n, tile_n)
    waves = formulas.ceil_div(tiles, sm_count)
    return Waves(tiles, waves, batch * m * n / (waves * sm_count * tile_m * tile_n))


def _element_bytes(dtype: object) -> int:
    """Return an element's size, given `fp16`, `half`, `torch.float16` or such a dtype itself."""
    size = _ELEMENT_BYTES.get(folded(plain(dtype)))
    if size is None:
        raise InvalidInput(
            f"dtype {brief(dtype)} is not one of {', '.join(map(str, _ELEMENT_BYTES))}"
        )
    return size


def _integer(
    name: str, value: Any, *, minimum: int = 1, step: int = 1, maximum: int = _MAX_SIZE
) -> int:
    """Return `value` as an `int`, or raise `InvalidInput` naming it."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InvalidInput(f"{name} must be a whole number, not {brief(value)}")
    number = int(value)
    if not minimum <= number <= maximum:
        raise InvalidInput(f"{name} must be from {minimum} to {maximum}, not {brief(number)}")
    if number % step:
        raise InvalidInput(f"{name} must be a multiple of {step}, not {number}")
    return number


def _checked_tile(tile_m: int, tile_n: int, schedule: str) -> tuple[int, int, bool]:
    """Return the tile's sides as plain integers, and whether the schedule is pingpong."""
    name = schedule.lower() if isinstance(schedule, str) else None
    if name not in _M_STEPS:
        raise InvalidInput(f"schedule {brief(schedule)} is not {' or '.join(_M_STEPS)}")
    return (
        _integer(f"a {name} tile_m", tile_m, step=_M_STEPS[name], maximum=_MAX_TILE),
        _integer("tile_n", tile_n, step=_N_STEP, maximum=_MAX_TILE),
        name == "pingpong",
    )


class Tile(NamedTuple):
    """A tile's sizes, and its schedule: `cooperative` or `pingpong`."""

    m: int
    n: int
    k: int
    schedule: str


def sm90_tiles(*, dtype: object = "fp16") -> Iterator[Tile]:
    """Yield each tile of up to 256 by 256 that does not spill and has two stages or more."""
    tile_k = _LISTED_K_BYTES // _element_bytes(dtype)
    tiles = (
        Tile(tile_m, tile_n, tile_k, schedule)
        for schedule, m_step in _M_STEPS.items()
        for tile_m in range(m_step, _MAX_LISTED_SIDE + 1, m_step)
        for tile_n in range(_LISTED_N_STEP, _MAX_LISTED_SIDE + 1, _LISTED_N_STEP)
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
    """Return a tile's registers, stages and waves by name, as columns for a table of timings."""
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
    """Return `tiles`, or all of `sm90_tiles`, fastest first for (m, k) times (k, n).

    The times are estimates. Tiles that spill come after all that do not, and tiles that do not fit
    in shared memory come last.
    """
    k = _integer("k", k)

    def cost(tile: Tile) -> tuple[bool, bool, float]:
        faults = _faults(tile, dtype)
        waves = wave_quantisation(m, n, tile.m, tile.n, sm_count=sm_count, batch=batch).waves
        depth = formulas.ceil_div(k, tile.k) * tile.k
        mainloop: float = (tile.m * tile.n + _LOAD_COST * (tile.m + tile.n)) * depth
        if sm90_stages(*tile, dtype=dtype) == _MIN_STAGES:
            mainloop *= _TWO_STAGE_SLOWDOWN
        store = _STORE_COST * tile.m * tile.n
        if tile.schedule.lower() == "pingpong":  # One warp group stores while the other multiplies.
            return *faults, waves * max(mainloop, store) + min(mainloop, store)
        return *faults, waves * (mainloop + store)

    if tiles is not None and not isinstance(tiles, Iterable):
        raise InvalidInput(f"tiles must be a list of tiles, not {brief(tiles)}")
    return sorted(sm90_tiles(dtype=dtype) if tiles is None else map(_as_tile, tiles), key=cost)


def _faults(tile: Tile, dtype: object) -> tuple[bool, bool]:
    """Say whether the tile is too large for shared memory, and whether it spills registers."""
    too_large = sm90_stages(*tile, dtype=dtype) < _MIN_STAGES
    return too_large, sm90_registers(tile.m, tile.n, tile.schedule).spills


def _as_tile(tile: object) -> Tile:
    if not isinstance(tile, (tuple, list)) or len(tile) != len(Tile._fields):
        raise InvalidInput(f"a tile is (m, n, k, schedule), not {brief(tile)}")
    return Tile(*tile)
