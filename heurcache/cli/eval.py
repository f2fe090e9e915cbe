"""`heurcache eval`."""

import math
from pathlib import Path
from typing import Annotated

import typer

from heurcache._runtime.files import label, write_atomically
from heurcache._runtime.text import brief
from heurcache.cli import _options
from heurcache.cli._output import CHECK_FAILED, complain, report_datasets, say, say_json, say_table
from heurcache.errors import InvalidInput
from heurcache.evaluation import inputs
from heurcache.evaluation.comparison import Evaluation
from heurcache.evaluation.page import require_matplotlib
from heurcache.evaluation.report import render_report
from heurcache.formats.base import Dataset, ReadOptions
from heurcache.ranking.ranker import Ranker


def command(
    files: Annotated[
        list[str],
        typer.Argument(metavar="FILE...", help="Measurements, and model files to score."),
    ],
    arch: Annotated[
        str | None,
        typer.Option(metavar="A", help="Score this arch's model. Default: the database's arch."),
    ] = None,
    solver: _options.SolverOption = None,
    model: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="Score this model, ours or MIOpen's. May be repeated."),
    ] = None,
    where: _options.WhereOption = None,
    hold_out_by: _options.HoldOutOption = None,
    device: _options.DeviceOption = None,
    worst: Annotated[int, typer.Option(min=0, metavar="N", help="List the N worst picks.")] = 10,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write an HTML page with plots.")
    ] = None,
    max_slowdown: Annotated[
        str | None,
        typer.Option(metavar="PERCENT", help="Exit with 1 if the first model's is above this."),
    ] = None,
    as_json: _options.JsonOption = False,
    borrow: _options.BorrowOption = None,
    models: _options.ModelsOption = None,
    force: _options.ForceOption = False,
) -> None:
    """Score models on measured records, and list the worst picks.

    \b
    Examples:
      heurcache eval gfx942130.HIP.fdb.txt --report report.html --max-slowdown 3%
      heurcache eval gfx942130.HIP.fdb.txt --arch gfx942 --model miopen/gfx942.tn.model
    """
    limit = None if max_slowdown is None else _percentage(max_slowdown)
    paths = [name for name in files if not _options.is_model_file(name)]
    model_names = [inputs.with_compute_units(arch, paths)] if arch else []
    model_names += [name for name in files if _options.is_model_file(name)]
    model_names += model or []
    if not paths:
        raise InvalidInput("give a database or table to score on")
    if report is not None:
        require_matplotlib()
        _options.check_report_path(report, [*paths, *model_names], force=force)

    options = ReadOptions(device=device, where=where or ())
    cache = _options.open_cache(models)
    datasets: list[Dataset] = []
    if not model_names:
        datasets, measured_on = inputs.read_with_device(paths, options)
        model_names = [str(measured_on)]
    scored = [Ranker(_options.open_model(name, solver, cache, borrow)) for name in model_names]
    inputs.check_comparable(scored)
    datasets = inputs.datasets_for(scored[0].network, paths, options, already_read=datasets)
    report_datasets(datasets)
    evaluation = inputs.evaluate(scored, datasets, _options.column_names(hold_out_by))

    notes = inputs.notes_on(evaluation, scored, datasets)
    for note in notes:
        complain(f"note: {note}")
    if as_json:
        _say_json(evaluation)
    else:
        _say_tables(evaluation, worst)
    if report is not None:
        file_names = ", ".join(Path(label(path)).name for path in paths)
        title = f"{', '.join(evaluation.names)} on {file_names}"
        write_atomically(report, render_report(evaluation, title, notes, worst))
    if limit is not None:
        _check_slowdown(evaluation, limit)


def _percentage(text: str) -> float:
    """Return a percentage such as "2.5%" or "2.5" as a fraction."""
    try:
        percent = float(text.strip().removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not percent >= 0:  # This refuses NaN too.
        raise InvalidInput(f"--max-slowdown must be a percentage such as 2.5%, not {brief(text)}")
    return percent / 100


def _say_tables(evaluation: Evaluation, worst: int) -> None:
    table = evaluation.figure_table()
    say_table(table.header, table.rows, right=table.numeric)
    table = evaluation.worst_table(worst)
    if table.rows:
        say(f"\nWorst picks of {evaluation.names[0]}:")
        say_table(table.header, table.rows, right=table.numeric)


def _say_json(evaluation: Evaluation) -> None:
    for group, by_name in evaluation.figures.items():
        for name, figures in by_name.items():
            say_json({"group": group, "picked_by": name, **figures._asdict()})


def _check_slowdown(evaluation: Evaluation, limit: float) -> None:
    """Exit with `CHECK_FAILED` if the first model's slowdown is above the limit."""
    slowdown = evaluation.overall.slowdown
    if slowdown is None:
        raise InvalidInput("--max-slowdown needs times, and these records hold only winners")
    if slowdown > limit:
        complain(f"failed: a slowdown of {slowdown:.2%} is above the limit of {limit:.2%}")
        raise typer.Exit(CHECK_FAILED)
