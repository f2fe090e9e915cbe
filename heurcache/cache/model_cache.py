"""`ModelCache`: models by arch and solver, and the rankings that they give."""

import threading
import time
from collections.abc import Iterable, Sequence
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

from heurcache._runtime.files import StrPath
from heurcache._runtime.lock import WouldDeadlock
from heurcache._runtime.sharing import remember
from heurcache._runtime.text import brief
from heurcache.cache.background import FileLookups, Watcher, in_own_thread, start_if_possible
from heurcache.cache.errata_file import ErrataFile
from heurcache.cache.flight import Entry
from heurcache.cache.load_once import LoadOnce, Stats
from heurcache.cache.locate import Key, available, describe_archs, describe_places, keys_tried
from heurcache.cache.settings import SHIPPED, EnvironmentSettings, Settings
from heurcache.cache.source import Source
from heurcache.devices.memory import named_memory_bytes
from heurcache.devices.names import Arch, parse_arch
from heurcache.errors import HeurcacheError, InvalidInput, ModelNotFound
from heurcache.families.base import Candidate
from heurcache.model.model import Model
from heurcache.model.package import check_solver_name
from heurcache.ranking.ranker import Ranker
from heurcache.ranking.ranking import Ranking

DEFAULT_MAX_BYTES = 2**28
# Each spelling of an arch gets a shortcut of its own, so their number needs a limit.
_MAX_SHORTCUTS = 4096
_MIN_REFRESH_INTERVAL_S = 0.001
_REFRESH_HANDED_OVER = "refresh interrupted another use of the cache, so it ends in the background"


class Refreshed(NamedTuple):
    """The changed files that `refresh` loaded, and the errors of those that it could not load."""

    swapped: tuple[Path, ...]
    errors: tuple[HeurcacheError, ...]


