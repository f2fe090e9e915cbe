"""The rules that say which configurations launch and give right numbers."""

import math
from collections.abc import Mapping
from typing import Any

from heurcache.devices.shared_memory import tile_bytes
from heurcache.families.conditions import Facts

# The keys of a configuration: its tile, all that every launch takes, and the options for AMD.
TILE = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K")
KEYS = (*TILE, "GROUP_SIZE_M", "num_warps", "num_stages")
AMD_KEYS = ("waves_per_eu", "matrix_instr_nonkdim", "kpack")
# Every feature of a problem that `why_invalid` reads.
RULE_FEATURES = (
    *("capability", "gfx", "shared_bytes", "a_bits", "b_bits", "block_n", "block_k"),
    *("is_sglang", "is_vllm", "is_moe", "int4_depth"),
)

_MIN_TILE = 16
_MIN_8_BIT_DEPTH = 32
_MAX_THREADS = 1024
_NVIDIA_WARP_THREADS = 32
_AMD_WARP_THREADS = 64
_MAX_INT4_ROWS = 64
_MAX_INT4_GROUP = 128


def with_defaults(row: Mapping[str, Any], is_amd: bool) -> dict[str, Any]:
    """Add the warps and the stages that Triton uses where a row leaves them out."""
    config = dict(row)
    config.setdefault("num_warps", 4)
    config.setdefault("num_stages", 2 if is_amd else 3)
    return config


def chooses_another_kernel(row: Mapping[str, Any]) -> bool:
    """Say whether a tuned row has an option that makes its engine run a different kernel."""
    return bool(row.get("SPLIT_K", 1) > 1 or row.get("SWAP_AB"))


def int4_depth(n: int) -> int:
    """Return the only tile depth that divides `n` and holds whole groups of 32, 64 or 128."""
    return math.gcd(n, _MAX_INT4_GROUP)


def why_invalid(features: Facts, config: Any) -> str | None:
    """Say why a configuration would not launch for such a problem, or would give wrong numbers."""
    if isinstance(config, str) or not all(type(config.get(key)) is int for key in KEYS):
        return None  # A model cannot encode it either, and gives that as the reason.
    return _why_unlaunchable(features, config) or _why_unfit_for_scales(features, config)


def _why_unlaunchable(features: Facts, config: Mapping[str, Any]) -> str | None:
    m, n, k, group, warps, stages = (config[key] for key in KEYS)
    is_nvidia = bool(features["capability"])
    if min(m, n, k) < _MIN_TILE or any(size.bit_count() != 1 for size in (m, n, k, warps)):
        return f"needs tiles of at least {_MIN_TILE}, and those and the warps in powers of two"
    threads = warps * (_NVIDIA_WARP_THREADS if is_nvidia else _AMD_WARP_THREADS)
    if min(group, warps, stages) <= 0 or threads > _MAX_THREADS:
        return f"needs a group, a stage and a warp, and at most {_MAX_THREADS} threads"
    if features["a_bits"] == 8 and k < _MIN_8_BIT_DEPTH:
        return f"needs a BLOCK_SIZE_K of {_MIN_8_BIT_DEPTH} for 8-bit operands"
    if is_nvidia and any(config.get(key) is not None for key in AMD_KEYS):
        return "has options that only AMD's GPUs take"
    arch = f"sm{features['capability']}" if is_nvidia else f"gfx{features['gfx']}"
    # Packed weights are widened to a byte each as they are loaded.
    operand_bits = features["a_bits"], max(features["b_bits"], 8)
    needed, available = tile_bytes(arch, (m, n, k), stages, operand_bits), features["shared_bytes"]
    if needed > available:
        return f"needs {needed / 1024:.0f} KiB of shared memory, of {available // 1024}"
    return None


def _why_unfit_for_scales(features: Facts, config: Mapping[str, Any]) -> str | None:
    """Check the tile against the blocks of weights that share one quantisation scale."""
    m, n, k = (config[key] for key in TILE)
    block_n, block_k = features["block_n"], features["block_k"]  # 0 where there are no blocks.
    if block_k % k:
        return f"would give wrong numbers: BLOCK_SIZE_K must divide the scales' block of {block_k}"
    if block_n % n and n % block_n:
        return f"straddles the scales' blocks of {block_n} columns"
    is_sglang_gemm_on_amd = features["is_sglang"] and features["gfx"] and not features["is_moe"]
    if is_sglang_gemm_on_amd and k < block_k:
        return f"would have its BLOCK_SIZE_K raised to {block_k} by SGLang"
    depth = features["int4_depth"]
    is_vllm_int4_on_nvidia = depth and features["is_vllm"] and features["capability"]
    if is_vllm_int4_on_nvidia and (k != depth or m > _MAX_INT4_ROWS):
        return f"needs a tile of depth {depth} and at most {_MAX_INT4_ROWS} rows for int4 weights"
    return None
