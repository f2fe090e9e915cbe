"""What a model's picks, or a fixed order's, would have cost on measured records."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from heurcache.errors import NothingToRank
from heurcache.families.base import Candidate, Record, candidate_key, candidate_text
from heurcache.model.model import Model
from heurcache.ranking.ranker import Ranker
from heurcache.ranking.ranking import Ranking, margin_of


class Outcome(NamedTuple):
    """One record's result. Speeds are best time / picked time, and `None` for winners alone."""

    record: Record
    pick: Candidate | None
    winner: Candidate
    winner_place: float  # From 1; inf if it was not offered.
    slowdown: float | None = None  # A pick that failed counts as the slowest run that did not.
    speed: float | None = None  # A pick that failed counts 0, here and below.
    speed_of_three: float | None = None
    open_speed: float | None = None
    measured_ms: float | None = None
    predicted_ms: float | None = None
    in_domain: bool = True
    margin: float = math.inf  # The pick's lead in score over the other recorded candidates.
    expected_slowdown: float | None = None


def is_usable(record: Record) -> bool:
    """Say whether a record can tell a good pick from a bad one."""
    return record.times_ms is None or (len(record.times_ms) > 1 and min(record.times_ms) < math.inf)


def winner_of(record: Record) -> Candidate:
    """Return the fastest candidate; of equals, the first."""
    times = record.times_ms or (0.0,)
    return record.candidates[times.index(min(times))]


def times_of(record: Record) -> dict[Hashable, float]:
    """Return a record's times by `candidate_key`; none for winners alone."""
    return dict(zip(map(candidate_key, record.candidates), record.times_ms or (), strict=False))


def outcome(
    record: Record,
    ranked: Sequence[Candidate],
    open_pick: Candidate | None = None,
    predicted_ms: float | None = None,
    in_domain: bool = True,
) -> Outcome:
    """Judge one ranking: of the recorded candidates, or of all where only the winner is known."""
    if record.times_ms is None:
        winners = set(map(candidate_key, record.candidates))
        found = (i for i, one in enumerate(ranked, 1) if candidate_key(one) in winners)
        winner, place = record.candidates[0], next(found, math.inf)
        return Outcome(record, ranked[0] if ranked else None, winner, place, in_domain=in_domain)
    times = times_of(record)
    in_order = [times[candidate_key(candidate)] for candidate in ranked]
    best, picked = min(in_order), in_order[0]
    open_time = math.inf if open_pick is None else times.get(candidate_key(open_pick), math.inf)
    return Outcome(
        record,
        pick=ranked[0],
        winner=ranked[in_order.index(best)],
        winner_place=in_order.index(best) + 1,
        slowdown=min(picked, _slowest(in_order)) / best - 1,
        speed=best / picked,
        speed_of_three=best / min(in_order[:3]),
        open_speed=best / open_time,
        measured_ms=picked,
        predicted_ms=predicted_ms,
        in_domain=in_domain,
    )


def judge(model: Model, records: Iterable[Record]) -> list[Outcome]:
    """Return the model's outcome for each usable record, in order."""
    usable = list(filter(is_usable, records))
    offers, ranker = _offers(model, usable), Ranker(model)
    outcomes: dict[int, Outcome] = {}
    for index, record in enumerate(usable):
        if record.times_ms is None:
            offer = offers[index]
            names, in_domain = (offer.names, offer.in_domain) if offer else ([], False)
            outcomes[index] = outcome(record, names, in_domain=in_domain)
    for candidates, indexes in _by_candidates(usable):
        rankings = ranker.rank_many([usable[i].problem for i in indexes], candidates)
        for index, ranking in zip(indexes, rankings, strict=True):
            offer, times = offers[index], ranking.times_ms
            outcomes[index] = outcome(
                usable[index],
                ranking.names,
                offer.best if offer else None,
                times[0] if times else None,
                ranking.in_domain,
            )._replace(margin=margin_of(ranking), expected_slowdown=ranking.expected_slowdown)
    return [outcomes[index] for index in range(len(usable))]


