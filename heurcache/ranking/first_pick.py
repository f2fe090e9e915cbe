"""Shortcuts to the first place of the final order.

Most callers read only `Ranking.best`, and finding it needs neither a sort nor the size tests of
any candidate but the leader. Each function here returns either the candidate that
`order_candidates` would put first, or `None` if only the full order can tell.
tests/ranking/test_first_pick.py holds them to that.
"""

import math
import struct
from collections.abc import Callable, Sequence
from operator import sub
from typing import Any

import numpy as np

from heurcache._runtime.arrays import Floats
from heurcache.ranking.eligibility import Eligibility
from heurcache.ranking.order import last_resort_may_lead

# Up to this many scores, Python's `max` beats numpy's `argmax`, and it does not release the GIL.
_MAX_SCORES_WITHOUT_NUMPY = 96
_FLOAT32_BYTES = 4


class FirstPicker:
    """Finds the first pick for the problems that share one eligibility. Threads may share it."""

    __slots__ = (
        "_contender_penalties",
        "_contenders",
        "_eligibility",
        "_is_penalised",
        "_penalties",
        "_unpack_contenders",
        "needs_full_check",
        "penalty_bytes",
    )

    def __init__(self, eligibility: Eligibility) -> None:
        self._eligibility = eligibility

        # What to subtract from each of the model's scores. A candidate that is not shown loses
        # infinity, so that one `argmax` can serve a batch of problems of different kinds.
        penalties = np.full(len(eligibility.names), np.inf, np.float32)
        penalties[eligibility.to_score] = 0
        penalties[list(eligibility.penalties)] = list(eligibility.penalties.values())
        self._penalties = penalties[: len(eligibility.candidates.catalog.names)]
        self.penalty_bytes = self._penalties.tobytes()

        # These have one byte for each candidate, since bytes are quicker to index than arrays.
        # Unless a candidate needs the full check, having the top score is enough to be first.
        self._is_penalised = (penalties != 0).tobytes()
        needs_full_check = penalties != 0
        needs_full_check[[*eligibility.tests, *eligibility.last_resorts]] = True
        self.needs_full_check = needs_full_check.tobytes()

        # The contenders are the candidates that have a finite score. If they are few, a `struct`
        # format reads just their scores out of a row of values.
        contenders = np.flatnonzero(np.isfinite(self._penalties))
        self._contenders: list[int] = []
        self._contender_penalties: list[float] = []  # It stays empty if they are all zero.
        self._unpack_contenders: Callable[[bytes], Sequence[float]] | None = None
        if 0 < len(contenders) <= _MAX_SCORES_WITHOUT_NUMPY:
            self._contenders = contenders.tolist()
            self._unpack_contenders = _unpacker(self._contenders)
            if self._penalties[contenders].any():
                self._contender_penalties = self._penalties[contenders].tolist()

    def pick(self, problem: Any, values: bytes) -> int | None:
        """Return the first pick; `None` if that needs the full order, or a score is not finite."""
        if self._unpack_contenders is not None:
            scores = self._unpack_contenders(values)
            if not math.isfinite(sum(scores)):
                return None
            if self._contender_penalties:
                scores = list(map(sub, scores, self._contender_penalties))
            top = self._contenders[scores.index(max(scores))]
        else:
            row = np.frombuffer(values, np.float32)
            if False in np.isfinite(row).tobytes():  # This is quicker than numpy's `all`.
                return None
            top = int((row[: len(self._penalties)] - self._penalties).argmax())
        may_hide_winner = self._eligibility.may_hide_winner(problem)
        if may_hide_winner or self.needs_full_check[top]:
            return self.check(problem, top, may_hide_winner)
        return top

    def check(self, problem: Any, top: int, may_hide_winner: bool) -> int | None:
        """Return the first pick, given the candidate with the top score; or else `None`."""
        eligibility = self._eligibility
        winner = eligibility.measured_winner(problem) if may_hide_winner else None
        first = top if winner is None else winner
        if self._is_penalised[first]:
            return None
        test = eligibility.tests.get(first)
        if test is not None and test(problem):
            return None
        if winner is None and first in eligibility.last_resorts:
            # An unknown kernel goes ahead of the last resort even where that may lead.
            may_lead = not eligibility.unknown and last_resort_may_lead(eligibility, problem)
            return first if may_lead else None
        return first


def pick_batch(
    eligibilities: Sequence[Eligibility],
    pickers: Sequence[FirstPicker],
    problems: Sequence[Any],
    values: Floats,
) -> list[int | None]:
    """Like `FirstPicker.pick` for each problem, with one `argmax` for all. `values` are finite."""
    # Joining bytes is far faster than stacking arrays.
    joined = b"".join([picker.penalty_bytes for picker in pickers])
    penalties = np.frombuffer(joined, np.float32).reshape(len(problems), -1)
    tops = (values[:, : penalties.shape[1]] - penalties).argmax(axis=1).tolist()

    may_hide_winner = _rows_that_may_hide_winner(eligibilities, problems)
    needs_full_check = [row for row, top in enumerate(tops) if pickers[row].needs_full_check[top]]
    picks: list[int | None] = tops.copy()
    for row in may_hide_winner.union(needs_full_check):
        picks[row] = pickers[row].check(problems[row], tops[row], row in may_hide_winner)
    return picks


def _rows_that_may_hide_winner(
    eligibilities: Sequence[Eligibility], problems: Sequence[Any]
) -> set[int]:
    """Like `Eligibility.may_hide_winner` for each problem, with one search for all the marks."""
    network = eligibilities[0].candidates.network
    if network.winners is None:
        return set()
    rows = {
        row
        for row, eligibility in enumerate(eligibilities)
        if not eligibility.winner_filter_is_valid
    }
    if len(rows) < len(problems):
        rows.update(network.winners.marked(map(network.marked_row, problems)).tolist())
    return rows


def _unpacker(indexes: Sequence[int]) -> Callable[[bytes], Sequence[float]]:
    """Return a function that reads the float32 values at these ascending indexes."""
    layout = ""
    next_index = 0
    for index in indexes:
        skipped_bytes = _FLOAT32_BYTES * (index - next_index)
        layout += f"{skipped_bytes}xf"
        next_index = index + 1
    return struct.Struct(layout).unpack_from
