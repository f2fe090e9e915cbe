"""The score that a search predicts in place of a time. A higher score is a faster candidate.

Times themselves are hard to model, because a few terrible ones would dominate the fit, and a
failure has no time at all.
"""

from numbers import Real

import numpy as np
from numpy.typing import NDArray

from heurcache.search.normal import normal_quantile

Reals = NDArray[np.float64]
Indexes = NDArray[np.intp]

# The weight of a candidate's rank in its score, where its speed has a weight of 1.
_RANK_WEIGHT = 0.6


def is_time(value: object) -> bool:
    """Say whether a value is a number above zero. That includes `inf`, which means a failure."""
    # `float` is listed first because testing for it is much faster than testing for `Real`.
    return isinstance(value, (float, Real)) and not isinstance(value, bool) and float(value) > 0


def scores_of(times: Reals) -> Reals:
    """Return a standardised score for each time.

    The score blends speed, which tells the fast candidates apart, with rank, which tells the slow
    ones apart. A failure, given as `inf`, has a speed of zero and the last rank.
    """
    if len(times) == 0 or times.min() == times.max():
        return np.zeros(len(times))
    _, distinct_index, counts = np.unique(times, return_inverse=True, return_counts=True)
    # Equal times share the middle of their ranks.
    share_faster = (np.cumsum(counts) - counts / 2)[distinct_index] / len(times)
    rank_score = standardised(-normal_quantile(share_faster))
    speed_score = standardised(times.min() / times)
    return standardised(speed_score + _RANK_WEIGHT * rank_score)


def standardised(values: Reals) -> Reals:
    """Shift and scale values to a mean of 0 and, unless all are equal, a deviation of 1."""
    result: Reals = (values - values.mean()) / (values.std() or 1)
    return result
