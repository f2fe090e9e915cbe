"""A plan in words, in tables and as a page."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from heurcache._runtime.text import mebibytes
from heurcache.evaluation import page
from heurcache.evaluation.comparison import TextTable
from heurcache.families.conv.form import DIRECTIONS
from heurcache.workload import command_or_key
from heurcache.workload.plan import Plan, Step

# Unlike SEARCH, this tunes a solver that has a line in the perf-db too, as an export leaves one.
TUNING_SETTING = "MIOPEN_FIND_ENFORCE=SEARCH_DB_UPDATE"
HOW_TO_TUNE = (
    "Run them on the GPU, with the driver of the same MIOpen build and the same "
    "MIOPEN_USER_DB_PATH as your job.",
    "MIOpen then tunes each, and stores the result in place of any guess.",
)
_LEGEND = (
    "Times are predictions for the convolutions alone. Doubt is how much slower than the best "
    "solver the pick is expected to be."
)
_CHANGES_LEGEND = (
    "Each counts the problems that are in the model's domain both ways, and leaves the others as "
    "they are. Converting tensors, and all other layers, are not counted."
)
_BARS = 20


def summary(plan: Plan) -> list[str]:
    """Return the total, and what it rests on."""
    calls = sum(step.calls for step in plan.steps)
    lines = [
        f"Total: {_ms(plan.total_ms)} ms predicted by {plan.model.path.name}, "
        f"for {calls:,} calls of {len(plan.steps):,} problems."
    ]
    if outside := [step for step in plan.steps if step.caveats]:
        share = sum(step.total_ms for step in outside) / plan.total_ms
        lines.append(
            f"Out of the model's domain: {len(outside):,} problems with {share:.0%} of that time, "
            f"as: {outside[0].caveats[0]}."
        )
    return lines + [f"Not in the total: {one}: {why}" for one, why in plan.unranked.items()]


def step_table(plan: Plan, top: int | None = None) -> TextTable:
    header = ["share", "calls", "ms a call", "workspace", "doubt", "problem", "pick"]
    rows = [
        [
            f"{step.total_ms / plan.total_ms:.1%}",
            f"{step.calls:,}",
            ("under " if step.is_upper_bound else "") + _ms(step.time_ms),
            mebibytes(step.workspace_bytes),
            _doubt(step),
            step.problem.key,
            step.pick,
        ]
        for step in plan.steps[:top]
    ]
    return TextTable(header, rows, header[:5])


def change_table(plan: Plan) -> TextTable:
    header = ["with", "problems known", "total ms", "change"]
    rows = []
    for change in plan.changes():
        more_ms = change.after_ms - change.before_ms
        figures = [_ms(plan.total_ms + more_ms), f"{more_ms / plan.total_ms:+.0%}"]
        known = f"{change.known:,} of {change.affected:,}"
        rows.append([change.name, known, *(figures if change.known else ["-", "-"])])
    return TextTable(header, rows, header[1:])


def tuning_summary(plan: Plan, chosen: Sequence[Step]) -> str:
    start = f"{len(chosen):,} of {len(plan.steps):,} problems"
    if any(step.expected_slowdown is None for step in plan.steps):
        return f"{start}. Where the model cannot say how sure it is, they are chosen by time."
    saved_ms, possible_ms = (sum(step.saving_ms for step in some) for some in (chosen, plan.steps))
    return (
        f"{start}. Timing their solvers is expected to save {_ms(saved_ms)} of "
        f"{_ms(plan.total_ms)} ms, where timing all would save {_ms(possible_ms)} ms."
    )


def render_report(plan: Plan, title: str, notes: Sequence[str], chosen: Sequence[Step]) -> str:
    """Return the page. It needs matplotlib."""
    shown = plan.steps[:_BARS]
    share = sum(step.total_ms for step in shown) / plan.total_ms
    caption = f"{len(shown)} of {len(plan.steps):,} problems take {share:.0%} of the time"
    parts = [
        page.plot(caption, partial(_shares, plan=plan), (10, 1.4 + 0.22 * len(shown))),
        page.section("Another layout or type", change_table(plan), _CHANGES_LEGEND),
    ]
    if chosen:
        commands = [[f"{TUNING_SETTING} {command_or_key(step.problem)}"] for step in chosen]
        words = " ".join([tuning_summary(plan, chosen), *HOW_TO_TUNE])
        parts.append(page.section("Worth tuning", TextTable(["command"], commands, []), words))
    parts.append(page.section("Convolutions", step_table(plan), _LEGEND))
    return page.render(title, [*summary(plan), *notes], *parts)


def _shares(axes: Any, plan: Plan) -> None:
    shown = plan.steps[:_BARS]
    for number, direction in enumerate(DIRECTIONS):
        if places := [i for i, step in enumerate(shown) if step.problem.direction == direction]:
            shares = [100 * shown[i].total_ms / plan.total_ms for i in places]
            axes.barh(places, shares, label=direction.replace("_", " "), color=f"C{number}")
    names = [f"{step.calls:,} \N{MULTIPLICATION SIGN} {step.problem.key}" for step in shown]
    axes.set_yticks(range(len(shown)), names, fontsize=8)
    axes.set(xlabel="% of the predicted time", ylim=(len(shown) - 0.4, -0.6), axisbelow=True)
    axes.grid(False, axis="y")


def _ms(time_ms: float) -> str:
    return f"{time_ms:,.{4 if time_ms < 1 else 2 if time_ms < 100 else 0}f}"


def _doubt(step: Step) -> str:
    if step.caveats:
        return "out of domain"
    if step.measured:
        return "measured"
    return "unknown" if step.expected_slowdown is None else f"{step.expected_slowdown:.1%}"
