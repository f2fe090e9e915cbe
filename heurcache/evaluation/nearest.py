"""The simplest rival of a table's model: copy what won on the nearest measured problem."""

from collections.abc import Hashable, Sequence

import numpy as np

from heurcache._runtime.arrays import Floats
from heurcache.evaluation.judging import Outcome, is_usable, outcome, times_of
from heurcache.families.base import Candidate, Family, Record, candidate_key, candidate_text
from heurcache.families.table.values import meaning

NEAREST = "nearest problem"

_UNLIKE = 100.0  # Problems of another type or device are as far apart as this many doublings.
_CONSULTED = 16  # Later neighbours fill in what the nearest did not measure, or the later places.
_MOST_COMPARED = 2**25  # Pairs of problems; past it, the measured ones are thinned out.


def judge_nearest(
    family: Family,
    measured: Sequence[Record],
    records: Sequence[Record],
    groups: Sequence[str] | None = None,
) -> list[Outcome]:
    """Like `judge`. Distance is the sum, over the facts, of how many doublings lie between.

    With `groups`, both lists are the same, and a record may copy only from other groups.
    """
    numbers = np.arange(len(measured)) if groups is None else np.unique(groups, False, True)[1]
    usable = [i for i, one in enumerate(measured) if is_usable(one)]
    usable = usable[:: 1 + len(usable) * len(records) // _MOST_COMPARED]
    places = _places(family, [*(measured[i] for i in usable), *records])
    known, their_groups = np.ascontiguousarray(places[: len(usable)].T), numbers[usable]
    outcomes = []
    for index, (record, place) in enumerate(zip(records, places[len(usable) :], strict=True)):
        if not is_usable(record):
            continue
        distances = np.minimum(np.abs(known - place[:, None]), _UNLIKE).sum(axis=0)
        if groups is not None:
            distances[their_groups == numbers[index]] = np.inf
        near = [i for i in distances.argsort(kind="stable")[:_CONSULTED] if distances[i] < np.inf]
        outcomes.append(_copied(record, [measured[usable[i]] for i in near]))
    return outcomes


def _copied(record: Record, neighbours: Sequence[Record]) -> Outcome:
    wanted = times_of(record)
    order: dict[Hashable, Candidate] = {}
    for neighbour in neighbours:
        times = neighbour.times_ms or [0.0] * len(neighbour.candidates)
        for _, index in sorted((time, i) for i, time in enumerate(times) if time < np.inf):
            order.setdefault(candidate_key(one := neighbour.candidates[index]), one)
        if wanted and order.keys() >= wanted.keys():
            break
    if not wanted:
        return outcome(record, list(order.values()))
    own = dict(zip(wanted, record.candidates, strict=True))
    ranked = [own.pop(key) for key in order if key in own]
    ranked += sorted(own.values(), key=candidate_text)
    return outcome(record, ranked, next(iter(order.values()), None))


def _places(family: Family, records: Sequence[Record]) -> Floats:
    """Give a number its logarithm, and anything else a place of its own, far from all others."""
    facts = [family.facts(record.problem) for record in records]
    columns = []
    for name in dict.fromkeys(name for one in facts for name in one):
        values = [meaning(one.get(name)) for one in facts]
        distinct = dict.fromkeys(values)
        if len(distinct) > 1:
            places = {
                value: np.arcsinh(value) / np.log(2)  # type: ignore[arg-type]
                if type(value) in (int, float)
                else 2 * _UNLIKE * (number + 1)
                for number, value in enumerate(distinct)
            }
            columns.append([places[value] for value in values])
    return np.array(columns, np.float32).reshape(len(columns), len(records)).T
