"""Records as the arrays that training reads."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from heurcache._runtime.arrays import Floats
from heurcache.families.base import Record
from heurcache.families.conv.convolution import conv_rows, kind_of
from heurcache.families.conv.problem import ConvProblem
from heurcache.families.conv.solvers import is_naive
from heurcache.model.catalog import Catalog
from heurcache.model.metadata import Known
from heurcache.training.learners.solver.rules import KIND_MASK, Screen


class Examples(NamedTuple):
    """One row a record. A record's solvers fill the first columns; `times_ms` is NaN after them."""

    rows: Floats
    solvers: NDArray[np.int64]
    times_ms: Floats
    offered: NDArray[np.bool_]  # By solver: whether a ranking without candidates would hold it.


def examples_of(records: Sequence[Record], known: Sequence[Known], screen: Screen) -> Examples:
    catalog = Catalog(known)
    problems = [cast(ConvProblem, record.problem) for record in records]
    counts = np.array([len(record.candidates) for record in records])
    filled = np.arange(counts.max()) < counts[:, None]
    solvers = np.zeros(filled.shape, np.int64)
    solvers[filled] = [catalog.index[name] for record in records for name in record.candidates]
    times_ms = np.full(filled.shape, np.nan, np.float32)
    with np.errstate(over="ignore"):
        times_ms[filled] = [time for record in records for time in record.times_ms or ()]
    offered = np.zeros((len(records), len(known)), bool)
    naive = [index for index, name in enumerate(catalog.names) if is_naive(str(name))]
    by_kind: dict[int, list[int]] = defaultdict(list)
    for row, problem in enumerate(problems):
        by_kind[kind_of(problem) & KIND_MASK].append(row)
    for rows in by_kind.values():
        found = [screen.for_kind(str(name), problems[rows[0]]) for name in catalog.names]
        barred = {index for index, one in enumerate(found) if isinstance(one, str)}
        for index in catalog.offered(problems[rows[0]].facts(), barred, naive):
            test = found[index]
            offered[rows, index] = [not test(problems[r]) for r in rows] if callable(test) else True
    return Examples(conv_rows(problems), solvers, times_ms, offered)
