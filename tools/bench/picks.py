"""What a pick costs, as a ratio to a bare run of MIOpen's own network.

    python tools/bench/picks.py --data DIR [--free-threaded PYTHON] [--only TEXT]

The two sides of each ratio alternate within one run. The output is a Markdown table of medians,
with the quartiles of each ratio. If HEURCACHE_REAL_MIOPEN names a folder that
tools/real_miopen/build.py has set up, a last row compares with that MIOpen's own pick.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import heurcache as hc
from heurcache.devices.names import Arch
from heurcache.formats.base import ReadOptions
from heurcache.formats.reading import read_datasets
from heurcache.ranking.verification import save
from heurcache.training.learners.base import TrainingJob
from heurcache.training.pipeline import train
from tools import simulate_table
from tools.bench.convolutions import Workload, build, read_layers
from tools.bench.timing import (
    TABLE_HEADER,
    Bare,
    Measure,
    Samples,
    Work,
    Yardstick,
    alternate,
    hit_cachetools,
    print_row,
    time_in_threads,
    time_new_process,
    time_once,
    time_per_item,
)
from tools.real_miopen.process import CARDS, QUIET, MIOpenProcess, built_folder
from tools.real_miopen.tunanet import install_tunanet

ARCH = "gfx942"
# The published gfx942 TunaNet takes 18 features, but the real MIOpen that can be run gives it 19.
PEER_ARCH = "gfx90a"
CK_SOLVER = "ConvHipImplicitGemmGroupFwdXdlops"
MOE_LAYER = {"experts": 48, "n": 2560, "dtype": "fp8_w8a8", "block_n": 128, "block_k": 128}
FIRST_PICK = (
    "import heurcache as hc; "
    "hc.rank('gfx942', hc.ConvProblem((128, 64, 56, 56), (64, 64, 3, 3), padding=1)).best"
)
ERRATUM = """[[erratum]]
arch = "gfx942"
kernel = "ConvBinWinogradRxSf2x3*"
reason = "hangs"
when = { batch = { min = 17, max = 31 }, dtype = ["fp16", "bf16"] }
"""
_SHORT_DIRECTIONS = {"forward": "Fwd", "backward_data": "Bwd", "backward_weights": "Wrw"}
FOUR_CANDIDATES = {
    direction: [
        f"ConvAsmImplicitGemmGTCDynamic{short}XdlopsNHWC",
        f"ConvHipImplicitGemmGroup{short}Xdlops",
        "ConvBinWinogradRxSf2x3",
        f"ConvDirectNaiveConv{short}",
    ]
    for direction, short in _SHORT_DIRECTIONS.items()
}
CALLS_PER_ROUND = 400
# Each kind of problem costs more when it is first seen, so this many problems come before timing.
WARM_UP_CALLS = 4000


class Comparison(NamedTuple):
    """One row of the table."""

    what: str
    ours: Measure
    against: Yardstick


def pick(problems: Sequence[hc.ConvProblem]) -> None:
    for problem in problems:
        _ = hc.rank(ARCH, problem).best


def pick_of_four(problems: Sequence[hc.ConvProblem]) -> None:
    for problem in problems:
        _ = hc.rank(ARCH, problem, None, FOUR_CANDIDATES[problem.direction]).best


def read_details(problems: Sequence[hc.ConvProblem]) -> None:
    for problem in problems:
        ranking = hc.rank(ARCH, problem)
        _ = ranking.names, ranking.times_ms, ranking.in_domain


def pick_many(problems: Sequence[hc.ConvProblem]) -> None:
    for ranking in hc.rank_many(ARCH, problems):
        _ = ranking.best


def pick_ck_config(problems: Sequence[hc.ConvProblem]) -> None:
    for problem in problems:
        _ = hc.rank(ARCH, problem, CK_SOLVER).best


def pick_moe_config(layers: Sequence[dict[str, Any]]) -> None:
    for layer in layers:
        _ = hc.rank("H200", layer, "fused_moe").best


def first_time(work: Work, new_items: Callable[[int], Sequence[Any]], count: int) -> Measure:
    """Return a measure of `work` on `count` items that it has not seen."""
    return lambda: time_per_item(work, new_items(count))


def second_time(work: Work, items: Sequence[Any]) -> Measure:
    """Return a measure of `work` on items that it has just seen."""

    def measure() -> float:
        work(items)
        return time_per_item(work, items)

    return measure


def comparisons(data: Path, scratch: Path) -> Iterator[Comparison]:
    """Yield the rows of the table. Each must be measured before the next is asked for."""
    layers, bare_model = read_layers(data), Bare(data)
    workload = Workload(layers)
    bare = Yardstick("bare", partial(time_per_item, bare_model.run, range(CALLS_PER_ROUND)))
    keys = [tuple(range(start, start + 16)) for start in range(CALLS_PER_ROUND)]
    cached = Yardstick("a `cachetools.cached` hit", partial(time_per_item, hit_cachetools, keys))
    pick(workload.problems(2 * WARM_UP_CALLS))

    yield from single_picks(workload, scratch, bare, cached)
    yield from configuration_picks(layers, bare, cached)
    yield Comparison(
        "Building a `ConvProblem`", first_time(build, workload.arguments, CALLS_PER_ROUND), bare
    )
    yield Comparison(
        "`rank_many` of 4,000, each problem", first_time(pick_many, workload.problems, 4000), bare
    )
    yield Comparison(
        "New problems from 32 threads",
        lambda: time_in_threads(32, pick, workload.problems(3200)),
        Yardstick(
            "bare from 32 threads", partial(time_in_threads, 32, bare_model.run, range(3200))
        ),
    )
    yield Comparison(
        "A cold load",
        lambda: time_once(partial(hc.ModelCache(hc.default_cache().folders).get_model, ARCH)),
        Yardstick("creating the bare session", partial(time_once, bare_model.create)),
    )
    yield Comparison(
        "A new process, to its first pick",
        partial(time_new_process, FIRST_PICK),
        Yardstick("`import onnxruntime`", partial(time_new_process, "import onnxruntime")),
    )
    if miopen_folder := built_folder():
        yield from against_real_miopen(layers, data, miopen_folder, scratch)


def single_picks(
    workload: Workload, scratch: Path, bare: Yardstick, cached: Yardstick
) -> Iterator[Comparison]:
    """Time the common calls of `rank`, first on new problems and then on remembered ones."""
    (scratch / "errata.toml").write_text(ERRATUM)
    with_errata = hc.ModelCache(hc.default_cache().folders, errata=scratch / "errata.toml")
    with_table, configs = table_model(scratch), simulate_table.configs(30)
    seeds = itertools.count(1)

    def pick_under_errata(problems: Sequence[hc.ConvProblem]) -> None:
        for problem in problems:
            _ = with_errata.rank(ARCH, problem).best

    def pick_from_table(problems: Sequence[Any]) -> None:
        for problem in problems:
            _ = with_table.rank("sm90", problem, "mm", configs).best

    def new_matmuls(count: int) -> Sequence[Any]:
        return simulate_table.problems(count, seed=next(seeds))

    calls: list[tuple[str, Work, Callable[[int], Sequence[Any]]]] = [
        ("A convolution's `.best`", pick, workload.problems),
        ("With four `candidates`", pick_of_four, workload.problems),
        ("With errata in force", pick_under_errata, workload.problems),
        ("Reading `names`, `times_ms` and `in_domain`", read_details, workload.problems),
        ("A table's problem, with 30 `candidates`", pick_from_table, new_matmuls),
    ]
    for what, work, new_problems in calls:
        work(new_problems(WARM_UP_CALLS))
        yield Comparison(what, first_time(work, new_problems, CALLS_PER_ROUND), bare)
    for what, work, new_problems in calls:
        measure = second_time(work, new_problems(CALLS_PER_ROUND))
        yield Comparison(f"{what}, a second time", measure, cached)


def configuration_picks(
    layers: Sequence[hc.ConvProblem], bare: Yardstick, cached: Yardstick
) -> Iterator[Comparison]:
    """Time the shipped models that choose among hundreds of configurations."""
    forward = Workload(
        [layer for layer in layers if layer.direction == "forward" and layer.spatial_dim == 2]
    )
    pick_ck_config(forward.problems(WARM_UP_CALLS))
    measure = first_time(pick_ck_config, forward.problems, 100)
    yield Comparison("A CK configuration for a new problem", measure, bare)

    token_counts = itertools.count(1)

    def new_moe_layers(count: int) -> list[dict[str, Any]]:
        return [MOE_LAYER | {"m": tokens} for tokens in itertools.islice(token_counts, count)]

    measure = first_time(pick_moe_config, new_moe_layers, 50)
    yield Comparison("A MoE configuration for a new token count", measure, bare)
    measure = second_time(pick_moe_config, new_moe_layers(300))
    yield Comparison("300 MoE token counts, a second time", measure, cached)


def against_real_miopen(
    layers: Sequence[hc.ConvProblem], data: Path, miopen_folder: Path, scratch: Path
) -> Iterator[Comparison]:
    """Compare a whole ranking with the one that MIOpen's immediate mode makes by its TunaNet.

    MIOpen has no database here, so every problem is new to it. Both sides get the same problems,
    and neither counts the time to describe one.
    """
    system_folder, user_folder = scratch / "miopen-system", scratch / "miopen-user"
    system_folder.mkdir()
    install_tunanet(data / "miopen-models", PEER_ARCH, system_folder)
    variables = QUIET | {"MIOPEN_SYSTEM_DB_PATH": str(system_folder)}
    our_workload, their_workload = Workload(layers), Workload(layers)

    def rank_in_full(problems: Sequence[hc.ConvProblem]) -> None:
        for problem in problems:
            _ = hc.rank(PEER_ARCH, problem).names

    with MIOpenProcess(miopen_folder, CARDS[PEER_ARCH], user_folder, variables) as miopen:

        def their_time(count: int = CALLS_PER_ROUND) -> float:
            return statistics.fmean(map(miopen.time_pick, their_workload.problems(count)))

        rank_in_full(our_workload.problems(WARM_UP_CALLS))
        their_time(WARM_UP_CALLS)
        yield Comparison(
            f"A convolution's `names` on {PEER_ARCH}",
            first_time(rank_in_full, our_workload.problems, CALLS_PER_ROUND),
            Yardstick("a real MIOpen's immediate mode", their_time),
        )


def two_threads_against_one(workload: Workload, rounds: int) -> Samples:
    return alternate(
        lambda: time_in_threads(1, pick, workload.problems(6000)),
        lambda: time_in_threads(2, pick, workload.problems(6000)),
        rounds,
    )


def table_model(folder: Path) -> hc.ModelCache:
    """Train a model of a simulated table, briefly, since its accuracy does not affect its speed."""
    if not (folder / "sm90.mm.hcm").exists():
        path = simulate_table.write(folder / "mm.csv", 200, 30)
        options = ReadOptions("mm", None, simulate_table.PROBLEM, simulate_table.CONFIG, "time_ms")
        job = TrainingJob(Arch("sm90"), "mm", settings={"steps": 10})
        save(train(job, read_datasets([path], options)), folder)
    return hc.ModelCache([folder])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, help="see the model card")
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--free-threaded", metavar="PYTHON", help="a 3.14t that has heurcache")
    parser.add_argument("--only", default="", metavar="TEXT", help="only rows that contain this")
    parser.add_argument("--scaling-only", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.scaling_only:
        if getattr(sys, "_is_gil_enabled", lambda: True)():
            parser.error(f"{sys.executable} runs with the GIL")
        workload = Workload(read_layers(options.data))
        print(json.dumps(two_threads_against_one(workload, options.rounds)))
        return
    print(TABLE_HEADER)
    with tempfile.TemporaryDirectory() as scratch:
        for what, ours, against in comparisons(options.data, Path(scratch)):
            if options.only in what:
                print_row(what, against.name, alternate(ours, against.measure, options.rounds))
    if options.free_threaded:
        command = [options.free_threaded, __file__, *sys.argv[1:], "--scaling-only"]
        samples = json.loads(subprocess.check_output(command))
        print_row("3.14t, new problems, one thread", "two threads", samples)


if __name__ == "__main__":
    main()
