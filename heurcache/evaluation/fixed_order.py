"""The simplest baseline for any model: one order of the candidates, used for every problem."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

from heurcache.evaluation.judging import slowest_success
from heurcache.families.base import Candidate, Record, candidate_key
from heurcache.formats.records import is_usable, winner_of

FIXED_ORDER = "fixed order"


def best_fixed_order(records: Iterable[Record]) -> list[Candidate]:
    """Return a good order of all the records' candidates.

    Where times are known, the order is built greedily from them. The candidates that this leaves
    over follow, by their mean loss and then by how often they won.
    """
    candidates: dict[Hashable, Candidate] = {}
    wins: Counter[Hashable] = Counter()
    # For each candidate, log(its time / best time) by the index of the timed record.
    losses: dict[Hashable, dict[int, float]] = defaultdict(dict)
    keys_by_record: list[list[Hashable]] = []
    for record in filter(is_usable, records):
        keys = list(map(candidate_key, record.candidates))
        candidates.update(zip(keys, record.candidates, strict=True))
        if record.times_ms is None:
            wins.update(keys)
            continue
        wins[candidate_key(winner_of(record))] += 1
        best, slowest = min(record.times_ms), slowest_success(record.times_ms)
        for key, time in zip(keys, record.times_ms, strict=True):
            losses[key][len(keys_by_record)] = math.log(min(time, slowest) / best)
        keys_by_record.append(keys)

    mean_loss = {key: sum(found.values()) / len(found) for key, found in losses.items()}
    rest = sorted(candidates, key=lambda key: (mean_loss.get(key, 0.0), -wins[key]))
    order = dict.fromkeys([*_greedy_order(losses, keys_by_record), *rest])
    return [candidates[key] for key in order]


def _greedy_order(
    losses: Mapping[Hashable, Mapping[int, float]], keys_by_record: Sequence[Sequence[Hashable]]
) -> list[Hashable]:
    """Repeatedly take the candidate whose mean loss is least on the records that are still open.

    A record is open until one of its candidates has been taken, because that candidate is then the
    order's pick for it, whatever comes later.
    """
    open_losses = {key: dict(found) for key, found in losses.items()}
    totals = {key: sum(found.values()) for key, found in losses.items()}
    order: list[Hashable] = []
    while remaining := [key for key, found in open_losses.items() if found]:
        taken = min(remaining, key=lambda key: totals[key] / len(open_losses[key]))
        order.append(taken)
        for record_index in list(open_losses[taken]):
            for key in keys_by_record[record_index]:
                totals[key] -= open_losses[key].pop(record_index, 0.0)
    return order
