"""Works out the order in which to try an arch's kernels, from its model and the errata."""

import copy
import logging
import math
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter

from heurcache._runtime.flag import Flag
from heurcache._runtime.forking import renew_after_fork
from heurcache._runtime.lock import SignalSafeLock
from heurcache._runtime.sharing import remember
from heurcache._runtime.text import printable
from heurcache.cache.model_cache import ModelCache
from heurcache.cache.view import CacheView
from heurcache.devices.names import parse_arch
from heurcache.dispatch import workers
from heurcache.dispatch.kernel import Kernel
from heurcache.dispatch.profile import MODEL_LOAD, MODEL_SEARCH, Profile
from heurcache.dispatch.run import Deadlines, describe_error, scale_deadlines
from heurcache.errors import HeurcacheError
from heurcache.families.conv import CONV
from heurcache.families.conv.problem import ConvProblem
from heurcache.model.model import Model
from heurcache.ranking.ranking import Ranking

# How often to look again, in the background, for a model that was missing or damaged.
SEARCH_AGAIN_S = 1.0
# Calls wait for the model to load for at most this long, or for half the call deadline if that is
# shorter. After that, they go on without it.
MAX_LOAD_WAIT_S = 10.0
MAX_PLANS = 4096

_log = logging.getLogger("heurcache")


@dataclass(frozen=True, slots=True)
class CallPlan:
    """What every call of one problem needs to know.

    `kernels` are in the order to try them, and leave out those that errata forbid. `forbidden`
    gives the reason for each of those. If `ranking` is None, `no_ranking_reason` says why.
    `applies` holds the kernels' answers about this problem, and calls fill it in as they ask.
    """

    kernels: tuple[Kernel, ...]
    forbidden: dict[str, str]
    ranking: Ranking | None
    no_ranking_reason: str
    deadlines: Deadlines
    applies: dict[str, bool]


@dataclass(frozen=True)
class _ModelState:
    """The model, or the reason why there is none, and the plans that were made from it."""

    model: Model | None
    no_model_reason: str = ""
    plans: dict[ConvProblem, CallPlan] = field(default_factory=dict)


class _Lookup:
    """One attempt to get the errata and the model. It is valid until the cache's version changes.

    A worker writes `state` or `error` and then sets `errata_read`. It sets `done` once it has also
    looked for the model. Callers wait for `done` only until `wait_until`.
    """

    def __init__(self, cache_version: object, wait_until: float) -> None:
        self.cache_version = cache_version
        self.wait_until = wait_until
        self.search_again_at = math.inf
        self.errata_read = Flag()
        self.done = Flag()
        self.state: _ModelState | None = None
        self.error: Exception | None = None


