"""The convolutions of ResNet-50, under torchvision's names.

This is version 1.5 of the network, in which the 3x3 layer of a block has the stride.
"""

from typing import NamedTuple

from heurcache.families.conv.problem import ConvProblem

STEM_CHANNELS = 64
# For each stage, the number of channels inside a block, and the number of blocks.
STAGES = ((64, 3), (128, 4), (256, 6), (512, 3))
# A block's output has this many times as many channels as its inner layers.
EXPANSION = 4


class Layer(NamedTuple):
    name: str
    problem: ConvProblem


def layers(batch: int, size: int = 224, *, shrink: int = 1) -> list[Layer]:
    """Return the 53 convolutions in the order that they run, their channels divided by `shrink`."""
    network: list[Layer] = []

    def add(
        name: str, in_channels: int, side: int, out_channels: int, window: int, stride: int = 1
    ) -> int:
        """Add a layer on a square image, and return the side of its output."""
        problem = ConvProblem(
            (batch, in_channels, side, side),
            (out_channels, in_channels, window, window),
            stride=stride,
            padding=window // 2,
        )
        network.append(Layer(name, problem))
        return problem.output_shape[-1]

    channels = STEM_CHANNELS // shrink
    side = add("conv1", 3, size, channels, window=7, stride=2)
    side = (side + 1) // 2  # A max pool halves the image.
    for stage, (full_width, blocks) in enumerate(STAGES, 1):
        width = full_width // shrink
        out_channels = EXPANSION * width
        for block in range(blocks):
            prefix = f"layer{stage}.{block}"
            stride = 2 if block == 0 and stage > 1 else 1
            add(f"{prefix}.conv1", channels, side, width, window=1)
            out_side = add(f"{prefix}.conv2", width, side, width, window=3, stride=stride)
            add(f"{prefix}.conv3", width, out_side, out_channels, window=1)
            if block == 0:
                add(f"{prefix}.downsample.0", channels, side, out_channels, window=1, stride=stride)
            channels, side = out_channels, out_side
    return network
