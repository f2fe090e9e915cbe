"""The thorough check of a convolution's shapes, which says exactly what is wrong with them.

It runs only when the quick check in `derive_sizes` has refused the arguments.
"""

import operator
from typing import Any

from heurcache._runtime.text import brief
from heurcache.errors import InvalidProblem
from heurcache.families.conv.sizes import MAX_SIZE

_AXIS_NAMES = ("depth", "height", "width")
# No shape is this long, so a longer sequence is refused without being copied.
_MAX_SEQUENCE_LENGTH = 16


def check_shape(
    input_shape: Any, weight_shape: Any, stride: Any, padding: Any, dilation: Any, groups: Any
) -> tuple[Any, ...]:
    """Return the arguments as plain integers and tuples, or raise `InvalidProblem`."""
    input_shape = _as_tuple("input shape", input_shape)
    weight_shape = _as_tuple("weight shape", weight_shape)
    if len(input_shape) not in (4, 5):
        raise InvalidProblem(
            f"input shape {brief(input_shape)} must be (N, C, H, W) or (N, C, D, H, W); "
            "give a 1D convolution a height of 1"
        )
    if len(weight_shape) != len(input_shape):
        raise InvalidProblem(
            f"weight shape {brief(weight_shape)} must have {len(input_shape)} sizes, "
            "as the input has"
        )
    spatial_dim = len(input_shape) - 2
    axes = _AXIS_NAMES[-spatial_dim:]
    input_shape = _integers("input", ("batch size", "channels", *axes), input_shape, minimum=1)
    weight_shape = _integers(
        "weight", ("output channels", "channels", *axes), weight_shape, minimum=1
    )
    strides = _per_axis("stride", axes, stride, minimum=1)
    pads = _per_axis("padding", axes, padding, minimum=0)
    dilations = _per_axis("dilation", axes, dilation, minimum=1)
    groups = _integer("groups", groups, minimum=1)

    _, in_channels, *image = input_shape
    out_channels, in_per_group, *filter_sizes = weight_shape
    for side, channels in (("input", in_channels), ("output", out_channels)):
        if channels % groups:
            raise InvalidProblem(f"groups ({groups}) must divide the {side} channels ({channels})")
    if in_per_group * groups != in_channels:
        raise InvalidProblem(
            f"weight channels must be input channels / groups = {in_channels // groups}, "
            f"not {in_per_group}; shapes are (N, C, ...) and (K, C / groups, ...) in every layout"
        )
    for index, axis in enumerate(axes):
        span = dilations[index] * (filter_sizes[index] - 1) + 1
        padded = image[index] + 2 * pads[index]
        if span > padded:
            raise InvalidProblem(
                f"output {axis} would be below 1: the filter spans {span} "
                f"but the padded input only {padded}"
            )
        _integer(f"output {axis}", (padded - span) // strides[index] + 1, minimum=1)
    return input_shape, weight_shape, strides, pads, dilations, groups


def _as_tuple(field: str, value: Any) -> tuple[Any, ...]:
    if not isinstance(value, (str, bytes, set, frozenset, dict)):
        try:
            if len(value) <= _MAX_SEQUENCE_LENGTH:
                return tuple(value)
        except TypeError:
            pass
    raise InvalidProblem(f"{field} must be a tuple of whole numbers, not {brief(value)}")


def _integer(field: str, value: Any, minimum: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise InvalidProblem(f"{field} must be a whole number, not {brief(value)}") from None
    if not minimum <= number <= MAX_SIZE:
        raise InvalidProblem(f"{field} must be from {minimum} to {MAX_SIZE}, not {brief(number)}")
    return int(number)


def _integers(
    field: str, names: tuple[str, ...], values: tuple[Any, ...], minimum: int
) -> tuple[int, ...]:
    pairs = zip(names, values, strict=True)
    return tuple(_integer(f"{field} {name}", value, minimum) for name, value in pairs)


def _per_axis(field: str, axes: tuple[str, ...], value: Any, minimum: int) -> tuple[int, ...]:
    """Return one integer for each axis, given either that or one integer for all of them."""
    if isinstance(value, str) or not hasattr(value, "__len__"):
        return (_integer(field, value, minimum),) * len(axes)
    values = _as_tuple(field, value)
    if len(values) != len(axes):
        raise InvalidProblem(
            f"{field} must be one number or {len(axes)} ({', '.join(axes)}), not {brief(value)}"
        )
    return _integers(field, axes, values, minimum)
