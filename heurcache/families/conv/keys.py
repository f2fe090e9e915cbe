"""MIOpen's find-db, perf-db and invoker keys. Backward ones put the forward output first."""

import re
from collections.abc import Sequence
from typing import TypeVar

from heurcache._runtime.text import brief, pattern
from heurcache.errors import InvalidProblem
from heurcache.families.conv.convolution import Convolution, form_of
from heurcache.families.conv.form import DTYPES

_T = TypeVar("_T")

DIRECTION_LETTERS = {"forward": "F", "backward_data": "B", "backward_weights": "W"}
DIRECTIONS_BY_LETTER = {letter: name for name, letter in DIRECTION_LETTERS.items()}

_N = "[0-9]{1,12}"
_TENSOR = f"{_N}(?:-{_N}){{2,3}}"
_AXES = f"{_N}(?:x{_N}){{1,2}}"
_DTYPE = "|".join(DTYPES)
_FIND_KEY = pattern(
    f"({_TENSOR})-({_AXES})-({_TENSOR})-({_N})-({_AXES})-({_AXES})-({_AXES})-([01])"
    f"-([a-z]+(?:-[a-z]+-[a-z]+)?)-([a-z0-9]+)-([FBW])(?:_g({_N}))?"
    "(?:_ci([a-z0-9]+))?(?:_cw([a-z0-9]+))?(?:_co([a-z0-9]+))?(_cxTF32)?",
    re.IGNORECASE | re.ASCII,
)
_DTYPE_TRIPLE = pattern(f"({_DTYPE})" * 3, re.IGNORECASE)


def format_find_key(problem: Convolution) -> str:
    """Spell `problem` as MIOpen does in a find-db."""
    form = form_of(problem)
    first, second = in_key_order((problem.input_shape, problem.output_shape), form.direction)
    layouts = in_key_order(form.layouts, form.direction)
    fields = [
        _join(first[1:], "-"),
        _join(problem.weight_shape[2:]),
        _join((*second[1:], first[0]), "-"),
        _join(problem.padding),
        _join(problem.stride),
        _join(problem.dilation),
        f"{form.bias:d}",
        *(layouts[:1] if problem.layout in ("NCHW", "NCDHW") else layouts),
        format_dtype(problem),
        DIRECTION_LETTERS[form.direction],
    ]
    key = "-".join(fields)
    if problem.groups != 1:
        key += f"_g{problem.groups}"
    for tensor, cast in zip("iwo", in_key_order(form.casts, form.direction), strict=True):
        if cast:
            key += f"_c{tensor}{cast.upper()}"
    return key + "_cxTF32" if form.tf32 else key


