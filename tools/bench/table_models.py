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

from heurcache.devices.names import Arch
from heurcache.evaluation.judging import Outcome
from heurcache.evaluation.nearest import judge_nearest
from heurcache.evaluation.scoring import judge_held_out, summarise
from heurcache.families.table import TABLE
from heurcache.formats.base import Dataset
from heurcache.formats.tables.measurements import Measurements, read_measurements
from heurcache.model.build import open_package
from heurcache.training.learners.base import Job
from heurcache.training.learners.table import TableLearner
from heurcache.training.pipeline import FOLDS, split
from tools import simulate_table

MOE_PROBLEM = (
    "stage,cu_num,token,model_dim,inter_dim,expert,topk,act_type,dtype,q_dtype_a,q_dtype_w,q_type,"
    "use_g1u1,doweight_stage1"
)


def quality(folder: Path, seed: int, tables: Sequence[str]) -> None:
    moe = read_measurements(
        [folder / "profile_fmoe.csv.bz2"],
        MOE_PROBLEM.split(","),
        ["block_m", "ksplit", "kernelName"],
        "us",
        where=["err<5%"],
    )
    folds = [held_out(moe, number, seed) for number in range(FOLDS * ("fmoe" in tables))]
    if folds:
        joined = ([one for part in side for one in part] for side in zip(*folds, strict=True))
        show("profile_fmoe, all folds", *joined)
        show("profile_fmoe, fold 0", *folds[0])
    gemm = read_measurements(
        [folder / "a8w8_blockscale_tuned_gemm.csv"],
        ["gfx", "cu_num", "M", "N", "K"],
        ["libtype", "kernelId", "splitK", "kernelName"],
    )
    for by in [(), ("N", "K")] * ("gemm" in tables):
        title = f"a8w8_blockscale_tuned_gemm, fold 0 of the {' and '.join(by) or 'problems'}"
        show(title, *held_out(gemm, 0, seed, by))


def held_out(
    data: Measurements, number: int, seed: int, by: Sequence[str] = ()
) -> tuple[list[Outcome], ...]:
    """Fit as `heurcache train` does to all folds but one, and judge on that one."""
    kept, [test] = split([Dataset(TABLE, (), "bench", data.records(), hold_out_by=by)], number)
    learner = TableLearner(Job(Arch("gfx950"), "bench", seed), kept, ())
    model = open_package(learner.fit(kept, (), lambda: None, final=True))
    nearest = judge_nearest(TABLE, kept[0].records, test.records)
    return *judge_held_out(model, kept[0].records, test.records), nearest


def show(title: str, *judged: Sequence[Outcome]) -> None:
    print(f"{title}: {len(judged[0])} problems")
    for name, outcomes in zip(("model", "fixed order", "nearest"), judged, strict=True):
        found = summarise(outcomes)
        line = f"  {name:12} top-1 {found.top1:.1%}  top-3 {found.top3:.1%}  top-5 {found.top5:.1%}"
        if found.speed is not None:
            worst = min(one.speed or 0 for one in outcomes)
            line += f"  speed {found.speed:.4f}  of three {found.speed_of_three:.4f}"
            line += f"  worst {worst:.2f}"
        print(line, flush=True)


def cost(problems: int, configs: int) -> None:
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
    first, second = commands.add_parser("quality"), commands.add_parser("cost")
    first.add_argument("folder", type=Path)
    first.add_argument("--seed", type=int, default=0)
    first.add_argument("--tables", nargs="+", default=["fmoe", "gemm"], choices=["fmoe", "gemm"])
    first.set_defaults(run=quality)
    second.add_argument("--problems", type=int, default=1000)
    second.add_argument("--configs", type=int, default=30)
    second.set_defaults(run=cost)
    options = vars(parser.parse_args())
    options.pop("run")(**options)
