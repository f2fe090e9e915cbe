"""A list of candidates, and the conditions that say which problems each one can serve."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from heurcache.families.base import Candidate, candidate_key
from heurcache.families.conditions import Conditions, Facts, all_hold, holds, violations
from heurcache.model.metadata import KnownCandidate


class _Group(NamedTuple):
    """Candidates that have equal conditions, which then need to be tested only once."""

    requires: Conditions
    seen: Conditions
    indexes: list[int]


class Catalog:
    """Candidates with their conditions. It never changes, so threads may share it.

    Its answers depend only on the facts that `tested` names.
    """

    def __init__(self, known: Sequence[KnownCandidate]) -> None:
        self.known = known
        self.names: tuple[Candidate, ...] = tuple(candidate.name for candidate in known)
        # Each candidate's index, by its `candidate_key`.
        self.index = {candidate_key(name): index for index, name in enumerate(self.names)}

        groups: dict[str, _Group] = {}
        for index, (_, requires, seen) in enumerate(known):
            key = repr((requires, seen))
            if key not in groups:
                groups[key] = _Group(requires, seen, [])
            groups[key].indexes.append(index)
        self._groups = list(groups.values())

        # The order of these facts is the order in which they narrow a ranking.
        self._seen_facts = list(
            dict.fromkeys(fact for group in self._groups for fact in group.seen)
        )
        required_facts = {fact for group in self._groups for fact in group.requires}
        self.tested = sorted(required_facts.union(self._seen_facts))

    def offered(
        self, facts: Facts, barred: Collection[int] = (), last_resorts: Collection[int] = ()
    ) -> list[int]:
        """Return the candidates that can serve a problem and were seen on similar ones.

        Each fact in the candidates' `seen` narrows the list in turn, unless it would leave none.
        `barred` candidates are left out. `last_resorts` are kept, but do not count as being left.
        """
        offered_last_resorts: list[int] = []
        groups = []
        for group in self._groups:
            if not all_hold(group.requires, facts):
                continue
            able = [index for index in group.indexes if index not in barred]
            offered_last_resorts += [index for index in able if index in last_resorts]
            if others := [index for index in able if index not in last_resorts]:
                groups.append(_Group(group.requires, group.seen, others))
        for fact in self._seen_facts:
            value = facts.get(fact)
            narrowed = [
                group
                for group in groups
                if fact not in group.seen or holds(group.seen[fact], value)
            ]
            groups = narrowed or groups
        return sorted(offered_last_resorts + [index for group in groups for index in group.indexes])

    def misfits(self, facts: Facts) -> dict[int, str]:
        """Return the candidates whose requirements the problem breaks, each with the reason."""
        reasons: dict[int, str] = {}
        for group in self._groups:
            if broken := violations(group.requires, facts):
                reason = "cannot serve this problem: " + "; ".join(broken)
                reasons.update(dict.fromkeys(group.indexes, reason))
        return reasons

    def why_dropped(
        self, facts: Facts, barred: Mapping[int, str], shown: Iterable[int]
    ) -> dict[int, str]:
        """Say why each candidate that is not `shown` was left out."""
        cannot_serve = {**self.misfits(facts), **barred}
        reasons = {}
        for index in sorted(set(range(len(self.known))).difference(shown)):
            if index in cannot_serve:
                reasons[index] = cannot_serve[index]
            else:
                differences = violations(self.known[index].seen, facts)
                reasons[index] = "not seen on such a problem: " + "; ".join(differences)
        return reasons

    def why_none(self, facts: Facts, barred: Mapping[int, str]) -> str:
        """Say why `offered` returned no candidate."""
        if not self.known:
            return "the model holds no candidates of its own, so pass some"
        if len(barred) == len(self.known):
            return f"none of the model's candidates can run it ({self.names[0]} {barred[0]})"
        fewest = min((violations(group.requires, facts) for group in self._groups), key=len)
        return f"none of the model's candidates can serve it ({'; '.join(fewest)})"
