"""From a Hugging Face `config.json` to the experts that one GPU holds."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from heurcache._runtime.files import StrPath, label, open_text
from heurcache._runtime.text import brief
from heurcache.devices.gpus import Gpu
from heurcache.errors import InvalidInput
from heurcache.families.serving.layer import HALF, MAX_SIZE, SGLANG

MAX_CHARS = 2**24  # Some list every layer that is not quantised.

# Of each, the first that a config has.
_EXPERTS = ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")
_WIDTHS = ("moe_intermediate_size", "ffn_hidden_size", "intermediate_size")
_INNER = ("text_config", "llm_config", "language_config", "thinker_config", "ffn_config")
# The families in which those keys are known to mean what is taken here.
_FAMILIES = (
    *("mixtral", "llama4", "qwen", "deepseek", "kimi", "glm", "nemotron_h", "jamba", "dbrx"),
    *("olmoe", "phimoe", "granitemoe", "gpt_oss", "minimax", "ernie4_5_moe"),
)
_GIVE_SIZES = "Give --experts E --width N as one GPU holds them (the engine's warning names both)"


class Quantisation(NamedTuple):
    dtype: str = HALF
    block: tuple[int, int] = (0, 0)
    per_channel: bool = False


class ModelConfig:
    """What is read from it raises `InvalidInput`, naming the flags to give instead."""

    def __init__(self, path: StrPath) -> None:
        self._label = label(path)
        with open_text(path) as stream:
            text = stream.read(MAX_CHARS + 1)
        try:
            top = json.loads(text) if len(text) <= MAX_CHARS else None
        except (ValueError, RecursionError) as error:
            raise self._fault(f"not JSON: {error}") from None
        if not isinstance(top, dict):
            raise self._fault(
                f"not a model's config: a JSON object of at most {MAX_CHARS} characters"
            )
        self._values: dict[str, Any] = {}
        self._names: list[str] = []
        levels = [top]
        for level in levels:  # It grows, and the innermost values win.
            self._values |= {key: value for key, value in level.items() if value is not None}
            self._names += [
                str(level.get(key) or "").lower() for key in ("model_type", "architectures")
            ]
            levels += [level[key] for key in _INNER if isinstance(level.get(key), dict)]

    def experts(self, engine: str, gpu: Gpu, tp: int, ep: bool) -> tuple[int, int, list[str]]:
        """Return one GPU's count of experts and their width, with notes on how they came about."""
        keys = [next((k for k in some if k in self._values), None) for some in (_EXPERTS, _WIDTHS)]
        if keys[0] is None or keys[1] is None:
            raise self._fault(
                f"no mixture of experts that heurcache knows. {_GIVE_SIZES}, or --gemm N,K for a "
                "dense block-FP8 layer."
            )
        is_known = self._is_of(*_FAMILIES)
        # In other families, a plain intermediate_size is often that of the dense layers.
        if not is_known and keys[1] != _WIDTHS[0] and keys[0] != "num_local_experts":
            raise self._fault(f"its family is not one that heurcache knows. {_GIVE_SIZES}.")
        sizes = [self._size(keys[0]), self._size(keys[1])]
        notes = [f"{self._label}: {keys[0]} is {sizes[0]}, {keys[1]} is {sizes[1]}"]
        if not is_known:
            notes.append(
                "Its family is not a known one: check the name against the engine's warning."
            )
        split = 0 if ep else 1
        if sizes[split] % tp:
            raise self._fault(f"--tp {tp} does not divide {keys[split]}, which is {sizes[split]}")
        sizes[split] //= tp
        experts, width = sizes
        if engine == SGLANG and self._fuses_shared_expert(gpu, ep and tp > 1):
            notes.append(
                "SGLang fuses the shared expert in. If you turn that off, give "
                f"--experts {experts} --width {width}."
            )
            experts += 1
        return experts, width, notes

    def quantisation(self) -> Quantisation:
        stated = self._values.get("quantization_config")
        if stated is None:
            return Quantisation()
        try:
            found = _quantisation(stated)
        except (AttributeError, LookupError, TypeError, ValueError):
            found = None
        if found is None:
            method = stated.get("quant_method") if isinstance(stated, dict) else stated
            raise self._fault(
                f"its quantization_config ({brief(method)}) is not one that heurcache knows the "
                "Triton kernel to run. If it does, give --dtype, and any --block-shape."
            )
        return found

    def _is_of(self, *families: str) -> bool:
        return any(family in name for name in self._names for family in families)

    def _fuses_shared_expert(self, gpu: Gpu, is_expert_parallel: bool) -> bool:
        if gpu.arch in ("sm70", "sm75", "gfx906", "gfx908", "gfx90a"):
            return False
        if (is_expert_parallel and not gpu.is_amd) or self._values.get("n_shared_experts", 1) != 1:
            return False
        if self._is_of("deepseekv3", "deepseek_v3"):
            return self._values.get("n_routed_experts") == 256
        return self._is_of("glm4moe", "glm4_moe")

    def _size(self, key: str) -> int:
        value = self._values[key]
        if isinstance(value, list) and value and value == value[:1] * len(value):
            value = value[0]  # One for each layer.
        if type(value) is not int or not 0 < value <= MAX_SIZE:
            raise self._fault(f"{key} is {brief(value)}, not one size. {_GIVE_SIZES}.")
        return value

    def _fault(self, what: str) -> InvalidInput:
        return InvalidInput(f"{self._label}: {what}")


def _quantisation(stated: Mapping[str, Any]) -> Quantisation | None:
    method = stated.get("quant_method")
    if method in ("fp8", "blockwise_int8", "w8a8_int8") or stated.get("quant_algo") == "FP8":
        dtype = "int8_w8a8" if "int8" in str(method) else "fp8_w8a8"
        return Quantisation(dtype, _pair(stated.get("weight_block_size")), method == "w8a8_int8")
    if method in ("awq", "gptq", "moe_wna16"):
        return Quantisation({4: "int4_w4a16", 8: "int8_w8a16"}[stated["bits"]])
    if method != "compressed-tensors":
        return None
    [found] = set(map(_compressed, stated["config_groups"].values()))
    return found


def _compressed(group: Mapping[str, Any]) -> Quantisation:
    weights, inputs = group["weights"], group.get("input_activations")
    kind = weights["type"], weights["num_bits"], inputs["num_bits"] if inputs else 16
    dtype = {
        ("float", 8, 8): "fp8_w8a8",
        ("int", 8, 8): "int8_w8a8",
        ("int", 8, 16): "int8_w8a16",
        ("int", 4, 16): "int4_w4a16",
    }[kind]
    per_channel = bool(inputs) and weights.get("strategy") == "channel"
    return Quantisation(dtype, _pair(weights.get("block_structure")), per_channel)


def _pair(block: Any) -> tuple[int, int]:
    block_n, block_k = block or (0, 0)
    return int(block_n), int(block_k)
