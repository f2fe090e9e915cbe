"""Running a torch module on fake tensors, which have no data, to see its convolutions."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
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
from heurcache.workload.module_state import kept, layers_of, tensors_in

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
    layers = layers_of(module, (inputs, keywords))
    weights = [slot for layer in layers for slot in _slots_of(layer)]
    if any(nn.parameter.is_lazy(one) for _, _, one in weights):
        raise InvalidInput(f"{name} has lazy layers. Call it once, so that they get their sizes.")
    tally, notes = Tally(), _autocast_notes()
    try:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(training))
            stack.enter_context(torch.jit.optimized_execution(False))  # type: ignore[attr-defined]
            stack.callback(torch.clear_autocast_cache)
            fakes = _Fakes(tensors_in((inputs, keywords)) + [one for _, _, one in weights])
            stack.callback(fakes.restore_gradients)
            stack.enter_context(kept(module, layers))
            for store, key, real in weights:  # A scripted module keeps them outside Python.
                stack.callback(store.__setitem__, key, real)
                store[key] = fakes.swap(real)
            inputs, keywords = fakes.swap((inputs, keywords))
            with fakes.mode, _Counter(tally) as counter, fakes:
                outputs = tensors_in(module(*inputs, **keywords))
                losses = [one for one in outputs if one.requires_grad]
                if training and losses:
                    torch.autograd.backward(losses, list(map(torch.ones_like, losses)))
                elif training and not counter.ran_backward:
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
    counts, remarks = tally.result(name)
    if not counts:
        notes.append(f"{name} runs no convolution that MIOpen would get")
    return counts, notes + remarks


class _Counter(TorchDispatchMode):
    """Sees each operator below autograd and autocast, as a GPU's backend would."""

    ran_backward = False

    def __init__(self, tally: Tally) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tally = tally

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.name()
        if name.startswith("aten::_convolution"):  # A trace's, for which torch 2.6 has no fake.
            func, args = torch.ops.aten.convolution.default, args[:9]
        result = func(*args, **(kwargs or {}))
        if name not in (*_FORWARD, _BACKWARD):
            if "conv" in name.replace("convert", ""):
                self._tally.remark(f"of {name} passed over")
            return result
        x, weight, _, *geometry = args[name == _BACKWARD :]
        last = [is_channels_last(one.shape, one.stride()) for one in (x, weight)]
        dtype = str(x.dtype).removeprefix("torch.")
        call = Call(tuple(x.shape), tuple(weight.shape), dtype, last, *geometry[:6])
        if name == _BACKWARD:
            self.ran_backward = True
            self._tally.add(call, gradients=geometry[6])
            return result
        if x.dtype != weight.dtype:
            raise TypeError(f"a convolution has {x.dtype} input and {weight.dtype} weights")
        self._tally.add(call)
        # The CPU's kernels have other rules for the result's layout, which the next layer inherits.
        layout = _LAYOUTS[x.dim()] if any(last) else torch.contiguous_format
        return torch.empty_like(result, memory_format=layout)


class _Fakes(TorchFunctionMode):
    """One fake for each real tensor. As a mode, it swaps those that closures and globals hold."""

    def __init__(self, given: Sequence[Tensor]) -> None:
        super().__init__()
        # A few operators have no rule for fakes, and are run on zeros to learn their shapes.
        self.mode = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)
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


def _slots_of(layer: nn.Module) -> Iterator[tuple[Any, str, Tensor]]:
    for store in (layer._parameters, layer._buffers):  # noqa: SLF001
        yield from ((store, key, one) for key, one in store.items() if one is not None)


def _autocast_notes() -> list[str]:
    depth = torch.autocast_increment_nesting() - 1
    torch.autocast_decrement_nesting()
    if not depth or torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
        return []
    return [
        'autocast is off, as it always is for "cuda" without a GPU. To have its types, trace '
        'under torch.autocast("cpu", dtype).'
    ]
