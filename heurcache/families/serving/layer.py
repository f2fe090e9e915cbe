"""What a problem of the serving family holds, and the features that a model reads of it."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from heurcache._runtime.text import brief
from heurcache.devices.gpus import Gpu, gpu_named
from heurcache.devices.names import gpu_of, parse_arch
from heurcache.errors import InvalidProblem, ModelNotFound
from heurcache.families.serving.launch import int4_depth
from heurcache.families.table.values import Value, element_bits, plain

# A problem: one layer of a served model, at one token count, on one GPU.
Layer = Mapping[str, Any]

VLLM = "vllm"
SGLANG = "sglang"
OTHER_ENGINE = "other"
ENGINES = (VLLM, SGLANG, OTHER_ENGINE)

HALF = "fp16"  # This stands for bf16 too, because the engines do not tell the two apart.
# For each dtype, the bits of an activation and the bits of a weight.
BITS = {
    HALF: (16, 16),
    "float32": (32, 32),
    "fp8_w8a8": (8, 8),
    "int8_w8a8": (8, 8),
    "fp8_w8a16": (16, 8),
    "int8_w8a16": (16, 8),
    "int4_w4a16": (16, 4),
}
MAX_SIZE = 2**24

_KEYS = (
    *("device", "engine", "dtype", "block_n", "block_k", "m", "n", "k"),
    *("experts", "top_k", "per_channel", "down"),
)
_KEY_SET = frozenset(_KEYS)
_IMMUTABLE_TYPES = frozenset([int, str, bool, type(None)])
_ALIASES = {"e": "experts", "width": "n", "h": "k", "hidden": "k", "topk": "top_k"}

# A tuned MoE file's name tells neither the hidden size nor top_k, so they get typical values.
_USUAL_HIDDEN = 4096
_MAX_USUAL_TOP_K = 8
_USUAL_EXPERTS_A_PICK = 4
_USUAL_GEMM_DTYPE = "fp8_w8a8"
_USUAL_GEMM_BLOCK = 128

_CACHED_LAYERS = 256
_CACHED_DEVICES = 256


def read_layer(given: object) -> Layer:
    """Check a problem and fill in its defaults. It is a GEMM unless it has `experts`."""
    if type(given) is dict and _is_simple(given):
        # A server asks about the same few layers again and again, with only the tokens changed.
        return {**_read_cached(**(given | {"m": 1})), "m": given["m"]}
    if not isinstance(given, Mapping):
        raise InvalidProblem(f"expected a mapping with m, n, and experts or k, not {brief(given)}")
    return _read_uncached(given)


def _is_simple(given: dict[Any, Any]) -> bool:
    """Say whether a problem has only the usual keys, values that cannot change, and a valid m."""
    m = given.get("m")
    return (
        type(m) is int
        and 1 <= m <= MAX_SIZE
        and _KEY_SET.issuperset(given)
        and _IMMUTABLE_TYPES.issuperset(map(type, given.values()))
    )


@lru_cache(maxsize=_CACHED_LAYERS, typed=True)
def _read_cached(**given: object) -> Layer:
    return _read_uncached(given)


def _read_uncached(given: Mapping[Any, Any]) -> Layer:
    values = {}
    for key, value in given.items():
        name = str(key).lower()
        values[_ALIASES.get(name, name)] = plain(value)
    if unknown := values.keys() - _KEY_SET:
        raise InvalidProblem(f"{brief(min(unknown))} is not one of {', '.join(_KEYS)}")
    engine = values.get("engine") or VLLM
    if engine not in ENGINES:
        raise InvalidProblem(f"engine is {brief(engine)}, not one of {', '.join(ENGINES)}")

    is_moe = "experts" in values
    default_block = 0 if is_moe else _USUAL_GEMM_BLOCK
    layer = {
        "device": _canonical_device(str(values.get("device") or "")),
        "engine": engine,
        "dtype": dtype_named(values.get("dtype") or (HALF if is_moe else _USUAL_GEMM_DTYPE)),
        "block_n": _size(values, "block_n", default_block, minimum=0),
        "block_k": _size(values, "block_k", default_block, minimum=0),
        "m": _size(values, "m"),
        "n": _size(values, "n"),
        "k": _size(values, "k", _USUAL_HIDDEN if is_moe else None),
    }
    if is_moe:
        experts = _size(values, "experts")
        usual_top_k = min(max(experts // _USUAL_EXPERTS_A_PICK, 1), _MAX_USUAL_TOP_K)
        layer["experts"] = experts
        layer["top_k"] = _size(values, "top_k", usual_top_k)
        layer["per_channel"] = bool(values.get("per_channel"))
        layer["down"] = bool(values.get("down"))
    return layer


def dtype_named(given: object) -> str:
    """Read the engines' word for a type, or any usual name of a float of 16 or 32 bits."""
    name = str(given).lower()
    is_quantised = "_w" in name or "int" in name
    if name not in BITS and not is_quantised:
        name = {16: HALF, 32: "float32"}.get(element_bits(name), name)
    if name not in BITS:
        raise InvalidProblem(f"dtype is {brief(given)}, not one of {', '.join(BITS)}")
    return name


