"""The kernels that compute each sum directly, in float32, with onnxruntime's operators.

Every session has a single thread, so that it still works in a forked child. The parallelism comes
from `pieces.run_pieces`. Weights are inputs of the graphs and never constants, so a session holds
none of a caller's data.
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
    as_float32,
    extents,
    patches,
    run_pieces,
    split_into_boxes,
    work_of,
)
from heurcache.families.conv.problem import ConvProblem
from heurcache.onnx_graph.builder import single_operator_graph

# A matrix product with fewer rows or columns than these spends most of its time packing the other
# operand.
_MIN_FILTERS = 128
_MIN_COLUMNS = 192
# The depthwise kernel passes over its three arrays once for each filter tap, so a piece should be
# small enough to stay in the L2 cache.
_DEPTHWISE_FLOATS = 2**16
# One numpy multiply and add takes about as long as this many multiply-adds of a matrix product.
_ELEMENTWISE_COST = 16

# There is a session for each combination of stride, padding, dilation and groups in use.
_MAX_SESSIONS = 256
# Products of up to this many multiply-adds go to numpy, which starts them sooner than onnxruntime
# does. At this size OpenBLAS uses only one thread.
_SMALL_PRODUCT = 2**17
_LOG_FATAL_ONLY = 4


def im2col_gemm(problem: ConvProblem, x: Array, w: Array) -> Array:
    """Lay out the input patches of a few rows or images as columns, and multiply by the filters."""
    y = np.empty(problem.output_shape, x.dtype.type)
    batch, filters, *positions = y.shape
    groups, taps = problem.groups, w.shape[2:]
    matrix = as_float32(w).reshape(groups, filters // groups, -1)
    floats_per_position = max(filters, x.shape[1] * math.prod(map(max, taps, problem.stride)))

    def compute_piece(box: Box) -> None:
        images, *outputs = box
        view = np.moveaxis(patches(problem, x[images], outputs), 0, 1 + len(taps))
        columns = as_float32(view).reshape(groups, matrix.shape[2], -1)
        target = y[images, :, *outputs].swapaxes(0, 1)
        if target.flags.c_contiguous:
            matmul(matrix, columns, target.reshape(*matrix.shape[:2], -1))
        else:
            target[...] = matmul(matrix, columns).reshape(target.shape)

    max_cells = SCRATCH_FLOATS // floats_per_position
    run_pieces(
        compute_piece,
        split_into_boxes(
            (batch, *positions), work_of(problem), min_cells=_MIN_COLUMNS, max_cells=max_cells
        ),
    )
    return y


def gemm_1x1(problem: ConvProblem, x: Array, w: Array) -> Array:
    """Multiply each image, as a matrix of channels by positions, by the filters."""
    y = np.empty(problem.output_shape, x.dtype.type)
    sampled = _by_group(problem, x[:, :, *(slice(None, None, step) for step in problem.stride)])
    matrix = as_float32(w).reshape(problem.groups, -1, w.shape[1])
    out = y.reshape(len(y), *matrix.shape[:2], -1)

    def compute_piece(box: Box) -> None:
        part = as_float32(sampled[box[:2]])
        matmul(matrix[box[1:]], part.reshape(*part.shape[:3], -1), out[box])

    run_pieces(compute_piece, _split_by_filter(problem))
    return y


def onnxruntime_conv(problem: ConvProblem, x: Array, w: Array) -> Array:
    """Run onnxruntime's Conv operator on each piece of the batch, groups or filters."""
    y = np.empty(problem.output_shape, x.dtype.type)
    grouped, out = _by_group(problem, x), _by_group(problem, y)
    weights = as_float32(w).reshape(problem.groups, -1, *w.shape[1:])

    def compute_piece(box: Box) -> None:
        images = extents(box)[0]
        _conv(
            problem,
            grouped[box[:2]].reshape(images, -1, *x.shape[2:]),
            weights[box[1:]].reshape(-1, *w.shape[1:]),
            out[box].reshape(images, -1, *y.shape[2:]),  # The box is contiguous, so this is a view.
        )

    run_pieces(compute_piece, _split_by_filter(problem))
    return y


