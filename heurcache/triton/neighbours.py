"""Finding the tuned problems that are most like a new one."""

import math
from array import array

import numpy as np

from heurcache.families.table.values import Value

Problem = tuple[Value, ...]

# Two sizes are as far apart as their base-2 logarithms. Any other two values that differ, such as
# element types or flags, are as far apart as a size and four times that size.
_UNEQUAL_DISTANCE = 2.0


class Neighbours:
    """A growing list of problems. The values are kept in arrays, so that a search stays quick."""

    def __init__(self) -> None:
        self._problems: list[Problem] = []
        self._code_by_value: dict[Value, int] = {}
        self._codes = array("q")
        self._logs = array("d")

    def add(self, problem: Problem) -> None:
        self._problems.append(problem)
        self._codes.extend(map(self._code, problem))
        self._logs.extend(map(_log_size, problem))

    def nearest(self, problem: Problem, count: int) -> list[Problem]:
        """Return up to `count` problems other than `problem`, the nearest first."""
        shape = len(self._problems), len(problem)
        gaps = np.abs(np.array(self._logs).reshape(shape) - list(map(_log_size, problem)))
        is_unequal = np.array(self._codes).reshape(shape) != list(map(self._code, problem))
        distances = np.where(np.isnan(gaps), _UNEQUAL_DISTANCE * is_unequal, gaps).sum(axis=1)
        order = np.argsort(distances, kind="stable")
        others = order[is_unequal.any(axis=1)[order]]
        return [self._problems[index] for index in others[:count]]

    def _code(self, value: Value) -> int:
        return self._code_by_value.setdefault(value, len(self._code_by_value))


def _log_size(value: Value) -> float:
    """Return the base-2 logarithm of a positive number, or NaN for any other value."""
    return math.log2(value) if isinstance(value, (int, float)) and value > 0 else math.nan
