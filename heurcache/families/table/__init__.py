"""Problems that are mappings of named values, as the rows of any tuner's table are."""

import json
import re
from collections.abc import Mapping
from typing import Any

from heurcache._runtime.text import brief
from heurcache.errors import InvalidProblem
from heurcache.families.base import Family


class TableFamily(Family):
    """Only a model knows which values a problem needs, so it is the model that checks them."""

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
    """Read `name=value,name=value` or a JSON object."""
    if text.lstrip().startswith("{"):
        try:
            document: dict[str, Any] = json.loads(text, parse_constant=str)
        except (ValueError, RecursionError) as error:
            raise InvalidProblem(f"{brief(text)} is not a JSON object: {error}") from error
        return document
    # A value may hold commas and spaces: only a separator before `name=` ends it.
    _, *parts = pieces = re.split(r"(?:^|[,;\s])\s?([^\s,;=]+)\s?=", text.strip())
    names = parts[::2]
    if pieces[0] or not names:
        raise InvalidProblem(f"{brief(text)} is neither name=value,name=value nor a JSON object")
    if len(set(names)) < len(names):
        raise InvalidProblem(f"{brief(text)} gives a name twice")
    return {
        name: _value(value.strip(" ,;")) for name, value in zip(names, parts[1::2], strict=True)
    }


def _value(text: str) -> Any:
    try:
        value = json.loads(text.lower(), parse_constant=str)
    except (ValueError, RecursionError):
        return text
    return value if isinstance(value, (int, float)) and abs(value) < float("inf") else text
