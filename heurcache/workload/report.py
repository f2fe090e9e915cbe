"""Presenting a plan as sentences, as tables and as an HTML page."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from heurcache._runtime.text import counted, mebibytes
from heurcache.evaluation import page
from heurcache.evaluation.comparison import TextTable
from heurcache.families.conv.form import DIRECTIONS
from heurcache.families.conv.problem import ConvProblem
from heurcache.workload import command_or_key
from heurcache.workload.plan import Plan, Step

# Unlike SEARCH, this setting also tunes a solver that already has a record in the perf-db. That
# matters because `export miopen` writes such records.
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
    "they are. Converting tensors, and all other layers, are not counted. A change is not shown if "
    "those problems take less than a quarter of the time."
)
# A change that is known for less of the time than this says little about the whole workload.
_MIN_SHARE_COVERED = 0.25
_MAX_BARS = 20
_TIMES, _ARROW = "\N{MULTIPLICATION SIGN}", "\N{RIGHTWARDS ARROW}"


def summary(plan: Plan) -> list[str]:
    """Return lines that give the total time, and say which problems make it uncertain."""
    calls = sum(step.calls for step in plan.steps)
    lines = [
        f"Total: {_format_ms(plan.total_ms)} ms predicted by {plan.model.path.name}, "
        f"for {calls:,} calls of {len(plan.steps):,} problems."
    ]
    if outside := [step for step in plan.steps if step.caveats]:
        share = sum(step.total_ms for step in outside) / plan.total_ms
        lines.append(
            f"Out of the model's domain: {len(outside):,} problems with {share:.0%} of that time, "
            f"as: {outside[0].caveats[0]}."
        )
    if naive := [step for step in plan.steps if step.is_naive]:
        share = sum(step.total_ms for step in naive) / plan.total_ms
        lines.append(
            f"The pick is MIOpen's naive solver, its last resort, for "
            f"{counted(len(naive), 'problem')} with {share:.0%} of that time."
        )
    lines += [f"Not in the total: {problem}: {why}" for problem, why in plan.unranked.items()]
    return lines


def step_table(plan: Plan, top: int | None = None) -> TextTable:
    """Return a table of the plan's steps, or of the `top` ones that take the most time."""
    numeric_columns = ["share", "calls", "ms a call", "workspace", "doubt"]
    rows = [
        [
            f"{step.total_ms / plan.total_ms:.1%}",
            f"{step.calls:,}",
            ("under " if step.is_upper_bound else "") + _format_ms(step.time_ms),
            mebibytes(step.workspace_bytes),
            _format_expected_slowdown(step),
            step.problem.key,
            step.pick,
        ]
        for step in plan.steps[:top]
    ]
    return TextTable([*numeric_columns, "problem", "pick"], rows, numeric_columns)


def change_table(plan: Plan) -> TextTable:
    """Return the workload's total time in each other layout and type that the model can judge."""
    numeric_columns = ["problems known", "time covered", "total ms", "change"]
    rows = []
    for change in plan.changes():
        covered = change.before_ms / plan.total_ms
        added_ms = change.after_ms - change.before_ms
        if covered >= _MIN_SHARE_COVERED:
            row = [change.name, f"{change.known:,} of {change.affected:,}", f"{covered:.0%}"]
            row += [_format_ms(plan.total_ms + added_ms), f"{added_ms / plan.total_ms:+.0%}"]
            rows.append(row)
    return TextTable(["with", *numeric_columns], rows, numeric_columns)


def tuning_summary(plan: Plan, chosen: Sequence[Step]) -> str:
    """Say how much time tuning the `chosen` steps is expected to save."""
    start = f"{len(chosen):,} of {len(plan.steps):,} problems"
    if any(step.expected_slowdown is None for step in plan.steps):
        return f"{start}. Where the model cannot say how sure it is, they are chosen by time."
    saved_ms = sum(step.saving_ms for step in chosen)
    possible_ms = sum(step.saving_ms for step in plan.steps)
    return (
        f"{start}. Timing their solvers is expected to save {_format_ms(saved_ms)} of "
        f"{_format_ms(plan.total_ms)} ms, where timing all would save {_format_ms(possible_ms)} ms."
    )


