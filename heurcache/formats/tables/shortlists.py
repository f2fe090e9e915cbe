"""Recognising shortlists: tables that keep only the runs that came close to each problem's best.

Every run in such a table is a good pick, so comparing their times teaches a model nothing. What the
table does show is which configurations made the list, so its runs are treated as winners.
"""

import logging
from collections.abc import Sequence

from heurcache.families.base import Record, candidate_key
from heurcache.formats.base import Dataset

_MAX_RATIO_TO_BEST = 1.03
_MIN_PROBLEMS = 10

_log = logging.getLogger(__name__)


def shortlisted(dataset: Dataset) -> Dataset:
    """If the dataset is a shortlist, return its runs as winners. Otherwise return it unchanged."""
    if not _is_shortlist(dataset.records):
        return dataset
    _log.warning(
        "%s lists only runs within %.0f%% of their problem's best, so all count as winners",
        dataset.name,
        100 * (_MAX_RATIO_TO_BEST - 1),
    )
    return dataset._replace(records=[as_winners(record) for record in dataset.records])


def as_winners(record: Record) -> Record:
    """Return a record of the runs that came close to the best, fastest first and without times."""
    times_ms = record.times_ms or ()
    limit_ms = _MAX_RATIO_TO_BEST * min(times_ms)
    close = [index for index, time_ms in enumerate(times_ms) if time_ms < limit_ms]
    close.sort(key=times_ms.__getitem__)
    return Record(record.problem, tuple(record.candidates[index] for index in close), None)


def _is_shortlist(records: Sequence[Record]) -> bool:
    if len(records) < _MIN_PROBLEMS or not all(map(_has_only_close_times, records)):
        return False
    # With a single row for each problem, the user may just have named the wrong columns.
    run_counts = [len(record.candidates) for record in records]
    if max(run_counts) < 2:
        return False
    # If over half of all possible rows are there, nothing was left out: the configurations tied.
    configs = {candidate_key(candidate) for record in records for candidate in record.candidates}
    return 2 * sum(run_counts) <= len(configs) * len(records)


def _has_only_close_times(record: Record) -> bool:
    if not record.times_ms:
        return False
    return max(record.times_ms) / _MAX_RATIO_TO_BEST < min(record.times_ms)
