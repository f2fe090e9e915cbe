"""The quarantine on disk: `quarantine.jsonl`, with a header line and one line for each kernel.

Readers take no lock, because the file is replaced atomically. Writers lock `quarantine.lock`. A
damaged line does not affect the other lines, and the next writer moves it to `quarantine.damaged`.
"""

import json
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from heurcache._runtime.files import StrPath, open_text, write_atomically
from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput

FORMAT = 1
LOCK_TIMEOUT_S = 5.0
MAX_CHARACTERS = 2**25  # This is enough for thousands of entries.

Key = tuple[str, str]  # The arch and the kernel's name.


@dataclass(frozen=True)
class QuarantineEntry:
    """Why a kernel is quarantined.

    `last_calls` describes the runs that began just before the one that failed, oldest first.
    """

    arch: str
    kernel: str
    reason: str
    problem: str
    time: str
    last_calls: tuple[str, ...]


class Contents(NamedTuple):
    """What a quarantine file holds.

    `damage` lists the lines that could not be parsed. If the only damage is a missing header, it
    holds one empty string.
    """

    entries: dict[Key, QuarantineEntry]
    damage: list[str]


class QuarantineFile:
    """The quarantine file in one folder.

    Every method raises `InvalidInput`, naming the file, if it cannot be read or written.
    `_last_read` saves parsing an unchanged file again. It is replaced whole, so it needs no lock.
    """

    def __init__(self, folder: StrPath) -> None:
        if not isinstance(folder, (str, os.PathLike)) or not os.fspath(folder):
            raise InvalidInput(f"state_dir must be a folder's path, not {brief(folder)}")
        self.folder = Path(os.path.abspath(os.path.expanduser(folder)))
        if os.path.exists(self.folder) and not os.path.isdir(self.folder):
            raise InvalidInput(f"{folder}: the quarantine is kept in a folder, and this is a file")
        self.path = self.folder / "quarantine.jsonl"
        self._last_read: tuple[str | None, Contents] = (None, Contents({}, []))

    def read(self) -> Contents:
        """Return the file's contents. A missing file counts as an empty one."""
        try:
            with open_text(self.path) as stream:
                text = stream.read(MAX_CHARACTERS + 1)
        except InvalidInput as error:
            if isinstance(error.__cause__, FileNotFoundError):
                return Contents({}, [])
            raise
        if len(text) > MAX_CHARACTERS:
            raise InvalidInput(f"{self.path}: it is over {MAX_CHARACTERS} characters; remove it")
        last_text, contents = self._last_read
        if text != last_text:
            contents = self._parse(text)
            self._last_read = (text, contents)
        return contents

    def change(
        self, edit: Callable[[Contents], dict[Key, QuarantineEntry]]
    ) -> dict[Key, QuarantineEntry]:
        """Replace the entries with `edit(contents)` while holding the lock, and return them."""
        lock_path = self.folder / "quarantine.lock"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with FileLock(lock_path, timeout=LOCK_TIMEOUT_S):
                contents = self.read()
                entries = edit(contents)
                if any(contents.damage):
                    with open(
                        self.folder / "quarantine.damaged", "a", encoding="utf-8"
                    ) as damage_file:
                        damage_file.writelines(f"{line}\n" for line in contents.damage if line)
                lines = [{"format": FORMAT}, *map(asdict, entries.values())]
                write_atomically(self.path, "".join(f"{json.dumps(line)}\n" for line in lines))
                return entries
        except Timeout:
            raise InvalidInput(
                f"{lock_path}: another process has held it for {LOCK_TIMEOUT_S:g} s"
            ) from None
        except OSError as error:
            raise InvalidInput(
                f"{self.path}: cannot write it: {error.strerror or error}"
            ) from error

    def _parse(self, text: str) -> Contents:
        entries, damage, has_header = {}, [], False
        for line in filter(str.strip, text.split("\n")):
            try:
                fields = json.loads(line)
                if "format" not in fields:
                    entry = _parse_entry(fields)
                    entries[entry.arch, entry.kernel] = entry
                    continue
                newer = fields["format"] > FORMAT
            except (ValueError, TypeError, KeyError, RecursionError):
                damage.append(line)
                continue
            if newer:
                raise InvalidInput(
                    f"{self.path}: it has format {brief(fields['format'])}, and this release reads "
                    f"up to {FORMAT}. Upgrade heurcache, or use another folder."
                )
            has_header = True
        if not has_header and not damage:
            damage = [""]
        return Contents(entries, damage)


def _parse_entry(fields: Any) -> QuarantineEntry:
    texts = [fields[name] for name in ("arch", "kernel", "reason", "problem", "time")]
    calls = fields["last_calls"]
    if not (isinstance(calls, list) and all(isinstance(text, str) for text in texts + calls)):
        raise TypeError
    arch, kernel, reason, problem, time = texts
    return QuarantineEntry(arch, kernel, reason, problem, time, tuple(calls))
