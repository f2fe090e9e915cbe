"""Which configurations launch, and give right numbers."""

import math
from collections.abc import Mapping
from typing import Any

from heurcache.devices.shared_memory import tile_bytes
from heurcache.families.conditions import Facts

TILE = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K")
KEYS = (*TILE, "GROUP_SIZE_M", "num_warps", "num_stages")
AMD_KEYS = ("waves_per_eu", "matrix_instr_nonkdim", "kpack")
# All that `misfit` reads of a problem.
FEATURES = (
    *("capability", "gfx", "shared_bytes", "a_bits", "b_bits", "block_n", "block_k"),
    *("is_sglang", "is_vllm", "is_moe", "int4_depth"),
)

_LEAST_TILE, _LEAST_8_BIT_DEPTH = 16, 32
_MOST_THREADS = 1024
_MOST_INT4_ROWS = 64


def with_defaults(row: Mapping[str, Any], is_amd: bool) -> dict[str, Any]:
    """Add the warps and stages that Triton takes where a row leaves them out."""
    usual = {"num_warps": 4, "num_stages": 2 if is_amd else 3}
    return {**row, **{key: value for key, value in usual.items() if key not in row}}


def int4_depth(n: int) -> int:
    """Return the one tile depth that divides `n` and holds whole groups of 32, 64 or 128."""
    return math.gcd(n, 128)


def misfit(features: Facts, config: Any) -> str | None:
    """Say why a configuration would not launch for such a problem, or would be wrong."""
    if isinstance(config, str) or not all(type(config.get(key)) is int for key in KEYS):
        return None  # A model cannot read it either, and says so.
    m, n, k, group, warps, stages = (config[key] for key in KEYS)
    arch = f"sm{features['capability']}" if features["capability"] else f"gfx{features['gfx']}"
    if min(m, n, k) < _LEAST_TILE or any(size.bit_count() != 1 for size in (m, n, k, warps)):
        return f"needs tiles of at least {_LEAST_TILE}, and those and the warps in powers of two"
    if not (
        min(group, warps, stages) > 0
        and warps * (32 if features["capability"] else 64) <= _MOST_THREADS
    ):
        return f"needs a group, a stage and a warp, and at most {_MOST_THREADS} threads"
    if features["a_bits"] == 8 and k < _LEAST_8_BIT_DEPTH:
        return f"needs a BLOCK_SIZE_K of {_LEAST_8_BIT_DEPTH} for 8-bit operands"
    if features["capability"] and any(config.get(key) is not None for key in AMD_KEYS):
        return "has options that only AMD's GPUs take"
    # Packed weights are widened as they are loaded.
    needs = tile_bytes(arch, (m, n, k), stages, (features["a_bits"], max(features["b_bits"], 8)))
    if needs > features["shared_bytes"]:
        return f"needs {needs / 1024:.0f} KiB of shared memory, of {features['shared_bytes'] >> 10}"
    return _against_scales(features, m, n, k)


def _against_scales(features: Facts, m: int, n: int, k: int) -> str | None:
    block_n, block_k = features["block_n"], features["block_k"]
    if block_k % k:
        return f"would give wrong numbers: BLOCK_SIZE_K must divide the scales' block of {block_k}"
    if block_n % n and n % block_n:
        return f"straddles the scales' blocks of {block_n} columns"
    if features["is_sglang"] and features["gfx"] and not features["is_moe"] and k < block_k:
        return f"would have its BLOCK_SIZE_K raised to {block_k} by SGLang"
    depth = features["int4_depth"]
    if (
        depth
        and features["is_vllm"]
        and features["capability"]
        and (k != depth or m > _MOST_INT4_ROWS)
    ):
        return f"needs a tile of depth {depth} and at most {_MOST_INT4_ROWS} rows for int4 weights"
    return None
