"""The one definition of a ranking's final order.

From best to worst, the places go to:

1. The measured winner, if the model was trained on this very problem and the winner can run.
2. The candidates that can run, by score.
3. Kernels that may run but for which the model has no score.
4. The last resort, such as MIOpen's naive solver. Where it is known to win on such problems, it
   keeps its own score among those of step 2, and the kernels of step 3 go just ahead of it.
5. Candidates that the caller passed, although they lie outside the ranges that a table measured.
6. Candidates that the caller passed, although they cannot run or need too much workspace.
7. Candidates that errata forbid, or that cannot be encoded.

Every step works by changing scores, so the final scores always explain the final order. Equal
scores keep the order of the candidates. `first_pick.py` has faster ways to find the first place.
"""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from heurcache.errors import NothingToRank
from heurcache.families.base import candidate_text
from heurcache.ranking.eligibility import Eligibility
from heurcache.ranking.reasons import (
    CANNOT_RUN_PENALTY,
    GUESS_PENALTY,
    Reason,
    ReasonKind,
    reasons_of_kind,
)

# The gap in score that is left when one candidate is moved past another.
_SCORE_GAP = 1.0


class FinalOrder(NamedTuple):
    """One problem's candidates in order. Indexes are into `Eligibility.names`. Never changed."""

    # The candidates' indexes, best first.
    order: list[int]
    # The final score at each index, followed by any log times.
    values: "array[float]"
    reasons: dict[int, Reason]
    # The model's own candidates that this problem's sizes keep from being shown, with the cause.
    dropped: dict[int, str]
    # Whether the first candidate is first only because it is the measured winner.
    promoted_as_measured: bool


def order_candidates(
    eligibility: Eligibility, problem: Any, values: bytes, max_workspace: float | None
) -> FinalOrder:
    """Order one problem's candidates, given the model's float32 `values` for them.

    Raises `NothingToRank` if none of the model's own candidates is left.
    """
    scores = _with_penalties(eligibility, values)
    shown, reasons = eligibility.shown, eligibility.reasons
    dropped: dict[int, str] = {}

    unfit: dict[int, str] = {}
    if eligibility.tests or max_workspace is not None:
        unfit = _unfit_for_sizes(eligibility, problem, max_workspace)
    if unfit and eligibility.candidates.passed is None:
        dropped = unfit
        shown = [index for index in shown if index not in dropped]
        if not shown:
            index, cause = next(iter(dropped.items()))
            name = candidate_text(eligibility.names[index])
            raise NothingToRank(f"nothing to rank for {problem}: {name} {cause}")
    elif unfit:
        for index in unfit.keys() - reasons.keys():
            scores[index] -= CANNOT_RUN_PENALTY
        reasons = reasons | reasons_of_kind(ReasonKind.CANNOT_RUN, unfit)

    if eligibility.last_resorts or eligibility.unknown:
        runnable = [index for index in shown if index not in reasons] if reasons else shown
        _demote_last_resorts(eligibility, problem, scores, runnable)
        if eligibility.unknown:
            unknown = [index for index in eligibility.unknown if index not in unfit]
            _place_unknown_kernels(eligibility, scores, runnable, unknown)

    order = sorted(shown, key=scores.__getitem__, reverse=True)
    promoted = _promote_measured_winner(eligibility, problem, scores, order, reasons)
    return FinalOrder(order, scores, reasons, dropped, promoted)


def last_resort_may_lead(eligibility: Eligibility, problem: Any) -> bool:
    """Say whether the last resort is known to win on such problems.

    That it won on the model's arch says little about another arch that borrows the model.
    """
    network, device = eligibility.candidates.network, eligibility.candidates.device
    return network.metadata.arch == device.arch.name and network.last_resort_may_lead(problem)


def _with_penalties(eligibility: Eligibility, values: bytes) -> "array[float]":
    """Return a copy of the values that has a score for every name, less its penalty."""
    scores = array("f", values)  # For so few numbers, an array is far quicker than numpy.
    candidates = eligibility.candidates
    scored_count = len(candidates.catalog.names)
    if new_name_count := len(eligibility.names) - scored_count:
        # These placeholders become -inf below, since an unscored kernel's penalty is infinite.
        zeros = array("f", [0.0] * new_name_count)
        scores[scored_count:scored_count] = zeros
        if candidates.network.has_times:
            scores += zeros
    for index, penalty in eligibility.penalties.items():
        scores[index] -= penalty
    return scores


def _unfit_for_sizes(
    eligibility: Eligibility, problem: Any, max_workspace: float | None
) -> dict[int, str]:
    """Return the candidates that this problem's sizes or the workspace limit rule out, and why."""
    unfit = {index: why for index, test in eligibility.tests.items() if (why := test(problem))}
    if max_workspace is not None:
        network, rules = eligibility.candidates.network, eligibility.candidates.rules
        for index in eligibility.shown:
            may_run = index not in eligibility.reasons or index in eligibility.unknown
            if may_run and index not in unfit:
                kernel = network.kernel(eligibility.names[index])
                if why := rules.over_workspace(kernel, problem, max_workspace):
                    unfit[index] = why
    return unfit


def _demote_last_resorts(
    eligibility: Eligibility, problem: Any, scores: "array[float]", runnable: Sequence[int]
) -> None:
    """Lower each last resort's score below those of the other candidates that can run."""
    last_resorts = eligibility.last_resorts
    other_scores = [scores[index] for index in runnable if index not in last_resorts]
    if not other_scores:
        return
    ceiling = min(other_scores) - _SCORE_GAP
    for index in last_resorts:
        is_too_high = scores[index] > ceiling and index in runnable
        if is_too_high and not last_resort_may_lead(eligibility, problem):
            scores[index] = ceiling


def _place_unknown_kernels(
    eligibility: Eligibility, scores: "array[float]", runnable: Sequence[int], unknown: list[int]
) -> None:
    """Give the kernels that have no score one that puts them ahead of the last resort.

    Without a last resort, they still go ahead of any candidate that cannot run. If there is
    neither, they are in the right place already, and keep their score of -inf.
    """
    last_resort_scores = [scores[index] for index in eligibility.last_resorts if index in runnable]
    if last_resort_scores:
        score = _just_above(max(last_resort_scores))
    elif len(runnable) + len(unknown) < len(eligibility.shown):
        # Some candidate cannot run. This score is above that of any such candidate.
        score = -GUESS_PENALTY
    else:
        return
    for index in unknown:
        scores[index] = score


def _promote_measured_winner(
    eligibility: Eligibility,
    problem: Any,
    scores: "array[float]",
    order: list[int],
    reasons: dict[int, Reason],
) -> bool:
    """Move the measured winner to the front of `order`, and say whether it had to be moved."""
    leader = order[0]
    # Looking a winner up is slow, so the model's file lists hashes of the problems on which the top
    # score may not be the winner's. That list is of no use if a kernel without a score leads.
    if leader not in eligibility.unknown and not eligibility.may_hide_winner(problem):
        return False
    winner = eligibility.measured_winner(problem)
    if winner is None or winner == leader or winner in reasons or winner not in order:
        return False
    # In float32, adding the gap to a huge score may not change it.
    scores[winner] = max(scores[leader] + _SCORE_GAP, _just_above(scores[leader]))
    order.remove(winner)
    order.insert(0, winner)
    return True


def _just_above(score: float) -> float:
    """Return the next larger float32."""
    return float(np.nextafter(np.float32(score), np.float32(np.inf)))
