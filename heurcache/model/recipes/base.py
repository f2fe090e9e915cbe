"""What a recipe is. Stored models depend on its exact output, so a released one never changes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from heurcache._runtime.arrays import Floats
from heurcache.errors import HeurcacheError
from heurcache.families.base import Candidate, Family
from heurcache.families.conditions import Conditions, Facts
from heurcache.families.table import TABLE
from heurcache.model.metadata import Side


class Unencodable(HeurcacheError):
    """A candidate cannot be turned into a row. The message is the reason shown to users."""


class Recipe:
    """Built once at load, which is when it checks `side.options`; then shared and never changed."""

    def __init__(self, side: Side) -> None:
        self.params = tuple(side.params)
        self.columns = self.params  # Those of a table that it reads.

    def features(self, rows: Floats) -> Floats:
        """Derive what the graph takes from rows of `params`. Most graphs take the rows."""
        return rows


class InputRecipe(Recipe):
    """Reads the problems of `family`."""

    family: Family = TABLE
    scaling: tuple[Floats, Floats] | None = (
        None  # A mean and a spread, if that is all of `features`.
    )

    def accept(self, problem: object) -> Any:
        """Return a form of `problem` that the caller cannot change, or raise `InvalidProblem`."""
        raise NotImplementedError

    def rows(self, problems: Sequence[Any]) -> Floats:
        """Return one row of `params` for each accepted problem."""
        raise NotImplementedError

    def row(self, problem: Any) -> bytes:
        """Return an accepted problem's features in float32."""
        return self.features(self.rows([problem])).astype(np.float32, copy=False).tobytes()

    def facts(self, problem: Any) -> Facts:
        """Return the values that conditions can test."""
        raise NotImplementedError


class ConfigRecipe(Recipe):
    """Reads candidates: text, or else mappings."""

    reads_text = True

    def row(self, candidate: Candidate) -> Sequence[float]:
        """Return the candidate's `params`, or raise `Unencodable`."""
        raise NotImplementedError

    def requires(self, candidate: Candidate) -> Conditions:
        """Return what a candidate that the model does not hold demands of a problem."""
        return {}

    def respelt(self, candidate: Candidate) -> Candidate:
        """Return a candidate as the model would spell it."""
        return candidate
