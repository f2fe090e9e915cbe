"""Running a torch module on fake tensors, which have no data, to see its convolutions."""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import fake_tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput
from heurcache.families.conv.problem import ConvProblem
from heurcache.workload.calls import Call, Tally, is_channels_last

_FORWARD = ("aten::convolution", "aten::_convolution", "aten::_convolution.deprecated")
_BACKWARD = "aten::convolution_backward"
_LAYOUTS = {4: torch.channels_last, 5: torch.channels_last_3d}
_NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
_INSTEAD = (
    "run it once, on any device, under torch.profiler.profile(record_shapes=True), and read the "
    "file that export_chrome_trace writes with Workload.read"
)


def trace_module(
    module: Callable[..., Any], inputs: Sequence[Any], keywords: Mapping[str, Any], training: bool
) -> tuple[Mapping[ConvProblem, int], list[str]]:
    """Return the calls, and notes on them. Raises `InvalidInput`."""
    name = getattr(module, "__name__", type(module).__name__)
    if not callable(module):
        raise InvalidInput(f"expected a torch module and then its inputs, not {brief(module)}")
    owner = getattr(module, "__self__", module)  # As for `vae.decode`.
    parts = list(owner.modules()) if isinstance(owner, nn.Module) else []
    if any(nn.parameter.is_lazy(one) for part in parts for _, _, one in _tensors_of(part)):
        raise InvalidInput(f"{name} has lazy layers. Call it once, so that they get their sizes.")
    tally, notes = Tally(), _autocast_notes()
    try:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(training))
            stack.enter_context(torch.jit.optimized_execution(False))  # type: ignore[attr-defined]
            stack.callback(torch.clear_autocast_cache)
            fakes = _Fakes(parts, (inputs, keywords))
            stack.callback(fakes.restore_gradients)
            for part in parts:
                stack.enter_context(_stood_in(part, fakes))
            inputs, keywords = fakes.swap((inputs, keywords))
            with fakes.mode, _Counter(tally), fakes:
                outputs = list(_tensors_in(module(*inputs, **keywords)))
                losses = [one for one in outputs if one.requires_grad]
                if training and losses:
                    torch.autograd.backward(losses, list(map(torch.ones_like, losses)))
                elif training:
                    notes.append(f"{name}: no output needs a gradient, so nothing runs backward")
    except _NEEDS_VALUES as error:
        raise InvalidInput(
            f"{name} cannot be traced: what it runs depends on a tensor's values, at {error}. "
            f"Instead, {_INSTEAD}."
        ) from error
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise InvalidInput(
            f"{name} cannot be traced without data: {type(error).__name__}: {cause}. "
            f"Check that it takes these inputs; if it does, {_INSTEAD}."
        ) from error
    if not tally.counts:
        notes.append(f"{name} runs no convolution that MIOpen would get")
    return tally.counts, notes + tally.notes(name)


class _Counter(TorchDispatchMode):
    """Sees each operator below autograd and autocast, as a GPU's backend would."""

    def __init__(self, tally: Tally) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tally = tally

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.name()
        if name not in (*_FORWARD, _BACKWARD):
            if "conv" in name.replace("convert", ""):
                self._tally.remark(f"of {name} passed over")
            return result
        x, weight, _, *geometry = args[name == _BACKWARD :]
        last = any(is_channels_last(one.shape, one.stride()) for one in (x, weight))
        dtype = str(x.dtype).removeprefix("torch.")
        call = Call(tuple(x.shape), tuple(weight.shape), dtype, last, *geometry[:6])
        if name == _BACKWARD:
            self._tally.add(call, gradients=geometry[6])
            return result
        if x.dtype != weight.dtype:
            raise TypeError(f"a convolution has {x.dtype} input and {weight.dtype} weights")
        self._tally.add(call)
        # The CPU's kernels have other rules for the result's layout, which the next layer inherits.
        layout = _LAYOUTS[x.dim()] if last else torch.contiguous_format
        return torch.empty_like(result, memory_format=layout)


