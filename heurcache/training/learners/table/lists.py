"""Measurements as the network learns from them: for each problem, a list of candidates."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from heurcache._runtime.arrays import Floats
from heurcache.formats.tables.measurements import Measurements
from heurcache.formats.tables.table import Indexes

LONGEST_LIST = 64
# Among a problem's values, marks it as another device's or a starting model's.
FOREIGN = ""
# In log time. A failed run is this much behind the slowest.
_FAILURE_LOSS = 1.0


class Batch(NamedTuple):
    """Pair i is at place `places[i]` in the list of `problems[owners[i]]`."""

    problems: Indexes
    owners: Indexes
    places: Indexes
    pairs: Indexes  # Names the pair, from 0 up to `Lists.pair_count`.
    configs: Indexes
    losses: Floats  # The log of its time over its problem's best.
    log_times: Floats  # NaN where there is no time.


class Lists:
    """Each problem's pairs, fastest first."""

    def __init__(self, data: Measurements) -> None:
        assert data.times_ms is not None
        self.foreign = np.array([FOREIGN in problem for problem in data.problems])
        starts = data.starts()
        self._starts, self._lengths = starts[:-1], np.diff(starts)
        self.pair_count = len(data.config_of)
        order = np.lexsort((data.times_ms, data.problem_of))
        self._configs = data.config_of[order]
        logs = np.log(data.times_ms[order])
        logs[np.isinf(logs)] = np.nan
        losses = logs - logs[self._starts][data.problem_of]
        slowest = np.fmax.reduceat(losses, self._starts)[data.problem_of]
        self._losses = np.where(np.isnan(losses), slowest + _FAILURE_LOSS, losses).astype(
            np.float32
        )
        self._log_times = np.where(self.foreign[data.problem_of], np.nan, logs).astype(np.float32)
        self.usable = self._balanced(np.flatnonzero(np.isfinite(logs[self._starts])))
        self.mean_length = float(np.minimum(self._lengths, LONGEST_LIST).mean())

    def batch(self, problems: Indexes, random: np.random.Generator) -> Batch:
        """Return these problems' lists. A long one is sampled, most densely near its best."""
        whole = self._lengths[problems]
        lengths = np.minimum(whole, LONGEST_LIST)
        owners, places = _unrolled(lengths)
        spread = ((places + random.random(len(places))) / lengths[owners]) ** 2
        skipped = (spread * (whole - lengths + 1)[owners]).astype(np.intp)
        pairs = self._starts[problems][owners] + places + skipped
        found = self._configs[pairs], self._losses[pairs], self._log_times[pairs]
        return Batch(problems, owners, places, pairs, *found)

    def _balanced(self, problems: Indexes) -> Indexes:
        """Repeat the job's own problems until they are drawn as often as the foreign ones."""
        is_foreign = self.foreign[problems]
        repeats = max(1, is_foreign.sum() // max(1, (~is_foreign).sum()))
        return np.repeat(problems, np.where(is_foreign, 1, repeats))


def _unrolled(lengths: NDArray[np.intp]) -> tuple[Indexes, Indexes]:
    owners = np.repeat(np.arange(len(lengths)), lengths)
    return owners, np.arange(len(owners)) - (np.cumsum(lengths) - lengths)[owners]
