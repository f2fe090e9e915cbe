"""The timings of one layer on disk, from which a later run resumes.

The file has JSON lines. The first holds the format's version and the setup, which is everything
that the times depend on. Each later line is one timing. A digest of the setup is part of the
file's name, so another GPU, engine or Triton starts a new file and leaves the old one alone.
"""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from heurcache._runtime.files import open_text
from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput
from heurcache.export.measure.layer import MoeLayer
from heurcache.export.measure.timer import Config, Timing
from heurcache.formats.appending import LineFile, open_line_file

FOLDER = "timings"
FORMAT_VERSION = 1
MAX_BYTES = 2**27

_VERSION_KEY = "heurcache_moe_timings"
_DIGEST_CHARS = 12
_MAX_FAILURE_CHARS = 300


class Entry(NamedTuple):
    """One timing of one configuration."""

    tokens: int
    config: Config
    timing: Timing


class TimingLog:
    """An open file of timings, which no other run can use until it is closed."""

    def __init__(self, file: LineFile, setup: Mapping[str, Any]) -> None:
        self.path = Path(file.path)
        self._file = file
        # What earlier runs left, and how many of their lines were cut short or damaged.
        self.earlier: list[Entry] = []
        self.damaged_count = 0
        if file.size() > MAX_BYTES:
            raise InvalidInput(f"{self.path}: it is larger than the limit of {MAX_BYTES} bytes")
        with open_text(self.path) as stream:
            lines = [line for line in stream if line.strip()]
        if lines:
            self._check_header(lines[0], setup)
        else:
            self._append({_VERSION_KEY: FORMAT_VERSION, "setup": setup})
        for line in lines[1:]:
            if entry := _read_entry(line):
                self.earlier.append(entry)
            else:
                self.damaged_count += 1

    def add(self, entry: Entry) -> None:
        """Write a timing. It survives from then on, even if this process is killed."""
        timing = entry.timing
        record: dict[str, Any] = {"tokens": entry.tokens, "config": dict(entry.config)}
        if timing.failure is None:
            record["time_ms"] = timing.time_ms
        else:
            record |= {"failure": timing.failure[:_MAX_FAILURE_CHARS], "wrong": timing.is_wrong}
        self._append(record)

    def _append(self, record: Mapping[str, Any]) -> None:
        self._file.append(f"{json.dumps(record)}\n".encode())

    def _check_header(self, line: str, setup: Mapping[str, Any]) -> None:
        header = _read_object(line)
        version = header.get(_VERSION_KEY)
        if version is not None and version != FORMAT_VERSION:
            raise InvalidInput(
                f"{self.path}: its format is version {brief(version)}, and this heurcache reads "
                f"version {FORMAT_VERSION}. Upgrade heurcache, or move the file away."
            )
        if version is None or header.get("setup") != setup:
            raise InvalidInput(
                f"{self.path}: line 1 does not describe this layer, GPU and engine. "
                "Move the file away to measure afresh."
            )


@contextmanager
def open_log(folder: Path, layer: MoeLayer, versions: Mapping[str, str]) -> Iterator[TimingLog]:
    """Open or start a layer's timings under the output folder. Raises `InvalidInput`."""
    setup = {
        "file": str(layer.name),
        "hidden": layer.hidden,
        "top_k": layer.top_k,
        "total_experts": layer.total_experts,
        **versions,
    }
    digest = hashlib.sha256(json.dumps(setup, sort_keys=True).encode()).hexdigest()
    stem = str(layer.name).removesuffix(".json")
    path = folder / FOLDER / f"{stem}.{digest[:_DIGEST_CHARS]}.jsonl"
    with open_line_file(path) as file:
        if not file.try_lock():
            raise InvalidInput(f"{path}: another run is measuring this layer now")
        yield TimingLog(file, setup)


def is_config(value: object) -> bool:
    """Say whether a value from a JSON file could be a row: a mapping of single values."""
    if not isinstance(value, dict) or not value:
        return False
    return not any(isinstance(item, (list, dict)) for item in value.values())


def _read_object(line: str) -> dict[str, Any]:
    """Return a line's JSON object, or an empty one if it holds anything else."""
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _read_entry(line: str) -> Entry | None:
    record = _read_object(line)
    tokens, config = record.get("tokens"), record.get("config", {})
    if type(tokens) is not int or not is_config(config):
        return None
    if isinstance(failure := record.get("failure"), str):
        return Entry(tokens, config, Timing(failure=failure, is_wrong=bool(record.get("wrong"))))
    time_ms = record.get("time_ms")
    if isinstance(time_ms, float) and 0 < time_ms < math.inf:
        return Entry(tokens, config, Timing(time_ms))
    return None
