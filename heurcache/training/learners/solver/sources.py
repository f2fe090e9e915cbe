"""Mixing the records of several sources, such as two versions of a database or two devices."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from heurcache.families.base import Record
from heurcache.families.conv.convolution import form_of
from heurcache.formats.records import times_of

Source = Sequence[Record]  # The records that came from one dataset.

# A source is sampled in proportion to its size to this power, so that a large source does not
# drown a small one.
_SIZE_EXPONENT = 0.7
# Two devices are compared only if both measured at least this many of the same problems.
_MIN_SHARED_PROBLEMS = 20
# With this many records of one dimension, direction and element width, the primary sources need no
# help from the others on such problems.
_ENOUGH_PRIMARY_RECORDS = 50


class DeviceComparison(NamedTuple):
    """How another device's measurements carry over to this device."""

    # The median of this device's best time / the other device's best time.
    time_ratio: float
    # The mean of log(time / best time) that the other device's winners have on this device. It is
    # `None`, and the ratio is 1, if the two devices share too few problems to tell.
    loss: float | None


def compare_devices(ours: Sequence[Record], theirs: Sequence[Record]) -> DeviceComparison:
    """Compare this device with another, on the problems that both have measured."""
    their_records = {record.problem: record for record in theirs}
    ratios, losses = [], []
    for record in ours:
        their_record = their_records.get(record.problem)
        if their_record is None:
            continue
        our_times, their_times = times_of(record), times_of(their_record)
        our_best = min(our_times.values())
        ratios.append(our_best / min(their_times.values()))
        ran_here = [name for name in their_times if our_times.get(name, math.inf) < math.inf]
        if ran_here:
            their_winner = min(ran_here, key=their_times.__getitem__)
            losses.append(math.log(our_times[their_winner] / our_best))
    if len(losses) < _MIN_SHARED_PROBLEMS:
        return DeviceComparison(time_ratio=1.0, loss=None)
    return DeviceComparison(float(np.median(ratios)), float(np.mean(losses)))


def flatten(sources: Iterable[Source]) -> list[Record]:
    return [record for source in sources for record in source]


def with_scaled_times(source: Source, ratio: float) -> Source:
    """Return the records with every time multiplied by `ratio`."""
    return [
        record._replace(times_ms=tuple(time * ratio for time in record.times_ms or ()))
        for record in source
    ]


def sampling_weights(sources: Sequence[Source]) -> NDArray[np.float64]:
    """Return each record's chance of being drawn into a batch. The chances sum to 1."""
    sizes = np.array([len(source) for source in sources], int)
    weights = np.repeat(sizes ** (_SIZE_EXPONENT - 1), sizes)
    return np.asarray(weights / weights.sum())


def secondary_mask(records: Sequence[Record], primary_count: int) -> NDArray[np.bool_]:
    """Mark the records whose answers the model should learn from, but should not give as its own.

    The first `primary_count` records are the primary ones. A later record is secondary if enough
    primary records are of its kind. If few are, it is the best evidence that there is, and is
    treated like a primary record.
    """
    kinds = [_coarse_kind(record) for record in records]
    primary_counts = Counter(kinds[:primary_count])
    is_secondary = np.array([primary_counts[kind] >= _ENOUGH_PRIMARY_RECORDS for kind in kinds])
    is_secondary[:primary_count] = False
    return is_secondary


def _coarse_kind(record: Record) -> tuple[int, str, str]:
    """Return the problem's dimension, direction and type, counting bf16 as fp16."""
    form = form_of(record.problem)
    return form.spatial_dim, form.direction, form.dtypes[0].replace("bf16", "fp16")
