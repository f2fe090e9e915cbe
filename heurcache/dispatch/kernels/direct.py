"""The kernels that compute each sum as it is written, in float32, on onnxruntime's operators.

Every session has one thread, so it works in a forked child; `pieces.spread` supplies the rest.
Weights are inputs of the graph, never constants, so a session holds no caller's data.
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np
import onnxruntime

from heurcache._runtime import gate
from heurcache.dispatch.kernels.pieces import (
    SCRATCH_FLOATS,
    Array,
    Box,
    cut,
    extents,
    floats,
    patches,
    spread,
    work_of,
)
from heurcache.families.conv.problem import ConvProblem
from heurcache.onnx_graph.builder import single_operator_graph

# A matrix product with fewer rows or columns than these spends its time packing the other side.
_LEAST_FILTERS = 128
_LEAST_COLUMNS = 192
# The depthwise kernel passes over its three arrays once a tap, so they should stay in L2.
_DEPTHWISE_FLOATS = 2**16
# One numpy multiply and add takes about as long as this many multiply-adds of a matrix product.
_ELEMENTWISE_COST = 16

# One for each mix of stride, padding, dilation and groups in use.
_MOST_SESSIONS = 256
# Multiply-adds. numpy starts such a product sooner, and OpenBLAS keeps it on one thread.
_SMALL_PRODUCT = 2**17
_FATAL_ONLY = 4


def im2col_gemm(problem: ConvProblem, x: Array, w: Array) -> Array:
    """Lay the patches of a few rows or images side by side, and multiply by the filters."""
    y = np.empty(problem.output_shape, x.dtype.type)
    batch, filters, *positions = y.shape
    groups, taps = problem.groups, w.shape[2:]
    matrix = floats(w).reshape(groups, filters // groups, -1)
    depth = max(filters, x.shape[1] * math.prod(map(max, taps, problem.stride)))

    def work(box: Box) -> None:
        images, *outputs = box
        view = np.moveaxis(patches(problem, x[images], outputs), 0, 1 + len(taps))
        columns = floats(view).reshape(groups, matrix.shape[2], -1)
        target = y[images, :, *outputs].swapaxes(0, 1)
        if target.flags.c_contiguous:
            matmul(matrix, columns, target.reshape(*matrix.shape[:2], -1))
        else:
            target[...] = matmul(matrix, columns).reshape(target.shape)

    most = SCRATCH_FLOATS // depth
    spread(work, cut((batch, *positions), work_of(problem), least=_LEAST_COLUMNS, most=most))
    return y


def gemm_1x1(problem: ConvProblem, x: Array, w: Array) -> Array:
    """Multiply each image, as a matrix of channels by positions, by the filters."""
    y = np.empty(problem.output_shape, x.dtype.type)
    sampled = _by_group(problem, x[:, :, *(slice(None, None, step) for step in problem.stride)])
    matrix = floats(w).reshape(problem.groups, -1, w.shape[1])
    out = y.reshape(len(y), *matrix.shape[:2], -1)

    def work(box: Box) -> None:
        part = floats(sampled[box[:2]])
        matmul(matrix[box[1:]], part.reshape(*part.shape[:3], -1), out[box])

    spread(work, _cut_by_filter(problem))
    return y


def onnxruntime_conv(problem: ConvProblem, x: Array, w: Array) -> Array:
    y = np.empty(problem.output_shape, x.dtype.type)
    grouped, out = _by_group(problem, x), _by_group(problem, y)
    weights = floats(w).reshape(problem.groups, -1, *w.shape[1:])

    def work(box: Box) -> None:
        images = extents(box)[0]
        _conv(
            problem,
            grouped[box[:2]].reshape(images, -1, *x.shape[2:]),
            weights[box[1:]].reshape(-1, *w.shape[1:]),
            out[box].reshape(images, -1, *y.shape[2:]),  # A view: the box is contiguous.
        )

    spread(work, _cut_by_filter(problem))
    return y


def depthwise(problem: ConvProblem, x: Array, w: Array) -> Array:
    """Add up shifted planes, each scaled by one tap. A channel may have several filters."""
    y = np.empty(problem.output_shape, x.dtype.type)
    out = _by_group(problem, y)
    batch, channels, multiplier, *positions = out.shape
    taps = w.shape[2:]
    weights = floats(w).reshape(channels, multiplier, *taps, *(1 for _ in taps))

    def work(box: Box) -> None:
        view = patches(problem, x[box[:2]], box[2:])
        target = out[*box[:2], :, *box[2:]]
        total, term = np.zeros(target.shape, np.float32), np.empty(target.shape, np.float32)
        for tap in np.ndindex(taps):
            total += np.multiply(view[:, :, None, *tap], weights[box[1], :, *tap], out=term)
        target[...] = total

    cost = y.size * math.prod(taps) * _ELEMENTWISE_COST
    spread(work, cut((batch, channels, *positions), cost, most=_DEPTHWISE_FLOATS // multiplier))
    return y


def _by_group(problem: ConvProblem, array: Array) -> Array:
    """View (N, C, ...) as (N, groups, C / groups, ...), which never needs a copy."""
    return array.reshape(len(array), problem.groups, -1, *array.shape[2:])


def _cut_by_filter(problem: ConvProblem) -> list[Box]:
    """Cut (N, groups, filters of a group), so that each piece's output is contiguous."""
    batch, filters = problem.output_shape[:2]
    per_group = filters // problem.groups
    shape = (batch, problem.groups, per_group)
    return cut(shape, work_of(problem), least=min(per_group, _LEAST_FILTERS))


def matmul(a: Array, b: Array, out: Array | None = None) -> Array:
    """Return `a @ b` in float32, in `out` if given. `b` has all the batch axes."""
    if out is None:
        out = np.empty((*b.shape[:-2], a.shape[-2], b.shape[-1]), np.float32)
    if out.size * a.shape[-1] <= _SMALL_PRODUCT:
        np.matmul(floats(a), floats(b), out=out)
    else:
        _run(_session("MatMul"), a, b, out)
    return out


def _conv(problem: ConvProblem, x: Array, w: Array, out: Array) -> None:
    """Convolve any whole groups, or filters of one group, with the problem's geometry."""
    session = _session(
        "Conv",
        strides=problem.stride,
        pads=problem.padding * 2,
        dilations=problem.dilation,
        group=x.shape[1] // w.shape[1],
    )
    _run(session, x, w, out)


def _run(session: Any, a: Array, b: Array, out: Array) -> None:
    a, b = floats(a), floats(b)
    direct = out.flags.c_contiguous and out.dtype == np.float32
    result = out if direct else np.empty(out.shape, np.float32)
    with gate.Pass():
        binding = session.io_binding()
        binding.bind_input("a", "cpu", 0, np.float32, a.shape, a.ctypes.data)
        binding.bind_input("b", "cpu", 0, np.float32, b.shape, b.ctypes.data)
        binding.bind_output("out", "cpu", 0, np.float32, result.shape, result.ctypes.data)
        session.run_with_iobinding(binding)
        del binding
    if not direct:
        out[...] = result


@lru_cache(maxsize=_MOST_SESSIONS)
def _session(operator: str, **attributes: Any) -> Any:
    graph = single_operator_graph(operator, ["a", "b"], "out", **attributes)
    with gate.Pass():
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = _FATAL_ONLY
        return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
