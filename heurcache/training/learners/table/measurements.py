"""Records as flat arrays, which is the form that the table learner computes with."""

from array import array
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from heurcache.families.base import Record, candidate_key
from heurcache.formats.tables.columns import sort_key
from heurcache.formats.tables.table import Indexes


class Measurements(NamedTuple):
    """Distinct problems, distinct configurations, and the pairs of them that were measured.

    Pair `i` is `problems[problem_of[i]]` with `configs[config_of[i]]`, and the pairs are sorted by
    problem. `times_ms[i]` is infinite if the pair failed. If `times_ms` is `None`, then every pair
    is a winner.
    """

    problems: list[dict[str, Any]]
    configs: list[dict[str, Any]]
    problem_of: Indexes
    config_of: Indexes
    times_ms: NDArray[np.float64] | None

    def starts(self) -> Indexes:
        """Return the index of each problem's first pair, followed by the number of pairs."""
        return np.searchsorted(self.problem_of, np.arange(len(self.problems) + 1))

    def of_problems(self, chosen: NDArray[np.bool_]) -> "Measurements":
        """Return the chosen problems, with only the configurations that they were measured with."""
        return self.of_pairs(chosen[self.problem_of])

    def of_pairs(self, chosen: NDArray[np.bool_]) -> "Measurements":
        """Return the chosen pairs, with only the problems and configurations that they use."""
        problem_indexes, problem_of = np.unique(self.problem_of[chosen], return_inverse=True)
        config_indexes, config_of = np.unique(self.config_of[chosen], return_inverse=True)
        return Measurements(
            [self.problems[index] for index in problem_indexes],
            [self.configs[index] for index in config_indexes],
            problem_of,
            config_of,
            None if self.times_ms is None else self.times_ms[chosen],
        )


def measurements_of(records: Sequence[Record]) -> Measurements:
    """Flatten records whose problems and candidates are mappings of plain values.

    The problems keep their order, and the configurations are sorted by their values.
    """
    problems, configs = _Numbering(), _Numbering()
    # Hashing a candidate is slow. Records share their candidate objects, so each is hashed once.
    config_by_identity: dict[int, int] = {}
    problem_of, config_of, times_ms = array("q"), array("q"), array("d")
    for record in records:
        problem_of.extend([problems.add(record.problem)] * len(record.candidates))
        for candidate in record.candidates:
            if id(candidate) not in config_by_identity:
                config_by_identity[id(candidate)] = configs.add(candidate)
            config_of.append(config_by_identity[id(candidate)])
        times_ms.extend(record.times_ms or ())

    config_keys = [[sort_key(value) for value in config.values()] for config in configs.items]
    config_order = sorted(range(len(config_keys)), key=config_keys.__getitem__)
    sorted_config_of = np.argsort(config_order)[np.array(config_of)]
    pair_order = np.lexsort((sorted_config_of, problem_of))
    return Measurements(
        problems.items,
        [configs.items[index] for index in config_order],
        np.array(problem_of)[pair_order],
        sorted_config_of[pair_order],
        np.array(times_ms)[pair_order] if times_ms else None,
    )


class _Numbering:
    """Numbers distinct mappings in the order of first sight. Of equal ones, the last is kept."""

    def __init__(self) -> None:
        self.items: list[Any] = []
        self._index_by_key: dict[Hashable, int] = {}

    def add(self, item: object) -> int:
        index = self._index_by_key.setdefault(candidate_key(item), len(self.items))
        if index == len(self.items):
            self.items.append(item)
        else:
            self.items[index] = item
        return index
