"""Score the serving models' learner on shapes held out, beside the nearest tuned file.

    python tools/bench/serving.py DIR [fused_moe] [block_gemm] [pipeweave] [unseen-gpu]

DIR holds the engines' archives and pipeweave/. Copies are removed, and each fifth of the shapes is
held out in turn, from all the data at once.
"""

import argparse
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from heurcache.devices.names import ANY
from heurcache.evaluation.judging import Outcome, judge
from heurcache.evaluation.nearest import judge_nearest
from heurcache.families.serving import SERVING
from heurcache.families.serving.launch import KEYS, TILE
from heurcache.formats.base import Dataset
from heurcache.formats.reading import read_datasets
from heurcache.model.build import open_package
from heurcache.training.learners.base import Job
from heurcache.training.learners.table import TableLearner
from heurcache.training.pipeline import FOLDS, split

JOBS = ("fused_moe", "block_gemm", "pipeweave", "unseen-gpu")
UNSEEN = ("a100", "h200", "l20", "mi325x")

Pair = tuple[list[Outcome], list[Outcome]]


def judged(kept: Sequence[Dataset], test: Dataset, seed: int) -> Pair:
    learner = TableLearner(Job(ANY, test.solver, seed), kept, ())
    model = open_package(learner.fit(kept, (), lambda: None, final=True))
    return judge(model, test.records), judge_nearest(SERVING, kept[0].records, test.records)


def folds(datasets: Sequence[Dataset], seed: int, first: int) -> Iterator[Pair]:
    for held in range(first, FOLDS):
        kept, tests = split(datasets, held)
        yield judged(kept, tests[0], seed)


def only(datasets: Sequence[Dataset], is_wanted: Callable[[str], bool]) -> list[Dataset]:
    return [
        one._replace(records=[r for r in one.records if is_wanted(r.problem["device"])])
        for one in datasets
    ]


def agreement(outcomes: Sequence[Outcome], keys: Sequence[str]) -> float:
    def part(config: object) -> list[object]:
        return [config.get(key) for key in keys] if isinstance(config, dict) else []

    return float(np.mean([part(o.pick) in map(part, o.record.candidates) for o in outcomes]))


def show(title: str, pairs: Sequence[Pair]) -> None:
    ours, near = ([one for part in side for one in part] for side in zip(*pairs, strict=True))
    tile, whole = (
        f"{agreement(ours, keys):.1%} (nearest {agreement(near, keys):.1%})"
        for keys in (TILE, KEYS)
    )
    print(f"{title:32} {len(ours):5} rows   tile {tile}   whole {whole}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("jobs", nargs="*", default=JOBS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--spare-first", action="store_true", help="to try settings: skip fold 0")
    options = parser.parse_args()
    files = {str(one.solver): [one] for one in read_datasets(sorted(options.folder.glob("*.xz")))}
    files["pipeweave"] = read_datasets([options.folder / "pipeweave"])
    files["fused_moe"] += files["pipeweave"]
    for job in options.jobs:
        if job == "unseen-gpu":
            for device in UNSEEN:
                ours = only(files["fused_moe"], device.__eq__)
                others = only(files["fused_moe"], device.__ne__)
                show(f"fused_moe, no file of {device}", [judged(others, ours[0], options.seed)])
            continue
        pairs = list(folds(files[job], options.seed, options.spare_first))
        show(f"{job}, all folds", pairs)
        if not options.spare_first:
            show(f"{job}, fold 0", pairs[:1])
    print(f"{time.process_time():.0f} s of CPU")


if __name__ == "__main__":
    main()