class Planner:
    """Makes and remembers the plans for one arch. Any number of threads may share it.

    Only workers read the errata and load the model, so a stuck disk cannot hold a caller past its
    deadline. `_lock` guards replacing `_lookup`, and `_warned`. Plans and `_applies` are read and
    added to without it, since a race only makes a plan twice.
    """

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
        # The quarantine uses the bare name, so it holds for any number of compute units.
        self.arch_name = parse_arch(arch).name
        self.kernels = {kernel.name: kernel for kernel in kernels}
        self._cache, self._deadlines, self._profile = cache, deadlines, profile
        self._view = CacheView(cache, arch)
        self.winners = winners
        self._applies: dict[ConvProblem, dict[str, bool]] = {}
        self._profiled_model: Model | None = None  # The model whose load was last recorded.
        self._warned = False
        self.renew()
        renew_after_fork(self)

    def renew(self) -> None:
        """Make a new lock, and forget any lookup. A forked child also calls this."""
        self._lock = SignalSafeLock()
        self._lookup = _Lookup(None, 0.0)

    def plan(self, problem: ConvProblem, deadline: float) -> CallPlan | None:
        """Return the problem's plan, or None if the errata are still unread at `deadline`."""
        lookup = self._lookup
        if lookup.cache_version is not self._view.version():
            lookup = self._start_lookup()
        if not lookup.done.is_set:
            lookup.done.wait(workers.time_until(min(lookup.wait_until, deadline)))
            if not lookup.errata_read.wait(workers.time_until(deadline)):
                return None
        state = lookup.state
        if state is None:
            assert lookup.error is not None
            raise copy.copy(lookup.error) from lookup.error
        if state.model is not None:
            self._view.mark_used()
        elif perf_counter() > lookup.search_again_at:
            lookup.search_again_at = math.inf
            workers.start(partial(self._find_model, lookup, None))
        plan = state.plans.get(problem)
        if plan is None:
            plan = self._make_plan(state, problem, deadline)
            remember(state.plans, problem, plan, MAX_PLANS)
        return plan

    def _start_lookup(self) -> _Lookup:
        """Return the lookup for the cache's present version, starting it if nobody has yet."""
        with self._lock:
            current, lookup = self._view.version(), self._lookup
            if lookup.cache_version is not current:
                max_wait_s = min(self._deadlines.call / 2, MAX_LOAD_WAIT_S)
                lookup = _Lookup(current, perf_counter() + max_wait_s)
                workers.start(partial(self._look_up, lookup, threading.get_ident()))
                self._lookup = lookup
            return lookup

    def _look_up(self, lookup: _Lookup, caller: int) -> None:
        """Read the errata and then find the model. A worker runs this for the thread `caller`."""
        try:
            self._view.forbidden_kernels(CONV, {}, list(self.kernels))
        except Exception as error:  # Without the errata, no kernel is known to be safe.
            lookup.error = error
            lookup.cache_version = None  # This makes the next call start a new lookup.
            lookup.errata_read.set()
        else:
            lookup.state = _ModelState(None, f"the model of {self.arch} is still loading")
            lookup.errata_read.set()
            self._find_model(lookup, caller)
        finally:
            lookup.done.set()

    def _find_model(self, lookup: _Lookup, caller: int | None) -> None:
        """Load the model into `lookup`. `caller` is None for a retry that nobody waits for."""
        began = perf_counter()
        try:
            state = _ModelState(self._cache.get_model(self.arch))
        except Exception as error:
            known = isinstance(error, HeurcacheError)
            state = _ModelState(None, str(error) if known else describe_error(error))
        ended = perf_counter()
        thread = caller if ended < lookup.wait_until else None
        if state.model is None:
            lookup.search_again_at = ended + SEARCH_AGAIN_S
            if caller is not None:
                self._profile.add_span((MODEL_SEARCH, began, ended), thread)
            elif lookup.state is not None and lookup.state.no_model_reason == state.no_model_reason:
                return  # Nothing has changed, so the existing plans are kept.
        elif state.model is not self._profiled_model:
            self._profiled_model = state.model
            self._profile.add_span((MODEL_LOAD, began, ended), thread)
        lookup.state = state

    def _make_plan(self, state: _ModelState, problem: ConvProblem, deadline: float) -> CallPlan:
        names = list(self.kernels)
        ranking = None
        no_ranking_reason = state.no_model_reason
        forbidden = self._view.forbidden_kernels(CONV, problem.facts(), names)
        if state.model is not None and names:
            try:
                timeout = workers.time_until(deadline)
                ranking = self._cache.rank(self.arch, problem, None, names, timeout=timeout)
                names = ranking.names
            except HeurcacheError as error:
                no_ranking_reason = str(error)
        if no_ranking_reason:
            self._warn_once_of_fixed_order(no_ranking_reason)
        winner = self.winners.get(problem)
        names.sort(key=lambda name: name != winner)  # The sort is stable: only the winner moves.
        kernels = tuple(self.kernels[name] for name in names if name not in forbidden)
        on_gpu = self.arch_name.startswith(("gfx", "sm"))
        deadlines = scale_deadlines(self._deadlines, problem, on_gpu=on_gpu)
        applies = self._known_applicability(problem)
        return CallPlan(kernels, forbidden, ranking, no_ranking_reason, deadlines, applies)

    def _warn_once_of_fixed_order(self, reason: str) -> None:
        with self._lock:
            already_warned, self._warned = self._warned, True
        if not already_warned:
            message = f"kernels for {self.arch} are tried in a fixed order: {reason}"
            _log.warning("%s", printable(message))

    def _known_applicability(self, problem: ConvProblem) -> dict[str, bool]:
        """Return the kernels' answers about `problem`. They are kept when the model changes."""
        applies = self._applies.get(problem)
        if applies is None:
            applies = {
                name: True for name, kernel in self.kernels.items() if kernel.applies is None
            }
            remember(self._applies, problem, applies, MAX_PLANS)
        return applies
