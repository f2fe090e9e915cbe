"""Measure how much of real workloads the MIOpen export covers, and what `plan --budget` recovers.

    python tools/bench_plan.py --data DIR [--keep FOLDER]

For the second, a model is trained without a fifth of the MI300X's layers, which needs PyTorch;
`bench_doubt.py` keeps the same one in FOLDER. Prints the tables of docs/guides/miopen.md.
"""

import argparse
import os
import random
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from heurcache import ConvProblem, ModelCache, default_cache
from heurcache.devices.names import Arch
from heurcache.evaluation.judging import is_usable, judge
from heurcache.export import miopen
from heurcache.model.build import save
from heurcache.training.manifest import Entry
from heurcache.training.pipeline import split, train
from heurcache.workload import Workload
from heurcache.workload.plan import Plan

_ARCH = "MI300X"
_NAME = "gfx942130.HIP.3_5_2.ufdb.txt"
_DATABASES = ["user-db/gfx942130.*.ufdb.txt", "system-db-2024-11/gfx942130.HIP.fdb.txt*"]
_TESTED_FOLD = 2
_WORKLOADS, _PROBLEMS = 300, 100  # About as many problems as a network has in training.


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="save the model, or reuse it")
    parser.add_argument("--coverage", action="store_true", help="stop after the first table")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["MIOPEN_SYSTEM_DB_PATH"] = scratch
        _coverage(options.data, Path(scratch))
        if not options.coverage:
            _budget(options.data, (options.keep or Path(scratch)) / "november")


def _coverage(data: Path, scratch: Path) -> None:
    print("| workload | problems | written | with a configuration | left, because |")
    print("|---|--:|--:|--:|---|")
    for path in sorted((data / "workloads").iterdir()):
        problems, options = Workload.read(path).counts, miopen.Options(_NAME)
        done = miopen.export(problems, scratch / path.name, None, default_cache(), options)
        written = len(problems.keys() & done.written)
        causes = Counter(
            why.partition(" (")[0] for one, why in done.left.items() if one in problems
        )
        listed = "; ".join(f"{count}: {why}" for why, count in causes.most_common())
        print(f"| {path.stem} | {len(problems)} | {written} | {done.configured} | {listed} |")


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
    plan, quarter = Plan(Workload(dict.fromkeys(problems, 1)), cache, _ARCH), len(problems) // 4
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
