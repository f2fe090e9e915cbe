"""`Ranking`: one problem's candidates, best first."""

# The functions at the end of this module are the package's own view of a ranking. They are not
# methods, so that users do not come to rely on them.
# ruff: noqa: SLF001

import math
from collections.abc import Sequence
from typing import Any

from heurcache._runtime.text import brief
from heurcache.families.base import Candidate
from heurcache.ranking.eligibility import Eligibility
from heurcache.ranking.exclusions import Exclusions
from heurcache.ranking.explanation import Row, confidence_text, explanation_text, may_be_faster
from heurcache.ranking.order import FinalOrder, order_candidates
from heurcache.ranking.reasons import Reason, ReasonKind
from heurcache.ranking.slowdown import (
    first_pick_margin,
    held_out_loss,
    other_version_loss,
    unfamiliar_loss,
)
from heurcache.ranking.times import predict_times_ms

_NOT_COMPUTED: Any = object()


class Ranking:
    """One problem's candidates, best first. Equal scores keep the order of the candidates.

    A ranking is immutable, so threads may share it. Every list that it returns is a fresh copy.
    Only `best` is computed in advance, and the rest when it is first read. Two threads may then
    both compute it, with the same result.
    """

    __slots__ = (
        "_best",
        "_eligibility",
        "_final_order",
        "_in_domain",
        "_names",
        "_problem",
        "_row",
        "_times_ms",
        "_values",
    )

    def __init__(
        self,
        best: Candidate,
        problem: Any,
        names: Sequence[Candidate],
        eligibility: Eligibility,
        values: Any,
        row: int | None,
        final_order: FinalOrder | None,
    ) -> None:
        """`values` is the problem's row as bytes, or a batch's matrix in which it has `row`."""
        self._best = best
        self._problem = problem
        self._names = names
        self._eligibility = eligibility
        self._values = values
        self._row = row
        self._final_order = final_order
        self._in_domain: bool | None = None
        self._times_ms = _NOT_COMPUTED

    @property
    def best(self) -> Any:
        """The first candidate."""
        return self._best

    @property
    def names(self) -> list[Any]:
        """The candidates, best first."""
        return list(map(self._names.__getitem__, self._ordered().order))

    @property
    def order(self) -> list[int]:
        """`names` as indexes into the candidates that were passed, or else into the model's.

        A solver that the model has never heard of has an index past the end of the model's.
        """
        return self._ordered().order.copy()

    @property
    def scores(self) -> list[float]:
        """The scores, best first. Higher is better, and a candidate that is ruled out has -inf."""
        final_order = self._ordered()
        return list(map(final_order.values.__getitem__, final_order.order))

    @property
    def times_ms(self) -> list[float | None] | None:
        """Predicted times in the order of `names`, with `None` where there is no prediction.

        It is `None` as a whole if the model learnt from winners alone.
        """
        if self._times_ms is _NOT_COMPUTED:
            self._times_ms = predict_times_ms(self._eligibility, self._problem, self._ordered())
        return None if self._times_ms is None else list(self._times_ms)

    @property
    def workspace_bytes(self) -> list[int | None]:
        """Workspace sizes in the order of `names`; `None` if unknown or if it cannot run."""
        candidates, problem = self._eligibility.candidates, self._problem
        kernels = list(map(candidates.network.kernel, self.names))
        sizes = {}
        for kernel in set(kernels):
            verdict = candidates.rules.screen(candidates.device.arch.name, kernel, problem)
            cannot_run = verdict(problem) if callable(verdict) else verdict
            if not cannot_run:
                sizes[kernel] = candidates.rules.workspace_bytes(kernel, problem)
        return list(map(sizes.get, kernels))

    @property
    def reasons(self) -> list[str | None]:
        """For each of `names`, why the candidate was marked down, or `None`."""
        return [reason.text if reason else None for reason in self._reasons]

    @property
    def measured(self) -> bool:
        """True if the model was trained on this very problem, and `best` won there."""
        final_order = self._ordered()
        if final_order.promoted_as_measured:
            return True
        first = final_order.order[0]
        if first in final_order.reasons:
            return False
        return self._eligibility.measured_winner(self._problem) == first

    @property
    def expected_slowdown(self) -> float | None:
        """What `best` is expected to lose to the fastest of `names`, as a fraction.

        It is `None` where the model cannot say: if `best` has no score of its own, or if the
        ranking offers a solver that the model does not know.
        """
        candidates, final_order = self._eligibility.candidates, self._ordered()
        network = candidates.network
        has_unknown_rival = bool(self._unknown_rivals())
        if network.metadata.doubt is None or final_order.order[0] in final_order.reasons:
            return None
        if has_unknown_rival and candidates.passed is None:
            return None
        margin = first_pick_margin(final_order)
        if margin == math.inf and not has_unknown_rival:
            return 0.0
        loss, outside_domain = 0.0, bool(candidates.device.caveats)
        if not self.measured:
            region = network.region_of(self._problem)
            loss = held_out_loss(network.metadata, margin, region)
            outside_domain = outside_domain or region is None
        loss += unfamiliar_loss(
            margin, outside_domain=outside_domain, has_unknown_rival=has_unknown_rival
        )
        loss += other_version_loss(network.metadata, candidates.rules.library_version)
        return math.expm1(loss)

    @property
    def in_domain(self) -> bool:
        """False if the problem, the device or the candidates are unlike the training data."""
        if self._in_domain is None:
            candidates = self._eligibility.candidates
            self._in_domain = (
                not candidates.device.caveats
                and candidates.network.region_of(self._problem) is not None
                and not self._candidate_caveats()
            )
        return self._in_domain

    @property
    def caveats(self) -> list[str]:
        """Why the ranking is not `in_domain`."""
        candidates = self._eligibility.candidates
        return [
            *candidates.device.caveats,
            *candidates.network.caveats(self._problem),
            *self._candidate_caveats(),
        ]

    @property
    def model(self) -> str:
        """The digest of the model that answered."""
        return self._eligibility.candidates.network.digest

    def explain(self) -> str:
        """Describe which model answered, how it ranked, and what it left out and why."""
        dropped = self._why_dropped() if len(self.order) < len(self._names) else {}
        return explanation_text(
            self._eligibility.candidates.network,
            self._problem,
            in_domain=self.in_domain,
            caveats=self.caveats,
            confidence=describe_confidence(self),
            rows=rows_of(self),
            dropped=[(self._names[index], why) for index, why in sorted(dropped.items())],
        )

    def _ordered(self) -> FinalOrder:
        if self._final_order is None:
            # A ranking with a workspace limit is ordered when it is made, so this one has none.
            values = self._values if self._row is None else self._values[self._row].tobytes()
            self._final_order = order_candidates(self._eligibility, self._problem, values, None)
        return self._final_order

    @property
    def _reasons(self) -> list[Reason | None]:
        final_order = self._ordered()
        return list(map(final_order.reasons.get, final_order.order))

    @property
    def _exclusions(self) -> Exclusions:
        return self._eligibility.exclusions(self._problem)

    def _why_dropped(self) -> dict[int, str]:
        eligibility = self._eligibility
        network = eligibility.candidates.network
        facts = network.input.facts(self._problem)
        not_shown = network.catalog.why_dropped(facts, eligibility.barred, eligibility.shown)
        return not_shown | self._ordered().dropped

    def _candidate_caveats(self) -> list[str]:
        eligibility, passed = self._eligibility, self._eligibility.candidates.passed
        caveats = []
        # An unknown solver that the caller did not pass counts only if it is the first pick.
        unknown_counts = passed or (
            eligibility.unknown and self._ordered().order[0] in eligibility.unknown
        )
        if unknown_counts and (unknown := self._unknown_rivals()):
            caveats.append(may_be_faster(unknown))
        if passed and passed.outside and (how := passed.outside.get(self._ordered().order[0])):
            caveats.append(f"the first pick is {how}")
        return caveats

    def _unknown_rivals(self) -> list[str]:
        """Name the candidates that have no score, and that this problem's sizes allow to run."""
        if not self._eligibility.unknown:
            return []
        final_order = self._ordered()
        return [
            brief(self._names[index])
            for index in self._eligibility.unknown
            if index not in final_order.dropped
            and final_order.reasons[index].kind is not ReasonKind.CANNOT_RUN
        ]

    def __repr__(self) -> str:
        return f"<Ranking of {len(self.order)}, best {self.best!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the answers themselves, so that loading needs neither the model nor its file."""
        answers = {name: getattr(self, name) for name in _PROPERTIES}
        return _UnpickledRanking, (answers, self.explain())

    def __copy__(self) -> "Ranking":
        return self


