"""What rankings and other runs' times say of the candidates, as features for a surrogate."""

import math
from collections.abc import Iterable, Mapping, Sequence, Sized
from numbers import Real
from typing import Any

import numpy as np

from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput
from heurcache.ranking.ranking import Ranking, unencodable_reasons
from heurcache.search.space import Space
from heurcache.search.surrogate import (
    Block,
    Reals,
    Surrogate,
    merits,
    standardised,
    worth_fitting,
)

MAX_PRIORS = 64

Prior = Ranking | Sequence[float | None] | Reals

# The weights, at first, of the priors' consensus and of all the single priors together.
_CONSENSUS_DISTANCE, _CONSENSUS_SLOPE = 0.06, 0.2
_EACH_DISTANCE, _EACH_SLOPE = 0.04, 0.1
_STEPS = 8
_ROWS_AT_ONCE = 4096


def informed(
    space: Space, priors: Iterable[Prior], random: np.random.Generator
) -> Surrogate | None:
    """Return a surrogate that starts from the priors, or `None` if they say nothing."""
    if isinstance(priors, Ranking):
        priors = [priors]
    if isinstance(priors, (str, bytes, Mapping)) or not isinstance(priors, Iterable):
        raise InvalidInput(f"prior must be a list of rankings or of times, not {brief(priors)}")
    opinions = []
    for place, prior in enumerate(priors):
        if place == MAX_PRIORS:
            raise InvalidInput(f"a search takes at most {MAX_PRIORS} priors")
        read = _of_ranking if isinstance(prior, Ranking) else _of_times
        opinion = _opinion(space, read(space, prior, f"prior {place}"), random)
        if opinion.any():
            opinions.append(opinion)
    if not opinions:
        return None
    consensus = standardised(np.mean(opinions, axis=0))
    share = 1 / len(opinions)
    blocks = [
        Block(consensus.astype(np.float32)[:, None], _CONSENSUS_DISTANCE, _CONSENSUS_SLOPE),
        *(
            Block(one.astype(np.float32)[:, None], _EACH_DISTANCE * share, _EACH_SLOPE * share)
            for one in opinions
        ),
    ]
    return Surrogate([*space.blocks, *blocks], consensus)


def is_time(value: object) -> bool:
    """Say whether this is a time in milliseconds, or inf."""
    return isinstance(value, (float, Real)) and not isinstance(value, bool) and float(value) > 0


def _of_times(space: Space, prior: Any, name: str) -> Reals:
    """Return the times with NaN for unknown."""
    if isinstance(prior, (str, bytes, Mapping)) or not isinstance(prior, Sized):
        raise InvalidInput(
            f"{name} must be a Ranking or a time for each candidate, not {brief(prior)}. "
            "Pass one prior as prior=[times]."
        )
    listed = prior.tolist() if isinstance(prior, np.ndarray) else list(prior)  # type: ignore[call-overload]
    if len(listed) != len(space.candidates):
        raise InvalidInput(f"{name} has {len(listed)} times for {len(space.candidates)} candidates")
    for place, time in enumerate(listed):
        if not (time is None or is_time(time) or time != time):
            raise InvalidInput(
                f"{name} has {brief(time)} for candidate {place}: "
                "give a time above zero, None for unknown or inf for failed"
            )
    times = np.full(len(listed), np.nan)
    np.fmin.at(times, space.first_equal, np.array(listed, float))
    return times


def _of_ranking(space: Space, ranking: Any, name: str) -> Reals:
    """Return stand-in times in its order, since not every model predicts any."""
    scores = np.full(len(space.candidates), np.nan)
    unknown, matched = unencodable_reasons(ranking), False
    for place, candidate, score in zip(ranking.order, ranking.names, ranking.scores, strict=True):
        if (index := space.index(candidate)) is not None:
            matched = True
            scores[index] = np.nan if place in unknown else score
    if not matched:
        raise InvalidInput(f"{name} ranks other candidates, such as {brief(ranking.best)}")
    times = np.where(scores == -math.inf, math.inf, np.nan)
    ranked = np.isfinite(scores)
    ahead = np.searchsorted(np.sort(-scores[ranked]), -scores[ranked])
    times[ranked] = 1 + 2 * np.sqrt(ahead / max(1, len(ahead)))
    return times


def _opinion(space: Space, times: Reals, random: np.random.Generator) -> Reals:
    """Return every candidate's standardised merit. That of an unknown one is predicted."""
    is_known = ~np.isnan(times)
    known, unknown = random.permutation(np.flatnonzero(is_known)), np.flatnonzero(~is_known)
    opinion = np.zeros(len(times))
    opinion[known] = merits(times[known])
    if not opinion.any():  # Nothing to compare, but one that ran is a place to start.
        opinion[known] = np.where(np.isinf(times[known]), -1, 1)
    elif len(unknown):
        surrogate = Surrogate(space.blocks, space.lean)
        fitted = known[worth_fitting(times[known])]
        surrogate.fit(fitted, opinion[fitted], _STEPS)
        for part in np.array_split(unknown, 1 + len(unknown) // _ROWS_AT_ONCE):
            # A guess does not outrank the best that was measured.
            opinion[part] = np.minimum(surrogate.mean(part), 0.95 * opinion[known].max())
    return standardised(opinion)
