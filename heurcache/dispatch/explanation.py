"""Describes a dispatcher's choice: which model ranked, which kernels were dropped, and why."""

from functools import partial
from queue import SimpleQueue
from time import perf_counter

from heurcache._runtime.text import printable
from heurcache.dispatch import shutdown, workers
from heurcache.dispatch.call import DOES_NOT_APPLY, SharedState
from heurcache.dispatch.kernel import Kernel, check_applies
from heurcache.dispatch.planner import CallPlan, Planner
from heurcache.dispatch.run import describe_error
from heurcache.errors import DeadlineExceeded
from heurcache.families.conv.problem import ConvProblem
from heurcache.ranking.ranking import path_of

# Lines that continue a field are indented to the column in which the values start.
_CONTINUATION = " " * 11


def explain(shared: SharedState, planner: Planner, problem: ConvProblem) -> str:
    """Return the text of `Dispatcher.explain`."""
    deadline = perf_counter() + shared.deadlines.call
    shared.quarantine.sync(deadline)
    plan = planner.plan(problem, deadline)
    if plan is None:
        raise DeadlineExceeded("the call deadline fired while the errata were being read")
    order, dropped = _describe_kernels(shared, planner, plan, problem, deadline)
    lines = [f"problem    {problem}", f"arch       {planner.arch}", *_describe_model(plan)]
    lines.append("order" if order else "order      no kernel is left")
    lines += [f"  {place}. {line}" for place, line in enumerate(order, 1)]
    if dropped:
        lines.append("dropped")
        lines += [f"  {name}: {reason}" for name, reason in dropped.items()]
    return printable("\n".join(lines))


def _describe_kernels(
    shared: SharedState, planner: Planner, plan: CallPlan, problem: ConvProblem, deadline: float
) -> tuple[list[str], dict[str, str]]:
    """Return a line for each kernel that would be tried, and the reason for each that would not."""
    passed_over = shared.faults.passed_over(planner.arch_name, problem, count=False)
    notes = _ranking_notes(plan)
    if problem in planner.winners:
        notes[planner.winners[problem]] = "the measured winner"
    order = []
    dropped = dict(plan.forbidden)
    for kernel in sorted(plan.kernels, key=lambda kernel: kernel.name in passed_over):
        name = kernel.name
        entry = shared.quarantine.entries.get((planner.arch_name, name))
        if entry is not None:
            dropped[name] = f"quarantined: {entry.reason}, for {entry.problem} at {entry.time}"
        elif name in passed_over:
            order.append(f"{name}: passed over: {passed_over[name]}")
        elif reason := _why_inapplicable(kernel, plan, problem, deadline):
            dropped[name] = reason
        else:
            order.append(f"{name}: {notes[name]}" if name in notes else name)
    return order, dropped


def _describe_model(plan: CallPlan) -> list[str]:
    ranking = plan.ranking
    if ranking is None:
        first_line, *more_lines = plan.no_ranking_reason.split("\n")
        return [
            f"model      none, so the order is fixed: {first_line}",
            *(_CONTINUATION + line for line in more_lines),
        ]
    return [
        f"model      {path_of(ranking)}",
        f"digest     {ranking.model}",
        f"in domain  {'yes' if ranking.in_domain else 'no'}",
        *(_CONTINUATION + caveat for caveat in ranking.caveats),
    ]


def _ranking_notes(plan: CallPlan) -> dict[str, str]:
    """Return, for each ranked kernel, its score and time or else the reason for its place."""
    ranking = plan.ranking
    if ranking is None:
        return {}
    times_ms = ranking.times_ms or [None] * len(ranking.names)
    notes = {}
    rows = zip(ranking.names, ranking.scores, times_ms, ranking.reasons, strict=True)
    for name, score, time_ms, reason in rows:
        if reason:
            notes[name] = reason
        elif time_ms is None:
            notes[name] = f"score {score:.2f}"
        else:
            notes[name] = f"score {score:.2f}, {time_ms:.3g} ms"
    return notes


def _why_inapplicable(kernel: Kernel, plan: CallPlan, problem: ConvProblem, deadline: float) -> str:
    """Return why the kernel does not apply to the problem, or an empty string if it does.

    The kernel is asked on a worker but not under the watchdog, because an explanation must never
    quarantine a kernel or reset the device.
    """
    if plan.applies.get(kernel.name):
        return ""
    reason = "its applies() did not answer in time"

    def ask_kernel() -> None:
        nonlocal reason
        try:
            applies = shutdown.call_user_code(partial(check_applies, kernel, problem))
            reason = "" if applies else DOES_NOT_APPLY
        except Exception as error:
            reason = f"its applies() raised {describe_error(error)}"

    done: workers.Signal = SimpleQueue()
    workers.start(ask_kernel, done)
    workers.wait(done, min(deadline, perf_counter() + plan.deadlines.kernel))
    return reason
