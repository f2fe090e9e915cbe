"""Measure guided search: its results beside other tuners', or the cost of one call.

    python tools/bench/search.py quality DIR --plot docs/guides/search.svg
    python tools/bench/search.py cost

`quality` replays fully timed spaces, which DIR holds as KERNEL.GPU.csv.xz. The rivals need
`pip install optuna kernel_tuner`.
"""

import argparse
import json
import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from heurcache._runtime.files import write_atomically
from heurcache._runtime.text import aligned
from heurcache.search import Search
from heurcache.search.scores import Reals
from tools.bench import search_rivals
from tools.bench.search_rivals import KERNEL_TUNER_STRATEGIES, Run, Space

BUDGET = 100
PRINTED_BUDGETS = (10, 30, 50, 100)
# Random runs are cheap and vary the most, so there are more of them.
RANDOM_RUNS_PER_SEED = 20

# A method is given a space and some seeds, and returns its runs.
Method = Callable[[Space, Sequence[int]], list[Run]]
# A distortion turns another GPU's times into the prior that a search is given.
Distortion = Callable[[Reals, np.random.Generator], Reals]


class Line(NamedTuple):
    """How one method is drawn. A line with no label is left out of the legend."""

    method: str
    label: str | None
    colour: str
    style: str
    width: float


def replay(space: Space, priors: list[Reals], seed: int) -> Run:
    search = Search(space.candidates, priors, seed)
    index_by_id = {id(candidate): index for index, candidate in enumerate(space.candidates)}
    run: Run = []
    while len(run) < BUDGET and (candidate := search.ask()) is not None:
        index = index_by_id[id(candidate)]
        search.tell(candidate, space.times_ms[index])
        run.append(index)
    return run


def times_on_other_gpus(spaces: list[Space], space: Space) -> list[Reals]:
    return [
        other.times_ms for other in spaces if other.kernel == space.kernel and other is not space
    ]


def without_priors(space: Space, seeds: Sequence[int]) -> list[Run]:
    return [replay(space, [], seed) for seed in seeds]


def with_priors(
    spaces: list[Space], distort: Distortion, space: Space, seeds: Sequence[int]
) -> list[Run]:
    runs = []
    for seed in seeds:
        random = np.random.default_rng([seed, 1])
        priors = [distort(times, random) for times in times_on_other_gpus(spaces, space)]
        runs.append(replay(space, priors, seed))
    return runs


def reversed_times(times: Reals, _: np.random.Generator) -> Reals:
    """Give the fastest candidate the slowest time, and so on."""
    order = np.argsort(times)
    result = np.empty(len(times))
    result[order] = times[order[::-1]]
    return result


def in_order_of_other_gpus(spaces: list[Space], space: Space, _: Sequence[int]) -> list[Run]:
    speeds = [times.min() / times for times in times_on_other_gpus(spaces, space)]
    return [np.argsort(-np.mean(speeds, axis=0))[:BUDGET].tolist()]


def at_random(space: Space, seeds: Sequence[int]) -> list[Run]:
    random = np.random.default_rng(seeds[0])
    return [
        random.choice(len(space.candidates), BUDGET, replace=False).tolist()
        for _ in range(RANDOM_RUNS_PER_SEED * len(seeds))
    ]


def methods_for(spaces: list[Space]) -> dict[str, Method]:
    methods: dict[str, Method] = {
        "cold": without_priors,
        "warm": partial(with_priors, spaces, lambda times, _: times),
        "shuffled": partial(with_priors, spaces, lambda times, random: random.permutation(times)),
        "reversed": partial(with_priors, spaces, reversed_times),
        "order": partial(in_order_of_other_gpus, spaces),
        "random": at_random,
        "tpe": partial(search_rivals.tpe, budget=BUDGET),
    }
    for strategy in KERNEL_TUNER_STRATEGIES:
        methods[strategy] = partial(search_rivals.kernel_tuner, strategy, budget=BUDGET)
    return methods


def curve_of(method: Method, spaces: list[Space], seeds: range, saved: Path | None) -> Reals:
    """Return the best time over the best found, after each timing, as a mean over the spaces.

    Runs are read from the file `saved` if it has them, and are added to it if not.
    """
    runs_by_space = json.loads(saved.read_text()) if saved and saved.exists() else {}
    curves = []
    for space in spaces:
        label = f"{space.kernel}.{space.device}"
        if label not in runs_by_space:
            runs_by_space[label] = method(space, seeds)
            if saved:
                write_atomically(saved, json.dumps(runs_by_space))
        times_ms = space.times_ms[[run[:BUDGET] for run in runs_by_space[label]]]
        best_so_far_ms = np.minimum.accumulate(times_ms, axis=1)
        curves.append((space.times_ms.min() / best_so_far_ms).mean(axis=0))
    curve: Reals = np.mean(curves, axis=0)
    return curve


