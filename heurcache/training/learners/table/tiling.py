"""Features that need a problem and a configuration at once: tiles, padding and waves."""

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np

from heurcache.gemm import formulas
from heurcache.onnx_graph.builder import GraphBuilder
from heurcache.training.terms import Linear, Term, clip_each, join, join_sums

_BLOCKS_A_UNIT = (1, 2, 4)
_MOST_RESIDENT_BLOCKS = 16
_THREADS_A_UNIT = 2048
_REGISTERS_A_UNIT = 65536
_WARP_THREADS = 32
_GROUP_WARPS = 4
_WORKING_REGISTERS = 32
# The most accumulators that a thread of SM90 holds without spilling.
_MOST_HELD = max(held for held in range(256) if not formulas.spills(held))
_USUAL_LOG_BITS = 4

_LARGEST = 2.0**31
_FAR = 64.0  # As a logarithm: beyond any real amount, and within float32.
# Above the error in a sum of logarithms. One element more is noticed in sizes up to 100,000.
_MARGIN = 1.5e-5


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


_Logs = Mapping[int | str, Linear]  # A problem's params by place, a configuration's terms by name.
_Bounded = tuple[Linear, float, float]


class Pairing:
    """Each side gives logarithms to base 2, and a pair's features come from the sum of the two.

    A product of sizes is then a sum, which costs no node. The features are finite for any finite
    rows.
    """

    def __init__(self, tiling: Tiling, problem_width: int) -> None:
        self._tiling, self._problem_width = tiling, problem_width
        sizes = [*(cut.size for cut in tiling.cuts), *(grid.batch for grid in tiling.grids)]
        sizes += [tiling.matmul.bits] if tiling.matmul else []
        self._sizes = sorted({size for size in sizes if size is not None}) or [0]
        graph = GraphBuilder()
        terms = _config_terms(tiling, Term(graph, graph.input("row", 1)))
        self._names: list[int | str] = [*self._sizes, *terms]
        self.width = len(self._names)

    def problem(self, row: Term) -> Linear:
        logs = Linear.of(row, self._problem_width)[self._sizes].log_within(1, _LARGEST)
        return logs.dense(np.eye(len(logs), self.width), 0)

    def config(self, row: Term) -> Term:
        return join([row[[0] * len(self._sizes)] * 0, *_config_terms(self._tiling, row).values()])

    def of_rows(self, problem: Term, config: Term) -> Linear:
        return self.features(Linear.of(self.config(config) + self.problem(problem), self.width))

    def features(self, both: Linear) -> Linear:
        """`both` is the sum of what `problem` and `config` gave."""
        cuts, grids, matmul = self._tiling
        if not cuts:
            return both[0] * 0
        logs: _Logs = {name: both[place] for place, name in enumerate(self._names)}
        ratios = [logs[cut.size] - logs[f"param {cut.tile}"] for cut in cuts]
        loop = _main_loop(matmul, logs) if matmul else []
        rounded = _whole([*ratios, *loop[:1]], loop[1:])
        counts = join_sums(rounded[: len(cuts)])
        fills = join_sums(ratios) - counts
        plain = [counts, fills]
        bounded = [(fills * 4, -4, 0), (fills * 2, -6, 0), _positive(fills * -1), (counts, 0, 3)]

        def a_unit(grid: Grid) -> Linear:
            factors = [counts[cuts.index(cut)] for cut in grid.cuts]
            factors += [] if grid.batch is None else [logs[grid.batch]]
            factors += [] if grid.split is None else [logs[f"param {grid.split}"]]
            return reduce(add, factors) - math.log2(grid.units)

        shares = [a_unit(grid) - math.log2(many) for grid in grids for many in _BLOCKS_A_UNIT]
        if matmul:
            resident = logs["resident"]
            if loop and matmul.stages is not None:
                resident += (rounded[-1] - resident).clip(-_FAR, 0)
            shares += [a_unit(matmul.grid), a_unit(matmul.grid) - resident]
        if shares:
            share, waves = join_sums(shares), join_sums(_whole(shares))
            plain.append(waves)
            bounded += [((share - waves) * 3, -4.5, 0), (share, -_FAR, 0)]
        if matmul:
            area, edge, rounds = logs["area"], logs["edge"], waves[-2]
            plain += [area, edge, area - edge, area - logs["threads"], rounds + area, rounds + edge]
            plain += [logs["spills"], logs["held"], resident, resident + logs["threads"]]
            bounded.append((rounds - resident, -_FAR, 0))
        if loop:
            steps, stages, _ = rounded[len(cuts) :]
            plain += [loop[1], loop[2], steps, stages]
            bounded += [(steps - logs["stages"], -_FAR, 2), (loop[2] * -2, -4, 2)]
            bounded.append(_positive(loop[2] * -1))
        return join_sums([*plain, *clip_each(bounded)])


