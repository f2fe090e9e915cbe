"""For each operator that a model may use, a rule that gives the shapes of its results.

A rule does not check all of its operands. If they do not fit, it fails with an ordinary error such
as `ValueError` or `IndexError`, and `check_cost` refuses the graph.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from heurcache.errors import ModelCorrupt
from heurcache.onnx_graph.schema import DataType
from heurcache.onnx_graph.shapes import (
    MAX_RANK,
    MAX_TRACKED_INTEGERS,
    ROWS,
    Node,
    Shape,
    Value,
    element_count,
)

# Reading or writing one element costs, at worst, as much as this many multiply-adds.
WORK_PER_ELEMENT = 16
_INT32_MAX = 2**31 - 1


class Step:
    """A node with its operands. An optional operand that is left out is None.

    Writing the results is always counted. A rule records any further cost in `extra_work` (in
    multiply-adds) and `extra_elements`.
    """

    def __init__(self, node: Node, operands: list[Any]) -> None:
        self.node = node
        self.operands = operands
        self.attribute = node.attributes.get
        self.extra_work = 0
        self.extra_elements = 0

    def integers(self, position: int, name: bytes) -> Sequence[int]:
        """Return sizes or axes, which older opsets give as an attribute and newer as an operand."""
        if position >= len(self.operands) or self.operands[position] is None:
            return tuple(self.attribute(name, ()))
        integers: Sequence[int] | None = self.operands[position].integers
        if integers is None:
            raise node_error(self.node, f"computes its {name.decode()}, so its cost has no bound")
        return integers

    def axis(self) -> int:
        """Return the attribute `axis`, counted from the front of the first operand."""
        return _from_front(self.attribute(b"axis", 0), len(self.operands[0].shape))


def node_error(node: Node, fault: str) -> ModelCorrupt:
    return ModelCorrupt(f"it cannot be loaded: its {node.operator.decode()} node {fault}")


def _from_front(axis: int, rank: int) -> int:
    """Count a negative axis from the front. Raises `IndexError` if there is no such axis."""
    return range(rank)[axis]


def _broadcast(first: Shape, second: Shape) -> Shape:
    if len(first) < len(second):
        first, second = second, first
    extra_axes = len(first) - len(second)
    if first[extra_axes:] == second:
        return first
    pairs = list(zip(first[extra_axes:], second, strict=True))
    if any(a != b and a != 1 and b != 1 for a, b in pairs):
        raise ValueError
    return (*first[:extra_axes], *[b if a == 1 else a for a, b in pairs])


def _same_shape(step: Step) -> list[Value]:
    shape = step.operands[0].shape
    if len(step.node.outputs) > 1:
        # Further outputs are a mask or statistics, which are no larger than the first output.
        # They are not returned, so no later node may use them.
        step.extra_elements = (len(step.node.outputs) - 1) * element_count(shape)
    return [Value(shape)]


def _cast(step: Step) -> list[Value]:
    if step.attribute(b"to") == DataType.INT64:  # Known integers stay known.
        return step.operands[:1]
    return _same_shape(step)


def _elementwise(step: Step) -> list[Value]:
    shape = step.operands[0].shape
    for operand in step.operands[1:]:
        shape = _broadcast(shape, operand.shape)
    if len(step.operands) > 2:
        step.extra_work = WORK_PER_ELEMENT * element_count(shape) * (len(step.operands) - 2)
    left, right = step.operands[0].integers, step.operands[-1].integers
    if left and right and len(left) == len(right) == 1:
        return [Value(shape, _integer_result(step, left[0], right[0]))]
    return [Value(shape)]


def _integer_result(step: Step, a: int, b: int) -> list[int] | None:
    """Follow the arithmetic that exporters do on sizes and axes, where Python's agrees with it."""
    operator = step.node.operator
    if operator == b"Mul" and ROWS in (a, b) and 0 < min(a, b) <= _INT32_MAX:
        return [a * b]
    if max(abs(a), abs(b)) ** 2 > _INT32_MAX:  # The graph's arithmetic could overflow.
        return None
    if operator == b"Mul":
        return [a * b]
    if operator == b"Add":
        return [a + b]
    if operator == b"Sub":
        return [a - b]
    if operator == b"Div" and min(a, b) >= 0:
        return [a // b]
    if operator == b"Mod" and not step.attribute(b"fmod"):
        return [a % b]
    return None


def _matmul(step: Step) -> list[Value]:
    a, b = step.operands[0].shape, step.operands[1].shape
    # An operand that is a vector gives no axis to the result.
    rows = a[-2:-1]
    columns = b[-1:] if len(b) > 1 else ()
    shape = (*_broadcast(a[:-2], b[:-2]), *rows, *columns)
    step.extra_work = element_count((*shape, a[-1]))
    return [Value(shape)]


def _gemm(step: Step) -> list[Value]:
    a, b = step.operands[0].shape, step.operands[1].shape
    rows, depth = reversed(a) if step.attribute(b"transA") else a
    _, columns = reversed(b) if step.attribute(b"transB") else b
    step.extra_work = element_count((rows, depth, columns))
    return [Value((rows, columns))]


def _einsum(step: Step) -> list[Value]:
    equation = step.node.attributes[b"equation"].decode().replace(" ", "")
    terms, arrow, result = equation.partition("->")
    lengths: dict[str, int] = {}
    # The axes that an ellipsis covers are labelled with digits, and the last of them is always 0.
    longest_ellipsis = ""
    for term, operand in zip(terms.split(","), step.operands, strict=True):
        ellipsis = ""
        if "..." in term:
            covered_axes = len(operand.shape) - (len(term) - len("..."))
            ellipsis = "76543210"[MAX_RANK - covered_axes :]
        longest_ellipsis = max(longest_ellipsis, ellipsis, key=len)
        for label, length in zip(term.replace("...", ellipsis), operand.shape, strict=True):
            (lengths[label],) = _broadcast((lengths.get(label, 1),), (length,))
    if not arrow:  # The result then has the labels that occur once, in alphabetical order.
        unrepeated = [label for label in lengths if terms.count(label) == 1]
        result = "..." + "".join(sorted(unrepeated, key=str.swapcase))
    combinations = element_count(lengths.values())
    step.extra_work = WORK_PER_ELEMENT * combinations * len(step.operands)
    if len(step.operands) > 2:  # An intermediate product may have every axis.
        step.extra_elements = combinations
    return [Value(tuple(lengths[label] for label in result.replace("...", longest_ellipsis)))]


def _reduce(step: Step) -> list[Value]:
    shape = step.operands[0].shape
    step.extra_work = WORK_PER_ELEMENT * element_count(shape)
    axes = [step.axis()] if b"Arg" in step.node.operator else step.integers(1, b"axes")
    if not axes and not step.attribute(b"noop_with_empty_axes"):
        axes = range(len(shape))
    reduced = {_from_front(axis, len(shape)) for axis in axes}
    if step.attribute(b"keepdims", 1) == 1:
        return [Value(tuple(1 if axis in reduced else length for axis, length in enumerate(shape)))]
    return [Value(tuple(length for axis, length in enumerate(shape) if axis not in reduced))]


def _gather(step: Step) -> list[Value]:
    data, indices = step.operands
    axis = step.axis()
    picked = None
    if data.integers and indices.integers:
        picked = [data.integers[index] for index in indices.integers]
    return [Value((*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :]), picked)]


