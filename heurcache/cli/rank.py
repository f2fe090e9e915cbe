"""`heurcache rank`."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from enum import StrEnum
from functools import partial
from typing import Annotated, Any

import typer

from heurcache._runtime.text import mebibytes
from heurcache.cli import _options, _problems
from heurcache.cli._output import complain, say, say_json, say_table
from heurcache.devices.names import Arch, parse_arch
from heurcache.errors import InvalidInput, InvalidProblem, NothingToRank
from heurcache.families.base import Family, Problem, candidate_text
from heurcache.model.model import network_of
from heurcache.ranking.ranking import Ranking, outlook_of, rows_of

CONTEXT = _problems.PASTE_CONTEXT

_TABLE_ROWS = 10
_BATCH = 256  # Problems that are ranked together, and printed before the next are.


class Output(StrEnum):
    TABLE = "table"
    JSON = "json"


def command(
    problem: _problems.ProblemArgument = None,
    arch: _options.ArchOption = None,
    solver: _options.SolverOption = None,
    file: Annotated[
        str | None,
        typer.Option("--file", metavar="F", help="Rank every problem in a log; - is stdin."),
    ] = None,
    top: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Show the first N. Default: 10; in JSON, all."),
    ] = None,
    as_json: _options.JsonOption = False,
    form: Annotated[Output | None, typer.Option("--format", help="json is as --json.")] = None,
    candidate: _problems.CandidateOption = None,
    candidates: _problems.CandidatesOption = None,
    max_workspace: _options.MaxWorkspaceOption = None,
    borrow: _options.BorrowOption = None,
    models: _options.ModelsOption = None,
    errata: _options.ErrataOption = None,
) -> None:
    """Rank the solvers, or one solver's configurations, for a problem.

    \b
    Examples:
      heurcache rank --arch MI300X "convfp16 -n 128 -c 64 -H 56 -W 56 -k 64 -p 1 -q 1 -F 1"
      heurcache rank --arch gfx950 --solver ConvHipImplicitGemmGroupFwdXdlops --file run.log --json
    """
    _problems.check_words(problem or ())
    if bool(problem) == (file is not None):
        raise InvalidInput("give either a PROBLEM or --file; see --help for an example")
    if as_json and form not in (None, Output.JSON):
        raise InvalidInput(f"--json and --format {form} contradict each other")
    limit = _options.size_in_bytes(max_workspace)
    cache = _options.open_cache(models, errata)
    arch = _options.choose_arch(arch, cache)
    model = cache.get_model(arch, solver, borrow=borrow)
    family = network_of(model).family
    given = _problems.candidates_from(candidate, candidates, model)
    if file is None:
        problems = family.parse(" ".join(problem or ()))
    else:
        problems = _problems.problems_from_file(file, family)
    rank_many = partial(
        cache.rank_many, arch, solver=solver, candidates=given, borrow=borrow, max_workspace=limit
    )
    ranked = _rank_all(rank_many, _problems.as_run_on(arch, problems, family), family)
    for number, (one, ranking) in enumerate(ranked):
        if as_json or form == Output.JSON:
            say_json(_document(family.to_json(one), parse_arch(arch), solver, ranking, top))
            continue
        if number:
            say()
        say(f"{family.text(one)} on {parse_arch(arch)}, by {model.path.name}")
        _say_ranking(ranking, top or _TABLE_ROWS)


_RankMany = Callable[[Sequence[Problem]], Sequence[Ranking]]


def _rank_all(
    rank_many: _RankMany, problems: Sequence[Problem], family: Family
) -> Iterator[tuple[Problem, Ranking]]:
    """A workload mixes directions, so a problem with nothing to rank is only counted."""
    passed_over, first_cause = 0, None
    for start in range(0, len(problems), _BATCH):
        batch = problems[start : start + _BATCH]
        for problem, answer in zip(batch, _rank_batch(rank_many, batch, family), strict=True):
            if isinstance(answer, Ranking):
                yield problem, answer
            else:
                passed_over, first_cause = passed_over + 1, first_cause or answer
    if passed_over == len(problems):
        raise first_cause or InvalidProblem("there is no problem to rank")
    if passed_over:
        complain(f"note: passed over {passed_over} of {len(problems)} problems, as: {first_cause}")


def _rank_batch(
    rank_many: _RankMany, batch: Sequence[Problem], family: Family
) -> Sequence[Ranking | NothingToRank]:
    """One problem with nothing to rank fails a batch. Like problems mostly share that fate."""
    try:
        return rank_many(batch)
    except NothingToRank as error:
        if len(batch) == 1:
            return [error.with_traceback(None)]
    groups = defaultdict(list)
    for place, problem in enumerate(batch):
        groups[tuple(family.labels(problem).values())].append(place)
    answers: dict[int, Ranking | NothingToRank] = {}
    for places in groups.values() if len(groups) > 1 else ([one] for one in range(len(batch))):
        found = _rank_batch(rank_many, [batch[place] for place in places], family)
        answers.update(zip(places, found, strict=True))
    return [answers[place] for place in range(len(batch))]


def _document(
    problem: Problem, arch: Arch, solver: str | None, ranking: Ranking, top: int | None
) -> dict[str, Any]:
    caveats = ranking.caveats
    return {
        "problem": problem,
        "arch": arch.name,
        "solver": solver,
        "model": ranking.model,
        "in_domain": not caveats,
        **({"caveats": caveats} if caveats else {}),
        "measured": ranking.measured,
        "expected_slowdown": ranking.expected_slowdown,
        "candidates": [
            {"name": name, "score": score if math.isfinite(score) else None, "time_ms": time_ms}
            | {"workspace_bytes": workspace}
            | ({"reason": reason} if reason else {})
            for name, score, time_ms, workspace, reason, _ in rows_of(ranking)[:top]
        ],
    }


def _say_ranking(ranking: Ranking, top: int) -> None:
    caveats = ranking.caveats
    say(f"in domain: {'no; ' + '; '.join(caveats) if caveats else 'yes'}")
    if outlook := outlook_of(ranking):
        say(f"first pick: {outlook}")
    shown = rows_of(ranking)[:top]
    columns: dict[str, list[object]] = {
        "#": [*range(1, len(shown) + 1)],
        "score": [f"{row.score:.2f}" for row in shown],
        "time ms": ["-" if row.time_ms is None else f"{row.time_ms:.4f}" for row in shown],
        "workspace": [mebibytes(row.workspace_bytes) for row in shown],
        "candidate": [
            candidate_text(row.name) + (f"  ({row.reason})" if row.reason else "") for row in shown
        ],
    }
    if all(row.workspace_bytes is None for row in shown):
        del columns["workspace"]
    say_table(list(columns), list(zip(*columns.values(), strict=True)), right=list(columns)[:-1])
    if (more := len(ranking.order) - len(shown)) > 0:
        say(f"and {more} more; see --top")
