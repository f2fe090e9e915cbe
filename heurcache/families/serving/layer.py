"""What a problem of this family holds, and the numbers that a model reads of it."""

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
from heurcache.families.table.values import element_bits, plain

Layer = Mapping[str, Any]

VLLM, SGLANG, OTHER_ENGINE = ENGINES = ("vllm", "sglang", "other")
HALF = "fp16"  # And bf16: the engines do not tell them apart.
# The bits of the activations and of the weights.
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

_ALIASES = {"e": "experts", "width": "n", "h": "k", "hidden": "k", "topk": "top_k"}
_NAMES = "device engine dtype block_n block_k m n k experts top_k per_channel down".split()  # noqa: SIM905
# A tuned file's name has neither of these, so they get typical values.
_USUAL_HIDDEN, _USUAL_TOP_K, _EXPERTS_A_PICK = 4096, 8, 4


def read_layer(given: object) -> Layer:
    """Check a problem and fill in its defaults. It is a GEMM unless it has `experts`."""
    if not isinstance(given, Mapping):
        raise InvalidProblem(f"expected a mapping with m, n, and experts or k, not {brief(given)}")
    values = {_ALIASES.get(str(k).lower(), str(k).lower()): plain(v) for k, v in given.items()}
    if unknown := values.keys() - _NAMES:
        raise InvalidProblem(f"{brief(min(unknown))} is not one of {', '.join(_NAMES)}")

    def size(name: str, default: int | None = None, least: int = 1) -> int:
        value = default if values.get(name) is None else values[name]
        if type(value) is not int or not least <= value <= MAX_SIZE:
            told = "and is missing" if value is None else f"not {brief(value)}"
            raise InvalidProblem(f"{name} must be a whole number from {least} to 2^24, {told}")
        return value

    is_moe = "experts" in values
    block = 0 if is_moe else 128
    if (engine := values.get("engine") or VLLM) not in ENGINES:
        raise InvalidProblem(f"engine is {brief(engine)}, not one of {', '.join(ENGINES)}")
    device = str(values.get("device") or "")
    gpu = gpu_for(device)
    layer = {
        "device": gpu.name if gpu == gpu_named(gpu.name) else f"{gpu.arch}@{gpu.compute_units}",
        "engine": engine,
        "dtype": dtype_named(values.get("dtype") or (HALF if is_moe else "fp8_w8a8")),
        **{name: size(name, block, least=0) for name in ("block_n", "block_k")},
        **{name: size(name) for name in "mn"},
        "k": size("k", _USUAL_HIDDEN if is_moe else None),
    }
    if is_moe:
        layer["experts"] = experts = size("experts")
        layer["top_k"] = size("top_k", min(max(experts // _EXPERTS_A_PICK, 1), _USUAL_TOP_K))
        layer |= {name: bool(values.get(name)) for name in ("per_channel", "down")}
    return layer


def dtype_named(given: object) -> str:
    """Take the engines' word for a type, or any usual name of a float of 16 or 32 bits."""
    name = str(given).lower()
    if name not in BITS and "_w" not in name and "int" not in name:
        name = {16: HALF, 32: "float32"}.get(element_bits(name), name)
    if name not in BITS:
        raise InvalidProblem(f"dtype is {brief(given)}, not one of {', '.join(BITS)}")
    return name


@lru_cache(maxsize=256)
def gpu_for(device: str) -> Gpu:
    """Return the GPU that a product's or an arch's name means. Raises `InvalidProblem`."""
    with suppress(ModelNotFound):
        if gpu := gpu_named(device) or gpu_of(parse_arch(device)):
            return gpu
    raise InvalidProblem(f"the device {brief(device)} is no GPU whose limits heurcache knows")


def features_of(layer: Layer) -> dict[str, float]:
    """Stored models read these by name, so none may change its meaning."""
    gpu, m, n = gpu_for(layer["device"]), layer["m"], layer["n"]
    units, version = gpu.compute_units, int(re.sub("[a-f]$", "9", gpu.arch).lstrip("smgfx"))
    features = {
        **{name: value for name, value in layer.items() if not isinstance(value, str)},
        "is_vllm": layer["engine"] == VLLM,
        "is_sglang": layer["engine"] == SGLANG,
        "is_integer": layer["dtype"].startswith("int"),
        **dict(zip(("a_bits", "b_bits"), BITS[layer["dtype"]], strict=True)),
        "is_moe": "experts" in layer,
        "int4_depth": int4_depth(n) * (layer["dtype"] == "int4_w4a16"),
        "is_amd": gpu.is_amd,
        "capability": 0 if gpu.is_amd else version,
        "gfx": version if gpu.is_amd else 0,
        "compute_units": units,
        "shared_bytes": gpu.shared_bytes,
        "gigabytes_a_second": gpu.gigabytes_a_second,
        "tflops": gpu.tflops,
        "flops_a_byte": 1000 * gpu.tflops / gpu.gigabytes_a_second,
    }
    if "experts" not in layer:
        columns = n / units
        return features | {"columns_a_unit": columns, "outputs_a_unit": m * columns}
    rows = m * layer["top_k"]
    active = min(rows, layer["experts"])
    return features | {
        "n_odd_part": n // (n & -n),  # It survives splitting over GPUs, and so tells the model.
        "rows_an_expert": rows / layer["experts"],
        "columns_a_unit": active * n / units,
        "outputs_a_unit": rows * n / units,
        # The first GEMM is twice as wide as an expert, and the second as deep as one.
        "gemm_batch": active,
        "gemm_m": rows / active,
        "gemm_n": 2 * n,
        "gemm_k": n,
    }
