"""One tuned file of vLLM or SGLang. Its name describes a layer, and it has a row a batch size."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from heurcache.errors import InvalidInput
from heurcache.families.serving import BLOCK_GEMM, FUSED_MOE
from heurcache.families.serving.launch import KEYS, with_defaults
from heurcache.families.serving.layer import HALF, MAX_SIZE, SGLANG, VLLM, Layer, read_layer

# The content of a file: a configuration for each number of tokens.
Rows = Mapping[int, Mapping[str, Any]]

MAX_CHARS = 2**20
MAX_FILES = 20_000

_SIZE = "[0-9]{1,8}"
_FILE_NAME = re.compile(
    rf"(?:E=(?P<experts>{_SIZE}),N=(?P<width>{_SIZE})|N=(?P<n>{_SIZE}),K=(?P<k>{_SIZE}))"
    r",device_name=(?P<device>[^,]*?)(?:,dtype=(?P<dtype>\w+?))?"
    rf"(?:,block_shape=\[(?P<block_n>{_SIZE}),(?P<space> ?)(?P<block_k>{_SIZE})\])?"
    r"(?P<per_channel>,per_channel_quant=True)?(?P<down>_down)?\.json(?:\.(?:gz|bz2|xz))?$"
)
# Only SGLang keeps its files in folders such as triton_3_4_0.
_ENGINE_IN_PATH = "vllm|sglang|triton_[0-9]+_[0-9]"
_TRITON_VERSION = re.compile("triton_([0-9]{1,4})_([0-9]{1,4})_([0-9]{1,4})")
_OLD_DTYPES = {"float8": "fp8_w8a8", "bf16": HALF}


class FileName(NamedTuple):
    """All that an engine looks a file up by. `str` spells it as that engine does.

    The file of a MoE layer has `experts`, and the file of a dense GEMM has `k` instead.
    """

    engine: str
    device: str
    n: int
    experts: int | None = None
    k: int | None = None
    dtype: str = HALF
    block_n: int = 0
    block_k: int = 0
    per_channel: bool = False
    down: bool = False

    @property
    def solver(self) -> str:
        """The kernel that the file is for."""
        return BLOCK_GEMM if self.experts is None else FUSED_MOE

    @property
    def has_block(self) -> bool:
        """Whether the weights are quantised in blocks."""
        return bool(self.block_n and self.block_k)

    def __str__(self) -> str:
        if self.experts is None:
            parts = [f"N={self.n}", f"K={self.k}"]
        else:
            parts = [f"E={self.experts}", f"N={self.n}"]
        parts.append(f"device_name={self.device}")
        if self.dtype != HALF:
            parts.append(f"dtype={self.dtype}")
        if self.has_block:
            space = " " if self.engine == SGLANG else ""
            parts.append(f"block_shape=[{self.block_n},{space}{self.block_k}]")
        if self.per_channel:
            parts.append("per_channel_quant=True")
        suffix = "_down" if self.down else ""
        return f"{','.join(parts)}{suffix}.json"

    def layer(self, m: int) -> Layer:
        """Return the problem of this layer at `m` tokens. Raises `InvalidProblem`."""
        stated = {name: value for name, value in self._asdict().items() if value is not None}
        return read_layer({**stated, "m": m})


def read_name(path: str) -> FileName | None:
    """Read the name of a tuned file, or return `None` if it is not named like one."""
    match = _FILE_NAME.search(re.split(r"[/\\]", path)[-1])
    if not match:
        return None
    dtype = match["dtype"] or HALF
    return FileName(
        engine=_engine_of(path, match),
        device=match["device"],
        n=int(match["width"] or match["n"]),
        experts=int(match["experts"]) if match["experts"] else None,
        k=int(match["k"]) if match["k"] else None,
        dtype=_OLD_DTYPES.get(dtype, dtype),
        block_n=int(match["block_n"] or 0),
        block_k=int(match["block_k"] or 0),
        per_channel=bool(match["per_channel"]),
        down=bool(match["down"]),
    )


def triton_version_of(path: str) -> list[int]:
    """Return the version of Triton that a file's folders name, or an empty list."""
    versions = _TRITON_VERSION.findall(path)
    return [int(number) for number in versions[-1]] if versions else []


def read_document(text: str, path: str) -> dict[str, Any]:
    """Return a file's JSON object, whatever it holds. Raises `InvalidInput`."""
    if len(text) > MAX_CHARS:
        raise InvalidInput(f"{path}: it is longer than the limit of {MAX_CHARS} characters")
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{path}: its JSON is damaged or cut short: {error}") from None
    if not isinstance(document, dict):
        raise InvalidInput(f"{path}: it is not a JSON object of batch sizes")
    return document


def rows_in(document: Mapping[str, Any]) -> dict[int, Any]:
    """Return a file's entries by batch size, whatever they hold."""
    return {int(m): row for m, row in document.items() if re.fullmatch(_SIZE, m)}


def read_rows(text: str, path: str) -> dict[int, Any]:
    """Return the entries in a file's text by batch size. Raises `InvalidInput`."""
    return rows_in(read_document(text, path))


def complete_rows(entries: Mapping[int, Any]) -> Rows:
    """Return the rows that have every key that a launch needs, and only whole numbers in range."""
    return {m: row for m, row in entries.items() if 0 < m <= MAX_SIZE and _is_complete(row)}


def nearest_count(rows: Rows, m: int) -> int:
    """Return the token count of the row that either engine uses for `m` tokens."""
    return min(rows, key=lambda count: abs(count - m))


def rows_text(rows: Rows) -> str:
    """Return the text of a file.

    Its only keys are batch sizes, because three of the engines' four loaders fail on any other.
    """
    return json.dumps({str(m): dict(row) for m, row in rows.items()}, indent=4) + "\n"


def _is_complete(row: object) -> bool:
    if not isinstance(row, dict):
        return False
    config = with_defaults(row, is_amd=False)
    has_every_key = all(type(config.get(key)) is int for key in KEYS)
    return has_every_key and all(
        isinstance(value, int) and 0 <= value <= MAX_SIZE for value in row.values()
    )


def _engine_of(path: str, name: re.Match[str]) -> str:
    """Tell the engine by how the name is spelt, or else by the innermost folder that shows it."""
    if name["block_n"]:
        return SGLANG if name["space"] else VLLM
    if name["per_channel"]:
        return SGLANG
    hints = re.findall(_ENGINE_IN_PATH, path.lower())
    return SGLANG if hints and hints[-1] != VLLM else VLLM
