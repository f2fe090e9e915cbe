"""`heurcache export miopen`."""

from pathlib import Path
from typing import Annotated

import typer

from heurcache._runtime.text import counted
from heurcache.cli import _miopen, _options, _workloads
from heurcache.cli._output import CHECK_FAILED, complain, say, say_json
from heurcache.errors import InvalidInput
from heurcache.miopen import export as exporting
from heurcache.miopen import undo as undoing
from heurcache.miopen.adaptation import adapted_folders
from heurcache.miopen.advisor import Advisor
from heurcache.miopen.folders import installed_system_folders
from heurcache.miopen.installation import Installation, user_folder_and_name
from heurcache.miopen.records import Policy


def command(
    files: _workloads.FilesArgument = None,
    arch: _miopen.ArchOption = None,
    db: _miopen.DbOption = None,
    name: _miopen.NameOption = None,
    system_db: _miopen.SystemDbOption = None,
    check: Annotated[
        bool,
        typer.Option("--check", help="Write nothing, and exit with 1 if any problem runs Find."),
    ] = False,
    max_workspace: _options.MaxWorkspaceOption = None,
    out_of_domain: Annotated[
        bool,
        typer.Option(
            "--out-of-domain",
            help="Also write picks that are not in domain, or that an unknown solver might beat.",
        ),
    ] = False,
    no_immediate: Annotated[
        bool,
        typer.Option(
            "--no-immediate",
            help="You do not use MIOpen's immediate mode, so an unknown workspace may be 0.",
        ),
    ] = False,
    undo: Annotated[
        bool,
        typer.Option("--undo", help="Remove all guesses from the named database, or from DIR."),
    ] = False,
    size: _workloads.SizeOption = None,
    as_json: _options.JsonOption = False,
    borrow: _options.BorrowOption = None,
    models: _options.ModelsOption = None,
    errata: _options.ErrataOption = None,
) -> None:
    """Write picks into MIOpen's user databases, so that it skips Find.

    \b
    Examples:
      heurcache export miopen net.txt
      heurcache export miopen net.txt --check
      heurcache export miopen --undo
    """
    if undo and check:
        raise InvalidInput("--check writes nothing, so it cannot go with --undo")
    if undo:
        folder, named = user_folder_and_name(db, name)
        _say_undone(undoing.undo(db, arch, name), folder / (named or ""), as_json)
        return
    _workloads.require_files(files)
    policy = Policy(
        out_of_domain=out_of_domain,
        no_immediate=no_immediate,
        max_workspace=_options.size_in_bytes(max_workspace),
        borrow=borrow,
    )
    installation = Installation.find(db, system_db or (), arch, name)
    cache = _options.open_cache([*(models or ()), *adapted_folders(installation)], errata)
    advisor = Advisor(installation, policy=policy, cache=cache)
    warnings = [] if advisor.measurements.has_system_find_db else [_no_system_db(system_db)]
    for warning in warnings:
        complain(f"warning: {warning}")
    problems = _workloads.read_workloads(files, size).counts
    result = (exporting.check if check else exporting.export)(problems, advisor)
    for note in result.notes:
        complain(f"note: {note}")
    if as_json:
        _say_json(result, advisor.installation, warnings, check)
    else:
        (_say_checked if check else _say_written)(result, advisor.installation)
        _say_sources_and_finds(result, advisor.installation)
    if check and result.finds:
        raise typer.Exit(CHECK_FAILED)


def _no_system_db(given: list[Path] | None) -> str:
    places = ", ".join(map(str, given or installed_system_folders()))
    return (
        "no system find-db was found. If your MIOpen has one, a guess may hide one of its "
        f"measurements: give its folder with --system-db. Looked in {places}."
    )


def _say_written(result: exporting.Export, installation: Installation) -> None:
    guessed = result.having("guessed")
    configured = sum(entry.configuration is not None for entry in guessed)
    details = [f"{configured:,} with a configuration in the perf-db"]
    if len(guessed) > result.new:
        details.append(f"{len(guessed) - result.new:,} there already")
    if result.withdrawn:
        details.append(f"withdrew {result.withdrawn:,} earlier guesses")
    say(f"wrote {len(guessed)} of {len(result.advice)} problems to {installation.find_db}")
    say("; ".join(details))


def _say_checked(result: exporting.Export, installation: Installation) -> None:
    finds = sum(map(len, result.finds.values()))
    say(f"{finds} of {len(result.advice)} problems would run Find with {installation.find_db}")
    say(f"an export would write {result.new:,} new records and withdraw {result.withdrawn:,}")


def _say_sources_and_finds(result: exporting.Export, installation: Installation) -> None:
    if measured := result.having("measured"):
        say(f"MIOpen has measured {counted(len(measured), 'problem')} already")
    for path in installation.system_databases:
        say(f"checked against {path}")
    if result.finds:
        say()
        say("Left to Find (--json lists every problem):")
    for reason, problems in result.finds.items():
        say(f"{len(problems):>7,}  {reason}")
        say(f"{'':9}{'such as ' if len(problems) > 1 else ''}{problems[0]}")


def _say_json(
    result: exporting.Export, installation: Installation, warnings: list[str], check: bool
) -> None:
    guessed = result.having("guessed")
    say_json(
        {
            "path": str(installation.find_db),
            "check": check,
            "written": [entry.problem.key for entry in guessed],
            "new": result.new,
            "withdrawn": result.withdrawn,
            "configured": sum(entry.configuration is not None for entry in guessed),
            "left": {entry.problem.key: entry.reason for entry in result.advice if not entry.guess},
            "find": {
                reason: [problem.key for problem in problems]
                for reason, problems in result.finds.items()
            },
            "system": list(map(str, installation.system_databases)),
            "notes": warnings + result.notes,
        }
    )


def _say_undone(undone: list[undoing.Undone], place: Path, as_json: bool) -> None:
    if not undone:
        absent = "" if place.exists() else ", which does not exist"
        complain(f"note: no exported line to remove in {place}{absent}")
    for path, removed, changed, unsure in undone:
        if unsure:
            complain(
                f"note: kept {counted(unsure, 'configuration')} in {path}: without the ledger, a "
                "guessed one cannot be told from one that MIOpen tuned"
            )
        if as_json:
            say_json({"path": str(path), "removed": removed, "changed": changed, "unsure": unsure})
        else:
            kept = f"; MIOpen has replaced {changed} more, which stay" if changed else ""
            say(f"removed {counted(removed, 'line')} from {path}{kept}")
