"""A dispatcher's choice in words: which model answered, what was dropped, and why."""

from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from time import perf_counter

from heurcache._runtime.text import printable
from heurcache.dispatch import shutdown, workers
from heurcache.dispatch.call import DOES_NOT_APPLY, Shared
from heurcache.dispatch.kernel import ask
from heurcache.dispatch.planner import CallPlan, Planner
from heurcache.dispatch.run import describe_error
from heurcache.errors import DeadlineExceeded
from heurcache.families.conv.problem import ConvProblem
from heurcache.ranking.ranking import path_of


def explain(shared: Shared, planner: Planner, problem: ConvProblem) -> str:
    until = perf_counter() + shared.deadlines.call
    shared.quarantine.sync(until)
    plan = planner.plan(problem, until)
    if plan is None:
        raise DeadlineExceeded("the call deadline fired while the errata were being read")
    passed_over = shared.faults.passed_over(planner.arch_name, problem, count=False)
    dropped, notes, order = dict(plan.forbidden), _notes(plan), []
    if problem in planner.winners:
        notes[planner.winners[problem]] = "the measured winner"
    for kernel in sorted(plan.kernels, key=lambda kernel: kernel.name in passed_over):
        name = kernel.name
        entry = shared.quarantine.entries.get((planner.arch_name, name))
        if entry is not None:
            dropped[name] = f"quarantined: {entry.reason}, for {entry.problem} at {entry.time}"
        elif name in passed_over:
            order.append(f"{name}: passed over: {passed_over[name]}")
        else:
            limit = min(until, perf_counter() + plan.deadlines.kernel)
            known = plan.applies.get(name)
            objection = "" if known else _objection(partial(ask, kernel, problem), limit)
            if objection:
                dropped[name] = objection
            else:
                order.append(f"{name}: {notes[name]}" if name in notes else name)
    lines = [
        f"problem    {problem}",
        f"arch       {planner.arch}",
        *_about_the_model(plan),
        "order" if order else "order      no kernel is left",
        *(f"  {place}. {line}" for place, line in enumerate(order, 1)),
        *(["dropped"] if dropped else []),
        *(f"  {name}: {why}" for name, why in dropped.items()),
    ]
    return printable("\n".join(lines))


def _about_the_model(plan: CallPlan) -> list[str]:
    ranking = plan.ranking
    if ranking is None:
        first, *rest = plan.why_fixed.split("\n")
        return [f"model      none, so the order is fixed: {first}", *(f"{'':11}{r}" for r in rest)]
    return [
        f"model      {path_of(ranking)}",
        f"digest     {ranking.model}",
        f"in domain  {'yes' if ranking.in_domain else 'no'}",
        *(f"{'':11}{caveat}" for caveat in ranking.caveats),
    ]


def _notes(plan: CallPlan) -> dict[str, str]:
    ranking = plan.ranking
    if ranking is None:
        return {}
    times = ranking.times_ms or [None] * len(ranking.names)
    return {
        name: reason or f"score {score:.2f}" + ("" if time_ms is None else f", {time_ms:.3g} ms")
        for name, score, time_ms, reason in zip(
            ranking.names, ranking.scores, times, ranking.reasons, strict=True
        )
    }


def _objection(applies: Callable[[], bool], until: float) -> str:
    """Ask without the watchdog: explaining must not quarantine a kernel or reset the device."""
    answers = ["its applies() did not answer in time"]

    def job() -> None:
        try:
            answers.append("" if shutdown.call_foreign(applies) else DOES_NOT_APPLY)
        except Exception as error:
            answers.append(f"its applies() raised {describe_error(error)}")

    done: workers.Signal = SimpleQueue()
    workers.start(job, done)
    workers.wait(done, until)
    return answers[-1]
