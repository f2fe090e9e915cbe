"""The candidates of a ranking, the model's own or the caller's: their values, and their offers."""

import struct
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import reduce
from operator import itemgetter, or_
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from heurcache._runtime.arrays import Floats
from heurcache._runtime.sharing import remember
from heurcache.devices.names import ANY, Arch, gpu_of
from heurcache.errors import NothingToRank
from heurcache.families.base import Candidate, Family, Test, candidate_key
from heurcache.model.catalog import Catalog
from heurcache.model.errata import Erratum, forbidden
from heurcache.model.metadata import Known
from heurcache.model.network import Encodings, Network
from heurcache.model.recipes.base import Unencodable
from heurcache.model.regions import Regions

# Taken off the score of a candidate that the caller passed though it cannot run the problem.
# Far beyond the spread of any model's scores, so it follows every candidate that fits.
MISFIT_PENALTY = 1000.0
# And off that of one outside the measured ranges, whose score is a guess: it goes between the two.
_OUTSIDE_PENALTY = MISFIT_PENALTY / 2

# The reason beside a kernel that is offered although the model cannot score it.
UNSCORED = "the model has no score for it, and it may be faster"

# Up to this many scores, Python's `max` beats numpy's `argmax`, and does not drop the GIL.
_MOST_UNPACKED = 96
_MOST_SLICED = 32  # Up to this many values, slices of bytes beat numpy's `take`.
# Offers kept for reuse, counted in candidates. Real workloads need a few hundred offers.
_MOST_OFFERS = 4096
_OWN_BUDGET, _PASSED_BUDGET = 2**19, 2**16


class Device(NamedTuple):
    """Whom a ranking is for, and how that differs from what the model learnt.

    `family` says what can run on this device, where it knows more than the model's own family.
    """

    arch: Arch
    caveats: tuple[str, ...] = ()
    family: Family | None = None


class Offer:
    """Which candidates a ranking shows, and which it marks down. Shared, and never changed.

    It serves all problems of a kind. A candidate's score is the model's plus its offset. Those not
    `shown` have an offset of -inf, so that one argmax serves problems with different offers.

    `barred` are the model's own that cannot run, `tests` what each problem must still pass, and
    `unknown` those that may run but have no score. The top score is the pick unless its
    candidate is in `wary`, the problem `may_hide_winner`, or the workspace is limited.

    A row of values covers the first `scored_count` of `names`. Any further names are kernels that
    the family offers and the model has never heard of.
    """

    __slots__ = (
        *("kernels", "marks_tell", "penalties"),
        *("barred", "device", "is_own", "last_resorts", "names", "network", "offset_bytes"),
        *("offsets", "positions", "reasons", "shown", "contenders", "tests", "unknown"),
        *("family", "outside", "scored_count", "unpack", "wary"),
    )

    def __init__(
        self,
        owner: "CandidateList",
        shown: Sequence[int],
        misfits: Mapping[int, str],
        ruled_out: Mapping[int, str],
        tests: Mapping[int, Test],
        unknown: Sequence[int],
        too_large: Mapping[int, str],
        further_names: Sequence[str] = (),
    ) -> None:
        # No reference to `owner`: without a cycle, a dropped model is freed at once.
        self.network, self.device, self.is_own = owner.network, owner.device, owner.is_own
        self.family, self.positions = owner.family, owner.positions
        self.names = (
            (*owner.catalog.names, *further_names) if further_names else owner.catalog.names
        )
        self.scored_count = len(owner.catalog.names)
        self.barred: Mapping[int, str] = {}
        if self.is_own:
            self.barred, misfits = misfits, {}
        misfits = {**{i: too_large[i] for i in shown if i in too_large}, **misfits}
        self.shown, self.outside = list(shown), owner.outside
        self.reasons = {**self.outside, **misfits, **ruled_out}
        self.tests, self.unknown = tests, unknown
        self.last_resorts = [index for index in owner.last_resorts if index in shown]
        # The first has the top score, of -inf, where errata rule out all that are shown.
        first = [0] if ruled_out.keys() >= set(shown) else []
        self.wary = frozenset([*tests, *self.last_resorts, *self.reasons, *first])
        self.kernels = [*owner.kernels, *further_names] if further_names else owner.kernels
        self.marks_tell = owner.marks_tell
        offsets = np.full(len(self.names), -np.inf, np.float32)
        offsets[self.shown] = 0
        self.contenders: list[int] = []
        self.unpack: Any = None  # Reads just the contenders' scores out of a row of values.
        if self.reasons:
            offsets[list(self.outside)] = -_OUTSIDE_PENALTY
            offsets[list(misfits)] = -MISFIT_PENALTY
            offsets[list(ruled_out)] = -np.inf
        self.penalties = [(index, float(offsets[index])) for index in self.reasons]
        shown = [index for index in shown if index not in self.reasons]
        if 0 < len(shown) <= _MOST_UNPACKED:
            self.contenders = shown
            gaps = (now - before - 1 for before, now in zip((-1, *shown), shown, strict=False))
            self.unpack = struct.Struct("".join(f"{4 * gap}xf" for gap in gaps)).unpack_from
        # Bytes join far faster than arrays stack.
        self.offset_bytes = offsets[: self.scored_count].tobytes()
        self.offsets = offsets

    def may_hide_winner(self, problem: Any) -> bool:
        """Say whether the problem may have a measured winner that lacks the top score."""
        winners = self.network.winners
        if winners is None or not self.marks_tell:
            return winners is not None
        return winners.is_marked(self.network.marked_row(problem))

    def winner(self, problem: Any) -> int | None:
        """Return the position of the problem's measured winner, if it has one here."""
        network, arch = self.network, self.device.arch
        if network.winners is None or network.metadata.arch not in (arch.name, ANY.name):
            return None
        index = network.winners.find(network.address(problem), arch.compute_units)
        return index if self.is_own or index is None else self.positions.get(index)


