"""Seeded random layers, to try on MIOpen beside the real workloads."""

import random

from heurcache import ConvProblem, InvalidProblem
from heurcache.families.conv.form import DIRECTIONS

# Common sizes are listed more than once, so that they are drawn more often. The odd sizes, and the
# size 1, are there to reach MIOpen's special cases.
_BATCHES = (1, 1, 2, 3, 4, 8, 16, 32, 64, 128, 256)
_CHANNELS = (1, 3, 4, 8, 16, 24, 32, 64, 64, 96, 128, 128, 255, 256, 256, 320, 512, 1024)
_SIDES = (1, 4, 7, 14, 14, 17, 28, 28, 32, 56, 64, 112, 224)
_FILTERS = ((1, 1),) * 4 + ((3, 3),) * 6 + ((5, 5), (7, 7), (7, 1), (1, 7), (1, 3), (2, 2), (4, 4))


def random_layers(count: int, seed: int) -> list[ConvProblem]:
    """Return distinct problems of every direction, type and layout that PyTorch can send."""
    rng = random.Random(seed)
    problems: dict[ConvProblem, None] = {}
    while len(problems) < count:
        try:
            problems[_random_layer(rng)] = None
        except InvalidProblem:  # The filter is larger than the image.
            continue
    return list(problems)


def _random_layer(rng: random.Random) -> ConvProblem:
    in_channels, out_channels = rng.choices(_CHANNELS, k=2)
    groups = rng.choice((1, 1, 1, 1, 1, 1, 2, 32, in_channels))
    if groups == in_channels > 1:
        out_channels = in_channels  # A depthwise layer.
    elif groups > 1:
        in_channels, out_channels = (groups * rng.choice((2, 3, 4, 8, 32)) for _ in range(2))
    height = rng.choice(_SIDES)
    image: tuple[int, ...] = (height, rng.choice((height, height, rng.choice(_SIDES))))
    window: tuple[int, ...] = rng.choice(_FILTERS)
    batch = rng.choice(_BATCHES)
    if rng.random() < 0.15:
        image, window = (rng.choice((1, 3, 8, 16)), *image), (rng.choice((1, 3)), *window)
        batch = min(batch, 4)
    is_padded = rng.random() < 0.8
    return ConvProblem(
        (batch, in_channels, *image),
        (out_channels, in_channels // groups, *window),
        stride=rng.choice((1, 1, 1, 2)),
        padding=[side // 2 if is_padded else 0 for side in window],
        dilation=2 if groups == 1 and rng.random() < 0.1 else 1,
        groups=groups,
        dtype=rng.choice(("fp32", "fp16", "bf16")),
        layout=rng.choice(("NCHW", "NCHW", "NHWC")),
        direction=rng.choice(DIRECTIONS),
    )
