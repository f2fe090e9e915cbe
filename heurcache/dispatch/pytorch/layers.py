"""Sends a torch module's convolution layers through a dispatcher, and takes that back."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from heurcache._runtime.text import brief, printable
from heurcache.errors import InvalidInput

# What a layer's `forward` calls, with its weight and bias as parametrisations have made them.
_METHOD = "_conv_forward"
_PLAIN = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_MOST_NAMED = 5

_log = logging.getLogger("heurcache")


class Attachment:
    """`layers` are the names of those attached. `remove()`, or the end of a `with`, undoes it."""

    def __init__(self, module: object, conv: Callable[..., Any]) -> None:
        if not isinstance(module, nn.Module):
            raise InvalidInput(f"module must be a torch.nn.Module, not {brief(module)}")
        self._routes: dict[str, _Route] = {}
        doubts = []
        for name, layer in module.named_modules():
            base = next((one for one in _PLAIN if isinstance(layer, one)), None)
            where = name or type(layer).__name__
            if isinstance(vars(layer).get(_METHOD), _Route):
                raise InvalidInput(
                    f"{where} is attached to a dispatcher already; remove that first"
                )
            if isinstance(layer, _TRANSPOSED):
                doubts.append(f"{where} is transposed, so it is left to torch")
            elif base and getattr(type(layer), _METHOD) is not getattr(base, _METHOD):
                doubts.append(f"{where} computes its own convolution, so it is left alone")
            elif base:
                self._routes[name] = _Route(layer, conv)
                if type(layer).forward is not base.forward:
                    doubts.append(f"{where} is dispatched only if it calls {base.__name__}.forward")
        if not self._routes:
            raise InvalidInput(
                f"{type(module).__name__} has no Conv1d, Conv2d or Conv3d layer to attach"
            )
        if doubts:
            more = [f"and {len(doubts) - _MOST_NAMED} more"] * (len(doubts) > _MOST_NAMED)
            _log.warning("%s", printable("; ".join(doubts[:_MOST_NAMED] + more)))
        self.layers = tuple(self._routes)
        for route in self._routes.values():
            setattr(route.layer, _METHOD, route)

    def remove(self) -> None:
        """Give the layers back to torch."""
        while self._routes:
            delattr(self._routes.popitem()[1].layer, _METHOD)

    def __enter__(self) -> "Attachment":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


class _Route:
    """One layer's convolution."""

    def __init__(self, layer: Any, conv: Callable[..., Any]) -> None:
        self.layer, self._conv = layer, conv

    def __call__(self, x: Tensor, w: Tensor, bias: Tensor | None) -> Any:
        layer = self.layer
        if x.dim() == w.dim() - 1:  # No batch axis.
            return self(x.unsqueeze(0), w, bias).squeeze(0)
        if x.shape[0] == 0:  # There is nothing for a kernel to do.
            return getattr(type(layer), _METHOD)(layer, x, w, bias)
        before = after = layer.padding
        if isinstance(layer.padding, str):
            spans = zip(layer.dilation, layer.kernel_size, strict=True)
            totals = [d * (k - 1) if layer.padding == "same" else 0 for d, k in spans]
            before, after = tuple(t // 2 for t in totals), tuple(t - t // 2 for t in totals)
        if before != after or layer.padding_mode != "zeros":
            sides = [side for pair in zip(before[::-1], after[::-1], strict=True) for side in pair]
            mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
            x, before = nn.functional.pad(x, sides, mode), (0,) * len(before)
        if w.dim() > 3:
            return self._conv(x, w, layer.stride, before, layer.dilation, layer.groups, bias)
        geometry = (1, *layer.stride), (0, *before), (1, *layer.dilation), layer.groups
        return self._conv(x.unsqueeze(2), w.unsqueeze(2), *geometry, bias).squeeze(2)

    def __reduce__(self) -> tuple[Any, ...]:
        """A module that is saved or copied is torch's alone: a dispatcher cannot go with it."""
        base = next(one for one in _PLAIN if isinstance(self.layer, one))
        return partial, (getattr(base, _METHOD), self.layer)
