"""Ranking a batch in which some problems may have no candidate to rank."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

from heurcache.errors import NothingToRank
from heurcache.families.base import Problem
from heurcache.ranking.ranking import Ranking

RankMany = Callable[[Sequence[Problem]], Sequence[Ranking]]


def rank_where_possible(
    rank_many: RankMany,
    problems: Sequence[Problem],
    kind_of: Callable[[Problem], Hashable] | None = None,
) -> list[Ranking | NothingToRank]:
    """Return each problem's ranking, or the error that says why it has nothing to rank.

    One such problem makes `rank_many` fail for its whole batch, so a batch that fails is split and
    tried again. Problems of one kind mostly fail or succeed together, so `kind_of` saves attempts.
    """
    try:
        return list(rank_many(problems))
    except NothingToRank as error:
        if len(problems) == 1:
            return [error.with_traceback(None)]
    answers: dict[int, Ranking | NothingToRank] = {}
    for indexes in _split(problems, kind_of):
        part = [problems[index] for index in indexes]
        answers.update(zip(indexes, rank_where_possible(rank_many, part, kind_of), strict=True))
    return [answers[index] for index in range(len(problems))]


def _split(
    problems: Sequence[Problem], kind_of: Callable[[Problem], Hashable] | None
) -> Sequence[Sequence[int]]:
    """Return the indexes of the parts into which a failed batch is split."""
    if kind_of is None:
        half = len(problems) // 2
        return [range(half), range(half, len(problems))]
    by_kind = defaultdict(list)
    for index, problem in enumerate(problems):
        by_kind[kind_of(problem)].append(index)
    if len(by_kind) > 1:
        return list(by_kind.values())
    # They are all of one kind, so probably all fail, and halving would only add attempts.
    return [[index] for index in range(len(problems))]
