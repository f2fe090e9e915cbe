"""The convolutions in an ONNX file. The network is not run, and external weights are not opened."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import helper, inliner

from heurcache._runtime.files import StrPath, label, open_bytes
from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput
from heurcache.families.conv.convolution import MAX_SIZE
from heurcache.families.conv.keys import smallest_input
from heurcache.families.conv.problem import ConvProblem
from heurcache.workload.calls import Call, Tally
from heurcache.workload.onnx_shapes import Shapes, operator_of

MAX_BYTES = 2**31  # Protobuf's own limit. Larger networks keep their weights in other files.
MAX_NODES = 10**6  # With functions written out. A diffusion U-Net has about 10,000.
MAX_FUNCTION_DEPTH = 64

_READ = {("", "Conv"), ("", "ConvTranspose"), ("com.microsoft", "FusedConv")}


def read_onnx(
    path: StrPath, sizes: Mapping[str, Any]
) -> tuple[Mapping[ConvProblem, int], list[str]]:
    """Return the calls, and notes on them. Raises `InvalidInput`."""
    source, tally, content = label(path), Tally(), bytearray()
    with open_bytes(path) as stream:
        while len(content) <= MAX_BYTES and (block := stream.read(2**24)):
            content += block
    try:
        if len(content) > MAX_BYTES:
            raise InvalidInput(f"an ONNX file may take {MAX_BYTES:,} bytes")
        model = onnx.ModelProto.FromString(memoryview(content))
        content = bytearray()
        model = _without_functions(model)
        shapes = Shapes(model, _set_sizes(model.graph, sizes))
        _walk(model.graph, shapes, tally)
    except InvalidInput as error:
        raise InvalidInput(f"{source}: {error}") from error.__cause__
    except (
        *(ArithmeticError, DecodeError, LookupError, RuntimeError, TypeError, ValueError),
        onnx.checker.ValidationError,
    ) as error:
        raise InvalidInput(f"{source}: a damaged or cut ONNX file: {error}") from error
    counts, notes = tally.result(source)
    if not counts:
        raise InvalidInput("\n".join([f"{source}: no convolution in this ONNX file", *notes]))
    return counts, notes


def _without_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    bodies = {(one.domain, one.name, one.overload): one.node for one in model.functions}
    written_out: dict[tuple[str, str, str], int] = {}

    def count(nodes: Sequence[onnx.NodeProto], depth: int) -> int:
        if depth > MAX_FUNCTION_DEPTH:
            raise InvalidInput(f"its functions may nest {MAX_FUNCTION_DEPTH} deep")
        total = 0
        for node in nodes:
            key = (node.domain, node.op_type, node.overload)
            if key in bodies and key not in written_out:
                written_out[key] = count(bodies[key], depth + 1)
            total += written_out.get(key, 1)
            total += sum(count(one.node, depth + 1) for one in _graphs(node).values())
        return total

    if count(model.graph.node, 0) > MAX_NODES:
        raise InvalidInput(f"it may have {MAX_NODES:,} nodes, those of its functions included")
    return inliner.inline_local_functions(model) if bodies else model


def _set_sizes(graph: onnx.GraphProto, sizes: Mapping[str, Any]) -> dict[str, int]:
    """Fix the inputs' shapes, and return the size of each named axis."""
    weights = {one.name for one in graph.initializer}
    inputs = {
        one.name: one.type.tensor_type.shape for one in graph.input if one.name not in weights
    }
    names = {axis.dim_param for one in inputs.values() for axis in one.dim} - {""}
    named: dict[str, int] = {}
    for name, given in sizes.items():
        if name not in names and name not in inputs:
            known = brief([*sorted(names), *inputs])
            raise InvalidInput(f"no dynamic size or input is named {brief(name)}; it has {known}")
        numbers = _numbers(name, given)
        if name in names and len(numbers) == 1:
            named[name] = numbers[0]
            continue
        if name not in inputs:
            raise InvalidInput(f"the size {brief(name)} is one number, not {brief(given)}")
        axes = inputs[name].dim
        fixed = [axis.dim_value if axis.dim_value > 0 else None for axis in axes]
        if axes and (
            len(axes) != len(numbers)
            or any(size not in (None, number) for size, number in zip(fixed, numbers, strict=True))
        ):
            raise InvalidInput(f"the input {brief(name)} is {_spell(axes)}, not {brief(given)}")
        for axis, number in zip(axes or [axes.add() for _ in numbers], numbers, strict=True):
            if axis.dim_param:
                named[axis.dim_param] = number
            axis.dim_value = number
    return named


def _numbers(name: str, given: Any) -> list[int]:
    try:
        numbers = [operator.index(one) for one in (given if hasattr(given, "__len__") else [given])]
    except TypeError:
        numbers = []
    if not numbers or not all(1 <= one <= MAX_SIZE for one in numbers):
        raise InvalidInput(f"{brief(name)} must be whole numbers from 1, not {brief(given)}")
    return numbers


