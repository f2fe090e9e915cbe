"""The table that `heurcache tune` writes: JSON Lines, one result a line, only ever appended to.

Each line names its format and device, so tables can be joined with `cat` and cut with `grep`.
"""

import json
import math
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from heurcache._runtime.files import StrPath, label, open_text
from heurcache._runtime.text import brief
from heurcache.devices.names import parse_arch
from heurcache.errors import HeurcacheError, InvalidInput
from heurcache.families.base import Record
from heurcache.families.conv import CONV
from heurcache.families.conv.problem import ConvProblem, from_key
from heurcache.formats.base import Dataset, Format, ReadOptions

VERSION = 1
MARK = "heurcache_timings"
OK = "ok"
MAX_LINE = 2**16
MAX_NOTE = 500


class Device(NamedTuple):
    """Timings are comparable only if both fields are equal."""

    arch: str
    name: str

    def __str__(self) -> str:
        return f"{self.name} ({self.arch})"


class Result(NamedTuple):
    """`status` is `ok`, `wrong`, `error`, `timeout` or `crash`. Unless ok, `time_ms` is inf."""

    device: Device
    problem: ConvProblem
    kernel: str
    status: str
    time_ms: float = math.inf
    note: str = ""


class Results:
    """Results by device, problem and kernel. The later of two counts; of two times, the less."""

    def __init__(self) -> None:
        self.results: dict[Device, dict[ConvProblem, dict[str, Result]]] = {}
        self.skipped = self.first_skipped = 0

    def damage(self) -> str:
        """Describe the lines that were skipped, if any were."""
        text = (
            f"skipped {self.skipped} torn or damaged lines, the first at line {self.first_skipped}"
        )
        return text if self.skipped else ""

    def add(self, result: Result) -> None:
        kernels = self.results.setdefault(result.device, {}).setdefault(result.problem, {})
        earlier = kernels.get(result.kernel)
        if earlier is None or result.status != OK or result.time_ms < earlier.time_ms:
            kernels[result.kernel] = result

    def of(self, device: Device, problem: ConvProblem) -> dict[str, Result]:
        return self.results.get(device, {}).get(problem, {})


class _Timings:
    def claims(self, head: str) -> bool:
        return f'"{MARK}"' in head

    def read(self, paths: Sequence[str], options: ReadOptions) -> list[Dataset]:
        datasets = [read_timings(path, options.device) for path in paths]
        files = {Device(str(d.device), d.provenance["device"]): d.sources[0] for d in datasets}
        if len(files) > 1:
            raise InvalidInput(
                "timings from unlike devices are never mixed: "
                + "; ".join(f"{path} is from {device}" for device, path in files.items())
            )
        return datasets


TIMINGS: Format = _Timings()


def read_timings(path: StrPath, device: str | None = None) -> Dataset:
    """Read the table's only device, or the one whose name is or contains `device`."""
    table = read_results(path)
    if not table.results:
        raise InvalidInput(
            f"{label(path)}: it holds no result of `heurcache tune`, which writes one JSON object "
            f"a line; {table.damage() or 'it is empty'}"
        )
    found = list(table.results)
    if device is not None:
        exact = [one for one in found if device in (one.name, str(one))]
        found = exact or [one for one in found if device.lower() in str(one).lower()]
    if len(found) != 1:
        fault = "timings from unlike devices are never mixed" if found else "no such device"
        raise InvalidInput(
            f"{label(path)}: {fault}. Choose with --device among: "
            + "; ".join(map(str, table.results))
        )
    records = [
        Record(problem, tuple(kernels), tuple(result.time_ms for result in kernels.values()))
        for problem, kernels in table.results[found[0]].items()
    ]
    (arch, name), times = found[0], [time for one in records for time in one.times_ms or ()]
    summary = f"{label(path)}: {len(records)} problems, {len(times)} results from {name}"
    if failed := times.count(math.inf):
        summary += f", {failed} failed"
    if table.skipped:
        summary += f"; {table.damage()}"
    skipped = {"torn or damaged line": table.skipped} if table.skipped else {}
    return Dataset(
        CONV, (label(path),), None, records, parse_arch(arch), skipped, summary, {"device": name}
    )


