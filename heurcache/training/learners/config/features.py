"""What the network sees of a convolution, of a configuration, and of how a tile fits a problem."""

from itertools import product

import numpy as np

from heurcache._runtime.arrays import Floats
from heurcache.families.conv.convolution import ROW_FIELDS, SIZE_FIELDS
from heurcache.model.recipes.instance import PARAMS
from heurcache.training.terms import Scaled, Term, join

# A problem's GEMM is M, N, K and its groups a compute unit. A tile is these parameters.
GEMM_WIDTH = 4
_TILE = [PARAMS.index(name) for name in ("tile_m", "tile_n", "split_k", "merged_groups")]
TILE_WIDTH = len(_TILE)

_OUT, _IN, _FILTER = (f"{name}_d {name}_h {name}_w" for name in ("out", "in", "fil"))
_SIDES = {
    "forward": (f"batch {_OUT}", "out_per_group", f"in_per_group {_FILTER}"),
    "is_backward_data": (f"batch {_IN}", "in_per_group", f"out_per_group {_FILTER}"),
    "is_backward_weights": ("out_per_group", f"in_per_group {_FILTER}", f"batch {_OUT}"),
}
_LARGEST = 2.0**36  # Keeps every product of sizes finite.
_ADDRESSABLE_BYTES = 2.0**31  # Many kernels index with 32 bits.
_VECTORS = (2, 4, 8, 16, 32, 64, 128)
_TILE_SIDES = (16, 32, 64, 128, 256)
_BLOCKS_A_UNIT = (1, 2, 4)

_CODES = ("name", "family", "specialization", "scheduler", "dtype")
_MOST_VALUES = 24  # A parameter with more is a quantity, and is cut into this many bands.
# Where there are tiles, a name counts for little, so that what is learnt rests on the parameters.
_NAME_GAIN = 0.15


def gemm(row: Term, compute_units: Term) -> Term:
    """Turn rows of `ROW_FIELDS` into `GEMM_WIDTH` positive sizes."""
    sides = _products(row, *_SIDES["forward"])
    for flag in ("is_backward_data", "is_backward_weights"):
        is_set = _fields(row, flag).apply("Greater", 0.5)
        sides = is_set.apply("Where", _products(row, *_SIDES[flag]), sides)
    return join([sides, _products(row, "groups") / compute_units])


def outline(row: Term, sizes: Term) -> Term:
    """Describe the GEMM: its sides, its work, which of its operands pass 2 GiB, and its form."""
    logs = sizes.log2()
    work = logs.dense([[1, 1], [1, 1], [0, 1], [1, 1]], [0, 0])
    tensors = _products(row, f"batch in_channels {_IN}", f"batch out_channels {_OUT}")
    form = row.span(len(SIZE_FIELDS), len(ROW_FIELDS)).at_most(1)
    element_bytes = _fields(row, "is_fp32 is_int8").at_most(1).dense([[2], [-1]], [2])
    operands = join([sizes[0] * sizes[2], tensors]) * element_bytes
    return join([logs, work, operands.log2(), operands.exceeds(_ADDRESSABLE_BYTES), form])


def detail(row: Term, sizes: Term) -> Term:
    """Give every size, what divides the channels, and how the common tiles fit."""
    channels = _fields(row, "in_per_group " * len(_VECTORS) + "out_per_group " * len(_VECTORS))
    vectors = channels / np.tile(_VECTORS, 2)
    tiles = sizes[np.repeat(range(3), len(_TILE_SIDES)).tolist()] / np.tile(_TILE_SIDES, 3)
    down, across = np.array(list(product(_TILE_SIDES[1:], repeat=2))).T
    load = (sizes[0] / down).ceil() * (sizes[1] / across).ceil() * sizes[3]
    return join(
        [
            row.span(0, len(SIZE_FIELDS)).at_least(0.5).log2(),
            *(counts.ceil().exceeds(counts) for counts in (vectors, tiles)),
            _waste(tiles, 4),
            _waste(load, 3),
        ]
    )


def tile(config: Term) -> Term:
    """Turn rows of the recipe's `PARAMS` into `TILE_WIDTH` positive sizes."""
    return config[_TILE].at_least(1).at_most(2.0**16)


def fit(sizes: Term, tiles: Term) -> Term:
    """Describe each pair's padding, loop length and waves, all of about unit size."""
    counts = sizes.span(0, 3) / tiles.span(0, 3)
    whole = counts.ceil()
    load = whole[0] * whole[1] * sizes[3] * tiles[2] / tiles[3]
    scales = join([load, counts[2] / 256, whole[1]]).log2().at_least(-8).at_most(8)
    shape = tiles.log2() - [6, 6, 0, 0]
    idle = _waste(load / _BLOCKS_A_UNIT, 2)
    return join([_waste(counts.span(0, 2), 4), idle, scales * 0.5, shape * 0.5])


def config_features(rows: Floats) -> Scaled:
    """Give each quantity's logarithm, and whether each parameter lies in each of some ranges."""
    ranges = []
    for place, name in enumerate(PARAMS):
        values = np.unique(rows[:, place])
        if len(values) > _MOST_VALUES and name not in _CODES:
            edges = np.quantile(values, np.linspace(0, 1, _MOST_VALUES + 1) ** 1.5)
            ranges += [(place, *band) for band in zip(edges, edges[2:], strict=False)]
        else:
            ranges += [(place, value, value) for value in values]
    # Names come last, since `Scaled` keeps the first of features that tell the same.
    places, lows, highs = zip(*reversed(ranges), strict=True)
    gain = np.where(
        np.equal(places, PARAMS.index("name")) & rows[:, _TILE[0]].any(), _NAME_GAIN, 0.5
    )
    amounts = [place for place, name in enumerate(PARAMS) if name not in _CODES]

    def derive(config: Term) -> Term:
        values = config[places]
        outside = (values - lows).at_most(0).apply("Abs") + (values - highs).at_least(0)
        inside = outside.apply("Sign") * -gain + gain
        return join([config[amounts].at_least(1).log2(), inside])

    return Scaled(derive, rows)


def _waste(counts: Term, steepness: float) -> Term:
    """What rounding up loses. Small losses decide between good tiles, so it soon levels off."""
    return ((counts.ceil() / counts).apply("Log") * steepness).apply("Tanh")


def _fields(row: Term, names: str) -> Term:
    return row[[ROW_FIELDS.index(name) for name in names.split()]]


def _products(row: Term, *products: str) -> Term:
    parts = [_fields(row, names).at_least(1).apply("ReduceProd", axes=[1]) for names in products]
    return join(parts).at_most(_LARGEST)
