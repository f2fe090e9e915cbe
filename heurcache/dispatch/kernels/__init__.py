"""The built-in kernels, and the problems that each can compute.

docs/reference/kernels.md describes them. Stored models and timings identify a kernel by its name,
so the meaning of a name must never change.
"""

import importlib
import logging
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType

from heurcache.dispatch.kernel import Kernel
from heurcache.families.conv.problem import ConvProblem

# The Winograd kernels hold all their transformed filters at once. This limits those to 128 MiB.
_MAX_WINOGRAD_FLOATS = 2**25

_log = logging.getLogger("heurcache")


def builtin_kernels(*, gpu: bool = False, torch: bool = True) -> list[Kernel]:
    """Return the kernels for numpy arrays, in the order to try them when there is no model.

    With `gpu`, return the kernels for torch tensors instead, which only launch their work. If torch
    is installed, it is imported here rather than during a run, where the import would count against
    the kernel's deadline.
    """
    pytorch = _import_pytorch_kernels() if torch else None
    if gpu:
        return _both_layouts("gpu", pytorch.on_tensors, _torch_supports) if pytorch else []
    # Imported late, because they import onnx.
    from heurcache.dispatch.kernels import direct, winograd

    def winograd_kernel(tile: int) -> Kernel:
        applies = _float_forward_and(partial(_suits_winograd, tile))
        return Kernel(f"winograd_{tile}x{tile}", partial(winograd.winograd, tile), applies)

    return [
        Kernel("gemm_1x1", direct.gemm_1x1, _float_forward_and(_is_pointwise)),
        *(_both_layouts("torch", pytorch.on_arrays, _is_float_forward) if pytorch else ()),
        Kernel("onnxruntime", direct.onnxruntime_conv, _is_float_forward),
        Kernel("im2col_gemm", direct.im2col_gemm, _is_float_forward),
        Kernel("depthwise", direct.depthwise, _float_forward_and(_is_depthwise)),
        winograd_kernel(2),
        winograd_kernel(4),
    ]


@cache
def _import_pytorch_kernels() -> ModuleType | None:
    try:
        return importlib.import_module("heurcache.dispatch.kernels.pytorch")
    except (ImportError, OSError) as error:
        if not (isinstance(error, ModuleNotFoundError) and error.name == "torch"):
            _log.warning("torch cannot be imported, so its kernels are left out: %s", error)
        return None


def _both_layouts(
    prefix: str, run: Callable[..., object], applies: Callable[[ConvProblem], bool]
) -> list[Kernel]:
    return [
        Kernel(f"{prefix}_nchw", partial(run, False), applies),
        Kernel(f"{prefix}_channels_last", partial(run, True), applies),
    ]


def _float_forward_and(rule: Callable[[ConvProblem], bool]) -> Callable[[ConvProblem], bool]:
    return partial(_is_float_forward_and, rule)  # Unlike a lambda, this can be pickled.


def _is_float_forward_and(rule: Callable[[ConvProblem], bool], problem: ConvProblem) -> bool:
    return _is_float_forward(problem) and rule(problem)


def _torch_supports(problem: ConvProblem) -> bool:
    """Return whether torch can compute the problem.

    Torch has no dilated int8 convolution, and a request for one must not count against a kernel.
    """
    is_dilated_int8 = problem.dtype == "int8" and max(problem.dilation) > 1
    return problem.direction == "forward" and not is_dilated_int8


def _is_float_forward(problem: ConvProblem) -> bool:
    """Return whether the problem is a forward, channels-first convolution in fp32 or fp16."""
    return (
        problem.direction == "forward"
        and problem.dtype in ("fp32", "fp16")
        and problem.layout in ("NCHW", "NCDHW")
    )


def _is_pointwise(problem: ConvProblem) -> bool:
    return max(problem.weight_shape[2:]) == 1 and not any(problem.padding)


def _is_depthwise(problem: ConvProblem) -> bool:
    return problem.weight_shape[1] == 1


def _suits_winograd(tile: int, problem: ConvProblem) -> bool:
    filters, channels, *taps = problem.weight_shape
    return (
        taps == [3, 3]
        and problem.stride == problem.dilation == (1, 1)
        and problem.groups == 1
        and filters * channels * (tile + 2) ** 2 <= _MAX_WINOGRAD_FLOATS
    )
