"""The `heurcache stress` command, which runs the stress scenarios and prints their report."""

import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

from heurcache._runtime.text import brief
from heurcache.cli._options import ModelsOption, open_cache
from heurcache.cli._output import CHECK_FAILED, complain, say, say_json, say_table
from heurcache.errors import InvalidInput
from heurcache.stress.report import DEFAULT_ROUNDS, SCENARIOS, Report, StressOptions, Tally
from heurcache.stress.runner import Progress, run
from heurcache.stress.targets import choose, with_second_model

MAX_THREADS = 4096
MAX_CALLS_PER_ROUND = 10**7
MAX_ROUNDS = 10**9
MIN_SECONDS = 0.001
MAX_SECONDS = 30 * 24 * 3600
_LOG_EVERY_S = 10


def command(
    archs: Annotated[
        list[str] | None,
        typer.Option("--arch", metavar="A", help="Test this arch's models. May be repeated."),
    ] = None,
    solver: Annotated[
        str | None, typer.Option("--solver", metavar="S", help="Test only this solver's models.")
    ] = None,
    models: ModelsOption = None,
    scenarios: Annotated[
        list[str] | None,
        typer.Option(
            "--scenario",
            metavar="NAME",
            help=f"Only this: {', '.join(SCENARIOS)}. May be repeated.",
        ),
    ] = None,
    threads: Annotated[int, typer.Option(metavar="N", help="Threads in a round.")] = 32,
    iterations: Annotated[int, typer.Option(metavar="N", help="Calls a thread in a round.")] = 8,
    rounds: Annotated[
        int | None,
        typer.Option(
            metavar="N", help=f"Rounds a scenario. Default: {DEFAULT_ROUNDS}, or all of --duration."
        ),
    ] = None,
    duration: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Time to share among the scenarios.")
    ] = None,
    deadline: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="When a round counts as hung. Default: 30 or more."),
    ] = None,
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="Repeat a run's choices. Default: a new one.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Try to break the cache with threads, swaps, damaged files, forks and exits.

    It works on copies of the models: by default, those of ConvHipImplicitGemmGroupFwdXdlops for
    gfx942 and gfx950. The scenario "advisor" instead tries to break a temporary MIOpen user folder
    that several processes share. A finding gives exit status 1.

    \b
    Example:
      heurcache stress --models my-models --arch gfx942 --threads 64 --duration 60
    """
    _check_range("--threads", threads, 1, MAX_THREADS)
    _check_range("--iterations", iterations, 1, MAX_CALLS_PER_ROUND // threads)
    _check_range("--rounds", rounds, 1, MAX_ROUNDS)
    _check_range("--duration", duration, MIN_SECONDS, MAX_SECONDS)
    _check_range("--deadline", deadline, MIN_SECONDS, MAX_SECONDS)
    if rounds is None and duration is None:
        rounds = DEFAULT_ROUNDS
    options = StressOptions(
        scenarios=_scenarios(scenarios),
        threads=threads,
        iterations=iterations,
        rounds=rounds,
        duration_s=duration,
        seed=secrets.randbelow(10**6) if seed is None else seed,
        deadline_s=deadline,
    )
    folders = open_cache(models).folders
    chosen = choose(folders, archs or (), solver, own=folders[: len(models or ())])
    if {"mixed", "churn"}.intersection(options.scenarios):
        chosen = with_second_model(chosen)
    with _progress(options) as progress:
        report = run(options, chosen, progress)
    if as_json:
        say_json(report.to_json())
    else:
        _show(report)
    if report.findings:
        raise typer.Exit(CHECK_FAILED)


def _check_range(option: str, value: float | None, minimum: float, maximum: float) -> None:
    if value is not None and not minimum <= value <= maximum:
        raise InvalidInput(f"{option} must be from {minimum} to {maximum}, not {brief(value)}")


def _scenarios(given: list[str] | None) -> tuple[str, ...]:
    names = [name.strip().lower() for option in given or SCENARIOS for name in option.split(",")]
    for name in names:
        if name not in SCENARIOS:
            raise InvalidInput(f"--scenario {brief(name)} is not one of {', '.join(SCENARIOS)}")
    return tuple(dict.fromkeys(names))


@contextmanager
def _progress(options: StressOptions) -> Iterator[Progress]:
    """Yield a progress callback.

    On a terminal it keeps one status line up to date. Elsewhere it prints a line now and then.
    """

    def line(tally: Tally) -> str:
        place = f"{options.scenarios.index(tally.name) + 1}/{len(options.scenarios)}"
        state = f"round {tally.rounds}" if tally.rounds else SCENARIOS[tally.name]
        return f"[{place}, seed {options.seed}] {tally.name}: {state}"

    if sys.stderr.isatty():
        with Console(stderr=True).status("starting") as status:
            yield lambda tally: status.update(Text(line(tally)))
        return
    next_log_at = 0.0

    def log(tally: Tally) -> None:
        nonlocal next_log_at
        if not tally.rounds or time.monotonic() > next_log_at:
            complain(line(tally))
            next_log_at = time.monotonic() + _LOG_EVERY_S

    yield log


def _show(report: Report) -> None:
    options = report.options
    say(f"{options.threads} threads, {options.iterations} iterations, seed {options.seed}")
    for target in report.targets:
        say(f"model: {target}, from {target.origin}")
    say()
    results = {finding.scenario: finding.kind.upper() for finding in report.findings}
    results["all"] = "FAILED" if report.findings else "ok"
    numbers = ("rounds", "loads", "calls", "calls/s", "p50 us", "p99 us")
    rows = []
    for tally in (*report.tallies, report.total()):
        rates = (tally.calls_per_s, tally.percentile_us(50), tally.percentile_us(99))
        shown = [_format_rate(rate) for rate in rates]
        result = f"skipped: {tally.skipped}" if tally.skipped else results.get(tally.name, "ok")
        rows.append([tally.name, tally.rounds, tally.loads, tally.calls, *shown, result])
    say_table(("scenario", *numbers, "result"), rows, right=numbers)
    for finding in report.findings:
        say(f"\n{finding.scenario}, round {finding.round}: {finding.message}")
        say(finding.stacks.rstrip())


def _format_rate(rate: float | None) -> str:
    if rate is None:
        return "-"
    return f"{rate:.1f}" if rate < 100 else f"{rate:.0f}"
