"""What the readers of all tuners share.

A `Tuner` describes one program's kind of file. Its reader takes a `TunerFile` and yields `Run`s.
"""

import csv
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from heurcache._runtime.files import label, open_text
from heurcache._runtime.sharing import FrozenDict
from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput
from heurcache.formats.tables import numbers
from heurcache.formats.tables.times import FAILURE_WORDS
from heurcache.formats.tables.units import MS_PER_UNIT

MAX_JSON_CHARS = 2**29
MAX_LINE_CHARS = 2**16  # A longer line in a log is some other program's, and is read in pieces.

FAILED = math.inf  # The time of a run that failed or gave a wrong result.
# Causes in `TunerFile.skipped`.
DAMAGED = "torn or damaged"
UNREADABLE_TIME = "with an unreadable time"

_MAX_TIME_MS = 1e19  # Tuners that need a number for a failure write 1e20, or the largest float.
_ANSI_ESCAPE = re.compile(r"\x1b\[[0-9;]{0,20}[A-Za-z]")


class Run(NamedTuple):
    """One configuration that was tried on one problem.

    Attributes:
        kernel: The kernel's name. It is empty if the file does not name one.
        problem: The values that describe the problem. A value of `None` counts as absent.
        config: The values that describe the configuration, likewise.
        time_ms: The time, or `FAILED`. Only a winner may have `None`.
        device: The device as the file names it. It is empty if the file does not.
        is_winner: Whether this run won a search, of which the file kept nothing else.
        extra_cells: The file's other values for this run, which options such as `--where` can name.
        family: The name of the problem's family. It is empty for the family of plain tables.
    """

    kernel: str
    problem: Mapping[str, Any]
    config: Mapping[str, Any]
    time_ms: float | None
    device: str = ""
    is_winner: bool = False
    extra_cells: Mapping[str, Any] = FrozenDict()
    family: str = ""


class TunerFile:
    """A file that is being read, and what its reader has to tell the user about it.

    Attributes:
        path: The file's path.
        name: A short name that tells the file from the others that were given with it.
        skipped: How many entries the reader left out, by cause.
        notes: Remarks for the user.
        line_number: The number of the line that `lines` yielded last, or 0 if it was not used.
    """

    def __init__(self, path: str, name: str) -> None:
        self.path = path
        self.name = name
        self.skipped: Counter[str] = Counter()
        self.notes: set[str] = set()
        self.line_number = 0

    def error(self, message: str) -> InvalidInput:
        """Return an error that names this file."""
        return InvalidInput(f"{label(self.path)}: {message}")

    def lines(self) -> Iterator[str]:
        """Yield the lines, without terminal colours but with their line ends.

        A last line that lacks its line end may have been cut short.
        """
        with open_text(self.path) as stream:
            starts_line = True
            while line := stream.readline(MAX_LINE_CHARS):
                self.line_number += starts_line
                starts_line = line.endswith("\n")
                yield _ANSI_ESCAPE.sub("", line).removeprefix("\N{BYTE ORDER MARK}")

    def time_ms(self, time: object, unit: str = "ms", line_number: int = 0) -> float | None:
        """Return a run's time in milliseconds, or `FAILED` if the tuner marked it as a failure.

        Anything else says nothing about the run. It is counted as skipped and `None` is returned,
        so the caller leaves the run out. `line_number` defaults to the line that was read last.
        """
        time_ms = _parse_time_ms(time, unit)
        if time_ms is None:
            if not self.skipped[UNREADABLE_TIME]:
                line_number = line_number or self.line_number
                place = label(self.path) + (f", line {line_number}" if line_number else "")
                self.notes.add(f"{place}: cannot read {brief(time)} as a time")
            self.skipped[UNREADABLE_TIME] += 1
        return time_ms

    def text(self) -> str:
        """Return the whole file. Raises `InvalidInput` if it is too long."""
        with open_text(self.path) as stream:
            text = stream.read(MAX_JSON_CHARS + 1)
        if len(text) > MAX_JSON_CHARS:
            raise self.error(f"it is longer than the limit of {MAX_JSON_CHARS} characters")
        return text

    def parse_json(self, text: str) -> Any:
        """Parse JSON that came from this file. Raises `InvalidInput`."""
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            raise self.error(f"its JSON is damaged or cut short: {error}") from None
        except (ValueError, RecursionError):
            raise self.error("its JSON is nested too deeply, or a number is too long") from None


class Tuner(NamedTuple):
    """How to recognise and read one tuner's files.

    Attributes:
        name: What to call such a file in a message.
        signatures: Regular expressions that must all match, close together, somewhere in the file.
        read_runs: The reader.
        starts_with: The text that the file must start with, after any white space.
        remedy: What the user can do about such a file if it holds no run.
    """

    name: str
    signatures: tuple[str, ...]
    read_runs: Callable[[TunerFile], Iterable[Run]]
    starts_with: str = ""
    remedy: str = ""


def parse_number(text: str) -> float | None:
    """Read a number as a tuner prints it, or as a spreadsheet saves it again."""
    if "_" not in text:  # Python would take 1_0 for 10.
        with suppress(ValueError):
            return float(text)
    # No tuner groups thousands, so a lone comma is a decimal comma.
    for decimal_mark in (",", "."):
        if (number := numbers.parse_number(text.strip(), decimal_mark)) is not None:
            return None if isinstance(number, bool) else float(number)
    return None


def _parse_time_ms(time: object, unit: str) -> float | None:
    if time is None:  # JSON has no infinity, so some programs write null in its place.
        return FAILED
    if isinstance(time, str) and FAILURE_WORDS.search(time):
        return FAILED
    number = parse_number(time) if isinstance(time, str) else time
    if isinstance(number, bool) or not isinstance(number, int | float):
        return None
    if not 0 < number < _MAX_TIME_MS:
        return FAILED
    if unit == "ms":
        return float(number)
    # Rounding to 15 digits removes the noise that the multiplication leaves in the last digit.
    return float(f"{number * MS_PER_UNIT[unit]:.15g}")


def split_cells(line: str) -> list[str]:
    """Split a line of CSV, which a spreadsheet may have saved again with another separator."""
    separator = max(";\t|,", key=line.count)
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]


def name_cells(header: list[str], cells: list[str]) -> dict[str, str] | None:
    """Return the cells by column name, or `None` if there are too few or too many of them."""
    if any(header[len(cells) :]) or any(cells[len(header) :]):
        return None
    return dict(zip(header, cells, strict=False))


def without_defaults(problem: Mapping[str, Any], defaults: Mapping[str, object]) -> dict[str, Any]:
    """Leave out the values that equal their defaults, so that no ranking has to be given them."""
    return {
        name: value
        for name, value in problem.items()
        if name not in defaults or str(value) != str(defaults[name])
    }


def dense_gemm_layout(problem: Mapping[str, Any]) -> dict[str, int]:
    """Return the leading dimensions and strides that a BLAS GEMM has if nothing is padded."""
    sizes = [str(problem.get(name)) for name in ("m", "n", "k")]
    if not all(re.fullmatch("[0-9]{1,18}", size) for size in sizes):
        return {}
    m, n, k = map(int, sizes)
    layout = {
        "lda": m if problem.get("transA") == "N" else k,
        "ldb": k if problem.get("transB") == "N" else n,
        "stride_a": m * k,
        "stride_b": k * n,
    }
    for matrix in ("c", "d", "e"):  # These all have the shape of the product.
        layout[f"ld{matrix}"] = m
        layout[f"stride_{matrix}"] = m * n
    return layout
