"""Logarithmic terms of a row of sizes, cheap enough to compute inside a graph.

Five nodes give every term: `log(max(ceil(row @ A + a) + row @ B, tiny))`. That covers a size's
logarithm, its count of tiles, whether it passes a bound and whether a power of two divides it.
Features are sums of terms, so they fold into a network's first layer for free.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from heurcache._runtime.arrays import Floats
from heurcache.onnx_graph.builder import GraphBuilder

Doubles = NDArray[np.float64]
Sum = Mapping[str, float]  # Fields and their coefficients.
Feature = Mapping[int, float]  # Terms and their coefficients.

# Stands for zero under the logarithm: so far below any remainder that the term acts as a flag.
_TINY = 2.0**-100
_PER_FLAG = -1 / math.log(_TINY)


class Terms:
    """Each method adds a term and returns it as a feature. Collect those wanted in `features`.

    `products` are further fields, each a product of sums. Each factor costs two more nodes.
    """

    def __init__(self, fields: Sequence[str], products: Mapping[str, Sequence[Sum]]) -> None:
        self.features: list[Feature] = []
        self._fields = [*fields, *products]
        self._terms: list[tuple[Doubles, float, Doubles]] = []
        self._factors: list[tuple[Floats, Floats]] = []
        columns: list[Sequence[Sum]] = [*([{name: 1}] for name in fields), *products.values()]
        for place in range(max(map(len, products.values()), default=0)):
            sums = [factors[place] if place < len(factors) else {} for factors in columns]
            matrix = np.array([self._vector(one)[: len(fields)] for one in sums], np.float32)
            self._factors.append((matrix.T, np.array([not one for one in sums], np.float32)))

    def log(self, size: str | Sum, plus: float = 0) -> Feature:
        return {self._add(size, 1, plus): 1}

    def flag(self, size: str | Sum) -> Feature:
        return {self._add(size, 1): _PER_FLAG}

    def log_tiles(self, size: str | Sum, tile: int) -> Feature:
        return {self._add(size, 1 / tile): 1}

    def exceeds(self, size: str | Sum, bound: int) -> Feature:
        return {self._add(size, 2**-31, -bound * 2**-31): _PER_FLAG}

    def has_remainder(self, size: str | Sum, power_of_two: int) -> Feature:
        return {self._add(size, 1 / power_of_two, outer=-1 / power_of_two): _PER_FLAG}

    @cached_property
    def mix(self) -> Doubles:
        """The matrix that sums terms into features."""
        mix = np.zeros((len(self._terms), len(self.features)))
        for column, feature in enumerate(self.features):
            mix[list(feature), column] = list(feature.values())
        return mix

    def __call__(self, rows: Floats) -> Floats:
        if self._factors:
            rows = np.prod([rows @ matrix + ones for matrix, ones in self._factors], axis=0)
        inner, shift, outer = self._matrices
        counts = np.ceil(rows @ inner + shift) + rows @ outer
        terms: Floats = np.log(np.maximum(counts, np.float32(_TINY)))
        return terms

    def emit(self, graph: GraphBuilder, row: str) -> str:
        """Add nodes for `self(row)`. Their result is finite for sizes up to 2^31."""
        for place, factor in enumerate([graph.dense(row, *one) for one in self._factors]):
            row = graph.node("Mul", row, factor) if place else factor
        inner, shift, outer = self._matrices
        whole = graph.node("Ceil", graph.dense(row, inner, shift))
        counts = graph.node("Gemm", row, outer, whole)
        return graph.node("Log", graph.node("Clip", counts, _TINY))

    @cached_property
    def _matrices(self) -> list[Floats]:
        return [np.array(part, np.float32).T for part in zip(*self._terms, strict=True)]

    def _add(self, size: str | Sum, scale: float, shift: float = 0, outer: float = 0) -> int:
        vector = self._vector({size: 1} if isinstance(size, str) else size)
        self._terms.append((scale * vector, shift, outer * vector))
        return len(self._terms) - 1

    def _vector(self, size: Sum) -> Doubles:
        vector = np.zeros(len(self._fields))
        vector[[self._fields.index(name) for name in size]] = list(size.values())
        return vector


def total(*features: Feature, less: Sequence[Feature] = ()) -> Feature:
    """Return the sum of `features`, minus those in `less`."""
    result: dict[int, float] = {}
    for sign, group in ((1, features), (-1, less)):
        for term, coefficient in (item for feature in group for item in feature.items()):
            result[term] = result.get(term, 0) + sign * coefficient
    return result
