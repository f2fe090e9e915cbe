"""The Winograd solvers, which transform tiles of the image and the filter to multiply less."""

from heurcache.families.conv.form import BACKWARD_DATA, BACKWARD_WEIGHTS, FORWARD
from heurcache.families.conv.sizes import size_slice
from heurcache.families.conv.solvers import workspaces
from heurcache.families.conv.solvers.needs import (
    IMAGES_FIT_INT32,
    ONE_GROUP,
    PADDED_3X3,
    PADDING_INSIDE_FILTER,
    SINCE_2024,
    UNDILATED,
    UNSTRIDED,
    Need,
    always,
    filter_of,
    is_ordinary,
    stride_of,
)
from heurcache.families.conv.solvers.rows.solver import (
    ALL_DIRECTIONS,
    BWD,
    FLOATS,
    FP32_ONLY,
    FP32_OR_FP16,
    FWD,
    UP_TO_MI100,
    UP_TO_MI200,
    WRW,
    Solver,
)
from heurcache.families.conv.solvers.shape import Conv, ceil_div

# The sizes, besides the batch, that the binary kernels hold in 16 bits.
_SIZES_IN_16_BITS = size_slice("in_per_group", "pad_w")

_FILTER_TILE = 3
_MIN_PIPELINE_TILES = 18


def _is_within_index_limits(conv: Conv) -> bool:
    if conv.batch >= 2**16 or max(conv.sizes[_SIZES_IN_16_BITS]) >= 2**16:
        return False
    if conv.direction == BACKWARD_WEIGHTS:
        return True
    group_image = max(conv.in_per_group * conv.in_pixels, conv.out_per_group * conv.out_pixels)
    group_filter = conv.read_channels // conv.groups * conv.filter_pixels
    return group_image < 2**30 and group_filter < 2**22


def _is_within_weight_gradient_limits(conv: Conv) -> bool:
    if conv.direction != BACKWARD_WEIGHTS:
        return True
    return conv.batch_out_pixels < 2**22 and conv.out_per_group * conv.out_pixels < 2**28


def _is_not_tiny(conv: Conv) -> bool:
    read_image = conv.image if conv.direction == FORWARD else conv.output
    return conv.batch > 4 or conv.read_channels > 4 or max(read_image) > 6


