"""The workloads that a command line names."""

import re
from collections.abc import Sequence
from typing import Annotated

import typer

from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput
from heurcache.workload import Workload, is_onnx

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


def read_workloads(files: Sequence[str] | None, words: Sequence[str] | None) -> Workload:
    """Return the sum of the files' workloads."""
    files = require_files(files)
    sizes = dict(map(_size, words or ()))
    if sizes and not any(map(is_onnx, files)):
        raise InvalidInput("--size goes with an ONNX file")
    workloads = (Workload.read(one, sizes=sizes if is_onnx(one) else None) for one in files)
    return sum(workloads, Workload({}))


def _size(word: str) -> tuple[str, list[int]]:
    name, _, numbers = word.rpartition("=")
    if not (name and re.fullmatch(r"[0-9]{1,10}([x,][0-9]{1,10})*", numbers)):
        raise InvalidInput(f"--size is as batch=8 or image=8x3x224x224, not {brief(word)}")
    return name, list(map(int, re.split("[x,]", numbers)))
