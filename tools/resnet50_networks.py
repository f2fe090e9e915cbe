"""ResNet-50 twice: in torch, and in numpy with its convolutions left to a dispatcher."""

import contextvars
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from heurcache.dispatch import Dispatcher
from tools.resnet50_layers import STAGES, layers

NAMES = [layer.name for layer in layers(1)]

Array = NDArray[np.float32]

# The layers that this thread has run, ending with the current one. Kernels can read it too.
trail: contextvars.ContextVar[tuple[str, ...]] = contextvars.ContextVar("trail", default=())


class Block(nn.Module):
    def __init__(self, channels: int, width: int, stride: int, *, first: bool) -> None:
        super().__init__()
        self.conv1, self.bn1 = conv_and_norm(channels, width, 1)
        self.conv2, self.bn2 = conv_and_norm(width, width, 3, stride)
        self.conv3, self.bn3 = conv_and_norm(width, 4 * width, 1)
        shortcut = conv_and_norm(channels, 4 * width, 1, stride) if first else ()
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x: torch.Tensor) -> Any:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())).relu()
        return (self.bn3(self.conv3(y)) + self.downsample(x)).relu()


class Reference(nn.Module):
    """The network in torch alone. It shares no arithmetic with `Network`."""

    def __init__(self, shrink: int) -> None:
        super().__init__()
        channels = STAGES[0][0] // shrink
        self.conv1, self.bn1 = conv_and_norm(3, channels, 7, 2)
        for number, (width, count) in enumerate(STAGES, 1):
            width //= shrink
            blocks = [Block(channels, width, min(number, 2), first=True)]
            channels = 4 * width
            blocks += [Block(channels, width, 1, first=False) for _ in range(count - 1)]
            self.add_module(f"layer{number}", nn.Sequential(*blocks))
        self.fc = nn.Linear(channels, 1000)

    def forward(self, x: torch.Tensor) -> Any:
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        for number in range(1, len(STAGES) + 1):
            x = self.get_submodule(f"layer{number}")(x)
        return self.fc(x.mean((2, 3)))


def conv_and_norm(c: int, k: int, taps: int, stride: int = 1) -> tuple[nn.Module, nn.Module]:
    return nn.Conv2d(c, k, taps, stride, taps // 2, bias=False), nn.BatchNorm2d(k)


class Network:
    """The network in numpy, with its convolutions left to a dispatcher."""

    def __init__(self, reference: Reference, dispatcher: Dispatcher) -> None:
        self._weights = {name: one.numpy() for name, one in reference.state_dict().items()}
        self._geometry = {name: (one.stride, one.padding) for name, one in layers(1)}
        self._dispatcher = dispatcher

    def conv(self, name: str, x: Array) -> Any:
        trail.set((*trail.get()[-len(NAMES) :], name))
        return self._dispatcher.conv(x, self._weights[f"{name}.weight"], *self._geometry[name])

    def logits(self, x: Array) -> Any:
        x = max_pool(relu(self._normed("conv1", x)))
        for block in (name.removesuffix(".conv3") for name in NAMES if name.endswith(".conv3")):
            y = relu(self._normed(f"{block}.conv2", relu(self._normed(f"{block}.conv1", x))))
            y = self._normed(f"{block}.conv3", y)
            y += self._normed(f"{block}.downsample.0", x) if block.endswith(".0") else x
            x = relu(y)
        return x.mean((2, 3)) @ self._weights["fc.weight"].T + self._weights["fc.bias"]

    def _normed(self, name: str, x: Array) -> Any:
        norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
        gain, bias, mean, variance = (
            self._weights[f"{norm}.{part}"][:, None, None]
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        scale = gain / np.sqrt(variance + 1e-5)
        y = self.conv(name, x)
        y *= scale
        y += bias - mean * scale
        return y


def relu(x: Array) -> Any:
    return np.maximum(x, 0, out=x)


def max_pool(x: Array) -> Any:
    """3x3 with a stride of 2. It follows a ReLU, so zeros will do as padding."""
    x = np.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1)))
    x = np.maximum(np.maximum(x[:, :, :-2:2], x[:, :, 1:-1:2]), x[:, :, 2::2])
    return np.maximum(np.maximum(x[..., :-2:2], x[..., 1:-1:2]), x[..., 2::2])
