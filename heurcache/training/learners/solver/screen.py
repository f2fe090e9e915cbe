"""Applying MIOpen's rules for where a solver can run to many training records."""

import math
from collections.abc import Collection, Iterable
from itertools import compress

from heurcache.families.base import Record, Test
from heurcache.families.conv import solvers
from heurcache.families.conv.convolution import kind_of
from heurcache.families.conv.problem import ConvProblem
from heurcache.families.conv.solvers.needs import RULE_BITS
from heurcache.families.conv.solvers.table import SOLVERS

_MAX_TIME_MS = 1e30  # A longer time counts as a failed run.


def rule_kind(problem: ConvProblem) -> int:
    """Return the bits of the problem's kind that the solvers' rules depend on."""
    return kind_of(problem) & RULE_BITS


class Screen:
    """Answers `solvers.why_not` for one arch, and remembers what holds for a whole kind of problem.

    The rules of the `overruled` solvers are not applied.
    """

    def __init__(self, arch: str, overruled: Collection[str] = ()) -> None:
        self._arch = arch
        self._overruled = overruled
        self._verdicts: dict[tuple[int, str], str | Test | None] = {}

    def has_rules(self, solver: str) -> bool:
        """Return whether MIOpen's rules for this solver are known and are applied."""
        return solver in SOLVERS and solver not in self._overruled

    def for_kind(self, solver: str, problem: ConvProblem) -> str | Test | None:
        """Return the verdict on the solver for all problems of this problem's kind.

        It is a reason if the solver can run none of them, and `None` if it can run them all.
        Otherwise it is a function that returns the reason, or `None`, for one problem.
        """
        key = (rule_kind(problem), solver)
        if key not in self._verdicts:
            if self.has_rules(solver):
                self._verdicts[key] = solvers.screen(self._arch, solver, problem)
            else:
                self._verdicts[key] = None
        return self._verdicts[key]

    def why_not(self, solver: str, problem: ConvProblem) -> str | None:
        """Return why the solver cannot run the problem, or `None` if it can."""
        verdict = self.for_kind(solver, problem)
        return verdict(problem) if callable(verdict) else verdict

    def runnable(self, records: Iterable[Record]) -> list[Record]:
        """Return the records without the solvers that cannot run on this arch.

        A record in which no remaining solver ran successfully is dropped.
        """
        kept = []
        for record in records:
            problem, names, times = record
            can_run = [not self.why_not(str(name), problem) for name in names]
            if not all(can_run):
                times = tuple(compress(times or (), can_run))
                record = Record(problem, tuple(compress(names, can_run)), times)
            if times and min(times) < _MAX_TIME_MS:
                kept.append(record)
        return kept


def overruled(arch: str, records: Iterable[Record]) -> list[str]:
    """Return the solvers that ran where our copy of MIOpen's rules says that they cannot.

    Those rules are then wrong for the MIOpen that made the records, and the measurements win.
    """
    screen = Screen(arch)
    contradicted = set()
    for problem, names, times in records:
        for name, time in zip(map(str, names), times or (), strict=True):
            reason = screen.why_not(name, problem)
            if reason and time < math.inf and not solvers.old_records_may_break(reason):
                contradicted.add(name)
    return sorted(contradicted)
