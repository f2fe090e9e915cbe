"""The problems and candidates that a command line names."""

import io
import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from heurcache._runtime.files import label, open_text
from heurcache._runtime.text import brief
from heurcache.cli._output import complain
from heurcache.devices.names import parse_arch
from heurcache.errors import InvalidInput
from heurcache.families.base import Candidate, Family, Problem
from heurcache.families.conv.unread import LONG_KERNEL_NAME
from heurcache.families.table import parse_mapping
from heurcache.formats.base import Dataset
from heurcache.formats.reading import read_workload
from heurcache.formats.tables.rows import read_rows
from heurcache.formats.tables.table import Table
from heurcache.model.metadata import MAX_CANDIDATES
from heurcache.model.model import Model, network_of

# Of a file of candidates. The ranking holds it to the exact count, without titles and header.
_MOST_ROWS = MAX_CANDIDATES + 100
_MOST_CHARACTERS = 256 * MAX_CANDIDATES
_MOST_CELLS = 64 * MAX_CANDIDATES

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
    if path is not None:
        found += _candidates_in(path, named=named)
    if not found:
        raise InvalidInput(f"{path}: it names no candidate")
    if long := sum(isinstance(one, str) and bool(LONG_KERNEL_NAME.search(one)) for one in found):
        complain(
            f"warning: {long} of the candidates are CK's long kernel names, which are not read; "
            "give each as a perf-db spells it, as in DeviceGroupedConvFwd...<256, 128, 128, ...>"
        )
    return found


def _candidates_in(path: str, *, named: bool) -> list[Candidate]:
    """Stop at the limits while reading, since the file may be any size, or an endless pipe."""
    too_long = InvalidInput(
        f"{label(path)}: too long for a list of {MAX_CANDIDATES} candidates; the limits are that "
        f"many rows, {_MOST_CHARACTERS} characters and {_MOST_CELLS} cells"
    )
    with open_text(path, errors="strict" if named else "replace") as stream:
        text = stream.read(_MOST_CHARACTERS + 1)
    entries = islice(re.finditer(r"(?m)^[^\S\n]*+([^#\n].*)", text), _MOST_ROWS + 1)
    names: list[Candidate] = [entry[1].strip() for entry in entries]
    if len(text) > _MOST_CHARACTERS or len(names) > _MOST_ROWS:
        raise too_long
    if named:
        return names
    rows = read_rows(io.StringIO(text), label(path), None)
    if len(names) * len(rows.names) > _MOST_CELLS:
        raise too_long
    return list(Table(label(path), rows).mappings())
