"""Registers, shared-memory stages and waves of one tile."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput
from heurcache.gemm import formulas

# The rows that each schedule's consumers cover in one instruction.
M_STEPS = {"cooperative": 128, "pingpong": 64}
_N_STEP = 8
_K_STEP_BYTES = 32
_ELEMENT_BYTES = {"fp16": 2, "bf16": 2, "tf32": 4, "fp32": 4, "fp8": 1, "int8": 1}
_MAX_TILE = 4096
_MAX_SIZE = 2**40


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
    dtype: str = "fp16",
    epilogue_bytes: int | None = None,
) -> int:
    """Return how many pipeline stages fit in shared memory. A kernel needs at least two.

    `epilogue_bytes` is set aside first. The default is what a TMA epilogue takes for 16-bit output.
    """
    tile_m, tile_n, pingpong = _checked_tile(tile_m, tile_n, schedule)
    size = element_bytes(dtype)
    tile_k = whole("tile_k", tile_k, step=_K_STEP_BYTES // size, most=_MAX_TILE)
    if epilogue_bytes is None:
        epilogue_bytes = formulas.epilogue_bytes(tile_m, tile_n, pingpong)
    reserved = whole("epilogue_bytes", epilogue_bytes, least=0)
    return int(formulas.stages(tile_m, tile_n, tile_k, size, reserved))


def wave_quantisation(
    m: int, n: int, tile_m: int, tile_n: int, *, sm_count: int = formulas.H100_SMS, batch: int = 1
) -> Waves:
    """Return how `batch` outputs of m by n fall into tiles, and those into waves of one an SM."""
    m, n, batch = whole("m", m), whole("n", n), whole("batch", batch)
    tile_m, tile_n = whole("tile_m", tile_m), whole("tile_n", tile_n)
    sm_count = whole("sm_count", sm_count)
    tiles = batch * formulas.ceil_div(m, tile_m) * formulas.ceil_div(n, tile_n)
    waves = formulas.ceil_div(tiles, sm_count)
    return Waves(tiles, waves, batch * m * n / (waves * sm_count * tile_m * tile_n))


def element_bytes(dtype: str) -> int:
    if not isinstance(dtype, str) or dtype.lower() not in _ELEMENT_BYTES:
        raise InvalidInput(f"dtype {brief(dtype)} is not one of {', '.join(_ELEMENT_BYTES)}")
    return _ELEMENT_BYTES[dtype.lower()]


def whole(name: str, value: Any, *, least: int = 1, step: int = 1, most: int = _MAX_SIZE) -> int:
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
    if spelt not in M_STEPS:
        raise InvalidInput(f"schedule {brief(schedule)} is not {' or '.join(M_STEPS)}")
    return (
        whole(f"a {spelt} tile_m", tile_m, step=M_STEPS[spelt], most=_MAX_TILE),
        whole("tile_n", tile_n, step=_N_STEP, most=_MAX_TILE),
        spelt == "pingpong",
    )
