"""The problem and configuration columns of several tables, checked and merged by meaning."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from heurcache.families.table.values import Value, is_number, meaning
from heurcache.formats.tables.table import Column, Indexes, Table

MAX_NAMED_COLUMNS = 128  # The limit for a problem's columns, and also for a configuration's.
MAX_NUMBER = 2**63
MAX_TEXT_CHARS = 4096

# Text in a column of numbers is taken for a typing mistake, unless it fills this share of the rows.
_MIN_TEXT_SHARE = 0.005


class MergedColumn:
    """One column across several tables.

    Values that mean the same, such as `fp16` and `torch.float16`, get one code and one spelling.
    """

    def __init__(self) -> None:
        self._code_by_meaning: dict[Value, int] = {}
        self._values: list[Value] = []
        self._codes_by_table: list[Indexes] = []

    def add(self, table: Table, column: Column, *, is_problem: bool) -> None:
        """Append a table's rows. Raises `InvalidInput` for a cell that cannot be used."""
        values = table.values(column)
        row_counts = np.bincount(column.codes, minlength=len(values))
        used_values = {code: values[code] for code in np.flatnonzero(row_counts).tolist()}
        _check_cells(table, column, used_values, row_counts, is_problem)

        merged_codes = np.zeros(len(values), np.intp)
        for code, value in used_values.items():
            merged_code = self._code_by_meaning.setdefault(meaning(value), len(self._values))
            if merged_code == len(self._values):
                self._values.append(value)
            else:  # Choose the spelling by a rule, so that the order of the rows does not matter.
                self._values[merged_code] = min(self._values[merged_code], value, key=repr)
            merged_codes[code] = merged_code
        self._codes_by_table.append(merged_codes[column.codes])

    def sorted_values(self) -> tuple[list[Value], Indexes]:
        """Return the distinct values in order, and each row's index among them."""
        values = self._values
        is_numeric = all(is_number(value) or meaning(value) is None for value in values)
        if is_numeric and any(map(is_number, values)):
            # Among numbers, text such as "none" or "n/a" is a missing value.
            values = [value if is_number(value) else None for value in values]
        order = sorted(range(len(values)), key=lambda code: sort_key(values[code]))
        codes = np.concatenate(self._codes_by_table)
        return [values[code] for code in order], np.argsort(order)[codes]


def distinct_rows(columns: Mapping[str, MergedColumn]) -> tuple[list[dict[str, Any]], Indexes]:
    """Return the distinct rows of these columns in order, and each row's index among them."""
    sorted_columns = [column.sorted_values() for column in columns.values()]
    row_count = len(sorted_columns[0][1])
    # Each pass splits the groups of equal rows by one more column, and numbers the groups afresh
    # so that the numbers cannot overflow.
    group_of_row = np.zeros(row_count, np.intp)
    for values, codes in sorted_columns:
        _, first_rows, group_of_row = np.unique(
            group_of_row * len(values) + codes, return_index=True, return_inverse=True
        )
    cells_by_column = [
        [values[code] for code in codes[first_rows].tolist()] for values, codes in sorted_columns
    ]
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*cells_by_column, strict=True)]
    return rows, group_of_row


def sort_key(value: Value) -> tuple[float, str]:
    """Return a key that sorts numbers by size, and after them all other values by their text."""
    return (value, "") if isinstance(value, (int, float)) else (np.inf, str(value))


def _check_cells(
    table: Table, column: Column, values: dict[int, Value], row_counts: Indexes, is_problem: bool
) -> None:
    """Raise `InvalidInput` for the first unusable cell. `values` holds the cells in use by code."""
    text_codes = [code for code, value in values.items() if isinstance(meaning(value), str)]
    has_numbers = any(map(is_number, values.values()))
    if text_codes and has_numbers:
        first = text_codes[0]
        if row_counts[text_codes].sum() <= max(1, _MIN_TEXT_SHARE * len(table)):
            raise table.cell_error(column, first, "but the rest of that column holds numbers")
        table.warn_once(column, first, "so all of that column is read as text, its numbers too")
    for code, value in values.items():
        if isinstance(value, str) and "\N{REPLACEMENT CHARACTER}" in value:
            raise table.cell_error(column, code, "which is not UTF-8. Save the table as UTF-8.")
        if isinstance(value, str) and len(value) > MAX_TEXT_CHARS:
            raise table.cell_error(column, code, f"longer than {MAX_TEXT_CHARS} characters")
        if isinstance(value, (int, float)) and abs(value) > MAX_NUMBER:
            raise table.cell_error(column, code, "beyond the limit of 2^63")
        # A spreadsheet saves merged cells as empty ones, which would all be taken for one problem.
        if is_problem and has_numbers and not column.cells[code]:
            raise table.cell_error(
                column, code, "but a problem needs it. Fill it in, or write None."
            )
