"""Which picks change from one model to another, and what that costs."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from heurcache.evaluation.judging import is_usable, judge, rank_each
from heurcache.families.base import Candidate, Problem, Record, candidate_key
from heurcache.model.model import Model
from heurcache.ranking.ranker import Ranker


class Change(NamedTuple):
    """A pick is `None` where a model has nothing to offer, and a time where none is recorded."""

    problem: Problem
    old: Candidate | None
    new: Candidate | None
    old_ms: float | None = None
    new_ms: float | None = None

    @property
    def cost(self) -> float | None:
        """New time / old time, less 1: inf if only the new pick failed, -1 if only the old."""
        if self.old_ms is None or self.new_ms is None:
            return None
        return 0.0 if self.old_ms == self.new_ms else self.new_ms / self.old_ms - 1


def changes(
    old: Model, new: Model, problems: Sequence[Problem], records: Sequence[Record]
) -> tuple[list[Change], int]:
    """Return the picks that differ, dearest first, and how many problems were compared.

    Where a record has times, the models choose among its candidates, so that both costs are known.
    """
    timed = [one for one in records if one.times_ms is not None and is_usable(one)]
    pairs = [
        Change(was.record.problem, was.pick, now.pick, was.measured_ms, now.measured_ms)
        for was, now in zip(judge(old, timed), judge(new, timed), strict=True)
    ]
    known = {_identity(one.problem) for one in timed}
    distinct = {_identity(one): one for one in (*problems, *(one.problem for one in records))}
    rest = [problem for identity, problem in distinct.items() if identity not in known]
    # A model that holds no candidates, as MIOpen's do not, chooses among the other's.
    picks = (
        _picks(model, rest, None if model.candidates else other.candidates or None)
        for model, other in ((old, new), (new, old))
    )
    pairs += [Change(*row) for row in zip(rest, *picks, strict=True) if row[1:] != (None, None)]
    changed = [pair for pair in pairs if pair.old != pair.new]
    changed.sort(key=lambda change: math.inf if change.cost is None else -change.cost)
    return changed, len(pairs)


def _identity(problem: Problem) -> Hashable:
    return problem if isinstance(problem, Hashable) else candidate_key(problem)


def _picks(
    model: Model, problems: Sequence[Problem], candidates: Sequence[Candidate] | None
) -> list[Candidate | None]:
    rankings = rank_each(Ranker(model), problems, candidates)
    return [None if ranking is None else ranking.best for ranking in rankings]
