"""Features of a problem alone or of a configuration alone."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from heurcache._runtime.arrays import Floats
from heurcache.training.terms import Linear, Scaled, Term, clip_each, join_sums

_DIVISORS = (2, 4, 8, 16, 32, 64, 128, 256)
# A column with few values gets a ramp between each two; any other gets a few between quantiles.
_FEW_VALUES = 32
_RAMPS = 8
_COMMON_SHARE = 0.03
_SAMPLED_ROWS = 20_000
_STEEP = 2.0**20  # A power of two, so that equal terms cancel exactly.
_LARGEST = 2.0**100


def side_features(
    rows: Floats, amounts: Sequence[int], *, sizes: bool, common: bool = False
) -> Scaled:
    """Give flags as they are, and each quantity as its logarithm and as ramps between its values.

    Ramps let the network treat each value that it saw on its own, and still put a new value
    between its neighbours. `sizes` adds divisibility. With `common`, ramps follow where the rows
    are dense, and each value that many rows have gets a flag.
    """
    varied = [place for place in amounts if np.ptp(rows[:, place]) > 0]
    flags = sorted(set(range(rows.shape[1])).difference(amounts))
    magnitudes = np.abs(rows[:, varied])
    floors = np.where(magnitudes > 0, magnitudes, np.inf).min(axis=0).clip(1 / _LARGEST) / 2
    logs = np.sign(rows[:, varied]) * np.log2(np.maximum(magnitudes / floors, 1))
    ramps = [
        (place, low, high - low)
        for place, column in enumerate(logs.T)
        for knots in [_knots(column, common)]
        for low, high in pairwise(knots)
    ]
    whole = [place for place in varied if sizes and _has_remainders(rows[:, place])]
    usual = [
        (place, value)
        for place in varied * common
        for value, count in zip(*np.unique(rows[:, place], return_counts=True), strict=True)
        if count > _COMMON_SHARE * len(rows)
    ]

    def derive(given: Term) -> Term:
        row = Linear.of(given, rows.shape[1])
        terms, steps = [row[flags] if flags else row[0] * 0], []
        if varied:
            values = row[varied] / floors
            both = join_sums([values, values * -1]).log_within(1, _LARGEST)
            log = both[range(len(varied))] - both[range(len(varied), len(both))]
            terms.append(log)
        if ramps:
            places, lows, widths = zip(*ramps, strict=True)
            steps.append((log[places] - lows) / widths)
        if whole:
            parts = row[np.repeat(whole, len(_DIVISORS)).tolist()] / np.tile(_DIVISORS, len(whole))
            steps.append((Linear.of(parts.ceil(), len(parts)) - parts) * _STEEP)
        if usual:
            flagged, equals = zip(*usual, strict=True)
            gaps = (row[flagged] - equals) * _STEEP
            steps += [gaps, gaps * -1]
        held = clip_each([(step, 0, 1) for step in steps]) if steps else []
        if usual:
            held[-2:] = [held[-2] + held[-1]]
        return join_sums([*terms, *held])

    if len(rows) > _SAMPLED_ROWS:
        extremes = [*rows.argmin(axis=0), *rows.argmax(axis=0)]
        return Scaled(derive, rows[[*range(0, len(rows), len(rows) // _SAMPLED_ROWS), *extremes]])
    return Scaled(derive, rows)


def _has_remainders(column: Floats) -> bool:
    """Among powers of two alone, divisibility says nothing that size does not."""
    return bool((column % 1 == 0).all() and (np.frexp(column)[0] > 0.5).any())


def _knots(column: Floats, by_rows: bool) -> list[float]:
    distinct = np.unique(column)
    if by_rows and len(distinct) > _RAMPS + 1:
        distinct = np.unique(np.quantile(column, np.linspace(0, 1, _RAMPS + 1)))
    elif len(distinct) > _FEW_VALUES:
        distinct = distinct[np.linspace(0, len(distinct) - 1, _RAMPS + 1).round().astype(int)]
    knots: list[float] = distinct.tolist()
    return knots
