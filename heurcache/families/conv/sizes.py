"""A convolution's sizes: their names and order, and how they are derived from its shapes."""

from typing import Any, NamedTuple

from heurcache.families.conv.traits import (
    DEPTHWISE_BIT,
    DILATED_BIT,
    EXTREME_BIT,
    FILTER_1X1_BIT,
    FILTER_3X3_BIT,
    GROUPED_BIT,
    HUGE_IMAGE_BIT,
    IN_ALIGNMENT_BITS,
    MAX_ALIGNMENT,
    OUT_ALIGNMENT_BITS,
    PADDED_BIT,
    STRIDED_BIT,
)


class Sizes(NamedTuple):
    """The sizes of the forward convolution, whatever the problem's direction.

    A 2D problem has a depth of 1, with no padding and a stride and dilation of 1 on that axis.
    Stored models depend on the order of these fields.
    """

    batch: int
    in_channels: int
    out_channels: int
    groups: int
    in_per_group: int
    out_per_group: int
    in_d: int
    in_h: int
    in_w: int
    fil_d: int
    fil_h: int
    fil_w: int
    out_d: int
    out_h: int
    out_w: int
    pad_d: int
    pad_h: int
    pad_w: int
    stride_d: int
    stride_h: int
    stride_w: int
    dilation_d: int
    dilation_h: int
    dilation_w: int


SIZE_FIELDS = Sizes._fields


def size_slice(first: str, last: str) -> slice:
    """Return the slice of a tuple of sizes that runs from the field `first` through `last`."""
    return slice(SIZE_FIELDS.index(first), SIZE_FIELDS.index(last) + 1)


# A problem holds its sizes as a plain tuple, which is faster to build than a `Sizes`. These are
# positions in that tuple. Each of the slices gives (depth, height, width).
BATCH = SIZE_FIELDS.index("batch")
IN_CHANNELS = SIZE_FIELDS.index("in_channels")
OUT_CHANNELS = SIZE_FIELDS.index("out_channels")
GROUPS = SIZE_FIELDS.index("groups")
IN_PER_GROUP = SIZE_FIELDS.index("in_per_group")
INPUT_AXES = size_slice("in_d", "in_w")
FILTER_AXES = size_slice("fil_d", "fil_w")
OUTPUT_AXES = size_slice("out_d", "out_w")
PADDING_AXES = size_slice("pad_d", "pad_w")
STRIDE_AXES = size_slice("stride_d", "stride_w")
DILATION_AXES = size_slice("dilation_d", "dilation_w")

# MIOpen holds sizes in signed 32-bit integers.
_SIZE_BITS = 31
MAX_SIZE = 2**_SIZE_BITS - 1

_EXACT_IN_FLOAT32 = 2**24

# The thresholds of `HUGE_IMAGE_BIT` and `EXTREME_BIT`. The comments on those bits explain them.
_HUGE_IMAGE = 2**29
_EXTREME_SIZE = 2**16
_EXTREME_TENSOR = 2**28
_EXTREME_GEMM_SIDE = 2**22
_MIN_ORDINARY_CHANNELS = 5


