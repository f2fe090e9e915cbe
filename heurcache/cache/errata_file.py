"""A cache's errata file: loading it, reloading it, and warning of errata that match nothing."""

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
from heurcache.model.errata import Erratum, names_of, read_errata, spelling_hint
from heurcache.model.network import Network
from heurcache.model.package import read_file, unpack

_log = logging.getLogger(__name__)

# The store's only key. It appears in log messages, such as "loaded the errata".
_STORE_KEY = "the errata"


class ErrataFile:
    """The errata of one cache. Any number of threads may share it.

    The errata are held in a `LoadOnce` of their own, so they behave as models do under concurrent
    loads, reloads and forks. `_latest` is only ever replaced, and `_checked` is only added to or
    replaced, so neither needs a lock. The worst that a race can cause is a repeated warning.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._store: LoadOnce[str, tuple[Erratum, ...]] = LoadOnce(
            self._load, lambda _: 1, max_bytes=1
        )
        self._latest: tuple[Erratum, ...] = ()
        # Pairs of an erratum's number and what has been checked about it: "arch", "kernel" or the
        # digest of a model.
        self._checked: set[tuple[int, object]] = set()

    def for_arch(self, arch: Arch, timeout: float | None = None) -> tuple[Erratum, ...]:
        """Return the errata that concern `arch`. Raises if the file has never been read
        successfully.
        """
        if self._settings.errata() is None:
            return ()
        errata = self._store.get(_STORE_KEY, timeout).value
        return tuple(erratum for erratum in errata if erratum.matches_arch(arch))

    def check(
        self, arch: Arch, network: Network | None = None, kernels: Iterable[str] = ()
    ) -> None:
        """Log a warning for each erratum that may never match, for example because of a typo.

        `network` and `kernels` are about to be used for `arch`. Each warning is logged only once.
        """
        if not self._latest or (path := self._settings.errata()) is None:
            return
        names = list(kernels)
        if network is not None:
            names += [network.metadata.solver or "", *names_of(network.catalog.names)]
        for number, erratum in enumerate(self._latest, 1):
            for warning in self._new_warnings(number, erratum, arch, network, names):
                _log.warning("%s: erratum %d may match nothing: %s", path, number, warning)

    def refresh(self) -> bool:
        """Reload the file if it has changed, and return whether it had. Raises if it is invalid."""
        swapped = self._store.refresh(_STORE_KEY, self._has_changed) is not None
        self._store.forget_failures_and_shortcuts()
        return swapped

    def clear(self) -> None:
        self._latest = ()
        self._store.clear()

    def _load(self, _: str) -> tuple[Erratum, ...]:
        self._latest = errata = self._read()
        self._checked = set()
        return errata

    def _read(self) -> tuple[Erratum, ...]:
        # The reader imports xopen lazily. A fork during that import would leave it half done.
        with gate.Pass():
            importlib.import_module("xopen")
        path = self._settings.errata()
        return () if path is None else read_errata(path, may_be_empty=not self._latest)

    def _has_changed(self, errata: tuple[Erratum, ...]) -> bool:
        try:
            return self._read() != errata
        except ValueError:
            return True  # The reload will hit the same error, and report it.

    def _new_warnings(
        self, number: int, erratum: Erratum, arch: Arch, network: Network | None, names: list[str]
    ) -> Iterator[str]:
        """Check an erratum's arch, kernel or conditions, whichever can be judged now."""
        if not erratum.matches_arch(arch):
            if self._mark_checked(number, "arch"):
                yield from self._arch_warnings(erratum)
        elif not any(erratum.matches_name(name) for name in names if name):
            if names and self._mark_checked(number, "kernel"):
                yield from self._kernel_warnings(erratum, names)
        else:
            self._mark_checked(number, "kernel")
            if network is not None and self._mark_checked(number, network.digest):
                for warning in erratum.likely_mistakes(network):
                    yield f"in {network.file_name}, {warning}."

    def _mark_checked(self, number: int, subject: object) -> bool:
        """Record that this check has been made, and return whether this is the first time."""
        is_new = (number, subject) not in self._checked
        self._checked.add((number, subject))
        return is_new

    def _arch_warnings(self, erratum: Erratum) -> Iterator[str]:
        """Warn if the erratum's arch is neither a known GPU's nor that of any model."""
        name = erratum.arch.name if erratum.arch else ""
        if not (is_known(name) or re.fullmatch("sm[0-9]{2,3}", name)):
            archs = {key.arch.name for key in available(self._settings.folders())}
            if name not in archs:
                yield f"no known GPU or model has the arch {name}.{spelling_hint(name, archs)}"

    def _kernel_warnings(self, erratum: Erratum, names: list[str]) -> Iterator[str]:
        """Warn if no model has the erratum's kernel.

        The kernel may belong to a model that is not loaded. The candidates of such models are read
        from their metadata, without loading them.
        """
        keys = [
            key for key in available(self._settings.folders()) if erratum.matches_arch(key.arch)
        ]
        seen = [*names, *SOLVERS, *(key.solver for key in keys if key.solver)]
        if any(map(erratum.matches_name, seen)):
            return
        for key in keys:
            candidate_names = self._candidate_names(key)
            if any(map(erratum.matches_name, candidate_names)):
                return
            seen += candidate_names
        yield (
            f"no model has the kernel {brief(erratum.kernel)}, so it counts only for a candidate "
            f"that is passed under that name.{spelling_hint(erratum.kernel, seen)}"
        )

    def _candidate_names(self, key: Key) -> list[str]:
        with contextlib.suppress(HeurcacheError):  # A bad file is reported when it is loaded.
            path, *_ = locate(self._settings.folders(), key)
            candidates = unpack(read_file(path)).metadata.candidates
            return list(names_of(candidate.name for candidate in candidates))
        return []
