"""One call of a dispatcher: rank, filter, run the first, fall back. All per-call state is here."""

import itertools
import time
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple, NoReturn
from weakref import WeakMethod

from heurcache._runtime.text import printable
from heurcache.dispatch import profile
from heurcache.dispatch.faults import Fault, Faults
from heurcache.dispatch.kernel import Kernel, Operands, ask
from heurcache.dispatch.planner import CallPlan, Planner
from heurcache.dispatch.quarantine import Quarantine
from heurcache.dispatch.run import Deadlines, Run, State, Work
from heurcache.dispatch.watchdog import Watchdog
from heurcache.errors import DeadlineExceeded, HeurcacheError, InvalidProblem
from heurcache.families.conv.problem import ConvProblem

DOES_NOT_APPLY = "does not apply to this problem"
_POLL_S = 0.005


class NoKernel(HeurcacheError):
    """Every kernel for a problem is quarantined, ruled out by errata, or has just raised."""


# An operator of torch's takes no Python object, so it knows a dispatcher by a number.
Performer = Callable[[Operands, Any], Any]  # Given the operands and their device.
_performers: dict[int, WeakMethod[Performer]] = {}
_numbers = itertools.count()


def register(method: Performer) -> int:
    """Return the number by which `performer` finds this method, for as long as its owner lives."""
    number = next(_numbers)
    _performers[number] = WeakMethod(method, partial(_performers.pop, number))
    return number


def performer(number: int) -> Performer:
    method = _performers[number]() if number in _performers else None
    if method is None:
        raise HeurcacheError("this graph was traced with a Dispatcher that no longer exists")
    return method


class Shared(NamedTuple):
    """What all calls of one dispatcher have in common."""

    deadlines: Deadlines
    watchdog: Watchdog
    quarantine: Quarantine
    faults: Faults
    profile: profile.Profile


