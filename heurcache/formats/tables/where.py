"""The row filters of `--where`, such as `err<5%` or `dtype=fp16,bf16`."""

import logging
import operator
import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput
from heurcache.families.table.values import folded, plain
from heurcache.formats.tables.numbers import parse_number
from heurcache.formats.tables.table import Column, Table

_INEQUALITIES = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_FILTER = re.compile(
    r"(?P<column>[^<>=!~]+)(?P<sign><=|>=|==|!=|!~|[<>=~])(?P<operand>.*)", re.DOTALL
)

_log = logging.getLogger(__name__)


class Filter(NamedTuple):
    """A test on one column.

    The sign `=` or `==` tests for any of a list of values, and `~` for part of the text. Both
    ignore letter case, and `!=` and `!~` are their opposites. The other signs compare numbers.
    """

    column: str
    sign: str
    operand: str

    def __str__(self) -> str:
        return f"{self.column}{self.sign}{self.operand}"

    def passes(self, table: Table) -> NDArray[np.bool_]:
        """Say for each row of the table whether it passes."""
        column = table.columns[self.column]
        if self.sign in ("~", "!~"):
            cell_matches = [self.operand.casefold() in cell.casefold() for cell in column.cells]
        elif self.sign in _INEQUALITIES:
            cell_matches = self._test_inequality(table, column)
        else:
            cell_matches = self._test_equality(table, column)
        row_matches = np.array(cell_matches, np.bool_)[column.codes]
        return ~row_matches if self.sign.startswith("!") else row_matches

    def _test_inequality(self, table: Table, column: Column) -> list[bool]:
        """Test each distinct cell. A cell that is not a number fails every inequality."""
        numbers = _numbers_in(table, column)
        if all(number is None for number in numbers):
            raise table.cell_error(column, 0, f"not a number, so --where {self} cannot test it")
        compare = _INEQUALITIES[self.sign]
        bound = self._in_scale_of(column, self.operand)
        return [number is not None and compare(number, bound) for number in numbers]

    def _test_equality(self, table: Table, column: Column) -> list[bool]:
        """Test each distinct cell. An operand with commas may be one value or a list of them."""
        operands = [self.operand, *self.operand.split(",")]
        wanted_values = {folded(plain(text)) for text in operands}
        wanted_numbers = {
            self._in_scale_of(column, text) for text in operands if _parse_operand(text) is not None
        }
        return [
            folded(value) in wanted_values or number in wanted_numbers
            for value, number in zip(table.values(column), _numbers_in(table, column), strict=True)
        ]

    def _in_scale_of(self, column: Column, operand: str) -> float:
        """Return a number in the column's own scale: 5% is 5 among percentages, or else 0.05."""
        number = _parse_operand(operand) or 0
        holds_percentages = any(cell.endswith("%") for cell in column.cells)
        if operand.endswith("%"):
            return number if holds_percentages else number / 100
        if holds_percentages and 0 < number < 1:
            _log.warning("%s holds percentages, so %s means %s%%", self.column, self, self)
        return number


def parse_filter(text: str) -> Filter:
    """Read a column's name, a sign and a value. Raises `InvalidInput`."""
    match = _FILTER.fullmatch(text.strip())
    if match is None:
        raise InvalidInput(
            f"--where {brief(text)} is not a test such as 'err<5%'. Write a column's name, then "
            "one of = != < <= > >= ~ !~, and then a value."
        )
    operand = match["operand"].strip()
    is_quoted = len(operand) > 1 and operand[0] == operand[-1] and operand[0] in "'\""
    if is_quoted:
        operand = operand[1:-1]
    if match["sign"] in _INEQUALITIES and _parse_operand(operand) is None:
        raise InvalidInput(
            f"--where {brief(text)}: {brief(operand)} is not a number. "
            "Give each test its own --where."
        )
    return Filter(match["column"].strip(), match["sign"], operand)


def _numbers_in(table: Table, column: Column) -> list[float | None]:
    """Return the number in each distinct cell, ignoring a percent sign."""
    decimal_mark = table.decimal_mark(column)
    return [parse_number(cell.removesuffix("%").strip(), decimal_mark) for cell in column.cells]


def _parse_operand(text: str) -> float | None:
    value = plain(text.removesuffix("%"))
    return value if isinstance(value, (int, float)) else None
