"""Print the workload that the shipped `cpu` model is timed on, with one find-db key on each line.

    python tools/cpu_workload.py [LOG...] > workload.txt

It mixes generated layers with those of the logs, at batch sizes that a small machine can afford.
The order is shuffled with a seed, so the first lines alone are also a fair sample. No layer of
ResNet-50 is in it, at any image size or batch size, since that network is used to test the model.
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

# Work is counted in multiply-adds, and includes the cost of moving the data.
MAX_WORK = 2.5e9
MAX_TENSOR_ELEMENTS = 2**24
# Most generated layers have less work than this. A wrong pick costs little on them, so we drop a
# share of them.
SMALL_WORK = 2e7
SHARE_OF_SMALL_LAYERS_DROPPED = 0.6

# Common values are listed more than once, so that they are drawn more often.
BATCHES = (1, 1, 2, 3, 4, 8, 8, 12, 16, 16, 20, 32, 64)
CHANNELS = (8, 16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 256, 320, 384, 512, 640, 768, 1024, 1536)
SIDES = (4, 6, 7, 7, 8, 10, 12, 13, 14, 14, 16, 17, 20, 24, 28, 28, 32, 35, 40, 56, 56, 64, 75, 112)
# The percentage of the layers that are of each kind. A stem is a network's first layer.
KINDS = {"1x1": 26, "3x3": 36, "stem": 6, "depthwise": 9, "grouped": 6, "unusual": 11, "3d": 6}


def random_layer(rng: random.Random) -> ConvProblem:
    """Draw one layer. Raises `InvalidProblem` if its sizes happen to be impossible."""
    (kind,) = rng.choices(list(KINDS), list(KINDS.values()))
    in_channels = rng.choice(CHANNELS) if rng.random() < 0.85 else rng.randint(1, 100)
    out_channels = max(1, round(in_channels * rng.choice((0.25, 0.5, 0.75, 1, 1, 1, 1.5, 2, 4))))
    height = rng.choice(SIDES)
    image = [height, height if rng.random() < 0.85 else rng.choice(SIDES)]
    window, dilation, groups = [3, 3], 1, 1
    stride = rng.choice((1, 1, 1, 2))
    if kind == "1x1":
        window = [1, 1]
    elif kind == "stem":
        in_channels = rng.choice((1, 3, 3, 3, 4))
        out_channels = rng.choice([count for count in CHANNELS if count <= 128])
        image = [rng.choice((28, 32, 64, 96, 128, 160, 224, 256, 299, 512))] * 2
        window = [rng.choice((3, 3, 5, 7, 7, 11))] * 2
        stride = rng.choice((1, 2, 2, 4))
    elif kind == "depthwise":
        groups = in_channels
        out_channels = in_channels * rng.choice((1, 1, 1, 1, 2))
        window = [rng.choice((3, 3, 3, 5, 7))] * 2
    elif kind == "grouped":
        groups = rng.choice((2, 4, 8, 32))
        in_channels = groups * max(2, in_channels // groups)
        out_channels = groups * max(2, out_channels // groups)
        window = [rng.choice((1, 3, 3))] * 2
    elif kind == "unusual":
        window = list(rng.choice(((5, 5), (1, 7), (7, 1), (1, 3), (2, 2), (4, 4), (3, 3), (9, 9))))
        stride, dilation = rng.choice(((1, 1), (1, 1), (2, 1), (3, 1), (1, 2), (1, 4)))
    elif kind == "3d":
        image.insert(0, rng.choice((3, 4, 8, 16)))
        window = list(rng.choice(((3, 3, 3), (3, 3, 3), (1, 1, 1), (1, 3, 3), (3, 1, 1))))
        if rng.random() < 0.15:
            groups = out_channels = in_channels
    padding = [dilation * (side - 1) // 2 for side in window] if rng.random() < 0.85 else 0
    return ConvProblem(
        (rng.choice(BATCHES), in_channels, *image),
        (out_channels, in_channels // groups, *window),
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        dtype="fp16" if rng.random() < 0.04 else "fp32",
    )


def with_batch(problem: ConvProblem, batch: int) -> ConvProblem:
    """Return the same layer as a forward convolution in fp32, with this batch size."""
    return ConvProblem(
        (batch, *problem.input_shape[1:]),
        problem.weight_shape,
        stride=problem.stride,
        padding=problem.padding,
        dilation=problem.dilation,
        groups=problem.groups,
    )


def is_affordable(problem: ConvProblem) -> bool:
    shapes = problem.input_shape, problem.weight_shape, problem.output_shape
    return work_of(problem) <= MAX_WORK and sum(map(math.prod, shapes)) <= MAX_TENSOR_ELEMENTS


def workload(logged: Iterable[ConvProblem], count: int, seed: int = 0) -> list[ConvProblem]:
    """Return each logged layer that is affordable at some batch size, and `count` random ones."""
    rng = random.Random(seed)
    resnet_groups = {CONV.group(layer.problem) for layer in layers(1)}
    chosen: dict[ConvProblem, None] = {}  # This is a set that keeps its order.
    runnable_problems, _ = runnable(logged)
    for layer in dict.fromkeys(with_batch(problem, 1) for problem in runnable_problems):
        affordable = list(filter(is_affordable, (with_batch(layer, batch) for batch in BATCHES)))
        if affordable and CONV.group(layer) not in resnet_groups:
            chosen[rng.choice(affordable)] = None
    total = len(chosen) + count
    while len(chosen) < total:
        try:
            problem = random_layer(rng)
        except InvalidProblem:
            continue
        if work_of(problem) < SMALL_WORK and rng.random() < SHARE_OF_SMALL_LAYERS_DROPPED:
            continue
        if is_affordable(problem) and CONV.group(problem) not in resnet_groups:
            chosen[problem] = None
    return rng.sample(list(chosen), len(chosen))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("logs", nargs="*", metavar="LOG", help="MIOpen logs or driver lines")
    parser.add_argument("--count", type=int, default=2400, help="how many layers to generate")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    logged = [problem for path in sorted(options.logs) for problem in read_problems(path)]
    for problem in workload(logged, options.count, options.seed):
        print(problem.key)


if __name__ == "__main__":
    main()
