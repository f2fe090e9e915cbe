"""The built-in kernels and the problems that each serves. docs/reference/kernels.md describes them.

Stored models and timings know a kernel by its name, so a name never changes its meaning.
"""

import importlib
import logging
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType

from heurcache.dispatch.kernel import Kernel
from heurcache.families.conv.problem import ConvProblem

# Winograd's transformed filters, which it holds all at once: 128 MiB of float32.
_MOST_WINOGRAD_FLOATS = 2**25

_log = logging.getLogger("heurcache")


def builtin_kernels(*, gpu: bool = False, torch: bool = True) -> list[Kernel]:
    """Return the kernels for numpy arrays, in the order to try them where there is no model.

    With `gpu`, return those for torch's tensors instead, which only launch their work.
    Imports torch if it is installed, here and not in a run, where a deadline would be counting.
    """
    pytorch = _pytorch() if torch else None
    if gpu:
        return _both_layouts("gpu", pytorch.on_tensors, _torch_has) if pytorch else []
    from heurcache.dispatch.kernels import direct, winograd  # They import onnx.

    def tiled(tile: int) -> Kernel:
        applies = _plain_and(partial(_suits_winograd, tile))
        return Kernel(f"winograd_{tile}x{tile}", partial(winograd.winograd, tile), applies)

    return [
        Kernel("gemm_1x1", direct.gemm_1x1, _plain_and(_is_pointwise)),
        *(_both_layouts("torch", pytorch.on_arrays, _is_plain) if pytorch else ()),
        Kernel("onnxruntime", direct.onnxruntime_conv, _is_plain),
        Kernel("im2col_gemm", direct.im2col_gemm, _is_plain),
        Kernel("depthwise", direct.depthwise, _plain_and(_is_depthwise)),
        tiled(2),
        tiled(4),
    ]


@cache
def _pytorch() -> ModuleType | None:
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


def _plain_and(rule: Callable[[ConvProblem], bool]) -> Callable[[ConvProblem], bool]:
    return partial(_is_plain_and, rule)  # Unlike a lambda, it pickles.


def _is_plain_and(rule: Callable[[ConvProblem], bool], problem: ConvProblem) -> bool:
    return _is_plain(problem) and rule(problem)


def _torch_has(problem: ConvProblem) -> bool:
    """torch has no dilated int8 convolution, and asking for one must not count against a kernel."""
    is_dilated_int8 = problem.dtype == "int8" and max(problem.dilation) > 1
    return problem.direction == "forward" and not is_dilated_int8


def _is_plain(problem: ConvProblem) -> bool:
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
        and filters * channels * (tile + 2) ** 2 <= _MOST_WINOGRAD_FLOATS
    )
