"""Two functions of the standard normal distribution, for whole arrays.

They interpolate in a table, because numpy lacks them, and importing scipy would take longer than
most searches spend on choosing.
"""

from functools import cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_Reals = NDArray[np.float64]

_MAX_DEVIATIONS = 6
_TABLE_SIZE = 1201


class _Table(NamedTuple):
    z: _Reals
    cdf: _Reals
    log_improvement: _Reals


def normal_quantile(probabilities: _Reals) -> _Reals:
    """Return the value below which each share of the distribution lies."""
    table = _table()
    return np.interp(probabilities, table.cdf, table.z)


def log_expected_improvement(z: _Reals) -> _Reals:
    """Return log E[max(z + X, 0)], where X has the standard normal distribution.

    Beyond the table the result is not exact, but it keeps rising with `z`, so the order is right.
    """
    table = _table()
    below_table = np.minimum(z - table.z[0], 0)
    above_table = np.log1p(np.maximum(z - table.z[-1], 0))
    result: _Reals = np.interp(z, table.z, table.log_improvement) + below_table + above_table
    return result


@cache
def _table() -> _Table:
    normal = NormalDist()
    z = np.linspace(-_MAX_DEVIATIONS, _MAX_DEVIATIONS, _TABLE_SIZE)
    cdf = np.array([normal.cdf(value) for value in z.tolist()])
    pdf = np.array([normal.pdf(value) for value in z.tolist()])
    return _Table(z, cdf, np.log(z * cdf + pdf))
