"""Reading numbers as spreadsheets write them: with decimal commas, grouped thousands or a unit."""

import re
from collections.abc import Sequence

from heurcache.families.table.values import Value, is_number, plain

_DECIMAL_MARKS = (".", ",")
_MINUS = "\N{MINUS SIGN}"
# Some locales group thousands with a space or an apostrophe, whichever the decimal mark is.
_GROUP_SEPARATORS = (
    " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
)
_NUMBER_WITH_UNIT = re.compile(r"(.*[0-9])\s?(%|[^\W\d_]{1,12})")
_AMBIGUOUS_NUMBER = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_LIST_OF_SIZES = re.compile(r"[1-9][0-9]{0,3}(?:,[1-9][0-9]{0,3}){1,7}")
_USUAL_TILE_SIZES = (16, 32, 64, 128, 256, 512)


def _number_pattern(decimal_mark: str, group_mark: str) -> re.Pattern[str]:
    sign = rf"[+{_MINUS}-]?"
    grouped_digits = rf"[1-9][0-9]{{0,2}}(?:[{group_mark}{_GROUP_SEPARATORS}][0-9]{{3}})+"
    fraction = rf"(?:[{decimal_mark}][0-9]+)?"
    exponent = r"(?:[eE][+-]?[0-9]+)?"
    return re.compile(rf"{sign}(?:{grouped_digits}|[0-9]*){fraction}{exponent}")


# For each decimal mark: what a number looks like, and how to respell it as Python would write it.
_PATTERN_BY_MARK = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
_TRANSLATION_BY_MARK = {
    ".": str.maketrans(_MINUS, "-", "," + _GROUP_SEPARATORS),
    ",": str.maketrans(_MINUS + ",", "-.", "." + _GROUP_SEPARATORS),
}


def split_unit(cell: str) -> tuple[str, str]:
    """Split a cell such as `3.1%` or `12 us` into its number and its unit, which may be empty."""
    if cell and not cell[-1].isdigit() and (match := _NUMBER_WITH_UNIT.fullmatch(cell)):
        return match[1], match[2]
    return cell, ""


def parse_number(text: str, decimal_mark: str) -> int | float | None:
    """Read a number that is written with this decimal mark. Return `None` if it is not one."""
    value: Value = None
    if decimal_mark == "." or "." not in text:
        value = plain(text)
    if not is_number(value) and _PATTERN_BY_MARK[decimal_mark].fullmatch(text):
        value = plain(text.translate(_TRANSLATION_BY_MARK[decimal_mark]))
    return value if isinstance(value, (int, float)) else None


def could_be_number(text: str) -> bool:
    """Say whether `text` is a number under either decimal mark."""
    return any(parse_number(text, mark) is not None for mark in _DECIMAL_MARKS)


def is_ambiguous(text: str) -> bool:
    """Say whether `text` is like `1,024`, which could mean about one or about a thousand."""
    return _AMBIGUOUS_NUMBER.fullmatch(text) is not None


def decimal_marks(cells: Sequence[str]) -> list[str]:
    """Return the decimal marks that the unambiguous cells show, in the order of first sight."""
    found: list[str] = []
    for cell in cells:
        if ("." in cell and "." not in found) or ("," in cell and "," not in found):
            text, _ = split_unit(cell.strip())
            possible = [mark for mark in _DECIMAL_MARKS if parse_number(text, mark) is not None]
            if len(possible) == 1 and possible[0] not in found:
                found.append(possible[0])
    return found


def are_tiles(cells: Sequence[str]) -> bool:
    """Say whether the cells with commas are tiles like `128,256`, not numbers like `8,192`."""
    with_commas = [cell for cell in cells if "," in cell]
    if not with_commas or not all(map(_LIST_OF_SIZES.fullmatch, with_commas)):
        return False
    tile_count = sum(map(_looks_like_tile, with_commas))
    # Grouped thousands seldom look like a tile by chance, so among them one tile is enough. Many
    # fractions do, such as 1,16, so among other cells it takes a majority.
    if all(map(_has_grouped_thousands, with_commas)):
        return tile_count > 0
    return 2 * tile_count > len(with_commas)


def _has_grouped_thousands(cell: str) -> bool:
    return _PATTERN_BY_MARK["."].fullmatch(cell) is not None


def _looks_like_tile(cell: str) -> bool:
    if _has_grouped_thousands(cell) and int(cell.replace(",", "")) % 1024 == 0:
        return False  # A cell such as 8,192 is more likely a round size than a tile.
    sizes = [int(part) for part in cell.split(",")]
    return all(size % 8 == 0 for size in sizes) or sizes[-1] in _USUAL_TILE_SIZES
