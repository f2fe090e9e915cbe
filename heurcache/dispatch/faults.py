"""What becomes of a kernel that raises: it is passed over, and in the end quarantined."""

import logging
import threading

from heurcache._runtime.forking import reset_after_fork
from heurcache._runtime.sharing import remember
from heurcache._runtime.text import printable
from heurcache.dispatch.quarantine import Quarantine
from heurcache.dispatch.quarantine_file import Key
from heurcache.dispatch.run import Run, State, describe_error
from heurcache.families.conv.problem import ConvProblem

STRIKES = 3  # Failures in a row, with no success between, that quarantine a kernel.
PASSES = 8  # Calls of a problem that pass over a kernel after it raised; doubled each time.
_MOST_PROBLEMS = 4096
_log = logging.getLogger("heurcache")


class Fault:
    """One exception. It keeps no traceback, which would keep the call's arrays alive."""

    def __init__(self, run: Run, error: BaseException) -> None:
        self.run = run
        self.alongside, run.alongside = run.alongside, ()
        cause = describe_error(error)
        self.text = f"{'its applies() ' * run.asks}raised {cause}"
        self.out_of_memory = isinstance(error, MemoryError) or "out of memory" in cause.lower()
        self.passes = self.passes_left = PASSES

    @property
    def excused(self) -> bool:
        """Another kernel had wedged the device."""
        return any(run.state is State.HUNG for run in self.alongside)

    @property
    def in_doubt(self) -> bool:
        """Another kernel may yet turn out to have wedged the device."""
        return any(run.state is State.RUNNING for run in self.alongside)


class Faults:
    """`_lock` guards changes to both tables. Testing whether one is empty takes no lock."""

    def __init__(self, quarantine: Quarantine) -> None:
        self._quarantine = quarantine
        self._latest: dict[Key, dict[ConvProblem, Fault]] = {}
        self._strikes: dict[Key, list[Fault]] = {}
        self.reset_thread_state()
        reset_after_fork(self)

    def reset_thread_state(self) -> None:
        self._lock = threading.Lock()
        for faults in self._strikes.values():
            for fault in faults:
                fault.alongside = ()

    def add(self, run: Run, error: BaseException) -> Fault:
        fault, key = Fault(run, error), (run.arch, run.kernel.name)
        with self._lock:
            latest = self._latest.setdefault(key, {})
            before = latest.get(run.problem)
            remember(latest, run.problem, fault, _MOST_PROBLEMS)
            if before is not None and not before.excused:
                fault.passes = fault.passes_left = 2 * before.passes
            strikes = [one for one in self._strikes.get(key, ()) if not one.excused]
            # A problem that is too large says nothing new about the kernel the second time.
            if not (fault.out_of_memory and any(one.run.problem == run.problem for one in strikes)):
                self._strikes[key] = [*strikes[-2 * STRIKES :], fault]
        message = f"{run.kernel.name} is passed over for {run.problem}: {fault.text}"
        _log.log(logging.DEBUG if before else logging.WARNING, "%s", printable(message))
        self.review()
        return fault

    def succeeded(self, run: Run) -> None:
        if self._latest:
            key = (run.arch, run.kernel.name)
            with self._lock:
                self._strikes.pop(key, None)
                if key in self._latest:
                    self._latest[key].pop(run.problem, None)
                    if not self._latest[key]:
                        del self._latest[key]

    def passed_over(self, arch: str, problem: ConvProblem, *, count: bool) -> dict[str, str]:
        """Return the kernels to leave until last, with the reason. `count` uses up a pass."""
        found: dict[str, str] = {}
        if self._latest:
            self.review()
            with self._lock:
                for (its_arch, name), latest in self._latest.items():
                    fault = latest.get(problem) if its_arch == arch else None
                    if fault is not None and fault.passes_left and not fault.excused:
                        fault.passes_left -= count
                        found[name] = fault.text
        return found

    def review(self) -> None:
        """Quarantine the kernels that have enough strikes which no hang can explain."""
        convicted = []
        with self._lock:
            for key, strikes in list(self._strikes.items()):
                # In this order: a fault that is no longer in doubt cannot become excused.
                firm = [one for one in strikes if not one.in_doubt and not one.excused]
                if len(firm) >= STRIKES:
                    del self._strikes[key]
                    self._latest.pop(key, None)
                    reason = f"failed {len(firm)} times in a row, and last {firm[-1].text}"
                    self._quarantine.add(firm[-1].run, reason)
                    convicted.append(firm[-1].run)
        for run in convicted:
            self._quarantine.announce(run)
