"""Replay real find-dbs through the advisor, and measure the Finds skipped and the time lost.

    python tools/bench/replay.py --data DIR --keep FOLDER [--plot FILE.svg]

Each case starts from an empty user folder and takes a database's problems in random order. Where
the advisor says "find", or its record lists no solver that the real record has, the real record is
stored and a Find is counted. A guess loses its first listed solver's time over the best, less 1.

The shipped models have seen the user databases. So a model of November's system database alone is
trained, which needs PyTorch and some minutes, and is kept in FOLDER for the next run.
"""

import argparse
import math
import random
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple
from unittest.mock import patch

from heurcache import ConvProblem, HeurcacheError, ModelCache, default_cache
from heurcache.devices.names import Arch
from heurcache.families.conv import CONV
from heurcache.families.conv.problem import from_key
from heurcache.formats.miopen.databases import parse_timing, records_in
from heurcache.miopen import Advisor, neighbour_guess
from heurcache.miopen.installation import Installation
from heurcache.miopen.neighbours import NeighbourIndex, locate
from heurcache.ranking.verification import save
from heurcache.training.manifest import Entry
from heurcache.training.pipeline import train

_NOVEMBER = "system-db-2024-11/gfx942130.HIP.fdb.txt*"
_THRESHOLDS = (0.01, 0.025, neighbour_guess.MAX_EXPECTED_LOSS, 0.07, 0.1, 0.15)


class Measured(NamedTuple):
    problem: ConvProblem
    items: list[str]
    times_ms: Mapping[str, float]


class Case(NamedTuple):
    """Each job is replayed as the device `stem`, with the models in `folders`."""

    title: str
    stem: str
    jobs: Sequence[Sequence[Measured]]
    folders: Sequence[Path] = ()