def depthwise(problem: ConvProblem, x: Array, w: Array) -> Array:
    """Add up shifted input planes, each scaled by one filter tap.

    A channel may have several filters.
    """
    y = np.empty(problem.output_shape, x.dtype.type)
    out = _by_group(problem, y)
    batch, channels, multiplier, *positions = out.shape
    taps = w.shape[2:]
    weights = as_float32(w).reshape(channels, multiplier, *taps, *(1 for _ in taps))

    def compute_piece(box: Box) -> None:
        view = patches(problem, x[box[:2]], box[2:])
        target = out[*box[:2], :, *box[2:]]
        total, term = np.zeros(target.shape, np.float32), np.empty(target.shape, np.float32)
        for tap in np.ndindex(taps):
            total += np.multiply(view[:, :, None, *tap], weights[box[1], :, *tap], out=term)
        target[...] = total

    cost = y.size * math.prod(taps) * _ELEMENTWISE_COST
    run_pieces(
        compute_piece,
        split_into_boxes(
            (batch, channels, *positions), cost, max_cells=_DEPTHWISE_FLOATS // multiplier
        ),
    )
    return y


def _by_group(problem: ConvProblem, array: Array) -> Array:
    """View (N, C, ...) as (N, groups, C / groups, ...), which never needs a copy."""
    return array.reshape(len(array), problem.groups, -1, *array.shape[2:])


def _split_by_filter(problem: ConvProblem) -> list[Box]:
    """Split the space (N, groups, filters of a group) into boxes with contiguous output."""
    batch, filters = problem.output_shape[:2]
    per_group = filters // problem.groups
    shape = (batch, problem.groups, per_group)
    return split_into_boxes(shape, work_of(problem), min_cells=min(per_group, _MIN_FILTERS))


def matmul(a: Array, b: Array, out: Array | None = None) -> Array:
    """Return `a @ b` in float32, in `out` if given. `b` has all the batch axes."""
    if out is None:
        out = np.empty((*b.shape[:-2], a.shape[-2], b.shape[-1]), np.float32)
    if out.size * a.shape[-1] <= _SMALL_PRODUCT:
        np.matmul(as_float32(a), as_float32(b), out=out)
    else:
        _run(_session("MatMul"), a, b, out)
    return out


def _conv(problem: ConvProblem, x: Array, w: Array, out: Array) -> None:
    """Convolve some whole groups, or some filters of one group, with the problem's geometry."""
    session = _session(
        "Conv",
        strides=problem.stride,
        pads=problem.padding * 2,
        dilations=problem.dilation,
        group=x.shape[1] // w.shape[1],
    )
    _run(session, x, w, out)


def _run(session: Any, a: Array, b: Array, out: Array) -> None:
    """Run a session on `a` and `b`, and put its result in `out`."""
    a, b = as_float32(a), as_float32(b)
    writes_in_place = out.flags.c_contiguous and out.dtype == np.float32
    result = out if writes_in_place else np.empty(out.shape, np.float32)
    with gate.Pass():
        binding = session.io_binding()
        binding.bind_input("a", "cpu", 0, np.float32, a.shape, a.ctypes.data)
        binding.bind_input("b", "cpu", 0, np.float32, b.shape, b.ctypes.data)
        binding.bind_output("out", "cpu", 0, np.float32, result.shape, result.ctypes.data)
        session.run_with_iobinding(binding)
        del binding
    if not writes_in_place:
        out[...] = result


@lru_cache(maxsize=_MAX_SESSIONS)
def _session(operator: str, **attributes: Any) -> Any:
    graph = single_operator_graph(operator, ["a", "b"], "out", **attributes)
    with gate.Pass():
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = _LOG_FATAL_ONLY
        return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
