"""Two versions of ResNet-50: one in torch, and one in numpy that calls a dispatcher."""

from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from heurcache.dispatch import Dispatcher
from tools.resnet50_layers import EXPANSION, STAGES, STEM_CHANNELS, layers

LAYER_NAMES = [layer.name for layer in layers(1)]
_BLOCK_NAMES = [name.removesuffix(".conv3") for name in LAYER_NAMES if name.endswith(".conv3")]
_NORM_EPSILON = 1e-5  # This is the default of `nn.BatchNorm2d`.

Array = NDArray[np.float32]

# The layers that this thread has run, ending with the current one. Kernels can read it too.
recent_layers: ContextVar[tuple[str, ...]] = ContextVar("recent_layers", default=())


class Block(nn.Module):
    """A bottleneck block. The `first` of a stage has a convolution on its shortcut."""

    def __init__(self, channels: int, width: int, stride: int, *, first: bool) -> None:
        super().__init__()
        self.conv1, self.bn1 = conv_and_norm(channels, width, 1)
        self.conv2, self.bn2 = conv_and_norm(width, width, 3, stride)
        self.conv3, self.bn3 = conv_and_norm(width, EXPANSION * width, 1)
        shortcut = conv_and_norm(channels, EXPANSION * width, 1, stride) if first else ()
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x: torch.Tensor) -> Any:
        y = self.bn1(self.conv1(x)).relu()
        y = self.bn2(self.conv2(y)).relu()
        return (self.bn3(self.conv3(y)) + self.downsample(x)).relu()


class Reference(nn.Module):
    """The network in torch alone. It shares no arithmetic with `Network`."""

    def __init__(self, shrink: int) -> None:
        super().__init__()
        channels = STEM_CHANNELS // shrink
        self.conv1, self.bn1 = conv_and_norm(3, channels, 7, 2)
        for number, (width, count) in enumerate(STAGES, 1):
            width //= shrink
            stride = 1 if number == 1 else 2
            blocks = [Block(channels, width, stride, first=True)]
            channels = EXPANSION * width
            blocks += [Block(channels, width, 1, first=False) for _ in range(count - 1)]
            self.add_module(f"layer{number}", nn.Sequential(*blocks))
        self.fc = nn.Linear(channels, 1000)

    def forward(self, x: torch.Tensor) -> Any:
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, stride=2, padding=1)
        for number in range(1, len(STAGES) + 1):
            x = self.get_submodule(f"layer{number}")(x)
        return self.fc(x.mean((2, 3)))


def conv_and_norm(
    in_channels: int, out_channels: int, window: int, stride: int = 1
) -> tuple[nn.Module, nn.Module]:
    conv = nn.Conv2d(in_channels, out_channels, window, stride, padding=window // 2, bias=False)
    return conv, nn.BatchNorm2d(out_channels)


class Network:
    """The network in numpy, with its convolutions left to a dispatcher."""

    def __init__(self, reference: Reference, dispatcher: Dispatcher) -> None:
        self._weights = {name: tensor.numpy() for name, tensor in reference.state_dict().items()}
        self._problems = dict(layers(1))
        self._dispatcher = dispatcher

    def conv(self, name: str, x: Array) -> Any:
        """Run the convolution of this name."""
        recent_layers.set((*recent_layers.get()[-len(LAYER_NAMES) :], name))
        weight, problem = self._weights[f"{name}.weight"], self._problems[name]
        return self._dispatcher.conv(x, weight, problem.stride, problem.padding)

    def logits(self, x: Array) -> Any:
        x = max_pool(relu(self._conv_and_norm("conv1", x)))
        for block in _BLOCK_NAMES:
            y = relu(self._conv_and_norm(f"{block}.conv1", x))
            y = relu(self._conv_and_norm(f"{block}.conv2", y))
            y = self._conv_and_norm(f"{block}.conv3", y)
            y += self._conv_and_norm(f"{block}.downsample.0", x) if block.endswith(".0") else x
            x = relu(y)
        return x.mean((2, 3)) @ self._weights["fc.weight"].T + self._weights["fc.bias"]

    def _conv_and_norm(self, name: str, x: Array) -> Any:
        norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
        gain, bias, mean, variance = (
            self._weights[f"{norm}.{part}"][:, None, None]
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        scale = gain / np.sqrt(variance + _NORM_EPSILON)
        y = self.conv(name, x)
        y *= scale
        y += bias - mean * scale
        return y


def relu(x: Array) -> Any:
    return np.maximum(x, 0, out=x)


def max_pool(x: Array) -> Any:
    """Pool 3x3 windows with a stride of 2. The input is never negative, so we pad with zeros."""
    x = np.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1)))
    x = np.maximum(np.maximum(x[:, :, :-2:2], x[:, :, 1:-1:2]), x[:, :, 2::2])
    return np.maximum(np.maximum(x[..., :-2:2], x[..., 1:-1:2]), x[..., 2::2])
