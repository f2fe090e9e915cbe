"""What the `table-1` recipe needs to know of each column, learnt from its values."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from heurcache.families.table.values import Value, is_number, meaning
from heurcache.model.graph import Floats
from heurcache.model.metadata import Side
from heurcache.model.recipes.table import RECIPE, Field, parts_of

# Beyond this many values, a flag for each would only let the network learn them by heart.
_MOST_FLAGGED_TEXTS = 32
_MOST_PARTS = 192
MOST_LISTED_TEXTS = 10_000

Mappings = Sequence[Mapping[str, Value]]


def describe(mappings: Mappings) -> Side:
    """Return the recipe for these problems, or these configurations."""
    columns = [
        _column(name, list(dict.fromkeys(one[name] for one in mappings))) for name in mappings[0]
    ]
    params = [param for column in columns for param in Field(**column).params]
    return Side(RECIPE, params, {"columns": columns})


def fields_of(side: Side) -> list[Field]:
    return [Field(**column) for column in side.options["columns"]]


def rows_of(side: Side, mappings: Mappings) -> Floats:
    """Return the recipe's rows, reading each distinct value once."""
    blocks = []
    for field in fields_of(side):
        codes: dict[Value, int] = {}
        places = [codes.setdefault(one[field.name], len(codes)) for one in mappings]
        blocks.append(np.array([field.row(value) for value in codes], np.float32)[places])
    return np.concatenate(blocks, axis=1)


def amounts(side: Side) -> list[int]:
    """Return the places of the params that are quantities; the others are flags."""
    kinds = [
        place == 0 if field.places is None else param[len(field.name)] == ":"
        for field in fields_of(side)
        for place, param in enumerate(field.params)
    ]
    return [place for place, is_amount in enumerate(kinds) if is_amount]


def _column(name: str, values: list[Value]) -> dict[str, Any]:
    column: dict[str, Any] = {"name": name}
    if any(meaning(value) is None for value in values):
        column["optional"] = True
    if all(value is None or is_number(value) for value in values) and values != [None]:
        return column
    return column | {"parts": _parts(values), "texts": values[:MOST_LISTED_TEXTS]}


def _parts(values: list[Value]) -> list[str]:
    """Choose the commonest parts, and flag whole values where those do not tell them apart."""
    split = [dict(parts_of(value)) for value in values[:: 1 + len(values) // MOST_LISTED_TEXTS]]
    counts = Counter(part for parts in split for part in parts if part[0] != "=")
    chosen = sorted(counts, key=lambda part: (-counts[part], part))[:_MOST_PARTS]
    alike: dict[tuple[float, ...], list[str]] = defaultdict(list)
    for parts in split:
        alike[tuple(parts.get(part, 0) for part in chosen)].append(next(iter(parts)))
    few = len(values) <= _MOST_FLAGGED_TEXTS
    wholes = [whole for group in alike.values() if few or len(group) > 1 for whole in group]
    return sorted(wholes[:_MOST_PARTS] + chosen)
