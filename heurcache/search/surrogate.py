"""A Gaussian process that predicts every candidate's score from the few that were timed.

The covariance of two candidates with the features x and y is

    amplitude * exp(-sum(distance_weights * (x - y)**2)) + sum(linear_weights * x * y) + 1

and each timing has some noise of its own. The whole is multiplied by a scale that has a closed
form. The other hyperparameters take a few steps of gradient ascent whenever there are new results,
so no single call pays for a whole optimisation.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from heurcache.search.normal import log_expected_improvement
from heurcache.search.scores import Indexes, Reals

# The cost of a fit is cubic in the number of results, so it sees at most this many.
MAX_FITTED = 128

_INITIAL_AMPLITUDE = 1.0
_INITIAL_NOISE = 0.004
_MIN_NOISE = 1e-4  # This keeps the covariance matrix invertible.
_MIN_VARIANCE = 1e-6
# The scale is estimated as if there were this many more results, all with a variance of 1.
_SCALE_PSEUDO_COUNT = 2
# With fewer results than this, the hyperparameters keep their initial values.
_MIN_RESULTS_TO_OPTIMISE = 8
_LEARNING_RATE = 0.25
_MAX_STEP = 0.5


class FeatureGroup(NamedTuple):
    """Columns of features that share their two weights, and the initial values of those."""

    columns: NDArray[np.float32]  # There is a row for each candidate.
    distance_weight: float
    linear_weight: float


class _Hyperparameters(NamedTuple):
    """The terms of the covariance, with a weight for each column of features."""

    distance_weights: Reals
    linear_weights: Reals
    amplitude: float
    noise: float


class Surrogate:
    """A model of the candidates' scores, which names them by index. Threads may not share it.

    `prior_mean` is the score that is expected of each candidate before any is timed. `fit` must be
    called before `mean` or `log_improvement`.
    """

    def __init__(self, groups: Sequence[FeatureGroup], prior_mean: Reals) -> None:
        candidate_count = len(prior_mean)
        if not groups:
            groups = [FeatureGroup(np.zeros((candidate_count, 1), np.float32), 1, 1)]
        self._features = np.hstack([group.columns for group in groups])
        self._features -= self._features.sum(axis=0, dtype=float) / max(1, candidate_count)
        widths = [group.columns.shape[1] for group in groups]
        self._group_of_column = np.repeat(range(len(groups)), widths)
        # The hyperparameters are optimised as one vector of logarithms, in this order.
        self._initial_logs = self._logs = np.log(
            [
                *(group.distance_weight for group in groups),
                *(group.linear_weight for group in groups),
                _INITIAL_AMPLITUDE,
                _INITIAL_NOISE,
            ]
        )
        self.prior_mean = prior_mean
        # The log marginal likelihood of the scores that were fitted last, up to a constant.
        self.log_likelihood = 0.0

    def fit(self, timed: Indexes, scores: Reals, steps: int) -> None:
        """Take `steps` steps towards better hyperparameters, and condition on the scores."""
        self._timed = timed
        self._best_score = float(scores.max())
        # Scores are standardised among the timed candidates, so a prior mean that varies more
        # than that among them is shrunk to match.
        self._prior_weight = 1 / max(1.0, float(self.prior_mean[timed].std()))
        residuals = scores - self._prior_weight * self.prior_mean[timed]
        self._offset = residuals.mean()
        residuals -= self._offset

        features = self._features_of(timed)
        if len(timed) >= _MIN_RESULTS_TO_OPTIMISE:
            for _ in range(steps):
                similarity, _ = self._condition(features, residuals)
                self._step_hyperparameters(features, similarity)
        _, covariance = self._condition(features, residuals)
        _, log_determinant = np.linalg.slogdet(covariance)
        count = len(timed) + _SCALE_PSEUDO_COUNT
        self.log_likelihood = -0.5 * (log_determinant + count * np.log(self._scale))

    def mean(self, candidates: Indexes) -> Reals:
        """Return the predicted score of each candidate."""
        return self._mean(candidates, self._cross_covariance(candidates, self._timed))

    def log_improvement(self, candidates: Indexes, pending: Indexes) -> Reals:
        """Return the logarithm of each candidate's expected improvement on the best score.

        The `pending` candidates are being timed now. They are assumed to turn out as predicted,
        which steers the next choice away from them.
        """
        observed, inverse, best_score = self._timed, self._inverse, self._best_score
        if len(pending):
            observed = np.concatenate([observed, pending])
            _, covariance = self._noisy_covariance(self._features_of(observed))
            inverse = np.linalg.inv(covariance)
            best_score = max(best_score, self.mean(pending).max())
        cross = self._cross_covariance(candidates, observed)
        hyperparameters = self._hyperparameters()
        linear_variance = self._features[candidates] ** 2 @ hyperparameters.linear_weights
        prior_variance = hyperparameters.amplitude + linear_variance + 1
        variance = prior_variance - np.einsum("ij,ij->i", cross @ inverse, cross)
        deviation = np.sqrt(np.maximum(variance, _MIN_VARIANCE) * self._scale)
        mean = self._mean(candidates, cross[:, : len(self._timed)])
        result: Reals = np.log(deviation) + log_expected_improvement(
            (mean - best_score) / deviation
        )
        return result

    def nearest(self, index: int, count: int) -> Indexes:
        """Return the `count` candidates that are most like one candidate, in no order."""
        features = self._features
        if len(features) <= count:
            return np.arange(len(features))
        weights = self._hyperparameters().distance_weights.astype(np.float32)
        # These are the squared distances, less a term that is the same for all of them.
        squared_norms = np.einsum("ij,ij,j->i", features, features, weights)
        distances = squared_norms - 2 * (features @ (features[index] * weights))
        return np.argpartition(distances, count)[:count]

    def _features_of(self, candidates: Indexes) -> Reals:
        return self._features[candidates].astype(float)

    def _hyperparameters(self) -> _Hyperparameters:
        values = np.exp(self._logs)
        amplitude, noise = values[-2:].tolist()
        distance_weights, linear_weights = values[:-2].reshape(2, -1)[:, self._group_of_column]
        return _Hyperparameters(distance_weights, linear_weights, amplitude, noise)

    def _condition(self, features: Reals, residuals: Reals) -> tuple[Reals, Reals]:
        """Solve for the residuals, and return what `_noisy_covariance` gave on the way."""
        similarity, covariance = self._noisy_covariance(features)
        self._inverse = np.linalg.inv(covariance)
        self._coefficients = self._inverse @ residuals
        squared_error = residuals @ self._coefficients
        self._scale = (squared_error + _SCALE_PSEUDO_COUNT) / (len(features) + _SCALE_PSEUDO_COUNT)
        return similarity, covariance

    def _mean(self, candidates: Indexes, cross_covariance: Reals) -> Reals:
        learnt = cross_covariance @ self._coefficients + self._offset
        mean: Reals = learnt + self._prior_weight * self.prior_mean[candidates]
        return mean

    def _similarity(self, left: Reals, right: Reals) -> Reals:
        """Return the squared exponential term for each pair of a left row and a right row."""
        weights, _, amplitude, _ = self._hyperparameters()
        # The square is expanded, so that the work is one matrix product and no copies.
        exponent: Reals = left @ (2 * weights * right).T
        exponent -= (left**2 @ weights - np.log(amplitude))[:, None]
        exponent -= right**2 @ weights
        return np.exp(exponent, out=exponent)

    def _cross_covariance(self, rows: Indexes, columns: Indexes) -> Reals:
        left, right = self._features_of(rows), self._features_of(columns)
        covariance = self._similarity(left, right)
        covariance += left @ (right * self._hyperparameters().linear_weights).T
        covariance += 1
        return covariance

    def _noisy_covariance(self, features: Reals) -> tuple[Reals, Reals]:
        """Return the similarity of timed candidates, and the covariance of their timings."""
        _, linear_weights, _, noise = self._hyperparameters()
        similarity = self._similarity(features, features)
        covariance = similarity + features @ (features * linear_weights).T + 1
        covariance[np.diag_indices_from(covariance)] += noise + _MIN_NOISE
        return similarity, covariance

    def _step_hyperparameters(self, features: Reals, similarity: Reals) -> None:
        """Take one step up the log posterior of the hyperparameters.

        The prior of each one's logarithm is normal, around its initial value and with a deviation
        of 1. Each `by_x` below is the derivative of the log likelihood with respect to x.
        """
        distance_weights, linear_weights, _, noise = self._hyperparameters()
        outer = np.outer(self._coefficients, self._coefficients)
        by_covariance = 0.5 * (outer / self._scale - self._inverse)
        by_log_similarity = by_covariance * similarity
        by_distance_weights = -2 * (
            by_log_similarity.sum(axis=1) @ features**2
            - (features * (by_log_similarity @ features)).sum(axis=0)
        )
        by_linear_weights = (features * (by_covariance @ features)).sum(axis=0)
        by_logs = np.concatenate(
            [
                np.bincount(self._group_of_column, distance_weights * by_distance_weights),
                np.bincount(self._group_of_column, linear_weights * by_linear_weights),
                [by_log_similarity.sum(), np.trace(by_covariance) * noise],
            ]
        )
        step = _LEARNING_RATE * (by_logs - (self._logs - self._initial_logs))
        self._logs = self._logs + np.clip(step, -_MAX_STEP, _MAX_STEP)


def select_for_fit(times: Reals) -> Indexes:
    """Return the positions of at most `MAX_FITTED` times: half the fastest, and half the latest."""
    if len(times) <= MAX_FITTED:
        return np.arange(len(times))
    half = MAX_FITTED // 2
    fastest_first = np.argsort(times, kind="stable")
    latest_of_others = np.sort(fastest_first[half:])[-half:]
    return np.concatenate([fastest_first[:half], latest_of_others])
