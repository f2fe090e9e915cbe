"""The shapes of a model's linear layers on one GPU, as vLLM and SGLang merge and split them.

`tools/check/engine_models.py` compares them with the layers that the engines build.
"""

from collections.abc import Iterator
from typing import NamedTuple

from heurcache.export.model_config import WIDTH_KEYS, ModelConfig
from heurcache.families.serving.layer import MAX_SIZE, SGLANG
from heurcache.formats.serving.files import FileName

# The families whose linear layers are all described here.
_CHECKED_MODELS = (
    *("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen2moe", "qwen3moe", "qwen3next"),
    *("qwen35", "qwen35moe", "qwen3vlmoe", "deepseekv2", "deepseekv3", "deepseekv32"),
    *("glm4moe", "glm4moelite", "glm4vmoe", "glmmoedsa", "minimaxm2", "minimaxm3sparse"),
    *("bailingmoe", "bailingmoev2", "cohere2moe", "ernie45moe", "exaonemoe", "granitemoe"),
    *("hyv3", "llama4", "olmoe", "phimoe"),
)
# The layers of these families follow none of the patterns here.
_UNDESCRIBED_FAMILIES = (
    *("beam", "deepseekv4", "gigachat", "gptoss", "granitemoehybrid", "hyv4", "jamba", "laguna"),
    *("lfm2", "minicpm5moe", "mistrallarge", "nemotronh", "sarvam", "zaya"),
    *("longcat", "step3text", "step3vl"),
)
_GATED_ATTENTION_FAMILIES = ("qwen3next", "qwen35", "qwen4")
_DENSE_LAYERS_KEYS = (
    *("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index", "mlp_only_layers"),
    "moe_layers_enum",
)
_SHARED_WIDTH_KEYS = (
    *("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"),
    *("shared_intermediate_size", "share_expert_dim"),
)
_SHARED_COUNT_KEYS = ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")


class _Linear(NamedTuple):
    """A weight of `n` outputs by `k` inputs."""

    name: str
    n: int
    k: int


def dense_shapes(
    config: ModelConfig, base: FileName, tp: int, *, has_fused_shared_expert: bool
) -> tuple[dict[tuple[int, int], list[str]], list[str]]:
    """Return the names of the layers that have each N and K, and notes. `base` has the engine."""
    if config.is_of_family(*_UNDESCRIBED_FAMILIES):
        raise config.error(
            "heurcache does not know this family's linear layers. Start the server once, and give "
            "its log to --log."
        )
    model = _Model(config, base.engine, tp)
    layers = [*model.attention(), *model.linear_attention(), *model.dense_mlp()]
    if not has_fused_shared_expert:
        layers += model.shared_expert()
    shapes: dict[tuple[int, int], list[str]] = {}
    for layer in layers:
        if max(layer.n, layer.k) > MAX_SIZE:
            raise config.error(f"{layer.name} would be {layer.n} by {layer.k}, which is too large")
        shapes.setdefault((layer.n, layer.k), []).append(layer.name)
    notes = []
    # Only these weights are split along K, and the engines load no block that two GPUs share.
    split = [layer for layer in layers if layer.name.endswith(("o_proj", "out_proj", "down_proj"))]
    if tp > 1 and (undivided := [layer.name for layer in split if layer.k % base.block_k]):
        notes.append(
            f"With --tp {tp}, blocks of {base.block_k} do not divide {', '.join(undivided)}. The "
            "engine may refuse to load the model, or split it in another way."
        )
    if not config.is_model(*_CHECKED_MODELS):
        notes.append(
            "These shapes assume the usual layers, and this family may have others. If the server "
            "still warns of a missing file, give its log to --log."
        )
    return shapes, notes


