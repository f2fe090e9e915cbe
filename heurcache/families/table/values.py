"""What a cell or a caller's value means, however it is spelt.

The recipe `table-1` reads values through this module, so no result here may change.
"""

import math
from numbers import Integral, Real

import numpy as np

from heurcache._runtime.text import pattern

Value = None | bool | int | float | str

_NUMBER = pattern(r"[+-]?(?:[0-9]{1,40}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]{1,3})?")
_BOOLEANS = {"true": True, "false": False}
_NOTHING = frozenset(["", "none", "null", "nan", "na", "n/a", "#n/a", "<na>"])
_EXACT = 2**53

_TYPE_WRAPPING = pattern(r"(?:<class ')?(?:(?:torch|numpy|np|tl|jax\.numpy|jnp)\.)?(\w+)(?:'>)?")
_TYPE_SPELLINGS = {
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
_TYPES = {one: name for name, others in _TYPE_SPELLINGS.items() for one in (name, *others)}
_TYPE_BITS = pattern(r"(?:fp|bf|tf|b?float|u?int)(4|6|8|16|32|64)(?![0-9])")


def plain(value: object) -> Value:
    """Return `value` as JSON would hold it: "64" and 64.0 give 64, and an object gives its text."""
    if type(value) is int or value is None:
        return value
    if isinstance(value, str):
        text = value.strip()
        if not _NUMBER.fullmatch(text):
            return _BOOLEANS.get(text.lower(), text or None)
        if text.lstrip("+-").isdigit():
            return int(text)
        return _plain_float(float(text))
    if isinstance(value, (bool, np.bool_)):
        return bool(value)
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real):
        return _plain_float(float(value))
    return plain(str(value))


def meaning(value: Value) -> Value:
    """Return one value for all that mean the same, as torch.float16, half and FP16 do."""
    if not isinstance(value, str):
        return value
    lower = value.lower()
    return None if lower in _NOTHING else _TYPES.get(_unwrapped(lower), value)


def folded(value: Value) -> Value:
    """Like `meaning`, blind to letter case."""
    meant = meaning(value)
    return meant.casefold() if isinstance(meant, str) else meant


def element_bits(value: Value) -> int:
    """Return the width of the element type that `value` names, or 0 if it names none."""
    name = meaning(value)
    match = _TYPE_BITS.match(_unwrapped(name.lower())) if isinstance(name, str) else None
    return int(match[1]) if match else 0


def is_number(value: object) -> bool:
    """Say whether a plain value is a number. Booleans are the numbers 0 and 1."""
    return isinstance(value, (int, float))


def _plain_float(number: float) -> Value:
    if not math.isfinite(number):
        return str(number)
    return int(number) if number.is_integer() and abs(number) <= _EXACT else number


def _unwrapped(text: str) -> str:
    match = _TYPE_WRAPPING.fullmatch(text)
    return match[1] if match else text