class ModelCache:
    """The models in `folders`, loaded once each and shared by any number of threads.

    A model in an earlier folder hides one of the same name in a later folder. `max_bytes` limits
    the models that are held, each counted as the size of its file's contents. `errata` is a TOML
    file of picks that are known to be bad. If `refresh_interval` is given, in seconds, a daemon
    thread calls `refresh` at that interval from the cache's first use on.

    Calls that need a model block while it loads, for at most `timeout` seconds if that is given.
    They raise `ModelNotFound`, `ModelCorrupt` or `DeadlineExceeded`. If `arch` has no model, the
    model of the arch `borrow` answers instead, and its rankings are never `in_domain`.
    """

    _settings_type = Settings

    def __init__(
        self,
        folders: StrPath | Iterable[StrPath],
        max_bytes: int = DEFAULT_MAX_BYTES,
        *,
        errata: StrPath | None = None,
        refresh_interval: float | None = None,
    ) -> None:
        _check_number("max_bytes", max_bytes)
        self._settings = settings = self._settings_type(folders, errata)
        self._errata = ErrataFile(settings)
        self._store: LoadOnce[Key, Source] = LoadOnce(
            lambda key: Source(settings.folders(), key),
            lambda source: source.network.size_bytes,
            max_bytes,
        )
        self._tick = self._store.tick
        self._lookups = FileLookups()
        self._watcher = None
        if refresh_interval is not None:
            interval_s = _seconds(
                "refresh_interval", refresh_interval, minimum=_MIN_REFRESH_INTERVAL_S
            )
            self._watcher = Watcher(self.refresh, interval_s)

    @property
    def folders(self) -> tuple[Path, ...]:
        """The folders that are searched for models, in order."""
        return tuple(map(Path, self._settings.folders()))

    def get_model(
        self,
        arch: str,
        solver: str | None = None,
        *,
        timeout: float | None = None,
        borrow: str | None = None,
    ) -> Model:
        """Return the model that ranks `arch`'s solvers, or one solver's configurations."""
        return self._ranker(arch, solver, timeout, borrow).model

    async def get_model_async(
        self,
        arch: str,
        solver: str | None = None,
        *,
        timeout: float | None = None,
        borrow: str | None = None,
    ) -> Model:
        """Like `get_model`, without blocking the event loop. Cancelling leaves the load running."""
        ranker = self._ready_ranker(arch, solver, borrow)
        if ranker is None:
            ranker = await in_own_thread(partial(self._ranker, arch, solver, timeout, borrow))
        return ranker.model

    def rank(
        self,
        arch: str,
        problem: Any,
        solver: str | None = None,
        candidates: Iterable[Candidate] | None = None,
        *,
        timeout: float | None = None,
        borrow: str | None = None,
        max_workspace: int | None = None,
    ) -> Ranking:
        """Rank `candidates`, or else those of the model's own that can serve `problem`.

        A solver that needs more than `max_workspace` bytes counts as one that cannot run.
        Raises `InvalidProblem` if the model cannot read the problem or there is nothing to rank.
        """
        ranker = self._ready_ranker(arch, solver, borrow)
        if ranker is None:
            ranker = self._open_ranker(arch, solver, timeout, borrow)
        if max_workspace is not None:
            _check_number("max_workspace", max_workspace)
        return ranker.rank(problem, candidates, max_workspace)

    def rank_many(
        self,
        arch: str,
        problems: Iterable[Any],
        solver: str | None = None,
        candidates: Iterable[Candidate] | None = None,
        *,
        timeout: float | None = None,
        borrow: str | None = None,
        max_workspace: int | None = None,
    ) -> Sequence[Ranking]:
        """Like `rank` for each problem, but several times as fast. One model ranks them all."""
        if max_workspace is not None:
            _check_number("max_workspace", max_workspace)
        ranker = self._ranker(arch, solver, timeout, borrow)
        return ranker.rank_many(problems, candidates, max_workspace)

    def preload(self, arch: str, *, timeout: float | None = None) -> list[Model]:
        """Load all of an arch's models, waiting at most `timeout` seconds for each.

        If `arch` states its compute units, only the models that would answer for that device are
        loaded. If a model fails to load, the rest are still loaded before its error is raised.
        """
        device, folders = parse_arch(arch), self._settings.folders()
        all_keys = self._lookups.call(partial(available, folders), _deadline_after(timeout))
        keys = [key for key in all_keys if key.arch.name == device.name]
        if device.compute_units is not None:
            keys = [Key(device, key.solver) for key in keys if key.arch in device.widening()]
        if not keys:
            raise ModelNotFound(
                f"no model for {device} in {', '.join(folders)}. "
                f"Archs with models: {describe_archs(folders)}."
            )
        models, errors = [], []
        for key in dict.fromkeys(keys):
            try:
                models.append(self.get_model(str(key.arch), key.solver, timeout=timeout))
            except HeurcacheError as error:
                errors.append(error)
        if errors:
            raise errors[0]
        return models

    def invalidate(self, arch: str, solver: str | None = None) -> None:
        """Drop the model that `get_model(arch, solver)` returns, even if it is still loading."""
        check_solver_name(solver)
        for key in self._keys_tried([parse_arch(arch)], solver):
            self._store.invalidate(key)

    def clear(self) -> None:
        """Drop the errata and every model, even one that is loading. The statistics are kept."""
        self._errata.clear()
        self._store.clear()

    def refresh(self) -> Refreshed:
        """Reload the model and errata files that changed on disk. This blocks while they load.

        Other threads are served by the old model until the new one is whole. If a file is bad or
        missing, the old model goes on serving, and the error is logged and returned, not raised.
        If a signal handler calls this while its thread is using the cache, another thread finishes
        the refresh, and one of the errors says so.
        """
        swapped: list[StrPath] = []
        errors: list[HeurcacheError] = []
        try:
            self._reload_changed_files(swapped, errors)
        except WouldDeadlock as error:
            errors.append(error)
        other_errors = [error for error in errors if not isinstance(error, WouldDeadlock)]
        if other_errors != errors:
            thread = threading.Thread(target=self.refresh, name="heurcache refresh", daemon=True)
            if start_if_possible(thread):
                errors = [*other_errors, WouldDeadlock(_REFRESH_HANDED_OVER)]
        return Refreshed(tuple(map(Path, swapped)), tuple(errors))

    def _reload_changed_files(self, swapped: list[StrPath], errors: list[HeurcacheError]) -> None:
        """Append to `swapped` and `errors`, so that what was done is known even if this raises."""
        folders = self._settings.folders()
        try:
            if self._errata.refresh() and (errata_path := self._settings.errata()):
                swapped.append(errata_path)
        except HeurcacheError as error:
            errors.append(error)
        self._store.forget_failures_and_shortcuts()
        for key in self._store.keys():  # noqa: SIM118 - The store is not a dict.
            try:
                reloaded = self._store.refresh(key, lambda source: source.has_changed(folders))
            except HeurcacheError as error:
                errors.append(error)
            else:
                if reloaded:
                    swapped.append(reloaded.value.model.path)
        # A load of an old, bad file may have failed meanwhile.
        self._store.forget_failures_and_shortcuts()

    def stats(self) -> Stats:
        """Return exact counts since the cache was made, and the bytes that it holds now."""
        return self._store.stats()

    def _ranker(
        self, arch: str, solver: str | None, timeout: float | None, borrow: str | None
    ) -> Ranker:
        ranker = self._ready_ranker(arch, solver, borrow)
        return ranker or self._open_ranker(arch, solver, timeout, borrow)

    def _ready_ranker(
        self, arch: str, solver: str | None = None, borrow: str | None = None
    ) -> Ranker | None:
        """Return the ranker that the same request got before, if it is still valid.

        This is the whole of a cache hit. It takes no lock and never blocks.
        """
        # The usual request is keyed by its arch alone, which saves building and hashing a tuple.
        request = arch if solver is None and borrow is None else (arch, solver, borrow)
        try:
            shortcut: tuple[Entry[Source], Ranker] = self._store.shortcuts[request]
        except (KeyError, TypeError):  # `_open_ranker` explains an argument that is unhashable.
            return None
        entry, ranker = shortcut
        entry.used = self._tick()
        return ranker

    def _open_ranker(
        self, arch: str, solver: str | None, timeout: float | None, borrow: str | None
    ) -> Ranker:
        """Find the model and the errata, loading them if need be, and leave a shortcut."""
        # The store replaces this dict whenever a model or the errata change. Taking it first means
        # that a ranker which goes stale meanwhile is left in a dict that nobody reads any longer.
        shortcuts = self._store.shortcuts
        deadline = _deadline_after(timeout)
        if self._watcher is not None:
            self._watcher.ensure_running()
        device = parse_arch(arch)
        check_solver_name(solver)
        lenders = [] if borrow is None else [parse_arch(borrow)]
        find_keys = partial(self._keys_tried, [device, *lenders], solver)
        *absent_keys, key = self._lookups.call(find_keys, deadline)
        errata = self._errata.for_arch(device, _time_left(deadline))
        try:
            entry = self._store.get(key, _time_left(deadline))
        except ModelNotFound as error:
            folders = self._settings.folders()
            places = [line for absent in absent_keys for line in describe_places(folders, absent)]
            if places:
                raise ModelNotFound("\n".join([str(error), "Tried first:", *places])) from None
            raise
        ranker = entry.value.ranker(device, named_memory_bytes(arch, device), errata)
        if self._settings.errata() is not None:
            self._lookups.call(partial(self._errata.check, device, ranker.network), deadline)
        request = arch if solver is None and borrow is None else (arch, solver, borrow)
        remember(shortcuts, request, (entry, ranker), _MAX_SHORTCUTS)
        return ranker

    def _keys_tried(self, devices: list[Arch], solver: str | None) -> list[Key]:
        return keys_tried(self._settings.folders(), devices, solver)


