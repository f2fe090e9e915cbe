"""Sends a torch module's convolution layers through a dispatcher, and undoes that again."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from heurcache._runtime.text import brief, printable
from heurcache.errors import InvalidInput

# The method that we replace. A layer's `forward` calls it with the final weight and bias, after any
# parametrisations have been applied.
_METHOD = "_conv_forward"
_SUPPORTED = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_MAX_WARNINGS = 5
_CONV1D_WEIGHT_DIMS = 3

_log = logging.getLogger("heurcache")


class Attachment:
    """The layers of one module that are attached to a dispatcher.

    `layers` holds their names. `remove()` detaches them, and so does the end of a `with` block.
    """

    def __init__(self, module: object, conv: Callable[..., Any]) -> None:
        if not isinstance(module, nn.Module):
            raise InvalidInput(f"module must be a torch.nn.Module, not {brief(module)}")
        self._replacements: dict[str, _DispatchedConv] = {}
        warnings = []
        for name, layer in module.named_modules():
            base = next(
                (layer_type for layer_type in _SUPPORTED if isinstance(layer, layer_type)), None
            )
            where = name or type(layer).__name__
            if isinstance(vars(layer).get(_METHOD), _DispatchedConv):
                raise InvalidInput(
                    f"{where} is attached to a dispatcher already; remove that first"
                )
            if isinstance(layer, _TRANSPOSED):
                warnings.append(f"{where} is transposed, so it is left to torch")
            elif base and getattr(type(layer), _METHOD) is not getattr(base, _METHOD):
                warnings.append(f"{where} computes its own convolution, so it is left alone")
            elif base:
                self._replacements[name] = _DispatchedConv(layer, conv)
                if type(layer).forward is not base.forward:
                    warnings.append(
                        f"{where} is dispatched only if it calls {base.__name__}.forward"
                    )
        if not self._replacements:
            raise InvalidInput(
                f"{type(module).__name__} has no Conv1d, Conv2d or Conv3d layer to attach"
            )
        if warnings:
            shown = warnings[:_MAX_WARNINGS]
            if len(warnings) > _MAX_WARNINGS:
                shown.append(f"and {len(warnings) - _MAX_WARNINGS} more")
            _log.warning("%s", printable("; ".join(shown)))
        self.layers = tuple(self._replacements)
        for replacement in self._replacements.values():
            setattr(replacement.layer, _METHOD, replacement)

    def remove(self) -> None:
        """Give the layers back to torch."""
        while self._replacements:
            _, replacement = self._replacements.popitem()
            delattr(replacement.layer, _METHOD)

    def __enter__(self) -> "Attachment":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


class _DispatchedConv:
    """Replaces one layer's `_conv_forward`, and calls the dispatcher instead."""

    def __init__(self, layer: Any, conv: Callable[..., Any]) -> None:
        self.layer, self._conv = layer, conv

    def __call__(self, x: Tensor, w: Tensor, bias: Tensor | None) -> Any:
        layer = self.layer
        if x.dim() == w.dim() - 1:  # The input has no batch axis.
            return self(x.unsqueeze(0), w, bias).squeeze(0)
        if x.shape[0] == 0:  # The batch is empty, so there is nothing for a kernel to do.
            return getattr(type(layer), _METHOD)(layer, x, w, bias)
        x, padding = self._pad(x)
        if w.dim() > _CONV1D_WEIGHT_DIMS:
            return self._conv(x, w, layer.stride, padding, layer.dilation, layer.groups, bias)
        # Kernels take two or three spatial axes, so a 1D convolution gets a height of 1.
        geometry = (1, *layer.stride), (0, *padding), (1, *layer.dilation), layer.groups
        return self._conv(x.unsqueeze(2), w.unsqueeze(2), *geometry, bias).squeeze(2)

    def _pad(self, x: Tensor) -> tuple[Tensor, tuple[int, ...]]:
        """Return the input and the padding to give to the kernel.

        Kernels can only pad with zeros, equally on both sides. Any other padding is applied here.
        """
        layer = self.layer
        if layer.padding == "same":
            axes = zip(layer.dilation, layer.kernel_size, strict=True)
            totals = [dilation * (size - 1) for dilation, size in axes]
            before = tuple(total // 2 for total in totals)
            after = tuple(total - total // 2 for total in totals)
        elif layer.padding == "valid":
            before = after = (0,) * len(layer.kernel_size)
        else:
            before = after = layer.padding
        if before == after and layer.padding_mode == "zeros":
            return x, before
        # `pad` takes the two sides of the last axis first.
        sides = [side for pair in zip(before[::-1], after[::-1], strict=True) for side in pair]
        mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
        return nn.functional.pad(x, sides, mode), (0,) * len(before)

    def __reduce__(self) -> tuple[Any, ...]:
        """Make a saved or copied layer use torch's own method. A dispatcher cannot be copied."""
        base = next(layer_type for layer_type in _SUPPORTED if isinstance(self.layer, layer_type))
        return partial, (getattr(base, _METHOD), self.layer)
