"""Timings as the network learns from them: for each problem, a list of its configurations."""

from typing import NamedTuple

import numpy as np

from heurcache._runtime.arrays import Floats
from heurcache.formats.tables.table import Indexes
from heurcache.training.learners.table.measurements import Measurements

MAX_LIST_LENGTH = 64
# A problem with this key is foreign: it comes from another device, or from a starting model.
FOREIGN = ""
# The network's last input has this value for a foreign problem, and is 0 for any other. It lets
# the network learn where the two differ.
FOREIGN_INPUT = np.float32(2)
# A failed run counts as this much slower, in log time, than the slowest run of its problem.
_FAILURE_LOSS = 1.0


class Batch(NamedTuple):
    """Some problems' lists, laid end to end. Every field but `problems` has an entry a pair."""

    problems: Indexes
    problem_of: Indexes  # An index into `problems`.
    positions: Indexes  # The pair's position in its problem's list.
    pairs: Indexes  # Identifies the pair, as a number below `Lists.pair_count`.
    configs: Indexes
    losses: Floats  # The log of the pair's time over the best time of its problem.
    log_times: Floats  # NaN where the run failed, or the problem is foreign.


class Lists:
    """Each problem's timed pairs, fastest first.

    `usable` has the problems to draw batches from, which are those with a run that worked.
    """

    def __init__(self, data: Measurements) -> None:
        assert data.times_ms is not None
        self.is_foreign = np.array([FOREIGN in problem for problem in data.problems])
        self.pair_count = len(data.config_of)
        starts = data.starts()
        self._starts, self._lengths = starts[:-1], np.diff(starts)
        self.mean_length = float(np.minimum(self._lengths, MAX_LIST_LENGTH).mean())

        order = np.lexsort((data.times_ms, data.problem_of))
        self._configs = data.config_of[order]
        log_times = np.log(data.times_ms[order])
        log_times[np.isinf(log_times)] = np.nan
        best_log_times = log_times[self._starts]
        losses = log_times - best_log_times[data.problem_of]
        worst_losses = np.fmax.reduceat(losses, self._starts)[data.problem_of]
        losses = np.where(np.isnan(losses), worst_losses + _FAILURE_LOSS, losses)
        self._losses = losses.astype(np.float32)
        own_log_times = np.where(self.is_foreign[data.problem_of], np.nan, log_times)
        self._log_times = own_log_times.astype(np.float32)
        self.usable = self._balanced(np.flatnonzero(np.isfinite(best_log_times)))

    def batch(self, problems: Indexes, random: np.random.Generator) -> Batch:
        """Return these problems' lists. A long list is sampled, most densely near its best."""
        full_lengths = self._lengths[problems]
        lengths = np.minimum(full_lengths, MAX_LIST_LENGTH)
        problem_of = np.repeat(np.arange(len(lengths)), lengths)
        positions = np.arange(len(problem_of)) - (np.cumsum(lengths) - lengths)[problem_of]
        # The number of pairs skipped so far grows with the square of the position. It never
        # falls, so no pair is drawn twice.
        progress = ((positions + random.random(len(positions))) / lengths[problem_of]) ** 2
        skipped = (progress * (full_lengths - lengths + 1)[problem_of]).astype(np.intp)
        pairs = self._starts[problems][problem_of] + positions + skipped
        return Batch(
            problems,
            problem_of,
            positions,
            pairs,
            self._configs[pairs],
            self._losses[pairs],
            self._log_times[pairs],
        )

    def _balanced(self, problems: Indexes) -> Indexes:
        """Repeat the job's own problems until they are drawn as often as the foreign ones."""
        is_foreign = self.is_foreign[problems]
        repeats = max(1, is_foreign.sum() // max(1, (~is_foreign).sum()))
        return np.repeat(problems, np.where(is_foreign, 1, repeats))
