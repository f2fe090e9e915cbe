"""`Dispatcher.conv` for tensors: the checks, autocast and the bias, around the operator."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from heurcache.dispatch.kernel import Geometry, bad_bias, problem_of
from heurcache.dispatch.pytorch import operator
from heurcache.dispatch.tensors import DTYPES
from heurcache.errors import InvalidProblem


def conv(dispatcher: int, x: Any, w: Any, bias: Any, geometry: Geometry) -> Any:
    """Under torch.compile, the sizes and `dispatcher` may be symbols."""
    device = x.device
    if device.type not in ("cpu", "cuda", "meta"):  # ROCm's torch calls its devices cuda too.
        raise InvalidProblem(f"x is on device {device}, not a CPU or a CUDA or ROCm GPU")
    x = _operand("x", x, device, None)
    w = _operand("w", w, device, x.dtype)
    traced = torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
    if traced or torch.compiler.is_compiling() or type(x) is not Tensor:
        axes = [[one] * (x.dim() - 2) if isinstance(one, int) else one for one in geometry[:3]]
        groups = geometry[3]
    else:  # A wrong argument is named here, before torch refuses it in its own words.
        problem, _ = problem_of(x.shape, w.shape, geometry, DTYPES[x.dtype], "NCHW")
        axes, groups = [problem.stride, problem.padding, problem.dilation], problem.groups
    if bias is not None:
        bias = _operand("bias", bias, device, x.dtype)
        if not bias.is_floating_point() or (not traced and bias.shape != w.shape[:1]):
            raise bad_bias(bias, w)
    channels_last = False  # Set in a branch, which turns a symbol into a constant of the graph.
    if 0 < x.stride(1) < x.stride(-1) or 0 < w.stride(1) < w.stride(-1):
        channels_last = True  # As in torch: by either operand, even a slice of such a tensor.
    y = _apply(x, w, *axes, groups, channels_last, dispatcher)
    return y if bias is None else y + bias.reshape(-1, *[1] * (x.dim() - 2))


def _operand(name: str, tensor: Any, device: torch.device, dtype: torch.dtype | None) -> Any:
    """Return it cast as autocast would. A caller's mistake must never reach a kernel."""
    if not isinstance(tensor, Tensor):
        raise InvalidProblem(f"x is a torch tensor, but {name} has type {type(tensor).__name__}")
    if tensor.device != device:
        raise InvalidProblem(f"x is on device {device} but {name} is on {tensor.device}")
    if tensor.is_nested or tensor.layout != torch.strided:
        layout = "nested" if tensor.is_nested else tensor.layout
        raise InvalidProblem(f"{name} is a {layout} tensor, and kernels take only dense ones")
    if tensor.dtype not in DTYPES:
        raise InvalidProblem(
            f"{name} has dtype {tensor.dtype}, not float32, float16, bfloat16 or int8"
        )
    kind = device.type
    if kind != "meta" and torch.is_autocast_enabled(kind) and tensor.is_floating_point():
        tensor = tensor.to(torch.get_autocast_dtype(kind))
    if dtype not in (None, tensor.dtype):
        raise InvalidProblem(f"x has dtype {dtype} but {name} has {tensor.dtype}; cast one of them")
    return tensor


def _apply(x: Tensor, w: Tensor, *options: Any) -> Any:
    transformed = torch._C._are_functorch_transforms_active()  # noqa: SLF001
    if transformed or _is_dual(x) or _is_dual(w):
        from heurcache.dispatch.pytorch.transforms import convolve

        return convolve(x, w, *options)
    return operator.convolve(x, w, *options)


def _is_dual(tensor: Tensor) -> bool:
    return unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]
