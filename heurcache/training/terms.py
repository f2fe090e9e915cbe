"""Arithmetic that writes ONNX. Training runs the same graphs as ranking, so they cannot differ."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from heurcache.model.graph import Floats
from heurcache.model.graph_builder import GraphBuilder
from heurcache.model.session import Session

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


def join(terms: Sequence[Term]) -> Term:
    return terms[0].apply("Concat", *terms[1:], axis=1)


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
        self._bounds = low - _REACH * (high - low), high + _REACH * (high - low)
        self._mean, self._spread = mean[kept], np.maximum(spread[kept], _LEAST_SPREAD)
        self.width = len(kept)
        self.compute = compiled(self, **widths)

    def __call__(self, *rows: Term) -> Term:
        found = self._derive(*rows)[self._kept]
        held = found.at_least(self._bounds[0]).at_most(self._bounds[1])
        return held.apply("Sub", self._mean).apply("Div", self._spread)
