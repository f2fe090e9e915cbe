"""`heurcache train`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from heurcache.cli import _options, _problems
from heurcache.cli._output import complain, say, showing_progress
from heurcache.devices.names import ANY, Arch, parse_arch
from heurcache.errors import InvalidInput, ModelNotFound
from heurcache.formats.base import ReadOptions
from heurcache.formats.reading import read_datasets
from heurcache.model.model import Model
from heurcache.model.package import Package, check_solver_name, file_name
from heurcache.ranking.verification import save
from heurcache.training.descent import require_torch
from heurcache.training.learners.base import Job, TooFewRecords
from heurcache.training.pipeline import train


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
    _check_folder(output)
    require_torch()
    columns = (
        None if text is None else [n.strip() for n in text.split(",")] for text in (problem, config)
    )
    options = ReadOptions(
        solver, device, next(columns), next(columns), time, time_unit, where or ()
    )
    datasets = _problems.reported(read_datasets(files, options))
    if (problem or config or time) and not any("summary" in one.provenance for one in datasets):
        raise InvalidInput(
            f"--problem, --config and --time name columns: {files[0]} is not a table"
        )
    if device is not None and not any("device" in one.provenance for one in datasets):
        raise InvalidInput("--device chooses among tune's timings, and no file holds any")
    target = _target(arch, {one.sources[0]: one.device for one in datasets if one.device})
    if arch is not None:  # A product's name says what the files were measured on.
        datasets = [one._replace(device=one.device or parse_arch(arch)) for one in datasets]
    datasets = _options.held_out_by(datasets, hold_out_by)
    present = {one.solver for one in datasets}
    if solver is not None and solver not in present:
        tuned = ", ".join(sorted(filter(None, present))) or "none, since only perf-dbs hold any"
        raise InvalidInput(f"no tuned configuration of {solver}. Solvers that have some: {tuned}")
    wanted = sorted((name for name in present if solver in (None, name)), key=lambda one: one or "")
    starts = _starts(start, wanted, models)
    shortfalls = []
    for name in wanted:
        try:
            with showing_progress(f"training {file_name(target, name)}") as progress:
                job = Job(target, name, seed, starts.get(name), credit)
                package = train(job, datasets, progress=progress)
        except TooFewRecords as error:
            shortfalls.append(str(error))
        else:
            _save(package, output)
    if len(shortfalls) == len(wanted):
        raise InvalidInput("\n".join(shortfalls))
    for shortfall in shortfalls:
        complain(f"note: {shortfall}")


def _model_arch(arch: str) -> Arch:
    """A model is tied to an NVIDIA product, or to a count of compute units that is spelt out."""
    parsed = parse_arch(arch)
    return parsed if "@" in arch or parsed.product else Arch(parsed.name)


def _target(arch: str | None, devices: dict[str, Arch]) -> Arch:
    if arch is None:
        names = {device.name for device in devices.values()}
        if len(names) != 1 and ANY.name not in names:
            raise InvalidInput("the files do not name one arch, so give --arch")
        first, *others = {ANY} if ANY.name in names else set(devices.values())
        return first if first.product and not others else Arch(first.name)
    target = _model_arch(arch)
    for path, device in devices.items():
        if ANY not in (device, target) and device.name != target.name:
            complain(f"warning: {path} is from {device.name}, but the model is for {target.name}")
    return target


def _starts(
    start: str | None, wanted: list[str | None], models: list[Path] | None
) -> dict[str | None, Model]:
    """Find each model's starting point. An arch need not have one for every model."""
    if start is None:
        return {}
    cache = _options.open_cache(models)
    found: dict[str | None, Model] = {}
    errors = []
    for solver in wanted:
        try:
            model = _options.open_model(start, solver, cache)
        except ModelNotFound as error:
            errors.append(error)
            continue
        if model.solver == solver or len(wanted) == 1:
            found[solver] = model
    if not found:
        raise errors[0] if errors else InvalidInput(f"--from: {start} fits none of these records")
    for solver in wanted:
        if solver not in found:
            complain(f"note: {start} has no {solver or 'solver'} model to start from")
    return found


def _check_folder(folder: Path) -> None:
    """Fail now rather than after minutes of training."""
    if folder.suffix == ".hcm" and not os.path.isdir(folder):
        raise InvalidInput(f"-o takes a folder, not {folder}: a model's file names itself")
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not os.path.isdir(nearest):
        raise InvalidInput(f"-o: {nearest} is not a folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InvalidInput(f"-o: no permission to write in {nearest}")


def _save(package: Package, output: Path) -> None:
    path = save(package, output)
    say(f"wrote {path} ({path.stat().st_size / 1000:.0f} kB)")
    if summary := package.metadata.provenance.get("summary"):
        say(f"  {summary}")
    for entry in package.metadata.held_out:
        say(f"  {entry['data']}, {entry['model']['records']} records, {entry['method']}:")
        say(f"    {entry['summary']}")
        if not entry["beats_fixed_order"]:
            say("    The model is no better than the best fixed order on these held-out records.")
        if entry.get("loses_to_nearest"):
            say("    The model loses to copying the nearest measured problem's winner.")
