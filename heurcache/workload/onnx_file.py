"""Finding the convolutions in an ONNX file, without running it or opening its external weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import helper, inliner

from heurcache._runtime.files import StrPath, label, open_bytes
from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput
from heurcache.families.conv.keys import smallest_input
from heurcache.families.conv.problem import ConvProblem
from heurcache.workload.calls import Call, Tally
from heurcache.workload.onnx_shapes import Shapes, operator_of
from heurcache.workload.onnx_sizes import describe_shape, set_input_sizes

# This is protobuf's own limit. Larger networks keep their weights in other files.
MAX_BYTES = 2**31
# Nodes are counted with every function inlined. A diffusion U-Net has about 10,000.
MAX_NODES = 10**6
MAX_FUNCTION_DEPTH = 64

_BLOCK_BYTES = 2**24
# The operators that we read, as (domain, name).
_CONV_OPERATORS = {("", "Conv"), ("", "ConvTranspose"), ("com.microsoft", "FusedConv")}
_QDQ_OPERATORS = ("QuantizeLinear", "DequantizeLinear")
# A quantised tensor stays quantised through these, since a runtime moves them before the
# `DequantizeLinear`.
_KEEP_QUANTISATION = {
    *("Identity", "Cast", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze"),
    *("Pad", "Slice", "Split", "MaxPool"),
}
# What protobuf, onnx or our own code may raise on a graph that makes no sense.
_SIGNS_OF_DAMAGE = (
    ArithmeticError,
    DecodeError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
    onnx.checker.ValidationError,
)


def read_onnx(
    path: StrPath, sizes: Mapping[str, Any]
) -> tuple[Mapping[ConvProblem, int], list[str]]:
    """Return the number of calls of each problem, and notes on them. Raises `InvalidInput`."""
    source = label(path)
    content = bytearray()
    with open_bytes(path) as stream:
        while len(content) <= MAX_BYTES and (block := stream.read(_BLOCK_BYTES)):
            content += block
    tally = Tally()
    try:
        if len(content) > MAX_BYTES:
            raise InvalidInput(f"it is larger than the limit of {MAX_BYTES:,} bytes")
        model = onnx.ModelProto.FromString(memoryview(content))
        del content  # It may be gigabytes, and inlining makes another copy of the model.
        model = _inline_functions(model)
        shapes = Shapes(model, set_input_sizes(model.graph, sizes))
        _GraphWalker(model.graph, shapes, tally).walk(model.graph)
    except InvalidInput as error:
        raise InvalidInput(f"{source}: {error}") from error.__cause__
    except _SIGNS_OF_DAMAGE as error:
        raise InvalidInput(f"{source}: a damaged or cut ONNX file: {error}") from error
    counts, notes = tally.result(source)
    if not counts:
        raise InvalidInput("\n".join([f"{source}: no convolution in this ONNX file", *notes]))
    return counts, notes


def _inline_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    """Replace each call of a local function by its body, unless the result would be too large."""
    bodies = {
        (function.domain, function.name, function.overload): function.node
        for function in model.functions
    }
    inlined_sizes: dict[tuple[str, str, str], int] = {}

    def count_nodes(nodes: Sequence[onnx.NodeProto], depth: int) -> int:
        if depth > MAX_FUNCTION_DEPTH:
            raise InvalidInput(f"its functions are nested more than {MAX_FUNCTION_DEPTH} deep")
        total = 0
        for node in nodes:
            key = (node.domain, node.op_type, node.overload)
            if key in bodies and key not in inlined_sizes:
                inlined_sizes[key] = count_nodes(bodies[key], depth + 1)
            total += inlined_sizes.get(key, 1)
            total += sum(count_nodes(graph.node, depth + 1) for graph in _subgraphs(node).values())
        return total

    if count_nodes(model.graph.node, 0) > MAX_NODES:
        raise InvalidInput(f"it has more than {MAX_NODES:,} nodes, counting those of its functions")
    return inliner.inline_local_functions(model) if bodies else model


def _subgraphs(node: onnx.NodeProto) -> dict[str, onnx.GraphProto]:
    """Return the graphs inside a node such as `If` or `Loop`, by the names of its attributes."""
    return {attribute.name: attribute.g for attribute in node.attribute if attribute.HasField("g")}


class _GraphWalker:
    """Visits a model's nodes in order, inferring their shapes and counting the convolutions."""

    def __init__(self, main_graph: onnx.GraphProto, shapes: Shapes, tally: Tally) -> None:
        self._main_graph = main_graph
        self._shapes = shapes
        self._tally = tally
        # For each tensor that stands for a quantised one, the type that it is stored in.
        self._quantised_types: dict[str, str] = {}

    def walk(
        self, graph: onnx.GraphProto, control_flow: str = "", outer_names: Sequence[str] = ()
    ) -> None:
        """Visit a graph and the graphs inside it.

        `control_flow` names the enclosing operator, if the data decide how often that runs this
        graph. `outer_names` are the names that the enclosing graph has for this graph's outputs.
        """
        self._shapes.enter(graph)
        for node in graph.node:
            subgraphs = _subgraphs(node)
            self._follow_quantisation(node)
            if (node.domain, node.op_type) in _CONV_OPERATORS:
                self._count_convolution(node, control_flow)
                _make_plain_convolution(node)
            elif "Conv" in node.op_type:
                self._tally.remark(f"of {operator_of(node)} passed over")

            is_if = node.op_type == "If"
            if is_if and (condition := self._shapes.value(node.input[0])) is not None:
                branch = subgraphs["then_branch" if condition.all() else "else_branch"]
                self.walk(branch, control_flow, node.output)
            elif subgraphs:
                for body in subgraphs.values():
                    self.walk(body, brief(node.op_type), node.output if is_if else ())
            else:
                self._shapes.infer(node)
        output_names = (info.name for info in graph.output)
        self._shapes.leave(zip(output_names, outer_names, strict=False))

    def _follow_quantisation(self, node: onnx.NodeProto) -> None:
        """Note which tensors are floats only in name, as they are in ONNX's QDQ form."""
        if node.domain == "com.microsoft" and node.op_type in _QDQ_OPERATORS:
            node.domain = ""  # onnxruntime's own pair gives the same shapes as the standard one.
        stored_type = None
        if node.op_type == "DequantizeLinear":
            stored_type = self._shapes.dtype(node.input[0]) or "an unknown type"
        elif node.op_type in _KEEP_QUANTISATION:
            stored_type = self._quantised_types.get(node.input[0])
        for name in node.output:
            if stored_type:
                self._quantised_types[name] = stored_type
            else:  # Two subgraphs may use the same name.
                self._quantised_types.pop(name, None)

    def _count_convolution(self, node: onnx.NodeProto, control_flow: str) -> None:
        # If only the input or only the weights are quantised, the layer does run on floats.
        input_type, weight_type = map(self._quantised_types.get, node.input[:2])
        if input_type and weight_type:
            self._tally.remark(f"passed over as quantised to {input_type}, in ONNX's QDQ form")
            return
        input_shape, weight_shape = map(self._shapes.shape, node.input[:2])
        if input_shape is None or weight_shape is None:
            raise InvalidInput(self._explain_unknown_shape(node))
        dtype = self._shapes.dtype(node.input[0]) or "a tensor of unknown type"
        call, is_padded_unevenly = _as_call(node, input_shape, weight_shape, dtype)
        if is_padded_unevenly:
            self._tally.remark(
                "with uneven padding taken to pad or crop a copy; your runtime may differ"
            )
        self._tally.add(call)
        if control_flow:
            self._tally.remark(
                f"within {control_flow} counted once, since the data decide how often it runs"
            )

    def _explain_unknown_shape(self, node: onnx.NodeProto) -> str:
        for info in self._main_graph.input:
            if self._shapes.shape(info.name) is None:
                return _ask_for_sizes(info)
        node_name = brief(node.name or node.output[0])
        for name in node.input[:2]:
            if foreign_operator := self._shapes.lost_at.get(name):
                return (
                    f"the shape that reaches {node_name} is lost at {foreign_operator}, which is "
                    "not a standard operator. Give the file as it was exported, before a runtime "
                    "optimised it."
                )
        return (
            f"the shape that reaches {node_name} cannot be worked out: it depends on data, or the "
            "sizes do not fit the network. Give a profiler trace or a log of a run instead."
        )


