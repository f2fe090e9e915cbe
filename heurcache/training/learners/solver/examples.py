"""Turning records into the arrays that the solver network is trained on."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from heurcache._runtime.arrays import Floats
from heurcache.families.base import Record
from heurcache.families.conv.convolution import conv_rows
from heurcache.families.conv.problem import ConvProblem
from heurcache.families.conv.solvers import is_naive
from heurcache.model.catalog import Catalog
from heurcache.model.metadata import KnownCandidate
from heurcache.training.learners.solver.screen import Screen, rule_kind


class Examples(NamedTuple):
    """The training data. Each array has one row for each record."""

    # The problem's raw fields.
    rows: Floats
    # The indexes of the solvers that the record lists, and their times. Records list different
    # numbers of solvers, so the rows are padded: `solvers` with 0, and `times_ms` with NaN.
    solvers: NDArray[np.int64]
    times_ms: Floats
    # One column for each solver of the model: whether a ranking of the problem would include that
    # solver if the caller gave no candidates.
    offered: NDArray[np.bool_]


def examples_of(
    records: Sequence[Record], known: Sequence[KnownCandidate], screen: Screen
) -> Examples:
    """Return the arrays for these records. A solver's index is its place in `known`."""
    catalog = Catalog(known)
    problems = [cast(ConvProblem, record.problem) for record in records]
    counts = np.array([len(record.candidates) for record in records])
    is_listed = np.arange(counts.max()) < counts[:, None]
    solvers = np.zeros(is_listed.shape, np.int64)
    solvers[is_listed] = [catalog.index[name] for record in records for name in record.candidates]
    times_ms = np.full(is_listed.shape, np.nan, np.float32)
    with np.errstate(over="ignore"):  # A time too large for float32 becomes inf, a failed run.
        times_ms[is_listed] = [time for record in records for time in record.times_ms or ()]
    return Examples(conv_rows(problems), solvers, times_ms, _offered(problems, catalog, screen))


def _offered(
    problems: Sequence[ConvProblem], catalog: Catalog, screen: Screen
) -> NDArray[np.bool_]:
    """Return `Examples.offered`. Most rules are decided once for all the problems of a kind."""
    names = [str(name) for name in catalog.names]
    naive = [index for index, name in enumerate(names) if is_naive(name)]
    rows_by_kind: dict[int, list[int]] = defaultdict(list)
    for row, problem in enumerate(problems):
        rows_by_kind[rule_kind(problem)].append(row)

    offered = np.zeros((len(problems), len(names)), bool)
    for rows in rows_by_kind.values():
        example = problems[rows[0]]
        verdicts = [screen.for_kind(name, example) for name in names]
        cannot_run = {index for index, verdict in enumerate(verdicts) if isinstance(verdict, str)}
        for index in catalog.offered(example.facts(), cannot_run, naive):
            why_not = verdicts[index]
            if callable(why_not):
                offered[rows, index] = [not why_not(problems[row]) for row in rows]
            else:
                offered[rows, index] = True
    return offered
