"""The weights of a solver model, and the two graphs that are written from them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from heurcache._runtime.arrays import Floats
from heurcache.families.conv.convolution import ROW_FIELDS
from heurcache.onnx_graph.builder import GraphBuilder
from heurcache.onnx_graph.schema import DataType
from heurcache.training.learners.conv_features import ConvFeatures
from heurcache.training.learners.log_terms import LogTerms

# The x at which SiLU, x * sigmoid(x), is 1.
_SILU_IS_ONE = 1.2784645427610738
# Standardising never divides a feature by more than this. The features that vary most, such as the
# amount of work, are also those that time depends on most, so they should stay large.
_MAX_DEVIATION = 0.7


def standardised(rows: Floats, terms: LogTerms) -> ConvFeatures:
    """Return a solver model's features, standardised on `rows`."""
    return ConvFeatures.fit(rows, terms, _MAX_DEVIATION)


class Layer(NamedTuple):
    """A dense layer, which computes `x @ weight + bias`."""

    weight: Floats
    bias: Floats


class SolverWeights(NamedTuple):
    """A network of hidden layers with SiLU, followed by heads that have an output for each solver.

    `names` are the solvers. `score` ranks them, and `time` gives the logarithm of their times in
    milliseconds. If there is an `offer` head, it replaces `score` when the caller has not said
    which solvers can run.
    """

    features: ConvFeatures
    hidden: Sequence[Layer]
    score: Layer
    time: Layer
    names: Sequence[str]
    offer: Layer | None = None

    def input_encoder(self) -> bytes:
        """Return the graph of the hidden layers.

        A score must be a plain dot product of two encodings. So the last layer gains a unit that is
        always 1, and the heads' biases are multiplied by that unit.
        """
        weight, bias = self.hidden[-1]
        last = Layer(np.pad(weight, ((0, 0), (0, 1))), np.append(bias, np.float32(_SILU_IS_ONE)))
        graph = GraphBuilder()
        value = graph.input("problem", len(ROW_FIELDS))
        for depth, layer in enumerate([*self.hidden[:-1], last]):
            if depth == 0:
                value = self.features.emit(graph, value, layer.weight, layer.bias)
            else:
                # As float16, the weights are half as many bytes to store, read and hash.
                # onnxruntime casts them back once, when it loads the graph.
                half_weight = graph.constant(layer.weight, f"hidden{depth}.weight", np.float16)
                bias_name = graph.constant(layer.bias, f"hidden{depth}.bias")
                weight_name = graph.node("Cast", half_weight, to=DataType.FLOAT)
                value = graph.node("Gemm", value, weight_name, bias_name)
            value = graph.node("Mul", value, graph.node("Sigmoid", value))
        return graph.finish([value])

    def config_encoder(self) -> bytes:
        """Return the graph that looks up a solver's weights and bias in each of the two heads."""
        graph = GraphBuilder()
        one_hot = graph.input("solver", len(self.names))
        tables = [np.vstack([head.weight, head.bias]).T for head in (self.score, self.time)]
        return graph.finish([graph.node("MatMul", one_hot, table) for table in tables])
