"""The types that the readers of all tuners share."""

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
MAX_LINE_CHARS = 2**16  # A longer line is some other program's, and is read in pieces.

FAILED = math.inf
DAMAGED = "torn or damaged"

_NEVER_MS = 1e19  # Tuners that need a number for a failure write 1e20, or the largest float.
_COLOUR = re.compile(r"\x1b\[[0-9;]{0,20}[A-Za-z]")


class Run(NamedTuple):
    """One configuration tried on one problem. A value of `None` is the same as none at all.

    `time_ms` is `FAILED` for a failure or a wrong result. A `winner` is all that the file kept of
    a search, and may lack a time. `cells` is what else options may name. `family` names the
    problem's family, where that is not a plain table's.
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
    """`name` tells it from the files given with it. `skipped` and `notes` reach the user."""

    def __init__(self, path: str, name: str) -> None:
        self.path, self.name = path, name
        self.skipped: Counter[str] = Counter()
        self.notes: set[str] = set()

    def error(self, what: str) -> InvalidInput:
        return InvalidInput(f"{label(self.path)}: {what}")

    def lines(self) -> Iterator[str]:
        """Give each line with its end, which only a last line that may be torn lacks."""
        with open_text(self.path) as stream:
            while line := stream.readline(MAX_LINE_CHARS):
                yield _COLOUR.sub("", line).removeprefix("\N{BYTE ORDER MARK}")

    def text(self) -> str:
        with open_text(self.path) as stream:
            text = stream.read(MAX_JSON_CHARS + 1)
        if len(text) > MAX_JSON_CHARS:
            raise self.error(f"it is longer than the limit of {MAX_JSON_CHARS} characters")
        return text

    def json(self, text: str) -> Any:
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            raise self.error(f"its JSON is damaged or cut short: {error}") from None
        except (ValueError, RecursionError):
            raise self.error("its JSON is nested too deeply, or a number is too long") from None


class Tuner(NamedTuple):
    """A file is this tuner's if it starts so, and has all the signatures.

    `remedy` says what to do about a file of it that holds no run.
    """

    name: str
    signatures: tuple[str, ...]
    read_runs: Callable[[TunerFile], Iterable[Run]]
    starts_with: str = ""
    remedy: str = ""


def milliseconds(time: object, unit_ms: float = 1) -> float:
    """Return a usable time, or else `FAILED`."""
    if isinstance(time, bool) or not isinstance(time, int | float | str):
        return FAILED
    try:
        number = float(time.replace(",", ".") if isinstance(time, str) else time)
    except (ValueError, OverflowError):
        return FAILED
    if not 0 < number < _NEVER_MS:
        return FAILED
    return number if unit_ms == 1 else float(f"{number * unit_ms:.15g}")


def cells_of(line: str) -> list[str]:
    """Split a line of CSV, which a spreadsheet may have saved again with another separator."""
    separator = max(";\t|,", key=line.count)
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]


def row_of(header: list[str], cells: list[str]) -> dict[str, str] | None:
    """Name the cells; `None` if there are too few or too many."""
    if any(header[len(cells) :]) or any(cells[len(header) :]):
        return None
    return dict(zip(header, cells, strict=False))


def without_usual(problem: Mapping[str, Any], usual: Mapping[str, object]) -> dict[str, Any]:
    """Leave out what has its usual value, so that nobody has to give it to get a ranking."""
    return {k: v for k, v in problem.items() if k not in usual or str(v) != str(usual[k])}


def dense_sizes(problem: Mapping[str, Any]) -> dict[str, int]:
    """Return the leading sizes and strides of a BLAS call whose matrices have no padding."""
    sizes = [str(problem.get(name)) for name in "mnk"]
    if not all(re.fullmatch("[0-9]{1,18}", size) for size in sizes):
        return {}
    m, n, k = map(int, sizes)
    lda = m if problem.get("transA") == "N" else k
    ldb = k if problem.get("transB") == "N" else n
    strides = {"stride_a": m * k, "stride_b": k * n} | {f"stride_{one}": m * n for one in "cde"}
    return {"lda": lda, "ldb": ldb, "ldc": m, "ldd": m, "lde": m, **strides}
