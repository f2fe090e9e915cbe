"""Checking an erratum's conditions on convolutions, and normalising how they are spelt."""

from collections.abc import Iterable
from typing import Any

from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput
from heurcache.families.conditions import Conditions, holds
from heurcache.families.conv.convolution import Convolution
from heurcache.families.conv.form import DIRECTIONS, DTYPES, LAYOUTS, TENSOR_NAMES
from heurcache.families.conv.traits import ALIGNMENTS, BOOLEAN_TRAITS

_FACT_NAMES = tuple(Convolution((1, 1, 1, 1), (1, 1, 1, 1)).facts())
_CASTS = [f"cast {tensor} to {dtype}" for tensor in TENSOR_NAMES for dtype in DTYPES]
# The words from which each textual fact is made.
_TEXT_CHOICES = {
    "direction": DIRECTIONS,
    "dtype": DTYPES,
    "layout": LAYOUTS[2] + LAYOUTS[3],
    "variant": ("plain", *_CASTS, "tf32", "bias"),  # A variant lists its parts in this order.
}
# The numeric facts that can take only a few values. All other numeric facts are sizes.
_NUMBER_CHOICES = {
    "spatial_dim": (2, 3),
    **dict.fromkeys(("in_alignment", "out_alignment"), tuple(sorted(set(ALIGNMENTS)))),
    **dict.fromkeys(BOOLEAN_TRAITS, (False, True)),
}


def checked_conditions(conditions: Conditions) -> Conditions:
    """Return the conditions with their text spelt as a problem's facts spell it.

    Raises `InvalidInput` for conditions that could never match, because such an erratum would
    silently protect nobody.
    """
    checked = {fact: _checked(fact, condition) for fact, condition in conditions.items()}
    for fact in checked.keys() & _NUMBER_CHOICES.keys():
        if not any(holds(checked[fact], value) for value in _NUMBER_CHOICES[fact]):
            raise InvalidInput(f"when: {fact} can only be {_listed(_NUMBER_CHOICES[fact])}")
    possible_layouts: list[str] = []
    for spatial_dim, layouts in LAYOUTS.items():
        if "spatial_dim" not in checked or holds(checked["spatial_dim"], spatial_dim):
            possible_layouts += layouts
    layout = checked.get("layout")
    if isinstance(layout, str) and layout.split("/")[0] not in possible_layouts:
        raise InvalidInput(
            f"when: with that spatial_dim, layout can only be {_listed(possible_layouts)}"
        )
    return checked


def _checked(fact: str, condition: Any) -> Any:
    if fact not in _FACT_NAMES:
        raise InvalidInput(f"when: {brief(fact)} is not one of {_listed(_FACT_NAMES)}")
    is_text = fact in _TEXT_CHOICES
    if isinstance(condition, list):
        return [_checked(fact, value) for value in condition]
    if isinstance(condition, dict):
        if is_text and condition.keys() - {"not"}:
            raise InvalidInput(f"when: {fact} is text, so it has no min, max or multiple")
        return {
            test: _checked(fact, operand) if test == "not" else operand
            for test, operand in condition.items()
        }
    if isinstance(condition, str) != is_text:
        expected = "text" if is_text else "a number or a boolean"
        raise InvalidInput(f"when: {fact} must be {expected}, not {brief(condition)}")
    if is_text:
        return _normalised_text(fact, condition)
    if fact not in _NUMBER_CHOICES:
        min_size = 0 if fact.startswith("pad_") else 1
        if condition % 1 or condition < min_size:
            raise InvalidInput(f"when: {fact} is never {brief(condition)}")
    return condition


def _normalised_text(fact: str, text: str) -> str:
    """Spell a value as `Form.facts` does. It may have parts, as `NCHW/NHWC/NCHW` has."""
    choices = {choice.lower(): choice for choice in _TEXT_CHOICES[fact]}
    separator = "," if fact == "variant" else "/"
    given = [" ".join(part.split()) for part in text.lower().split(separator)]
    if not choices.keys() >= set(given):
        if fact == "variant":
            known = "plain, tf32, bias, cast input to fp8, ..."
        else:
            known = _listed(_TEXT_CHOICES[fact])
        raise InvalidInput(f"when: {fact} {brief(text)} is not one of {known}")
    parts = [choices[part] for part in given]
    if len(set(parts)) == 1 or parts == ["int8", "int8", "int32"]:
        return parts[0]
    if fact == "variant" and "plain" not in parts:
        return ", ".join(sorted(set(parts), key=_TEXT_CHOICES[fact].index))
    if fact in ("dtype", "layout") and len(parts) == 3:
        return "/".join(parts)
    raise InvalidInput(f"when: no {fact} is {brief(text)}; for any of several, write a list")


def _listed(values: Iterable[object]) -> str:
    return ", ".join(map(str, values))
