"""Reading a Hugging Face checkpoint's `config.json`: its architecture, sizes and quantisation."""

import json
import re
from collections import deque
from pathlib import Path
from typing import Any, NamedTuple

from heurcache._runtime.files import label, open_text
from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput
from heurcache.export.quantisation import Quantisation, check_expert_dtype, read_quantisation
from heurcache.families.serving.layer import MAX_SIZE

MAX_CHARS = 2**24  # Some configs list every layer that is not quantised.
SIDE_FILE = "hf_quant_config.json"

# The keys for each size of a MoE layer. The first that a config has is used.
EXPERTS_KEYS = ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")
WIDTH_KEYS = (
    *("moe_intermediate_size", "expert_intermediate_size", "expert_ffn_hidden_size"),
    "expert_hidden_dim",
)
_PLAIN_WIDTH_KEYS = ("ffn_hidden_size", "intermediate_size")
_TOP_K_KEYS = (
    *("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts"),
    *("moe_top_k", "moe_topk", "moe_k", "moe_router_topk"),
)
# Some models project each token to a smaller size before the experts.
_HIDDEN_KEYS = (
    *("moe_latent_size", "routed_expert_hidden_size", "moe_hidden_size", "hidden_size", "d_model"),
)
_NESTED_CONFIG_KEYS = (
    *("text_config", "llm_config", "language_config", "thinker_config", "ffn_config"),
)
# In these families the experts have the plain width, even if the config states another too.
_PLAIN_WIDTH_FAMILIES = (
    *("mixtral", "llama4", "jamba", "dbrx", "olmoe", "flexolmo", "phimoe", "granitemoe", "gptoss"),
    *("minimax", "cohere2", "arctic", "iquest"),
)
# The other families in which the engines are known to read these keys as is assumed here.
_OTHER_KNOWN_FAMILIES = (
    *("qwen", "deepseek", "kimi", "glm", "nemotronh", "ernie", "afmoe", "bailing", "exaone"),
    *("gemma4", "hunyuan", "hyv", "laguna", "lfm2", "longcat", "mimo", "step3", "zaya", "dots"),
    "inkling",
)
_GIVE_SIZES = (
    "Give --log with the server's log, or --experts E --width N as one GPU holds them (the "
    "engine's warning names both)"
)


class MoeSizes(NamedTuple):
    """A whole model's MoE layer, before it is split over GPUs. `notes` say how it was read."""

    experts: int
    width: int
    experts_key: str
    width_key: str
    top_k: int | None
    hidden: int | None
    notes: list[str]


