"""A cache's errata: keeping them current, and reporting those that would protect nobody."""

import contextlib
import importlib
import logging
import re
from collections.abc import Iterable, Iterator

from heurcache._runtime import gate
from heurcache._runtime.text import brief
from heurcache.cache.load_once import LoadOnce
from heurcache.cache.locate import Key, available, locate
from heurcache.cache.settings import Settings
from heurcache.devices.names import Arch, is_known
from heurcache.errors import HeurcacheError
from heurcache.families.conv.solvers.table import SOLVERS
from heurcache.model.errata import Erratum, likely_meant, names_of, read_errata
from heurcache.model.model import Model, network_of
from heurcache.model.package import read_file, unpack

_log = logging.getLogger(__name__)

_KEY = "the errata"


class ErrataFile:
    """Held by a `LoadOnce` of its own, so errata are loaded, swapped and forked as models are.

    `_checked` is only added to or replaced, so it needs no lock: a race repeats a warning.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._store: LoadOnce[str, tuple[Erratum, ...]] = LoadOnce(
            self._load, lambda _: 1, max_bytes=1
        )
        self._latest: tuple[Erratum, ...] = ()
        self._checked: set[tuple[int, object]] = set()

    def for_arch(self, arch: Arch, timeout: float | None = None) -> tuple[Erratum, ...]:
        """Return the errata that concern `arch`. A file that was never sound raises."""
        if self._settings.errata() is None:
            return ()
        errata = self._store.get(_KEY, timeout).value
        return tuple(one for one in errata if one.concerns(arch))

    def check(self, arch: Arch, model: Model | None = None, kernels: Iterable[str] = ()) -> None:
        """Warn, once, of each erratum that cannot match, given what is about to rank for `arch`."""
        if not self._latest or (path := self._settings.errata()) is None:
            return
        names = [*kernels]
        if model is not None:
            names += [model.solver or "", *names_of(model.candidates)]
        for number, erratum in enumerate(self._latest, 1):
            doubts: list[str] = []
            if not erratum.concerns(arch):
                doubts += self._of_arch(erratum) if self._is_new(number, "arch") else ()
            elif not any(map(erratum.names, filter(None, names))):
                is_due = names and self._is_new(number, "kernel")
                doubts += self._of_kernel(erratum, names) if is_due else ()
            else:
                self._checked.add((number, "kernel"))
                if model is not None and self._is_new(number, model.digest):
                    found = erratum.doubts(network_of(model))
                    doubts += (f"in {model.path.name}, {doubt}." for doubt in found)
            for doubt in doubts:
                _log.warning("%s: erratum %d may match nothing: %s", path, number, doubt)

    def refresh(self) -> bool:
        """Take up a changed file, and say whether it had changed. A bad one raises."""
        swapped = self._store.refresh(_KEY, self._differ) is not None
        self._store.reconsider()
        return swapped

    def clear(self) -> None:
        self._latest = ()
        self._store.clear()

    def _load(self, _: str) -> tuple[Erratum, ...]:
        self._latest = errata = self._read()
        self._checked = set()
        return errata

    def _read(self) -> tuple[Erratum, ...]:
        with gate.Pass():  # A fork must not catch the reader's import half-way.
            importlib.import_module("xopen")
        path = self._settings.errata()
        return () if path is None else read_errata(path, may_be_empty=not self._latest)

    def _differ(self, errata: tuple[Erratum, ...]) -> bool:
        try:
            return self._read() != errata
        except ValueError:
            return True  # The reload meets the fault again, and reports it.

    def _is_new(self, number: int, subject: object) -> bool:
        is_new = (number, subject) not in self._checked
        self._checked.add((number, subject))
        return is_new

    def _of_arch(self, erratum: Erratum) -> Iterator[str]:
        name = erratum.arch.name if erratum.arch else ""
        if not (is_known(name) or re.fullmatch("sm[0-9]{2,3}", name)):
            archs = {key.arch.name for key in available(self._settings.folders())}
            if name not in archs:
                yield f"no known GPU or model has the arch {name}.{likely_meant(name, archs)}"

    def _of_kernel(self, erratum: Erratum, names: list[str]) -> Iterator[str]:
        """It may be meant for another model, whose candidates are read without loading it."""
        keys = [key for key in available(self._settings.folders()) if erratum.concerns(key.arch)]
        seen = [*names, *SOLVERS, *(key.solver for key in keys if key.solver)]
        if any(map(erratum.names, seen)):
            return
        for key in keys:
            seen += (theirs := self._names_in(key))
            if any(map(erratum.names, theirs)):
                return
        yield (
            f"no model has the kernel {brief(erratum.kernel)}, so it counts only for a candidate "
            f"that is passed under that name.{likely_meant(erratum.kernel, seen)}"
        )

    def _names_in(self, key: Key) -> list[str]:
        with contextlib.suppress(HeurcacheError):  # A fault is for whoever loads it to report.
            path, *_ = locate(self._settings.folders(), key)
            known = unpack(read_file(path)).metadata.candidates
            return list(names_of(one.name for one in known))
        return []
