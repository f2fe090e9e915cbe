"""Time ResNet-50's convolutions: the dispatcher against the best kernels, and against torch.

    python tools/bench/cpu_kernels.py [--batch 16] [--rounds 5]

All of them take and return NCHW numpy arrays. They take turns within each round, and each one's
fastest round counts. The dispatcher is timed both with and without the kernels that call torch.
"""

import argparse
import math
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch

from heurcache import ConvProblem
from heurcache.dispatch import Dispatcher, Kernel
from heurcache.dispatch.kernels import builtin_kernels
from heurcache.tuning.measure import settle
from heurcache.tuning.trial import Array, Trial
from tools.resnet50_layers import layers

Run = Callable[[], object]


def conv2d(problem: ConvProblem, x: Array, w: Array) -> Array:
    tensors = torch.from_numpy(x), torch.from_numpy(w)
    return torch.nn.functional.conv2d(*tensors, None, problem.stride, problem.padding).numpy()


def fastest_times_ms(runs: Mapping[str, Run], rounds: int) -> dict[str, float]:
    """Time the runs in turn for some rounds, and return each one's shortest time."""
    best = dict.fromkeys(runs, math.inf)
    for _ in range(rounds):
        for name, run in runs.items():
            settle()
            start = time.perf_counter()
            run()
            best[name] = min(best[name], 1e3 * (time.perf_counter() - start))
    return best


def run_all(runs: Sequence[Run]) -> None:
    for run in runs:
        run()


def calls_for(
    problem: ConvProblem, x: Array, w: Array, dispatchers: Mapping[str, Dispatcher]
) -> dict[str, Run]:
    """Return torch's call and each dispatcher's call on the problem."""
    calls: dict[str, Run] = {"conv2d": partial(conv2d, problem, x, w)}
    for name, dispatcher in dispatchers.items():
        calls[name] = partial(dispatcher.conv, x, w, stride=problem.stride, padding=problem.padding)
    return calls


def kernel_runs_for(
    problem: ConvProblem, x: Array, w: Array, kernels: Sequence[Kernel]
) -> dict[str, Run]:
    """Return a direct call of each kernel that can run the problem."""
    return {
        kernel.name: partial(kernel.run, problem, x, w)
        for kernel in kernels
        if kernel.applies is None or kernel.applies(problem)
    }


def print_ratio(label: str, our_ms: float, their_ms: float) -> None:
    print(f"{label:42} {our_ms / their_ms:.3f}  ({our_ms:.0f} ms / {their_ms:.0f} ms)")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--shrink", type=int, default=1, help="divide the channels by this")
    options = parser.parse_args(arguments)
    problems = [layer.problem for layer in layers(options.batch, shrink=options.shrink)]
    kernels, numpy_kernels = builtin_kernels(), builtin_kernels(torch=False)
    dispatchers = {
        "dispatcher": Dispatcher(),
        "numpy dispatcher": Dispatcher(kernels=numpy_kernels),
    }

    total_ms = dict.fromkeys([*dispatchers, "conv2d", "best", "numpy best"], 0.0)
    calls: dict[ConvProblem, dict[str, Run]] = {}
    print(f"{'layer':34} count  dispatcher  conv2d    best (ms)")
    for problem, count in Counter(problems).items():
        trial = Trial(problem)
        x, w = trial.x.copy(), trial.w.copy()
        calls[problem] = calls_for(problem, x, w, dispatchers)
        kernel_runs = kernel_runs_for(problem, x, w, kernels)
        runs = calls[problem] | kernel_runs
        for name, run in runs.items():
            if fault := trial.fault(run()):
                raise SystemExit(f"{name} on {problem}: {fault}")
        times_ms = fastest_times_ms(runs, options.rounds)
        winner = min(kernel_runs, key=times_ms.__getitem__)
        times_ms["best"] = times_ms[winner]
        times_ms["numpy best"] = min(
            times_ms.get(kernel.name, math.inf) for kernel in numpy_kernels
        )
        for name in total_ms:
            total_ms[name] += count * times_ms[name]
        sizes = "-".join(problem.key.split("-")[:7])  # The input's, the filter's and the output's.
        label = f"{sizes} /{problem.stride[0]}"
        print(
            f"{label:34} {count:5} {times_ms['dispatcher']:11.1f} {times_ms['conv2d']:7.1f} "
            f"{times_ms['best']:7.1f} {winner}",
            flush=True,
        )

    networks: dict[str, Run] = {
        name: partial(run_all, [calls[problem][name] for problem in problems])
        for name in ("dispatcher", "conv2d")
    }
    network_ms = fastest_times_ms(networks, options.rounds)
    for label, ours, theirs in (
        ("dispatcher / best kernels", "dispatcher", "best"),
        ("dispatcher / conv2d", "dispatcher", "conv2d"),
        ("without torch's kernels: / best kernels", "numpy dispatcher", "numpy best"),
        ("without torch's kernels: / conv2d", "numpy dispatcher", "conv2d"),
    ):
        print_ratio(label, total_ms[ours], total_ms[theirs])
    label = "53 layers in a row: dispatcher / conv2d"
    print_ratio(label, network_ms["dispatcher"], network_ms["conv2d"])


if __name__ == "__main__":
    main()
