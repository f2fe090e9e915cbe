"""The problems and candidates that a command line names."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from heurcache._runtime.files import open_text
from heurcache._runtime.text import brief
from heurcache.cli._output import complain
from heurcache.devices.names import parse_arch
from heurcache.errors import InvalidInput
from heurcache.families.base import Candidate, Family, Problem
from heurcache.families.conv.unread import LONG_KERNEL_NAME
from heurcache.families.table import parse_mapping
from heurcache.formats.base import Dataset
from heurcache.formats.reading import read_workload
from heurcache.formats.tables.table import read_mappings
from heurcache.model.metadata import MAX_CANDIDATES
from heurcache.model.model import Model, network_of

_LONGEST_NAME = 4096
_MOST_LINES = 16 * MAX_CANDIDATES  # With blank ones and comments.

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


def as_run_on(arch: str, problems: Sequence[Problem], family: Family) -> Sequence[Problem]:
    """Return what the device would really run, and say where that is not what was asked."""
    name = parse_arch(arch).name
    run = [family.as_run_on(name, problem) for problem in problems]
    changed = [pair for pair in zip(problems, run, strict=True) if pair[0] is not pair[1]]
    if not changed:
        return problems
    asked, instead = map(family.text, changed[0])
    complain(f"note: {name} runs {asked} as {instead}; problems changed so: {len(changed)}")
    return list({family.text(problem): problem for problem in run}.values())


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
        found += _names_in(path)
    elif path is not None:
        found += read_mappings(path)
    if not found:
        raise InvalidInput(f"{path}: it names no candidate")
    if long := sum(isinstance(one, str) and bool(LONG_KERNEL_NAME.search(one)) for one in found):
        complain(
            f"warning: {long} of the candidates are CK's long kernel names, which are not read; "
            "give each as a perf-db spells it, as in DeviceGroupedConvFwd...<256, 128, 128, ...>"
        )
    return found


def _names_in(path: str) -> list[str]:
    names: list[str] = []
    with open_text(path, errors="strict") as stream:
        lines = iter(partial(stream.readline, _LONGEST_NAME + 1), "")
        for number, line in enumerate(lines, 1):
            if len(line) > _LONGEST_NAME:
                raise InvalidInput(
                    f"{path}, line {number}: a name has at most {_LONGEST_NAME} characters"
                )
            if (name := line.strip()) and not name.startswith("#"):
                names.append(name)
            if len(names) > MAX_CANDIDATES or number > _MOST_LINES:
                raise InvalidInput(f"{path}: too long for a list of {MAX_CANDIDATES} candidates")
    return names
