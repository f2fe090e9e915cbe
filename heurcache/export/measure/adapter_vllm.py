"""All that measuring knows of vLLM. `tools/check/adapters.py` checks it against vLLM's wheel."""

from importlib import import_module
from typing import Any

import torch
import vllm
from vllm.model_executor.layers.fused_moe import override_config
from vllm.platforms import current_platform

from heurcache.export.measure.layer import MoeLayer
from heurcache.export.measure.tensors import Batch, RandomTensors, has_channel_scales
from heurcache.export.measure.timer import Config
from heurcache.families.serving.layer import HALF

_moe = import_module("vllm.model_executor.layers.fused_moe.fused_moe")


class Adapter:
    """Runs one layer with vLLM's `fused_experts_impl`."""

    def __init__(self, layer: MoeLayer) -> None:
        self.version: str = vllm.__version__
        self._layer = layer
        self._dtype = None if layer.name.dtype == HALF else layer.name.dtype

    def file_name(self) -> str:
        layer = self._layer
        name: str = _moe.get_config_file_name(
            layer.experts, layer.name.n, self._dtype, layer.block_shape
        )
        return name

    def default_config(self, tokens: int) -> Config:
        layer = self._layer
        sizes = tokens, layer.experts, layer.name.n, layer.hidden, layer.top_k
        return dict(_moe.get_default_config(*sizes, self._dtype, layer.block_shape))

    def load(self) -> RandomTensors:
        layer, device = self._layer, current_platform.device_type
        tensors = RandomTensors(layer, device, current_platform.fp8_dtype())
        self._weights = weights = tensors.weights()
        self._options: dict[str, Any] = {
            "w1_scale": weights.w1_scale,
            "w2_scale": weights.w2_scale,
            "a1_scale": weights.activation_scale,
            "a2_scale": weights.activation_scale,
            "block_shape": layer.block_shape,
            "per_channel_quant": layer.name.dtype.endswith("a8") and has_channel_scales(layer),
        }
        if weights.w1_scale is not None:
            self._options[f"use_{layer.name.dtype}"] = True
        if layer.total_experts > layer.experts:
            expert_map = torch.arange(layer.total_experts, dtype=torch.int32, device=device)
            expert_map[layer.experts :] = -1
            self._options |= {"global_num_experts": layer.total_experts, "expert_map": expert_map}
        return tensors

    def run(self, batch: Batch, config: Config) -> torch.Tensor:
        with override_config(dict(config)):
            output: torch.Tensor = _moe.fused_experts_impl(
                batch.hidden_states,
                self._weights.w1,
                self._weights.w2,
                batch.topk_weights,
                batch.topk_ids,
                **self._options,
            )
        return output