def render_report(plan: Plan, title: str, notes: Sequence[str], chosen: Sequence[Step]) -> str:
    """Return the plan as an HTML page. This needs matplotlib."""
    shown = plan.steps[:_MAX_BARS]
    share = sum(step.total_ms for step in shown) / plan.total_ms
    caption = f"{len(shown)} of {len(plan.steps):,} problems take {share:.0%} of the time"
    size_inches = (11, 1.4 + 0.24 * len(shown))
    parts = [page.plot(caption, partial(_plot_shares, plan=plan), size_inches)]
    if (changes := change_table(plan)).rows:
        parts.append(page.section("Another layout or type", changes, _CHANGES_LEGEND))
    if chosen:
        commands = [[f"{TUNING_SETTING} {command_or_key(step.problem)}"] for step in chosen]
        words = " ".join([tuning_summary(plan, chosen), *HOW_TO_TUNE])
        parts.append(page.section("Worth tuning", TextTable(["command"], commands, []), words))
    parts.append(page.section("Convolutions", _step_table_for_page(plan), _LEGEND))
    return page.render(title, [*summary(plan), *notes], *parts)


def _describe_layer(problem: ConvProblem) -> str:
    """Describe a problem's layer and sizes, without its direction, data type and layout."""
    batch, in_channels, *image = problem.input_shape
    out_channels, _, *filter_size = problem.weight_shape
    parts = [f"{_sizes(filter_size)} {in_channels}{_ARROW}{out_channels}"]
    for name, values in (("stride", problem.stride), ("dilation", problem.dilation)):
        if max(values) > 1:
            parts.append(f"{name} {values[0] if len(set(values)) == 1 else _sizes(values)}")
    if problem.groups > 1:
        parts.append("depthwise" if problem.groups == in_channels else f"{problem.groups} groups")
    return ", ".join([*parts, f"input {_sizes(image)}", f"batch {batch}"])


def _step_table_for_page(plan: Plan) -> TextTable:
    """Return the steps with the pick ahead of the long column of keys."""
    table = step_table(plan)
    rows = [
        [*figures, f"{pick} (naive)" if step.is_naive else pick, key]
        for step, (*figures, key, pick) in zip(plan.steps, table.rows, strict=True)
    ]
    return TextTable([*table.numeric, "pick", "problem"], rows, table.numeric)


def _plot_shares(axes: Any, plan: Plan) -> None:
    """Draw a bar for each of the longest steps, coloured by its direction."""
    shown = plan.steps[:_MAX_BARS]
    shares = [100 * step.total_ms / plan.total_ms for step in shown]
    for number, direction in enumerate(DIRECTIONS):
        if positions := [i for i, step in enumerate(shown) if step.problem.direction == direction]:
            widths = [shares[i] for i in positions]
            axes.barh(positions, widths, label=direction.replace("_", " "), color=f"C{number}")
    if naive := [i for i, step in enumerate(shown) if step.is_naive]:
        widths = [shares[i] for i in naive]
        axes.barh(naive, widths, label="naive solver", fill=False, hatch="////", linewidth=0.5)
    axes.set_yticks(range(len(shown)), bar_labels(shown), fontsize=9)
    axes.set(xlabel="% of the predicted time", ylim=(len(shown) - 0.4, -0.6), axisbelow=True)
    axes.grid(False, axis="y")


def bar_labels(steps: Sequence[Step]) -> list[str]:
    """Name each step's layer, and its data type and layout too if the steps differ in those."""
    facts = [step.problem.facts() for step in steps]
    varying = [name for name in ("dtype", "layout") if len({own[name] for own in facts}) > 1]
    labels = []
    for step, own in zip(steps, facts, strict=True):
        parts = [_describe_layer(step.problem), *(own[name] for name in varying)]
        if step.calls > 1:
            parts.append(counted(step.calls, "call"))
        label = ", ".join(parts)
        if step.is_naive:
            label += " (naive)"
        if step.is_upper_bound:
            label += " (upper bound)"
        labels.append(label)
    return labels


def _sizes(sizes: Sequence[int]) -> str:
    return _TIMES.join(map(str, sizes))


def _format_ms(time_ms: float) -> str:
    if time_ms < 1:
        return f"{time_ms:.4f}"
    if time_ms < 100:
        return f"{time_ms:.2f}"
    return f"{time_ms:,.0f}"


def _format_expected_slowdown(step: Step) -> str:
    if step.caveats:
        return "out of domain"
    if step.measured and not step.expected_slowdown:
        return "measured"
    return "unknown" if step.expected_slowdown is None else f"{step.expected_slowdown:.1%}"
