"""Reading a Hugging Face `config.json`: the experts that one GPU holds, and their quantisation."""

import json
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from heurcache._runtime.files import StrPath, label, open_text
from heurcache._runtime.text import brief
from heurcache.devices.gpus import Gpu
from heurcache.errors import InvalidInput
from heurcache.families.serving.layer import HALF, MAX_SIZE, SGLANG

MAX_CHARS = 2**24  # Some configs list every layer that is not quantised.

# The keys for the number of experts, and for their width. The first that a config has is used.
_EXPERTS_KEYS = ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")
_WIDTH_KEYS = ("moe_intermediate_size", "ffn_hidden_size", "intermediate_size")
_NESTED_CONFIG_KEYS = (
    *("text_config", "llm_config", "language_config", "thinker_config", "ffn_config"),
)
# The families of models in which those keys are known to mean what is assumed here.
_KNOWN_FAMILIES = (
    *("mixtral", "llama4", "qwen", "deepseek", "kimi", "glm", "nemotron_h", "jamba", "dbrx"),
    *("olmoe", "phimoe", "granitemoe", "gpt_oss", "minimax", "ernie4_5_moe"),
)
_ARCHS_WITHOUT_SHARED_EXPERT_FUSION = ("sm70", "sm75", "gfx906", "gfx908", "gfx90a")
_DEEPSEEK_V3_EXPERTS = 256
# By the type of the weights, their bits, and the bits of the activations.
_COMPRESSED_TENSORS_DTYPES = {
    ("float", 8, 8): "fp8_w8a8",
    ("int", 8, 8): "int8_w8a8",
    ("int", 8, 16): "int8_w8a16",
    ("int", 4, 16): "int4_w4a16",
}
_WEIGHT_ONLY_DTYPES = {4: "int4_w4a16", 8: "int8_w8a16"}
_GIVE_SIZES = "Give --experts E --width N as one GPU holds them (the engine's warning names both)"


class Quantisation(NamedTuple):
    """How a layer's weights are stored. The weights in a `block` of n by k share a scale."""

    dtype: str = HALF
    block: tuple[int, int] = (0, 0)
    per_channel: bool = False


class Experts(NamedTuple):
    """The experts on one GPU. `notes` tell the user how the two sizes came about."""

    number: int
    width: int
    notes: list[str]


