"""Tables that keep only the runs that came close to the best, and so are lists of winners."""

import logging

from heurcache.families.base import Record, candidate_key
from heurcache.formats.base import Dataset

_CLOSE = 1.03
_LEAST_PROBLEMS = 10

_log = logging.getLogger(__name__)


def shortlisted(dataset: Dataset) -> Dataset:
    """Drop the times of such a table: among its rows any pick is good, which teaches nothing."""
    records = dataset.records
    if len(records) < _LEAST_PROBLEMS or not all(
        one.times_ms and max(one.times_ms) / _CLOSE < min(one.times_ms) for one in records
    ):
        return dataset
    lengths = [len(one.candidates) for one in records]
    distinct = {candidate_key(candidate) for one in records for candidate in one.candidates}
    # With one row a problem, the columns may have been mistaken; with all rows, everything tied.
    if max(lengths) < 2 or 2 * sum(lengths) > len(distinct) * len(records):
        return dataset
    _log.warning(
        "%s lists only runs within %.0f%% of their problem's best, so all count as winners",
        dataset.name,
        100 * (_CLOSE - 1),
    )
    return dataset._replace(records=list(map(as_winners, records)))


def as_winners(record: Record) -> Record:
    """Keep the runs that are close to the best, fastest first, without their times."""
    times = record.times_ms or ()
    bound = _CLOSE * min(times)
    close = sorted((time, index) for index, time in enumerate(times) if time < bound)
    return Record(record.problem, tuple(record.candidates[index] for _, index in close), None)
