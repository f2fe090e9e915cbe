"""The candidates of a ranking, the model's own or the caller's: their values, and their offers."""

import struct
from collections.abc import Hashable, Mapping, Sequence
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import numpy as np

from heurcache._runtime.sharing import remember
from heurcache.devices.names import Arch
from heurcache.errors import NothingToRank
from heurcache.families.base import Candidate, Test, candidate_key
from heurcache.model.catalog import Catalog
from heurcache.model.errata import Erratum, forbidden
from heurcache.model.graph import Floats
from heurcache.model.metadata import Known
from heurcache.model.network import Encodings, Network
from heurcache.model.recipes.base import Unencodable

# Taken off the score of a candidate that the caller passed though it cannot run the problem.
# Far beyond the spread of any model's scores, so it follows every candidate that fits.
MISFIT_PENALTY = 1000.0

# Up to this many scores, Python's `max` beats numpy's `argmax`, and does not drop the GIL.
_MOST_UNPACKED = 96
# Offers kept for reuse, counted in candidates. Real workloads need a few hundred offers.
_MOST_OFFERS = 4096
_OWN_BUDGET, _PASSED_BUDGET = 2**19, 2**16


class Device(NamedTuple):
    """Whom a ranking is for, and how that differs from what the model learnt."""

    arch: Arch
    caveats: tuple[str, ...] = ()


class Offer:
    """Which candidates a ranking shows, and which it marks down. Shared, and never changed.

    It serves all problems of a kind. A candidate's score is the model's plus its offset. Those not
    `shown` have an offset of -inf, so that one argmax serves problems with different offers.

    `barred` are the model's own that cannot run, `tests` what each problem must still pass, and
    `unknown` the caller's that may run but have no score. The top score is the pick unless its
    candidate is in `wary`, the problem was measured, or the workspace is limited.
    """

    __slots__ = (
        *("barred", "device", "is_own", "last_resorts", "names", "network", "offset_bytes"),
        *("offsets", "positions", "reasons", "shown", "shown_names", "tests", "unknown"),
        *("unpack", "wary"),
    )

    def __init__(
        self,
        owner: "CandidateList",
        shown: Sequence[int],
        misfits: Mapping[int, str],
        ruled_out: Mapping[int, str],
        tests: Mapping[int, Test],
        unknown: Sequence[int],
    ) -> None:
        # No reference to `owner`: without a cycle, a dropped model is freed at once.
        self.network, self.device, self.is_own = owner.network, owner.device, owner.is_own
        self.names, self.positions = owner.catalog.names, owner.positions
        self.barred: Mapping[int, str] = {}
        if self.is_own:
            self.barred, misfits = misfits, {}
        self.shown = np.array(shown, np.intp)
        self.reasons = {**misfits, **ruled_out}
        self.tests, self.unknown, self.last_resorts = tests, unknown, owner.last_resorts
        self.wary = frozenset([*tests, *self.last_resorts])
        offsets = np.full(len(self.names), -np.inf, np.float32)
        offsets[self.shown] = 0
        self.shown_names: list[tuple[Candidate, int]] = []
        self.unpack: Any = None  # Reads just the shown scores out of a row of values.
        if self.reasons:
            offsets[list(misfits)] = -MISFIT_PENALTY
            offsets[list(ruled_out)] = -np.inf
        elif len(shown) <= _MOST_UNPACKED:
            self.shown_names = [(self.names[i], i) for i in shown]
            gaps = (now - before - 1 for before, now in zip((-1, *shown), shown, strict=False))
            self.unpack = struct.Struct("".join(f"{4 * gap}xf" for gap in gaps)).unpack_from
        self.offset_bytes = offsets.tobytes()  # Bytes join far faster than arrays stack.
        self.offsets = np.frombuffer(self.offset_bytes, np.float32)

    def winner(self, problem: Any) -> int | None:
        """Return the position of the problem's measured winner, if it has one here."""
        network, arch = self.network, self.device.arch
        if network.winners is None or arch.name != network.metadata.arch:
            return None
        index = network.winners.find(network.input.family.address(problem), arch.compute_units)
        return index if self.is_own or index is None else self.positions.get(index)


