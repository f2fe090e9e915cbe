"""`heurcache diff`."""

import math
import os
from statistics import geometric_mean
from typing import Annotated

import typer

from heurcache.cli import _options, _problems
from heurcache.cli._output import say, say_json, say_table
from heurcache.errors import InvalidInput
from heurcache.evaluation.changes import Change, changes
from heurcache.families.base import Family, Problem, Record, candidate_text
from heurcache.families.table import TABLE
from heurcache.formats.base import ReadOptions
from heurcache.formats.reading import claimant, read_for
from heurcache.formats.tuners.datasets import TUNERS_FILES
from heurcache.model.model import Model, network_of


def command(
    old: Annotated[str, typer.Argument(metavar="OLD", help="A model file, or an arch.")],
    new: Annotated[str, typer.Argument(metavar="NEW", help="A model file, or an arch.")],
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="FILE...", help="Logs, lists, databases, tables or tuners' files."),
    ] = None,
    file: Annotated[
        list[str] | None, typer.Option("--file", metavar="F", help="The same as FILE.")
    ] = None,
    solver: _options.SolverOption = None,
    where: _options.WhereOption = None,
    device: _options.DeviceOption = None,
    top: Annotated[
        int, typer.Option(min=0, metavar="N", help="List N changes; JSON has all.")
    ] = 20,
    as_json: _options.JsonOption = False,
    models: _options.ModelsOption = None,
) -> None:
    """Show which picks change between two models, and what that costs where times are known.

    \b
    Example:
      heurcache diff gfx942 my-models/gfx942.hcm gfx942130.HIP.fdb.txt
    """
    paths = [*(files or ()), *(file or ())]
    if not paths:
        raise InvalidInput("give a workload or a database to compare the models on")
    cache = _options.open_cache(models)
    before, after = (_options.open_model(name, solver, cache) for name in (old, new))
    _options.check_comparable([before, after])
    family, options = network_of(after).family, ReadOptions(device=device, where=where or ())
    changed, compared = changes(before, after, *_read(after, paths, options))
    if not compared:
        raise InvalidInput("neither model has a candidate for any of these problems")
    if as_json:
        for change in changed:
            say_json(_document(change, family))
        return
    say(f"{len(changed)} of {compared} picks change.")
    _say_cost(changed)
    if changed and top:
        rows = [
            (
                "-" if one.cost is None else f"{one.cost:+.1%}" if one.cost < math.inf else "fails",
                family.text(one.problem),
                *("nothing" if pick is None else candidate_text(pick) for pick in one[1:3]),
            )
            for one in changed[:top]
        ]
        say_table(("time", "problem", "old pick", "new pick"), rows, right=("time",))
        if len(changed) > top:
            say(f"and {len(changed) - top} more; see --top")


def _read(
    model: Model, paths: list[str], options: ReadOptions
) -> tuple[list[Problem], list[Record]]:
    """Read each file as measurements, or failing that as a workload."""
    problems: list[Problem] = []
    records: list[Record] = []
    # A program's log of its convolutions may hold a tuner's lines too.
    workloads = [None] if network_of(model).input.family is TABLE else [None, TUNERS_FILES]
    for path in paths:
        datasets = []
        try:
            if path != "-":  # Standard input can be read only once.
                datasets = _problems.reported(read_for(model, [path], options))
        except InvalidInput:
            if options.where or os.path.isdir(path) or claimant(path) not in workloads:
                raise
        for dataset in datasets:
            records += dataset.records if dataset.solver == model.solver else ()
            problems += [record.problem for record in dataset.records]
        if not datasets:
            problems += _problems.problems_from_file(path, network_of(model).family)
    return problems, records


def _say_cost(changed: list[Change]) -> None:
    costs = [one.cost for one in changed if one.cost is not None]
    if not costs:
        if changed:
            say("No times are known for them.")
        return
    faster, slower = sum(cost < 0 for cost in costs), sum(cost > 0 for cost in costs)
    say(f"Times are known for {len(costs)}: {faster} get faster and {slower} slower.")
    ran = [
        (one.old_ms, one.new_ms)
        for one in changed
        if one.old_ms and one.new_ms and one.old_ms + one.new_ms < math.inf
    ]
    if ran:
        old_ms, new_ms = map(sum, zip(*ran, strict=True))
        typical = geometric_mean(after / before for before, after in ran) - 1
        say(f"They go from {old_ms:.4g} ms to {new_ms:.4g} ms; geometric mean {typical:+.1%}.")


def _document(change: Change, family: Family) -> dict[str, object]:
    document = {k: None if v == math.inf else v for k, v in change._asdict().items()}
    return document | {"problem": family.to_json(change.problem)}
