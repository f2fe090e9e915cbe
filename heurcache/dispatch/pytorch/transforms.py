"""The operator under `torch.func` and forward-mode AD, which need more rules than `backward`.

Importing this module imports Dynamo, which takes a second, so it is imported only when such a call
is first made.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from heurcache.dispatch.pytorch import operator


# Without this decorator, Dynamo would trace only `forward` and lose the other rules.
@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def convolve(x: Tensor, w: Tensor, *options: Any) -> Any:
    return _Convolution.apply(x, w, *options)  # type: ignore[no-untyped-call]


class _Convolution(torch.autograd.Function):
    setup_context = staticmethod(operator.setup_context)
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
        """Map over a batch axis with a single convolution.

        Many inputs with the same weights become one larger batch. Many weights become that many
        times more groups. `dims` gives the mapped axis of each argument, or None if it has none.
        """
        *per_axis, groups, channels_last, dispatcher_id = options
        count = info.batch_size
        x_axis, w_axis = dims[:2]
        x = x.expand(count, *x.shape) if x_axis is None else x.movedim(x_axis, 0)
        if w_axis is None:
            return convolve(x.flatten(0, 1), w, *options).unflatten(0, (count, -1)), 0
        x, w = x.movedim(0, 1).flatten(1, 2), w.movedim(w_axis, 0).flatten(0, 1)
        y = convolve(x, w, *per_axis, groups * count, channels_last, dispatcher_id)
        return y.unflatten(1, (count, -1)), 1
