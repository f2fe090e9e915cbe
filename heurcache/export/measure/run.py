"""Measures one layer, from starting the engine to the rows of its file."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from heurcache.cache.model_cache import ModelCache
from heurcache.devices.gpus import Gpu
from heurcache.errors import InvalidInput
from heurcache.export.config_folder import may_replace
from heurcache.export.engines import TITLES
from heurcache.export.measure.candidates import Candidates
from heurcache.export.measure.layer import MoeLayer
from heurcache.export.measure.log import Entry, is_config, open_log
from heurcache.export.measure.results import Trial
from heurcache.export.measure.timer import Config, Timer
from heurcache.export.measure.tuner import Tuner
from heurcache.export.measure.worker import WorkerTimer
from heurcache.export.serving import BATCH_SIZES, shipped_row
from heurcache.export.shipped import read_json
from heurcache.export.tuned_rows import is_too_deep
from heurcache.formats.serving.files import Rows, nearest_count, rows_in

# It is given the seconds that have passed, and the seconds that are allowed.
Progress = Callable[[float, float], None]


class Request(NamedTuple):
    """What to measure, for how long, and where the file will go."""

    layer: MoeLayer
    gpu: Gpu
    # The rows that would be written without measuring. The search tries these first.
    rows: Rows
    minutes: float
    folder: Path
    path: Path
    # Whether a file at `path` may be replaced even if its rows are not heurcache's.
    force: bool = False
    # The token counts to measure, besides those of `rows`.
    token_counts: Iterable[int] = BATCH_SIZES


class Outcome(NamedTuple):
    """The result at one token count. The winner may be the default or the shipped row itself."""

    tokens: int
    winner: Trial
    default: Trial
    shipped: Trial | None
    tried_count: int


class Measurement(NamedTuple):
    """The rows to write, and how they came about."""

    rows: Rows
    outcomes: list[Outcome]
    # The token counts that have no measured row, each with the cause.
    unmeasured: dict[int, str]
    # Every configuration that was tried, at each token count, in this run or an earlier one.
    trials: list[Trial]
    versions: Mapping[str, str]
    log_path: Path
    # The number of timings that earlier runs left, and of their lines that could not be read.
    resumed_count: int
    damaged_count: int


@contextmanager
def open_engine(layer: MoeLayer) -> Iterator[Timer]:
    """Provide a timer that runs the installed engine. Raises `InvalidInput` if there is none."""
    engine = layer.name.engine
    if find_spec(engine) is None:
        raise InvalidInput(
            f"--measure runs {TITLES[engine]}'s own kernel, but this Python has no {engine}. "
            "Install heurcache in the engine's environment, on the machine with the GPU."
        )
    with closing(WorkerTimer(partial(_open_bench, layer))) as timer:
        yield timer


def measure(
    request: Request,
    cache: ModelCache,
    timer: Timer,
    *,
    progress: Progress | None = None,
    clock: Callable[[], float] = time.monotonic,
) -> Measurement:
    """Find the fastest right row for each token count, and write every timing to the log.

    The minutes start once the engine has loaded. The engine's default, its shipped row and the row
    of a file that is being replaced are timed even if that takes longer. Raises `InvalidInput` if
    nothing can be measured, or if the file at `request.path` must not be replaced.
    """
    candidates = Candidates(request.layer, request.gpu, cache)
    token_counts = sorted(count for count in {*request.token_counts, *request.rows} if count > 0)
    versions = timer.versions()
    name, triton_version = request.layer.name, versions.get("triton")
    shipped_rows = {
        tokens: shipped_row(name, tokens, cache, triton_version=triton_version)
        for tokens in token_counts
    }
    with open_log(request.folder, request.layer, versions) as log:
        replaced = _rows_being_replaced(request, log.earlier)
        deadline = _Deadline(60 * request.minutes, clock, progress)
        tuner = Tuner(token_counts, candidates, timer, log)
        baselines: dict[int, tuple[Trial, Trial | None]] = {}
        unmeasured: dict[int, str] = {}
        for tokens in token_counts:
            deadline.report()
            default = tuner.time_baseline(tokens, timer.default_config(tokens))
            if default.failure is not None:
                unmeasured[tokens] = f"the default failed: {default.failure}"
                continue
            baselines[tokens] = default, tuner.time_rival(tokens, shipped_rows[tokens])
            tuner.time_rival(tokens, _row_for(replaced, tokens))

        first_tries = {tokens: _row_for(request.rows, tokens) for tokens in baselines}
        tuner.search(first_tries, deadline.has_passed)

        outcomes = []
        for tokens, (default, shipped) in baselines.items():
            if default.failure is not None:
                unmeasured[tokens] = f"the default failed: {default.failure}"
            elif winner := tuner.confirmed_winner(tokens):
                tried_count = len(tuner.trials[tokens])
                outcomes.append(Outcome(tokens, winner, default, shipped, tried_count))
            else:
                unmeasured[tokens] = "errata forbid every configuration that was found to work"
    if not outcomes:
        tokens, cause = next(iter(unmeasured.items()))
        raise InvalidInput(f"nothing could be measured. For a batch of {tokens}, {cause}")

    rows = {outcome.tokens: outcome.winner.config for outcome in outcomes}
    for tokens in unmeasured:  # Here the shipped row stays, so that nothing changes.
        row = shipped_rows[tokens]
        if row and not (candidates.is_forbidden(tokens, row) or is_too_deep(row, name)):
            rows[tokens] = row
    return Measurement(
        rows=dict(sorted(rows.items())),
        outcomes=outcomes,
        unmeasured=unmeasured,
        trials=[trial for trials in tuner.trials.values() for trial in trials.by_key.values()],
        versions=versions,
        log_path=log.path,
        resumed_count=len(log.earlier),
        damaged_count=log.damaged_count,
    )


class _Deadline:
    """The end of the time allowed, counted from now."""

    def __init__(
        self, allowed_s: float, clock: Callable[[], float], progress: Progress | None
    ) -> None:
        self._allowed_s = allowed_s
        self._clock = clock
        self._progress = progress
        self._started = clock()

    def report(self) -> None:
        if self._progress is not None:
            self._progress(min(self._clock() - self._started, self._allowed_s), self._allowed_s)

    def has_passed(self) -> bool:
        self.report()
        return self._clock() - self._started >= self._allowed_s


def _open_bench(layer: MoeLayer) -> Timer:
    """Make the timer of the worker process. Only that process imports PyTorch."""
    timer: Timer = import_module(f"{__package__}.bench").Bench(layer)
    return timer


def _row_for(rows: Rows, tokens: int) -> Config | None:
    """Return the row that an engine would take from a file, unless it is not a row at all."""
    row = rows[nearest_count(rows, tokens)] if rows else None
    return row if is_config(row) else None


def _rows_being_replaced(request: Request, earlier: Iterable[Entry]) -> Rows:
    """Return the rows of the user's own file at the path, which only `force` lets us replace.

    A file is not the user's own if each of its rows is one that we would export, or that we have
    timed. That lets a second run replace the first run's file.
    """
    if may_replace(request.path, request.folder):
        return {}
    try:
        rows = rows_in(read_json(request.path)) if request.path.is_file() else {}
    except InvalidInput:
        rows = {}
    ours = [(entry.tokens, entry.config) for entry in earlier] + list(request.rows.items())
    if rows and all(item in ours for item in rows.items()):
        return {}
    if not request.force:
        raise InvalidInput(
            f"{request.path} exists, and may hold tuned rows. --force times them and replaces it."
        )
    return rows
