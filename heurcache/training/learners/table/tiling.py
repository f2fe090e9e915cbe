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

# Waves are counted as if a compute unit ran each of these numbers of blocks at once.
_BLOCKS_A_UNIT = (1, 2, 4)

# What a typical GPU has, for estimating how many blocks are resident on a compute unit.
_MAX_RESIDENT_BLOCKS = 16
_THREADS_A_UNIT = 2048
_REGISTERS_A_UNIT = 65536
_MAX_REGISTERS_A_THREAD = 256
_WORKING_REGISTERS = 32  # Those that a thread needs beside its accumulators.
_THREADS_A_WARP = 32
_WARPS_A_GROUP = 4
# The most accumulators that a thread of SM90 holds without spilling.
_MAX_ACCUMULATORS = max(
    count for count in range(_MAX_REGISTERS_A_THREAD) if not formulas.spills(count)
)
_USUAL_ACCUMULATORS = 128
_USUAL_LOG_BITS = 4  # Elements have 16 bits, unless the problem says otherwise.

_MAX_SIZE = 2.0**31
# A logarithm that is beyond any real amount, though its power still fits in a float32.
_HUGE_LOG = 64.0
# This is above the rounding error in a sum of logarithms. It is small enough that one element more
# is noticed in sizes of up to 100,000.
_LOG_MARGIN = 1.5e-5


class Cut(NamedTuple):
    """The problem's param `size` is cut into pieces as long as the configuration's param `tile`."""

    size: int
    tile: int


class Grid(NamedTuple):
    """A kernel's grid, which runs on `units` compute units.

    It has a block for each tile of `cuts`, times the problem's param `batch` and the
    configuration's param `split`.
    """

    cuts: tuple[Cut, ...]
    units: int
    batch: int | None = None
    split: int | None = None


class Matmul(NamedTuple):
    """The params that describe a tiled matrix product. `grid` cuts m and n, and `depth` cuts k."""

    grid: Grid
    depth: Cut | None
    bits: int | None  # A param of the problem. The next three are params of the configuration.
    stages: int | None
    warps: int | None
    pingpong: int | None
    shared_bytes: int


class Tiling(NamedTuple):
    """All that is known of how a table's configurations tile its problems."""

    cuts: Sequence[Cut] = ()
    grids: Sequence[Grid] = ()
    matmul: Matmul | None = None


class _MainLoop(NamedTuple):
    """The logarithms of what a block of a matrix product does along k."""

    steps: Linear
    stages_that_fit: Linear  # In the shared memory, if one block had all of it.
    blocks_that_fit: Linear  # In the shared memory, with the configuration's stages.


# Logarithms to base 2: of a problem's params by index, and of a configuration's terms by name.
_Logs = Mapping[int | str, Linear]
# A feature, with the lowest and the highest value that it is clipped to.
_Clipped = tuple[Linear, float, float]


class PairFeatures:
    """Each side gives `width` logarithms to base 2, and a pair's features come from their sum.

    Each side has zeros in the other's columns. Among logarithms a product of sizes is a sum, which
    costs no node of the graph. The features are finite for any finite rows.
    """

    def __init__(self, tiling: Tiling, problem_width: int) -> None:
        self._tiling, self._problem_width = tiling, problem_width
        sizes = [*(cut.size for cut in tiling.cuts), *(grid.batch for grid in tiling.grids)]
        if tiling.matmul:
            sizes.append(tiling.matmul.bits)
        self._sizes = sorted({size for size in sizes if size is not None}) or [0]
        scratch = GraphBuilder()  # Only the names of the configuration's terms are needed here.
        config_terms = _config_terms(tiling, Term(scratch, scratch.input("row", 1)))
        self._names: list[int | str] = [*self._sizes, *config_terms]
        self.width = len(self._names)

    def problem_logs(self, row: Term) -> Linear:
        """Return the problem's share of the sum."""
        logs = Linear.of(row, self._problem_width)[self._sizes].log_within(1, _MAX_SIZE)
        return logs.dense(np.eye(len(logs), self.width), 0)

    def config_logs(self, row: Term) -> Term:
        """Return the configuration's share of the sum."""
        zeros = row[[0] * len(self._sizes)] * 0
        return join([zeros, *_config_terms(self._tiling, row).values()])

    def of_rows(self, problem: Term, config: Term) -> Linear:
        """Return the features of pairs, from the rows of their two sides."""
        summed = self.config_logs(config) + self.problem_logs(problem)
        return self.of_summed_logs(Linear.of(summed, self.width))

    def of_summed_logs(self, summed: Linear) -> Linear:
        """Return the features of pairs. Nearly every value here is a logarithm."""
        cuts, grids, matmul = self._tiling
        if not cuts:
            return summed[0] * 0
        logs: _Logs = {name: summed[index] for index, name in enumerate(self._names)}
        ratios = [logs[cut.size] - logs[_param(cut.tile)] for cut in cuts]
        exact_loop = _main_loop(matmul, logs) if matmul else None
        loop = None
        if exact_loop:
            steps, stages_that_fit, blocks_that_fit = exact_loop
            rounded = _rounded(up=[*ratios, steps], down=[stages_that_fit, blocks_that_fit])
            loop = _MainLoop(*rounded[len(cuts) :])
        else:
            rounded = _rounded(up=ratios)

        # The tiles along each cut, and the share of them that is not padding.
        tile_counts = join_sums(rounded[: len(cuts)])
        fills = join_sums(ratios) - tile_counts
        plain = [tile_counts, fills]
        clipped = [(fills * 4, -4, 0), (fills * 2, -6, 0), _if_positive(fills * -1)]
        clipped.append((tile_counts, 0, 3))

        def blocks_a_unit(grid: Grid) -> Linear:
            factors = [tile_counts[cuts.index(cut)] for cut in grid.cuts]
            if grid.batch is not None:
                factors.append(logs[grid.batch])
            if grid.split is not None:
                factors.append(logs[_param(grid.split)])
            return reduce(add, factors) - math.log2(grid.units)

        # The waves of blocks, under each guess at how many blocks a compute unit runs at once.
        guesses = [blocks_a_unit(g) - math.log2(count) for g in grids for count in _BLOCKS_A_UNIT]
        if matmul:
            resident = logs["resident"]
            if loop and matmul.stages is not None:  # The shared memory may hold fewer blocks.
                resident += (loop.blocks_that_fit - resident).clip(-_HUGE_LOG, 0)
            guesses += [blocks_a_unit(matmul.grid), blocks_a_unit(matmul.grid) - resident]
        if guesses:
            waves, whole_waves = join_sums(guesses), join_sums(_rounded(up=guesses))
            plain.append(whole_waves)
            clipped += [((waves - whole_waves) * 3, -4.5, 0), (waves, -_HUGE_LOG, 0)]

        if matmul:
            rounds = whole_waves[-2]  # The blocks that the busiest compute unit runs.
            area, edge, threads = logs["area"], logs["edge"], logs["threads"]
            plain += [area, edge, area - edge, area - threads, rounds + area, rounds + edge]
            plain += [logs["spills"], logs["accumulators"], resident, resident + threads]
            clipped.append((rounds - resident, -_HUGE_LOG, 0))
        if exact_loop and loop:
            plain += [exact_loop.stages_that_fit, exact_loop.blocks_that_fit]
            plain += [loop.steps, loop.stages_that_fit]
            clipped.append((loop.steps - logs["stages"], -_HUGE_LOG, 2))
            clipped.append((exact_loop.blocks_that_fit * -2, -4, 2))
            clipped.append(_if_positive(exact_loop.blocks_that_fit * -1))
        return join_sums([*plain, *clip_each(clipped)])


