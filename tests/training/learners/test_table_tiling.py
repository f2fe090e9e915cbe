import math

import numpy as np
import pytest

from heurcache.devices.names import Arch
from heurcache.gemm import formulas
from heurcache.training.learners.table import columns
from heurcache.training.learners.table.discovery import discover
from heurcache.training.learners.table.roles import Columns
from heurcache.training.learners.table.tiling import Cut, Grid, PairFeatures, Tiling
from heurcache.training.terms import compiled


def tiling_of(problems, configs, log_time, arch="sm90"):
    """Return the tiling found in every pair of these, and the columns of the two sides."""
    pairs = [(problem, config) for problem in problems for config in configs]
    sides = []
    for mappings in zip(*pairs, strict=True):
        side = columns.describe(mappings)
        sides.append(Columns.of(side, columns.rows_of(side, mappings)))
    times = np.float32([log_time(*pair) for pair in pairs]).reshape(len(problems), -1)
    problem_of = np.repeat(np.arange(len(problems)), len(configs))
    losses = (times - times.min(axis=1, keepdims=True)).ravel()
    return discover(*sides, problem_of, losses, Arch(arch)), sides


def test_tiles_and_compute_units_are_found_without_names():
    sizes = np.random.default_rng(0).integers(20, 3000, (200, 3)).tolist()
    configs = [{"u": u, "v": v, "w": w} for u in (2, 3) for v in (32, 128) for w in (64, 96, 256)]

    def log_time(problem, config):
        blocks = math.ceil(problem["a"] / config["w"]) * math.ceil(problem["c"] / config["v"])
        return math.log(math.ceil(blocks / 114) * config["v"] * config["w"])

    tiling, _ = tiling_of([dict(zip("abc", s, strict=True)) for s in sizes], configs, log_time)
    assert ({Cut(0, 2), Cut(2, 1)}, 114) in [(set(grid.cuts), grid.units) for grid in tiling.grids]


@pytest.mark.parametrize(
    "config",
    [
        lambda m, n: {"BLOCK_SIZE_M": m, "BLOCK_SIZE_N": n},
        lambda m, n: {"bm": m, "bn": n},
        lambda m, n: {"MPerBlock": m, "NPerBlock": n},
        lambda m, n: {"tile_shape": f"{m}x{n}x64"},
    ],
)
def test_tiles_are_found_by_name(config):
    problems = [{"N": 9, "size_m": 7}, {"N": 5, "size_m": 3}]
    tiling, (problem_side, config_side) = tiling_of(
        problems, [config(16, 32), config(64, 8)], lambda *_: 0
    )
    cuts = tiling.matmul.grid.cuts
    assert [(problem_side.rows[0, c.size], config_side.rows[0, c.tile]) for c in cuts] == [
        (7, 16),
        (9, 32),
    ]


def test_tiles_and_waves_are_counted_exactly():
    cuts = (Cut(0, 0), Cut(1, 1))
    derive = compiled(
        PairFeatures(Tiling(cuts, [Grid(cuts, units=10)]), 2).of_rows, problem=2, config=2
    )
    random = np.random.default_rng(0)
    tiles = random.choice([16, 24, 64, 96, 128, 224], (2000, 2))
    sizes = tiles * random.integers(1, 200, tiles.shape) + random.integers(-1, 2, tiles.shape)
    found, counts = 2 ** derive(np.float32(sizes), np.float32(tiles)), -(-sizes // tiles)
    assert found[:, :2] == pytest.approx(counts, rel=1e-5)
    assert found[:, 2:4] == pytest.approx(sizes / tiles / counts, rel=1e-5)
    assert found[:, 4] == pytest.approx(-(-counts.prod(axis=1) // 10), rel=1e-5)


def test_the_spill_feature_is_that_of_heurcache_gemm():
    configs = [
        {"tile_m": m, "tile_n": n, "schedule": schedule}
        for m in (128, 256)
        for n in (192, 208, 224)
        for schedule in ("cooperative", "pingpong")
    ]
    tiling, sides = tiling_of([{"m": 4096, "n": 4096}], configs, lambda *_: 0)
    widths = {name: len(side.params) for name, side in zip("pc", sides, strict=True)}
    found = compiled(PairFeatures(tiling, widths["p"]).of_rows, **widths)(
        *(side.rows for side in sides)
    )
    accumulators = [
        formulas.accumulators(m, n, s == "pingpong") for m, n, s in map(dict.values, configs)
    ]
    assert (np.array(accumulators) / 128).tolist() in found.T.tolist()
    assert (formulas.spills(np.array(accumulators)) * 2).tolist() in found.T.tolist()
