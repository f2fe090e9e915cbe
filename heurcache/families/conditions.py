"""Conditions on a problem's named facts. Model files and errata both state their rules this way.

A fact's condition is a value, a list of allowed values, or a table of the tests `min`, `max`,
`multiple_of` and `not`:

    {"direction": "forward", "dtype": ["fp16", "bf16"], "batch": {"min": 17, "multiple_of": 4}}

If the table has `divided_by`, then `min`, `max` and `multiple_of` test the quotient, rounded down.
"""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput

Facts = Mapping[str, Any]
Conditions = Mapping[str, Any]

_SCALARS = (str, int, float)
# A description of a list of values names at most this many of them.
_MAX_LISTED = 8
_MAX_DIVISOR = 2**63


def check_conditions(conditions: object) -> Conditions:
    """Return `conditions` if they are well formed, or raise `InvalidInput` naming the fact."""
    if not isinstance(conditions, dict):
        raise InvalidInput(f"conditions must be a table of facts, not {brief(conditions)}")
    for fact, condition in conditions.items():
        if not isinstance(condition, dict):
            _check_values(fact, condition)
            continue
        for test, bound in condition.items():
            if test == "not":
                _check_values(fact, bound)
            elif test not in ("min", "max", "multiple_of", "divided_by"):
                raise InvalidInput(
                    f"{fact}: {brief(test)} is not min, max, multiple_of, divided_by or not"
                )
            elif not _is_valid_bound(test, bound):
                raise InvalidInput(f"{fact}: {test} cannot be {brief(bound)}")
    return conditions


def holds(condition: Any, value: Any) -> bool:
    """Say whether `value` meets one condition. An absent fact is `None`, and meets none."""
    if isinstance(condition, list):
        return bool(value in condition)
    if isinstance(condition, _SCALARS):
        return bool(value == condition)
    if value is None or ("not" in condition and holds(condition["not"], value)):
        return False
    # `int` and `float` are listed because testing for them is much faster than testing for `Real`.
    if not isinstance(value, (int, float, Real)):
        return bool(condition.keys() <= {"not"})
    if "divided_by" in condition:
        value //= condition["divided_by"]
    return bool(
        condition.get("min", value) <= value <= condition.get("max", value)
        and ("multiple_of" not in condition or value % condition["multiple_of"] == 0)
    )


def all_hold(conditions: Conditions, facts: Facts) -> bool:
    """Say whether `facts` meet every condition."""
    return all(holds(condition, facts.get(fact)) for fact, condition in conditions.items())


def violations(conditions: Conditions, facts: Facts) -> list[str]:
    """Describe each condition that `facts` do not meet, as in `batch is 512, not 1 to 256`."""
    return [
        f"{fact} is {facts.get(fact, 'absent')}, not {_describe(condition)}"
        for fact, condition in conditions.items()
        if not holds(condition, facts.get(fact))
    ]


def _is_valid_bound(test: str, bound: Any) -> bool:
    if type(bound) not in (int, float):
        return False
    if test in ("min", "max"):
        return isinstance(bound, int) or not math.isnan(bound)
    return bool(0 < bound < _MAX_DIVISOR)


def _check_values(fact: object, values: object) -> None:
    for value in values if isinstance(values, list) else [values]:
        if not isinstance(value, _SCALARS):
            raise InvalidInput(f"{fact}: {brief(value)} is not a number, a boolean or text")


def _describe(condition: Any) -> str:
    if isinstance(condition, list):
        listed = " or ".join(map(str, condition[:_MAX_LISTED])) or "any value"
        return listed + (" or the like" if len(condition) > _MAX_LISTED else "")
    if isinstance(condition, _SCALARS):
        return str(condition)
    if "divided_by" in condition:
        rest = {test: bound for test, bound in condition.items() if test != "divided_by"}
        return f"{_describe(rest)} once divided by {condition['divided_by']}"
    words = {"min": "at least", "max": "at most", "multiple_of": "a multiple of"}
    if condition.keys() == {"min", "max"}:
        return f"{condition['min']} to {condition['max']}"
    return " and ".join(
        f"{words.get(test, 'other than')} {_describe(bound)}" for test, bound in condition.items()
    )