def quality(folder: Path, seeds: range, only: list[str], keep: Path | None) -> dict[str, Reals]:
    """Print a few points of each method's curve, and return the curves."""
    spaces = [search_rivals.read_space(path) for path in sorted(folder.glob("*.csv*"))]
    curves = {}
    for name, method in methods_for(spaces).items():
        if name in only or not only:
            saved = keep / f"{name}.{seeds.start}-{seeds.stop}.json" if keep else None
            curves[name] = curve_of(method, spaces, seeds, saved)
    header = ["timings", *map(str, PRINTED_BUDGETS)]
    rows = [
        [name, *(f"{curve[budget - 1]:.3f}" for budget in PRINTED_BUDGETS)]
        for name, curve in curves.items()
    ]
    print(aligned(header, rows, right=header[1:]))
    return curves


def plot(curves: dict[str, Reals], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    best_rival, *others = sorted(KERNEL_TUNER_STRATEGIES, key=lambda name: -curves[name][-1])
    lines = [
        Line("warm", "Search, from the other GPUs", "#d55e00", "-", 2.2),
        Line("order", "The other GPUs' order", "#d55e00", ":", 1.4),
        Line("cold", "Search, from nothing", "#0072b2", "-", 2.2),
        Line(best_rival, f"Kernel Tuner: {best_rival}", "#009e73", "-", 1.4),
        Line(others[0], f"Kernel Tuner: its other {len(others)}", "#b5dccf", "-", 0.8),
        *(Line(name, None, "#b5dccf", "-", 0.8) for name in others[1:]),
        Line("tpe", "Optuna's TPE", "#cc79a7", "-", 1.4),
        Line("random", "Random", "#555555", "--", 1.2),
    ]
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    counts = np.arange(1, BUDGET + 1)
    for method, label, colour, style, width in lines:
        axes.plot(counts, curves[method], style, color=colour, label=label, lw=width, zorder=width)
    axes.set(xlim=(1, BUDGET), ylim=(0.5, 1.005), xlabel="Configurations timed")
    axes.set(ylabel="Best time / best time found")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False, fontsize="small", ncols=2)
    # These settings make the same curves give the same file.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def cost() -> None:
    """Print the processor time of an ask with 20,000 candidates and 100 results."""
    sizes, flags = [(16, 32, 48, 64, 128)] * 4, [(0, 1)] * 5
    points = np.array(list(product(*sizes, *flags)))
    candidates = [dict(zip("abcdefghi", row, strict=True)) for row in points.tolist()]
    random = np.random.default_rng(0)
    fastest_point = points[12345]
    times = 1 + (np.log1p(points) - np.log1p(fastest_point)) ** 2 @ random.random(points.shape[1])
    for prior_count in (0, 5):
        priors = [times * random.lognormal(0, 0.2, len(times)) for _ in range(prior_count)]
        _print_cost_of_search(candidates, times, priors)
    _print_cost_of_scikit_learn(points, times, random)


def _print_cost_of_search(candidates: list[Any], times: Reals, priors: list[Reals]) -> None:
    start = time.process_time()
    search = Search(candidates, priors)
    build_s = time.process_time() - start
    asks_ms = []
    for _ in range(120):
        start = time.process_time()
        candidate = search.ask()
        asks_ms.append(1000 * (time.process_time() - start))
        search.tell(candidate, times[candidates.index(candidate)])
    late_asks_ms = asks_ms[100:]
    print(
        f"{len(priors)} priors: built in {build_s:.2f} s; asks 101 to 120: "
        f"median {np.median(late_asks_ms):.1f} ms, longest {max(late_asks_ms):.1f} ms"
    )


def _print_cost_of_scikit_learn(points: Any, times: Reals, random: np.random.Generator) -> None:
    from sklearn.gaussian_process import GaussianProcessRegressor  # type: ignore[import-untyped]

    timed = random.choice(len(points), 100, replace=False)
    shortest_s = math.inf
    for _ in range(3):
        start = time.process_time()
        process = GaussianProcessRegressor(optimizer=None).fit(points[timed] / 64, times[timed])
        process.predict(points / 64, return_std=True)
        shortest_s = min(shortest_s, time.process_time() - start)
    shortest_ms = 1000 * shortest_s
    print(f"scikit-learn's process, with fixed weights, on all candidates: {shortest_ms:.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("cost")
    command = commands.add_parser("quality")
    command.add_argument("folder", type=Path)
    command.add_argument("--seeds", type=int, default=10)
    command.add_argument("--first-seed", type=int, default=0)
    command.add_argument("--only", nargs="+", default=[], metavar="METHOD")
    command.add_argument("--keep", type=Path, help="a folder of finished runs, to save and reuse")
    command.add_argument("--plot", type=Path)
    options = parser.parse_args()
    if options.command == "cost":
        cost()
        return
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    curves = quality(options.folder, seeds, options.only, options.keep)
    if options.plot:
        plot(curves, options.plot)


if __name__ == "__main__":
    main()
