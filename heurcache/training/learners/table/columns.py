"""How a table's columns become the params of a model: choosing the recipe, and applying it."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from heurcache._runtime.arrays import Floats
from heurcache.families.table.values import Value, is_number, meaning
from heurcache.model.metadata import RecipeSpec
from heurcache.model.recipes.table import RECIPE, Field, parts_of
from heurcache.training.learners.table.lists import FOREIGN

# A model's file lists at most this many of a column's values.
MAX_LISTED_TEXTS = 10_000
# Beyond this many values, a flag for each would only let the network learn them by heart.
_MAX_FLAGGED_TEXTS = 32
_MAX_PARTS = 192

Mappings = Sequence[Mapping[str, Value]]


def describe(mappings: Mappings) -> RecipeSpec:
    """Return the recipe that reads these problems, or these configurations."""
    names = dict.fromkeys(name for mapping in mappings for name in mapping if name != FOREIGN)
    columns = []
    for name in names:
        distinct_values = list(dict.fromkeys(mapping.get(name) for mapping in mappings))
        columns.append(_describe_column(name, distinct_values))
    params = [param for column in columns for param in Field(**column).params]
    return RecipeSpec(RECIPE, params, {"columns": columns})


def rows_of(side: RecipeSpec, mappings: Mappings) -> Floats:
    """Return the recipe's row for each mapping. Each distinct value is read only once."""
    blocks = []
    for field in _fields_of(side):
        index_of: dict[Value, int] = {}
        indexes = [index_of.setdefault(row.get(field.name), len(index_of)) for row in mappings]
        blocks.append(np.array([field.row(value) for value in index_of], np.float32)[indexes])
    return np.concatenate(blocks, axis=1)


def amounts(side: RecipeSpec) -> list[int]:
    """Return the indexes of the params that are quantities. The other params are flags."""
    is_amount = [flag for field in _fields_of(side) for flag in field.is_amount]
    return [index for index, flag in enumerate(is_amount) if flag]


def _fields_of(side: RecipeSpec) -> list[Field]:
    return [Field(**column) for column in side.options["columns"]]


def _describe_column(name: str, values: list[Value]) -> dict[str, Any]:
    """Return the arguments of the `Field` that reads a column with these distinct values."""
    column: dict[str, Any] = {"name": name}
    if any(meaning(value) is None for value in values):
        column["optional"] = True
    if all(value is None or is_number(value) for value in values) and values != [None]:
        return column
    return column | {"parts": _choose_parts(values), "texts": values[:MAX_LISTED_TEXTS]}


def _choose_parts(values: list[Value]) -> list[str]:
    """Choose the commonest parts, and flag whole values where those do not tell them apart."""
    stride = 1 + len(values) // MAX_LISTED_TEXTS
    parts_by_value = [dict(parts_of(value)) for value in values[::stride]]
    counts = Counter(part for parts in parts_by_value for part in parts if not part.startswith("="))
    common = sorted(counts, key=lambda part: (-counts[part], part))[:_MAX_PARTS]

    # A value's first part is the flag for the whole value.
    wholes_by_row: dict[tuple[float, ...], list[str]] = defaultdict(list)
    for parts in parts_by_value:
        wholes_by_row[tuple(parts.get(part, 0) for part in common)].append(next(iter(parts)))
    flagged = []
    for wholes in wholes_by_row.values():
        if len(values) <= _MAX_FLAGGED_TEXTS or len(wholes) > 1:
            flagged += wholes
    return sorted(flagged[:_MAX_PARTS] + common)
