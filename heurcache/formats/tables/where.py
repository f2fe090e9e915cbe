"""Row filters, such as `err<5%` or `dtype=fp16,bf16`."""

import logging
import operator
import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput
from heurcache.families.table.values import folded, plain
from heurcache.formats.tables import numbers
from heurcache.formats.tables.table import Table

_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_FILTER = re.compile(r"([^<>=!~]+)(<=|>=|==|!=|!~|[<>=~])(.*)", re.DOTALL)

_log = logging.getLogger(__name__)


class Filter(NamedTuple):
    column: str
    sign: str
    operand: str

    def __str__(self) -> str:
        return "".join(self)

    def passes(self, table: Table) -> NDArray[np.bool_]:
        """Say for each row whether it passes. A cell that is no number is not less, nor more."""
        column = table.columns[self.column]
        if self.sign in ("~", "!~"):
            found = [self.operand.casefold() in cell.casefold() for cell in column.cells]
        elif self.sign in _ORDERS:
            cells = self._numbers(table)
            if all(cell is None for cell in cells):
                raise table.cell_error(column, 0, f"not a number, so --where {self} cannot test it")
            bound = self._bound(table, self.operand)
            found = [cell is not None and _ORDERS[self.sign](cell, bound) for cell in cells]
        else:
            texts = [self.operand, *self.operand.split(",")]
            wanted = {folded(plain(text)) for text in texts}
            bounds = {self._bound(table, text) for text in texts if _number(text) is not None}
            pairs = zip(table.values(column), self._numbers(table), strict=True)
            found = [folded(value) in wanted or number in bounds for value, number in pairs]
        return np.array(found, np.bool_)[column.codes] ^ self.sign.startswith("!")

    def _numbers(self, table: Table) -> list[float | None]:
        column = table.columns[self.column]
        mark = table.decimal_mark(column)
        return [numbers.number(cell.removesuffix("%").strip(), mark) for cell in column.cells]

    def _bound(self, table: Table, text: str) -> float:
        """Return the operand in the column's own terms: 5% is 5 among percentages, else 0.05."""
        bound = _number(text) or 0
        percentages = any(cell.endswith("%") for cell in table.columns[self.column].cells)
        if text.endswith("%"):
            return bound if percentages else bound / 100
        if percentages and 0 < bound < 1:
            _log.warning("%s holds percentages, so %s means %s%%", self.column, self, self)
        return bound


def parse_filter(text: str) -> Filter:
    """Read `COLUMN SIGN VALUE`, or raise `InvalidInput`."""
    match = _FILTER.fullmatch(text.strip())
    if match is None:
        raise InvalidInput(
            f"--where {brief(text)} is not a column, one of = != < <= > >= ~ !~, and a value, "
            "such as 'err<5%'"
        )
    operand = match[3].strip()
    if len(operand) > 1 and operand[0] == operand[-1] and operand[0] in "'\"":
        operand = operand[1:-1]
    if match[2] in _ORDERS and _number(operand) is None:
        raise InvalidInput(
            f"--where {brief(text)}: {brief(operand)} is not a number. "
            "Give each test its own --where."
        )
    return Filter(match[1].strip(), match[2], operand)


def _number(text: str) -> float | None:
    value = plain(text.removesuffix("%"))
    return value if isinstance(value, (int, float)) else None
