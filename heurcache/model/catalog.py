"""A list of candidates, and the rules that say which problems each can serve."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from heurcache.families.base import Candidate, candidate_key
from heurcache.families.conditions import Conditions, Facts, all_hold, holds, violations
from heurcache.model.metadata import Known


class Catalog:
    """Never changed once built. Its answers depend only on the facts named in `tested`."""

    def __init__(self, known: Sequence[Known]) -> None:
        self.known = known
        self.names: tuple[Candidate, ...] = tuple(one.name for one in known)
        self.index = {candidate_key(name): i for i, name in enumerate(self.names)}
        # Candidates with equal rules are grouped, so that each rule is tested once.
        groups: dict[str, tuple[Conditions, Conditions, list[int]]] = {}
        for index, (_, requires, seen) in enumerate(known):
            groups.setdefault(repr((requires, seen)), (requires, seen, []))[2].append(index)
        self._groups = list(groups.values())
        self._seen_facts = list(dict.fromkeys(f for _, seen, _ in self._groups for f in seen))
        self.tested = sorted(
            {f for needs, _, _ in self._groups for f in needs}.union(self._seen_facts)
        )

    def offered(
        self, facts: Facts, barred: Collection[int] = (), last_resorts: Collection[int] = ()
    ) -> list[int]:
        """Return the candidates that can serve the problem, narrowed to those seen on its like.

        Narrowing always leaves something, and last resorts do not count as something.
        """
        pool = [(seen, indexes) for needs, seen, indexes in self._groups if all_hold(needs, facts)]
        spare = []
        if barred or last_resorts:
            able = [(seen, i) for seen, indexes in pool for i in indexes if i not in barred]
            pool = [(seen, [i]) for seen, i in able if i not in last_resorts]
            spare = [i for _, i in able if i in last_resorts]
        for fact in self._seen_facts:
            value = facts.get(fact)
            pool = [g for g in pool if fact not in g[0] or holds(g[0][fact], value)] or pool
        return sorted([*spare, *(index for _, indexes in pool for index in indexes)])

    def misfits(self, facts: Facts) -> dict[int, str]:
        """Return the candidates whose requirements the problem breaks, with the reason."""
        found: dict[int, str] = {}
        for requires, _, indexes in self._groups:
            if broken := violations(requires, facts):
                found.update(
                    dict.fromkeys(indexes, "cannot serve this problem: " + "; ".join(broken))
                )
        return found

    def why_dropped(
        self, facts: Facts, barred: Mapping[int, str], shown: Iterable[int]
    ) -> dict[int, str]:
        """Say for each candidate that is not `shown` why not."""
        dropped = sorted(set(range(len(self.known))).difference(shown))
        misfits = {**self.misfits(facts), **barred}
        return {
            index: misfits.get(index)
            or "not seen on such a problem: " + "; ".join(violations(self.known[index].seen, facts))
            for index in dropped
        }

    def why_none(self, facts: Facts, barred: Mapping[int, str]) -> str:
        if not self.known:
            return "the model holds no candidates of its own, so pass some"
        if len(barred) == len(self.known):
            return f"none of the model's candidates can run it ({self.names[0]} {barred[0]})"
        nearest = min((violations(needs, facts) for needs, _, _ in self._groups), key=len)
        return f"none of the model's candidates can serve it ({'; '.join(nearest)})"
