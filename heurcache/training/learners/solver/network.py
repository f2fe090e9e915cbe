"""A solver model's weights, to and from its two graphs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from heurcache._runtime.arrays import Floats
from heurcache.families.conv.convolution import ROW_FIELDS
from heurcache.onnx_graph.builder import GraphBuilder
from heurcache.training.learners.conv_features import ConvFeatures
from heurcache.training.learners.log_terms import Terms

# x * sigmoid(x) is 1 here. The encoding's last unit is held at it, and carries the outputs' biases.
_SILU_IS_ONE = 1.2784645427610738
# Features are never shrunk by more than this: time follows the widest ones, such as the work, most.
_MOST_SPREAD = 0.7
_FLOAT = 1  # In ONNX's numbering of types.


def standardised(rows: Floats, terms: Terms) -> ConvFeatures:
    return ConvFeatures.fit(rows, terms, _MOST_SPREAD)


class Layer(NamedTuple):
    """`x @ weight + bias`"""

    weight: Floats
    bias: Floats


class SolverWeights(NamedTuple):
    """Hidden layers with SiLU, then a score and the log of a time in ms for each of `names`.

    `offer`, if any, is the score where the caller has not said which solvers can run.
    """

    features: ConvFeatures
    hidden: Sequence[Layer]
    score: Layer
    time: Layer
    names: Sequence[str]
    offer: Layer | None = None

    def input_encoder(self) -> bytes:
        weight, bias = self.hidden[-1]
        last = Layer(np.pad(weight, ((0, 0), (0, 1))), np.append(bias, np.float32(_SILU_IS_ONE)))
        graph = GraphBuilder()
        value = graph.input("problem", len(ROW_FIELDS))
        for depth, layer in enumerate([*self.hidden[:-1], last]):
            if depth:
                # Half the bytes to store, read and hash; a load turns them back into floats.
                stored = graph.constant(layer.weight, f"hidden{depth}.weight", np.float16)
                bias_name = graph.constant(layer.bias, f"hidden{depth}.bias")
                value = graph.node("Gemm", value, graph.node("Cast", stored, to=_FLOAT), bias_name)
            else:
                value = self.features.emit(graph, value, *layer)
            value = graph.node("Mul", value, graph.node("Sigmoid", value))
        return graph.finish([value])

    def config_encoder(self) -> bytes:
        graph = GraphBuilder()
        one_hot = graph.input("solver", len(self.names))
        heads = (np.vstack(head).T for head in (self.score, self.time))
        return graph.finish([graph.node("MatMul", one_hot, head) for head in heads])
