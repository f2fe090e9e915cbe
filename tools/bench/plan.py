"""Measure how much of real workloads the MIOpen export covers, and what `plan --budget` recovers.

    python tools/bench/plan.py --data DIR [--keep FOLDER]

For the last, a model is trained without a fifth of the MI300X's layers, which needs PyTorch;
`calibration.py` keeps the same one in FOLDER. Prints the tables of docs/reference/accuracy.md.
"""

import argparse
import os
import random
import statistics
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path

from heurcache import ConvProblem, ModelCache, default_cache
from heurcache.cache.view import CacheView
from heurcache.devices.names import Arch
from heurcache.evaluation.judging import judge
from heurcache.families.conv.solvers import is_naive
from heurcache.formats.miopen.databases import read_database
from heurcache.formats.records import is_usable
from heurcache.miopen import Advisor
from heurcache.miopen.export import export
from heurcache.miopen.measurements import CLEAR_LOSS
from heurcache.miopen.rivals import RivalFinder
from heurcache.ranking.ranking import rows_of
from heurcache.ranking.verification import save
from heurcache.training.folds import split
from heurcache.training.manifest import Entry
from heurcache.training.pipeline import train
from heurcache.workload import Workload
from heurcache.workload.plan import Plan

_ARCH = "MI300X"
_NAMES = ("gfx942130.HIP.3_5_2", "gfx950100.HIP.3_5_2", "gfx90a68.HIP.3_5_2")
_DATABASES = ["user-db/gfx942130.*.ufdb.txt", "system-db-2024-11/gfx942130.HIP.fdb.txt*"]
_TESTED_FOLD = 2
_WORKLOADS, _PROBLEMS = 300, 100  # About as many problems as a network has in training.


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="save the model, or reuse it")
    parser.add_argument("--coverage", action="store_true", help="leave out the table of plan")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["MIOPEN_SYSTEM_DB_PATH"] = scratch
        _coverage(options.data, Path(scratch))
        _rivals(options.data, Path(scratch))
        if not options.coverage:
            _budget(options.data, (options.keep or Path(scratch)) / "november")


def _coverage(data: Path, scratch: Path) -> None:
    print("| database | workload | problems | written | with a configuration | left, because |")
    print("|---|---|--:|--:|--:|---|")
    for name, path in product(_NAMES, sorted((data / "workloads").iterdir())):
        problems = Workload.read(path).counts
        done = export(problems, Advisor(scratch / path.name / f"{name}.ufdb.txt"))
        advice = [entry for entry in done.advice if entry.problem in problems]
        written = sum(entry.guess is not None for entry in advice)
        configured = sum(entry.configuration is not None for entry in advice)
        causes = Counter(entry.reason.partition(" (")[0] for entry in advice if not entry.guess)
        listed = "; ".join(f"{count}: {why}" for why, count in causes.most_common())
        print(f"| {name} | {path.stem} | {len(problems)} | {written} | {configured} | {listed} |")


def _rivals(data: Path, scratch: Path) -> None:
    """Hide CK from the MI355X's model, and see what the picks that are still written lose to it."""
    advisor, cache = Advisor(scratch / f"{_NAMES[1]}.ufdb.txt"), default_cache()
    finder = RivalFinder("gfx950", cache.get_model("gfx950"), advisor.measurements, cache)
    losses: dict[bool, list[float]] = {True: [], False: []}  # By whether the pick is written.
    for path in data.glob("user-db*/gfx950*.ufdb.txt"):
        for problem, names, times_ms in read_database(path)[0].records:
            measured = dict(zip(map(str, names), times_ms or (), strict=True))
            ck = next((name for name in measured if "Group" in name), None)
            rows = rows_of(cache.rank("gfx950", problem))
            scored = [row for row in rows if row.name != ck and row.name in measured]
            if ck and scored and (pick_ms := scored[0].time_ms) and not is_naive(scored[0].name):
                is_written = (finder.estimate_ms(ck, problem, scored) or 0) >= CLEAR_LOSS * pick_ms
                losses[is_written].append(max(0, measured[scored[0].name] / measured[ck] - 1))
    print("\n| with CK unknown | records | mean loss to CK |\n|---|--:|--:|")
    groups = {"every pick": [*losses[True], *losses[False]], "the picks written": losses[True]}
    for title, group in groups.items():
        print(f"| {title} | {len(group):,} | {statistics.mean(group):.1%} |")


def _budget(data: Path, folder: Path) -> None:
    entry = Entry(data, Arch("gfx942"), ())
    kept, (_, tested) = split(entry.read(_DATABASES), _TESTED_FOLD)
    if not (folder / entry.name).exists():
        save(train(entry.job, kept), folder)
    cache = ModelCache([folder])
    outcomes = judge(cache.get_model(_ARCH), list(filter(is_usable, tested.records)))
    lost_ms = {
        one.record.problem: one.measured_ms - min(one.record.times_ms)
        for one in outcomes
        if one.measured_ms and one.record.times_ms
    }
    source, problems = random.Random(0), list(lost_ms)
    samples = [source.sample(problems, _PROBLEMS) for _ in range(_WORKLOADS)]
    print("\n| share of the lost time recovered | plan | slowest | random | best possible |")
    print("|---|--:|--:|--:|--:|")
    for name, workloads in [
        (f"all {len(problems):,} held-out problems", [problems]),
        (f"mean of {_WORKLOADS} workloads of {_PROBLEMS}", samples),
    ]:
        shares = [_recovered(one, lost_ms, cache, source) for one in workloads]
        columns = zip(*filter(None, shares), strict=True)
        print(f"| {name} | {' | '.join(f'{sum(one) / len(one):.0%}' for one in columns)} |")


def _recovered(
    problems: Sequence[ConvProblem],
    lost_ms: Mapping[ConvProblem, float],
    cache: ModelCache,
    source: random.Random,
) -> list[float]:
    """Return what each way of choosing a quarter recovers; nothing if the picks lose nothing."""
    plan = Plan(Workload(dict.fromkeys(problems, 1)), CacheView(cache, _ARCH).ranker())
    quarter = len(problems) // 4
    choices = (
        [step.problem for step in plan.worth_tuning(quarter)],
        [step.problem for step in plan.steps[:quarter]],
        source.sample(problems, quarter),
        sorted(problems, key=lambda one: -lost_ms[one])[:quarter],
    )
    total_ms = sum(lost_ms[one] for one in problems)
    return [sum(lost_ms[one] for one in chosen) / total_ms for chosen in choices if total_ms]


if __name__ == "__main__":
    main()