def judge_order(
    order: Sequence[Candidate], model: Model, records: Iterable[Record]
) -> list[Outcome]:
    """Like `judge` for a fixed order, which like `model` skips what cannot serve a problem."""
    places = {candidate_key(candidate): place for place, candidate in enumerate(order)}

    def arrange(candidates: Iterable[Candidate]) -> list[Candidate]:
        return sorted(candidates, key=lambda one: places.get(candidate_key(one), len(places)))

    usable = list(filter(is_usable, records))
    recorded: dict[int, list[Candidate]] = {}
    for candidates, indexes in _by_candidates(usable):
        recorded.update(dict.fromkeys(indexes, arrange(candidates)))
    offered: dict[tuple[int, ...], list[Candidate]] = {(): []}
    outcomes = []
    for index, (record, offer) in enumerate(zip(usable, _offers(model, usable), strict=True)):
        shown = tuple(sorted(offer.order)) if offer else ()
        if offer and shown not in offered:
            offered[shown] = arrange(
                one for _, one in sorted(zip(offer.order, offer.names, strict=True))
            )
        names = offered[shown]
        outcomes.append(outcome(record, recorded.get(index, names), names[0] if names else None))
    return outcomes


def best_fixed_order(records: Iterable[Record]) -> list[Candidate]:
    """Return one order for all problems: by wins, or greedily by time where times are known.

    Each greedy step takes the candidate that loses least on the records that no earlier one covers.
    """
    names: dict[Hashable, Candidate] = {}
    wins: Counter[Hashable] = Counter()
    losses: dict[Hashable, dict[int, float]] = defaultdict(dict)
    covers: list[list[Hashable]] = []
    for record in filter(is_usable, records):
        keys = list(map(candidate_key, record.candidates))
        names.update(zip(keys, record.candidates, strict=True))
        times = record.times_ms or (1.0,)
        best, slowest = min(times), _slowest(times)
        wins.update(keys if record.times_ms is None else [keys[times.index(best)]])
        if record.times_ms is not None:
            for key, time in zip(keys, times, strict=True):
                losses[key][len(covers)] = math.log(min(time, slowest) / best)
            covers.append(keys)
    totals = {key: sum(found.values()) for key, found in losses.items()}
    overall = {key: totals[key] / len(losses[key]) for key in totals}
    order: list[Hashable] = []
    while open_keys := [key for key in losses if losses[key]]:
        order.append(min(open_keys, key=lambda key: totals[key] / len(losses[key])))
        for index in list(losses[order[-1]]):
            for key in covers[index]:
                totals[key] -= losses[key].pop(index, 0.0)
    rest = sorted(names, key=lambda key: (overall.get(key, 0.0), -wins[key]))
    return [names[key] for key in dict.fromkeys(order + rest)]


def rank_each(
    ranker: Ranker, problems: Sequence[object], candidates: Sequence[Candidate] | None = None
) -> list[Ranking | None]:
    """Like `rank_many`, with `None` for a problem that leaves nothing to rank."""
    try:
        return list(ranker.rank_many(problems, candidates))
    except NothingToRank:
        if len(problems) == 1:
            return [None]
    half = len(problems) // 2
    parts = (problems[:half], problems[half:])
    return [ranking for part in parts for ranking in rank_each(ranker, part, candidates)]


def _offers(model: Model, records: Sequence[Record]) -> list[Ranking | None]:
    """Rank with no candidates given. A model that holds none gets all that the records name."""
    if not records:
        return []
    named = None
    if not model.candidates:
        distinct = {candidate_key(one): one for record in records for one in record.candidates}
        named = sorted(distinct.values(), key=candidate_text)
    return rank_each(Ranker(model), [record.problem for record in records], named)


def _by_candidates(records: Sequence[Record]) -> Iterator[tuple[list[Candidate], list[int]]]:
    """Group the timed records by their candidates, which come in the order of their names.

    Files list the fastest first, so in the files' order a model would win all its ties.
    """
    groups: dict[frozenset[Hashable], list[int]] = defaultdict(list)
    for index, record in enumerate(records):
        if record.times_ms is not None:
            groups[frozenset(map(candidate_key, record.candidates))].append(index)
    for indexes in groups.values():
        yield sorted(records[indexes[0]].candidates, key=candidate_text), indexes


def _slowest(times: Iterable[float]) -> float:
    return max(time for time in times if time < math.inf)
