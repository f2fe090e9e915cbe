"""Runs kernels under their deadline, and recovers the device after a hang.

Three threads can take part in a run. A *worker* is inside the kernel. The *caller* only waits, so
it may leave at any moment, at its call deadline or on Ctrl-C. A run that is slow or left behind
gets a *supervisor*, which declares the hang and cleans up whether or not anyone still waits.

With a `reset` hook, all runs share one device. A hang wedges it for every later kernel, so only
the oldest run can be declared hung. That closes the device and cuts all other runs short: whatever
they return or raise is dropped, and their callers retry once the device is open again.
"""

import contextvars
import logging
import math
import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from time import perf_counter

from heurcache._runtime.flag import Flag
from heurcache._runtime.forking import reset_after_fork
from heurcache._runtime.text import printable
from heurcache.dispatch import shutdown, workers
from heurcache.dispatch.kernel import call_cancel
from heurcache.dispatch.quarantine import Quarantine
from heurcache.dispatch.run import (
    HISTORY,
    Run,
    State,
    Step,
    Work,
    describe_error,
    waited_for_a_core,
)

# Threads that may be stuck at once. One hang can strand a thread of every caller.
MOST_ABANDONED = 28
MOST_ABANDONED_PER_CALLER = 4

_SLOW = 1 / 8  # The share of the kernel deadline after which a run gets a supervisor.
_POLL_S = 0.005
# A supervisor that wakes this late was stalled with the whole process, and so was its kernel.
_STALL_S = 0.1
_log = logging.getLogger("heurcache")


