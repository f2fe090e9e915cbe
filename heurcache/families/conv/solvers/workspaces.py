"""Formulas for the bytes of workspace that solvers take. `None` means that the size is unknown."""

from collections.abc import Callable

from heurcache.families.conv.form import BACKWARD_DATA, FORWARD
from heurcache.families.conv.sizes import FILTER_AXES, STRIDE_AXES
from heurcache.families.conv.solvers.shape import Conv, are_multiples, ceil_div

FP32_BYTES = 4
_BUFFER_ALIGNMENT = 256

# The tiles of the MLIR solvers, as (K/G, C/G*Y*X, N*Ho*Wo).
_MLIR_TILES = ((16, 16, 16), (4, 64, 16), (8, 64, 8), (32, 64, 4))

# The points in one image's spectrum, by the image's height. Heights of 27 and 28 take the default.
_FFT_POINTS = {7: 84, 14: 180}
_DEFAULT_FFT_POINTS = 544


def unknown(conv: Conv) -> None:
    """Stand in for the formula of a solver that needs workspace of a size that we cannot tell."""
    return None


def aligned_total(*buffer_bytes: int) -> int:
    """Return the bytes that several buffers take if each is padded to MIOpen's alignment."""
    return sum(size + -size % _BUFFER_ALIGNMENT for size in buffer_bytes)


def gtc_copies(conv: Conv) -> int:
    """Return the bytes of channels-last copies of the tensors, and of an FP32 result.

    A tensor with one channel or one pixel is the same in both layouts, so it is not copied.
    """
    buffers = []
    if conv.is_channels_first:
        for elements, channels, pixels in (
            (conv.input_elements, conv.in_channels, conv.in_pixels),
            (conv.weight_elements, conv.in_per_group, conv.filter_pixels),
            (conv.output_elements, conv.out_channels, conv.out_pixels),
        ):
            if channels > 1 and pixels > 1:
                buffers.append(conv.element_bytes * elements)
    if conv.dtype != "fp32":
        buffers.append(FP32_BYTES * _result_elements(conv))
    return aligned_total(*buffers)


def _result_elements(conv: Conv) -> int:
    if conv.direction == FORWARD:
        return conv.output_elements
    return conv.input_elements if conv.direction == BACKWARD_DATA else conv.weight_elements


def ck_copies(conv: Conv) -> int:
    """Return the bytes of channels-last copies of all three tensors, for Composable Kernel."""
    if not conv.is_channels_first:
        return 0
    return aligned_total(
        conv.element_bytes * conv.input_elements,
        conv.element_bytes * conv.weight_elements,
        conv.element_bytes * conv.output_elements,
    )


def column_matrix(conv: Conv) -> int:
    """Return the bytes of the matrix into which im2col unfolds one image."""
    return conv.element_bytes * conv.in_channels * conv.filter_pixels * conv.out_pixels


def im2col(conv: Conv) -> int | None:
    """Return the workspace of the GEMM solvers that unfold their input."""
    is_single_3d_patch = (
        conv.form.spatial_dim == 3
        and conv.out_pixels == 1
        and conv.sizes[STRIDE_AXES] == conv.sizes[FILTER_AXES]
    )
    if is_single_3d_patch and conv.direction == FORWARD:
        return None  # Some builds need no workspace for this case.
    return column_matrix(conv)


def subsampled_input_and_output(conv: Conv) -> int:
    """Return the bytes of a copy of the input, reduced to the output's size, and of the output."""
    return conv.element_bytes * (conv.in_channels + conv.out_channels) * conv.batch_out_pixels


def subsampled_input(conv: Conv) -> int:
    """Return the bytes of a copy of the input that holds only the pixels that a stride visits."""
    return conv.element_bytes * conv.in_channels * conv.batch_out_pixels if conv.is_strided else 0


def ocl_1x1_input(conv: Conv) -> int:
    """Return the workspace of `ConvOclBwdWrW1x1`, which subsamples its input only sometimes."""
    subsamples = conv.batch >= 16 or 2 * conv.in_channels > conv.out_channels
    return subsampled_input(conv) if conv.padding == (0, 0) and subsamples else 0


def partial_weights(conv: Conv, images_per_block: int) -> int:
    """Return the bytes of one partial sum of the weights' gradient for each block of images."""
    if conv.batch <= images_per_block:
        return 0
    return conv.element_bytes * conv.weight_elements * ceil_div(conv.batch, images_per_block)


def ocl_53_weights(conv: Conv) -> int:
    """Return the workspace of `ConvOclBwdWrW53`, whose block of images depends on the sizes."""
    if conv.in_channels * conv.out_channels <= 8192:
        return partial_weights(conv, images_per_block=1)
    _, out_width = conv.output
    if conv.batch <= 16 or out_width <= 32:
        return 0
    return partial_weights(conv, images_per_block=4)


def fp32_accumulator(elements: Callable[[Conv], int]) -> Callable[[Conv], int]:
    """Return the formula of a solver that sums so many elements of a narrower type in FP32."""
    return lambda conv: 0 if conv.dtype == "fp32" else FP32_BYTES * elements(conv)


def mlir_accumulated_weights(conv: Conv) -> int:
    """Return the number of weights that the MLIR solver sums in FP32: all of them, or none.

    MIOpen leaves this to the compiler. Our tiles reproduce every record of gfx908 and gfx90a.
    """
    gemm = (conv.out_per_group, conv.patch_elements, conv.batch_out_pixels)
    fills_tiles = any(are_multiples(gemm, tile) for tile in _MLIR_TILES)
    return conv.weight_elements if fills_tiles else 0


def fft_spectra(conv: Conv) -> int:
    """Return the bytes in which the FFT solver holds its operands' spectra, or its result's."""
    height, _ = conv.image
    points = _FFT_POINTS.get(height, _DEFAULT_FFT_POINTS)
    operand_spectra = conv.batch * conv.read_channels + conv.in_channels * conv.out_channels + 128
    result_spectra = conv.batch * conv.written_channels + 64
    return 16 * points * max(operand_spectra, result_spectra)
