"""Runs a torch module on fake tensors, and counts the convolutions that it asks for.

Such a run leaves fake tensors in caches, optimisers and anywhere else that the module stores a
tensor. It must therefore happen in a throwaway process, which `module.py` provides.
"""

import gc
import traceback
from collections.abc import Callable, Mapping, Sequence
from types import FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch._subclasses import fake_tensor
from torch.utils._python_dispatch import TorchDispatchMode

from heurcache._runtime.confinement import SideEffect, forbid_side_effects
from heurcache.families.conv.problem import ConvProblem
from heurcache.workload.calls import Call, Tally, is_channels_last
from heurcache.workload.fake_tensors import (
    CannotFake,
    FakeTensors,
    bypass_parallel_wrappers,
    let_cpu_stand_in_for_gpu,
)

_FORWARD = "aten::convolution"
_BACKWARD = "aten::convolution_backward"
# `torch.jit.trace` records this operator. Its first arguments are those of `_FORWARD`.
_TRACED_FORWARD = "aten::_convolution"
_FORWARD_ARGUMENTS = 9
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
_NO_GRADIENT = "does not require grad"  # From autograd's error for a loss without a graph.
_NOT_THE_PARENT = "can only test a child process"  # From an error of `multiprocessing`.

# The search for a result's tensors follows this many references, and does not enter these types.
_MAX_SEARCH_DEPTH = 8
_NOT_SEARCHED = (nn.Module, type, ModuleType, FunctionType, FrameType, GeneratorType)

RUN_IT_INSTEAD = (
    "run the program with `heurcache run --rehearse -- COMMAND`, which needs no GPU and sees the "
    "convolutions of real data. Or run it under torch.profiler.profile(record_shapes=True), and "
    "give Workload.read the file that export_chrome_trace writes"
)


class ModuleCall(NamedTuple):
    """The call to trace, and the name that messages use for it."""

    name: str
    module: Callable[..., Any]
    inputs: Sequence[Any]
    keywords: Mapping[str, Any]
    training: bool


class Traced(NamedTuple):
    """The number of calls of each problem, and notes on what was skipped or assumed."""

    counts: Mapping[ConvProblem, int]
    notes: list[str]


class Untraceable(NamedTuple):
    """Why a call could not be traced. It is plain text, so that it can leave the process."""

    message: str
    traceback: str = ""


def run_on_fakes(call: ModuleCall) -> Traced | Untraceable:
    """Trace the call. Afterwards, this process is of no use for anything else."""
    _prepare_process()
    try:
        return _count_convolutions(call)
    except (Exception, SystemExit) as error:
        return Untraceable(_explain(call, error), traceback.format_exc())


def _prepare_process() -> None:
    torch.set_num_threads(1)  # A forked child would wait for ever for its parent's OpenMP threads.
    torch.clear_autocast_cache()  # It holds real tensors.
    torch.compiler.set_stance("force_eager")
    let_cpu_stand_in_for_gpu()
    bypass_parallel_wrappers()
    forbid_side_effects()
    # `torch.save` opens its file in C++, where `forbid_side_effects` cannot see it.
    torch._C.PyTorchFileWriter = _refuse_to_save  # type: ignore[misc,assignment]  # noqa: SLF001


def _refuse_to_save(destination: object, *_: object) -> NoReturn:
    raise SideEffect(f"write to {destination}")


def _count_convolutions(call: ModuleCall) -> Traced:
    fakes, counter, notes = FakeTensors(), _ConvolutionCounter(), []
    nn.modules.module.register_module_forward_pre_hook(fakes.convert_module)
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(call.training),
        torch.jit.optimized_execution(False),  # type: ignore[attr-defined]
        fakes.fake_mode,
        counter,
        fakes,
    ):
        # A method such as `vae.decode` is called without the hooks of its module.
        if isinstance(owner := getattr(call.module, "__self__", None), nn.Module):
            fakes.convert_module(owner)
        result = call.module(*fakes.replace_in(call.inputs), **fakes.replace_in(call.keywords))
        if call.training:
            outputs = [tensor for tensor in _tensors_in(result) if tensor.requires_grad]
            # A training step has run the backward pass itself, and may still return its loss.
            if outputs and not fakes.ran_backward:
                torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])
            elif not (fakes.ran_backward or counter.saw_backward):
                notes.append(f"{call.name}: no output needs a gradient, so nothing runs backward")
    counts, remarks = counter.tally.result(call.name)
    if not counts:
        notes.append(f"{call.name} runs no convolution that MIOpen would get")
    return Traced(counts, notes + remarks)


