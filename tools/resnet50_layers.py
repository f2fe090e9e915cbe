"""ResNet-50's convolutions (version 1.5, which strides in the 3x3), under torchvision's names."""

from typing import NamedTuple

from heurcache.families.conv.problem import ConvProblem

# Each stage's inner width and number of blocks. A block's output is four times as wide.
STAGES = ((64, 3), (128, 4), (256, 6), (512, 3))


class Layer(NamedTuple):
    name: str
    problem: ConvProblem


def layers(batch: int, size: int = 224, *, shrink: int = 1) -> list[Layer]:
    """Return the 53 convolutions in the order that they run, their channels divided by `shrink`."""
    found: list[Layer] = []

    def add(name: str, c: int, side: int, k: int, taps: int, stride: int = 1) -> int:
        problem = ConvProblem((batch, c, side, side), (k, c, taps, taps), stride, taps // 2)
        found.append(Layer(name, problem))
        return problem.output_shape[-1]

    channels = STAGES[0][0] // shrink
    side = (add("conv1", 3, size, channels, 7, 2) + 1) // 2  # A max pool follows.
    for stage, (width, blocks) in enumerate(STAGES, 1):
        width //= shrink
        for block in range(blocks):
            prefix = f"layer{stage}.{block}"
            stride = 2 if block == 0 and stage > 1 else 1
            add(f"{prefix}.conv1", channels, side, width, 1)
            smaller = add(f"{prefix}.conv2", width, side, width, 3, stride)
            add(f"{prefix}.conv3", width, smaller, 4 * width, 1)
            if block == 0:
                add(f"{prefix}.downsample.0", channels, side, 4 * width, 1, stride)
            channels, side = 4 * width, smaller
    return found
