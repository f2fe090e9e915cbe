"""`Ranking`: one problem's candidates, best first."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from heurcache._runtime.text import printable

if TYPE_CHECKING:
    from heurcache.model.graph import Floats
    from heurcache.model.metadata import Candidate
    from heurcache.model.ranker import Ranker
    from heurcache.model.slate import Slate

# Keeps a wild prediction a positive, finite number.
_MAX_LOG_TIME = 80.0


class Ranking:
    """Immutable, so threads may share it; every list is a fresh copy.

    Only `best` is worked out in advance. Equal scores keep the order of the candidates.
    """

    __slots__ = ("_best", "_problem", "_ranker", "_row", "_slate", "_values")

    def __init__(
        self,
        best: Candidate,
        problem: Any,
        slate: Slate,
        ranker: Ranker,
        values: Any,
        row: int | None,
    ) -> None:
        """`values` is one row as bytes, or a matrix of which `row` is this problem's."""
        self._best = best
        self._problem = problem
        self._slate = slate
        self._ranker = ranker
        self._values = values
        self._row = row

    @property
    def best(self) -> Any:
        """The first candidate."""
        return self._best

    @property
    def names(self) -> list[Any]:
        """The candidates, best first."""
        candidates = self._slate.candidates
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
        log_times = self._own_values()[len(self._slate.candidates) :]
        if not len(log_times):
            return None
        order, scores = self._sort()
        times = np.exp(np.clip(log_times[order], -_MAX_LOG_TIME, _MAX_LOG_TIME))
        pairs = zip(times.tolist(), scores.tolist(), strict=True)
        return [None if score == -np.inf else time for time, score in pairs]

    @property
    def reasons(self) -> list[str | None]:
        """In the order of `names`: why a candidate was put last, or `None`."""
        return [self._slate.reasons.get(index) for index in self.order]

    @property
    def in_domain(self) -> bool:
        """False where the problem or device is unlike anything that the model learnt from."""
        return not self.caveats

    @property
    def caveats(self) -> list[str]:
        """Why the ranking is not `in_domain`."""
        model = self._ranker.model
        return [*self._ranker.caveats, *model._caveats(model._input.facts(self._problem))]

    @property
    def model(self) -> str:
        """The digest of the model that answered."""
        return self._ranker.model.digest

    def explain(self) -> str:
        """Describe which model answered, what was dropped, and why."""
        from heurcache.model.explanation import explain

        return printable(explain(self))

    def _own_values(self) -> Floats:
        if self._row is None:
            return np.frombuffer(self._values, np.float32)
        values: Floats = self._values[self._row]
        return values

    def _sort(self) -> tuple[Any, Floats]:
        slate = self._slate
        scores = (self._own_values()[: len(slate.offsets)] + slate.offsets)[slate.shown]
        places = (-scores).argsort(kind="stable")
        return slate.shown[places], scores[places]

    def __repr__(self) -> str:
        return f"<Ranking of {len(self._slate.shown)}, best {self._best!r}>"
