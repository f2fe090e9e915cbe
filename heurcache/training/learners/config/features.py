"""The features of a convolution, of a configuration, and of how a tile fits a problem.

The kernels compute a convolution as an implicit GEMM, which they cut into tiles. The functions here
work on `Term`s, so the same code computes the training data and writes the model's ONNX graphs.
"""

from collections.abc import Sequence
from itertools import product

import numpy as np

from heurcache._runtime.arrays import Floats
from heurcache.families.conv.convolution import ROW_FIELDS, SIZE_FIELDS
from heurcache.model.recipes.instance import PARAMS
from heurcache.training.terms import Scaled, Term, join

# The columns of `gemm`: the GEMM's three sides, and the convolution's groups per compute unit.
GEMM_WIDTH = 4
_M, _N, _K, _GROUPS_PER_UNIT = range(GEMM_WIDTH)

# The columns of `tile`. The first three line up with those of `gemm`: a tile's M and N, and the
# number of parts into which it splits K.
_TILE_PARAMS = [PARAMS.index(name) for name in ("tile_m", "tile_n", "split_k", "merged_groups")]
TILE_WIDTH = len(_TILE_PARAMS)
_SPLIT_K, _MERGED_GROUPS = 2, 3

_IN = ("in_d", "in_h", "in_w")
_OUT = ("out_d", "out_h", "out_w")
_FILTER = ("fil_d", "fil_h", "fil_w")
# For each direction, the fields whose products are the GEMM's M, N and K.
_FORWARD_SIDES = (("batch", *_OUT), ("out_per_group",), ("in_per_group", *_FILTER))
_BACKWARD_SIDES = {
    "is_backward_data": (("batch", *_IN), ("in_per_group",), ("out_per_group", *_FILTER)),
    "is_backward_weights": (("out_per_group",), ("in_per_group", *_FILTER), ("batch", *_OUT)),
}

_MAX_PRODUCT = 2.0**36  # It keeps every product of sizes finite.
_MAX_TILE_PARAM = 2.0**16
_ADDRESSABLE_BYTES = 2.0**31  # Many kernels index their tensors with 32 bits.
_VECTOR_WIDTHS = (2, 4, 8, 16, 32, 64, 128)
_COMMON_TILE_SIDES = (16, 32, 64, 128, 256)
_BLOCKS_PER_UNIT = (1, 2, 4)  # How many blocks a compute unit may run at once.

# These parameters are codes for categories. All the others are quantities.
_CATEGORICAL_PARAMS = ("name", "family", "specialization", "scheduler", "dtype")
# A quantity with more distinct values than this is described by about this many ranges.
_MAX_DISTINCT_VALUES = 24
# The value of a feature that says that a parameter lies in a range.
_INDICATOR = 0.5
# Where configurations have tiles, the feature for a whole name is smaller, so that what is learnt
# rests on the parameters.
_NAME_INDICATOR = 0.15


def gemm(row: Term, compute_units: Term) -> Term:
    """Turn rows of `ROW_FIELDS` into the `GEMM_WIDTH` positive sizes of their implicit GEMMs."""
    sides = _products(row, *_FORWARD_SIDES)
    for flag, backward_sides in _BACKWARD_SIDES.items():
        is_set = _fields(row, [flag]).apply("Greater", 0.5)
        sides = is_set.apply("Where", _products(row, *backward_sides), sides)
    return join([sides, _products(row, ["groups"]) / compute_units])


def outline(row: Term, sizes: Term) -> Term:
    """Return the coarse features of a problem, given its row and the `sizes` from `gemm`.

    They are the logarithms of the GEMM's sizes, of its work and of its operands' bytes, whether
    each operand exceeds 2 GiB, and the problem's flags, such as its direction, type and layout.
    """
    log_sizes = sizes.log2()
    # Two sums of logarithms: of the outputs per compute unit, and of those times K.
    log_work = log_sizes.dense([[1, 1], [1, 1], [0, 1], [1, 1]], [0, 0])
    input_and_output = _products(
        row, ("batch", "in_channels", *_IN), ("batch", "out_channels", *_OUT)
    )
    flags = row.span(len(SIZE_FIELDS), len(ROW_FIELDS)).at_most(1)
    # 2 + 2 * is_fp32 - is_int8
    element_bytes = _fields(row, ["is_fp32", "is_int8"]).at_most(1).dense([[2], [-1]], [2])
    operand_bytes = join([sizes[_M] * sizes[_K], input_and_output]) * element_bytes
    return join(
        [
            log_sizes,
            log_work,
            operand_bytes.log2(),
            operand_bytes.exceeds(_ADDRESSABLE_BYTES),
            flags,
        ]
    )


