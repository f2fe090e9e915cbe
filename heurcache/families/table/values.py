"""What a cell of a table, or a caller's value, means, however it is spelt.

The recipe `table-1` reads values through this module. Stored models depend on that recipe, so no
result here may change.
"""

import math
from numbers import Integral, Real

import numpy as np

from heurcache._runtime.text import pattern

Value = None | bool | int | float | str

_NUMBER = pattern(r"[+-]?(?:[0-9]{1,40}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]{1,3})?")
_BOOLEANS = {"true": True, "false": False}
_MISSING_SPELLINGS = frozenset(["", "none", "null", "nan", "na", "n/a", "#n/a", "<na>"])
# Up to this magnitude, a float holds every integer exactly.
_MAX_EXACT_INTEGER = 2**53

# Finds the bare name of an element type in `torch.float16` or `<class 'numpy.float16'>`.
_QUALIFIED_TYPE = pattern(r"(?:<class ')?(?:(?:torch|numpy|np|tl|jax\.numpy|jnp)\.)?(\w+)(?:'>)?")
_TYPE_ALIASES = {
    "fp64": ("float64", "f64", "double"),
    "fp32": ("float32", "f32", "float"),
    "fp16": ("float16", "f16", "half"),
    "bf16": ("bfloat16", "bfp16"),
    "tf32": ("tfloat32",),
    "fp8e4m3": ("float8_e4m3fn", "fp8e4nv", "float8e4nv", "e4m3"),
    "fp8e5m2": ("float8_e5m2", "fp8e5", "float8e5", "e5m2"),
    **{f"int{bits}": (f"i{bits}",) for bits in (4, 8, 16, 32, 64)},
    **{f"uint{bits}": (f"u{bits}",) for bits in (4, 8, 16, 32, 64)},
}
_CANONICAL_TYPES = {
    spelling: name for name, aliases in _TYPE_ALIASES.items() for spelling in (name, *aliases)
}
_TYPE_BITS = pattern(r"(?:fp|bf|tf|b?float|u?int)(4|6|8|16|32|64)(?![0-9])")


def plain(value: object) -> Value:
    """Return `value` as JSON would hold it. "64" and 64.0 give 64, and an object gives its text."""
    if type(value) is int or value is None:
        return value
    if isinstance(value, str):
        return _plain_text(value.strip())
    if isinstance(value, (bool, np.bool_)):
        return bool(value)
    # `float` is tested first because testing for the abstract classes is much slower.
    if isinstance(value, float):
        return _plain_float(float(value))
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real):
        return _plain_float(float(value))
    return plain(str(value))


def meaning(value: Value) -> Value:
    """Return the canonical form of a plain value.

    `torch.float16`, `half` and `FP16` all give `fp16`, and `null` and `N/A` give `None`.
    """
    if not isinstance(value, str):
        return value
    lower = value.lower()
    if lower in _MISSING_SPELLINGS:
        return None
    return _CANONICAL_TYPES.get(_unqualified(lower), value)


def folded(value: Value) -> Value:
    """Return the `meaning` of a plain value, with the letter case of any text folded."""
    canonical = meaning(value)
    return canonical.casefold() if isinstance(canonical, str) else canonical


def element_bits(value: Value) -> int:
    """Return the width of the element type that `value` names, or 0 if it names none."""
    name = meaning(value)
    match = _TYPE_BITS.match(_unqualified(name.lower())) if isinstance(name, str) else None
    return int(match[1]) if match else 0


def is_number(value: object) -> bool:
    """Say whether a plain value is a number. Booleans count as the numbers 0 and 1."""
    return isinstance(value, (int, float))


def _plain_text(text: str) -> Value:
    if not _NUMBER.fullmatch(text):
        return _BOOLEANS.get(text.lower(), text or None)
    if text.lstrip("+-").isdigit():
        return int(text)
    return _plain_float(float(text))


def _plain_float(number: float) -> Value:
    if not math.isfinite(number):
        return str(number)
    return int(number) if number.is_integer() and abs(number) <= _MAX_EXACT_INTEGER else number


def _unqualified(text: str) -> str:
    match = _QUALIFIED_TYPE.fullmatch(text)
    return match[1] if match else text
