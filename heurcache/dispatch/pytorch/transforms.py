"""The operator under `torch.func` and forward-mode AD, which ask more of it than `backward`.

Importing this imports Dynamo, which takes a second, so it waits for the first such call.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from heurcache.dispatch.pytorch import operator


# Dynamo would trace `forward` alone, and lose the other rules.
@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def convolve(x: Tensor, w: Tensor, *options: Any) -> Any:
    return _Convolution.apply(x, w, *options)  # type: ignore[no-untyped-call]


class _Convolution(torch.autograd.Function):
    setup_context = staticmethod(operator.keep)
    backward = staticmethod(operator.backward)

    @staticmethod
    def forward(x: Tensor, w: Tensor, *options: Any) -> Any:
        return operator.convolve(x, w, *options)

    @staticmethod
    def jvp(ctx: Any, dx: Tensor, dw: Tensor, *_: Any) -> Any:
        x, w = ctx.saved_tensors
        return convolve(dx, w, *ctx.options) + convolve(x, dw, *ctx.options)

    @staticmethod
    def vmap(info: Any, dims: Sequence[int | None], x: Tensor, w: Tensor, *options: Any) -> Any:
        """Many inputs are one larger batch, and many weights are that many more groups."""
        *axes, groups, channels_last, dispatcher = options
        count = info.batch_size
        x = x.expand(count, *x.shape) if dims[0] is None else x.movedim(dims[0], 0)
        if dims[1] is None:
            return convolve(x.flatten(0, 1), w, *options).unflatten(0, (count, -1)), 0
        x, w = x.movedim(0, 1).flatten(1, 2), w.movedim(dims[1], 0).flatten(0, 1)
        y = convolve(x, w, *axes, groups * count, channels_last, dispatcher)
        return y.unflatten(1, (count, -1)), 1
