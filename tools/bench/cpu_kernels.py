"""Time ResNet-50's convolutions: the dispatcher against the best kernels, and against torch.

    python tools/bench/cpu_kernels.py [--batch 16] [--rounds 5]

All take and return NCHW numpy arrays. They take turns within each round, and the best round counts.
"""

import argparse
import math
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch

from heurcache import ConvProblem
from heurcache.dispatch import Dispatcher
from heurcache.dispatch.kernels import builtin_kernels
from heurcache.tuning.measure import settle
from heurcache.tuning.trial import Array, Trial
from tools.resnet50_layers import layers

Run = Callable[[], object]


def conv2d(problem: ConvProblem, x: Array, w: Array) -> Array:
    tensors = torch.from_numpy(x), torch.from_numpy(w)
    return torch.nn.functional.conv2d(*tensors, None, problem.stride, problem.padding).numpy()


def best_ms(runs: Mapping[str, Run], rounds: int) -> dict[str, float]:
    best = dict.fromkeys(runs, math.inf)
    for _ in range(rounds):
        for name, run in runs.items():
            settle()
            start = time.perf_counter()
            run()
            best[name] = min(best[name], 1e3 * (time.perf_counter() - start))
    return best


def in_turn(runs: Sequence[Run]) -> None:
    for run in runs:
        run()


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--shrink", type=int, default=1, help="divide the channels by this")
    options = parser.parse_args(arguments)
    problems = [layer.problem for layer in layers(options.batch, shrink=options.shrink)]
    kernels, plain = builtin_kernels(), builtin_kernels(torch=False)
    dispatchers = {"dispatcher": Dispatcher(), "without torch": Dispatcher(kernels=plain)}

    total: dict[str, float] = dict.fromkeys([*dispatchers, "conv2d", "best", "best without"], 0.0)
    calls: dict[ConvProblem, dict[str, Run]] = {}
    print(f"{'layer':34} count  dispatcher  conv2d    best (ms)")
    for problem, count in Counter(problems).items():
        trial = Trial(problem)
        x, w = trial.x.copy(), trial.w.copy()
        calls[problem] = {"conv2d": partial(conv2d, problem, x, w)} | {
            name: partial(one.conv, x, w, stride=problem.stride, padding=problem.padding)
            for name, one in dispatchers.items()
        }
        own: dict[str, Run] = {
            kernel.name: partial(kernel.run, problem, x, w)
            for kernel in kernels
            if kernel.applies is None or kernel.applies(problem)
        }
        for name, run in (calls[problem] | own).items():
            if fault := trial.fault(run()):
                raise SystemExit(f"{name} on {problem}: {fault}")
        ms = best_ms(calls[problem] | own, options.rounds)
        winner = min(own, key=ms.__getitem__)
        ms["best"] = ms[winner]
        ms["best without"] = min(ms[kernel.name] for kernel in plain if kernel.name in own)
        for name in total:
            total[name] += count * ms[name]
        label = "-".join(problem.key.split("-")[:7]) + f" /{problem.stride[0]}"
        print(
            f"{label:34} {count:5} {ms['dispatcher']:11.1f} {ms['conv2d']:7.1f} "
            f"{ms['best']:7.1f} {winner}",
            flush=True,
        )

    sequences: dict[str, Run] = {
        name: partial(in_turn, [calls[problem][name] for problem in problems])
        for name in ("dispatcher", "conv2d")
    }
    whole = best_ms(sequences, options.rounds)
    for label, ours, theirs in (
        ("dispatcher / best kernels", total["dispatcher"], total["best"]),
        ("dispatcher / conv2d", total["dispatcher"], total["conv2d"]),
        ("without torch's kernels: / best kernels", total["without torch"], total["best without"]),
        ("without torch's kernels: / conv2d", total["without torch"], total["conv2d"]),
        ("53 layers in a row: dispatcher / conv2d", whole["dispatcher"], whole["conv2d"]),
    ):
        print(f"{label:42} {ours / theirs:.3f}  ({ours:.0f} ms / {theirs:.0f} ms)")


if __name__ == "__main__":
    main()
