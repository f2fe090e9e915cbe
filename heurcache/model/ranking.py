"""`Ranking`: one problem's candidates, best first."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from heurcache._runtime.text import printable
from heurcache.families.base import Candidate, candidate_text
from heurcache.model.candidates import Offer
from heurcache.model.graph import Floats

# Keeps a wild prediction a positive, finite number.
_MAX_LOG_TIME = 80.0


class Ranking:
    """Immutable, so threads may share it; every list is a fresh copy.

    Only `best` is worked out in advance. Equal scores keep the order of the candidates.
    """

    __slots__ = ("_best", "_candidates", "_offer", "_problem", "_row", "_values")

    def __init__(
        self,
        best: Candidate,
        problem: Any,
        candidates: Sequence[Candidate],
        offer: Offer,
        values: Any,
        row: int | None,
    ) -> None:
        """`values` is one row as bytes, or a matrix of which `row` is this problem's."""
        self._best = best
        self._problem = problem
        self._candidates = candidates
        self._offer = offer
        self._values = values
        self._row = row

    @property
    def best(self) -> Any:
        """The first candidate."""
        return self._best

    @property
    def names(self) -> list[Any]:
        """The candidates, best first."""
        candidates = self._candidates
        return [candidates[index] for index in self.order]

    @property
    def order(self) -> list[int]:
        """`names` as indexes into the candidates passed, or else into the model's."""
        order: list[int] = self._sort()[0].tolist()
        return order

    @property
    def scores(self) -> list[float]:
        """Best first; higher is better. -inf for a candidate that is ruled out."""
        scores: list[float] = self._sort()[1].tolist()
        return scores

    @property
    def times_ms(self) -> list[float | None] | None:
        """Predicted times in the order of `names`, with `None` where the score is -inf.

        `None` as a whole where the model learnt from winners alone.
        """
        log_times = self._own_values()[len(self._candidates) :]
        if not len(log_times):
            return None
        order, scores = self._sort()
        times = np.exp(np.clip(log_times[order], -_MAX_LOG_TIME, _MAX_LOG_TIME))
        pairs = zip(times.tolist(), scores.tolist(), strict=True)
        return [None if score == -np.inf else time for time, score in pairs]

    @property
    def reasons(self) -> list[str | None]:
        """In the order of `names`: why a candidate was put last, or `None`."""
        return [self._offer.reasons.get(index) for index in self.order]

    @property
    def in_domain(self) -> bool:
        """False where the problem or device is unlike anything that the model learnt from."""
        return not self.caveats

    @property
    def caveats(self) -> list[str]:
        """Why the ranking is not `in_domain`."""
        return [*self._offer.caveats, *self._offer.network.caveats(self._problem)]

    @property
    def model(self) -> str:
        """The digest of the model that answered."""
        return self._offer.network.digest

    def explain(self) -> str:
        """Describe which model answered, what was dropped, and why."""
        network = self._offer.network
        data = network.metadata.provenance.get("data")
        lines = [
            f"problem    {self._problem}",
            f"model      {network.path}",
            f"digest     {network.digest}",
            *([f"trained on {', '.join(map(str, data))}"] if isinstance(data, list) else []),
            f"in domain  {'yes' if self.in_domain else 'no'}",
            *(f"           {caveat}" for caveat in self.caveats),
            "ranked",
        ]
        for place, (name, score, time_ms, reason) in enumerate(rows_of(self), 1):
            figures = f"score {score:.2f}" + ("" if time_ms is None else f", {time_ms:.3g} ms")
            lines.append(f"  {place}. {candidate_text(name)}: {reason or figures}")
        if len(self._offer.shown) < len(self._candidates):
            dropped = network.catalog.why_dropped(network.input.facts(self._problem))
            lines.append("dropped")
            lines += [
                f"  {candidate_text(self._candidates[i])}: {why}" for i, why in dropped.items()
            ]
        return printable("\n".join(lines))

    def _own_values(self) -> Floats:
        if self._row is None:
            return np.frombuffer(self._values, np.float32)
        values: Floats = self._values[self._row]
        return values

    def _sort(self) -> tuple[Any, Floats]:
        offer = self._offer
        scores = (self._own_values()[: len(offer.offsets)] + offer.offsets)[offer.shown]
        places = (-scores).argsort(kind="stable")
        return offer.shown[places], scores[places]

    def __repr__(self) -> str:
        return f"<Ranking of {len(self._offer.shown)}, best {self._best!r}>"


def rows_of(ranking: Ranking) -> list[tuple[Any, float, float | None, str | None]]:
    """Return each candidate with its score, time and reason, best first."""
    names = ranking.names
    times = ranking.times_ms or [None] * len(names)
    return list(zip(names, ranking.scores, times, ranking.reasons, strict=True))


def path_of(ranking: Ranking) -> str:
    """Return the file of the model that answered."""
    return ranking._offer.network.path  # noqa: SLF001
