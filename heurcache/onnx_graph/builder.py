"""Writing small ONNX graphs by hand, and reading their weights back."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import TensorProto, helper, numpy_helper

from heurcache._runtime.arrays import Floats

# What the oldest supported onnxruntime reads.
_OPSET = 17
_IR_VERSION = 8


class GraphBuilder:
    """Collects nodes over float32 matrices, one row an item. Methods return a value's name."""

    def __init__(self) -> None:
        self._inputs: list[onnx.ValueInfoProto] = []
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []

    def input(self, name: str, width: int) -> str:
        self._inputs.append(_matrix(name, width))
        return name

    def constant(self, value: ArrayLike, name: str | None = None, dtype: Any = np.float32) -> str:
        name = name or f"c{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def node(self, operator: str, *inputs: str | ArrayLike, **attributes: Any) -> str:
        """Add a node with one output. An input that is not a name becomes a float32 constant."""
        names = [one if isinstance(one, str) else self.constant(one) for one in inputs]
        output = f"v{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def split(self, source: str, widths: Sequence[int]) -> list[str]:
        """Add one node that cuts the columns into runs of these widths."""
        outputs = [f"v{len(self._nodes)}.{part}" for part in range(len(widths))]
        inputs = [source, self.constant(widths, dtype=np.int64)]
        self._nodes.append(helper.make_node("Split", inputs, outputs, axis=1))
        return outputs

    def dense(self, source: str, weight: ArrayLike, bias: ArrayLike, name: str = "") -> str:
        """Add `source @ weight + bias`. With a name, they are `<name>.weight` and `<name>.bias`."""
        return self.node(
            "Gemm",
            source,
            self.constant(weight, name and f"{name}.weight"),
            self.constant(bias, name and f"{name}.bias"),
        )

    def finish(self, outputs: Sequence[str]) -> bytes:
        """Return the serialised model. The same calls always give the same bytes."""
        results = [_matrix(name, None) for name in outputs]
        graph = helper.make_graph(self._nodes, "heurcache", self._inputs, results, self._constants)
        opsets = [helper.make_opsetid("", _OPSET)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
        return bytes(model.SerializeToString())


def constants_of(graph: bytes) -> dict[str, Floats]:
    """Return a serialised graph's constants by name."""
    tensors = onnx.load_model_from_string(graph).graph.initializer
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in tensors}


def _matrix(name: str, width: int | None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", width])