class ModelConfig:
    """A model's `config.json`, or its folder. Any failure raises `InvalidInput`.

    The configs nested in it are flattened, and the innermost value of a key wins.
    """

    def __init__(self, path: Path) -> None:
        self._path = path / "config.json" if path.is_dir() else path
        self._values: dict[str, Any] = {}
        # Both lists go from the outermost config to the innermost.
        self._architectures: list[str] = []
        self._model_types: list[str] = []
        pending = deque([_read_object(self._path)])
        while pending:
            config = pending.popleft()
            self._values |= {key: value for key, value in config.items() if value is not None}
            if isinstance(names := config.get("architectures"), list) and names:
                self._architectures.append(_simplified(names[0]))
            if config.get("model_type"):
                self._model_types.append(_simplified(config["model_type"]))
            pending += [config[k] for k in _NESTED_CONFIG_KEYS if isinstance(config.get(k), dict)]

    def get(self, key: str, default: Any = None) -> Any:
        """Return a value as it is stated, whatever its type."""
        return self._values.get(key, default)

    def size(self, *keys: str, default: int | None = None, minimum: int = 1) -> int:
        """Return the value of the first of these keys that the config has."""
        key = self.first_key(*keys)
        if key is None:
            if default is None:
                raise self.error(f"it has no {keys[-1]}")
            return default
        value = self._values[key]
        # A list has a size for each layer, and will do if they are all the same.
        if isinstance(value, list) and value and all(size == value[0] for size in value):
            value = value[0]
        if type(value) is not int or not minimum <= value <= MAX_SIZE:
            raise self.error(f"{key} is {brief(value)}, not one size. {_GIVE_SIZES}.")
        return value

    def first_key(self, *keys: str) -> str | None:
        """Return the first of these keys that the config has."""
        return next((key for key in keys if key in self._values), None)

    def is_of_family(self, *families: str) -> bool:
        """Say whether one of these is part of an architecture's name or of a `model_type`.

        Names are compared in lower case, without punctuation.
        """
        names = (*self._architectures, *self._model_types)
        return any(family in name for name in names for family in families)

    def is_model(self, *names: str) -> bool:
        """Say whether the model, or the language model within it, is exactly one of these.

        The engines go by the architecture, so `model_type` counts only if none is stated. Names are
        spelt as for `is_of_family`, and without an ending such as `ForCausalLM`.
        """
        return any(name in names for name in self._architectures or self._model_types)

    @property
    def has_experts(self) -> bool:
        """Whether the model has MoE layers."""
        key = self.first_key(*EXPERTS_KEYS)
        return key is not None and self._values[key] not in (0, 1)

    def moe_sizes(self) -> list[MoeSizes]:
        """Return the sizes of the routed experts, once for each kind of layer that has any."""
        experts_key = self.first_key(*EXPERTS_KEYS)
        has_plain_width = self.is_of_family(*_PLAIN_WIDTH_FAMILIES)
        keys = (*_PLAIN_WIDTH_KEYS, *WIDTH_KEYS) if has_plain_width else WIDTH_KEYS
        width_key = self.first_key(*keys, *_PLAIN_WIDTH_KEYS)
        if experts_key is None or width_key is None or not self.has_experts:
            raise self.error(
                f"no mixture of experts that heurcache knows. {_GIVE_SIZES}, or --dense for its "
                "block-FP8 GEMMs."
            )
        is_known = has_plain_width or self.is_of_family(*_OTHER_KNOWN_FAMILIES)
        # In other families, a plain intermediate_size is often that of the dense layers.
        if not (is_known or width_key in WIDTH_KEYS or experts_key == "num_local_experts"):
            raise self.error(f"its family is not one that heurcache knows. {_GIVE_SIZES}.")

        found = []
        for experts, width in self._distinct_sizes(experts_key, width_key):
            notes = [f"{label(self._path)}: {experts_key} is {experts}, {width_key} is {width}"]
            if not is_known:
                notes.append(
                    "Its family is not a known one: check the name against the engine's warning."
                )
            if width_key == "ffn_hidden_size" and self.is_of_family("zaya"):
                width //= 2  # Zaya counts the gate and the up projection together.
            top_k, hidden = self._hint(_TOP_K_KEYS), self._hint(_HIDDEN_KEYS)
            found.append(MoeSizes(experts, width, experts_key, width_key, top_k, hidden, notes))
        return found

    def quantisation(self, *, of_experts: bool = True) -> Quantisation:
        """Return the format of the routed experts, or else that of the other linear layers."""
        source = self._path
        stated = self.get("quantization_config") or self.get("compression_config")
        side_file = self._path.parent / SIDE_FILE
        if not stated and str(self._path) != "-" and side_file.exists():
            source, stated = side_file, _read_object(side_file)
        try:
            if of_experts:
                # A quantised DeepSeek V4 has 4-bit experts unless it says otherwise.
                usual = "fp4" if stated and self.is_of_family("deepseekv4") else None
                check_expert_dtype("expert_dtype", self.get("expert_dtype", usual))
            return read_quantisation(stated, of_experts=of_experts) if stated else Quantisation()
        except InvalidInput as error:
            raise InvalidInput(f"{label(source)}: {error}") from None

    def share(self, key: str, size: int, tp: int) -> int:
        """Return one GPU's share of a size that `key` states."""
        if size % tp:
            raise self.error(f"--tp {tp} does not divide {key}, which is {size}")
        return size // tp

    def error(self, message: str) -> InvalidInput:
        """Return an error that names the file."""
        return InvalidInput(f"{label(self._path)}: {message}")

    def _distinct_sizes(self, experts_key: str, width_key: str) -> list[tuple[int, int]]:
        """Pair the two sizes. Either may be a list, with a size for each layer or modality."""
        columns = [self._values[experts_key], self._values[width_key]]
        count = max(len(column) if isinstance(column, list) else 1 for column in columns)
        for index, key in enumerate((experts_key, width_key)):
            column = columns[index]
            sizes = column if isinstance(column, list) else [column] * count
            are_sizes = all(type(size) is int and 0 < size <= MAX_SIZE for size in sizes)
            if not sizes or len(sizes) != count or not are_sizes:
                raise self.error(f"{key} is {brief(column)}, not a size. {_GIVE_SIZES}.")
            columns[index] = sizes
        return list(dict.fromkeys(zip(*columns, strict=True)))

    def _hint(self, keys: tuple[str, ...]) -> int | None:
        """Return a size that only sharpens predictions, or `None` if no single one is stated."""
        for key in keys:
            value = self._values.get(key)
            if value and not (isinstance(value, list) and value.count(value[0]) < len(value)):
                return self.size(key)
        return None


def _read_object(path: Path) -> dict[str, Any]:
    with open_text(path) as stream:
        text = stream.read(MAX_CHARS + 1)
    try:
        document = json.loads(text) if len(text) <= MAX_CHARS else None
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{label(path)}: not JSON: {error}") from None
    if not isinstance(document, dict):
        raise InvalidInput(
            f"{label(path)}: not a model's config: a JSON object of at most {MAX_CHARS} characters"
        )
    return document


def _simplified(name: object) -> str:
    """Spell `Glm4MoeForCausalLM`, `glm4_moe` and `glm4_moe_text` alike, as `glm4moe`."""
    stem = re.sub("For(?:CausalLM|ConditionalGeneration)$|_text$", "", str(name))
    return re.sub("[^a-z0-9]", "", stem.lower())
