"""`ModelCache`: models by arch and solver, and the rankings that they give."""

import threading
import time
from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

from heurcache._runtime.files import StrPath
from heurcache._runtime.sharing import remember
from heurcache._runtime.text import brief
from heurcache.cache.background import Watcher, in_own_thread
from heurcache.cache.errata_file import ErrataFile
from heurcache.cache.load_once import Entry, LoadOnce, Stats
from heurcache.cache.locate import Key, available, describe_archs, describe_places, keys_tried
from heurcache.cache.settings import SHIPPED, EnvironmentSettings, Settings
from heurcache.cache.source import Source
from heurcache.devices.memory import named_memory_bytes
from heurcache.devices.names import Arch, parse_arch
from heurcache.errors import HeurcacheError, InvalidInput, ModelNotFound
from heurcache.families.base import Candidate, Family
from heurcache.families.conditions import Facts
from heurcache.model.errata import forbidden
from heurcache.model.model import Model, network_of
from heurcache.model.package import check_solver_name
from heurcache.ranking.ranker import Ranker
from heurcache.ranking.ranking import Ranking

DEFAULT_MAX_BYTES = 2**28
_MOST_SHORTCUTS = 4096


class Refreshed(NamedTuple):
    """The files that `refresh` took up, and why it could not take up others."""

    swapped: tuple[Path, ...]
    errors: tuple[HeurcacheError, ...]


class ModelCache:
    """The models in `folders`, loaded once each and shared by any number of threads.

    Earlier folders win. `max_bytes` bounds the models held, counted as their files' content.
    `errata` is a TOML file of known-bad picks. With `refresh_interval` (seconds), a daemon thread
    calls `refresh` from the first use on.

    Calls that need a model block while it loads, for at most `timeout` seconds if that is given.
    They raise `ModelNotFound`, `ModelCorrupt` or `DeadlineExceeded`. Where `arch` has no model,
    that of the arch `borrow` answers, and its rankings are never `in_domain`.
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
            lambda held: network_of(held.model).size_bytes,
            max_bytes,
        )
        self._tick = self._store.tick
        self._watcher = None
        if refresh_interval is not None:
            interval_s = _seconds("refresh_interval", refresh_interval, least=0.001)
            self._watcher = Watcher(self.refresh, interval_s)

    @property
    def folders(self) -> tuple[Path, ...]:
        """Where it looks, in order."""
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
        ranker = self._ready_ranker(_request(arch, solver, borrow))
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
        # `_request` and `_ready_ranker`, written out: two calls would double the cost of a hit.
        request = arch if solver is None and borrow is None else (arch, solver, borrow)
        ranker: Ranker
        try:
            entry, ranker = self._store.shortcuts[request]
        except (KeyError, TypeError):
            entry = None
        if entry is None:
            ranker = self._open_ranker(arch, solver, timeout, borrow)
        else:
            entry.used = self._tick()
        if max_workspace is not None:
            _check_number("max_workspace", max_workspace)
        elif candidates is None and type(problem) is ranker.packed_type:
            token_of = ranker.token
            if (known := ranker.remembered.get(token_of(problem))) is not None:
                return known  # type: ignore[no-any-return]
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
        """Like `rank` for each problem, all by one model, and several times as fast."""
        if max_workspace is not None:
            _check_number("max_workspace", max_workspace)
        ranker = self._ranker(arch, solver, timeout, borrow)
        return ranker.rank_many(problems, candidates, max_workspace)

    def preload(self, arch: str, *, timeout: float | None = None) -> list[Model]:
        """Load all of an arch's models, waiting at most `timeout` seconds for each.

        An arch with compute units gets just the models that would answer it. If one fails, the
        rest are still loaded before its error is raised.
        """
        device, folders = parse_arch(arch), self._settings.folders()
        keys = [key for key in available(folders) if key.arch.name == device.name]
        if device.compute_units is not None:
            keys = [Key(device, k.solver) for k in keys if k.arch in device.widening()]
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
        """Drop the one model that `get_model` names so, even if it is still loading."""
        check_solver_name(solver)
        for key in self._keys_tried([parse_arch(arch)], solver):
            self._store.invalidate(key)

    def clear(self) -> None:
        """Drop every model, even those still loading, and the errata. Counters run on."""
        self._errata.clear()
        self._store.clear()

    def refresh(self) -> Refreshed:
        """Take up model and errata files that changed on disk. Blocks while they load.

        Other threads are served by the old model until the new one is whole. A bad or missing file
        leaves the old one serving; it is logged and returned, not raised.
        """
        folders = self._settings.folders()
        swapped: list[StrPath] = []
        errors: list[HeurcacheError] = []
        try:
            if self._errata.refresh():
                swapped += filter(None, [self._settings.errata()])
        except HeurcacheError as error:
            errors.append(error)
        self._store.reconsider()
        for key in self._store.keys():  # noqa: SIM118 - it is no dict
            try:
                new = self._store.refresh(key, lambda held: held.has_changed(folders))
            except HeurcacheError as error:
                errors.append(error)
            else:
                swapped += [new.value.model.path] if new else []
        self._store.reconsider()  # A load of an old, bad file may have failed meanwhile.
        return Refreshed(tuple(map(Path, swapped)), tuple(errors))

    def stats(self) -> Stats:
        """Return exact counts since the cache was made, and the bytes that it holds now."""
        return self._store.stats()

    def _ranker(
        self, arch: str, solver: str | None, timeout: float | None, borrow: str | None
    ) -> Ranker:
        ranker = self._ready_ranker(_request(arch, solver, borrow))
        return ranker or self._open_ranker(arch, solver, timeout, borrow)

    def _ready_ranker(self, request: Hashable) -> Ranker | None:
        try:
            found: tuple[Entry[Source], Ranker] = self._store.shortcuts[request]
        except (KeyError, TypeError):
            return None
        found[0].used = self._tick()
        return found[1]

    def _open_ranker(
        self, arch: str, solver: str | None, timeout: float | None, borrow: str | None
    ) -> Ranker:
        shortcuts = self._store.shortcuts  # Taken first: see `LoadOnce`.
        deadline = None if timeout is None else time.monotonic() + _seconds("timeout", timeout)
        if self._watcher is not None:
            self._watcher.ensure_running()
        device = parse_arch(arch)
        check_solver_name(solver)
        lenders = [] if borrow is None else [parse_arch(borrow)]
        *absent, key = self._keys_tried([device, *lenders], solver)
        errata = self._errata.for_arch(device, _time_left(deadline))
        try:
            entry = self._store.get(key, _time_left(deadline))
        except ModelNotFound as error:
            places = [
                line for one in absent for line in describe_places(self._settings.folders(), one)
            ]
            if places:
                raise ModelNotFound("\n".join([str(error), "Tried first:", *places])) from None
            raise
        ranker = entry.value.ranker(device, named_memory_bytes(arch, device), errata)
        self._errata.check(device, ranker.model)
        remember(shortcuts, _request(arch, solver, borrow), (entry, ranker), _MOST_SHORTCUTS)
        return ranker

    def _keys_tried(self, devices: list[Arch], solver: str | None) -> list[Key]:
        return keys_tried(self._settings.folders(), devices, solver)


# TEMPORARY: the four functions below are replaced by `CacheView`.
def ranker_by_rules_of(
    family: Family, cache: ModelCache, arch: str, borrow: str | None = None
) -> Ranker:
    """Return a new ranker of the arch's solvers, for which `family` says what can run."""
    shared = cache._ranker(arch, None, None, borrow)  # noqa: SLF001
    return Ranker(shared.model, shared.device._replace(family=family), shared.errata)


