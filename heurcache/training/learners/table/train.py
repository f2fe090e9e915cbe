"""From tables to a model: hold out, score, and fit again on everything."""

import logging
import os
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from heurcache._runtime.files import StrPath, label
from heurcache.devices.names import Arch
from heurcache.errors import InvalidInput
from heurcache.evaluation.scoring import held_out_entry, judge_held_out
from heurcache.families.base import Record
from heurcache.formats.tables.measurements import Measurements, read_measurements
from heurcache.model.build import assemble, open_package, with_checks
from heurcache.model.metadata import Metadata, Side
from heurcache.model.package import Package, check_solver_name
from heurcache.training.learners.table.columns import describe
from heurcache.training.learners.table.records import records_of
from heurcache.training.learners.table.scope import closest, domain_of, known_candidates
from heurcache.training.split import fold
from heurcache.training.torch_setup import Progress, require_torch, seeded

MEMBERS = 4
# The trial only estimates the model's quality, so it saves time and errs a little low.
_TRIAL_MEMBERS = 2
_PAIRS_FOR_A_STEP = 8
_LEAST_STEPS, _MOST_STEPS = 600, 2400

# Training visits no more than these, however large the table.
_MOST_PROBLEMS = 100_000
_MOST_CONFIGS = 100_000
_MOST_SCORED_PAIRS = 100_000
_MOST_OFFERED_PAIRS = 1_000_000

# Keep the file well inside the format's limits.
_MOST_KNOWN = 10_000
_MOST_ENCODED_VALUES = 2**23
_MOST_KNOWN_CHARS = 2**22
_CHECKED_PROBLEMS = 3

_log = logging.getLogger(__name__)


def train_table_model(
    paths: Sequence[StrPath],
    *,
    arch: Arch,
    solver: str,
    problem: Sequence[str],
    config: Sequence[str],
    time: str | None = None,
    time_unit: str | None = None,
    where: Sequence[str] = (),
    seed: int = 0,
    credit: str | None = None,
    progress: Progress | None = None,
    steps: int | None = None,
) -> Package:
    """Train on the rows that pass `where`; without `time`, each row is a winner.

    The same rows and seed give the same package. Raises `InvalidInput`.
    """
    check_solver_name(solver)
    data = read_measurements(paths, problem, config, time, time_unit, where)
    _check_choice(data)
    require_torch()
    steps = steps or default_steps(data)
    held = np.array([fold(one) == 0 for one in data.problems])
    trial, test = data.of_problems(~held), data.of_problems(held)
    has_trial = bool(len(trial.configs) > 1 and _telling(trial).any() and _telling(test).any())
    done, total = count(1), steps * (1 + has_trial)

    def after_step() -> None:
        if progress is not None:
            progress(next(done), total)

    names = [os.path.basename(label(path)) for path in paths]
    held_out = []
    sides = _sides(data)  # From all rows, so that the trial can read every held-out value.
    if has_trial:
        package = fit_model(trial, arch, solver, seed, steps, _TRIAL_MEMBERS, after_step, sides)
        held_out.append(_scored(package, trial, test, ", ".join(names), seed))
    else:
        _log.warning("too few problems to hold any out, so the model's quality is unknown")
    package = fit_model(data, arch, solver, seed, steps, MEMBERS, after_step, sides)
    provenance = {
        "data": names,
        "credit": credit,
        "seed": seed,
        "time": time,
        "time_unit": time_unit,
        "where": list(where) or None,
        "summary": _summary(data),
    }
    metadata = package.metadata._replace(
        provenance={name: value for name, value in provenance.items() if value is not None},
        held_out=held_out,
    )
    checked = data.problems[:: max(1, len(data.problems) // _CHECKED_PROBLEMS)]
    return with_checks(package._replace(metadata=metadata), checked[:_CHECKED_PROBLEMS])


def default_steps(data: Measurements) -> int:
    pairs = len(data.config_of) * (len(data.configs) if data.times_ms is None else 1)
    return min(max(pairs // _PAIRS_FOR_A_STEP, _LEAST_STEPS), _MOST_STEPS)


def fit_model(
    data: Measurements,
    arch: Arch,
    solver: str,
    seed: int = 0,
    steps: int | None = None,
    members: int = MEMBERS,
    after_step: Callable[[], None] = lambda: None,
    sides: tuple[Side, Side] | None = None,
) -> Package:
    """Fit to all of `data`, holding nothing out. Needs torch."""
    from heurcache.training.learners.table.fitting import Fit

    domain, sides = domain_of(data.problems), sides or _sides(data)
    data = _sample(data, _MOST_PROBLEMS, seed)
    if len(data.configs) > _MOST_CONFIGS:
        data = data.of_pairs(np.isin(data.config_of, closest(data, _MOST_CONFIGS)))
    with seeded(seed):
        fit = Fit(data, sides, arch, members, seed)
        fit.train(steps or default_steps(data), after_step)
    longest = max(len(repr(config)) for config in data.configs)
    most = min(
        _MOST_KNOWN, _MOST_ENCODED_VALUES // fit.encoding_width, _MOST_KNOWN_CHARS // longest
    )
    if len(data.configs) > most:
        _log.warning("the model holds only the best %d configurations; pass it any others", most)
    metadata = Metadata(
        arch.name,
        solver,
        fit.input,
        fit.config,
        known_candidates(data, most),
        [domain],
        arch.compute_units,
    )
    return assemble(metadata, *fit.graphs())


def _sides(data: Measurements) -> tuple[Side, Side]:
    return describe(data.problems), describe(data.configs)


def _telling(data: Measurements) -> NDArray[np.bool_]:
    """Say which problems tell a better configuration from a worse."""
    if data.times_ms is None:
        return np.ones(len(data.problems), np.bool_)
    worked = np.bincount(data.problem_of, np.isfinite(data.times_ms), len(data.problems))
    return (np.diff(data.starts()) > 1) & (worked > 0)


def _check_choice(data: Measurements) -> None:
    if len(data.configs) < 2:
        raise InvalidInput("every row has the same values under --config: there is nothing to rank")
    if not _telling(data).any():
        raise InvalidInput(
            "no problem has times for two configurations. If each row is its problem's winner, "
            "leave out --time; otherwise see that --problem names no column of the configuration."
        )


def _sample(data: Measurements, most: int, seed: int) -> Measurements:
    if len(data.problems) <= most:
        return data
    places = np.random.default_rng(seed % 2**63).permutation(len(data.problems))
    return data.of_problems(places < max(1, most))


def _scored(
    package: Package, trial: Measurements, test: Measurements, name: str, seed: int
) -> dict[str, Any]:
    model = open_package(package)

    def records(data: Measurements, most: int) -> list[Record]:
        data = data.of_problems(_telling(data))
        affordable = _MOST_SCORED_PAIRS * len(data.problems) // len(data.config_of)
        return records_of(_sample(data, min(most, affordable), seed), None)

    tested = records(test, _MOST_OFFERED_PAIRS // len(model.candidates))
    outcomes = judge_held_out(model, records(trial, _MOST_PROBLEMS), tested)
    return held_out_entry(name, *outcomes, "a fifth of the problems held out")


def _summary(data: Measurements) -> str:
    text = f"{len(data.problems)} problems, {len(data.configs)} configurations"
    if data.times_ms is None:
        return f"{text}, {len(data.config_of)} winners"
    failed = int(np.isinf(data.times_ms).sum())
    return f"{text}, {len(data.times_ms)} timings" + (f" ({failed} failed)" if failed else "")
