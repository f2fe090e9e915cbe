"""Outcomes summed up as figures. docs/reference/evaluation.md defines each."""

import math
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from heurcache.errors import InvalidInput
from heurcache.evaluation.judging import Outcome, best_fixed_order, judge, judge_order
from heurcache.evaluation.nearest import NEAREST
from heurcache.families.base import Record
from heurcache.model.model import Model


class Figures(NamedTuple):
    """Fractions, not percentages. Those that need times are `None` for winners alone."""

    records: int
    top1: float
    top3: float
    top5: float
    in_domain: float
    slowdown: float | None = None
    open: float | None = None
    speed: float | None = None
    speed_of_three: float | None = None
    p99_slowdown: float | None = None
    twice_as_slow: float | None = None
    time_error: float | None = None

    @property
    def loss(self) -> float:
        """One number to compare by, lower being better: the slowdown, or the share of misses."""
        return 1 - (self.top1 + self.top5) / 2 if self.slowdown is None else self.slowdown

    def loses_to(self, other: "Figures") -> bool:
        """Say whether its first picks are the worse."""
        if self.slowdown is None or other.slowdown is None:
            return self.top1 < other.top1
        return self.slowdown > other.slowdown


def summarise(outcomes: Sequence[Outcome]) -> Figures:
    """Sum up outcomes, or raise `InvalidInput` if there are none."""
    if not outcomes:
        raise InvalidInput("no record to score: one needs two or more times, or a tuned winner")
    places = np.array([one.winner_place for one in outcomes])
    figures = Figures(
        records=len(outcomes),
        top1=float(np.mean(places <= 1)),
        top3=float(np.mean(places <= 3)),
        top5=float(np.mean(places <= 5)),
        in_domain=float(np.mean([one.in_domain for one in outcomes])),
    )
    timed = [one for one in outcomes if one.slowdown is not None]
    if not timed:
        return figures
    slowdowns, opens, speeds, of_three = np.array(
        [(one.slowdown, one.open_speed, one.speed, one.speed_of_three) for one in timed]
    ).T
    errors = [
        abs(math.log(one.predicted_ms / one.measured_ms))
        for one in timed
        if one.predicted_ms and one.measured_ms and one.measured_ms < math.inf
    ]
    return figures._replace(
        slowdown=math.expm1(np.log1p(slowdowns).mean()),
        open=float(opens.mean()),
        speed=float(speeds.mean()),
        speed_of_three=float(of_three.mean()),
        p99_slowdown=float(np.percentile(slowdowns, 99)),
        twice_as_slow=float(np.mean(speeds < 0.5)),
        time_error=float(np.median(np.expm1(errors))) if errors else None,
    )


def judge_held_out(
    model: Model, trained_on: Iterable[Record], held_out: Sequence[Record]
) -> tuple[list[Outcome], list[Outcome]]:
    """Return the outcomes of the model, and of the best fixed order for what it learnt from."""
    return judge(model, held_out), judge_order(best_fixed_order(trained_on), model, held_out)


def held_out_entry(
    data: str,
    outcomes: Sequence[Outcome],
    fixed_outcomes: Sequence[Outcome],
    method: str = "a fifth of the layers held out",
    nearest_outcomes: Sequence[Outcome] = (),
) -> dict[str, Any]:
    """Return an item of `Metadata.held_out`. To cross-validate, join the folds' outcomes."""
    ours, fixed = summarise(outcomes), summarise(fixed_outcomes)
    rivals = {"fixed order": fixed}
    if nearest_outcomes:
        rivals[NEAREST] = summarise(nearest_outcomes)
    is_timed = ours.slowdown is not None and fixed.slowdown is not None
    ours_text = "slowdown {:.1%}, open {:.3f}" if is_timed else "top-1 {:.1%}, top-5 {:.1%}"
    rival_text = "{} {:.1%}, {:.3f}" if is_timed else "{} {:.1%}, {:.1%}"
    pair = attrgetter("slowdown", "open") if is_timed else attrgetter("top1", "top5")
    others = "; ".join(rival_text.format(name, *pair(one)) for name, one in rivals.items())
    entry = {
        "data": data,
        "method": method,
        "summary": f"{ours_text.format(*pair(ours))} ({others})",
        "beats_fixed_order": ours.loss < fixed.loss,
        "model": _rounded(ours),
        "fixed_order": _rounded(fixed),
    }
    if near := rivals.get(NEAREST):
        entry |= {"loses_to_nearest": ours.loses_to(near), "nearest": _rounded(near)}
    return entry


def _rounded(figures: Figures) -> dict[str, float]:
    return {name: round(value, 5) for name, value in figures._asdict().items() if value is not None}
