"""The direct solvers, in OpenCL and in assembly. They run only on older GPUs."""

from heurcache.families.conv.form import FORWARD
from heurcache.families.conv.solvers import workspaces
from heurcache.families.conv.solvers.needs import (
    COMMON_FILTERS,
    FILTER_1X1,
    IMAGES_FIT_INT32,
    ONE_GROUP,
    PADDED_3X3,
    PADDING_INSIDE_FILTER,
    POINTWISE,
    UNDILATED,
    UNSTRIDED,
    Need,
    always,
    filter_of,
    stride_of,
)
from heurcache.families.conv.solvers.rows.solver import (
    BWD,
    FP32_ONLY,
    FP32_OR_FP16,
    FWD,
    UP_TO_MI100,
    UP_TO_MI200,
    UP_TO_RDNA2,
    WRW,
    Solver,
)
from heurcache.families.conv.solvers.shape import Conv, are_multiples

# Old Radeon databases list this name, but MIOpen keeps it for fused operations and has no solver
# behind it. Immediate mode crashes on a record that holds it.
FUSION_ID = "ConvOclDirectFwdFused"
NOT_A_SOLVER = "is no convolution solver, and crashes MIOpen's immediate mode"

# The positions in a pair of sizes, such as `conv.filter`.
_HEIGHT, _WIDTH = 0, 1


def _has_opencl_filter(conv: Conv) -> bool:
    if conv.groups > 1:
        return True
    if conv.padding == (0, 0) and conv.filter in ((5, 10), (5, 20), (4, 4)):
        return conv.dtype == "fp16" if conv.filter_pixels == 4 * 4 else conv.stride == (2, 2)
    return conv.filter in ((3, 3), (5, 5), (7, 7), (9, 9), (11, 11))


def _ocl_wrw2(images_per_block: int) -> dict[str, Solver]:
    """Return the entry of the `ConvOclBwdWrW2` solver that sums so many images in each block."""
    solver = _OCL_WRW2.variant(
        WRW,
        Need(
            "groups, or a filter other than 1x1 and 3x3",
            lambda conv: conv.groups > 1 or conv.filter not in COMMON_FILTERS,
        ),
        Need(
            f"a batch of at least {images_per_block}", lambda conv: conv.batch >= images_per_block
        ),
        workspace=lambda conv: workspaces.partial_weights(conv, images_per_block),
    )
    return {f"ConvOclBwdWrW2<{images_per_block}>": solver}


_EQUAL_PADDING = Need(
    "equal padding on both axes", lambda conv: conv.padding[_HEIGHT] == conv.padding[_WIDTH]
)
_OCL = Solver(needs=(IMAGES_FIT_INT32,), archs=UP_TO_RDNA2)
_OCL_WRW2 = Solver(
    needs=(
        UNDILATED,
        IMAGES_FIT_INT32,
        Need(
            "filter height - stride >= padding",
            lambda conv: conv.filter[_HEIGHT] - conv.stride[_HEIGHT] >= conv.padding[_HEIGHT],
        ),
        Need("a filter at least 2 high", lambda conv: conv.filter[_HEIGHT] >= 2),
        Need("an output at least 6 wide", lambda conv: conv.output[_WIDTH] >= 6),
    ),
    archs=UP_TO_RDNA2,
)

OPENCL_SOLVERS = {
    "ConvOclDirectFwd": _OCL.variant(
        FWD + BWD,
        UNDILATED,
        stride_of(1, 2),
        _EQUAL_PADDING,
        PADDING_INSIDE_FILTER,
        Need("groups, or a square filter of 3, 5, 7, 9 or 11", _has_opencl_filter),
        Need(
            "stride 1 for fp16 forward",
            lambda conv: conv.dtype != "fp16" or conv.direction != FORWARD or not conv.is_strided,
            always,
        ),
    ),
    "ConvOclDirectFwd1x1": _OCL.variant(
        FWD + BWD, ONE_GROUP, POINTWISE, UNDILATED, is_sure=True, archs=UP_TO_MI200
    ),
    "ConvOclDirectFwdGen": _OCL.variant(
        FWD,
        ONE_GROUP,
        UNDILATED,
        _EQUAL_PADDING,
        Need("equal strides", lambda conv: conv.stride[_HEIGHT] == conv.stride[_WIDTH]),
        Need(
            "a filter side over 11, or a strided filter other than 1x1",
            lambda conv: max(conv.filter) > 11 or (conv.is_strided and conv.filter_pixels > 1),
        ),
    ),
    "ConvOclDirectFwd11x11": _OCL.variant(
        FWD, ONE_GROUP, UNDILATED, filter_of(11, 11), stride_of(4)
    ),
    FUSION_ID: _OCL.variant(FWD + BWD, disabled_because=NOT_A_SOLVER),
    "ConvOclBwdWrW53": _OCL.variant(
        WRW,
        UNSTRIDED,
        UNDILATED,
        Need(
            "a filter higher than its padding",
            lambda conv: conv.filter[_HEIGHT] > conv.padding[_HEIGHT],
        ),
        Need(
            "no 7x7 filter with padding 3, for fp16",
            lambda conv: (conv.dtype, conv.filter, conv.padding) != ("fp16", (7, 7), (3, 3)),
        ),
        workspace=workspaces.ocl_53_weights,
    ),
    "ConvOclBwdWrW2NonTunable": _OCL_WRW2.variant(
        WRW,
        ONE_GROUP,
        Need("a 1x1 or 3x3 filter", lambda conv: conv.filter in COMMON_FILTERS),
        workspace=lambda conv: workspaces.partial_weights(conv, images_per_block=1),
    ),
    **_ocl_wrw2(1),
    **_ocl_wrw2(2),
    **_ocl_wrw2(4),
    **_ocl_wrw2(8),
    **_ocl_wrw2(16),
    "ConvOclBwdWrW1x1": _OCL.variant(
        WRW,
        ONE_GROUP,
        UNDILATED,
        FILTER_1X1,
        Need(
            "C and K divisible by 16",
            lambda conv: are_multiples((conv.in_per_group, conv.out_per_group), (16, 16)),
        ),
        workspace=workspaces.ocl_1x1_input,
        is_sure=True,
        archs=UP_TO_MI200,
    ),
}


