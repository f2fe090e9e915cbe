"""Reading and writing the keys by which MIOpen names a convolution.

There are three kinds: the keys of a find-db, the keys of a perf-db, and the invoker keys in
MIOpen's log. Each lists first the tensor that the kernel reads. So the key of a backward problem
starts with the output of the forward convolution. `in_key_order` converts between the two orders.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import TypeVar

from heurcache._runtime.text import brief, pattern
from heurcache.errors import InvalidProblem
from heurcache.families.conv.convolution import Convolution, form_of
from heurcache.families.conv.form import BACKWARD_DATA, BACKWARD_WEIGHTS, DTYPES, FORWARD

_T = TypeVar("_T")

DIRECTION_LETTERS = {FORWARD: "F", BACKWARD_DATA: "B", BACKWARD_WEIGHTS: "W"}
DIRECTIONS_BY_LETTER = {letter: name for name, letter in DIRECTION_LETTERS.items()}

_NUMBER = "[0-9]{1,12}"
_TENSOR = f"{_NUMBER}(?:-{_NUMBER}){{2,3}}"
_AXES = f"{_NUMBER}(?:x{_NUMBER}){{1,2}}"
_DTYPE = "|".join(DTYPES)
_FIND_KEY = pattern(
    # The first tensor's channels and sizes, the filter, the second tensor's, and the batch size.
    f"({_TENSOR})-({_AXES})-({_TENSOR})-({_NUMBER})"
    # The padding, the stride, the dilation, and whether there is a bias.
    f"-({_AXES})-({_AXES})-({_AXES})-([01])"
    # One layout or three, the data types, the direction, and the groups if there are several.
    f"-([a-z]+(?:-[a-z]+-[a-z]+)?)-([a-z0-9]+)-([FBW])(?:_g({_NUMBER}))?"
    # The casts of the three tensors, and TF32.
    "(?:_ci([a-z0-9]+))?(?:_cw([a-z0-9]+))?(?:_co([a-z0-9]+))?(_cxTF32)?",
    re.IGNORECASE | re.ASCII,
)
_DTYPE_TRIPLE = pattern(f"({_DTYPE})" * 3, re.IGNORECASE)


@lru_cache(maxsize=64)  # The advisor asks for one problem's key at each of its steps.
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
    # Each of these is a shape without its batch size.
    input_image, output_image = in_key_order((_split(first, "-"), _split(second, "-")), direction)
    groups = int(group_count or 1)
    problem = Convolution(
        (int(batch), *input_image),
        (output_image[0], _per_group(input_image[0], groups), *_split(filters)),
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
    if problem.output_shape[1:] != output_image:
        raise InvalidProblem(
            f"the key's output size is {_join(output_image[1:])}, but its input, filter, padding "
            f"and stride give {_join(problem.output_shape[2:])}"
        )
    return problem


def in_key_order(tensors: tuple[_T, ...], direction: str) -> tuple[_T, ...]:
    """Turn (input, ..., output) into a key's order, or back."""
    return tensors if direction == FORWARD else tensors[::-1]


def format_dtype(problem: Convolution) -> str:
    """Spell a key's type field: one name, or three run together."""
    dtype = problem.dtype
    names = dtype if isinstance(dtype, str) else in_key_order(dtype, problem.direction)
    return "".join(names).upper()


def parse_dtype(field: str, direction: str) -> str | tuple[str, ...]:
    """Read a key's type field as `Convolution` takes it."""
    match = _DTYPE_TRIPLE.fullmatch(field)
    return in_key_order(match.groups(), direction) if match else field


