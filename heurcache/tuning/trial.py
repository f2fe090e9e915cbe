"""Seeded inputs for one problem, and a check of a kernel's whole output that costs little.

The check is Freivalds's. A convolution is linear in its filters, so a random weighted sum of a
group's output planes must equal the convolution of the input with the same weighted sum of the
group's filters. Computing that takes the work of only one filter per group.
"""

import math
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from heurcache.families.conv.problem import ConvProblem

Array = NDArray[Any]

# The largest error allowed in an output value, relative to a typical output value. Float32 kernels
# stay under 3e-5, and rounding an output to float16 adds up to 3e-3.
_TOLERANCES = {"fp32": 1e-3, "fp16": 1e-2}


class Trial:
    """The inputs for one problem, and what is needed to check a result.

    `x` and `w` are read-only, as they are when the dispatcher passes them to a kernel. They are
    scaled so that the outputs have a variance of 1.
    """

    def __init__(self, problem: ConvProblem) -> None:
        self.problem = problem
        random = np.random.default_rng(zlib.crc32(problem.key.encode()))
        dtype = np.float16 if problem.dtype == "fp16" else np.float32

        def uniform(shape: tuple[int, ...], variance: float) -> Array:
            values = random.random(shape, np.float32)
            values -= 0.5
            # A uniform distribution of width 1 has a variance of 1/12.
            values *= math.sqrt(12 * variance)
            array = values.astype(dtype, copy=False)
            array.flags.writeable = False
            return array

        self.x = uniform(problem.input_shape, 1)
        self.w = uniform(problem.weight_shape, 1 / math.prod(problem.weight_shape[1:]))
        filters_per_group = len(self.w) // problem.groups
        shape = (problem.groups, filters_per_group)
        magnitudes = random.uniform(0.5, 1.5, shape)
        signs = random.choice([-1, 1], shape)
        coefficients = magnitudes * signs / math.sqrt(filters_per_group)
        self._coefficients = coefficients.astype(np.float32)
        self._expected = self._convolve_combined_filters()
        self._checksum = self._checksum_of_inputs()

    def inputs_changed(self) -> bool:
        """Return whether `x` or `w` has changed. Native code can write to a read-only array."""
        return self._checksum_of_inputs() != self._checksum

    def fault(self, y: object) -> str | None:
        """Return what is wrong with a kernel's result, or None if it is correct."""
        shape = self.problem.output_shape
        if not isinstance(y, np.ndarray):
            return f"it returned {type(y).__name__}, not an array"
        if y.shape != shape or y.dtype != self.x.dtype:
            return f"it returned {y.dtype} of shape {y.shape}, not {self.x.dtype} of shape {shape}"
        with np.errstate(all="ignore"):
            planes = y.reshape(len(y), *self._coefficients.shape, -1).astype(np.float32, copy=False)
            combined = np.einsum("ngkp,gk->ngp", planes, self._coefficients)
            error = np.abs(combined - self._expected.reshape(combined.shape)).max()
        if error <= _TOLERANCES[str(self.problem.dtype)]:
            return None
        return f"its output is off by {error:.2g}, where outputs are about 1"

    def _convolve_combined_filters(self) -> Array:
        """Convolve `x` with each group's weighted sum of filters, one filter tap at a time."""
        # We use einsum because matmul would wake BLAS threads, which would still be spinning while
        # the kernel is timed.
        problem = self.problem
        taps, groups = problem.weight_shape[2:], problem.groups
        filters = self.w.reshape(*self._coefficients.shape, -1, *taps).astype(
            np.float32, copy=False
        )
        combined = np.einsum("gkc...,gk->gc...", filters, self._coefficients)
        batch, _, *outputs = problem.output_shape
        expected = np.zeros((batch, groups, *outputs), np.float32)
        x = self.x.reshape(batch, groups, -1, *self.x.shape[2:]).astype(np.float32, copy=False)
        axes = list(
            zip(
                x.shape[3:], outputs, problem.stride, problem.padding, problem.dilation, strict=True
            )
        )
        for tap in np.ndindex(taps):
            sources, targets = [], []
            for index, (size, count, stride, padding, dilation) in zip(tap, axes, strict=True):
                # Find the outputs for which this tap falls inside the input, not the padding.
                offset = index * dilation - padding
                first = max(0, -(offset // stride))
                last = max(first, min(count, (size - 1 - offset) // stride + 1))
                sources.append(slice(first * stride + offset, last * stride + offset, stride))
                targets.append(slice(first, last))
            expected[:, :, *targets] += np.einsum(
                "ngc...,gc->ng...", x[:, :, :, *sources], combined[:, :, *tap]
            )
        return expected

    def _checksum_of_inputs(self) -> int:
        return zlib.crc32(self.w.data, zlib.crc32(self.x.data))
