"""What the processes of one job have done, in a temporary folder, and the line that sums it up.

Each event is appended at once, since a worker process may be killed or skip its exit handlers.
"""

import os
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

from heurcache._runtime.text import counted, printable
from heurcache.miopen.hook import Observer

_EVENTS = "events"
_WARNED = "warned"
_NOTE = "note"


class TallyWriter(Observer):
    """The observer of one process's hook. It never raises, even on a full disk."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def on_advice(self, key: str, action: str) -> None:
        self._append(f"{action} {key}")

    def on_note(self, text: str) -> None:
        self._append(f"{_NOTE} {text}")

    def on_warning(self, text: str) -> None:
        """Only the first process that has a fault reports it."""
        try:
            (self._folder / _WARNED).touch(exist_ok=False)
        except FileExistsError:
            return
        except OSError:
            pass
        tell(f"warning: {text}")

    def _append(self, line: str) -> None:
        with suppress(OSError), open(self._folder / _EVENTS, "ab", buffering=0) as stream:
            stream.write(f"{line}\n".encode())


def tell(text: str) -> None:
    """Write one line to standard error itself, whatever the program has made of `sys.stderr`."""
    if sys.__stderr__ is None:  # It was closed, so descriptor 2 may be one of the program's files.
        return
    line = printable(" ".join(text.splitlines()))
    with suppress(OSError):
        os.write(2, f"heurcache: {line}\n".encode(errors="backslashreplace"))


def summary(folder: Path, *, rehearse: bool) -> str:
    """Count each problem once, by what the first process that met it did."""
    actions: dict[str, str] = {}
    notes: dict[str, None] = {}
    with suppress(OSError):
        for line in (folder / _EVENTS).read_text("utf-8", "replace").splitlines():
            event, _, text = line.partition(" ")
            if event == _NOTE:
                notes[text] = None
            else:
                actions.setdefault(text, event)
    counts = Counter(actions.values())
    skipped, ran = counted(counts["guessed"], "Find"), f"{counts['find']:,}"
    if rehearse:
        parts = [f"rehearsal: {skipped} skipped, {ran} left to run"]
    else:
        parts = [f"{skipped} skipped, {ran} ran"]
    if counts["measured"]:
        parts.append(f"{counted(counts['measured'], 'problem')} had been measured before")
    if not actions and not notes:
        parts.append("no PyTorch convolution was seen")
    return "; ".join([*parts, *notes])
