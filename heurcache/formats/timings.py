"""The table of timings that `heurcache tune` writes.

It is JSON Lines with one result on each line, and it is only ever appended to. Each line names its
format and its device, so tables can be joined with `cat` and filtered with `grep`.
"""

import json
import math
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from heurcache._runtime.files import StrPath, label, open_text
from heurcache._runtime.text import brief
from heurcache.devices.names import parse_arch
from heurcache.errors import HeurcacheError, InvalidInput
from heurcache.families.base import Record
from heurcache.families.conv import CONV
from heurcache.families.conv.problem import ConvProblem, from_key
from heurcache.formats.appending import LineFile, open_line_file
from heurcache.formats.base import Dataset, Format, ReadOptions
from heurcache.formats.device_choice import matching_devices

FORMAT_KEY = "heurcache_timings"  # Every line starts with this key. Its value is the version.
FORMAT_VERSION = 1
OK = "ok"
MAX_LINE_CHARS = 2**16
MAX_NOTE_CHARS = 500

_MAX_TIME_MS = 1e30
_PREFIX_BYTES = 4096


class Device(NamedTuple):
    """The device that a result was timed on. Timings compare only if both fields are equal."""

    arch: str
    name: str

    def __str__(self) -> str:
        return f"{self.name} ({self.arch})"


class Result(NamedTuple):
    """The outcome of timing one kernel on one problem.

    `status` is `ok`, `wrong`, `error`, `timeout` or `crash`. `time_ms` is infinite unless the
    status is `ok`.
    """

    device: Device
    problem: ConvProblem
    kernel: str
    status: str
    time_ms: float = math.inf
    note: str = ""


class Results:
    """The results in a table, by device, problem and kernel.

    `skipped` counts the table's torn or damaged lines.
    """

    def __init__(self) -> None:
        self.results: dict[Device, dict[ConvProblem, dict[str, Result]]] = {}
        self.skipped = 0
        self._first_skipped_line = 0

    def add(self, result: Result) -> None:
        """Add a result. It replaces an earlier one, except that of two times the shorter stays."""
        by_kernel = self.results.setdefault(result.device, {}).setdefault(result.problem, {})
        earlier = by_kernel.get(result.kernel)
        if earlier is None or result.status != OK or result.time_ms < earlier.time_ms:
            by_kernel[result.kernel] = result

    def of(self, device: Device, problem: ConvProblem) -> dict[str, Result]:
        """Return the results of one problem on one device, by kernel."""
        return self.results.get(device, {}).get(problem, {})

    def skip_line(self, line_number: int) -> None:
        """Count a line that could not be read."""
        if not self.skipped:
            self._first_skipped_line = line_number
        self.skipped += 1

    def damage(self) -> str:
        """Describe the lines that were skipped. The text is empty if there were none."""
        if not self.skipped:
            return ""
        return (
            f"skipped {self.skipped} torn or damaged lines, "
            f"the first at line {self._first_skipped_line}"
        )


class _TimingsFormat:
    def accepts(self, prefix: str) -> bool:
        return f'"{FORMAT_KEY}"' in prefix

    def read(self, paths: Sequence[str], options: ReadOptions) -> list[Dataset]:
        datasets = [read_timings(path, options.device) for path in paths]
        file_by_device = {
            Device(str(dataset.device), str(dataset.device_name)): dataset.sources[0]
            for dataset in datasets
        }
        if len(file_by_device) > 1:
            raise InvalidInput(
                "timings from unlike devices are never mixed: "
                + "; ".join(f"{path} is from {device}" for device, path in file_by_device.items())
            )
        return datasets


TIMINGS: Format = _TimingsFormat()


def read_timings(path: StrPath, device: str | None = None) -> Dataset:
    """Read the timings of one device. Raises `InvalidInput`.

    If the table holds several devices, `device` must be the name of one, or part of its name.
    """
    table = read_results(path)
    if not table.results:
        raise InvalidInput(
            f"{label(path)}: it holds no result of `heurcache tune`, which writes one JSON object "
            f"a line; {table.damage() or 'it is empty'}"
        )
    chosen = _choose_device(list(table.results), device, path)
    records = [
        Record(problem, tuple(by_kernel), tuple(result.time_ms for result in by_kernel.values()))
        for problem, by_kernel in table.results[chosen].items()
    ]

    times_ms = [time_ms for record in records for time_ms in record.times_ms or ()]
    summary = f"{label(path)}: {len(records)} problems, {len(times_ms)} results from {chosen.name}"
    if failures := times_ms.count(math.inf):
        summary += f", {failures} failed"
    if table.skipped:
        summary += f"; {table.damage()}"
    return Dataset(
        family=CONV,
        sources=(label(path),),
        solver=None,
        records=records,
        device=parse_arch(chosen.arch),
        skipped={"torn or damaged line": table.skipped} if table.skipped else {},
        summary=summary,
        names_devices=True,
        device_name=chosen.name,
    )