def _fills_pipeline(conv: Conv) -> bool:
    """Test `ConvBinWinogradRxS`, which sums over channels and 3x3 tiles of the filter.

    Its pipeline needs at least 18 such terms. `tools/check/miopen.py` compares this test with
    MIOpen 3.4.0 on thousands of random layers.
    """
    if conv.direction == BACKWARD_WEIGHTS:
        return conv.dtype == "fp32" and not conv.is_strided
    channels_per_register = 2 if conv.dtype == "fp16" else 1
    if conv.read_channels % channels_per_register:
        return False
    registers = conv.read_channels // channels_per_register

    # Count the filter's tiles. Columns are padded to whole pairs unless there is just one.
    height, width = conv.filter
    tile_pair = 2 * _FILTER_TILE
    rows = ceil_div(height, _FILTER_TILE)
    if conv.is_strided and height % tile_pair != 1:
        rows += rows % 2
    has_one_column = not conv.is_strided and width <= _FILTER_TILE
    columns = 1 if has_one_column else 2 * ceil_div(width, tile_pair)

    is_upsampling = conv.direction == BACKWARD_DATA and conv.is_strided
    if registers % 2 and (is_upsampling or has_one_column):
        return False
    if is_upsampling and conv.dtype == "fp32":
        return height > 1 and rows * (columns // 2) * registers >= _MIN_PIPELINE_TILES
    if is_upsampling:
        rows = ceil_div(height, tile_pair) + (height + 4) // tile_pair
        columns = ceil_div(width, tile_pair)
    return rows * columns * registers >= _MIN_PIPELINE_TILES


def _multipass(*name_numbers: int) -> dict[str, Solver]:
    """Return the entry of `ConvWinograd3x3MultipassWrW<...>` with these numbers in its name.

    They are the filter's side and the tile's side, given once for both axes or once for each.
    """
    per_axis = name_numbers if len(name_numbers) == 4 else name_numbers * 2
    filter_h, tile_h, filter_w, tile_w = per_axis
    strides: tuple[int, ...]
    dtypes: tuple[str, ...] = FLOATS
    if (filter_h, filter_w) != (3, 3):
        strides = (1,)
    elif tile_h < 4:
        strides = (2,)
    else:
        strides = (1, 2)
        dtypes = ("fp32", "bf16")

    def transformed_tensors_bytes(conv: Conv) -> int:
        (stride_h, stride_w), (out_h, out_w) = conv.stride, conv.output
        height = filter_h + (tile_h - 1) * (2 if filter_h == 7 else stride_h)
        width = filter_w + (tile_w - 1) * (2 if filter_w == 7 else stride_w)
        tiles = conv.batch * ceil_div(out_h, tile_h) * ceil_div(out_w, tile_w)
        image_tiles = tiles * (conv.in_channels + conv.out_channels)
        filter_tiles = conv.in_channels * conv.out_channels
        return conv.element_bytes * height * width * (image_tiles + filter_tiles)

    solver = Solver(
        directions=WRW,
        needs=(
            ONE_GROUP,
            UNDILATED,
            filter_of(filter_h, filter_w),
            stride_of(*strides),
            Need("K*Ho*Wo under 2^22", lambda conv: conv.out_channels * conv.out_pixels < 2**22),
            IMAGES_FIT_INT32,
        ),
        workspace=transformed_tensors_bytes,
        dtypes=dtypes,
        archs=UP_TO_MI200,
        has_fp16_variant=False,
    )
    return {f"ConvWinograd3x3MultipassWrW<{'-'.join(map(str, name_numbers))}>": solver}


_BINARY = Solver(
    needs=(
        UNDILATED,
        Need(
            "stride 1 for backward weights",
            lambda conv: conv.direction != BACKWARD_WEIGHTS or not conv.is_strided,
            always,
        ),
        Need("sizes within its kernel's index limits", _is_within_index_limits, is_ordinary),
        stride_of(1, 2),
        PADDING_INSIDE_FILTER,
        IMAGES_FIT_INT32,
        Need("more than a tiny tensor", _is_not_tiny, is_ordinary),
        Need(
            f"N*Ho*Wo under 2^22 and K/G*Ho*Wo under 2^28 for backward weights{SINCE_2024}",
            _is_within_weight_gradient_limits,
            is_same_for_kind=lambda conv: conv.direction != BACKWARD_WEIGHTS or is_ordinary(conv),
        ),
    ),
    is_sure=True,
    dtypes=FP32_OR_FP16,
    has_fp16_variant=False,
)
_OLD_BINARY = Solver(needs=(IMAGES_FIT_INT32,), dtypes=FP32_ONLY, archs=UP_TO_MI100)
_RAGE_OR_FURY = Solver(needs=(UNSTRIDED, UNDILATED, IMAGES_FIT_INT32))

WINOGRAD_SOLVERS = {
    "ConvBinWinogradRxSf2x3": _BINARY.variant(
        ALL_DIRECTIONS,
        Need(
            "groups, except for backward weights",
            lambda conv: conv.groups > 1 or conv.direction == BACKWARD_WEIGHTS,
            always,
        ),
    ),
    "ConvBinWinogradRxSf3x2": _BINARY.variant(ALL_DIRECTIONS),
    "ConvBinWinogradRxSf2x3g1": _BINARY.variant(ALL_DIRECTIONS, ONE_GROUP),
    "ConvBinWinogradRxS": _OLD_BINARY.variant(
        ALL_DIRECTIONS,
        ONE_GROUP,
        UNDILATED,
        stride_of(1, 2),
        PADDING_INSIDE_FILTER,
        Need("enough channels for its filter", _fills_pipeline),
        dtypes=FP32_OR_FP16,
    ),
    "ConvBinWinograd3x3U": _OLD_BINARY.variant(
        FWD + BWD,
        ONE_GROUP,
        UNSTRIDED,
        UNDILATED,
        PADDED_3X3,
        Need(
            "18 or more source channels, even",
            lambda conv: conv.read_channels >= 18 and conv.read_channels % 2 == 0,
        ),
        Need(
            "at most 2^28 elements in an image",
            lambda conv: conv.max_channels * conv.in_pixels <= 2**28,
        ),
        is_sure=True,
    ),
    "ConvWinoRageRxS<2-3>": _RAGE_OR_FURY.variant(ALL_DIRECTIONS, archs="gfx(942|950|12..)"),
    "ConvWinoFuryRxS<2-3>": _RAGE_OR_FURY.variant(
        ALL_DIRECTIONS,
        Need(
            "a filter of at most 3x3",
            lambda conv: conv.direction == BACKWARD_WEIGHTS or max(conv.filter) <= 3,
        ),
        dtypes=("fp16",),
        workspace=workspaces.unknown,
        known_on="gfx(11..|120.)",
    ),
    **_multipass(3, 2),
    **_multipass(3, 3),
    **_multipass(3, 4),
    **_multipass(3, 5),
    **_multipass(3, 6),
    **_multipass(5, 3),
    **_multipass(5, 4),
    **_multipass(7, 2),
    **_multipass(7, 3),
    **_multipass(7, 2, 1, 1),
    **_multipass(7, 3, 1, 1),
    **_multipass(1, 1, 7, 2),
    **_multipass(1, 1, 7, 3),
}
