"""Measure how much of real workloads the MIOpen export covers, and what `plan --budget` recovers.

    python tools/bench/plan.py --data DIR [--keep FOLDER]

It prints tables for docs/reference/accuracy.md. For the table on `plan --budget`, it trains a model
without a fifth of the MI300X's layers, which needs PyTorch. `calibration.py` uses the same model,
so the two scripts can share a FOLDER.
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
from heurcache.ranking.ranker import Ranker
from heurcache.ranking.ranking import rows_of
from heurcache.ranking.verification import save
from heurcache.training.folds import split
from heurcache.training.manifest import Entry
from heurcache.training.pipeline import train
from heurcache.workload import Workload
from heurcache.workload.plan import Plan

_ARCH = "MI300X"
_DATABASE_NAMES = ("gfx942130.HIP.3_5_2", "gfx950100.HIP.3_5_2", "gfx90a68.HIP.3_5_2")
_TRAINING_DATABASES = ["user-db/gfx942130.*.ufdb.txt", "system-db-2024-11/gfx942130.HIP.fdb.txt*"]
_TESTED_FOLD = 2
_WORKLOADS = 300
_PROBLEMS_PER_WORKLOAD = 100  # A network in training has about this many.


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
        _report_coverage(options.data, Path(scratch))
        _report_unknown_rival(options.data, Path(scratch))
        if not options.coverage:
            _report_budget(options.data, (options.keep or Path(scratch)) / "november")


def _report_coverage(data: Path, scratch: Path) -> None:
    """Export each workload for each GPU, and count the problems that get a record."""
    print("| database | workload | problems | written | with a configuration | left, because |")
    print("|---|---|--:|--:|--:|---|")
    for name, path in product(_DATABASE_NAMES, sorted((data / "workloads").iterdir())):
        problems = Workload.read(path).counts
        result = export(problems, Advisor(scratch / path.name / f"{name}.ufdb.txt"))
        advice = [entry for entry in result.advice if entry.problem in problems]
        written = sum(entry.guess is not None for entry in advice)
        configured = sum(entry.configuration is not None for entry in advice)
        causes = Counter(entry.reason.partition(" (")[0] for entry in advice if not entry.guess)
        listed = "; ".join(f"{count}: {why}" for why, count in causes.most_common())
        print(f"| {name} | {path.stem} | {len(problems)} | {written} | {configured} | {listed} |")


def _report_unknown_rival(data: Path, scratch: Path) -> None:
    """Hide CK from the MI355X's model, and see what the picks that are still written lose to it."""
    advisor, cache = Advisor(scratch / f"{_DATABASE_NAMES[1]}.ufdb.txt"), default_cache()
    finder = RivalFinder("gfx950", cache.get_model("gfx950"), advisor.measurements, cache)
    all_losses, written_losses = [], []
    for path in data.glob("user-db*/gfx950*.ufdb.txt"):
        for problem, names, times_ms in read_database(path)[0].records:
            measured_ms = dict(zip(map(str, names), times_ms or (), strict=True))
            ck_solver = next((name for name in measured_ms if "Group" in name), None)
            rows = rows_of(cache.rank("gfx950", problem))
            others = [row for row in rows if row.name != ck_solver and row.name in measured_ms]
            if not ck_solver or not others:
                continue
            pick = others[0]
            if not pick.time_ms or is_naive(pick.name):
                continue
            loss = max(0, measured_ms[pick.name] / measured_ms[ck_solver] - 1)
            all_losses.append(loss)
            # The export writes a pick only if the unknown solver is expected to lose clearly.
            if (finder.estimate_ms(ck_solver, problem, others) or 0) >= CLEAR_LOSS * pick.time_ms:
                written_losses.append(loss)
    print("\n| with CK unknown | records | mean loss to CK |\n|---|--:|--:|")
    groups = {"every pick": all_losses, "the picks written": written_losses}
    for title, group in groups.items():
        print(f"| {title} | {len(group):,} | {statistics.mean(group):.1%} |")


def _report_budget(data: Path, folder: Path) -> None:
    """Show how much of the time that a model's picks lose is won back by tuning a quarter."""
    entry = Entry(data, Arch("gfx942"), ())
    training_data, (_, tested) = split(entry.read(_TRAINING_DATABASES), _TESTED_FOLD)
    if not (folder / entry.name).exists():
        save(train(entry.job, training_data), folder)
    cache = ModelCache([folder])
    outcomes = judge(Ranker(cache.get_model(_ARCH)), list(filter(is_usable, tested.records)))
    lost_ms = {
        outcome.record.problem: outcome.measured_ms - min(outcome.record.times_ms)
        for outcome in outcomes
        if outcome.measured_ms and outcome.record.times_ms
    }
    rng, problems = random.Random(0), list(lost_ms)
    samples = [rng.sample(problems, _PROBLEMS_PER_WORKLOAD) for _ in range(_WORKLOADS)]
    print("\n| share of the lost time recovered | plan | slowest | random | best possible |")
    print("|---|--:|--:|--:|--:|")
    for name, workloads in [
        (f"all {len(problems):,} held-out problems", [problems]),
        (f"mean of {_WORKLOADS} workloads of {_PROBLEMS_PER_WORKLOAD}", samples),
    ]:
        shares = [_shares_recovered(workload, lost_ms, cache, rng) for workload in workloads]
        columns = zip(*filter(None, shares), strict=True)
        means = [f"{statistics.fmean(column):.0%}" for column in columns]
        print(f"| {name} | {' | '.join(means)} |")


def _shares_recovered(
    problems: Sequence[ConvProblem],
    lost_ms: Mapping[ConvProblem, float],
    cache: ModelCache,
    rng: random.Random,
) -> list[float]:
    """Return the share of the lost time that tuning a quarter of the problems would recover.

    There is one share for each way of choosing that quarter, or none if the picks lose nothing.
    """
    plan = Plan(Workload(dict.fromkeys(problems, 1)), CacheView(cache, _ARCH).ranker())
    quarter = len(problems) // 4
    choices = (
        [step.problem for step in plan.worth_tuning(quarter)],
        [step.problem for step in plan.steps[:quarter]],
        rng.sample(problems, quarter),
        sorted(problems, key=lambda problem: -lost_ms[problem])[:quarter],
    )
    total_ms = sum(lost_ms[problem] for problem in problems)
    if not total_ms:
        return []
    return [sum(lost_ms[problem] for problem in chosen) / total_ms for chosen in choices]


if __name__ == "__main__":
    main()
