"""Which picks change from one model to another, and what the changes cost."""

import math
from collections.abc import Hashable, Sequence
from statistics import geometric_mean
from typing import NamedTuple

from heurcache.evaluation.judging import judge, rank_each
from heurcache.families.base import Candidate, Problem, Record, candidate_key
from heurcache.formats.records import is_usable
from heurcache.model.model import Model
from heurcache.ranking.ranker import Ranker


class Change(NamedTuple):
    """The two models' picks for one problem, and the recorded time of each.

    A pick is `None` if that model has nothing to offer, and a time is `None` if none is recorded.
    """

    problem: Problem
    old: Candidate | None
    new: Candidate | None
    old_ms: float | None = None
    new_ms: float | None = None

    @property
    def cost(self) -> float | None:
        """New time / old time, less 1.

        It is inf if only the new pick failed to run, and -1 if only the old one did.
        """
        if self.old_ms is None or self.new_ms is None:
            return None
        return 0.0 if self.old_ms == self.new_ms else self.new_ms / self.old_ms - 1


class TotalTime(NamedTuple):
    """The summed times of the changed picks, and the geometric mean of their relative change."""

    old_ms: float
    new_ms: float
    mean_change: float


def changes(
    old: Ranker, new: Ranker, problems: Sequence[Problem], records: Sequence[Record]
) -> tuple[list[Change], int]:
    """Return the picks that differ, the costliest first, and how many problems were compared.

    Where a record has times, both models choose among its candidates, so that both picks have a
    time. For every other problem, each model chooses among its own candidates.
    """
    timed = [record for record in records if record.times_ms is not None and is_usable(record)]
    compared = [
        Change(
            before.record.problem, before.pick, after.pick, before.measured_ms, after.measured_ms
        )
        for before, after in zip(judge(old, timed), judge(new, timed), strict=True)
    ]

    everything = [*problems, *(record.problem for record in records)]
    distinct = {_identity(problem): problem for problem in everything}
    has_times = {_identity(record.problem) for record in timed}
    untimed = [problem for identity, problem in distinct.items() if identity not in has_times]
    old_picks, new_picks = (
        _picks(old, untimed, other=new.model),
        _picks(new, untimed, other=old.model),
    )
    for problem, old_pick, new_pick in zip(untimed, old_picks, new_picks, strict=True):
        if old_pick is not None or new_pick is not None:
            compared.append(Change(problem, old_pick, new_pick))

    changed = [change for change in compared if change.old != change.new]
    changed.sort(key=lambda change: math.inf if change.cost is None else -change.cost)
    return changed, len(compared)


def total_time(changed: Sequence[Change]) -> TotalTime | None:
    """Sum up the changes in which both picks ran. Return `None` if there is no such change."""
    times = [
        (change.old_ms, change.new_ms)
        for change in changed
        if change.old_ms and change.new_ms and change.old_ms + change.new_ms < math.inf
    ]
    if not times:
        return None
    return TotalTime(
        old_ms=sum(old_ms for old_ms, _ in times),
        new_ms=sum(new_ms for _, new_ms in times),
        mean_change=geometric_mean(new_ms / old_ms for old_ms, new_ms in times) - 1,
    )


def _identity(problem: Problem) -> Hashable:
    """Return a dictionary key for a problem. A table's problem is a mapping, which is not one."""
    return problem if isinstance(problem, Hashable) else candidate_key(problem)


def _picks(ranker: Ranker, problems: Sequence[Problem], other: Model) -> list[Candidate | None]:
    """Return the model's pick for each problem.

    MIOpen's own models hold no candidates. Such a model chooses among those of the `other`.
    """
    candidates = other.candidates if other.candidates and not ranker.model.candidates else None
    rankings = rank_each(ranker, problems, candidates)
    return [None if ranking is None else ranking.best for ranking in rankings]
