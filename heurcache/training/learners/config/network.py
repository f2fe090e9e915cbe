"""The network of a configuration model: its layers, its training, and its ONNX graphs.

A score is the dot product of a problem's encoding and a configuration's. If the configurations have
tiles, the output of a small "pair network" is added, which sees how the tile fits the problem.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from heurcache.families.conv.convolution import ROW_FIELDS, conv_rows
from heurcache.model.recipes.instance import PARAMS, InstanceConfig, instance_side
from heurcache.training.learners.config import features
from heurcache.training.learners.config.features import GEMM_WIDTH, TILE_WIDTH
from heurcache.training.learners.config.settings import ConfigSettings
from heurcache.training.learners.config.winner_table import WinnerTable
from heurcache.training.loop import train_adamw
from heurcache.training.terms import Scaled, Term, compiled, join, write_graph

# The logit of a configuration that is not offered for a problem. Its probability is then zero.
_NOT_OFFERED_LOGIT = -1e4
# Used if nothing tells the device's own count. It affects only the scale of the wave features.
_TYPICAL_COMPUTE_UNITS = 128


class ConfigNetwork(nn.Module):
    """Scores every configuration of a table of winners, for any of the table's problems.

    `forward` computes the scores in torch for training, and `graphs` writes the same computation
    in ONNX. The features of all problems and configurations are computed once, up front.
    """

    def __init__(self, table: WinnerTable, settings: ConfigSettings) -> None:
        super().__init__()
        self._winner_table = table
        self._settings = settings
        self._prepare_problems()
        self._prepare_configs()

        width, pair_width = settings.width, settings.pair_width
        feature_count = self._outline.width + self._detail.width + len(self._sources)
        self.problem_input = nn.Linear(feature_count, width)
        self.problem_residual = nn.Linear(width, width)
        self.problem_output = nn.Linear(width, settings.rank)
        self.config_output = nn.Linear(self._config_features.width, settings.rank)
        if pair_width:
            fit_width = self._compute_fit(self._gemm_sizes[:1], self._tiles[:1]).shape[1]
            self.pair_context = nn.Linear(width, pair_width)
            self.pair_input = nn.Linear(fit_width, pair_width)
            self.pair_output = nn.Linear(pair_width, 1)

    def _prepare_problems(self) -> None:
        """Compute the features of each win's problem."""
        wins = self._winner_table.wins
        rows = conv_rows([win.problem for win in wins])
        self._compute_units = [win.device.compute_units or _TYPICAL_COMPUTE_UNITS for win in wins]
        gemm = compiled(features.gemm, row=len(ROW_FIELDS), units=1)
        self._gemm_sizes = gemm(rows, np.array(self._compute_units, np.float32)[:, None])
        self._outline = Scaled(features.outline, rows, self._gemm_sizes)
        self._detail = Scaled(features.detail, rows, self._gemm_sizes)
        self._outline_values = torch.from_numpy(self._outline.compute(rows, self._gemm_sizes))
        self._detail_values = torch.from_numpy(self._detail.compute(rows, self._gemm_sizes))
        # A one-hot input tells the network the source of a win: its arch, and whether it is only a
        # starting model's guess.
        sources = [(win.device.name, win.is_guess) for win in wins]
        self._sources = sorted(set(sources))
        self._source_of_win = torch.tensor([self._sources.index(source) for source in sources])

    def _prepare_configs(self) -> None:
        """Compute the features and the tile of each configuration."""
        names = self._winner_table.names
        recipe = InstanceConfig(instance_side(names, {}))
        rows = np.array([recipe.row(name) for name in names], np.float32)
        self._config_features = features.config_features(rows)
        self._config_values = torch.from_numpy(self._config_features.compute(rows))
        # Many configurations share a tile, so training runs the pair network once for each tile.
        tiles = compiled(features.tile, config=len(PARAMS))(rows)
        self._tiles, tile_of_config = np.unique(tiles, axis=0, return_inverse=True)
        self._tile_of_config = torch.from_numpy(tile_of_config.ravel())
        self._compute_fit = compiled(features.fit, sizes=GEMM_WIDTH, tiles=TILE_WIDTH)

    def learn(self, on_step: Callable[[], Any]) -> None:
        """Make each winner likely among the configurations that could have served its problem."""
        settings = self._settings
        winners = torch.from_numpy(self._winner_table.winner)
        weights = torch.tensor([win.weight for win in self._winner_table.wins])
        drawn = torch.multinomial(weights, settings.steps * settings.batch, replacement=True)
        batches = iter(drawn.view(-1, settings.batch))

        def next_loss() -> Tensor:
            batch = next(batches)
            return functional.cross_entropy(self(batch), winners[batch])

        train_adamw(
            self.parameters(),
            next_loss,
            on_step,
            steps=settings.steps,
            lr=settings.learning_rate,
            weight_decay=settings.weight_decay,
        )
        # Rounding to bfloat16 makes half of each weight's bytes zero, so that the file compresses.
        for weight in self.parameters():
            weight.data = weight.data.bfloat16().float()

    def forward(self, batch: Tensor) -> Tensor:
        """Return the score of every configuration, for each of the wins that `batch` indexes."""
        settings, table = self._settings, self._winner_table
        detail = functional.dropout(self._detail_values[batch], settings.dropout, self.training)
        source = torch.eye(len(self._sources))[self._source_of_win[batch]]
        inputs = torch.cat([self._outline_values[batch], detail * settings.detail, source], dim=1)
        hidden = self.problem_input(inputs)
        hidden = hidden.relu() + self.problem_residual(hidden.relu()).relu()
        scores: Tensor = self.problem_output(hidden) @ self.config_output(self._config_values).T
        if settings.pair_width:
            scores = scores + self._tile_scores(batch, hidden).index_select(1, self._tile_of_config)
        is_offered = table.offers[table.offer[batch.numpy()]]
        return scores.masked_fill(torch.from_numpy(~is_offered), _NOT_OFFERED_LOGIT)

    def _tile_scores(self, batch: Tensor, hidden: Tensor) -> Tensor:
        """Run the pair network on every problem of the batch with every distinct tile."""
        sizes = self._gemm_sizes[batch.numpy()].repeat(len(self._tiles), axis=0)
        tiles = np.tile(self._tiles, (len(batch), 1))
        fit = torch.from_numpy(self._compute_fit(sizes, tiles))
        pairs = self.pair_input(fit).unflatten(0, (len(batch), -1))
        pairs = pairs + self.pair_context(hidden)[:, None]
        scores: Tensor = self.pair_output(pairs.relu_())[..., 0]
        return scores

    def graphs(self, arch: str) -> tuple[bytes, bytes, bytes | None]:
        """Return the input encoder, the config encoder and any scorer, for the model of one arch.

        If there is a pair network, it runs in the scorer. The encodings then carry what it needs:
        a problem's ends with its GEMM's sizes and its context, and a configuration's with its tile.
        """
        settings = self._settings
        rank, pair_width = settings.rank, settings.pair_width
        context_start = rank + GEMM_WIDTH
        # The source and the compute units become constants: those of most of the arch's own wins.
        source = self._sources.index((arch, False))
        arch_units = np.compress(self._source_of_win == source, self._compute_units)
        ((compute_units, _),) = Counter(arch_units).most_common(1)

        def encode_problem(row: Term) -> list[Term]:
            zeros = row[0] * 0  # Adding a constant to this column repeats it for every row.
            sizes = features.gemm(row, zeros + compute_units)
            outline, detail = self._outline(row, sizes), self._detail(row, sizes)
            one_hot_source = zeros + np.eye(len(self._sources))[source]
            inputs = join([outline, detail * settings.detail, one_hot_source])
            hidden = _dense(self.problem_input, inputs).apply("Relu")
            hidden += _dense(self.problem_residual, hidden).apply("Relu")
            encoding = _dense(self.problem_output, hidden)
            if pair_width:
                encoding = join([encoding, sizes, _dense(self.pair_context, hidden)])
            return [encoding]

        def encode_config(row: Term) -> list[Term]:
            encoding = _dense(self.config_output, self._config_features(row))
            if pair_width:
                encoding = join([encoding, features.tile(row)])
            return [encoding]

        def score(problem: Term, config: Term) -> list[Term]:
            sizes = problem.span(rank, context_start)
            context = problem.span(context_start, context_start + pair_width)
            fit = features.fit(sizes, config.span(rank, rank + TILE_WIDTH))
            products = problem.span(0, rank) * config.span(0, rank)
            dot_product = products.dense(np.ones((rank, 1)), [0])
            pair_hidden = (_dense(self.pair_input, fit) + context).apply("Relu")
            return [dot_product + _dense(self.pair_output, pair_hidden)]

        input_encoder = write_graph(encode_problem, problem=len(ROW_FIELDS))
        config_encoder = write_graph(encode_config, config=len(PARAMS))
        if not pair_width:
            return input_encoder, config_encoder, None
        scorer = write_graph(score, problem=context_start + pair_width, config=rank + TILE_WIDTH)
        return input_encoder, config_encoder, scorer


def _dense(layer: nn.Linear, rows: Term) -> Term:
    """Write a trained torch layer into the graph."""
    return rows.dense(layer.weight.detach().numpy().T, layer.bias.detach().numpy())
