"""Inductor's AutoHeuristic log: a line of JSON, then CSV of features, choice and feedback."""

import re
from collections.abc import Iterator
from typing import Any

from heurcache.formats.tuners.base import (
    DAMAGED,
    Run,
    Tuner,
    TunerFile,
    cells_of,
    milliseconds,
    row_of,
)

_AMD_SHARED_BYTES = (65536, 163840)
# As the autotune log spells them.
_SPELLINGS = {"type": "choice", "numstages": "num_stages", "numwarps": "num_warps"}


def _runs(source: TunerFile) -> Iterator[Run]:
    kernel, device, header = "", "", []
    for line in source.lines():
        if line.lstrip().startswith("{"):  # Logs joined with `cat` have several.
            metadata = source.json(line)
            kernel, device = str(metadata.get("name", "")), _device(metadata)
        elif {"choice", "feedback"} <= set(cells := cells_of(line)):
            header = cells
        elif any(cells):
            row = row_of(header, cells)
            # A whole time has a fraction, so `12` with no line end is what is left of 125.5.
            if not row or not (line.endswith("\n") or re.search(r"inf$|\.[0-9]*[1-9]", cells[-1])):
                source.skipped[DAMAGED] += 1
                continue
            choice, time = row.pop("choice", ""), row.pop("feedback", "")
            yield Run(kernel, row, _config(choice), milliseconds(time), device)


def _device(metadata: dict[str, Any]) -> str:
    match metadata.get("device_capa"):
        case [int(major), int(minor)]:
            # ROCm gives its devices capabilities too, such as 9.0 for gfx90a.
            if major >= 9 and metadata.get("shared_memory") in _AMD_SHARED_BYTES:
                return f"AMD, capability {major}.{minor}"
            return f"sm{major}{minor}"
    return ""


def _config(choice: str) -> dict[str, str]:
    other, *parts = re.split(r"(?:^|_)([A-Za-z-]+)=", choice)
    pairs = zip(parts[::2], parts[1::2], strict=True)
    return {"choice": other} | {_SPELLINGS.get(k, k.replace("-", "_")): v for k, v in pairs}


AUTOHEURISTIC = Tuner("AutoHeuristic log", (r'"numerical_features"\s*:',), _runs, starts_with="{")
