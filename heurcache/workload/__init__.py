"""`Workload`: the convolutions that a network runs, and how often."""

from __future__ import annotations

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from heurcache._runtime.files import StrPath, label, open_text, write_atomically
from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput, InvalidProblem
from heurcache.families.conv.problem import ConvProblem, read_log
from heurcache.workload.trace import is_trace, read_trace

__all__ = ["Workload"]

_log = logging.getLogger(__name__)

# A file's format is told from this many characters at its start.
_HEAD_CHARACTERS = 2**16
_ONNX_START = "\b"  # The tag of a model's first field, its IR version.
_TORCH_SUFFIXES = (".pt", ".pth", ".pt2", ".ckpt", ".safetensors", ".pkl")

Sizes = Mapping[str, int | Sequence[int]]


@dataclass(frozen=True)
class Workload:
    """The convolutions that a network runs. Two workloads can be added with `+`.

    `counts` holds the number of calls of each problem, in order of first appearance. `notes` says
    what was skipped or assumed while finding them. Each note is also logged as a warning.
    """

    counts: dict[ConvProblem, int]
    notes: tuple[str, ...] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        for problem, calls in self.counts.items():
            if not (isinstance(problem, ConvProblem) and type(calls) is int and calls > 0):
                raise InvalidInput(
                    "a workload counts a ConvProblem's calls from 1, "
                    f"not {brief(problem)}: {brief(calls)}"
                )

    @classmethod
    def from_module(
        cls, module: Callable[..., Any], /, *inputs: Any, training: bool = False, **keywords: Any
    ) -> Workload:
        """Find the convolutions that `module(*inputs, **keywords)` would run.

        With `training`, those of its backward pass are included. Nothing is computed, so the
        weights and inputs may be on the meta device. The call runs in another process, so it
        changes nothing in this one. This blocks until that process ends. Raises `InvalidInput`.
        """
        try:
            from heurcache.workload.module import trace_module
        except ImportError as error:
            raise InvalidInput(f"Workload.from_module needs PyTorch: {error}") from error
        return cls._logging_notes(*trace_module(module, inputs, keywords, training))

    @classmethod
    def read(cls, path: StrPath, *, sizes: Sizes | None = None) -> Workload:
        """Read a log, a list of problems, an ONNX file or a PyTorch profiler trace.

        The format is told from the file's content. `sizes` gives an ONNX file's dynamic sizes,
        either by their names, as in `{"batch": 8}`, or as an input's whole shape, as in
        `{"image": (8, 3, 224, 224)}`. Raises `InvalidInput`.
        """
        head = _read_head(path)
        if head.startswith(_ONNX_START):
            from heurcache.workload.onnx_file import read_onnx

            return cls._logging_notes(*read_onnx(path, sizes or {}))
        if sizes:
            raise InvalidInput(f"{label(path)} is no ONNX file, so it has no sizes to set")
        if is_trace(head):
            return cls._logging_notes(*read_trace(path))
        if head and Path(path).suffix.lower() in _TORCH_SUFFIXES:
            raise InvalidInput(
                f"{label(path)}: a saved PyTorch model is not opened. Load it yourself, and give "
                "the file that Workload.from_module(model, example).save(path) writes."
            )
        return cls._logging_notes(*read_log(path))

    def save(self, path: StrPath) -> None:
        """Write a MIOpenDriver line for each problem, with its number of calls in a comment."""
        lines = [
            command_or_key(problem) + (f"  # {calls} calls\n" if calls > 1 else "\n")
            for problem, calls in self.counts.items()
        ]
        write_atomically(path, "".join(lines))

    def __add__(self, other: Workload) -> Workload:
        if not isinstance(other, Workload):
            return NotImplemented
        counts = Counter(self.counts)
        counts.update(other.counts)
        return Workload(dict(counts), self.notes + other.notes)

    @classmethod
    def _logging_notes(cls, counts: Mapping[ConvProblem, int], notes: Iterable[str]) -> Workload:
        workload = cls(dict(counts), tuple(notes))
        for note in workload.notes:
            _log.warning("%s", note)
        return workload


def command_or_key(problem: ConvProblem) -> str:
    """Return the problem's driver line, or its key where the driver cannot run it."""
    try:
        return problem.driver_line
    except InvalidProblem:
        return problem.key


def is_onnx(path: StrPath) -> bool:
    """Say whether a file starts as an ONNX model does."""
    return _read_head(path).startswith(_ONNX_START)


def _read_head(path: StrPath) -> str:
    """Return the start of a regular file, or the empty string for any other path.

    A pipe can be read only once, so we do not look into it, and it is assumed to be a log.
    """
    if not (isinstance(path, (str, os.PathLike)) and os.path.isfile(path)):
        return ""
    with open_text(path) as stream:
        return stream.read(_HEAD_CHARACTERS)
