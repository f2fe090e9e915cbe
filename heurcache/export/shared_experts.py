"""When SGLang runs a model's shared expert as one more routed expert, which changes a file's name.

The rules are those of SGLang 1.0.1 with its Triton kernel selected and AITER off.
`tools/check/engine_models.py` compares them with SGLang's own code.
"""

from collections.abc import Callable
from typing import NamedTuple

from heurcache.devices.gpus import Gpu
from heurcache.export.model_config import EXPERTS_KEYS, WIDTH_KEYS, ModelConfig
from heurcache.export.quantisation import COMPRESSED_TENSORS, INT4, Quantisation

_ARCHS_BEFORE_FUSION = ("sm5", "sm6", "sm7", "gfx8", "gfx90")
_DEEPSEEK_V3_EXPERTS = 256


def _never(gpu: Gpu) -> bool:
    return False


def _always(gpu: Gpu) -> bool:
    return True


def _on_nvidia(gpu: Gpu) -> bool:
    return not gpu.is_amd


def _on_amd(gpu: Gpu) -> bool:
    return gpu.is_amd


def _on_nvidia_or_gfx950(gpu: Gpu) -> bool:
    return not gpu.is_amd or gpu.arch == "gfx950"


class _Rule(NamedTuple):
    """Where one architecture's shared expert is fused."""

    without_ep: Callable[[Gpu], bool]
    with_ep: Callable[[Gpu], bool] = _never
    # The only number of routed experts for which it is, if there is such a limit.
    only_for_experts: int | None = None
    # Whether a model with several shared experts has them all fused, instead of none.
    fuses_several: bool = False


_DEEPSEEK_V3 = _Rule(_always, _on_amd, _DEEPSEEK_V3_EXPERTS)
_MINIMAX_M3 = _Rule(_on_nvidia_or_gfx950, fuses_several=True)
_BAILING_V3 = _Rule(_always, _always, fuses_several=True)
# DeepSeek V3.2 and Qwen3.5 are absent on purpose: SGLang keeps their shared experts apart.
_RULES = {
    "deepseekv3": _DEEPSEEK_V3,
    "glmmoedsa": _DEEPSEEK_V3,
    "glm4moe": _Rule(_always, _on_amd, fuses_several=True),
    "glm4moelite": _Rule(_on_nvidia),
    "glm4vmoe": _Rule(_on_nvidia, fuses_several=True),
    "glm5next": _Rule(_on_nvidia),
    "minimaxm3sparse": _MINIMAX_M3,
    "minimaxm3": _MINIMAX_M3,
    "minimaxm3vl": _MINIMAX_M3,
    "minicpm5": _Rule(_always, _on_amd),
    "qwen3next": _Rule(_on_nvidia, _on_nvidia),
    "bailingmoev3": _BAILING_V3,
    "bailingmoev3vl": _BAILING_V3,
    "dots3note": _Rule(_on_nvidia, only_for_experts=_DEEPSEEK_V3_EXPERTS),
}


def fused_shared_experts(
    config: ModelConfig, quantisation: Quantisation, gpu: Gpu, *, is_expert_parallel: bool
) -> int:
    """Return how many experts SGLang adds to the routed ones on each GPU."""
    # The outer architecture comes first, since a multimodal model has a rule of its own.
    names = sorted((name for name in _RULES if config.is_model(name)), key=len, reverse=True)
    if not names or gpu.arch.startswith(_ARCHS_BEFORE_FUSION):
        return 0
    name, rule = names[0], _RULES[names[0]]
    if not (rule.with_ep if is_expert_parallel else rule.without_ep)(gpu):
        return 0
    if rule.only_for_experts not in (None, config.get(config.first_key(*EXPERTS_KEYS) or "")):
        return 0
    if _has_other_format(name, quantisation) or _has_other_width(config):
        return 0
    count = config.size("n_shared_experts", "num_shared_experts", default=1, minimum=0)
    return count if count == 1 or rule.fuses_several else 0


def _has_other_format(name: str, quantisation: Quantisation) -> bool:
    """Say whether SGLang finds the shared expert stored otherwise than the routed ones."""
    if quantisation.method != COMPRESSED_TENSORS:
        return False
    if _RULES[name] is _DEEPSEEK_V3 and quantisation.dtype == INT4:
        return True
    does_not_look = name in ("glm4moe", "glm4vmoe", "glm5next", "minicpm5", "dots3note")
    return quantisation.skips_shared_experts and not does_not_look


def _has_other_width(config: ModelConfig) -> bool:
    key = config.first_key("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size")
    width_key = config.first_key(*WIDTH_KEYS)
    return key is not None and width_key is not None and config.get(key) != config.get(width_key)
