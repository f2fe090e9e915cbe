"""`CacheView`: what the package's own components need from a cache beyond its public methods."""

# This module is the only one outside `model_cache.py` that reads a cache's private members.
# ruff: noqa: SLF001

from collections.abc import Callable, Sequence

from heurcache.cache.model_cache import ModelCache
from heurcache.devices.names import Arch, parse_arch
from heurcache.families.base import Family
from heurcache.families.conditions import Facts
from heurcache.model.errata import Erratum, forbidden
from heurcache.ranking.ranker import Ranker


class CacheView:
    """One arch's models and errata in a cache, as the dispatcher and the advisor see them.

    A view has no state of its own, so threads may share it. Making one loads nothing.
    """

    def __init__(self, cache: ModelCache, arch: str) -> None:
        self._cache = cache
        self._arch = arch

    def version(self) -> object:
        """Return an object that is replaced whenever a model or the errata may have changed.

        Compare two versions with `is`. This never blocks.
        """
        return self._cache._store.shortcuts

    def mark_used(self) -> None:
        """Count a use of the solver model, which delays its eviction. This never blocks."""
        self._cache._ready_ranker(self._arch)

    def errata(self) -> Sequence[Erratum]:
        """Return the errata that concern the arch. This blocks while their file is first read."""
        return self._cache._errata.for_arch(parse_arch(self._arch))

    def forbidden_kernels(
        self, family: Family, facts: Facts, kernels: Sequence[str]
    ) -> dict[str, str]:
        """Return the kernels that errata forbid for a problem, each with the reason.

        This needs no model. It blocks while the errata file is first read.
        """
        device = parse_arch(self._arch)
        errata = self._cache._errata.for_arch(device)
        self._cache._errata.check(device, kernels=kernels)
        applicable = [erratum for erratum in errata if erratum.applies(family, facts)]
        reasons = forbidden(applicable, None, kernels)
        return {kernels[position]: reason for position, reason in reasons.items()}

    def ranker(self, solver: str | None = None, borrow: str | None = None) -> Ranker:
        """Return the ranker that the cache's own `rank` uses. This blocks while the model loads."""
        return self._cache._ranker(self._arch, solver, None, borrow)

    def ranker_with_rules(self, family: Family, borrow: str | None = None) -> Ranker:
        """Return a new ranker of the arch's solvers, in which `family` decides what can run."""
        shared = self.ranker(borrow=borrow)
        return Ranker(shared.model, shared.device._replace(family=family), shared.errata)


def solver_errata(cache: ModelCache, solver: str, find_arch: Callable[[], Arch]) -> list[Erratum]:
    """Return the errata that name `solver` on an arch, whichever problems they are about.

    `find_arch` is called only if the cache has an errata file. This blocks while that file is first
    read, and raises `InvalidInput` if it is faulty.
    """
    if cache._settings.errata() is None:
        return []
    errata = cache._errata.for_arch(find_arch())
    return [erratum for erratum in errata if erratum.matches_name(solver)]
