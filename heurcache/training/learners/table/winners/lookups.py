"""Graph nodes that pick and add up many columns, far faster than a product with a sparse matrix."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from heurcache.formats.tables.table import Indexes
from heurcache.onnx_graph.builder import GraphBuilder
from heurcache.onnx_graph.schema import DataType
from heurcache.training.terms import Term

# `sum_by_group` first adds this many members at a time, because a running sum cannot use SIMD.
CHUNK = 8
# What one looked-up number adds to the values that a graph computes: its index, and itself.
VALUES_A_LOOKUP = 2
# A product with a matrix of this size becomes look-ups if each column has this few entries.
_MIN_SPARSE_SIZE = 2**15
_MAX_ENTRIES_A_COLUMN = 4


class Lookups:
    """Picks columns with GatherElements, which onnxruntime runs five times as fast as Gather.

    That operator needs a row of indexes for every row of data. They are made by adding the
    constant indexes to a column of zeros, which comes from `row`. `row` must be finite.
    """

    def __init__(self, row: Term) -> None:
        zeros = row[0] * 0
        self._zeros = zeros.apply("Cast", to=DataType.INT32)

    def take(self, table: Term, columns: ArrayLike) -> Term:
        """Return `table[:, columns]`."""
        indexes = self._zeros + table.graph.constant(np.atleast_2d(columns), dtype=np.int32)
        return table.apply("GatherElements", indexes, axis=1)

    def sum_runs(self, values: Term, lengths: Indexes) -> Term:
        """Return the sums of consecutive runs of columns. An empty run gives 0.

        Each sum is a step of one running sum, so it is only as precise as the grand total.
        """
        running = values.apply("CumSum", values.graph.integers(1))
        ends = np.cumsum(lengths)
        bounds = np.concatenate([ends, ends - lengths])
        # Nothing comes before the first column, so a bound of 0 has its total multiplied by 0.
        totals = self.take(running, np.maximum(bounds - 1, 0)) * (bounds > 0)
        at_ends, at_starts = totals.split([len(lengths)] * 2)
        return at_ends - at_starts

    def sum_by_group(self, values: Term, groups: Sequence[Indexes], zero_column: int) -> Term:
        """Return the sum of each group of columns. `values[:, zero_column]` must be 0."""
        padded = [
            np.pad(members, (0, -len(members) % CHUNK), constant_values=zero_column)
            for members in groups
        ]
        chunks = np.concatenate(padded).reshape(-1, CHUNK)
        first, *others = (self.take(values, members) for members in chunks.T)
        chunk_counts = np.array([len(members) // CHUNK for members in padded])
        return self.sum_runs(first.apply("Sum", *others), chunk_counts)


class LookupGraphBuilder(GraphBuilder):
    """Builds a graph of one input, `row`, in which large and sparse products become look-ups.

    `Linear` terms pick and scale columns by matrix products. That is fastest for a few dozen
    features, but for several hundred it would make every pick read megabytes of zeros.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.row = Term(self, self.input("row", width))
        self.lookups = Lookups(self.row)

    def node(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        if operator != "Gemm" or attributes or not _is_large_and_sparse(inputs[1]):
            return super().node(operator, *inputs, **attributes)
        source, matrix, addend = inputs
        depth, width = np.count_nonzero(matrix, axis=0).max(), matrix.shape[1]
        # Each column's nonzero entries sort first, and some of its zeros follow as padding.
        rows = np.argsort(matrix == 0, axis=0, kind="stable")[:depth]
        weights = np.take_along_axis(matrix, rows, axis=0)
        products = self.lookups.take(Term(self, source), rows.ravel()) * weights.ravel()
        first, *others = products.split([width] * depth) if depth > 1 else [products]
        return first.apply("Sum", *others, addend).name


def _is_large_and_sparse(matrix: object) -> bool:
    if not isinstance(matrix, np.ndarray) or matrix.size < _MIN_SPARSE_SIZE:
        return False
    return bool(0 < np.count_nonzero(matrix, axis=0).max() <= _MAX_ENTRIES_A_COLUMN)
