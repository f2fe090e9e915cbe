"""Tracks the kernels that raise exceptions.

A kernel that raises is passed over for that problem for a while, which means that it is tried last.
A kernel that keeps raising is quarantined.
"""

import logging

from heurcache._runtime.forking import renew_after_fork
from heurcache._runtime.lock import SignalSafeLock
from heurcache._runtime.sharing import remember
from heurcache._runtime.text import printable
from heurcache.dispatch.quarantine import Quarantine
from heurcache.dispatch.quarantine_file import Key
from heurcache.dispatch.run import Run, State, describe_error
from heurcache.families.conv.problem import ConvProblem

MAX_CONSECUTIVE_FAULTS = 3  # This many faults, with no success between them, quarantine a kernel.
# After a kernel raises, this many calls of the same problem pass it over. The number doubles with
# each repeat.
INITIAL_SKIPS = 8
# More are kept than a quarantine needs, because a hang may later explain some of them.
_MAX_RECENT_FAULTS = 2 * MAX_CONSECUTIVE_FAULTS
_MAX_PROBLEMS = 4096
_log = logging.getLogger("heurcache")


class Fault:
    """One exception from a kernel. It keeps no traceback, which would keep the arrays alive."""

    def __init__(self, run: Run, error: BaseException) -> None:
        self.run = run
        self.concurrent_runs, run.concurrent_runs = run.concurrent_runs, ()
        cause = describe_error(error)
        self.text = f"its applies() raised {cause}" if run.is_applies_check else f"raised {cause}"
        self.out_of_memory = isinstance(error, MemoryError) or "out of memory" in cause.lower()
        self.skips = self.skips_left = INITIAL_SKIPS

    @property
    def explained_by_hang(self) -> bool:
        """Whether another kernel had wedged the device when this one raised."""
        return any(run.state is State.HUNG for run in self.concurrent_runs)

    @property
    def may_be_explained_by_hang(self) -> bool:
        """Whether a kernel that shared the device is still running, and so may yet prove hung."""
        return any(run.state is State.RUNNING for run in self.concurrent_runs)


class Faults:
    """The recent faults of one dispatcher's kernels.

    `_latest` holds each kernel's latest fault on each problem. `_recent_faults` holds each kernel's
    faults since its last success. `_lock` guards both tables and the faults' `skips_left`, except
    that a successful call may test whether `_latest` is empty without it. The quarantine's lock may
    be taken under `_lock`.
    """

    def __init__(self, quarantine: Quarantine) -> None:
        self._quarantine = quarantine
        self._latest: dict[Key, dict[ConvProblem, Fault]] = {}
        self._recent_faults: dict[Key, list[Fault]] = {}
        self.renew()
        renew_after_fork(self)

    def renew(self) -> None:
        """Make a new lock, and forget other threads' runs. A forked child also calls this."""
        self._lock = SignalSafeLock()
        for faults in self._recent_faults.values():
            for fault in faults:
                fault.concurrent_runs = ()

    def add(self, run: Run, error: BaseException) -> Fault:
        """Record that a run raised `error`, and quarantine its kernel if that is now due."""
        fault, key = Fault(run, error), (run.arch, run.kernel.name)
        with self._lock:
            latest = self._latest.setdefault(key, {})
            previous = latest.get(run.problem)
            remember(latest, run.problem, fault, _MAX_PROBLEMS)
            if previous is not None and not previous.explained_by_hang:
                fault.skips = fault.skips_left = 2 * previous.skips
            recent = [old for old in self._recent_faults.get(key, ()) if not old.explained_by_hang]
            # Running out of memory again on the same problem says nothing new about the kernel.
            is_repeat = any(old.run.problem == run.problem for old in recent)
            if not (fault.out_of_memory and is_repeat):
                self._recent_faults[key] = [*recent[-_MAX_RECENT_FAULTS:], fault]
        message = f"{run.kernel.name} is passed over for {run.problem}: {fault.text}"
        _log.log(logging.DEBUG if previous else logging.WARNING, "%s", printable(message))
        self.review()
        return fault

    def succeeded(self, run: Run) -> None:
        """Forget the kernel's recent faults, and stop passing it over for this problem."""
        if self._latest:
            key = (run.arch, run.kernel.name)
            with self._lock:
                self._recent_faults.pop(key, None)
                if key in self._latest:
                    self._latest[key].pop(run.problem, None)
                    if not self._latest[key]:
                        del self._latest[key]

    def passed_over(self, arch: str, problem: ConvProblem, *, count: bool) -> dict[str, str]:
        """Return the kernels to try last for this problem, each with the reason.

        With `count`, this uses up one of the calls for which each kernel is passed over.
        """
        found: dict[str, str] = {}
        if self._latest:
            self.review()
            with self._lock:
                for (its_arch, name), latest in self._latest.items():
                    fault = latest.get(problem) if its_arch == arch else None
                    if fault is not None and fault.skips_left and not fault.explained_by_hang:
                        if count:
                            fault.skips_left -= 1
                        found[name] = fault.text
        return found

    def review(self) -> None:
        """Quarantine each kernel that has too many consecutive faults which no hang explains."""
        last_runs = []
        with self._lock:
            for key, faults in list(self._recent_faults.items()):
                # The order of these tests matters. A running kernel can be declared hung at any
                # moment, but once none is running, `explained_by_hang` can no longer change.
                own_faults = [
                    fault
                    for fault in faults
                    if not fault.may_be_explained_by_hang and not fault.explained_by_hang
                ]
                if len(own_faults) >= MAX_CONSECUTIVE_FAULTS:
                    del self._recent_faults[key]
                    self._latest.pop(key, None)
                    last = own_faults[-1]
                    reason = f"failed {len(own_faults)} times in a row, and last {last.text}"
                    self._quarantine.add(last.run, reason)
                    last_runs.append(last.run)
        for run in last_runs:
            self._quarantine.announce(run)
