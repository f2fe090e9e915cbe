"""A convolution's sizes, checked and packed. The grammar of keys and commands builds on this."""

import operator
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from heurcache._runtime.text import brief
from heurcache.errors import InvalidProblem
from heurcache.families.conv.form import (
    FLAG_FIELDS,
    FORMS_BY_SPELLING,
    SHAPE_BITS,
    Form,
    Triple,
    make_form,
)

# A 2D problem has a depth of 1, with no padding and a stride and dilation of 1 on that axis.
SIZE_FIELDS = (
    *("batch", "in_channels", "out_channels", "groups", "in_per_group", "out_per_group"),
    *("in_d", "in_h", "in_w", "fil_d", "fil_h", "fil_w", "out_d", "out_h", "out_w"),
    *("pad_d", "pad_h", "pad_w", "stride_d", "stride_h", "stride_w"),
    *("dilation_d", "dilation_h", "dilation_w"),
)
# What the recipe `conv-1` feeds a model, as float32. Stored models depend on this order.
ROW_FIELDS = SIZE_FIELDS + FLAG_FIELDS

# The facts that a problem's kind settles, with the bits of the kind that hold each.
_FORM_BITS = -1 << SHAPE_BITS
TRAIT_BITS = {
    **dict.fromkeys(("spatial_dim", "direction", "dtype", "layout", "variant"), _FORM_BITS),
    "filter_1x1": 1,
    "filter_3x3": 2,
    "strided": 4,
    "padded": 8,
    "dilated": 16,
    "grouped": 32,
    "depthwise": 64,
    "in_alignment": 63 << 7,
    "out_alignment": 63 << 13,
}
# Set where an input or output image holds 2^29 elements or more, which few solvers can index.
HUGE_IMAGE_BIT = 1 << 19
# Clear where no size is near a solver's limit: each is under 2^16; the three tensors are under 2^28
# elements; a group's filters and the output's pixels under 2^22; and there are over 4 channels.
EXTREME_BIT = 1 << 20
# The largest power of two, up to 32, that divides a number with these low five bits.
_ALIGNMENT = [(low | 32) & -(low | 32) for low in range(32)]
_IN_ALIGNMENT_BITS = [alignment << 7 for alignment in _ALIGNMENT]
_OUT_ALIGNMENT_BITS = [alignment << 13 for alignment in _ALIGNMENT]

# MIOpen holds sizes in 32-bit integers.
MAX_SIZE = 2**31 - 1

_AXES = ("depth", "height", "width")
_pack_sizes = struct.Struct(f"{len(SIZE_FIELDS)}f").pack
_EXACT_IN_FLOAT32 = 2**24

_Axes = int | Sequence[int]


class Convolution:
    """All of `ConvProblem` but its spellings, whose readers need this class in turn."""

    # `_row` is ROW_FIELDS as float32 bytes, `_token` is
    # the identity (bytes cache their hash), and `_kind` holds the facts of TRAIT_BITS.
    __slots__ = ("_form", "_kind", "_row", "_sizes", "_token")
    _form: Form
    _kind: int
    _row: bytes
    _sizes: tuple[int, ...]
    _token: bytes

    def __init__(
        self,
        input_shape: Sequence[int],
        weight_shape: Sequence[int],
        stride: _Axes = 1,
        padding: _Axes = 0,
        dilation: _Axes = 1,
        groups: int = 1,
        *,
        dtype: str | Sequence[str] = "fp32",
        layout: str | Sequence[str] | None = None,
        direction: str = "forward",
        casts: Sequence[str | None] | None = None,
        tf32: bool = False,
        bias: bool = False,
    ) -> None:
        # This runs on the launch path, so sound plain integers pass in a few comparisons.
        # Anything else goes to `check_shape`, which converts it or names the fault.
        try:
            measured = _measure(input_shape, weight_shape, stride, padding, dilation, groups)
        except (TypeError, ValueError, ArithmeticError):
            clean = check_shape(input_shape, weight_shape, stride, padding, dilation, groups)
            measured = _measure(*clean)
        spatial_dim, sizes, traits, exact = measured
        spelling = (spatial_dim, dtype, layout, direction, casts, tf32, bias)
        try:
            form = FORMS_BY_SPELLING[spelling]
        except (KeyError, TypeError):
            form = None
        if form is None:
            form = make_form(*spelling)
        self._form = form
        self._sizes = sizes
        self._kind = form.kind | traits
        self._row = row = _pack_sizes(*sizes) + form.flags
        self._token = row + form.identity if exact else row + form.identity + repr(sizes).encode()

    @property
    def spatial_dim(self) -> int:
        return self._form.spatial_dim

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (self._sizes[0], self._sizes[1], *self._axes(6))

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return (self._sizes[2], self._sizes[4], *self._axes(9))

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self._sizes[0], self._sizes[2], *self._axes(12))

    @property
    def padding(self) -> tuple[int, ...]:
        return self._axes(15)

    @property
    def stride(self) -> tuple[int, ...]:
        return self._axes(18)

    @property
    def dilation(self) -> tuple[int, ...]:
        return self._axes(21)

    @property
    def groups(self) -> int:
        return self._sizes[3]

    @property
    def dtype(self) -> str | Triple:
        """One name, or (input, weight, output) where they differ."""
        return _one_or_three(self._form.dtypes)

    @property
    def layout(self) -> str | Triple:
        """One name, or (input, weight, output) where they differ."""
        return _one_or_three(self._form.layouts)

    @property
    def direction(self) -> str:
        return self._form.direction

    def facts(self) -> dict[str, Any]:
        """Return every named value that errata and a model's rules can test."""
        facts: dict[str, Any] = dict(zip(SIZE_FIELDS, self._sizes, strict=True))
        facts.update(self._form.facts())
        for trait, bits in TRAIT_BITS.items():
            if 0 < bits < 128:
                facts[trait] = bool(self._kind & bits)
        facts["in_alignment"] = _ALIGNMENT[facts["in_per_group"] & 31]
        facts["out_alignment"] = _ALIGNMENT[facts["out_per_group"] & 31]
        return facts

    def _axes(self, start: int) -> tuple[int, ...]:
        return self._sizes[start + 3 - self._form.spatial_dim : start + 3]

    def __eq__(self, other: object) -> bool:
        return self._token == other._token if isinstance(other, Convolution) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._token)


