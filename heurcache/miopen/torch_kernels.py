"""Watching every convolution that PyTorch runs, from inside its dispatcher.

A Python function takes the place of the backend's kernel for `aten::convolution` and for its
backward operator, reports the call, and runs the original kernel with the same arguments. At that
depth autocast has chosen the types, and calls from every thread and from compiled graphs pass by.

Importing this module imports torch.
"""

import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from heurcache._runtime.forking import renew_after_fork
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
    report has returned, since the call enters `seen` only then. `seen` needs no lock, because
    each operation on a set is atomic, on free-threaded Python too.
    """

    def __init__(self, device_keys: Sequence[str], on_new_call: OnNewCall) -> None:
        """`device_keys` are the dispatcher's names of devices, such as `CUDA`."""
        if not (hasattr(torch.library, "get_kernel") and hasattr(_C, "_get_miopen_immediate")):
            raise InvalidInput(f"the hook needs PyTorch 2.9 or later, not {torch.__version__}")
        self._device_keys, self.on_new_call = device_keys, on_new_call
        self.seen: set[Hashable] = set()
        for key in device_keys:
            _KERNELS[key].add(self)

    def remove(self) -> None:
        """Stop watching. After the last watch, the dispatcher has its own kernels back."""
        for key in self._device_keys:
            _KERNELS[key].remove(self)


class _DeviceKernels:
    """Our kernels for one device, which all watches share.

    If each watch wrapped the kernels of the one before, removing the earlier watch would break
    every convolution. `_lock` guards changes to `_library` and `_watches`. The kernels read
    `_watches` without it, since that tuple is only ever replaced.
    """

    def __init__(self, key: str) -> None:
        self._key = key
        self._library: Any = None
        self._watches: tuple[KernelWatch, ...] = ()
        self.renew()
        renew_after_fork(self)

    def renew(self) -> None:
        """Replace the lock in a forked child, where its holder may not exist."""
        self._lock = threading.Lock()

    def add(self, watch: KernelWatch) -> None:
        with self._lock:
            if not self._watches:
                self._library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
                self._wrap("convolution", self._key, self._forward_kernel)
                self._wrap("convolution_backward", self._key, self._backward_kernel)
                self._wrap("_convolution", f"Autograd{self._key}", self._traced_kernel)
            self._watches = (*self._watches, watch)

    def remove(self, watch: KernelWatch) -> None:
        with self._lock:
            self._watches = tuple(other for other in self._watches if other is not watch)
            if not self._watches:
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
        if (tracer := _C._get_tracing_state()) is not None:  # noqa: SLF001
            # Under `torch.jit.trace`, sizes are tensors, and each look at one gives a warning.
            _C._set_tracing_state(None)  # noqa: SLF001
            try:
                return self._notice(image, weight, settings, *wanted)
            finally:
                _C._set_tracing_state(tracer)  # noqa: SLF001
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
        for watch in self._watches:
            if signature in watch.seen:
                continue
            # Inside a compiled function, Dynamo would compile the libraries that the advisor calls.
            set_callback = _C._dynamo.eval_frame.set_eval_frame  # noqa: SLF001
            dynamo_callback = set_callback(None)
            try:
                call = Call(
                    tuple(image.shape),
                    tuple(weight.shape),
                    str(image.dtype).removeprefix("torch."),
                    [is_channels_last(tensor.shape, tensor.stride()) for tensor in (image, weight)],
                    *(stride, padding, dilation, transposed, output_padding, groups),
                )
                directions = [name for name, runs in zip(DIRECTIONS, wanted, strict=True) if runs]
                watch.on_new_call(call, directions, Switches(*switches))
            finally:
                set_callback(dynamo_callback)
            watch.seen.add(signature)


_KERNELS = {key: _DeviceKernels(key) for key in ("CPU", "CUDA")}


def is_rocm() -> bool:
    return torch.version.hip is not None


def running_miopen_version() -> tuple[int, int, int] | None:
    """Return the version of the MIOpen that this PyTorch was built with."""
    number = torch.backends.cudnn.version() if is_rocm() else None  # type: ignore[no-untyped-call]
    return (number // 10**6, number // 1000 % 1000, number % 1000) if number else None
