"""`Dispatcher.conv` for tensors: checks the arguments, calls the operator and adds the bias."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from heurcache.dispatch.operands import Geometry, bad_bias_error, problem_of
from heurcache.dispatch.pytorch import operator
from heurcache.dispatch.tensors import DTYPES
from heurcache.errors import InvalidProblem


def conv(dispatcher_id: int, x: Any, w: Any, bias: Any, geometry: Geometry) -> Any:
    """Convolve two tensors. Under torch.compile, the sizes and `dispatcher_id` may be symbols."""
    device = x.device
    if device.type not in ("cpu", "cuda", "meta"):  # ROCm's torch calls its devices cuda too.
        raise InvalidProblem(f"x is on device {device}, not a CPU or a CUDA or ROCm GPU")
    x = _prepare_operand("x", x, device, None)
    w = _prepare_operand("w", w, device, x.dtype)
    spatial_dim = x.dim() - 2
    traced = torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
    if traced or torch.compiler.is_compiling() or type(x) is not Tensor:
        *given, groups = geometry
        per_axis = [[value] * spatial_dim if isinstance(value, int) else value for value in given]
    else:
        # Building the problem names a wrong argument, before torch rejects it less clearly.
        problem, _ = problem_of(x.shape, w.shape, geometry, DTYPES[x.dtype], "NCHW")
        per_axis, groups = [problem.stride, problem.padding, problem.dilation], problem.groups
    if bias is not None:
        bias = _prepare_operand("bias", bias, device, x.dtype)
        if not bias.is_floating_point() or (not traced and bias.shape != w.shape[:1]):
            raise bad_bias_error(bias, w)
    # This is set in a branch, because branching turns a symbolic value into a constant of the
    # graph. As in torch, the result is channels-last if either operand is, or is a slice of such a
    # tensor.
    channels_last = False
    if 0 < x.stride(1) < x.stride(-1) or 0 < w.stride(1) < w.stride(-1):
        channels_last = True
    y = _call_operator(x, w, *per_axis, groups, channels_last, dispatcher_id)
    return y if bias is None else y + bias.reshape(-1, *[1] * spatial_dim)


def _prepare_operand(
    name: str, tensor: Any, device: torch.device, dtype: torch.dtype | None
) -> Any:
    """Check an operand, and return it cast as autocast would cast it.

    A caller's mistake must never reach a kernel, which would be blamed for it.
    """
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


def _call_operator(x: Tensor, w: Tensor, *options: Any) -> Any:
    """Call the operator, through a wrapper if `torch.func` or forward-mode AD is active."""
    transformed = torch._C._are_functorch_transforms_active()  # noqa: SLF001
    if transformed or _is_dual(x) or _is_dual(w):
        from heurcache.dispatch.pytorch.transforms import convolve

        return convolve(x, w, *options)
    return operator.convolve(x, w, *options)


def _is_dual(tensor: Tensor) -> bool:
    return unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]
