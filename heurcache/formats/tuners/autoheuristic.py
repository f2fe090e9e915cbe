"""Reading the log of Inductor's AutoHeuristic.

It starts with a line of JSON metadata. CSV follows, with a column for each feature, then `choice`,
and then `feedback`, which is the time.
"""

import re
from collections.abc import Iterator
from typing import Any

from heurcache.formats.tuners.base import (
    DAMAGED,
    Run,
    Tuner,
    TunerFile,
    name_cells,
    split_cells,
)

_AMD_SHARED_MEMORY_BYTES = (65536, 163840)
# The settings are renamed to match Inductor's autotune log.
_SETTING_NAMES = {"type": "choice", "numstages": "num_stages", "numwarps": "num_warps"}
# A complete time has a fraction, so a `12` without a line end may be what is left of 125.5.
_WHOLE_TIME = re.compile(r"inf$|\.[0-9]*[1-9]")


def _read_runs(file: TunerFile) -> Iterator[Run]:
    kernel, device = "", ""
    header: list[str] = []
    for line in file.lines():
        if line.lstrip().startswith("{"):  # Logs that were joined with `cat` have several of these.
            metadata = file.parse_json(line)
            kernel, device = str(metadata.get("name", "")), _device_name(metadata)
            continue
        cells = split_cells(line)
        if "choice" in cells and "feedback" in cells:
            header = cells
        elif any(cells):
            row = name_cells(header, cells)
            if not row or not (line.endswith("\n") or _WHOLE_TIME.search(cells[-1])):
                file.skipped[DAMAGED] += 1
                continue
            choice, time = row.pop("choice", ""), row.pop("feedback", "")
            if (time_ms := file.time_ms(time)) is not None:
                yield Run(kernel, row, _parse_config(choice), time_ms, device)


def _device_name(metadata: dict[str, Any]) -> str:
    match metadata.get("device_capa"):
        case [int(major), int(minor)]:
            # ROCm gives its devices compute capabilities too, such as 9.0 for gfx90a. The size of
            # the shared memory tells them from NVIDIA's.
            if major >= 9 and metadata.get("shared_memory") in _AMD_SHARED_MEMORY_BYTES:
                return f"AMD, capability {major}.{minor}"
            return f"sm{major}{minor}"
    return ""


def _parse_config(choice: str) -> dict[str, str]:
    """Read a choice such as `extern_mm` or `type=triton_BLOCK-M=16_numwarps=4`."""
    bare_name, *names_and_values = re.split(r"(?:^|_)([A-Za-z-]+)=", choice)
    config = {"choice": bare_name}
    for name, value in zip(names_and_values[::2], names_and_values[1::2], strict=True):
        config[_SETTING_NAMES.get(name, name.replace("-", "_"))] = value
    return config


AUTOHEURISTIC = Tuner(
    name="AutoHeuristic log",
    signatures=(r'"numerical_features"\s*:',),
    read_runs=_read_runs,
    starts_with="{",
)
