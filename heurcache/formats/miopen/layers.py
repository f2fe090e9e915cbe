"""Keras's layers, written as ONNX nodes over matrices that have one row for each item."""

import base64
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from heurcache._runtime.arrays import Floats
from heurcache._runtime.text import brief
from heurcache.errors import ModelCorrupt
from heurcache.onnx_graph.builder import GraphBuilder

# The activations that are a single ONNX operator, by their names in Keras.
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
# Keras's default for its normalisation layers.
_DEFAULT_EPSILON = 1e-3


class Tensor(NamedTuple):
    """A matrix in the graph that is being written."""

    name: str
    width: int


def decode_floats(values: Any) -> Floats:
    """Read an array that is stored as plain numbers, or as float32 in chunks of base64."""
    if isinstance(values, str) or (values and isinstance(values[0], str)):
        return np.frombuffer(base64.b64decode("".join(values), validate=True), "<f4")
    return np.array(values, np.float32).ravel()


class Layer:
    """Writes the nodes of one layer. `LAYERS` says which method applies for each class of layer.

    A layer may be called several times. Its weights are stored in the graph only once.
    """

    def __init__(self, graph: GraphBuilder, config: Mapping[str, Any], arrays: Any) -> None:
        self._graph = graph
        self._config = config
        self._arrays = arrays
        self._constants: dict[tuple[object, ...], str] = {}

    def dense(self, source: Tensor) -> Tensor:
        units = self._config["units"]
        operands = [source.name, self._weights("weights", source.width, units)]
        if self._config.get("use_bias", True):
            operands.append(self._weights("bias", units))
        return self.activation(Tensor(self._graph.node("Gemm", *operands), units))

    def activation(self, source: Tensor) -> Tensor:
        node, x = self._graph.node, source.name
        kind = self._config.get("activation") or "linear"
        if kind in ("silu", "swish"):
            x = node("Mul", x, node("Sigmoid", x))
        elif kind == "gelu":
            half = node("Mul", x, 0.5)
            erf = node("Erf", node("Mul", x, 0.5**0.5))
            x = node("Mul", half, node("Add", erf, 1))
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
        max_value = self._config.get("max_value")
        if max_value is not None:
            x = node("Min", x, float(max_value))
        return Tensor(x, source.width)

    def identity(self, source: Tensor) -> Tensor:
        return source

    def add(self, *sources: Tensor) -> Tensor:
        widths = {source.width for source in sources}
        if len(widths) != 1:
            raise ModelCorrupt(f"it adds tensors of the widths {sorted(widths)}")
        total = self._graph.node("Sum", *(source.name for source in sources))
        return Tensor(total, widths.pop())

    def concatenate(self, *sources: Tensor) -> Tensor:
        self._require_last_axis()
        joined = self._graph.node("Concat", *(source.name for source in sources), axis=1)
        return Tensor(joined, sum(source.width for source in sources))

    def batch_normalization(self, source: Tensor) -> Tensor:
        self._require_last_axis()
        node, width = self._graph.node, source.width
        variance = self._weights("moving_variance", width)
        deviation = node("Sqrt", node("Add", variance, self._epsilon()))
        x = node("Div", node("Sub", source.name, self._weights("moving_mean", width)), deviation)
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
        if self._config.get("scale", True):
            x = self._graph.node("Mul", x, self._weights("gamma", source.width))
        if self._config.get("center", True):
            x = self._graph.node("Add", x, self._weights("beta", source.width))
        return Tensor(x, source.width)

    def _epsilon(self) -> float:
        return float(self._config.get("epsilon", _DEFAULT_EPSILON))

    def _require_last_axis(self) -> None:
        axis = self._config.get("axis", -1)
        if axis not in (-1, 1, [-1], [1]):
            raise ModelCorrupt(f"its axis is {brief(axis)}; only the last is supported")

    def _weights(self, array: str, *shape: int) -> str:
        """Return the name of the constant that holds one of the layer's arrays of weights."""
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


# The method that translates each class of layer, by the name of the class in Keras.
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
