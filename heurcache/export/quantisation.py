"""Reading how a checkpoint's weights are quantised, in each of the ways that exporters state it."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput
from heurcache.families.serving.layer import HALF, MAX_SIZE

FP8 = "fp8_w8a8"
INT8 = "int8_w8a8"
INT4 = "int4_w4a16"
COMPRESSED_TENSORS = "compressed-tensors"

# By the type of the weights, their bits, and the bits of the activations.
_COMPRESSED_TENSORS_DTYPES = {
    ("float", 8, 8): FP8,
    ("int", 8, 8): INT8,
    ("int", 8, 16): "int8_w8a16",
    ("int", 4, 16): INT4,
}
_WEIGHT_ONLY_METHODS = ("awq", "awq_marlin", "gptq", "gptq_marlin", "moe_wna16", "auto-round")
_WEIGHT_ONLY_DTYPES = {4: INT4, 8: "int8_w8a16"}
_EXPERT_DTYPE_KEYS = ("expert_dtype", "store_dtype", "routed_experts_quant_method")
_SKIPPED_MODULES_KEYS = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules")
_LAYER_NUMBER = re.compile(r"layers\\?\.([0-9]+)")
_ROUTED_EXPERTS = re.compile(r"(?<![a-z_])experts(?![a-z_])")
_SHARED_EXPERTS = re.compile(r"shared_experts?(?![a-z_])")


class Quantisation(NamedTuple):
    """How a layer's weights are stored. The weights in a `block` of n by k share a scale.

    `method` is the checkpoint's `quant_method`, or empty if no checkpoint was read.
    """

    dtype: str = HALF
    block: tuple[int, int] = (0, 0)
    per_channel: bool = False
    method: str = ""
    # Whether some layer keeps its shared expert unquantised beside quantised routed experts.
    skips_shared_experts: bool = False


class NotForTriton(InvalidInput):
    """The weights have a format for which neither engine reads a tuned file."""


def read_quantisation(stated: Any, *, of_experts: bool) -> Quantisation:
    """Return the format of the routed experts, or else that of the other linear layers.

    `stated` is a `quantization_config`, or the content of `hf_quant_config.json`.
    """
    try:
        settings = stated.get("quantization", stated)
        if not of_experts:
            return _read_method(settings, of_experts=False)
        for key in _EXPERT_DTYPE_KEYS:
            check_expert_dtype(key, settings.get(key))
        routed, shared = (_skipped_layers(settings, m) for m in (_ROUTED_EXPERTS, _SHARED_EXPERTS))
        if None in routed:
            return Quantisation()
        quantisation = _read_method(settings, of_experts=True)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        if isinstance(error, InvalidInput):
            raise
        raise InvalidInput(f"its quantisation cannot be read from {brief(stated)}") from None
    return quantisation._replace(skips_shared_experts=bool(shared - routed))


def check_expert_dtype(key: str, value: object) -> None:
    """Raise `NotForTriton` if a key gives the experts 4-bit floats, whatever other layers use."""
    if "fp4" in str(value).lower():
        raise _not_for_triton(f"{key} is {brief(value)}")


def _read_method(settings: Mapping[str, Any], of_experts: bool) -> Quantisation:
    method = str(settings.get("quant_method") or "").lower().replace("d_tensors", "d-tensors")
    if "quant_algo" in settings:
        return _read_modelopt(settings, of_experts)
    if method in ("fp8", "blockwise_int8"):
        block = _block_shape(settings.get("weight_block_size"))
        return Quantisation(FP8 if method == "fp8" else INT8, block, method=method)
    if method in ("w8a8_fp8", "w8a8_int8"):
        return Quantisation(FP8 if method == "w8a8_fp8" else INT8, per_channel=True, method=method)
    if method in _WEIGHT_ONLY_METHODS:
        bits = settings.get("bits", settings.get("w_bit"))
        if bits not in _WEIGHT_ONLY_DTYPES or "fp" in str(settings.get("data_type")):
            raise _not_for_triton(f"{method} has {brief(bits)} bits of {settings.get('data_type')}")
        return Quantisation(_WEIGHT_ONLY_DTYPES[bits], method=method)
    if method == "quark":
        return _read_quark(settings["global_quant_config"])
    if method == COMPRESSED_TENSORS or (not method and "config_groups" in settings):
        return _read_compressed_tensors(settings, of_experts)
    raise _not_for_triton(f"quant_method is {brief(method)}")


def _read_modelopt(settings: Mapping[str, Any], of_experts: bool) -> Quantisation:
    algorithms = {settings["quant_algo"]}
    if algorithms == {"MIXED_PRECISION"}:
        algorithms = {
            layer["quant_algo"]
            for name, layer in settings["quantized_layers"].items()
            if bool(_ROUTED_EXPERTS.search(name)) == of_experts
        }
    if algorithms <= {None}:  # Only other layers, or only the KV cache, are quantised.
        return Quantisation()
    names = sorted({str(algorithm).upper() for algorithm in algorithms})
    if names != ["FP8"]:
        raise _not_for_triton(f"quant_algo is {brief(', '.join(names).lower())}")
    return Quantisation(FP8, method="modelopt")


def _read_quark(scheme: Mapping[str, Any]) -> Quantisation:
    weights, activations = scheme["weight"], scheme.get("input_tensors")
    if weights["dtype"] != "fp8_e4m3" or not activations:
        raise _not_for_triton(f"Quark's weights are {brief(weights['dtype'])}")
    block = _block_shape(weights["block_size"] if weights["qscheme"] == "per_block" else None)
    return Quantisation(FP8, block, weights["qscheme"] == "per_channel", "quark")


def _read_compressed_tensors(settings: Mapping[str, Any], of_experts: bool) -> Quantisation:
    groups = list((settings.get("config_groups") or {}).values())
    for_experts = [g for g in groups if _ROUTED_EXPERTS.search(str(g.get("targets")))]
    others = [group for group in groups if group not in for_experts]
    for_all = [group for group in others if "Linear" in group.get("targets", ["Linear"])]
    chosen = (for_experts if of_experts else []) or for_all or others
    found = {_read_config_group(group) for group in chosen}
    if len(found) > 1:
        raise InvalidInput("its config_groups have several formats. Give --dtype for one of them.")
    return found.pop() if found else Quantisation()


def _read_config_group(group: Mapping[str, Any]) -> Quantisation:
    weights, activations = group["weights"], group.get("input_activations")
    kind, bits = weights.get("type", "int"), weights["num_bits"]
    activation_bits = activations["num_bits"] if activations else 16
    dtype = _COMPRESSED_TENSORS_DTYPES.get((kind, bits, activation_bits))
    is_microscaled = kind == "float" and weights.get("group_size")
    if dtype is None or is_microscaled:
        name = f"{'mx' if dtype else ''}{'fp' if kind == 'float' else kind}{bits}"
        raise _not_for_triton(f"the weights are {name}, with {activation_bits}-bit activations")
    per_channel = bool(activations) and weights.get("strategy") == "channel"
    block = _block_shape(weights.get("block_structure"))
    return Quantisation(dtype, block, per_channel, COMPRESSED_TENSORS)


def _skipped_layers(settings: Mapping[str, Any], module: re.Pattern[str]) -> set[int | None]:
    """Return the layers in which a module is left unquantised. `None` stands for all of them.

    The checkpoint's patterns are searched as text and never run, since one could take for ever.
    """
    layers: set[int | None] = set()
    for key in _SKIPPED_MODULES_KEYS:
        for name in settings.get(key) or ():
            if module.search(name) and "mtp" not in name and "visual" not in name:
                if number := _LAYER_NUMBER.search(name):
                    layers.add(int(number[1]))
                elif not re.search("[0-9]", name):
                    layers.add(None)
    return layers


def _block_shape(stated: Any) -> tuple[int, int]:
    block_n, block_k = map(int, stated.split("x") if isinstance(stated, str) else stated or (0, 0))
    if not (0 <= block_n <= MAX_SIZE and 0 <= block_k <= MAX_SIZE):
        raise ValueError(stated)
    return (block_n, block_k) if block_n and block_k else (0, 0)


def _not_for_triton(cause: str) -> NotForTriton:
    return NotForTriton(
        f"{cause}, a format for which the engine reads no tuned file. If you serve the weights in "
        "another format, give --dtype, and any --block-shape."
    )
