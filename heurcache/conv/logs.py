"""Reading the problems in a log, a list of commands or keys, or a text database."""

import os
from typing import NamedTuple

from heurcache.conv.pasted import EXPECTED
from heurcache.conv.problem import ConvProblem
from heurcache.conv.scan import Scan
from heurcache.errors import InvalidInput, InvalidProblem
from heurcache.files import StrPath, label, open_text
from heurcache.text import brief

_CONTAINERS = {"SQLite format 3": "a SQLite database", "PK\3\4": "a zip file", "%PDF": "a PDF"}


class Log(NamedTuple):
    """A file's distinct convolutions in order of first sight, and remarks on what else it held."""

    problems: list[ConvProblem]
    notes: list[str]


def read_log(path: StrPath) -> Log:
    """Read a file of any size (`-` is standard input). Raises only `InvalidProblem`."""
    if not isinstance(path, (str, os.PathLike)) or "\0" in str(path):
        raise InvalidProblem(f"{brief(path)} is not a file's path")
    scan = Scan(label(path))
    try:
        with open_text(path) as stream:
            scan.read(stream)
    except InvalidProblem:
        raise
    except (InvalidInput, UnicodeError) as error:
        raise InvalidProblem(str(error)) from error
    if not scan.problems:
        raise InvalidProblem(f"{label(path)}: no convolution in it; {_instead(scan)}")
    others = scan.other_operations()
    notes = [f"{label(path)}: passed over other operations: {others}"] if others else []
    return Log(list(scan.problems), notes)


def _instead(scan: Scan) -> str:
    if scan.operations:
        return f"it has only other operations: {scan.other_operations()}"
    if not scan.first_line:
        return "it is empty"
    for magic, kind in _CONTAINERS.items():
        if scan.first_line.startswith(magic):
            return f"it is {kind}, not text"
    return (
        f"it has {scan.lines:,} unrelated line{'s' * (scan.lines != 1)}, from "
        f"{brief(scan.first_line)}. {EXPECTED} MIOPEN_ENABLE_LOGGING_CMD=1 makes MIOpen log those."
    )
