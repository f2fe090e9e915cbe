"""The order in which to try one arch's kernels for each problem, from its model and errata."""

import copy
import logging
import math
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter

from heurcache._runtime.flag import Flag
from heurcache._runtime.forking import reset_after_fork
from heurcache._runtime.sharing import remember
from heurcache._runtime.text import printable
from heurcache.cache.model_cache import ModelCache
from heurcache.cache.view import CacheView
from heurcache.devices.names import parse_arch
from heurcache.dispatch import workers
from heurcache.dispatch.kernel import Kernel
from heurcache.dispatch.profile import MODEL_LOAD, MODEL_SEARCH, Profile
from heurcache.dispatch.run import Deadlines, describe_error, fitted
from heurcache.errors import HeurcacheError
from heurcache.families.conv import CONV
from heurcache.families.conv.problem import ConvProblem
from heurcache.model.model import Model
from heurcache.ranking.ranking import Ranking

SEARCH_AGAIN_S = 1.0  # How often to look, in the background, for a model that was missing or bad.
MOST_LOAD_WAIT_S = 10.0  # After this, or half the call deadline, calls go on without the model.
MOST_PLANS = 4096

_log = logging.getLogger("heurcache")


@dataclass(frozen=True, slots=True)
class CallPlan:
    """`kernels` are best first, without those that errata have `forbidden`."""

    kernels: tuple[Kernel, ...]
    forbidden: dict[str, str]
    ranking: Ranking | None
    why_fixed: str  # Why there is no ranking.
    deadlines: Deadlines
    applies: dict[str, bool]  # Filled in as kernels are asked.


@dataclass(frozen=True)
class _Source:
    """A model or the lack of one, and the plans that rest on it."""

    model: Model | None
    why_none: str = ""
    plans: dict[ConvProblem, CallPlan] = field(default_factory=dict)


class _Lookup:
    """One search for the errata and the model, good while the cache stays in `cache_version`."""

    def __init__(self, cache_version: object, wait_until: float) -> None:
        self.cache_version = cache_version
        self.wait_until = wait_until
        self.search_again_at = math.inf
        self.errata_read = Flag()  # Then there is a source, or else an error.
        self.done = Flag()
        self.source: _Source | None = None
        self.error: Exception | None = None


class Planner:
    """Only workers touch the disk. `_lock` guards starting a lookup; plans are read without it."""

    def __init__(
        self,
        arch: str,
        kernels: Sequence[Kernel],
        cache: ModelCache,
        deadlines: Deadlines,
        profile: Profile,
        winners: Mapping[ConvProblem, str],
    ) -> None:
        self.arch = arch
        self.arch_name = parse_arch(arch).name  # A quarantine holds whatever the compute units.
        self.kernels = {kernel.name: kernel for kernel in kernels}
        self._cache, self._deadlines, self._profile = cache, deadlines, profile
        self._view = CacheView(cache, arch)
        self.winners = winners
        self._applies: dict[ConvProblem, dict[str, bool]] = {}
        self._counted: Model | None = None  # The model whose load is in the profile.
        self._warned = False
        self.reset_thread_state()
        reset_after_fork(self)

    def reset_thread_state(self) -> None:
        self._lock = threading.Lock()
        self._lookup = _Lookup(None, 0.0)

    def plan(self, problem: ConvProblem, until: float) -> CallPlan | None:
        """Return the problem's plan, or None if the errata are still unread at `until`."""
        lookup = self._lookup
        if lookup.cache_version is not self._view.version():
            lookup = self._start_lookup()
        if not lookup.done.is_set:
            lookup.done.wait(workers.time_until(min(lookup.wait_until, until)))
            if not lookup.errata_read.wait(workers.time_until(until)):
                return None
        source = lookup.source
        if source is None:
            assert lookup.error is not None
            raise copy.copy(lookup.error) from lookup.error
        if source.model is not None:
            self._view.mark_used()
        elif perf_counter() > lookup.search_again_at:
            lookup.search_again_at = math.inf
            workers.start(partial(self._find_model, lookup, None))
        return source.plans.get(problem) or remember(
            source.plans, problem, self._make_plan(source, problem, until), MOST_PLANS
        )

    def _start_lookup(self) -> _Lookup:
        with self._lock:
            current, lookup = self._view.version(), self._lookup
            if lookup.cache_version is not current:
                patience = min(self._deadlines.call / 2, MOST_LOAD_WAIT_S)
                lookup = _Lookup(current, perf_counter() + patience)
                workers.start(partial(self._look_up, lookup, threading.get_ident()))
                self._lookup = lookup
            return lookup

    def _look_up(self, lookup: _Lookup, caller: int) -> None:
        try:
            self._view.forbidden_kernels(CONV, {}, list(self.kernels))
        except Exception as error:  # Without the errata, no kernel is known to be safe.
            lookup.error, lookup.cache_version = error, None
            lookup.errata_read.set()
        else:
            lookup.source = _Source(None, f"the model of {self.arch} is still loading")
            lookup.errata_read.set()
            self._find_model(lookup, caller)
        finally:
            lookup.done.set()

    def _find_model(self, lookup: _Lookup, caller: int | None) -> None:
        began = perf_counter()
        try:
            source = _Source(self._cache.get_model(self.arch))
        except Exception as error:
            known = isinstance(error, HeurcacheError)
            source = _Source(None, str(error) if known else describe_error(error))
        ended = perf_counter()
        thread = caller if ended < lookup.wait_until else None
        if source.model is None:
            lookup.search_again_at = ended + SEARCH_AGAIN_S
            if caller is not None:
                self._profile.add_span((MODEL_SEARCH, began, ended), thread)
            elif lookup.source is not None and lookup.source.why_none == source.why_none:
                return  # The plans still hold.
        elif source.model is not self._counted:
            self._counted = source.model
            self._profile.add_span((MODEL_LOAD, began, ended), thread)
        lookup.source = source

    def _make_plan(self, source: _Source, problem: ConvProblem, until: float) -> CallPlan:
        names, ranking, why_fixed = list(self.kernels), None, source.why_none
        forbidden = self._view.forbidden_kernels(CONV, problem.facts(), names)
        if source.model is not None and names:
            try:
                ranking = self._cache.rank(
                    self.arch, problem, None, names, timeout=workers.time_until(until)
                )
                names = ranking.names
            except HeurcacheError as error:
                why_fixed = str(error)
        if why_fixed:
            with self._lock:
                first, self._warned = not self._warned, True
            if first:
                message = f"kernels for {self.arch} are tried in a fixed order: {why_fixed}"
                _log.warning("%s", printable(message))
        applies = self._applies.get(problem)
        if applies is None:
            applies = {name: True for name, one in self.kernels.items() if one.applies is None}
            remember(self._applies, problem, applies, MOST_PLANS)
        winner = self.winners.get(problem)
        names.sort(key=lambda name: name != winner)
        kernels = tuple(self.kernels[name] for name in names if name not in forbidden)
        deadlines = fitted(
            self._deadlines, problem, on_gpu=self.arch_name.startswith(("gfx", "sm"))
        )
        return CallPlan(kernels, forbidden, ranking, why_fixed, deadlines, applies)
