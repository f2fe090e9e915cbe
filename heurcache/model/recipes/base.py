"""The base classes of recipes.

Stored models depend on the exact output of their recipes, so a released recipe never changes.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from heurcache._runtime.arrays import Floats
from heurcache.errors import HeurcacheError
from heurcache.families.base import Candidate, Family
from heurcache.families.conditions import Conditions, Facts
from heurcache.families.table import TABLE
from heurcache.model.metadata import RecipeSpec


class Unencodable(HeurcacheError):
    """A candidate cannot be turned into a row. The message is the reason shown to users."""


class Recipe:
    """Turns a problem or a candidate into a row that has one number for each of `params`.

    A recipe is built when its model is loaded, and it checks `side.options` then. It never changes
    afterwards, so threads share it.
    """

    def __init__(self, side: RecipeSpec) -> None:
        self.params = tuple(side.params)
        # The names of the fields that the recipe reads. A table's recipe makes several params
        # from one column, so there the two differ.
        self.columns = self.params

    def features(self, rows: Floats) -> Floats:
        """Turn rows of `params` into the graph's input. Most graphs take the rows as they are."""
        return rows


class InputRecipe(Recipe):
    """A recipe for the problems of `family`."""

    family: Family = TABLE
    # If all that `features` does is to standardise the rows, this holds the mean and the standard
    # deviation, so that an exported graph can do the same.
    scaling: tuple[Floats, Floats] | None = None

    def accept(self, problem: object) -> Any:
        """Return a form of `problem` that the caller cannot change, or raise `InvalidProblem`."""
        raise NotImplementedError

    def rows(self, problems: Sequence[Any]) -> Floats:
        """Return one row of `params` for each accepted problem."""
        raise NotImplementedError

    def row(self, problem: Any) -> bytes:
        """Return an accepted problem's features, as float32 bytes."""
        return self.features(self.rows([problem])).astype(np.float32, copy=False).tobytes()

    def facts(self, problem: Any) -> Facts:
        """Return the values of an accepted problem that conditions can test."""
        raise NotImplementedError


class ConfigRecipe(Recipe):
    """A recipe for candidates."""

    # Whether candidates are strings. If they are not, they are mappings.
    reads_text = True

    def row(self, candidate: Candidate) -> Sequence[float]:
        """Return the candidate's `params`, or raise `Unencodable`."""
        raise NotImplementedError

    def requires(self, candidate: Candidate) -> Conditions:
        """Return the conditions that a problem must meet for a candidate new to the model."""
        return {}

    def respelt(self, candidate: Candidate) -> Candidate:
        """Return a candidate with its names and values spelt as the model's own are."""
        return candidate
