"""Drawing an evaluation as one self-contained HTML page."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from heurcache._runtime.text import printable
from heurcache.evaluation import page
from heurcache.evaluation.comparison import Evaluation
from heurcache.evaluation.fixed_order import FIXED_ORDER

_MAX_SCATTER_POINTS = 5000
_MAX_LABEL_CHARACTERS = 60
_TOP_K = range(1, 11)

_LEGEND = (
    "Slowdown is the geometric mean of picked time / best time, less 1, among the recorded "
    "candidates. Open is the mean of best time / picked time with no candidates given, where a "
    "pick that the record lacks counts 0. The fixed order is fitted to these very records."
)


def render_report(evaluation: Evaluation, title: str, notes: Sequence[str], worst: int) -> str:
    """Return the page, with plots, figures and the `worst` worst picks. Needs matplotlib."""
    plots = []
    if evaluation.overall.slowdown is not None:
        plots.append(_image("Slowdown distribution", _draw_slowdowns, evaluation))
    plots.append(
        _image("Top-k: how often the winner is among the first k", _draw_top_k, evaluation)
    )
    if evaluation.overall.time_error is not None:
        plots.append(_image("Predicted against measured time", _draw_times, evaluation))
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
    """Return matplotlib's keywords for the line or the points of this model or baseline."""
    # The leading space is there because matplotlib hides a label that starts with "_".
    style = {"label": " " + printable(name)[-_MAX_LABEL_CHARACTERS:]}
    if name == FIXED_ORDER:
        style |= {"color": "grey", "linestyle": "--"}
    return style


def _draw_slowdowns(axes: Any, evaluation: Evaluation) -> None:
    thresholds = np.geomspace(0.01, 10, 200)
    for name, outcomes in evaluation.outcomes.items():
        slowdowns = np.sort(
            [outcome.slowdown for outcome in outcomes if outcome.slowdown is not None]
        )
        share_above = 1 - np.searchsorted(slowdowns, thresholds, "right") / len(slowdowns)
        axes.plot(100 * thresholds, 100 * share_above, **_style(name))
    axes.set(xscale="log", xlabel="slower than the best by more than", ylabel="% of picks")
    axes.set_xticks([1, 10, 100, 1000], ["1%", "10%", "100%", "1000%"])
    axes.set_ylim(bottom=0)


def _draw_top_k(axes: Any, evaluation: Evaluation) -> None:
    for name, outcomes in evaluation.outcomes.items():
        places = np.array([outcome.winner_place for outcome in outcomes])
        axes.plot(_TOP_K, [100 * np.mean(places <= k) for k in _TOP_K], marker="o", **_style(name))
    axes.set(xlabel="k", ylabel="% of records", xticks=_TOP_K)


def _draw_times(axes: Any, evaluation: Evaluation) -> None:
    for name in evaluation.names:
        timed = [
            outcome
            for outcome in evaluation.outcomes[name]
            if outcome.predicted_ms and outcome.speed
        ]
        shown = timed[:: len(timed) // _MAX_SCATTER_POINTS + 1]
        if shown:
            points = np.array([(outcome.measured_ms, outcome.predicted_ms) for outcome in shown]).T
            axes.scatter(*points, s=6, alpha=0.4, linewidths=0, **_style(name))
    axes.set(xscale="log", yscale="log", xlabel="measured, ms", ylabel="predicted, ms")
    # Perfect predictions would lie on this diagonal.
    ends = axes.get_xlim()
    axes.plot(ends, ends, color="grey", linewidth=0.8)
