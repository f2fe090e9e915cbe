"""A ranking as people read it: a row for each candidate, and the text of `Ranking.explain`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from heurcache._runtime.text import printable
from heurcache.families.base import Candidate, candidate_text
from heurcache.model.network import Network
from heurcache.ranking.reasons import ReasonKind

_MAX_NAMES_IN_MESSAGE = 3


class Row(NamedTuple):
    """All that a ranking says about one candidate."""

    name: Any
    score: float
    time_ms: float | None
    workspace_bytes: int | None
    reason: str | None
    reason_kind: ReasonKind | None = None


def explanation_text(
    network: Network,
    problem: object,
    *,
    in_domain: bool,
    caveats: Sequence[str],
    confidence: str | None,
    rows: Sequence[Row],
    dropped: Sequence[tuple[Candidate, str]],
) -> str:
    """Lay out an explanation. `dropped` has each candidate that was left out, with the reason."""
    lines = [
        f"problem    {problem}",
        f"model      {network.path}",
        f"digest     {network.digest}",
    ]
    if isinstance(data := network.metadata.provenance.get("data"), list):
        lines.append(f"trained on {', '.join(map(str, data))}")
    lines.append(f"in domain  {'yes' if in_domain else 'no'}")
    lines += [f"           {caveat}" for caveat in caveats]
    if confidence:
        lines.append(f"first pick {confidence}")
    lines.append("ranked")
    for place, row in enumerate(rows, 1):
        lines.append(f"  {place}. {candidate_text(row.name)}: {row.reason or _figures(row)}")
    if dropped:
        lines.append("dropped")
        lines += [f"  {candidate_text(name)}: {why}" for name, why in dropped]
    return printable("\n".join(lines))


def confidence_text(
    slowdown: float | None, unknown: Sequence[str], *, measured: bool
) -> str | None:
    """Say how sure a first pick is. `unknown` names its rivals that the model cannot score."""
    if measured and unknown:
        return f"the measured winner, but {may_be_faster(unknown)}"
    if measured and slowdown:
        return f"the measured winner elsewhere, expected to be {slowdown:.1%} slower than the best"
    if measured:
        return "the measured winner"
    if slowdown is not None:
        return f"expected to be {slowdown:.1%} slower than the best"
    return f"uncertain, since {may_be_faster(unknown)}" if unknown else None


def may_be_faster(unknown: Sequence[str]) -> str:
    """Warn of rivals that the model cannot score."""
    names = ", ".join(unknown[:_MAX_NAMES_IN_MESSAGE])
    return f"the model does not know {names}, which may be faster"


def _figures(row: Row) -> str:
    figures = [f"score {row.score:.2f}"]
    if row.time_ms is not None:
        figures.append(f"{row.time_ms:.3g} ms")
    if row.workspace_bytes:
        figures.append(f"{row.workspace_bytes:,} bytes of workspace")
    return ", ".join(figures)
