"""Telling the guesses that heurcache exported to a MIOpen database from real measurements.

There are two ways to tell. A ledger in the databases' folder lists every exported line. And a
guessed time is spelt as MIOpen never spells a time, so that it can be recognised even in a find-db
that was copied without its ledger.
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
LEDGER_FORMAT = 1
MAX_LEDGER_CHARS = 2**28  # This is room for half a million problems.
# A running job has no time to replace the ledger, so it appends its lines here. Whoever next writes
# the ledger moves them into it. Each line is a database's name, a space and a record.
JOURNAL = "heurcache-guesses.journal"

# The file name of a user find-db or perf-db. The group names the device and the build of MIOpen.
USER_DATABASE = re.compile(r"(gfx\w+\.HIP\.[\w.+-]+)\.(?:ufdb|udb)\.txt", re.ASCII)

# MIOpen prints six significant digits and no trailing zeros, so these zeros mark a guess.
_GUESS_SUFFIX = "000000"
_GUESSED_TIME = re.compile(rf"[0-9]+\.[0-9]{{6}}{_GUESS_SUFFIX}")
_NS_PER_MS = 10**6

Item = tuple[str, str]  # A record's key, and one of its `solver:values` items.


class Exported(NamedTuple):
    """A database's entry in the ledger. The fields' names are keys in the ledger's file.

    Attributes:
        before: The database's SHA-256 before the first export, or `None` if it did not exist then.
        lines: The guessed lines that were written to it.
    """

    before: str | None
    lines: list[str]


def spell_guess(time_ns: int) -> str:
    """Spell a predicted time in a find-db's milliseconds, marked as a guess."""
    whole_ms, fraction_ns = divmod(time_ns, _NS_PER_MS)
    return f"{whole_ms}.{fraction_ns:06d}{_GUESS_SUFFIX}"


def is_guessed_time(text: str) -> bool:
    """Say whether a time is spelt as `spell_guess` spells it."""
    return text.endswith(_GUESS_SUFFIX) and _GUESSED_TIME.fullmatch(text) is not None


def has_guessed_time(item: str) -> bool:
    """Say whether a find-db's item, `solver:time,workspace,algorithm`, has a guessed time."""
    _, _, values = item.partition(":")
    time, _, _ = values.partition(",")
    return is_guessed_time(time.strip())


def items_of(lines: Iterable[str]) -> set[Item]:
    """Return the items on these lines of a database, each with its line's key."""
    found: set[Item] = set()
    for line in lines:
        key, _, items = line.partition("=")
        found.update((key.strip(), item.strip()) for item in items.split(";"))
    return found


def guesses_in(path: StrPath) -> set[Item]:
    """Return the items that were exported to this database, or to the one that it is a copy of."""
    lines: list[str] = []
    # If the path is a link, a ledger may lie beside the link or beside its target.
    for database in {Path(os.path.abspath(path)), Path(os.path.realpath(path))}:
        for name, exported in read_ledger(database.parent).items():
            # A file whose name shows no device could be a copy of any database in its folder.
            if database.name.startswith(name) or arch_of_database(database) is None:
                lines += exported.lines
    return items_of(lines)


def read_ledger(folder: Path) -> dict[str, Exported]:
    """Return what was exported to `folder`, by the database's name. Raises `InvalidInput`."""
    # The journal is read first. If a writer moves its lines meanwhile, the ledger then has them.
    journaled = _read_journal(folder / JOURNAL)
    ledger = _read_ledger_file(folder / LEDGER)
    for name, lines in journaled.items():
        before, listed = ledger.get(name, Exported(None, []))
        ledger[name] = Exported(before, list(dict.fromkeys([*listed, *lines])))
    return ledger


def journal_line(database_name: str, record: str) -> str:
    return f"{database_name} {record}"


def _read_if_present(path: Path) -> str | None:
    """Return a file's text, or `None` if there is none. A writer may remove it at any moment."""
    if not os.path.isfile(path):
        return None
    try:
        with open_text(path) as stream:
            return stream.read(MAX_LEDGER_CHARS)
    except InvalidInput as error:
        if isinstance(error.__cause__, FileNotFoundError):
            return None
        raise


def _read_journal(path: Path) -> dict[str, list[str]]:
    records: dict[str, list[str]] = {}
    for line in (_read_if_present(path) or "").splitlines():
        name, _, record = line.partition(" ")
        if USER_DATABASE.fullmatch(name):
            records.setdefault(name, []).append(record)
    return records


def _read_ledger_file(path: Path) -> dict[str, Exported]:
    text = _read_if_present(path)
    if text is None:
        return {}
    try:
        document = json.loads(text)
        version = document["format"]
        if version == LEDGER_FORMAT:
            return {name: _parse_entry(name, entry) for name, entry in document["files"].items()}
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise InvalidInput(
            f"{path} is damaged ({error}), so guesses cannot be told from measurements. "
            "Restore it, or delete it together with the perf-db (*.udb.txt) that it names."
        ) from error
    raise InvalidInput(f"{path} is of format {brief(version)}, which needs a newer heurcache")


def write_ledger(folder: Path, ledger: Mapping[str, Exported], owned_like: Path | None) -> None:
    """Replace the ledger atomically, or remove it if it would list no line.

    A new ledger gets the owner and mode of `owned_like`, or else those of the folder.
    """
    files = {name: exported._asdict() for name, exported in ledger.items() if exported.lines}
    if files:
        text = json.dumps({"format": LEDGER_FORMAT, "files": files}, indent=1) + "\n"
        write_atomically(folder / LEDGER, text, owned_like=owned_like or folder)
    else:
        (folder / LEDGER).unlink(missing_ok=True)
    (folder / JOURNAL).unlink(missing_ok=True)


def _parse_entry(name: str, entry: Mapping[str, object]) -> Exported:
    before, lines = entry["before"], entry["lines"]
    if not USER_DATABASE.fullmatch(name):
        raise ValueError(f"{brief(name)} is no user database's name")
    if not (isinstance(lines, list) and all(isinstance(line, str) for line in lines)):
        raise ValueError(f"the lines of {name} are not a list of text")
    return Exported(None if before is None else str(before), lines)
