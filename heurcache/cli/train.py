"""`heurcache train`."""

import os
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from heurcache._runtime.files import label
from heurcache.cli import _options
from heurcache.cli._output import complain, say, showing_progress
from heurcache.devices.names import Arch, parse_arch
from heurcache.errors import InvalidInput, ModelNotFound
from heurcache.families.base import Record
from heurcache.model.build import save
from heurcache.model.model import Model
from heurcache.model.package import Package, check_solver_name, file_name
from heurcache.training.torch_setup import TooFewRecords, require_torch

_Sources = dict[str, list[Record]]
_TABLE_SUFFIXES = {".csv", ".tsv", ".json", ".jsonl"}


def _text(name: str, metavar: str, help: str) -> typer.models.OptionInfo:
    return typer.Option(name, metavar=metavar, help=help)  # type: ignore[no-any-return]


def command(
    files: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE...", help="MIOpen's find-dbs and perf-dbs, tune's timings, or tables."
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
        str | None, _text("--device", "NAME", "Which device's results to take from tune's timings.")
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
      heurcache train mm.csv --arch sm90 --solver mm -o models \\
          --problem m,n,k --config block_m,block_n --time us
    """
    check_solver_name(solver)
    _check_folder(output)
    require_torch()
    files = list({os.path.realpath(path): path for path in files}.values())
    if problem is None and config is None and not (time or time_unit or where):
        _train_databases(files, output, arch, solver, start, seed, credit, device, models)
        return
    if arch is None or solver is None or problem is None or config is None:
        given = {"--arch": arch, "--solver": solver, "--problem": problem, "--config": config}
        missing = [name for name, value in given.items() if value is None]
        raise InvalidInput(f"training from a table needs {', '.join(missing)} too")
    if start is not None or device is not None:
        raise InvalidInput("--from and --device are for databases and timings, not for a table")
    from heurcache.training.learners.table import train_table_model

    train = partial(
        train_table_model,
        files,
        arch=_model_arch(arch),
        solver=solver,
        problem=[name.strip() for name in problem.split(",")],
        config=[name.strip() for name in config.split(",")],
        time=time,
        time_unit=time_unit,
        where=where or (),
        seed=seed,
        credit=credit,
    )
    _run(train, file_name(_model_arch(arch), solver), output)


def _train_databases(
    files: list[str],
    output: Path,
    arch: str | None,
    solver: str | None,
    start: str | None,
    seed: int,
    credit: str | None,
    device: str | None,
    models: list[Path] | None,
) -> None:
    from heurcache.training.databases import train_from_records

    sources, devices = _read(files, device)
    target = _target(arch, devices)
    counts = Counter(record.solver for records in sources.values() for record in records)
    if solver is not None and solver not in counts:
        tuned = ", ".join(sorted(filter(None, counts))) or "none, since only perf-dbs hold any"
        raise InvalidInput(f"no tuned configuration of {solver}. Solvers that have some: {tuned}")
    wanted = sorted((name for name in counts if solver in (None, name)), key=lambda one: one or "")
    starts = _starts(start, wanted, models)
    shortfalls = []
    for name in wanted:
        train = partial(
            train_from_records,
            sources,
            arch=target,
            solver=name,
            seed=seed,
            start=starts.get(name),
            credit=credit,
        )
        try:
            _run(train, file_name(target, name), output)
        except TooFewRecords as error:
            shortfalls.append(str(error))
    if len(shortfalls) == len(wanted):
        raise InvalidInput("\n".join(shortfalls))
    for shortfall in shortfalls:
        complain(f"note: {shortfall}")


def _read(files: list[str], device: str | None) -> tuple[_Sources, dict[str, Arch]]:
    """Return each file's records by its name, and the devices of those that name one."""
    from heurcache.formats.miopen.databases import read_database
    from heurcache.formats.timings import check_one_device, is_timings, read_timings

    timings = {path: read_timings(path, device) for path in files if is_timings(path)}
    check_one_device(timings.values())
    if device is not None and not timings:
        raise InvalidInput("--device chooses among tune's timings, and no file holds any")
    sources: _Sources = {}
    devices: dict[str, Arch | None] = {}
    for path in files:
        name = Path(label(path)).name
        if path in timings:
            records, devices[path] = timings[path].records, timings[path].arch
            complain(f"{path}: {timings[path].summary()}")
        elif _TABLE_SUFFIXES.intersection(Path(path.lower()).suffixes) and os.path.exists(path):
            raise InvalidInput(f"{path}: a table needs --solver, --problem, --config and --time")
        else:
            database = read_database(path)
            records, devices[path] = database.records, database.device
            complain(database.summary())
        sources.setdefault(name, []).extend(records)
    return sources, {path: found for path, found in devices.items() if found}


def _model_arch(arch: str) -> Arch:
    """A model is tied to a count of compute units only if the count is spelt out."""
    parsed = parse_arch(arch)
    return parsed if "@" in arch else Arch(parsed.name)


def _target(arch: str | None, devices: dict[str, Arch]) -> Arch:
    if arch is None:
        names = {device.name for device in devices.values()}
        if len(names) != 1:
            raise InvalidInput("the files do not name one arch, so give --arch")
        return Arch(names.pop())
    target = _model_arch(arch)
    for path, device in devices.items():
        if device.name != target.name:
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


def _run(train: Callable[..., Package], name: str, output: Path) -> None:
    with showing_progress(f"training {name}") as progress:
        package = train(progress=progress)
    path = save(package, output)
    say(f"wrote {path} ({path.stat().st_size / 1000:.0f} kB)")
    if summary := package.metadata.provenance.get("summary"):
        say(f"  {summary}")
    for entry in package.metadata.held_out:
        say(f"  {entry['data']}, {entry['model']['records']} records, {entry['method']}:")
        say(f"    {entry['summary']}")
        if not entry["beats_fixed_order"]:
            say("    The model is no better than the best fixed order on these held-out records.")
