"""What rankings and the times of other runs say about the candidates, before any is timed."""

import math
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np

from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput
from heurcache.ranking.ranking import Ranking, exclusions_of, unencodable_reasons
from heurcache.search.scores import Reals, is_time, scores_of, standardised
from heurcache.search.space import Space
from heurcache.search.surrogate import FeatureGroup, Surrogate, select_for_fit

MAX_PRIORS = 64

Prior = Ranking | Sequence[float | None] | Reals

# The initial weights of the feature that holds the mean of the priors' scores.
_MEAN_DISTANCE_WEIGHT = 0.06
_MEAN_LINEAR_WEIGHT = 0.2
# Each prior is a feature too, and all of those together share these initial weights.
_SHARED_DISTANCE_WEIGHT = 0.04
_SHARED_LINEAR_WEIGHT = 0.1

# The stand-in times of a ranking run from 1 for its first candidate to this for its last.
_SLOWEST_STAND_IN_TIME = 3
# These are for predicting the times that a prior lacks.
_FIT_STEPS = 8
_PREDICTION_BATCH = 4096
# A predicted score is capped at this share of the best measured one, so that it never leads.
_MAX_PREDICTED_SHARE = 0.95


class Guidance(NamedTuple):
    """All that a search takes from its priors."""

    # A surrogate that starts from the priors, or `None` if they favour no candidate.
    surrogate: Surrogate | None
    # The indexes of the candidates that a ranking's launch rules or errata exclude.
    excluded: set[int]


def read_priors(space: Space, priors: Iterable[Prior], random: np.random.Generator) -> Guidance:
    """Check the priors and combine them. Raises `InvalidInput`."""
    if isinstance(priors, Ranking):
        priors = [priors]
    if isinstance(priors, (str, bytes, Mapping)) or not isinstance(priors, Iterable):
        raise InvalidInput(f"prior must be a list of rankings or of times, not {brief(priors)}")
    all_scores = []
    excluded: set[int] = set()
    for position, prior in enumerate(priors):
        if position == MAX_PRIORS:
            raise InvalidInput(f"a search takes at most {MAX_PRIORS} priors")
        if isinstance(prior, Ranking):
            times = _stand_in_times(space, prior, f"prior {position}")
            excluded.update(exclusions_of(prior).among(space.candidates))
        else:
            times = _checked_times(space, prior, f"prior {position}")
        scores = _completed_scores(space, times, random)
        if scores.any():
            all_scores.append(scores)
    return Guidance(_surrogate_from(space, all_scores) if all_scores else None, excluded)


def _surrogate_from(space: Space, all_scores: Sequence[Reals]) -> Surrogate:
    """Use the priors' mean as the expected score, and each prior as one more feature.

    As features, the priors let the surrogate learn which of them resemble the present problem.
    """
    mean = standardised(np.mean(all_scores, axis=0))
    groups = [FeatureGroup(_as_column(mean), _MEAN_DISTANCE_WEIGHT, _MEAN_LINEAR_WEIGHT)]
    share = 1 / len(all_scores)
    weights = _SHARED_DISTANCE_WEIGHT * share, _SHARED_LINEAR_WEIGHT * share
    groups += [FeatureGroup(_as_column(scores), *weights) for scores in all_scores]
    return Surrogate([*space.features, *groups], mean)


def _as_column(scores: Reals) -> Any:
    return scores.astype(np.float32)[:, None]


def _checked_times(space: Space, prior: Any, label: str) -> Reals:
    """Return a prior's times, with NaN for unknown. Equal candidates get their fastest time."""
    if isinstance(prior, (str, bytes, Mapping)) or not isinstance(prior, Sized):
        raise InvalidInput(
            f"{label} must be a Ranking or a time for each candidate, not {brief(prior)}. "
            "Pass one prior as prior=[times]."
        )
    given = prior.tolist() if isinstance(prior, np.ndarray) else list(prior)  # type: ignore[call-overload]
    if len(given) != len(space):
        raise InvalidInput(f"{label} has {len(given)} times for {len(space)} candidates")
    for index, time in enumerate(given):
        if not (time is None or is_time(time) or _is_nan(time)):
            raise InvalidInput(
                f"{label} has {brief(time)} for candidate {index}: "
                "give a time above zero, None for unknown or inf for failed"
            )
    times = np.full(len(space), np.nan)
    np.fmin.at(times, space.first_equal, np.array(given, float))
    return times


def _is_nan(value: object) -> bool:
    return isinstance(value, (float, np.floating)) and math.isnan(value)


def _stand_in_times(space: Space, ranking: Ranking, label: str) -> Reals:
    """Return times that are in the ranking's order, since not every model predicts any.

    A candidate that the ranking lacks, or that its model cannot encode, gets NaN for unknown.
    """
    scores = np.full(len(space), np.nan)
    unencodable = unencodable_reasons(ranking)
    has_match = False
    for position, name, score in zip(ranking.order, ranking.names, ranking.scores, strict=True):
        if (index := space.index(name)) is not None:
            has_match = True
            scores[index] = np.nan if position in unencodable else score
    if not has_match:
        raise InvalidInput(f"{label} ranks other candidates, such as {brief(ranking.best)}")

    times = np.where(scores == -math.inf, math.inf, np.nan)
    is_ranked = np.isfinite(scores)
    count_ahead = np.searchsorted(np.sort(-scores[is_ranked]), -scores[is_ranked])
    share_ahead = count_ahead / max(1, len(count_ahead))
    # The square root spreads out the first places, where the order matters most.
    times[is_ranked] = 1 + (_SLOWEST_STAND_IN_TIME - 1) * np.sqrt(share_ahead)
    return times


def _completed_scores(space: Space, times: Reals, random: np.random.Generator) -> Reals:
    """Return a standardised score for every candidate, predicted where its time is unknown."""
    is_known = ~np.isnan(times)
    # The shuffle makes `select_for_fit` take a random sample of the slower candidates.
    known = random.permutation(np.flatnonzero(is_known))
    unknown = np.flatnonzero(~is_known)
    scores = np.zeros(len(times))
    scores[known] = scores_of(times[known])
    if not scores.any():
        # The known times are all equal. A candidate that ran is still a good place to start.
        scores[known] = np.where(np.isinf(times[known]), -1, 1)
    elif len(unknown):
        surrogate = Surrogate(space.features, space.prior_mean)
        fitted = known[select_for_fit(times[known])]
        surrogate.fit(fitted, scores[fitted], _FIT_STEPS)
        max_score = _MAX_PREDICTED_SHARE * scores[known].max()
        for batch in np.array_split(unknown, 1 + len(unknown) // _PREDICTION_BATCH):
            scores[batch] = np.minimum(surrogate.mean(batch), max_score)
    return standardised(scores)
