"""What the flags of a MIOpenDriver convolution mean, and the command for a problem."""

import re
from collections.abc import Mapping

from heurcache._runtime.text import brief
from heurcache.errors import InvalidProblem
from heurcache.families.conv.convolution import Convolution, form_of
from heurcache.families.conv.form import DIRECTIONS
from heurcache.families.conv.keys import format_find_key, in_key_order, smallest_input
from heurcache.families.conv.layouts import with_miopens_layouts

PROGRAM = "MIOpenDriver"

# The types of the input, the weights and the output.
SUBCOMMANDS = {
    "conv": ("fp32",) * 3,
    "convfp16": ("fp16",) * 3,
    "convbfp16": ("bf16",) * 3,
    "convint8": ("int8", "int8", "int32"),
    "convfp8": ("fp8",) * 3,
    "convbfp8": ("bf8",) * 3,
}
# MIOpen's databases spell `convint8` with an int8 output. No flag says so; this comment does.
INT8_OUTPUT = "# int8 output"
# Nor does a flag keep MIOpen from giving tensors with ambiguous strides another layout.
EXACT_LAYOUTS = "# exact layouts"
_ALL_INT8 = ("int8",) * 3

# The flags that shape the problem: each long name, with its short name and default.
SHAPE_FLAGS = {
    "batchsize": ("n", "100"),
    "in_channels": ("c", "3"),
    "out_channels": ("k", "32"),
    "group_count": ("g", "1"),
    "spatial_dim": ("_", "2"),
    "forw": ("F", "0"),
    "mode": ("m", "conv"),
    "pad_mode": ("z", "default"),
    "in_layout": ("I", "NCHW"),
    "fil_layout": ("f", "NCHW"),
    "out_layout": ("O", "NCHW"),
    "in_cast_type": ("U", "-1"),
    "wei_cast_type": ("R", "-1"),
    "out_cast_type": ("T", "-1"),
    "tensor_vect": ("Z", "0"),
    "vector_length": ("L", "1"),
    "math_type": ("M", "1"),
} | {
    f"{name}_{axis}": (short, default)
    for name, shorts, default in (
        ("in", "!HW", "32"),
        ("fil", "@yx", "3"),
        ("pad", "$pq", "0"),
        ("conv_stride", "#uv", "1"),
        ("dilation", "^lj", "1"),
        ("trans_output_pad", "%YX", "0"),
    )
    for axis, short in zip("dhw", shorts, strict=True)
}

# The flags that only say how to run it.
RUN_FLAGS = {
    "iter": "i",
    "verify": "V",
    "verification_cache": "C",
    "time": "t",
    "wall": "w",
    "search": "s",
    "printconv": "P",
    "dump_output": "o",
    "in_data": "d",
    "weights": "e",
    "in_bias": "a",
    "dout_data": "D",
    "solution": "S",
    "gpualloc": "G",
    "pad_val": "r",
    "bias": "b",
}

_VECTOR_LAYOUTS = ("NCHW", "CHWN")
_CASTS = ("fp32", "fp16", "bf16", "fp8", "bf8")
_TENSORS = ("in", "fil", "out")


