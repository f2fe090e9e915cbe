"""Calibration: how much time a pick is expected to lose, given how far its score leads."""

import math
from collections.abc import Sequence

import numpy as np

from heurcache.evaluation.judging import Outcome
from heurcache.model.metadata import LossCurve

_MIN_PICKS_PER_BIN = 40
_MAX_BINS = 20
_MAX_LOSS = 10.0  # A loss is log(picked time / best time).
_MARGIN, _LOSS = 0, 1  # The columns of a bin.


def calibrate(outcomes: Sequence[Outcome]) -> LossCurve | None:
    """Sort held-out picks into bins by their margin, and return each bin's margin and mean loss.

    Neighbouring bins are merged until the loss falls strictly as the margin grows, which is
    isotonic regression. Returns `None` if too few picks have times.
    """
    picks = sorted(
        (outcome.margin, min(_MAX_LOSS, math.log1p(outcome.slowdown)))
        for outcome in outcomes
        if outcome.slowdown is not None and math.isfinite(outcome.margin)
    )
    if len(picks) < _MIN_PICKS_PER_BIN:
        return None
    bins: list[np.ndarray] = []
    for next_bin in np.array_split(picks, min(_MAX_BINS, len(picks) // _MIN_PICKS_PER_BIN)):
        while bins and _mean_loss(next_bin) >= _mean_loss(bins[-1]):
            next_bin = np.concatenate([bins.pop(), next_bin])
        bins.append(next_bin)
    return LossCurve(
        margins=[round(float(np.median(rows[:, _MARGIN])), 3) for rows in bins],
        losses=[round(_mean_loss(rows), 5) for rows in bins],
    )


def _mean_loss(rows: np.ndarray) -> float:
    return float(rows[:, _LOSS].mean())
