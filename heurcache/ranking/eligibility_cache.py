"""Reuse of one `Eligibility` for all problems of the same kind.

Screening a list of candidates takes many times as long as running a model. Its result depends
only on the facts that the rules read and on which errata apply, so those are the key here.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any, NamedTuple

from heurcache._runtime.sharing import remember
from heurcache.errors import NothingToRank
from heurcache.model.errata import Erratum
from heurcache.model.regions import Regions
from heurcache.ranking.candidates import CandidateList
from heurcache.ranking.eligibility import Eligibility, Screening
from heurcache.ranking.first_pick import FirstPicker

# Real workloads need a few hundred entries.
_MAX_ENTRIES = 4096
# An entry's size grows with the length of the list, so entries times candidates is bounded too.
# A ranker has one list of the model's own candidates, but it keeps many lists of its callers.
_MAX_CELLS_OF_OWN_LIST = 2**19
_MAX_CELLS_OF_PASSED_LIST = 2**16


class Entry(NamedTuple):
    """An eligibility, and the shortcut to the first pick that was prepared for it."""

    eligibility: Eligibility
    picker: FirstPicker


class EligibilityCache:
    """The eligibility of one list of candidates, for each kind of problem that has been seen.

    Threads share it without a lock, and racing threads only repeat some work. No entry refers
    back to the cache. Without such a cycle, a model that is dropped is freed at once.
    """

    def __init__(
        self,
        candidates: CandidateList,
        errata: Sequence[Erratum],
        own: "EligibilityCache | None" = None,
    ) -> None:
        """If a caller passed `candidates`, `own` is the cache for the model's own candidates."""
        network = candidates.network
        self.candidates = candidates
        self._errata = errata
        self._screening = Screening(candidates)
        self._packing = network.input.family.packing
        self._entries: dict[Hashable, Entry] = {}
        max_cells = _MAX_CELLS_OF_PASSED_LIST if candidates.passed else _MAX_CELLS_OF_OWN_LIST
        self._max_entries = min(_MAX_ENTRIES, max_cells // max(1, len(candidates.catalog.names)))

        self._marks_may_apply = _marks_may_apply(candidates)
        self._own = own if self._marks_may_apply and self._packing else None
        self._key_facts = self._screening.facts_read()
        if self._own:
            self._key_facts += network.catalog.tested

        # A packed problem holds most of its facts in the bits of its kind and in its sizes. If the
        # rules read no other fact, those give a key without building the facts at all.
        packing = self._packing
        self._rule_bits = packing.rule_bits if packing and network.metadata.rules else 0
        self._kind_mask: int | None = None
        self._key_sizes: Callable[[tuple[int, ...]], Hashable] | None = None
        if packing and {*packing.kind_bits, *packing.size_fields}.issuperset(self._key_facts):
            self._kind_mask = self._rule_bits
            size_indexes = []
            for fact in self._key_facts:
                if fact in packing.kind_bits:
                    self._kind_mask |= packing.kind_bits[fact]
                else:
                    size_indexes.append(packing.size_fields.index(fact))
            if size_indexes:
                self._key_sizes = itemgetter(*size_indexes)
        self._errata_regions = None
        if errata:
            self._errata_regions = Regions([erratum.when for erratum in errata], network.input)

    def find(self, problem: Any) -> Entry:
        """Return an accepted problem's entry. Raises `NothingToRank` if no candidate is left."""
        key: Hashable
        if self._packing is None or self._kind_mask is None:
            key = self._key_from_facts(problem)
        else:
            key = self._packing.kind(problem) & self._kind_mask
            if self._key_sizes is not None:
                key = (key, self._key_sizes(self._packing.sizes(problem)))
            if self._errata_regions is not None:
                key = (key, *self._errata_regions.containing(problem))
        entry = self._entries.get(key)
        if entry is None:
            entry = remember(self._entries, key, self._new_entry(problem), self._max_entries)
        return entry

    def find_many(self, problems: Sequence[Any]) -> list[Entry]:
        """Like `find` for each problem, but faster where the kind alone is the key."""
        mask = self._kind_mask
        if self._packing is None or mask is None or self._key_sizes or self._errata:
            return list(map(self.find, problems))
        kind_of, entry_of = self._packing.kind, self._entries.get
        return [entry_of(kind_of(problem) & mask) or self.find(problem) for problem in problems]

    def _key_from_facts(self, problem: Any) -> Hashable:
        network = self.candidates.network
        facts = network.input.facts(problem)
        kind = self._packing.kind(problem) & self._rule_bits if self._packing else 0
        errata_apply = [erratum.applies(network.family, facts) for erratum in self._errata]
        return (kind, *map(facts.get, self._key_facts), *errata_apply)

    def _new_entry(self, problem: Any) -> Entry:
        network = self.candidates.network
        facts = network.input.facts(problem)
        errata = [erratum for erratum in self._errata if erratum.applies(network.family, facts)]
        eligibility = self._screening.screen(problem, facts, errata)
        if self._marks_may_apply and self._is_part_of_own_ranking(eligibility, problem):
            eligibility = replace(eligibility, winner_filter_is_valid=True)
        return Entry(eligibility, FirstPicker(eligibility))

    def _is_part_of_own_ranking(self, eligibility: Eligibility, problem: Any) -> bool:
        """Say whether the model's own ranking scores every candidate that could come first here.

        A problem has no mark if its winner leads the model's own ranking. The winner then leads
        any part of that ranking too, but it may not lead a list that has other candidates.
        """
        passed = self.candidates.passed
        if self._own is None or passed is None:
            return True
        try:
            own = self._own.find(problem).eligibility
        except NothingToRank:
            return False
        unpenalised = {
            index
            for index, position in passed.positions.items()
            if position not in eligibility.reasons
        }
        return unpenalised.issubset(own.shown) and unpenalised.isdisjoint(own.unknown)


def _marks_may_apply(candidates: CandidateList) -> bool:
    """Say whether the model has marks, and scores this list as it did when it made them."""
    network = candidates.network
    if network.winners is None or not network.winners.has_marks:
        return False
    if network.input.family.packing is None:
        return True  # A table marks every measured problem, whatever its scores are.
    if candidates.passed is None:
        return True
    return network.offered is network.known and not candidates.passed.novel_rows
