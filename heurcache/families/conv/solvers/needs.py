"""What solvers need of a problem, each with the words for a refusal."""

from collections.abc import Callable
from functools import reduce
from operator import or_
from typing import NamedTuple

from heurcache.families.conv.convolution import (
    EXTREME_BIT,
    HUGE_IMAGE_BIT,
    TRAIT_BITS,
)
from heurcache.families.conv.solvers.shape import B, Conv, F, W, divide
from heurcache.families.conv.solvers.workspaces import subsampled_both

# The bits of a problem's kind that `screen` goes by.
RULE_BITS = reduce(
    or_,
    (bits for fact, bits in TRAIT_BITS.items() if "alignment" not in fact),
    HUGE_IMAGE_BIT | EXTREME_BIT,
)


class Need(NamedTuple):
    """`settled` says whether every problem of this one's kind gets the same answer from `test`.

    Such a test runs once for the kind, and not for each pick. If in doubt, leave it out.
    """

    words: str
    test: Callable[[Conv], object]
    settled: Callable[[Conv], object] = lambda _: False


def always(_: Conv) -> bool:
    return True


def _modest(p: Conv) -> bool:
    return not p.kind & HUGE_IMAGE_BIT


def _ordinary(p: Conv) -> bool:
    return not p.kind & EXTREME_BIT


def fills_matrix_tiles(m: int, n: int, k: int) -> bool:
    sizes = (m, n, k, m * n, k * m, k * n)
    return divide(sizes, (4, 16, 4, 256, 64, 64)) and not (m % 16 and n % 64)


def fills_v4r1_tiles(p: Conv, rows: int, row: int, depth: int, window: int, tile: int) -> bool:
    half = 1 if p.dtype == "fp32" else 2
    sizes = (rows, depth, depth * window, p.kg, rows * row, rows * row * p.kg)
    return divide(sizes, (8, half, 8 * half, 16, tile, 1024))


def _fits_winograd(p: Conv) -> bool:
    if p.n >= 2**16 or max(p.sizes[4:18]) >= 2**16:
        return False
    if p.direction == W:
        return True
    return max(p.cg * p.i, p.kg * p.o) < 2**30 and p.source // p.g * p.f < 2**22


def is_ocl_filter(p: Conv) -> bool:
    if p.pad == (0, 0) and p.filter in ((5, 10), (5, 20), (4, 4)) and p.g == 1:
        return bool(p.dtype == "fp16" if p.f == 16 else p.stride == (2, 2))
    return p.g > 1 or p.filter in ((3, 3), (5, 5), (7, 7), (9, 9), (11, 11))


def packs_halves(p: Conv) -> bool:
    pixels = p.o if p.direction == F else p.i
    even = divide((p.c, p.k), (2 if p.direction == F else 4, 2))
    return bool(even and p.result >= 4 and pixels > 1)


def filter_of(height: int, width: int) -> Need:
    return Need(f"a {height}x{width} filter", lambda p: p.filter == (height, width))


def stride_of(*allowed: int) -> Need:
    pairs = [(one, one) for one in allowed]
    words = f"stride {' or '.join(map(str, allowed))}"
    return Need(words, lambda p: p.stride in pairs, lambda p: not p.strided)


def whole_tiles(words: str, test: Callable[[Conv], object]) -> Need:
    return Need(f"{words} to fill whole tiles", test)