class _Fakes(TorchFunctionMode):
    """One fake for each real tensor. As a mode, it swaps those that closures and globals hold."""

    def __init__(self, parts: Sequence[nn.Module], inputs: object) -> None:
        super().__init__()
        self.mode = fake_tensor.FakeTensorMode(
            allow_non_fake_inputs=True, allow_fallback_kernels=False
        )
        given = [*_tensors_in(inputs), *(one for part in parts for _, _, one in _tensors_of(part))]
        # Autocast passes the meta device by, so fakes claim to be on a real one.
        self._device = next((one.device for one in given if one.is_cuda), torch.device("cpu"))
        self._made: dict[int, tuple[Tensor, Tensor]] = {}  # Held, so that no id is used again.
        self._gradients: list[tuple[Tensor, Tensor | None]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*self.swap(args), **self.swap(kwargs or {}))

    def swap(self, tree: Any) -> Any:
        return tree_map_only(Tensor, self._fake, tree)

    def restore_gradients(self) -> None:
        """A checkpoint runs again within the backward pass, where this mode does not reach."""
        for real, gradient in self._gradients:
            real.grad = gradient

    def _fake(self, real: Tensor) -> Tensor:
        if isinstance(real, fake_tensor.FakeTensor):
            return real
        if id(real) not in self._made:
            self._made[id(real)] = real, self._make(real)
            if real.is_leaf and real.requires_grad:
                self._gradients.append((real, real.grad))
        return self._made[id(real)][1]

    def _make(self, real: Tensor) -> Tensor:
        like: dict[str, Any] = {"dtype": real.dtype, "device": self._device}
        value = None
        if real.numel() == 1 and not (real.is_meta or real.requires_grad):
            with fake_tensor.unset_fake_temporarily():
                value = real.tolist()  # Such as a step's number, on which a module may branch.
        with self.mode:
            if value is not None:
                return torch.tensor(value, **like)
            fake = torch.empty_strided(real.shape, real.stride(), **like)
            if isinstance(real, nn.Parameter):
                return nn.Parameter(fake, real.requires_grad)
            fake.requires_grad_(real.requires_grad)
            return fake if real.is_leaf else fake.clone()


@contextmanager
def _stood_in(part: nn.Module, fakes: _Fakes) -> Iterator[None]:
    """Give one layer fakes for its tensors, then take back all that the run did to it."""
    state, tensors = dict(vars(part)), list(_tensors_of(part))
    contents = [
        (one, copy.copy(one)) for one in state.values() if isinstance(one, (list, deque, dict, set))
    ]
    try:
        for store, name, real in tensors:
            store[name] = fakes.swap(real)
        yield
    finally:
        vars(part).clear()
        vars(part).update(state)
        for container, content in contents:
            container.clear()
            (container.update if isinstance(container, (dict, set)) else container.extend)(content)
        for store, name, real in tensors:  # A scripted module keeps them outside Python.
            store[name] = real


def _tensors_of(part: nn.Module) -> Iterator[tuple[Any, str, Tensor]]:
    for store in (part._parameters, part._buffers):  # noqa: SLF001
        yield from ((store, name, one) for name, one in store.items() if one is not None)


def _tensors_in(value: object, depth: int = 8) -> Iterator[Tensor]:
    """Find tensors in containers and in result objects, such as a VAE's distribution."""
    if isinstance(value, Tensor):
        yield value
    elif depth and not isinstance(value, (nn.Module, type)):
        if isinstance(value, Mapping):
            members = list(value.values())
        elif isinstance(value, (list, tuple)):
            members = list(value)
        elif dataclasses.is_dataclass(value):
            members = [getattr(value, one.name, None) for one in dataclasses.fields(value)]
        else:
            members = list(getattr(value, "__dict__", {}).values())
        for member in members:
            yield from _tensors_in(member, depth - 1)


def _autocast_notes() -> list[str]:
    depth = torch.autocast_increment_nesting() - 1
    torch.autocast_decrement_nesting()
    if not depth or torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
        return []
    return [
        'autocast is off, as it always is for "cuda" without a GPU. To have its types, trace '
        'under torch.autocast("cpu", dtype).'
    ]
