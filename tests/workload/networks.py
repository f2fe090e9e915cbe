"""Small networks with every kind of convolution, and their expected problems, listed separately."""

from collections import Counter

import torch
from torch import nn
from torch.nn import functional

from heurcache import ConvProblem


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.down = nn.Conv2d(8, 16, 3, 2, 1)
        self.norm = nn.BatchNorm2d(16, momentum=None)
        self.middle = nn.Conv2d(16, 16, 3, padding=2, dilation=2)
        self.up = nn.ConvTranspose2d(16, 8, 3, 2, 1, output_padding=1, groups=2)
        self.head = nn.Parameter(torch.ones(2, 16, 1, 1))

    def forward(self, x):
        skip = self.stem(x)
        y = self.middle(self.middle(self.norm(self.down(skip))))
        return functional.conv2d(torch.cat([self.up(y), skip], 1), self.head)


def unet_counts(batch=2, size=12, training=False, **form):
    """Return the calls that `UNet` should make."""
    half = size // 2
    # For each layer: its arguments to ConvProblem, its calls, and the directions that training
    # runs. Inference runs only the first of them.
    layers = [
        (((batch, 3, size, size), (8, 3, 3, 3), 1, 1), 1, "FW"),  # Its input needs no gradient.
        (((batch, 8, size, size), (16, 8, 3, 3), 2, 1), 1, "FBW"),
        (((batch, 16, half, half), (16, 16, 3, 3), 1, 2, 2), 2, "FBW"),
        (((batch, 8, size, size), (16, 4, 3, 3), 2, 1, 1, 2), 1, "BFW"),
        (((batch, 16, size, size), (2, 16, 1, 1)), 1, "FBW"),
    ]
    names = {"F": "forward", "B": "backward_data", "W": "backward_weights"}
    counts = Counter()
    for shape, calls, letters in layers:
        for letter in letters if training else letters[0]:
            counts[ConvProblem(*shape, direction=names[letter], **form)] += calls
    return dict(counts)


def profile(run, path, **options):
    with torch.profiler.profile(**{"record_shapes": True} | options) as profiler:
        run()
    profiler.export_chrome_trace(str(path))
    return path