def detail(row: Term, sizes: Term) -> Term:
    """Return the detailed features of a problem, given its row and the `sizes` from `gemm`.

    They are the logarithm of every size, which vector widths divide the channels, and how well the
    common tiles fit the GEMM and fill the compute units.
    """
    # Both channel counts divided by each vector width, and M, N and K by each tile side.
    channel_names = np.repeat(["in_per_group", "out_per_group"], len(_VECTOR_WIDTHS)).tolist()
    vector_counts = _fields(row, channel_names) / np.tile(_VECTOR_WIDTHS, 2)
    side_columns = np.repeat([_M, _N, _K], len(_COMMON_TILE_SIDES)).tolist()
    tile_counts = sizes[side_columns] / np.tile(_COMMON_TILE_SIDES, 3)

    tile_m, tile_n = np.array(list(product(_COMMON_TILE_SIDES[1:], repeat=2))).T
    blocks_per_unit = (
        (sizes[_M] / tile_m).ceil() * (sizes[_N] / tile_n).ceil() * sizes[_GROUPS_PER_UNIT]
    )
    return join(
        [
            row.span(0, len(SIZE_FIELDS)).at_least(0.5).log2(),
            _is_fractional(vector_counts),
            _is_fractional(tile_counts),
            _rounding_waste(tile_counts, steepness=4),
            _rounding_waste(blocks_per_unit, steepness=3),
        ]
    )


def tile(config: Term) -> Term:
    """Turn rows of the recipe's `PARAMS` into the `TILE_WIDTH` positive sizes of their tiles."""
    return config[_TILE_PARAMS].at_least(1).at_most(_MAX_TILE_PARAM)


def fit(sizes: Term, tiles: Term) -> Term:
    """Describe how each tile fits its GEMM: the padding, the length of the K loop and the waves.

    `sizes` come from `gemm` and `tiles` from `tile`. Every feature is scaled to about unit size.
    """
    # The tiles along M, the tiles along N, and the part of K that each block loops over.
    counts = sizes.span(_M, _K + 1) / tiles.span(_M, _K + 1)
    whole = counts.ceil()
    blocks_per_unit = (
        whole[_M] * whole[_N] * sizes[_GROUPS_PER_UNIT] * tiles[_SPLIT_K] / tiles[_MERGED_GROUPS]
    )
    magnitudes = join([blocks_per_unit, counts[_K] / 256, whole[_N]])
    log_magnitudes = magnitudes.log2().at_least(-8).at_most(8)
    log_tile = tiles.log2() - [6, 6, 0, 0]  # Relative to a plain tile of 64 by 64.
    idle_units = _rounding_waste(blocks_per_unit / _BLOCKS_PER_UNIT, steepness=2)
    padding = _rounding_waste(counts.span(_M, _N + 1), steepness=4)
    return join([padding, idle_units, log_magnitudes * 0.5, log_tile * 0.5])


def config_features(rows: Floats) -> Scaled:
    """Return the features of a configuration, fitted to these rows of `PARAMS`.

    They are the logarithm of each quantity, and whether each parameter lies in each of some ranges.
    """
    # The order is reversed so that the names come last. Where two features are equivalent, `Scaled`
    # keeps the first, and a parameter generalises better than a name.
    columns, lows, highs = zip(*reversed(_ranges(rows)), strict=True)
    has_tiles = rows[:, PARAMS.index("tile_m")].any()
    is_name = np.equal(columns, PARAMS.index("name"))
    indicator = np.where(is_name & has_tiles, _NAME_INDICATOR, _INDICATOR)
    quantities = [column for column, name in enumerate(PARAMS) if name not in _CATEGORICAL_PARAMS]

    def derive(config: Term) -> Term:
        values = config[columns]
        distance_outside = (values - lows).at_most(0).apply("Abs") + (values - highs).at_least(0)
        inside = distance_outside.apply("Sign") * -indicator + indicator
        return join([config[quantities].at_least(1).log2(), inside])

    return Scaled(derive, rows)


def _ranges(rows: Floats) -> list[tuple[int, float, float]]:
    """Return (column, low, high) for each value of each parameter, or for ranges of its values."""
    ranges = []
    for column, name in enumerate(PARAMS):
        values = np.unique(rows[:, column])
        if len(values) > _MAX_DISTINCT_VALUES and name not in _CATEGORICAL_PARAMS:
            # The ranges overlap by half, and are narrower among the small values.
            edges = np.quantile(values, np.linspace(0, 1, _MAX_DISTINCT_VALUES + 1) ** 1.5)
            ranges += [(column, low, high) for low, high in zip(edges, edges[2:], strict=False)]
        else:
            ranges += [(column, value, value) for value in values]
    return ranges


def _is_fractional(counts: Term) -> Term:
    return counts.ceil().exceeds(counts)


def _rounding_waste(counts: Term, steepness: float) -> Term:
    """Return how much is wasted by rounding the counts up, from 0 to 1.

    Small wastes decide between good tiles, so the measure rises steeply and then levels off.
    """
    return ((counts.ceil() / counts).apply("Log") * steepness).apply("Tanh")


def _fields(row: Term, names: Sequence[str]) -> Term:
    return row[[ROW_FIELDS.index(name) for name in names]]


def _products(row: Term, *factor_lists: Sequence[str]) -> Term:
    """Return one column for each list of field names: the product of those fields."""
    products = [
        _fields(row, names).at_least(1).apply("ReduceProd", axes=[1]) for names in factor_lists
    ]
    return join(products).at_most(_MAX_PRODUCT)
