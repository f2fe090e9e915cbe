"""The `heurcache quarantine` command, which lists and lifts kernels' quarantines."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from heurcache._runtime.text import brief
from heurcache.cli import _options
from heurcache.cli._output import complain, say, say_json, say_table
from heurcache.devices.names import parse_arch
from heurcache.dispatch.quarantine_file import Contents, Key, QuarantineEntry, QuarantineFile
from heurcache.errors import InvalidInput


def command(
    state_dir: Annotated[Path, typer.Option(metavar="DIR", help="The dispatcher's state_dir.")],
    action: Annotated[str, typer.Argument(metavar="[list|lift]", show_default=False)] = "list",
    kernels: Annotated[list[str] | None, typer.Argument(metavar="[KERNEL]...")] = None,
    arch: Annotated[str | None, typer.Option(metavar="A", help="Only on this arch.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Lift every kernel's.")] = False,
    calls: Annotated[bool, typer.Option("--calls", help="List the calls before each.")] = False,
    as_json: _options.JsonOption = False,
) -> None:
    """List the kernels that dispatchers have quarantined, or lift their quarantine.

    A lift also reaches processes that are running.

    \b
    Example:
      heurcache quarantine list --state-dir state --calls
      heurcache quarantine lift winograd_4x4 --state-dir state
    """
    if action not in ("list", "lift"):
        raise InvalidInput(f"the action is list or lift, not {brief(action)}")
    if action == "lift" and bool(kernels) == everything:
        raise InvalidInput("lift takes either the kernels' names or --all")
    file = QuarantineFile(state_dir)
    if not os.path.isdir(file.folder):
        raise InvalidInput(f"--state-dir: there is no folder {state_dir}")
    wanted_arch = None if arch is None else parse_arch(arch).name

    def is_wanted(entry: QuarantineEntry) -> bool:
        return wanted_arch in (None, entry.arch) and (not kernels or entry.kernel in kernels)

    contents = file.read()
    if contents.damage:
        complain(f"warning: {file.path} is damaged; its sound entries are kept")
    found = list(filter(is_wanted, contents.entries.values()))
    if action == "lift":
        missing = set(kernels or ()) - {entry.kernel for entry in found}
        if missing:
            names = ", ".join(f"{kernel} on {arch}" for arch, kernel in contents.entries)
            raise InvalidInput(
                f"{min(missing)} is not quarantined there. These are: {names or 'none'}."
            )

        def without_them(contents: Contents) -> dict[Key, QuarantineEntry]:
            # Another process may have changed the file since we read it without the lock.
            found[:] = filter(is_wanted, contents.entries.values())
            return {key: entry for key, entry in contents.entries.items() if not is_wanted(entry)}

        if found or contents.damage:
            file.change(without_them)
    _show(found, action, calls=calls, as_json=as_json)


def _show(entries: list[QuarantineEntry], action: str, *, calls: bool, as_json: bool) -> None:
    if as_json:
        for entry in entries:
            say_json(asdict(entry))
    elif not entries:
        say("No kernel is quarantined.")
    elif action == "lift":
        for entry in entries:
            say(f"lifted {entry.kernel} on {entry.arch}")
    else:
        rows = [
            (entry.arch, entry.kernel, entry.time, entry.problem, entry.reason) for entry in entries
        ]
        say_table(("arch", "kernel", "since", "problem", "reason"), rows)
        if calls:
            for entry in entries:
                say(f"\nBefore {entry.kernel} on {entry.arch}, oldest first:")
                for call in entry.last_calls:
                    say(f"  {call}")
