"""The scope of a table model: the problems that it covers, and the configurations it offers."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from heurcache.families.conditions import Conditions
from heurcache.formats.tables.table import Indexes
from heurcache.model.metadata import KnownCandidate
from heurcache.model.recipes.table import fact_of
from heurcache.training.learners.table.columns import MAX_LISTED_TEXTS
from heurcache.training.learners.table.lists import FOREIGN
from heurcache.training.learners.table.measurements import Measurements

# A column with more values than this is a size. With fewer, each may be a kind of problem.
_MAX_KINDS = 8
# A configuration is withheld from a kind of problem if its absence there is less likely than this.
_MAX_CHANCE = 1e-3
# A run's merit is its speed relative to the best, to this power. So only near wins count.
_MERIT_POWER = 64
# Configurations of equal merit are ordered by their number of runs, which gets this weight.
_TIE_BREAK = 1e-9


def domain_of(problems: Sequence[Mapping[str, Any]]) -> Conditions:
    """Demand that each number is within its range, and that any other value was seen."""
    conditions: dict[str, Any] = {}
    for name in problems[0]:
        values = list(dict.fromkeys(fact_of(problem[name]) for problem in problems))
        if all(type(value) in (int, float) for value in values) and len(values) > 1:
            conditions[name] = {"min": min(values), "max": max(values)}
        elif len(values) <= MAX_LISTED_TEXTS:
            conditions[name] = values
    return conditions


def known_candidates(data: Measurements, limit: int) -> list[KnownCandidate]:
    """Return the configurations, or the best `limit` of them, each with where it was seen."""
    seen = _where_seen(data)
    best = best_configs(data, limit).tolist()
    return [KnownCandidate(data.configs[index], seen=seen[index]) for index in best]


def best_configs(data: Measurements, limit: int) -> Indexes:
    """Return the sorted indexes of the `limit` configurations that won, or nearly won, most."""
    merits = np.bincount(data.config_of).astype(np.float64)
    if data.times_ms is not None:
        best_ms = np.minimum.reduceat(data.times_ms, data.starts()[:-1])[data.problem_of]
        worked = np.isfinite(data.times_ms)
        speeds = best_ms[worked] / data.times_ms[worked]
        merits *= _TIE_BREAK
        np.add.at(merits, data.config_of[worked], speeds**_MERIT_POWER)
    return np.sort(np.argsort(-merits, kind="stable")[:limit])


def _where_seen(data: Measurements) -> list[dict[str, Any]]:
    """Return conditions for each configuration that exclude the problems it was withheld from."""
    seen: list[dict[str, Any]] = [{} for _ in data.configs]
    if data.times_ms is None:  # Winners alone do not tell what the tuner tried.
        return seen
    for name in data.problems[0]:
        if name == FOREIGN:
            continue
        kinds: dict[Any, int] = {}
        kind_of = [
            kinds.setdefault(fact_of(problem[name]), len(kinds)) for problem in data.problems
        ]
        if 1 < len(kinds) <= _MAX_KINDS:
            values = list(kinds)
            for config, kind in np.argwhere(_is_withheld(data, np.array(kind_of))).tolist():
                seen[config].setdefault(name, {"not": []})["not"].append(values[kind])
    return seen


def _is_withheld(data: Measurements, kind_of: Indexes) -> NDArray[np.bool_]:
    """Say for each configuration and kind of problem whether the tuner left it out on purpose."""
    kind_sizes = np.bincount(kind_of)
    shape = len(data.configs), len(kind_sizes)
    cells = data.config_of * len(kind_sizes) + kind_of[data.problem_of]
    runs = np.bincount(cells, minlength=math.prod(shape)).reshape(shape)
    # How often each configuration was run, among the kinds that it was ever run on. One success
    # and one failure are imagined, so that a single run proves nothing.
    run_rates = (np.minimum(runs, kind_sizes).sum(axis=1) + 1) / (((runs > 0) @ kind_sizes) + 2)
    log_chance_of_no_run = np.outer(np.log1p(-run_rates), kind_sizes)
    is_withheld: NDArray[np.bool_] = (runs == 0) & (log_chance_of_no_run < math.log(_MAX_CHANCE))
    return is_withheld
