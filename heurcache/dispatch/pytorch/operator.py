"""A dispatcher's convolution as one of torch's own operators.

Autograd, `torch.func`, tracers and compilers all keep their state by thread, so none of them can
follow a kernel onto a worker. They meet this operator on the calling thread instead: it is opaque
to them, runs on every call with the real sizes, and has torch's derivatives.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from heurcache.dispatch import tensors
from heurcache.errors import InvalidProblem

_NAME = "heurcache::conv"
torch.library.define(
    _NAME,
    "(Tensor x, Tensor w, SymInt[] stride, SymInt[] padding, SymInt[] dilation, SymInt groups, "
    "bool channels_last, SymInt dispatcher) -> Tensor",
)
convolve = torch.ops.heurcache.conv.default


def _describe(x: Tensor, w: Tensor, *options: Any) -> Tensor:
    if not x.is_floating_point():
        raise InvalidProblem("an int8 convolution cannot be compiled: its kernel chooses its type")
    *axes, groups, channels_last, _ = options
    y = torch.convolution(x, w, None, *axes, False, [0] * (x.dim() - 2), groups)  # type: ignore[call-arg]
    layout = tensors.memory_format(x.dim(), channels_last)
    return torch.empty(y.shape, dtype=x.dtype, device=x.device, memory_format=layout)


def keep(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    x, w, *ctx.options = inputs
    ctx.save_for_backward(x, w)
    ctx.save_for_forward(x, w)


def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
    *axes, groups, _, _ = ctx.options
    wanted = [*ctx.needs_input_grad[:2], False]
    dx, dw, _ = torch.ops.aten.convolution_backward(
        dy, *ctx.saved_tensors, None, *axes, False, [0] * (dy.dim() - 2), groups, wanted
    )
    return dx, dw, *[None] * len(ctx.options)


torch.library.impl(_NAME, ("cpu", "cuda"), tensors.convolve)
torch.library.register_fake(_NAME, _describe)
torch.library.register_autograd(_NAME, backward, setup_context=keep)
