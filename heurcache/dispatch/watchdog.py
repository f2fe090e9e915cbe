"""Runs kernels under their deadline, and recovers the device after a hang.

Up to three threads take part in a run. A *worker* is inside the kernel. The *caller* only waits, so
it can leave at any moment, at its call deadline or on Ctrl-C. A run that is slow, or whose caller
has left, also gets a *supervisor*. The supervisor declares the hang and cleans up, whether or not
anyone is still waiting.

With a `reset` hook, all runs are taken to share one device. A hang wedges that device for every
later kernel, so only the oldest run can be declared hung. Declaring it closes the device and aborts
all other runs. Whatever they return or raise is discarded, and their callers try again once the
device is open.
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
from heurcache._runtime.forking import renew_after_fork
from heurcache._runtime.lock import SignalSafeLock, WouldDeadlock
from heurcache._runtime.text import printable
from heurcache.dispatch import shutdown, workers
from heurcache.dispatch.kernel import call_cancel
from heurcache.dispatch.quarantine import Quarantine
from heurcache.dispatch.run import (
    HISTORY_LENGTH,
    HistoryEntry,
    Run,
    State,
    Work,
    describe_error,
    run_queue_wait_s,
)

# The limit on threads that are stuck in abandoned kernels and hooks. It grows with the number of
# concurrent callers, because a single hang can strand a thread for each of them.
MAX_ABANDONED = 28
MAX_ABANDONED_PER_CALLER = 4

_SUPERVISE_AFTER = 1 / 8  # A run gets a supervisor after this fraction of the kernel deadline.
_POLL_S = 0.005
# If a supervisor wakes this much later than it asked to, the whole process was stalled, and so was
# the kernel.
_STALL_S = 0.1
_log = logging.getLogger("heurcache")


class Watchdog:
    """Starts runs on workers, and deals with those that overrun.

    `_lock` guards changes to `_running`, `_abandoned`, `_history`, `_peak_callers`, `resets` and
    each run's `state`. No kernel or hook runs under it. The quarantine's lock may be taken under
    `_lock`, but never the other way round.
    """

    def __init__(self, reset: Callable[[], object] | None, quarantine: Quarantine) -> None:
        self._reset = reset
        self._quarantine = quarantine
        # This list is only appended to or replaced, so a run can keep it without copying it.
        self._history: list[HistoryEntry] = []
        self._peak_callers = 1
        # The number of resets so far. A caller reads it before choosing a kernel and passes it to
        # `perform`, because a reset in between makes the choice out of date.
        self.resets = 0
        self.renew()
        renew_after_fork(self)

    def renew(self) -> None:
        """Make a new lock, and start with an idle, open device. A forked child also calls this."""
        self._lock = SignalSafeLock()
        self._running: dict[Run, None] = {}  # Oldest first.
        self._abandoned: set[object] = set()  # Runs and hooks whose threads may be stuck.
        self._open = Flag(is_set=True)
        self._hook_threads: set[int] = set()  # Each thread adds and removes only itself.

    def is_open(self) -> bool:
        """Return whether kernels may start, which is whenever the device is not being reset."""
        return self._open.is_set

    def wait_until_open(self, deadline: float) -> bool:
        """Wait for a reset to end. Return False if `deadline` comes first."""
        if threading.get_ident() in self._hook_threads:
            raise WouldDeadlock("a hook cannot call conv while its dispatcher resets the device")
        return self._open.wait(workers.time_until(deadline))

    def too_many_abandoned(self) -> int:
        """Return the number of stuck threads if it is at the limit, or else 0."""
        count = len(self._abandoned)
        limit = MAX_ABANDONED + MAX_ABANDONED_PER_CALLER * self._peak_callers
        return count if count >= limit else 0

    def perform(self, run: Run, work: Work, resets: int, deadline: float) -> bool:
        """Start `run` and wait until it has finished. Return False if `deadline` comes first."""
        job = partial(contextvars.copy_context().run, self._work, run, work, resets)
        supervised = False
        try:
            workers.start(job, run.signal)
            workers.wait(
                run.signal, min(deadline, perf_counter() + run.deadlines.kernel * _SUPERVISE_AFTER)
            )
            if not run.finished:
                workers.start(partial(self._supervise, run))
                supervised = True
            while not run.finished and workers.wait(run.signal, deadline):
                pass
            return run.finished
        finally:
            if not run.finished and self._leave(run) and not supervised:
                workers.start(partial(self._supervise, run))

    def _leave(self, run: Run) -> bool:
        """Record that the caller has left a run, and return whether it still needs a supervisor."""
        with self._lock:
            if run.state is State.QUEUED:
                self._end_locked(run, State.ABORTED)
            if run.worker_id and run.ended is None:
                self._abandoned.add(run)
            return run.state is State.RUNNING

    def _work(self, run: Run, work: Work, resets: int) -> None:
        """Do the run's work and record its outcome. A worker runs this."""
        wait_for_earlier_work, compute = work
        run.worker_id = threading.get_native_id()
        result = error = None
        try:
            if wait_for_earlier_work is not None:
                shutdown.call_user_code(wait_for_earlier_work, run.caller)
            if self._admit(run, resets):
                result = shutdown.call_user_code(compute, run.caller)
        except BaseException as raised:
            error = raised
        with self._lock:
            run.ended = now = perf_counter()
            self._abandoned.discard(run)
            if run.state is State.RUNNING and len(self._running) > 1:
                self._restart_later_deadlines_locked(run, now)
            if run.state in (State.QUEUED, State.RUNNING):
                self._end_locked(run, State.DONE)
                run.result, run.error = result, error
                if error is not None and self._reset is not None:
                    run.concurrent_runs = tuple(self._running)
                # We do not call `finish`. The worker signals the caller itself, once it is free to
                # take the caller's next run.
                run.finished = True
        del error  # The error's traceback refers to this frame, so this breaks a reference cycle.

    def _restart_later_deadlines_locked(self, run: Run, now: float) -> None:
        """Restart the deadlines of runs that began after `run`. They may have queued behind it."""
        for other in reversed(self._running):
            if other is run:
                break
            other.deadline_start = now

    def _admit(self, run: Run, resets: int) -> bool:
        """Move the run to RUNNING, unless its caller has left or a reset has intervened."""
        with self._lock:
            if run.state is not State.QUEUED:
                return False
            if resets != self.resets or not self._open.is_set:
                self._end_locked(run, State.ABORTED)
                run.finished = True
                return False
            if len(self._history) == 2 * HISTORY_LENGTH:
                self._history = self._history[HISTORY_LENGTH:]
            run.history_snapshot = self._history, len(self._history)
            if not run.is_applies_check:
                self._history.append(run.history_entry)
            run.started = run.deadline_start = perf_counter()
            run.state = State.RUNNING
            self._running[run] = None
            if len(self._running) > self._peak_callers:
                self._peak_callers = len(self._running)
            return True

    def _end_locked(self, run: Run, state: State) -> None:
        run.state = state
        self._running.pop(run, None)
        if run.supervisor is not None:
            run.supervisor.put(None)

    def _supervise(self, run: Run) -> None:
        """Watch a run until it ends, or declare it hung and clean up after it.

        Three kinds of time do not count against the kernel: waiting for a free core, queueing
        behind an earlier run, and one stall of the whole process.
        """
        signal: workers.Signal = SimpleQueue()
        run.supervisor = signal
        limit = run.deadlines.kernel
        while run.state is State.QUEUED:
            workers.wait(signal, perf_counter() + min(limit * _SUPERVISE_AFTER, _STALL_S))
        initial_wait_s, not_before = run_queue_wait_s(run), 0.0
        while run.state is State.RUNNING:
            assert run.started is not None
            run_queue_s = run_queue_wait_s(run) - initial_wait_s
            due = max(run.started + run_queue_s + limit, run.deadline_start + limit, not_before)
            if perf_counter() >= due and self._declare_hung(run):
                self._clean_up(run)
                return
            wake_at = max(due, perf_counter() + _POLL_S)
            workers.wait(signal, wake_at)
            late = perf_counter() - wake_at
            if late > _STALL_S and not not_before:
                not_before = perf_counter() + limit

    def _declare_hung(self, run: Run) -> bool:
        """Quarantine an overdue run's kernel. Return False if the run cannot be blamed yet."""
        with self._lock:
            now = perf_counter()
            if run.state is not State.RUNNING or now < run.deadline_start + run.deadlines.kernel:
                return False
            # On a shared device, an older run may be what is holding this one up.
            if self._reset is not None and next(iter(self._running)) is not run:
                return False
            self._quarantine.add(run, run.describe_hang())
            run.hung_at = now
            self._end_locked(run, State.HUNG)
            self._abandoned.add(run)
            if self._reset is not None:
                self._open.is_set = False
                self._abort_all_locked(run)
            return True

    def _abort_all_locked(self, cause: Run | None) -> None:
        """Count a reset, and abort every run that is on the device."""
        self.resets += 1
        for run in list(self._running):
            self._end_locked(run, State.ABORTED)
            self._abandoned.add(run)
            run.aborted_by = cause
            run.finish()

    def _clean_up(self, run: Run) -> None:
        """Call the hung kernel's cancel hook and then the reset hook, and reopen the device."""
        name, cancel, budget = run.kernel.name, run.kernel.cancel, run.deadlines.cleanup
        deadline = perf_counter() + budget
        try:
            self._quarantine.announce(run)
            blamed, run.aborted_by = run.aborted_by, None
            if blamed and blamed.kernel is not run.kernel and blamed.ended is not None:
                # This kernel was also on the device at the previous hang, and has now hung by
                # itself. The kernel that was blamed then returned after the reset, so it was only
                # waiting for this one.
                self._quarantine.withdraw(blamed, f"{name} caused its hang")
            if cancel is not None and not run.is_applies_check:
                cancel_deadline = deadline
                if self._reset is not None and budget < math.inf:
                    cancel_deadline -= budget / 2  # Half of the time is kept for the reset.
                hook = partial(call_cancel, cancel, run.problem)
                self._call_hook(f"the cancel hook of {name}", hook, cancel_deadline)
            if self._reset is not None:
                self._call_hook(
                    f"the reset after {name}", self._reset, deadline, resets_device=True
                )
        finally:
            self._open.set()
            run.finish()

    def _call_hook(
        self,
        description: str,
        hook: Callable[[], object],
        deadline: float,
        *,
        resets_device: bool = False,
    ) -> None:
        """Call a hook on a worker, and wait for it until `deadline`.

        If a hook that `resets_device` ends after we have stopped waiting, it aborts the runs that
        are on the device at that moment.
        """
        done: workers.Signal = SimpleQueue()
        ended = False

        def call() -> None:
            nonlocal ended
            try:
                self._hook_threads.add(threading.get_ident())
                shutdown.call_user_code(hook)
            except Exception as error:
                _log.warning("%s", printable(f"{description} raised {describe_error(error)}"))
            finally:
                self._hook_threads.discard(threading.get_ident())
                with self._lock:
                    ended = True
                    if resets_device and done in self._abandoned:
                        self._abort_all_locked(None)
                    self._abandoned.discard(done)
                done.put(None)

        workers.start(call)
        workers.wait(done, deadline)
        with self._lock:
            if ended:
                return
            self._abandoned.add(done)
        _log.warning(
            "%s is stuck past the cleanup deadline; going on without it", printable(description)
        )
