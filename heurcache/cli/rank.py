"""`heurcache rank`."""

import math
from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import Annotated, Any

import typer

from heurcache._runtime.text import mebibytes
from heurcache.cli import _miopen, _options, _problems, _rankers, _workloads
from heurcache.cli._output import complain, say, say_json, say_table
from heurcache.devices.names import Arch
from heurcache.errors import InvalidInput, InvalidProblem, NothingToRank
from heurcache.families.base import Candidate, Problem, candidate_text
from heurcache.ranking.explanation import Row
from heurcache.ranking.ranker import Ranker
from heurcache.ranking.ranking import Ranking, describe_confidence, rows_of

CONTEXT = _problems.PASTE_CONTEXT

_DEFAULT_TABLE_ROWS = 10
# This many problems are ranked together, and are printed before the next batch is ranked.
_BATCH_SIZE = 256


class Output(StrEnum):
    TABLE = "table"
    JSON = "json"


def command(
    problem: _problems.ProblemArgument = None,
    arch: _options.ArchOption = None,
    solver: _options.SolverOption = None,
    file: Annotated[
        str | None,
        typer.Option(
            "--file",
            metavar="F",
            help="Rank every problem in a log, list, ONNX file or profiler trace; - is stdin.",
        ),
    ] = None,
    size: _workloads.SizeOption = None,
    top: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Show the first N. Default: 10; in JSON, all."),
    ] = None,
    as_json: _options.JsonOption = False,
    output_format: Annotated[
        Output | None, typer.Option("--format", help="json is as --json.")
    ] = None,
    candidate: _problems.CandidateOption = None,
    candidates: _problems.CandidatesOption = None,
    max_workspace: _options.MaxWorkspaceOption = None,
    db: _rankers.DbOption = None,
    name: _miopen.NameOption = None,
    borrow: _options.BorrowOption = None,
    models: _options.ModelsOption = None,
    errata: _options.ErrataOption = None,
) -> None:
    """Rank the solvers, or one solver's configurations, for a problem.

    \b
    Examples:
      heurcache rank --arch MI300X "convfp16 -n 128 -c 64 -H 56 -W 56 -k 64 -p 1 -q 1 -F 1"
      heurcache rank --arch gfx950 --solver ConvHipImplicitGemmGroupFwdXdlops --file run.log --json
      heurcache rank --db ~/.config/miopen --file run.log
    """
    _problems.check_no_unknown_options(problem or ())
    if bool(problem) == (file is not None):
        raise InvalidInput("give either a PROBLEM or --file; see --help for an example")
    if as_json and output_format not in (None, Output.JSON):
        raise InvalidInput(f"--json and --format {output_format} contradict each other")
    sizes = _workloads.parse_sizes(size, [] if file is None else [file])
    limit = _options.size_in_bytes(max_workspace)
    installation = _rankers.named_installation(db, arch, name)
    ranker = _rankers.open_ranker(installation, arch, solver, borrow, models, errata)
    network, device = ranker.network, ranker.device.arch
    family = network.family
    given = _problems.candidates_from(candidate, candidates, network)
    problems: Sequence[Problem]
    if file is None:
        problems = family.parse(" ".join(problem or ()))
    else:
        problems = _workloads.read_problems(file, family, sizes)

    problems = _problems.as_run_on(device.name, problems, family)
    results = _rank_all(ranker, problems, given, limit)
    for number, (ranked, ranking) in enumerate(results):
        if as_json or output_format == Output.JSON:
            say_json(_document(family.to_json(ranked), device, solver, ranking, top))
            continue
        if number > 0:
            say()
        say(f"{family.text(ranked)} on {device}, by {network.file_name}")
        _say_ranking(ranking, top or _DEFAULT_TABLE_ROWS)


def _rank_all(
    ranker: Ranker,
    problems: Sequence[Problem],
    candidates: Sequence[Candidate] | None,
    max_workspace: int | None,
) -> Iterator[tuple[Problem, Ranking]]:
    """Yield each problem that can be ranked, with its ranking, and then note how many could not.

    A workload mixes directions, and a solver may serve only one of them. So a problem with nothing
    to rank is an error only if every problem is like that.
    """
    passed_over = 0
    first_error: NothingToRank | None = None
    for start in range(0, len(problems), _BATCH_SIZE):
        batch = problems[start : start + _BATCH_SIZE]
        answers = ranker.rank_each(batch, candidates, max_workspace)
        for problem, answer in zip(batch, answers, strict=True):
            if isinstance(answer, Ranking):
                yield problem, answer
            else:
                passed_over += 1
                first_error = first_error or answer
    if passed_over == len(problems):
        raise first_error or InvalidProblem("there is no problem to rank")
    if passed_over:
        complain(f"note: passed over {passed_over} of {len(problems)} problems, as: {first_error}")


def _document(
    problem: Problem, arch: Arch, solver: str | None, ranking: Ranking, top: int | None
) -> dict[str, Any]:
    caveats = ranking.caveats
    document: dict[str, Any] = {
        "problem": problem,
        "arch": arch.name,
        "solver": solver,
        "model": ranking.model,
        "in_domain": not caveats,
    }
    if caveats:
        document["caveats"] = caveats
    return document | {
        "measured": ranking.measured,
        "expected_slowdown": ranking.expected_slowdown,
        "candidates": [_candidate_document(row) for row in rows_of(ranking)[:top]],
    }


def _candidate_document(row: Row) -> dict[str, Any]:
    document = {
        "name": row.name,
        "score": row.score if math.isfinite(row.score) else None,
        "time_ms": row.time_ms,
        "workspace_bytes": row.workspace_bytes,
    }
    if row.reason:
        document["reason"] = row.reason
    return document


def _say_ranking(ranking: Ranking, top: int) -> None:
    if caveats := ranking.caveats:
        say(f"in domain: no; {'; '.join(caveats)}")
    else:
        say("in domain: yes")
    if outlook := describe_confidence(ranking):
        say(f"first pick: {outlook}")
    shown = rows_of(ranking)[:top]
    columns: dict[str, list[object]] = {
        "#": [*range(1, len(shown) + 1)],
        "score": [f"{row.score:.2f}" for row in shown],
        "time ms": ["-" if row.time_ms is None else f"{row.time_ms:.4f}" for row in shown],
    }
    if any(row.workspace_bytes is not None for row in shown):
        columns["workspace"] = [mebibytes(row.workspace_bytes) for row in shown]
    numeric = list(columns)
    columns["candidate"] = [
        candidate_text(row.name) + (f"  ({row.reason})" if row.reason else "") for row in shown
    ]
    say_table(list(columns), list(zip(*columns.values(), strict=True)), right=numeric)
    if (more := len(ranking.order) - len(shown)) > 0:
        say(f"and {more} more; see --top")