@lru_cache(maxsize=_CACHED_DEVICES)
def gpu_for(device: str) -> Gpu:
    """Return the GPU that the name of a product or of an arch means. Raises `InvalidProblem`."""
    with suppress(ModelNotFound):
        if gpu := gpu_named(device) or gpu_of(parse_arch(device)):
            return gpu
    raise InvalidProblem(f"the device {brief(device)} is no GPU whose limits heurcache knows")


def features_of(layer: Layer) -> dict[str, float]:
    """Return what a model reads. Stored models find these by name, so none may change meaning."""
    m, n, dtype = layer["m"], layer["n"], layer["dtype"]
    is_moe = "experts" in layer
    features = {name: value for name, value in layer.items() if not isinstance(value, str)}
    features["is_vllm"] = layer["engine"] == VLLM
    features["is_sglang"] = layer["engine"] == SGLANG
    features["is_integer"] = dtype.startswith("int")
    features["a_bits"], features["b_bits"] = BITS[dtype]
    features["is_moe"] = is_moe
    features["int4_depth"] = int4_depth(n) if dtype == "int4_w4a16" else 0
    features.update(_device_features(layer["device"]))
    units = features["compute_units"]
    if not is_moe:
        features["columns_a_unit"] = n / units
        features["outputs_a_unit"] = m * (n / units)
        return features

    rows = m * layer["top_k"]
    active_experts = min(rows, layer["experts"])
    # Splitting a layer over GPUs leaves the odd part of n as it is, so that identifies the layer.
    largest_power_of_two = n & -n
    features["n_odd_part"] = n // largest_power_of_two
    features["rows_an_expert"] = rows / layer["experts"]
    features["columns_a_unit"] = active_experts * n / units
    features["outputs_a_unit"] = rows * n / units
    # The first GEMM is twice as wide as an expert, and the second is as deep as an expert is wide.
    features["gemm_batch"] = active_experts
    features["gemm_m"] = rows / active_experts
    features["gemm_n"] = 2 * n
    features["gemm_k"] = n
    return features


def _size(
    values: Mapping[str, Value], name: str, default: int | None = None, minimum: int = 1
) -> int:
    value = values.get(name)
    if value is None:
        value = default
    if type(value) is not int or not minimum <= value <= MAX_SIZE:
        fault = "and is missing" if value is None else f"not {brief(value)}"
        raise InvalidProblem(f"{name} must be a whole number from {minimum} to 2^24, {fault}")
    return value


@lru_cache(maxsize=_CACHED_DEVICES)
def _canonical_device(device: str) -> str:
    """Return the product's name, or the arch and its compute units if it is no known product."""
    gpu = gpu_for(device)
    return gpu.name if gpu == gpu_named(gpu.name) else f"{gpu.arch}@{gpu.compute_units}"


@lru_cache(maxsize=_CACHED_DEVICES)
def _device_features(device: str) -> Mapping[str, float]:
    gpu = gpu_for(device)
    # sm90 gives 90, and gfx942 gives 942. A last letter counts as 9, so gfx90a gives 909.
    version = int(re.sub("[a-f]$", "9", gpu.arch).lstrip("smgfx"))
    return {
        "is_amd": gpu.is_amd,
        "capability": 0 if gpu.is_amd else version,
        "gfx": version if gpu.is_amd else 0,
        "compute_units": gpu.compute_units,
        "shared_bytes": gpu.shared_bytes,
        "gigabytes_a_second": gpu.gigabytes_a_second,
        "tflops": gpu.tflops,
        "flops_a_byte": 1000 * gpu.tflops / gpu.gigabytes_a_second,
    }
