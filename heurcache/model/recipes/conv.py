"""`conv-1`: a convolution's sizes and form flags, as they are."""

from collections.abc import Sequence

from heurcache._runtime.text import brief
from heurcache.errors import InvalidProblem, ModelCorrupt
from heurcache.families.conditions import Facts
from heurcache.families.conv.convolution import ROW_FIELDS, conv_rows
from heurcache.families.conv.problem import ConvProblem
from heurcache.model.graph import Floats
from heurcache.model.metadata import Side
from heurcache.model.recipes import InputRecipe

CONV_SIDE = Side("conv-1", ROW_FIELDS)


class ConvRecipe(InputRecipe):
    """Base of the recipes whose problems are convolutions."""

    def accept(self, problem: object) -> ConvProblem:
        if isinstance(problem, ConvProblem):
            return problem
        if isinstance(problem, str):
            return ConvProblem.parse(problem)
        raise InvalidProblem(f"this model ranks a ConvProblem, not {brief(problem)}")

    def facts(self, problem: ConvProblem) -> Facts:
        return problem.facts()


class ConvInput(ConvRecipe):
    def __init__(self, side: Side) -> None:
        super().__init__(side)
        if self.params != ROW_FIELDS:
            raise ModelCorrupt(f"the recipe conv-1 has the params {', '.join(ROW_FIELDS)}")

    def rows(self, problems: Sequence[ConvProblem]) -> Floats:
        return conv_rows(problems)
