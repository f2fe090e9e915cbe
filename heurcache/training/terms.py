"""Arithmetic that writes ONNX. Training runs the same graphs as ranking, so they cannot differ."""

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

# A feature may leave its range in training by this share of the range, and is then held.
_REACH = 0.5
_LEAST_SPREAD = 0.5


class Term:
    """A float32 matrix in a graph, one row an item. Operands may be terms, numbers or arrays."""

    def __init__(self, graph: GraphBuilder, name: str) -> None:
        self.graph, self.name = graph, name

    def apply(self, operator: str, *operands: Any, **attributes: Any) -> "Term":
        names = [one.name if isinstance(one, Term) else one for one in operands]
        return Term(self.graph, self.graph.node(operator, self.name, *names, **attributes))

    def __getitem__(self, columns: int | Sequence[int]) -> "Term":
        places = self.graph.constant(np.atleast_1d(columns), dtype=np.int64)
        return self.apply("Gather", places, axis=1)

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
        bounds = [self.graph.constant([bound], dtype=np.int64) for bound in (start, stop, 1)]
        return self.apply("Slice", *bounds)

    def split(self, widths: Sequence[int]) -> list["Term"]:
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
        """1 where it does, else 0."""
        return self.apply("Sub", other).apply("Sign").apply("Relu")

    def dense(self, weight: Any, bias: Any) -> "Term":
        return Term(self.graph, self.graph.dense(self.name, weight, bias))


class Linear(Term):
    """Columns that are weighted sums of other terms' columns. They must all be finite.

    A node takes longer to start than to run on a few rows. So picking, joining, adding and scaling
    add none here: they fold into one product, which is written when something else needs the value.
    """

    def __init__(self, graph: GraphBuilder, weights: Mapping[str, Doubles], bias: Doubles) -> None:
        self.graph, self.weights, self.bias = graph, weights, bias

    @classmethod
    def of(cls, term: Term, width: int) -> "Linear":
        return cls(term.graph, {term.name: np.eye(width)}, np.zeros(width))

    @cached_property
    def name(self) -> str:  # type: ignore[override]
        used = {name: one for name, one in self.weights.items() if one.any()} or self.weights
        if len(used) > 2:
            used = {self.graph.node("Concat", *used, axis=1): np.vstack(list(used.values()))}
        total: Any = self.bias
        for source, weight in used.items():
            total = self.graph.node("Gemm", source, weight, total)
        return str(total)

    def __len__(self) -> int:
        return len(self.bias)

    def __getitem__(self, columns: int | Sequence[int]) -> "Linear":
        return self._mapped(lambda one: one[..., np.atleast_1d(np.array(columns, int))])

    def __add__(self, other: Any) -> "Linear":
        """`other` is a `Linear` or constant."""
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
        return self._mapped(lambda one: one * factor)

    def __truediv__(self, divisor: Any) -> "Linear":
        return self._mapped(lambda one: one / divisor)

    def dense(self, weight: Any, bias: Any) -> "Linear":
        product = self._mapped(lambda one: one @ weight)
        return Linear(self.graph, product.weights, product.bias + bias)

    def clip(self, low: Any, high: Any) -> "Linear":
        """onnxruntime runs a product and a HardSigmoid as one node."""
        width = np.subtract(high, low)
        unit = ((self - low) / width).apply("HardSigmoid", alpha=1.0, beta=0.0)
        return Linear.of(unit, len(self)).dense(np.eye(len(self)) * width, low)

    def log_within(self, low: float, high: float) -> "Linear":
        """Return the logarithm to base 2."""
        return Linear.of(self.apply("Clip", low, high).apply("Log"), len(self)) / math.log(2)

    def _mapped(self, change: Callable[[Doubles], Doubles]) -> "Linear":
        weights = {name: change(weight) for name, weight in self.weights.items()}
        return Linear(self.graph, weights, change(self.bias))


def join(terms: Sequence[Term]) -> Term:
    sums = [one for one in terms if isinstance(one, Linear)]
    if len(sums) == len(terms):
        return join_sums(sums)
    return terms[0].apply("Concat", *terms[1:], axis=1)


def join_sums(sums: Sequence[Linear]) -> Linear:
    heights = {name: len(weight) for one in sums for name, weight in one.weights.items()}
    weights = {
        name: np.hstack([one.weights.get(name, np.zeros((height, len(one)))) for one in sums])
        for name, height in heights.items()
    }
    return Linear(sums[0].graph, weights, np.concatenate([one.bias for one in sums]))


def clip_each(parts: Sequence[tuple[Linear, float, float]]) -> list[Linear]:
    """Hold each part between its two bounds, all in one node."""
    sums, lows, highs = zip(*parts, strict=True)
    widths = list(map(len, sums))
    held = join_sums(sums).clip(np.repeat(lows, widths), np.repeat(highs, widths))
    return [held[range(*ends)] for ends in pairwise(accumulate(widths, initial=0))]


def write_graph(body: Callable[..., Sequence[Term]], **widths: int) -> bytes:
    """Return the graph that applies `body` to inputs of these names and widths."""
    graph = GraphBuilder()
    outputs = body(*(Term(graph, graph.input(name, width)) for name, width in widths.items()))
    return graph.finish([output.name for output in outputs])


def compiled(body: Callable[..., Term], **widths: int) -> Callable[..., Floats]:
    """Return `body` as a function of numpy matrices."""
    session = Session(write_graph(lambda *terms: [body(*terms)], **widths), "a feature graph")
    return lambda *matrices: session.run(*matrices)[0]


class Scaled:
    """Features without constants and copies, centred, scaled and bounded as `samples` suggest."""

    def __init__(self, derive: Callable[..., Term], *samples: Floats) -> None:
        self._derive = derive
        widths = {f"rows{number}": rows.shape[1] for number, rows in enumerate(samples)}
        found = compiled(derive, **widths)(*samples).astype(np.float64)
        mean, spread = found.mean(axis=0), found.std(axis=0)
        varied = np.flatnonzero(spread > 1e-4).tolist()
        forms = np.round((found - mean) / np.maximum(spread, 1e-4), 3).T + 0.0
        firsts = {forms[place].tobytes(): place for place in reversed(varied)}
        self._kept = kept = sorted(firsts.values()) or [0]
        low, high = found.min(axis=0)[kept], found.max(axis=0)[kept]
        reach = _REACH * np.where(high > low, high - low, 1)
        self._bounds = low - reach, high + reach
        self._mean, self._spread = mean[kept], np.maximum(spread[kept], _LEAST_SPREAD)
        self.width = len(kept)
        self.compute = compiled(self, **widths)

    def __call__(self, *rows: Term) -> Term:
        return self.of(self._derive(*rows))

    def of(self, derived: Term) -> Term:
        scaled: Term = (derived[self._kept].clip(*self._bounds) - self._mean) / self._spread
        return scaled