def _param(index: int | None) -> str:
    """Name the term that holds the logarithm of one of a configuration's params."""
    return f"param {index}"


def _config_terms(tiling: Tiling, row: Term) -> dict[str, Term]:
    """Return the logs of the tiles and splits, and for a matrix product those of a block's needs.

    Two of the terms, "spills" and "accumulators", are not logarithms.
    """
    sizes, matmul = row.clip(1, _MAX_SIZE), tiling.matmul
    params = [*(cut.tile for cut in tiling.cuts), *(grid.split for grid in tiling.grids)]
    amounts = {_param(index): sizes[index] for index in params if index is not None}
    if matmul is None:
        return {name: amount.log2() for name, amount in amounts.items()}

    tile_m, tile_n = (sizes[cut.tile] for cut in matmul.grid.cuts)
    area = tile_m * tile_n
    if matmul.warps is not None:
        threads = sizes[matmul.warps] * _THREADS_A_WARP
    else:
        # As in `formulas.accumulators`, two warp groups share a tile unless they play pingpong.
        threads = area * 0 + 2 * _WARPS_A_GROUP * _THREADS_A_WARP
        if matmul.pingpong is not None:
            threads /= row[matmul.pingpong].clip(0, 1) + 1
    accumulators = area / threads
    registers = (accumulators + _WORKING_REGISTERS).at_most(_MAX_REGISTERS_A_THREAD) * threads
    resident = (_REGISTERS_A_UNIT / registers).at_most(_THREADS_A_UNIT / threads)
    amounts |= {
        "area": area,
        "edge": tile_m + tile_n,
        "threads": threads,
        "resident": resident.floor().clip(1, _MAX_RESIDENT_BLOCKS),
        "stages": area * 0 + 1 if matmul.stages is None else sizes[matmul.stages],
    }
    terms = {name: amount.log2() for name, amount in amounts.items()}
    terms["spills"] = accumulators.exceeds(_MAX_ACCUMULATORS) * 2
    terms["accumulators"] = accumulators.at_most(_MAX_SIZE) / _USUAL_ACCUMULATORS
    return terms


def _main_loop(matmul: Matmul, logs: _Logs) -> _MainLoop | None:
    """Return the main loop's amounts before rounding, or `None` if no column cuts k."""
    if matmul.depth is None:
        return None
    tile_k = logs[_param(matmul.depth.tile)]
    steps = logs[matmul.depth.size] - tile_k - logs.get(_param(matmul.grid.split), 0)
    element_bits = _USUAL_LOG_BITS if matmul.bits is None else logs[matmul.bits]
    stage_bits = logs["edge"] + tile_k + element_bits
    stages_that_fit = stage_bits * -1 + math.log2(8 * matmul.shared_bytes)
    return _MainLoop(steps, stages_that_fit, stages_that_fit - logs["stages"])


def _rounded(up: Sequence[Linear], down: Sequence[Linear] = ()) -> list[Linear]:
    """Round some amounts up and some down, to whole numbers of at least 1.

    The arguments and the results are logarithms, and so they are inexact.
    """
    logs = join_sums([*(log - _LOG_MARGIN for log in up), *down])
    amounts = (logs * math.log(2)).apply("Clip", -_LOG_MARGIN, _HUGE_LOG).apply("Exp")
    if down:  # Taking off nearly 1 lets the same Ceil node round these down.
        amounts += [0] * len(up) + [-0.999] * len(down)
    rounded = Linear.of(amounts.ceil().apply("Log"), len(logs)) / math.log(2)
    return [rounded[index] for index in range(len(logs))]


def _if_positive(log: Linear) -> _Clipped:
    """Return a flag, which is 2 where `log` is above its rounding error and else 0."""
    return log / _LOG_MARGIN - 1, 0, 2
