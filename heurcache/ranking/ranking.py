"""`Ranking`: one problem's candidates, best first."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from heurcache._runtime.text import brief, printable
from heurcache.families.base import Candidate, candidate_text
from heurcache.ranking.eligibility import Offer
from heurcache.ranking.order import Standing, settle

# Keeps a wild prediction a positive, finite number.
MAX_LOG_TIME = 80.0
# What a pick loses where held-out scores cannot tell, by (outside the domain, beside a rival that
# the model does not know): the loss in log time at a margin of 0, and the margin that divides it by
# e. They are fitted to a model of October's MI300X database on November's by
# tools/bench/calibration.py.
_STRANGE_LOSS = {(True, False): (0.25, 12), (False, True): (0.5, 3), (True, True): (1.4, 6)}
_WIDEST_MARGIN = 20.0
_NOT_YET: Any = object()


class Row(NamedTuple):
    name: Any
    score: float
    time_ms: float | None
    workspace_bytes: int | None
    reason: str | None


class Ranking:
    """Immutable, so threads may share it; every list is a fresh copy.

    Only `best` is worked out in advance. Equal scores keep the order of the candidates. Two
    threads may both work out the rest, to the same effect.
    """

    __slots__ = (
        "_best",
        "_candidates",
        "_offer",
        "_problem",
        "_region",
        "_row",
        "_standing",
        "_times",
        "_values",
    )

    def __init__(
        self,
        best: Candidate,
        problem: Any,
        candidates: Sequence[Candidate],
        offer: Offer,
        values: Any,
        row: int | None,
        standing: Standing | None,
    ) -> None:
        """`values` is one row as bytes, or a matrix of which `row` is this problem's."""
        self._best = best
        self._problem = problem
        self._candidates = candidates
        self._offer = offer
        self._values = values
        self._row = row
        self._standing = standing
        self._region = self._times = _NOT_YET

    @property
    def best(self) -> Any:
        """The first candidate."""
        return self._best

    @property
    def names(self) -> list[Any]:
        """The candidates, best first."""
        return list(map(self._candidates.__getitem__, self._settled().order))

    @property
    def order(self) -> list[int]:
        """`names` as indexes into the candidates passed, or else into the model's.

        A solver that the model has never heard of has an index past the end of the model's.
        """
        return self._settled().order.copy()

    @property
    def scores(self) -> list[float]:
        """Best first; higher is better. -inf for a candidate that is ruled out."""
        standing = self._settled()
        return list(map(standing.values.__getitem__, standing.order))

    @property
    def times_ms(self) -> list[float | None] | None:
        """Predicted times in the order of `names`, with `None` where there is no prediction.

        `None` as a whole where the model learnt from winners alone.
        """
        if self._times is _NOT_YET:
            self._times = self._predict_times()
        return None if self._times is None else list(self._times)

    def _predict_times(self) -> list[float | None] | None:
        offer, count = self._offer, len(self._candidates)
        if not offer.network.has_times:
            return None
        order, values, reasons, _, lifted = self._settled()
        logs = [values[count + index] for index in order]
        if not -MAX_LOG_TIME < min(logs) <= max(logs) < MAX_LOG_TIME:
            logs = [min(max(log, -MAX_LOG_TIME), MAX_LOG_TIME) for log in logs]
        times: list[Any] = list(map(math.exp, logs))
        unscored = (
            [place for place, i in enumerate(order) if offer.offsets[i] == -math.inf]
            if offer.reasons
            else ()
        )
        if offer.network.metadata.format > 1:
            if lifted:
                times[0] = min(t for t, i in zip(times, order, strict=True) if i not in reasons)
            floors, most = times, 0.0
            if offer.kernels:
                kernels = list(map(offer.kernels.__getitem__, order))
                family, arch = offer.network.input.family, offer.network.metadata.arch
                floors = family.least_ms(arch, kernels, self._problem)
            for place in unscored:
                times[place] = floors[place] = 0.0
            # Scores are surer than times: what is ranked lower is not expected to be faster.
            for place, floor in enumerate(floors):
                if times[place] > most:
                    most = times[place]
                times[place] = most = floor if floor > most else most
        for place in unscored:
            times[place] = None
        return times

    @property
    def workspace_bytes(self) -> list[int | None]:
        """In the order of `names`; `None` where it is unknown, or the candidate cannot run."""
        network, problem = self._offer.network, self._problem
        family, arch = self._offer.family, self._offer.device.arch.name
        kernels = list(map(network.kernel, self.names))
        sizes = {}
        for kernel in set(kernels):
            found = family.screen(arch, kernel, problem)
            if not (found(problem) if callable(found) else found):
                sizes[kernel] = family.workspace_bytes(kernel, problem)
        return list(map(sizes.get, kernels))

    @property
    def reasons(self) -> list[str | None]:
        """In the order of `names`: why a candidate was marked down, or `None`."""
        return list(map(self._settled().reasons.get, self.order))

    @property
    def measured(self) -> bool:
        """True where the model was trained on this very problem, and `best` won there."""
        order, _, reasons, _, lifted = self._settled()
        return lifted or (order[0] not in reasons and self._offer.winner(self._problem) == order[0])

    @property
    def expected_slowdown(self) -> float | None:
        """What `best` is expected to lose to the fastest of `names`, as a fraction.

        `None` where the model cannot say: `best` has no score of its own, or the ranking offers a
        solver that the model does not know.
        """
        network, measured, margin = self._offer.network, self.measured, margin_of(self)
        doubt, rivalled = network.metadata.doubt, bool(self._unknown_rivals())
        if doubt is None or self.reasons[0] is not None or (rivalled and self._offer.is_own):
            return None
        if margin == math.inf and not rivalled:
            return 0.0
        region = 0 if measured else network.region_of(self._problem)
        loss = 0.0 if measured else float(np.interp(margin, doubt.margins, doubt.losses))
        if region and region >= len(network.metadata.domain) - doubt.lent_regions:
            loss += doubt.lent_loss
        outside = region is None or bool(self._offer.device.caveats)
        most, scale = _STRANGE_LOSS.get((outside, rivalled), (0, 1))
        return math.expm1(loss + most * math.exp(-min(max(margin, 0), _WIDEST_MARGIN) / scale))

    @property
    def in_domain(self) -> bool:
        """False where the problem or device is unlike anything that the model learnt from."""
        if self._region is _NOT_YET:
            self._region = self._offer.network.region_of(self._problem)
        return self._region is not None and not self._doubts()

    @property
    def caveats(self) -> list[str]:
        """Why the ranking is not `in_domain`."""
        found, count = self._doubts(), len(self._offer.device.caveats)
        return [*found[:count], *self._offer.network.caveats(self._problem), *found[count:]]

    def _doubts(self) -> list[str]:
        """Return the caveats that are not about the problem."""
        found = [*self._offer.device.caveats]
        offer = self._offer
        # Of the model's own, an unscored solver leaves the domain only by being the first pick.
        counts = offer.unknown and (not offer.is_own or self.order[0] in offer.unknown)
        if counts and (unknown := self._unknown_rivals()):
            found.append(_may_be_faster(unknown))
        if self._offer.outside and (why := self._offer.outside.get(self.order[0])):
            found.append(f"the first pick is {why}")
        return found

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
            *([f"first pick {outlook}"] if (outlook := outlook_of(self)) else []),
            "ranked",
        ]
        for place, row in enumerate(rows_of(self), 1):
            figures = f"score {row.score:.2f}"
            figures += "" if row.time_ms is None else f", {row.time_ms:.3g} ms"
            figures += (
                f", {row.workspace_bytes:,} bytes of workspace" if row.workspace_bytes else ""
            )
            lines.append(f"  {place}. {candidate_text(row.name)}: {row.reason or figures}")
        if len(self.order) < len(self._candidates):
            dropped = network.catalog.why_dropped(
                network.input.facts(self._problem), self._offer.barred, self._offer.shown
            )
            lines.append("dropped")
            lines += [
                f"  {candidate_text(self._candidates[index])}: {why}"
                for index, why in sorted((dropped | self._settled().dropped).items())
            ]
        return printable("\n".join(lines))

    def _unknown_rivals(self) -> list[str]:
        offer = self._offer
        if not offer.unknown:
            return []
        _, _, reasons, dropped, _ = self._settled()
        able = [i for i in offer.unknown if reasons[i] == offer.reasons[i] and i not in dropped]
        return [brief(self._candidates[index]) for index in able]

    def _settled(self) -> Standing:
        if self._standing is None:
            values = self._values if self._row is None else self._values[self._row].tobytes()
            self._standing = settle(self._offer, self._problem, values, None)
        return self._standing

    def __repr__(self) -> str:
        return f"<Ranking of {len(self.order)}, best {self.best!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the answers, so that it needs neither the model nor its file."""
        return _Answers, ({name: getattr(self, name) for name in _ATTRIBUTES}, self.explain())

    def __copy__(self) -> "Ranking":
        return self


