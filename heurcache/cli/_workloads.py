"""Reading the workloads that a command line names. Every command reads them through this module."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

import typer

from heurcache._runtime.text import brief
from heurcache.cli._output import complain
from heurcache.errors import InvalidInput
from heurcache.families.base import Family, Problem
from heurcache.families.conv import CONV
from heurcache.formats.tables.table import read_mappings
from heurcache.workload import Sizes, Workload, is_onnx

FilesArgument = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="FILE...",
        help="Saved workloads, logs, ONNX files or PyTorch profiler traces; - is stdin.",
        show_default=False,
    ),
]
SizeOption = Annotated[
    list[str] | None,
    typer.Option(
        "--size",
        metavar="NAME=N",
        help="An ONNX file's dynamic size, as batch=8 or image=8x3x224x224. May be repeated.",
    ),
]


def require_files(files: Sequence[str] | None) -> Sequence[str]:
    if not files:
        raise InvalidInput("give a workload's file; see --help for an example")
    return files


def read_workloads(files: Sequence[str] | None, size_options: Sequence[str] | None) -> Workload:
    """Return the sum of the files' workloads."""
    files = require_files(files)
    sizes = parse_sizes(size_options, files)
    return sum((_read(path, sizes) for path in files), Workload({}))


def read_problems(path: str, family: Family, sizes: Sizes) -> Sequence[Problem]:
    """Return the problems in a workload's file, and print a note on anything that was passed over.

    The file of any other family than convolutions is a table, with one problem in each row.
    """
    if family.name != CONV.name:
        return [family.accept(row) for row in read_mappings(path)]
    with _notes_not_logged():
        workload = _read(path, sizes)
    for note in workload.notes:
        complain(f"note: {note}")
    return list(workload.counts)


def parse_sizes(size_options: Sequence[str] | None, files: Sequence[str]) -> Sizes:
    """Return the sizes that the `--size` options give to the ONNX files among `files`."""
    sizes: dict[str, list[int]] = {}
    for name, numbers in map(_parse_size, size_options or ()):
        if sizes.setdefault(name, numbers) != numbers:
            raise InvalidInput(
                f"--size gives {brief(name)} more than one value. Run the command once for each."
            )
    if sizes and not any(map(is_onnx, files)):
        raise InvalidInput("--size goes with an ONNX file")
    return sizes


def _parse_size(text: str) -> tuple[str, list[int]]:
    name, _, numbers = text.rpartition("=")
    if not (name and re.fullmatch(r"[0-9]{1,10}([x,][0-9]{1,10})*", numbers)):
        raise InvalidInput(f"--size is as batch=8 or image=8x3x224x224, not {brief(text)}")
    return name, list(map(int, re.split("[x,]", numbers)))


def _read(path: str, sizes: Sizes) -> Workload:
    return Workload.read(path, sizes=sizes if sizes and is_onnx(path) else None)


@contextmanager
def _notes_not_logged() -> Iterator[None]:
    """Keep `Workload` from logging its notes as warnings, for a caller that prints them itself."""
    logger = logging.getLogger(Workload.__module__)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled
