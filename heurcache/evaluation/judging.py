"""What a model's picks, or those of a fixed order, would have cost on measured records."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from heurcache.errors import NothingToRank
from heurcache.families.base import Candidate, Record, candidate_key, candidate_text
from heurcache.formats.records import is_usable, times_of
from heurcache.ranking.ranker import Ranker
from heurcache.ranking.ranking import Ranking, margin_of


class Outcome(NamedTuple):
    """How well one record's candidates were ranked.

    A speed is the best recorded time divided by the time of the pick, so 1 is perfect and a pick
    that failed to run has speed 0. The fields that need times are `None` if the record names only
    a winner.
    """

    record: Record
    pick: Candidate | None
    winner: Candidate
    # The winner's place in the ranking, counted from 1. It is inf if the winner was not offered.
    winner_place: float
    # Picked time / best time, less 1. A pick that failed counts as the slowest run that succeeded.
    slowdown: float | None = None
    speed: float | None = None
    # The speed of the fastest among the first three candidates.
    speed_of_three: float | None = None
    # The speed of the "open" pick, which is made without being told the recorded candidates. It is
    # 0 if the record has no time for that pick.
    open_speed: float | None = None
    measured_ms: float | None = None
    predicted_ms: float | None = None
    in_domain: bool = True
    # How far the pick's score leads those of the other recorded candidates.
    margin: float = math.inf
    expected_slowdown: float | None = None


def outcome(
    record: Record,
    ranked: Sequence[Candidate],
    open_pick: Candidate | None = None,
    predicted_ms: float | None = None,
    in_domain: bool = True,
) -> Outcome:
    """Judge one ranking against one record.

    If the record has times, `ranked` is an order of its candidates. If it names only a winner,
    `ranked` is an order of all the candidates that were offered.
    """
    if record.times_ms is None:
        pick = ranked[0] if ranked else None
        place = _first_place_of(record.candidates, ranked)
        return Outcome(record, pick, record.candidates[0], place, in_domain=in_domain)
    times = times_of(record)
    ranked_ms = [times[candidate_key(candidate)] for candidate in ranked]
    best_ms, picked_ms = min(ranked_ms), ranked_ms[0]
    winner_index = ranked_ms.index(best_ms)
    open_ms = math.inf if open_pick is None else times.get(candidate_key(open_pick), math.inf)
    return Outcome(
        record,
        pick=ranked[0],
        winner=ranked[winner_index],
        winner_place=winner_index + 1,
        slowdown=min(picked_ms, slowest_success(ranked_ms)) / best_ms - 1,
        speed=best_ms / picked_ms,
        speed_of_three=best_ms / min(ranked_ms[:3]),
        open_speed=best_ms / open_ms,
        measured_ms=picked_ms,
        predicted_ms=predicted_ms,
        in_domain=in_domain,
    )


def judge(ranker: Ranker, records: Iterable[Record]) -> list[Outcome]:
    """Return the model's outcome for each usable record, in the records' order."""
    usable = list(filter(is_usable, records))
    open_rankings = _open_rankings(ranker, usable)
    outcomes: dict[int, Outcome] = {}

    for index, (record, ranking) in enumerate(zip(usable, open_rankings, strict=True)):
        if record.times_ms is not None:
            continue
        if ranking:
            outcomes[index] = outcome(record, ranking.names, in_domain=ranking.in_domain)
        else:
            outcomes[index] = outcome(record, [], in_domain=False)

    for candidates, indexes in _timed_records_by_candidates(usable):
        rankings = ranker.rank_many([usable[index].problem for index in indexes], candidates)
        for index, ranking in zip(indexes, rankings, strict=True):
            open_ranking, predicted = open_rankings[index], ranking.times_ms
            outcomes[index] = outcome(
                usable[index],
                ranking.names,
                open_pick=open_ranking.best if open_ranking else None,
                predicted_ms=predicted[0] if predicted else None,
                in_domain=ranking.in_domain,
            )._replace(margin=margin_of(ranking), expected_slowdown=ranking.expected_slowdown)
    return [outcomes[index] for index in range(len(usable))]


def judge_order(
    order: Sequence[Candidate], ranker: Ranker, records: Iterable[Record]
) -> list[Outcome]:
    """Return the outcomes of always preferring candidates in this order.

    To make the comparison fair, the order skips the candidates that `ranker` knows cannot serve a
    problem. The model's scores play no part.
    """
    places = {candidate_key(candidate): place for place, candidate in enumerate(order)}

    def in_fixed_order(candidates: Iterable[Candidate]) -> list[Candidate]:
        return sorted(candidates, key=lambda c: places.get(candidate_key(c), len(places)))

    usable = list(filter(is_usable, records))
    ranked_by_record: dict[int, list[Candidate]] = {}
    for candidates, indexes in _timed_records_by_candidates(usable):
        ranked_by_record.update(dict.fromkeys(indexes, in_fixed_order(candidates)))

    # Many problems are offered the same candidates, so each such set is sorted only once.
    ranked_by_set: dict[tuple[int, ...], list[Candidate]] = {(): []}
    outcomes = []
    for index, ranking in enumerate(_open_rankings(ranker, usable)):
        offered = tuple(sorted(ranking.order)) if ranking else ()
        if ranking and offered not in ranked_by_set:
            names = dict(zip(ranking.order, ranking.names, strict=True))
            ranked_by_set[offered] = in_fixed_order(names[number] for number in offered)
        open_order = ranked_by_set[offered]
        open_pick = open_order[0] if open_order else None
        outcomes.append(outcome(usable[index], ranked_by_record.get(index, open_order), open_pick))
    return outcomes


def rank_each(
    ranker: Ranker, problems: Sequence[object], candidates: Sequence[Candidate] | None = None
) -> list[Ranking | None]:
    """Return each problem's ranking, or `None` for a problem that has nothing to rank."""
    answers = ranker.rank_each(problems, candidates)
    return [None if isinstance(answer, NothingToRank) else answer for answer in answers]


def slowest_success(times: Iterable[float]) -> float:
    """Return the longest time among the runs that did not fail."""
    return max(time for time in times if time < math.inf)


def _first_place_of(winners: Iterable[Candidate], ranked: Sequence[Candidate]) -> float:
    """Return the best place, counted from 1, that any of the tied winners has; inf for none."""
    keys = set(map(candidate_key, winners))
    for place, candidate in enumerate(ranked, 1):
        if candidate_key(candidate) in keys:
            return place
    return math.inf


def _open_rankings(ranker: Ranker, records: Sequence[Record]) -> list[Ranking | None]:
    """Rank each record's problem without telling the model which candidates were recorded for it.

    A model that holds no candidates of its own is given every candidate that any record names.
    """
    if not records:
        return []
    candidates = None
    if not ranker.model.candidates:
        distinct = {
            candidate_key(candidate): candidate
            for record in records
            for candidate in record.candidates
        }
        candidates = sorted(distinct.values(), key=candidate_text)
    return rank_each(ranker, [record.problem for record in records], candidates)


def _timed_records_by_candidates(
    records: Sequence[Record],
) -> Iterator[tuple[list[Candidate], list[int]]]:
    """Yield each distinct set of candidates, with the indexes of the timed records that have it.

    The candidates are sorted by name. Files list the fastest candidate first, so if that order
    were kept, a model would win every tie between its scores.
    """
    groups: dict[frozenset[Hashable], list[int]] = defaultdict(list)
    for index, record in enumerate(records):
        if record.times_ms is not None:
            groups[frozenset(map(candidate_key, record.candidates))].append(index)
    for indexes in groups.values():
        yield sorted(records[indexes[0]].candidates, key=candidate_text), indexes
