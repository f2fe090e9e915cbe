"""What vLLM and SGLang need, besides Triton's interpreter, to run a MoE layer with no GPU.

The engines' Python code and Triton kernels run as they are. Only their compiled CUDA helpers, which
sort tokens, quantise and add up, are replaced here by PyTorch.
"""

import importlib
import sys
import time
from collections.abc import Callable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from typing import Any
from unittest.mock import MagicMock, patch

import torch
from torch import Tensor

DEVICE_NAME = "NVIDIA H100 80GB HBM3"
_FP8 = torch.float8_e4m3fn


def pretend_to_have_a_gpu() -> None:
    """Answer what heurcache asks PyTorch and Triton about the GPU. Import the engine first."""
    _replace("torch.cuda.is_available", lambda: True)
    _replace("torch.cuda.get_device_name", lambda *_: DEVICE_NAME)
    _replace("torch.cuda.synchronize", lambda *_: None)
    # Triton's interpreter has no bfloat16 arithmetic.
    _replace("torch.cuda.is_bf16_supported", lambda **_: False)
    _replace("triton.testing.do_bench_cudagraph", _wall_time_ms)


def prepare_vllm() -> Any:
    """Import vLLM, and return the module that holds its MoE kernels."""
    module = importlib.import_module("vllm.model_executor.layers.fused_moe.fused_moe")
    platform = module.current_platform
    platform.device_type = "cpu"
    platform.get_device_name = lambda *_: DEVICE_NAME
    _replace("vllm._custom_ops.moe_align_block_size", _align_for_vllm)
    _replace("vllm._custom_ops.moe_sum", lambda parts, out: torch.sum(parts, dim=1, out=out))
    _replace("vllm._custom_ops.scaled_fp8_quant", _quantise_fp8)
    _replace(f"{module.__name__}.apply_moe_activation", _silu_and_mul)
    return module


def prepare_sglang() -> Any:
    """Import SGLang, and return the module that holds its MoE kernels."""
    if find_spec("torchvision") is None:
        importlib.import_module("transformers.utils").is_torchvision_available()
        sys.meta_path.append(_EmptyTorchvision())
    _replace("sglang.srt.utils.get_device", lambda: "cpu")
    package = "sglang.srt.layers.moe.moe_runner.triton_utils"
    # Without CUDA, SGLang would borrow vLLM's helpers if that happened to be installed.
    _replace(f"{package}.fused_moe._has_vllm_ops", False)
    _replace(f"{package}.fused_moe.moe_align_block_size", _align)
    _replace(f"{package}.fused_moe_triton_config.get_device_name", lambda: DEVICE_NAME)
    kernels = "sglang.kernels.ops.moe.fused_moe_triton_kernels"
    _replace(f"{kernels}.scaled_fp8_quant", _quantise_fp8)
    _replace(f"{kernels}.per_token_quant_int8", _quantise_int8)
    return importlib.import_module(kernels)


def _replace(name: str, value: object) -> None:
    patch(name, value).start()


def _wall_time_ms(function: Callable[[], None], **_: object) -> float:
    start = time.perf_counter()
    function()
    return 1000 * (time.perf_counter() - start)


def _align(topk_ids: Tensor, block_size: int, _: int) -> tuple[Tensor, Tensor, Tensor]:
    """Group the picks by expert, and pad each group to whole blocks with an index past the end."""
    picks = topk_ids.flatten()
    sorted_ids: list[int] = []
    expert_ids: list[int] = []
    for expert in sorted(set(picks.tolist())):
        indexes = (picks == expert).nonzero().flatten().tolist()
        indexes += [len(picks)] * (-len(indexes) % block_size)
        sorted_ids += indexes
        expert_ids += [expert] * (len(indexes) // block_size)
    return _int32(sorted_ids), _int32(expert_ids), _int32([len(sorted_ids)])


def _int32(values: list[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def _align_for_vllm(
    topk_ids: Tensor,
    expert_count: int,
    block_size: int,
    sorted_ids: Tensor,
    expert_ids: Tensor,
    padded_count: Tensor,
    expert_map: Tensor | None,
    *_: object,
) -> None:
    """Do as `_align`, into the given buffers. Picks of other GPUs' experts are left out."""
    local_ids = topk_ids if expert_map is None else expert_map[topk_ids]
    indexes, experts, _count = _align(local_ids, block_size, expert_count)
    indexes = indexes.view(-1, block_size)[experts >= 0].flatten()
    experts = experts[experts >= 0]
    sorted_ids.fill_(topk_ids.numel())[: len(indexes)] = indexes
    expert_ids.fill_(-1)[: len(experts)] = experts
    padded_count.fill_(len(indexes))


def _silu_and_mul(_: object, out: Tensor, gate_and_up: Tensor) -> None:
    gate, up = gate_and_up.chunk(2, dim=-1)
    out.copy_(torch.nn.functional.silu(gate) * up)


def _quantise_fp8(
    values: Tensor, scale: Tensor | None, use_per_token_if_dynamic: bool
) -> tuple[Tensor, Tensor]:
    limit = torch.finfo(_FP8).max
    if scale is None:
        sizes = values.float().abs()
        scale = (sizes.amax(-1, keepdim=True) if use_per_token_if_dynamic else sizes.max()) / limit
    return (values / scale).clamp(-limit, limit).to(_FP8), scale


def _quantise_int8(values: Tensor) -> tuple[Tensor, Tensor]:
    scale = values.float().abs().amax(-1, keepdim=True) / torch.iinfo(torch.int8).max
    return (values / scale).round().to(torch.int8), scale


class _EmptyTorchvision(MetaPathFinder, Loader):
    """SGLang imports torchvision for its vision models, which a MoE layer does not need."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        is_torchvision = name.partition(".")[0] == "torchvision"
        return ModuleSpec(name, self, is_package=True) if is_torchvision else None

    def create_module(self, spec: ModuleSpec) -> Any:
        return MagicMock(__path__=[], __spec__=spec)

    def exec_module(self, module: object) -> None:
        pass
