"""Finds an engine's MoE architectures, and makes a small `config.json` for each.

A config holds the defaults of the architecture's config class, in the engine or in Transformers.
An architecture whose config class comes only with its checkpoint gets a generic config.
"""

# ruff: noqa: SLF001

import importlib
import json
import re
from functools import cache
from pathlib import Path
from typing import Any

from tools.check.engine_builds import architectures

MAX_LAYERS = 6

# A generic config has these only if the architecture reads them.
_KEYS_THAT_ADD_LAYERS = ("n_shared_experts", "num_shared_experts", "first_k_dense_replace")
_WIDTH_MULTIPLE = 512  # Four GPUs, and blocks of 128.
# The config classes whose name is not that of their architecture.
_MODEL_TYPES = {
    "minimaxm3sparse": "minimax_m3_vl",
    "kimik3linear": "kimi_linear",
    "ernie45moe": "ernie4_5_moe",
    "hunyuanmoev1": "hunyuan_v1_moe",
}
_LATENT_ATTENTION = {
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "v_head_dim": 128,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "topk_method": "noaux_tc",
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "num_experts_per_token": 6,
}
_INDEXER = {"index_topk": 2048, "index_head_dim": 128, "index_n_heads": 32}
_BUILDS_EXPERTS = re.compile(r"= (?:\w*(?:FusedMoE\w*|MoE|Moe|MoeBlock)|get_moe_impl_class)\(")
# Draft models for speculative decoding have the layers of the model that they draft for.
_NOT_SERVED_ALONE = re.compile("MTP|NextN|Eagle|DSpark|DFlash|Transformers|Draft|Model$", re.I)
_TASK = re.compile("(?:For[A-Z].*)")
# The engines read these from checkpoints, though the config classes do not list them.
_CHECKPOINT_KEYS = {
    "moe_layer_freq": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "score_func": "sigmoid",
    "route_norm": True,
    "n_group": 1,
    "topk_group": 1,
    "rotary_dim": 64,
    "n_groups": 8,
    "full_attention_interval": 4,
    "mhc": False,
}
_KIMI_LINEAR = {
    "mla_use_nope": True,
    "moe_intermediate_size": 512,  # So narrow that vLLM pads it.
    "linear_attn_config": {
        "kda_layers": [1, 2, 3],
        "full_attn_layers": [4, 5, 6],
        "head_dim": 128,
        "num_heads": 32,
        "short_conv_kernel_size": 4,
    },
}
# What single families need besides, by the start of their names without punctuation.
_FAMILY_KEYS: dict[str, dict[str, Any]] = {
    "kimilinear": _KIMI_LINEAR,
    "kimik3": _KIMI_LINEAR,
    "deepseekv4": {"expert_dtype": "fp8"},
    "ergo": {"num_experts": 64},
    "exaonemoe": {"is_moe_layer": [False] + [True] * (MAX_LAYERS - 1)},
    "gemma4": {"enable_moe_block": True},
    "glm5next": {"num_key_value_heads": 64},
    "hunyuanmoe": {"head_dim": 128, "num_experts": 64},
    "hyv3": {"expert_hidden_dim": 1536},
    "lfm2moe": {"layer_types": ["conv", "full_attention"] * (MAX_LAYERS // 2)},
    "longcat": {"disable_quant_module": []},
    "mimov2": {
        "hybrid_layer_pattern": [0] * MAX_LAYERS,
        "moe_layer_freq": [0] + [1] * (MAX_LAYERS - 1),
    },
    "step": {
        "moe_layers_enum": "1,2,3,4,5",
        "layer_types": ["full_attention"] * MAX_LAYERS,
        "swiglu_limits": [0.0] * MAX_LAYERS,
        "swiglu_limits_shared": [0.0] * MAX_LAYERS,
        "use_moe_router_bias": True,
    },
    "kimik25": {"architectures": ["DeepseekV3ForCausalLM"]},
    "deepseekocr": {"architectures": ["DeepseekV2ForCausalLM"]},
}
# The sizes all differ, so that a wrong key gives a wrong name.
_GENERIC = {
    **dict.fromkeys(("num_experts", "n_routed_experts", "num_local_experts"), 256),
    **dict.fromkeys(("num_experts_per_tok", "moe_topk", "moe_top_k", "top_k_experts"), 6),
    **dict.fromkeys(("n_shared_experts", "num_shared_experts"), 1),
    "hidden_size": 3072,
    "intermediate_size": 9216,
    "moe_intermediate_size": 1536,
    "num_hidden_layers": MAX_LAYERS,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 4096,
    "max_position_embeddings": 4096,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "norm_topk_prob": True,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.0,
    "tie_word_embeddings": False,
    "attention_bias": False,
    "pad_token_id": 0,
    "use_qkv_bias": False,
    "use_bias": False,
    "scoring_func": "sigmoid",
    "use_qk_norm": False,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
}


def moe_architectures(engine: str) -> list[str]:
    """Return the architectures whose module builds experts, or imports a model that does."""
    return sorted(
        name
        for name, (module, _) in architectures(engine).items()
        if not _NOT_SERVED_ALONE.search(name)
        and any(map(_BUILDS_EXPERTS.search, _sources(engine, module)))
    )


def config_for(engine: str, architecture: str) -> dict[str, Any]:
    """Return a config with at most `MAX_LAYERS` layers, whose widths split into whole blocks."""
    import transformers

    classes = _config_classes(engine)
    key = _simplified(_TASK.sub("", architecture))
    known = (*classes, *transformers.CONFIG_MAPPING)
    names = [name for name in known if _simplified(name) == key]
    names = [_MODEL_TYPES[key]] if _MODEL_TYPES.get(key) in known else names
    module, _ = architectures(engine)[architecture]
    has_latent_attention = re.search("kv_lora_rank|DeepseekV[23]For", _source(engine, module))
    # The first DeepSeek shares its module with the later ones, but not their attention.
    usual = _GENERIC | (_LATENT_ATTENTION if has_latent_attention and key != "deepseek" else {})
    config: dict[str, Any] = {**usual, "model_type": "generic"}
    if names:
        cls = classes[names[0]] if names[0] in classes else transformers.CONFIG_MAPPING[names[0]]
        config = json.loads(cls().to_json_string(use_diff=False)) | {"model_type": names[0]}
        if architecture.endswith("ForCausalLM") and key in ("llama4", "qwen35", "qwen35moe"):
            config = config["text_config"]  # These classes serve the language model alone.
        if config.get("vision_config", {}) is None:
            config["vision_config"] = {"swiglu_limit": 10.0}
        _complete(config.get("text_config") or config, usual | _LATENT_ATTENTION | _INDEXER)
    else:
        for name in _KEYS_THAT_ADD_LAYERS:
            if not any(name in source for source in _sources(engine, module)):
                del config[name]
        generic = type("Generic", (transformers.PretrainedConfig,), {"model_type": "generic"})
        transformers.AutoConfig.register("generic", generic)
    language_model = config.get("text_config") or config
    for family, values in _FAMILY_KEYS.items():
        language_model.update(values if key.startswith(family) else {})
    if key == "qwen35":  # SGLang's class for this dense model inherits a number of experts.
        language_model.pop("num_experts", None)
    _shorten(config)
    return config | {"architectures": [architecture]}


def _complete(config: dict[str, Any], usual: dict[str, Any]) -> None:
    """Fill in what a config class leaves to the checkpoint."""
    for key in [key for key, value in config.items() if value is None]:
        if key in usual and key not in ("head_dim", "rope_parameters"):
            config[key] = usual[key]
        else:
            del config[key]
    if config.get("kv_lora_rank") and config["num_attention_heads"] % 8:
        config["num_attention_heads"] = config["num_key_value_heads"] = usual["num_attention_heads"]
    for key, value in _CHECKPOINT_KEYS.items():
        config.setdefault(key, value)
    if "n_routed_experts" in config and "mlp_layer_types" not in config:
        config.setdefault("first_k_dense_replace", 1)
    elif "dense" in (config.get("mlp_layer_types") or ()):
        config.setdefault("first_k_dense_replace", config["mlp_layer_types"].count("dense"))
    if "hidden_size" in config and not config.get("head_dim") and "kv_lora_rank" not in config:
        heads = config.get("num_attention_heads")
        if isinstance(heads, int) and config["hidden_size"] != heads * usual["head_dim"]:
            config["head_dim"] = usual["head_dim"]


def with_missing_key(config: dict[str, Any], cause: str) -> dict[str, Any] | None:
    """Return the config with a plausible value for the key whose absence stopped a build."""
    match = re.search(r"'(?:Generic|\w*Config)' object has no attribute '(\w+)'", cause)
    language_model = config.get("text_config") or config
    if match is None or match[1] in language_model or match[1].endswith("config"):
        return None
    key = match[1]
    is_size = re.search("(?:size|dim|heads|rank|streams|groups)$", key)
    usual = _GENERIC | _LATENT_ATTENTION
    language_model[key] = usual.get(
        key, (2 if re.search("group|streams", key) else 512) if is_size else 0
    )
    return config


def _config_classes(engine: str) -> Any:
    module = "vllm.transformers_utils.config"
    if engine == "sglang":
        module = "sglang.srt.hf_transformers.common"
    return importlib.import_module(module)._CONFIG_REGISTRY


def _simplified(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower())


def _shorten(config: dict[str, Any]) -> None:
    """Keep only the first layers, in per-layer lists too, and round up the widths."""
    layers = config.get("num_hidden_layers")
    for key, value in config.items():
        if key == "per_layer_config" and value:
            config[key] = {layer: value[layer] for layer in value if int(layer) < MAX_LAYERS}
        elif isinstance(value, dict):
            _shorten(value)
        elif isinstance(value, list) and len(value) == layers:
            config[key] = value[:MAX_LAYERS]
        elif "intermediate" in key and isinstance(value, int):
            config[key] = -(-value // _WIDTH_MULTIPLE) * _WIDTH_MULTIPLE
    if isinstance(layers, int):
        config["num_hidden_layers"] = min(layers, MAX_LAYERS)


@cache
def _source(engine: str, module: str) -> str:
    root = Path(str(importlib.import_module(engine).__file__)).parents[1]
    path = root / module.replace(".", "/")
    paths = path.rglob("*.py") if path.is_dir() else path.parent.glob(f"{path.name}.py")
    return "\n".join(path.read_text() for path in paths)


def _sources(engine: str, module: str) -> list[str]:
    """Return the source of a model's module, and of the other models that it imports."""
    source = _source(engine, module)
    package = module.rpartition(".")[0]
    imported = re.findall(rf"^from (?:{re.escape(package)})?\.(\w+) import", source, re.M)
    models = [name for name in imported if not re.search("utils|interfaces|adapters", name)]
    return [source, *(_source(engine, f"{package}.{name}") for name in models)]
