"""Sends a torch module's convolution layers through a dispatcher, and undoes that again."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from heurcache._runtime.text import brief, printable
from heurcache.errors import InvalidInput

# The method that we replace. A layer's `forward` calls it with the final weight and bias, after any
# parametrisations have been applied.
_METHOD = "_conv_forward"
_SUPPORTED = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_MAX_WARNINGS = 5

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
        has_supported_layer = False
        for name, layer in module.named_modules():
            where = name or type(layer).__name__
            if isinstance(layer, _TRANSPOSED):
                warnings.append(f"{where} is transposed, so it is left to torch")
            if not isinstance(layer, _SUPPORTED):
                continue
            has_supported_layer = True
            method = getattr(layer, _METHOD)
            if isinstance(method, _DispatchedConv) and method.is_attached:
                raise InvalidInput(
                    f"{where} is attached to a dispatcher already; remove that first"
                )
            if not _is_plain_convolution(layer):
                warnings.append(f"{where} computes its own convolution, so it is left alone")
                continue
            self._replacements[name] = _DispatchedConv(layer, conv)
            if not _is_torchs_method(layer.forward, layer):
                warnings.append(f"{where} is dispatched only if its forward calls {_METHOD}")
        if not has_supported_layer:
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
            replacement.attach()

    def remove(self) -> None:
        """Give the layers back to torch. A patch that was applied in the meantime stays."""
        while self._replacements:
            _, replacement = self._replacements.popitem()
            replacement.detach()

    def __enter__(self) -> "Attachment":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def _is_plain_convolution(layer: nn.Module) -> bool:
    """Say whether nothing has overridden or patched `_conv_forward`, on the layer or its class."""
    method = getattr(layer, _METHOD)
    if isinstance(method, _DispatchedConv):  # Another patch has put back a detached one.
        method = method.original
    return _is_torchs_method(method, layer)


def _is_torchs_method(method: object, layer: nn.Module) -> bool:
    """Say whether `method` is a function of torch's convolution classes, bound to `layer`.

    It is told by its globals, because `functools.wraps` gives a patch the name of the original.
    """
    if isinstance(method, partial) and len(method.args) == 1 and not method.keywords:
        function, owner = method.func, method.args[0]
    elif isinstance(method, MethodType):
        function, owner = method.__func__, method.__self__
    else:
        return False
    return owner is layer and getattr(function, "__globals__", None) is vars(nn.modules.conv)


class _DispatchedConv:
    """Replaces one layer's `_conv_forward`, and calls the dispatcher instead.

    Other code may wrap this object or keep it after `detach`. It then does what torch would do.
    """

    def __init__(self, layer: Any, conv: Callable[..., Any]) -> None:
        self.layer, self._conv = layer, conv
        self.is_attached = False
        # What the layer itself held under the method's name, which is usually nothing.
        self._displaced = vars(layer).get(_METHOD)
        self._class_method = getattr(type(layer), _METHOD)

    @property
    def original(self) -> Any:
        """The method that the layer would use if it had never been attached."""
        if isinstance(self._displaced, _DispatchedConv):
            return self._displaced.original
        return self._displaced or MethodType(getattr(type(self.layer), _METHOD), self.layer)

    def attach(self) -> None:
        self.is_attached = True
        setattr(self.layer, _METHOD, self)

    def detach(self) -> None:
        self.is_attached = False
        if vars(self.layer).get(_METHOD) is not self:
            return
        if self._displaced is None:
            delattr(self.layer, _METHOD)
        else:
            setattr(self.layer, _METHOD, self._displaced)

    def __call__(self, x: Tensor, w: Tensor, bias: Tensor | None) -> Any:
        layer = self.layer
        if not self._can_dispatch(x, w, bias):
            if self._displaced is not None:
                return self._displaced(x, w, bias)
            return getattr(type(layer), _METHOD)(layer, x, w, bias)
        if x.dim() == w.dim() - 1:  # The input has no batch axis.
            return self._convolve(x.unsqueeze(0), w, bias).squeeze(0)
        return self._convolve(x, w, bias)

    def _can_dispatch(self, x: Tensor, w: Tensor, bias: Tensor | None) -> bool:
        """Say whether torch would compute a plain convolution here, as a kernel does."""
        if not self.is_attached or getattr(type(self.layer), _METHOD) is not self._class_method:
            return False
        functional = nn.functional
        if (
            functional.conv1d is not torch.conv1d
            or functional.conv2d is not torch.conv2d
            or functional.conv3d is not torch.conv3d
        ):
            return False
        # A subclass, such as a quantised weight, may define a convolution of its own. While torch
        # compiles, plain tensors are stood in for by subclasses too.
        if not torch.compiler.is_compiling():
            for tensor in (x, w, bias):
                if tensor is not None and type(tensor) not in (Tensor, nn.Parameter):
                    return False
        return x.shape[0] != 0  # An empty batch leaves nothing for a kernel to do.

    def _convolve(self, x: Tensor, w: Tensor, bias: Tensor | None) -> Any:
        layer, spatial_dim = self.layer, w.dim() - 2
        stride = _per_axis(layer.stride, spatial_dim)
        dilation = _per_axis(layer.dilation, spatial_dim)
        x, padding = self._pad(x, w.shape[2:], dilation)
        if spatial_dim > 1:
            return self._conv(x, w, stride, padding, dilation, layer.groups, bias)
        # Kernels take two or three spatial axes, so a 1D convolution gets a height of 1.
        geometry = (1, *stride), (0, *padding), (1, *dilation), layer.groups
        return self._conv(x.unsqueeze(2), w.unsqueeze(2), *geometry, bias).squeeze(2)

    def _pad(
        self, x: Tensor, filter_sizes: Sequence[int], dilation: Sequence[int]
    ) -> tuple[Tensor, tuple[int, ...]]:
        """Return the input and the padding to give to the kernel.

        Kernels can only pad with zeros, equally on both sides. Any other padding is applied here.
        This reads the same attributes as torch does, since programs change them on a built layer.
        """
        layer, no_padding = self.layer, (0,) * len(filter_sizes)
        if layer.padding_mode != "zeros":
            sides = layer._reversed_padding_repeated_twice  # noqa: SLF001
            return nn.functional.pad(x, sides, layer.padding_mode), no_padding
        if layer.padding == "valid":
            return x, no_padding
        if layer.padding != "same":
            return x, _per_axis(layer.padding, len(filter_sizes))
        totals = [step * (size - 1) for step, size in zip(dilation, filter_sizes, strict=True)]
        if all(total % 2 == 0 for total in totals):
            return x, tuple(total // 2 for total in totals)
        sides = []
        for total in reversed(totals):  # `pad` takes the two sides of the last axis first.
            sides += [total // 2, total - total // 2]
        return nn.functional.pad(x, sides), no_padding

    def __reduce__(self) -> tuple[Any, ...]:
        """Make a saved or copied layer use torch's own method. A dispatcher cannot be copied."""
        base = next(layer_type for layer_type in _SUPPORTED if isinstance(self.layer, layer_type))
        return partial, (getattr(base, _METHOD), self.layer)


def _per_axis(value: int | Sequence[int], spatial_dim: int) -> tuple[int, ...]:
    """Like torch, let a single number stand for every axis."""
    numbers = (value,) if isinstance(value, int) else tuple(value)
    return numbers * spatial_dim if len(numbers) == 1 else numbers
