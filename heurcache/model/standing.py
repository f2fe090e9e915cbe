"""From a network's scores to the final order: what can run, what was measured, and what is left.

Best first, the places go to:

1. the measured winner;
2. those that can run, by score, with any that the model does not know ahead of the last resort;
3. the last resort, unless it is known to win on such problems and so counts among the others;
4. those that were passed though they cannot run, or need too much workspace;
5. those that errata forbid or that cannot be encoded.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from heurcache.errors import NothingToRank
from heurcache.families.base import candidate_text
from heurcache.model.candidates import MISFIT_PENALTY, Offer
from heurcache.model.graph import Floats

# How far a candidate is moved past another, so that the scores still explain the order.
_STEP = 1.0
_UP = np.float32(np.inf)  # With a plain float, numpy 1 would take a float64 step, which is lost.


class Standing(NamedTuple):
    """`order` has indexes into the candidates and `scores` runs beside it; the dicts are by index.

    `dropped` has the model's own candidates that this problem's sizes keep from being offered.
    """

    order: NDArray[np.intp]
    scores: Floats
    reasons: dict[int, str]
    dropped: dict[int, str]
    measured: bool


def settle(offer: Offer, problem: Any, values: Floats, max_workspace: float | None) -> Standing:
    """Order one problem's candidates. Raises `NothingToRank` if none of the model's own is left."""
    scores = values[: len(offer.offsets)] + offer.offsets
    shown, reasons = offer.shown, offer.reasons
    unfit = _unfit(offer, problem, max_workspace)
    dropped = unfit if offer.is_own else {}
    if dropped:
        shown = np.array([index for index in shown.tolist() if index not in dropped], np.intp)
        if not len(shown):
            index, why = next(iter(dropped.items()))
            name = candidate_text(offer.names[index])
            raise NothingToRank(f"nothing to rank for {problem}: {name} {why}")
    elif unfit:
        scores[[index for index in unfit if index not in reasons]] -= MISFIT_PENALTY
        reasons = reasons | unfit
    if offer.last_resorts or offer.unknown:
        fit = [index for index in shown.tolist() if index not in reasons]
        unknown = [index for index in offer.unknown if index not in unfit]
        _place_the_doubtful(offer, problem, scores, fit, unknown)
    winner = offer.winner(problem)
    measured = winner is not None and winner not in reasons and winner in shown
    if measured:
        others = scores[shown[shown != winner]].max(initial=-np.inf)
        if scores[winner] <= others:
            scores[winner] = max(others + _STEP, np.nextafter(others, _UP))
    order = shown[(-scores[shown]).argsort(kind="stable")]
    return Standing(order, scores[order], reasons, dropped, measured)


def _unfit(offer: Offer, problem: Any, max_workspace: float | None) -> dict[int, str]:
    unfit = {index: why for index, test in offer.tests.items() if (why := test(problem))}
    if max_workspace is not None:
        network = offer.network
        for index in offer.shown.tolist():
            if index not in unfit and (index not in offer.reasons or index in offer.unknown):
                kernel = network.kernel(offer.names[index])
                if why := network.input.family.over_workspace(kernel, problem, max_workspace):
                    unfit[index] = why
    return unfit


def _place_the_doubtful(
    offer: Offer, problem: Any, scores: Floats, fit: list[int], unknown: list[int]
) -> None:
    resorts = [index for index in offer.last_resorts if index in fit]
    others = [index for index in fit if index not in resorts]
    if resorts and others and not offer.network.last_resort_may_lead(problem):
        scores[resorts] = np.minimum(scores[resorts], scores[others].min() - _STEP)
    if unknown and resorts:
        scores[unknown] = np.nextafter(scores[resorts].max(), _UP)
    elif unknown and len(fit) + len(unknown) < len(offer.shown):
        scores[unknown] = -MISFIT_PENALTY / 2
