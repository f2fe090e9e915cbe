"""Printing a benchmark's results as the tables that the docs hold."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from heurcache.cli._output import say
from heurcache.families.conv.solvers.versions import version_in
from heurcache.model.versions import version_text


def say_markdown(rows: Sequence[Mapping[str, str]], text_columns: int = 1) -> None:
    """Print rows that map headings to cells. Columns after the `text_columns` are numbers."""
    headings = list(rows[0])
    alignments = ["---"] * text_columns + ["--:"] * (len(headings) - text_columns)
    say(f"| {' | '.join(headings)} |")
    say(f"|{'|'.join(alignments)}|")
    for row in rows:
        say(f"| {' | '.join(row[heading] for heading in headings)} |")
    say()


def database_label(path: str) -> str:
    """Shorten a user database's name to its device and its version of MIOpen."""
    name = Path(path).name
    version = version_in(name)
    return f"{name.partition('.')[0]}, user, {version_text(version)}" if version else name
