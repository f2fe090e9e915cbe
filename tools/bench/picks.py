"""The cost of a pick, as ratios to a bare run of MIOpen's own network.

    python tools/bench/picks.py --data DIR [--free-threaded PYTHON]

The two sides of each ratio alternate within one run. Prints a Markdown table of medians, with the
quartiles of the ratio.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import heurcache as hc  # First, since it turns onnxruntime's telemetry off.

# isort: split
import cachetools
import numpy as np
import onnxruntime

from heurcache.devices.names import Arch
from heurcache.formats.base import ReadOptions
from heurcache.formats.miopen.databases import read_database
from heurcache.formats.reading import read_datasets
from heurcache.ranking.verification import save
from heurcache.training.learners.base import Job
from heurcache.training.pipeline import train
from tools import simulate_table

ARCH = "gfx942"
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
FOUR = {
    direction: [
        f"ConvAsmImplicitGemmGTCDynamic{way}XdlopsNHWC",
        f"ConvHipImplicitGemmGroup{way}Xdlops",
        "ConvBinWinogradRxSf2x3",
        f"ConvDirectNaiveConv{way}",
    ]
    for direction, way in (
        ("forward", "Fwd"),
        ("backward_data", "Bwd"),
        ("backward_weights", "Wrw"),
    )
}

Measure = Callable[[], float]  # Seconds for one item.
Samples = list[tuple[float, float]]


class Workload:
    """The layers of AMD's MI300X database, at batch sizes that no earlier call has used."""

    def __init__(self, data: Path) -> None:
        records = read_database(data / "system-db" / "gfx942130.HIP.fdb.txt.bz2")[0].records
        problems = [one.problem for one in records if isinstance(one.problem, hc.ConvProblem)]
        order = np.random.default_rng(0).permutation(len(problems))
        self._layers = itertools.cycle([problems[index] for index in order])
        self._uses: Counter[tuple[Any, ...]] = Counter()

    def _next_batch(self, layer: hc.ConvProblem) -> int:
        key = layer.input_shape[1:], layer.weight_shape, layer.dtype, layer.layout, layer.direction
        self._uses[key] += 1
        return self._uses[key]

    def arguments(self, count: int) -> list[tuple[Any, ...]]:
        return [
            (
                (self._next_batch(one), *one.input_shape[1:]),
                *(one.weight_shape, one.stride, one.padding, one.dilation, one.groups),
                *(one.dtype, one.layout, one.direction),
            )
            for one in itertools.islice(self._layers, count)
        ]

    def problems(self, count: int) -> list[hc.ConvProblem]:
        return build(self.arguments(count))


class Bare:
    """MIOpen's gfx942 TunaNet as a plain ONNX graph on one thread: no features, no cache."""

    def __init__(self, data: Path) -> None:
        from heurcache.formats.miopen.fdeep import translate

        document = json.loads((data / "miopen-models" / "gfx942.tn.model").read_text())
        self._graph = translate(document).graph
        self._session = self.create()
        (given,) = self._session.get_inputs()
        self._feed = {given.name: np.ones((1, given.shape[1]), np.float32)}

    def create(self) -> Any:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        return onnxruntime.InferenceSession(self._graph, options, ["CPUExecutionProvider"])

    def run(self, items: Sequence[object]) -> None:
        run, feed = self._session.run, self._feed
        for _ in items:
            run(None, feed)


def build(arguments: Sequence[tuple[Any, ...]]) -> list[hc.ConvProblem]:
    return [
        hc.ConvProblem(
            x, w, stride=s, padding=p, dilation=d, groups=g, dtype=t, layout=lay, direction=way
        )
        for x, w, s, p, d, g, t, lay, way in arguments
    ]


def pick(problems: Sequence[hc.ConvProblem]) -> None:
    for problem in problems:
        _ = hc.rank(ARCH, problem).best


def pick_many(problems: Sequence[hc.ConvProblem]) -> None:
    for ranking in hc.rank_many(ARCH, problems):
        _ = ranking.best


@cachetools.cached(cachetools.LRUCache(4096), condition=threading.Condition())
def _cached(arch: str, _key: tuple[int, ...]) -> str:
    return arch


def hit_cachetools(keys: Sequence[tuple[int, ...]]) -> None:
    for key in keys:
        _ = _cached(ARCH, key)


def per_item(work: Callable[[Any], object], items: Sequence[Any]) -> float:
    started = time.perf_counter()
    work(items)
    return (time.perf_counter() - started) / len(items)


