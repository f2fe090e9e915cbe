"""Predicting a problem's solver times from the nearest problems that MIOpen has measured.

This needs no training, so each Find informs the very next decision. The method is Gaussian-process
regression (kriging) on the logarithms of the times. It gives a weighted mean of the neighbours'
times, and an uncertainty that grows with the distance to them and with their disagreement. From the
two follows what the best-looking solver is expected to lose to the true winner.

Where there is a model, the regression is also run on the model's errors at the neighbours, and the
surer of the two answers counts. So a model helps for as long as the measurements agree with it.

The constants were chosen by replaying AMD's databases with tools/bench/replay.py.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from heurcache.families.conv.problem import ConvProblem

Vector = NDArray[np.float64]
TimesBySolver = Mapping[str, float]

MAX_NEIGHBOURS = 16

# Two problems at this distance have a correlation of 1/e. Doubling the channels is a distance of 1.
_LENGTH_SCALE = 6.0
# The covariance of two problems has three terms. One falls from 1 with their distance. These are
# the others: what all problems of a kind share, and the noise between two timings of one problem.
_SHARED_VARIANCE, _NOISE_VARIANCE = 0.5, 0.04
# The standard deviation of the log ratio of two solvers' times, before anything is measured, with
# no model and around a model's prediction. This belief weighs as much as `_PRIOR_WEIGHT` records.
_SPREAD_WITHOUT_MODEL, _SPREAD_AROUND_MODEL = 0.45, 0.22
_PRIOR_WEIGHT = 2
# A log ratio is capped at this, which is 4.5 times the winner's time. Otherwise the naive solver's
# wild ratios would swamp the variance.
_HOPELESS = 1.5
# A solver that Find could have listed and did not is given at least this log ratio.
_UNLISTED = 1.0


class Kind(NamedTuple):
    """Only problems of one kind inform each other, since the kind decides which solvers compete."""

    spatial_dim: int
    direction: str
    dtype: object
    layout: object
    variant: object  # Casts, TF32 and a fused bias.
    filter_1x1: bool
    grouped: bool


class Location(NamedTuple):
    """A problem's kind, and its coordinates among the problems of that kind."""

    kind: Kind
    coordinates: Vector


def locate(problem: ConvProblem) -> Location:
    """Return a problem's kind and coordinates, which are mostly weighted logarithms of its sizes.

    The distance between two problems is the sum of the differences between their coordinates.
    """
    facts = problem.facts()
    pixels = facts["batch"] * facts["out_d"] * facts["out_h"] * facts["out_w"]
    # Each pair is a size, and the distance that doubling it makes.
    weighted_sizes = (
        (facts["in_per_group"], 1),
        (facts["out_per_group"], 1),
        (facts["groups"], 1),
        (facts["fil_d"] * facts["fil_h"] * facts["fil_w"], 1),
        (facts["stride_d"] * facts["stride_h"] * facts["stride_w"], 1),
        (pixels, 0.5),
        (facts["batch"], 0.5),
        (facts["out_w"], 0.15),
        (facts["out_d"], 0.15),
        (min(facts["in_alignment"], 8), 0.5),
        (min(facts["out_alignment"], 8), 0.5),
    )
    coordinates = [weight * math.log2(size) for size, weight in weighted_sizes]
    coordinates += [1.0 * facts["dilated"], 0.3 * facts["padded"]]
    return Location(Kind._make(facts[name] for name in Kind._fields), np.array(coordinates))


@dataclass
class Neighbour:
    """One measured problem. `answers` remembers what our rules say of each solver for it."""

    problem: ConvProblem
    times_ms: TimesBySolver
    coordinates: Vector
    answers: dict[str, bool] = field(default_factory=dict)

    def could_run(self, solver: str, can_run: Callable[[str, ConvProblem], bool]) -> bool:
        """Say whether Find would have tried the solver on this problem, if the build has it."""
        if solver in self.times_ms:
            return True
        if solver not in self.answers:
            self.answers[solver] = can_run(solver, self.problem)
        return self.answers[solver]


class NeighbourIndex:
    """The measured problems of one build, by kind. It is not thread-safe."""

    def __init__(self) -> None:
        self._by_kind: dict[Kind, dict[ConvProblem, Neighbour]] = {}
        self._stacked: dict[Kind, tuple[list[Neighbour], Vector]] = {}

    def __bool__(self) -> bool:
        return bool(self._by_kind)

    def add(self, problem: ConvProblem, times_ms: TimesBySolver) -> None:
        """Add a measured problem, or replace its earlier times."""
        kind, coordinates = locate(problem)
        self._by_kind.setdefault(kind, {})[problem] = Neighbour(problem, times_ms, coordinates)
        self._stacked.pop(kind, None)

    def nearest(self, location: Location) -> list[Neighbour]:
        """Return up to `MAX_NEIGHBOURS` measured problems of the same kind, the nearest first."""
        kind = location.kind
        if kind not in self._by_kind:
            return []
        if kind not in self._stacked:
            members = list(self._by_kind[kind].values())
            self._stacked[kind] = members, np.array([member.coordinates for member in members])
        members, coordinates = self._stacked[kind]
        distances = np.abs(coordinates - location.coordinates).sum(axis=1)
        return [members[index] for index in distances.argsort(kind="stable")[:MAX_NEIGHBOURS]]