class _Selection(NamedTuple):
    """Where a caller's candidates are among the graph's values, and those that have none."""

    columns: NDArray[np.intp]
    blank: list[int]

    def of(self, values: Floats) -> Floats:
        values = values.take(self.columns, -1)
        if self.blank:
            values[..., self.blank] = 0
        return values

    def after(self, values_of: Callable[[bytes], bytes]) -> Callable[[bytes], bytes]:
        """Return `values_of`, for the selected alone."""
        if self.blank or not 1 < len(self.columns) <= _MOST_SLICED:
            return lambda row: self.of(np.frombuffer(values_of(row), np.float32)).tobytes()
        pieces = itemgetter(*(slice(4 * at, 4 * at + 4) for at in self.columns.tolist()))
        return lambda row: b"".join(pieces(values_of(row)))


class CandidateList:
    """Candidates as one device sees them. Never changed, but for the offers kept for reuse.

    An offer is found again by the facts that the rules test. Where a problem's kind settles them
    all, it is found by their bits and by which errata apply.
    """

    def __init__(
        self,
        network: Network,
        device: Device,
        errata: Sequence[Erratum],
        passed: Sequence[Candidate] | None = None,
        own: "CandidateList | None" = None,
    ) -> None:
        """`own` is the list of the model's own candidates, if others are `passed`."""
        self.network, self.device, self._errata = network, device, errata
        self.is_own = passed is None
        self.positions: dict[int, int] = {}  # Where each of the model's candidates was passed.
        self.outside: dict[int, str] = {}  # Those passed that lie beyond what was measured.
        self._unencodable: dict[int, str] = {}
        self._selection: _Selection | None = None
        self._encodings, self._has_novel = network.offered, False
        self.catalog = network.catalog if passed is None else self._take(passed)
        self._gpu, self._rows = gpu_of(device.arch), np.zeros((0, 0), np.float32)
        self._tested = [*self.catalog.tested, *network.family.misfit_features]
        if network.edge and network.edge.limits.slack and self._gpu:
            self._tested += filter(None, [network.edge.limits.bits])
            self._rows = np.array(list(map(self._row_or_zeros, self.catalog.names)), np.float32)
        self.offers: dict[Hashable, Offer] = {}
        budget = _OWN_BUDGET if passed is None else _PASSED_BUDGET
        self._most_offers = min(_MOST_OFFERS, budget // max(1, len(self.catalog.names)))
        self.family = family = device.family or network.input.family
        rules = network.metadata.rules
        self.kernels = list(map(network.kernel, self.catalog.names)) if rules else []
        kernels = dict(enumerate(self.kernels))
        self._ruled = {i: k for i, k in kernels.items() if rules and k not in rules.overruled}
        self.last_resorts = [i for i, kernel in kernels.items() if family.is_last_resort(kernel)]
        self._packing = packing = family.packing
        self._rule_bits = packing.rule_bits if packing and rules else 0
        # A problem is marked where the model's own offer hides its winner, so the marks tell of
        # any part of that offer that is scored alike.
        is_alike = network.offered is network.known and not self._has_novel
        has_marks = network.winners is not None and network.winners.has_marks
        self.marks_tell = has_marks and (packing is None or self.is_own or is_alike)
        self._own = own if self.marks_tell and packing else None
        self._own_tested = own.catalog.tested if self._own and own else []
        self._kind_mask: int | None = None
        tested = {*self.catalog.tested, *self._own_tested}
        if packing and packing.kind_bits.keys() >= tested:
            self._kind_mask = reduce(
                or_, map(packing.kind_bits.__getitem__, tested), self._rule_bits
            )
        self._errata_regions = (
            Regions([one.when for one in errata], network.input) if errata else None
        )
        # From one row of features to its values. A reference to `self` here would be a cycle.
        self.values_of = network.valuer(self._encodings)
        if self._selection:
            self.values_of = self._selection.after(self.values_of)

    def offer_for(self, problem: Any) -> Offer:
        """Return an accepted problem's offer. Raises `NothingToRank` if it would be empty."""
        if self._packing is None or self._kind_mask is None:
            return self._offer(problem)
        key: Hashable = self._packing.kind(problem) & self._kind_mask
        if self._errata_regions is not None:
            key = (key, *self._errata_regions.holding(problem))
        return self.offers.get(key) or self._offer(problem, key)

    def offers_for(self, problems: Sequence[Any]) -> list[Offer]:
        """Like `offer_for` for each, with most found in one sweep."""
        if self._packing is None or self._kind_mask is None or self._errata:
            return list(map(self.offer_for, problems))
        kinds = map(self._kind_mask.__and__, map(self._packing.kind, problems))
        found = zip(map(self.offers.get, kinds), problems, strict=True)
        return [offer or self.offer_for(problem) for offer, problem in found]

    def values(self, features: Floats) -> Floats:
        """Return a row of values, as `Network` defines them, for each row of features."""
        values = self.network.values(features, self._encodings)
        return self._selection.of(values) if self._selection else values

    def _offer(self, problem: Any, key: Hashable = None) -> Offer:
        network, catalog = self.network, self.catalog
        facts = network.input.facts(problem)
        applies = [erratum.applies(network.family, facts) for erratum in self._errata]
        if key is None:
            kind = self._packing.kind(problem) & self._rule_bits if self._packing else 0
            key = (kind, *map(facts.get, self._tested), *applies)
            key += (*map(facts.get, self._own_tested),)
            if offer := self.offers.get(key):
                return offer
        errata = [one for one, counts in zip(self._errata, applies, strict=True) if counts]
        forbids = forbidden(errata, network.metadata.solver, catalog.names)
        screen, arch = self.family.screen, self.device.arch.name
        found = {index: screen(arch, kernel, problem) for index, kernel in self._ruled.items()}
        barred = {index: why for index, why in found.items() if isinstance(why, str)}
        if network.family.misfit_features:
            whys = (network.family.misfit(facts, name) for name in catalog.names)
            barred |= {index: why for index, why in enumerate(whys) if why}
        too_large: dict[int, str] = {}  # By an estimate, so they are never left out.
        if network.edge and self._gpu and len(self._rows):
            too_large = network.edge.too_large(self._gpu, self._rows, facts)
        tests = {index: test for index, test in found.items() if callable(test)}
        if self.is_own:
            shown = catalog.offered(facts, barred, self.last_resorts)
            if not shown:
                why = catalog.why_none(facts, barred)
                raise NothingToRank(f"nothing to rank for {problem}: {why}")
            tests = {index: tests[index] for index in shown if index in tests}
            unscored, further_names = self._unscored(problem, shown, errata)
            for index, kernel in unscored.items():
                if callable(test := screen(arch, kernel, problem)):
                    tests[index] = test
            ruled_out = forbids | dict.fromkeys(unscored, UNSCORED)
            shown += unscored
            offer = Offer(
                self, shown, barred, ruled_out, tests, list(unscored), too_large, further_names
            )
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
                too_large,
            )
            if self._own:
                offer.marks_tell = self._is_within(self._own, offer, problem)
        return remember(self.offers, key, offer, self._most_offers)

    def _unscored(
        self, problem: Any, scored: Sequence[int], errata: Sequence[Erratum]
    ) -> tuple[dict[int, str], list[str]]:
        """Find the kernels that may run, though the model never saw them run such a problem.

        Return them by their index in the offer, and the names that must follow the model's own.
        """
        metadata, indexes = self.network.metadata, self.catalog.index
        if metadata.rules is None or metadata.solver is not None:
            return {}, []
        kernels = self.family.kernels_for(self.device.arch.name, problem, self.kernels)
        forbids = forbidden(errata, None, kernels)
        unscored: dict[int, str] = {}
        further_names: list[str] = []
        for position, kernel in enumerate(kernels):
            index = indexes.get(kernel)
            if index in scored or position in forbids or self.family.is_last_resort(kernel):
                continue
            if index is None:
                index = len(indexes) + len(further_names)
                further_names.append(kernel)
            unscored[index] = kernel
        return unscored, further_names

    def _is_within(self, own: "CandidateList", offer: Offer, problem: Any) -> bool:
        try:
            own_offer = own.offer_for(problem)
        except NothingToRank:
            return False
        scored = {index for index, place in self.positions.items() if place not in offer.reasons}
        return scored.issubset(own_offer.shown) and scored.isdisjoint(own_offer.unknown)

    def _row_or_zeros(self, candidate: Candidate) -> Sequence[float]:
        try:
            return self.network.config.row(candidate)
        except Unencodable:
            return [0] * len(self.network.config.params)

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
                    if network.edge and (why := network.edge.outside(novel[position])):
                        self.outside[position] = why
                except Unencodable as error:
                    self._unencodable[position] = f"cannot be encoded: {error}"
            entries.append(entry)
        self._has_novel = bool(novel)
        count, columns = len(passed), list(range(len(passed)))
        # Known candidates alone can be read out of the head's values, bit for bit the same.
        in_head = network.has_head and not novel and network.offered is network.known
        if in_head:
            count, columns = len(own.names), [held.get(position, 0) for position in columns]
        else:
            self._encodings = self._encode(len(passed), held, novel)
        if in_head or self._unencodable:
            parts = range(1 + network.has_times)
            self._selection = _Selection(
                np.array([part * count + column for part in parts for column in columns]),
                [part * len(passed) + position for part in parts for position in self._unencodable],
            )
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
