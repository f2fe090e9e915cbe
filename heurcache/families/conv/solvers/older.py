"""The longer tests of solvers that run only up to the MI200.

Each was compared with MIOpen 3.4.0 on thousands of random layers, by `tools/check/miopen.py`.
"""

import math

from heurcache.families.conv.solvers.needs import fills_matrix_tiles
from heurcache.families.conv.solvers.shape import B, Conv, F, W, divide
from heurcache.families.conv.solvers.workspaces import blocks

_WINOGRAD_TILE = 3
_MIN_WINOGRAD_TILES = 18


def fills_winograd_pipeline(conv: Conv) -> bool:
    """`ConvBinWinogradRxS` sums over channels and 3x3 tiles of the filter, and needs 18 of them."""
    if conv.direction == W:
        return bool(conv.dtype == "fp32" and not conv.strided)
    (height, width), channels = conv.filter, conv.source
    per_register = 2 if conv.dtype == "fp16" else 1  # Channels that are packed together.
    if channels % per_register:
        return False
    channels //= per_register
    rows, columns = blocks(height, _WINOGRAD_TILE), 2 * blocks(width, 2 * _WINOGRAD_TILE)
    if conv.strided and height % (2 * _WINOGRAD_TILE) != 1:
        rows += rows % 2
    if not conv.strided and width <= _WINOGRAD_TILE:
        columns = 1
    is_upsampling = conv.direction == B and conv.strided
    if channels % 2 and (is_upsampling or (not conv.strided and width <= _WINOGRAD_TILE)):
        return False
    if is_upsampling and conv.dtype == "fp32":
        return bool(height > 1 and rows * (columns // 2) * channels >= _MIN_WINOGRAD_TILES)
    if is_upsampling:
        rows, columns = blocks(height, 6) + (height + 4) // 6, blocks(width, 6)
    return bool(rows * columns * channels >= _MIN_WINOGRAD_TILES)


def fills_backward_tiles(conv: Conv) -> bool:
    """`…BwdDataV4R1Xdlops` runs one GEMM for each phase of the stride, and each must fill tiles."""
    positions, taps = conv.n, [1]
    dilations = conv.sizes[22:24]
    for size, out, side, pad, stride, dilation in zip(
        conv.image, conv.out, conv.filter, conv.pad, conv.stride, dilations, strict=True
    ):
        phases = stride // math.gcd(stride, dilation)
        first = max(0, pad - dilation * (phases - 1)) // stride
        end = min(out + blocks(dilation * (side - 1), stride), blocks(pad + size - 1, stride) + 1)
        positions *= end - first
        taps = [count * blocks(side - phase, phases) for count in taps for phase in range(phases)]
    if conv.kg % (16 if conv.dtype == "fp16" else 8) or conv.n * conv.o % 16:
        return False
    return all(fills_matrix_tiles(conv.cg, positions, conv.kg * count) for count in taps)


def fits_weight_gradient_3x3(conv: Conv) -> bool:
    """The limits of `ConvAsmBwdWrW3x3`, besides its filter and stride."""
    has_whole_vectors = conv.cg % 4 == 0 or conv.kg % 4 == 0
    has_pairs_of_images = conv.dtype == "fp32" or conv.n % 2 == 0
    largest_image, largest_tensor = max(conv.c, conv.k) * conv.i, max(conv.x, conv.y, conv.w)
    is_small = conv.image[1] <= 512 and largest_image < 2**22 and largest_tensor < 2**29
    return bool(has_whole_vectors and has_pairs_of_images and is_small)


def fills_dynamic_v4r1_tiles(conv: Conv) -> bool:
    """The smallest tiles of `ConvAsmImplicitGemmV4R1Dynamic…`."""
    if conv.direction == F:
        return divide((conv.n, conv.k, conv.c * conv.f, conv.n * conv.o), (4, 16, 4, 32))
    if conv.direction == B:
        return divide((conv.c, conv.k), (64, 8))
    return divide((conv.c, conv.k), (8, 32))


def fills_gtc_vectors(conv: Conv) -> bool:
    """The channels-first `ConvAsmImplicitGemmGTCDynamic…Xdlops` move channels four at a time."""
    if conv.direction == B:
        return conv.cg % 4 == 0
    if conv.dtype == "fp16":
        return True
    return conv.kg % 4 == 0 and (conv.direction == F or conv.cg % 4 == 0)
