"""MIOpen's convolution solvers: where each can run, and the workspace that it needs.

The facts are those of ROCm/MIOpen at 2d1fd99 (October 2024), with a few later solvers. Every rule
is necessary, and none is known to be sufficient: MIOpen tests more. A solver that `SOLVERS` does
not list is never ruled out.
"""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache, partial, reduce
from operator import or_
from typing import Any, NamedTuple

from heurcache.families.conv.convolution import (
    EXTREME_BIT,
    HUGE_IMAGE_BIT,
    TRAIT_BITS,
    Convolution,
    form_of,
    kind_of,
    sizes_of,
)

F, B, W = "forward", "backward_data", "backward_weights"

# The bits of a problem's kind that `screen` goes by.
RULE_BITS = reduce(
    or_,
    (bits for fact, bits in TRAIT_BITS.items() if "alignment" not in fact),
    HUGE_IMAGE_BIT | EXTREME_BIT,
)

_FLOATS = ("fp32", "fp16", "bf16")
_NO_BF16 = ("fp32", "fp16")
_FP32 = ("fp32",)
_FIRST, _LAST = ("NCHW", "NCDHW"), ("NHWC", "NDHWC")
_EITHER = _FIRST + _LAST

# Architectures, as patterns.
_UP_TO_RDNA2 = "gfx(803|90[068a]|103.)"
_UP_TO_MI200 = "gfx(803|90[068a])"
_UP_TO_MI100 = "gfx(803|90[068])"
_MI100_MI200 = "gfx90[8a]"
_MATRIX_CORES = "gfx(90[8a]|9[45].)"
_NO_MATRIX_CORES = "gfx(803|906|103.)"


class Conv:
    """A problem in the letters of MIOpen's source. Sizes are those of the forward convolution.

    n: batch. c, k: input and output channels. g: groups. cg, kg: channels in a group.
    i, o, f: pixels of one input image, output image and filter. e: bytes in an element.
    """

    __slots__ = (
        *("c", "cg", "direction", "e", "f", "form", "g"),
        *("i", "k", "kg", "kind", "n", "o", "sizes"),
    )

    def __init__(self, problem: Convolution) -> None:
        self.form = form = form_of(problem)
        self.direction: str = form.direction
        self.kind = kind_of(problem)
        self.sizes = s = sizes_of(problem)
        self.n, self.c, self.k, self.g, self.cg, self.kg = s[:6]
        self.i, self.f, self.o = s[6] * s[7] * s[8], s[9] * s[10] * s[11], s[12] * s[13] * s[14]
        self.e: int = ELEMENT_BYTES[form.dtypes[0]]

    # These five are (height, width): every solver that asks for them is 2D.
    image = property(lambda p: p.sizes[7:9])
    filter = property(lambda p: p.sizes[10:12])
    out = property(lambda p: p.sizes[13:15])
    pad = property(lambda p: p.sizes[16:18])
    stride = property(lambda p: p.sizes[19:21])

    # Elements of the input, the weights and the output.
    x = property(lambda p: p.n * p.c * p.i)
    w = property(lambda p: p.k * p.cg * p.f)
    y = property(lambda p: p.n * p.k * p.o)

    dtype = property(lambda p: p.form.dtypes[0])
    channels_first = property(lambda p: p.form.layouts[0] in _FIRST)
    strided = property(lambda p: p.sizes[18:21] != (1, 1, 1))
    pointwise = property(lambda p: p.f == 1 and p.sizes[15:18] == (0, 0, 0))

    # The channels that a kernel reads, and those that it writes.
    source = property(lambda p: p.c if p.direction == F else p.k)
    result = property(lambda p: p.k if p.direction == F else p.c)


ELEMENT_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2, "int8": 1, "int32": 4, "fp8": 1, "bf8": 1}


class Need(NamedTuple):
    """`settled` says whether every problem of this one's kind gets the same answer from `test`.

    Such a test runs once for the kind, and not for each pick. If in doubt, leave it out.
    """

    words: str
    test: Callable[[Conv], object]
    settled: Callable[[Conv], object] = lambda _: False


class Solver(NamedTuple):
    """One row of the table. An empty `dtypes`, `layouts` or `archs` allows any.

    `workspace` gives bytes, or `None` where they are not known. A solver is `sure` if it nearly
    always runs where its rules hold; the others hide a large test, such as a list of kernels.
    `most_copies` bounds a workspace that is not known, in FP32 copies of the three tensors: no
    published record needs more.
    """

    directions: tuple[str, ...]
    needs: tuple[Need, ...] = ()
    workspace: Callable[[Conv], int | None] | None = None  # None: it needs no workspace.
    sure: bool = False
    dims: tuple[int, ...] = (2,)
    dtypes: tuple[str, ...] = _FLOATS
    layouts: tuple[str, ...] = _FIRST
    archs: str = ""
    most_copies: float = 1.5


