"""Graph nodes that pick and add up many columns, far faster than a product with a sparse matrix."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from heurcache.formats.tables.table import Indexes
from heurcache.onnx_graph.schema import DataType
from heurcache.training.terms import Term

# `sum_by_group` first adds this many members at a time, because a running sum cannot use SIMD.
CHUNK = 8
# What one looked-up number adds to the values that a graph computes: its index, and itself.
VALUES_A_LOOKUP = 2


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
        # Nothing comes before the first column, so a bound of 0 has its value multiplied by 0.
        bounds = np.concatenate([[0], ends])
        totals = self.take(running, np.maximum(bounds - 1, 0)) * (bounds > 0)
        return totals.span(1, len(bounds)) - totals.span(0, len(ends))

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
