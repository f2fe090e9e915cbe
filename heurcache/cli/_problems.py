"""The problems and candidates that a command line names."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from heurcache._runtime.files import open_text
from heurcache._runtime.text import brief
from heurcache.cli._output import complain
from heurcache.errors import InvalidInput, InvalidProblem
from heurcache.families.base import Candidate, Problem
from heurcache.families.conv.problem import ConvProblem
from heurcache.model.explanation import candidate_text
from heurcache.model.metadata import MAX_CANDIDATES
from heurcache.model.model import Model
from heurcache.model.recipes.conv import ConvRecipe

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


def ranks_convolutions(model: Model) -> bool:
    return isinstance(model._input, ConvRecipe)


def problem_text(problem: Problem) -> str:
    return problem.key if isinstance(problem, ConvProblem) else candidate_text(problem)


def check_words(words: Sequence[str]) -> None:
    """Refuse a mistyped option, which would otherwise pass as part of a pasted driver line."""
    for word in words:
        if re.fullmatch(r"conv\w*|.*MIOpenDriver\S*", word):
            return
        if word.startswith("-") and " " not in word:
            raise InvalidInput(f"no such option: {brief(word)}; see --help")


def problems_from_words(words: Sequence[str], convolutions: bool) -> Sequence[Problem]:
    text = " ".join(words)
    return ConvProblem.parse_all(text) if convolutions else [_mapping(text)]


def problems_from_file(path: str | Path, convolutions: bool) -> Sequence[Problem]:
    if not convolutions:
        from heurcache.formats.tables.table import read_mappings

        return read_mappings(path)
    from heurcache.families.conv.problem import read_log

    log = read_log(path)
    for note in log.notes:
        complain(f"note: {note}")
    return log.problems


def candidates_from(
    words: Sequence[str] | None, path: str | None, model: Model
) -> list[Candidate] | None:
    """Return the candidates given, as the kind that the model ranks; `None` if none are."""
    if not words and path is None:
        return None
    named = isinstance(model.candidates[0], str) if model.candidates else ranks_convolutions(model)
    found: list[Candidate] = [word if named else _mapping(word) for word in words or ()]
    if path is not None and named:
        with open_text(path, errors="strict") as stream:
            text = stream.read(256 * MAX_CANDIDATES)
            if stream.read(1):
                raise InvalidInput(f"{path}: too long for a list of {MAX_CANDIDATES} candidates")
        lines = map(str.strip, text.splitlines())
        found += [line for line in lines if line and not line.startswith("#")]
    elif path is not None:
        from heurcache.formats.tables.table import read_mappings

        found += read_mappings(path)
    if not found:
        raise InvalidInput(f"{path}: it names no candidate")
    return found


def _mapping(text: str) -> dict[str, Any]:
    if text.lstrip().startswith("{"):
        try:
            document: dict[str, Any] = json.loads(text, parse_constant=str)
        except (ValueError, RecursionError) as error:
            raise InvalidProblem(f"{brief(text)} is not a JSON object: {error}") from error
        return document
    # A value may hold commas and spaces: only a separator before `name=` ends it.
    _, *parts = pieces = re.split(r"(?:^|[,;\s])\s?([^\s,;=]+)\s?=", text.strip())
    names = parts[::2]
    if pieces[0] or not names:
        raise InvalidProblem(f"{brief(text)} is neither name=value,name=value nor a JSON object")
    if len(set(names)) < len(names):
        raise InvalidProblem(f"{brief(text)} gives a name twice")
    return {
        name: _value(value.strip(" ,;")) for name, value in zip(names, parts[1::2], strict=True)
    }


def _value(text: str) -> Any:
    try:
        value = json.loads(text.lower(), parse_constant=str)
    except (ValueError, RecursionError):
        return text
    return value if isinstance(value, (int, float)) and abs(value) < float("inf") else text
