"""Makes a torch program run on fake tensors, which have a shape and a type but no data.

This changes modules and torch itself for good, so it is only for a throwaway process.

Every fake claims to be on the CPU, which stands in for the GPU. A forked child cannot use its
parent's GPU, and autocast ignores the meta device.
"""

import threading
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only


class CannotFake(Exception):
    """The program does something that fakes cannot follow. The message follows its name."""


class FakeTensors(TorchFunctionMode):
    """Keeps one fake for each real tensor.

    While this mode is active, the arguments of every torch function are replaced by their fakes.
    That covers the tensors in closures, globals and optimisers. `fake_mode` must be active too.
    `ran_backward` says whether the program has called `backward`.
    """

    def __init__(self) -> None:
        super().__init__()
        # Real tensors can still reach an operator through TorchScript, which this mode cannot see.
        self.fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
        self.ran_backward = False
        self._thread = threading.get_ident()
        # Both tables are keyed by `id`. They hold the real objects, so that no id is used again.
        self._real_and_fake: dict[int, tuple[Tensor, Tensor]] = {}
        self._converted_layers: dict[int, nn.Module] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = self.replace_in((args, kwargs or {}))
        if func in (Tensor.backward, torch.autograd.backward):
            self.ran_backward = True
        if func is Tensor.cuda:
            return args[0].to(memory_format=kwargs.get("memory_format", torch.preserve_format))
        if func is Tensor.to:
            args = tuple(map(_cpu_instead_of_gpu, args))
        if "device" in kwargs:
            kwargs["device"] = _cpu_instead_of_gpu(kwargs["device"])
        return func(*args, **kwargs)

    def replace_in(self, nested: Any) -> Any:
        """Return a copy of nested lists, tuples and dicts, with a fake in place of each tensor."""
        return tree_map_only(Tensor, self._fake_of, nested)

    def convert_module(self, module: nn.Module, _inputs: object = None) -> None:
        """Give a module fake weights and buffers, in place. This can serve as a forward pre-hook.

        The mode alone is not enough. It is not active in TorchScript, nor in the backward pass,
        where a checkpointed layer runs again.
        """
        if threading.get_ident() != self._thread:  # Torch's modes do not reach other threads.
            raise CannotFake("runs layers on another thread. Trace those layers by themselves.")
        if id(module) in self._converted_layers:
            return
        for layer in module.modules():
            self._converted_layers[id(layer)] = layer
            for tensors in (layer._parameters, layer._buffers):  # noqa: SLF001
                for name, tensor in list(tensors.items()):
                    if tensor is not None:
                        tensors[name] = self._fake_of(tensor)  # type: ignore[assignment]

    def _fake_of(self, real: Tensor) -> Tensor:
        if isinstance(real, FakeTensor):
            return real
        if nn.parameter.is_lazy(real):
            raise CannotFake("has lazy layers. Call it once, so that they get their sizes.")
        if id(real) not in self._real_and_fake:
            with torch._C.DisableTorchFunction():  # noqa: SLF001
                self._real_and_fake[id(real)] = (real, self._make_fake(real))
        return self._real_and_fake[id(real)][1]

    def _make_fake(self, real: Tensor) -> Tensor:
        # A single number keeps its value, because a module may branch on the number of a step.
        if real.numel() == 1 and real.is_cpu and not real.requires_grad:
            with unset_fake_temporarily():
                value = real.tolist()
            return torch.tensor(value, dtype=real.dtype, device="cpu")
        fake = torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, device="cpu")
        if isinstance(real, nn.Parameter):
            return nn.Parameter(fake, real.requires_grad)
        fake.requires_grad_(real.requires_grad)
        return fake if real.is_leaf else fake.clone()


def _cpu_instead_of_gpu(argument: object) -> object:
    """Return the CPU if the argument names a GPU, by its name or its number."""
    is_named_gpu = isinstance(argument, (str, torch.device)) and str(argument).startswith("cuda")
    return "cpu" if is_named_gpu or type(argument) is int else argument


def let_cpu_stand_in_for_gpu() -> None:
    """Hide the GPU, and apply its autocast to the CPU, both now and in later `autocast` blocks."""
    torch.cuda.is_available = lambda: False
    gpu_dtype = torch.get_autocast_dtype("cuda")
    if torch.is_autocast_enabled("cuda"):
        torch.set_autocast_enabled("cpu", True)
        torch.set_autocast_dtype("cpu", gpu_dtype)
    original_init = torch.autocast.__init__

    def init_on_cpu(
        self: Any, device_type: str, dtype: Any = None, *rest: Any, **more: Any
    ) -> None:
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or gpu_dtype
        original_init(self, device_type, dtype, *rest, **more)

    torch.autocast.__init__ = init_on_cpu  # type: ignore[method-assign]


def bypass_parallel_wrappers() -> None:
    """Make a data-parallel wrapper that drives one device call its module directly.

    The wrappers insist on weights that are on the GPU, and exchange them with other processes.
    """

    def bypass(wrapper_type: Any) -> None:
        original_forward = wrapper_type.forward

        def forward(self: Any, *inputs: Any, **keywords: Any) -> Any:
            if len(self.device_ids or ()) > 1:
                return original_forward(self, *inputs, **keywords)
            return self.module(*inputs, **keywords)

        wrapper_type.forward = forward

    bypass(nn.DataParallel)
    bypass(nn.parallel.DistributedDataParallel)
