"""Keras's layers, as ONNX nodes over matrices with one row an item."""

import base64
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from heurcache._runtime.arrays import Floats
from heurcache._runtime.text import brief
from heurcache.errors import ModelCorrupt
from heurcache.onnx_graph.builder import GraphBuilder

_ACTIVATIONS = {
    "elu": "Elu",
    "exponential": "Exp",
    "relu": "Relu",
    "selu": "Selu",
    "sigmoid": "Sigmoid",
    "softmax": "Softmax",
    "softplus": "Softplus",
    "softsign": "Softsign",
    "tanh": "Tanh",
}


class Tensor(NamedTuple):
    name: str
    width: int


def decode_floats(values: Any) -> Floats:
    """Read an array: strings that join into base64 of float32, or plain numbers."""
    if isinstance(values, str) or (values and isinstance(values[0], str)):
        return np.frombuffer(base64.b64decode("".join(values), validate=True), "<f4")
    return np.array(values, np.float32).ravel()


class Layer:
    """One layer. It may be called several times, and its weights are stored once."""

    def __init__(self, graph: GraphBuilder, config: Mapping[str, Any], arrays: Any) -> None:
        self._graph, self._config, self._arrays = graph, config, arrays
        self._constants: dict[tuple[object, ...], str] = {}

    def dense(self, source: Tensor) -> Tensor:
        units = self._config["units"]
        operands = [source.name, self._stored("weights", source.width, units)]
        if self._config.get("use_bias", True):
            operands.append(self._stored("bias", units))
        return self.activation(Tensor(self._graph.node("Gemm", *operands), units))

    def activation(self, source: Tensor) -> Tensor:
        node, x = self._graph.node, source.name
        kind = self._config.get("activation") or "linear"
        if kind in ("silu", "swish"):
            x = node("Mul", x, node("Sigmoid", x))
        elif kind == "gelu":
            x = node(
                "Mul", node("Mul", x, 0.5), node("Add", node("Erf", node("Mul", x, 0.5**0.5)), 1)
            )
        elif isinstance(kind, str) and kind in _ACTIVATIONS:
            x = node(_ACTIVATIONS[kind], x)
        elif kind != "linear":
            raise ModelCorrupt(f"the activation {brief(kind)} is not supported")
        return Tensor(x, source.width)

    def relu(self, source: Tensor) -> Tensor:
        node, x = self._graph.node, source.name
        slope = float(self._config.get("negative_slope") or 0)
        threshold = float(self._config.get("threshold") or 0)
        if slope or threshold:
            below = node("Mul", node("Sub", x, threshold), slope)
            x = node("Where", node("Greater", x, threshold), x, below)
        else:
            x = node("Relu", x)
        if (most := self._config.get("max_value")) is not None:
            x = node("Min", x, float(most))
        return Tensor(x, source.width)

    def identity(self, source: Tensor) -> Tensor:
        return source

    def add(self, *sources: Tensor) -> Tensor:
        widths = {source.width for source in sources}
        if len(widths) != 1:
            raise ModelCorrupt(f"it adds tensors of the widths {sorted(widths)}")
        return Tensor(self._graph.node("Sum", *(one.name for one in sources)), widths.pop())

    def concatenate(self, *sources: Tensor) -> Tensor:
        self._require_last_axis()
        joined = self._graph.node("Concat", *(one.name for one in sources), axis=1)
        return Tensor(joined, sum(one.width for one in sources))

    def batch_normalization(self, source: Tensor) -> Tensor:
        self._require_last_axis()
        node, width = self._graph.node, source.width
        spread = node("Sqrt", node("Add", self._stored("moving_variance", width), self._epsilon()))
        x = node("Div", node("Sub", source.name, self._stored("moving_mean", width)), spread)
        return self._scale_and_shift(Tensor(x, width))

    def layer_normalization(self, source: Tensor) -> Tensor:
        self._require_last_axis()
        if self._config.get("rms_scaling"):
            raise ModelCorrupt("rms_scaling is not supported")
        node = self._graph.node
        centred = node("Sub", source.name, node("ReduceMean", source.name, axes=[1]))
        variance = node("ReduceMean", node("Mul", centred, centred), axes=[1])
        x = node("Div", centred, node("Sqrt", node("Add", variance, self._epsilon())))
        return self._scale_and_shift(Tensor(x, source.width))

    def _scale_and_shift(self, source: Tensor) -> Tensor:
        x = source.name
        for switch, operator, array in (("scale", "Mul", "gamma"), ("center", "Add", "beta")):
            if self._config.get(switch, True):
                x = self._graph.node(operator, x, self._stored(array, source.width))
        return Tensor(x, source.width)

    def _epsilon(self) -> float:
        return float(self._config.get("epsilon", 1e-3))

    def _require_last_axis(self) -> None:
        if (axis := self._config.get("axis", -1)) not in (-1, 1, [-1], [1]):
            raise ModelCorrupt(f"its axis is {brief(axis)}; only the last is supported")

    def _stored(self, array: str, *shape: int) -> str:
        if not all(type(size) is int and size > 0 for size in shape):
            raise ModelCorrupt(f"its {array} cannot have the shape {brief(shape)}")
        if (array, shape) not in self._constants:
            values = decode_floats(self._arrays[array])
            if values.size != math.prod(shape):
                raise ModelCorrupt(f"it has {values.size} {array} values for the shape {shape}")
            if not np.isfinite(values).all():
                raise ModelCorrupt(f"it has {array} values that are NaN or infinite")
            self._constants[array, shape] = self._graph.constant(values.reshape(shape))
        return self._constants[array, shape]


# By Keras's class name.
LAYERS: dict[str, Callable[..., Tensor]] = {
    "Activation": Layer.activation,
    "Add": Layer.add,
    "BatchNormalization": Layer.batch_normalization,
    "Concatenate": Layer.concatenate,
    "Dense": Layer.dense,
    "Dropout": Layer.identity,
    "LayerNormalization": Layer.layer_normalization,
    "ReLU": Layer.relu,
}
