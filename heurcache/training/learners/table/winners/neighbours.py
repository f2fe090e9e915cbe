"""The winners of nearby problems, where what counts as near is learnt."""

import numpy as np
import torch
from torch import Tensor, nn

from heurcache._runtime.arrays import Floats
from heurcache.training.descent import descend
from heurcache.training.learners.table.winners.classes import Classes
from heurcache.training.terms import Term

# These keep the graph well inside the format's bounds on memory and work.
_MOST_PROBLEMS, _MOST_VALUES, _MOST_PAIRS = 11_000, 2**22, 28_000
_LEAST_DENSE, _DENSE_SHARE = 64, 0.4  # A dense size has more distinct values than both.
_LEAST_GAP = 1e-4
_STEPS_AVERAGED = 16
_BATCH, _COMPARED = 64, 3000
_RATE = 0.1
_FIRST_SCALE = 0.8
_SOFTENING = 0.2
_LEAST_CHANCE = 0.01  # So that winners which no neighbour shares do not steer the scales.
# Coordinates are multiples of 1/_GRID. Distances are then exact, whatever order they are summed in.
_GRID = 16


class Neighbours:
    """A neighbour at a distance d weighs exp(-d), and each feature has its own scale.

    Where a size is sampled densely, winners may change within a thousandth of it. So the weight
    also falls with a power of the relative gap in that size, which favours the very nearest.
    """

    def __init__(self, rows: Floats, features: Tensor, groups: Tensor, classes: Classes) -> None:
        self._features, self._groups, self._classes = features, groups, classes
        self._log_scales = nn.Parameter(torch.zeros(features.shape[1]))
        counts = np.array([len(np.unique(column)) for column in rows.T]) * (rows > 0).all(axis=0)
        is_dense = counts.max() > max(_LEAST_DENSE, len(rows) * _DENSE_SHARE)
        self._dense = int(counts.argmax()) if is_dense else None
        self._sizes = torch.from_numpy(rows[:, counts.argmax()].copy())
        self._log_power = nn.Parameter(torch.zeros(()))
        self.reliability = 0.0  # How much of the weight falls on a problem's own kind of winner.
        most = min(_MOST_PROBLEMS, _MOST_VALUES // features.shape[1])
        self._kept = torch.randperm(len(features))[:most].sort().values
        self._pairs = torch.randperm(len(classes.problem_of)).numpy()

    def train(self, steps: int, weights: Tensor) -> None:
        """Make it likely that a problem's neighbours in other groups share its kind of winner."""
        classes = self._classes
        kinds = np.zeros((len(self._features), classes.kind_of.max() + 1), np.float32)
        np.add.at(kinds, (classes.problem_of, classes.kind_of[classes.class_of]), classes.share_of)
        shares = torch.from_numpy(kinds)

        def next_loss() -> Tensor:
            ours = torch.multinomial(weights, _BATCH, replacement=True)
            theirs = self._kept[torch.randperm(len(self._kept))[:_COMPARED]]
            squares = (self._log_scales.exp() * _FIRST_SCALE) ** 2
            a, b = self._features[ours], self._features[theirs]
            apart = ((a * a) @ squares)[:, None] + (b * b) @ squares - 2 * (a * squares) @ b.T
            distances = (apart.clamp(min=0) + _SOFTENING).sqrt()
            is_kin = self._groups[ours, None] == self._groups[theirs]
            if self._dense is not None:
                a, b = self._sizes[ours, None], self._sizes[theirs]
                gaps = (a - b).abs() / (a + b) + _LEAST_GAP
                distances = distances + gaps.log() * self._log_power.exp()
            near = (-distances - 1e4 * is_kin).softmax(1)
            chances = (near * (shares[ours] @ shares[theirs].T)).sum(1)
            self.reliability += (chances.mean().item() - self.reliability) / _STEPS_AVERAGED
            return -(chances + _LEAST_CHANCE).log().mean()

        learnt = [self._log_scales, self._log_power]
        descend(learnt, next_loss, lambda: None, steps=steps, rate=_RATE, decay=0)

    def emit(self, row: Term, features: Term) -> Term:
        """Return each class's share of the neighbours' wins."""
        classes, kept = self._classes, self._kept.numpy()
        scales = self._log_scales.detach().exp().numpy() * np.float32(_FIRST_SCALE * _GRID)
        stored = np.round(self._features.numpy()[kept] * scales) + 0
        ours = (features * scales).apply("Round")
        square = (ours * ours).dense(np.ones((len(scales), 1)), [0])
        apart = ours.dense(-2 * stored.T, np.square(stored).sum(axis=1)) + square
        distances = (apart.at_least(0) + _SOFTENING * _GRID**2).apply("Sqrt")
        logits = distances / -_GRID
        if self._dense is not None:
            size, theirs = row[self._dense].at_least(0), self._sizes.numpy()[kept]
            gaps = (size - theirs).apply("Abs") / (size + theirs) + _LEAST_GAP
            logits -= gaps.apply("Log") * self._log_power.exp().item()
        weights = logits.apply("Softmax", axis=1)

        # With the pairs in the order of their classes, a class's sum is a step of the running sum.
        pairs = self._pairs[np.isin(classes.problem_of[self._pairs], kept)]
        is_first = np.zeros(len(pairs), np.bool_)
        is_first[np.unique(classes.problem_of[pairs], return_index=True)[1]] = True
        pairs = pairs[np.argsort(~is_first, kind="stable")[:_MOST_PAIRS]]
        pairs = pairs[np.lexsort((pairs, classes.class_of[pairs]))]
        owners = np.searchsorted(kept, classes.problem_of[pairs])
        shares = weights[[0, *owners]] * [0, *(1 / np.bincount(owners)[owners])]
        running: Term = shares.apply("CumSum", features.graph.constant(1, dtype=np.int64))
        ends = np.searchsorted(classes.class_of[pairs], np.arange(len(classes.parts) + 1)).tolist()
        return (running[ends[1:]] - running[ends[:-1]]).at_least(0)
