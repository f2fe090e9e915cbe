"""The problems and candidates that a command line names."""

import io
import re
from collections.abc import Sequence
from itertools import islice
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
from heurcache.formats.tables.rows import read_rows
from heurcache.formats.tables.table import Table
from heurcache.model.metadata import MAX_CANDIDATES
from heurcache.model.network import Network

# Loose limits on a file of candidates, which leave room for titles and a header. Ranking enforces
# the exact number of candidates.
_MAX_ROWS = MAX_CANDIDATES + 100
_MAX_CHARACTERS = 256 * MAX_CANDIDATES
_MAX_CELLS = 64 * MAX_CANDIDATES

# A line that is neither blank nor a comment. The group is the line without its indentation.
_CONTENT_LINE = re.compile(r"(?m)^[^\S\n]*+([^#\n].*)")

# These settings for Typer let a MIOpenDriver line be pasted as arguments, without quotes.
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


def check_no_unknown_options(words: Sequence[str]) -> None:
    """Refuse a mistyped option, which `PASTE_CONTEXT` would otherwise let pass as a problem's text.

    Once a MIOpenDriver line has begun, the options that follow are the driver's.
    """
    for word in words:
        if re.fullmatch(r"conv\w*|.*MIOpenDriver\S*", word):
            return
        if word.startswith("-") and " " not in word:
            raise InvalidInput(f"no such option: {brief(word)}; see --help")


def as_run_on(arch: str, problems: Sequence[Problem], family: Family) -> Sequence[Problem]:
    """Return the problems as the device would really run them, with a note if any differs.

    For example, a GPU without TF32 runs a TF32 problem in FP32.
    """
    name = parse_arch(arch).name
    as_run = [family.as_run_on(name, problem) for problem in problems]
    changed = [(old, new) for old, new in zip(problems, as_run, strict=True) if old is not new]
    if not changed:
        return problems
    asked, instead = map(family.text, changed[0])
    complain(f"note: {name} runs {asked} as {instead}; problems changed so: {len(changed)}")
    # Two problems may have become the same.
    return list({family.text(problem): problem for problem in as_run}.values())


def candidates_from(
    options: Sequence[str] | None, path: str | None, network: Network
) -> list[Candidate] | None:
    """Return the candidates of `--candidate` and `--candidates`, or `None` if neither is given.

    They are read as names or as mappings of parameters, whichever the model ranks.
    """
    if not options and path is None:
        return None
    known = network.catalog.names
    as_names = isinstance(known[0], str) if known else network.config.reads_text
    candidates: list[Candidate] = [
        text if as_names else parse_mapping(text) for text in options or ()
    ]
    if path is not None:
        candidates += _read_candidates(path, as_names=as_names)
    if not candidates:
        raise InvalidInput(f"{path}: it names no candidate")
    long_names = [
        name for name in candidates if isinstance(name, str) and LONG_KERNEL_NAME.search(name)
    ]
    if long_names:
        complain(
            f"warning: {len(long_names)} of the candidates are CK's long kernel names, which are "
            "not read; give each as a perf-db spells it, as in "
            "DeviceGroupedConvFwd...<256, 128, 128, ...>"
        )
    return candidates


def _read_candidates(path: str, *, as_names: bool) -> list[Candidate]:
    """Read a file that has a name on each line, or a table with a candidate in each row.

    The limits are applied while reading, since the file may be of any size, or an endless pipe.
    """
    too_long = InvalidInput(
        f"{label(path)}: too long for a list of {MAX_CANDIDATES} candidates; the limits are that "
        f"many rows, {_MAX_CHARACTERS} characters and {_MAX_CELLS} cells"
    )
    with open_text(path, errors="strict" if as_names else "replace") as stream:
        text = stream.read(_MAX_CHARACTERS + 1)
    matches = islice(_CONTENT_LINE.finditer(text), _MAX_ROWS + 1)
    lines: list[Candidate] = [match[1].strip() for match in matches]
    if len(text) > _MAX_CHARACTERS or len(lines) > _MAX_ROWS:
        raise too_long
    if as_names:
        return lines
    rows = read_rows(io.StringIO(text), label(path), None)
    if len(lines) * len(rows.names) > _MAX_CELLS:
        raise too_long
    return list(Table(label(path), rows).mappings())
