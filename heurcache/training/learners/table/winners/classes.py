"""The configurations that won, as classes that share what is learnt through their parts.

A class's score is the log of its probability plus a multiple of the log of its tile's, because
tuners' winners differ in lesser parameters by chance, and in their tiles for a reason. Any other
configuration is scored as if its values were independent of each other.
"""

from collections import Counter
from itertools import combinations

import numpy as np

from heurcache._runtime.arrays import Floats
from heurcache.formats.tables.table import Indexes
from heurcache.training.learners.table.measurements import Measurements
from heurcache.training.learners.table.roles import Columns, tile_params
from heurcache.training.learners.table.winners.lookups import Lookups
from heurcache.training.terms import Term, join

_MAX_CLASSES = 1024
_MAX_SINGLE_VALUES = 512
_MAX_VALUE_PAIRS = 384
_MAX_PAIRED_PARAMS = 6
_TILE_WEIGHT = 2.0
# Summing the classes in groups pays if it spares the graph this many stored weights.
_MIN_WEIGHTS_SPARED = 2**16
# Added to probabilities before their logarithm. It is far above what rounding can move them by.
_PROBABILITY_FLOOR = 1e-4

# A part of a configuration: some of its params, each with its value.
_Part = tuple[tuple[int, float], ...]


class Classes:
    """The commonest winners of a table, and the problems that they won.

    `problems` are the indexes of the problems that some class won. They are numbered anew, in
    order. Pair i says that problem `problem_of[i]` was won by the class `class_of[i]`, which gets
    the share `share_of[i]` of that win.

    `parts` has a row of flags for each class: its values, its tile and its pairs of values.
    `has_tile` holds only the tiles' flags, and `tiles` has the tiles' sizes along each axis.
    """

    def __init__(self, configs: Columns, data: Measurements) -> None:
        shares = 1 / np.bincount(data.problem_of)[data.problem_of]
        distinct_rows, distinct_of = np.unique(configs.rows, axis=0, return_inverse=True)
        winners = distinct_of.ravel()[data.config_of]
        kept = np.sort(np.argsort(-np.bincount(winners, shares), kind="stable")[:_MAX_CLASSES])
        is_kept = np.isin(winners, kept)
        self.problems, self.problem_of = np.unique(data.problem_of[is_kept], return_inverse=True)
        self.class_of = np.searchsorted(kept, winners[is_kept])
        self.share_of = (1 / np.bincount(self.problem_of)[self.problem_of]).astype(np.float32)
        self._first_pair = np.searchsorted(self.problem_of, np.arange(len(self.problems) + 1))
        self._rows = rows = distinct_rows[kept]
        self.count = len(rows)

        self._varied = [param for param in range(rows.shape[1]) if np.ptp(rows[:, param])] or [0]
        axes = tile_params(configs)
        paired = [param for param in self._varied if param in configs.amounts][:_MAX_PAIRED_PARAMS]
        self._values = self._commonest([(param,) for param in self._varied], _MAX_SINGLE_VALUES)
        self._tiles = self._commonest([tuple(axes.values())] if axes else [], _MAX_CLASSES)
        value_pairs = self._commonest(list(combinations(paired, 2)), _MAX_VALUE_PAIRS)
        self.parts = self._flags([*self._values, *self._tiles, *value_pairs])
        self.has_tile = self._flags(self._tiles)
        self.tiles = {
            axis: np.array([dict(tile)[param] for tile in self._tiles], np.float32)
            for axis, param in axes.items()
        }
        self.encoding_width = self.count + len(self._tiles) + len(self._values) + 1
        # Two winners are of the same kind if they have the same tile, or else the same class.
        self.kind_of = (
            self.has_tile.argmax(axis=1) if len(self._tiles) > 1 else np.arange(self.count)
        )

    def shares(self, problems: Indexes) -> Floats:
        """Return, for each of these problems, every class's share of its win."""
        shares = np.zeros((len(problems), self.count), np.float32)
        for row, problem in zip(shares, problems, strict=True):
            pairs = slice(self._first_pair[problem], self._first_pair[problem + 1])
            np.add.at(row, self.class_of[pairs], self.share_of[pairs])
        return shares

    def emit_problem(self, probabilities: Term, lookups: Lookups) -> Term:
        """Return a problem's encoding: the log probability of each class, tile and value.

        A last column holds the log of the floor, which is the score of anything that never won.
        """
        flags = self._flags([*self._tiles, *self._values])
        marginals = emit_marginals(probabilities, flags, self.kind_of, lookups)
        encoding = join([probabilities, marginals, probabilities[0] * 0])
        return (encoding + _PROBABILITY_FLOOR).apply("Log")

    def emit_config(self, row: Term) -> Term:
        """Return a configuration's encoding: its weight for each column of a problem's encoding."""
        classes = [tuple((param, values[param]) for param in self._varied) for values in self._rows]
        settings = sorted({setting for part in (*classes, *self._tiles) for setting in part})
        params, values = zip(*settings, strict=True)
        has_setting: Term = (row[params] - values).apply("Abs").apply("Sign") * -1 + 1
        setting_index = {setting: index for index, setting in enumerate(settings)}

        def has(parts: list[_Part]) -> Term:
            """Return a flag for each part, which is 1 if the row has all of its settings."""
            needed = np.zeros((len(settings), len(parts)), np.float32)
            for column, part in enumerate(parts):
                needed[[setting_index[setting] for setting in part], column] = 1
            return has_setting.dense(needed, 1 - needed.sum(axis=0)).apply("Relu")

        def missing(flags: Term, width: int, expected: float) -> Term:
            """Return how many fewer flags are set than expected."""
            return flags.dense(-np.ones((width, 1)), [expected])

        is_class, has_value = has(classes), has(self._values)
        is_new = missing(is_class, len(classes), 1)
        never_won = missing(has_value, len(self._values), len(self._varied) + 0.5) * is_new
        if not self._tiles:
            return join([is_class, has_value * is_new, never_won])
        has_tile = has(self._tiles)
        never_won += missing(has_tile, len(self._tiles), 1) * _TILE_WEIGHT
        return join([is_class, has_tile * _TILE_WEIGHT, has_value * is_new, never_won])

    def _commonest(self, param_sets: list[tuple[int, ...]], limit: int) -> list[_Part]:
        """Return the parts that most classes have, among those made of these sets of params."""
        counts = Counter(
            tuple((param, row[param]) for param in params)
            for row in self._rows
            for params in param_sets
        )
        return sorted(part for part, _ in counts.most_common(limit))

    def _flags(self, parts: list[_Part]) -> Floats:
        """Return a row for each class, with a 1 for each of these parts that it has."""
        flags = np.ones((self.count, len(parts)), np.float32)
        for column, part in enumerate(parts):
            for param, value in part:
                flags[:, column] *= self._rows[:, param] == value
        return flags


def emit_marginals(probabilities: Term, flags: Floats, kind_of: Indexes, lookups: Lookups) -> Term:
    """Return `probabilities @ flags`, where `flags` has a row for each class.

    Some flags depend only on a class's kind, which is its tile, and the other flags take few
    patterns. So the classes are first summed by kind and by pattern, which leaves a small product.
    """
    _, first_of_kind, kind_of = np.unique(kind_of, return_index=True, return_inverse=True)
    depends_on_kind = (flags == flags[first_of_kind][kind_of]).all(axis=0)
    patterns, pattern_of = np.unique(flags * ~depends_on_kind, axis=0, return_inverse=True)
    group_flags = np.vstack([flags[first_of_kind] * depends_on_kind, patterns])
    if flags.size - group_flags.size < _MIN_WEIGHTS_SPARED:
        return probabilities.apply("MatMul", flags)
    # Each class is in two groups: that of its kind, and that of its pattern.
    group_of = np.concatenate([kind_of, len(first_of_kind) + pattern_of.ravel()])
    classes_by_group = np.argsort(group_of, kind="stable") % len(flags)
    sums = lookups.sum_runs(lookups.take(probabilities, classes_by_group), np.bincount(group_of))
    return sums.apply("MatMul", group_flags)
