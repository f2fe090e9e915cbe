"""The option `--measure` of `export vllm` and `export sglang`, and the printing of its results."""

import statistics
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from heurcache._runtime.text import counted
from heurcache.cache.model_cache import ModelCache
from heurcache.cli._output import complain, say, say_table, showing_progress
from heurcache.devices.gpus import Gpu
from heurcache.export.engines import TITLES
from heurcache.families.serving.launch import KEYS
from heurcache.formats.serving.files import FileName, Rows

if TYPE_CHECKING:
    from heurcache.export.measure.results import Trial
    from heurcache.export.measure.run import Measurement, Outcome

_MAX_MINUTES = 7 * 24 * 60
_MICROSECONDS_PER_MS = 1000
_PROGRESS_STEPS = 1000
_MAX_CAUSE_CHARS = 200


def _checked_minutes(minutes: float | None) -> float | None:
    if minutes is not None and not 0 < minutes <= _MAX_MINUTES:
        raise typer.BadParameter(f"give more than 0 and at most {_MAX_MINUTES} minutes")
    return minutes


MeasureOption = Annotated[
    float | None,
    typer.Option(
        "--measure",
        metavar="MINUTES",
        help="Time the engine's MoE kernel on this machine's GPU, and write the fastest rows.",
        callback=_checked_minutes,
    ),
]


def measure_and_report(
    name: FileName,
    gpu: Gpu,
    cache: ModelCache,
    rows: Rows,
    *,
    minutes: float,
    folder: Path,
    path: Path,
    force: bool = False,
    hidden: int | None = None,
    top_k: int | None = None,
    total_experts: int | None = None,
) -> Rows:
    """Measure a layer, print the gains, and return the rows that the caller writes to `path`."""
    # These are imported late, so that an export without --measure does not pay for them.
    from heurcache.export.measure import run
    from heurcache.export.measure.layer import layer_for

    layer = layer_for(name, hidden, top_k, total_experts)
    request = run.Request(layer, gpu, rows, minutes, folder, path, force)
    with run.open_engine(layer) as timer, showing_progress("measuring") as show:
        complain(f"starting {TITLES[name.engine]} for {name}")
        try:
            measurement = run.measure(
                request,
                cache,
                timer,
                progress=lambda done, total: show(
                    int(_PROGRESS_STEPS * done / total), _PROGRESS_STEPS
                ),
            )
        except KeyboardInterrupt:
            complain("The timings so far are kept, and the same command resumes from them.")
            raise

    versions = dict(measurement.versions)
    say(f"measured {name} on {versions.pop('gpu')}")
    say(f"  with {', '.join(f'{package} {version}' for package, version in versions.items())}")
    _say_gains(measurement.outcomes)
    assumed = []
    if hidden is None:
        assumed.append(f"a hidden size of {layer.hidden}")
    if top_k is None:
        assumed.append(f"a top-k of {layer.top_k}")
    if assumed:
        say(f"  The timings assume {' and '.join(assumed)}. Give --model to time the real layer.")
    for note in _notes(measurement):
        say(f"  {note}")
    return measurement.rows


def _say_gains(outcomes: "list[Outcome]") -> None:
    has_shipped = any(outcome.shipped for outcome in outcomes)
    figures = ["tokens", "tried", "default us", "fastest us", "gain"]
    if has_shipped:
        figures += ["shipped us", "gain on it"]
    table = []
    for outcome in outcomes:
        winner, default, shipped = outcome.winner, outcome.default, outcome.shipped
        row = [outcome.tokens, outcome.tried_count, _time(default), _time(winner)]
        row.append(_gain(default, winner))
        if has_shipped:
            row += [_time(shipped), _gain(shipped, winner)]
        table.append([*row, _describe_winner(outcome)])
    say_table([*figures, "M N K group warps stages"], table, right=figures)


def _time(trial: "Trial | None") -> str:
    if trial is None:
        return "-"
    if trial.failure is not None:
        return "wrong" if trial.is_wrong else "failed"
    return f"{_MICROSECONDS_PER_MS * trial.time_ms:,.1f}"


def _gain(baseline: "Trial | None", winner: "Trial") -> str:
    if baseline is None or baseline.failure is not None:
        return "-"
    return f"{baseline.time_ms / winner.time_ms:.2f}x"


def _describe_winner(outcome: "Outcome") -> str:
    sizes = " ".join(str(outcome.winner.config.get(key, "-")) for key in KEYS)
    if outcome.winner is outcome.shipped:
        return f"{sizes} (shipped)"
    return f"{sizes} (default)" if outcome.winner is outcome.default else sizes


def _notes(measurement: "Measurement") -> list[str]:
    gains = [outcome.default.time_ms / outcome.winner.time_ms for outcome in measurement.outcomes]
    wrong_count = sum(trial.is_wrong for trial in measurement.trials)
    failed_count = sum(trial.failure is not None for trial in measurement.trials) - wrong_count
    notes = [
        f"The layer is {statistics.geometric_mean(gains):.2f} times as fast as with the default, "
        "as a geometric mean over the token counts.",
        f"Of {counted(len(measurement.trials), 'configuration')} tried, {failed_count} failed to "
        f"run, and {wrong_count} gave other output than the default.",
    ]
    for tokens, cause in measurement.unmeasured.items():
        result = "keeps the shipped row" if tokens in measurement.rows else "gets no row of its own"
        one_line = " ".join(cause.split())[:_MAX_CAUSE_CHARS]
        notes.append(f"A batch of {tokens} {result}, because {one_line}")
    if measurement.resumed_count:
        notes.append(f"It resumed from {counted(measurement.resumed_count, 'earlier timing')}.")
    if measurement.damaged_count:
        notes.append(f"It skipped {counted(measurement.damaged_count, 'damaged line')} of those.")
    notes.append(
        f"Run the same command to search further. The timings are in {measurement.log_path}"
    )
    return notes