class _Answers(Ranking):
    """A ranking that was pickled. Each attribute is looked up, not worked out."""

    __slots__ = ("_answers", "_explanation")

    def __init__(self, answers: dict[str, Any], explanation: str) -> None:
        self._answers, self._explanation = answers, explanation

    def __getattribute__(self, name: str) -> Any:
        if name not in _ATTRIBUTES:
            return super().__getattribute__(name)
        value = self._answers[name]
        return value.copy() if isinstance(value, list) else value

    def explain(self) -> str:
        return self._explanation


_ATTRIBUTES = [
    name for name, one in vars(Ranking).items() if isinstance(one, property) and name[0] != "_"
]


def rows_of(ranking: Ranking) -> list[Row]:
    """Return each candidate with all that is known of it, best first."""
    names = ranking.names
    times = ranking.times_ms or [None] * len(names)
    return list(map(Row, names, ranking.scores, times, ranking.workspace_bytes, ranking.reasons))


def margin_of(ranking: Ranking) -> float:
    """Return the first pick's lead over all its rivals together; `inf` if it has none."""
    (first, *rest), scores, reasons, *_ = ranking._settled()  # noqa: SLF001
    rivals = [scores[index] for index in rest if index not in reasons]
    return float(scores[first] - np.logaddexp.reduce(rivals)) if rivals else math.inf


def outlook_of(ranking: Ranking) -> str | None:
    """Say how sure the first pick is, if the model can."""
    unknown = ranking._unknown_rivals()  # noqa: SLF001
    if ranking.measured:
        return "the measured winner" + (f", but {_may_be_faster(unknown)}" if unknown else "")
    if (slowdown := ranking.expected_slowdown) is not None:
        return f"expected to be {slowdown:.1%} slower than the best"
    return f"uncertain, since {_may_be_faster(unknown)}" if unknown else None


def _may_be_faster(unknown: Sequence[str]) -> str:
    return f"the model does not know {', '.join(unknown[:3])}, which may be faster"


def path_of(ranking: Ranking) -> str:
    """Return the file of the model that answered."""
    return ranking._offer.network.path  # noqa: SLF001


def unjudged(ranking: Ranking) -> dict[int, str]:
    """Return why the model has no opinion of a candidate, by its index as in `order`."""
    rows = zip(ranking.order, ranking.reasons, strict=True)
    return {index: why for index, why in rows if why and why.startswith("cannot be encoded")}
