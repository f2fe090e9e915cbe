"""Learning from winners alone: a mixture of a network's guess and the neighbours' winners.

The network generalises, and the neighbours hold the exceptions that it smooths over. Each gives
every class a probability. The encoders then score a configuration as `classes` describes.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, silu

from heurcache._runtime.arrays import Floats
from heurcache.devices.names import Arch
from heurcache.model.metadata import RecipeSpec
from heurcache.training.learners.table import columns
from heurcache.training.learners.table.discovery import limits_of_arch
from heurcache.training.learners.table.features import side_features
from heurcache.training.learners.table.lists import FOREIGN, FOREIGN_INPUT
from heurcache.training.learners.table.measurements import Measurements
from heurcache.training.learners.table.network import Dense, swish
from heurcache.training.learners.table.roles import Columns
from heurcache.training.learners.table.winners.classes import Classes
from heurcache.training.learners.table.winners.coverage import Coverage
from heurcache.training.learners.table.winners.lookups import LookupGraphBuilder, Lookups
from heurcache.training.learners.table.winners.neighbours import Neighbours
from heurcache.training.learners.table.winners.vote import emit_vote
from heurcache.training.loop import train_adamw
from heurcache.training.terms import Term, compiled, join, write_graph

_HIDDEN_WIDTHS = (128, 64)
_INPUT_DROPOUT = 0.1
_HIDDEN_DROPOUT = 0.2
_BATCH_SIZE = 128
_LEARNING_RATE = 0.01
_WEIGHT_DECAY = 0.2
_MIN_FOREIGN_WEIGHT = 1e-3
# With fewer groups than this, flags for single sizes and a long fit of the neighbours' scales
# would only learn the groups by heart.
_MANY_GROUPS = 64
_NEIGHBOUR_STEPS_FEW_GROUPS = 70
_NEIGHBOUR_STEPS_MANY_GROUPS = 150


class WinnersFit:
    """Features and weights learnt from `data`, which has no times. Make and use it under `seeded`.

    `groups` has each problem's group. In training, a problem's neighbours are of other groups.
    """

    def __init__(
        self,
        data: Measurements,
        sides: tuple[RecipeSpec, RecipeSpec],
        groups: Sequence[str],
        arch: Arch,
        members: int,
    ) -> None:
        self.input, self.config = sides
        problems = Columns.of(self.input, columns.rows_of(self.input, data.problems))
        configs = Columns.of(self.config, columns.rows_of(self.config, data.configs))
        self._has_many_groups = len(set(groups)) >= _MANY_GROUPS
        self._problem_features = side_features(
            problems.rows, problems.amounts, divisibility=True, common_values=self._has_many_groups
        )
        self._classes = classes = Classes(configs, data)
        self.encoding_width = classes.encoding_width
        # Unlike a fit to timings, this one does not find out how many compute units the GPU has.
        self.compute_units: set[int] = set()

        is_foreign = np.array([FOREIGN in problem for problem in data.problems], np.float32)
        features = self._problem_features.compute(problems.rows)
        features = np.column_stack([features, FOREIGN_INPUT * is_foreign])
        self._features = torch.from_numpy(features[classes.problems])
        self._is_foreign = is_foreign[classes.problems]
        self._rows = problems.rows[classes.problems]
        group_of = torch.from_numpy(np.unique(groups, return_inverse=True)[1][classes.problems])
        self._neighbours = Neighbours(self._rows, self._features, group_of, classes)
        compute_units = arch.compute_units or limits_of_arch(arch).compute_units
        self._coverage = Coverage(problems, classes.tiles, compute_units)

        # The last layer gives a weight to each part, and then to each feature of the coverage.
        self._output_widths = [classes.parts.shape[1], self._coverage.feature_count]
        self._first = Dense(members, features.shape[1], _HIDDEN_WIDTHS[0])
        self._second = Dense(members, *_HIDDEN_WIDTHS)
        self._last = Dense(members, _HIDDEN_WIDTHS[1], sum(self._output_widths))
        self._members = members

    def train(self, steps: int, on_step: Callable[[], object]) -> None:
        """Fit the neighbours' scales, and then the network."""
        sampling_weights = self._sampling_weights()
        max_neighbour_steps = (
            _NEIGHBOUR_STEPS_MANY_GROUPS if self._has_many_groups else _NEIGHBOUR_STEPS_FEW_GROUPS
        )
        self._neighbours.train(min(steps, max_neighbour_steps), sampling_weights)
        parts = torch.from_numpy(self._classes.parts.T.copy())
        has_tile = torch.from_numpy(self._classes.has_tile.T.copy())
        feature_count = self._coverage.feature_count
        if feature_count:
            coverage_of = compiled(self._coverage.emit, row=self._rows.shape[1])

        def next_loss() -> Tensor:
            drawn = torch.multinomial(sampling_weights, _BATCH_SIZE, replacement=True)
            inputs = dropout(self._features[drawn].expand(self._members, -1, -1), _INPUT_DROPOUT)
            hidden = silu(self._second(dropout(silu(self._first(inputs)), _HIDDEN_DROPOUT)))
            part_weights, coverage_weights = self._last(hidden).split(self._output_widths, -1)
            logits = part_weights @ parts
            if feature_count:
                coverage = torch.from_numpy(coverage_of(self._rows[drawn.numpy()]))
                coverage = coverage.view(_BATCH_SIZE, feature_count, -1)
                tile_logits = torch.einsum("mbf,bft->mbt", coverage_weights, coverage)
                logits = logits + tile_logits @ has_tile
            return _loss(logits, torch.from_numpy(self._classes.shares(drawn.numpy())))

        layers = nn.ModuleList([self._first, self._second, self._last])
        train_adamw(
            layers.parameters(),
            next_loss,
            on_step,
            steps=steps,
            lr=_LEARNING_RATE,
            weight_decay=_WEIGHT_DECAY,
        )
        # Weights that are rounded to half precision compress well in the model's file.
        for parameter in layers.parameters():
            parameter.data = parameter.data.half().float()

    def graphs(self) -> tuple[bytes, bytes]:
        """Return the problems' encoder and the configurations' encoder."""
        graph = LookupGraphBuilder(len(self.input.params))
        return (
            graph.finish([self._emit_problem(graph.row, graph.lookups).name]),
            write_graph(lambda row: [self._classes.emit_config(row)], row=len(self.config.params)),
        )

    def _sampling_weights(self) -> Tensor:
        """Draw the job's own problems as often as the foreign ones, if its own are fewer."""
        own_count, foreign_count = (1 - self._is_foreign).sum(), self._is_foreign.sum()
        foreign_weight = max(min(1.0, own_count / max(1, foreign_count)), _MIN_FOREIGN_WEIGHT)
        return torch.from_numpy(np.where(self._is_foreign, foreign_weight, 1))

    def _emit_problem(self, row: Term, lookups: Lookups) -> Term:
        classes = self._classes
        is_foreign = row[0] * 0
        features = join([self._problem_features(row), is_foreign])
        hidden = swish(self._second.emit_separate(swish(self._first.emit_shared(features))))
        weight, bias = self._last.mean_arrays()
        guess = emit_guess(
            row, hidden, (weight, bias), classes.parts, classes.has_tile, self._coverage, lookups
        )
        vote = emit_vote(self._neighbours.voters(), row, features, lookups)
        # The two count alike, unless the neighbours are nearly always right.
        vote_weight = max(2 * self._neighbours.reliability - 1, 0.5)
        return classes.emit_problem(guess * (1 - vote_weight) + vote * vote_weight, lookups)


