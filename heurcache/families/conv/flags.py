"""The flags of a MIOpenDriver convolution, and how their values are checked."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from heurcache._runtime.text import brief
from heurcache.errors import InvalidProblem


class Flag(NamedTuple):
    short_name: str
    default: str


# The flags that shape the problem, by their long names.
SHAPE_FLAGS = {
    "batchsize": Flag("n", "100"),
    "in_channels": Flag("c", "3"),
    "out_channels": Flag("k", "32"),
    "group_count": Flag("g", "1"),
    "spatial_dim": Flag("_", "2"),
    "forw": Flag("F", "0"),
    "mode": Flag("m", "conv"),
    "pad_mode": Flag("z", "default"),
    "in_layout": Flag("I", "NCHW"),
    "fil_layout": Flag("f", "NCHW"),
    "out_layout": Flag("O", "NCHW"),
    "in_cast_type": Flag("U", "-1"),
    "wei_cast_type": Flag("R", "-1"),
    "out_cast_type": Flag("T", "-1"),
    "tensor_vect": Flag("Z", "0"),
    "vector_length": Flag("L", "1"),
    "math_type": Flag("M", "1"),
    "in_d": Flag("!", "32"),
    "in_h": Flag("H", "32"),
    "in_w": Flag("W", "32"),
    "fil_d": Flag("@", "3"),
    "fil_h": Flag("y", "3"),
    "fil_w": Flag("x", "3"),
    "pad_d": Flag("$", "0"),
    "pad_h": Flag("p", "0"),
    "pad_w": Flag("q", "0"),
    "conv_stride_d": Flag("#", "1"),
    "conv_stride_h": Flag("u", "1"),
    "conv_stride_w": Flag("v", "1"),
    "dilation_d": Flag("^", "1"),
    "dilation_h": Flag("l", "1"),
    "dilation_w": Flag("j", "1"),
    "trans_output_pad_d": Flag("%", "0"),
    "trans_output_pad_h": Flag("Y", "0"),
    "trans_output_pad_w": Flag("X", "0"),
}

# The flags that only say how to run the problem: the long name of each, and its short name.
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

# The flags for the layouts and the casts of (input, weights, output).
LAYOUT_FLAGS = ("in_layout", "fil_layout", "out_layout")
CAST_FLAGS = ("in_cast_type", "wei_cast_type", "out_cast_type")

CAST_TYPES = ("fp32", "fp16", "bf16", "fp8", "bf8")
_NO_CAST = "-1"
_VECTORISABLE_LAYOUTS = ("NCHW", "CHWN")


class FlagValues:
    """The values of one command's flags, by long name, with the driver's defaults for the others.

    A value is checked only when it is read, because a 2D command's depth flags may hold anything.
    Each method raises `InvalidProblem` for a value that is not valid.
    """

    def __init__(self, given: Mapping[str, str]) -> None:
        self._given = given
        self._axes = "dhw" if self.choice("spatial_dim", "2", "3") == "3" else "hw"

    def number(self, name: str, minimum: int | None = None) -> int:
        text = self._text(name)
        if not re.fullmatch("[+-]?[0-9]{1,18}", text):
            raise self._error(name, "a whole number")
        if minimum is not None and int(text) < minimum:
            raise self._error(name, f"at least {minimum}")
        return int(text)

    def per_axis(self, prefix: str, minimum: int) -> tuple[int, ...]:
        """Return one number for each spatial axis, as from `pad_h` and `pad_w` for "pad"."""
        return tuple(self.number(f"{prefix}_{axis}", minimum) for axis in self._axes)

    def choice(self, name: str, *choices: str) -> str:
        text = self._text(name).lower()
        if text not in choices:
            raise self._error(name, f"one of {', '.join(choices)}")
        return text

    def casts(self) -> tuple[str | None, ...]:
        casts = [self.choice(name, _NO_CAST, *CAST_TYPES) for name in CAST_FLAGS]
        return tuple(None if cast == _NO_CAST else cast for cast in casts)

    def layouts(self) -> tuple[str, ...]:
        # The default is NCHW even in 3D, where `Convolution` reads that name as NCDHW.
        layouts = tuple(self._text(name).upper() for name in LAYOUT_FLAGS)
        # The vector's length is only checked, since a problem does not record it.
        if self.choice("tensor_vect", "0", "1") == "0":
            self.choice("vector_length", "1")
            return layouts
        self.choice("vector_length", "4", "8")
        if len(self._axes) == 3 or not set(layouts) <= set(_VECTORISABLE_LAYOUTS):
            raise self._error("tensor_vect", "0 unless the layouts are NCHW or CHWN")
        return tuple(f"{layout}c" for layout in layouts)

    def _text(self, name: str) -> str:
        return self._given.get(name, SHAPE_FLAGS[name].default)

    def _error(self, name: str, expected: str) -> InvalidProblem:
        flag = f"--{name} (-{SHAPE_FLAGS[name].short_name})"
        return InvalidProblem(f"{flag} must be {expected}, not {brief(self._text(name))}")