def _ask_for_sizes(graph_input: onnx.ValueInfoProto) -> str:
    """Tell the user how to give the dynamic sizes of one of the graph's inputs."""
    axes = graph_input.type.tensor_type.shape.dim
    axis_name = next((axis.dim_param for axis in axes if axis.dim_param), None)
    argument: dict[str, object]
    if axis_name:
        option, argument = f"{axis_name}=8", {axis_name: 8}
    else:
        option, argument = f"{graph_input.name}=8x3x64x64", {graph_input.name: (8, 3, 64, 64)}
    return (
        f"the input {brief(graph_input.name)} is {describe_shape(axes)}. Give each dynamic size, "
        f"as in --size {option}, or in Python sizes={argument}."
    )


def _make_plain_convolution(node: onnx.NodeProto) -> None:
    """Turn a `FusedConv` into a standard `Conv`, so that ONNX can infer its output's shape."""
    node.domain = ""
    node.op_type = node.op_type.removeprefix("Fused")
    del node.input[3:]  # Keep only the input, the weights and the bias.
    for index in reversed(range(len(node.attribute))):
        if node.attribute[index].name.startswith("activation"):
            del node.attribute[index]


def _as_call(
    node: onnx.NodeProto, input_shape: Sequence[int], weight_shape: Sequence[int], dtype: str
) -> tuple[Call, bool]:
    """Return a node as a call, and whether it pads the two sides of some axis differently.

    MIOpen pads both sides alike. So the call has the smaller of the two paddings, and we assume
    that the runtime makes up the difference by padding a copy of the input or cropping the output.
    """
    attributes = {item.name: helper.get_attribute_value(item) for item in node.attribute}
    is_transposed = node.op_type == "ConvTranspose"
    spatial_dim = len(input_shape) - 2
    stride = attributes.get("strides", [1] * spatial_dim)
    dilation = attributes.get("dilations", [1] * spatial_dim)
    pads = attributes.get("pads", [0] * 2 * spatial_dim)  # All the starts, then all the ends.
    output_padding = attributes.get("output_padding", [0] * spatial_dim)
    output_shape = attributes.get("output_shape")
    pads_to_same_size = attributes.get("auto_pad", b"").startswith(b"SAME")

    sizes, padding, is_uneven = [], [], False
    for axis, size in enumerate(input_shape[2:]):
        unpadded_filter = (weight_shape[axis + 2], 0, stride[axis], dilation[axis])
        sides = (pads[axis], pads[axis + spatial_dim])
        if is_transposed and (pads_to_same_size or output_shape is not None):
            # A transposed layer's padding crops its full output to the wanted size.
            stated_size = None if output_shape is None else output_shape[axis - spatial_dim]
            full_size = smallest_input(size, *unpadded_filter) + output_padding[axis]
            excess = full_size - (stated_size or size * stride[axis])
            if excess < 0:
                output_padding[axis] += -excess
            sides = _split_padding(excess)
        elif pads_to_same_size:
            output_size = -(-size // stride[axis])
            sides = _split_padding(smallest_input(output_size, *unpadded_filter) - size)
        difference = max(sides) - min(sides)
        padding.append(min(sides))
        sizes.append(size if is_transposed else size + difference)
        is_uneven = is_uneven or difference > 0

    call = Call(
        input_shape=(*input_shape[:2], *sizes),
        weight_shape=weight_shape,
        dtype=dtype,
        channels_last=(),
        stride=stride,
        padding=padding,
        dilation=dilation,
        transposed=is_transposed,
        output_padding=output_padding,
        groups=attributes.get("group", 1),
    )
    return call, is_uneven


def _split_padding(total: int) -> tuple[int, int]:
    """Divide padding between the two sides of an axis as evenly as possible."""
    total = max(total, 0)
    return total // 2, total - total // 2