def in_threads(count: int, work: Callable[[Any], object], items: Sequence[Any]) -> float:
    starts: list[float] = []
    latch = threading.Barrier(count, action=lambda: starts.append(time.perf_counter()))

    def run(share: Sequence[Any]) -> None:
        latch.wait()
        work(share)

    threads = [threading.Thread(target=run, args=(items[i::count],)) for i in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return (time.perf_counter() - starts[0]) / len(items)


def once(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    made = call()
    took = time.perf_counter() - started
    del made  # Freeing it is no part of making it.
    return took


def new_process(code: str) -> float:
    # An installed package has its bytecode cached, so a checkout must be free to cache its own.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    return once(partial(subprocess.run, [sys.executable, "-c", code], check=True, env=environment))


def alternate(ours: Measure, theirs: Measure, rounds: int) -> Samples:
    return [(ours(), theirs()) for _ in range(rounds + 1)][1:]  # The first round warms up.


def two_threads_against_one(workload: Workload, rounds: int) -> Samples:
    return alternate(
        lambda: in_threads(1, pick, workload.problems(6000)),
        lambda: in_threads(2, pick, workload.problems(6000)),
        rounds,
    )


def comparisons(data: Path, folder: Path) -> Iterator[tuple[str, str, Measure, Measure]]:
    """Yield what is measured, what against, and the two measures."""
    workload, bare = Workload(data), Bare(data)
    pick(workload.problems(8000))
    bare_run = "bare", partial(per_item, bare.run, range(400))
    keys = [tuple(range(i, i + 16)) for i in range(400)]
    cached = "a `cachetools.cached` hit", partial(per_item, hit_cachetools, keys)
    folders = hc.default_cache().folders
    (folder / "errata.toml").write_text(ERRATUM)
    with_errata, tables = hc.ModelCache(folders, errata=folder / "errata.toml"), table_model(folder)
    configs, seeds = simulate_table.configs(30), itertools.count(1)

    def pick_of_four(problems: Sequence[hc.ConvProblem]) -> None:
        for problem in problems:
            _ = hc.rank(ARCH, problem, None, FOUR[problem.direction]).best

    def pick_under_errata(problems: Sequence[hc.ConvProblem]) -> None:
        for problem in problems:
            _ = with_errata.rank(ARCH, problem).best

    def read(problems: Sequence[hc.ConvProblem]) -> None:
        for problem in problems:
            ranking = hc.rank(ARCH, problem)
            _ = ranking.names, ranking.times_ms, ranking.in_domain

    def pick_config(problems: Sequence[Any]) -> None:
        for problem in problems:
            _ = tables.rank("sm90", problem, "mm", configs).best

    def matmuls(count: int) -> Sequence[Any]:
        return simulate_table.problems(count, seed=next(seeds))

    def again(work: Callable[[Any], object], problems: Sequence[Any]) -> float:
        work(problems)
        work(problems)  # The first pass may have filled the memory, which then starts afresh.
        return per_item(work, problems)

    calls: list[tuple[str, Callable[[Any], object], Callable[[int], Sequence[Any]]]] = [
        ("A convolution's `.best`", pick, workload.problems),
        ("With four `candidates`", pick_of_four, workload.problems),
        ("With errata in force", pick_under_errata, workload.problems),
        ("Reading `names`, `times_ms` and `in_domain`", read, workload.problems),
        ("A table's problem, with 30 `candidates`", pick_config, matmuls),
    ]
    for what, work, make in calls:
        work(make(4000))  # Each kind of problem costs more on its first sight.
        yield what, bare_run[0], partial(lambda w, m: per_item(w, m(400)), work, make), bare_run[1]
    for what, work, make in calls:
        yield f"{what}, a second time", cached[0], partial(again, work, make(400)), cached[1]
    yield (
        *("Building a `ConvProblem`", "bare"),
        lambda: per_item(build, workload.arguments(400)),
        bare_run[1],
    )
    yield (
        *("`rank_many` of 4,000, each problem", "bare"),
        lambda: per_item(pick_many, workload.problems(4000)),
        bare_run[1],
    )
    yield (
        *("New problems from 32 threads", "bare from 32 threads"),
        lambda: in_threads(32, pick, workload.problems(3200)),
        partial(in_threads, 32, bare.run, range(3200)),
    )
    yield (
        *("A cold load", "creating the bare session"),
        lambda: once(partial(hc.ModelCache(folders).get_model, ARCH)),
        partial(once, bare.create),
    )
    yield (
        *("A new process, to its first pick", "`import onnxruntime`"),
        partial(new_process, FIRST_PICK),
        partial(new_process, "import onnxruntime"),
    )


def table_model(folder: Path) -> hc.ModelCache:
    """Train a model of a simulated table. Briefly, since its speed does not depend on its skill."""
    if not (folder / "sm90.mm.hcm").exists():
        path = simulate_table.write(folder / "mm.csv", 200, 30)
        options = ReadOptions("mm", None, simulate_table.PROBLEM, simulate_table.CONFIG, "time_ms")
        job = Job(Arch("sm90"), "mm", settings={"steps": 10})
        save(train(job, read_datasets([path], options)), folder)
    return hc.ModelCache([folder])


def print_row(what: str, against: str, samples: Samples) -> None:
    low, ratio, high = statistics.quantiles([ours / theirs for ours, theirs in samples])
    ours, theirs = (_time(statistics.median(side)) for side in zip(*samples, strict=True))
    cells = (what, ours, against, theirs, f"**{ratio:.2f}** ({low:.2f} to {high:.2f})")
    print(f"| {' | '.join(cells)} |", flush=True)


def _time(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.3g} µs"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="see the model card")
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--free-threaded", metavar="PYTHON", help="a 3.14t that has heurcache")
    parser.add_argument("--scaling-only", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.scaling_only:
        if getattr(sys, "_is_gil_enabled", lambda: True)():
            parser.error(f"{sys.executable} runs with the GIL")
        print(json.dumps(two_threads_against_one(Workload(options.data), options.rounds)))
        return
    print("| What | Time | Against | Time | Ratio |\n|---|--:|---|--:|---|")
    with tempfile.TemporaryDirectory() as folder:
        for what, against, ours, theirs in comparisons(options.data, Path(folder)):
            print_row(what, against, alternate(ours, theirs, options.rounds))
    if options.free_threaded:
        command = [options.free_threaded, __file__, *sys.argv[1:], "--scaling-only"]
        samples = json.loads(subprocess.check_output(command))
        print_row("3.14t, new problems, one thread", "two threads", samples)


if __name__ == "__main__":
    main()
