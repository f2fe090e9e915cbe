"""A column of times, in milliseconds whatever its unit."""

import logging
import math
import re

import numpy as np
from numpy.typing import NDArray

from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput
from heurcache.formats.tables import numbers
from heurcache.formats.tables.table import Table
from heurcache.formats.tables.units import MILLISECONDS, is_rate, named_unit, unit_of

# A cell without digits is a failure whatever it says. One with digits must say so.
_FAILURE = re.compile(r"(?i)^#|fail|err|exception|oom|out.?of|time.?out|crash|invalid|unsupported")

_log = logging.getLogger(__name__)


def parse_unit(text: str) -> str:
    """Return `s`, `ms`, `us` or `ns`, or raise `InvalidInput`."""
    unit = named_unit(text)
    if unit is None:
        raise InvalidInput(f"--time-unit {brief(text)} is not s, ms, us or ns")
    return unit


def read_times_ms(table: Table, name: str, unit: str | None) -> NDArray[np.float64]:
    """Return each row's time. A run that failed gives inf: it is empty, a word, or not positive."""
    column = table.columns[name]
    stated = table.units.get(name, "")
    if unit is None and (is_rate(stated) or (is_rate(name) and not unit_of(stated))):
        raise InvalidInput(
            f"--time {brief(name)}{f', in {stated},' if stated else ''} sounds like a rate, but "
            "the lowest value wins. Name a column of times, or give --time-unit if this is one."
        )
    unit = unit or unit_of(stated) or unit_of(name)
    mark = table.decimal_mark(column)
    times = np.full(len(column.cells), math.inf)
    guessed = False
    for code in np.unique(column.codes).tolist():
        cell = column.cells[code]
        text, suffix = numbers.split_unit(cell)
        value = numbers.number(text, mark)
        if value is None:
            value = numbers.number(text, "," if mark == "." else ".")
        own_unit = named_unit(suffix) if suffix else unit or "ms"
        if value is None or own_unit is None:
            if re.search(r"\d", cell) and not _FAILURE.search(cell):
                raise table.cell_error(column, code, "which is neither a time nor a failure")
        elif value > 0 and value is not True:
            times[code] = value * MILLISECONDS[own_unit]
            guessed = guessed or not (unit or suffix)
    if guessed:
        _log.warning(
            "%s: took %s for milliseconds, as it names no unit. Train with `--time-unit ms` if "
            "that is right, or else with `--time-unit s`, `--time-unit us` or `--time-unit ns`.",
            table.label,
            name,
        )
    return times[column.codes]
