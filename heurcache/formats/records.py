"""Questions about one measured record, which readers, evaluation and training all ask."""

import math
from collections.abc import Hashable

from heurcache.families.base import Candidate, Record, candidate_key


def is_usable(record: Record) -> bool:
    """Return whether the record can tell a good pick from a bad one.

    It can if it names a tuned winner, or if it compares two or more candidates of which at least
    one ran.
    """
    if record.times_ms is None:
        return True
    return len(record.times_ms) > 1 and min(record.times_ms) < math.inf


def winner_of(record: Record) -> Candidate:
    """Return the record's fastest candidate. If several tie, return the first of them."""
    if not record.times_ms:
        return record.candidates[0]
    return record.candidates[record.times_ms.index(min(record.times_ms))]


def times_of(record: Record) -> dict[Hashable, float]:
    """Return the record's times by `candidate_key`. A record of only a winner has none."""
    return dict(zip(map(candidate_key, record.candidates), record.times_ms or (), strict=False))
