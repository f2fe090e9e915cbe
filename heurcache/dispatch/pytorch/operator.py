"""Registers a dispatcher's convolution as a torch operator.

Autograd, `torch.func`, tracers and compilers all keep their state per thread, so none of them can
follow a kernel onto a worker. They see this operator on the calling thread instead. It is opaque to
them, it runs on every call with the real sizes, and its derivatives are those of torch's own
convolution.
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


def _fake_convolve(x: Tensor, w: Tensor, *options: Any) -> Tensor:
    """Return an empty tensor with the result's shape, dtype and layout, for compilers to trace."""
    if not x.is_floating_point():
        raise InvalidProblem("an int8 convolution cannot be compiled: its kernel chooses its type")
    *per_axis, groups, channels_last, _ = options
    bias, transposed, output_padding = None, False, [0] * (x.dim() - 2)
    y = torch.convolution(x, w, bias, *per_axis, transposed, output_padding, groups)  # type: ignore[call-arg]
    layout = tensors.memory_format(x.dim(), channels_last)
    return torch.empty(y.shape, dtype=x.dtype, device=x.device, memory_format=layout)


def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    """Save the operands and the options for `backward` and for forward-mode AD."""
    x, w, *ctx.options = inputs
    ctx.save_for_backward(x, w)
    ctx.save_for_forward(x, w)


def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
    """Return the gradients of `x` and `w`, followed by None for each option."""
    *per_axis, groups, _, _ = ctx.options
    output_mask = [*ctx.needs_input_grad[:2], False]  # The third would be the bias.
    bias_sizes, transposed, output_padding = None, False, [0] * (dy.dim() - 2)
    dx, dw, _ = torch.ops.aten.convolution_backward(
        dy,
        *ctx.saved_tensors,
        bias_sizes,
        *per_axis,
        transposed,
        output_padding,
        groups,
        output_mask,
    )
    return dx, dw, *[None] * len(ctx.options)


torch.library.impl(_NAME, ("cpu", "cuda"), tensors.convolve)
torch.library.register_fake(_NAME, _fake_convolve)
torch.library.register_autograd(_NAME, backward, setup_context=setup_context)
