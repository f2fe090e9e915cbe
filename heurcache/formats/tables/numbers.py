"""Numbers as spreadsheets spell them: decimal commas, grouped thousands, a unit after them."""

import re
from collections.abc import Iterable

from heurcache.families.table.values import Value, is_number, plain

MINUS = "\N{MINUS SIGN}"
_SPACES = (
    " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
)
_WITH_UNIT = re.compile(r"(.*[0-9])\s?(%|[^\W\d_]{1,12})")
_EITHER = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")


def _pattern(mark: str, group: str) -> re.Pattern[str]:
    whole = rf"[1-9][0-9]{{0,2}}(?:[{group}{_SPACES}][0-9]{{3}})+|[0-9]*"
    return re.compile(rf"[+{MINUS}-]?(?:{whole})(?:[{mark}][0-9]+)?(?:[eE][+-]?[0-9]+)?")


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_TO_POINT = {
    ".": str.maketrans(MINUS, "-", "," + _SPACES),
    ",": str.maketrans(MINUS + ",", "-.", "." + _SPACES),
}


def split_unit(cell: str) -> tuple[str, str]:
    """Split `3.1%` or `12 us` into the number's text and the unit, which may be empty."""
    match = _WITH_UNIT.fullmatch(cell) if cell and not cell[-1].isdigit() else None
    return (match[1], match[2]) if match else (cell, "")


def number(text: str, mark: str) -> int | float | None:
    """Read a number whose decimal mark is `mark`; `None` if it is not one."""
    value: Value = None
    if mark == "." or "." not in text:
        value = plain(text)
    if not is_number(value) and _PATTERNS[mark].fullmatch(text):
        value = plain(text.translate(_TO_POINT[mark]))
    return value if isinstance(value, (int, float)) else None


def reads_both_ways(text: str) -> bool:
    """Say whether `text` is like 1,024: a fraction, or a thousand times as much."""
    return bool(_EITHER.fullmatch(text))


def decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the decimal mark of the first cell that reads only one way, if there is one."""
    for cell in cells:
        if "." in cell or "," in cell:
            text = split_unit(cell.strip())[0]
            marks = [mark for mark in _PATTERNS if number(text, mark) is not None]
            if len(marks) == 1:
                return marks[0]
    return None
