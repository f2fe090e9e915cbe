"""Which problems a table's model is fit for, and which configurations it offers for each."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from heurcache.families.conditions import Conditions
from heurcache.formats.tables.measurements import Measurements
from heurcache.model.metadata import Known
from heurcache.model.recipes.table import fact_of
from heurcache.training.learners.table.columns import MOST_LISTED_TEXTS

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
    for name in data.problems[0] if data.times_ms is not None else ():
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
    rates = (runs.sum(axis=1) + 1) / (((runs > 0) @ sizes) + 2)
    return (runs == 0) & (np.outer(np.log1p(-rates), sizes) < math.log(_CHANCE))
