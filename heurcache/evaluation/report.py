"""An evaluation as one self-contained HTML page."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from heurcache._runtime.text import printable
from heurcache.evaluation import page
from heurcache.evaluation.comparison import FIXED_ORDER, Evaluation

_MOST_POINTS = 5000
_TOP_K = range(1, 11)

_LEGEND = (
    "Slowdown is the geometric mean of picked time / best time, less 1, among the recorded "
    "candidates. Open is the mean of best time / picked time with no candidates given, where a "
    "pick that the record lacks counts 0. The fixed order is fitted to these very records."
)


def render_report(evaluation: Evaluation, title: str, notes: Sequence[str], worst: int) -> str:
    """Return the page. It needs matplotlib."""
    plots = [_image("Top-k: how often the winner is among the first k", _top_k, evaluation)]
    if evaluation.overall.slowdown is not None:
        plots.insert(0, _image("Slowdown distribution", _slowdowns, evaluation))
    if evaluation.overall.time_error is not None:
        plots.append(_image("Predicted against measured time", _times, evaluation))
    return page.render(
        title,
        notes,
        f'<div class="plots">{"".join(plots)}</div>',
        page.section("Figures", evaluation.figure_table(), _LEGEND),
        page.section(f"Worst picks of {evaluation.names[0]}", evaluation.worst_table(worst)),
    )


def _image(title: str, draw: Callable[[Any, Evaluation], None], evaluation: Evaluation) -> str:
    return page.plot(title, lambda axes: draw(axes, evaluation))


def _style(name: str) -> dict[str, str]:
    shown = " " + printable(name)[-60:]  # matplotlib hides a label that starts with "_".
    return {"label": shown} | ({"color": "grey", "linestyle": "--"} if name == FIXED_ORDER else {})


def _slowdowns(axes: Any, evaluation: Evaluation) -> None:
    thresholds = np.geomspace(0.01, 10, 200)
    for name, outcomes in evaluation.outcomes.items():
        slowdowns = np.sort([one.slowdown for one in outcomes if one.slowdown is not None])
        worse = 1 - np.searchsorted(slowdowns, thresholds, "right") / len(slowdowns)
        axes.plot(100 * thresholds, 100 * worse, **_style(name))
    axes.set(xscale="log", xlabel="slower than the best by more than", ylabel="% of picks")
    axes.set_xticks([1, 10, 100, 1000], ["1%", "10%", "100%", "1000%"])
    axes.set_ylim(bottom=0)


def _top_k(axes: Any, evaluation: Evaluation) -> None:
    for name, outcomes in evaluation.outcomes.items():
        places = np.array([one.winner_place for one in outcomes])
        axes.plot(_TOP_K, [100 * np.mean(places <= k) for k in _TOP_K], marker="o", **_style(name))
    axes.set(xlabel="k", ylabel="% of records", xticks=_TOP_K)


def _times(axes: Any, evaluation: Evaluation) -> None:
    for name in evaluation.names:
        timed = [one for one in evaluation.outcomes[name] if one.predicted_ms and one.speed]
        shown = timed[:: len(timed) // _MOST_POINTS + 1]
        if shown:
            points = np.array([(one.measured_ms, one.predicted_ms) for one in shown]).T
            axes.scatter(*points, s=6, alpha=0.4, linewidths=0, **_style(name))
    axes.set(xscale="log", yscale="log", xlabel="measured, ms", ylabel="predicted, ms")
    ends = axes.get_xlim()
    axes.plot(ends, ends, color="grey", linewidth=0.8)
