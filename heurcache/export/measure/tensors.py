"""Random weights and batches for a layer, laid out as both engines expect them."""

import math
from typing import NamedTuple

import torch

from heurcache.export.measure.layer import INT4, INT4_WEIGHTS_PER_BYTE, MoeLayer

# Quantised weights are drawn evenly from minus this to plus this. Every 8-bit type holds that.
_MAX_8_BIT_WEIGHT = 100
_MAX_INT4_WEIGHT = 8
# The scales differ by this much from their mean, so that a kernel that reads the wrong scale gives
# a clearly wrong result.
_SCALE_SPREAD = 0.5
# With one scale for a whole tensor, activations get this fixed one. They are rarely above 10.
_ACTIVATION_SCALE = 0.05


class Weights(NamedTuple):
    """`w1` is each expert's gate and up projections, and `w2` is its down projection."""

    w1: torch.Tensor
    w2: torch.Tensor
    w1_scale: torch.Tensor | None
    w2_scale: torch.Tensor | None
    # It is `None` where the engine works out the activations' scales, or needs none.
    activation_scale: torch.Tensor | None


class Batch(NamedTuple):
    """Tokens, and the experts that a router chose for each of them, out of all GPUs' experts."""

    hidden_states: torch.Tensor
    topk_weights: torch.Tensor
    topk_ids: torch.Tensor


def has_channel_scales(layer: MoeLayer) -> bool:
    """Say whether each row of weights has one scale. Only FP8 can have one for a whole expert."""
    is_int8 = layer.name.dtype.startswith("int8")
    return layer.block_shape is None and (layer.name.per_channel or is_int8)


class RandomTensors:
    """Makes the tensors of one layer on one device."""

    def __init__(self, layer: MoeLayer, device: str, fp8_dtype: torch.dtype) -> None:
        self._layer = layer
        self._device = device
        self._fp8_dtype = fp8_dtype
        self._generator = torch.Generator(device)
        if layer.name.dtype == "float32":
            self._float_dtype = torch.float32
        elif torch.cuda.is_bf16_supported(including_emulation=False):
            self._float_dtype = torch.bfloat16
        else:
            self._float_dtype = torch.float16

    def weights(self) -> Weights:
        """Return weights under which the activations stay near 1 through both GEMMs."""
        layer = self._layer
        self._generator.manual_seed(0)
        w1, w1_scale = self._projection(2 * layer.width, layer.hidden)
        w2, w2_scale = self._projection(layer.hidden, layer.width)
        activation_scale = None
        if layer.name.dtype == "fp8_w8a8" and not (layer.block_shape or layer.name.per_channel):
            activation_scale = torch.full((1,), _ACTIVATION_SCALE, device=self._device)
        return Weights(w1, w2, w1_scale, w2_scale, activation_scale)

    def batches(self, tokens: int, count: int) -> list[Batch]:
        """Return the same tokens with `count` routings. Equal calls give equal batches."""
        layer = self._layer
        self._generator.manual_seed(tokens)
        hidden_states = self._uniform((tokens, layer.hidden), math.sqrt(3)).to(self._float_dtype)
        batches = []
        for index in range(count):
            logits = self._uniform((tokens, layer.total_experts), 1)
            if index == 0:
                logits[0, 0] = 1  # This GPU gets at least one token, so there is output to check.
            top_logits, ids = logits.topk(layer.top_k)
            batches.append(Batch(hidden_states, top_logits.softmax(dim=-1), ids.to(torch.int32)))
        return batches

    def _projection(self, rows: int, depth: int) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Return every expert's matrix of one projection, and its scales if it is quantised."""
        layer, dtype = self._layer, self._layer.name.dtype
        max_value = math.sqrt(3 / depth)  # A row of such values has a length of about 1.
        if dtype == INT4:
            shape = (layer.experts, rows, depth // INT4_WEIGHTS_PER_BYTE)
            packed = torch.empty(shape, dtype=torch.uint8, device=self._device)
            scales = self._scales(rows, depth, max_value / _MAX_INT4_WEIGHT)
            return packed.random_(generator=self._generator), scales.to(self._float_dtype)
        if dtype.startswith(("fp8", "int8")):
            stored_dtype = self._fp8_dtype if dtype.startswith("fp8") else torch.int8
            matrices = self._matrices(rows, depth, _MAX_8_BIT_WEIGHT, stored_dtype)
            return matrices, self._scales(rows, depth, max_value / _MAX_8_BIT_WEIGHT)
        return self._matrices(rows, depth, max_value, self._float_dtype), None

    def _matrices(
        self, rows: int, depth: int, max_value: float, dtype: torch.dtype
    ) -> torch.Tensor:
        matrices = torch.empty((self._layer.experts, rows, depth), dtype=dtype, device=self._device)
        for matrix in matrices:  # All experts at once, in float32, might not fit in memory.
            matrix.copy_(self._uniform((rows, depth), max_value))
        return matrices

    def _scales(self, rows: int, depth: int, mean: float) -> torch.Tensor:
        layer = self._layer
        shape: tuple[int, ...] = (layer.experts,)
        if layer.block_shape is not None:
            block_rows, block_depth = layer.block_shape
            shape += (math.ceil(rows / (block_rows or 1)), math.ceil(depth / block_depth))
        elif has_channel_scales(layer):
            shape += (rows,)
        return mean * (1 + self._uniform(shape, _SCALE_SPREAD))

    def _uniform(self, shape: tuple[int, ...], max_value: float) -> torch.Tensor:
        values = torch.empty(shape, device=self._device)
        return values.uniform_(-max_value, max_value, generator=self._generator)
