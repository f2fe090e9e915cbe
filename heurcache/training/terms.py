"""Arithmetic on matrices that writes ONNX nodes, through `GraphBuilder`, instead of computing.

Features are written once, as functions of `Term`s. Training runs them as a graph, and the model's
file holds the same nodes, so the features in training and in ranking cannot differ.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from heurcache._runtime.arrays import Floats
from heurcache.onnx_graph.builder import GraphBuilder
from heurcache.onnx_graph.session import Session

Doubles = NDArray[np.float64]

# A feature is clipped once it leaves its range in training by more than this share of that range.
_RANGE_MARGIN = 0.5
# A feature that barely varied in training must not be magnified when it does vary later.
_MIN_DEVIATION = 0.5
# A feature whose standard deviation is no more than this counts as a constant.
_CONSTANT_DEVIATION = 1e-4
# Two features count as copies if their standardised values agree to this many decimals.
_COPY_DECIMALS = 3


class Term:
    """A float32 matrix in a graph, with one row for each item.

    Each operation adds nodes to the graph and returns a term for the result. The other operand may
    be a term, a number or an array. Indexing picks columns.
    """

    def __init__(self, graph: GraphBuilder, name: str) -> None:
        self.graph = graph
        self.name = name

    def apply(self, operator: str, *operands: Any, **attributes: Any) -> "Term":
        """Add a node of any ONNX operator, with this term as its first input."""
        others = [operand.name if isinstance(operand, Term) else operand for operand in operands]
        return Term(self.graph, self.graph.node(operator, self.name, *others, **attributes))

    def __getitem__(self, columns: int | Sequence[int]) -> "Term":
        return self.apply("Gather", self.graph.integers(np.atleast_1d(columns)), axis=1)

    def __add__(self, other: Any) -> "Term":
        return self.apply("Add", other)

    def __sub__(self, other: Any) -> "Term":
        return self.apply("Sub", other)

    def __mul__(self, other: Any) -> "Term":
        return self.apply("Mul", other)

    def __truediv__(self, other: Any) -> "Term":
        return self.apply("Div", other)

    def __rtruediv__(self, other: Any) -> "Term":
        return Term(self.graph, self.graph.node("Div", other, self.name))

    def span(self, start: int, stop: int) -> "Term":
        """Return the columns from `start` up to, but not including, `stop`."""
        integers = self.graph.integers
        return self.apply("Slice", integers([start]), integers([stop]), integers([1]))

    def split(self, widths: Sequence[int]) -> list["Term"]:
        """Cut the columns into consecutive parts of these widths."""
        return [Term(self.graph, name) for name in self.graph.split(self.name, widths)]

    def clip(self, low: Any, high: Any) -> "Term":
        return self.at_least(low).at_most(high)

    def ceil(self) -> "Term":
        return self.apply("Ceil")

    def floor(self) -> "Term":
        return self.apply("Floor")

    def log2(self) -> "Term":
        return self.apply("Log") * (1 / math.log(2))

    def at_least(self, other: Any) -> "Term":
        return self.apply("Max", other)

    def at_most(self, other: Any) -> "Term":
        return self.apply("Min", other)

    def exceeds(self, other: Any) -> "Term":
        """Return 1 where this term is greater than `other`, and 0 elsewhere."""
        return self.apply("Sub", other).apply("Sign").apply("Relu")

    def dense(self, weight: Any, bias: Any) -> "Term":
        """Return `self @ weight + bias`."""
        return Term(self.graph, self.graph.dense(self.name, weight, bias))


class Linear(Term):
    """A term that is held as `sum(source @ weights[source]) + bias`, over some other terms.

    On a few rows, a node takes longer to start than to compute. So picking columns, joining, adding
    and scaling add no nodes here, and only change the weights. The matrix product is written when
    another operation first asks for this term's `name`.

    The sources must be finite, because a weight of zero does not cancel an infinity or a NaN.
    """

    def __init__(self, graph: GraphBuilder, weights: Mapping[str, Doubles], bias: Doubles) -> None:
        self.graph = graph
        self.weights = weights
        self.bias = bias

    @classmethod
    def of(cls, term: Term, width: int) -> "Linear":
        """Wrap a term that has `width` columns."""
        return cls(term.graph, {term.name: np.eye(width)}, np.zeros(width))

    @cached_property
    def name(self) -> str:  # type: ignore[override]
        """Write the nodes that compute this term, the first time that it is needed."""
        nonzero = {source: weight for source, weight in self.weights.items() if weight.any()}
        # Even a constant needs a source, from which it takes its number of rows.
        used = nonzero or self.weights
        if len(used) > 2:  # A Concat and one Gemm are then fewer nodes than a Gemm for each.
            used = {self.graph.node("Concat", *used, axis=1): np.vstack(list(used.values()))}
        total: Any = self.bias
        for source, weight in used.items():
            total = self.graph.node("Gemm", source, weight, total)
        return str(total)

    def __len__(self) -> int:
        return len(self.bias)

    def __getitem__(self, columns: int | Sequence[int]) -> "Linear":
        indexes = np.atleast_1d(np.array(columns, int))
        return self._mapped(lambda array: array[..., indexes])

    def __add__(self, other: Any) -> "Linear":
        """Add another `Linear` or a constant. A plain `Term` cannot be added."""
        if not isinstance(other, Linear):
            other = Linear(self.graph, {}, np.atleast_1d(other))
        bias = self.bias + other.bias
        weights: dict[str, Doubles] = {}
        for name, weight in (*self.weights.items(), *other.weights.items()):
            weights[name] = weights.get(name, np.zeros(len(bias))) + weight
        return Linear(self.graph, weights, bias)

    def __sub__(self, other: Any) -> "Linear":
        return self + (other if isinstance(other, Linear) else np.asarray(other)) * -1

    def __mul__(self, factor: Any) -> "Linear":
        return self._mapped(lambda array: array * factor)

    def __truediv__(self, divisor: Any) -> "Linear":
        return self._mapped(lambda array: array / divisor)

    def dense(self, weight: Any, bias: Any) -> "Linear":
        product = self._mapped(lambda array: array @ weight)
        return Linear(self.graph, product.weights, product.bias + bias)

    def clip(self, low: Any, high: Any) -> "Linear":
        """Clip by mapping the bounds to 0 and 1, where a HardSigmoid clips, and mapping them back.

        onnxruntime runs a matrix product and the HardSigmoid that follows it as one node.
        """
        width = np.subtract(high, low)
        unit = ((self - low) / width).apply("HardSigmoid", alpha=1.0, beta=0.0)
        return Linear.of(unit, len(self)).dense(np.eye(len(self)) * width, low)

    def log_within(self, low: float, high: float) -> "Linear":
        """Clip to these bounds, and return the logarithm to base 2."""
        return Linear.of(self.apply("Clip", low, high).apply("Log"), len(self)) / math.log(2)

    def _mapped(self, change: Callable[[Doubles], Doubles]) -> "Linear":
        """Apply the same linear change to every weight and to the bias."""
        weights = {name: change(weight) for name, weight in self.weights.items()}
        return Linear(self.graph, weights, change(self.bias))


def join(terms: Sequence[Term]) -> Term:
    """Put the columns of several terms side by side."""
    sums = [term for term in terms if isinstance(term, Linear)]
    if len(sums) == len(terms):
        return join_sums(sums)
    return terms[0].apply("Concat", *terms[1:], axis=1)


def join_sums(sums: Sequence[Linear]) -> Linear:
    """Put the columns of several `Linear` terms side by side, which adds no node."""
    source_widths = {name: len(weight) for part in sums for name, weight in part.weights.items()}
    weights = {}
    for name, source_width in source_widths.items():
        blocks = [part.weights.get(name, np.zeros((source_width, len(part)))) for part in sums]
        weights[name] = np.hstack(blocks)
    return Linear(sums[0].graph, weights, np.concatenate([part.bias for part in sums]))


def clip_each(parts: Sequence[tuple[Linear, float, float]]) -> list[Linear]:
    """Clip each (term, low, high) to its own bounds, using one node for them all."""
    sums, lows, highs = zip(*parts, strict=True)
    widths = list(map(len, sums))
    clipped = join_sums(sums).clip(np.repeat(lows, widths), np.repeat(highs, widths))
    return [clipped[range(start, stop)] for start, stop in pairwise(accumulate(widths, initial=0))]


def write_graph(body: Callable[..., Sequence[Term]], **widths: int) -> bytes:
    """Return the serialised graph that applies `body` to inputs of these names and widths."""
    graph = GraphBuilder()
    outputs = body(*(Term(graph, graph.input(name, width)) for name, width in widths.items()))
    return graph.finish([output.name for output in outputs])


def compiled(body: Callable[..., Term], **widths: int) -> Callable[..., Floats]:
    """Return `body` as a function of numpy matrices, which runs its graph under onnxruntime."""
    session = Session(write_graph(lambda *terms: [body(*terms)], **widths), "a feature graph")
    return lambda *matrices: session.run(*matrices)[0]


class Scaled:
    """The features that `derive` computes, standardised by their values on `samples`.

    A feature that is constant on the samples, or is a copy of an earlier feature, is dropped. The
    others are clipped to a little more than their range, centred and scaled.

    Call this object on terms to write its nodes, or call `compute` on numpy matrices.
    """

    def __init__(self, derive: Callable[..., Term], *samples: Floats) -> None:
        self._derive = derive
        widths = {f"rows{number}": rows.shape[1] for number, rows in enumerate(samples)}
        values = compiled(derive, **widths)(*samples).astype(np.float64)
        mean, deviation = values.mean(axis=0), values.std(axis=0)
        self._kept = kept = _distinct_columns(values, mean, deviation)
        low, high = values.min(axis=0)[kept], values.max(axis=0)[kept]
        margin = _RANGE_MARGIN * np.where(high > low, high - low, 1)
        self._bounds = low - margin, high + margin
        self._mean = mean[kept]
        self._deviation = np.maximum(deviation[kept], _MIN_DEVIATION)
        self.width = len(kept)
        self.compute = compiled(self, **widths)

    def __call__(self, *rows: Term) -> Term:
        return self.of(self._derive(*rows))

    def of(self, derived: Term) -> Term:
        """Standardise features that `derive` has already computed."""
        scaled: Term = (derived[self._kept].clip(*self._bounds) - self._mean) / self._deviation
        return scaled


def _distinct_columns(values: Doubles, mean: Doubles, deviation: Doubles) -> list[int]:
    """Return the columns that vary and copy no earlier one. If none varies, return column 0."""
    standardised = (values - mean) / np.maximum(deviation, _CONSTANT_DEVIATION)
    # Adding zero turns -0.0 into 0.0, so that equal columns have equal bytes.
    columns = np.round(standardised, _COPY_DECIMALS).T + 0.0
    first_with_content: dict[bytes, int] = {}
    for index in np.flatnonzero(deviation > _CONSTANT_DEVIATION).tolist():
        first_with_content.setdefault(columns[index].tobytes(), index)
    return list(first_with_content.values()) or [0]