def parse_find_key(key: str) -> Convolution:
    """Read exactly one find-db key, or raise `InvalidProblem`."""
    match = _FIND_KEY.fullmatch(key)
    if match is None:
        raise InvalidProblem(
            f"{brief(key)} is not a find-db key "
            "(C-H-W-YxX-K-Ho-Wo-N-pad-stride-dilation-bias-layout-dtype-direction)"
        )
    first, filters, second, batch, padding, stride, dilation, *rest = match.groups()
    bias, layout, dtype, letter, group_count, *casts, tf32 = rest
    direction = DIRECTIONS_BY_LETTER[letter.upper()]
    x, y = in_key_order((_split(first, "-"), _split(second, "-")), direction)
    groups = int(group_count or 1)
    problem = Convolution(
        (int(batch), *x),
        (y[0], max(1, x[0] // max(1, groups)), *_split(filters)),
        _split(stride),
        _split(padding),
        _split(dilation),
        groups,
        dtype=parse_dtype(dtype, direction),
        layout=in_key_order(tuple(layout.split("-")), direction) if "-" in layout else layout,
        direction=direction,
        casts=in_key_order(tuple(casts), direction) if any(casts) else None,
        tf32=bool(tf32),
        bias=bias == "1",
    )
    if problem.output_shape[1:] != y:
        raise InvalidProblem(
            f"the key's output size is {_join(y[1:])}, but its input, filter, padding and stride "
            f"give {_join(problem.output_shape[2:])}"
        )
    return problem


def in_key_order(tensors: tuple[_T, ...], direction: str) -> tuple[_T, ...]:
    """Turn (input, ..., output) into a key's order, or back."""
    return tensors if direction == "forward" else tensors[::-1]


def format_dtype(problem: Convolution) -> str:
    """Spell a key's type field: one name, or three run together."""
    dtype = problem.dtype
    names = dtype if isinstance(dtype, str) else in_key_order(dtype, problem.direction)
    return "".join(names).upper()


def parse_dtype(field: str, direction: str) -> str | tuple[str, ...]:
    """Read a key's type field as `Convolution` takes it."""
    match = _DTYPE_TRIPLE.fullmatch(field)
    return in_key_order(match.groups(), direction) if match else field


def _join(numbers: tuple[int, ...], separator: str = "x") -> str:
    return separator.join([f"{number:d}" for number in numbers])


def _split(field: str, separator: str = "x") -> tuple[int, ...]:
    return tuple(map(int, field.lower().split(separator)))


# A perf-db key's fields, joined by `x`. These are also the columns of a SQLite perf-db.
PERF_FIELDS = (
    *("spatial_dim", "in_channels", "in_h", "in_w", "in_d", "fil_h", "fil_w", "fil_d"),
    *("out_channels", "batchsize", "pad_h", "pad_w", "pad_d"),
    *("conv_stride_h", "conv_stride_w", "conv_stride_d", "dilation_h", "dilation_w", "dilation_d"),
    *("bias", "group_count", "layout", "data_type", "direction"),
)

_PERF_KEY = pattern(
    r"([23](?:x[0-9]{1,12}){18}x[01]x[0-9]{1,12})x([a-wyz]+)x([a-wyz0-9]+)x([FBW])(xTF32)?",
    re.IGNORECASE | re.ASCII,
)


def is_find_key(key: str) -> bool:
    """Say whether `key` is spelt as a find-db key, whether or not its shape is possible."""
    return _FIND_KEY.fullmatch(key) is not None


def is_perf_key(key: str) -> bool:
    """Say whether `key` is spelt as a perf-db key, whether or not its shape is possible."""
    return _PERF_KEY.fullmatch(key) is not None


def format_perf_key(problem: Convolution) -> str:
    """Spell `problem` as MIOpen does in a text perf-db, which records no casts and one layout."""
    form = form_of(problem)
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


def parse_perf_key(key: str) -> Convolution:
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
    problem = Convolution(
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


# What MIOpen's log calls a problem or a network config. The type is followed by TF32 and casts, and
# the direction by how the output is scaled, which a find-db key does not record.
_INVOKER_KEY = pattern(
    rf"(?P<sizes>(?:{_N}x){{9}}(?P<deep>(?:{_N}x){{3}})?)(?P<layout>[a-wyz]+(?:x[a-wyz]+x[a-wyz]+)?)"
    rf"x(?P<dtype>(?:{_DTYPE}){{1,3}})(?P<tf32>xTF32x??)?(?:x(?P<casts>(?:c[iwo](?:{_DTYPE})){{1,3}}))?"
    rf"x(?P<steps>(?:{_N}x){{6}}(?(deep)(?:{_N}x){{3}}))(?P<groups>{_N})x(?P<direction>[FBW])"
    "(?:x(?:Default|Scale|Bilinear))?(?:xGPURef)?",
    re.IGNORECASE | re.ASCII,
)
# The strides of each tensor that is not packed, which end a find-db key.
_STRIDES = pattern(r"(?:_s[iow]_[0-9]{1,20}(?:[-x][0-9]{1,20}){3,4}){1,3}(?=_|$)", re.IGNORECASE)


def without_strides(key: str) -> str:
    """Return the key of the same convolution on packed tensors."""
    return _STRIDES.sub("", key) if "_" in key else key


def is_key(key: str) -> bool:
    """Say whether `parse_key` knows this spelling, whether or not the shape is possible."""
    return is_find_key(key) or is_perf_key(key) or _INVOKER_KEY.fullmatch(key) is not None


def parse_key(key: str) -> Convolution:
    """Read one key of any kind, or raise `InvalidProblem`."""
    if "-" in key:
        return parse_find_key(key)
    match = _INVOKER_KEY.fullmatch(key)
    if match is None:
        return parse_perf_key(key)
    axes = 3 if match["deep"] else 2
    sizes, steps = (_split(match[part][:-1]) for part in ("sizes", "steps"))
    fields = (
        _join(sizes[: axes + 1], "-"),
        _join(sizes[axes + 1 : 2 * axes + 1]),
        _join(sizes[2 * axes + 1 :], "-"),
        *(_join(steps[at : at + axes]) for at in range(0, 3 * axes, axes)),
        "0",
        match["layout"].lower().replace("x", "-"),
        match["dtype"],
        f"{match['direction']}_g{match['groups']}",
    )
    casts = (match["casts"] or "").lower().replace("c", "_c")
    return parse_find_key("-".join(fields) + casts + ("_cxTF32" if match["tf32"] else ""))


def smallest_input(output: int, filter_size: int, padding: int, stride: int, dilation: int) -> int:
    """Return the least input size that gives `output` on one axis. It may be below 1."""
    return stride * (output - 1) + dilation * (filter_size - 1) + 1 - 2 * padding


def _depth_last(axes: Sequence[int], absent_depth: int) -> tuple[int, ...]:
    return (*axes[-2:], axes[0] if len(axes) == 3 else absent_depth)