_Kind = TypeVar("_Kind", bound=Convolution)

# The package's own view of a problem, kept off the class so that users do not come to rely on it.
form_of: Callable[[Convolution], Form] = operator.attrgetter("_form")
kind_of: Callable[[Convolution], int] = operator.attrgetter("_kind")
row_of: Callable[[Convolution], bytes] = operator.attrgetter("_row")
sizes_of: Callable[[Convolution], tuple[int, ...]] = operator.attrgetter("_sizes")
token_of: Callable[[Convolution], bytes] = operator.attrgetter("_token")


def conv_rows(problems: Iterable[Convolution]) -> NDArray[np.float32]:
    """Return a read-only matrix with one row of `ROW_FIELDS` for each problem."""
    packed = b"".join([problem._row for problem in problems])  # noqa: SLF001
    return np.frombuffer(packed, np.float32).reshape(-1, len(ROW_FIELDS))


def recast(convolution: Convolution, subclass: type[_Kind]) -> _Kind:
    """Return the same convolution as an instance of `subclass`."""
    copy = object.__new__(subclass)
    for name in Convolution.__slots__:
        setattr(copy, name, getattr(convolution, name))
    return copy


def _one_or_three(triple: Triple) -> str | Triple:
    return triple[0] if triple[0] == triple[1] == triple[2] else triple


def _measure(
    input_shape: Any, weight_shape: Any, stride: Any, padding: Any, dilation: Any, g: Any
) -> tuple[int, tuple[int, ...], int, bool]:
    """Return (spatial_dim, SIZE_FIELDS, shape traits, whether float32 holds the sizes exactly).

    Raises a bare built-in error unless the arguments are plain integers and a possible shape.
    """
    if len(input_shape) == 4:
        n, c, h, w = input_shape
        k, cg, y, x = weight_shape
        sh, sw = (stride, stride) if type(stride) is int else stride
        ph, pw = (padding, padding) if type(padding) is int else padding
        dh, dw = (dilation, dilation) if type(dilation) is int else dilation
        spatial_dim = 2
        d = z = od = sd = dd = 1
        pd = 0
        depth_bits = 0
    else:
        n, c, d, h, w = input_shape
        k, cg, z, y, x = weight_shape
        sd, sh, sw = (stride, stride, stride) if type(stride) is int else stride
        pd, ph, pw = (padding, padding, padding) if type(padding) is int else padding
        dd, dh, dw = (dilation, dilation, dilation) if type(dilation) is int else dilation
        spatial_dim = 3
        depth_bits = d | z | sd | pd | dd
        if type(depth_bits) is not int:
            raise TypeError
        od = (d + 2 * pd - dd * (z - 1) - 1) // sd + 1
        if not (d and z and dd and od > 0):
            raise ValueError
        depth_bits |= od
    # OR-ing refuses floats, keeps numpy's types, and is negative or too large if any part is.
    bits = n | c | h | w | k | cg | y | x | sh | sw | ph | pw | dh | dw | g | depth_bits
    if type(bits) is not int:
        raise TypeError
    oh = (h + 2 * ph - dh * (y - 1) - 1) // sh + 1
    ow = (w + 2 * pw - dw * (x - 1) - 1) // sw + 1
    bits |= oh | ow
    if bits >> 31 or k % g or cg * g != c:
        raise ValueError
    if not (n and c and h and w and k and y and x and dh and dw and oh and ow):
        raise ValueError
    kg = k // g
    traits = _IN_ALIGNMENT_BITS[cg & 31] | _OUT_ALIGNMENT_BITS[kg & 31]
    if y == x:
        if y == 1 and z == 1:
            traits |= 1
        elif y == 3 and (z == 3 or spatial_dim == 2):
            traits |= 2
    if sh != 1 or sw != 1 or sd != 1:
        traits |= 4
    if ph or pw or pd:
        traits |= 8
    if dh != 1 or dw != 1 or dd != 1:
        traits |= 16
    if g != 1:
        traits |= 96 if cg == 1 else 32
    pixels, window = od * oh * ow, z * y * x
    image = c * d * h * w | k * pixels
    if image >> 29:
        traits |= HUGE_IMAGE_BIT | EXTREME_BIT
    elif (
        bits >> 16
        or (n * image | k * cg * window) >> 28
        or (n * pixels | (cg | kg) * window) >> 22
        or c < 5
        or k < 5
    ):
        traits |= EXTREME_BIT
    sizes = (n, c, k, g, cg, kg, d, h, w, z, y, x, od, oh, ow, pd, ph, pw, sd, sh, sw, dd, dh, dw)
    return spatial_dim, sizes, traits, bits < _EXACT_IN_FLOAT32