def _explain(call: ModuleCall, error: BaseException) -> str:
    name = call.name
    if isinstance(error, CannotFake):
        return f"{name} {error}"
    if not call.training and _NO_GRADIENT in str(error):
        return f"{name} runs a backward pass. Trace it with training=True."
    if _NOT_THE_PARENT in str(error):
        return f"{name} uses another process, such as a DataLoader's. Pass the batch as an input."
    if isinstance(error, SideEffect):
        return (
            f"{name} cannot be traced: it tries to {error}, and tracing must change nothing. "
            f"Trace only the part that computes, or {RUN_IT_INSTEAD}."
        )
    if isinstance(error, _NEEDS_VALUES):
        return (
            f"{name} cannot be traced: what it runs depends on a tensor's values, at {error}. "
            f"Instead, {RUN_IT_INSTEAD}."
        )
    first_line = str(error).strip().partition("\n")[0]
    return (
        f"{name} cannot be traced without data: {type(error).__name__}: {first_line}. "
        f"Check that it takes these inputs; if it does, {RUN_IT_INSTEAD}."
    )


class _ConvolutionCounter(TorchDispatchMode):
    """Sees each operator after autograd and autocast have handled it, as a GPU's backend would."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tally = Tally()
        self.saw_backward = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.name().startswith(_TRACED_FORWARD):  # Torch 2.6 cannot run it on fakes.
            func, args = torch.ops.aten.convolution.default, args[:_FORWARD_ARGUMENTS]
        result = func(*args, **(kwargs or {}))
        name = func.name()
        if name == _FORWARD:
            return self._count_forward(args, result)
        if name == _BACKWARD:
            _output_gradient, x, weight, _bias_sizes, *geometry, wanted_gradients = args
            self.tally.add(_describe_call(x, weight, geometry), gradients=wanted_gradients)
            self.saw_backward = True
        elif "conv" in name.replace("convert", ""):
            self.tally.remark(f"of {name} passed over")
        return result

    def _count_forward(self, args: Sequence[Any], result: Tensor) -> Tensor:
        """Count the call, and return its result in the layout that a GPU would give it.

        The CPU's kernels have other rules for that layout, and the next layer inherits it.
        """
        x, weight, _bias, *geometry = args
        if x.dtype != weight.dtype:
            raise TypeError(f"a convolution has {x.dtype} input and {weight.dtype} weights")
        call = _describe_call(x, weight, geometry)
        self.tally.add(call)
        layout = _CHANNELS_LAST[x.dim()] if any(call.channels_last) else torch.contiguous_format
        return torch.empty_like(result, memory_format=layout)


def _describe_call(x: Tensor, weight: Tensor, geometry: Sequence[Any]) -> Call:
    channels_last = [is_channels_last(tensor.shape, tensor.stride()) for tensor in (x, weight)]
    dtype = str(x.dtype).removeprefix("torch.")
    return Call(tuple(x.shape), tuple(weight.shape), dtype, channels_last, *geometry)


def _tensors_in(result: object) -> list[Tensor]:
    """Find the tensors in containers and in result objects, such as a VAE's distribution."""
    tensors = []
    seen: set[int] = set()
    level = [result]
    for _ in range(_MAX_SEARCH_DEPTH + 1):
        next_level = []
        for value in level:
            if id(value) in seen:
                continue
            seen.add(id(value))
            # Unlike `isinstance`, `issubclass` runs no code of a proxy or a lazy import.
            if issubclass(type(value), Tensor):
                tensors.append(value)
            elif not issubclass(type(value), _NOT_SEARCHED):
                next_level += gc.get_referents(value)
        level = next_level
    return tensors  # type: ignore[return-value]
