"""One of vLLM's or SGLang's files: a configuration for each batch size, under a telling name."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from heurcache.errors import InvalidInput
from heurcache.families.serving import BLOCK_GEMM, FUSED_MOE
from heurcache.families.serving.layer import HALF, SGLANG, VLLM, Layer, read_layer

Rows = Mapping[int, Mapping[str, Any]]

MAX_CHARS = 2**20

_SIZE = "[0-9]{1,8}"
_NAME = re.compile(
    rf"(?:E=(?P<experts>{_SIZE}),N=(?P<width>{_SIZE})|N=(?P<n>{_SIZE}),K=(?P<k>{_SIZE}))"
    r",device_name=(?P<device>[^,]*?)(?:,dtype=(?P<dtype>\w+?))?"
    rf"(?:,block_shape=\[(?P<block_n>{_SIZE}),(?P<space> ?)(?P<block_k>{_SIZE})\])?"
    r"(?P<per_channel>,per_channel_quant=True)?(?P<down>_down)?\.json(?:\.(?:gz|bz2|xz))?$"
)
_OLD_DTYPES = {"float8": "fp8_w8a8", "bf16": HALF}


class Name(NamedTuple):
    """All that an engine looks a file up by. It is of a dense GEMM if it has `k`, not `experts`."""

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
        return BLOCK_GEMM if self.experts is None else FUSED_MOE

    @property
    def shape(self) -> str:
        return f"N={self.n},K={self.k}" if self.experts is None else f"E={self.experts},N={self.n}"

    def __str__(self) -> str:
        parts = [self.shape, f"device_name={self.device}"]
        if self.dtype != HALF:
            parts.append(f"dtype={self.dtype}")
        if self.block_n and self.block_k:
            space = " " if self.engine == SGLANG else ""
            parts.append(f"block_shape=[{self.block_n},{space}{self.block_k}]")
        if self.per_channel:
            parts.append("per_channel_quant=True")
        return f"{','.join(parts)}{'_down' * self.down}.json"

    def layer(self, m: int) -> Layer:
        """Return the problem of `m` tokens. Raises `InvalidProblem`."""
        stated = {name: value for name, value in self._asdict().items() if value is not None}
        return read_layer({**stated, "m": m})


def read_name(path: str) -> Name | None:
    """Read a file's name. Its engine shows in how that is spelt, or else in the folders."""
    if not (match := _NAME.search(re.split(r"[/\\]", path)[-1])):
        return None
    signs = re.findall("vllm|sglang|triton_[0-9]+_[0-9]", path.lower())
    is_sglang = match["per_channel"] or (signs and signs[-1] != VLLM)
    if match["block_n"]:
        is_sglang = match["space"]
    dtype = match["dtype"] or HALF
    return Name(
        SGLANG if is_sglang else VLLM,
        match["device"],
        int(match["width"] or match["n"]),
        int(match["experts"]) if match["experts"] else None,
        int(match["k"]) if match["k"] else None,
        _OLD_DTYPES.get(dtype, dtype),
        int(match["block_n"] or 0),
        int(match["block_k"] or 0),
        bool(match["per_channel"]),
        bool(match["down"]),
    )


def read_rows(text: str, path: str) -> dict[int, Any]:
    """Return a file's entries by batch size, whatever they hold. Raises `InvalidInput`."""
    if len(text) > MAX_CHARS:
        raise InvalidInput(f"{path}: it is longer than the limit of {MAX_CHARS} characters")
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{path}: its JSON is damaged or cut short: {error}") from None
    if not isinstance(document, dict):
        raise InvalidInput(f"{path}: it is not a JSON object of batch sizes")
    return {int(m): row for m, row in document.items() if re.fullmatch(_SIZE, m)}


def rows_text(rows: Rows) -> str:
    """Write nothing but batch sizes: three of the engines' four loaders fail on any other key."""
    return json.dumps({str(m): dict(row) for m, row in rows.items()}, indent=4) + "\n"
