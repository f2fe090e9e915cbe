"""Measure guided search by replaying fully timed spaces, beside other tuners; or an ask's cost.

python tools/bench/search.py quality DIR --plot docs/guides/search.svg   # DIR: KERNEL.GPU.csv.xz
python tools/bench/search.py cost

The rivals need `pip install optuna kernel_tuner`.
"""

import argparse
import json
import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np

from heurcache._runtime.files import write_atomically
from heurcache._runtime.text import aligned
from heurcache.search import Search
from tools.bench import search_rivals
from tools.bench.search_rivals import Space

BUDGET = 100
SHOWN = (10, 30, 50, 100)

Runs = list[list[int]]
Method = Callable[[Space, Sequence[int]], Runs]


def replay(space: Space, prior: list[Any], seed: int) -> list[int]:
    search = Search(space.candidates, prior, seed)
    places = {id(one): place for place, one in enumerate(space.candidates)}
    run = []
    for candidate in islice(iter(search.ask, None), BUDGET):
        run.append(places[id(candidate)])
        search.tell(candidate, space.times_ms[run[-1]])
    return run


def methods(spaces: list[Space]) -> dict[str, Method]:
    def others(space: Space) -> list[Any]:
        return [one.times_ms for one in spaces if one.kernel == space.kernel and one is not space]

    def guided(change: Callable[[Any, np.random.Generator], Any] | None) -> Method:
        def prior(space: Space, random: np.random.Generator) -> list[Any]:
            return [change(times, random) for times in others(space)] if change else []

        return lambda space, seeds: [
            replay(space, prior(space, np.random.default_rng([seed, 1])), seed) for seed in seeds
        ]

    def reverse(times: Any, _: object) -> Any:
        order, reversed_times = np.argsort(times), np.empty(len(times))
        reversed_times[order] = times[order[::-1]]
        return reversed_times

    def in_others_order(space: Space, _: Sequence[int]) -> Runs:
        speeds = np.mean([times.min() / times for times in others(space)], axis=0)
        return [np.argsort(-speeds)[:BUDGET].tolist()]

    def at_random(space: Space, seeds: Sequence[int]) -> Runs:
        random = np.random.default_rng(seeds[0])
        size = len(space.candidates)
        return [random.choice(size, BUDGET, replace=False).tolist() for _ in range(20 * len(seeds))]

    return {
        "cold": guided(None),
        "warm": guided(lambda times, _: times),
        "shuffled": guided(lambda times, random: random.permutation(times)),
        "reversed": guided(reverse),
        "order": in_others_order,
        "random": at_random,
        "tpe": partial(search_rivals.tpe, budget=BUDGET),
        **{
            name: partial(search_rivals.kernel_tuner, name, budget=BUDGET)
            for name in search_rivals.KERNEL_TUNER
        },
    }


def quality(folder: Path, seeds: range, only: list[str], keep: Path | None) -> dict[str, Any]:
    """Print and return each method's mean of the best time over the best found so far."""
    spaces = [search_rivals.read_space(path) for path in sorted(folder.glob("*.csv*"))]
    curves = {}
    for name, method in methods(spaces).items():
        if only and name not in only:
            continue
        kept = keep and keep / f"{name}.{seeds.start}-{seeds.stop}.json"
        runs = json.loads(kept.read_text()) if kept and kept.exists() else {}
        means = []
        for space in spaces:
            if (label := f"{space.kernel}.{space.device}") not in runs:
                runs[label] = method(space, seeds)
                if kept:
                    write_atomically(kept, json.dumps(runs))
            found = np.minimum.accumulate(space.times_ms[[one[:BUDGET] for one in runs[label]]], 1)
            means.append((space.times_ms.min() / found).mean(axis=0))
        curves[name] = np.mean(means, axis=0)
    header = ["timings", *map(str, SHOWN)]
    rows = [[name, *(f"{curve[n - 1]:.3f}" for n in SHOWN)] for name, curve in curves.items()]
    print(aligned(header, rows, right=header[1:]))
    return curves


def plot(curves: dict[str, Any], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes, counts = figure.subplots(), np.arange(1, BUDGET + 1)
    rivals = sorted(search_rivals.KERNEL_TUNER, key=lambda name: -curves[name][-1])
    for name, label, colour, style, width in [
        ("warm", "Search, from the other GPUs", "#d55e00", "-", 2.2),
        ("order", "The other GPUs' order", "#d55e00", ":", 1.4),
        ("cold", "Search, from nothing", "#0072b2", "-", 2.2),
        (rivals[0], f"Kernel Tuner: {rivals[0]}", "#009e73", "-", 1.4),
        (rivals[1], f"Kernel Tuner: its other {len(rivals) - 1}", "#b5dccf", "-", 0.8),
        *((name, None, "#b5dccf", "-", 0.8) for name in rivals[2:]),
        ("tpe", "Optuna's TPE", "#cc79a7", "-", 1.4),
        ("random", "Random", "#555555", "--", 1.2),
    ]:
        axes.plot(counts, curves[name], style, color=colour, label=label, lw=width, zorder=width)
    axes.set(xlim=(1, BUDGET), ylim=(0.5, 1.005), xlabel="Configurations timed")
    axes.set(ylabel="Best time / best time found")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False, fontsize="small", ncols=2)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def cost() -> None:
    """Print the processor time of an ask with 20,000 candidates and 100 results."""
    from sklearn.gaussian_process import GaussianProcessRegressor  # type: ignore[import-untyped]

    points = np.array(list(product(*[(16, 32, 48, 64, 128)] * 4, *[(0, 1)] * 5)))
    candidates = [dict(zip("abcdefghi", row, strict=True)) for row in points.tolist()]
    random = np.random.default_rng(0)
    times = 1 + (np.log1p(points) - np.log1p(points[12345])) ** 2 @ random.random(9)
    for priors in (0, 5):
        prior = [times * random.lognormal(0, 0.2, len(times)) for _ in range(priors)]
        start = time.process_time()
        search, spent = Search(candidates, prior), []
        built = time.process_time() - start
        for _ in range(120):
            start = time.process_time()
            candidate = search.ask() or {}
            spent.append(1000 * (time.process_time() - start))
            search.tell(candidate, times[candidates.index(candidate)])
        print(
            f"{priors} priors: built in {built:.2f} s; asks 101 to 120: "
            f"median {np.median(spent[100:]):.1f} ms, longest {max(spent[100:]):.1f} ms"
        )
    timed, least = random.choice(len(points), 100, replace=False), math.inf
    for _ in range(3):
        start = time.process_time()
        process = GaussianProcessRegressor(optimizer=None).fit(points[timed] / 64, times[timed])
        process.predict(points / 64, return_std=True)
        least = min(least, time.process_time() - start)
    print(f"scikit-learn's process, with fixed weights, on all candidates: {1000 * least:.0f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("cost")
    options = commands.add_parser("quality")
    options.add_argument("folder", type=Path)
    options.add_argument("--seeds", type=int, default=10)
    options.add_argument("--first-seed", type=int, default=0)
    options.add_argument("--only", nargs="+", default=[], metavar="METHOD")
    options.add_argument("--keep", type=Path, help="a folder of finished runs, to save and reuse")
    options.add_argument("--plot", type=Path)
    given = parser.parse_args()
    if given.command == "cost":
        cost()
    else:
        seeds = range(given.first_seed, given.first_seed + given.seeds)
        results = quality(given.folder, seeds, given.only, given.keep)
        if given.plot:
            plot(results, given.plot)