def _config_terms(tiling: Tiling, row: Term) -> dict[str, Term]:
    """Return the tiles; and for a matmul, what a block holds, and so how many run at once."""
    positive, matmul = row.clip(1, _LARGEST), tiling.matmul
    places = [*(cut.tile for cut in tiling.cuts), *(grid.split for grid in tiling.grids)]
    amounts = {f"param {place}": positive[place] for place in places if place is not None}
    if matmul is None:
        return {name: one.log2() for name, one in amounts.items()}
    tile_m, tile_n = (positive[cut.tile] for cut in matmul.grid.cuts)
    area = tile_m * tile_n
    if matmul.warps is not None:
        threads = positive[matmul.warps] * _WARP_THREADS
    else:  # As `formulas.accumulators`: two warp groups share a tile, unless they play pingpong.
        threads = area * 0 + 2 * _GROUP_WARPS * _WARP_THREADS
        for flag in matmul.pingpong:
            threads /= row[flag].clip(0, 1) + 1
    held = area / threads
    registers = (held + _WORKING_REGISTERS).at_most(256) * threads
    resident = (_REGISTERS_A_UNIT / registers).at_most(_THREADS_A_UNIT / threads)
    amounts |= {
        "area": area,
        "edge": tile_m + tile_n,
        "threads": threads,
        "resident": resident.floor().clip(1, _MOST_RESIDENT_BLOCKS),
        "stages": area * 0 + 1 if matmul.stages is None else positive[matmul.stages],
    }
    logs = {name: one.log2() for name, one in amounts.items()}
    return logs | {"spills": held.exceeds(_MOST_HELD) * 2, "held": held.at_most(_LARGEST) / 128}


def _main_loop(matmul: Matmul, logs: _Logs) -> list[Linear]:
    """Return a block's steps, and the stages and the blocks that shared memory has room for."""
    if matmul.depth is None:
        return []
    tile_k = logs[f"param {matmul.depth.tile}"]
    steps = logs[matmul.depth.size] - tile_k - logs.get(f"param {matmul.grid.split}", 0)
    bits = _USUAL_LOG_BITS if matmul.bits is None else logs[matmul.bits]
    stages = (logs["edge"] + tile_k + bits) * -1 + math.log2(8 * matmul.shared_bytes)
    return [steps, stages, stages - logs["stages"]]


def _whole(up: Sequence[Linear], down: Sequence[Linear] = ()) -> list[Linear]:
    """Round some amounts up and some down, to at least 1. All are logarithms, and so inexact."""
    logs = join_sums([*(one - _MARGIN for one in up), *down])
    amounts = (logs * math.log(2)).apply("Clip", -_MARGIN, _FAR).apply("Exp")
    if down:
        amounts += [0] * len(up) + [-0.999] * len(down)
    rounded = Linear.of(amounts.ceil().apply("Log"), len(logs)) / math.log(2)
    return [rounded[place] for place in range(len(logs))]


def _positive(log: Linear) -> _Bounded:
    return log / _MARGIN - 1, 0, 2
