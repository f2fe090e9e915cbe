"""From a network's scores to the final order: what can run, what was measured, and what is left.

Best first, the places go to:

1. the measured winner;
2. those that can run, by score, with any that the model does not know ahead of the last resort;
3. the last resort, unless it is known to win on such problems and so counts among the others;
4. those that were passed though they lie outside what a table measured;
5. those that were passed though they cannot run, or need too much workspace;
6. those that errata forbid or that cannot be encoded.
"""

from array import array
from typing import Any, NamedTuple

import numpy as np

from heurcache.errors import NothingToRank
from heurcache.families.base import candidate_text
from heurcache.ranking.eligibility import MISFIT_PENALTY, Offer

# How far a candidate is moved past another, so that the scores still explain the order.
_STEP = 1.0


class Standing(NamedTuple):
    """`order` has indexes into the candidates. The rest is by index, and never changed.

    `values` are the final scores, and then any log times. `dropped` has the model's own candidates
    that this problem's sizes keep from being offered. `lifted` says that the first owes its place
    to having been measured.
    """

    order: list[int]
    values: "array[float]"
    reasons: dict[int, str]
    dropped: dict[int, str]
    lifted: bool


def first_of(offer: Offer, problem: Any, top: int, may_hide_winner: bool) -> int | None:
    """Return the first place of `settle`, given the top score; `None` if that needs the others."""
    winner = offer.winner(problem) if may_hide_winner else None
    first = top if winner is None else winner
    if offer.offsets[first] or ((test := offer.tests.get(first)) and test(problem)):
        return None
    if winner is None and first in offer.last_resorts:
        return None if offer.unknown or not _last_resort_may_lead(offer, problem) else first
    return first


def settle(offer: Offer, problem: Any, values: bytes, max_workspace: float | None) -> Standing:
    """Order one problem's candidates. Raises `NothingToRank` if none of the model's own is left."""
    scores = array("f", values)  # For so few numbers, far quicker than numpy.
    if further_count := len(offer.names) - offer.scored_count:
        blanks = array("f", bytes(4 * further_count))
        scores[offer.scored_count : offer.scored_count] = blanks
        if offer.network.has_times:
            scores += blanks
    for index, penalty in offer.penalties:
        scores[index] += penalty
    shown, reasons = offer.shown, offer.reasons
    unfit = (
        _unfit(offer, problem, max_workspace) if offer.tests or max_workspace is not None else {}
    )
    dropped = unfit if offer.is_own else {}
    if dropped:
        shown = [index for index in shown if index not in dropped]
        if not shown:
            index, why = next(iter(dropped.items()))
            name = candidate_text(offer.names[index])
            raise NothingToRank(f"nothing to rank for {problem}: {name} {why}")
    elif unfit:
        for index in unfit.keys() - reasons.keys():
            scores[index] -= MISFIT_PENALTY
        reasons = reasons | unfit
    order = sorted(shown, key=scores.__getitem__, reverse=True)
    if offer.unknown or (offer.last_resorts and not _ends_well(offer, order, scores, reasons)):
        fit = [index for index in order if index not in reasons] if reasons else order
        unknown = [index for index in offer.unknown if index not in unfit]
        if _place_the_doubtful(offer, problem, scores, fit, unknown):
            order = sorted(shown, key=scores.__getitem__, reverse=True)
    # The marks were made for the model's own order, in which no unknown candidate leads.
    may_hide_winner = order[0] in offer.unknown or offer.may_hide_winner(problem)
    winner = offer.winner(problem) if may_hide_winner else None
    if winner is None or winner == order[0] or winner in reasons or winner not in order:
        return Standing(order, scores, reasons, dropped, False)
    scores[winner] = max(scores[order[0]] + _STEP, _just_above(scores[order[0]]))
    order.remove(winner)
    return Standing([winner, *order], scores, reasons, dropped, True)


def _unfit(offer: Offer, problem: Any, max_workspace: float | None) -> dict[int, str]:
    unfit = {index: why for index, test in offer.tests.items() if (why := test(problem))}
    if max_workspace is not None:
        network = offer.network
        for index in offer.shown:
            if index not in unfit and (index not in offer.reasons or index in offer.unknown):
                kernel = network.kernel(offer.names[index])
                if why := offer.family.over_workspace(kernel, problem, max_workspace):
                    unfit[index] = why
    return unfit


def _last_resort_may_lead(offer: Offer, problem: Any) -> bool:
    """That it won such problems on one arch says little of another that borrows the model."""
    is_own_arch = offer.network.metadata.arch == offer.device.arch.name
    return is_own_arch and offer.network.last_resort_may_lead(problem)


def _ends_well(
    offer: Offer, order: list[int], scores: "array[float]", reasons: dict[int, str]
) -> bool:
    """Say whether the one last resort that is shown is well behind already, as it mostly is."""
    if reasons or offer.last_resorts != order[-1:]:
        return False
    return len(order) == 1 or scores[order[-1]] <= scores[order[-2]] - _STEP


def _place_the_doubtful(
    offer: Offer, problem: Any, scores: "array[float]", fit: list[int], unknown: list[int]
) -> bool:
    """Move last resorts and the unknown, and say whether any moved. `fit` is best first."""
    resorts = [index for index in offer.last_resorts if index in fit]
    moved = False
    if 0 < len(resorts) < len(fit):
        most = scores[next(index for index in reversed(fit) if index not in resorts)] - _STEP
        too_high = [index for index in resorts if scores[index] > most]
        if moved := bool(too_high) and not _last_resort_may_lead(offer, problem):
            for index in too_high:
                scores[index] = most
    if unknown and (resorts or len(fit) + len(unknown) < len(offer.shown)):
        above = [_just_above(scores[index]) for index in resorts]
        for index in unknown:
            scores[index] = max(above, default=-MISFIT_PENALTY / 2)
        moved = True
    return moved


def _just_above(score: float) -> float:
    return float(np.nextafter(np.float32(score), np.float32(np.inf)))