class Watchdog:
    """`_lock` guards the collections, `resets`, and runs' states. No hook or kernel runs under it.

    The quarantine's lock may be taken under it, never the other way round.
    """

    def __init__(self, reset: Callable[[], object] | None, quarantine: Quarantine) -> None:
        self._reset = reset
        self._quarantine = quarantine
        self._history: list[Step] = []  # Only appended to, or replaced, so runs need not copy it.
        self._most_callers = 1
        self.resets = 0  # Read before choosing a kernel: a reset makes the choice stale.
        self.reset_thread_state()
        reset_after_fork(self)

    def reset_thread_state(self) -> None:
        self._lock = threading.Lock()
        self._running: dict[Run, None] = {}  # Oldest first.
        self._abandoned: set[object] = set()
        self._open = Flag(is_set=True)

    def is_open(self) -> bool:
        """Say whether no recovery is under way."""
        return self._open.is_set

    def wait_until_open(self, until: float) -> bool:
        """Wait for a recovery to end; False if `until` came first."""
        return self._open.wait(workers.time_until(until))

    def too_many_abandoned(self) -> int:
        """Return the number of stuck threads if it is at the limit, or else 0."""
        count = len(self._abandoned)
        limit = MOST_ABANDONED + MOST_ABANDONED_PER_CALLER * self._most_callers
        return count if count >= limit else 0

    def perform(self, run: Run, work: Work, resets: int, until: float) -> bool:
        """Start `run` and wait until it is settled; False if `until` came first."""
        job = partial(contextvars.copy_context().run, self._work, run, work, resets)
        supervised = False
        try:
            workers.start(job, run.signal)
            workers.wait(run.signal, min(until, perf_counter() + run.deadlines.kernel * _SLOW))
            if not run.settled:
                workers.start(partial(self._supervise, run))
                supervised = True
            while not run.settled and workers.wait(run.signal, until):
                pass
            return run.settled
        finally:
            if not run.settled and self._leave(run) and not supervised:
                workers.start(partial(self._supervise, run))

    def _leave(self, run: Run) -> bool:
        """Walk away from a run, and say whether its kernel still needs watching."""
        with self._lock:
            if run.state is State.QUEUED:
                self._end_locked(run, State.CUT)
            if run.worker_id and run.ended is None:
                self._abandoned.add(run)
            return run.state is State.RUNNING

    def _work(self, run: Run, work: Work, resets: int) -> None:
        wait_for_turn, compute = work
        run.worker_id = threading.get_native_id()
        result = error = None
        try:
            if wait_for_turn is not None:
                shutdown.call_foreign(wait_for_turn, run.caller)
            if self._admit(run, resets):
                result = shutdown.call_foreign(compute, run.caller)
        except BaseException as raised:
            error = raised
        with self._lock:
            run.ended = now = perf_counter()
            self._abandoned.discard(run)
            if run.state is State.RUNNING and len(self._running) > 1:
                for other in reversed(self._running):
                    if other is run:
                        break
                    other.clock_from = now  # It may have been queueing behind this one.
            if run.state in (State.QUEUED, State.RUNNING):
                self._end_locked(run, State.DONE)
                run.result, run.error = result, error
                if error is not None and self._reset is not None:
                    run.alongside = tuple(self._running)
                run.settled = True  # The worker gives the signal, once it is free for the next run.
        del error  # Its traceback holds this frame.

    def _admit(self, run: Run, resets: int) -> bool:
        with self._lock:
            if run.state is not State.QUEUED:
                return False
            if resets != self.resets or not self._open.is_set:
                self._end_locked(run, State.CUT)
                run.settled = True
                return False
            if len(self._history) == 2 * HISTORY:
                self._history = self._history[HISTORY:]
            run.earlier = self._history, len(self._history)
            if not run.asks:
                self._history.append(run.step)
            run.started = run.clock_from = perf_counter()
            run.state = State.RUNNING
            self._running[run] = None
            if len(self._running) > self._most_callers:
                self._most_callers = len(self._running)
            return True

    def _end_locked(self, run: Run, state: State) -> None:
        run.state = state
        self._running.pop(run, None)
        if run.supervisor is not None:
            run.supervisor.put(None)

    def _supervise(self, run: Run) -> None:
        signal: workers.Signal = SimpleQueue()
        run.supervisor = signal
        limit = run.deadlines.kernel
        while run.state is State.QUEUED:
            workers.wait(signal, perf_counter() + min(limit * _SLOW, _STALL_S))
        waited, not_before = waited_for_a_core(run), 0.0
        while run.state is State.RUNNING:
            assert run.started is not None
            queued = waited_for_a_core(run) - waited
            due = max(run.started + queued + limit, run.clock_from + limit, not_before)
            if perf_counter() >= due and self._declare_hung(run):
                self._clean_up(run)
                return
            wake_at = max(due, perf_counter() + _POLL_S)
            workers.wait(signal, wake_at)
            late = perf_counter() - wake_at
            if late > _STALL_S and not not_before:
                not_before = perf_counter() + limit

    def _declare_hung(self, run: Run) -> bool:
        with self._lock:
            now = perf_counter()
            if run.state is not State.RUNNING or now < run.clock_from + run.deadlines.kernel:
                return False
            if self._reset is not None and next(iter(self._running)) is not run:
                return False
            self._quarantine.add(run, run.overrun())
            run.hung_at = now
            self._end_locked(run, State.HUNG)
            self._abandoned.add(run)
            if self._reset is not None:
                self._open.is_set = False
                self._cut_all_locked(run)
            return True

    def _cut_all_locked(self, cause: Run | None) -> None:
        self.resets += 1
        for run in list(self._running):
            self._end_locked(run, State.CUT)
            self._abandoned.add(run)
            run.cut_by = cause
            run.settle()

    def _clean_up(self, run: Run) -> None:
        name, cancel, budget = run.kernel.name, run.kernel.cancel, run.deadlines.cleanup
        until = perf_counter() + budget
        try:
            self._quarantine.announce(run)
            accused, run.cut_by = run.cut_by, None
            if accused and accused.kernel is not run.kernel and accused.ended is not None:
                # This kernel was on the device at the last hang too, and has now hung by itself,
                # while the reset freed the one that took the blame then.
                self._quarantine.acquit(accused, f"{name} caused its hang")
            if cancel is not None and not run.asks:
                share = until - budget / 2 if self._reset and budget < math.inf else until
                hook = partial(call_cancel, cancel, run.problem)
                self._bounded(f"the cancel hook of {name}", hook, share)
            if self._reset is not None:
                self._bounded(f"the reset after {name}", self._reset, until, cuts=True)
        finally:
            self._open.set()
            run.settle()

    def _bounded(
        self, what: str, hook: Callable[[], object], until: float, *, cuts: bool = False
    ) -> None:
        """Wait for a hook until `until`. With `cuts`, ending later still cuts runs short."""
        done: workers.Signal = SimpleQueue()
        ended = False

        def call() -> None:
            nonlocal ended
            try:
                shutdown.call_foreign(hook)
            except Exception as error:
                _log.warning("%s", printable(f"{what} raised {describe_error(error)}"))
            finally:
                with self._lock:
                    ended = True
                    if cuts and done in self._abandoned:
                        self._cut_all_locked(None)
                    self._abandoned.discard(done)
                done.put(None)

        workers.start(call)
        workers.wait(done, until)
        with self._lock:
            if ended:
                return
            self._abandoned.add(done)
        _log.warning("%s is stuck past the cleanup deadline; going on without it", printable(what))
