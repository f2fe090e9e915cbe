"""An evaluation as one self-contained HTML page."""

import base64
import io
from collections.abc import Callable, Sequence
from html import escape
from typing import Any

import numpy as np

from heurcache._runtime.text import printable
from heurcache.errors import InvalidInput
from heurcache.evaluation.comparison import FIXED_ORDER, Evaluation, TextTable

_MOST_POINTS = 5000
_TOP_K = range(1, 11)

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 78rem; margin: 2rem auto; padding: 0 1rem }
.plots { display: grid; grid-template-columns: repeat(auto-fit, minmax(20rem, 1fr)); gap: 1rem }
img { width: 100%; max-width: 34rem }
.scroll { overflow-x: auto }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .6rem; border-bottom: 1px solid #ddd; text-align: left }
td { white-space: nowrap }
.number { text-align: right }
"""
_LEGEND = (
    "Slowdown is the geometric mean of picked time / best time, less 1, among the recorded "
    "candidates. Open is the mean of best time / picked time with no candidates given, where a "
    "pick that the record lacks counts 0. The fixed order is fitted to these very records."
)


def require_matplotlib() -> None:
    try:
        import matplotlib  # noqa: F401
    except ImportError as error:
        raise InvalidInput(
            'a report needs matplotlib: in the checkout, run pip install ".[report]"'
        ) from error


def render_report(evaluation: Evaluation, title: str, notes: Sequence[str], worst: int) -> str:
    """Return the page. It loads nothing, and runs nothing."""
    plots = [_image("Top-k: how often the winner is among the first k", _top_k, evaluation)]
    if evaluation.overall.slowdown is not None:
        plots.insert(0, _image("Slowdown distribution", _slowdowns, evaluation))
    if evaluation.overall.time_error is not None:
        plots.append(_image("Predicted against measured time", _times, evaluation))
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{_text(title)}</title>
<style>{_STYLE}</style>
</head>
<body>
<h1>{_text(title)}</h1>
{"".join(f"<p>{_text(note)}</p>" for note in notes)}
<div class="plots">{"".join(plots)}</div>
<h2>Figures</h2>
<p>{_LEGEND}</p>
{_table(evaluation.figure_table())}
<h2>Worst picks of {_text(evaluation.names[0])}</h2>
{_table(evaluation.worst_table(worst))}
</body>
</html>
"""


def _text(text: str) -> str:
    return escape(printable(text))


def _table(table: TextTable) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        kinds = (' class="number"' if name in table.numeric else "" for name in table.header)
        pairs = zip(kinds, cells, strict=True)
        return "<tr>" + "".join(f"<{tag}{k}>{_text(cell)}</{tag}>" for k, cell in pairs) + "</tr>\n"

    if not table.rows:
        return "<p>None.</p>"
    body = row("th", table.header) + "".join(row("td", cells) for cells in table.rows)
    return f'<div class="scroll"><table>\n{body}</table></div>'


def _image(title: str, draw: Callable[[Any, Evaluation], None], evaluation: Evaluation) -> str:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.8, 3.8), layout="constrained")
    axes = figure.add_subplot()
    axes.set_title(title, fontsize=11)
    axes.grid(alpha=0.3)
    draw(axes, evaluation)
    for label in axes.legend(fontsize=8).get_texts():
        label.set_parse_math(False)  # File names are not formulas.
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=160, metadata={"Software": None})
    encoded = base64.b64encode(buffer.getvalue()).decode()
    return f'<img alt="{title}" src="data:image/png;base64,{encoded}">'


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