# What solvers need.


def _always(_: Conv) -> bool:
    return True


def _modest(p: Conv) -> bool:
    return not p.kind & HUGE_IMAGE_BIT


def _ordinary(p: Conv) -> bool:
    return not p.kind & EXTREME_BIT


def _divide(sizes: tuple[int, ...], divisors: tuple[int, ...]) -> bool:
    return not any(size % divisor for size, divisor in zip(sizes, divisors, strict=True))


def _fills_matrix_tiles(m: int, n: int, k: int) -> bool:
    sizes = (m, n, k, m * n, k * m, k * n)
    return _divide(sizes, (4, 16, 4, 256, 64, 64)) and not (m % 16 and n % 64)


def _fills_v4r1_tiles(p: Conv, rows: int, row: int, depth: int, window: int, tile: int) -> bool:
    half = 1 if p.dtype == "fp32" else 2
    sizes = (rows, depth, depth * window, p.kg, rows * row, rows * row * p.kg)
    return _divide(sizes, (8, half, 8 * half, 16, tile, 1024))


def _fits_winograd(p: Conv) -> bool:
    if p.n >= 2**16 or max(p.sizes[4:18]) >= 2**16:
        return False
    if p.direction == W:
        return True
    return max(p.cg * p.i, p.kg * p.o) < 2**30 and p.source // p.g * p.f < 2**22


def _is_ocl_filter(p: Conv) -> bool:
    if p.pad == (0, 0) and p.filter in ((5, 10), (5, 20), (4, 4)) and p.g == 1:
        return bool(p.dtype == "fp16" if p.f == 16 else p.stride == (2, 2))
    return p.g > 1 or p.filter in ((3, 3), (5, 5), (7, 7), (9, 9), (11, 11))


def _packs_halves(p: Conv) -> bool:
    pixels = p.o if p.direction == F else p.i
    even = _divide((p.c, p.k), (2 if p.direction == F else 4, 2))
    return bool(even and p.result >= 4 and pixels > 1)


def _filter(height: int, width: int) -> Need:
    return Need(f"a {height}x{width} filter", lambda p: p.filter == (height, width))


def _stride(*allowed: int) -> Need:
    pairs = [(one, one) for one in allowed]
    words = f"stride {' or '.join(map(str, allowed))}"
    return Need(words, lambda p: p.stride in pairs, lambda p: not p.strided)


def _gemm(words: str, test: Callable[[Conv], object]) -> Need:
    return Need(f"{words} to fill whole tiles", test)


_ONE_GROUP = Need("one group", lambda p: p.g == 1, _always)
_UNDILATED = Need("dilation 1", lambda p: p.sizes[21:24] == (1, 1, 1), _always)
_UNSTRIDED = Need("stride 1", lambda p: not p.strided, _always)
_POINTWISE = Need("a 1x1 filter without padding", lambda p: p.pointwise, _always)
_FILTER_1X1 = Need("a 1x1 filter", lambda p: p.f == 1, _always)
_SAME_3X3 = Need("a 3x3 filter with padding 1", lambda p: (*p.filter, *p.pad) == (3, 3, 1, 1))
_EQUAL_PADS = Need("equal padding on both axes", lambda p: p.pad[0] == p.pad[1])
_PAD_INSIDE = Need(
    "padding smaller than the filter, for backward data",
    lambda p: p.direction != B or (p.pad[0] < p.filter[0] and p.pad[1] < p.filter[1]),
    lambda p: p.direction != B or p.pad == (0, 0),
)
_INT_IMAGES = Need(
    "under 2^31 elements in an image", lambda p: max(p.c * p.i, p.k * p.o) < 2**31, _modest
)
_SMALL_TENSORS = Need(
    "each tensor under 2 GiB", lambda p: p.e * max(p.x, p.w, p.y) < 2**31, _ordinary
)
_GTC_IMAGES = Need(
    "each image under 4 GiB", lambda p: p.e * max(p.c * p.i, p.k * p.o) < 2**32, _modest
)
_NOT_1X1_GEMM = Need(
    "a problem that the 1x1 GEMM solvers leave",
    lambda p: p.strided or not p.pointwise or p.dtype == "int8",
    _always,
)
_MOST_GEMM_WORKSPACE = 7_287_183_769
_NOT_STRIDE_2_GEMM = Need(
    "a problem that the 1x1 stride-2 GEMM solver leaves",
    lambda p: (
        not (p.pointwise and p.form.spatial_dim == 2 and p.stride == (2, 2))
        or _subsampled_both(p) > _MOST_GEMM_WORKSPACE
    ),
    lambda p: not (p.pointwise and p.strided),
)
_ASM_1X1 = (
    *(_ONE_GROUP, _POINTWISE, _UNDILATED, _stride(1, 2), _INT_IMAGES),
    Need("N, C and K under 2^16", lambda p: max(p.n, p.c, p.k) < 2**16),
    Need("under 2^24 elements in an image", lambda p: max(p.c, p.k) * p.o < 2**24),
    Need(
        "under 2^29 elements in a tensor",
        lambda p: max(p.n * p.c * p.o, p.y, p.c * p.k) < 2**29,
    ),
)
_WINOGRAD = (
    _UNDILATED,
    Need("stride 1 for backward weights", lambda p: p.direction != W or not p.strided, _always),
    Need("sizes within its kernel's index limits", _fits_winograd, _ordinary),
    *(_stride(1, 2), _PAD_INSIDE, _INT_IMAGES),
    Need(
        "more than a tiny tensor",
        lambda p: p.n > 4 or p.source > 4 or max(p.image if p.direction == F else p.out) > 6,
        _ordinary,
    ),
)
_OCL_WRW2 = (
    *(_UNDILATED, _INT_IMAGES),
    Need("filter height - stride >= padding", lambda p: p.filter[0] - p.stride[0] >= p.pad[0]),
)
_PLAIN_FILTER = ((1, 1), (3, 3))
_FORWARD_TILES = _gemm(
    "K/G, N*Ho*Wo and C/G*Y*X", lambda p: _fills_matrix_tiles(p.kg, p.n * p.o, p.cg * p.f)
)