def _packs_fp16_in_pairs(conv: Conv) -> bool:
    if conv.dtype == "fp32":
        return True
    if conv.direction == FORWARD:
        written_pixels, in_channel_step = conv.out_pixels, 2
    else:
        written_pixels, in_channel_step = conv.in_pixels, 4
    channels_pair_up = are_multiples((conv.in_channels, conv.out_channels), (in_channel_step, 2))
    return channels_pair_up and conv.written_channels >= 4 and written_pixels > 1


def _has_small_pointwise_tensors(conv: Conv) -> bool:
    subsampled_input = conv.in_channels * conv.batch_out_pixels
    weights = conv.in_channels * conv.out_channels
    return max(subsampled_input, weights, conv.output_elements) < 2**29


def _fits_weight_gradient_3x3(conv: Conv) -> bool:
    """Test the limits of `ConvAsmBwdWrW3x3`, other than those on its filter and stride.

    `tools/check/miopen.py` compares this test with MIOpen 3.4.0 on thousands of random layers.
    """
    has_whole_vectors = conv.in_per_group % 4 == 0 or conv.out_per_group % 4 == 0
    has_pairs_of_images = conv.dtype == "fp32" or conv.batch % 2 == 0
    is_small = (
        conv.image[_WIDTH] <= 512
        and conv.max_channels * conv.in_pixels < 2**22
        and conv.max_tensor_elements < 2**29
    )
    return has_whole_vectors and has_pairs_of_images and is_small


def _is_resnet_stem(conv: Conv) -> bool:
    channels = (conv.in_channels, conv.out_channels)
    return channels == (3, 64) and conv.image == (224, 224) and conv.padding == (3, 3)


_ASM = Solver(needs=(IMAGES_FIT_INT32,), dtypes=FP32_ONLY, archs=UP_TO_MI100)
_ASM_POINTWISE = Solver(
    needs=(
        ONE_GROUP,
        POINTWISE,
        UNDILATED,
        stride_of(1, 2),
        IMAGES_FIT_INT32,
        Need("N, C and K under 2^16", lambda conv: max(conv.batch, conv.max_channels) < 2**16),
        Need(
            "under 2^24 elements in an image",
            lambda conv: conv.max_channels * conv.out_pixels < 2**24,
        ),
        Need("under 2^29 elements in a tensor", _has_small_pointwise_tensors),
    ),
    workspace=workspaces.subsampled_input,
    is_sure=True,
    archs=UP_TO_MI200,
    has_fp16_variant=False,
)

ASSEMBLY_SOLVERS = {
    "ConvAsmBwdWrW1x1": _ASM_POINTWISE.variant(WRW),
    "ConvAsm1x1U": _ASM_POINTWISE.variant(
        FWD + BWD,
        Need("channels and pixels that pack in pairs, for fp16", _packs_fp16_in_pairs),
        Need("under 2^22 elements in an image", lambda conv: conv.max_image_elements < 2**22),
        dtypes=FP32_OR_FP16,
    ),
    "ConvAsm1x1UV2": _ASM_POINTWISE.variant(
        FWD + BWD, stride_of(2), dtypes=FP32_ONLY, workspace=None
    ),
    "ConvAsm3x3U": _ASM.variant(
        FWD + BWD,
        UNSTRIDED,
        UNDILATED,
        PADDED_3X3,
        Need("a width of 4 to 1000", lambda conv: 4 <= conv.image[_WIDTH] <= 1000),
        Need(
            "a group's source channels divisible by 4",
            lambda conv: conv.read_channels // conv.groups % 4 == 0,
        ),
        is_sure=True,
        archs=UP_TO_MI200,
    ),
    "ConvAsmBwdWrW3x3": _ASM.variant(
        WRW,
        UNDILATED,
        UNSTRIDED,
        PADDED_3X3,
        Need("channels and sizes that its kernel can index", _fits_weight_gradient_3x3),
        dtypes=FP32_OR_FP16,
    ),
    "ConvAsm5x10u2v2f1": _ASM.variant(FWD, ONE_GROUP, filter_of(5, 10), stride_of(2)),
    "ConvAsm5x10u2v2b1": _ASM.variant(BWD, ONE_GROUP, filter_of(5, 10), stride_of(2)),
    "ConvAsm7x7c3h224w224k64u2v2p3q3f1": _ASM.variant(
        FWD,
        ONE_GROUP,
        filter_of(7, 7),
        stride_of(2),
        Need("the shape in its name", _is_resnet_stem),
    ),
}
