"""A ranking in words: which model answered, what was dropped, and why."""

import json

from heurcache.model.metadata import Candidate
from heurcache.model.ranking import Ranking


def candidate_text(candidate: Candidate) -> str:
    """Spell a candidate, or a mapping problem, on one line."""
    if isinstance(candidate, str):
        return candidate
    return json.dumps(dict(candidate), default=str)


def explain(ranking: Ranking) -> str:
    model, slate = ranking._ranker.model, ranking._slate
    data = model._metadata.provenance.get("data")
    lines = [
        f"problem    {ranking._problem}",
        f"model      {model.path}",
        f"digest     {model.digest}",
        *([f"trained on {', '.join(map(str, data))}"] if isinstance(data, list) else []),
        f"in domain  {'yes' if ranking.in_domain else 'no'}",
        *(f"           {caveat}" for caveat in ranking.caveats),
        "ranked",
    ]
    names = ranking.names
    rows = zip(
        names, ranking.scores, ranking.times_ms or [None] * len(names), ranking.reasons, strict=True
    )
    for place, (name, score, time_ms, reason) in enumerate(rows, 1):
        figures = f"score {score:.2f}" + ("" if time_ms is None else f", {time_ms:.3g} ms")
        lines.append(f"  {place}. {candidate_text(name)}: {reason or figures}")
    hidden = sorted(set(range(len(slate.candidates))) - set(ranking.order))
    if hidden:
        facts = model._input.facts(ranking._problem)
        lines.append("dropped")
        lines += [
            f"  {candidate_text(slate.candidates[index])}: {model._catalog.why_not(index, facts)}"
            for index in hidden
        ]
    return "\n".join(lines)
