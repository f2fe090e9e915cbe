"""The bytes of workspace that solvers take."""

from collections.abc import Callable

from heurcache.families.conv.solvers.shape import B, Conv, F, W, divide


def unknown(_: Conv) -> None:
    return None


def buffers(*sizes: int) -> int:
    return sum(size + -size % 256 for size in sizes)


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def gtc_copies(p: Conv) -> int:
    """Channels-last copies of the tensors that differ in that layout, and an FP32 result."""
    tensors = ((p.x, p.c, p.i), (p.w, p.cg, p.f), (p.y, p.k, p.o))
    copies = [p.e * size for size, *sides in tensors if p.channels_first and min(sides) > 1]
    result = 0 if p.dtype == "fp32" else {F: p.y, B: p.x, W: p.w}[p.direction]
    return buffers(*copies, 4 * result)


def ck_copies(p: Conv) -> int:
    return buffers(p.e * p.x, p.e * p.w, p.e * p.y) if p.channels_first else 0


def im2col(p: Conv) -> int | None:
    one_patch = p.form.spatial_dim == 3 and p.o == 1 and p.sizes[18:21] == p.sizes[9:12]
    if one_patch and p.direction == F:
        return None  # Some builds need none.
    return p.e * p.c * p.f * p.o


def subsampled_both(p: Conv) -> int:
    return p.e * p.n * (p.c + p.k) * p.o


def subsampled_input(p: Conv) -> int:
    return p.e * p.n * p.c * p.o if p.strided else 0


def ocl_1x1_input(p: Conv) -> int:
    return subsampled_input(p) if p.pad == (0, 0) and (p.n >= 16 or 2 * p.c > p.k) else 0


def partial_weights(p: Conv, images: int) -> int:
    """One sum of the weights' gradient for each block of images."""
    return p.e * p.w * blocks(p.n, images) if p.n > images else 0


def ocl_53_weights(p: Conv) -> int:
    if p.c * p.k <= 8192:
        return partial_weights(p, 1)
    return 0 if p.n <= 16 or p.out[1] <= 32 else partial_weights(p, 4)


def in_fp32(elements: Callable[[Conv], int]) -> Callable[[Conv], int]:
    return lambda p: 0 if p.dtype == "fp32" else 4 * elements(p)


def mlir_weights(p: Conv) -> int:
    """The compiler decides. These tiles reproduce every record of gfx908 and gfx90a."""
    tiles = ((16, 16, 16), (4, 64, 16), (8, 64, 8), (32, 64, 4))
    return int(p.w) * any(divide((p.kg, p.cg * p.f, p.n * p.o), tile) for tile in tiles)


def spectra(p: Conv) -> int:
    points = {7: 84, 14: 180}.get(p.image[0], 544)
    return int(16 * points * max(p.n * p.source + p.c * p.k + 128, p.n * p.result + 64))
