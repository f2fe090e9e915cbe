"""Recipes that derive nothing: `conv-1`, `fields-1` and `one-hot-1`. The graphs do the rest."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from heurcache._runtime.arrays import Floats
from heurcache._runtime.text import brief
from heurcache.errors import HeurcacheError, InvalidProblem, ModelCorrupt
from heurcache.families.base import Candidate
from heurcache.families.conditions import Facts
from heurcache.families.conv import CONV
from heurcache.families.conv.convolution import ROW_FIELDS, conv_rows, row_of
from heurcache.families.conv.problem import ConvProblem
from heurcache.model.metadata import Side
from heurcache.model.recipes.base import ConfigRecipe, InputRecipe, Unencodable

CONV_SIDE = Side("conv-1", ROW_FIELDS)


class ConvRecipe(InputRecipe):
    """Base of the recipes whose problems are convolutions."""

    family = CONV

    def accept(self, problem: object) -> ConvProblem:
        return CONV.accept(problem)

    def facts(self, problem: ConvProblem) -> Facts:
        return problem.facts()


class ConvInput(ConvRecipe):
    """A convolution's sizes and form flags."""

    row = staticmethod(row_of)  # type: ignore[assignment]

    def __init__(self, side: Side) -> None:
        super().__init__(side)
        if self.params != ROW_FIELDS:
            raise ModelCorrupt(f"the recipe conv-1 has the params {', '.join(ROW_FIELDS)}")

    def rows(self, problems: Sequence[ConvProblem]) -> Floats:
        return conv_rows(problems)


_FLOAT32_MAX = float(np.finfo(np.float32).max)


class FieldsInput(InputRecipe):
    """A mapping's numbers."""

    def accept(self, problem: object) -> dict[str, Any]:
        return read_numbers(problem, self.params, InvalidProblem)

    def rows(self, problems: Sequence[Mapping[str, Any]]) -> Floats:
        return np.array([[one[name] for name in self.params] for one in problems], np.float32)

    def facts(self, problem: Mapping[str, Any]) -> Facts:
        return problem


class FieldsConfig(ConfigRecipe):
    reads_text = False

    def row(self, candidate: Candidate) -> list[float]:
        numbers = read_numbers(candidate, self.params, Unencodable)
        return [numbers[name] for name in self.params]


def read_numbers(
    given: object, names: Sequence[str], error: type[HeurcacheError]
) -> dict[str, Any]:
    """Return the named values of a mapping, or raise `error` naming the one that is no number."""
    if not isinstance(given, Mapping):
        raise error(f"expected a mapping with {', '.join(names)}, not {brief(given)}")
    missing = [name for name in names if name not in given]
    if missing:
        raise error(f"no value for {', '.join(missing)}; the model reads {', '.join(names)}")
    numbers = {name: given[name] for name in names}
    for name, value in numbers.items():
        number: Any = value
        if not isinstance(value, (int, float, Real, np.bool_)) or not abs(number) <= _FLOAT32_MAX:
            raise error(f"{name} must be a finite number, not {brief(value)}")
    return numbers


class OneHotConfig(ConfigRecipe):
    """Candidates that are only names. The params are the names."""

    def __init__(self, side: Side) -> None:
        super().__init__(side)
        self._names = frozenset(self.params)

    def row(self, candidate: Candidate) -> list[float]:
        if not isinstance(candidate, str) or candidate not in self._names:
            raise Unencodable("the model does not know this candidate")
        return [float(name == candidate) for name in self.params]