def derive_sizes(
    input_shape: Any, weight_shape: Any, stride: Any, padding: Any, dilation: Any, groups: Any
) -> tuple[int, tuple[int, ...], int, bool]:
    """Check a convolution's shapes quickly, and derive its sizes and traits.

    Return the number of spatial dimensions, the values of `SIZE_FIELDS`, the trait bits of the
    problem's kind, and whether float32 holds every size exactly.

    Unless the arguments are plain integers that make a possible shape, this raises `TypeError`,
    `ValueError` or `ZeroDivisionError` without a message. `check_shape` then explains the fault.

    This runs for every new problem on the launch path, so it is one function without loops. It
    tests many numbers at once by OR-ing them: the result is negative if any of them is, and it is
    below a power of two only if all of them are. OR-ing a float raises `TypeError`, and OR-ing
    a numpy integer, which could overflow, gives a result that is not an `int`.
    """
    if len(input_shape) == 4:
        batch, in_channels, in_h, in_w = input_shape
        out_channels, in_per_group, fil_h, fil_w = weight_shape
        stride_h, stride_w = (stride, stride) if type(stride) is int else stride
        pad_h, pad_w = (padding, padding) if type(padding) is int else padding
        dil_h, dil_w = (dilation, dilation) if type(dilation) is int else dilation
        spatial_dim = 2
        in_d = fil_d = out_d = stride_d = dil_d = 1
        pad_d = 0
        depth_bits = 0
    else:
        batch, in_channels, in_d, in_h, in_w = input_shape
        out_channels, in_per_group, fil_d, fil_h, fil_w = weight_shape
        stride_d, stride_h, stride_w = (stride, stride, stride) if type(stride) is int else stride
        pad_d, pad_h, pad_w = (padding, padding, padding) if type(padding) is int else padding
        dil_d, dil_h, dil_w = (dilation, dilation, dilation) if type(dilation) is int else dilation
        spatial_dim = 3
        depth_bits = in_d | fil_d | stride_d | pad_d | dil_d
        if type(depth_bits) is not int:
            raise TypeError
        out_d = (in_d + 2 * pad_d - dil_d * (fil_d - 1) - 1) // stride_d + 1
        if not (in_d and fil_d and dil_d and out_d > 0):
            raise ValueError
        depth_bits |= out_d

    all_bits = batch | in_channels | in_h | in_w | out_channels | in_per_group | fil_h | fil_w
    all_bits |= stride_h | stride_w | pad_h | pad_w | dil_h | dil_w | groups | depth_bits
    if type(all_bits) is not int:
        raise TypeError
    out_h = (in_h + 2 * pad_h - dil_h * (fil_h - 1) - 1) // stride_h + 1
    out_w = (in_w + 2 * pad_w - dil_w * (fil_w - 1) - 1) // stride_w + 1
    all_bits |= out_h | out_w
    if all_bits >> _SIZE_BITS:  # A size is negative or too large.
        raise ValueError
    if out_channels % groups or in_per_group * groups != in_channels:
        raise ValueError
    if not (batch and in_channels and in_h and in_w and out_channels):
        raise ValueError
    if not (fil_h and fil_w and dil_h and dil_w and out_h and out_w):
        raise ValueError
    out_per_group = out_channels // groups

    traits = (
        IN_ALIGNMENT_BITS[in_per_group % MAX_ALIGNMENT]
        | OUT_ALIGNMENT_BITS[out_per_group % MAX_ALIGNMENT]
    )
    if fil_h == fil_w:
        if fil_h == 1 and fil_d == 1:
            traits |= FILTER_1X1_BIT
        elif fil_h == 3 and (fil_d == 3 or spatial_dim == 2):
            traits |= FILTER_3X3_BIT
    if stride_h != 1 or stride_w != 1 or stride_d != 1:
        traits |= STRIDED_BIT
    if pad_h or pad_w or pad_d:
        traits |= PADDED_BIT
    if dil_h != 1 or dil_w != 1 or dil_d != 1:
        traits |= DILATED_BIT
    if groups != 1:
        traits |= GROUPED_BIT
        if in_per_group == 1:
            traits |= DEPTHWISE_BIT

    out_pixels = out_d * out_h * out_w
    filter_pixels = fil_d * fil_h * fil_w
    # This is at least the number of elements in one input image, and in one output image.
    image_bound = in_channels * in_d * in_h * in_w | out_channels * out_pixels
    if image_bound >= _HUGE_IMAGE:
        traits |= HUGE_IMAGE_BIT | EXTREME_BIT
    elif (
        all_bits >= _EXTREME_SIZE
        or batch * image_bound >= _EXTREME_TENSOR
        or out_channels * in_per_group * filter_pixels >= _EXTREME_TENSOR
        or batch * out_pixels >= _EXTREME_GEMM_SIDE
        or (in_per_group | out_per_group) * filter_pixels >= _EXTREME_GEMM_SIDE
        or in_channels < _MIN_ORDINARY_CHANNELS
        or out_channels < _MIN_ORDINARY_CHANNELS
    ):
        traits |= EXTREME_BIT

    sizes = (
        batch, in_channels, out_channels, groups, in_per_group, out_per_group,
        in_d, in_h, in_w,
        fil_d, fil_h, fil_w,
        out_d, out_h, out_w,
        pad_d, pad_h, pad_w,
        stride_d, stride_h, stride_w,
        dil_d, dil_h, dil_w,
    )  # fmt: skip
    return spatial_dim, sizes, traits, all_bits < _EXACT_IN_FLOAT32
