"""Kernels that use torch's convolution, on numpy arrays or on tensors.

Importing this module imports torch.
"""

import math
from types import SimpleNamespace

import numpy as np
import torch

from heurcache._runtime import gate
from heurcache.dispatch.kernels.pieces import Array, as_float32, ceil_div, work_of
from heurcache.families.conv.problem import ConvProblem

# The most multiply-adds in one call of torch, about 0.1 s. A fork or an exit has to wait for the
# call to end.
_MAX_WORK = 2**33
# Torch copies the input and the output into layouts of its own. If the two have more floats than
# this, malloc returns those copies to the system after each call, and faulting them in again can
# double the time. We then split the batch into parts of about `_PART_FLOATS`, which reuse the same
# memory.
_MAX_FLOATS = 6 * 10**6
_PART_FLOATS = 2**21
# Torch copies the weights again for each part, so a part is at least this many times their size.
_MIN_PART_TO_WEIGHTS_RATIO = 8


def on_tensors(
    channels_last: bool, problem: ConvProblem, x: torch.Tensor, w: torch.Tensor
) -> torch.Tensor:
    """Launch the convolution under this thread's device, stream and autocast."""
    return _convolve(channels_last, problem, x, w)


def on_arrays(channels_last: bool, problem: ConvProblem, x: Array, w: Array) -> Array:
    """Convolve numpy arrays, in several parts of the batch if the problem is large."""
    parts = ceil_div(work_of(problem), _MAX_WORK)
    copied_floats = x.size + math.prod(problem.output_shape)
    if copied_floats > _MAX_FLOATS:
        part_floats = max(_PART_FLOATS, _MIN_PART_TO_WEIGHTS_RATIO * w.size)
        parts = max(parts, copied_floats // part_floats)
    parts = min(parts, len(x))
    # Like onnxruntime, torch aborts the process if a daemon thread returns from it during exit.
    if parts == 1 and not channels_last:
        with gate.Pass():
            result = _convolve(False, problem, _as_tensor(x), _as_tensor(w)).contiguous().numpy()
        return result.astype(x.dtype.type, copy=False)
    y = np.empty(problem.output_shape, x.dtype.type)
    for images, out in zip(np.array_split(x, parts), np.array_split(y, parts), strict=True):
        with gate.Pass():
            torch.from_numpy(out).copy_(
                _convolve(channels_last, problem, _as_tensor(images), _as_tensor(w))
            )
    return y


def _convolve(
    channels_last: bool, problem: ConvProblem, x: torch.Tensor, w: torch.Tensor
) -> torch.Tensor:
    is_2d = problem.spatial_dim == 2
    layout = torch.contiguous_format
    if channels_last:
        layout = torch.channels_last if is_2d else torch.channels_last_3d
    x, w = x.contiguous(memory_format=layout), w.contiguous(memory_format=layout)
    convolve = torch.nn.functional.conv2d if is_2d else torch.nn.functional.conv3d
    return convolve(x, w, None, problem.stride, problem.padding, problem.dilation, problem.groups)


def _as_tensor(array: Array) -> torch.Tensor:
    """Return a float32 tensor that shares the memory of `array` where possible.

    Torch warns about a read-only array, although it only reads these, so we present the memory to
    it as writable.
    """
    array = as_float32(array)
    # This interface gives no strides for a contiguous array. That hides from torch the arbitrary
    # strides that numpy allows on axes of length 1.
    read_only = False
    interface = array.__array_interface__ | {"data": (array.ctypes.data, read_only)}
    return torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=interface, base=array)))