class ModelConfig:
    """A model's `config.json`. Any failure raises `InvalidInput`, naming flags to give instead."""

    def __init__(self, path: StrPath) -> None:
        self._label = label(path)
        with open_text(path) as stream:
            text = stream.read(MAX_CHARS + 1)
        try:
            document = json.loads(text) if len(text) <= MAX_CHARS else None
        except (ValueError, RecursionError) as error:
            raise self._error(f"not JSON: {error}") from None
        if not isinstance(document, dict):
            raise self._error(
                f"not a model's config: a JSON object of at most {MAX_CHARS} characters"
            )
        # Nested configs are flattened, and the innermost value of a key wins.
        self._values: dict[str, Any] = {}
        self._type_names: list[str] = []
        pending = deque([document])
        while pending:
            config = pending.popleft()
            self._values |= {key: value for key, value in config.items() if value is not None}
            for key in ("model_type", "architectures"):
                self._type_names.append(str(config.get(key) or "").lower())
            pending += [config[k] for k in _NESTED_CONFIG_KEYS if isinstance(config.get(k), dict)]

    def experts(self, engine: str, gpu: Gpu, tp: int, ep: bool) -> Experts:
        """Return the share of one of `tp` GPUs. They split the experts if `ep`, else the width."""
        experts_key, width_key = self._first_key(_EXPERTS_KEYS), self._first_key(_WIDTH_KEYS)
        if experts_key is None or width_key is None:
            raise self._error(
                f"no mixture of experts that heurcache knows. {_GIVE_SIZES}, or --gemm N,K for a "
                "dense block-FP8 layer."
            )
        is_known = self._is_of_family(*_KNOWN_FAMILIES)
        # In other families, a plain intermediate_size is often that of the dense layers.
        keys_are_clear = width_key == "moe_intermediate_size" or experts_key == "num_local_experts"
        if not is_known and not keys_are_clear:
            raise self._error(f"its family is not one that heurcache knows. {_GIVE_SIZES}.")
        number, width = self._size(experts_key), self._size(width_key)
        notes = [f"{self._label}: {experts_key} is {number}, {width_key} is {width}"]
        if not is_known:
            notes.append(
                "Its family is not a known one: check the name against the engine's warning."
            )

        if ep:
            number = self._divided(experts_key, number, tp)
        else:
            width = self._divided(width_key, width, tp)
        if engine == SGLANG and self._sglang_fuses_shared_expert(gpu, ep and tp > 1):
            notes.append(
                "SGLang fuses the shared expert in. If you turn that off, give "
                f"--experts {number} --width {width}."
            )
            number += 1
        return Experts(number, width, notes)

    def quantisation(self) -> Quantisation:
        """Return how the experts' weights are stored."""
        stated = self._values.get("quantization_config")
        if stated is None:
            return Quantisation()
        try:
            quantisation = _read_quantisation(stated)
        except (AttributeError, LookupError, TypeError, ValueError):
            quantisation = None
        if quantisation is None:
            method = stated.get("quant_method") if isinstance(stated, dict) else stated
            raise self._error(
                f"its quantization_config ({brief(method)}) is not one that heurcache knows the "
                "Triton kernel to run. If it does, give --dtype, and any --block-shape."
            )
        return quantisation

    def _first_key(self, keys: Sequence[str]) -> str | None:
        return next((key for key in keys if key in self._values), None)

    def _is_of_family(self, *families: str) -> bool:
        return any(family in name for name in self._type_names for family in families)

    def _sglang_fuses_shared_expert(self, gpu: Gpu, is_expert_parallel: bool) -> bool:
        """Say whether SGLang, by default, runs the shared expert as one more routed expert."""
        if gpu.arch in _ARCHS_WITHOUT_SHARED_EXPERT_FUSION:
            return False
        if (is_expert_parallel and not gpu.is_amd) or self._values.get("n_shared_experts", 1) != 1:
            return False
        if self._is_of_family("deepseekv3", "deepseek_v3"):
            return self._values.get("n_routed_experts") == _DEEPSEEK_V3_EXPERTS
        return self._is_of_family("glm4moe", "glm4_moe")

    def _size(self, key: str) -> int:
        value = self._values[key]
        # A list has a size for each layer, and will do if they are all the same.
        if isinstance(value, list) and value and all(size == value[0] for size in value):
            value = value[0]
        if type(value) is not int or not 0 < value <= MAX_SIZE:
            raise self._error(f"{key} is {brief(value)}, not one size. {_GIVE_SIZES}.")
        return value

    def _divided(self, key: str, size: int, tp: int) -> int:
        if size % tp:
            raise self._error(f"--tp {tp} does not divide {key}, which is {size}")
        return size // tp

    def _error(self, message: str) -> InvalidInput:
        return InvalidInput(f"{self._label}: {message}")


def _read_quantisation(stated: Mapping[str, Any]) -> Quantisation | None:
    """Read a `quantization_config`. One that is malformed raises any of the built-in errors."""
    method = stated.get("quant_method")
    if method in ("fp8", "blockwise_int8", "w8a8_int8") or stated.get("quant_algo") == "FP8":
        dtype = "int8_w8a8" if "int8" in str(method) else "fp8_w8a8"
        block = _block_shape(stated.get("weight_block_size"))
        return Quantisation(dtype, block, per_channel=method == "w8a8_int8")
    if method in ("awq", "gptq", "moe_wna16"):
        return Quantisation(_WEIGHT_ONLY_DTYPES[stated["bits"]])
    if method == "compressed-tensors":
        found = {_read_config_group(group) for group in stated["config_groups"].values()}
        return found.pop() if len(found) == 1 else None
    return None


def _read_config_group(group: Mapping[str, Any]) -> Quantisation:
    weights, activations = group["weights"], group.get("input_activations")
    activation_bits = activations["num_bits"] if activations else 16
    dtype = _COMPRESSED_TENSORS_DTYPES[weights["type"], weights["num_bits"], activation_bits]
    per_channel = bool(activations) and weights.get("strategy") == "channel"
    return Quantisation(dtype, _block_shape(weights.get("block_structure")), per_channel)


def _block_shape(stated: Any) -> tuple[int, int]:
    block_n, block_k = stated or (0, 0)
    return int(block_n), int(block_k)
