"""`heurcache train`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from heurcache.cli import _options
from heurcache.cli._output import complain, report_datasets, say, showing_progress
from heurcache.errors import InvalidInput
from heurcache.evaluation.contest import gain_over_start
from heurcache.formats.base import ReadOptions
from heurcache.formats.reading import read_datasets
from heurcache.model.metadata import Metadata
from heurcache.model.package import check_solver_name, file_name
from heurcache.ranking.ranker import Ranker
from heurcache.ranking.verification import save
from heurcache.training import planning
from heurcache.training.earlier_rows import with_earlier_rows
from heurcache.training.learners.base import TooFewRecords, TrainingJob
from heurcache.training.loop import require_torch
from heurcache.training.pipeline import train
from heurcache.training.target import choose_target


def _text(name: str, metavar: str, help: str) -> typer.models.OptionInfo:
    return typer.Option(name, metavar=metavar, help=help)  # type: ignore[no-any-return]


def command(
    files: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE...",
            help="MIOpen's databases, tune's timings, tables, other tuners' files, or folders.",
        ),
    ],
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="DIR", help="The folder for the models.")
    ],
    arch: Annotated[
        str | None, _text("--arch", "A", "Such as gfx942. Default: the arch that the files name.")
    ] = None,
    solver: Annotated[
        str | None, _text("--solver", "S", "Train only the model of this solver's configurations.")
    ] = None,
    start: Annotated[
        str | None, _text("--from", "MODEL", "Start from this model: an arch, or a .hcm file.")
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="The same seed gives the same file.")] = 0,
    credit: Annotated[
        str | None, _text("--credit", "TEXT", "Who measured the data, to keep in the model.")
    ] = None,
    device: Annotated[
        str | None, _text("--device", "NAME", "Which device's results to take, of several.")
    ] = None,
    problem: Annotated[
        str | None, _text("--problem", "COLS", "A table's columns that say what is computed.")
    ] = None,
    config: Annotated[
        str | None, _text("--config", "COLS", "A table's columns that say how it is computed.")
    ] = None,
    time: Annotated[
        str | None, _text("--time", "COL", "A table's times. Without it, each row is a winner.")
    ] = None,
    time_unit: Annotated[
        str | None, _text("--time-unit", "UNIT", "s, ms, us or ns. Default: by its name, or ms.")
    ] = None,
    hold_out_by: _options.HoldOutOption = None,
    where: _options.WhereOption = None,
    models: _options.ModelsOption = None,
) -> None:
    """Train models from measurements, and score them on layers held out.

    Find-dbs and timings give the solver model. Perf-dbs give a model for each solver that has
    enough tuned configurations. Needs the train extra.

    \b
    Examples:
      heurcache train ~/.config/miopen/gfx942*.ufdb.txt --arch gfx942 --from gfx942 -o models
      heurcache train gfx942130.db --solver ConvHipImplicitGemmGroupFwdXdlops -o models
      heurcache train ~/.triton/cache --arch sm90 --solver matmul_kernel -o models
      heurcache train mm.csv --arch sm90 --solver mm -o models \\
          --problem m,n,k --config block_m,block_n --time us
    """
    check_solver_name(solver)
    planning.check_output_folder(output)
    require_torch()
    options = ReadOptions(
        solver=solver,
        device=device,
        problem=_options.column_names(problem),
        config=_options.column_names(config),
        time=time,
        time_unit=time_unit,
        where=where or (),
    )
    datasets = read_datasets(files, options)
    report_datasets(datasets)
    planning.check_options_apply(options, datasets, files[0])
    target = choose_target(arch, datasets)
    datasets = planning.annotated(datasets, arch, _options.column_names(hold_out_by))
    datasets = planning.newest_version_first(datasets)
    solvers = planning.solvers_to_train(datasets, only=solver)
    starts = {} if start is None else _open_starts(start, solvers, models)

    # A model with too few records is only worth a note, unless no model at all can be trained.
    shortfalls = []
    for name in solvers:
        job = TrainingJob(target, name, seed, starts.get(name), credit)
        inputs = with_earlier_rows(job, datasets, [output, *_options.open_cache(models).folders])
        try:
            with showing_progress(f"training {file_name(target, name)}") as progress:
                package = train(
                    inputs.job, inputs.datasets, inputs.related, progress, score_start=True
                )
        except TooFewRecords as error:
            shortfalls.append(str(error))
        else:
            _say_model(save(package, output), package.metadata)
            for note in inputs.notes:
                say(f"  {note}")
    if len(shortfalls) == len(solvers):
        raise InvalidInput("\n".join(shortfalls))
    for shortfall in shortfalls:
        complain(f"note: {shortfall}")


def _open_starts(
    start: str, solvers: list[str | None], folders: list[Path] | None
) -> dict[str | None, Ranker]:
    open_model = partial(_options.open_model, cache=_options.open_cache(folders))
    starts = planning.starting_models(start, solvers, open_model)
    for solver in solvers:
        if solver not in starts:
            complain(f"note: {start} has no {solver or 'solver'} model to start from")
    return {solver: Ranker(model) for solver, model in starts.items()}


def _say_model(path: Path, metadata: Metadata) -> None:
    say(f"wrote {path} ({path.stat().st_size / 1000:.0f} kB)")
    if summary := metadata.provenance.get("summary"):
        say(f"  {summary}")
    for score in metadata.held_out:
        say(f"  {score['data']}, {score['model']['records']} records, {score['method']}:")
        say(f"    {score['summary']}")
        if not score["beats_fixed_order"]:
            say("    The model is no better than the best fixed order on these held-out records.")
        if score.get("loses_to_nearest"):
            say("    The model loses to copying the nearest measured problem's winner.")
    if (gain := gain_over_start(metadata)) is not None:
        start = metadata.provenance["started_from"]["file"]
        if gain > 0:
            say(f"  Training helped: on the held-out records, the new model beats {start}.")
        else:
            say(f"  Training did not help: on the held-out records, {start} is at least as good.")
