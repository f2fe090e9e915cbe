"""Convolutions, as MIOpen knows them."""

from typing import Any

from heurcache._runtime.files import StrPath
from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput, InvalidProblem
from heurcache.families.base import Family, Packing
from heurcache.families.conditions import Facts
from heurcache.families.conv.convolution import TRAIT_BITS, form_of, kind_of, row_of, token_of
from heurcache.families.conv.form import DIRECTIONS, DTYPES, LAYOUTS
from heurcache.families.conv.problem import ConvProblem, read_log

_FACTS = ConvProblem((1, 1, 1, 1), (1, 1, 1, 1)).facts()
_CHOICES = {"direction": DIRECTIONS, "dtype": DTYPES, "layout": LAYOUTS[2] + LAYOUTS[3]}


class ConvFamily(Family):
    name = "conv"
    group_noun = "layer"
    errata_key = "when"
    headings = ("direction", "dtype", "layout")
    packing = Packing(ConvProblem, token_of, "conv-1", row_of, kind_of, TRAIT_BITS)

    def accept(self, given: object) -> ConvProblem:
        if isinstance(given, ConvProblem):
            return given
        if isinstance(given, str):
            return ConvProblem.parse(given)
        raise InvalidProblem(f"this model ranks a ConvProblem, not {brief(given)}")

    def parse(self, text: str) -> list[ConvProblem]:
        return ConvProblem.parse_all(text)

    def to_json(self, problem: ConvProblem) -> str:
        return problem.key

    def facts(self, problem: ConvProblem) -> Facts:
        return problem.facts()

    def scan(self, path: StrPath) -> tuple[list[ConvProblem], list[str]]:
        log = read_log(path)
        return log.problems, log.notes

    def group(self, problem: ConvProblem) -> str:
        """Databases repeat a layer at many batch and image sizes."""
        return repr((problem.weight_shape, problem.stride, problem.groups))

    def labels(self, problem: ConvProblem) -> dict[str, str]:
        facts = form_of(problem).facts()
        return {fact: facts[fact] for fact in self.headings}


CONV = ConvFamily()


def checked_condition(fact: str, condition: Any) -> Any:
    """Refuse what could never match, since such an erratum would silently protect nobody."""
    if fact not in _FACTS:
        raise InvalidInput(f"when: {brief(fact)} is not one of {', '.join(_FACTS)}")
    is_text = isinstance(_FACTS[fact], str)
    if isinstance(condition, list):
        return [checked_condition(fact, one) for one in condition]
    if isinstance(condition, dict):
        if condition.get("min", 0) > condition.get("max", float("inf")):
            raise InvalidInput(f"when: {fact} has a min above its max")
        if is_text and condition.keys() - {"not"}:
            raise InvalidInput(f"when: {fact} is text, so it has no min, max or multiple")
        return {test: checked_condition(fact, bound) for test, bound in condition.items()}
    if isinstance(condition, str) != is_text:
        kind = "text" if is_text else "a number or a boolean"
        raise InvalidInput(f"when: {fact} must be {kind}, not {brief(condition)}")
    if fact not in _CHOICES:
        return condition
    choices = {choice.lower(): choice for choice in _CHOICES[fact]}
    parts = condition.lower().split("/")
    if not all(part in choices for part in parts):
        known = ", ".join(_CHOICES[fact])
        raise InvalidInput(f"when: {fact} {brief(condition)} is not one of {known}")
    return "/".join(choices[part] for part in parts)
