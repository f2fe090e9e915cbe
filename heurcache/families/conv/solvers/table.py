"""One row for each of MIOpen's convolution solvers.

The rows hold for MIOpen 3.4 and later, and `versions.py` says which versions have which solvers.
Every rule is necessary, and none is known to be sufficient: MIOpen tests more.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from heurcache.families.conv.solvers.needs import (
    ASM_1X1,
    CORRECT_GRADIENT,
    DEPTHWISE,
    EQUAL_PADS,
    FILTER_1X1,
    FORWARD_TILES,
    GROUPS_OR_WEIGHTS,
    GTC_IMAGES,
    INT_IMAGES,
    LATER,
    LATER_TENSORS,
    LATER_WINOGRAD,
    NOT_1X1_GEMM,
    NOT_STRIDE_2_GEMM,
    OCL_WRW2,
    ONE_GROUP,
    PAD_INSIDE,
    PLAIN_FILTER,
    POINTWISE,
    SAME_3X3,
    SMALL_TENSORS,
    UNDILATED,
    UNSTRIDED,
    WINOGRAD,
    Need,
    always,
    fills_matrix_tiles,
    fills_v4r1_tiles,
    filter_of,
    is_ocl_filter,
    packs_halves,
    stride_of,
    whole_tiles,
)
from heurcache.families.conv.solvers.older import (
    fills_backward_tiles,
    fills_dynamic_v4r1_tiles,
    fills_gtc_vectors,
    fills_winograd_pipeline,
    fits_weight_gradient_3x3,
)
from heurcache.families.conv.solvers.shape import (
    CHANNELS_FIRST,
    CHANNELS_LAST,
    B,
    Conv,
    F,
    W,
    divide,
)
from heurcache.families.conv.solvers.workspaces import (
    blocks,
    ck_copies,
    gtc_copies,
    im2col,
    in_fp32,
    mlir_weights,
    ocl_1x1_input,
    ocl_53_weights,
    partial_weights,
    spectra,
    subsampled_both,
    subsampled_input,
    unknown,
)

FLOATS = ("fp32", "fp16", "bf16")
_NO_BF16 = ("fp32", "fp16")
_FP32 = ("fp32",)
_EITHER = CHANNELS_FIRST + CHANNELS_LAST

# Architectures, as patterns.
_UP_TO_RDNA2 = "gfx(803|90[068a]|103.)"
_UP_TO_MI200 = "gfx(803|90[068a])"
_UP_TO_MI100 = "gfx(803|90[068])"
_MI100_MI200 = "gfx90[8a]"
_MATRIX_CORES = "gfx(90[8a]|9[45].)"
_CK_ARCHS = "gfx(90[8a]|9[45].|1[12]..)"


class Solver(NamedTuple):
    """One row of the table. An empty `dtypes`, `layouts` or `archs` allows any.

    `workspace` gives bytes, or `None` where they are not known. A solver is `sure` if it nearly
    always runs where its rules hold; the others hide a large test, such as a list of kernels.
    `most_copies` bounds a workspace that is not known, in FP32 copies of the three tensors: no
    published record needs more. On gfx90a, MIOpen runs FP16 gradients in a variant that keeps
    denormal numbers, and refuses the solvers that lack it; `has_fp16_variant` is false for those.
    `never` says why a solver that old databases list does not run at all. `known_on` names the
    archs that are known to have a solver, where others are not known to lack it: there it is not
    offered unasked, and not ruled out either.
    """

    directions: tuple[str, ...]
    needs: tuple[Need, ...] = ()
    workspace: Callable[[Conv], int | None] | None = None  # None: it needs no workspace.
    sure: bool = False
    dims: tuple[int, ...] = (2,)
    dtypes: tuple[str, ...] = FLOATS
    layouts: tuple[str, ...] = CHANNELS_FIRST
    archs: str = ""
    most_copies: float = 1.5
    has_fp16_variant: bool = True
    never: str | None = None
    known_on: str = ""


def _multipass(*numbers: int) -> tuple[str, Solver]:
    """`numbers` are the filter's side and the tile's, for both axes or for each."""
    rows, down, columns, across = (numbers * 2)[:4]
    strides = (1,) if (rows, columns) != (3, 3) else (2,) if down < 4 else (1, 2)

    def transforms(p: Conv) -> int:
        height = rows + (down - 1) * (2 if rows == 7 else p.stride[0])
        width = columns + (across - 1) * (2 if columns == 7 else p.stride[1])
        tiles = p.n * blocks(p.out[0], down) * blocks(p.out[1], across)
        return int(p.e * height * width * (tiles * (p.c + p.k) + p.c * p.k))

    small = Need("K*Ho*Wo under 2^22", lambda p: p.k * p.o < 2**22)
    needs = (ONE_GROUP, UNDILATED, filter_of(rows, columns), stride_of(*strides), small, INT_IMAGES)
    name = f"ConvWinograd3x3MultipassWrW<{'-'.join(map(str, numbers))}>"
    dtypes = ("fp32", "bf16") if (rows, columns) == (3, 3) and down >= 4 else FLOATS
    return name, Solver(
        (W,), needs, transforms, dtypes=dtypes, archs=_UP_TO_MI200, has_fp16_variant=False
    )


def _ocl_wrw2(images: int) -> tuple[str, Solver]:
    needs = (
        Need(
            "groups, or a filter other than 1x1 and 3x3",
            lambda p: p.g > 1 or p.filter not in PLAIN_FILTER,
        ),
        Need(f"a batch of at least {images}", lambda p: p.n >= images),
        *OCL_WRW2,
    )
    solver = Solver((W,), needs, lambda p: partial_weights(p, images), archs=_UP_TO_RDNA2)
    return f"ConvOclBwdWrW2<{images}>", solver


def _like(base: Solver, directions: str, *needs: Need, **changes: Any) -> Solver:
    """Return a row like `base`, for the directions with these letters, with more needs."""
    served = tuple({"F": F, "B": B, "W": W}[letter] for letter in directions)
    return base._replace(directions=served, needs=(*needs, *base.needs), **changes)


def _for_channels_last(base: Solver) -> Solver:
    """Return the row of a solver that transposes channels-last tensors, and then runs `base`."""
    return base._replace(layouts=CHANNELS_LAST, workspace=unknown, sure=False)


# What the rows of one group share.
_NAIVE = Solver((), sure=True, dims=(2, 3), dtypes=(*FLOATS, "fp8", "bf8"), layouts=_EITHER)
_GEMM = Solver((), (INT_IMAGES,), sure=True, dims=(2, 3), dtypes=())
_GTC_NHWC = Solver(
    (), (ONE_GROUP, GTC_IMAGES), gtc_copies, sure=True, layouts=_EITHER, archs=_MATRIX_CORES
)
_GTC_NCHW = Solver(
    (),
    (INT_IMAGES, Need("channels divisible by 4", fills_gtc_vectors)),
    dtypes=_NO_BF16,
    archs="gfx908",
)
_ASM_V4R1 = Solver(
    (),
    (ONE_GROUP, INT_IMAGES, whole_tiles("N, C and K", fills_dynamic_v4r1_tiles)),
    dtypes=_FP32,
    archs="gfx90[06]",
)
_CK_GROUP = Solver((), (), ck_copies, dtypes=(*FLOATS, "int8"), layouts=_EITHER, known_on=_CK_ARCHS)
_CK_NHWC = Solver((), (ONE_GROUP, SMALL_TENSORS), layouts=CHANNELS_LAST, archs=_MATRIX_CORES)
_MLIR = Solver(
    (),
    (INT_IMAGES,),
    dtypes=_NO_BF16,
    layouts=_EITHER,
    archs="gfx(803|906|103.)",
    known_on="gfx(803|906)",
)
_MLIR_XDLOPS = _MLIR._replace(archs=_MATRIX_CORES, known_on=_MI100_MI200)
_HIP_XDLOPS = Solver((), (SMALL_TENSORS,), archs=_MI100_MI200, has_fp16_variant=False)
_HIP_V4R1 = Solver(
    (), (INT_IMAGES, LATER_TENSORS), sure=True, archs=_UP_TO_RDNA2, has_fp16_variant=False
)
_HIP_V4R4 = _like(_HIP_V4R1, "", ONE_GROUP, dims=(2, 3), dtypes=_FP32)
_BIN_WINOGRAD = Solver(
    (), (*WINOGRAD, LATER_WINOGRAD), sure=True, dtypes=_NO_BF16, has_fp16_variant=False
)
_NEW_WINOGRAD = Solver((), (UNSTRIDED, UNDILATED, INT_IMAGES))
_OCL = Solver((), (INT_IMAGES,), archs=_UP_TO_RDNA2)
_ASM = Solver((), (INT_IMAGES,), dtypes=_FP32, archs=_UP_TO_MI100)
_ASM_POINTWISE = Solver(
    (), ASM_1X1, subsampled_input, sure=True, archs=_UP_TO_MI200, has_fp16_variant=False
)
_DEPTHWISE = Solver((F,), (DEPTHWISE,), unknown, dtypes=("fp16", "bf16"))

# Old Radeon databases list this name, but MIOpen keeps it for fused operations and has no solver
# behind it. Immediate mode crashes on a record that holds it.
FUSION_ID = "ConvOclDirectFwdFused"
NO_SOLVER = "is no convolution solver, and crashes MIOpen's immediate mode"

GTC, _HIP = "ConvAsmImplicitGemmGTCDynamic", "ConvHipImplicitGemm"
_WEIGHTS_IN_FP32 = in_fp32(lambda p: p.k * p.c * p.f)

# fmt: off
SOLVERS: dict[str, Solver] = {
    "ConvDirectNaiveConvFwd": _like(_NAIVE, "F", dtypes=()),
    "ConvDirectNaiveConvBwd": _like(_NAIVE, "B"),
    "ConvDirectNaiveConvWrw": _like(_NAIVE, "W"),

    "GemmFwd1x1_0_1": _like(_GEMM, "F", POINTWISE, UNSTRIDED),
    "GemmBwd1x1_stride1": _like(_GEMM, "B", POINTWISE, UNSTRIDED),
    "GemmWrw1x1_stride1": _like(_GEMM, "W", POINTWISE, UNSTRIDED),
    "GemmFwd1x1_0_2": _like(
        _GEMM, "F", POINTWISE, stride_of(2), dims=(2,), workspace=subsampled_both),
    "GemmBwd1x1_stride2": _like(
        _GEMM, "B", POINTWISE, stride_of(2), dims=(2,), workspace=subsampled_both),
    "GemmFwdRest": _like(_GEMM, "F", NOT_1X1_GEMM, NOT_STRIDE_2_GEMM, workspace=im2col),
    "GemmBwdRest": _like(_GEMM, "B", NOT_1X1_GEMM, NOT_STRIDE_2_GEMM, workspace=im2col),
    "GemmWrwUniversal": _like(_GEMM, "W", NOT_1X1_GEMM, workspace=im2col),

    GTC + "FwdXdlopsNHWC": _like(_GTC_NHWC, "F", Need(
        "more than 4 input channels where the filter is dilated in height",
        lambda p: p.c > 4 or p.sizes[22] == 1 or p.filter[0] == 1, UNDILATED.test)),
    GTC + "BwdXdlopsNHWC": _like(_GTC_NHWC, "B"),
    GTC + "WrwXdlopsNHWC": _like(_GTC_NHWC, "W", CORRECT_GRADIENT),
    GTC + "FwdXdlops": _like(_GTC_NCHW, "F", ONE_GROUP),
    GTC + "BwdXdlops": _like(_GTC_NCHW, "B", Need(
        "one group for fp32", lambda p: p.g == 1 or p.dtype != "fp32", always)),
    GTC + "WrwXdlops": _like(_GTC_NCHW, "W", ONE_GROUP, workspace=unknown),
    "ConvAsmImplicitGemmV4R1DynamicFwd": _like(_ASM_V4R1, "F"),
    "ConvAsmImplicitGemmV4R1DynamicFwd_1x1": _like(_ASM_V4R1, "F", FILTER_1X1),
    "ConvAsmImplicitGemmV4R1DynamicBwd": _like(_ASM_V4R1, "B"),
    "ConvAsmImplicitGemmV4R1DynamicWrw": _like(_ASM_V4R1, "W", workspace=unknown, most_copies=8),

    # Composable Kernel. For backward weights, MIOpen now asks it how much workspace to add.
    _HIP + "GroupFwdXdlops": _like(_CK_GROUP, "F"),
    _HIP + "GroupBwdXdlops": _like(_CK_GROUP, "B"),
    _HIP + "GroupWrwXdlops": _like(_CK_GROUP, "W", workspace=unknown),
    _HIP + "3DGroupFwdXdlops": _like(_CK_GROUP, "F", dims=(3,)),
    _HIP + "3DGroupBwdXdlops": _like(_CK_GROUP, "B", dims=(3,)),
    _HIP + "3DGroupWrwXdlops": _like(_CK_GROUP, "W", dims=(3,), workspace=unknown),
    _HIP + "FwdXdlops": _like(_CK_NHWC, "F", dtypes=(*_NO_BF16, "int8")),
    _HIP + "BwdXdlops": _like(_CK_NHWC, "B"),
    "ConvCkIgemmFwdV6r1DlopsNchw": Solver(
        (F,), (ONE_GROUP, SMALL_TENSORS), unknown, dtypes=_NO_BF16, archs=_UP_TO_RDNA2,
        never=f"is off by default{LATER}"),

    "ConvMlirIgemmFwd": _like(_MLIR, "F", dtypes=(*_NO_BF16, "int8")),
    "ConvMlirIgemmBwd": _like(_MLIR, "B"),
    "ConvMlirIgemmWrW": _like(_MLIR, "W"),
    "ConvMlirIgemmFwdXdlops": _like(_MLIR_XDLOPS, "F", dtypes=(*_NO_BF16, "int8")),
    "ConvMlirIgemmBwdXdlops": _like(_MLIR_XDLOPS, "B"),
    "ConvMlirIgemmWrWXdlops": _like(_MLIR_XDLOPS, "W", workspace=in_fp32(mlir_weights)),

    _HIP + "ForwardV4R4Xdlops": _like(_HIP_XDLOPS, "F", FORWARD_TILES),
    _HIP + "ForwardV4R5Xdlops": _like(_HIP_XDLOPS, "F", FORWARD_TILES, Need(
        "a filter other than 1x1", lambda p: p.f > 1, always)),
    _HIP + "ForwardV4R4Xdlops_Padded_Gemm": _like(_HIP_XDLOPS, "F", Need(
        "sizes that leave a tile part empty",
        lambda p: not divide((p.kg, p.n * p.o, p.cg * p.f), (16, 64, 4)))),
    _HIP + "BwdDataV4R1Xdlops": _like(_HIP_XDLOPS, "B", whole_tiles(
        "C/G, N*H*W and K/G*Y*X", fills_backward_tiles), dtypes=("fp16", "bf16"), archs="gfx908"),
    _HIP + "WrwV4R4Xdlops": _like(_HIP_XDLOPS, "W", whole_tiles(
        "K/G, C/G*Y*X and N*Ho*Wo", lambda p: fills_matrix_tiles(p.kg, p.cg * p.f, p.n * p.o)),
        workspace=_WEIGHTS_IN_FP32),
    _HIP + "WrwV4R4Xdlops_Padded_Gemm": _like(_HIP_XDLOPS, "W", workspace=_WEIGHTS_IN_FP32),

    _HIP + "V4R4Fwd": _like(_HIP_V4R4, "F", whole_tiles(
        "K, N*Ho*Wo and C*Y*X", lambda p: divide((p.k, p.n * p.o, p.c * p.f), (32, 32, 4)))),
    _HIP + "V4R4WrW": _like(_HIP_V4R4, "W", whole_tiles(
        "K, C*Y*X and N*Ho*Wo", lambda p: divide((p.k, p.c * p.f, p.n * p.o), (32, 32, 4)))),
    _HIP + "BwdDataV1R1": _like(_HIP_V4R4, "B", whole_tiles(
        "C*Y*X, N*Ho*Wo and K", lambda p: divide((p.c * p.f, p.n * p.o, p.k), (32, 32, 4))),
        workspace=in_fp32(lambda p: p.x)),
    _HIP + "V4R1Fwd": _like(_HIP_V4R1, "F", whole_tiles(
        "N, C/G and K/G", lambda p: fills_v4r1_tiles(p, p.n, p.o, p.cg, p.f, 32))),
    _HIP + "V4R1WrW": _like(_HIP_V4R1, "W", whole_tiles(
        "N, C/G and K/G", lambda p: fills_v4r1_tiles(p, p.cg, p.f, p.n, p.o, 64))),

    "ConvBinWinogradRxSf2x3": _like(_BIN_WINOGRAD, "FBW", GROUPS_OR_WEIGHTS),
    "ConvBinWinogradRxSf3x2": _like(_BIN_WINOGRAD, "FBW"),
    "ConvBinWinogradRxSf2x3g1": _like(_BIN_WINOGRAD, "FBW", ONE_GROUP),
    "ConvBinWinogradRxS": _like(
        _ASM, "FBW", ONE_GROUP, UNDILATED, stride_of(1, 2), PAD_INSIDE,
        Need("enough channels for its filter", fills_winograd_pipeline), dtypes=_NO_BF16),
    "ConvBinWinograd3x3U": _like(
        _ASM, "FB", ONE_GROUP, UNSTRIDED, UNDILATED, SAME_3X3,
        Need("18 or more source channels, even", lambda p: p.source >= 18 and p.source % 2 == 0),
        Need("at most 2^28 elements in an image", lambda p: max(p.c, p.k) * p.i <= 2**28),
        sure=True),
    "ConvWinoRageRxS<2-3>": _like(_NEW_WINOGRAD, "FBW", archs="gfx(942|950|12..)"),
    "ConvWinoFuryRxS<2-3>": _like(
        _NEW_WINOGRAD, "FBW",
        Need("a filter of at most 3x3", lambda p: p.direction == W or max(p.filter) <= 3),
        dtypes=("fp16",), workspace=unknown, known_on="gfx(11..|120.)"),
    **dict(_multipass(3, tile) for tile in (2, 3, 4, 5, 6)),
    **dict(_multipass(side, tile) for side, tile in ((5, 3), (5, 4), (7, 2), (7, 3))),
    **dict(_multipass(7, tile, 1, 1) for tile in (2, 3)),
    **dict(_multipass(1, 1, 7, tile) for tile in (2, 3)),

    "ConvOclDirectFwd": _like(
        _OCL, "FB", UNDILATED, stride_of(1, 2), EQUAL_PADS, PAD_INSIDE,
        Need("groups, or a square filter of 3, 5, 7, 9 or 11", is_ocl_filter),
        Need("stride 1 for fp16 forward",
             lambda p: (p.dtype, p.direction, p.strided) != ("fp16", F, True), always)),
    "ConvOclDirectFwd1x1": _like(
        _OCL, "FB", ONE_GROUP, POINTWISE, UNDILATED, sure=True, archs=_UP_TO_MI200),
    "ConvOclDirectFwdGen": _like(
        _OCL, "F", ONE_GROUP, UNDILATED, EQUAL_PADS,
        Need("equal strides", lambda p: p.stride[0] == p.stride[1]),
        Need("a filter side over 11, or a strided filter other than 1x1",
             lambda p: max(p.filter) > 11 or (p.strided and p.f > 1))),
    "ConvOclDirectFwd11x11": _like(
        _OCL, "F", ONE_GROUP, UNDILATED, filter_of(11, 11), stride_of(4)),
    FUSION_ID: _like(_OCL, "FB", never=NO_SOLVER),
    "ConvOclBwdWrW53": _like(
        _OCL, "W", UNSTRIDED, UNDILATED,
        Need("a filter higher than its padding", lambda p: p.filter[0] > p.pad[0]),
        Need("no 7x7 filter with padding 3, for fp16",
             lambda p: (p.dtype, *p.filter, *p.pad) != ("fp16", 7, 7, 3, 3)),
        workspace=ocl_53_weights),
    "ConvOclBwdWrW2NonTunable": Solver(
        (W,),
        (ONE_GROUP, Need("a 1x1 or 3x3 filter", lambda p: p.filter in PLAIN_FILTER), *OCL_WRW2),
        lambda p: partial_weights(p, 1), archs=_UP_TO_RDNA2),
    **dict(map(_ocl_wrw2, (1, 2, 4, 8, 16))),
    "ConvOclBwdWrW1x1": _like(
        _OCL, "W", ONE_GROUP, UNDILATED, FILTER_1X1,
        Need("C and K divisible by 16", lambda p: divide((p.cg, p.kg), (16, 16))),
        workspace=ocl_1x1_input, sure=True, archs=_UP_TO_MI200),

    "ConvAsmBwdWrW1x1": _like(_ASM_POINTWISE, "W"),
    "ConvAsm1x1U": _like(
        _ASM_POINTWISE, "FB",
        Need("channels and pixels that pack in pairs, for fp16",
             lambda p: p.dtype == "fp32" or packs_halves(p)),
        Need("under 2^22 elements in an image", lambda p: max(p.c * p.i, p.k * p.o) < 2**22),
        dtypes=_NO_BF16),
    "ConvAsm1x1UV2": _like(_ASM_POINTWISE, "FB", stride_of(2), dtypes=_FP32, workspace=None),
    "ConvAsm3x3U": _like(
        _ASM, "FB", UNSTRIDED, UNDILATED, SAME_3X3,
        Need("a width of 4 to 1000", lambda p: 4 <= p.image[1] <= 1000),
        Need("a group's source channels divisible by 4", lambda p: p.source // p.g % 4 == 0),
        sure=True, archs=_UP_TO_MI200),
    "ConvAsmBwdWrW3x3": _like(
        _ASM, "W", UNDILATED, UNSTRIDED, SAME_3X3,
        Need("channels and sizes that its kernel can index", fits_weight_gradient_3x3),
        dtypes=_NO_BF16),
    "ConvAsm5x10u2v2f1": _like(_ASM, "F", ONE_GROUP, filter_of(5, 10), stride_of(2)),
    "ConvAsm5x10u2v2b1": _like(_ASM, "B", ONE_GROUP, filter_of(5, 10), stride_of(2)),
    "ConvAsm7x7c3h224w224k64u2v2p3q3f1": _like(
        _ASM, "F", ONE_GROUP, filter_of(7, 7), stride_of(2),
        Need("the shape in its name",
             lambda p: (p.c, p.k, *p.image, *p.pad) == (3, 64, 224, 224, 3, 3))),

    "fft": Solver(
        (F, B),
        (ONE_GROUP, UNSTRIDED, UNDILATED,
         filter_of(5, 5)._replace(settled=lambda p: p.filter in PLAIN_FILTER),
         Need("padding 2", lambda p: p.pad == (2, 2)),
         Need("a square image of 7, 14, 27 or 28",
              lambda p: p.image in ((7, 7), (14, 14), (27, 27), (28, 28))),
         Need("N and K of at most 512", lambda p: max(p.n, p.k) <= 512),
         whole_tiles("N*C, C*K and N*K",
                     lambda p: divide((p.n * p.c, p.c * p.k, p.n * p.k), (16,) * 3)),
         INT_IMAGES),
        spectra, sure=True, dtypes=_FP32),

    # Little of these has been read but their names and types, so their rules are wide.
    "ConvHipConv": Solver(
        (F, B, W),
        (Need("TF32 for fp32", lambda p: p.dtype != "fp32" or p.form.tf32, always),),
        unknown, dims=(2, 3), layouts=_EITHER, known_on="gfx(950|125.)"),
    "ConvDepthwiseFwd2D": _DEPTHWISE,
    "ConvDepthwiseFwd3D": _DEPTHWISE._replace(dims=(3,), archs="gfx9(42|50)"),
}

# MIOpen 3.6 has these HIP ports in place of the OpenCL solvers. They are taken to run alike.
PORTED_FROM = {
    "ConvHipDirectFwd": "ConvOclDirectFwd",
    "ConvHipDirectFwd11x11": "ConvOclDirectFwd11x11",
    "ConvHipBwdWrW53": "ConvOclBwdWrW53",
}
SOLVERS |= {port: SOLVERS[old]._replace(workspace=unknown) for port, old in PORTED_FROM.items()}

TRANSPOSED = "Transposed"
SOLVERS |= {
    TRANSPOSED + name: _for_channels_last(row)
    for name, row in SOLVERS.items()
    if name.startswith(("ConvBinWino", "ConvWinoRage", "ConvWinoFury"))
}
# fmt: on