class Call:
    """Lives on the calling thread, which runs no kernel or hook and never waits past `_until`."""

    _winner: str | None = None
    _kernel_runs = 0
    _last_error: BaseException | None = None
    _cut: Run | None = None

    def __init__(self, shared: Shared, planner: Planner, operands: Operands) -> None:
        self._shared, self._planner, self._operands = shared, planner, operands
        self._arch = planner.arch_name
        self._began = began = perf_counter()
        self._limit = shared.deadlines.call
        self._until = began + self._limit
        self._spans: list[profile.Span] = []
        self._tried: list[str] = []
        self._hung: set[str] = set()
        self._raised: dict[str, Fault] = {}

    def perform(self) -> Any:
        shared, problem = self._shared, self._operands.problem
        try:
            shared.quarantine.poll(self._until)
            ranking_began = perf_counter()
            plan = self._planner.plan(problem, self._until)
            self._spans.append((profile.RANK, ranking_began, perf_counter()))
            if plan is None:
                self._time_out("the errata were being read")
            self._limit = plan.deadlines.call
            self._until = self._began + self._limit
            return self._try_in_turn(plan, problem)
        finally:
            self._last_error = None
            self._spans.append((profile.DISPATCH, self._began, perf_counter()))
            shared.profile.add_call(
                self._planner.arch, problem, self._winner, self._kernel_runs, self._spans
            )

    def _try_in_turn(self, plan: CallPlan, problem: ConvProblem) -> Any:
        watchdog, faults = self._shared.watchdog, self._shared.faults
        kernels = plan.kernels
        if passed_over := faults.passed_over(self._arch, problem, count=True):
            kernels = tuple(sorted(kernels, key=lambda kernel: kernel.name in passed_over))
        while True:
            resets = watchdog.resets
            if not watchdog.is_open():
                self._wait_for_device()
                continue
            kernel = self._choose(kernels, plan) or self._last_chance(kernels, plan)
            if kernel is None:
                self._give_up(plan)
            if perf_counter() >= self._until:
                self._time_out(f"{kernel.name} was yet to be tried")
            if stuck := watchdog.too_many_abandoned():
                self._refuse(stuck)
            run = self._attempt(kernel, plan, resets)
            result, run.result = run.result, None
            if run.state is not State.DONE or run.error is not None:
                self._take_failure(run)
            elif run.asks:
                plan.applies[kernel.name] = result
            else:
                faults.succeeded(run)
                self._winner = kernel.name
                return result

    def _choose(self, kernels: tuple[Kernel, ...], plan: CallPlan) -> Kernel | None:
        quarantined = self._shared.quarantine.entries
        for kernel in kernels:
            name = kernel.name
            if (
                plan.applies.get(name, True)
                and (self._arch, name) not in quarantined
                and name not in self._hung
                and (name not in self._raised or self._raised[name].excused)
            ):
                return kernel
        return None

    def _last_chance(self, kernels: tuple[Kernel, ...], plan: CallPlan) -> Kernel | None:
        """Another thread's hang may explain our exceptions, or another process has just lifted."""
        began = perf_counter()
        while any(fault.in_doubt for fault in self._raised.values()):
            if perf_counter() >= self._until:
                self._time_out("it waited to learn whether another kernel had wedged the device")
            time.sleep(_POLL_S)
        if any(fault.alongside for fault in self._raised.values()):
            self._spans.append((profile.WAIT, began, perf_counter()))
            self._shared.faults.review()
        self._shared.quarantine.sync(self._until)
        return self._choose(kernels, plan)

    def _attempt(self, kernel: Kernel, plan: CallPlan, resets: int) -> Run:
        """Run the kernel or, if it has not yet been asked about this problem, its `applies`."""
        operands, asks = self._operands, kernel.name not in plan.applies
        run = Run(self._arch, kernel, operands.problem, plan.deadlines, asks=asks)
        if self._cut is not None and self._cut.kernel is kernel:
            run.cut_by = self._cut.cut_by
        work: Work = (operands.wait_for_turn, partial(operands.compute, kernel))
        if asks:
            work = (None, partial(ask, kernel, operands.problem))
        try:
            settled = self._shared.watchdog.perform(run, work, resets, self._until)
        finally:
            self._record(run)
        if not settled:
            if run.state is State.HUNG:
                self._tried.append(f"{kernel.name}: {run.overrun()}")
                self._time_out(f"it was cleaning up after {kernel.name}")
            if run.started is None:
                self._time_out(f"{kernel.name} was queueing behind the device's earlier work")
            self._tried.append(f"{kernel.name}: still running")
            self._time_out(f"{kernel.name}{'.applies()' * asks} was running")
        return run

    def _record(self, run: Run) -> None:
        if run.started is None:
            return
        path = profile.APPLIES if run.asks else (*profile.KERNEL, run.kernel.name)
        self._kernel_runs += not run.asks
        if hung_at := run.hung_at:
            self._spans += (path, run.started, hung_at), (profile.CLEANUP, hung_at, perf_counter())
        else:
            self._spans.append((path, run.started, run.ended or perf_counter()))

    def _take_failure(self, run: Run) -> None:
        name = run.kernel.name
        error, run.error = run.error, None
        if run.state is State.HUNG:
            self._hung.add(name)
            self._tried.append(f"{name}: {run.overrun()}")
        elif error is None:
            if run.started is not None:
                self._cut = run
                self._tried.append(f"{name}: cut short by a reset")
        elif isinstance(error, (KeyboardInterrupt, SystemExit)):
            raise error
        elif run.started is None:
            raise HeurcacheError(
                f"the device failed in earlier work, before {name} began: {printable(error)}"
            ) from error
        else:
            self._last_error = error
            self._raised[name] = fault = self._shared.faults.add(run, error)
            self._tried.append(f"{name}: {fault.text}")
        self._shared.quarantine.poll(self._until)  # The process may end right after this call.

    def _wait_for_device(self) -> None:
        began = perf_counter()
        opened = self._shared.watchdog.wait_until_open(self._until)
        self._spans.append((profile.WAIT, began, perf_counter()))
        if not opened:
            self._time_out("the device was being reset")

    def _time_out(self, doing: str) -> NoReturn:
        headline = f"the call deadline of {self._limit:g} s fired while {doing}"
        raise DeadlineExceeded(self._report(headline, []))

    def _refuse(self, stuck: int) -> NoReturn:
        self._fail(
            f"{stuck} abandoned kernels and hooks are still running, so no more are started",
            ["Calls resume when some of them end. If none does, restart the process."],
        )

    def _give_up(self, plan: CallPlan) -> NoReturn:
        quarantine = self._shared.quarantine
        entries, lines, liftable = quarantine.entries, [], False
        for name in self._planner.kernels:
            entry = entries.get((self._arch, name))
            if name in plan.forbidden:
                lines.append(f"  {name}: {plan.forbidden[name]}")
            elif not plan.applies.get(name, True):
                lines.append(f"  {name}: {DOES_NOT_APPLY}")
            elif entry is not None:
                lines.append(f"  {name}: quarantined: {entry.reason}")
                liftable = True
        lines = ["Ruled out:", *lines] if lines else []
        if not (liftable or plan.forbidden or self._tried):
            raise InvalidProblem(self._report("no kernel applies", lines))
        if liftable:
            lines.append(quarantine.how_to_lift(self._arch))
        if plan.forbidden:
            lines.append("To lift an erratum, remove it from its file and refresh the cache.")
        self._fail("no kernel is left", lines)

    def _fail(self, headline: str, lines: list[str]) -> NoReturn:
        if self._hung:
            raise DeadlineExceeded(
                self._report(f"the kernel deadline fired, and {headline}", lines)
            )
        raise NoKernel(self._report(headline, lines)) from self._last_error

    def _report(self, headline: str, lines: list[str]) -> str:
        tried = ["Tried:", *(f"  {one}" for one in self._tried)] if self._tried else []
        first = f"{headline}, for {self._operands.problem} on {self._arch}."
        return printable("\n".join([first, *tried, *lines]))
