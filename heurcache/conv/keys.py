"""MIOpen's find-db keys. Backward keys put the forward convolution's output first."""

import re
from typing import TypeVar

from heurcache.conv.form import DTYPES
from heurcache.conv.problem import ConvProblem
from heurcache.errors import InvalidProblem
from heurcache.text import brief

_T = TypeVar("_T")

DIRECTION_LETTERS = {"forward": "F", "backward_data": "B", "backward_weights": "W"}
DIRECTIONS_BY_LETTER = {letter: name for name, letter in DIRECTION_LETTERS.items()}

_N = "[0-9]{1,12}"
_TENSOR = f"{_N}(?:-{_N}){{2,3}}"
_AXES = f"{_N}(?:x{_N}){{1,2}}"
_DTYPE = "|".join(DTYPES)
_FIND_KEY = re.compile(
    f"({_TENSOR})-({_AXES})-({_TENSOR})-({_N})-({_AXES})-({_AXES})-({_AXES})-([01])"
    f"-([a-z]+(?:-[a-z]+-[a-z]+)?)-([a-z0-9]+)-([FBW])(?:_g({_N}))?"
    "(?:_ci([a-z0-9]+))?(?:_cw([a-z0-9]+))?(?:_co([a-z0-9]+))?(_cxTF32)?",
    re.IGNORECASE | re.ASCII,
)
_DTYPE_TRIPLE = re.compile(f"({_DTYPE})" * 3, re.IGNORECASE)


def format_find_key(problem: ConvProblem) -> str:
    """Spell `problem` as MIOpen does in a find-db."""
    form = problem._form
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


def parse_find_key(key: str) -> ConvProblem:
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
    problem = ConvProblem(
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


def format_dtype(problem: ConvProblem) -> str:
    """Spell a key's type field: one name, or three run together."""
    dtype = problem.dtype
    names = dtype if isinstance(dtype, str) else in_key_order(dtype, problem.direction)
    return "".join(names).upper()


def parse_dtype(field: str, direction: str) -> str | tuple[str, ...]:
    """Read a key's type field as `ConvProblem` takes it."""
    match = _DTYPE_TRIPLE.fullmatch(field)
    return in_key_order(match.groups(), direction) if match else field


def _join(numbers: tuple[int, ...], separator: str = "x") -> str:
    return separator.join([f"{number:d}" for number in numbers])


def _split(field: str, separator: str = "x") -> tuple[int, ...]:
    return tuple(map(int, field.lower().split(separator)))