def generation(cache: ModelCache) -> object:
    """Return an object that is replaced whenever a model or the errata may have changed."""
    return cache._store.shortcuts  # noqa: SLF001


def touch(cache: ModelCache, arch: str) -> None:
    """Count a use of the arch's solver model, which staves off its eviction. Never blocks."""
    cache._ready_ranker(arch)  # noqa: SLF001


def ruled_out(
    cache: ModelCache, arch: str, family: Family, facts: Facts, kernels: Sequence[str]
) -> dict[str, str]:
    """Return the kernels that errata forbid, with the reason, for callers that have no model."""
    errata = cache._errata.for_arch(parse_arch(arch))  # noqa: SLF001
    cache._errata.check(parse_arch(arch), kernels=kernels)  # noqa: SLF001
    found = forbidden([one for one in errata if one.applies(family, facts)], None, kernels)
    return {kernels[position]: reason for position, reason in found.items()}


def _request(arch: str, solver: str | None, borrow: str | None) -> Hashable:
    return arch if solver is None and borrow is None else (arch, solver, borrow)


def _check_number(name: str, value: Any, least: float = 0) -> None:
    number: Any = value
    if not (isinstance(value, Real) and number >= least):
        raise InvalidInput(f"{name} must be a number, at least {least:g}, not {brief(value)}")


def _seconds(name: str, value: float, least: float = 0) -> float:
    _check_number(name, value, least)
    return float(min(value, threading.TIMEOUT_MAX))


def _time_left(deadline: float | None) -> float | None:
    return None if deadline is None else deadline - time.monotonic()


class _DefaultCache(ModelCache):
    _settings_type = EnvironmentSettings

    def __reduce__(self) -> tuple[Any, ...]:
        """So `rank` can be sent to another process, where it uses that one's cache."""
        return default_cache, ()


_cache = _DefaultCache([SHIPPED])

get_model = _cache.get_model
get_model_async = _cache.get_model_async
rank = _cache.rank
rank_many = _cache.rank_many


def default_cache() -> ModelCache:
    """Return the process-wide cache: `HEURCACHE_MODEL_PATH`'s folders, then the shipped models."""
    return _cache