def _per_group(channels: int, groups: int) -> int:
    """Return one group's channels. If the numbers are wrong, `Convolution` will say how."""
    return max(1, channels // max(1, groups))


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

# The groups are all the numbers, the layout, the data types, the direction and TF32. The names
# cannot hold an x, which separates the fields.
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


@lru_cache(maxsize=64)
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

    A backward key lacks the size of the forward input, so the smallest that fits is assumed.
    """
    match = _PERF_KEY.fullmatch(key)
    if match is None:
        raise InvalidProblem(
            f"{brief(key)} is not a perf-db key ({len(PERF_FIELDS)} fields joined by x, "
            "from spatial_dim to layout, data_type and direction)"
        )
    numbers, layout, dtype, letter, tf32 = match.groups()
    fields = dict(zip(PERF_FIELDS, _split(numbers), strict=False))
    axes = "dhw"[-fields["spatial_dim"] :]
    # The names that start with `in_` are those of the key's first tensor.
    sizes, filters, padding, stride, dilation = (
        tuple(fields[f"{prefix}_{axis}"] for axis in axes)
        for prefix in ("in", "fil", "pad", "conv_stride", "dilation")
    )
    groups = fields["group_count"]
    direction = DIRECTIONS_BY_LETTER[letter.upper()]
    in_channels, out_channels = in_key_order(
        (fields["in_channels"], fields["out_channels"]), direction
    )
    input_sizes = sizes
    if direction != FORWARD:
        smallest = map(smallest_input, sizes, filters, padding, stride, dilation)
        input_sizes = tuple(max(1, size) for size in smallest)
    problem = Convolution(
        (fields["batchsize"], in_channels, *input_sizes),
        (out_channels, _per_group(in_channels, groups), *filters),
        stride,
        padding,
        dilation,
        groups,
        dtype=parse_dtype(dtype, direction),
        layout=layout,
        direction=direction,
        tf32=bool(tf32),
        bias=bool(fields["bias"]),
    )
    if direction != FORWARD and problem.output_shape[2:] != sizes:
        raise InvalidProblem(
            f"no input gives the key's output size {'x'.join(map(str, sizes))} "
            "with its filter, padding and stride"
        )
    return problem


# MIOpen's log calls this key a problem or a network config.
_INVOKER_KEY = pattern(
    # The same sizes as in a find-db key: nine in 2D, and three more in 3D.
    rf"(?P<sizes>(?:{_NUMBER}x){{9}}(?P<is_3d>(?:{_NUMBER}x){{3}})?)"
    r"(?P<layout>[a-wyz]+(?:x[a-wyz]+x[a-wyz]+)?)"
    rf"x(?P<dtype>(?:{_DTYPE}){{1,3}})(?P<tf32>xTF32x??)?"
    rf"(?:x(?P<casts>(?:c[iwo](?:{_DTYPE})){{1,3}}))?"
    # The padding, the stride and the dilation.
    rf"x(?P<geometry>(?:{_NUMBER}x){{6}}(?(is_3d)(?:{_NUMBER}x){{3}}))"
    rf"(?P<groups>{_NUMBER})x(?P<direction>[FBW])"
    # How the output is scaled. A find-db key does not record this, so it is ignored.
    "(?:x(?:Default|Scale|Bilinear))?(?:xGPURef)?",
    re.IGNORECASE | re.ASCII,
)
# A find-db key ends with the strides of each tensor that is not packed.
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
    return parse_find_key(_invoker_key_as_find_key(match))


def _invoker_key_as_find_key(match: re.Match[str]) -> str:
    axes = 3 if match["is_3d"] else 2
    sizes = _split(match["sizes"].rstrip("xX"))
    geometry = _split(match["geometry"].rstrip("xX"))
    filter_start, filter_end = 1 + axes, 1 + 2 * axes
    fields = (
        _join(sizes[:filter_start], "-"),
        _join(sizes[filter_start:filter_end]),
        _join(sizes[filter_end:], "-"),
        _join(geometry[:axes]),
        _join(geometry[axes : 2 * axes]),
        _join(geometry[2 * axes :]),
        "0",  # An invoker key has no bias.
        match["layout"].lower().replace("x", "-"),
        match["dtype"],
        f"{match['direction']}_g{match['groups']}",
    )
    casts = (match["casts"] or "").lower().replace("c", "_c")
    return "-".join(fields) + casts + ("_cxTF32" if match["tf32"] else "")


def smallest_input(output: int, filter_size: int, padding: int, stride: int, dilation: int) -> int:
    """Return the smallest input size that gives `output` on one axis. It may be below 1."""
    return stride * (output - 1) + dilation * (filter_size - 1) + 1 - 2 * padding


def _depth_last(axes: Sequence[int], absent_depth: int) -> tuple[int, ...]:
    """Return (height, width, depth), with `absent_depth` for the depth of a 2D problem."""
    return (*axes[-2:], axes[0] if len(axes) == 3 else absent_depth)