def format_driver_line(problem: Convolution) -> str:
    """Spell `problem` as a command, as MIOpen logs it. Raises `InvalidProblem` if none can."""
    form = form_of(problem)
    dtypes = SUBCOMMANDS["convint8"] if form.dtypes == _ALL_INT8 else form.dtypes
    subcommand = next((name for name, types in SUBCOMMANDS.items() if types == dtypes), None)
    vectors = {layout.endswith("c") for layout in form.layouts}
    for lacks, what in (
        (subcommand is None, f"sub-command for the types {'/'.join(dtypes)}"),
        (form.bias, "flag for a fused bias"),
        (form.tf32 and subcommand != "conv", "TF32 for other types than fp32"),
        (not {None, *_CASTS}.issuperset(form.casts), "cast to an integer type"),
        (len(vectors) > 1, "way to vectorise only some of the tensors"),
    ):
        if lacks:
            raise InvalidProblem(
                f"no command spells {format_find_key(problem)}: {PROGRAM} has no {what}"
            )

    def axes(name: str, sizes: tuple[int, ...]) -> list[str]:
        # The short names of the depth flags, such as `-!` and `-$`, mean something to a shell.
        flags = (f"--{name}_d", *(f"-{SHAPE_FLAGS[f'{name}_{axis}'][0]}" for axis in "hw"))
        return [f"{flag} {size}" for flag, size in zip(flags[-len(sizes) :], sizes, strict=True)]

    batch, channels, *sizes = problem.input_shape
    words = [
        f"{PROGRAM} {subcommand} -n {batch} -c {channels}",
        *axes("in", tuple(sizes)),
        f"-k {problem.weight_shape[0]}",
        *axes("fil", problem.weight_shape[2:]),
        *axes("pad", problem.padding),
        *axes("conv_stride", problem.stride),
        *axes("dilation", problem.dilation),
    ]
    if form.spatial_dim == 3:
        words.append("--spatial_dim 3")
    for tensor, layout in zip(_TENSORS, form.layouts, strict=True):
        if layout not in ("NCHW", "NCDHW"):
            words.append(f"--{tensor}_layout {layout.removesuffix('c')}")
    if True in vectors:
        words.append("--tensor_vect 1 --vector_length 4")  # A key does not hold the length.
    for tensor, cast in zip(("in", "wei", "out"), form.casts, strict=True):
        if cast:
            words.append(f"--{tensor}_cast_type {cast}")
    words.append(f"-m conv -g {problem.groups} -F {1 << DIRECTIONS.index(form.direction)} -t 1")
    if form.tf32:
        words.append("-M 0")
    if form.dtypes == _ALL_INT8:
        words.append(INT8_OUTPUT)
    if with_miopens_layouts(problem) != problem:
        words.append(EXACT_LAYOUTS)
    return " ".join(words)


