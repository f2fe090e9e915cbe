"""`heurcache explain`."""

from heurcache.cli import _miopen, _options, _problems, _rankers
from heurcache.cli._output import say
from heurcache.errors import InvalidInput

CONTEXT = _problems.PASTE_CONTEXT


def command(
    problem: _problems.ProblemArgument = None,
    arch: _options.ArchOption = None,
    solver: _options.SolverOption = None,
    candidate: _problems.CandidateOption = None,
    candidates: _problems.CandidatesOption = None,
    max_workspace: _options.MaxWorkspaceOption = None,
    db: _rankers.DbOption = None,
    name: _miopen.NameOption = None,
    borrow: _options.BorrowOption = None,
    models: _options.ModelsOption = None,
    errata: _options.ErrataOption = None,
) -> None:
    """Say which model answers for a problem, what it drops, and why.

    \b
    Example:
      heurcache explain --arch gfx942 --errata errata.toml "conv -n 20 -c 64 -k 64 -F 1"
    """
    if not problem:
        raise InvalidInput("give a PROBLEM; see --help for an example")
    _problems.check_no_unknown_options(problem)
    installation = _rankers.named_installation(db, arch, name)
    ranker = _rankers.open_ranker(installation, arch, solver, borrow, models, errata)
    given = _problems.candidates_from(candidate, candidates, ranker.network)
    family = ranker.network.family
    problems = _problems.as_run_on(ranker.device.arch.name, family.parse(" ".join(problem)), family)
    limit = _options.size_in_bytes(max_workspace)
    rankings = ranker.rank_many(problems, given, limit)
    say("\n\n".join(ranking.explain() for ranking in rankings))
