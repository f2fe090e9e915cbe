"""The candidates that a model holds, and which problems each can serve."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from heurcache.errors import InvalidProblem
from heurcache.families.conditions import Conditions, Facts, all_hold, holds, violations
from heurcache.families.conv.convolution import TRAIT_BITS
from heurcache.model.metadata import Candidate, Known
from heurcache.model.slate import Slate

_K = TypeVar("_K")
_V = TypeVar("_V")

# Slates kept for reuse, counted in candidates. Real workloads need a few hundred slates.
_SLATE_BUDGET = 2**19


def remember(table: dict[_K, _V], key: _K, value: _V, limit: int) -> _V:
    """Store in a table that starts afresh when full. Racing threads only repeat some work."""
    if len(table) >= limit:
        table.clear()
    table[key] = value
    return value


def candidate_key(candidate: object) -> Hashable:
    """Return what identifies a candidate. Raises `TypeError` for anything that is not one."""
    if isinstance(candidate, str):
        return candidate
    if isinstance(candidate, (dict, Mapping)):
        return frozenset(candidate.items())
    raise TypeError


def group_equal(rules: Iterable[_V]) -> list[tuple[_V, list[int]]]:
    """Return each distinct rule with the positions that have it, so that it is tested once."""
    groups: dict[str, tuple[_V, list[int]]] = {}
    for position, rule in enumerate(rules):
        groups.setdefault(repr(rule), (rule, []))[1].append(position)
    return list(groups.values())


class Catalog:
    """Never changed once built, but for the slates that it keeps for reuse."""

    def __init__(self, known: Sequence[Known]) -> None:
        self.known = known
        self.names: tuple[Candidate, ...] = tuple(one.name for one in known)
        self.index = {candidate_key(name): i for i, name in enumerate(self.names)}
        self._groups = group_equal((one.requires, one.seen) for one in known)
        self._seen_facts = list(dict.fromkeys(f for (_, seen), _ in self._groups for f in seen))
        required = {fact for (requires, _), _ in self._groups for fact in requires}
        self._tested = sorted(required.union(self._seen_facts))
        self.limit = min(4096, _SLATE_BUDGET // max(1, len(known)))
        self._slates: dict[Hashable, Slate] = {}
        # Where the rules test only traits, a convolution's masked kind finds its slate at once.
        self.by_kind: dict[int, Slate] = {}
        self.kind_mask: int | None = None
        if all(fact in TRAIT_BITS for fact in self._tested):
            self.kind_mask = 0
            for fact in self._tested:
                self.kind_mask |= TRAIT_BITS[fact]

    def slate(self, problem: Any, facts: Facts) -> Slate:
        """Return the candidates to offer, or raise `InvalidProblem` if there is none."""
        key = tuple([facts.get(fact) for fact in self._tested])
        slate = self._slates.get(key)
        if slate is None:
            shown = self._offer(facts)
            if not shown:
                raise InvalidProblem(f"nothing to rank for {problem}: {self._why_none(facts)}")
            slate = Slate(self.names, shown, misfits={}, ruled_out={})
            remember(self._slates, key, slate, self.limit)
        return slate

    def why_not(self, index: int, facts: Facts) -> str:
        """Say why a candidate is not offered."""
        known = self.known[index]
        broken = violations(known.requires, facts)
        if broken:
            return misfit(broken)
        return "not seen on such a problem: " + "; ".join(violations(known.seen, facts))

    def _offer(self, facts: Facts) -> list[int]:
        pool: list[tuple[Conditions, list[int]]] = [
            (seen, indexes) for (needs, seen), indexes in self._groups if all_hold(needs, facts)
        ]
        for fact in self._seen_facts:
            value = facts.get(fact)
            pool = [g for g in pool if fact not in g[0] or holds(g[0][fact], value)] or pool
        return sorted(index for _, indexes in pool for index in indexes)

    def _why_none(self, facts: Facts) -> str:
        if not self.known:
            return "the model holds no candidates of its own, so pass some"
        nearest = min((violations(needs, facts) for (needs, _), _ in self._groups), key=len)
        return f"none of the model's candidates can serve it ({'; '.join(nearest)})"


def misfit(broken: list[str]) -> str:
    return "cannot serve this problem: " + "; ".join(broken)
