"""The shapes of an ONNX graph's tensors, worked out a node at a time.

Exporters compute paddings and sizes within the graph, where ONNX's own inference loses track. So
arithmetic on short vectors is carried out as well.
"""

import math
from collections import ChainMap
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

# The longest vector of sizes has two numbers for each axis.
MAX_KNOWN_VALUES = 64

_SIZE_ARITHMETIC = {
    *("Add", "Sub", "Mul", "Div", "Mod", "Neg", "Abs", "Min", "Max", "Floor", "Ceil", "Sqrt"),
    *("Equal", "Less", "Greater", "Not", "And", "Or", "Where", "Cast", "CastLike", "Identity"),
    *("Concat", "Gather", "Slice", "Split", "Squeeze", "Unsqueeze", "Reshape", "Transpose"),
    *("ConstantOfShape", "Expand", "ReduceProd", "Constant"),
}


class Shapes:
    """What is known of each tensor in one graph and in those around it."""

    def __init__(self, model: onnx.ModelProto, sizes: Mapping[str, Any]) -> None:
        self._opsets = {one.domain: one.version for one in model.opset_import}
        self._sizes = sizes
        self.lost_at: dict[str, str] = {}  # The foreign operator that hides a tensor's shape.
        self._types: ChainMap[str, onnx.TypeProto] = ChainMap()
        self._values: ChainMap[str, onnx.TensorProto] = ChainMap()

    def enter(self, graph: onnx.GraphProto) -> None:
        """Start a graph with what it declares. `leave` ends it."""
        self._types, self._values = self._types.new_child(), self._values.new_child()
        for info in (*graph.value_info, *graph.output, *graph.input):
            for axis in info.type.tensor_type.shape.dim:
                if isinstance(size := self._sizes.get(axis.dim_param), int):
                    axis.dim_value = size
            self._types[info.name] = info.type
        for tensor in graph.initializer:
            self._learn(tensor.name, tensor)

    def leave(self, results: Iterable[tuple[str, str]] = ()) -> None:
        """End a graph. `results` pairs its outputs with their names in the graph around it."""
        for inner, outer in results:
            for known in (self._types, self._values):
                if inner in known:
                    known.maps[1][outer] = known[inner]
        self._types, self._values = self._types.parents, self._values.parents

    def shape(self, name: str) -> tuple[int, ...] | None:
        """Return a tensor's shape, if all of it is known."""
        return _shape(self._types[name]) if name in self._types else None

    def dtype(self, name: str) -> str:
        element = self._types[name].tensor_type.elem_type
        return str(helper.tensor_dtype_to_np_dtype(element))

    def value(self, name: str) -> Any:
        return numpy_helper.to_array(self._values[name]) if name in self._values else None

    def infer(self, node: onnx.NodeProto) -> None:
        """Learn of a node's outputs. Where ONNX cannot tell, what the file declares stands."""
        inputs = [name for name in node.input if name]
        if node.op_type == "Constant" and node.attribute and node.attribute[0].HasField("t"):
            self._learn(node.output[0], node.attribute[0].t)
        elif node.op_type == "Shape" and (shape := self.shape(inputs[0])) is not None:
            ends = {one.name: one.i for one in node.attribute}
            sizes = np.array(shape[ends.get("start") : ends.get("end")], np.int64)
            self._learn(node.output[0], numpy_helper.from_array(sizes))
        elif all(name in self._types for name in inputs):
            # Each operator's own code runs here, and fails in its own way on what it cannot take.
            with suppress(Exception):
                self._apply(node, inputs)
        causes = [*map(self.lost_at.get, inputs), node.domain and operator_of(node)]
        if cause := next(filter(None, causes), None):
            self.lost_at.update((name, cause) for name in node.output if self.shape(name) is None)

    def _apply(self, node: onnx.NodeProto, inputs: list[str]) -> None:
        schema = onnx.defs.get_schema(node.op_type, self._opsets[node.domain], node.domain)
        values = {name: self._values[name] for name in inputs if name in self._values}
        found = onnx.shape_inference.infer_node_outputs(
            schema,
            node,
            {name: self._types[name] for name in inputs},
            values,
            opset_imports=[helper.make_opsetid(*one) for one in self._opsets.items()],
        )
        shapes = {name: _shape(kind) for name, kind in found.items()}
        for name, kind in found.items():
            if shapes[name] is not None or self.shape(name) is None:
                self._types[name] = kind
        small = all(_is_small(shapes.get(name)) for name in node.output)
        if node.op_type in _SIZE_ARITHMETIC and small and len(values) == len(set(inputs)):
            evaluator = ReferenceEvaluator(node, opsets=self._opsets)
            with np.errstate(all="raise"):
                results = evaluator.run(None, {name: self.value(name) for name in inputs})
            for name, result in zip(node.output, results, strict=True):
                self._learn(name, numpy_helper.from_array(np.asarray(result)))

    def _learn(self, name: str, tensor: onnx.TensorProto) -> None:
        self._types[name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        # External data names a file, which is never opened.
        if _is_small(tuple(tensor.dims)) and tensor.data_location != tensor.EXTERNAL:
            self._values[name] = tensor


def operator_of(node: onnx.NodeProto) -> str:
    return f"{node.domain}.{node.op_type}".lstrip(".")[:60]


def _shape(kind: onnx.TypeProto) -> tuple[int, ...] | None:
    axes = kind.tensor_type.shape.dim
    known = all(axis.HasField("dim_value") and axis.dim_value >= 0 for axis in axes)
    declared = kind.tensor_type.HasField("shape")
    return tuple(axis.dim_value for axis in axes) if known and declared else None


def _is_small(shape: tuple[int, ...] | None) -> bool:
    return shape is not None and math.prod(shape) <= MAX_KNOWN_VALUES
