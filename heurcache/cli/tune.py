"""`heurcache tune`."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from heurcache._runtime.files import check_replaceable
from heurcache._runtime.text import brief
from heurcache.cache.view import CacheView
from heurcache.cli import _workloads
from heurcache.cli._options import ForceOption, JsonOption, ModelsOption, open_cache
from heurcache.cli._output import (
    CHECK_FAILED,
    INTERRUPTED,
    complain,
    say_json,
    say_table,
    showing_progress,
)
from heurcache.devices.names import parse_arch
from heurcache.errors import InvalidInput, InvalidProblem
from heurcache.families.conv import CONV
from heurcache.families.conv.problem import ConvProblem
from heurcache.formats.timings import Result
from heurcache.tuning import selection, tuner
from heurcache.workload import Sizes

_MAX_FAILURES_SHOWN = 10
_MAX_TIMEOUT_S = 10**6


def command(
    workload: Annotated[
        list[str],
        typer.Argument(
            metavar="WORKLOAD...",
            help="Logs, lists, ONNX files or profiler traces (- is stdin), or a quoted problem.",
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
    size: _workloads.SizeOption = None,
    models: ModelsOption = None,
    as_json: JsonOption = False,
    force: ForceOption = False,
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
    if not 0 < timeout <= _MAX_TIMEOUT_S:
        raise InvalidInput(f"--timeout must be above 0 and at most {_MAX_TIMEOUT_S} seconds")
    if not max_gib > 0:
        raise InvalidInput("--max-gib must be above 0")
    other_files = {os.path.realpath(path) for path in (str(output), *workload)}
    if winners and os.path.realpath(winners) in other_files:
        raise InvalidInput(f"--winners would overwrite {winners}; name another file")
    if winners and not force:
        check_replaceable(winners, "a file of winners", selection.is_file_of_winners)
    cache = open_cache(models)
    if top is not None:
        cache.get_model(str(device))  # If there is no model, say so before any work is done.

    sizes = _workloads.parse_sizes(size, workload)
    problems = [problem for argument in workload for problem in _read(argument, sizes)]
    to_time, notes = selection.kernels_to_time(
        problems,
        kernels,
        CacheView(cache, str(device)),
        only=[name.strip() for listed in only or () for name in listed.split(",")],
        max_batch=max_batch,
        max_bytes=max_gib * 2**30,
    )
    for note, count in notes.items():
        complain(f"note: {count} of {len(set(problems))} problems: {note}")
    if not to_time:
        raise InvalidInput("no problem is left to time")
    if top is not None:
        to_time = selection.top_kernels(to_time, cache, str(device), top)

    options = tuner.TuneOptions(str(device), kernels, repeats, timeout, retry, scheduler)
    try:
        with showing_progress(f"timing {len(to_time)} problems") as progress:
            tuned = tuner.tune(to_time, output, options, progress)
    except KeyboardInterrupt:
        complain(f"stopped; {output} holds the results so far, and the same command resumes")
        raise typer.Exit(INTERRUPTED) from None

    complain(f"{output}: added {tuned.added} results")
    _warn_of_failures(tuned.results)
    if as_json:
        _say_json(tuned.results)
    else:
        _say_table(tuned.results)
    fastest = selection.winners_of(tuned.results)
    if winners is not None:
        selection.write_winners(winners, fastest)
    if tuned.lost:
        complain(f"{tuned.lost} results were lost with their workers; the same command resumes")
    if unserved := len(to_time) - len({result.problem for result in fastest}):
        complain(f"{unserved} of {len(to_time)} problems have no kernel that works")
    if unserved or tuned.lost:
        raise typer.Exit(CHECK_FAILED)


def _read(argument: str, sizes: Sizes) -> Sequence[ConvProblem]:
    """Return the problems in the file that the argument names, or else those that it spells out."""
    if argument == "-" or os.path.lexists(argument):
        return _workloads.read_problems(argument, CONV, sizes)
    try:
        return ConvProblem.parse_all(argument)
    except InvalidProblem as error:
        raise InvalidInput(f"{brief(argument)}: no such file, and no problem: {error}") from error


def _warn_of_failures(by_problem: Sequence[Sequence[Result]]) -> None:
    failures = [
        result for results in by_problem for result in results if result.time_ms == math.inf
    ]
    for result in failures[:_MAX_FAILURES_SHOWN]:
        complain(f"warning: {result.kernel} on {result.problem}: {result.status}: {result.note}")
    if len(failures) > _MAX_FAILURES_SHOWN:
        complain(f"warning: the table holds {len(failures) - _MAX_FAILURES_SHOWN} more failures")


def _say_json(by_problem: Sequence[Sequence[Result]]) -> None:
    for results in by_problem:
        fastest = results[0]
        times = {result.kernel: result.time_ms for result in results if result.time_ms < math.inf}
        failed = {result.kernel: result.status for result in results if result.kernel not in times}
        say_json(
            {
                "problem": fastest.problem.key,
                "arch": fastest.device.arch,
                "device": fastest.device.name,
                "winner": fastest.kernel if times else None,
                "times_ms": times,
                "failed": failed,
            }
        )


def _say_table(by_problem: Sequence[Sequence[Result]]) -> None:
    header = ["Problem", "Winner", "ms", "Timed"]
    has_several_devices = len({results[0].device for results in by_problem}) > 1
    if has_several_devices:
        header.append("Device")
    rows = []
    for results in by_problem:
        fastest = results[0]
        if fastest.time_ms < math.inf:
            row = [fastest.problem.key, fastest.kernel, f"{fastest.time_ms:.3f}", len(results)]
        else:
            row = [fastest.problem.key, "-", "-", len(results)]
        rows.append([*row, fastest.device] if has_several_devices else row)
    say_table(header, rows, right=["ms", "Timed"])
