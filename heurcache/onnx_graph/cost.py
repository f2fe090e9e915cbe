"""A bound on the memory and time of a graph, from the shapes of its values. Nothing is run.

The number of rows is unknown, so sizes are polynomials in it. They are held as plain integers, in
which `ROWS`, far above any real size, stands for that number: each power of it is one coefficient.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from heurcache._runtime.text import brief
from heurcache.errors import ModelCorrupt

# `Session` gives a graph no more rows than this in one run, and the limits are for such a run.
ROWS_AT_ONCE = 256
MAX_VALUES = 2**26  # All that it computes, as if none were freed.
MAX_WORK = 2**32  # In multiply-adds.
MAX_WIDTH = 2**14  # Of a row of an output, since those of all candidates are kept.
MAX_RANK = 8
MOST_FOLLOWED = 4096  # The longest list of integers that can give sizes or axes.

ROWS = 2**256
_VALUE_WORK = 16  # What reading or writing a value costs, at worst, in multiply-adds.
_INT32_MAX = 2**31 - 1
_INT64 = 7

Shape = tuple[int, ...]


class Value(NamedTuple):
    """`numbers` are its contents, where it is a short list of integers that is known at load."""

    shape: Shape
    numbers: Sequence[int] | None = None


class Node(NamedTuple):
    operator: bytes
    inputs: list[bytes]  # An optional one that is left out has no name.
    outputs: list[bytes]
    attributes: dict[bytes, Any]


def check_cost(given: Mapping[bytes, Value], nodes: Iterable[Node], outputs: list[bytes]) -> None:
    """Raise `ModelCorrupt` if the graph could pass a limit, or if there is no telling."""
    known, values, work = dict(given), 0, 0
    for node in nodes:
        try:
            step = _Step(node, [known[name] if name else None for name in node.inputs])
        except KeyError as error:
            raise _refusal(node, f"needs {_named(error.args[0])}, which is not given") from None
        try:
            results = RULES[node.operator](step)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            raise _refusal(node, "has operands or attributes that do not fit") from None
        for name, result in zip(node.outputs, results, strict=False):
            if name in known or len(result.shape) > MAX_RANK:
                raise _refusal(node, f"repeats a name, or gives more than {MAX_RANK} dimensions")
            if name:
                known[name] = result
            values += (size := _size(result.shape))
            work += _VALUE_WORK * size
        values += step.scratch
        work += step.work
        if values > MAX_VALUES or work > MAX_WORK:
            what = f"{values:,} values" if values > MAX_VALUES else f"{work:,} multiply-adds"
            raise ModelCorrupt(
                f"it is too costly: by its {node.operator.decode()} node it computes {what} for "
                f"{ROWS_AT_ONCE} rows. The limits are {MAX_VALUES:,} values and {MAX_WORK:,} "
                "multiply-adds."
            )
    for name in outputs:
        if name in known and _size(known[name].shape[1:]) > MAX_WIDTH:
            raise ModelCorrupt(f"its output {_named(name)} is more than {MAX_WIDTH:,} wide")


def _size(shape: Iterable[int]) -> int:
    """Return the values in a run of `ROWS_AT_ONCE`. An empty axis does not excuse the others."""
    size = 1
    for length in shape:
        if length >= ROWS:
            length = ROWS_AT_ONCE if length == ROWS else _evaluated(length)
        size *= length or 1
    return size


def _evaluated(length: int) -> int:
    return length and length % ROWS + ROWS_AT_ONCE * _evaluated(length // ROWS)


def _named(name: bytes) -> str:
    return brief(str(name, "utf-8", "replace"))


def _refusal(node: Node, fault: str) -> ModelCorrupt:
    return ModelCorrupt(f"it cannot be loaded: its {node.operator.decode()} node {fault}")


class _Step:
    """A node with its operands. Its rule returns the results, and notes any further cost here."""

    work = scratch = 0

    def __init__(self, node: Node, operands: list[Any]) -> None:
        self.node, self.operands, self.option = node, operands, node.attributes.get

    def numbers(self, place: int, name: bytes) -> Sequence[int]:
        """Return sizes or axes, which older opsets give as an attribute and newer as an input."""
        if place >= len(self.operands) or self.operands[place] is None:
            return tuple(self.option(name, ()))
        numbers: Sequence[int] | None = self.operands[place].numbers
        if numbers is None:
            raise _refusal(self.node, f"computes its {name.decode()}, so its cost has no bound")
        return numbers

    def axis(self, default: int) -> int:
        """Return the attribute `axis`, counted from the front of the first operand."""
        axis: int = range(len(self.operands[0].shape))[self.option(b"axis", default)]
        return axis


def _broadcast(first: Shape, second: Shape) -> Shape:
    if len(first) < len(second):
        first, second = second, first
    extra = len(first) - len(second)
    if first[extra:] == second:
        return first
    pairs = list(zip(first[extra:], second, strict=True))
    if any(a != b and a != 1 and b != 1 for a, b in pairs):
        raise ValueError
    return (*first[:extra], *[b if a == 1 else a for a, b in pairs])


def _alike(step: _Step) -> list[Value]:
    if (
        len(step.node.outputs) > 1
    ):  # A mask or statistics: no larger, and no later node may use them.
        step.scratch = (len(step.node.outputs) - 1) * _size(step.operands[0].shape)
    return [Value(step.operands[0].shape)]


def _cast(step: _Step) -> list[Value]:
    return step.operands[:1] if step.option(b"to") == _INT64 else _alike(step)


def _elementwise(step: _Step) -> list[Value]:
    shape, numbers = step.operands[0]
    for other in step.operands[1:]:
        shape = _broadcast(shape, other.shape)
    if len(step.operands) > 2:
        step.work = _VALUE_WORK * _size(shape) * (len(step.operands) - 2)
    others = step.operands[-1].numbers
    if numbers and others and len(numbers) == len(others) == 1:
        return [Value(shape, _worked_out(step, numbers[0], others[0]))]
    return [Value(shape)]


def _worked_out(step: _Step, a: int, b: int) -> list[int] | None:
    """Follow exporters' arithmetic on sizes and axes, where Python's gives the same."""
    kind, small = step.node.operator, max(abs(a), abs(b)) ** 2 <= _INT32_MAX
    if kind == b"Mul" and (small or (ROWS in (a, b) and 0 < min(a, b) <= _INT32_MAX)):
        return [a * b]
    if small and kind in (b"Add", b"Sub"):
        return [a + b if kind == b"Add" else a - b]
    if small and kind == b"Div" and min(a, b) >= 0:
        return [a // b]
    return [a % b] if small and kind == b"Mod" and not step.option(b"fmod") else None


def _matmul(step: _Step) -> list[Value]:
    a, b = step.operands[0].shape, step.operands[1].shape
    shape = (*_broadcast(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))
    step.work = _size((*shape, a[-1]))
    return [Value(shape)]


def _gemm(step: _Step) -> list[Value]:
    rows, depth = step.operands[0].shape[:: -1 if step.option(b"transA") else 1]
    _, columns = step.operands[1].shape[:: -1 if step.option(b"transB") else 1]
    step.work = _size((rows, depth, columns))
    return [Value((rows, columns))]


def _einsum(step: _Step) -> list[Value]:
    terms, arrow, result = (
        step.node.attributes[b"equation"].decode().replace(" ", "").partition("->")
    )
    lengths: dict[str, int] = {}
    most = ""  # Digits stand for the axes of an ellipsis.
    for term, operand in zip(terms.split(","), step.operands, strict=True):
        digits = "76543210"[MAX_RANK - len(operand.shape) + len(term) - 3 :] * ("..." in term)
        most = max(most, digits)
        for label, length in zip(term.replace("...", digits), operand.shape, strict=True):
            (lengths[label],) = _broadcast((lengths.get(label, 1),), (length,))
    if not arrow:
        once = [one for one in lengths if terms.count(one) == 1]
        result = "..." + "".join(sorted(once, key=str.swapcase))
    step.work = _VALUE_WORK * _size(lengths.values()) * len(step.operands)
    step.scratch = _size(lengths.values()) * (len(step.operands) > 2)
    return [Value(tuple(lengths[label] for label in result.replace("...", most)))]


def _reduce(step: _Step) -> list[Value]:
    shape = step.operands[0].shape
    step.work = _VALUE_WORK * _size(shape)
    every = range(len(shape))
    axes = [step.axis(0)] if b"Arg" in step.node.operator else step.numbers(1, b"axes")
    gone = {every[axis] for axis in axes} if axes or step.option(b"noop_with_empty_axes") else every
    if step.option(b"keepdims", 1) == 1:
        return [Value(tuple(1 if axis in gone else shape[axis] for axis in every))]
    return [Value(tuple(shape[axis] for axis in every if axis not in gone))]


def _gather(step: _Step) -> list[Value]:
    (shape, numbers), (inner, places), axis = *step.operands, step.axis(0)
    picked = [numbers[place] for place in places] if numbers and places else None
    return [Value((*shape[:axis], *inner, *shape[axis + 1 :]), picked)]


def _concat(step: _Step) -> list[Value]:
    shape, axis = step.operands[0].shape, step.axis(0)
    length = sum([one.shape[axis] for one in step.operands])
    others = {(*one.shape[:axis], *one.shape[axis + 1 :]) for one in step.operands}
    if len(others) > 1:
        raise ValueError
    numbers = None
    if length <= MOST_FOLLOWED and all(one.numbers is not None for one in step.operands):
        numbers = [number for one in step.operands for number in one.numbers]
    return [Value((*shape[:axis], length, *shape[axis + 1 :]), numbers)]


def _slice(step: _Step) -> list[Value]:
    shape, numbers = list(step.operands[0].shape), step.operands[0].numbers
    starts, ends = step.numbers(1, b"starts"), step.numbers(2, b"ends")
    axes = step.numbers(3, b"axes") or range(len(starts))
    strides = step.numbers(4, b"steps") or [1] * len(starts)
    for axis, start, end, stride in zip(axes, starts, ends, strides, strict=True):
        length = shape[axis]
        if (start, stride) == (0, 1) and (end == length or _INT32_MAX <= end < ROWS):
            continue
        if max(length, start, end, stride) >= ROWS:
            raise _refusal(step.node, "slices by rows, which must each be on their own")
        if stride < 0 and (start < -length or end >= _INT32_MAX):  # Python would differ here.
            raise ValueError
        shape[axis] = len(range(length)[start:end:stride])
        numbers = numbers and numbers[start:end:stride]
    return [Value(tuple(shape), numbers)]


def _split(step: _Step) -> list[Value]:
    shape, axis, count = step.operands[0].shape, step.axis(0), len(step.node.outputs)
    each = -(-shape[axis] // count)
    parts = step.numbers(1, b"split") or [*[each] * (count - 1), shape[axis] - each * (count - 1)]
    if min(parts) < 0 or sum(parts) != shape[axis]:
        raise ValueError
    return [Value((*shape[:axis], part, *shape[axis + 1 :])) for part in parts]


def _reshape(step: _Step) -> list[Value]:
    shape, wanted = step.operands[0].shape, list(step.numbers(1, b"shape"))
    if len(wanted) > MAX_RANK:
        raise ValueError
    if not step.option(b"allowzero"):
        wanted = [length or shape[axis] for axis, length in enumerate(wanted)]
    if -1 in wanted:
        wanted[wanted.index(-1)] = math.prod(shape) // -math.prod(wanted)
    if min(wanted, default=0) < 0 or math.prod(wanted) != math.prod(shape):
        raise ValueError
    return _shaped(step, wanted)


def _flatten(step: _Step) -> list[Value]:
    shape, axis = step.operands[0].shape, step.option(b"axis", 1)
    return [Value((math.prod(shape[:axis]), math.prod(shape[axis:])))]


def _squeeze(step: _Step) -> list[Value]:
    shape = step.operands[0].shape
    gone = {range(len(shape))[axis] for axis in step.numbers(1, b"axes")}
    if not gone and max(shape, default=0) >= ROWS:
        raise _refusal(step.node, "names no axes, so it would drop that of a single row")
    gone = gone or {axis for axis, length in enumerate(shape) if length == 1}
    return _shaped(step, [length for axis, length in enumerate(shape) if axis not in gone])


def _unsqueeze(step: _Step) -> list[Value]:
    shape, axes = list(step.operands[0].shape), step.numbers(1, b"axes")
    for axis in sorted(range(len(shape) + len(axes))[axis] for axis in axes):
        shape.insert(axis, 1)
    return _shaped(step, shape)


def _shaped(step: _Step, shape: Sequence[int]) -> list[Value]:
    return [Value(tuple(shape), step.operands[0].numbers if len(shape) < 2 else None)]


def _transpose(step: _Step) -> list[Value]:
    shape = step.operands[0].shape
    order = step.option(b"perm") or range(len(shape))[::-1]
    return [Value(tuple(shape[axis] for axis in order))]


def _shape(step: _Step) -> list[Value]:
    lengths = step.operands[0].shape[step.option(b"start") : step.option(b"end")]
    return [Value((len(lengths),), lengths)]


def _constant(step: _Step) -> list[Value]:
    ((name, value),) = step.node.attributes.items()
    if isinstance(value, Value):
        return [value]
    if name == b"value_int":
        return [Value((), [int(value)])]
    if name == b"value_float":
        return [Value(())]
    return [Value((len(value),), value if name == b"value_ints" else None)]


_BY_RULE: dict[Callable[[_Step], list[Value]], bytes] = {
    _alike: b"""Abs BatchNormalization CastLike Ceil Celu Clip Cos CumSum DequantizeLinear Dropout
        Elu Erf Exp Floor Gelu HardSigmoid HardSwish IsNaN LayerNormalization LeakyRelu Log
        LogSoftmax LpNormalization Mish Neg Not Reciprocal Relu Round Selu Sigmoid Sign Sin Softmax
        Softplus Softsign Sqrt Tanh""",
    _elementwise: b"""Add And Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mod Mul
        Or PRelu Pow Sub Sum Where Xor""",
    _reduce: b"""ArgMax ArgMin ReduceL1 ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin
        ReduceProd ReduceSum ReduceSumSquare""",
}
# Every operator that a model may use. None loops, draws random numbers, or makes a tensor from a
# mere statement of its size.
RULES: dict[bytes, Callable[[_Step], list[Value]]] = {
    **{name: rule for rule, names in _BY_RULE.items() for name in names.split()},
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
