"""Whether a problem fills the tiles of the implicit-GEMM solvers that run only up to the MI200.

An implicit GEMM treats the convolution as a matrix product without unfolding the input. These
older kernels do not pad, so the product's three sizes must be multiples of their tiles.
`tools/check/miopen.py` compares these tests with MIOpen 3.4.0 on thousands of random layers.
"""

import math

from heurcache.families.conv.form import BACKWARD_DATA, FORWARD
from heurcache.families.conv.solvers.shape import Conv, are_multiples, ceil_div

# The smallest tile (m, n, k) of the V4R4 and V1R1 kernels.
_V4R4_TILE = (32, 32, 4)


def forward_gemm(conv: Conv) -> tuple[int, int, int]:
    """Return the sizes (m, n, k) of one group's forward product."""
    return conv.out_per_group, conv.batch_out_pixels, conv.patch_elements


def backward_weights_gemm(conv: Conv) -> tuple[int, int, int]:
    """Return the sizes (m, n, k) of one group's product for the weights' gradient."""
    return conv.out_per_group, conv.patch_elements, conv.batch_out_pixels


def fills_xdlops(m: int, n: int, k: int) -> bool:
    """Say whether a product fills the smallest tiles of the matrix cores."""
    sizes = (m, n, k, m * n, k * m, k * n)
    return are_multiples(sizes, (4, 16, 4, 256, 64, 64)) and (m % 16 == 0 or n % 64 == 0)


def fills_v4r4_forward(conv: Conv) -> bool:
    patch = conv.in_channels * conv.filter_pixels
    return are_multiples((conv.out_channels, conv.batch_out_pixels, patch), _V4R4_TILE)


def fills_v4r4_backward_weights(conv: Conv) -> bool:
    patch = conv.in_channels * conv.filter_pixels
    return are_multiples((conv.out_channels, patch, conv.batch_out_pixels), _V4R4_TILE)


def fills_v1r1_backward_data(conv: Conv) -> bool:
    patch = conv.in_channels * conv.filter_pixels
    return are_multiples((patch, conv.batch_out_pixels, conv.out_channels), _V4R4_TILE)


def fills_v4r1_forward(conv: Conv) -> bool:
    columns, summed = (conv.batch, conv.out_pixels), (conv.in_per_group, conv.filter_pixels)
    return _fills_v4r1(conv, columns, summed, column_tile=32)


def fills_v4r1_backward_weights(conv: Conv) -> bool:
    columns, summed = (conv.in_per_group, conv.filter_pixels), (conv.batch, conv.out_pixels)
    return _fills_v4r1(conv, columns, summed, column_tile=64)


def _fills_v4r1(
    conv: Conv, columns: tuple[int, int], summed: tuple[int, int], column_tile: int
) -> bool:
    """The product's columns and its summed axis are each given as (outer size, pixels)."""
    per_register = 1 if conv.dtype == "fp32" else 2
    column_count = math.prod(columns)
    return (
        are_multiples((columns[0], column_count), (8, column_tile))
        and are_multiples((summed[0], math.prod(summed)), (per_register, 8 * per_register))
        and are_multiples((conv.out_per_group, column_count * conv.out_per_group), (16, 1024))
    )


def fills_v4r1_xdlops_backward_data(conv: Conv) -> bool:
    """Test `BwdDataV4R1Xdlops`. It runs a GEMM for each phase of the stride, and all must fit."""
    positions = conv.batch
    # For each combination of the axes' phases, the number of the filter's taps that fall on it.
    taps_by_phase = [1]
    axes = zip(
        conv.image, conv.output, conv.filter, conv.padding, conv.stride, conv.dilation, strict=True
    )
    for in_size, out_size, filter_size, pad, stride, dilation in axes:
        phases = stride // math.gcd(stride, dilation)
        first = max(0, pad - dilation * (phases - 1)) // stride
        end = min(
            out_size + ceil_div(dilation * (filter_size - 1), stride),
            ceil_div(pad + in_size - 1, stride) + 1,
        )
        positions *= end - first
        taps_by_phase = [
            taps * ceil_div(filter_size - phase, phases)
            for taps in taps_by_phase
            for phase in range(phases)
        ]
    channel_step = 16 if conv.dtype == "fp16" else 8
    if not are_multiples((conv.out_per_group, conv.batch_out_pixels), (channel_step, 16)):
        return False
    return all(
        fills_xdlops(conv.in_per_group, positions, conv.out_per_group * taps)
        for taps in taps_by_phase
    )


def fills_dynamic_v4r1(conv: Conv) -> bool:
    """Say whether a problem fills the smallest tiles of `ConvAsmImplicitGemmV4R1Dynamic`."""
    channels = (conv.in_channels, conv.out_channels)
    if conv.direction == FORWARD:
        summed = conv.in_channels * conv.filter_pixels
        sizes = (conv.batch, conv.out_channels, summed, conv.batch_out_pixels)
        return are_multiples(sizes, (4, 16, 4, 32))
    if conv.direction == BACKWARD_DATA:
        return are_multiples(channels, (64, 8))
    return are_multiples(channels, (8, 32))


def fills_gtc_vectors(conv: Conv) -> bool:
    """Test the channels-first `GTCDynamic` solvers, which move channels four at a time."""
    if conv.direction == BACKWARD_DATA:
        return conv.in_per_group % 4 == 0
    if conv.dtype == "fp16":
        return True
    return conv.out_per_group % 4 == 0 and (conv.direction == FORWARD or conv.in_per_group % 4 == 0)
