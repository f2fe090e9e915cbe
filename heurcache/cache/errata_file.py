"""A cache's errata, read when first needed and again on request."""

from __future__ import annotations

from typing import TYPE_CHECKING

from heurcache._runtime import gate
from heurcache.cache.load_once import LoadOnce
from heurcache.cache.settings import Settings
from heurcache.devices.names import Arch

if TYPE_CHECKING:
    from heurcache.model.errata import Erratum


class ErrataFile:
    """Held by a `LoadOnce` of its own, so errata are loaded, swapped and forked as models are."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._store: LoadOnce[str, tuple[Erratum, ...]] = LoadOnce(
            lambda _: _read(settings.errata()), lambda _: 1, max_bytes=1
        )

    def for_arch(self, arch: Arch, timeout: float | None = None) -> tuple[Erratum, ...]:
        """Return the errata that concern `arch`. A file that was never sound raises."""
        if self._settings.errata() is None:
            return ()
        errata = self._store.get("the errata", timeout).value
        return tuple(one for one in errata if one.concerns(arch))

    def refresh(self) -> bool:
        """Take up a changed file, and say whether it had changed. A bad one raises."""
        swapped = self._store.refresh("the errata", self._differ) is not None
        self._store.reconsider()
        return swapped

    def clear(self) -> None:
        self._store.clear()

    def _differ(self, errata: tuple[Erratum, ...]) -> bool:
        try:
            return _read(self._settings.errata()) != errata
        except ValueError:
            return True  # The reload meets the fault again, and reports it.


def _read(path: str | None) -> tuple[Erratum, ...]:
    if path is None:
        return ()
    with gate.Pass():  # A fork must not catch the import half-way.
        from heurcache.model.errata import read_errata

    return read_errata(path)
