"""A held model as its callers see it, with the rankings remembered for them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from heurcache.cache.source import Source
from heurcache.model.catalog import remember
from heurcache.model.ranker import Ranker
from heurcache.model.ranking import Ranking

if TYPE_CHECKING:
    from heurcache.model.errata import Erratum

# Remembered rankings of one desk: at most this many, in about this many bytes.
MOST_REMEMBERED = 8192
_REMEMBERED_BYTES = 8 * 2**20
_BYTES_BESIDE_SCORES = 700
_MOST_DESKS = 8


class Desk:
    """A ranker and its remembered rankings, by problem token.

    A ranking refers to its ranker and not to its desk, so dropping a desk frees all at once.
    """

    __slots__ = ("errata", "limit", "ranker", "remembered")

    def __init__(
        self, source: Source, caveats: tuple[str, ...], errata: tuple[Erratum, ...]
    ) -> None:
        self.errata = errata
        self.ranker = Ranker(source.model, caveats, errata)
        self.remembered: dict[bytes, Ranking] = {}
        # Under errata a ranking may own its slate, which is larger than its scores.
        each = _BYTES_BESIDE_SCORES + (32 if errata else 8) * len(source.model.candidates)
        self.limit = min(MOST_REMEMBERED, _REMEMBERED_BYTES // each)


class Held:
    """What the cache stores for a key. Remembered rankings live here, so they go with it."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._desks: dict[object, Desk] = {}

    def desk(self, device: object, caveats: tuple[str, ...], errata: tuple[Erratum, ...]) -> Desk:
        """Return the device's desk; a new one if its errata have changed."""
        desk = self._desks.get(device)
        if desk is None or desk.errata != errata:
            desk = remember(self._desks, device, Desk(self.source, caveats, errata), _MOST_DESKS)
        return desk

    def __str__(self) -> str:
        return f"{self.source.model._path} ({self.source.model.digest[:12]})"
