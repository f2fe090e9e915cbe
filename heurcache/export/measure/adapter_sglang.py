"""All that measuring knows of SGLang. `tools/check/adapters.py` checks it against its wheel."""

from typing import Any

import sglang
import torch
from sglang.kernels.ops.quantization.fp8_kernel import fp8_dtype
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe, override_config
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe_triton_config as lookup
from sglang.srt.runtime_context import get_context
from sglang.srt.utils import get_device

from heurcache.export.measure.layer import MoeLayer
from heurcache.export.measure.tensors import Batch, RandomTensors, has_channel_scales
from heurcache.export.measure.timer import Config
from heurcache.families.serving.layer import HALF


class Adapter:
    """Runs one layer with SGLang's `fused_experts_impl`."""

    def __init__(self, layer: MoeLayer) -> None:
        # The kernel's callers read the server's settings, so the default ones are published.
        get_context().override_server_args().install()
        self.version: str = sglang.__version__
        self._layer = layer
        self._dtype = None if layer.name.dtype == HALF else layer.name.dtype

    def file_name(self) -> str:
        layer = self._layer
        name: str = lookup.get_config_file_name(
            layer.experts, layer.name.n, self._dtype, layer.block_shape, layer.name.per_channel
        )
        return name

    def default_config(self, tokens: int) -> Config:
        layer = self._layer
        sizes = tokens, layer.experts, layer.name.n, layer.hidden, layer.top_k
        return dict(lookup.get_default_config(*sizes, self._dtype, False, layer.block_shape))

    def load(self) -> RandomTensors:
        layer, name = self._layer, self._layer.name
        tensors = RandomTensors(layer, get_device(), fp8_dtype)
        self._weights = weights = tensors.weights()
        self._options: dict[str, Any] = {
            "w1_scale": weights.w1_scale,
            "w2_scale": weights.w2_scale,
            "a1_scale": weights.activation_scale,
            "a2_scale": weights.activation_scale,
            "block_shape": layer.block_shape,
            "per_channel_quant": name.dtype.endswith("a8") and has_channel_scales(layer),
            "filter_expert": layer.total_experts > layer.experts,
        }
        if weights.w1_scale is not None:
            self._options[f"use_{name.dtype}"] = True
        # If SGLang ships a file for the second GEMM, a server uses that beside the measured file.
        self._down_rows = lookup.get_moe_configs(
            *(layer.experts, name.n, self._dtype, name.block_n, name.block_k, name.per_channel),
            down_moe=True,
            reuse_up_config=False,
        )
        return tensors

    def run(self, batch: Batch, config: Config) -> torch.Tensor:
        ids, down_config = batch.topk_ids, config
        if self._options["filter_expert"]:
            ids = torch.where(ids < self._layer.experts, ids, -1)
        if self._down_rows:
            nearest = min(self._down_rows, key=lambda tokens: abs(tokens - len(ids)))
            down_config = self._down_rows[nearest] | {"BLOCK_SIZE_M": config["BLOCK_SIZE_M"]}
        # It works in place on a copy, because its other mode needs a distributed process group.
        with override_config(dict(config), dict(down_config)):
            output: torch.Tensor = fused_moe.fused_experts_impl(
                batch.hidden_states.clone(),
                self._weights.w1,
                self._weights.w2,
                batch.topk_weights,
                ids,
                inplace=True,
                **self._options,
            )
        return output
