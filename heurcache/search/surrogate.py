"""A Gaussian process that predicts candidates' merit from the few that were timed.

Its covariance is a squared exponential plus a linear term, each with a weight for each block of
features. The weights climb their posterior a step for each result, so no call pays for a whole fit.
"""

from collections.abc import Sequence
from functools import cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Reals = NDArray[np.float64]
Indexes = NDArray[np.intp]

# Results that one fit sees: the best half, and the latest. Its cost is cubic in them.
MOST_FITTED = 128

_RANK_WEIGHT = 0.6
_NOISE, _LEAST_NOISE = 0.004, 1e-4
_LEAST_TO_LEARN = 8
_RATE, _LONGEST_STEP = 0.25, 0.5
_NORMAL = NormalDist()


class Block(NamedTuple):
    """Columns of features that share their weights, and what those are at first."""

    columns: NDArray[np.float32]
    distance: float
    slope: float


def merits(times: Reals) -> Reals:
    """Return standardised merit: speed, which parts the fast, plus rank, which parts the slow.

    A failure, given as inf, has no speed and the last rank.
    """
    if not len(times) or times.min() == times.max():
        return np.zeros(len(times))
    _, place, counts = np.unique(times, return_inverse=True, return_counts=True)
    ahead = (np.cumsum(counts) - counts / 2)[place] / len(times)
    normal, shares, _ = _normal_tables()
    rank = standardised(-np.interp(ahead, shares, normal))
    return standardised(standardised(times.min() / times) + _RANK_WEIGHT * rank)


def standardised(values: Reals) -> Reals:
    result: Reals = (values - values.mean()) / (values.std() or 1)
    return result


