"""The implicit-GEMM solvers. In their names, Xdlops means that they use the matrix cores."""

from heurcache.families.conv.form import CHANNELS_LAST
from heurcache.families.conv.solvers import workspaces
from heurcache.families.conv.solvers.needs import (
    CORRECT_GRADIENT,
    FILTER_1X1,
    IMAGES_FIT_INT32,
    ONE_GROUP,
    SINCE_2024,
    TENSORS_UNDER_2_GIB,
    UNDILATED,
    Need,
    always,
    has_no_huge_image,
    whole_tiles,
)
from heurcache.families.conv.solvers.rows import tiles
from heurcache.families.conv.solvers.rows.solver import (
    BWD,
    EITHER_LAYOUT,
    FLOATS,
    FP32_ONLY,
    FP32_OR_FP16,
    FWD,
    MI100_OR_MI200,
    UP_TO_RDNA2,
    WITH_MATRIX_CORES,
    WRW,
    Solver,
)
from heurcache.families.conv.solvers.shape import Conv, are_multiples

# The beginnings of the solvers' names.
GTC = "ConvAsmImplicitGemmGTCDynamic"
_HIP = "ConvHipImplicitGemm"

_FP32_FP16_OR_INT8 = (*FP32_OR_FP16, "int8")

# Kernels that are written in assembly.


def _has_channels_for_dilation(conv: Conv) -> bool:
    (filter_h, _), (dilation_h, _) = conv.filter, conv.dilation
    return conv.in_channels > 4 or dilation_h == 1 or filter_h == 1


_CHANNELS_FOR_DILATION = Need(
    "more than 4 input channels where the filter is dilated in height",
    _has_channels_for_dilation,
    is_same_for_kind=UNDILATED.is_met,
)
_IMAGES_UNDER_4_GIB = Need(
    "each image under 4 GiB",
    lambda conv: conv.element_bytes * conv.max_image_elements < 2**32,
    is_same_for_kind=has_no_huge_image,
)
_ONE_GROUP_FOR_FP32 = Need(
    "one group for fp32", lambda conv: conv.groups == 1 or conv.dtype != "fp32", always
)
_GTC_NHWC = Solver(
    needs=(ONE_GROUP, _IMAGES_UNDER_4_GIB),
    workspace=workspaces.gtc_copies,
    is_sure=True,
    layouts=EITHER_LAYOUT,
    archs=WITH_MATRIX_CORES,
)
_GTC_NCHW = Solver(
    needs=(IMAGES_FIT_INT32, Need("channels divisible by 4", tiles.fills_gtc_vectors)),
    dtypes=FP32_OR_FP16,
    archs="gfx908",
)
_ASM_V4R1 = Solver(
    needs=(ONE_GROUP, IMAGES_FIT_INT32, whole_tiles("N, C and K", tiles.fills_dynamic_v4r1)),
    dtypes=FP32_ONLY,
    archs="gfx90[06]",
)
_ASSEMBLY_SOLVERS = {
    GTC + "FwdXdlopsNHWC": _GTC_NHWC.variant(FWD, _CHANNELS_FOR_DILATION),
    GTC + "BwdXdlopsNHWC": _GTC_NHWC.variant(BWD),
    GTC + "WrwXdlopsNHWC": _GTC_NHWC.variant(WRW, CORRECT_GRADIENT),
    GTC + "FwdXdlops": _GTC_NCHW.variant(FWD, ONE_GROUP),
    GTC + "BwdXdlops": _GTC_NCHW.variant(BWD, _ONE_GROUP_FOR_FP32),
    GTC + "WrwXdlops": _GTC_NCHW.variant(WRW, ONE_GROUP, workspace=workspaces.unknown),
    "ConvAsmImplicitGemmV4R1DynamicFwd": _ASM_V4R1.variant(FWD),
    "ConvAsmImplicitGemmV4R1DynamicFwd_1x1": _ASM_V4R1.variant(FWD, FILTER_1X1),
    "ConvAsmImplicitGemmV4R1DynamicBwd": _ASM_V4R1.variant(BWD),
    "ConvAsmImplicitGemmV4R1DynamicWrw": _ASM_V4R1.variant(
        WRW, workspace=workspaces.unknown, max_copies=8
    ),
}

# Kernels from Composable Kernel (CK). For backward weights, MIOpen now asks CK how much workspace
# to add, so we cannot tell the size.

_CK_GROUP_2D = Solver(
    workspace=workspaces.ck_copies,
    dtypes=(*FLOATS, "int8"),
    layouts=EITHER_LAYOUT,
    known_on="gfx(90[8a]|9[45].|1[12]..)",
)
_CK_GROUP_3D = _CK_GROUP_2D._replace(spatial_dims=(3,))
_CK_NHWC = Solver(
    needs=(ONE_GROUP, TENSORS_UNDER_2_GIB), layouts=CHANNELS_LAST, archs=WITH_MATRIX_CORES
)
_CK_SOLVERS = {
    _HIP + "GroupFwdXdlops": _CK_GROUP_2D.variant(FWD),
    _HIP + "GroupBwdXdlops": _CK_GROUP_2D.variant(BWD),
    _HIP + "GroupWrwXdlops": _CK_GROUP_2D.variant(WRW, workspace=workspaces.unknown),
    _HIP + "3DGroupFwdXdlops": _CK_GROUP_3D.variant(FWD),
    _HIP + "3DGroupBwdXdlops": _CK_GROUP_3D.variant(BWD),
    _HIP + "3DGroupWrwXdlops": _CK_GROUP_3D.variant(WRW, workspace=workspaces.unknown),
    _HIP + "FwdXdlops": _CK_NHWC.variant(FWD, dtypes=_FP32_FP16_OR_INT8),
    _HIP + "BwdXdlops": _CK_NHWC.variant(BWD),
    "ConvCkIgemmFwdV6r1DlopsNchw": Solver(
        directions=FWD,
        needs=(ONE_GROUP, TENSORS_UNDER_2_GIB),
        workspace=workspaces.unknown,
        dtypes=FP32_OR_FP16,
        archs=UP_TO_RDNA2,
        disabled_because=f"is off by default{SINCE_2024}",
    ),
}