class Score(NamedTuple):
    """`loss` is a geometric mean, like every slowdown in the manual. `mean_loss` is arithmetic."""

    skipped: float
    loss: float
    mean_loss: float

    @classmethod
    def of(cls, losses: Sequence[float | None]) -> "Score":
        """`None` stands for a Find."""
        guessed = [loss for loss in losses if loss is not None]
        geometric = math.expm1(fmean(map(math.log1p, guessed or [0])))
        return cls(len(guessed) / len(losses), geometric, fmean(guessed or [0]))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    parser.add_argument("--keep", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also try other thresholds")
    options = parser.parse_args()
    cases = list(_cases(options.data, _november_model(options.data, options.keep), options.seed))
    print(
        "| Case | Problems | Finds skipped | Loss | Arithmetic mean | Model alone | Nearest alone |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|")
    for case in cases:
        ours, nearest = _score(case, _by_advisor), _score(case, _by_nearest)
        model = f"{_score(case, _by_model).loss:.1%}" if case.folders else "no model"
        size = round(fmean(map(len, case.jobs)))
        figures = f"{ours.skipped:.0%} | {ours.loss:.1%} | {ours.mean_loss:.1%}"
        print(f"| {case.title} | {size} | {figures} | {model} | {nearest.loss:.1%} |", flush=True)
    if options.plot:
        _plot(cases, options.plot)


def _november_model(data: Path, folder: Path) -> Path:
    entry = Entry(data, Arch("gfx942"), [_NOVEMBER])
    if not (folder / entry.name).exists():
        save(train(entry.job, entry.read(entry.data)), folder)
    return folder


def _cases(data: Path, november: Path, seed: int) -> Iterator[Case]:
    chance = random.Random(seed)

    def read(pattern: str, renamed: str = "\0") -> list[Measured]:
        return list(_read(next(data.glob(pattern)), renamed))

    def shuffled(records: Sequence[Measured], count: int | None = None) -> list[Measured]:
        return chance.sample(records, count or len(records))

    def job(records: Sequence[Measured], layers: int, count: int) -> list[Measured]:
        """One type and a few layers, each at several sizes, as one network would have."""
        dtype, by_layer = chance.choice(records).problem.dtype, defaultdict(list)
        for record in records:
            if record.problem.dtype == dtype:
                by_layer[CONV.group(record.problem)].append(record)
        chosen = chance.sample(list(by_layer.values()), min(layers, len(by_layer)))
        pool = [r for some in chosen for r in shuffled(some)[: 3 * count // layers]]
        return shuffled(pool)[:count]

    mi300, mi355 = (read(f"user-db/{stem}.*.ufdb.txt") for stem in ("gfx942130", "gfx950100"))
    older = [read(f"user-db-2025/{stem}.*.ufdb.txt") for stem in ("gfx942130", "gfx950100")]
    title = "MI300X, a newer MIOpen than the model's"
    yield Case(title, "gfx942130", [shuffled(mi300), shuffled(older[0])], [november])
    title = "MI355X's records, with the same MI300X model"
    yield Case(title, "gfx942130", [shuffled(mi355), shuffled(older[1])], [november])
    yield Case("A GPU with no model", "gfx950100", [shuffled(mi355, 600), shuffled(mi300, 600)])
    jobs = [job(records, 14, 50) for records in (mi300, mi355, *older) for _ in range(4)]
    yield Case("Short jobs with no model", "gfx950100", jobs)
    radeon = read("system-db/gfx1030_36.HIP.fdb.txt*")
    forward = [record for record in radeon if record.problem.direction == "forward"]
    jobs = [job(forward, 14, 50) for _ in range(16)]
    yield Case("Short jobs on a noisy Radeon, with no model", "gfx1030_36", jobs)
    jobs = [
        shuffled(read(f"user-db/{stem}.*.ufdb.txt", "GemmGroupFwd"))
        for stem in ("gfx942130", "gfx950100")
    ]
    yield Case("A winning solver that the model has never seen", "gfx942130", jobs, [november])
    october = read("system-db/gfx942130.HIP.fdb.txt*")
    jobs = [job(october, 40, 300) for _ in range(4)]
    yield Case("An older database than the model's", "gfx942130", jobs, [november])
    mi250 = read("system-db/gfx90a68.HIP.fdb.txt*")
    jobs = [job(mi250, 30, 300) for _ in range(4)]
    yield Case("An MI210, with the MI100's model", "gfx90878", jobs, default_cache().folders)


def _read(path: Path, renamed: str) -> Iterator[Measured]:
    """Solvers whose names hold `renamed` get a name that no model or table knows."""
    for key, items in records_in(path):
        items = [item.strip().replace(renamed, "Future", 1) for item in items]
        timings = [timing for timing in map(parse_timing, items) if timing and timing.is_measured]
        try:
            problem = from_key(key)
        except HeurcacheError:
            continue
        if timings:
            yield Measured(problem, items, {timing.solver: timing.time_ms for timing in timings})


Replay = Callable[[Case, Sequence[Measured]], Iterator[float | None]]


def _score(case: Case, replay: Replay) -> Score:
    return Score.of([loss for job in case.jobs for loss in replay(case, job)])


def _loss(record: Measured, order: Sequence[str]) -> float | None:
    """Return what the first solver that can run loses, or `None` if none can."""
    times_ms = record.times_ms
    runs = next((solver for solver in order if solver in times_ms), None)
    return None if runs is None else times_ms[runs] / min(times_ms.values()) - 1


def _by_advisor(case: Case, job: Sequence[Measured]) -> Iterator[float | None]:
    with tempfile.TemporaryDirectory() as scratch:
        find_db = Path(scratch, f"{case.stem}.HIP.3_5_9_replay.ufdb.txt")
        find_db.touch()
        installation = Installation.find(find_db)
        installation = replace(installation, system_databases=())
        advisor = Advisor(installation, cache=ModelCache(case.folders))
        for record in job:
            guess = advisor.prepare(record.problem, immediate=False).guess
            items = guess.record.partition("=")[2].split(";") if guess else []
            loss = _loss(record, [item.partition(":")[0] for item in items])
            if loss is None:  # MIOpen puts what it has measured in the place of any guess.
                key = record.problem.key
                lines = find_db.read_text().splitlines()
                kept = [line for line in lines if not line.startswith(f"{key}=")]
                find_db.write_text("\n".join([*kept, f"{key}={';'.join(record.items)}\n"]))
            yield loss


def _by_model(case: Case, job: Sequence[Measured]) -> Iterator[float | None]:
    cache = ModelCache(case.folders)
    for record in job:
        yield _loss(record, cache.rank(case.stem[:6], record.problem).names)


def _by_nearest(case: Case, job: Sequence[Measured]) -> Iterator[float | None]:
    """Measure the problems that the advisor does, and copy the nearest of them for the others."""
    index = NeighbourIndex()
    for record, advised in zip(job, _by_advisor(case, job), strict=True):
        nearest = index.nearest(locate(record.problem))
        if advised is None or not nearest:
            index.add(record.problem, record.times_ms)
            yield None
        else:
            times_ms = nearest[0].times_ms
            yield _loss(record, sorted(times_ms, key=times_ms.__getitem__))


def _plot(cases: Sequence[Case], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 6), layout="constrained")
    axes = figure.subplots()
    for case in cases:
        scores = []
        for threshold in _THRESHOLDS:
            with patch.object(neighbour_guess, "MAX_EXPECTED_LOSS", threshold):
                scores.append(_score(case, _by_advisor))
        skipped, losses, _ = ([100 * value for value in axis] for axis in zip(*scores, strict=True))
        shipped = [_THRESHOLDS.index(neighbour_guess.MAX_EXPECTED_LOSS)]
        axes.plot(skipped, losses, marker="o", markevery=shipped, label=case.title)
    axes.set(xlabel="Finds skipped (%)", ylabel="Loss of the guesses (%)", yscale="log")
    axes.set_title("Each line varies the threshold. The dot is the shipped one.")
    figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize="small")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "replay"}):
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    main()
