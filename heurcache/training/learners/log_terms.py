"""Features of a row of sizes that are cheap enough to compute inside a model's graph.

Every term has the form `log(max(ceil(row @ inner + shift) + row @ outer, tiny))`, so five nodes
compute them all. With the right coefficients, a term is the logarithm of a size or of its number of
tiles, or it tells whether a size exceeds a bound or whether a power of two divides it.

A feature is a weighted sum of terms. That sum is folded into the network's first layer, where it
costs nothing.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from heurcache._runtime.arrays import Floats
from heurcache.onnx_graph.builder import GraphBuilder
from heurcache.training.terms import Doubles

# A weighted sum of a row's fields: the coefficient of each, by the field's name.
FieldSum = Mapping[str, float]
# A weighted sum of terms: the coefficient of each, by the term's index.
Feature = Mapping[int, float]

# Takes the place of zero under the logarithm. Its logarithm is so far below that of any count or
# remainder that a term which can reach it acts as a flag.
_TINY = 2.0**-100
# Scales such a term so that it is -1 if the flag is false, and about 0 if it is true.
_FLAG_SCALE = -1 / math.log(_TINY)
# No size is larger than this.
_MAX_SIZE = 2**31


class LogTerms:
    """A set of terms over rows of `fields`, and the features that are made of them.

    Each of the methods from `log` to `has_remainder` adds one term and returns it as a feature.
    The caller appends the features that it wants to `features`, and does all this before first
    computing anything. A size is the name of a field, or a weighted sum of fields.

    `products` defines further fields, each as a product of sums of `fields`. Each factor of the
    longest product costs two more nodes.
    """

    def __init__(self, fields: Sequence[str], products: Mapping[str, Sequence[FieldSum]]) -> None:
        self.features: list[Feature] = []
        self._fields = [*fields, *products]
        # Each term's column of `inner`, its `shift`, and its column of `outer`.
        self._terms: list[tuple[Doubles, float, Doubles]] = []

        # A row is extended with the products by multiplying together `row @ weight + bias` for
        # each of `_factors`. An original field is a product with one factor. Where a product has
        # run out of factors, the weights are 0 and the bias is 1.
        self._factors: list[tuple[Floats, Floats]] = []
        all_products = [*([{name: 1.0}] for name in fields), *products.values()]
        for index in range(max(map(len, products.values()), default=0)):
            sums = [factors[index] if index < len(factors) else {} for factors in all_products]
            weights = [self._coefficients(field_sum)[: len(fields)] for field_sum in sums]
            biases = [0 if field_sum else 1 for field_sum in sums]
            self._factors.append((np.array(weights, np.float32).T, np.array(biases, np.float32)))

    def log(self, size: str | FieldSum, plus: float = 0) -> Feature:
        """Return `log(size + plus)`."""
        return {self._add_term(size, inner=1, shift=plus): 1}

    def flag(self, size: str | FieldSum) -> Feature:
        """Return a flag that tells whether the size is not zero."""
        return {self._add_term(size, inner=1): _FLAG_SCALE}

    def log_tiles(self, size: str | FieldSum, tile: int) -> Feature:
        """Return `log(ceil(size / tile))`."""
        return {self._add_term(size, inner=1 / tile): 1}

    def exceeds(self, size: str | FieldSum, bound: int) -> Feature:
        """Return a flag that tells whether `size > bound`, as `ceil((size - bound) / 2**31)`."""
        return {self._add_term(size, inner=1 / _MAX_SIZE, shift=-bound / _MAX_SIZE): _FLAG_SCALE}

    def has_remainder(self, size: str | FieldSum, power_of_two: int) -> Feature:
        """Return a flag that tells whether rounding `size / power_of_two` up changes it."""
        return {self._add_term(size, inner=1 / power_of_two, outer=-1 / power_of_two): _FLAG_SCALE}

    @cached_property
    def feature_matrix(self) -> Doubles:
        """The matrix, of shape (terms, features), that sums the terms into the features."""
        matrix = np.zeros((len(self._terms), len(self.features)))
        for column, feature in enumerate(self.features):
            matrix[list(feature), column] = list(feature.values())
        return matrix

    def __call__(self, rows: Floats) -> Floats:
        """Compute the terms of each row with numpy."""
        if self._factors:
            rows = np.prod([rows @ weight + bias for weight, bias in self._factors], axis=0)
        inner, shift, outer = self._matrices
        counts = np.ceil(rows @ inner + shift) + rows @ outer
        terms: Floats = np.log(np.maximum(counts, np.float32(_TINY)))
        return terms

    def emit(self, graph: GraphBuilder, row: str) -> str:
        """Add the nodes that compute `self(row)`. Their result is finite for sizes up to 2**31."""
        if self._factors:
            row, *other_factors = [graph.dense(row, *factor) for factor in self._factors]
            for factor in other_factors:
                row = graph.node("Mul", row, factor)
        inner, shift, outer = self._matrices
        rounded_up = graph.node("Ceil", graph.dense(row, inner, shift))
        counts = graph.node("Gemm", row, outer, rounded_up)
        return graph.node("Log", graph.node("Clip", counts, _TINY))

    @cached_property
    def _matrices(self) -> list[Floats]:
        """`inner`, `shift` and `outer` for all the terms together."""
        return [np.array(part, np.float32).T for part in zip(*self._terms, strict=True)]

    def _add_term(
        self, size: str | FieldSum, *, inner: float, shift: float = 0, outer: float = 0
    ) -> int:
        """Add the term `log(ceil(inner * size + shift) + outer * size)`, and return its index."""
        coefficients = self._coefficients({size: 1} if isinstance(size, str) else size)
        self._terms.append((inner * coefficients, shift, outer * coefficients))
        return len(self._terms) - 1

    def _coefficients(self, field_sum: FieldSum) -> Doubles:
        coefficients = np.zeros(len(self._fields))
        for name, coefficient in field_sum.items():
            coefficients[self._fields.index(name)] = coefficient
        return coefficients


def sum_of(*features: Feature) -> Feature:
    """Add features. For logarithms, that gives the logarithm of the product."""
    total: dict[int, float] = {}
    for feature in features:
        for term, coefficient in feature.items():
            total[term] = total.get(term, 0) + coefficient
    return total


def difference(first: Feature, second: Feature) -> Feature:
    """Subtract `second` from `first`. For logarithms, that gives the logarithm of the ratio."""
    return sum_of(first, {term: -coefficient for term, coefficient in second.items()})