def _choose_device(devices: list[Device], wanted: str | None, path: StrPath) -> Device:
    """Return the device that `wanted` names, or the only device. Raises `InvalidInput`."""
    matches = devices
    if wanted is not None:
        matches = matching_devices(wanted, devices, short_name=lambda device: device.name)
    if len(matches) != 1:
        cause = "timings from unlike devices are never mixed" if matches else "no such device"
        raise InvalidInput(
            f"{label(path)}: {cause}. Choose with --device among: {'; '.join(map(str, devices))}"
        )
    return matches[0]


def read_results(path: StrPath) -> Results:
    """Read every result in a table, skipping and counting lines that are torn or damaged."""
    table = Results()
    problem_by_key: dict[str, ConvProblem] = {}
    with open_text(path) as stream:
        for line_number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_CHARS), ""), 1):
            if len(line) == MAX_LINE_CHARS:
                raise InvalidInput(f"{label(path)}: line {line_number} is too long for a timing")
            if not line.strip():
                continue
            try:
                row = json.loads(line.strip().lstrip("\N{BYTE ORDER MARK}\0"))
                version = row[FORMAT_KEY]
                if version == FORMAT_VERSION:
                    table.add(_parse_result(row, problem_by_key))
                    continue
            except (HeurcacheError, ValueError, LookupError, TypeError, RecursionError):
                version = None
            if type(version) is int:
                raise InvalidInput(
                    f"{label(path)}: line {line_number} has format {brief(version)}, but this "
                    f"release reads {FORMAT_VERSION}. Upgrade heurcache."
                )
            table.skip_line(line_number)
    return table


def _parse_result(row: dict[str, Any], problem_by_key: dict[str, ConvProblem]) -> Result:
    """Read one line's object. `problem_by_key` caches the problems that were already parsed."""
    texts = [row[field] for field in ("arch", "device", "problem", "kernel", "status")]
    if not all(isinstance(text, str) and text for text in texts):
        raise TypeError("a field is empty or is not text")
    arch, device_name, key, kernel, status = map(sys.intern, texts)
    time_ms = math.inf
    if status == OK:
        time_ms = row["time_ms"]
        if type(time_ms) not in (int, float) or not 0 < time_ms < _MAX_TIME_MS:
            raise ValueError("the time is impossible")
    if key not in problem_by_key:
        problem_by_key[key] = from_key(key)
    device = Device(str(parse_arch(arch)), device_name)
    note = str(row.get("note", ""))
    return Result(device, problem_by_key[key], kernel, status, float(time_ms), note)


class ResultWriter:
    """Appends results to a file. `table` holds the file's results, old and new."""

    def __init__(self, file: LineFile) -> None:
        self._file = file
        prefix = file.read_start(_PREFIX_BYTES)
        # A kill may have torn the very first line before its first key was complete.
        is_empty_or_torn = f'{{"{FORMAT_KEY}"'.encode().startswith(prefix.strip())
        if FORMAT_KEY.encode() not in prefix and not is_empty_or_torn:
            raise InvalidInput(
                f"{file.path}: it exists and is not a plain UTF-8 table of timings, so it is left "
                "alone. Name another output."
            )
        self.table = read_results(file.path)

    def append(self, result: Result) -> None:
        """Add a result to the file and to `table`. Raises `InvalidInput` if the write fails."""
        row = {
            FORMAT_KEY: FORMAT_VERSION,
            "arch": result.device.arch,
            "device": result.device.name,
            "problem": result.problem.key,
            "kernel": result.kernel,
            "status": result.status,
            "time_ms": result.time_ms if result.status == OK else None,
        }
        if result.note:
            row["note"] = result.note[:MAX_NOTE_CHARS]
        self._file.append(json.dumps(row, allow_nan=False).encode() + b"\n")
        self.table.add(result)


@contextmanager
def appending(path: StrPath) -> Iterator[ResultWriter]:
    """Open or create a table of timings, and keep other writers out until the block ends.

    Each result reaches the operating system as soon as it is appended.
    """
    if os.fspath(path) == "-" or (os.path.exists(path) and not os.path.isfile(path)):
        raise InvalidInput(f"{path}: the table of timings must be a regular file")
    with open_line_file(path) as file:
        if not file.try_lock():
            raise InvalidInput(f"{path}: another `heurcache tune` is writing to it")
        yield ResultWriter(file)
        file.sync()