# MIOpen added these two after it measured gfx906 and gfx1030, whose databases break them.
LATER = ", since 2024"
_LATER_TENSORS = _SMALL_TENSORS._replace(words=f"each tensor under 2 GiB{LATER}")
_LATER_WINOGRAD = Need(
    f"N*Ho*Wo under 2^22 and K/G*Ho*Wo under 2^28 for backward weights{LATER}",
    lambda p: p.direction != W or (p.n * p.o < 2**22 and p.kg * p.o < 2**28),
    lambda p: p.direction != W or _ordinary(p),
)


# Workspaces.


def _unknown(_: Conv) -> None:
    return None


def _buffers(*sizes: int) -> int:
    return sum(size + -size % 256 for size in sizes)


def _blocks(size: int, block: int) -> int:
    return -(-size // block)


def _gtc_copies(p: Conv) -> int:
    """Channels-last copies of the tensors that differ in that layout, and an FP32 result."""
    tensors = ((p.x, p.c, p.i), (p.w, p.cg, p.f), (p.y, p.k, p.o))
    copies = [p.e * size for size, *sides in tensors if p.channels_first and min(sides) > 1]
    result = 0 if p.dtype == "fp32" else {F: p.y, B: p.x, W: p.w}[p.direction]
    return _buffers(*copies, 4 * result)


def _ck_copies(p: Conv) -> int:
    return _buffers(p.e * p.x, p.e * p.w, p.e * p.y) if p.channels_first else 0


def _im2col(p: Conv) -> int | None:
    one_patch = p.form.spatial_dim == 3 and p.o == 1 and p.sizes[18:21] == p.sizes[9:12]
    if one_patch and p.direction == F:
        return None  # Some builds need none.
    return p.e * p.c * p.f * p.o


def _subsampled_both(p: Conv) -> int:
    return p.e * p.n * (p.c + p.k) * p.o


def _subsampled_input(p: Conv) -> int:
    return p.e * p.n * p.c * p.o if p.strided else 0


def _ocl_1x1_input(p: Conv) -> int:
    return _subsampled_input(p) if p.pad == (0, 0) and (p.n >= 16 or 2 * p.c > p.k) else 0


def _partial_weights(p: Conv, images: int) -> int:
    """One sum of the weights' gradient for each block of images."""
    return p.e * p.w * _blocks(p.n, images) if p.n > images else 0


def _ocl_53_weights(p: Conv) -> int:
    if p.c * p.k <= 8192:
        return _partial_weights(p, 1)
    return 0 if p.n <= 16 or p.out[1] <= 32 else _partial_weights(p, 4)


def _in_fp32(elements: Callable[[Conv], int]) -> Callable[[Conv], int]:
    return lambda p: 0 if p.dtype == "fp32" else 4 * elements(p)


def _mlir_weights(p: Conv) -> int:
    """The compiler decides. These tiles reproduce every record of gfx908 and gfx90a."""
    tiles = ((16, 16, 16), (4, 64, 16), (8, 64, 8), (32, 64, 4))
    return int(p.w) * any(_divide((p.kg, p.cg * p.f, p.n * p.o), tile) for tile in tiles)


def _spectra(p: Conv) -> int:
    points = {7: 84, 14: 180}.get(p.image[0], 544)
    return int(16 * points * max(p.n * p.source + p.c * p.k + 128, p.n * p.result + 64))


# The table.


def _multipass(*numbers: int) -> tuple[str, Solver]:
    """`numbers` are the filter's side and the tile's, for both axes or for each."""
    rows, down, columns, across = (numbers * 2)[:4]
    strides = (1,) if (rows, columns) != (3, 3) else (2,) if down < 4 else (1, 2)

    def transforms(p: Conv) -> int:
        height = rows + (down - 1) * (2 if rows == 7 else p.stride[0])
        width = columns + (across - 1) * (2 if columns == 7 else p.stride[1])
        tiles = p.n * _blocks(p.out[0], down) * _blocks(p.out[1], across)
        return int(p.e * height * width * (tiles * (p.c + p.k) + p.c * p.k))

    small = Need("K*Ho*Wo under 2^22", lambda p: p.k * p.o < 2**22)
    needs = (_ONE_GROUP, _UNDILATED, _filter(rows, columns), _stride(*strides), small, _INT_IMAGES)
    name = f"ConvWinograd3x3MultipassWrW<{'-'.join(map(str, numbers))}>"
    return name, Solver((W,), needs, transforms, archs=_UP_TO_MI200)


def _ocl_wrw2(images: int) -> tuple[str, Solver]:
    needs = (
        Need(
            "groups, or a filter other than 1x1 and 3x3",
            lambda p: p.g > 1 or p.filter not in _PLAIN_FILTER,
        ),
        Need(f"a batch of at least {images}", lambda p: p.n >= images),
        *_OCL_WRW2,
    )
    solver = Solver((W,), needs, lambda p: _partial_weights(p, images), archs=_UP_TO_RDNA2)
    return f"ConvOclBwdWrW2<{images}>", solver


def _like(base: Solver, directions: str, *needs: Need, **changes: Any) -> Solver:
    """Return a row like `base`, for the directions with these letters, with more needs."""
    served = tuple({"F": F, "B": B, "W": W}[letter] for letter in directions)
    return base._replace(directions=served, needs=(*needs, *base.needs), **changes)


# What the rows of one group share.
_NAIVE = Solver((), sure=True, dims=(2, 3), dtypes=(*_FLOATS, "fp8", "bf8"), layouts=_EITHER)
_GEMM = Solver((), (_INT_IMAGES,), sure=True, dims=(2, 3), dtypes=())
_GTC_NHWC = Solver(
    (), (_ONE_GROUP, _GTC_IMAGES), _gtc_copies, sure=True, layouts=_EITHER, archs=_MATRIX_CORES
)
_GTC_NCHW = Solver((), (_INT_IMAGES,), dtypes=_NO_BF16, archs="gfx908")
_ASM_V4R1 = Solver((), (_ONE_GROUP, _INT_IMAGES), dtypes=_FP32, archs="gfx90[06]")
_CK_GROUP = Solver((), (), _ck_copies, dtypes=(*_FLOATS, "int8"), layouts=_EITHER)
_CK_NHWC = Solver((), (_ONE_GROUP, _SMALL_TENSORS), layouts=_LAST, archs=_MATRIX_CORES)
_MLIR = Solver((), (_INT_IMAGES,), dtypes=_NO_BF16, layouts=_EITHER, archs=_NO_MATRIX_CORES)
_MLIR_XDLOPS = _MLIR._replace(archs=_MATRIX_CORES)
_HIP_XDLOPS = Solver((), (_SMALL_TENSORS,), archs=_MI100_MI200)
_HIP_V4R1 = Solver((), (_INT_IMAGES, _LATER_TENSORS), sure=True, archs=_UP_TO_RDNA2)
_HIP_V4R4 = _like(_HIP_V4R1, "", _ONE_GROUP, dims=(2, 3), dtypes=_FP32)
_BIN_WINOGRAD = Solver((), (*_WINOGRAD, _LATER_WINOGRAD), sure=True, dtypes=_NO_BF16)
_NEW_WINOGRAD = Solver((), (_UNSTRIDED, _UNDILATED, _INT_IMAGES), layouts=())
_OCL = Solver((), (_INT_IMAGES,), archs=_UP_TO_RDNA2)
_ASM = Solver((), (_INT_IMAGES,), dtypes=_FP32, archs=_UP_TO_MI200)
_ASM_POINTWISE = Solver((), _ASM_1X1, _subsampled_input, sure=True, archs=_UP_TO_MI200)

_GTC, _HIP = "ConvAsmImplicitGemmGTCDynamic", "ConvHipImplicitGemm"
_WEIGHTS_IN_FP32 = _in_fp32(lambda p: p.k * p.c * p.f)

# fmt: off
SOLVERS: dict[str, Solver] = {
    "ConvDirectNaiveConvFwd": _like(_NAIVE, "F", dtypes=()),
    "ConvDirectNaiveConvBwd": _like(_NAIVE, "B"),
    "ConvDirectNaiveConvWrw": _like(_NAIVE, "W"),

    "GemmFwd1x1_0_1": _like(_GEMM, "F", _POINTWISE, _UNSTRIDED),
    "GemmBwd1x1_stride1": _like(_GEMM, "B", _POINTWISE, _UNSTRIDED),
    "GemmWrw1x1_stride1": _like(_GEMM, "W", _POINTWISE, _UNSTRIDED),
    "GemmFwd1x1_0_2": _like(
        _GEMM, "F", _POINTWISE, _stride(2), dims=(2,), workspace=_subsampled_both),
    "GemmBwd1x1_stride2": _like(
        _GEMM, "B", _POINTWISE, _stride(2), dims=(2,), workspace=_subsampled_both),
    "GemmFwdRest": _like(_GEMM, "F", _NOT_1X1_GEMM, _NOT_STRIDE_2_GEMM, workspace=_im2col),
    "GemmBwdRest": _like(_GEMM, "B", _NOT_1X1_GEMM, _NOT_STRIDE_2_GEMM, workspace=_im2col),
    "GemmWrwUniversal": _like(_GEMM, "W", _NOT_1X1_GEMM, workspace=_im2col),

    _GTC + "FwdXdlopsNHWC": _like(_GTC_NHWC, "F", Need(
        "more than 4 input channels where the filter is dilated in height",
        lambda p: p.c > 4 or p.sizes[22] == 1 or p.filter[0] == 1, _UNDILATED.test)),
    _GTC + "BwdXdlopsNHWC": _like(_GTC_NHWC, "B"),
    _GTC + "WrwXdlopsNHWC": _like(_GTC_NHWC, "W"),
    _GTC + "FwdXdlops": _like(_GTC_NCHW, "F", _ONE_GROUP),
    _GTC + "BwdXdlops": _like(_GTC_NCHW, "B", Need(
        "one group for fp32", lambda p: p.g == 1 or p.dtype != "fp32", _always)),
    _GTC + "WrwXdlops": _like(_GTC_NCHW, "W", _ONE_GROUP, workspace=_unknown),
    "ConvAsmImplicitGemmV4R1DynamicFwd": _like(_ASM_V4R1, "F"),
    "ConvAsmImplicitGemmV4R1DynamicFwd_1x1": _like(_ASM_V4R1, "F", _FILTER_1X1),
    "ConvAsmImplicitGemmV4R1DynamicBwd": _like(_ASM_V4R1, "B"),
    "ConvAsmImplicitGemmV4R1DynamicWrw": _like(_ASM_V4R1, "W", workspace=_unknown, most_copies=8),

    # Composable Kernel. For backward weights, MIOpen now asks it how much workspace to add.
    _HIP + "GroupFwdXdlops": _like(_CK_GROUP, "F"),
    _HIP + "GroupBwdXdlops": _like(_CK_GROUP, "B"),
    _HIP + "GroupWrwXdlops": _like(_CK_GROUP, "W", workspace=_unknown),
    _HIP + "3DGroupFwdXdlops": _like(_CK_GROUP, "F", dims=(3,)),
    _HIP + "3DGroupBwdXdlops": _like(_CK_GROUP, "B", dims=(3,)),
    _HIP + "3DGroupWrwXdlops": _like(_CK_GROUP, "W", dims=(3,), workspace=_unknown),
    _HIP + "FwdXdlops": _like(_CK_NHWC, "F", dtypes=(*_FLOATS, "int8")),
    _HIP + "BwdXdlops": _like(_CK_NHWC, "B"),
    "ConvCkIgemmFwdV6r1DlopsNchw": Solver(
        (F,), (_ONE_GROUP, _SMALL_TENSORS), _unknown, dtypes=_NO_BF16, archs=_UP_TO_RDNA2),

    "ConvMlirIgemmFwd": _like(_MLIR, "F", dtypes=(*_NO_BF16, "int8")),
    "ConvMlirIgemmBwd": _like(_MLIR, "B"),
    "ConvMlirIgemmWrW": _like(_MLIR, "W"),
    "ConvMlirIgemmFwdXdlops": _like(_MLIR_XDLOPS, "F", dtypes=(*_NO_BF16, "int8")),
    "ConvMlirIgemmBwdXdlops": _like(_MLIR_XDLOPS, "B"),
    "ConvMlirIgemmWrWXdlops": _like(_MLIR_XDLOPS, "W", workspace=_in_fp32(_mlir_weights)),

    _HIP + "ForwardV4R4Xdlops": _like(_HIP_XDLOPS, "F", _FORWARD_TILES),
    _HIP + "ForwardV4R5Xdlops": _like(_HIP_XDLOPS, "F", _FORWARD_TILES, Need(
        "a filter other than 1x1", lambda p: p.f > 1, _always)),
    _HIP + "ForwardV4R4Xdlops_Padded_Gemm": _like(_HIP_XDLOPS, "F", Need(
        "sizes that leave a tile part empty",
        lambda p: not _divide((p.kg, p.n * p.o, p.cg * p.f), (16, 64, 4)))),
    _HIP + "BwdDataV4R1Xdlops": _like(_HIP_XDLOPS, "B", Need(
        "C/G divisible by 4", lambda p: p.cg % 4 == 0)),
    _HIP + "WrwV4R4Xdlops": _like(_HIP_XDLOPS, "W", _gemm(
        "K/G, C/G*Y*X and N*Ho*Wo", lambda p: _fills_matrix_tiles(p.kg, p.cg * p.f, p.n * p.o)),
        workspace=_WEIGHTS_IN_FP32),
    _HIP + "WrwV4R4Xdlops_Padded_Gemm": _like(_HIP_XDLOPS, "W", workspace=_WEIGHTS_IN_FP32),

    _HIP + "V4R4Fwd": _like(_HIP_V4R4, "F", _gemm(
        "K, N*Ho*Wo and C*Y*X", lambda p: _divide((p.k, p.n * p.o, p.c * p.f), (32, 32, 4)))),
    _HIP + "V4R4WrW": _like(_HIP_V4R4, "W", _gemm(
        "K, C*Y*X and N*Ho*Wo", lambda p: _divide((p.k, p.c * p.f, p.n * p.o), (32, 32, 4)))),
    _HIP + "BwdDataV1R1": _like(_HIP_V4R4, "B", _gemm(
        "C*Y*X, N*Ho*Wo and K", lambda p: _divide((p.c * p.f, p.n * p.o, p.k), (32, 32, 4))),
        dtypes=("fp32", "bf16"), workspace=_in_fp32(lambda p: p.x)),
    _HIP + "V4R1Fwd": _like(_HIP_V4R1, "F", _gemm(
        "N, C/G and K/G", lambda p: _fills_v4r1_tiles(p, p.n, p.o, p.cg, p.f, 32))),
    _HIP + "V4R1WrW": _like(_HIP_V4R1, "W", _gemm(
        "N, C/G and K/G", lambda p: _fills_v4r1_tiles(p, p.cg, p.f, p.n, p.o, 64))),

    "ConvBinWinogradRxSf2x3": _like(_BIN_WINOGRAD, "FBW"),
    "ConvBinWinogradRxSf3x2": _like(_BIN_WINOGRAD, "FBW"),
    "ConvBinWinogradRxSf2x3g1": _like(_BIN_WINOGRAD, "FBW", _ONE_GROUP),
    "ConvBinWinogradRxS": _like(
        _ASM, "FBW", _ONE_GROUP, _UNDILATED, _stride(1, 2), dtypes=_NO_BF16, archs=_UP_TO_MI100),
    "ConvBinWinograd3x3U": _like(
        _ASM, "FB", _ONE_GROUP, _UNSTRIDED, _UNDILATED, _SAME_3X3,
        Need("16 or more source channels, even", lambda p: p.source >= 16 and p.source % 2 == 0),
        Need("at most 2^28 elements in an image", lambda p: max(p.c, p.k) * p.i <= 2**28),
        sure=True, archs=_UP_TO_MI100),
    "ConvWinoRageRxS<2-3>": _like(_NEW_WINOGRAD, "FBW", archs="gfx(942|12..)"),
    # Known on gfx11 and gfx120x. No record bounds that list, so no device is ruled out.
    "ConvWinoFuryRxS<2-3>": _like(
        _NEW_WINOGRAD, "FBW",
        Need("a filter of at most 3x3", lambda p: p.direction == W or max(p.filter) <= 3),
        dtypes=("fp16",), workspace=_unknown),
    **dict(_multipass(3, tile) for tile in (2, 3, 4, 5, 6)),
    **dict(_multipass(side, tile) for side, tile in ((5, 3), (5, 4), (7, 2), (7, 3))),
    **dict(_multipass(7, tile, 1, 1) for tile in (2, 3)),
    **dict(_multipass(1, 1, 7, tile) for tile in (2, 3)),

    "ConvOclDirectFwd": _like(
        _OCL, "FB", _UNDILATED, _stride(1, 2), _EQUAL_PADS, _PAD_INSIDE,
        Need("groups, or a square filter of 3, 5, 7, 9 or 11", _is_ocl_filter),
        Need("stride 1 for fp16 forward",
             lambda p: (p.dtype, p.direction, p.strided) != ("fp16", F, True), _always)),
    "ConvOclDirectFwd1x1": _like(
        _OCL, "FB", _ONE_GROUP, _POINTWISE, _UNDILATED, sure=True, archs=_UP_TO_MI200),
    "ConvOclDirectFwdGen": _like(
        _OCL, "F", _ONE_GROUP, _UNDILATED, _EQUAL_PADS,
        Need("equal strides", lambda p: p.stride[0] == p.stride[1]),
        Need("a filter side over 11, or a strided filter other than 1x1",
             lambda p: max(p.filter) > 11 or (p.strided and p.f > 1))),
    "ConvOclDirectFwd11x11": _like(_OCL, "F", _ONE_GROUP, _UNDILATED, _filter(11, 11), _stride(4)),
    "ConvOclDirectFwdFused": _like(_OCL, "FB"),
    "ConvOclBwdWrW53": _like(
        _OCL, "W", _UNSTRIDED, _UNDILATED,
        Need("a filter higher than its padding", lambda p: p.filter[0] > p.pad[0]),
        workspace=_ocl_53_weights),
    "ConvOclBwdWrW2NonTunable": Solver(
        (W,),
        (_ONE_GROUP, Need("a 1x1 or 3x3 filter", lambda p: p.filter in _PLAIN_FILTER), *_OCL_WRW2),
        lambda p: _partial_weights(p, 1), archs=_UP_TO_RDNA2),
    **dict(map(_ocl_wrw2, (1, 2, 4, 8, 16))),
    "ConvOclBwdWrW1x1": _like(
        _OCL, "W", _ONE_GROUP, _UNDILATED, _FILTER_1X1,
        Need("C and K divisible by 16", lambda p: _divide((p.cg, p.kg), (16, 16))),
        workspace=_ocl_1x1_input, sure=True, archs=_UP_TO_MI200),

    "ConvAsmBwdWrW1x1": _like(_ASM_POINTWISE, "W"),
    "ConvAsm1x1U": _like(
        _ASM_POINTWISE, "FB",
        Need("channels and pixels that pack in pairs, for fp16",
             lambda p: p.dtype == "fp32" or _packs_halves(p)),
        Need("under 2^22 elements in an image", lambda p: max(p.c * p.i, p.k * p.o) < 2**22),
        dtypes=_NO_BF16),
    "ConvAsm1x1UV2": _like(_ASM_POINTWISE, "FB", _stride(2), dtypes=_FP32, workspace=None),
    "ConvAsm3x3U": _like(
        _ASM, "FB", _UNSTRIDED, _UNDILATED, _SAME_3X3,
        Need("a width of 4 to 1000", lambda p: 4 <= p.image[1] <= 1000),
        Need("a group's source channels divisible by 4", lambda p: p.source // p.g % 4 == 0),
        sure=True),
    "ConvAsmBwdWrW3x3": _like(_ASM, "W", _UNDILATED, _SAME_3X3, dtypes=_NO_BF16),
    "ConvAsm5x10u2v2f1": _like(_ASM, "F", _ONE_GROUP, _filter(5, 10), _stride(2)),
    "ConvAsm5x10u2v2b1": _like(_ASM, "B", _ONE_GROUP, _filter(5, 10), _stride(2)),
    "ConvAsm7x7c3h224w224k64u2v2p3q3f1": _like(
        _ASM, "F", _ONE_GROUP, _filter(7, 7), _stride(2),
        Need("the shape in its name",
             lambda p: (p.c, p.k, *p.image, *p.pad) == (3, 64, 224, 224, 3, 3))),

    "fft": Solver(
        (F, B),
        (_ONE_GROUP, _UNSTRIDED, _UNDILATED,
         _filter(5, 5)._replace(settled=lambda p: p.filter in _PLAIN_FILTER),
         Need("padding 2", lambda p: p.pad == (2, 2)),
         Need("a square image of 7, 14, 27 or 28",
              lambda p: p.image in ((7, 7), (14, 14), (27, 27), (28, 28))),
         Need("N and K of at most 512", lambda p: max(p.n, p.k) <= 512),
         _gemm("N*C, C*K and N*K", lambda p: _divide((p.n * p.c, p.c * p.k, p.n * p.k), (16,) * 3)),
         _INT_IMAGES),
        _spectra, sure=True, dtypes=_FP32),
}
# fmt: on

# The first pattern that a name holds gives its algorithm.
_ALGORITHMS = {
    "^fft$": "FFT",
    "^Gemm": "GEMM",
    "Wino": "Winograd",
    "ImplicitGemm|Igemm": "ImplicitGEMM",
    "^Conv(Asm|Ocl|Direct|Depthwise|HipDirect|HipBwdWrW)": "Direct",
}


# The most that a solver saves on a direct convolution's multiplications, in any published record.
_SAVINGS = {"Winograd": 2.25, "FFT": 2.5}

_Test = Callable[[Convolution], str | None]


def why_not(arch: str, solver: str, problem: Convolution) -> str | None:
    """Say why a solver cannot run a problem on an arch such as `gfx942`, if a rule says so."""
    found = screen(arch, solver, problem)
    return found(problem) if callable(found) else found


def screen(arch: str, solver: str, problem: Convolution) -> str | _Test | None:
    """Answer `why_not` for all problems of this one's kind, or return the test that each needs."""
    row = SOLVERS.get(solver)
    if row is None:
        return None
    conv, form = Conv(problem), form_of(problem)
    if form.direction not in row.directions:
        return f"needs the direction {' or '.join(row.directions)}"
    if row.archs and not re.fullmatch(row.archs, arch):
        return f"does not run on {arch}"
    if form.spatial_dim not in row.dims:
        return f"needs a {row.dims[0]}D problem"
    if row.dtypes and conv.dtype not in row.dtypes:
        return f"needs {' or '.join(row.dtypes)}"
    if (arch, conv.dtype) == ("gfx908", "bf16") and solver.startswith(_GTC):
        return "does not run bf16 on gfx908"
    if row.layouts and not (len(set(form.layouts)) == 1 and form.layouts[0] in row.layouts):
        return f"needs the layout {' or '.join(row.layouts[form.spatial_dim - 2 :: 2])}"
    still_open = [need for need in row.needs if not need.settled(conv)]
    broken = _unmet([need for need in row.needs if need not in still_open], problem)
    return broken or (partial(_unmet, still_open) if still_open else None)


def workspace_bytes(solver: str, problem: Convolution) -> int | None:
    """Return the exact workspace of a solver that can run the problem, or `None` if unknown."""
    row = SOLVERS.get(solver)
    if row is None:
        return None
    if row.workspace is None:
        return 0
    conv = Conv(problem)
    plain = conv.dtype in _FLOATS and len(set(conv.form.dtypes)) == 1 and not any(conv.form.casts)
    return row.workspace(conv) if plain else None


def over_workspace(solver: str, problem: Convolution, limit: float) -> str | None:
    """Say why a solver does not surely fit in `limit` bytes. One that is not listed passes."""
    size = workspace_bytes(solver, problem)
    if size is not None:
        return f"needs {size:,} bytes of workspace" if size > limit else None
    if solver not in SOLVERS:
        return None
    p = Conv(problem)
    most = int(SOLVERS[solver].most_copies * _buffers(4 * p.x, 4 * p.w, 4 * p.y))
    most += solver.startswith("Gemm") * p.e * p.c * p.f * p.o
    return f"may need up to {most:,} bytes of workspace" if most > limit else None


def algorithm(solver: str, problem: Convolution) -> str | None:
    """Return the algorithm that a find-db names beside the solver, or `None` if unknown."""
    part, method = {F: "Fwd", B: "BwdData", W: "BwdWeights"}[problem.direction], _method(solver)
    return method and f"miopenConvolution{part}Algo{method}"


def is_sure(solver: str) -> bool:
    """Say whether a solver nearly always runs where `why_not` has no objection."""
    return solver in SOLVERS and SOLVERS[solver].sure


def is_naive(solver: str) -> bool:
    """Say whether this is MIOpen's last resort, which runs anything, and slowly."""
    return solver.startswith("ConvDirectNaive")


@lru_cache(maxsize=1024)
def saving(solver: str) -> float:
    """Return how many times fewer multiplications than a direct convolution it may need."""
    return _SAVINGS.get(_method(solver) or "", 1.0)


def directions_of(solver: str) -> list[str]:
    """Return the directions that a solver may serve: all three, unless its name says otherwise."""
    name = solver.lower()
    if name in ("fft", "convocldirectfwd"):  # The second runs backward too, despite its name.
        return [F, B]
    marks = {"wrw": W, "bwd": B, "fwd": F}
    return next(([direction] for mark, direction in marks.items() if mark in name), [F, B, W])


def _method(solver: str) -> str | None:
    return next((name for mark, name in _ALGORITHMS.items() if re.search(mark, solver)), None)


def _unmet(needs: Sequence[Need], problem: Convolution) -> str | None:
    conv = Conv(problem)
    for need in needs:
        if not need.test(conv):
            return f"needs {need.words}"
    return None
