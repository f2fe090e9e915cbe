"""Learning from winners alone: a mixture of a network's guess and the neighbours' winners.

The network generalises, and the neighbours hold the exceptions that it smooths over. Each gives
every class a probability; the encoders then score a configuration as `Classes` describes.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import add

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, silu

from heurcache.devices.names import Arch
from heurcache.formats.tables.measurements import Measurements
from heurcache.model.metadata import Side
from heurcache.onnx_graph.builder import GraphBuilder
from heurcache.training.descent import descend
from heurcache.training.learners.table import columns
from heurcache.training.learners.table.discovery import Half, limits_of_arch
from heurcache.training.learners.table.features import side_features
from heurcache.training.learners.table.lists import FOREIGN
from heurcache.training.learners.table.network import Dense, swish
from heurcache.training.learners.table.winners.classes import Classes
from heurcache.training.learners.table.winners.coverage import coverage
from heurcache.training.learners.table.winners.neighbours import Neighbours
from heurcache.training.terms import Term, compiled, join, write_graph

_WIDTHS = (128, 64)
_INPUT_DROPOUT, _DROPOUT = 0.1, 0.2
_BATCH = 128
_RATE, _DECAY = 0.01, 0.2
# With fewer groups, flags of single sizes and a long fit of the metric only learn them by heart.
_MANY_GROUPS = 64
_NEIGHBOUR_STEPS = 70, 150


class WinnersFit:
    """Make and use it under `seeded`. A problem's neighbours are those of other `groups`."""

    def __init__(
        self,
        data: Measurements,
        sides: tuple[Side, Side],
        groups: Sequence[str],
        arch: Arch,
        members: int,
    ) -> None:
        self.input, self.config = sides
        rows = columns.rows_of(self.input, data.problems)
        self._is_rich = rich = len(set(groups)) >= _MANY_GROUPS
        self._problem = side_features(rows, columns.amounts(self.input), sizes=True, common=rich)
        foreign = np.array([FOREIGN in problem for problem in data.problems], np.float32)
        features = np.column_stack([self._problem.compute(rows), 2 * foreign])
        configs = columns.rows_of(self.config, data.configs)
        self._classes = classes = Classes(
            Half(self.config.params, columns.amounts(self.config), configs), data
        )
        self.encoding_width = classes.width
        self._features = torch.from_numpy(features[classes.problems])
        self._foreign = foreign[classes.problems]
        numbers = np.unique(groups, return_inverse=True)[1][classes.problems]
        self._rows = rows[classes.problems]
        self._neighbours = Neighbours(
            self._rows, self._features, torch.from_numpy(numbers), classes
        )
        self._coverage = partial(
            coverage,
            problem=Half(self.input.params, columns.amounts(self.input), rows),
            tiles=classes.tiles,
            units=arch.compute_units or limits_of_arch(arch)[0],
        )
        # The last layer weighs each part, and then each feature of the tiles' coverage.
        count = len(self._coverage(Term(graph := GraphBuilder(), graph.input("row", 1))))
        self._splits = [classes.parts.shape[1], count]
        widths = (features.shape[1], *_WIDTHS, sum(self._splits))
        self._layers = nn.ModuleList(map(Dense, [members] * 3, widths, widths[1:]))
        self._members = members

    def train(self, steps: int, on_step: Callable[[], object]) -> None:
        # The job's own problems are drawn as often as the foreign ones, if they are fewer.
        share = min(1.0, (1 - self._foreign).sum() / max(1, self._foreign.sum()))
        weights = torch.from_numpy(np.where(self._foreign, max(share, 1e-3), 1))
        self._neighbours.train(min(steps, _NEIGHBOUR_STEPS[self._is_rich]), weights)
        parts = torch.from_numpy(self._classes.parts.T.copy())
        has_tile, count = torch.from_numpy(self._classes.has_tile.T.copy()), self._splits[1]
        covered = compiled(lambda row: join(self._coverage(row) or [row]), row=self._rows.shape[1])

        def next_loss() -> Tensor:
            drawn = torch.multinomial(weights, _BATCH, replacement=True)
            first, second, last = self._layers
            rows = dropout(self._features[drawn].expand(self._members, -1, -1), _INPUT_DROPOUT)
            hidden = silu(second(dropout(silu(first(rows)), _DROPOUT)))
            of_parts, of_coverage = last(hidden).split(self._splits, -1)
            logits = of_parts @ parts
            if count:
                found = torch.from_numpy(covered(self._rows[drawn.numpy()])).view(_BATCH, count, -1)
                logits = logits + torch.einsum("mbf,bft->mbt", of_coverage, found) @ has_tile
            logs = logits.log_softmax(-1)
            shares = torch.from_numpy(self._classes.shares(drawn.numpy()))
            # Where several tie, half the loss asks for each of them and half for any one.
            any_one = (logs.exp() * (shares > 0)).sum(-1).add(1e-6).log()
            loss: Tensor = -((logs * shares).sum() + any_one.sum()) / (2 * _BATCH)
            return loss

        descend(
            self._layers.parameters(), next_loss, on_step, steps=steps, rate=_RATE, decay=_DECAY
        )
        for parameter in self._layers.parameters():  # With fewer digits, the file deflates.
            parameter.data = parameter.data.half().float()

    def graphs(self) -> tuple[bytes, bytes]:
        """Return the two encoders."""
        first, second, last = (layer for layer in self._layers if isinstance(layer, Dense))
        classes = self._classes

        def problem(row: Term) -> list[Term]:
            features = join([self._problem(row), row[0] * 0])
            weights = last.averaged(swish(second.apart(swish(first.shared(features)))))
            logits = weights.span(0, self._splits[0]).apply("MatMul", classes.parts.T)
            covered = enumerate(self._coverage(row), self._splits[0])
            if terms := [weights[place] * feature for place, feature in covered]:
                logits += reduce(add, terms).apply("MatMul", classes.has_tile.T)
            guess = logits.apply("Softmax", axis=1)
            # The two count alike, unless the neighbours are nearly always right.
            trust = max(2 * self._neighbours.reliability - 1, 0.5)
            chances = guess * (1 - trust) + self._neighbours.emit(row, features) * trust
            return [classes.emit_problem(chances)]

        return (
            write_graph(problem, row=len(self.input.params)),
            write_graph(lambda row: [classes.emit_config(row)], row=len(self.config.params)),
        )
