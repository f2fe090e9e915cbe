"""The candidates of a ranking, the model's own or the caller's: their values, and their offers."""

import struct
from collections.abc import Hashable, Mapping, Sequence
from functools import reduce
from operator import or_
from typing import Any

import numpy as np

from heurcache._runtime.sharing import remember
from heurcache.errors import NothingToRank
from heurcache.families.base import Candidate, candidate_key
from heurcache.model.catalog import Catalog
from heurcache.model.errata import Erratum, forbidden
from heurcache.model.graph import Floats
from heurcache.model.metadata import Known
from heurcache.model.network import Encodings, Network
from heurcache.model.recipes.base import Unencodable

# Taken off the score of a candidate that the caller passed though its own name rules the problem
# out. Far beyond the spread of any model's scores, so it follows every candidate that fits.
MISFIT_PENALTY = 1000.0

# Up to this many scores, Python's `max` beats numpy's `argmax`, and does not drop the GIL.
_MOST_UNPACKED = 96
# Offers kept for reuse, counted in candidates. Real workloads need a few hundred offers.
_MOST_OFFERS = 4096
_OWN_BUDGET, _PASSED_BUDGET = 2**19, 2**16


class Offer:
    """Which candidates a ranking shows, and which it marks down. Shared, and never changed.

    A candidate's score is the model's plus its offset. Those not `shown` have an offset of -inf,
    so that one argmax serves problems with different offers. `caveats` are the device's.
    """

    __slots__ = (
        *("caveats", "network", "offset_bytes", "offsets"),
        *("reasons", "shown", "shown_names", "unpack"),
    )

    def __init__(
        self,
        owner: "CandidateList",
        shown: Sequence[int],
        misfits: Mapping[int, str],
        ruled_out: Mapping[int, str],
    ) -> None:
        # No reference to `owner`: without a cycle, a dropped model is freed at once.
        self.network, self.caveats = owner.network, owner.caveats
        self.shown = np.array(shown, np.intp)
        self.reasons = {**misfits, **ruled_out}
        offsets = np.full(len(owner.catalog.names), -np.inf, np.float32)
        offsets[self.shown] = 0
        self.shown_names: list[Candidate] = []
        self.unpack: Any = None  # Reads just the shown scores out of a row of values.
        if self.reasons:
            offsets[list(misfits)] = -MISFIT_PENALTY
            offsets[list(ruled_out)] = -np.inf
        elif len(shown) <= _MOST_UNPACKED:
            self.shown_names = [owner.catalog.names[i] for i in shown]
            gaps = (now - before - 1 for before, now in zip((-1, *shown), shown, strict=False))
            self.unpack = struct.Struct("".join(f"{4 * gap}xf" for gap in gaps)).unpack_from
        self.offset_bytes = offsets.tobytes()  # Bytes join far faster than arrays stack.
        self.offsets = np.frombuffer(self.offset_bytes, np.float32)


