"""torch's convolution, on numpy arrays or on a GPU's tensors. Importing this imports torch."""

import math
from types import SimpleNamespace

import numpy as np
import torch

from heurcache._runtime import gate
from heurcache.dispatch.kernels.pieces import Array, floats, work_of
from heurcache.families.conv.problem import ConvProblem

# Multiply-adds in one call of torch, about 0.1 s: a fork or an exit waits for the call to end.
_MOST_WORK = 2**33
# torch copies input and output into layouts of its own. Past this many floats in the two, malloc
# hands those copies back to the system after each call, and faulting them in again can double the
# time. Parts of the batch reuse the same memory.
_MOST_FLOATS = 6 * 10**6
_PART_FLOATS = 2**21


def on_tensors(
    channels_last: bool, problem: ConvProblem, x: torch.Tensor, w: torch.Tensor
) -> torch.Tensor:
    """Launch under this thread's device, stream and autocast."""
    return _convolve(channels_last, problem, x, w)


def on_arrays(channels_last: bool, problem: ConvProblem, x: Array, w: Array) -> Array:
    parts = -(-work_of(problem) // _MOST_WORK)
    if (moved := x.size + math.prod(problem.output_shape)) > _MOST_FLOATS:
        parts = max(parts, moved // max(_PART_FLOATS, 8 * w.size))  # Each part copies `w` anew.
    parts = min(parts, len(x))
    # Like onnxruntime, torch aborts the process if a daemon thread returns from it during exit.
    if parts == 1 and not channels_last:
        with gate.Pass():
            result = _convolve(False, problem, _tensor(x), _tensor(w)).contiguous().numpy()
        return result.astype(x.dtype.type, copy=False)
    y = np.empty(problem.output_shape, x.dtype.type)
    for images, out in zip(np.array_split(x, parts), np.array_split(y, parts), strict=True):
        with gate.Pass():
            torch.from_numpy(out).copy_(
                _convolve(channels_last, problem, _tensor(images), _tensor(w))
            )
    return y


def _convolve(
    channels_last: bool, problem: ConvProblem, x: torch.Tensor, w: torch.Tensor
) -> torch.Tensor:
    flat = problem.spatial_dim == 2
    layout = torch.contiguous_format
    if channels_last:
        layout = torch.channels_last if flat else torch.channels_last_3d
    x, w = x.contiguous(memory_format=layout), w.contiguous(memory_format=layout)
    convolve = torch.nn.functional.conv2d if flat else torch.nn.functional.conv3d
    return convolve(x, w, None, problem.stride, problem.padding, problem.dilation, problem.groups)


def _tensor(array: Array) -> torch.Tensor:
    """Share `array`'s memory. torch warns of a read-only array, though it only reads these."""
    array = floats(array)
    # Contiguous arrays have no strides in this interface, so torch sees no odd ones on unit axes.
    interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
    return torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=interface, base=array)))
