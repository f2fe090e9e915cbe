"""MIOpen's perf-db keys: 24 fields joined by `x`, with depth last in each triple."""

import re
from collections.abc import Sequence

from heurcache.conv.keys import (
    DIRECTION_LETTERS,
    DIRECTIONS_BY_LETTER,
    format_dtype,
    in_key_order,
    parse_dtype,
)
from heurcache.conv.problem import ConvProblem
from heurcache.errors import InvalidProblem
from heurcache.text import brief

# In a key's order. These are also the columns of a SQLite perf-db.
PERF_FIELDS = (
    *("spatial_dim", "in_channels", "in_h", "in_w", "in_d", "fil_h", "fil_w", "fil_d"),
    *("out_channels", "batchsize", "pad_h", "pad_w", "pad_d"),
    *("conv_stride_h", "conv_stride_w", "conv_stride_d", "dilation_h", "dilation_w", "dilation_d"),
    *("bias", "group_count", "layout", "data_type", "direction"),
)

_PERF_KEY = re.compile(
    r"([23](?:x[0-9]{1,12}){18}x[01]x[0-9]{1,12})x([a-wyz]+)x([a-wyz0-9]+)x([FBW])(xTF32)?",
    re.IGNORECASE | re.ASCII,
)


def is_perf_key(key: str) -> bool:
    """Say whether `key` is spelt as a perf-db key, whether or not its shape is possible."""
    return _PERF_KEY.fullmatch(key) is not None


def format_perf_key(problem: ConvProblem) -> str:
    """Spell `problem` as MIOpen does in a text perf-db, which records no casts and one layout."""
    form = problem._form
    first, second = in_key_order((problem.input_shape, problem.output_shape), form.direction)
    fields = (
        form.spatial_dim,
        first[1],
        *_depth_last(first[2:], 1),
        *_depth_last(problem.weight_shape[2:], 1),
        second[1],
        first[0],
        *_depth_last(problem.padding, 0),
        *_depth_last(problem.stride, 0),
        *_depth_last(problem.dilation, 0),
        int(form.bias),
        problem.groups,
        in_key_order(form.layouts, form.direction)[0],
        format_dtype(problem),
        DIRECTION_LETTERS[form.direction],
    )
    return "x".join(map(str, fields)) + ("xTF32" if form.tf32 else "")


def parse_perf_key(key: str) -> ConvProblem:
    """Read exactly one perf-db key, or raise `InvalidProblem`.

    A backward key lacks the forward input's size; the smallest that fits is taken.
    """
    match = _PERF_KEY.fullmatch(key)
    if match is None:
        raise InvalidProblem(
            f"{brief(key)} is not a perf-db key ({len(PERF_FIELDS)} fields joined by x, "
            "from spatial_dim to layout, data_type and direction)"
        )
    numbers = [int(one) for one in match[1].lower().split("x")]
    spatial_dim, channels, other_channels, batch = numbers[0], numbers[1], numbers[8], numbers[9]
    sizes, filters, padding, stride, dilation = (
        (numbers[at + 2], numbers[at], numbers[at + 1])[3 - spatial_dim :]
        for at in (2, 5, 10, 13, 16)
    )
    bias, groups = numbers[19:]
    direction = DIRECTIONS_BY_LETTER[match[4].upper()]
    inputs, outputs = in_key_order((channels, other_channels), direction)
    input_sizes = sizes
    if direction != "forward":
        axes = zip(sizes, filters, padding, stride, dilation, strict=True)
        input_sizes = tuple(max(1, smallest_input(*axis)) for axis in axes)
    problem = ConvProblem(
        (batch, inputs, *input_sizes),
        (outputs, max(1, inputs // max(1, groups)), *filters),
        stride,
        padding,
        dilation,
        groups,
        dtype=parse_dtype(match[3], direction),
        layout=match[2],
        direction=direction,
        tf32=bool(match[5]),
        bias=bool(bias),
    )
    if direction != "forward" and problem.output_shape[2:] != sizes:
        raise InvalidProblem(
            f"no input gives the key's output size {'x'.join(map(str, sizes))} "
            "with its filter, padding and stride"
        )
    return problem


def smallest_input(output: int, filter_size: int, padding: int, stride: int, dilation: int) -> int:
    """Return the least input size that gives `output` on one axis. It may be below 1."""
    return stride * (output - 1) + dilation * (filter_size - 1) + 1 - 2 * padding


def _depth_last(axes: Sequence[int], absent_depth: int) -> tuple[int, ...]:
    return (*axes[-2:], axes[0] if len(axes) == 3 else absent_depth)
