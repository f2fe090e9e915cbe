"""`fields-1`: a mapping's numbers, as they are. For encoders that derive their own features."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from heurcache._runtime.text import brief
from heurcache.errors import HeurcacheError, InvalidProblem
from heurcache.families.conditions import Facts
from heurcache.model.graph import Floats
from heurcache.model.metadata import Candidate
from heurcache.model.recipes import ConfigRecipe, InputRecipe, Unencodable

_FLOAT32_MAX = float(np.finfo(np.float32).max)


class FieldsInput(InputRecipe):
    def accept(self, problem: object) -> dict[str, Any]:
        return read_numbers(problem, self.params, InvalidProblem)

    def rows(self, problems: Sequence[Mapping[str, Any]]) -> Floats:
        return np.array([[one[name] for name in self.params] for one in problems], np.float32)

    def facts(self, problem: Mapping[str, Any]) -> Facts:
        return problem


class FieldsConfig(ConfigRecipe):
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
