"""What a model records of its columns: how to read them, its domain, and what it offers."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from heurcache._runtime.arrays import Floats
from heurcache.families.conditions import Conditions
from heurcache.families.table.values import Value, is_number, meaning
from heurcache.formats.tables.measurements import Measurements
from heurcache.model.metadata import Known, Side
from heurcache.model.recipes.table import RECIPE, Field, fact_of, parts_of
from heurcache.training.learners.table.lists import FOREIGN

# Beyond this many values, a flag for each would only let the network learn them by heart.
_MOST_FLAGGED_TEXTS = 32
_MOST_PARTS = 192
MOST_LISTED_TEXTS = 10_000

Mappings = Sequence[Mapping[str, Value]]


def describe(mappings: Mappings) -> Side:
    """Return the recipe for these problems, or these configurations."""
    columns = [
        _column(name, list(dict.fromkeys(one.get(name) for one in mappings)))
        for name in dict.fromkeys(name for one in mappings for name in one)
        if name != FOREIGN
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
        places = [codes.setdefault(one.get(field.name), len(codes)) for one in mappings]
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


# A column with more values than this is a size; with fewer, it may be a kind of problem.
_MOST_KINDS = 8
# A configuration is withheld from a kind of problem if chance explains its absence this rarely.
_CHANCE = 1e-3


def domain_of(problems: Sequence[Mapping[str, Any]]) -> Conditions:
    """Each number must be within its range, and anything else must be a value that was seen."""
    conditions: dict[str, Any] = {}
    for name in problems[0]:
        values = list(dict.fromkeys(fact_of(problem[name]) for problem in problems))
        if all(type(value) in (int, float) for value in values) and len(values) > 1:
            conditions[name] = {"min": min(values), "max": max(values)}
        elif len(values) <= MOST_LISTED_TEXTS:
            conditions[name] = values
    return conditions


def known_candidates(data: Measurements, most: int) -> list[Known]:
    """Return the configurations, or the `most` that came closest to winning."""
    seen: list[dict[str, Any]] = [{} for _ in data.configs]
    for name in filter(None, data.problems[0]) if data.times_ms is not None else ():
        kinds: dict[Any, int] = {}
        kind_of = np.array([kinds.setdefault(fact_of(p[name]), len(kinds)) for p in data.problems])
        if 1 < len(kinds) <= _MOST_KINDS:
            for config, kind in np.argwhere(_withheld(data, kind_of)).tolist():
                seen[config].setdefault(name, {"not": []})["not"].append(list(kinds)[kind])
    return [Known(data.configs[index], seen=seen[index]) for index in closest(data, most).tolist()]


def closest(data: Measurements, most: int) -> Any:
    """Return the indexes, in order, of the `most` configurations with most wins or least loss."""
    merits = np.bincount(data.config_of).astype(np.float64)
    if data.times_ms is not None:
        best = np.minimum.reduceat(data.times_ms, data.starts()[:-1])[data.problem_of]
        worked = np.isfinite(data.times_ms)
        merits *= 1e-9  # Breaks ties.
        np.add.at(merits, data.config_of[worked], (best[worked] / data.times_ms[worked]) ** 64)
    return np.sort(np.argsort(-merits, kind="stable")[:most])


def _withheld(data: Measurements, kind_of: Any) -> Any:
    """Say for each configuration and kind of problem whether the tuner left it out on purpose."""
    sizes = np.bincount(kind_of)
    cells = data.config_of * len(sizes) + kind_of[data.problem_of]
    runs = np.bincount(cells, minlength=len(data.configs) * len(sizes)).reshape(-1, len(sizes))
    # One success and one failure are imagined, so that a single run proves nothing.
    rates = (np.minimum(runs, sizes).sum(axis=1) + 1) / (((runs > 0) @ sizes) + 2)
    return (runs == 0) & (np.outer(np.log1p(-rates), sizes) < math.log(_CHANCE))