class Estimate(NamedTuple):
    """`log_ratios` holds each solver's expected log(its time / the pick's), the pick first.

    `expected_loss` is the share of time that the pick is expected to lose to the true winner.
    """

    log_ratios: dict[str, float]
    expected_loss: float
    uses_model: bool


def estimate(
    location: Location,
    solvers: Sequence[str],
    neighbours: Sequence[Neighbour],
    predicted_ms: Sequence[TimesBySolver] = (),
) -> Estimate:
    """Compare `solvers` on the problem at `location`.

    Each neighbour must have timed at least one of them, and could have run them all.
    `predicted_ms` holds a model's times for each neighbour, and last for the problem itself.
    """
    # The last column stands for any solver that we do not know of. It keeps a lone solver from
    # looking certain far away from where it was measured.
    measured = np.full((len(neighbours), len(solvers) + 1), _HOPELESS)
    measured[:, :-1] = _measured_log_ratios(neighbours, solvers)
    regression = _Regression(location, neighbours)
    spreads = np.full(measured.shape[1], _SPREAD_WITHOUT_MODEL)
    log_ratios, expected_loss = regression.predict(measured, np.zeros_like(spreads), spreads)
    uses_model = False
    if predicted_ms and all(any(name in times for name in solvers) for times in predicted_ms):
        predicted = np.full((len(predicted_ms), len(spreads)), np.nan)
        predicted[:, :-1] = _log_ratios(predicted_ms, solvers)
        spreads = np.where(np.isnan(predicted[-1]), spreads, _SPREAD_AROUND_MODEL)
        # For a solver that the model does not know, the neighbours' mean is the prediction.
        predicted = np.where(np.isnan(predicted), measured.mean(axis=0), predicted)
        corrected, loss = regression.predict(measured - predicted[:-1], predicted[-1], spreads)
        if loss < expected_loss:
            log_ratios, expected_loss, uses_model = corrected, loss, True
    order = log_ratios[:-1].argsort(kind="stable")
    behind_pick = (log_ratios - log_ratios[order[0]]).tolist()
    return Estimate({solvers[i]: behind_pick[i] for i in order}, expected_loss, uses_model)


class _Regression:
    """The weights that the neighbours get at one location, and the variance that is left."""

    def __init__(self, location: Location, neighbours: Sequence[Neighbour]) -> None:
        points = np.array([*(member.coordinates for member in neighbours), location.coordinates])
        distances = np.abs(points[:, None] - points).sum(axis=2)
        covariance = _SHARED_VARIANCE + np.exp(-distances / _LENGTH_SCALE)
        covariance += _NOISE_VARIANCE * np.eye(len(points))
        self._precision = np.linalg.inv(covariance[:-1, :-1])
        self._weights = self._precision @ covariance[-1, :-1]
        self._variance_left = covariance[-1, -1] - self._weights @ covariance[-1, :-1]

    def predict(self, errors: Vector, prior: Vector, spreads: Vector) -> tuple[Vector, float]:
        """Return each solver's log ratio here, and the expected loss of the one that looks best.

        `prior` is the belief before any measurement, `spreads` is its standard deviation, and
        `errors` has a row for each neighbour: what was measured, less the prior there.
        """
        log_ratios = prior + self._weights @ errors
        pick = int(log_ratios[:-1].argmin())
        # The more the neighbours' ratios to the pick differ, the wider the spread that they imply.
        against_pick = errors - errors[:, [pick]]
        squared_errors = (self._precision @ against_pick * against_pick).sum(axis=0)
        prior_variances = np.maximum(spreads, spreads[pick]) ** 2
        variances = (_PRIOR_WEIGHT * prior_variances + squared_errors) / (
            _PRIOR_WEIGHT + len(errors)
        )
        deviations = np.sqrt(variances * self._variance_left).tolist()
        gaps = (log_ratios - log_ratios[pick]).tolist()
        rivals = [index for index in range(len(gaps)) if index != pick]
        return log_ratios, sum(_expected_loss(gaps[i], deviations[i]) for i in rivals)


def _expected_loss(gap: float, deviation: float) -> float:
    """Return the mean of max(0, pick's time / rival's time - 1).

    The log of the rival's time over the pick's is normal, with the mean `gap`.
    """
    mean_ratio = math.exp(deviation**2 / 2 - gap)
    return mean_ratio * _normal_cdf(deviation - gap / deviation) - _normal_cdf(-gap / deviation)


def _normal_cdf(value: float) -> float:
    return math.erfc(-value / math.sqrt(2)) / 2


def _measured_log_ratios(neighbours: Sequence[Neighbour], solvers: Sequence[str]) -> Vector:
    ratios = _log_ratios([neighbour.times_ms for neighbour in neighbours], solvers)
    # Many builds list only the fastest solvers, so a missing solver was slower than all listed.
    unlisted = ratios.max(axis=1, keepdims=True, initial=_UNLISTED, where=ratios < _HOPELESS)
    return np.where(np.isnan(ratios), unlisted, ratios)


def _log_ratios(rows: Sequence[TimesBySolver], solvers: Sequence[str]) -> Vector:
    """Return log(time / best time) in each row for each solver, and NaN where it has no time."""
    logs = np.log([[times_ms.get(solver, math.nan) for solver in solvers] for times_ms in rows])
    return np.asarray(np.minimum(logs - np.fmin.reduce(logs, axis=1, keepdims=True), _HOPELESS))