def driver_problems(
    subcommand: str, given: Mapping[str, str], text: str, *, k_per_group: bool
) -> list[Convolution]:
    """Return a command's problems in the order F, B, W. `given` maps long names to values.

    `text` is the command as written, in which our own two comments are looked for. MIOpen logs a
    transposed layer's `-k` for one group, though the driver takes the total.
    """
    if subcommand not in SUBCOMMANDS:
        raise InvalidProblem(f"{brief(subcommand)} is not one of {', '.join(SUBCOMMANDS)}")
    flags = _Flags(given)
    sizes, filters = flags.axes("in", 1), flags.axes("fil", 1)
    stride, dilation = flags.axes("conv_stride", 1), flags.axes("dilation", 1)
    padding = flags.axes("pad", 0)
    pad_mode = flags.choice("pad_mode", "default", "same", "valid")
    mask = int(flags.choice("forw", *"01234567")) or 7
    wanted = [mask & 1, mask & 2, mask & 4]
    # Everything is now said of the driver's input. Of a transposed layer, that is the output of
    # the plain convolution, just as it is in a backward key.
    order = "forward"
    groups = max(1, flags.number("group_count"))
    channels = flags.number("in_channels", 1), flags.number("out_channels", 1)
    if flags.choice("mode", "conv", "trans") == "trans":
        order = "backward_data"
        wanted[:2] = wanted[1::-1]
        if k_per_group:
            channels = channels[0], channels[1] * groups
        elif channels[1] % groups:
            raise InvalidProblem(
                f"groups ({groups}) must divide -k ({channels[1]}). If this is from MIOpen's log, "
                f"where a transposed layer's -k is for one group, give -k {channels[1] * groups}"
            )
        least = map(smallest_input, sizes, filters, padding, stride, dilation)
        sizes = _transposed_output(tuple(least), flags.axes("trans_output_pad", 0), stride)
    elif pad_mode != "default" and 1 in (max(dilation), max(filters)):
        padding = tuple(
            max(filter_size - (size % step or step), 0) // 2 if pad_mode == "same" else 0
            for size, filter_size, step in zip(sizes, filters, stride, strict=True)
        )
    inputs, outputs = in_key_order(channels, order)
    casts = tuple(flags.cast(f"{tensor}_cast_type") for tensor in ("in", "wei", "out"))
    is_all_int8 = subcommand == "convint8" and INT8_OUTPUT in text
    dtypes = _ALL_INT8 if is_all_int8 else SUBCOMMANDS[subcommand]
    tf32 = flags.choice("math_type", "0", "1") == "0" and subcommand == "conv"
    problems = [
        Convolution(
            (flags.number("batchsize", 1), inputs, *sizes),
            (outputs, max(1, inputs // groups), *filters),
            stride,
            padding,
            dilation,
            groups,
            dtype=in_key_order(dtypes, order),
            layout=in_key_order(flags.layouts(), order),
            direction=direction,
            casts=in_key_order(casts, order),
            tf32=tf32,
        )
        for direction, asked in zip(DIRECTIONS, wanted, strict=True)
        if asked
    ]
    return problems if EXACT_LAYOUTS in text else list(map(with_miopens_layouts, problems))


def _transposed_output(
    least: tuple[int, ...], extra: tuple[int, ...], stride: tuple[int, ...]
) -> tuple[int, ...]:
    for more, step in zip(extra, stride, strict=True):
        if more >= step:
            raise InvalidProblem(f"trans_output_pad ({more}) must be below the stride ({step})")
    sizes = tuple(size + more for size, more in zip(least, extra, strict=True))
    if min(sizes) < 1:
        raise InvalidProblem("the transposed output size would be below 1: too much padding")
    return sizes


class _Flags:
    """A command's values, read only as they are needed: in 2D, depth flags may hold anything."""

    def __init__(self, given: Mapping[str, str]) -> None:
        self._given = given
        self._axes = "dhw"[-int(self.choice("spatial_dim", "2", "3")) :]

    def number(self, name: str, least: int | None = None) -> int:
        text = self._text(name)
        if not re.fullmatch("[+-]?[0-9]{1,18}", text):
            raise self._error(name, "a whole number")
        if least is not None and int(text) < least:
            raise self._error(name, f"at least {least}")
        return int(text)

    def axes(self, name: str, least: int) -> tuple[int, ...]:
        return tuple(self.number(f"{name}_{axis}", least) for axis in self._axes)

    def choice(self, name: str, *choices: str) -> str:
        if (text := self._text(name).lower()) not in choices:
            raise self._error(name, f"one of {', '.join(choices)}")
        return text

    def cast(self, name: str) -> str | None:
        cast = self.choice(name, "-1", *_CASTS)
        return None if cast == "-1" else cast

    def layouts(self) -> tuple[str, ...]:
        # In 3D, Convolution reads the default, NCHW, as NCDHW.
        layouts = tuple(self._text(f"{one}_layout").upper() for one in _TENSORS)
        if self.choice("tensor_vect", "0", "1") == "0":
            self.choice("vector_length", "1")
            return layouts
        self.choice("vector_length", "4", "8")
        if len(self._axes) == 3 or not set(layouts) <= set(_VECTOR_LAYOUTS):
            raise self._error("tensor_vect", "0 unless the layouts are NCHW or CHWN")
        return tuple(f"{layout}c" for layout in layouts)

    def _text(self, name: str) -> str:
        return self._given.get(name, SHAPE_FLAGS[name][1])

    def _error(self, name: str, expected: str) -> InvalidProblem:
        return InvalidProblem(
            f"--{name} (-{SHAPE_FLAGS[name][0]}) must be {expected}, not {brief(self._text(name))}"
        )
