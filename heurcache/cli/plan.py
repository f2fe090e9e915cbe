"""`heurcache plan`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from heurcache._runtime.files import label, write_atomically
from heurcache.cli import _miopen, _options, _rankers, _workloads
from heurcache.cli._output import complain, say, say_json, say_table
from heurcache.errors import InvalidProblem
from heurcache.evaluation.page import require_matplotlib
from heurcache.workload import command_or_key
from heurcache.workload import report as reports
from heurcache.workload.plan import Plan, Step


def command(
    files: _workloads.FilesArgument = None,
    arch: _options.ArchOption = None,
    budget: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Print a script that tunes the N most worth it."),
    ] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write an HTML page with a chart.")
    ] = None,
    top: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="List only the first N problems.")
    ] = None,
    size: _workloads.SizeOption = None,
    as_json: _options.JsonOption = False,
    db: _rankers.DbOption = None,
    name: _miopen.NameOption = None,
    borrow: _options.BorrowOption = None,
    models: _options.ModelsOption = None,
    errata: _options.ErrataOption = None,
    force: _options.ForceOption = False,
) -> None:
    """Show a workload's convolutions by their share of the predicted time.

    Models that `heurcache adapt` has left in MIOpen's user folder are used for their own GPU.

    \b
    Examples:
      heurcache plan net.txt --arch MI300X --report plan.html
      heurcache plan net.onnx --size batch=64 --arch MI300X --budget 10 > tune.sh
    """
    if report is not None:
        require_matplotlib()
        _options.check_report_path(report, files or (), force=force)
    workload = _workloads.read_workloads(files, size)
    installation = _rankers.named_installation(db, arch, name)
    installation = installation or _rankers.adapted_installation(arch)
    ranker = _rankers.open_ranker(installation, arch, None, borrow, models, errata)
    plan = Plan(workload, ranker)
    arch = str(ranker.device.arch)
    chosen = plan.worth_tuning(budget or 0)
    if report is not None:
        title = f"{', '.join(Path(label(name)).name for name in files or ())} on {arch}"
        write_atomically(report, reports.render_report(plan, title, workload.notes, chosen))
    if as_json:
        _say_json(plan, arch, top, chosen)
    elif chosen:
        _say_script(plan, chosen)
    else:
        _say_tables(plan, top)


def _say_tables(plan: Plan, top: int | None) -> None:
    table = reports.step_table(plan, top)
    say_table(table.header, table.rows, right=table.numeric)
    if more := len(plan.steps) - len(table.rows):
        say(f"and {more:,} more")
    say("\n".join(["", *reports.summary(plan)]))
    table = reports.change_table(plan)
    if table.rows:
        say()
        say_table(table.header, table.rows, right=table.numeric)


def _say_script(plan: Plan, chosen: Sequence[Step]) -> None:
    """Print a shell script that has MIOpen tune the chosen problems."""
    for problem, reason in plan.unranked.items():
        complain(f"note: passed over {problem}: {reason}")
    for line in (reports.tuning_summary(plan, chosen), *reports.HOW_TO_TUNE):
        say(f"# {line}")
    say(f"export {reports.TUNING_SETTING}")
    for step in chosen:
        try:
            say(step.problem.driver_line)
        except InvalidProblem as error:
            complain(f"note: {error}")


def _say_json(plan: Plan, arch: str, top: int | None, chosen: Sequence[Step]) -> None:
    problems = [
        step._asdict()
        | {
            "problem": step.problem.key,
            "share": step.total_ms / plan.total_ms,
            "in_domain": not step.caveats,
            "time_is_upper_bound": step.is_upper_bound,
        }
        for step in plan.steps[:top]
    ]
    say_json(
        {
            "arch": arch,
            "model": plan.model.digest,
            "total_ms": plan.total_ms,
            "problems": problems,
            "unranked": {problem.key: reason for problem, reason in plan.unranked.items()},
            "changes": [change._asdict() for change in plan.changes()],
            "tune": [command_or_key(step.problem) for step in chosen],
        }
    )
