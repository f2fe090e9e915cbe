"""Watching every convolution that PyTorch runs, from inside its dispatcher.

A Python function takes the place of the backend's kernel for `aten::convolution` and for its
backward operator, reports the call, and runs the original kernel with the same arguments. At that
depth autocast has chosen the types, and calls from every thread and from compiled graphs pass by.

Importing this module imports torch.
"""

import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from heurcache.errors import InvalidInput
from heurcache.families.conv.form import DIRECTIONS
from heurcache.workload.calls import Call, is_channels_last


class Switches(NamedTuple):
    """PyTorch's global settings that bear on MIOpen, as they stood at one call."""

    miopen_enabled: bool
    immediate: bool
    deterministic: bool
    benchmark: bool


OnNewCall = Callable[[Call, Sequence[str], Switches], None]

# The properties of `torch.backends` would double what a call costs, so these are their getters.
_C: Any = torch._C  # noqa: SLF001
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class KernelWatch:
    """Reports each distinct call once, with its directions, just before it first runs.

    `on_new_call` must not raise. Two threads may both report a call: neither runs it until its own
    report has returned, since the call enters `_seen` only then. `_seen` needs no lock, because
    each operation on a set is atomic, on free-threaded Python too.
    """

    def __init__(self, device_keys: Sequence[str], on_new_call: OnNewCall) -> None:
        """`device_keys` are the dispatcher's names of devices, such as `CUDA`."""
        if not (hasattr(torch.library, "get_kernel") and hasattr(_C, "_get_miopen_immediate")):
            raise InvalidInput(f"the hook needs PyTorch 2.9 or later, not {torch.__version__}")
        self._on_new_call = on_new_call
        self._seen: set[Hashable] = set()
        self._library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
        for key in device_keys:
            self._wrap("convolution", key, self._forward_kernel)
            self._wrap("convolution_backward", key, self._backward_kernel)
            self._wrap("_convolution", f"Autograd{key}", self._traced_kernel)

    def remove(self) -> None:
        """Give the dispatcher its own kernels back."""
        self._library._destroy()  # noqa: SLF001

    def _wrap(self, operator: str, key: str, make_kernel: Callable[[Any], Any]) -> None:
        kernel = make_kernel(torch.library.get_kernel(f"aten::{operator}", key).call_boxed)
        with warnings.catch_warnings():  # PyTorch warns of any kernel that replaces another.
            warnings.simplefilter("ignore")
            self._library.impl(operator, kernel, key, with_keyset=True)

    def _forward_kernel(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def convolution(keys: Any, image: Any, weight: Any, bias: Any, *settings: Any) -> Any:
            self._notice(image, weight, settings, True, False, False)
            return original(keys, image, weight, bias, *settings)

        return convolution

    def _backward_kernel(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def convolution_backward(
            keys: Any, gradient: Any, image: Any, weight: Any, bias_sizes: Any, *rest: Any
        ) -> Any:
            *settings, (wants_input, wants_weight, _) = rest
            self._notice(image, weight, settings, False, wants_input, wants_weight)
            return original(keys, gradient, image, weight, bias_sizes, *rest)

        return convolution_backward

    def _traced_kernel(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """A module from `torch.jit.trace` calls `_convolution` directly.

        Every other convolution calls it too, but below autograd, so they do not pay for this.
        """

        def traced(keys: Any, image: Any, weight: Any, bias: Any, *rest: Any) -> Any:
            if type(image) in _PLAIN_TENSORS:  # At this height, fake tensors pass by as well.
                self._notice(image, weight, rest[:6], True, False, False)
            return original(keys, image, weight, bias, *rest)

        return traced

    def _notice(self, image: Any, weight: Any, settings: Sequence[Any], *wanted: bool) -> None:
        """`wanted` says whether the call runs forward, backward data and backward weights."""
        stride, padding, dilation, transposed, output_padding, groups = settings
        switches = (
            _C._get_cudnn_enabled(),  # noqa: SLF001
            _C._get_miopen_immediate(),  # noqa: SLF001
            _C._get_cudnn_deterministic() or _C._get_deterministic_algorithms(),  # noqa: SLF001
            _C._get_cudnn_benchmark(),  # noqa: SLF001
        )
        # PyTorch asks MIOpen again on each device, and the guess may have been dropped by then.
        signature = (
            *(image.shape, image.stride(), weight.shape, weight.stride(), image.dtype),
            *(image.get_device(), transposed, groups, wanted, switches),
            *(*stride, None, *padding, None, *dilation, None, *output_padding),
        )
        if signature in self._seen:
            return
        call = Call(
            tuple(image.shape),
            tuple(weight.shape),
            str(image.dtype).removeprefix("torch."),
            [is_channels_last(tensor.shape, tensor.stride()) for tensor in (image, weight)],
            *(stride, padding, dilation, transposed, output_padding, groups),
        )
        directions = zip(DIRECTIONS, wanted, strict=True)
        self._on_new_call(call, [name for name, runs in directions if runs], Switches(*switches))
        self._seen.add(signature)


def is_rocm() -> bool:
    return torch.version.hip is not None


def running_miopen_version() -> tuple[int, int, int] | None:
    """Return the version of the MIOpen that this PyTorch was built with."""
    number = torch.backends.cudnn.version() if is_rocm() else None  # type: ignore[no-untyped-call]
    return (number // 10**6, number // 1000 % 1000, number % 1000) if number else None
