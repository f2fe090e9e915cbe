"""Checking an erratum's conditions on a convolution, and spelling them as its facts are spelt."""

from typing import Any

from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput
from heurcache.families.conditions import Conditions, holds
from heurcache.families.conv.convolution import Convolution
from heurcache.families.conv.form import DIRECTIONS, DTYPES, LAYOUTS

_FACTS = Convolution((1, 1, 1, 1), (1, 1, 1, 1)).facts()
_CASTS = [f"cast {one} to {dtype}" for one in ("input", "weight", "output") for dtype in DTYPES]
_TEXTS = {
    "direction": DIRECTIONS,
    "dtype": DTYPES,
    "layout": LAYOUTS[2] + LAYOUTS[3],
    "variant": ("plain", *_CASTS, "tf32", "bias"),  # In the order in which a variant lists them.
}
_NUMBERS = {
    "spatial_dim": (2, 3),
    **dict.fromkeys(("in_alignment", "out_alignment"), (1, 2, 4, 8, 16, 32)),
    **{fact: (False, True) for fact, value in _FACTS.items() if isinstance(value, bool)},
}


def checked_conditions(conditions: Conditions) -> Conditions:
    """Refuse what could never match, since such an erratum would silently protect nobody."""
    checked = {fact: _checked(fact, condition) for fact, condition in conditions.items()}
    for fact in checked.keys() & _NUMBERS.keys():
        if not any(holds(checked[fact], value) for value in _NUMBERS[fact]):
            raise InvalidInput(f"when: {fact} can only be {_listed(_NUMBERS[fact])}")
    layouts = [
        one for n in LAYOUTS if holds(checked.get("spatial_dim", n), n) for one in LAYOUTS[n]
    ]
    if isinstance(layout := checked.get("layout"), str) and layout.split("/")[0] not in layouts:
        raise InvalidInput(f"when: with that spatial_dim, layout can only be {_listed(layouts)}")
    return checked


def _checked(fact: str, condition: Any) -> Any:
    if fact not in _FACTS:
        raise InvalidInput(f"when: {brief(fact)} is not one of {_listed(_FACTS)}")
    is_text = fact in _TEXTS
    if isinstance(condition, list):
        return [_checked(fact, one) for one in condition]
    if isinstance(condition, dict):
        if is_text and condition.keys() - {"not"}:
            raise InvalidInput(f"when: {fact} is text, so it has no min, max or multiple")
        return {k: _checked(fact, one) if k == "not" else one for k, one in condition.items()}
    if isinstance(condition, str) != is_text:
        kind = "text" if is_text else "a number or a boolean"
        raise InvalidInput(f"when: {fact} must be {kind}, not {brief(condition)}")
    if is_text:
        return _spelt(fact, condition)
    if fact not in _NUMBERS and (condition % 1 or condition < (not fact.startswith("pad_"))):
        raise InvalidInput(f"when: {fact} is never {brief(condition)}")
    return condition


def _spelt(fact: str, text: str) -> str:
    choices = {choice.lower(): choice for choice in _TEXTS[fact]}
    given = [" ".join(one.split()) for one in text.lower().split("," if fact == "variant" else "/")]
    if not choices.keys() >= set(given):
        known = "plain, tf32, bias, cast input to fp8, ..." if fact == "variant" else None
        raise InvalidInput(
            f"when: {fact} {brief(text)} is not one of {known or _listed(_TEXTS[fact])}"
        )
    parts = [choices[one] for one in given]
    if len(set(parts)) == 1 or parts == ["int8", "int8", "int32"]:
        return parts[0]
    if fact == "variant" and "plain" not in parts:
        return ", ".join(sorted(set(parts), key=_TEXTS[fact].index))
    if fact in ("dtype", "layout") and len(parts) == 3:
        return "/".join(parts)
    raise InvalidInput(f"when: no {fact} is {brief(text)}; for any of several, write a list")


def _listed(values: Any) -> str:
    return ", ".join(map(str, values))