def _concat(step: Step) -> list[Value]:
    parts, axis = step.operands, step.axis()
    length = sum([part.shape[axis] for part in parts])
    other_axes = {(*part.shape[:axis], *part.shape[axis + 1 :]) for part in parts}
    if len(other_axes) > 1:
        raise ValueError
    integers = None
    if length <= MAX_TRACKED_INTEGERS and all(part.integers is not None for part in parts):
        integers = [integer for part in parts for integer in part.integers]
    shape = parts[0].shape
    return [Value((*shape[:axis], length, *shape[axis + 1 :]), integers)]


def _slice(step: Step) -> list[Value]:
    shape, integers = list(step.operands[0].shape), step.operands[0].integers
    starts, ends = step.integers(1, b"starts"), step.integers(2, b"ends")
    axes = step.integers(3, b"axes") or range(len(starts))
    strides = step.integers(4, b"steps") or [1] * len(starts)
    for axis, start, end, stride in zip(axes, starts, ends, strides, strict=True):
        length = shape[axis]
        # Exporters write "to the end" as the largest int32 or int64.
        reaches_end = end == length or _INT32_MAX <= end < ROWS
        if start == 0 and stride == 1 and reaches_end:
            continue
        if max(length, start, end, stride) >= ROWS:
            raise node_error(step.node, "slices by rows, which must each be on their own")
        if stride < 0 and (start < -length or end >= _INT32_MAX):
            raise ValueError  # Python's slices differ from ONNX's here.
        shape[axis] = len(range(length)[start:end:stride])
        if integers:
            integers = integers[start:end:stride]
    return [Value(tuple(shape), integers)]


def _split(step: Step) -> list[Value]:
    shape, axis, count = step.operands[0].shape, step.axis(), len(step.node.outputs)
    even_length = (shape[axis] + count - 1) // count
    lengths = step.integers(1, b"split")
    if not lengths:  # The parts are then equal, except that the last may be shorter.
        lengths = [*[even_length] * (count - 1), shape[axis] - even_length * (count - 1)]
    if min(lengths) < 0 or sum(lengths) != shape[axis]:
        raise ValueError
    return [Value((*shape[:axis], length, *shape[axis + 1 :])) for length in lengths]


