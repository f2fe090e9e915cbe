"""Checking a convolution's sizes one by one, to say exactly what is wrong with them."""

import operator
from typing import Any

from heurcache.errors import InvalidProblem
from heurcache.text import brief

# MIOpen holds sizes in 32-bit integers.
MAX_SIZE = 2**31 - 1

_AXES = ("depth", "height", "width")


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
