"""Calls of vLLM's and SGLang's Triton kernels: a fused mixture of experts, or a block-scaled GEMM.

A problem is a mapping, as `layer.read_layer` returns it. It names its GPU, and a model reads that
GPU's properties, so one model serves them all.
"""

from collections.abc import Mapping
from typing import Any

from heurcache.devices.names import Arch
from heurcache.families.base import Candidate, Family, Rules
from heurcache.families.conditions import Facts
from heurcache.families.serving import launch
from heurcache.families.serving.layer import Layer, features_of, read_layer
from heurcache.families.table import parse_mapping

FUSED_MOE, BLOCK_GEMM = "fused_moe", "block_gemm"

_IDENTITY = (
    *("experts", "n", "k", "top_k", "a_bits", "b_bits", "is_integer", "block_n", "block_k"),
    *("per_channel", "down", "is_vllm", "is_sglang"),
    *("capability", "gfx", "compute_units", "gigabytes_a_second", "tflops"),
)


class ServingRules(Rules):
    """Rules out the configurations that would not launch, or would give wrong numbers."""

    config_features = launch.FEATURES

    def screen(self, arch: str, candidate: Candidate, problem: Facts) -> str | None:
        # The problem's features describe its GPU, so `arch` is not needed.
        return launch.misfit(problem, candidate)


class ServingFamily(Family):
    name = "serving"
    group_noun = "shape"
    rules = ServingRules()
    is_tabular = True

    def accept(self, given: object) -> Layer:
        return read_layer(given)

    def on(self, device: Arch, given: object) -> object:
        if isinstance(given, Mapping) and "device" not in map(str.lower, map(str, given)):
            return {**given, "device": str(device)}
        return given

    def parse(self, text: str) -> list[dict[str, Any]]:
        return [parse_mapping(text)]

    def to_json(self, problem: Layer) -> Layer:
        return problem

    def facts(self, problem: Layer) -> Facts:
        return problem

    def features(self, problem: Layer) -> Facts:
        return features_of(problem)

    def group(self, problem: Layer) -> str:
        """A shape's files for other GPUs and types are often copies, or nearly."""
        return f"{problem.get('experts') or problem['k']} {problem['n']}"

    def address(self, problem: Facts) -> tuple[str, str]:
        """Take a problem's features, of which the rest follow from these."""
        return " ".join(f"{problem.get(name, 0):.9g}" for name in _IDENTITY), str(problem.get("m"))


SERVING = ServingFamily()
