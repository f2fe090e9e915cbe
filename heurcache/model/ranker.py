"""Ranking with one model. All per-call state is in locals."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import islice, repeat
from typing import Any

import numpy as np

from heurcache._runtime.sharing import remember
from heurcache._runtime.text import brief
from heurcache.devices.names import Arch
from heurcache.errors import InvalidProblem, ModelCorrupt
from heurcache.families.base import Candidate, candidate_key
from heurcache.model.candidates import CandidateList, Device, Offer
from heurcache.model.errata import Erratum
from heurcache.model.graph import Floats
from heurcache.model.metadata import MAX_CANDIDATES
from heurcache.model.model import Model, network_of
from heurcache.model.ranking import Ranking
from heurcache.model.standing import settle

# A batch's activations then stay within the processor's second-level cache.
_BATCH = 256
# Callers mostly pass the same few lists again and again. Bounded in lists and in candidates.
_MOST_LISTS = 64
_LIST_BUDGET = 2**15
# Remembered rankings: at most this many, in about this many bytes.
MOST_REMEMBERED = 8192
_REMEMBERED_BYTES = 8 * 2**20
_BYTES_BESIDE_SCORES = 1000


class Ranker:
    """A model as one device sees it: with that device's caveats and errata.

    `remembered` has room for the rankings of problems of `packed_type`, by their `token`. No
    ranking refers to its ranker, so dropping a ranker frees them all at once.
    """

    def __init__(
        self, model: Model, device: Device | None = None, errata: Sequence[Erratum] = ()
    ) -> None:
        self.model, self.errata = model, errata
        self._network = network = network_of(model)
        self._own = CandidateList(network, device or Device(Arch(model.arch)), errata)
        self._passed: dict[tuple[Hashable, ...], CandidateList] = {}
        self.remembered: dict[bytes, Ranking] = {}
        each = _BYTES_BESIDE_SCORES + 20 * len(model.candidates)
        self.most_remembered = min(MOST_REMEMBERED, _REMEMBERED_BYTES // each)
        self.packed_type: type | None = None
        self._direct_type: type | None = None  # Of problems whose own bytes the graph reads.
        if packing := network.input.family.packing:
            self.packed_type, self.token = packing.type, packing.token
            self._row, self._kind, self._mask = packing.row, packing.kind, self._own.kind_mask or 0
            reads_rows = network.metadata.input.recipe == packing.recipe and network.has_head
            if reads_rows and self._own.kind_mask is not None:
                self._direct_type = packing.type
        self._offers, self._names = self._own.offers, network.catalog.names
        self._run_one, self._width = network.encoder.run_one, network.known_width
        self._winners = network.winners

    def rank(self, problem: Any, candidates: Iterable[Candidate] | None = None) -> Ranking:
        """Rank one problem."""
        if candidates is not None or type(problem) is not self._direct_type:
            return self.rank_many([problem], candidates)[0]
        kind, row, run_one = self._kind, self._row, self._run_one
        offer = self._offers.get(kind(problem) & self._mask) or self._own.offers_for([problem])[0]
        packed, winners = row(problem), self._winners
        values = run_one(packed, self._width)
        if offer.unpack:
            scores = offer.unpack(values)
            if not sum(scores) * 0.0:  # Zero, unless a score is NaN or infinite.
                best, top = offer.shown_names[scores.index(max(scores))]
                if top in offer.wary or (winners and winners.is_marked(packed)):
                    best = self._names[self._pick(offer, problem, top, values)]
                return Ranking(best, problem, self._names, offer, values, None, None)
        matrix = np.frombuffer(values, np.float32)[None]
        return self._choose([problem], self._names, [offer], matrix, None)[0]

    def rank_many(
        self,
        problems: Iterable[Any],
        candidates: Iterable[Candidate] | None = None,
        max_workspace: float | None = None,
    ) -> list[Ranking]:
        """Rank each problem, a batch at a time."""
        if isinstance(problems, (str, bytes, Mapping)) or not isinstance(problems, Iterable):
            raise InvalidProblem(f"problems must be a sequence of problems, not {brief(problems)}")
        names = self._names if candidates is None else _listed(candidates)
        listed = self._own if candidates is None else self.encoded(names)
        rankings: list[Ranking] = []
        remaining = iter(problems)
        while batch := list(islice(remaining, _BATCH)):
            if set(map(type, batch)) != {self.packed_type}:
                batch = list(map(self._network.accept, batch))
            offers = listed.offers_for(batch)
            values = listed.values(self._network.features(batch))
            rankings += self._choose(batch, names, offers, values, max_workspace)
        return rankings

    def encoded(self, candidates: Sequence[Candidate]) -> CandidateList:
        """Return a caller's candidates, encoded once for all equal lists."""
        keys = tuple(map(_key_of_passed, candidates))
        listed = self._passed.get(keys)
        if listed is None:
            listed = CandidateList(self._network, self._own.device, self.errata, candidates)
            remember(self._passed, keys, listed, min(_MOST_LISTS, _LIST_BUDGET // len(keys)))
        return listed

    def _choose(
        self,
        problems: list[Any],
        names: Sequence[Candidate],
        offers: list[Offer],
        values: Floats,
        max_workspace: float | None,
    ) -> list[Ranking]:
        if not np.isfinite(values).all():
            problem = problems[int(np.isfinite(values).all(axis=1).argmin())]
            raise ModelCorrupt(f"{self.model.path}: its scores for {problem} are not finite")
        network, rows = self._network, range(len(problems))
        is_quick = offers[0].is_own and self._direct_type is not None
        if max_workspace is not None or (network.metadata.format > 1 and not is_quick):
            standings = list(map(settle, offers, problems, values, repeat(max_workspace)))
            bests = [names[one.order[0]] for one in standings]
            shared = (repeat(names), offers, repeat(values), rows)
            return list(map(Ranking, bests, problems, *shared, standings))
        offsets = np.frombuffer(b"".join([offer.offset_bytes for offer in offers]), np.float32)
        scores = values[:, : len(names)] + offsets.reshape(len(offers), -1)
        tops = scores.argmax(axis=1).tolist()
        if self.errata:  # They may have ruled out everything that is shown.
            for row in np.flatnonzero(scores.max(axis=1) == -np.inf).tolist():
                tops[row] = offers[row].shown[0]
        doubtful = {row for row in rows if tops[row] in offers[row].wary}
        if self._winners:
            doubtful.update(self._winners.marked(map(self._row, problems)).tolist())
        for row in doubtful:
            tops[row] = self._pick(offers[row], problems[row], tops[row], values[row])
        bests = [names[top] for top in tops]
        shared = (repeat(names), offers, repeat(values), rows)
        return list(map(Ranking, bests, problems, *shared, repeat(None)))

    def _pick(self, offer: Offer, problem: Any, top: int, values: Any) -> int:
        """Return the first place of `settle`, mostly without working out the others."""
        if self._winners and self._winners.is_marked(self._row(problem)):
            winner = offer.winner(problem)
            top = top if winner is None or offer.offsets[winner] else winner
        test = offer.tests.get(top)
        if not (test and test(problem)) and (
            top not in offer.last_resorts or self._network.last_resort_may_lead(problem)
        ):
            return top
        return int(settle(offer, problem, np.frombuffer(values, np.float32), None).order[0])


def _listed(candidates: object) -> tuple[Candidate, ...]:
    if isinstance(candidates, (str, bytes, Mapping)) or not isinstance(candidates, Iterable):
        raise InvalidProblem(f"candidates must be a list of candidates, not {brief(candidates)}")
    listed = tuple(islice(candidates, MAX_CANDIDATES + 1))
    if not listed:
        raise InvalidProblem("nothing to rank: the list of candidates is empty")
    if len(listed) > MAX_CANDIDATES:
        raise InvalidProblem(f"one ranking holds at most {MAX_CANDIDATES} candidates")
    return listed


def _key_of_passed(candidate: object) -> Hashable:
    try:
        return candidate_key(candidate)
    except TypeError:
        raise InvalidProblem(
            f"a candidate must be a string or a mapping of plain values, not {brief(candidate)}"
        ) from None
