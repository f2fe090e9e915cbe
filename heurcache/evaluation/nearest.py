"""The baseline for a table's model: copy what won on the nearest measured problem."""

from collections.abc import Hashable, Sequence

import numpy as np

from heurcache._runtime.arrays import Floats
from heurcache.evaluation.judging import Outcome, outcome
from heurcache.families.base import Candidate, Family, Record, candidate_key, candidate_text
from heurcache.families.table.values import meaning
from heurcache.formats.records import is_usable, times_of

NEAREST = "nearest problem"

# Two problems that differ in a category, such as the data type or the device, are as far apart as
# if one of their sizes differed by this many doublings.
_CATEGORY_DISTANCE = 100.0
# This many neighbours are consulted. Those after the nearest place the candidates that it did not
# measure, or fill the later places of the ranking.
_NEIGHBOURS = 16
# If more pairs of problems than this would be compared, only some of the measured ones are used.
_MAX_PAIRS = 2**25


def judge_nearest(
    family: Family,
    measured: Sequence[Record],
    records: Sequence[Record],
    groups: Sequence[str] | None = None,
) -> list[Outcome]:
    """Return the outcome for each usable record, if it copies the nearest of `measured`.

    The distance between two problems is the number of doublings between their values, summed over
    their facts. If `groups` is given, `measured` and `records` are the same list, `groups` names
    each record's group, and a record may copy only from other groups.
    """
    if groups is None:
        group_numbers = np.arange(len(measured))
    else:
        _, group_numbers = np.unique(groups, return_inverse=True)
    sources = [index for index, record in enumerate(measured) if is_usable(record)]
    sources = sources[:: 1 + len(sources) * len(records) // _MAX_PAIRS]
    source_groups = group_numbers[sources]

    points = _coordinates(family, [*(measured[index] for index in sources), *records])
    source_points = np.ascontiguousarray(points[: len(sources)].T)
    outcomes = []
    for index, (record, point) in enumerate(zip(records, points[len(sources) :], strict=True)):
        if not is_usable(record):
            continue
        gaps = np.abs(source_points - point[:, None])
        distances = np.minimum(gaps, _CATEGORY_DISTANCE).sum(axis=0)
        if groups is not None:
            distances[source_groups == group_numbers[index]] = np.inf
        nearest = distances.argsort(kind="stable")[:_NEIGHBOURS]
        neighbours = [measured[sources[near]] for near in nearest if distances[near] < np.inf]
        outcomes.append(_outcome_of_copying(record, neighbours))
    return outcomes


def _outcome_of_copying(record: Record, neighbours: Sequence[Record]) -> Outcome:
    """Rank the nearest neighbour's candidates from fastest to slowest, then the next one's."""
    recorded = times_of(record)
    order: dict[Hashable, Candidate] = {}
    for neighbour in neighbours:
        for candidate in _fastest_first(neighbour):
            order.setdefault(candidate_key(candidate), candidate)
        if recorded and order.keys() >= recorded.keys():
            break
    if not recorded:
        return outcome(record, list(order.values()))
    unranked = dict(zip(recorded, record.candidates, strict=True))
    ranked = [unranked.pop(key) for key in order if key in unranked]
    ranked += sorted(unranked.values(), key=candidate_text)
    return outcome(record, ranked, open_pick=next(iter(order.values()), None))


def _fastest_first(record: Record) -> Sequence[Candidate]:
    """Return the candidates that ran. Those that tie keep the record's order."""
    if not record.times_ms:
        return record.candidates
    ran = sorted((time, index) for index, time in enumerate(record.times_ms) if time < np.inf)
    return [record.candidates[index] for _, index in ran]


def _coordinates(family: Family, records: Sequence[Record]) -> Floats:
    """Return one row for each record, with a column for each fact that varies among them.

    A number becomes its base-2 logarithm, computed by arcsinh so that zero and negative numbers
    have one too. Any other value gets a coordinate of its own, far from all the others.
    """
    all_facts = [family.facts(record.problem) for record in records]
    columns = []
    for name in dict.fromkeys(name for facts in all_facts for name in facts):
        values = [meaning(facts.get(name)) for facts in all_facts]
        coordinates = {}
        for number, value in enumerate(dict.fromkeys(values), 1):
            if type(value) in (int, float):
                coordinates[value] = np.arcsinh(value) / np.log(2)  # type: ignore[arg-type]
            else:
                coordinates[value] = 2 * _CATEGORY_DISTANCE * number
        if len(coordinates) > 1:
            columns.append([coordinates[value] for value in values])
    return np.array(columns, np.float32).reshape(len(columns), len(records)).T
