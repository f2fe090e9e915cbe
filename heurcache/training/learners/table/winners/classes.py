"""Configurations that won as classes, which share what is learnt through their parts.

A class's score is the log of its probability, plus a multiple of its tile's: tuners' winners
differ in lesser parameters by chance, and in their tiles for a reason. Any other configuration
is scored as if its values were independent.
"""

from collections import Counter
from itertools import combinations

import numpy as np

from heurcache._runtime.arrays import Floats
from heurcache.formats.tables.measurements import Measurements
from heurcache.formats.tables.table import Indexes
from heurcache.training.learners.table.discovery import Half, tile_params
from heurcache.training.terms import Term, join

_MOST_CLASSES = 1024
_MOST_VALUES, _MOST_COMBINATIONS = 512, 384
_MOST_COMBINED = 6
_TILE_WEIGHT = 2.0
_FLOOR = 1e-4  # Added to probabilities. Far above what rounding can move them by.

_Part = tuple[tuple[int, float], ...]  # Some params, each with its value.


class Classes:
    """`problems` are those that some class won. They are numbered anew, in order.

    Pair i says that problem `problem_of[i]` was won by `class_of[i]`, for a share `share_of[i]`.
    `parts` has a row of flags for each class: its values, its pairs of values and its tile.
    `has_tile` is the tiles' part of that, and `tiles` their sizes along each axis.
    """

    def __init__(self, configs: Half, data: Measurements) -> None:
        shares = 1 / np.bincount(data.problem_of)[data.problem_of]
        distinct, number = np.unique(configs.rows, axis=0, return_inverse=True)
        won = number.ravel()[data.config_of]
        kept = np.sort(np.argsort(-np.bincount(won, shares), kind="stable")[:_MOST_CLASSES])
        rows, is_kept = distinct[kept], np.isin(won, kept)
        self.problems, self.problem_of = np.unique(data.problem_of[is_kept], return_inverse=True)
        self.class_of = np.searchsorted(kept, won[is_kept])
        self.share_of = (1 / np.bincount(self.problem_of)[self.problem_of]).astype(np.float32)
        self._starts = np.searchsorted(self.problem_of, np.arange(len(self.problems) + 1))

        varied = [place for place in range(rows.shape[1]) if np.ptp(rows[:, place])] or [0]
        axes = tile_params(configs)
        tile = tuple(axes.values())
        self._rows, self._varied = rows, varied
        self._values = self._commonest([(place,) for place in varied], _MOST_VALUES)
        self._tiles = self._commonest([tile] if tile else [], _MOST_CLASSES)
        combined = [place for place in varied if place in configs.amounts][:_MOST_COMBINED]
        pairs = self._commonest(list(combinations(combined, 2)), _MOST_COMBINATIONS)
        self.parts = self._flags([*self._values, *self._tiles, *pairs])
        self.has_tile = self._flags(self._tiles)
        self.tiles = {
            axis: np.array([part[number][1] for part in self._tiles], np.float32)
            for number, axis in enumerate(axes)
        }
        self.width = len(rows) + len(self._tiles) + len(self._values) + 1
        # What two winners must share to count as the same.
        self.kind_of = (
            self.has_tile.argmax(axis=1) if len(self._tiles) > 1 else np.arange(len(rows))
        )

    def shares(self, problems: Indexes) -> Floats:
        """Return each problem's share for every class."""
        shares = np.zeros((len(problems), len(self._rows)), np.float32)
        for row, start, stop in zip(shares, *self._starts[[problems, problems + 1],], strict=True):
            np.add.at(row, self.class_of[start:stop], self.share_of[start:stop])
        return shares

    def emit_problem(self, chances: Term) -> Term:
        """From the classes' probabilities to the logs of theirs, the tiles' and the values'."""
        marginals = chances.apply("MatMul", self._flags([*self._tiles, *self._values]))
        return (join([chances, marginals, chances[0] * 0]) + _FLOOR).apply("Log")

    def emit_config(self, row: Term) -> Term:
        """Give the weight of each of `emit_problem`'s logs. The last is for what never won."""
        wholes = [tuple((place, one[place]) for place in self._varied) for one in self._rows]
        known = sorted({pair for part in (*wholes, *self._tiles) for pair in part})
        places, values = zip(*known, strict=True)
        equal: Term = (row[places] - values).apply("Abs").apply("Sign") * -1 + 1
        numbers = {pair: number for number, pair in enumerate(known)}

        def has(parts: list[_Part]) -> Term:
            needed = np.zeros((len(known), len(parts)), np.float32)
            for column, part in enumerate(parts):
                needed[[numbers[pair] for pair in part], column] = 1
            return equal.dense(needed, 1 - needed.sum(axis=0)).apply("Relu")

        def lacking(flags: Term, count: int, expected: float) -> Term:
            return flags.dense(-np.ones((count, 1)), [expected])

        classes, singles = has(wholes), has(self._values)
        is_new = lacking(classes, len(wholes), 1)
        unseen = lacking(singles, len(self._values), len(self._varied) + 0.5) * is_new
        if not self._tiles:
            return join([classes, singles * is_new, unseen])
        tiles = has(self._tiles)
        unseen += lacking(tiles, len(self._tiles), 1) * _TILE_WEIGHT
        return join([classes, tiles * _TILE_WEIGHT, singles * is_new, unseen])

    def _commonest(self, choices: list[tuple[int, ...]], most: int) -> list[_Part]:
        parts = (tuple((p, row[p]) for p in places) for row in self._rows for places in choices)
        return sorted(part for part, _ in Counter(parts).most_common(most))

    def _flags(self, parts: list[_Part]) -> Floats:
        flags = np.ones((len(self._rows), len(parts)), np.float32)
        for column, part in enumerate(parts):
            for place, value in part:
                flags[:, column] *= self._rows[:, place] == value
        return flags
