"""The problems and candidates that a command line names."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from heurcache._runtime.files import open_text
from heurcache._runtime.text import brief
from heurcache.cli._output import complain
from heurcache.errors import InvalidInput
from heurcache.families.base import Candidate, Family, Problem
from heurcache.families.table import parse_mapping
from heurcache.formats.base import Dataset
from heurcache.formats.reading import read_workload
from heurcache.formats.tables.table import read_mappings
from heurcache.model.metadata import MAX_CANDIDATES
from heurcache.model.model import Model, network_of

# Lets a driver line be pasted without quotes.
PASTE_CONTEXT = {"ignore_unknown_options": True}

ProblemArgument = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[PROBLEM]",
        help="A find-db key, perf-db key or MIOpenDriver line; for a table's model, m=64,n=128.",
        show_default=False,
    ),
]
CandidateOption = Annotated[
    list[str] | None,
    typer.Option(
        "--candidate",
        metavar="C",
        help="Rank only these: a name, or block_m=64,stages=2. May be repeated.",
    ),
]
CandidatesOption = Annotated[
    str | None,
    typer.Option(
        "--candidates", metavar="FILE", help="Rank only these: a name a line, or a table's rows."
    ),
]


def check_words(words: Sequence[str]) -> None:
    """Refuse a mistyped option, which would otherwise pass as part of a pasted driver line."""
    for word in words:
        if re.fullmatch(r"conv\w*|.*MIOpenDriver\S*", word):
            return
        if word.startswith("-") and " " not in word:
            raise InvalidInput(f"no such option: {brief(word)}; see --help")


def problems_from_file(path: str | Path, family: Family) -> Sequence[Problem]:
    problems, notes = read_workload(path, family)
    for note in notes:
        complain(f"note: {note}")
    return problems


def reported(datasets: list[Dataset]) -> list[Dataset]:
    """Say what was read, once for each file."""
    for summary in dict.fromkeys(one.summary for one in datasets if one.summary):
        complain(summary)
    return datasets


def candidates_from(
    words: Sequence[str] | None, path: str | None, model: Model
) -> list[Candidate] | None:
    """Return the candidates given, as the kind that the model ranks; `None` if none are."""
    if not words and path is None:
        return None
    named = network_of(model).config.reads_text
    if model.candidates:
        named = isinstance(model.candidates[0], str)
    found: list[Candidate] = [word if named else parse_mapping(word) for word in words or ()]
    if path is not None and named:
        with open_text(path, errors="strict") as stream:
            text = stream.read(256 * MAX_CANDIDATES)
            if stream.read(1):
                raise InvalidInput(f"{path}: too long for a list of {MAX_CANDIDATES} candidates")
        lines = map(str.strip, text.splitlines())
        found += [line for line in lines if line and not line.startswith("#")]
    elif path is not None:
        found += read_mappings(path)
    if not found:
        raise InvalidInput(f"{path}: it names no candidate")
    return found
