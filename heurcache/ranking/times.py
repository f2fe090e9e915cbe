"""The predicted times of a ranking, made consistent with its order and with the hardware."""

import math
from typing import Any

from heurcache.ranking.eligibility import Eligibility
from heurcache.ranking.order import FinalOrder

# Clamping the log of a time to this keeps even a wild prediction positive and finite.
MAX_LOG_TIME = 80.0


def predict_times_ms(
    eligibility: Eligibility, problem: Any, final_order: FinalOrder
) -> list[float | None] | None:
    """Return the candidates' times, best first, with `None` for a candidate that has no score.

    The result as a whole is `None` if the model predicts no times.
    """
    network = eligibility.candidates.network
    if not network.has_times:
        return None
    order, values = final_order.order, final_order.values
    score_count = len(eligibility.names)
    log_times = [values[score_count + index] for index in order]
    if not -MAX_LOG_TIME < min(log_times) <= max(log_times) < MAX_LOG_TIME:
        log_times = [min(max(log_time, -MAX_LOG_TIME), MAX_LOG_TIME) for log_time in log_times]
    times: list[Any] = list(map(math.exp, log_times))

    unscored_places = []
    if penalties := eligibility.penalties:
        unscored_places = [
            place for place, index in enumerate(order) if penalties.get(index) == math.inf
        ]
    # A model of format 1 has always reported its raw predictions.
    if network.metadata.format > 1:
        _make_consistent(times, eligibility, problem, final_order, unscored_places)
    for place in unscored_places:
        times[place] = None
    return times


def _make_consistent(
    times: list[float],
    eligibility: Eligibility,
    problem: Any,
    final_order: FinalOrder,
    unscored_places: list[int],
) -> None:
    """Change `times` so that none beats the device's peak rates or a candidate ranked higher."""
    network, order = eligibility.candidates.network, final_order.order
    if final_order.promoted_as_measured:
        # The measured winner was at least as fast as any other candidate that can run.
        placed = zip(times, order, strict=True)
        times[0] = min(time for time, index in placed if index not in final_order.reasons)

    if eligibility.kernels:
        kernels = list(map(eligibility.kernels.__getitem__, order))
        floors = network.input.family.rules.min_times_ms(network.metadata.arch, kernels, problem)
    else:
        floors = [0.0] * len(times)
    for place in unscored_places:
        times[place] = floors[place] = 0.0  # Such a candidate must not affect those after it.

    # Scores are more reliable than times, so where the two disagree it is the time that moves.
    slowest = 0.0
    for place, floor in enumerate(floors):
        if times[place] > slowest:
            slowest = times[place]
        if floor > slowest:
            slowest = floor
        times[place] = slowest
