"""Problems that are mappings of named values, as the rows of any tuner's table are."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from heurcache._runtime.text import brief
from heurcache.errors import InvalidProblem
from heurcache.families.base import Family

# A value may hold commas and spaces, so only a separator that is followed by `name=` ends it.
_NAME_AND_EQUALS = r"(?:^|[,;\s])\s?([^\s,;=]+)\s?="


class TableFamily(Family):
    """The family of problems about which nothing is known but their columns.

    Only a model knows which values a problem needs, so it is the model that checks them.
    """

    name = "table"
    is_tabular = True

    def accept(self, given: object) -> Any:
        return given

    def parse(self, text: str) -> list[dict[str, Any]]:
        return [parse_mapping(text)]

    def to_json(self, problem: Mapping[str, Any]) -> Mapping[str, Any]:
        return problem

    def facts(self, problem: Mapping[str, Any]) -> Mapping[str, Any]:
        return problem


TABLE = TableFamily()


def parse_mapping(text: str) -> dict[str, Any]:
    """Read `name=value,name=value` or a JSON object. Raises `InvalidProblem`."""
    if text.lstrip().startswith("{"):
        try:
            document: dict[str, Any] = json.loads(text, parse_constant=str)
        except (ValueError, RecursionError) as error:
            raise InvalidProblem(f"{brief(text)} is not a JSON object: {error}") from error
        return document
    before_first_name, *pieces = re.split(_NAME_AND_EQUALS, text.strip())
    names, values = pieces[::2], pieces[1::2]
    if before_first_name or not names:
        raise InvalidProblem(f"{brief(text)} is neither name=value,name=value nor a JSON object")
    if len(set(names)) < len(names):
        raise InvalidProblem(f"{brief(text)} gives a name twice")
    return {
        name: _parse_value(value.strip(" ,;")) for name, value in zip(names, values, strict=True)
    }


def _parse_value(text: str) -> Any:
    """Return a finite number or a boolean if the text spells one, and else the text."""
    try:
        value = json.loads(text.lower(), parse_constant=str)
    except (ValueError, RecursionError):
        return text
    return value if isinstance(value, (int, float)) and abs(value) < math.inf else text