def read_results(path: StrPath) -> Results:
    """Read every result. Lines that are torn or damaged are counted in `skipped`."""
    table = Results()
    problems: dict[str, ConvProblem] = {}
    with open_text(path) as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE), ""), 1):
            if len(line) == MAX_LINE:
                raise InvalidInput(f"{label(path)}: line {number} is too long for a timing")
            if not line.strip():
                continue
            try:
                row = json.loads(line.strip().lstrip("\ufeff\0"))
                version = row[MARK]
                if version == VERSION:
                    table.add(_result(row, problems))
                    continue
                if type(version) is not int:
                    raise TypeError
            except (HeurcacheError, ValueError, LookupError, TypeError, RecursionError):
                table.skipped += 1
                table.first_skipped = table.first_skipped or number
                continue
            raise InvalidInput(
                f"{label(path)}: line {number} has format {brief(version)}, but this release "
                f"reads {VERSION}. Upgrade heurcache."
            )
    return table


def _result(row: dict[str, Any], problems: dict[str, ConvProblem]) -> Result:
    texts = [row[field] for field in ("arch", "device", "problem", "kernel", "status")]
    if not all(isinstance(text, str) and text for text in texts):
        raise TypeError
    arch, device, key, kernel, status = map(sys.intern, texts)
    time_ms = row["time_ms"] if status == OK else math.inf
    if status == OK and not (type(time_ms) in (int, float) and 0 < time_ms < 1e30):
        raise ValueError
    if key not in problems:
        problems[key] = from_key(key)
    where = Device(str(parse_arch(arch)), device)
    return Result(where, problems[key], kernel, status, float(time_ms), str(row.get("note", "")))


class ResultWriter:
    """A table and its file, kept in step."""

    def __init__(self, path: StrPath, stream: IO[bytes]) -> None:
        self._path = path
        self._stream = stream
        stream.seek(0)
        head, opening = stream.read(4096), f'{{"{MARK}"'.encode()
        # A kill may have torn the very first line, even within its opening.
        if MARK.encode() not in head and not opening.startswith(head.strip()):
            raise InvalidInput(
                f"{path}: it exists and is not a plain UTF-8 table of timings, so it is left "
                "alone. Name another output."
            )
        self.table = read_results(path)
        stream.seek(-1 if head else 0, os.SEEK_END)
        self._lead = b"" if stream.read(1) in (b"", b"\n") else b"\n"

    def append(self, result: Result) -> None:
        row = {
            MARK: VERSION,
            "arch": result.device.arch,
            "device": result.device.name,
            "problem": result.problem.key,
            "kernel": result.kernel,
            "status": result.status,
            "time_ms": result.time_ms if result.status == OK else None,
        } | ({"note": result.note[:MAX_NOTE]} if result.note else {})
        line = self._lead + json.dumps(row, allow_nan=False).encode() + b"\n"
        self._lead = b"\n"  # Until the line is whole, so that the next never joins a torn one.
        with _writing(self._path):
            while line:
                line = line[self._stream.write(line) :]
        self._lead = b""
        self.table.add(result)


@contextmanager
def appending(path: StrPath) -> Iterator[ResultWriter]:
    """Open or create a table, for this process alone. Each result reaches the system at once."""
    if os.fspath(path) == "-" or (os.path.exists(path) and not os.path.isfile(path)):
        raise InvalidInput(f"{path}: the table of timings must be a regular file")
    with _writing(path):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        stream = open(path, "a+b", buffering=0)  # noqa: SIM115
    with stream:
        _lock(path, stream)
        yield ResultWriter(path, stream)
        with _writing(path):
            os.fsync(stream.fileno())


@contextmanager
def _writing(path: StrPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidInput(f"{path}: cannot write it: {error.strerror or error}") from error


def _lock(path: StrPath, stream: IO[bytes]) -> None:
    try:
        import fcntl

        fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InvalidInput(f"{path}: another `heurcache tune` is writing to it") from None
    except (ImportError, OSError):  # No locks here. Appended lines still stay whole.
        pass