_PROPERTIES = [name for name, member in vars(Ranking).items() if isinstance(member, property)]


class _UnpickledRanking(Ranking):
    """A ranking whose properties are looked up among stored answers, and not computed."""

    __slots__ = ("_answers", "_explanation")

    def __init__(self, answers: dict[str, Any], explanation: str) -> None:
        self._answers = answers
        self._explanation = explanation

    def __getattribute__(self, name: str) -> Any:
        if name not in _PROPERTIES:
            return super().__getattribute__(name)
        value = self._answers[name]
        return value.copy() if isinstance(value, list) else value

    def explain(self) -> str:
        return self._explanation


def rows_of(ranking: Ranking) -> list[Row]:
    """Return each candidate with all that is known of it, best first."""
    names = ranking.names
    times_ms = ranking.times_ms or [None] * len(names)
    kinds = [reason.kind if reason else None for reason in ranking._reasons]
    return list(
        map(Row, names, ranking.scores, times_ms, ranking.workspace_bytes, ranking.reasons, kinds)
    )


def unencodable_reasons(ranking: Ranking) -> dict[int, str]:
    """Return why the model cannot encode a candidate, by the candidate's index as in `order`."""
    return {
        index: reason.text
        for index, reason in zip(ranking.order, ranking._reasons, strict=True)
        if reason and reason.kind is ReasonKind.UNENCODABLE
    }


def exclusions_of(ranking: Ranking) -> Exclusions:
    """Return the errata and the launch rules of the ranking's problem."""
    return ranking._exclusions


def margin_of(ranking: Ranking) -> float:
    """Return the first pick's lead in score over all its rivals together; `inf` if it has none."""
    return first_pick_margin(ranking._ordered())


def describe_confidence(ranking: Ranking) -> str | None:
    """Say in words how sure the first pick is, if the model can tell."""
    return confidence_text(
        ranking.expected_slowdown, ranking._unknown_rivals(), measured=ranking.measured
    )


def path_of(ranking: Ranking) -> str:
    """Return the path of the model that answered."""
    return ranking._eligibility.candidates.network.path
