"""The rules that say which configurations launch and give right numbers."""

import math
from collections.abc import Mapping
from operator import itemgetter
from typing import Any

from heurcache._runtime.text import brief
from heurcache.devices.shared_memory import tile_bytes
from heurcache.families.conditions import Facts
from heurcache.families.table.values import meaning, plain

# The keys of a configuration: its tile, all that every launch takes, and the options for AMD.
TILE = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K")
KEYS = (*TILE, "GROUP_SIZE_M", "num_warps", "num_stages")
AMD_KEYS = ("waves_per_eu", "matrix_instr_nonkdim", "kpack")
# Every feature of a problem that `why_invalid` reads.
RULE_FEATURES = (
    *("capability", "gfx", "shared_bytes", "a_bits", "b_bits", "block_n", "block_k"),
    *("is_sglang", "is_vllm", "is_moe", "int4_depth"),
)

_KEYS_BY_FOLDED_NAME = {key.casefold(): key for key in KEYS + AMD_KEYS}
_KNOWN_KEYS = frozenset(KEYS + AMD_KEYS)
_values_of_keys = itemgetter(*KEYS)
_tile_of = itemgetter(*TILE)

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


def with_split_k(row: Mapping[str, Any], *, is_vllm: bool, dtype: str) -> dict[str, Any]:
    """Add the `SPLIT_K` without which vLLM's kernel for integer weights cannot be launched."""
    if is_vllm and dtype in ("int4_w4a16", "int8_w8a16"):
        return {**row, "SPLIT_K": 1}
    return dict(row)


def chooses_another_kernel(row: Mapping[str, Any]) -> bool:
    """Say whether a tuned row has an option that makes its engine run a different kernel."""
    return bool(row.get("SPLIT_K", 1) > 1 or row.get("SWAP_AB"))


def int4_depth(n: int) -> int:
    """Return the only tile depth that divides `n` and holds whole groups of 32, 64 or 128."""
    return math.gcd(n, _MAX_INT4_GROUP)


def why_invalid(features: Facts, config: Any) -> str | None:
    """Say why a configuration would not launch for such a problem, or would give wrong numbers.

    The answer does not depend on how a size is spelt: 64, 64.0, "64" and `np.int64(64)` are alike.
    """
    if isinstance(config, str):
        return None  # A model cannot encode it either, and gives that as the reason.
    if not _has_only_integers(config):
        config = _read_options(config)
        if not config.keys() >= set(TILE):
            return None  # Without a tile there is nothing to judge, and a model cannot encode it.
        config = with_defaults({"GROUP_SIZE_M": 1, **config}, not features["capability"])
        for key in KEYS:
            if type(config[key]) is not int:
                return f"needs a whole number for {key}, not {brief(config[key])}"
    return _why_unlaunchable(features, config) or _why_unfit_for_scales(features, config)


def _has_only_integers(config: Mapping[Any, Any]) -> bool:
    """Say whether a configuration has all of `KEYS`, and nothing that needs to be converted."""
    return (
        _KNOWN_KEYS.issuperset(config)
        and all(map(config.__contains__, KEYS))
        and set(map(type, config.values())) == {int}
    )


def _read_options(config: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the options that the rules know, read as a model reads them.

    Whatever a model can score must be judged, so keys may be in any letter case, and a value such
    as NaN or an empty text means that the option is absent.
    """
    options = {}
    for given_key, given in config.items():
        key = _KEYS_BY_FOLDED_NAME.get(str(given_key).casefold())
        if key is None or (key != given_key and key in config):
            continue
        value = meaning(plain(given))
        if value is not None:
            options[key] = int(value) if isinstance(value, bool) else value
    return options


def _why_unlaunchable(features: Facts, config: Mapping[str, Any]) -> str | None:
    m, n, k, group, warps, stages = _values_of_keys(config)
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
    m, n, k = _tile_of(config)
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
