"""Score the serving models' learner on shapes held out, beside two simple rivals.

    python tools/bench/serving.py DIR [fused_moe] [block_gemm] [pipeweave] [unseen-gpu]

DIR holds wheels/, which tools/fetch_wheels.py fills, and serving/pipeweave/. Copies are removed,
and each fifth of the shapes is held out in turn, from all the data at once. The rivals are the row
of the nearest tuned file, and the default that the engine uses when it has no file.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from heurcache.devices.names import ANY
from heurcache.evaluation.judging import Outcome, judge
from heurcache.evaluation.nearest import judge_nearest
from heurcache.families.base import Record
from heurcache.families.serving import SERVING
from heurcache.families.serving.launch import KEYS, TILE
from heurcache.families.serving.layer import SGLANG, VLLM
from heurcache.formats.base import Dataset
from heurcache.formats.reading import read_datasets
from heurcache.model.build import open_package
from heurcache.ranking.ranker import Ranker
from heurcache.training.folds import FOLDS, split
from heurcache.training.learners.base import TrainingJob
from heurcache.training.learners.table import TableLearner
from tools.bench.engine_defaults import EngineDefaults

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
    return Judged(judge(Ranker(model), test.records), nearest)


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


def agreement(picks: Sequence[tuple[Record, object]], keys: Sequence[str]) -> float:
    """Return the share of picks that agree with a winner of their record in these keys."""

    def values(config: object) -> list[object]:
        return [config.get(key) for key in keys] if isinstance(config, dict) else []

    return float(
        np.mean([values(pick) in map(values, record.candidates) for record, pick in picks])
    )


def show(title: str, results: Sequence[Judged], defaults: EngineDefaults) -> None:
    """Print how often the model and its rivals have the tile, and the whole configuration."""
    model = [(found.record, found.pick) for result in results for found in result.model]
    nearest = [(found.record, found.pick) for result in results for found in result.nearest]
    default = [(record, defaults.config(record.problem)) for record, _ in model]
    tile, whole = (
        f"{agreement(model, keys):.1%} (nearest {agreement(nearest, keys):.1%}, "
        f"default {agreement(default, keys):.1%})"
        for keys in (TILE, KEYS)
    )
    print(f"{title:32} {len(model):5} rows   tile {tile}   whole {whole}", flush=True)


def of_engine(results: Sequence[Judged], engine: str) -> list[Judged]:
    def chosen(outcomes: list[Outcome]) -> list[Outcome]:
        return [found for found in outcomes if found.record.problem["engine"] == engine]

    return [Judged(chosen(result.model), chosen(result.nearest)) for result in results]


def run_job(
    job: str, datasets: Sequence[Dataset], defaults: EngineDefaults, options: argparse.Namespace
) -> None:
    if job == "unseen-gpu":
        for device in UNSEEN_GPUS:
            result = judge_unseen_gpu(datasets, device, options.seed)
            show(f"fused_moe, no file of {device}", [result], defaults)
        return
    results = list(judge_folds(datasets, options.seed, 1 if options.spare_first else 0))
    show(f"{job}, all folds", results, defaults)
    if job != "pipeweave":
        for engine in (VLLM, SGLANG):
            show(f"{job}, {engine}'s files", of_engine(results, engine), defaults)
    if not options.spare_first:
        show(f"{job}, fold 0", results[:1], defaults)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("jobs", nargs="*", default=JOBS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--spare-first", action="store_true", help="to try settings: skip fold 0")
    options = parser.parse_args()
    wheels = sorted(options.folder.glob("wheels/*.whl"))
    if len(wheels) != 2:
        parser.error(f"{options.folder / 'wheels'} must hold one wheel of each engine")
    datasets = {str(dataset.solver): [dataset] for dataset in read_datasets(wheels)}
    datasets["pipeweave"] = read_datasets([options.folder / "serving" / "pipeweave"])
    datasets["fused_moe"] += datasets["pipeweave"]
    datasets["unseen-gpu"] = datasets["fused_moe"]
    with tempfile.TemporaryDirectory() as scratch:
        defaults = EngineDefaults(wheels, Path(scratch))
        for job in options.jobs:
            run_job(job, datasets[job], defaults, options)
    print(f"{time.process_time():.0f} s of CPU")


if __name__ == "__main__":
    main()
