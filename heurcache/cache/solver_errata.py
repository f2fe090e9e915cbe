"""The errata that a cache holds about one solver, which need no model to be applied."""

# ruff: noqa: SLF001

from collections.abc import Callable

from heurcache.cache.model_cache import ModelCache
from heurcache.devices.names import Arch
from heurcache.model.errata import Erratum


def solver_errata(cache: ModelCache, solver: str, find_arch: Callable[[], Arch]) -> list[Erratum]:
    """Return the errata that name `solver` on an arch, whichever problems they are about.

    `find_arch` is called only if the cache has an errata file. This blocks while that file is first
    read, and raises `InvalidInput` if it is faulty.
    """
    if cache._settings.errata() is None:
        return []
    errata = cache._errata.for_arch(find_arch())
    return [erratum for erratum in errata if erratum.matches_name(solver)]