ONE_GROUP = Need("one group", lambda p: p.g == 1, always)
UNDILATED = Need("dilation 1", lambda p: p.sizes[21:24] == (1, 1, 1), always)
UNSTRIDED = Need("stride 1", lambda p: not p.strided, always)
POINTWISE = Need("a 1x1 filter without padding", lambda p: p.pointwise, always)
FILTER_1X1 = Need("a 1x1 filter", lambda p: p.f == 1, always)
SAME_3X3 = Need("a 3x3 filter with padding 1", lambda p: (*p.filter, *p.pad) == (3, 3, 1, 1))
EQUAL_PADS = Need("equal padding on both axes", lambda p: p.pad[0] == p.pad[1])
PAD_INSIDE = Need(
    "padding smaller than the filter, for backward data",
    lambda p: p.direction != B or (p.pad[0] < p.filter[0] and p.pad[1] < p.filter[1]),
    lambda p: p.direction != B or p.pad == (0, 0),
)
INT_IMAGES = Need(
    "under 2^31 elements in an image", lambda p: max(p.c * p.i, p.k * p.o) < 2**31, _modest
)
SMALL_TENSORS = Need(
    "each tensor under 2 GiB", lambda p: p.e * max(p.x, p.w, p.y) < 2**31, _ordinary
)
GTC_IMAGES = Need(
    "each image under 4 GiB", lambda p: p.e * max(p.c * p.i, p.k * p.o) < 2**32, _modest
)
NOT_1X1_GEMM = Need(
    "a problem that the 1x1 GEMM solvers leave",
    lambda p: p.strided or not p.pointwise or p.dtype == "int8",
    always,
)
_MOST_GEMM_WORKSPACE = 7_287_183_769
NOT_STRIDE_2_GEMM = Need(
    "a problem that the 1x1 stride-2 GEMM solver leaves",
    lambda p: (
        not (p.pointwise and p.form.spatial_dim == 2 and p.stride == (2, 2))
        or subsampled_both(p) > _MOST_GEMM_WORKSPACE
    ),
    lambda p: not (p.pointwise and p.strided),
)
GEMM_WORKSPACE_CAP = Need(
    f"a workspace of at most {_MOST_GEMM_WORKSPACE:,} bytes before MIOpen 3.5",
    # The cap is doubled for FP32, except for weight gradients.
    lambda p: (
        p.e * p.c * p.f * p.o
        <= _MOST_GEMM_WORKSPACE * (2 if p.dtype == "fp32" and p.direction != W else 1)
    ),
)
GROUPS_OR_WEIGHTS = Need(
    "groups, except for backward weights", lambda p: p.g > 1 or p.direction == W, always
)
DEPTHWISE = Need("as many groups as channels", lambda p: p.g > 1 and p.cg == p.kg == 1)
ASM_1X1 = (
    *(ONE_GROUP, POINTWISE, UNDILATED, stride_of(1, 2), INT_IMAGES),
    Need("N, C and K under 2^16", lambda p: max(p.n, p.c, p.k) < 2**16),
    Need("under 2^24 elements in an image", lambda p: max(p.c, p.k) * p.o < 2**24),
    Need(
        "under 2^29 elements in a tensor",
        lambda p: max(p.n * p.c * p.o, p.y, p.c * p.k) < 2**29,
    ),
)
WINOGRAD = (
    UNDILATED,
    Need("stride 1 for backward weights", lambda p: p.direction != W or not p.strided, always),
    Need("sizes within its kernel's index limits", _fits_winograd, _ordinary),
    *(stride_of(1, 2), PAD_INSIDE, INT_IMAGES),
    Need(
        "more than a tiny tensor",
        lambda p: p.n > 4 or p.source > 4 or max(p.image if p.direction == F else p.out) > 6,
        _ordinary,
    ),
)
OCL_WRW2 = (
    *(UNDILATED, INT_IMAGES),
    Need("filter height - stride >= padding", lambda p: p.filter[0] - p.stride[0] >= p.pad[0]),
    Need("a filter at least 2 high", lambda p: p.filter[0] >= 2),
    Need("an output at least 6 wide", lambda p: p.out[1] >= 6),
)
PLAIN_FILTER = ((1, 1), (3, 3))
FORWARD_TILES = whole_tiles(
    "K/G, N*Ho*Wo and C/G*Y*X", lambda p: fills_matrix_tiles(p.kg, p.n * p.o, p.cg * p.f)
)

# A reason that ends so is newer than AMD's databases of 2024, some of whose records break it.
LATER = ", since 2024"
LATER_TENSORS = SMALL_TENSORS._replace(words=f"each tensor under 2 GiB{LATER}")
LATER_WINOGRAD = Need(
    f"N*Ho*Wo under 2^22 and K/G*Ho*Wo under 2^28 for backward weights{LATER}",
    lambda p: p.direction != W or (p.n * p.o < 2**22 and p.kg * p.o < 2**28),
    lambda p: p.direction != W or _ordinary(p),
)

# From ROCm/rocm-libraries#11805. Every version that runs such a problem has the fault.
CORRECT_GRADIENT = SMALL_TENSORS._replace(
    words="each tensor under 2 GiB, or the gradient comes out wrong"
)
