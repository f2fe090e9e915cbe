"""`heurcache diff`."""

import math
from typing import Annotated

import typer

from heurcache.cli import _options, _workloads
from heurcache.cli._output import report_datasets, say, say_json, say_table
from heurcache.errors import InvalidInput
from heurcache.evaluation.changes import Change, changes, total_time
from heurcache.evaluation.inputs import check_comparable, read_measurements_or_workloads
from heurcache.families.base import Candidate, Family, candidate_text
from heurcache.formats.base import ReadOptions
from heurcache.ranking.ranker import Ranker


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
    size: _workloads.SizeOption = None,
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
    old_ranker = Ranker(_options.open_model(old, solver, cache))
    new_ranker = Ranker(_options.open_model(new, solver, cache))
    check_comparable([old_ranker, new_ranker])
    family = new_ranker.network.family
    sizes = _workloads.parse_sizes(size, paths)
    problems, records = read_measurements_or_workloads(
        new_ranker.network,
        paths,
        ReadOptions(device=device, where=where or ()),
        read_workload=lambda path: _workloads.read_problems(path, family, sizes),
        on_datasets=report_datasets,
    )
    changed, compared = changes(old_ranker, new_ranker, problems, records)
    if not compared:
        raise InvalidInput("neither model has a candidate for any of these problems")

    if as_json:
        for change in changed:
            say_json(_document(change, family))
        return
    say(f"{len(changed)} of {compared} picks change.")
    if changed:
        _say_cost(changed)
    if changed and top:
        _say_changes(changed, family, top)


def _say_cost(changed: list[Change]) -> None:
    costs = [change.cost for change in changed if change.cost is not None]
    if not costs:
        say("No times are known for them.")
        return
    faster, slower = sum(cost < 0 for cost in costs), sum(cost > 0 for cost in costs)
    say(f"Times are known for {len(costs)}: {faster} get faster and {slower} slower.")
    if total := total_time(changed):
        say(
            f"They go from {total.old_ms:.4g} ms to {total.new_ms:.4g} ms; "
            f"geometric mean {total.mean_change:+.1%}."
        )


def _say_changes(changed: list[Change], family: Family, top: int) -> None:
    rows = [
        (
            _cost_text(change.cost),
            family.text(change.problem),
            _pick_text(change.old),
            _pick_text(change.new),
        )
        for change in changed[:top]
    ]
    say_table(("time", "problem", "old pick", "new pick"), rows, right=("time",))
    if len(changed) > top:
        say(f"and {len(changed) - top} more; see --top")


def _cost_text(cost: float | None) -> str:
    if cost is None:
        return "-"
    return f"{cost:+.1%}" if cost < math.inf else "fails"


def _pick_text(pick: Candidate | None) -> str:
    return "nothing" if pick is None else candidate_text(pick)


def _document(change: Change, family: Family) -> dict[str, object]:
    """Return the change as JSON, which has no infinity: a failed run's time becomes null."""
    fields = {key: None if value == math.inf else value for key, value in change._asdict().items()}
    return fields | {"problem": family.to_json(change.problem)}