# Kernels that the MLIR compiler generates.

_MLIR = Solver(
    needs=(IMAGES_FIT_INT32,),
    dtypes=FP32_OR_FP16,
    layouts=EITHER_LAYOUT,
    archs="gfx(803|906|103.)",
    known_on="gfx(803|906)",
)
_MLIR_XDLOPS = _MLIR._replace(archs=WITH_MATRIX_CORES, known_on=MI100_OR_MI200)
_MLIR_SOLVERS = {
    "ConvMlirIgemmFwd": _MLIR.variant(FWD, dtypes=_FP32_FP16_OR_INT8),
    "ConvMlirIgemmBwd": _MLIR.variant(BWD),
    "ConvMlirIgemmWrW": _MLIR.variant(WRW),
    "ConvMlirIgemmFwdXdlops": _MLIR_XDLOPS.variant(FWD, dtypes=_FP32_FP16_OR_INT8),
    "ConvMlirIgemmBwdXdlops": _MLIR_XDLOPS.variant(BWD),
    "ConvMlirIgemmWrWXdlops": _MLIR_XDLOPS.variant(
        WRW, workspace=workspaces.fp32_accumulator(workspaces.mlir_accumulated_weights)
    ),
}

# Older HIP kernels that use the matrix cores.

_FORWARD_TILES = whole_tiles(
    "K/G, N*Ho*Wo and C/G*Y*X", lambda conv: tiles.fills_xdlops(*tiles.forward_gemm(conv))
)
_WEIGHTS_IN_FP32 = workspaces.fp32_accumulator(
    lambda conv: conv.out_channels * conv.in_channels * conv.filter_pixels
)
_HIP_XDLOPS = Solver(needs=(TENSORS_UNDER_2_GIB,), archs=MI100_OR_MI200, has_fp16_variant=False)
_HIP_XDLOPS_SOLVERS = {
    _HIP + "ForwardV4R4Xdlops": _HIP_XDLOPS.variant(FWD, _FORWARD_TILES),
    _HIP + "ForwardV4R5Xdlops": _HIP_XDLOPS.variant(
        FWD,
        _FORWARD_TILES,
        Need("a filter other than 1x1", lambda conv: conv.filter_pixels > 1, always),
    ),
    _HIP + "ForwardV4R4Xdlops_Padded_Gemm": _HIP_XDLOPS.variant(
        FWD,
        Need(
            "sizes that leave a tile part empty",
            lambda conv: not are_multiples(tiles.forward_gemm(conv), (16, 64, 4)),
        ),
    ),
    _HIP + "BwdDataV4R1Xdlops": _HIP_XDLOPS.variant(
        BWD,
        whole_tiles("C/G, N*H*W and K/G*Y*X", tiles.fills_v4r1_xdlops_backward_data),
        dtypes=("fp16", "bf16"),
        archs="gfx908",
    ),
    _HIP + "WrwV4R4Xdlops": _HIP_XDLOPS.variant(
        WRW,
        whole_tiles(
            "K/G, C/G*Y*X and N*Ho*Wo",
            lambda conv: tiles.fills_xdlops(*tiles.backward_weights_gemm(conv)),
        ),
        workspace=_WEIGHTS_IN_FP32,
    ),
    _HIP + "WrwV4R4Xdlops_Padded_Gemm": _HIP_XDLOPS.variant(WRW, workspace=_WEIGHTS_IN_FP32),
}

# Older HIP kernels that do not use the matrix cores.

_HIP_V4R1 = Solver(
    needs=(
        IMAGES_FIT_INT32,
        TENSORS_UNDER_2_GIB._replace(description=f"each tensor under 2 GiB{SINCE_2024}"),
    ),
    is_sure=True,
    archs=UP_TO_RDNA2,
    has_fp16_variant=False,
)
_HIP_V4R4 = _HIP_V4R1.variant((), ONE_GROUP, spatial_dims=(2, 3), dtypes=FP32_ONLY)
_HIP_SOLVERS = {
    _HIP + "V4R4Fwd": _HIP_V4R4.variant(
        FWD,
        whole_tiles("K, N*Ho*Wo and C*Y*X", tiles.fills_v4r4_forward),
    ),
    _HIP + "V4R4WrW": _HIP_V4R4.variant(
        WRW,
        whole_tiles("K, C*Y*X and N*Ho*Wo", tiles.fills_v4r4_backward_weights),
    ),
    _HIP + "BwdDataV1R1": _HIP_V4R4.variant(
        BWD,
        whole_tiles("C*Y*X, N*Ho*Wo and K", tiles.fills_v1r1_backward_data),
        workspace=workspaces.fp32_accumulator(lambda conv: conv.input_elements),
    ),
    _HIP + "V4R1Fwd": _HIP_V4R1.variant(
        FWD, whole_tiles("N, C/G and K/G", tiles.fills_v4r1_forward)
    ),
    _HIP + "V4R1WrW": _HIP_V4R1.variant(
        WRW, whole_tiles("N, C/G and K/G", tiles.fills_v4r1_backward_weights)
    ),
}

IMPLICIT_GEMM_SOLVERS = (
    _ASSEMBLY_SOLVERS | _CK_SOLVERS | _MLIR_SOLVERS | _HIP_XDLOPS_SOLVERS | _HIP_SOLVERS
)
