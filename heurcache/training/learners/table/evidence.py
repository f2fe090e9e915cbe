"""Forward selection of tilings: how much of a table's timings each cut or grid explains."""

import math
from collections.abc import Iterable
from typing import TypeVar

import numpy as np

from heurcache._runtime.arrays import Floats
from heurcache.formats.tables.table import Indexes
from heurcache.training.learners.table.roles import Columns, Doubles
from heurcache.training.learners.table.tiling import Cut, Grid

_Option = TypeVar("_Option", Cut, Grid)

# An option is taken if it explains this share of what is still unexplained.
_MIN_GAIN = 0.01
# Few problems explain much by chance, so an option must also explain this many problems' share.
_MIN_GAIN_IN_PROBLEMS = 6
# Losses, in log time, are cut off here. How far behind a slow configuration is does not matter.
_MAX_LOSS = 1.5

# The smooth terms are products of the principal components of the two sides.
_PROBLEM_COMPONENTS = 8
_SQUARED_PROBLEM_COMPONENTS = 4
_CONFIG_COMPONENTS = 24
_MAX_SMOOTH_TERMS = 400
_PAIRS_A_SMOOTH_TERM = 10


class Evidence:
    """A linear fit of the losses, to which the step-shaped features of cuts and grids are added.

    The fit starts with smooth terms: each side's logarithms and their products, which the network
    has anyway. The arguments are those of `discover`.
    """

    def __init__(
        self, problem: Columns, config: Columns, problem_of: Indexes, losses: Floats
    ) -> None:
        self._problem, self._config, self._problem_of = problem, config, problem_of
        self._pair_counts = np.maximum(np.bincount(problem_of), 1)
        self._min_gain = max(_MIN_GAIN, _MIN_GAIN_IN_PROBLEMS / len(self._pair_counts))
        # An orthonormal basis of the features that were taken, and what they leave of the losses.
        self._basis = np.zeros((len(problem_of), 0))
        capped_losses = np.minimum(losses[:, None], _MAX_LOSS, dtype=np.float64)
        self._residual = self._centred(capped_losses)[:, 0]
        self._add_features(_smooth_terms(problem.rows, config.rows))

    def ranked(self, options: Iterable[_Option]) -> list[_Option]:
        """Return the options, with those that would explain most first."""
        return sorted(options, key=self._gain, reverse=True)

    def take(self, option: Cut | Grid) -> None:
        """Add an option's features to the fit."""
        self._add_features(self._features_of(option))

    def take_best(self, options: Iterable[_Option]) -> _Option | None:
        """Take and return the option that explains most, if that is enough."""
        best = max(options, key=self._gain, default=None)
        if best is None or self._gain(best) <= self._min_gain * (self._residual @ self._residual):
            return None
        self.take(best)
        return best

    def _features_of(self, option: Cut | Grid) -> Doubles:
        """Return how full the last tile of a cut is, or the last wave of a grid."""
        if isinstance(option, Cut):
            tiles = self._tiles(option)
            return np.column_stack([np.log(tiles / np.ceil(tiles)), tiles % 1 == 0])
        waves = np.prod([np.ceil(self._tiles(cut)) for cut in option.cuts], axis=0) / option.units
        if option.batch is not None:
            waves = waves * self._problem.positive(option.batch)
        if option.split is not None:
            waves = waves * self._config.positive(option.split)
        log_fill = np.log(waves / np.ceil(waves))
        return np.column_stack([log_fill, log_fill * (waves > 1)])

    def _tiles(self, cut: Cut) -> Doubles:
        """Return the number of tiles along a cut, not rounded."""
        return self._problem.positive(cut.size) / self._config.positive(cut.tile)

    def _gain(self, option: Cut | Grid) -> float:
        directions = self._new_directions(self._features_of(option))
        return float(np.square(self._residual @ directions).sum())

    def _add_features(self, features: Doubles) -> None:
        directions = self._new_directions(features)
        self._basis = np.column_stack([self._basis, directions])
        self._residual = self._residual - directions @ (self._residual @ directions)

    def _new_directions(self, features: Doubles) -> Doubles:
        """Return an orthonormal basis of what `features` add to those that were taken."""
        centred = self._centred(features)
        return _orthonormal(centred - self._basis @ (self._basis.T @ centred))

    def _centred(self, features: Doubles) -> Doubles:
        """Subtract each problem's mean, since no ranking depends on it."""
        means = [np.bincount(self._problem_of, column) / self._pair_counts for column in features.T]
        means_by_problem = np.reshape(means, (-1, len(self._pair_counts))).T
        centred: Doubles = features - means_by_problem[self._problem_of]
        return centred


def _smooth_terms(problem_rows: Floats, config_rows: Floats) -> Doubles:
    pair_count = len(problem_rows)
    components = _principal_components(problem_rows, _PROBLEM_COMPONENTS)
    squares = components[:, :_SQUARED_PROBLEM_COMPONENTS] ** 2
    problem_terms = np.column_stack([np.ones(pair_count), components, squares])
    config_terms = _principal_components(config_rows, _CONFIG_COMPONENTS)
    products: Doubles = problem_terms[:, :, None] * config_terms[:, None, :]
    term_count = min(_MAX_SMOOTH_TERMS, pair_count // _PAIRS_A_SMOOTH_TERM)
    return products.reshape(pair_count, -1)[:, :term_count]


def _principal_components(rows: Floats, limit: int) -> Doubles:
    """Return the strongest components of the rows' logarithms, each with a variance of 1."""
    logs = np.log1p(np.abs(rows), dtype=np.float64)
    return _orthonormal(logs - logs.mean(axis=0))[:, :limit] * math.sqrt(len(rows))


def _orthonormal(matrix: Doubles) -> Doubles:
    """Return an orthonormal basis of the columns' span, with the strongest direction first."""
    strengths, directions = np.linalg.eigh(matrix.T @ matrix)
    kept = np.flatnonzero(strengths > 1e-8 * len(matrix))[::-1]
    basis: Doubles = matrix @ (directions[:, kept] / np.sqrt(strengths[kept]))
    return basis
