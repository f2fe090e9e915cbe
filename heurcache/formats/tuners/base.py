"""What the readers of all tuners share.

A `Tuner` describes one program's kind of file. Its reader takes a `TunerFile` and yields `Run`s.
"""

import csv
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from heurcache._runtime.files import label, open_text
from heurcache._runtime.sharing import FrozenDict
from heurcache.errors import InvalidInput

MAX_JSON_CHARS = 2**29
MAX_LINE_CHARS = 2**16  # A longer line in a log is some other program's, and is read in pieces.

FAILED = math.inf  # The time of a run that failed or gave a wrong result.
DAMAGED = "torn or damaged"  # A cause in `TunerFile.skipped`.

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
    """

    def __init__(self, path: str, name: str) -> None:
        self.path = path
        self.name = name
        self.skipped: Counter[str] = Counter()
        self.notes: set[str] = set()

    def error(self, message: str) -> InvalidInput:
        """Return an error that names this file."""
        return InvalidInput(f"{label(self.path)}: {message}")

    def lines(self) -> Iterator[str]:
        """Yield the lines, without terminal colours but with their line ends.

        A last line that lacks its line end may have been cut short.
        """
        with open_text(self.path) as stream:
            while line := stream.readline(MAX_LINE_CHARS):
                yield _ANSI_ESCAPE.sub("", line).removeprefix("\N{BYTE ORDER MARK}")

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


def parse_time_ms(time: object, ms_per_unit: float = 1) -> float:
    """Return a time in milliseconds, or `FAILED` if it is not a positive, plausible number."""
    if isinstance(time, bool) or not isinstance(time, int | float | str):
        return FAILED
    try:
        number = float(time.replace(",", ".") if isinstance(time, str) else time)
    except (ValueError, OverflowError):
        return FAILED
    if not 0 < number < _MAX_TIME_MS:
        return FAILED
    if ms_per_unit == 1:
        return number
    # Rounding to 15 digits removes the noise that the multiplication leaves in the last digit.
    return float(f"{number * ms_per_unit:.15g}")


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
