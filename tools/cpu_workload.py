"""Print the workload that the shipped `cpu` model is timed on, one find-db key a line.

    python tools/cpu_workload.py [LOG...] > workload.txt

It mixes generated layers with those of the logs, at batch sizes that a small machine can afford,
in a seeded order, so any first part of it is a fair sample. No layer of ResNet-50 is in it, at any
image or batch size.
"""

import argparse
import math
import random
from collections.abc import Iterable, Sequence

from heurcache import ConvProblem, InvalidProblem, read_problems
from heurcache.dispatch.kernels.pieces import work_of
from heurcache.families.conv import CONV
from heurcache.tuning.tuner import runnable
from tools.resnet50_layers import layers

MOST_WORK = 2.5e9  # Multiply-adds, with the cost of moving the data.
SMALL_WORK = 2e7  # Most draws are below this, where a wrong pick costs little; many are dropped.
MOST_FLOATS = 2**24
BATCHES = (1, 1, 2, 3, 4, 8, 8, 12, 16, 16, 20, 32, 64)
WIDTHS = (8, 16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 256, 320, 384, 512, 640, 768, 1024, 1536)
SIDES = (4, 6, 7, 7, 8, 10, 12, 13, 14, 14, 16, 17, 20, 24, 28, 28, 32, 35, 40, 56, 56, 64, 75, 112)
FAMILIES = {"1x1": 26, "3x3": 36, "stem": 6, "depthwise": 9, "grouped": 6, "odd": 11, "3d": 6}


def generate(rng: random.Random) -> ConvProblem:
    """Draw one layer. Raises `InvalidProblem` where the draw is impossible."""
    (family,) = rng.choices(list(FAMILIES), list(FAMILIES.values()))
    channels = rng.choice(WIDTHS) if rng.random() < 0.85 else rng.randint(1, 100)
    filters = max(1, round(channels * rng.choice((0.25, 0.5, 0.75, 1, 1, 1, 1.5, 2, 4))))
    side = rng.choice(SIDES)
    size = [side, side if rng.random() < 0.85 else rng.choice(SIDES)]
    taps, stride, dilation, groups = [3, 3], rng.choice((1, 1, 1, 2)), 1, 1
    if family == "1x1":
        taps = [1, 1]
    elif family == "stem":
        channels, filters = rng.choice((1, 3, 3, 3, 4)), rng.choice(WIDTHS[:9])
        size = [rng.choice((28, 32, 64, 96, 128, 160, 224, 256, 299, 512))] * 2
        taps, stride = [rng.choice((3, 3, 5, 7, 7, 11))] * 2, rng.choice((1, 2, 2, 4))
    elif family == "depthwise":
        groups, filters = channels, channels * rng.choice((1, 1, 1, 1, 2))
        taps = [rng.choice((3, 3, 3, 5, 7))] * 2
    elif family == "grouped":
        groups = rng.choice((2, 4, 8, 32))
        channels, filters = (groups * max(2, count // groups) for count in (channels, filters))
        taps = [rng.choice((1, 3, 3))] * 2
    elif family == "odd":
        taps = list(rng.choice(((5, 5), (1, 7), (7, 1), (1, 3), (2, 2), (4, 4), (3, 3), (9, 9))))
        stride, dilation = rng.choice(((1, 1), (1, 1), (2, 1), (3, 1), (1, 2), (1, 4)))
    elif family == "3d":
        size.insert(0, rng.choice((3, 4, 8, 16)))
        taps = list(rng.choice(((3, 3, 3), (3, 3, 3), (1, 1, 1), (1, 3, 3), (3, 1, 1))))
        if rng.random() < 0.15:
            groups = filters = channels
    padding = [dilation * (tap - 1) // 2 for tap in taps] if rng.random() < 0.85 else 0
    return ConvProblem(
        (rng.choice(BATCHES), channels, *size),
        (filters, channels // groups, *taps),
        *(stride, padding, dilation, groups),
        dtype="fp16" if rng.random() < 0.04 else "fp32",
    )


def resized(problem: ConvProblem, batch: int) -> ConvProblem:
    return ConvProblem(
        (batch, *problem.input_shape[1:]),
        problem.weight_shape,
        *(problem.stride, problem.padding, problem.dilation, problem.groups),
    )


def affordable(problem: ConvProblem) -> bool:
    shapes = problem.input_shape, problem.weight_shape, problem.output_shape
    return work_of(problem) <= MOST_WORK and sum(map(math.prod, shapes)) <= MOST_FLOATS


def workload(logged: Iterable[ConvProblem], count: int, seed: int = 0) -> list[ConvProblem]:
    """Return each logged layer that is affordable at some batch size, and `count` drawn ones."""
    rng = random.Random(seed)
    left_out = {CONV.group(one.problem) for one in layers(1)}
    chosen: dict[ConvProblem, None] = {}
    for problem in dict.fromkeys(resized(one, 1) for one in runnable(logged)[0]):
        sizes = [one for batch in BATCHES if affordable(one := resized(problem, batch))]
        if sizes and CONV.group(problem) not in left_out:
            chosen[rng.choice(sizes)] = None
    wanted = len(chosen) + count
    while len(chosen) < wanted:
        try:
            problem = generate(rng)
        except InvalidProblem:
            continue
        if work_of(problem) < SMALL_WORK and rng.random() < 0.6:
            continue
        if affordable(problem) and CONV.group(problem) not in left_out:
            chosen[problem] = None
    return rng.sample(list(chosen), len(chosen))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("logs", nargs="*", metavar="LOG", help="MIOpen logs or driver lines")
    parser.add_argument("--count", type=int, default=2400, help="layers to generate")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    logged = [problem for path in sorted(options.logs) for problem in read_problems(path)]
    for problem in workload(logged, options.count, options.seed):
        print(problem.key)


if __name__ == "__main__":
    main()