class _Model:
    """One GPU's share of a model's linear layers. Each method yields one part's weights."""

    def __init__(self, config: ModelConfig, engine: str, tp: int) -> None:
        self._config, self._engine, self._tp = config, engine, tp
        self._hidden = config.size("hidden_size")
        self._heads = self._split("num_attention_heads")

    def attention(self) -> Iterator[_Linear]:
        config = self._config
        if config.get("kv_lora_rank"):
            yield from self._latent_attention()
            return
        all_heads = config.size("num_attention_heads")
        head_dim = config.size("head_dim", default=self._hidden // all_heads)
        value_dim = config.size("v_head_dim", default=head_dim)
        all_kv_heads = config.size("num_key_value_heads", default=all_heads)
        # With fewer heads than GPUs, each GPU holds a copy of one.
        kv_heads = 1
        if all_kv_heads > self._tp:
            kv_heads = config.share("num_key_value_heads", all_kv_heads, self._tp)
        has_gate = config.get("attn_output_gate", config.is_of_family(*_GATED_ATTENTION_FAMILIES))
        queries = self._heads * head_dim * (2 if has_gate else 1)
        yield _Linear("qkv_proj", queries + kv_heads * (head_dim + value_dim), self._hidden)
        yield _Linear("o_proj", self._hidden, self._heads * value_dim)

    def linear_attention(self) -> Iterator[_Linear]:
        """Yield the weights of a gated delta net, as in Qwen3-Next."""
        config = self._config
        if not config.get("linear_num_value_heads"):
            return
        keys = self._split("linear_num_key_heads") * config.size("linear_key_head_dim")
        values = self._split("linear_num_value_heads") * config.size("linear_value_head_dim")
        yield _Linear("in_proj_qkvz", 2 * (keys + values), self._hidden)
        yield _Linear("out_proj", self._hidden, values)

    def dense_mlp(self) -> Iterator[_Linear]:
        config = self._config
        if not config.has_experts or self._has_dense_layers():
            keys = ("dense_intermediate_size", "intermediate_size_mlp", "intermediate_size")
            yield from self._mlp("mlp", config.size(*keys))

    def shared_expert(self) -> Iterator[_Linear]:
        config = self._config
        if not config.has_experts:
            return
        if config.first_key(*_SHARED_WIDTH_KEYS):
            width = config.size(*_SHARED_WIDTH_KEYS, minimum=0)
        else:
            count = config.size(*_SHARED_COUNT_KEYS, default=0, minimum=0)
            count = count or int(config.is_of_family("llama4"))
            width = count and count * config.size(*WIDTH_KEYS, "intermediate_size")
        if width:
            yield from self._mlp("shared_experts", width)

    def _latent_attention(self) -> Iterator[_Linear]:
        """Yield the weights of DeepSeek's attention. Those that compress are not split."""
        config, hidden, heads = self._config, self._hidden, self._heads
        kv_rank, rope = config.size("kv_lora_rank"), config.size("qk_rope_head_dim", minimum=0)
        nope, value_dim = config.size("qk_nope_head_dim"), config.size("v_head_dim")
        q_rank = config.size("q_lora_rank", default=0, minimum=0)
        if q_rank:
            yield _Linear("fused_qkv_a_proj", q_rank + kv_rank + rope, hidden)
            yield _Linear("q_b_proj", heads * (nope + rope), q_rank)
        else:
            yield _Linear("q_proj", heads * (nope + rope), hidden)
            yield _Linear("kv_a_proj_with_mqa", kv_rank + rope, hidden)
        yield _Linear("kv_b_proj", heads * (nope + value_dim), kv_rank)
        yield _Linear("o_proj", hidden, heads * value_dim)
        if q_rank and config.get("index_topk"):
            index_dim = config.size("index_head_dim")
            yield _Linear("indexer.wq_b", config.size("index_n_heads") * index_dim, q_rank)
            if self._engine == SGLANG:  # vLLM keeps this weight in 16 bits.
                yield _Linear("indexer.wk", index_dim, hidden)

    def _has_dense_layers(self) -> bool:
        """Say whether some layer of a MoE model has a plain MLP in place of experts."""
        config = self._config
        if any(config.get(key) for key in _DENSE_LAYERS_KEYS):
            return True
        for key in ("moe_layer_freq", "decoder_sparse_step", "interleave_moe_layer_step"):
            step = config.get(key, 1)
            if 0 in step if isinstance(step, list) else step != 1:
                return True
        kinds = config.get("mlp_layer_types")
        return isinstance(kinds, list) and "dense" in kinds

    def _mlp(self, name: str, width: int) -> Iterator[_Linear]:
        share = self._config.share(f"the width of {name}", width, self._tp)
        yield _Linear(f"{name}.gate_up_proj", 2 * share, self._hidden)
        yield _Linear(f"{name}.down_proj", self._hidden, share)

    def _split(self, key: str) -> int:
        return self._config.share(key, self._config.size(key), self._tp)
