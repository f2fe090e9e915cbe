"""Torch operands. Torch keeps its modes by thread, so the caller's are carried to the worker."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch

from heurcache.devices.names import parse_arch
from heurcache.dispatch.kernel import Kernel, check_result_shape
from heurcache.errors import InvalidProblem
from heurcache.families.conv.problem import ConvProblem

_DTYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16", torch.int8: "int8"}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Tensors:
    """Made on the calling thread. Raises `InvalidProblem`, naming what is wrong."""

    def __init__(self, x: torch.Tensor, w: Any, geometry: tuple[Any, Any, Any, Any]) -> None:
        if not isinstance(w, torch.Tensor):
            raise InvalidProblem(f"x is a torch tensor, but w has type {type(w).__name__}")
        self.device = device = x.device
        if w.device != device:
            raise InvalidProblem(f"x is on device {device} but w is on {w.device}")
        if device.type not in ("cpu", "cuda"):  # ROCm's torch calls its devices cuda too.
            raise InvalidProblem(f"x is on device {device}, not a CPU or a CUDA or ROCm GPU")
        self._autocast = None
        if torch.is_autocast_enabled(device.type):
            self._autocast = torch.get_autocast_dtype(device.type)
        dtype = self._dtype_of("x", x)
        if self._dtype_of("w", w) != dtype:
            raise InvalidProblem(f"x has dtype {x.dtype} but w has {w.dtype}; cast one of them")
        layout = "NHWC" if _is_channels_last(x) else "NCHW"
        self.problem = ConvProblem(
            tuple(x.shape), tuple(w.shape), *geometry, dtype=dtype, layout=layout
        )
        self._x, self._w = x, w
        self._grad, self._inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        self._stream = current_stream(device)
        self.wait_for_turn: Callable[[], object] | None = None
        if self._stream is not None and not torch.cuda.is_current_stream_capturing():
            self.wait_for_turn = self._wait_for_stream  # Waiting would spoil a graph's capture.

    def compute(self, kernel: Kernel) -> Any:
        with ExitStack() as modes:
            if self._stream is not None:
                modes.enter_context(torch.cuda.device(self._stream.device))
                modes.enter_context(torch.cuda.stream(self._stream))
            modes.enter_context(torch.inference_mode(self._inference))
            modes.enter_context(torch.set_grad_enabled(self._grad))
            if self._autocast is not None:
                modes.enter_context(torch.autocast(self.device.type, self._autocast))
            y = kernel.run(self.problem, self._x, self._w)
        if self.wait_for_turn is not None:
            self._wait_for_stream()
        if not isinstance(y, torch.Tensor) or y.device != self.device:
            raise TypeError(f"its result is not a tensor on {self.device}")
        check_result_shape(tuple(y.shape), self.problem)
        return y

    def _wait_for_stream(self) -> None:
        # An event, since `Stream.synchronize` may also wait for what other threads launch later.
        assert self._stream is not None
        self._stream.record_event().synchronize()

    def _dtype_of(self, name: str, tensor: torch.Tensor) -> str:
        if tensor.dtype not in _DTYPES:
            raise InvalidProblem(
                f"{name} has dtype {tensor.dtype}, not float32, float16, bfloat16 or int8"
            )
        cast = self._autocast if tensor.is_floating_point() else None
        return _DTYPES[cast or tensor.dtype]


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


def _is_channels_last(x: torch.Tensor) -> bool:
    order = _CHANNELS_LAST.get(x.dim())
    return order is not None and x.is_contiguous(memory_format=order) and not x.is_contiguous()