class CandidateList:
    """Candidates as one device sees them. Never changed, but for the offers kept for reuse.

    An offer is found again by the facts that the rules test. Where a problem's kind settles them
    all, `kind_mask` has their bits, and `offers` is by the masked kind.
    """

    def __init__(
        self,
        network: Network,
        caveats: tuple[str, ...],
        errata: Sequence[Erratum],
        passed: Sequence[Candidate] | None = None,
    ) -> None:
        self.network, self.caveats, self._errata = network, caveats, errata
        self._is_own = passed is None
        self._unencodable: dict[int, str] = {}
        self._columns: list[int] | None = None
        self._encodings = network.known
        self.catalog = network.catalog if passed is None else self._take(passed)
        self.offers: dict[Hashable, Offer] = {}
        budget = _OWN_BUDGET if passed is None else _PASSED_BUDGET
        self._most_offers = min(_MOST_OFFERS, budget // max(1, len(self.catalog.names)))
        self._packing = packing = network.input.family.packing
        self.kind_mask: int | None = None
        if packing and not errata and packing.kind_bits.keys() >= set(self.catalog.tested):
            self.kind_mask = reduce(or_, map(packing.kind_bits.__getitem__, self.catalog.tested), 0)

    def offers_for(self, problems: Sequence[Any]) -> list[Offer]:
        """Return each accepted problem's offer. Raises `NothingToRank` if one would be empty."""
        if self._packing is None or self.kind_mask is None:
            return [self._offer(problem) for problem in problems]
        kinds, mask, find = map(self._packing.kind, problems), self.kind_mask, self.offers.get
        return [
            find(kind & mask) or self._offer(problem, kind & mask)
            for problem, kind in zip(problems, kinds, strict=True)
        ]

    def values(self, features: Floats) -> Floats:
        """Return each problem's values for these candidates, as `Network` defines them."""
        network = self.network
        if self._is_own:
            return network.known_values(features)
        if self._columns is None:
            values = network.values(features, self._encodings)
        elif len(features) == 1:
            row = network.encoder.run_one(features.tobytes(), network.known_width)
            values = np.frombuffer(row, np.float32).take(self._columns)[None]
        else:
            values = network.known_values(features).take(self._columns, axis=1)
        if self._unencodable:
            values.reshape(len(values), -1, len(self.catalog.names))[
                ..., list(self._unencodable)
            ] = 0
        return values

    def _offer(self, problem: Any, key: Hashable = None) -> Offer:
        network, catalog = self.network, self.catalog
        facts = network.input.facts(problem)
        applies = [erratum.applies(network.family, facts) for erratum in self._errata]
        if key is None:
            key = (*map(facts.get, catalog.tested), *applies)
            if offer := self.offers.get(key):
                return offer
        errata = [one for one, counts in zip(self._errata, applies, strict=True) if counts]
        ruled_out = self._unencodable | forbidden(errata, network.metadata.solver, catalog.names)
        if not self._is_own:
            offer = Offer(self, range(len(catalog.names)), catalog.misfits(facts), ruled_out)
        elif shown := catalog.offered(facts):
            offer = Offer(self, shown, {}, ruled_out)
        else:
            raise NothingToRank(f"nothing to rank for {problem}: {catalog.why_none(facts)}")
        return remember(self.offers, key, offer, self._most_offers)

    def _take(self, passed: Sequence[Candidate]) -> Catalog:
        """Encode a caller's candidates, and return their rules."""
        network, own = self.network, self.network.catalog
        held: dict[int, int] = {}
        novel: dict[int, Sequence[float]] = {}
        entries = []
        for position, candidate in enumerate(passed):
            # A copy, since the caller may change a mapping later.
            entry = Known(candidate if isinstance(candidate, str) else dict(candidate))
            index = own.index.get(candidate_key(candidate))
            if index is not None:
                held[position] = index
                entry = entry._replace(requires=own.known[index].requires)
            else:
                try:
                    novel[position] = network.config.row(candidate)
                    entry = entry._replace(requires=network.config.requires(candidate))
                except Unencodable as error:
                    self._unencodable[position] = f"cannot be encoded: {error}"
            entries.append(entry)
        # Known candidates alone can be read out of the head's values, bit for bit the same.
        if network.has_head and not novel:
            columns = [held.get(position, 0) for position in range(len(passed))]
            starts = range(0, network.known_width, len(own.names))
            self._columns = [start + column for start in starts for column in columns]
        else:
            self._encodings = self._encode(len(passed), held, novel)
        return Catalog(entries)

    def _encode(
        self, count: int, held: dict[int, int], novel: dict[int, Sequence[float]]
    ) -> Encodings:
        network, known = self.network, self.network.known
        parts = [(list(held), known.take(list(held.values())))]
        if novel:
            with np.errstate(all="ignore"):
                features = network.config.features(np.array(list(novel.values()), np.float32))
            parts.append((list(novel), network.encode_configs(features)))
        tables = [np.zeros((count, m.shape[1]), np.float32) for m in known if m is not None]
        for positions, encodings in parts:
            for table, rows in zip(tables, encodings, strict=False):
                table[positions] = rows
        for table in tables:
            for position in np.flatnonzero(~np.isfinite(table).all(axis=1)).tolist():
                self._unencodable[position] = "cannot be encoded: its values overflow the encoder"
                table[position] = 0
        return Encodings(*tables)
