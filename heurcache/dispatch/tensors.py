"""The operands of one convolution of torch tensors.

Torch keeps its modes, such as autocast and the current stream, per thread. `Tensors` records the
caller's modes and restores them on the worker that runs the kernel.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from torch import Tensor

from heurcache.devices.names import parse_arch
from heurcache.dispatch import registry
from heurcache.dispatch.kernel import Kernel
from heurcache.dispatch.operands import Geometry, InputChanged, problem_of, wrong_shape_error

DTYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16", torch.int8: "int8"}


def convolve(
    x: Tensor,
    w: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    channels_last: bool,
    dispatcher_id: int,
) -> Any:
    """Implement the operator `heurcache::conv`, by calling the dispatcher with this id."""
    geometry = (tuple(stride), tuple(padding), tuple(dilation), groups)
    return registry.look_up(dispatcher_id)(Tensors(x, w, geometry, channels_last), x.device)


def memory_format(dimensions: int, channels_last: bool) -> torch.memory_format:
    if not channels_last or dimensions not in (4, 5):
        return torch.contiguous_format
    return torch.channels_last if dimensions == 4 else torch.channels_last_3d


class Tensors:
    """Dense tensors of one device and dtype. It must be constructed on the calling thread."""

    def __init__(self, x: Tensor, w: Tensor, geometry: Geometry, channels_last: bool) -> None:
        layout = "NCHW"
        if not x.is_contiguous() and x.is_contiguous(memory_format=memory_format(x.dim(), True)):
            layout = "NHWC"
        self.problem, self._shape = problem_of(x.shape, w.shape, geometry, DTYPES[x.dtype], layout)
        self.device = device = x.device
        self._format = memory_format(x.dim(), channels_last)
        self._autocast = None
        if torch.is_autocast_enabled(device.type):
            self._autocast = torch.get_autocast_dtype(device.type)
        self._x, self._w = x, w
        self._grad, self._inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        self._stream = current_stream(device)
        self.wait_for_earlier_work: Callable[[], object] | None = None
        # While a CUDA graph is being captured, waiting for the stream would spoil the capture.
        if self._stream is not None and not torch.cuda.is_current_stream_capturing():
            self.wait_for_earlier_work = self._wait_for_stream

    def compute(self, kernel: Kernel) -> Any:
        # Torch has no read-only tensors, but it counts the writes to each.
        x, w = _alias_with_own_version(self._x), _alias_with_own_version(self._w)
        versions = (x._version, w._version)  # noqa: SLF001
        try:
            return self._run_under_callers_modes(kernel, x, w)
        finally:
            if (x._version, w._version) != versions:  # noqa: SLF001
                raise InputChanged("it wrote to its input")

    def _run_under_callers_modes(self, kernel: Kernel, x: Tensor, w: Tensor) -> Tensor:
        if self._stream is None and self._autocast is None and not self._inference:
            with torch.set_grad_enabled(self._grad):
                return self._run_and_check(kernel, x, w)
        with ExitStack() as modes:
            if self._stream is not None:
                modes.enter_context(torch.cuda.device(self._stream.device))
                modes.enter_context(torch.cuda.stream(self._stream))
            modes.enter_context(torch.inference_mode(self._inference))
            modes.enter_context(torch.set_grad_enabled(self._grad))
            if self._autocast is not None:
                modes.enter_context(torch.autocast(self.device.type, self._autocast))
            y = self._run_and_check(kernel, x, w)
        if self.wait_for_earlier_work is not None:
            self._wait_for_stream()
        return y

    def _run_and_check(self, kernel: Kernel, x: Tensor, w: Tensor) -> Tensor:
        """Check a kernel's result, and give it the dtype and layout that the operator promises.

        A compiled graph relies on both, and on the result not sharing memory with an input.
        """
        y = kernel.run(self.problem, x, w)
        if not isinstance(y, Tensor) or y.device != self.device or y.layout != torch.strided:
            raise TypeError(f"its result is not a dense tensor on {self.device}")
        if y.shape != self._shape:
            raise wrong_shape_error(y.shape, self.problem)
        if y.dtype != x.dtype and x.is_floating_point():
            if not y.is_floating_point():
                raise TypeError(f"its result has dtype {y.dtype}, not {x.dtype}")
            y = y.to(x.dtype)
        # This drops our reference to the kernel's own tensor. If the memory then has another user,
        # that is an input, or a buffer which a later run could write to. The caller gets a copy.
        y = y.contiguous(memory_format=self._format).data
        return y if _users_of_memory(y) <= _USERS_OF_UNSHARED_MEMORY else y.clone()

    def _wait_for_stream(self) -> None:
        # We wait for an event, because `Stream.synchronize` may also wait for work that other
        # threads launch later.
        assert self._stream is not None
        self._stream.record_event().synchronize()


def _alias_with_own_version(tensor: Tensor) -> Tensor:
    """Return a tensor on the same memory, whose version counts only the writes made through it."""
    if not tensor.is_inference():
        return tensor.data
    # A tensor made in inference mode has no version. This thread is not in that mode yet.
    alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return alias.set_(
        tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def _users_of_memory(tensor: Tensor) -> float:
    """Count the tensors that use this one's memory, or return infinity if torch does not own it."""
    storage = tensor.untyped_storage()
    if not storage.resizable():
        return math.inf
    return torch._C._storage_Use_Count(storage._cdata)  # noqa: SLF001


# This is measured, because it depends on the version of torch.
_USERS_OF_UNSHARED_MEMORY = _users_of_memory(torch.empty(1, device="cpu"))


def current_stream(device: torch.device) -> Any:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


@cache
def arch_of(device: torch.device | str) -> str:
    """Return the arch of a tensor's device."""
    device = torch.device(device)
    if device.type == "cpu":
        return "cpu"
    gpu = torch.cuda.get_device_properties(device)
    name = gpu.gcnArchName if torch.version.hip else f"sm{gpu.major}{gpu.minor}"
    return parse_arch(name).name