class CandidateList:
    """Candidates as one device sees them. Never changed, but for the offers kept for reuse.

    An offer is found again by the facts that the rules test. Where a problem's kind settles them
    all, `kind_mask` has their bits, and `offers` is by the masked kind.
    """

    def __init__(
        self,
        network: Network,
        device: Device,
        errata: Sequence[Erratum],
        passed: Sequence[Candidate] | None = None,
    ) -> None:
        self.network, self.device, self._errata = network, device, errata
        self.is_own = passed is None
        self.positions: dict[int, int] = {}  # Where each of the model's candidates was passed.
        self._unencodable: dict[int, str] = {}
        self._columns: list[int] | None = None
        self._encodings = network.known
        self.catalog = network.catalog if passed is None else self._take(passed)
        self.offers: dict[Hashable, Offer] = {}
        budget = _OWN_BUDGET if passed is None else _PASSED_BUDGET
        self._most_offers = min(_MOST_OFFERS, budget // max(1, len(self.catalog.names)))
        family, rules = network.input.family, network.metadata.rules
        kernels = dict(enumerate(map(network.kernel, self.catalog.names))) if rules else {}
        self._ruled = {i: k for i, k in kernels.items() if rules and k not in rules.overruled}
        self.last_resorts = [i for i, kernel in kernels.items() if family.is_last_resort(kernel)]
        self._packing = packing = family.packing
        self._rule_bits = packing.rule_bits if packing and rules else 0
        self.kind_mask: int | None = None
        if packing and not errata and packing.kind_bits.keys() >= set(self.catalog.tested):
            bits = map(packing.kind_bits.__getitem__, self.catalog.tested)
            self.kind_mask = reduce(or_, bits, self._rule_bits)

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
        if self.is_own:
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
            kind = self._packing.kind(problem) & self._rule_bits if self._packing else 0
            key = (kind, *map(facts.get, catalog.tested), *applies)
            if offer := self.offers.get(key):
                return offer
        errata = [one for one, counts in zip(self._errata, applies, strict=True) if counts]
        forbids = forbidden(errata, network.metadata.solver, catalog.names)
        screen, arch = network.input.family.screen, self.device.arch.name
        found = {index: screen(arch, kernel, problem) for index, kernel in self._ruled.items()}
        barred = {index: why for index, why in found.items() if isinstance(why, str)}
        tests = {index: test for index, test in found.items() if callable(test)}
        if self.is_own:
            shown = catalog.offered(facts, barred, self.last_resorts)
            if not shown:
                why = catalog.why_none(facts, barred)
                raise NothingToRank(f"nothing to rank for {problem}: {why}")
            tests = {index: tests[index] for index in shown if index in tests}
            offer = Offer(self, shown, barred, forbids, tests, ())
        else:
            unread = {index: barred.get(index, why) for index, why in self._unencodable.items()}
            may_run = self._ruled.keys() - barred.keys() - forbids.keys()
            offer = Offer(
                self,
                range(len(catalog.names)),
                catalog.misfits(facts) | barred,
                unread | forbids,
                tests,
                [index for index in unread if index in may_run],
            )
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
                self.positions.setdefault(index, position)
                entry = entry._replace(requires=own.known[index].requires)
            else:
                try:
                    novel[position] = network.config.row(candidate)
                    entry = entry._replace(requires=network.config.requires(candidate))
                except Unencodable as error:
                    self._unencodable[position] = f"cannot be encoded: {error}"
            entries.append(entry)
        # Known candidates alone can be read out of the head's values, bit for bit the same.
        if network.has_head and not novel and network.offered is network.known:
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