def _reshape(step: Step) -> list[Value]:
    shape, wanted = step.operands[0].shape, list(step.integers(1, b"shape"))
    if len(wanted) > MAX_RANK:
        raise ValueError
    if not step.attribute(b"allowzero"):  # A length of 0 then copies the operand's length.
        wanted = [length or shape[axis] for axis, length in enumerate(wanted)]
    if -1 in wanted:
        product_of_others = -math.prod(wanted)
        wanted[wanted.index(-1)] = math.prod(shape) // product_of_others
    if min(wanted, default=0) < 0 or math.prod(wanted) != math.prod(shape):
        raise ValueError
    return _with_shape(step, wanted)


def _flatten(step: Step) -> list[Value]:
    shape, axis = step.operands[0].shape, step.attribute(b"axis", 1)
    return [Value((math.prod(shape[:axis]), math.prod(shape[axis:])))]


def _squeeze(step: Step) -> list[Value]:
    shape = step.operands[0].shape
    dropped = {_from_front(axis, len(shape)) for axis in step.integers(1, b"axes")}
    if not dropped:
        if max(shape, default=0) >= ROWS:
            raise node_error(step.node, "names no axes, so it would drop that of a single row")
        dropped = {axis for axis, length in enumerate(shape) if length == 1}
    return _with_shape(step, [length for axis, length in enumerate(shape) if axis not in dropped])


def _unsqueeze(step: Step) -> list[Value]:
    shape, axes = list(step.operands[0].shape), step.integers(1, b"axes")
    new_rank = len(shape) + len(axes)
    for axis in sorted(_from_front(axis, new_rank) for axis in axes):
        shape.insert(axis, 1)
    return _with_shape(step, shape)


def _with_shape(step: Step, shape: Sequence[int]) -> list[Value]:
    """Return the first operand in a new shape. Only a scalar or a list keeps its known contents."""
    return [Value(tuple(shape), step.operands[0].integers if len(shape) < 2 else None)]


def _transpose(step: Step) -> list[Value]:
    shape = step.operands[0].shape
    order = step.attribute(b"perm") or reversed(range(len(shape)))
    return [Value(tuple(shape[axis] for axis in order))]


def _shape(step: Step) -> list[Value]:
    lengths = step.operands[0].shape[step.attribute(b"start") : step.attribute(b"end")]
    return [Value((len(lengths),), lengths)]


def _constant(step: Step) -> list[Value]:
    ((name, value),) = step.node.attributes.items()
    if isinstance(value, Value):
        return [value]
    if name == b"value_int":
        return [Value((), [int(value)])]
    if name == b"value_float":
        return [Value(())]
    return [Value((len(value),), value if name == b"value_ints" else None)]


_SAME_SHAPE_OPERATORS = b"""
    Abs BatchNormalization CastLike Ceil Celu Clip Cos CumSum DequantizeLinear Dropout Elu Erf Exp
    Floor Gelu HardSigmoid HardSwish IsNaN LayerNormalization LeakyRelu Log LogSoftmax
    LpNormalization Mish Neg Not Reciprocal Relu Round Selu Sigmoid Sign Sin Softmax Softplus
    Softsign Sqrt Tanh"""
_ELEMENTWISE_OPERATORS = b"""
    Add And Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mod Mul Or PRelu Pow Sub
    Sum Where Xor"""
_REDUCING_OPERATORS = b"""
    ArgMax ArgMin ReduceL1 ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare"""

# Every operator that a model may use. None of them loops, draws random numbers, or makes a tensor
# from nothing but a statement of its size.
RULES: dict[bytes, Callable[[Step], list[Value]]] = {
    **dict.fromkeys(_SAME_SHAPE_OPERATORS.split(), _same_shape),
    **dict.fromkeys(_ELEMENTWISE_OPERATORS.split(), _elementwise),
    **dict.fromkeys(_REDUCING_OPERATORS.split(), _reduce),
    b"Cast": _cast,
    b"Concat": _concat,
    b"Constant": _constant,
    b"Einsum": _einsum,
    b"Flatten": _flatten,
    b"Gather": _gather,
    b"GatherElements": lambda step: [Value(step.operands[1].shape)],
    b"Gemm": _gemm,
    b"Identity": lambda step: step.operands[:1],
    b"MatMul": _matmul,
    b"Reshape": _reshape,
    b"Shape": _shape,
    b"Slice": _slice,
    b"Split": _split,
    b"Squeeze": _squeeze,
    b"Transpose": _transpose,
    b"Unsqueeze": _unsqueeze,
}
