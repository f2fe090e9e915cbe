"""The quarantine on disk: `quarantine.jsonl`, a header line and then one line for each kernel.

Readers take no lock, since the file is replaced whole. Writers take `quarantine.lock`. A damaged
line costs only itself, and the next writer moves it to `quarantine.damaged`.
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
MAX_CHARACTERS = 2**25  # Thousands of entries.

Key = tuple[str, str]  # arch, kernel


@dataclass(frozen=True)
class QuarantineEntry:
    """Why a kernel is out. `last_calls` are the runs that began before it failed, oldest first."""

    arch: str
    kernel: str
    reason: str
    problem: str
    time: str
    last_calls: tuple[str, ...]


class Contents(NamedTuple):
    entries: dict[Key, QuarantineEntry]
    damage: list[str]  # The lines that are not entries. A lost header counts as an empty one.


class QuarantineFile:
    """Every method raises `InvalidInput`, naming the file, if it cannot be read or written."""

    def __init__(self, folder: StrPath) -> None:
        if not isinstance(folder, (str, os.PathLike)) or not os.fspath(folder):
            raise InvalidInput(f"state_dir must be a folder's path, not {brief(folder)}")
        self.folder = Path(os.path.abspath(os.path.expanduser(folder)))
        if os.path.exists(self.folder) and not os.path.isdir(self.folder):
            raise InvalidInput(f"{folder}: the quarantine is kept in a folder, and this is a file")
        self.path = self.folder / "quarantine.jsonl"
        self._last: tuple[str, Contents] | None = None

    def read(self) -> Contents:
        try:
            with open_text(self.path) as stream:
                text = stream.read(MAX_CHARACTERS + 1)
        except InvalidInput as error:
            if isinstance(error.__cause__, FileNotFoundError):
                return Contents({}, [])
            raise
        if len(text) > MAX_CHARACTERS:
            raise InvalidInput(f"{self.path}: it is over {MAX_CHARACTERS} characters; remove it")
        last = self._last
        if last is None or last[0] != text:
            self._last = last = (text, self._parse(text))
        return last[1]

    def change(
        self, edit: Callable[[Contents], dict[Key, QuarantineEntry]]
    ) -> dict[Key, QuarantineEntry]:
        """Store and return what `edit` makes of the contents, with other writers kept out."""
        lock_path = self.folder / "quarantine.lock"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with FileLock(lock_path, timeout=LOCK_TIMEOUT_S):
                contents = self.read()
                entries = edit(contents)
                if any(contents.damage):
                    with open(self.folder / "quarantine.damaged", "a", encoding="utf-8") as aside:
                        aside.writelines(f"{line}\n" for line in contents.damage if line)
                lines = [{"format": FORMAT}, *map(asdict, entries.values())]
                write_atomically(self.path, "".join(f"{json.dumps(one)}\n" for one in lines))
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
                    entry = _entry(fields)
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
        return Contents(entries, damage if has_header else damage or [""])


def _entry(fields: Any) -> QuarantineEntry:
    texts = [fields[name] for name in ("arch", "kernel", "reason", "problem", "time")]
    calls = fields["last_calls"]
    if not (isinstance(calls, list) and all(isinstance(one, str) for one in texts + calls)):
        raise TypeError
    arch, kernel, reason, problem, time = texts
    return QuarantineEntry(arch, kernel, reason, problem, time, tuple(calls))
