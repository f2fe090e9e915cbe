"""Inferring the shapes of an ONNX graph's tensors, one node at a time.

Exporters compute paddings and sizes within the graph, where ONNX's own inference loses track of
them. So we also evaluate arithmetic on short vectors, and pass their values to the inference.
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

# We keep the values of tensors up to this size. That is ample, since the longest vector of sizes
# has two numbers for each axis.
MAX_KNOWN_VALUES = 64

# The operators that we evaluate if all their inputs are known.
_SIZE_ARITHMETIC = {
    *("Add", "Sub", "Mul", "Div", "Mod", "Neg", "Abs", "Min", "Max", "Floor", "Ceil", "Sqrt"),
    *("Equal", "Less", "Greater", "Not", "And", "Or", "Where", "Cast", "CastLike", "Identity"),
    *("Concat", "Gather", "Slice", "Split", "Squeeze", "Unsqueeze", "Reshape", "Transpose"),
    *("ConstantOfShape", "Expand", "ReduceProd", "Constant"),
}


class Shapes:
    """The known types, shapes and small values of the tensors in scope.

    A graph can use the tensors of the graphs that enclose it, so each graph adds one scope.
    """

    def __init__(self, model: onnx.ModelProto, axis_sizes: Mapping[str, Any]) -> None:
        """`axis_sizes` gives the sizes of dynamic axes, by their names."""
        self._opsets = {opset.domain: opset.version for opset in model.opset_import}
        self._axis_sizes = axis_sizes
        # For a tensor of unknown shape, the non-standard operator at which its shape was lost.
        self.lost_at: dict[str, str] = {}
        self._types: ChainMap[str, onnx.TypeProto] = ChainMap()
        self._values: ChainMap[str, onnx.TensorProto] = ChainMap()

    def enter(self, graph: onnx.GraphProto) -> None:
        """Open a scope that holds the graph's declared types and constants. `leave` closes it."""
        self._types, self._values = self._types.new_child(), self._values.new_child()
        for info in (*graph.value_info, *graph.output, *graph.input):
            for axis in info.type.tensor_type.shape.dim:
                if isinstance(size := self._axis_sizes.get(axis.dim_param), int):
                    axis.dim_value = size
            self._types[info.name] = info.type
        for tensor in graph.initializer:
            self._set_constant(tensor.name, tensor)

    def leave(self, results: Iterable[tuple[str, str]] = ()) -> None:
        """Close a scope. `results` pairs the graph's outputs with their names in the outer one."""
        for inner, outer in results:
            for known in (self._types, self._values):
                if inner in known:
                    known.maps[1][outer] = known[inner]
        self._types, self._values = self._types.parents, self._values.parents

    def shape(self, name: str) -> tuple[int, ...] | None:
        """Return a tensor's shape, if all of it is known."""
        return _shape(self._types[name]) if name in self._types else None

    def dtype(self, name: str) -> str:
        """Return the name of a tensor's element type. It is empty if that is not known."""
        element = self._types[name].tensor_type.elem_type if name in self._types else None
        return str(helper.tensor_dtype_to_np_dtype(element)) if element else ""

    def value(self, name: str) -> Any:
        """Return a small tensor's values as an array, or `None` if they are not known."""
        return numpy_helper.to_array(self._values[name]) if name in self._values else None

    def infer(self, node: onnx.NodeProto) -> None:
        """Infer a node's outputs. If ONNX cannot, the shapes that the file declares are kept."""
        inputs = [name for name in node.input if name]
        if node.op_type == "Constant" and node.attribute and node.attribute[0].HasField("t"):
            self._set_constant(node.output[0], node.attribute[0].t)
        elif node.op_type == "Shape" and (shape := self.shape(inputs[0])) is not None:
            ends = {attribute.name: attribute.i for attribute in node.attribute}
            sizes = np.array(shape[ends.get("start") : ends.get("end")], np.int64)
            self._set_constant(node.output[0], numpy_helper.from_array(sizes))
        elif all(name in self._types for name in inputs):
            # ONNX's code for each operator runs here, and each raises different errors.
            with suppress(Exception):
                self._infer_and_evaluate(node, inputs)
        self._record_lost_shapes(node, inputs)

    def _record_lost_shapes(self, node: onnx.NodeProto, inputs: list[str]) -> None:
        """Blame the node's unknown shapes on the first non-standard operator that led to them."""
        cause = next(filter(None, map(self.lost_at.get, inputs)), None)
        if cause is None and node.domain:
            cause = operator_of(node)
        if cause:
            self.lost_at.update((name, cause) for name in node.output if self.shape(name) is None)

    def _infer_and_evaluate(self, node: onnx.NodeProto, inputs: list[str]) -> None:
        schema = onnx.defs.get_schema(node.op_type, self._opsets[node.domain], node.domain)
        values = {name: self._values[name] for name in inputs if name in self._values}
        inferred = onnx.shape_inference.infer_node_outputs(
            schema,
            node,
            {name: self._types[name] for name in inputs},
            values,
            opset_imports=[helper.make_opsetid(*opset) for opset in self._opsets.items()],
        )
        shapes = {name: _shape(type_proto) for name, type_proto in inferred.items()}
        for name, type_proto in inferred.items():
            if shapes[name] is not None or self.shape(name) is None:
                self._types[name] = type_proto
        outputs_are_small = all(_is_small(shapes.get(name)) for name in node.output)
        inputs_are_known = len(values) == len(set(inputs))
        if node.op_type in _SIZE_ARITHMETIC and outputs_are_small and inputs_are_known:
            evaluator = ReferenceEvaluator(node, opsets=self._opsets)
            with np.errstate(all="raise"):
                results = evaluator.run(None, {name: self.value(name) for name in inputs})
            for name, result in zip(node.output, results, strict=True):
                self._set_constant(name, numpy_helper.from_array(np.asarray(result)))

    def _set_constant(self, name: str, tensor: onnx.TensorProto) -> None:
        self._types[name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        # An external tensor's values are in another file, which we never open.
        if _is_small(tuple(tensor.dims)) and tensor.data_location != tensor.EXTERNAL:
            self._values[name] = tensor


def operator_of(node: onnx.NodeProto) -> str:
    """Name a node's operator for a message."""
    return f"{node.domain}.{node.op_type}".lstrip(".")[:60]


def _shape(type_proto: onnx.TypeProto) -> tuple[int, ...] | None:
    axes = type_proto.tensor_type.shape.dim
    is_static = all(axis.HasField("dim_value") and axis.dim_value >= 0 for axis in axes)
    is_declared = type_proto.tensor_type.HasField("shape")
    return tuple(axis.dim_value for axis in axes) if is_static and is_declared else None


def _is_small(shape: tuple[int, ...] | None) -> bool:
    return shape is not None and math.prod(shape) <= MAX_KNOWN_VALUES
