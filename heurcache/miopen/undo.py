"""Taking every guess out of MIOpen's user databases again."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from heurcache._runtime.files import StrPath
from heurcache.devices.names import arch_of_database, parse_arch
from heurcache.errors import InvalidInput, InvalidProblem
from heurcache.families.conv.keys import format_perf_key, parse_find_key
from heurcache.formats.miopen.guesses import USER_DATABASE, Item, items_of
from heurcache.miopen.folders import names_in
from heurcache.miopen.installation import is_device, user_folder_and_name
from heurcache.miopen.user_db import UserDatabase, UserFolder, locked_folder


class Undone(NamedTuple):
    """What became of one database.

    `removed` counts the records from which a guess was taken, and `changed` the exported records
    that MIOpen had replaced with its own. `unsure` counts the configurations that stay because no
    ledger says whether they were guessed or tuned.
    """

    path: Path
    removed: int
    changed: int
    unsure: int


def undo(db: StrPath | None, arch: str | None = None, name: str | None = None) -> list[Undone]:
    """Remove the guesses from the database that `db` or `name` names, or else from the folder's.

    A find-db and the perf-db of the same name count as one database. Raises `InvalidInput`.
    """
    path, name = user_folder_and_name(db, name)
    device = None if arch is None else parse_arch(arch)
    folder = UserFolder(path)
    if name is None:
        suffixes = (".ufdb.txt", ".udb.txt")
        present = [found for found in (*names_in(path), *folder.ledger) if found.endswith(suffixes)]
        names = [found for found in present if is_device(arch_of_database(found), device)]
    elif not (USER_DATABASE.fullmatch(name) or (path / name).is_file()):
        raise InvalidInput(f"{path / name}: no such database")
    elif (named_device := arch_of_database(name)) and not is_device(named_device, device):
        raise InvalidInput(f"{path / name} is for {named_device}, not {device}")
    else:
        names = [name]
    undone = []
    for pair in dict.fromkeys(map(_find_db_and_perf_db, names)):
        # Without a lock, this first look leaves no trace in a folder that has nothing to undo.
        if any(file in folder.ledger or folder.database(file).guessed for file in pair):
            with locked_folder(path, pair) as locked:
                undone += _undo_pair(locked, *pair)
    return undone


def _find_db_and_perf_db(name: str) -> tuple[str, ...]:
    """A copy under a name that is not MIOpen's stands alone."""
    match = USER_DATABASE.fullmatch(name)
    return (f"{match[1]}.ufdb.txt", f"{match[1]}.udb.txt") if match else (name,)


def _undo_pair(folder: UserFolder, find_name: str, perf_name: str | None = None) -> list[Undone]:
    find_db = folder.database(find_name)
    databases, unsure = [find_db], {}
    if perf_name is not None:
        perf_db, unsure[perf_name] = _perf_db_beside(find_db, folder, perf_name)
        databases.insert(0, perf_db)  # First, since the find-db's marks help to tell its guesses.
    undone = []
    for database in reversed(databases):
        name = database.path.name
        listed = folder.listed_items(name)
        changed = {key for key, _ in listed} - database.guessed.keys()
        changed_count = 0 if database.content is None else len(changed)
        counts = (len(database.guessed), changed_count, unsure.get(name, 0))
        if any(counts):
            undone.append(Undone(database.path, *counts))
    no_guesses = {database: dict.fromkeys(database.guessed) for database in databases}
    folder.write(no_guesses, for_running_job=False)
    return undone


def _perf_db_beside(
    find_db: UserDatabase, folder: UserFolder, name: str
) -> tuple[UserDatabase, int]:
    """Return the perf-db, and how many of its configurations may be guesses but must stay.

    A configuration bears no mark. In a copied or renamed database it is known for a guess only if
    the find-db still has a guess for its problem, and the ledger lists it under the former name.
    """

    def listed_under(names: Iterable[str]) -> set[Item]:
        entries = filter(None, map(folder.ledger.get, names))
        return items_of(line for entry in entries for line in entry.lines)

    own_keys = {key for key, _ in listed_under([find_db.path.name])}
    picks = _guessed_picks({k: items for k, items in find_db.guessed.items() if k not in own_keys})

    def is_for_a_pick(key: str, item: str) -> bool:
        return (key, item.partition(":")[0]) in picks

    inherited = {item for item in listed_under(folder.ledger) if is_for_a_pick(*item)}
    perf_db = UserDatabase(folder.path / name, listed_under([name]) | inherited)
    staying = [(key, item) for key, items in perf_db.measured.items() for item in items]
    return perf_db, sum(is_for_a_pick(*item) for item in staying)


def _guessed_picks(guessed: Mapping[str, list[str]]) -> set[Item]:
    """Return the perf-db key and the first solver of each guessed record."""
    picks = set()
    for key, items in guessed.items():
        with suppress(InvalidProblem):
            picks.add((format_perf_key(parse_find_key(key)), items[0].partition(":")[0]))
    return picks
