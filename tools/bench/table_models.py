"""Measure table models: their picks on real tables, or the cost of training on made-up ones.

python tools/bench/table_models.py quality DIR    # DIR holds the two tables from AMD's aiter
python tools/bench/table_models.py cost --problems 1000 --configs 30
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from heurcache.devices.names import Arch
from heurcache.evaluation.judging import Outcome
from heurcache.evaluation.nearest import judge_nearest
from heurcache.evaluation.scoring import judge_held_out, summarise
from heurcache.families.base import Record
from heurcache.families.table import TABLE
from heurcache.formats.base import Dataset
from heurcache.formats.tables.measurements import read_records
from heurcache.model.build import open_package
from heurcache.ranking.ranker import Ranker
from heurcache.training.folds import FOLDS, split
from heurcache.training.learners.base import TrainingJob
from heurcache.training.learners.table import TableLearner
from tools import simulate_table

MOE_PROBLEM = (
    "stage,cu_num,token,model_dim,inter_dim,expert,topk,act_type,dtype,q_dtype_a,q_dtype_w,q_type,"
    "use_g1u1,doweight_stage1"
)


class Judged(NamedTuple):
    """The outcomes of the model's picks, and of two baselines', on the same held-out problems."""

    model: Sequence[Outcome]
    fixed_order: Sequence[Outcome]
    nearest: Sequence[Outcome]


def quality(folder: Path, seed: int, tables: Sequence[str]) -> None:
    """Print how good the picks are on problems held out of each table."""
    if "fmoe" in tables:
        records = read_records(
            [folder / "profile_fmoe.csv.bz2"],
            MOE_PROBLEM.split(","),
            ["block_m", "ksplit", "kernelName"],
            "us",
            where=["err<5%"],
        )
        results = [judge_fold(records, fold, seed) for fold in range(FOLDS)]
        show("profile_fmoe, all folds", results)
        show("profile_fmoe, fold 0", results[:1])
    if "gemm" in tables:
        records = read_records(
            [folder / "a8w8_blockscale_tuned_gemm.csv"],
            ["gfx", "cu_num", "M", "N", "K"],
            ["libtype", "kernelId", "splitK", "kernelName"],
        )
        for held_out, columns in {"problems": (), "N and K": ("N", "K")}.items():
            title = f"a8w8_blockscale_tuned_gemm, fold 0 of the {held_out}"
            show(title, [judge_fold(records, 0, seed, columns)])


def judge_fold(
    records: Sequence[Record], fold: int, seed: int, hold_out_by: Sequence[str] = ()
) -> Judged:
    """Fit to all the other folds, as `heurcache train` does, and judge on this one."""
    training, [test] = split([Dataset(TABLE, (), "bench", records, hold_out_by=hold_out_by)], fold)
    learner = TableLearner(TrainingJob(Arch("gfx950"), "bench", seed), training, ())
    model = open_package(learner.fit(training, (), lambda: None, final=True))
    nearest = judge_nearest(TABLE, training[0].records, test.records)
    return Judged(*judge_held_out(Ranker(model), training[0].records, test.records), nearest)


def show(title: str, results: Sequence[Judged]) -> None:
    print(f"{title}: {sum(len(result.model) for result in results)} problems")
    for index, name in enumerate(("model", "fixed order", "nearest")):
        outcomes = [outcome for result in results for outcome in result[index]]
        score = summarise(outcomes)
        line = f"  {name:12} top-1 {score.top1:.1%}  top-3 {score.top3:.1%}  top-5 {score.top5:.1%}"
        if score.speed is not None:
            worst = min(outcome.speed or 0 for outcome in outcomes)
            line += f"  speed {score.speed:.4f}  of three {score.speed_of_three:.4f}"
            line += f"  worst {worst:.2f}"
        print(line, flush=True)


def cost(problems: int, configs: int) -> None:
    """Print the time and the memory that `heurcache train` takes on a made-up table."""
    with tempfile.TemporaryDirectory() as folder:
        path = simulate_table.write(Path(folder, "made-up.csv"), problems, configs)
        command = [sys.executable, "-m", "heurcache", "train", str(path), "-o", folder]
        command += ["--arch", "sm90", "--solver", "mm", "--time", "time_ms"]
        command += ["--problem", ",".join(simulate_table.PROBLEM)]
        command += ["--config", ",".join(simulate_table.CONFIG)]
        start = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        wall_s = time.perf_counter() - start
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(
        f"{problems * configs:,} rows: {wall_s:.0f} s, {used.ru_utime + used.ru_stime:.0f} s of "
        f"CPU, {used.ru_maxrss / 2**20:.2f} GiB at most"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    quality_parser = commands.add_parser("quality")
    quality_parser.add_argument("folder", type=Path)
    quality_parser.add_argument("--seed", type=int, default=0)
    quality_parser.add_argument(
        "--tables", nargs="+", default=["fmoe", "gemm"], choices=["fmoe", "gemm"]
    )
    quality_parser.set_defaults(run=quality)
    cost_parser = commands.add_parser("cost")
    cost_parser.add_argument("--problems", type=int, default=1000)
    cost_parser.add_argument("--configs", type=int, default=30)
    cost_parser.set_defaults(run=cost)
    options = vars(parser.parse_args())
    options.pop("run")(**options)
