"""Score the serving models' learner on shapes held out, beside the nearest tuned file.

    python tools/bench/serving.py DIR [fused_moe] [block_gemm] [pipeweave] [unseen-gpu]

DIR holds the engines' archives and pipeweave/. Copies are removed, and each fifth of the shapes is
held out in turn, from all the data at once.
"""

import argparse
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from heurcache.devices.names import ANY
from heurcache.evaluation.judging import Outcome, judge
from heurcache.evaluation.nearest import judge_nearest
from heurcache.families.serving import SERVING
from heurcache.families.serving.launch import KEYS, TILE
from heurcache.formats.base import Dataset
from heurcache.formats.reading import read_datasets
from heurcache.model.build import open_package
from heurcache.training.folds import FOLDS, split
from heurcache.training.learners.base import TrainingJob
from heurcache.training.learners.table import TableLearner

JOBS = ("fused_moe", "block_gemm", "pipeweave", "unseen-gpu")
UNSEEN_GPUS = ("a100", "h200", "l20", "mi325x")


class Judged(NamedTuple):
    """The outcomes of the model's picks, and of copying the nearest tuned problem's winner."""

    model: list[Outcome]
    nearest: list[Outcome]


def train_and_judge(training: Sequence[Dataset], test: Dataset, seed: int) -> Judged:
    learner = TableLearner(TrainingJob(ANY, test.solver, seed), training, ())
    model = open_package(learner.fit(training, (), lambda: None, final=True))
    nearest = judge_nearest(SERVING, training[0].records, test.records)
    return Judged(judge(model, test.records), nearest)


def judge_folds(datasets: Sequence[Dataset], seed: int, first_fold: int) -> Iterator[Judged]:
    for fold in range(first_fold, FOLDS):
        training, tests = split(datasets, fold)
        yield train_and_judge(training, tests[0], seed)


def judge_unseen_gpu(datasets: Sequence[Dataset], device: str, seed: int) -> Judged:
    """Train on every other GPU's records, and judge on this GPU's tuned files."""
    training = with_devices(datasets, lambda name: name != device)
    tests = with_devices(datasets, lambda name: name == device)
    return train_and_judge(training, tests[0], seed)


def with_devices(datasets: Sequence[Dataset], is_wanted: Callable[[str], bool]) -> list[Dataset]:
    return [
        dataset._replace(records=[r for r in dataset.records if is_wanted(r.problem["device"])])
        for dataset in datasets
    ]


def agreement(outcomes: Sequence[Outcome], keys: Sequence[str]) -> float:
    """Return the share of picks that agree with a recorded winner in these keys."""

    def values(config: object) -> list[object]:
        return [config.get(key) for key in keys] if isinstance(config, dict) else []

    hits = [values(outcome.pick) in map(values, outcome.record.candidates) for outcome in outcomes]
    return float(np.mean(hits))


def show(title: str, results: Sequence[Judged]) -> None:
    model = [outcome for result in results for outcome in result.model]
    nearest = [outcome for result in results for outcome in result.nearest]
    tile, whole = (
        f"{agreement(model, keys):.1%} (nearest {agreement(nearest, keys):.1%})"
        for keys in (TILE, KEYS)
    )
    print(f"{title:32} {len(model):5} rows   tile {tile}   whole {whole}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("jobs", nargs="*", default=JOBS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--spare-first", action="store_true", help="to try settings: skip fold 0")
    options = parser.parse_args()
    archives = read_datasets(sorted(options.folder.glob("*.xz")))
    datasets = {str(dataset.solver): [dataset] for dataset in archives}
    datasets["pipeweave"] = read_datasets([options.folder / "pipeweave"])
    datasets["fused_moe"] += datasets["pipeweave"]
    for job in options.jobs:
        if job == "unseen-gpu":
            for device in UNSEEN_GPUS:
                result = judge_unseen_gpu(datasets["fused_moe"], device, options.seed)
                show(f"fused_moe, no file of {device}", [result])
            continue
        first_fold = 1 if options.spare_first else 0
        results = list(judge_folds(datasets[job], options.seed, first_fold))
        show(f"{job}, all folds", results)
        if not options.spare_first:
            show(f"{job}, fold 0", results[:1])
    print(f"{time.process_time():.0f} s of CPU")


if __name__ == "__main__":
    main()
