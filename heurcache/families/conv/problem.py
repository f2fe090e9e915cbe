"""`ConvProblem`: one convolution, in one direction, and the ways to write it."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from heurcache._runtime.files import StrPath, label
from heurcache.errors import InvalidProblem
from heurcache.families.conv.convolution import Convolution, recast
from heurcache.families.conv.driver import format_driver_line
from heurcache.families.conv.keys import format_find_key, parse_find_key
from heurcache.families.conv.scan import scan_file, scan_pasted


class ConvProblem(Convolution):
    """A 2D or 3D convolution. It is immutable and hashable, and it is identified by its key.

    The shapes are those of the forward convolution, whatever the direction is. They are in
    PyTorch's order, whatever the layout is: `(N, C, [D,] H, W)` for the input, and
    `(K, C / groups, [Z,] Y, X)` for the weights. Each of `dtype`, `layout` and `casts` takes one
    name, or three for (input, weight, output). An impossible shape raises `InvalidProblem`.
    """

    __slots__ = ()

    @classmethod
    def parse(cls, text: str) -> ConvProblem:
        """Read a find-db key, perf-db key or MIOpenDriver line that means exactly one problem."""
        problems = cls.parse_all(text)
        if len(problems) != 1:
            raise InvalidProblem(
                f"the text means {len(problems)} problems, not one. Choose a direction with "
                "-F 1, 2 or 4, or use ConvProblem.parse_all."
            )
        return problems[0]

    @classmethod
    def parse_all(cls, text: str) -> list[ConvProblem]:
        """Read every distinct problem that `text` means, in order."""
        return [recast(convolution, ConvProblem) for convolution in scan_pasted(text)]

    @property
    def key(self) -> str:
        """The find-db key, as MIOpen spells it."""
        return format_find_key(self)

    @property
    def driver_line(self) -> str:
        """A MIOpenDriver command that parses back to this problem.

        Raises `InvalidProblem` for what the driver cannot run, such as mixed types or a fused bias.
        """
        return format_driver_line(self)

    def __reduce__(self) -> tuple[Any, ...]:
        # A problem's kind means something only in this process, so it is pickled as its key.
        return from_key, (self.key,)

    def __repr__(self) -> str:
        return f"ConvProblem.parse({self.key!r})"

    def __str__(self) -> str:
        return self.key


class Log(NamedTuple):
    """What a log holds.

    `counts` gives the number of calls of each convolution, in order of first appearance. `notes`
    says what else was in the log.
    """

    counts: dict[ConvProblem, int]
    notes: list[str]

    @property
    def problems(self) -> list[ConvProblem]:
        return list(self.counts)


def read_log(path: StrPath) -> Log:
    """Read a file of any size (`-` is standard input). Raises only `InvalidProblem`."""
    scan = scan_file(path)
    others = scan.other_operations()
    notes = [f"{label(path)}: passed over other operations: {others}"] if others else []
    counts = {recast(problem, ConvProblem): calls for problem, calls in scan.problems.items()}
    return Log(counts, notes)


def from_key(key: str) -> ConvProblem:
    """Read exactly one find-db key, or raise `InvalidProblem`."""
    return recast(parse_find_key(key), ConvProblem)


def read_problems(path: str | os.PathLike[str]) -> list[ConvProblem]:
    """Return the distinct convolutions in a log or list, in order of first appearance.

    `-` is standard input. Raises `InvalidProblem`, with the line's number if a line is at fault.
    """
    return read_log(path).problems
