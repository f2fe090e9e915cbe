"""The recipes that pass raw values on: `conv-1`, `fields-1` and `one-hot-1`.

Any features that are derived from those values are computed inside the model's graphs.
"""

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
from heurcache.model.metadata import RecipeSpec
from heurcache.model.recipes.base import ConfigRecipe, InputRecipe, Unencodable

CONV_SIDE = RecipeSpec("conv-1", ROW_FIELDS)

_FLOAT32_MAX = float(np.finfo(np.float32).max)


class ConvRecipe(InputRecipe):
    """The base of the recipes whose problems are convolutions."""

    family = CONV

    def accept(self, problem: object) -> ConvProblem:
        return CONV.accept(problem)

    def facts(self, problem: ConvProblem) -> Facts:
        return problem.facts()


class ConvInput(ConvRecipe):
    """`conv-1`: a convolution's sizes, and flags for its direction, data type and layout."""

    # A problem holds its row ready-made, so it is returned without going through numpy.
    row = staticmethod(row_of)  # type: ignore[assignment]

    def __init__(self, side: RecipeSpec) -> None:
        super().__init__(side)
        if self.params != ROW_FIELDS:
            raise ModelCorrupt(f"the recipe conv-1 has the params {', '.join(ROW_FIELDS)}")

    def rows(self, problems: Sequence[ConvProblem]) -> Floats:
        return conv_rows(problems)


class FieldsInput(InputRecipe):
    """`fields-1` for problems: the numbers that a mapping holds under the names in `params`."""

    def accept(self, problem: object) -> dict[str, Any]:
        return read_numbers(problem, self.params, InvalidProblem)

    def rows(self, problems: Sequence[Mapping[str, Any]]) -> Floats:
        rows = [[problem[name] for name in self.params] for problem in problems]
        return np.array(rows, np.float32)

    def facts(self, problem: Mapping[str, Any]) -> Facts:
        return problem


class FieldsConfig(ConfigRecipe):
    """`fields-1` for candidates: the numbers that a mapping holds under the names in `params`."""

    reads_text = False

    def row(self, candidate: Candidate) -> list[float]:
        numbers = read_numbers(candidate, self.params, Unencodable)
        return [numbers[name] for name in self.params]


def read_numbers(
    given: object, names: Sequence[str], error: type[HeurcacheError]
) -> dict[str, Any]:
    """Return the named values of a mapping. Raises `error` if any is not a finite float32."""
    if not isinstance(given, Mapping):
        raise error(f"expected a mapping with {', '.join(names)}, not {brief(given)}")
    missing = [name for name in names if name not in given]
    if missing:
        raise error(f"no value for {', '.join(missing)}; the model reads {', '.join(names)}")
    numbers = {name: given[name] for name in names}
    for name, value in numbers.items():
        number: Any = value
        is_number = isinstance(value, (int, float, Real, np.bool_))
        if not (is_number and abs(number) <= _FLOAT32_MAX):  # NaN fails the comparison too.
            raise error(f"{name} must be a finite number, not {brief(value)}")
    return numbers


class OneHotConfig(ConfigRecipe):
    """`one-hot-1`: for candidates that are only names. Each of `params` is one of the names."""

    def __init__(self, side: RecipeSpec) -> None:
        super().__init__(side)
        self._names = frozenset(self.params)

    def row(self, candidate: Candidate) -> list[float]:
        if not isinstance(candidate, str) or candidate not in self._names:
            raise Unencodable("the model does not know this candidate")
        return [float(name == candidate) for name in self.params]
