"""Seeded inputs for one problem, and a check of every output that is far cheaper than a run.

A convolution is linear in its filters. So a random mix of a group's output planes must equal the
convolution with the same mix of its filters, which is one filter's work (Freivalds's check).
"""

import math
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from heurcache.families.conv.problem import ConvProblem

Array = NDArray[Any]

# The largest error allowed in an output, in units of a typical output. Float32 kernels stay under
# 3e-5, and rounding an output to float16 costs up to 3e-3.
_TOLERANCES = {"fp32": 1e-3, "fp16": 1e-2}


class Trial:
    """`x` and `w` are read-only, as the dispatcher passes them. Outputs have a variance of 1."""

    def __init__(self, problem: ConvProblem) -> None:
        self.problem = problem
        random = np.random.default_rng(zlib.crc32(problem.key.encode()))
        dtype = np.float16 if problem.dtype == "fp16" else np.float32

        def uniform(shape: tuple[int, ...], variance: float) -> Array:
            values = random.random(shape, np.float32)
            values -= 0.5
            values *= math.sqrt(12 * variance)
            array = values.astype(dtype, copy=False)
            array.flags.writeable = False
            return array

        self.x = uniform(problem.input_shape, 1)
        self.w = uniform(problem.weight_shape, 1 / math.prod(problem.weight_shape[1:]))
        shape = problem.groups, len(self.w) // problem.groups
        mix = random.uniform(0.5, 1.5, shape) * random.choice([-1, 1], shape) / math.sqrt(shape[1])
        self._mix = mix.astype(np.float32)
        self._expected = self._convolve_mixed()
        self._checksum = self._sum_inputs()

    def inputs_changed(self) -> bool:
        """Native code can write even to a read-only array."""
        return self._sum_inputs() != self._checksum

    def fault(self, y: object) -> str | None:
        """Say what is wrong with a kernel's result, if anything is."""
        shape = self.problem.output_shape
        if not isinstance(y, np.ndarray):
            return f"it returned {type(y).__name__}, not an array"
        if y.shape != shape or y.dtype != self.x.dtype:
            return f"it returned {y.dtype} of shape {y.shape}, not {self.x.dtype} of shape {shape}"
        with np.errstate(all="ignore"):
            planes = y.reshape(len(y), *self._mix.shape, -1).astype(np.float32, copy=False)
            mixed = np.einsum("ngkp,gk->ngp", planes, self._mix)
            error = np.abs(mixed - self._expected.reshape(mixed.shape)).max()
        if error <= _TOLERANCES[str(self.problem.dtype)]:
            return None
        return f"its output is off by {error:.2g}, where outputs are about 1"

    def _convolve_mixed(self) -> Array:
        # einsum, unlike matmul, wakes no BLAS threads that would still spin during the timing.
        problem = self.problem
        taps, groups = problem.weight_shape[2:], problem.groups
        filters = self.w.reshape(*self._mix.shape, -1, *taps).astype(np.float32, copy=False)
        mixed = np.einsum("gkc...,gk->gc...", filters, self._mix)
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
                offset = index * dilation - padding
                first = max(0, -(offset // stride))
                last = max(first, min(count, (size - 1 - offset) // stride + 1))
                sources.append(slice(first * stride + offset, last * stride + offset, stride))
                targets.append(slice(first, last))
            expected[:, :, *targets] += np.einsum(
                "ngc...,gc->ng...", x[:, :, :, *sources], mixed[:, :, *tap]
            )
        return expected

    def _sum_inputs(self) -> int:
        return zlib.crc32(self.w.data, zlib.crc32(self.x.data))
