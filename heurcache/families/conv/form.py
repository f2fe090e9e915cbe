"""A convolution's form: everything but its sizes, such as its data types, layouts and direction."""

import itertools
import struct
from typing import Any, NamedTuple

from heurcache._runtime.text import brief
from heurcache.errors import InvalidProblem
from heurcache.families.conv.traits import FORM_SHIFT

# A triple has one value for each of the input, the weights and the output.
Triple = tuple[str, str, str]
Casts = tuple[str | None, str | None, str | None]
TENSOR_NAMES = ("input", "weight", "output")

FORWARD, BACKWARD_DATA, BACKWARD_WEIGHTS = "forward", "backward_data", "backward_weights"
DIRECTIONS = (FORWARD, BACKWARD_DATA, BACKWARD_WEIGHTS)
# MIOpen runs a transposed layer as the plain convolution from the layer's output back to its
# input. This maps each direction of the layer to the direction of that convolution.
TRANSPOSED_DIRECTIONS = {
    FORWARD: BACKWARD_DATA,
    BACKWARD_DATA: FORWARD,
    BACKWARD_WEIGHTS: BACKWARD_WEIGHTS,
}

DTYPES = ("fp32", "fp16", "bf16", "int8", "int32", "fp8", "bf8")
ELEMENT_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2, "int8": 1, "int32": 4, "fp8": 1, "bf8": 1}

# The layouts by the number of spatial dimensions. The first of each is the default. MIOpen reports
# NHCW, NDHCW or NDCHW for a channels-last tensor that has one channel and a width of 1.
LAYOUTS = {
    2: ("NCHW", "NHWC", "CHWN", "NCHWc", "CHWNc", "NHCW"),
    3: ("NCDHW", "NDHWC", "NDHCW", "NDCHW"),
}
CHANNELS_FIRST = ("NCHW", "NCDHW")
CHANNELS_LAST = ("NHWC", "NDHWC")

# The features by which a model reads a form, each 0 or 1. They are part of the recipe `conv-1`,
# which stored models use, so they never change.
FLAG_FIELDS = (
    "is_3d",
    "is_backward_data",
    "is_backward_weights",
    "is_fp32",
    "is_fp16",
    "is_bf16",
    "is_int8",
    "is_channels_last",
)
_FLAGGED_DTYPES = ("fp32", "fp16", "bf16", "int8")

# Each of these tables maps the accepted spellings, in lower case, to our name.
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
    """What a convolution is apart from its sizes. `make_form` makes one instance of each form.

    The triples describe the input, weights and output of the forward convolution, whatever the
    direction is.
    """

    spatial_dim: int
    dtypes: Triple
    layouts: Triple
    direction: str
    casts: Casts
    tf32: bool
    bias: bool
    # The values of FLAG_FIELDS, as float32.
    flags: bytes
    # Tells this form from others that have the same flags. It is empty for the common forms.
    identity: bytes
    # The form's part of a problem's kind. Forms are numbered as they are first seen, so the value
    # means nothing in another process.
    kind: int

    def facts(self) -> dict[str, Any]:
        """Return the form's facts, which conditions can test."""
        variants = [
            f"cast {tensor} to {cast}"
            for tensor, cast in zip(TENSOR_NAMES, self.casts, strict=True)
            if cast
        ]
        if self.tf32:
            variants.append("tf32")
        if self.bias:
            variants.append("bias")
        # MIOpen's driver writes int8 with an int32 output, but its shipped records say plain int8.
        is_plain_int8 = self.dtypes == ("int8", "int8", "int32")
        return {
            "spatial_dim": self.spatial_dim,
            "direction": self.direction,
            "dtype": "int8" if is_plain_int8 else _joined_name(self.dtypes),
            "layout": _joined_name(self.layouts),
            "variant": ", ".join(variants) or "plain",
        }


# The forms by their normalised fields, and by the arguments that callers gave for them. Both
# tables only grow, by single dictionary operations, so they need no lock.
_forms: dict[tuple[object, ...], Form] = {}
FORMS_BY_SPELLING: dict[tuple[object, ...], Form] = {}
_MAX_SPELLINGS = 4096
_form_numbers = itertools.count(1)


def make_form(*spelling: Any) -> Form:
    """Return the form for (spatial_dim, dtype, layout, direction, casts, tf32, bias).

    Raises `InvalidProblem` if one of them is not valid.
    """
    spatial_dim, dtype, layout, direction, casts, tf32, bias = spelling
    if layout is None:
        layout = LAYOUTS[spatial_dim][0]
    for field, flag in (("tf32", tf32), ("bias", bias)):
        if not isinstance(flag, int) or flag not in (0, 1):
            raise InvalidProblem(f"{field} must be True or False, not {brief(flag)}")
    dtypes = tuple(_normalise("dtype", name, _DTYPE_NAMES) for name in _as_triple("dtype", dtype))
    layouts = tuple(
        _normalise("layout", name, _LAYOUT_NAMES[spatial_dim])
        for name in _as_triple("layout", layout)
    )
    direction = _normalise("direction", direction, _DIRECTION_NAMES)
    casts = tuple(
        None if name is None else _normalise("casts", name, _DTYPE_NAMES)
        for name in _as_triple("casts", casts)
    )
    tf32, bias = bool(tf32), bool(bias)
    fields: tuple[Any, ...] = (spatial_dim, dtypes, layouts, direction, casts, tf32, bias)
    # If two threads make the same form at once, `setdefault` gives both of them the first.
    form = _forms.get(fields) or _forms.setdefault(fields, _new_form(*fields))
    if len(FORMS_BY_SPELLING) < _MAX_SPELLINGS and _is_builtin_value(spelling):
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
        direction == BACKWARD_DATA,
        direction == BACKWARD_WEIGHTS,
        *(dtypes[0] == name for name in _FLAGGED_DTYPES),
        layouts[0] in CHANNELS_LAST,
    )
    flags_identify_form = (
        _joined_name(dtypes) in _FLAGGED_DTYPES
        and _joined_name(layouts) in CHANNELS_FIRST + CHANNELS_LAST
        and not (any(casts) or tf32 or bias)
    )
    identity = b"" if flags_identify_form else repr((dtypes, layouts, casts, tf32, bias)).encode()
    packed = struct.pack(f"{len(flags)}f", *flags)
    kind = next(_form_numbers) << FORM_SHIFT
    return Form(spatial_dim, dtypes, layouts, direction, casts, tf32, bias, packed, identity, kind)


def _is_builtin_value(value: object) -> bool:
    """Say whether a value is made of immutable built-in types, and so is safe to keep as a key."""
    if type(value) is tuple:
        return all(map(_is_builtin_value, value))
    return value is None or type(value) in (str, int, bool)


def _joined_name(triple: Triple) -> str:
    """Return the name that all three tensors share, or else their names joined by slashes."""
    return triple[0] if len(set(triple)) == 1 else "/".join(triple)


def _as_triple(field: str, value: object) -> tuple[object, ...]:
    if not isinstance(value, (tuple, list)):
        return (value,) * 3
    if len(value) != 3:
        raise InvalidProblem(
            f"{field} must be one name or three (input, weight, output), not {brief(value)}"
        )
    return tuple(value)


def _normalise(field: str, value: object, names: dict[str, str]) -> str:
    # Going through str() admits numpy's and PyTorch's own dtype objects.
    spelling = str(getattr(value, "__name__", value)).lower().removeprefix("torch.")
    if spelling not in names:
        known = ", ".join(dict.fromkeys(names.values()))
        raise InvalidProblem(f"{field} {brief(value)} is not one of {known}")
    return names[spelling]
