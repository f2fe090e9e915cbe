"""Records as the arrays that training reads."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from heurcache.families.base import Record
from heurcache.families.conv.convolution import conv_rows, kind_of
from heurcache.families.conv.problem import ConvProblem
from heurcache.model.catalog import Catalog
from heurcache.model.graph import Floats
from heurcache.model.metadata import Known
from heurcache.training.learners.solver.rules import KIND_MASK


class Examples(NamedTuple):
    """One row a record. A record's solvers fill the first columns; `times_ms` is NaN after them."""

    rows: Floats
    solvers: NDArray[np.int64]
    times_ms: Floats
    offered: NDArray[np.bool_]  # By solver: whether a ranking without candidates would hold it.


def examples_of(records: Sequence[Record], known: Sequence[Known]) -> Examples:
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
    shown: dict[int, list[int]] = {}
    for row, problem in zip(offered, problems, strict=True):
        kind = kind_of(problem) & KIND_MASK
        if kind not in shown:
            shown[kind] = catalog.offered(problem.facts())
        row[shown[kind]] = True
    return Examples(conv_rows(problems), solvers, times_ms, offered)
