"""Summing outcomes up as figures, and the held-out scores that a model's file keeps."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from heurcache.errors import InvalidInput
from heurcache.evaluation.fixed_order import FIXED_ORDER, best_fixed_order
from heurcache.evaluation.judging import Outcome, judge, judge_order
from heurcache.evaluation.nearest import NEAREST
from heurcache.families.base import Record
from heurcache.ranking.ranker import Ranker

STARTING_MODEL = "starting model"


class Figures(NamedTuple):
    """A summary of many outcomes. The field names are stored in model files.

    Each figure is a fraction, not a percentage. Those from `slowdown` onwards need times, and are
    `None` if the records name only winners. `Outcome` defines a slowdown, a speed and an open pick.
    """

    records: int
    # How often the winner is among the first 1, 3 or 5 candidates.
    top1: float
    top3: float
    top5: float
    in_domain: float
    slowdown: float | None = None  # The geometric mean of picked time / best time, less 1.
    open: float | None = None  # The mean speed of the open picks.
    speed: float | None = None
    speed_of_three: float | None = None
    p99_slowdown: float | None = None
    twice_as_slow: float | None = None  # How often the pick takes over twice the best time.
    time_error: float | None = None  # The median relative error of the pick's predicted time.

    @property
    def loss(self) -> float:
        """One number to compare models by, where lower is better.

        It is the slowdown if times are known, and otherwise the mean of the top-1 and top-5 miss
        rates.
        """
        if self.slowdown is None:
            return 1 - (self.top1 + self.top5) / 2
        return self.slowdown

    def loses_to(self, other: "Figures") -> bool:
        """Return whether these first picks are worse than the other's."""
        if self.slowdown is None or other.slowdown is None:
            return self.top1 < other.top1
        return self.slowdown > other.slowdown


def summarise(outcomes: Sequence[Outcome]) -> Figures:
    """Return the figures of these outcomes. Raises `InvalidInput` if there are none."""
    if not outcomes:
        raise InvalidInput("no record to score: one needs two or more times, or a tuned winner")
    places = np.array([outcome.winner_place for outcome in outcomes])
    figures = Figures(
        records=len(outcomes),
        top1=float(np.mean(places <= 1)),
        top3=float(np.mean(places <= 3)),
        top5=float(np.mean(places <= 5)),
        in_domain=float(np.mean([outcome.in_domain for outcome in outcomes])),
    )
    timed = [outcome for outcome in outcomes if outcome.slowdown is not None]
    if not timed:
        return figures
    slowdowns = np.array([outcome.slowdown for outcome in timed], float)
    open_speeds = np.array([outcome.open_speed for outcome in timed], float)
    speeds = np.array([outcome.speed for outcome in timed], float)
    speeds_of_three = np.array([outcome.speed_of_three for outcome in timed], float)
    log_errors = [
        abs(math.log(outcome.predicted_ms / outcome.measured_ms))
        for outcome in timed
        if outcome.predicted_ms and outcome.measured_ms and outcome.measured_ms < math.inf
    ]
    return figures._replace(
        slowdown=math.expm1(np.log1p(slowdowns).mean()),
        open=float(open_speeds.mean()),
        speed=float(speeds.mean()),
        speed_of_three=float(speeds_of_three.mean()),
        p99_slowdown=float(np.percentile(slowdowns, 99)),
        twice_as_slow=float(np.mean(speeds < 0.5)),
        time_error=float(np.median(np.expm1(log_errors))) if log_errors else None,
    )


def judge_held_out(
    ranker: Ranker, trained_on: Iterable[Record], held_out: Sequence[Record]
) -> tuple[list[Outcome], list[Outcome]]:
    """Return the outcomes on `held_out` of the model, and those of the best fixed order.

    The fixed order is fitted to `trained_on`, so that it has seen what the model has seen.
    """
    return judge(ranker, held_out), judge_order(best_fixed_order(trained_on), ranker, held_out)


def held_out_entry(
    data: str,
    outcomes: Sequence[Outcome],
    fixed_outcomes: Sequence[Outcome],
    method: str = "a fifth of the layers held out",
    nearest_outcomes: Sequence[Outcome] = (),
    start_outcomes: Sequence[Outcome] = (),
) -> dict[str, Any]:
    """Return one item of `Metadata.held_out`: a model's figures beside those of its baselines.

    `data` names the dataset. After cross-validation, pass the outcomes of all the folds together.
    `start_outcomes` are those of the model that training started from.
    """
    model, fixed = summarise(outcomes), summarise(fixed_outcomes)
    baselines = {FIXED_ORDER: fixed}
    if nearest_outcomes:
        baselines[NEAREST] = summarise(nearest_outcomes)
    if start_outcomes:
        baselines[STARTING_MODEL] = summarise(start_outcomes)
    entry = {
        "data": data,
        "method": method,
        "summary": _summary(model, baselines),
        "beats_fixed_order": model.loss < fixed.loss,
        "model": _rounded(model),
        "fixed_order": _rounded(fixed),
    }
    if nearest := baselines.get(NEAREST):
        entry |= {"loses_to_nearest": model.loses_to(nearest), "nearest": _rounded(nearest)}
    if start := baselines.get(STARTING_MODEL):
        entry["start"] = _rounded(start)
    return entry


def _summary(model: Figures, baselines: dict[str, Figures]) -> str:
    """Return one line with the model's two main figures, and each baseline's in brackets."""
    if model.slowdown is not None and baselines[FIXED_ORDER].slowdown is not None:
        headline = f"slowdown {model.slowdown:.1%}, open {model.open:.3f}"
        others = [f"{name} {b.slowdown:.1%}, {b.open:.3f}" for name, b in baselines.items()]
    else:
        headline = f"top-1 {model.top1:.1%}, top-5 {model.top5:.1%}"
        others = [f"{name} {b.top1:.1%}, {b.top5:.1%}" for name, b in baselines.items()]
    return f"{headline} ({'; '.join(others)})"


def _rounded(figures: Figures) -> dict[str, float]:
    return {name: round(value, 5) for name, value in figures._asdict().items() if value is not None}
