"""A convolution's form: all that is not a size, such as its types, layouts and direction."""

import itertools
import struct
from typing import Any, NamedTuple

from heurcache._runtime.text import brief
from heurcache.errors import InvalidProblem

Triple = tuple[str, str, str]
Casts = tuple[str | None, str | None, str | None]

DIRECTIONS = ("forward", "backward_data", "backward_weights")
DTYPES = ("fp32", "fp16", "bf16", "int8", "int32", "fp8", "bf8")
# MIOpen reports NHCW, NDHCW or NDCHW for a channels-last tensor of one channel and a width of 1.
LAYOUTS = {
    2: ("NCHW", "NHWC", "CHWN", "NCHWc", "CHWNc", "NHCW"),
    3: ("NCDHW", "NDHWC", "NDHCW", "NDCHW"),
}

# The form as a model reads it, each 0 or 1. Part of the recipe `conv-1`, so it never changes.
FLAG_FIELDS = (
    *("is_3d", "is_backward_data", "is_backward_weights"),
    *("is_fp32", "is_fp16", "is_bf16", "is_int8", "is_channels_last"),
)

# A problem's kind is one integer: its form's number, above this many bits of shape traits.
SHAPE_BITS = 21

_DTYPE_NAMES = {name: name for name in DTYPES} | {
    "float32": "fp32",
    "float16": "fp16",
    "half": "fp16",
    "bfloat16": "bf16",
    "bfp16": "bf16",
}
_DIRECTION_NAMES = {name: name for name in DIRECTIONS}
_LAYOUT_NAMES = {
    2: {name.lower(): name for name in LAYOUTS[2]},
    3: {name.lower(): name for name in LAYOUTS[3]} | {"nchw": "NCDHW", "nhwc": "NDHWC"},
}


class Form(NamedTuple):
    """Triples are (input, weight, output) of the forward convolution, in every direction."""

    spatial_dim: int
    dtypes: Triple
    layouts: Triple
    direction: str
    casts: Casts
    tf32: bool
    bias: bool
    flags: bytes
    identity: bytes  # What tells this form from another with the same flags; mostly empty.
    kind: int

    def facts(self) -> dict[str, Any]:
        """Return the facts that conditions can test."""
        casts = [
            f"cast {tensor} to {cast}"
            for tensor, cast in zip(("input", "weight", "output"), self.casts, strict=True)
            if cast
        ]
        extras = casts + ["tf32"] * self.tf32 + ["bias"] * self.bias
        # MIOpen's driver writes int8 with an int32 output; its shipped records say plain int8.
        plain_int8 = self.dtypes == ("int8", "int8", "int32")
        return {
            "spatial_dim": self.spatial_dim,
            "direction": self.direction,
            "dtype": "int8" if plain_int8 else _one_name(self.dtypes),
            "layout": _one_name(self.layouts),
            "variant": ", ".join(extras) or "plain",
        }


# Both tables only grow, by single dict operations, so they need no lock.
_forms: dict[tuple[object, ...], Form] = {}
FORMS_BY_SPELLING: dict[tuple[object, ...], Form] = {}
_MOST_SPELLINGS = 4096
_numbers = itertools.count(1)


def make_form(*spelling: Any) -> Form:
    """Check and intern (spatial_dim, dtype, layout, direction, casts, tf32, bias)."""
    spatial_dim, dtype, layout, direction, casts, tf32, bias = spelling
    layout = LAYOUTS[spatial_dim][0] if layout is None else layout
    for field, flag in (("tf32", tf32), ("bias", bias)):
        if not isinstance(flag, int) or flag not in (0, 1):
            raise InvalidProblem(f"{field} must be True or False, not {brief(flag)}")
    fields: tuple[Any, ...] = (
        spatial_dim,
        tuple(_name("dtype", one, _DTYPE_NAMES) for one in _three("dtype", dtype)),
        tuple(_name("layout", one, _LAYOUT_NAMES[spatial_dim]) for one in _three("layout", layout)),
        _name("direction", direction, _DIRECTION_NAMES),
        tuple(
            None if one is None else _name("casts", one, _DTYPE_NAMES)
            for one in _three("casts", casts)
        ),
        bool(tf32),
        bool(bias),
    )
    form = _forms.get(fields) or _forms.setdefault(fields, _new_form(*fields))
    if len(FORMS_BY_SPELLING) < _MOST_SPELLINGS and all(map(_is_plain, spelling)):
        FORMS_BY_SPELLING[spelling] = form
    return form


def _new_form(
    spatial_dim: int,
    dtypes: Triple,
    layouts: Triple,
    direction: str,
    casts: Casts,
    tf32: bool,
    bias: bool,
) -> Form:
    flags = (
        spatial_dim == 3,
        *(direction == name for name in DIRECTIONS[1:]),
        *(dtypes[0] == name for name in DTYPES[:4]),
        layouts[0] in ("NHWC", "NDHWC"),
    )
    flags_tell_all = (
        _one_name(dtypes) in DTYPES[:4]
        and _one_name(layouts) in LAYOUTS[spatial_dim][:2]
        and not (any(casts) or tf32 or bias)
    )
    identity = b"" if flags_tell_all else repr((dtypes, layouts, casts, tf32, bias)).encode()
    packed = struct.pack(f"{len(flags)}f", *flags)
    kind = next(_numbers) << SHAPE_BITS
    return Form(spatial_dim, dtypes, layouts, direction, casts, tf32, bias, packed, identity, kind)


def _is_plain(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return value is None or type(value) in (str, int, bool)


def _one_name(triple: Triple) -> str:
    return triple[0] if len(set(triple)) == 1 else "/".join(triple)


def _three(field: str, value: object) -> tuple[object, ...]:
    if not isinstance(value, (tuple, list)):
        return (value,) * 3
    if len(value) != 3:
        raise InvalidProblem(
            f"{field} must be one name or three (input, weight, output), not {brief(value)}"
        )
    return tuple(value)


def _name(field: str, value: object, names: dict[str, str]) -> str:
    # Going through str() admits numpy's and torch's own dtype objects.
    spelt = str(getattr(value, "__name__", value)).lower().removeprefix("torch.")
    if spelt not in names:
        known = ", ".join(dict.fromkeys(names.values()))
        raise InvalidProblem(f"{field} {brief(value)} is not one of {known}")
    return names[spelt]
