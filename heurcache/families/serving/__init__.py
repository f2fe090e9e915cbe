"""Calls of two Triton kernels of vLLM and SGLang: the fused MoE, and the block-scaled GEMM.

A problem is a mapping, as `layer.read_layer` returns it. It names its GPU, and a model reads that
GPU's properties, so a single model serves every GPU.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from heurcache.devices.names import Arch
from heurcache.families.base import Candidate, Family, Rules
from heurcache.families.conditions import Facts
from heurcache.families.serving import launch
from heurcache.families.serving.layer import Layer, features_of, read_layer
from heurcache.families.table import parse_mapping

FUSED_MOE = "fused_moe"
BLOCK_GEMM = "block_gemm"

# These features and m identify a problem, since all the others follow from them. Stored models
# find their measured winners by them, so they must never change.
_IDENTIFYING_FEATURES = (
    *("experts", "n", "k", "top_k", "a_bits", "b_bits", "is_integer", "block_n", "block_k"),
    *("per_channel", "down", "is_vllm", "is_sglang"),
    *("capability", "gfx", "compute_units", "gigabytes_a_second", "tflops"),
)


class ServingRules(Rules):
    """Rules out the configurations that would not launch, or would give wrong numbers."""

    config_features = launch.RULE_FEATURES

    def screen(self, arch: str, candidate: Candidate, problem: Facts) -> str | None:
        # The problem's features describe its GPU, so `arch` is not needed.
        return launch.why_invalid(problem, candidate)


class ServingFamily(Family):
    """The family of MoE layers and block-scaled GEMMs, each at one token count on one GPU."""

    name = "serving"
    group_noun = "shape"
    rules = ServingRules()
    is_tabular = True

    def accept(self, given: object) -> Layer:
        return read_layer(given)

    def on(self, device: Arch, given: object) -> object:
        if not isinstance(given, (dict, Mapping)):
            return given
        if "device" in [str(key).lower() for key in given]:
            return given
        return {**given, "device": str(device)}

    def parse(self, text: str) -> list[dict[str, Any]]:
        return [parse_mapping(text)]

    def to_json(self, problem: Layer) -> Layer:
        return problem

    def facts(self, problem: Layer) -> Facts:
        return problem

    def features(self, problem: Layer) -> Facts:
        return features_of(problem)

    def group(self, problem: Layer) -> str:
        """Group by shape, because its files for other GPUs and types are often near copies."""
        return f"{problem.get('experts') or problem['k']} {problem['n']}"

    def address(self, problem: Facts) -> tuple[str, str]:
        """Return the address of a problem, which is given by its features."""
        stem = _address_stem(*[problem.get(name, 0) for name in _IDENTIFYING_FEATURES])
        return stem, str(problem.get("m"))


SERVING = ServingFamily()


@lru_cache(maxsize=256)
def _address_stem(*values: float) -> str:
    """Write the values of one layer. Every pick needs this text, and formatting it is slow."""
    return " ".join(f"{value:.9g}" for value in values)