def emit_guess(
    row: Term,
    hidden: Term,
    last_layer: tuple[Floats, Floats],
    parts: Floats,
    has_tile: Floats,
    coverage: Coverage,
    lookups: Lookups,
) -> Term:
    """Return the network's probability for each class, from its last hidden layer."""
    (weight, bias), part_count, graph = last_layer, parts.shape[1], row.graph
    # onnxruntime multiplies these two constants once, at load. Their product is a third of their
    # size in memory, but it would not compress in the file as they do.
    class_weight = graph.node("MatMul", weight[:, :part_count], parts.T)
    logits = hidden.apply("Gemm", class_weight, parts @ bias[:part_count])
    if coverage.feature_count:
        coverage_weights = hidden.dense(weight[:, part_count:], bias[part_count:])
        tile_logits = coverage.emit_tile_logits(row, coverage_weights)
        logits += lookups.take(tile_logits, has_tile.argmax(axis=1))
    return logits.apply("Softmax", axis=1)


def _loss(logits: Tensor, shares: Tensor) -> Tensor:
    """Where several classes tie, half the loss asks for each of them, and half for any of them."""
    log_probabilities = logits.log_softmax(-1)
    log_any_winner = (log_probabilities.exp() * (shares > 0)).sum(-1).add(1e-6).log()
    return -((log_probabilities * shares).sum() + log_any_winner.sum()) / (2 * _BATCH_SIZE)
