"""Traces a copy of a call in a new interpreter, for programs that cannot be traced in a fork.

The copy is a pickle in which each tensor is replaced by a meta tensor, so no weights are copied.
"""

import io
import pickle
from contextlib import closing
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn

from heurcache._runtime.process import ChildProcess, Setup, TaskFailed
from heurcache.workload.fake_run import ModuleCall, Traced, Untraceable, run_on_fakes

# Starting Python and importing torch have a limit of their own, and do not count towards this one.
_TIMEOUT_S = 600.0


def trace_copy(call: ModuleCall) -> Traced | Untraceable:
    """Raises `TaskFailed` if the call cannot be copied, or if the interpreter gives no answer."""
    autocast_dtypes = {
        device: torch.get_autocast_dtype(device)
        for device in ("cpu", "cuda")
        if torch.is_autocast_enabled(device)
    }
    pickled = io.BytesIO()
    try:
        _PicklerWithoutData(pickled).dump((call, autocast_dtypes, torch.get_default_dtype()))
    except Exception as error:  # Pickling runs the program's own code, which can raise anything.
        raise TaskFailed(f"it cannot be copied: {error}") from error
    with closing(ChildProcess(Setup(timeout=_TIMEOUT_S))) as child:
        done = child.run(_trace_pickled, pickled.getvalue())
    if done.error is not None:
        raise done.error
    outcome: Traced | Untraceable = done.value
    return outcome


def _trace_pickled(pickled: bytes) -> Traced | Untraceable:
    """This runs in the new interpreter."""
    call, autocast_dtypes, default_dtype = pickle.loads(pickled)
    torch.set_default_dtype(default_dtype)
    for device, dtype in autocast_dtypes.items():
        torch.set_autocast_enabled(device, True)
        torch.set_autocast_dtype(device, dtype)
    return run_on_fakes(call)


class _PicklerWithoutData(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if not issubclass(type(value), Tensor) or nn.parameter.is_lazy(value):
            return super().reducer_override(value)
        if value.numel() == 1 and not (value.is_meta or value.requires_grad):
            return _rebuild_number, (value.tolist(), value.dtype)
        description = (tuple(value.shape), value.stride(), value.dtype)
        return _rebuild_meta, (*description, value.requires_grad, isinstance(value, nn.Parameter))


def _rebuild_number(value: Any, dtype: torch.dtype) -> Tensor:
    return torch.tensor(value, dtype=dtype)


def _rebuild_meta(
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: torch.dtype,
    requires_grad: bool,
    is_parameter: bool,
) -> Tensor:
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    if is_parameter:
        return nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)
