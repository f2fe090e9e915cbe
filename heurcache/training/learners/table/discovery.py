"""Which columns of a configuration tile which sizes of a problem, by names and by timings."""

from collections.abc import Iterator, Sequence
from itertools import chain, combinations, islice, product
from typing import NamedTuple

import numpy as np

from heurcache._runtime.arrays import Floats
from heurcache.devices.gpus import usual_gpu
from heurcache.devices.names import Arch
from heurcache.formats.tables.table import Indexes
from heurcache.training.learners.table import roles
from heurcache.training.learners.table.evidence import Evidence
from heurcache.training.learners.table.roles import Columns
from heurcache.training.learners.table.tiling import Cut, Grid, Matmul, Tiling

_MAX_CUTS = 6
_MAX_OPTIONS_TRIED = 400
_MAX_GRID_AXES = 3
# A column with fewer values than this is a kind of problem rather than a size.
_MIN_SIZE_VALUES = 4
_MIN_TILE_VALUES = 2
# The numbers of compute units to try where the timings have to tell.
_COMPUTE_UNIT_COUNTS = (*range(2, 161, 2), 170, 188, 228, 256, 304)


class DeviceLimits(NamedTuple):
    """What a GPU has to run blocks on."""

    compute_units: int
    shared_bytes: int


_UNKNOWN_DEVICE = DeviceLimits(compute_units=128, shared_bytes=64 * 1024)


def limits_of_arch(arch: Arch) -> DeviceLimits:
    """Return the compute units and the shared memory of the arch's commonest GPU."""
    gpu = usual_gpu(arch.name)
    return DeviceLimits(gpu.compute_units, gpu.shared_bytes) if gpu else _UNKNOWN_DEVICE


def discover(
    problem: Columns, config: Columns, problem_of: Indexes, losses: Floats, arch: Arch
) -> Tiling:
    """Find the tiling that explains a sample of timed pairs.

    Pair i is row i of both `problem` and `config`. It belongs to the problem `problem_of[i]`, and
    its log time is `losses[i]` above the best of that problem.
    """
    units, shared_bytes = limits_of_arch(arch)
    units_param = problem.find(roles.COMPUTE_UNITS)
    if units_param is not None:
        units = int(np.median(problem.positive(units_param)))
    units = arch.compute_units or units
    split = config.find(roles.SPLIT_K)
    sizes = problem.whole_numbers(_MIN_SIZE_VALUES)
    named = dict(roles.cuts_by_name(problem, config))
    evidence = Evidence(problem, config, problem_of, losses)

    # Cuts that the names show are taken on trust. Any others must explain some of the losses.
    cuts = list(dict.fromkeys(named.values()))
    for cut in cuts:
        evidence.take(cut)
    tiles = config.whole_numbers(_MIN_TILE_VALUES)
    possible = [Cut(size, tile) for size, tile in product(sizes, tiles)][:_MAX_OPTIONS_TRIED]
    likely = evidence.ranked([cut for cut in possible if cut not in cuts])[: 2 * _MAX_CUTS]
    while len(cuts) < _MAX_CUTS and (found := evidence.take_best(likely)):
        cuts.append(found)

    matmul = None
    grids: list[Grid] = []
    if "m" in named and "n" in named and named["m"] != named["n"]:
        matmul = Matmul(
            Grid((named["m"], named["n"]), units, roles.batch_param(problem), split),
            depth=named.get("k"),
            bits=problem.find(roles.ELEMENT_BITS),
            stages=config.find(roles.STAGES),
            warps=config.find(roles.WARPS),
            pingpong=roles.pingpong_param(config),
            shared_bytes=shared_bytes,
        )
        evidence.take(matmul.grid)
        grids.append(matmul.grid)
        likely_grids = [matmul.grid]
    else:
        # Waves may show in the timings even where the padding of no single axis does.
        pool = list(dict.fromkeys(cuts + likely))[: _MAX_CUTS + 2]
        options = islice(_possible_grids(pool, units, sizes, split), _MAX_OPTIONS_TRIED)
        likely_grids = evidence.ranked(options)[:1]

    # A stated count of compute units is trusted. The arch alone leaves it open: sm90 has 114 SMs
    # or 132, for example.
    is_stated = arch.compute_units is not None or units_param is not None
    counts = [units] if is_stated else _COMPUTE_UNIT_COUNTS
    variants = [grid._replace(units=count) for grid in likely_grids for count in counts]
    if best_grid := evidence.take_best(variants):
        grids.append(best_grid)
    all_cuts = dict.fromkeys(chain(cuts, *(grid.cuts for grid in grids)))
    return Tiling(list(all_cuts), grids, matmul)


def _possible_grids(
    cuts: Sequence[Cut], units: int, sizes: list[int], split: int | None
) -> Iterator[Grid]:
    """Yield grids of cuts that share no size and no tile, with and without a size as the batch."""
    for axis_count in range(1, _MAX_GRID_AXES + 1):
        for axes in combinations(cuts, axis_count):
            cut_sizes, tiles = {cut.size for cut in axes}, {cut.tile for cut in axes}
            if len(cut_sizes) == len(tiles) == axis_count:
                batches = [size for size in sizes[:_MAX_CUTS] if size not in cut_sizes]
                for batch in (None, *batches):
                    yield Grid(axes, units, batch, split)
