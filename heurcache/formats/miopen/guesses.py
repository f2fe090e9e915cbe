"""Telling exported guesses from the measurements among which they lie.

A ledger in the databases' folder lists each exported line. A guessed time is also spelt as MIOpen
never spells one, so that a find-db that was copied without the ledger gives it away.
"""

import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from heurcache._runtime.files import StrPath, open_text, write_atomically
from heurcache._runtime.text import brief
from heurcache.devices.names import arch_of_database
from heurcache.errors import InvalidInput

LEDGER = "heurcache-guesses.json"
FORMAT = 1
MAX_CHARACTERS = 2**28  # Room for half a million problems.

USER_DATABASE = re.compile(r"(gfx\w+\.HIP\.[\w.+-]+)\.(?:ufdb|udb)\.txt", re.ASCII)

# MIOpen prints six significant digits and no zeros at the end.
_MARK = "000000"
_MARKED = re.compile(rf"[0-9]+\.[0-9]{{6}}{_MARK}")

Item = tuple[str, str]  # A key, and one `solver:values` of its record.


class Exported(NamedTuple):
    """One database's guessed lines, and its SHA-256 before the first; `None` if it was absent."""

    before: str | None
    lines: list[str]


def spell_guess(time_ns: int) -> str:
    """Spell a predicted time in a find-db's milliseconds."""
    return f"{time_ns // 10**6}.{time_ns % 10**6:06d}{_MARK}"


def is_guessed_time(text: str) -> bool:
    return text.endswith(_MARK) and _MARKED.fullmatch(text) is not None


def has_guessed_time(item: str) -> bool:
    """Say whether a find-db's item, `solver:time,workspace,algorithm`, bears our mark."""
    return is_guessed_time(item.partition(":")[2].partition(",")[0].strip())


def items_of(lines: Iterable[str]) -> set[Item]:
    records = (line.partition("=") for line in lines)
    return {(key.strip(), item.strip()) for key, _, items in records for item in items.split(";")}


def guesses_in(path: StrPath) -> set[Item]:
    """Return the items that were exported to this database, or to the one that it is a copy of."""
    lines: list[str] = []
    for one in {Path(os.path.abspath(path)), Path(os.path.realpath(path))}:
        for name, exported in read_ledger(one.parent).items():
            if one.name.startswith(name) or arch_of_database(one) is None:
                lines += exported.lines
    return items_of(lines)


def read_ledger(folder: Path) -> dict[str, Exported]:
    """Return what was exported to `folder`, by the database's name. Raises `InvalidInput`."""
    path = folder / LEDGER
    if not os.path.isfile(path):
        return {}
    with open_text(path) as stream:
        text = stream.read(MAX_CHARACTERS)
    try:
        document = json.loads(text)
        version = document["format"]
        ledger = {} if version != FORMAT else dict(map(_entry, document["files"].items()))
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise InvalidInput(
            f"{path} is damaged ({error}), so guesses cannot be told from measurements. "
            "Restore it, or delete it together with the perf-db (*.udb.txt) that it names."
        ) from error
    if version != FORMAT:
        raise InvalidInput(f"{path} is of format {brief(version)}, which needs a newer heurcache")
    return ledger


def write_ledger(folder: Path, ledger: Mapping[str, Exported], owned_like: Path | None) -> None:
    """Replace the ledger whole, or remove it if it has no line.

    A new ledger gets the owner and mode of `owned_like`, or else of the folder.
    """
    files = {name: one._asdict() for name, one in ledger.items() if one.lines}
    if files:
        document = {"format": FORMAT, "files": files}
        text = json.dumps(document, indent=1) + "\n"
        write_atomically(folder / LEDGER, text, owned_like=owned_like or folder)
    else:
        (folder / LEDGER).unlink(missing_ok=True)


def _entry(pair: tuple[str, Mapping[str, object]]) -> tuple[str, Exported]:
    name, (before, lines) = pair[0], (pair[1][field] for field in Exported._fields)
    if not USER_DATABASE.fullmatch(name):
        raise ValueError(f"{brief(name)} is no user database's name")
    if not (isinstance(lines, list) and all(isinstance(line, str) for line in lines)):
        raise ValueError(f"the lines of {name} are not a list of text")
    return name, Exported(None if before is None else str(before), lines)
