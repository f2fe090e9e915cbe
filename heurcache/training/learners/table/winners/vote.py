"""The graph in which the stored problems vote for their winners, the nearest with most weight."""

from typing import NamedTuple

import numpy as np

from heurcache._runtime.arrays import Floats
from heurcache.formats.tables.table import Indexes
from heurcache.onnx_graph.cost import MAX_VALUES
from heurcache.onnx_graph.shapes import ROWS_AT_ONCE
from heurcache.training.learners.table.winners.distances import emit_squared_distances
from heurcache.training.learners.table.winners.lookups import CHUNK, Lookups
from heurcache.training.terms import Term

# Coordinates are multiples of 1/GRID. Distances are then exact, in whatever order they are summed.
GRID = 16
# Added to a squared distance, so that its root has a finite gradient at 0.
SOFTENING = 0.2
# Added to the relative gap in a densely sampled size, so that its logarithm is finite.
MIN_GAP = 1e-4

# The file format bounds the values that a graph computes for one row. The vote may use all of
# them but those that the network and the classes need. The other constants say what it computes.
_VALUE_BUDGET = MAX_VALUES // ROWS_AT_ONCE - 32_000
_VALUES_A_PROBLEM = 7
_VALUES_A_PROBLEM_FOR_GAPS = 8
_VALUES_A_TIED_PAIR = 2.5


class DenseSize(NamedTuple):
    """A param that is sampled densely. A vote's weight is divided by its relative gap ** power."""

    param: int
    values: Floats  # One for each stored problem.
    power: float


class Voters(NamedTuple):
    """The stored problems, with their winners. Every stored problem has at least one."""

    scales: Floats  # Takes a problem's features to its coordinates, in units of 1/GRID.
    points: Floats  # The coordinates of each stored problem, which are whole numbers.
    sources: Indexes  # The param that each coordinate is derived from.
    problem_of: Indexes  # Pair i says that problem `problem_of[i]` was won by `class_of[i]`.
    class_of: Indexes
    class_count: int
    dense_size: DenseSize | None


def max_pairs(problem_count: int, class_count: int, has_dense_size: bool) -> int:
    """Return how many pairs of a problem and a winner are sure to fit the format's bounds."""
    spare = _spare_values(problem_count, class_count, has_dense_size) - 2 * problem_count
    # A problem's second winner makes two tied pairs, since its first is then tied as well.
    return problem_count + max(0, int(spare / (2 * _VALUES_A_TIED_PAIR)))


def emit_vote(voters: Voters, row: Term, features: Term, lookups: Lookups) -> Term:
    """Return each class's share of the vote. A problem with tied winners splits its weight."""
    winner_counts = np.bincount(voters.problem_of)
    is_tied = winner_counts[voters.problem_of] > 1
    # The problems with one winner come first, sorted by it, so that a class's votes are adjacent.
    sole_classes = voters.class_of[~is_tied]
    sole_problems = voters.problem_of[~is_tied][np.argsort(sole_classes, kind="stable")]
    tied_problems = np.flatnonzero(winner_counts > 1)
    order = np.concatenate([sole_problems, tied_problems])

    tied_values = 2 * len(tied_problems) + int(is_tied.sum() * _VALUES_A_TIED_PAIR)
    weights = _emit_weights(voters, order, row, features, lookups, tied_values)
    votes = lookups.sum_runs(weights, np.bincount(sole_classes, minlength=voters.class_count))
    if len(tied_problems):
        # The last column is multiplied by 0, and pads the groups.
        columns = np.append(np.arange(len(sole_problems), len(order)), 0)
        shares = lookups.take(weights, columns) * np.append(1 / winner_counts[tied_problems], 0)
        members = np.searchsorted(tied_problems, voters.problem_of[is_tied])
        tied_classes = voters.class_of[is_tied]
        groups = [np.sort(members[tied_classes == index]) for index in range(voters.class_count)]
        votes += lookups.sum_by_group(shares, groups, zero_column=len(tied_problems))
    return votes.at_least(0)


def _emit_weights(
    voters: Voters, order: Indexes, row: Term, features: Term, lookups: Lookups, tied_values: int
) -> Term:
    """Return the weights of the stored problems, in this `order`. They add up to 1."""
    points, dense_size = voters.points[order], voters.dense_size
    spare = _spare_values(len(points), voters.class_count, dense_size is not None) - tied_values
    query = (features * voters.scales).apply("Round")
    softening = SOFTENING * GRID**2
    squares = emit_squared_distances(query, points, voters.sources, softening, lookups, spare)
    logits = squares.apply("Sqrt") * (-1 / GRID)
    if dense_size is not None:
        size, stored_sizes = row[dense_size.param].at_least(0), dense_size.values[order]
        gaps = (size - stored_sizes).apply("Abs") / (size + stored_sizes) + MIN_GAP
        logits -= gaps.apply("Log") * dense_size.power
    return logits.apply("Softmax", axis=1)


def _spare_values(problem_count: int, class_count: int, has_dense_size: bool) -> int:
    """Return what is left of the budget for tied winners and for blocks of coordinates."""
    values_a_problem = _VALUES_A_PROBLEM + (_VALUES_A_PROBLEM_FOR_GAPS if has_dense_size else 0)
    padding = int(class_count * CHUNK * _VALUES_A_TIED_PAIR)
    return _VALUE_BUDGET - values_a_problem * problem_count - padding
