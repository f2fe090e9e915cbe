"""Features of a problem alone, or of a configuration alone."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from heurcache._runtime.arrays import Floats
from heurcache.training.terms import Linear, Scaled, Term, clip_each, join_sums

_DIVISORS = (2, 4, 8, 16, 32, 64, 128, 256)
# A column with at most this many values gets a ramp between each two of them. Any other column
# gets `_RAMP_COUNT` ramps, between its quantiles.
_FEW_VALUES = 32
_RAMP_COUNT = 8
# A value is common if more than this share of the rows have it.
_COMMON_SHARE = 0.03
_MAX_SAMPLED_ROWS = 20_000
# The slope that turns a ramp into a step. It is a power of two, so that equal terms cancel exactly.
_STEP_SLOPE = 2.0**20
_MAX_MAGNITUDE = 2.0**100


def side_features(
    rows: Floats, amounts: Sequence[int], *, divisibility: bool, common_values: bool = False
) -> Scaled:
    """Give flags as they are, and each quantity as its logarithm and as ramps between its values.

    Ramps let the network treat each value that it saw on its own, and still put a new value
    between its neighbours. `divisibility` adds flags for whether a power of two divides a size.
    With `common_values`, the ramps lie where the rows are dense, and each common value gets a flag.
    """
    varied = [param for param in amounts if np.ptp(rows[:, param]) > 0]
    flags = sorted(set(range(rows.shape[1])).difference(amounts))
    # A logarithm is taken relative to half the least magnitude, so that 0 can have the log 0.
    magnitudes = np.abs(rows[:, varied])
    smallest = np.where(magnitudes > 0, magnitudes, np.inf).min(axis=0)
    log_units = smallest.clip(1 / _MAX_MAGNITUDE) / 2
    sample_logs = np.sign(rows[:, varied]) * np.log2(np.maximum(magnitudes / log_units, 1))
    ramps = _ramps(sample_logs, common_values)
    divided = [param for param in varied if divisibility and _has_remainders(rows[:, param])]
    common = _common_values(rows, varied) if common_values else []

    def derive(given: Term) -> Term:
        row = Linear.of(given, rows.shape[1])
        unclipped = [row[flags] if flags else row[0] * 0]
        slopes = []  # Each becomes a feature once it is clipped to between 0 and 1.
        if varied:
            logs = _signed_logs(row[varied] / log_units)
            unclipped.append(logs)
        if ramps:
            columns, starts, widths = zip(*ramps, strict=True)
            slopes.append((logs[columns] - starts) / widths)
        if divided:
            dividends = row[np.repeat(divided, len(_DIVISORS)).tolist()]
            quotients = dividends / np.tile(_DIVISORS, len(divided))
            slopes.append((Linear.of(quotients.ceil(), len(quotients)) - quotients) * _STEP_SLOPE)
        if common:
            params, values = zip(*common, strict=True)
            differences = (row[params] - values) * _STEP_SLOPE
            slopes += [differences, differences * -1]
        clipped = clip_each([(slope, 0, 1) for slope in slopes]) if slopes else []
        if common:
            is_below, is_above = clipped.pop(), clipped.pop()
            clipped.append(is_above + is_below)
        return join_sums([*unclipped, *clipped])

    return Scaled(derive, _sample(rows))


def _signed_logs(values: Linear) -> Linear:
    """Return log2 of each magnitude, with the value's sign. Magnitudes below 1 give 0."""
    width = len(values)
    logs = join_sums([values, values * -1]).log_within(1, _MAX_MAGNITUDE)
    return logs[range(width)] - logs[range(width, 2 * width)]


def _ramps(logs: Floats, by_density: bool) -> list[tuple[int, float, float]]:
    """Return the column, the start and the width of each ramp."""
    ramps = []
    for index, column in enumerate(logs.T):
        knots = np.unique(column)
        if by_density and len(knots) > _RAMP_COUNT + 1:
            knots = np.unique(np.quantile(column, np.linspace(0, 1, _RAMP_COUNT + 1)))
        elif len(knots) > _FEW_VALUES:
            knots = knots[np.linspace(0, len(knots) - 1, _RAMP_COUNT + 1).round().astype(int)]
        ramps += [(index, start, end - start) for start, end in pairwise(knots.tolist())]
    return ramps


def _common_values(rows: Floats, params: Sequence[int]) -> list[tuple[int, float]]:
    """Return each param with each of its common values."""
    common = []
    for param in params:
        values, counts = np.unique(rows[:, param], return_counts=True)
        common += [(param, value) for value in values[counts > _COMMON_SHARE * len(rows)]]
    return common


def _has_remainders(column: Floats) -> bool:
    """Say whether a column has only whole numbers, and not only powers of two.

    Among powers of two, divisibility tells nothing that the size does not.
    """
    mantissas, _ = np.frexp(column)
    return bool((column % 1 == 0).all() and (mantissas > 0.5).any())


def _sample(rows: Floats) -> Floats:
    """Thin out many rows, but keep those that hold a column's extremes."""
    if len(rows) <= _MAX_SAMPLED_ROWS:
        return rows
    evenly_spaced = range(0, len(rows), len(rows) // _MAX_SAMPLED_ROWS)
    return rows[[*evenly_spaced, *rows.argmin(axis=0), *rows.argmax(axis=0)]]
