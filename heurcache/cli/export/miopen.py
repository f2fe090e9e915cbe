"""`heurcache export miopen`."""

from pathlib import Path
from typing import Annotated

import typer

from heurcache._runtime.text import counted
from heurcache.cli import _options, _workloads
from heurcache.cli._output import complain, say, say_json, say_table
from heurcache.devices.names import parse_arch
from heurcache.export import miopen
from heurcache.export.miopen_folders import user_folder
from heurcache.formats.miopen.guesses import USER_DATABASE


def command(
    files: _workloads.FilesArgument = None,
    arch: Annotated[
        str | None,
        typer.Option(metavar="A", help="Such as MI300X. Default: as the databases' name says."),
    ] = None,
    db: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="MIOpen's user databases. Default: $MIOPEN_USER_DB_PATH, or ~/.config/miopen.",
        ),
    ] = None,
    name: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="The find-db's name. Default: as MIOpen wrote it in DIR."
        ),
    ] = None,
    system_db: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="DIR", help="MIOpen's system databases. Default: those that are installed."
        ),
    ] = None,
    out_of_domain: Annotated[
        bool, typer.Option("--out-of-domain", help="Also write picks that are not in domain.")
    ] = False,
    no_immediate: Annotated[
        bool,
        typer.Option(
            "--no-immediate",
            help="You do not use MIOpen's immediate mode, so an unknown workspace may be 0.",
        ),
    ] = False,
    undo: Annotated[
        bool, typer.Option("--undo", help="Remove all lines exported to DIR, of any workload.")
    ] = False,
    size: _workloads.SizeOption = None,
    as_json: _options.JsonOption = False,
    borrow: _options.BorrowOption = None,
    models: _options.ModelsOption = None,
    errata: _options.ErrataOption = None,
) -> None:
    """Write picks into MIOpen's user databases, so that it skips Find. Run it while no job does.

    \b
    Examples:
      heurcache export miopen net.txt --arch MI300X --db ~/.config/miopen
      heurcache export miopen --db ~/.config/miopen --undo
    """
    folder = (db or user_folder()).expanduser()
    if USER_DATABASE.fullmatch(folder.name):
        folder, name = folder.parent, name or folder.name
    device = None if arch is None else parse_arch(arch)
    if undo:
        _say_undone(miopen.undo(folder, device), folder, as_json)
        return
    workload = _workloads.read_workloads(files, size)
    options = miopen.Options(name, system_db or (), out_of_domain, no_immediate, borrow)
    cache = _options.open_cache(models, errata)
    done = miopen.export(workload.counts, folder, device, cache, options)
    for note in done.notes:
        complain(f"note: {note}")
    (_say_json if as_json else _say_text)(done)


def _say_text(done: miopen.Export) -> None:
    count = len(done.written)
    details = [f"{done.configured} with a configuration in the perf-db"]
    details += [f"{count - done.new} there already"] * (count > done.new)
    details += [f"withdrew {done.withdrawn} earlier guesses"] * bool(done.withdrawn)
    say(f"wrote {count} of {count + len(done.left)} problems to {done.path}")
    say("; ".join(details))
    for path in done.system:
        say(f"checked against {path}")
    if done.left:
        say()
        say_table(("left to MIOpen", "because"), sorted(done.left.items(), key=lambda one: one[1]))
        say()
    say('To check: with MIOPEN_LOG_LEVEL=5, MIOpen logs "Find-db regenerating." for each Find.')


def _say_json(done: miopen.Export) -> None:
    say_json(
        done._asdict()
        | {
            "path": str(done.path),
            "written": [problem.key for problem in done.written],
            "left": {problem.key: reason for problem, reason in done.left.items()},
            "system": list(map(str, done.system)),
        }
    )


def _say_undone(undone: dict[Path, tuple[int, int]], folder: Path, as_json: bool) -> None:
    if not undone:
        complain(f"note: no exported line to remove in {folder}")
    for path, (removed, changed) in undone.items():
        if as_json:
            say_json({"path": str(path), "removed": removed, "changed": changed})
        else:
            kept = f"; MIOpen has replaced {changed} more, which stay" if changed else ""
            say(f"removed {counted(removed, 'line')} from {path}{kept}")