def _check_number(name: str, value: Any, minimum: float = 0) -> None:
    number: Any = value
    if not (isinstance(value, Real) and number >= minimum):
        raise InvalidInput(f"{name} must be a number, at least {minimum:g}, not {brief(value)}")


def _seconds(name: str, value: float, minimum: float = 0) -> float:
    """Check a duration, and cap it at the longest wait that a lock accepts."""
    _check_number(name, value, minimum)
    return float(min(value, threading.TIMEOUT_MAX))


def _deadline_after(timeout: float | None) -> float | None:
    return None if timeout is None else time.monotonic() + _seconds("timeout", timeout)


def _time_left(deadline: float | None) -> float | None:
    return None if deadline is None else deadline - time.monotonic()


class _DefaultCache(ModelCache):
    """The process-wide cache, whose settings come from environment variables."""

    _settings_type = EnvironmentSettings

    def __reduce__(self) -> tuple[Any, ...]:
        """Let `rank` be sent to another process, where it uses that process's own cache."""
        return default_cache, ()


_cache = _DefaultCache([SHIPPED])

get_model = _cache.get_model
get_model_async = _cache.get_model_async
rank = _cache.rank
rank_many = _cache.rank_many


def default_cache() -> ModelCache:
    """Return the process-wide cache: `HEURCACHE_MODEL_PATH`'s folders, then the shipped models."""
    return _cache
