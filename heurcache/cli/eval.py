"""`heurcache eval`."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from heurcache._runtime.files import label, write_atomically
from heurcache._runtime.text import brief, some_of
from heurcache.cli import _options, _problems
from heurcache.cli._output import CHECK_FAILED, complain, say, say_json, say_table
from heurcache.devices.names import ANY, Arch
from heurcache.errors import InvalidInput
from heurcache.evaluation.comparison import ALL, Evaluation
from heurcache.evaluation.judging import is_usable
from heurcache.evaluation.nearest import NEAREST
from heurcache.evaluation.page import require_matplotlib
from heurcache.evaluation.report import render_report
from heurcache.families.table import TABLE
from heurcache.formats.base import ReadOptions, device_of
from heurcache.formats.reading import fitted_to, read_datasets, read_for
from heurcache.formats.tables.measurements import NeedsColumns
from heurcache.model.model import Model, metadata_of, network_of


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
    models: _options.ModelsOption = None,
) -> None:
    """Score models on measured records, and list the worst picks.

    \b
    Examples:
      heurcache eval gfx942130.HIP.fdb.txt --report report.html --max-slowdown 3%
      heurcache eval gfx942130.HIP.fdb.txt --arch gfx942 --model miopen/gfx942.tn.model
    """
    limit = None if max_slowdown is None else _percentage(max_slowdown)
    paths = [name for name in files if not _options.is_model_file(name)]
    names = [*filter(None, [arch]), *filter(_options.is_model_file, files), *(model or ())]
    if not paths:
        raise InvalidInput("give a database or table to score on")
    if report is not None:
        require_matplotlib()
        if any(report.resolve() == Path(name).resolve() for name in (*paths, *names)):
            raise InvalidInput(f"--report would replace {report}, which is an input")
    options = ReadOptions(device=device, where=where or ())
    cache, datasets = _options.open_cache(models), []
    if not names:
        with suppress(NeedsColumns):
            datasets = read_datasets(paths, options)
        if (measured := device_of(datasets)) is None:
            raise InvalidInput("the files' names do not tell one arch, so give --arch or --model")
        names = [str(measured)]
    scored = [_options.open_model(name, solver, cache) for name in names]
    _options.check_comparable(scored)
    if network_of(scored[0]).family is TABLE:  # It has its own columns to read them by.
        datasets = []
    datasets = _problems.reported(
        fitted_to(scored[0], datasets) or read_for(scored[0], paths, options)
    )
    measured = device_of(datasets)
    found = [one for one in datasets if any(map(is_usable, one.records))]
    ours = [record for one in found if one.solver == scored[0].solver for record in one.records]
    if not (records := list(filter(is_usable, ours))):
        kinds = sorted({f"--solver {one.solver}" if one.solver else "no --solver" for one in found})
        hint = f"there are records for {', '.join(kinds)}" if kinds else "one needs two times"
        raise InvalidInput(f"no record to score {scored[0].path.name} on: {hint}")
    first = next(one for one in found if one.solver == scored[0].solver)
    evaluation = Evaluation(scored, records, _options.held_out_by([first], hold_out_by)[0].group)
    files = [source for one in datasets for source in one.sources]
    notes = [note for one in scored for note in _notes(one, files, measured)]
    if (near := evaluation.figures[ALL].get(NEAREST)) and evaluation.overall.loses_to(near):
        notes.append(f"{evaluation.names[0]} loses to copying the nearest other problem's winner.")
    for note in notes:
        complain(f"note: {note}")
    (_say_json if as_json else _say_tables)(evaluation, worst)
    if report is not None:
        title = f"{', '.join(evaluation.names)} on {', '.join(Path(label(p)).name for p in paths)}"
        write_atomically(report, render_report(evaluation, title, notes, worst))
    if limit is not None:
        _gate(evaluation, limit)


def _percentage(text: str) -> float:
    try:
        percent = float(text.strip().removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not percent >= 0:
        raise InvalidInput(f"--max-slowdown must be a percentage such as 2.5%, not {brief(text)}")
    return percent / 100


def _notes(model: Model, paths: list[str], arch: Arch | None) -> list[str]:
    notes = []
    data = metadata_of(model).provenance.get("data")
    sources = {_stem(str(one)) for one in data} if isinstance(data, list) else set()
    if seen := {Path(path).name: 0 for path in paths if _stem(path) in sources}:
        notes.append(
            f"{model.path.name} was trained on a file named {some_of(list(seen))}. If that is this "
            "one, these figures flatter it; `heurcache models` shows its held-out scores."
        )
    if arch is not None and model.arch not in (arch.name, ANY.name):
        notes.append(
            f"{model.path.name} is a model of {model.arch}, but these are {arch}'s records."
        )
    return notes


def _stem(path: str) -> str:
    return Path(path).name.removesuffix(".bz2").removesuffix(".gz").removesuffix(".xz")


def _say_tables(evaluation: Evaluation, worst: int) -> None:
    table = evaluation.figure_table()
    say_table(table.header, table.rows, right=table.numeric)
    table = evaluation.worst_table(worst)
    if table.rows:
        say(f"\nWorst picks of {evaluation.names[0]}:")
        say_table(table.header, table.rows, right=table.numeric)


def _say_json(evaluation: Evaluation, _worst: int) -> None:
    for group, by_name in evaluation.figures.items():
        for name, figures in by_name.items():
            say_json({"group": group, "picked_by": name, **figures._asdict()})


def _gate(evaluation: Evaluation, limit: float) -> None:
    slowdown = evaluation.overall.slowdown
    if slowdown is None:
        raise InvalidInput("--max-slowdown needs times, and these records hold only winners")
    if slowdown > limit:
        complain(f"failed: a slowdown of {slowdown:.2%} is above the limit of {limit:.2%}")
        raise typer.Exit(CHECK_FAILED)
