"""`heurcache tune`"""

import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from heurcache._runtime.files import write_atomically
from heurcache._runtime.text import brief
from heurcache.cli._options import JsonOption, ModelsOption, open_cache
from heurcache.cli._output import CHECK_FAILED, complain, say_json, say_table, showing_progress
from heurcache.devices.names import parse_arch
from heurcache.errors import InvalidInput, InvalidProblem
from heurcache.families.conv.problem import ConvProblem, read_log
from heurcache.formats.timings import Result
from heurcache.tuning import tuner

_MOST_FAILURES_SHOWN = 10
_MOST_TIMEOUT_S = 10**6


def command(
    workload: Annotated[
        list[str],
        typer.Argument(
            metavar="WORKLOAD...", help="Logs or lists (- is standard input), or a quoted problem."
        ),
    ],
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="FILE", help="The table to add results to.")
    ],
    top: Annotated[
        int | None, typer.Option(metavar="K", min=1, help="Time only the model's first K kernels.")
    ] = None,
    winners: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write each problem's fastest kernel here, as JSON."),
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="NAMES", help="Time only these kernels, as in a,b.")
    ] = None,
    kernels: Annotated[
        str | None,
        typer.Option(metavar="MODULE:NAME", help="Your list of Kernels. Default: the built-in."),
    ] = None,
    arch: Annotated[str, typer.Option(metavar="A", help="What your kernels run on.")] = "cpu",
    max_batch: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Time larger batches at this size.")
    ] = None,
    max_gib: Annotated[
        float, typer.Option(metavar="X", help="Pass over problems whose arrays are larger.")
    ] = 2.0,
    repeats: Annotated[
        int, typer.Option(metavar="N", min=1, help="Timed runs, of which the fastest counts.")
    ] = 5,
    timeout: Annotated[
        float, typer.Option(metavar="S", help="Seconds for one kernel on one problem.")
    ] = 300.0,
    retry: Annotated[bool, typer.Option("--retry", help="Time again what failed before.")] = False,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Spread the work over this Dask cluster.")
    ] = None,
    models: ModelsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Time kernels on a workload, check their outputs, and show each problem's winner.

    Results are appended as they come, and the same command resumes a run that was stopped. The
    exit status is 1 if a problem is left without a kernel that works.

    \b
    Example:
      heurcache tune miopen.log --max-batch 16 -o timings.jsonl
      heurcache train timings.jsonl --arch cpu -o my-models
    """
    device = parse_arch(arch)
    if device.name != "cpu" and kernels is None:
        raise InvalidInput(f"the built-in kernels run on cpu; give {device}'s with --kernels")
    if not 0 < timeout <= _MOST_TIMEOUT_S:
        raise InvalidInput(f"--timeout must be above 0 and at most {_MOST_TIMEOUT_S} seconds")
    if not max_gib > 0:
        raise InvalidInput("--max-gib must be above 0")
    taken = {os.path.realpath(path) for path in (str(output), *workload)}
    if winners and os.path.realpath(winners) in taken:
        raise InvalidInput(f"--winners would overwrite {winners}; name another file")
    cache = open_cache(models)
    if top is not None:
        cache.get_model(str(device))

    found = [problem for word in workload for problem in _read(word)]
    problems, notes = tuner.runnable(found, max_batch=max_batch, max_bytes=max_gib * 2**30)
    names = [name.strip() for listed in only or () for name in listed.split(",")]
    wanted = tuner.applicable_kernels(problems, kernels, names)
    notes["passed over, as no kernel applies"] = len(problems) - len(wanted)
    for note, count in (+notes).items():
        complain(f"note: {count} of {len(set(found))} problems: {note}")
    if not wanted:
        raise InvalidInput("no problem is left to time")
    if top is not None:
        wanted = {
            problem: cache.rank(str(device), problem, candidates=serving).names[:top]
            for problem, serving in wanted.items()
        }

    options = tuner.TuneOptions(str(device), kernels, repeats, timeout, retry, scheduler)
    try:
        with showing_progress(f"timing {len(wanted)} problems") as progress:
            tuned = tuner.tune(wanted, output, options, progress)
    except KeyboardInterrupt:
        complain(f"stopped; {output} holds the results so far, and the same command resumes")
        raise typer.Exit(130) from None
    complain(f"{output}: added {tuned.added} results")
    best = [results[0] for results in tuned.results if results[0].time_ms < math.inf]
    _show(tuned.results, as_json)
    if winners is not None:
        if len({result.device for result in best}) > 1:
            raise InvalidInput("--winners holds one device's, and this cluster has unlike devices")
        document = {result.problem.key: result.kernel for result in best}
        write_atomically(winners, json.dumps(document, indent=1) + "\n")
    if tuned.lost:
        complain(f"{tuned.lost} results were lost with their workers; the same command resumes")
    if unserved := len(wanted) - len({result.problem for result in best}):
        complain(f"{unserved} of {len(wanted)} problems have no kernel that works")
    if unserved or tuned.lost:
        raise typer.Exit(CHECK_FAILED)


def _read(word: str) -> list[ConvProblem]:
    if word != "-" and not os.path.lexists(word):
        try:
            return ConvProblem.parse_all(word)
        except InvalidProblem as error:
            raise InvalidInput(f"{brief(word)}: no such file, and no problem: {error}") from error
    log = read_log(word)
    for note in log.notes:
        complain(f"note: {note}")
    return log.problems


def _show(lists: Sequence[Sequence[Result]], as_json: bool) -> None:
    failures = [result for results in lists for result in results if result.time_ms == math.inf]
    for result in failures[:_MOST_FAILURES_SHOWN]:
        complain(f"warning: {result.kernel} on {result.problem}: {result.status}: {result.note}")
    if len(failures) > _MOST_FAILURES_SHOWN:
        complain(f"warning: the table holds {len(failures) - _MOST_FAILURES_SHOWN} more failures")
    rows = []
    for results in lists:
        first = results[0]
        times = {one.kernel: one.time_ms for one in results if one.time_ms < math.inf}
        winner = first.kernel if times else None
        if as_json:
            failed = {one.kernel: one.status for one in results if one.kernel not in times}
            where = {"arch": first.device.arch, "device": first.device.name}
            say_json(
                {"problem": first.problem.key, **where, "winner": winner}
                | {"times_ms": times, "failed": failed}
            )
        shown = f"{first.time_ms:.3f}" if times else "-"
        rows.append([first.problem.key, winner or "-", shown, len(results), first.device])
    if not as_json:
        header = ["Problem", "Winner", "ms", "Timed", "Device"]
        width = len(header) - (len({row[-1] for row in rows}) < 2)
        say_table(header[:width], [row[:width] for row in rows], right=["ms", "Timed"])
