"""Writing ONNX graphs node by node, and reading their weights back.

Training, translation, export and the CPU kernels all write their graphs through `GraphBuilder`.
This module imports `onnx`, which is slow to import, so the path that loads a model must not use it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import TensorProto, compose, helper, numpy_helper, version_converter

from heurcache._runtime.arrays import Floats
from heurcache.errors import ModelCorrupt

# The oldest onnxruntime that we support can read this opset.
DEFAULT_OPSET = 17


class GraphBuilder:
    """Collects the nodes of a graph over float32 matrices that have one row for each item.

    Values are referred to by name: each method takes the names of its inputs and returns the name
    of its result. The same calls always give the same bytes.
    """

    def __init__(self, opset: int = DEFAULT_OPSET) -> None:
        self._opset = opset
        self._inputs: list[onnx.ValueInfoProto] = []
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []

    def input(self, name: str, width: int | None) -> str:
        """Add an input matrix with any number of rows. A `width` of None leaves it unstated."""
        self._inputs.append(_matrix(name, width))
        return name

    def constant(
        self, value: ArrayLike, name: str | None = None, dtype: DTypeLike = np.float32
    ) -> str:
        """Add a constant. Give it a name if `constants_of` is to find it later."""
        name = name or f"c{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def integers(self, value: ArrayLike) -> str:
        """Add an int64 constant, which is the type that ONNX takes for sizes, axes and indices."""
        return self.constant(value, dtype=np.int64)

    def node(
        self, operator: str, *inputs: str | ArrayLike, output: str = "", **attributes: Any
    ) -> str:
        """Add a node with one output. An input that is not a name becomes a float32 constant."""
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        output = output or f"v{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def split(self, source: str, widths: Sequence[int]) -> list[str]:
        """Add one node that cuts the columns of `source` into consecutive parts of these widths."""
        outputs = [f"v{len(self._nodes)}.{part}" for part in range(len(widths))]
        inputs = [source, self.integers(widths)]
        self._nodes.append(helper.make_node("Split", inputs, outputs, axis=1))
        return outputs

    def dense(self, source: str, weight: ArrayLike, bias: ArrayLike, name: str = "") -> str:
        """Add `source @ weight + bias`.

        If a name is given, the constants are stored as `<name>.weight` and `<name>.bias`.
        """
        weight_name = self.constant(weight, f"{name}.weight" if name else None)
        bias_name = self.constant(bias, f"{name}.bias" if name else None)
        return self.node("Gemm", source, weight_name, bias_name)

    def inline(self, graph: bytes, *inputs: str) -> list[str]:
        """Add a copy of a whole serialised graph that reads `inputs`, and return its outputs.

        Raises `ModelCorrupt` if that graph cannot be converted to this builder's opset.
        """
        model = onnx.load_model_from_string(graph)
        if _opset_of_model(model) != self._opset:
            try:
                model = version_converter.convert_version(model, self._opset)
            except (RuntimeError, version_converter.ConvertError) as error:
                raise ModelCorrupt(f"its graphs cannot be brought to one opset: {error}") from error
        part = compose.add_prefix_graph(model.graph, f"part{len(self._nodes)}/")
        # Older exporters list the weights among the inputs too.
        weight_names = {tensor.name for tensor in part.initializer}
        input_names = [info.name for info in part.input if info.name not in weight_names]
        for source, name in zip(inputs, input_names, strict=True):
            self.node("Identity", source, output=name)
        self._nodes += part.node
        self._constants += part.initializer
        return [info.name for info in part.output]

    def finish(
        self,
        outputs: Sequence[str],
        *,
        width: int | None = None,
        properties: Mapping[str, str] | None = None,
    ) -> bytes:
        """Return the serialised model.

        `width` is the stated width of every output, and `properties` become the model's metadata.
        """
        output_infos = [_matrix(name, width) for name in outputs]
        graph = helper.make_graph(
            self._nodes, "heurcache", self._inputs, output_infos, self._constants
        )
        return _serialise(graph, self._opset, properties)


def single_operator_graph(
    operator: str, inputs: Sequence[str], output: str, **attributes: Any
) -> bytes:
    """Return a serialised graph of one node, over float32 tensors of any shape."""

    def any_shape(name: str) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, None)

    node = helper.make_node(operator, inputs, [output], **attributes)
    input_infos = [any_shape(name) for name in inputs]
    graph = helper.make_graph([node], operator, input_infos, [any_shape(output)])
    return _serialise(graph, DEFAULT_OPSET)


def constants_of(graph: bytes) -> dict[str, Floats]:
    """Return a serialised graph's constants by name."""
    tensors = onnx.load_model_from_string(graph).graph.initializer
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in tensors}


def opset_of(graph: bytes) -> int:
    """Return the version of the standard operator set that a serialised graph uses."""
    return _opset_of_model(onnx.load_model_from_string(graph))


def _opset_of_model(model: onnx.ModelProto) -> int:
    standard = [opset for opset in model.opset_import if opset.domain in ("", "ai.onnx")]
    return max(int(opset.version) for opset in standard)


def _serialise(
    graph: onnx.GraphProto, opset: int, properties: Mapping[str, str] | None = None
) -> bytes:
    # This writes the oldest IR version that has the opset. The default would be the newest that
    # the installed `onnx` knows, which an older onnxruntime refuses.
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", opset)])
    if properties:
        helper.set_model_props(model, dict(properties))
    return bytes(model.SerializeToString())


def _matrix(name: str, width: int | None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", width])