class Surrogate:
    """Not for threads to share. `lean` is the merit expected of each candidate beforehand."""

    def __init__(self, blocks: Sequence[Block], lean: Reals) -> None:
        blocks = blocks or [Block(np.zeros((len(lean), 1), np.float32), 1, 1)]
        self._points = np.hstack([one.columns for one in blocks])
        self._points -= self._points.sum(axis=0, dtype=float) / max(1, len(lean))
        self._block_of = np.repeat(range(len(blocks)), [one.columns.shape[1] for one in blocks])
        weights = [*(one.distance for one in blocks), *(one.slope for one in blocks), 1, _NOISE]
        self._start = self._logs = np.log(weights)
        self.lean = lean
        self.evidence = 0.0  # The log likelihood of the merits last fitted, up to a constant.

    def fit(self, timed: Indexes, merit: Reals, steps: int) -> None:
        """Condition on these merits, after `steps` steps of the weights."""
        self._timed, self._best = timed, float(merit.max())
        # Merits are standardised among those timed, so a wide lean must shrink to their scale.
        self._trust = 1 / max(1.0, float(self.lean[timed].std()))
        residual = merit - self._trust * self.lean[timed]
        self._offset = residual.mean()
        residual -= self._offset
        points = self._points[timed].astype(float)
        for left in range(steps if len(timed) >= _LEAST_TO_LEARN else 0, -1, -1):
            near, covariance = self._own_covariance(points)
            self._inverse = np.linalg.inv(covariance)
            self._pull = self._inverse @ residual
            self._scale = (residual @ self._pull + 2) / (len(timed) + 2)
            if left:
                self._climb(points, near)
        spread = np.linalg.slogdet(covariance)[1]
        self.evidence = -0.5 * (spread + (len(timed) + 2) * np.log(self._scale))

    def mean(self, asked: Indexes) -> Reals:
        return self._mean(asked, self._covariance(asked, self._timed))

    def improvement(self, asked: Indexes, pending: Indexes) -> Reals:
        """Return the log of each one's expected gain on the best, were `pending` as predicted."""
        known, inverse, best = self._timed, self._inverse, self._best
        if len(pending):
            known = np.concatenate([known, pending])
            inverse = np.linalg.inv(self._own_covariance(self._points[known].astype(float))[1])
            best = max(best, self.mean(pending).max())
        cross = self._covariance(asked, known)
        _, slopes, height, _ = self._weights()
        prior = height + self._points[asked] ** 2 @ slopes + 1
        variance = prior - np.einsum("ij,ij->i", cross @ inverse, cross)
        deviation = np.sqrt(np.maximum(variance, 1e-6) * self._scale)
        lead = (self._mean(asked, cross[:, : len(self._timed)]) - best) / deviation
        normal, _, gains = _normal_tables()
        tail = np.minimum(lead - normal[0], 0) + np.log1p(np.maximum(lead - normal[-1], 0))
        result: Reals = np.log(deviation) + np.interp(lead, normal, gains) + tail
        return result

    def nearest(self, index: int, count: int) -> Indexes:
        """Return the candidates most like this one, in no order."""
        points, weights = self._points, self._weights()[0].astype(np.float32)
        if len(points) <= count:
            return np.arange(len(points))
        lengths = np.einsum("ij,ij,j->i", points, points, weights)
        return np.argpartition(lengths - 2 * (points @ (points[index] * weights)), count)[:count]

    def _weights(self) -> tuple[Reals, Reals, float, float]:
        weights = np.exp(self._logs)
        distances, slopes = weights[:-2].reshape(2, -1)[:, self._block_of]
        return distances, slopes, float(weights[-2]), float(weights[-1])

    def _mean(self, asked: Indexes, cross: Reals) -> Reals:
        mean: Reals = cross @ self._pull + self._offset + self._trust * self.lean[asked]
        return mean

    def _near(self, left: Reals, right: Reals) -> Reals:
        distances, _, height, _ = self._weights()
        exponent: Reals = left @ (2 * distances * right).T
        exponent -= (left**2 @ distances - np.log(height))[:, None]
        exponent -= right**2 @ distances
        return np.exp(exponent, out=exponent)

    def _covariance(self, rows: Indexes, columns: Indexes) -> Reals:
        left, right = self._points[rows].astype(float), self._points[columns].astype(float)
        covariance = self._near(left, right)
        covariance += left @ (right * self._weights()[1]).T
        covariance += 1
        return covariance

    def _own_covariance(self, points: Reals) -> tuple[Reals, Reals]:
        _, slopes, _, noise = self._weights()
        near = self._near(points, points)
        covariance = near + points @ (points * slopes).T + 1
        covariance.flat[:: len(points) + 1] += noise + _LEAST_NOISE
        return near, covariance

    def _climb(self, points: Reals, near: Reals) -> None:
        """Step up the marginal likelihood, under a standard normal prior on each log weight."""
        distances, slopes, _, noise = self._weights()
        by_covariance = 0.5 * (np.outer(self._pull, self._pull) / self._scale - self._inverse)
        by_near = by_covariance * near
        apart = by_near.sum(axis=1) @ points**2 - (points * (by_near @ points)).sum(axis=0)
        along = (points * (by_covariance @ points)).sum(axis=0)
        gradient = np.concatenate(
            [
                np.bincount(self._block_of, -2 * distances * apart),
                np.bincount(self._block_of, slopes * along),
                [by_near.sum(), np.trace(by_covariance) * noise],
            ]
        )
        step = _RATE * (gradient - (self._logs - self._start))
        self._logs = self._logs + np.clip(step, -_LONGEST_STEP, _LONGEST_STEP)


def worth_fitting(times: Reals) -> Indexes:
    """Return the places of the fastest times, and of the last others up to `MOST_FITTED`."""
    if len(times) <= MOST_FITTED:
        return np.arange(len(times))
    order = np.argsort(times, kind="stable")
    half = MOST_FITTED // 2
    return np.concatenate([order[:half], np.sort(order[half:])[-half:]])


@cache
def _normal_tables() -> tuple[Reals, Reals, Reals]:
    """Return values z, the normal distribution's share below each, and log E[max(z + N, 0)]."""
    normal = np.linspace(-6, 6, 1201)
    shares, heights = np.array([(_NORMAL.cdf(z), _NORMAL.pdf(z)) for z in normal.tolist()]).T
    return normal, shares, np.log(normal * shares + heights)
