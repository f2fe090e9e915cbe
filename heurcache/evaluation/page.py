"""The building blocks of an HTML report.

A report is one page that loads no other file and runs no script. All text is escaped, since it may
come from the user's files.
"""

import base64
import io
from collections.abc import Callable, Sequence
from html import escape
from pathlib import Path
from typing import Any

from heurcache._runtime.files import open_text
from heurcache._runtime.text import printable
from heurcache.errors import InvalidInput
from heurcache.evaluation.comparison import TextTable

_MAX_HEAD_CHARS = 2**20  # The title names every input file.
# `is_report` recognises the reports of every release by the first rule, so that must not change.
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 78rem; margin: 2rem auto; padding: 0 1rem }
.plots { display: grid; grid-template-columns: repeat(auto-fit, minmax(20rem, 1fr)); gap: 1rem }
img { max-width: 100% }
.plots img { width: 100%; max-width: 34rem }
.scroll { overflow-x: auto }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .6rem; border-bottom: 1px solid #ddd; text-align: left }
td { white-space: nowrap }
.number { text-align: right }
td.long { white-space: normal; min-width: 11rem }
"""
# The cells of this column may wrap, so that the columns beside them stay in view.
_LONG_COLUMN = "problem"


def require_matplotlib() -> None:
    """Raise `InvalidInput` unless matplotlib, an optional dependency, can be imported."""
    try:
        import matplotlib  # noqa: F401
    except ImportError as error:
        raise InvalidInput(
            'a report needs matplotlib: in the checkout, run pip install ".[report]"'
        ) from error


def render(title: str, paragraphs: Sequence[str], *parts: str) -> str:
    """Return the page. `paragraphs` are text, and `parts` are HTML from `section` or `plot`."""
    body = "\n".join([*map(_paragraph, paragraphs), *parts])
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
{body}
</body>
</html>
"""


def is_report(path: Path) -> bool:
    """Say whether a file is a page that `render` made."""
    with open_text(path) as stream:
        head = stream.read(_MAX_HEAD_CHARS)
    first_rule = _STYLE.strip().partition("\n")[0]
    return head.startswith("<!doctype html>") and f"</title>\n<style>\n{first_rule}" in head


def section(heading: str, table: TextTable, *paragraphs: str) -> str:
    """Return a table, under its heading and the paragraphs that explain it."""
    if table.rows:
        rows = [_row("th", table.header, table), *(_row("td", row, table) for row in table.rows)]
        body = f'<div class="scroll"><table>\n{"".join(rows)}</table></div>'
    else:
        body = "<p>None.</p>"
    return "\n".join([f"<h2>{_text(heading)}</h2>", *map(_paragraph, paragraphs), body])


def plot(title: str, draw: Callable[[Any], None], inches: tuple[float, float] = (4.8, 3.8)) -> str:
    """Return an image of what `draw` puts on matplotlib's axes, with a legend of its labels."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=inches, layout="constrained")
    axes = figure.add_subplot()
    axes.set_title(title, fontsize=11)
    axes.grid(alpha=0.3)
    draw(axes)
    for label in axes.legend(fontsize=8).get_texts():
        label.set_parse_math(False)  # Otherwise a "$" in a file name would start a formula.
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=160, metadata={"Software": None})
    encoded = base64.b64encode(buffer.getvalue()).decode()
    return f'<img alt="{_text(title)}" src="data:image/png;base64,{encoded}">'


def _row(tag: str, cells: Sequence[str], table: TextTable) -> str:
    elements = []
    for heading, cell in zip(table.header, cells, strict=True):
        attribute = ""
        if heading in table.numeric:
            attribute = ' class="number"'
        elif heading == _LONG_COLUMN:
            attribute = ' class="long"'
        elements.append(f"<{tag}{attribute}>{_text(cell)}</{tag}>")
    return f"<tr>{''.join(elements)}</tr>\n"


def _paragraph(text: str) -> str:
    return f"<p>{_text(text)}</p>"


def _text(text: str) -> str:
    return escape(printable(text))
