"""One call of a dispatcher: rank the kernels, filter them, run the best, and fall back.

All state that belongs to a single call is in this module.
"""

import time
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple, NoReturn

from heurcache._runtime.text import printable
from heurcache.dispatch import profile
from heurcache.dispatch.faults import Fault, Faults
from heurcache.dispatch.kernel import Kernel, check_applies
from heurcache.dispatch.operands import InputChanged, Operands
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


class SharedState(NamedTuple):
    """The objects that all calls of one dispatcher share. Each guards its own state."""

    deadlines: Deadlines
    watchdog: Watchdog
    quarantine: Quarantine
    faults: Faults
    profile: profile.Profile


class Call:
    """The state of one call. Only the calling thread uses it, so it needs no lock.

    The calling thread runs no kernel or hook itself, and it never waits past `_deadline`, which is
    a reading of `perf_counter`.
    """

    _winner: str | None = None  # The kernel that gave the result.
    _kernel_runs = 0
    _last_error: BaseException | None = None
    _aborted_run: Run | None = None  # The latest run of this call that a reset aborted.

    def __init__(self, shared: SharedState, planner: Planner, operands: Operands) -> None:
        self._shared, self._planner, self._operands = shared, planner, operands
        self._arch = planner.arch_name
        self._began = began = perf_counter()
        self._limit_s = shared.deadlines.call
        self._deadline = began + self._limit_s
        self._spans: list[profile.Span] = []
        self._attempt_log: list[str] = []  # A line for each failed attempt, for the error message.
        self._hung: set[str] = set()  # The kernels that hung during this call.
        self._raised: dict[str, Fault] = {}  # The kernels that raised during this call.

    def perform(self) -> Any:
        """Compute the convolution, and add the call to the profile whether or not it succeeds."""
        shared, problem = self._shared, self._operands.problem
        try:
            shared.quarantine.poll(self._deadline)
            ranking_began = perf_counter()
            plan = self._planner.plan(problem, self._deadline)
            self._spans.append((profile.RANK, ranking_began, perf_counter()))
            if plan is None:
                self._time_out("the errata were being read")
            # The plan's deadlines are longer than the dispatcher's if the problem is very large.
            self._limit_s = plan.deadlines.call
            self._deadline = self._began + self._limit_s
            return self._try_in_turn(plan, problem)
        finally:
            self._last_error = None
            self._spans.append((profile.DISPATCH, self._began, perf_counter()))
            shared.profile.add_call(
                self._planner.arch, problem, self._winner, self._kernel_runs, self._spans
            )

    def _try_in_turn(self, plan: CallPlan, problem: ConvProblem) -> Any:
        """Try the plan's kernels in order until one gives a result."""
        watchdog, faults = self._shared.watchdog, self._shared.faults
        kernels = plan.kernels
        # Kernels that raised on this problem recently go to the end of the order.
        if passed_over := faults.passed_over(self._arch, problem, count=True):
            kernels = tuple(sorted(kernels, key=lambda kernel: kernel.name in passed_over))
        while True:
            # Read this before choosing, so that the watchdog can tell if a reset came in between.
            resets = watchdog.resets
            if not watchdog.is_open():
                self._wait_for_device()
                continue
            kernel = self._choose(kernels, plan) or self._choose_again(kernels, plan)
            if kernel is None:
                self._fail_no_kernel_left(plan)
            if perf_counter() >= self._deadline:
                self._time_out(f"{kernel.name} was yet to be tried")
            if stuck := watchdog.too_many_abandoned():
                self._fail_too_many_stuck(stuck)
            run = self._attempt(kernel, plan, resets)
            result, run.result = run.result, None
            if run.state is not State.DONE or run.error is not None:
                self._handle_failure(run)
            elif run.is_applies_check:
                plan.applies[kernel.name] = result
            else:
                faults.succeeded(run)
                self._winner = kernel.name
                return result

    def _choose(self, kernels: tuple[Kernel, ...], plan: CallPlan) -> Kernel | None:
        """Return the first kernel that may still be tried, if there is one."""
        quarantined = self._shared.quarantine.entries
        for kernel in kernels:
            name = kernel.name
            if (
                plan.applies.get(name, True)  # A kernel that has not been asked yet may apply.
                and (self._arch, name) not in quarantined
                and name not in self._hung
                and (name not in self._raised or self._raised[name].explained_by_hang)
            ):
                return kernel
        return None

    def _choose_again(self, kernels: tuple[Kernel, ...], plan: CallPlan) -> Kernel | None:
        """Look for a kernel once more, before the call gives up.

        A kernel may have raised only because another thread's kernel had wedged the device, so this
        waits until that is known. Another process may also have just lifted a quarantine.
        """
        began = perf_counter()
        while any(fault.may_be_explained_by_hang for fault in self._raised.values()):
            if perf_counter() >= self._deadline:
                self._time_out("it waited to learn whether another kernel had wedged the device")
            time.sleep(_POLL_S)
        if any(fault.concurrent_runs for fault in self._raised.values()):
            self._spans.append((profile.WAIT, began, perf_counter()))
            self._shared.faults.review()
        self._shared.quarantine.sync(self._deadline)
        return self._choose(kernels, plan)

    def _attempt(self, kernel: Kernel, plan: CallPlan, resets: int) -> Run:
        """Run the kernel, or else its `applies` if that has not been asked about this problem.

        Return the run once it has finished. Raises `DeadlineExceeded` at the call deadline.
        """
        operands = self._operands
        is_applies_check = kernel.name not in plan.applies
        run = Run(
            self._arch, kernel, operands.problem, plan.deadlines, is_applies_check=is_applies_check
        )
        if self._aborted_run is not None and self._aborted_run.kernel is kernel:
            run.aborted_by = self._aborted_run.aborted_by
        work: Work
        if is_applies_check:
            work = (None, partial(check_applies, kernel, operands.problem))
        else:
            work = (operands.wait_for_earlier_work, partial(operands.compute, kernel))
        try:
            finished = self._shared.watchdog.perform(run, work, resets, self._deadline)
        finally:
            self._add_to_profile(run)
        if not finished:
            if run.state is State.HUNG:
                self._attempt_log.append(f"{kernel.name}: {run.describe_hang()}")
                self._time_out(f"it was cleaning up after {kernel.name}")
            if run.started is None:
                self._time_out(f"{kernel.name} was queueing behind the device's earlier work")
            self._attempt_log.append(f"{kernel.name}: still running")
            running = f"{kernel.name}.applies()" if is_applies_check else kernel.name
            self._time_out(f"{running} was running")
        return run

    def _add_to_profile(self, run: Run) -> None:
        if run.started is None:
            return
        if run.is_applies_check:
            path: profile.Path = profile.APPLIES
        else:
            path = (*profile.KERNEL, run.kernel.name)
            self._kernel_runs += 1
        if hung_at := run.hung_at:
            self._spans.append((path, run.started, hung_at))
            self._spans.append((profile.CLEANUP, hung_at, perf_counter()))
        else:
            self._spans.append((path, run.started, run.ended or perf_counter()))

    def _handle_failure(self, run: Run) -> None:
        """Note why a run gave no result. Raises if trying another kernel cannot help."""
        name = run.kernel.name
        error, run.error = run.error, None
        if run.state is State.HUNG:
            self._hung.add(name)
            self._attempt_log.append(f"{name}: {run.describe_hang()}")
        elif error is None:
            if run.started is not None:
                self._aborted_run = run
                self._attempt_log.append(f"{name}: cut short by a reset")
        elif isinstance(error, (KeyboardInterrupt, SystemExit)):
            raise error
        elif run.started is None:
            raise HeurcacheError(
                f"the device failed in earlier work, before {name} began: {printable(error)}"
            ) from error
        else:
            self._last_error = error
            self._raised[name] = fault = self._shared.faults.add(run, error)
            self._attempt_log.append(f"{name}: {fault.text}")
        # Save any new quarantine entry now, since the process may end right after this call.
        self._shared.quarantine.poll(self._deadline)
        if isinstance(error, InputChanged):
            self._fail(f"{name} changed its input, so no other kernel is tried", [])

    def _wait_for_device(self) -> None:
        began = perf_counter()
        opened = self._shared.watchdog.wait_until_open(self._deadline)
        self._spans.append((profile.WAIT, began, perf_counter()))
        if not opened:
            self._time_out("the device was being reset")

    def _time_out(self, doing: str) -> NoReturn:
        headline = f"the call deadline of {self._limit_s:g} s fired while {doing}"
        raise DeadlineExceeded(self._error_message(headline, []))

    def _fail_too_many_stuck(self, stuck: int) -> NoReturn:
        self._fail(
            f"{stuck} abandoned kernels and hooks are still running, so no more are started",
            ["Calls resume when some of them end. If none does, restart the process."],
        )

    def _fail_no_kernel_left(self, plan: CallPlan) -> NoReturn:
        """Raise an error that says why each kernel is ruled out, and how to undo that."""
        quarantine = self._shared.quarantine
        entries = quarantine.entries
        lines = []
        liftable = False
        for name in self._planner.kernels:
            entry = entries.get((self._arch, name))
            if name in plan.forbidden:
                lines.append(f"  {name}: {plan.forbidden[name]}")
            elif not plan.applies.get(name, True):
                lines.append(f"  {name}: {DOES_NOT_APPLY}")
            elif entry is not None:
                lines.append(f"  {name}: quarantined: {entry.reason}")
                liftable = True
        if lines:
            lines.insert(0, "Ruled out:")
        if not (liftable or plan.forbidden or self._attempt_log):
            raise InvalidProblem(self._error_message("no kernel applies", lines))
        if liftable:
            lines.append(quarantine.how_to_lift(self._arch))
        if plan.forbidden:
            lines.append("To lift an erratum, remove it from its file and refresh the cache.")
        self._fail("no kernel is left", lines)

    def _fail(self, headline: str, lines: list[str]) -> NoReturn:
        if self._hung:
            raise DeadlineExceeded(
                self._error_message(f"the kernel deadline fired, and {headline}", lines)
            )
        raise NoKernel(self._error_message(headline, lines)) from self._last_error

    def _error_message(self, headline: str, details: list[str]) -> str:
        lines = [f"{headline}, for {self._operands.problem} on {self._arch}."]
        if self._attempt_log:
            lines.append("Tried:")
            lines += [f"  {attempt}" for attempt in self._attempt_log]
        return printable("\n".join([*lines, *details]))
