"""The winners of nearby problems, where what counts as near is learnt."""

import numpy as np
import torch
from torch import Tensor, nn

from heurcache._runtime.arrays import Floats
from heurcache.formats.tables.table import Indexes
from heurcache.training.learners.table.winners.classes import Classes
from heurcache.training.learners.table.winners.distances import source_params
from heurcache.training.learners.table.winners.vote import (
    GRID,
    MIN_GAP,
    SOFTENING,
    DenseSize,
    Voters,
    max_pairs,
)
from heurcache.training.loop import train_adamw

# These keep the graph inside the file format's bounds on memory and work.
_MAX_PROBLEMS = 11_000
_MAX_COORDINATES = 2**22
_MAX_PAIRS = 28_000

# A size is sampled densely if it has more distinct values than this, and than this share of rows.
_MIN_DENSE_VALUES = 64
_MIN_DENSE_SHARE = 0.4

_BATCH_SIZE = 64
_NEIGHBOURS_A_STEP = 3000
_LEARNING_RATE = 0.1
_INITIAL_SCALE = 0.8
_RELIABILITY_WINDOW_STEPS = 16
# Added to each probability in the loss, so that winners which no neighbour shares do not steer it.
_PROBABILITY_FLOOR = 0.01
# Taken off the logit of a neighbour in the problem's own group, which leaves it no weight.
_SAME_GROUP_PENALTY = 1e4


class Neighbours:
    """A neighbour at a distance d has the weight exp(-d), and each feature has its own scale.

    Where a size is sampled densely, winners may change within a thousandth of it. So the weight
    also falls with a power of the relative gap in that size, which favours the very nearest.
    """

    def __init__(self, rows: Floats, features: Tensor, groups: Tensor, classes: Classes) -> None:
        self._rows, self._features, self._groups, self._classes = rows, features, groups, classes
        self._log_scales = nn.Parameter(torch.zeros(features.shape[1]))
        self._dense_param = _densely_sampled_param(rows)
        self._log_gap_power = nn.Parameter(torch.zeros(()))
        # The share of the weight that falls on neighbours with the problem's own kind of winner.
        self.reliability = 0.0
        max_problems = min(_MAX_PROBLEMS, _MAX_COORDINATES // features.shape[1])
        self._stored = _problems_to_store(classes, max_problems)
        self._shuffled_pairs = torch.randperm(len(classes.problem_of)).numpy()

    def train(self, steps: int, sampling_weights: Tensor) -> None:
        """Make it likely that a problem's neighbours in other groups share its kind of winner."""
        classes = self._classes
        wins = np.zeros((len(self._features), classes.kind_of.max() + 1), np.float32)
        np.add.at(wins, (classes.problem_of, classes.kind_of[classes.class_of]), classes.share_of)
        kind_shares = torch.from_numpy(wins)

        def next_loss() -> Tensor:
            queries = torch.multinomial(sampling_weights, _BATCH_SIZE, replacement=True)
            neighbours = self._stored[torch.randperm(len(self._stored))[:_NEIGHBOURS_A_STEP]]
            distances = self._distances(queries, neighbours)
            is_same_group = self._groups[queries, None] == self._groups[neighbours]
            weights = (-distances - _SAME_GROUP_PENALTY * is_same_group).softmax(1)
            agreement = (weights * (kind_shares[queries] @ kind_shares[neighbours].T)).sum(1)
            change = agreement.mean().item() - self.reliability
            self.reliability += change / _RELIABILITY_WINDOW_STEPS
            return -(agreement + _PROBABILITY_FLOOR).log().mean()

        parameters = [self._log_scales, self._log_gap_power]
        train_adamw(
            parameters, next_loss, lambda: None, steps=steps, lr=_LEARNING_RATE, weight_decay=0
        )

    def voters(self) -> Voters:
        """Return what the graph holds of the neighbours."""
        classes, stored = self._classes, self._stored.numpy()
        scales = self._log_scales.detach().exp().numpy() * np.float32(_INITIAL_SCALE * GRID)
        points = np.round(self._features.numpy()[stored] * scales) + 0  # Adding 0 turns -0 into 0.
        dense_size = None
        if self._dense_param is not None:
            sizes = self._rows[stored, self._dense_param]
            dense_size = DenseSize(self._dense_param, sizes, self._log_gap_power.exp().item())
        pairs = self._stored_pairs()
        return Voters(
            scales,
            points,
            source_params(self._rows[stored], points),
            np.searchsorted(stored, classes.problem_of[pairs]),
            classes.class_of[pairs],
            classes.count,
            dense_size,
        )

    def _distances(self, queries: Tensor, neighbours: Tensor) -> Tensor:
        """Return the distance from each query to each neighbour. Both are indexes of problems."""
        squared_scales = (self._log_scales.exp() * _INITIAL_SCALE) ** 2
        ours, theirs = self._features[queries], self._features[neighbours]
        squares = (
            ((ours * ours) @ squared_scales)[:, None]
            + (theirs * theirs) @ squared_scales
            - 2 * (ours * squared_scales) @ theirs.T
        )
        distances = (squares.clamp(min=0) + SOFTENING).sqrt()
        if self._dense_param is None:
            return distances
        sizes = torch.from_numpy(self._rows[:, self._dense_param])
        ours, theirs = sizes[queries, None], sizes[neighbours]
        gaps = (ours - theirs).abs() / (ours + theirs) + MIN_GAP
        return distances + gaps.log() * self._log_gap_power.exp()

    def _stored_pairs(self) -> Indexes:
        """Choose one winner of every stored problem, and then as many tied winners as fit."""
        classes, stored = self._classes, self._stored.numpy()
        pairs = self._shuffled_pairs[np.isin(classes.problem_of[self._shuffled_pairs], stored)]
        is_first = np.zeros(len(pairs), np.bool_)
        is_first[np.unique(classes.problem_of[pairs], return_index=True)[1]] = True
        room = max_pairs(len(stored), classes.count, self._dense_param is not None)
        chosen: Indexes = pairs[np.argsort(~is_first, kind="stable")[: min(room, _MAX_PAIRS)]]
        return np.sort(chosen)


def _problems_to_store(classes: Classes, limit: int) -> Tensor:
    """Return the sorted indexes of at most `limit` problems, drawn at random if there are more.

    Those with several winners are kept first. They say which configurations are all good enough,
    where a single winner is partly chance.
    """
    shuffled = torch.randperm(len(classes.problems))
    has_one_winner = torch.from_numpy(np.bincount(classes.problem_of) == 1)[shuffled]
    return shuffled[has_one_winner.byte().argsort(stable=True)][:limit].sort().values


def _densely_sampled_param(rows: Floats) -> int | None:
    """Return the always positive param with most distinct values, if it has enough of them."""
    value_counts = [len(np.unique(column)) if (column > 0).all() else 0 for column in rows.T]
    if max(value_counts) > max(_MIN_DENSE_VALUES, len(rows) * _MIN_DENSE_SHARE):
        return int(np.argmax(value_counts))
    return None
