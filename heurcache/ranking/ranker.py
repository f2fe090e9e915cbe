"""`Ranker`: the steps that take one model from a problem to a `Ranking`."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import islice, repeat
from operator import getitem
from typing import Any

import numpy as np

from heurcache._runtime.sharing import remember
from heurcache._runtime.text import brief
from heurcache.devices.names import Arch
from heurcache.errors import InvalidProblem, ModelCorrupt, NothingToRank
from heurcache.families.base import Candidate, candidate_key
from heurcache.model.errata import Erratum
from heurcache.model.metadata import MAX_CANDIDATES
from heurcache.model.model import Model, network_of
from heurcache.ranking.candidates import Device, encode_candidates, own_candidates
from heurcache.ranking.eligibility_cache import EligibilityCache
from heurcache.ranking.first_pick import pick_batch
from heurcache.ranking.memo import Memo, PassedList, ranking_bytes
from heurcache.ranking.order import FinalOrder, order_candidates
from heurcache.ranking.ranking import Ranking

# The activations of a batch of this size stay within the processor's second-level cache.
_BATCH_SIZE = 256
# Callers mostly pass the same few lists again and again, so their encodings are kept. When a list
# is added, at most 64 lists are kept, or as many as would hold 2**15 candidates at its length.
_MAX_ENCODED_LISTS = 64
_MAX_ENCODED_CANDIDATES = 2**15
_NO_ROW = None  # A single ranking's values are not a row of a batch's matrix.


class Ranker:
    """Ranks with one model for one device, under that device's errata.

    `model` is what users are given, and `network` is the package's own view of it.

    Threads share a ranker without a lock. The state of a call is all in local variables, and
    threads that race to fill a cache only repeat some work.
    """

    def __init__(
        self, model: Model, device: Device | None = None, errata: Sequence[Erratum] = ()
    ) -> None:
        self.model = model
        self.device = device or Device(Arch(model.arch))
        self.errata = errata
        self.network = network = network_of(model)
        packing = network.input.family.packing
        self._packed_type = packing.type if packing else None
        self._own = EligibilityCache(own_candidates(network, self.device), errata)
        self._encoded_lists: dict[tuple[Hashable, ...], EligibilityCache] = {}
        self.memo = Memo(packing)

    def rank(
        self,
        problem: Any,
        candidates: Iterable[Candidate] | None = None,
        max_workspace: float | None = None,
    ) -> Ranking:
        """Rank one problem, or return the ranking that the same call got before."""
        # Look in the memo.
        memo = self.memo
        passed = None if candidates is None else self._passed_list(candidates)
        key = memo.key(problem, passed, max_workspace)
        ranking = memo.get(key)
        if ranking is not None:
            return ranking

        # Accept the problem. A `ConvProblem` (the "packed" type) was checked when it was built.
        if type(problem) is not self._packed_type:
            problem = self._accept(problem)

        # Find which candidates are eligible.
        eligibility_cache = self._own if passed is None else passed.eligibility
        eligibility, picker = eligibility_cache.find(problem)

        # Score them.
        features = self.network.input.row(problem)
        values = eligibility.candidates.scorer.score_one(features, eligibility.to_score)

        # Pick the first. If a shortcut finds it, the ranking orders the rest when they are read.
        final_order = None
        first = picker.pick(problem, values) if max_workspace is None else None
        if first is None:
            if not np.isfinite(np.frombuffer(values, np.float32)).all():
                raise self._not_finite_error(problem)
            final_order = order_candidates(eligibility, problem, values, max_workspace)
            first = final_order.order[0]
        names = eligibility.names if passed is None else passed.names
        ranking = Ranking(names[first], problem, names, eligibility, values, _NO_ROW, final_order)

        # Remember the ranking.
        memo.remember(key, ranking, ranking_bytes(problem, eligibility, values), passed)
        return ranking

    def rank_many(
        self,
        problems: Iterable[Any],
        candidates: Iterable[Candidate] | None = None,
        max_workspace: float | None = None,
    ) -> list[Ranking]:
        """Rank each problem, a batch at a time. The memo is neither read nor written."""
        _check_problems(problems)
        names = None if candidates is None else _checked_candidates(candidates)
        eligibility_cache = self._own if names is None else self._encoded(names)
        rankings: list[Ranking] = []
        for batch in self._accepted_batches(problems):
            rankings += self._rank_batch(batch, eligibility_cache, names, max_workspace)
        return rankings

    def rank_each(
        self,
        problems: Iterable[Any],
        candidates: Iterable[Candidate] | None = None,
        max_workspace: float | None = None,
    ) -> list[Ranking | NothingToRank]:
        """Like `rank_many`, but a problem with nothing to rank gets its error as its result."""
        _check_problems(problems)
        if candidates is not None:
            # A caller's candidates are never dropped, so there is always something to rank.
            return list(self.rank_many(problems, candidates, max_workspace))
        results: list[Ranking | NothingToRank] = []
        for batch in self._accepted_batches(problems):
            # One problem with nothing to rank would fail its whole batch, so those are set aside.
            errors = [self._why_nothing_is_eligible(problem) for problem in batch]
            others = [problem for problem, error in zip(batch, errors, strict=True) if not error]
            rankings = iter(self._rank_or_split(others, max_workspace))
            results += [error or next(rankings) for error in errors]
        return results

    def raw_values(self, problem: Any, candidates: Sequence[Candidate]) -> list[float]:
        """Return the model's values for the candidates, before any rule has changed them."""
        features = self.network.features([self.network.accept(problem)])
        scorer = self._encoded(candidates).candidates.scorer
        values: list[float] = scorer.score_batch(features)[0].tolist()
        return values

    def _rank_batch(
        self,
        problems: Sequence[Any],
        eligibility_cache: EligibilityCache,
        passed_names: Sequence[Candidate] | None,
        max_workspace: float | None,
    ) -> list[Ranking]:
        """Take accepted problems through the same steps as `rank`, each step for all at once."""
        eligibilities, pickers = zip(*eligibility_cache.find_many(problems), strict=True)

        needed = (eligibility.to_score for eligibility in eligibilities)
        scorer = eligibility_cache.candidates.scorer
        values = scorer.score_batch(self.network.features(problems), needed)
        if not np.isfinite(values).all():
            first_bad_row = int(np.isfinite(values).all(axis=1).argmin())
            raise self._not_finite_error(problems[first_bad_row])

        rows = range(len(problems))
        firsts: list[Any] = [None] * len(problems)
        if max_workspace is None:
            firsts = pick_batch(eligibilities, pickers, problems, values)
        final_orders: list[FinalOrder | None] = [None] * len(problems)
        for row in [row for row in rows if firsts[row] is None]:
            final_orders[row] = final_order = order_candidates(
                eligibilities[row], problems[row], values[row].tobytes(), max_workspace
            )
            firsts[row] = final_order.order[0]

        if passed_names is None:
            names = [eligibility.names for eligibility in eligibilities]
        else:
            names = [passed_names] * len(problems)
        bests = map(getitem, names, firsts)
        return list(
            map(Ranking, bests, problems, names, eligibilities, repeat(values), rows, final_orders)
        )

    def _why_nothing_is_eligible(self, problem: Any) -> NothingToRank | None:
        try:
            self._own.find(problem)
        except NothingToRank as error:
            return error.with_traceback(None)
        return None

    def _rank_or_split(
        self, problems: Sequence[Any], max_workspace: float | None
    ) -> Sequence[Ranking | NothingToRank]:
        """Rank a batch. If a problem's sizes rule out every candidate, find it by bisection."""
        try:
            return self._rank_batch(problems, self._own, None, max_workspace) if problems else []
        except NothingToRank as error:
            if len(problems) == 1:
                return [error.with_traceback(None)]
        middle = len(problems) // 2
        return [
            *self._rank_or_split(problems[:middle], max_workspace),
            *self._rank_or_split(problems[middle:], max_workspace),
        ]

    def _accept(self, problem: object) -> Any:
        return self.network.accept(self.network.family.on(self.device.arch, problem))

    def _accepted_batches(self, problems: Iterable[Any]) -> Iterator[list[Any]]:
        remaining = iter(problems)
        while batch := list(islice(remaining, _BATCH_SIZE)):
            all_are_packed = set(map(type, batch)) == {self._packed_type}
            yield batch if all_are_packed else list(map(self._accept, batch))

    def _passed_list(self, candidates: Any) -> PassedList:
        """Return a caller's list from the memo, or else check it and encode it."""
        # The usual list needs none of the slower checks.
        if type(candidates) in (list, tuple) and 0 < len(candidates) <= MAX_CANDIDATES:
            names = tuple(candidates)
        else:
            names = _checked_candidates(candidates)
        return self.memo.find_list(names) or PassedList(names, self._encoded(names))

    def _encoded(self, names: Sequence[Candidate]) -> EligibilityCache:
        """Encode a caller's candidates, once for all lists that are equal."""
        key = tuple(map(_key_of_candidate, names))
        encoded = self._encoded_lists.get(key)
        if encoded is None:
            candidates = encode_candidates(self.network, self.device, names)
            encoded = EligibilityCache(candidates, self.errata, self._own)
            max_lists = min(_MAX_ENCODED_LISTS, _MAX_ENCODED_CANDIDATES // len(names))
            remember(self._encoded_lists, key, encoded, max_lists)
        return encoded

    def _not_finite_error(self, problem: object) -> ModelCorrupt:
        return ModelCorrupt(f"{self.model.path}: its scores for {problem} are not finite")


def _is_collection(value: object) -> bool:
    """Say whether a value holds many items. Text and mappings are iterable, but are one item."""
    return isinstance(value, Iterable) and not isinstance(value, (str, bytes, Mapping))


def _check_problems(problems: object) -> None:
    if not _is_collection(problems):
        raise InvalidProblem(f"problems must be a sequence of problems, not {brief(problems)}")


def _checked_candidates(candidates: Iterable[Candidate]) -> tuple[Candidate, ...]:
    if not _is_collection(candidates):
        raise InvalidProblem(f"candidates must be a list of candidates, not {brief(candidates)}")
    names = tuple(islice(candidates, MAX_CANDIDATES + 1))
    if not names:
        raise InvalidProblem("nothing to rank: the list of candidates is empty")
    if len(names) > MAX_CANDIDATES:
        raise InvalidProblem(f"one ranking holds at most {MAX_CANDIDATES} candidates")
    return names


def _key_of_candidate(candidate: object) -> Hashable:
    try:
        return candidate_key(candidate)
    except TypeError:
        raise InvalidProblem(
            f"a candidate must be a string or a mapping of plain values, not {brief(candidate)}"
        ) from None