def _spell(axes: Any) -> str:
    sizes = (str(axis.dim_value) if axis.dim_value > 0 else axis.dim_param or "?" for axis in axes)
    return " x ".join(sizes) or "of any shape"


def _graphs(node: onnx.NodeProto) -> dict[str, onnx.GraphProto]:
    return {one.name: one.g for one in node.attribute if one.HasField("g")}


def _walk(
    graph: onnx.GraphProto,
    shapes: Shapes,
    tally: Tally,
    around: Sequence[onnx.GraphProto] = (),
    doubt: str = "",
    results: Sequence[str] = (),
) -> None:
    shapes.enter(graph)
    graphs = [*around, graph]
    for node in graph.node:
        inner = _graphs(node)
        if (node.domain, node.op_type) in _READ:
            x, weight = map(shapes.shape, node.input[:2])
            if x is None or weight is None:
                raise InvalidInput(_why_unknown(node, graphs[0], shapes))
            tally.add(_call(node, x, weight, shapes.dtype(node.input[0]), tally))
            if doubt:
                tally.remark(
                    f"within {doubt} counted once, since the data decide how often it runs"
                )
            node.domain, node.op_type = "", node.op_type.removeprefix("Fused")
            _drop_fused(node)
        elif "Conv" in node.op_type:
            tally.remark(f"of {operator_of(node)} passed over")
        if node.op_type == "If" and (condition := shapes.value(node.input[0])) is not None:
            branch = inner["then_branch" if condition.all() else "else_branch"]
            _walk(branch, shapes, tally, graphs, doubt, node.output)
        elif inner:
            for body in inner.values():
                outputs = node.output if node.op_type == "If" else ()
                _walk(body, shapes, tally, graphs, brief(node.op_type), outputs)
        else:
            shapes.infer(node)
    shapes.leave(zip((one.name for one in graph.output), results, strict=False))


def _drop_fused(node: onnx.NodeProto) -> None:
    """Leave a plain convolution, whose output's shape ONNX knows."""
    del node.input[3:]
    for index in reversed(range(len(node.attribute))):
        if node.attribute[index].name.startswith("activation"):
            del node.attribute[index]


def _why_unknown(node: onnx.NodeProto, graph: onnx.GraphProto, shapes: Shapes) -> str:
    for one in graph.input:
        if shapes.shape(one.name) is None:
            axes = one.type.tensor_type.shape.dim
            name = next((axis.dim_param for axis in axes if axis.dim_param), None)
            option, value = (f"{name}=8", 8) if name else (f"{one.name}=8x3x64x64", (8, 3, 64, 64))
            return (
                f"the input {brief(one.name)} is {_spell(axes)}. Give each dynamic size, as in "
                f"--size {option}, or in Python sizes={ ({name or one.name: value}) }."
            )
    if unknown := next(filter(None, map(shapes.lost_at.get, node.input[:2])), None):
        return (
            f"the shape that reaches {brief(node.name or node.output[0])} is lost at {unknown}, "
            "which is no standard operator. Give the file as it was exported, before a runtime "
            "optimised it."
        )
    return (
        f"the shape that reaches {brief(node.name or node.output[0])} cannot be worked out: it "
        "depends on data, or the sizes do not fit the network. Give a profiler trace or a log of "
        "a run instead."
    )


def _call(
    node: onnx.NodeProto, x: Sequence[int], weight: Sequence[int], dtype: str, tally: Tally
) -> Call:
    given = {one.name: helper.get_attribute_value(one) for one in node.attribute}
    transposed, rank = node.op_type == "ConvTranspose", len(x) - 2
    stride, dilation = (given.get(name, [1] * rank) for name in ("strides", "dilations"))
    pads, extra = given.get("pads", [0] * 2 * rank), given.get("output_padding", [0] * rank)
    same = given.get("auto_pad", b"").startswith(b"SAME")
    sizes, padding, uneven = list(x[2:]), [], False
    for axis, size in enumerate(sizes):
        geometry = (weight[axis + 2], 0, stride[axis], dilation[axis])
        sides = pads[axis], pads[axis + rank]
        total = None
        if transposed and (same or "output_shape" in given):
            wanted = given["output_shape"][axis - rank] if "output_shape" in given else None
            total = smallest_input(size, *geometry) + extra[axis] - (wanted or size * stride[axis])
            extra[axis] -= min(total, 0)
        elif same:
            total = smallest_input(-(-size // stride[axis]), *geometry) - size
        if total is not None:
            sides = max(total, 0) // 2, (max(total, 0) + 1) // 2
        padding.append(min(sides))
        uneven |= sides[0] != sides[1]
        if not transposed:  # MIOpen pads both sides alike, so the input is padded first.
            sizes[axis] += max(sides) - min(sides)
    if uneven:
        tally.remark("with uneven padding taken to pad or crop a copy; your runtime may differ")
    shape, groups = (*x[:2], *sizes), given.get("group", 1)
    return Call(shape, weight, dtype, (), stride, padding, dilation, transposed, extra, groups)
