"""onnxruntime's MatMul and Conv as functions that write into an array.

Every session has one thread, so it works in a forked child; `threads.spread` supplies the rest.
Weights are inputs of the graph, never constants, so a session holds no caller's data.
"""

from functools import lru_cache
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from heurcache._runtime import gate
from heurcache.dispatch.kernels.pieces import Array, floats
from heurcache.families.conv.problem import ConvProblem
from heurcache.model.session import onnxruntime  # type: ignore[attr-defined]

# One for each mix of stride, padding, dilation and groups in use.
_MOST_SESSIONS = 256
# Multiply-adds. numpy starts such a product sooner, and OpenBLAS keeps it on one thread.
_SMALL_PRODUCT = 2**17
_FATAL_ONLY = 4


def matmul(a: Array, b: Array, out: Array | None = None) -> Array:
    """Return `a @ b` in float32, in `out` if given. `b` has all the batch axes."""
    if out is None:
        out = np.empty((*b.shape[:-2], a.shape[-2], b.shape[-1]), np.float32)
    if out.size * a.shape[-1] <= _SMALL_PRODUCT:
        np.matmul(floats(a), floats(b), out=out)
    else:
        _run(_session("MatMul"), a, b, out)
    return out


def conv(problem: ConvProblem, x: Array, w: Array, out: Array) -> None:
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
    a, b, out = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in ("a", "b", "out")
    )
    node = helper.make_node(operator, ["a", "b"], ["out"], **attributes)
    model = helper.make_model(
        helper.make_graph([node], operator, [a, b], [out]),
        opset_imports=[helper.make_opsetid("", 17)],
        ir_version=8,
    )
    with gate.Pass():
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = _FATAL_ONLY
        return onnxruntime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
