"""Reading a column of times as milliseconds, whatever its unit."""

import logging
import math
import re

import numpy as np
from numpy.typing import NDArray

from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput
from heurcache.formats.tables import numbers
from heurcache.formats.tables.table import Table
from heurcache.formats.tables.units import MS_PER_UNIT, is_rate, named_unit, unit_in_name

# A cell without digits is a failure, whatever it says. A cell that has digits but is not a time,
# such as "CUDA error 700", is a failure only if it says so.
FAILURE_WORDS = re.compile(
    r"(?i)fail|err|exception|oom|out.?of|time.?out|crash|invalid|unsupported"
)
# What a spreadsheet shows for a number that is too wide, or that it has lost. The run itself may
# have worked, unlike one for which a formula gave #N/A or #DIV/0!.
_LOST_NUMBER = re.compile(r"##+|#REF!|#NAME\?|\?+")

_log = logging.getLogger(__name__)


def parse_unit(text: str) -> str:
    """Return the unit that `--time-unit` spells: `s`, `ms`, `us` or `ns`. Raises `InvalidInput`."""
    unit = named_unit(text)
    if unit is None:
        raise InvalidInput(f"--time-unit {brief(text)} is not s, ms, us or ns")
    return unit


def read_times_ms(table: Table, name: str, unit: str | None) -> NDArray[np.float64]:
    """Return each row's time from the column `name`. Raises `InvalidInput`.

    A failed run, whose cell is empty, a word or not positive, gets an infinite time. A unit in the
    cell itself comes first, then `unit`, then the table's row of units, then the column's name.
    """
    column = table.columns[name]
    column_unit = unit or _unit_of_column(name, table.units.get(name, ""))
    decimal_mark = table.decimal_mark(column)
    other_mark = "," if decimal_mark == "." else "."
    time_by_code = np.full(len(column.cells), math.inf)
    has_assumed_unit = False
    for code in np.unique(column.codes).tolist():
        cell = column.cells[code]
        text, suffix = numbers.split_unit(cell)
        value = numbers.parse_number(text, decimal_mark)
        if value is None:
            value = numbers.parse_number(text, other_mark)
        cell_unit = named_unit(suffix) if suffix else (column_unit or "ms")
        if value is None or cell_unit is None:
            says_it_failed = cell.startswith("#") or FAILURE_WORDS.search(cell)
            if _LOST_NUMBER.fullmatch(cell) or (re.search(r"\d", cell) and not says_it_failed):
                raise table.cell_error(column, code, "which is neither a time nor a failure")
        elif value > 0 and value is not True:
            time_by_code[code] = value * MS_PER_UNIT[cell_unit]
            if not column_unit and not suffix:
                has_assumed_unit = True
    if has_assumed_unit:
        _log.warning(
            "%s: took %s for milliseconds, as it names no unit. Train with `--time-unit ms` if "
            "that is right, or else with `--time-unit s`, `--time-unit us` or `--time-unit ns`.",
            table.label,
            name,
        )
    return time_by_code[column.codes]


def _unit_of_column(name: str, stated_unit: str) -> str | None:
    """Return the unit in a column's entry in the row of units, or else in its name.

    Raises `InvalidInput` if the column holds rates, which would make the slowest run win.
    """
    unit = unit_in_name(stated_unit)
    if is_rate(stated_unit) or (is_rate(name) and not unit):
        described = f"{brief(name)}, in {stated_unit}," if stated_unit else brief(name)
        raise InvalidInput(
            f"--time {described} sounds like a rate, but the lowest value wins. "
            "Name a column of times, or give --time-unit if this is one."
        )
    return unit or unit_in_name(name)
