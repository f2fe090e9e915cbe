"""Ranking with one model. All per-call state is in locals."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import islice, repeat
from operator import getitem
from typing import Any

import numpy as np

from heurcache._runtime.arrays import Floats
from heurcache._runtime.sharing import remember
from heurcache._runtime.text import brief
from heurcache.devices.names import Arch
from heurcache.errors import InvalidProblem, ModelCorrupt
from heurcache.families.base import Candidate, candidate_key
from heurcache.model.errata import Erratum
from heurcache.model.metadata import MAX_CANDIDATES
from heurcache.model.model import Model, network_of
from heurcache.ranking.eligibility import CandidateList, Device, Offer
from heurcache.ranking.order import Standing, first_of, settle
from heurcache.ranking.ranking import Ranking

# A batch's activations then stay within the processor's second-level cache.
_BATCH = 256
# Callers mostly pass the same few lists again and again. Bounded in lists and in candidates.
_MOST_LISTS = 64
_LIST_BUDGET = 2**15
# Remembered rankings: at most this many, in about this many bytes.
MOST_REMEMBERED = 8192
REMEMBERED_BYTES = 8 * 2**20
_BYTES_A_RANKING, _BYTES_A_SCORE, _BYTES_A_NAME, _BYTES_A_VALUE = 1000, 24, 64, 100
_MOST_FIELDS = 64
_PLAIN = frozenset([bool, int, float, str, type(None)])


class _Listing:
    """A list that a caller passed: its very objects, what they held, and how they were encoded."""

    __slots__ = ("contents", "encoded", "names")

    def __init__(self, names: tuple[Candidate, ...], encoded: CandidateList) -> None:
        self.names, self.encoded = names, encoded
        self.contents = tuple(one if isinstance(one, str) else dict(one) for one in names)


class Ranker:
    """A model as one device sees it: with that device's caveats and errata.

    `remembered` holds rankings and callers' lists, and starts afresh when full. The ranking of the
    model's own candidates for a problem of `packed_type` is under its `token`. Nothing there refers
    to the ranker, so dropping a ranker frees it all at once. Racing threads only repeat some work.
    """

    def __init__(
        self, model: Model, device: Device | None = None, errata: Sequence[Erratum] = ()
    ) -> None:
        self.model, self.errata = model, errata
        self._network = network = network_of(model)
        self.device = device or Device(Arch(model.arch))
        self._own = CandidateList(network, self.device, errata)
        self._passed: dict[tuple[Hashable, ...], CandidateList] = {}
        self.remembered: dict[Hashable, Any] = {}
        self._remembered_bytes = 0
        self._row, packing = network.input.row, network.input.family.packing
        self.packed_type = packing.type if packing else None
        self.token: Callable[[Any], Hashable] = packing.token if packing else id

    def rank(
        self,
        problem: Any,
        candidates: Iterable[Candidate] | None = None,
        max_workspace: float | None = None,
    ) -> Ranking:
        """Rank one problem, or return the ranking that the same call got before."""
        is_packed, token_of = type(problem) is self.packed_type, self.token
        key: Hashable = token_of(problem) if is_packed else _contents_of(problem)
        listed, names = self._own, self._own.catalog.names
        if candidates is not None:
            listing = self._listing(candidates)
            listed, names, key = listing.encoded, listing.names, key and (listing, key)
        if max_workspace is not None:
            key = key and (key, max_workspace)
        ranking: Ranking | None = self.remembered.get(key)
        if ranking is not None:
            return ranking
        if not is_packed:
            problem = self._accept(problem)
        offer, values = listed.offer_for(problem), listed.values_of(self._row(problem))
        if candidates is None:
            names = offer.names
        scores, top = offer.unpack(values) if offer.unpack and max_workspace is None else (), None
        if scores and not sum(scores) * 0.0:  # Zero, unless a score is NaN or infinite.
            top, hides = offer.contenders[scores.index(max(scores))], offer.may_hide_winner(problem)
            if hides or top in offer.wary:
                top = first_of(offer, problem, top, hides)
        if top is not None:
            ranking = Ranking(names[top], problem, names, offer, values, None, None)
        elif math.isfinite(sum(memoryview(values).cast("f"))):
            standing = settle(offer, problem, values, max_workspace)
            ranking = Ranking(
                names[standing.order[0]], problem, names, offer, values, None, standing
            )
        else:
            raise self._not_finite(problem)
        if key is not None:
            fields = 0 if is_packed else _BYTES_A_VALUE * len(problem)
            self._remember(key, ranking, _BYTES_A_RANKING + _BYTES_A_SCORE * len(names) + fields)
        return ranking

    def rank_many(
        self,
        problems: Iterable[Any],
        candidates: Iterable[Candidate] | None = None,
        max_workspace: float | None = None,
    ) -> list[Ranking]:
        """Rank each problem, a batch at a time."""
        if isinstance(problems, (str, bytes, Mapping)) or not isinstance(problems, Iterable):
            raise InvalidProblem(f"problems must be a sequence of problems, not {brief(problems)}")
        names = self._own.catalog.names if candidates is None else _listed(candidates)
        listed = self._own if candidates is None else self.encoded(names)
        rankings: list[Ranking] = []
        remaining = iter(problems)
        while batch := list(islice(remaining, _BATCH)):
            if set(map(type, batch)) != {self.packed_type}:
                batch = list(map(self._accept, batch))
            offers = listed.offers_for(batch)
            values = listed.values(self._network.features(batch))
            rankings += self._choose(batch, names, offers, values, max_workspace)
        return rankings

    def encoded(self, candidates: Sequence[Candidate]) -> CandidateList:
        """Return a caller's candidates, encoded once for all equal lists."""
        keys = tuple(map(_key_of_passed, candidates))
        listed = self._passed.get(keys)
        if listed is None:
            own = self._own
            listed = CandidateList(self._network, own.device, self.errata, candidates, own)
            remember(self._passed, keys, listed, min(_MOST_LISTS, _LIST_BUDGET // len(keys)))
        return listed

    def _accept(self, problem: object) -> Any:
        return self._network.accept(self._network.family.on(self._own.device.arch, problem))

    def _listing(self, candidates: Any) -> _Listing:
        """Find a list by its objects' identities, which a listing keeps from being reused."""
        is_plain = type(candidates) in (list, tuple) and 0 < len(candidates) <= MAX_CANDIDATES
        names = tuple(candidates) if is_plain else _listed(candidates)
        identities = tuple(map(id, names))
        listing: _Listing | None = self.remembered.get(identities)
        try:
            if listing is not None and listing.contents == names:
                return listing
        except (RuntimeError, ValueError):  # A value was changed to an array.
            pass
        listing = _Listing(names, self.encoded(names))
        each = _BYTES_A_NAME if isinstance(names[0], str) else _BYTES_A_VALUE * (4 + len(names[0]))
        self._remember(identities, listing, _BYTES_A_RANKING + each * len(names))
        return listing

    def _remember(self, key: Hashable, value: object, size_bytes: int) -> None:
        self._remembered_bytes += size_bytes
        if self._remembered_bytes > REMEMBERED_BYTES or len(self.remembered) >= MOST_REMEMBERED:
            self.remembered.clear()
            self._remembered_bytes = size_bytes
        if size_bytes <= REMEMBERED_BYTES:
            self.remembered[key] = value

    def _choose(
        self,
        problems: list[Any],
        names: Sequence[Candidate],
        offers: list[Offer],
        values: Floats,
        max_workspace: float | None,
    ) -> list[Ranking]:
        """Do for a matrix of values what `rank` does for a row."""
        if not np.isfinite(values).all():
            raise self._not_finite(problems[int(np.isfinite(values).all(axis=1).argmin())])
        offsets = np.frombuffer(b"".join([offer.offset_bytes for offer in offers]), np.float32)
        scores = values[:, : len(names)] + offsets.reshape(len(offers), -1)
        tops, rows = scores.argmax(axis=1).tolist(), range(len(problems))
        winners, hiding = self._network.winners, set()
        if winners:
            hiding = {row for row in rows if not offers[row].marks_tell}
            if len(hiding) < len(rows):
                hiding.update(winners.marked(map(self._network.marked_row, problems)).tolist())
        unsure = [row for row in rows if tops[row] in offers[row].wary]
        standings: list[Standing | None] = [None] * len(rows)
        for row in hiding.union(unsure) if max_workspace is None else rows:
            offer, problem, first = offers[row], problems[row], None
            if max_workspace is None:
                first = first_of(offer, problem, tops[row], row in hiding)
            if first is None:
                standings[row] = standing = settle(
                    offer, problem, values[row].tobytes(), max_workspace
                )
                first = standing.order[0]
            tops[row] = first
        # Each offer of the model's own may add kernels that the model does not know.
        lists = [offer.names for offer in offers] if offers[0].is_own else [names] * len(rows)
        bests = map(getitem, lists, tops)
        return list(map(Ranking, bests, problems, lists, offers, repeat(values), rows, standings))

    def _not_finite(self, problem: object) -> ModelCorrupt:
        return ModelCorrupt(f"{self.model.path}: its scores for {problem} are not finite")


def _contents_of(problem: object) -> Hashable:
    """Return a key for a dict whose values cannot change, or else `None`."""
    if type(problem) is not dict or len(problem) > _MOST_FIELDS:
        return None
    items = problem.copy()
    types = tuple(map(type, items.values()))
    if not (_PLAIN.issuperset(types) or all(t in _PLAIN or _is_a_type(t) for t in types)):
        return None
    return tuple(items), tuple(items.values()), types


def _is_a_type(kind: type) -> bool:
    """Say whether its instances are element types, as torch's, Triton's and numpy's are."""
    return kind is type or kind.__name__ == "dtype" or issubclass(kind, (np.dtype, np.number))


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