def check_shape(
    input_shape: Any, weight_shape: Any, stride: Any, padding: Any, dilation: Any, groups: Any
) -> tuple[Any, ...]:
    """Return the arguments as plain integers and tuples, or raise `InvalidProblem`."""
    given, filters = _sequence("input shape", input_shape), _sequence("weight shape", weight_shape)
    if len(given) not in (4, 5):
        raise InvalidProblem(
            f"input shape {brief(given)} must be (N, C, H, W) or (N, C, D, H, W); "
            "give a 1D convolution a height of 1"
        )
    if len(filters) != len(given):
        raise InvalidProblem(
            f"weight shape {brief(filters)} must have {len(given)} sizes, as the input has"
        )
    axes = _AXES[5 - len(given) :]
    x = _integers("input", ("batch size", "channels", *axes), given, 1)
    w = _integers("weight", ("output channels", "channels", *axes), filters, 1)
    strides = _per_axis("stride", axes, stride, 1)
    pads = _per_axis("padding", axes, padding, 0)
    dilations = _per_axis("dilation", axes, dilation, 1)
    groups = _integer("groups", groups, 1)
    for side, channels in (("input", x[1]), ("output", w[0])):
        if channels % groups:
            raise InvalidProblem(f"groups ({groups}) must divide the {side} channels ({channels})")
    if w[1] * groups != x[1]:
        raise InvalidProblem(
            f"weight channels must be input channels / groups = {x[1] // groups}, not {w[1]}; "
            "shapes are (N, C, ...) and (K, C / groups, ...) in every layout"
        )
    for i, axis in enumerate(axes):
        span, padded = dilations[i] * (w[i + 2] - 1) + 1, x[i + 2] + 2 * pads[i]
        if span > padded:
            raise InvalidProblem(
                f"output {axis} would be below 1: the filter spans {span} "
                f"but the padded input only {padded}"
            )
        _integer(f"output {axis}", (padded - span) // strides[i] + 1, 1)
    return x, w, strides, pads, dilations, groups


def _sequence(field: str, value: Any) -> tuple[Any, ...]:
    if not isinstance(value, (str, bytes, set, frozenset, dict)):
        try:
            if len(value) <= 16:
                return tuple(value)
        except TypeError:
            pass
    raise InvalidProblem(f"{field} must be a tuple of whole numbers, not {brief(value)}")


def _integer(field: str, value: Any, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise InvalidProblem(f"{field} must be a whole number, not {brief(value)}") from None
    if not least <= number <= MAX_SIZE:
        raise InvalidProblem(f"{field} must be from {least} to {MAX_SIZE}, not {brief(number)}")
    return int(number)


def _integers(
    field: str, names: tuple[str, ...], values: tuple[Any, ...], least: int
) -> tuple[int, ...]:
    pairs = zip(names, values, strict=True)
    return tuple(_integer(f"{field} {name}", value, least) for name, value in pairs)


def _per_axis(field: str, axes: tuple[str, ...], value: Any, least: int) -> tuple[int, ...]:
    if isinstance(value, str) or not hasattr(value, "__len__"):
        return (_integer(field, value, least),) * len(axes)
    values = _sequence(field, value)
    if len(values) != len(axes):
        raise InvalidProblem(
            f"{field} must be one number or {len(axes)} ({', '.join(axes)}), not {brief(value)}"
        )
    return _integers(field, axes, values, least)
