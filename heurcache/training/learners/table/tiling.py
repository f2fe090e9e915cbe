"""Features that need a problem and a configuration at once: tiles, padding and waves."""

from collections.abc import Sequence
from typing import NamedTuple

from heurcache.gemm import formulas
from heurcache.training.terms import Term, join

_BLOCKS_A_UNIT = (1, 2, 4)
_MOST_RESIDENT_BLOCKS = 16
_THREADS_A_UNIT = 2048
_REGISTERS_A_UNIT = 65536
_WARP_THREADS = 32
_GROUP_WARPS = 4
_WORKING_REGISTERS = 32
# The most accumulators that a thread of SM90 holds without spilling.
_MOST_HELD = max(held for held in range(256) if not formulas.spills(held))


class Cut(NamedTuple):
    """A problem's param `size` is cut into pieces of a configuration's param `tile`."""

    size: int
    tile: int


class Grid(NamedTuple):
    """The tiles of `cuts`, times a problem's `batch` and a configuration's `split`, on `units`."""

    cuts: tuple[Cut, ...]
    units: int
    batch: int | None = None
    split: int | None = None


class Matmul(NamedTuple):
    """Where a table's columns describe a tiled matrix product. `grid` cuts m and n."""

    grid: Grid
    depth: Cut | None
    bits: int | None
    stages: int | None
    warps: int | None
    pingpong: Sequence[int]
    shared_bytes: int


class Tiling(NamedTuple):
    cuts: Sequence[Cut] = ()
    grids: Sequence[Grid] = ()
    matmul: Matmul | None = None


def pair_features(tiling: Tiling, problem: Term, config: Term) -> Term:
    """Derive the features from the rows of params. They are finite for any finite rows."""
    if not tiling.cuts:
        return problem[0] * 0
    problem, config = _bounded(problem, 1), _bounded(config, 0)
    sizes, tiles = zip(*tiling.cuts, strict=True)
    ratios = problem[sizes] / config[tiles].at_least(1)
    counts = ratios.ceil()
    fills = ratios / counts
    terms = [counts.log2(), fills.log2(), fills * 4, counts.exceeds(ratios), 2 / counts]

    def blocks(grid: Grid) -> Term:
        places = [tiling.cuts.index(cut) for cut in grid.cuts]
        total = counts[places[0]]
        for place in places[1:]:
            total *= counts[place]
        if grid.batch is not None:
            total *= problem[grid.batch]
        if grid.split is not None:
            total *= config[grid.split].at_least(1)
        return total.at_most(2.0**60)

    for grid in tiling.grids:
        terms += _waves(blocks(grid) / [grid.units * many for many in _BLOCKS_A_UNIT])
    if tiling.matmul is not None:
        terms += _matmul(tiling.matmul, problem, config, blocks(tiling.matmul.grid))
    return join(terms)


def _bounded(row: Term, least: int) -> Term:
    """Keep products of a few sizes within float32."""
    return row.at_least(least).at_most(2.0**31)


def _waves(share: Term) -> list[Term]:
    waves = share.ceil()
    return [waves.log2(), share / waves * 4, share.at_most(1).log2()]


def _matmul(matmul: Matmul, problem: Term, config: Term, blocks: Term) -> list[Term]:
    """What a block holds in registers and shared memory, and so how many run at once."""
    positive = config.at_least(1)
    tile_m, tile_n = (positive[cut.tile] for cut in matmul.grid.cuts)
    area, edge = tile_m * tile_n, tile_m + tile_n
    if matmul.warps is not None:
        threads = positive[matmul.warps] * _WARP_THREADS
    else:  # As `formulas.accumulators`: two warp groups share a tile, unless they play pingpong.
        threads = area * 0 + 2 * _GROUP_WARPS * _WARP_THREADS
        for flag in matmul.pingpong:
            threads /= config[flag] + 1
    held = area / threads
    registers = (held + _WORKING_REGISTERS).at_most(256) * threads
    resident = (_REGISTERS_A_UNIT / registers).at_most(_THREADS_A_UNIT / threads)
    waves = (blocks / matmul.grid.units).ceil()
    logs = [area, edge, area / edge, held, waves * area, waves * edge]
    terms = [held.exceeds(_MOST_HELD) * 2, held / 128]
    if matmul.depth is not None:
        tile_k = positive[matmul.depth.tile]
        steps = (problem[matmul.depth.size] / tile_k).ceil()
        if matmul.grid.split is not None:
            steps = (steps / positive[matmul.grid.split]).ceil()
        stage = edge * tile_k * (2 if matmul.bits is None else problem[matmul.bits] / 8)
        logs += [stage, steps, (matmul.shared_bytes / stage).floor().at_least(0.5)]
        if matmul.stages is not None:
            stages = positive[matmul.stages]
            shared = stage * stages / matmul.shared_bytes
            resident = resident.at_most(1 / shared)
            logs += [shared, (steps / stages).at_most(4)]
            terms += [shared.exceeds(1) * 2, shared.at_most(2) * 2]
    resident = resident.floor().at_least(1).at_most(_MOST_RESIDENT_BLOCKS)
    logs += [resident, resident.at_most(waves) * threads]
    terms += _waves(blocks / resident / matmul.grid.units)
    return [*terms, join(logs).at_most(2.0**100).log2()]
