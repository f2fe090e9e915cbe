"""Numbers as spreadsheets spell them: decimal commas, grouped thousands, a unit after them."""

import re
from collections.abc import Sequence

from heurcache.families.table.values import Value, is_number, plain

MINUS = "\N{MINUS SIGN}"
_SPACES = (
    " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
)
_WITH_UNIT = re.compile(r"(.*[0-9])\s?(%|[^\W\d_]{1,12})")
_EITHER = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_LIST = re.compile(r"[1-9][0-9]{0,3}(?:,[1-9][0-9]{0,3}){1,7}")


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


def decimal_marks(cells: Sequence[str]) -> list[str]:
    """Return the decimal marks of the cells that read only one way, in order of first sight."""
    found: list[str] = []
    for cell in cells:
        if ("." in cell and "." not in found) or ("," in cell and "," not in found):
            text = split_unit(cell.strip())[0]
            marks = [mark for mark in _PATTERNS if number(text, mark) is not None]
            if len(marks) == 1 and marks[0] not in found:
                found += marks
    return found


def are_tiles(cells: Sequence[str]) -> bool:
    """Say whether the cells with commas are like `128,256`, and not like `8,192` or `0,5`."""
    lists = [cell for cell in cells if "," in cell]
    if not lists or not all(map(_LIST.fullmatch, lists)):
        return False
    likely = [_is_tile(one) for one in lists]
    # Few thousands look like a tile by chance, but many a fraction does, as 1,16 would.
    return (
        any(likely) if all(map(_PATTERNS["."].fullmatch, lists)) else 2 * sum(likely) > len(lists)
    )


def _is_tile(cell: str) -> bool:
    sizes = [int(part) for part in cell.split(",")]
    is_round_number = int(cell.replace(",", "")) % 1024 == 0 and _PATTERNS["."].fullmatch(cell)
    is_round = all(size % 8 == 0 for size in sizes) or sizes[-1] in (16, 32, 64, 128, 256, 512)
    return is_round and not is_round_number
