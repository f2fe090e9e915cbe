"""The network, its training and its graphs.

A score is a dot product of the two encodings, plus, where configurations have tiles, a small
network over each pair that sees how the tile fits the problem.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from heurcache.families.conv.convolution import ROW_FIELDS
from heurcache.model.graph import Floats
from heurcache.model.graph_builder import GraphBuilder
from heurcache.model.recipes.instance import PARAMS
from heurcache.training.descent import descend
from heurcache.training.learners.config import geometry
from heurcache.training.learners.config.examples import ConfigSettings, Examples

_NOT_OFFERED = -1e4


class ConfigNetwork(nn.Module):
    def __init__(self, examples: Examples, settings: ConfigSettings) -> None:
        super().__init__()
        self._examples, self._settings = examples, settings
        self._fit = geometry.runner(
            geometry.fit_features, geometry.SIZES_WIDTH, geometry.TILE_WIDTH
        )
        fit_width = self._fit(examples.sizes[:1], examples.tiles[:1]).shape[1]
        # The first columns of each side's first layer feed the pair network.
        self._pair = pair = settings.pair_width * examples.has_tiles
        self._parts = [examples.outline.shape[1], examples.detail.shape[1], len(examples.devices)]
        self.problem = nn.Linear(sum(self._parts), pair + settings.hidden_width)
        self.towards = nn.Linear(settings.hidden_width, settings.rank)
        self.config = nn.Linear(examples.configs.shape[1], pair + settings.rank)
        self.fit = nn.Linear(fit_width, settings.pair_width)
        self.second = nn.Linear(settings.pair_width, settings.pair_width)
        self.last = nn.Linear(settings.pair_width + fit_width, 1)

    def learn(self, on_step: Callable[[], Any]) -> None:
        """Make each winner likely among the configurations that could have served its problem."""
        settings, winners = self._settings, torch.from_numpy(self._examples.winner)

        def next_loss() -> Tensor:
            batch = torch.randint(len(winners), (settings.batch,))
            return functional.cross_entropy(self(batch.numpy()), winners[batch])

        steps, rate, decay = settings.steps, settings.learning_rate, settings.weight_decay
        descend(self.parameters(), next_loss, on_step, steps=steps, rate=rate, decay=decay)

    def forward(self, batch: Any) -> Tensor:
        """Score every configuration for the wins numbered `batch`."""
        data, settings, pair = self._examples, self._settings, self._pair
        detail = torch.from_numpy(data.detail[batch] * settings.detail)
        features = (
            torch.from_numpy(data.outline[batch]),
            functional.dropout(detail, settings.detail_dropout, self.training),
            torch.eye(len(data.devices))[data.device[batch]],
        )
        problems = self.problem(torch.cat(features, dim=1))
        described = torch.from_numpy(data.configs)
        configs = self.config(functional.dropout(described, settings.config_dropout, self.training))
        scores: Tensor = self.towards(problems[:, pair:].relu()) @ configs[:, pair:].T
        offered = torch.from_numpy(data.offers[data.offer[batch]])
        if pair:
            row, column = offered.nonzero(as_tuple=True)
            fit = torch.from_numpy(
                self._fit(data.sizes[batch][row.numpy()], data.tiles[column.numpy()])
            )
            hidden = problems[:, :pair].index_select(0, row) + self.fit(fit)
            hidden = (hidden + configs[:, :pair].index_select(0, column)).relu()
            extra = self.last(torch.cat([self.second(hidden).relu(), fit], dim=1))
            scores = scores.index_put((row, column), extra[:, 0], accumulate=True)
        return scores.masked_fill(~offered, _NOT_OFFERED)

    def graphs(self, arch: str) -> tuple[bytes, bytes, bytes | None]:
        """Return the input encoder, the config encoder and any scorer, for one arch's device."""
        return (
            self._input_encoder(arch),
            self._config_encoder(),
            self._scorer() if self._pair else None,
        )

    def _input_encoder(self, arch: str) -> bytes:
        data, graph = self._examples, GraphBuilder()
        row = graph.input("problem", len(ROW_FIELDS))
        sizes = geometry.gemm_sizes(graph, row, data.compute_units(arch))
        weight, bias = _weights(self.problem)
        outline, detail, devices = np.split(weight, np.cumsum(self._parts)[:-1])
        outline = outline / data.spread[:, None]
        bias = bias + devices[data.devices.index((arch, False))] - data.mean @ outline
        first = graph.dense(geometry.outline(graph, row, sizes), outline, bias)
        if self._settings.detail:
            details = data.conv_features.emit(graph, row, detail * self._settings.detail, 0 * bias)
            first = graph.node("Add", first, details)
        hidden = graph.node("Relu", _slice(graph, first, self._pair, len(bias)))
        encoding = graph.dense(hidden, *_weights(self.towards))
        if self._pair:
            parts = sizes, _slice(graph, first, 0, self._pair), encoding
            encoding = graph.node("Concat", *parts, axis=1)
        return graph.finish([encoding])

    def _config_encoder(self) -> bytes:
        graph = GraphBuilder()
        row = graph.input("config", len(PARAMS))
        features = self._examples.config_features.emit(graph, row)
        encoding = graph.dense(features, *_weights(self.config))
        if self._pair:
            encoding = graph.node("Concat", geometry.tile_sizes(graph, row), encoding, axis=1)
        return graph.finish([encoding])

    def _scorer(self) -> bytes:
        graph, sides = GraphBuilder(), []
        for name, sizes in (("problem", geometry.SIZES_WIDTH), ("config", geometry.TILE_WIDTH)):
            ends = np.cumsum([0, sizes, self._pair, self._settings.rank]).tolist()
            encoding = graph.input(name, ends[-1])
            sides.append([_slice(graph, encoding, *ends[i : i + 2]) for i in range(3)])
        geometries, hiddens, towards = zip(*sides, strict=True)
        fit = geometry.fit_features(graph, *geometries)
        first = graph.node("Sum", *hiddens, graph.dense(fit, *_weights(self.fit)))
        second = graph.dense(graph.node("Relu", first), *_weights(self.second))
        parts = graph.node("Relu", second), fit, graph.node("Mul", *towards)
        weight, bias = _weights(self.last)
        weight = np.concatenate([weight, np.ones((self._settings.rank, 1), np.float32)])
        return graph.finish([graph.dense(graph.node("Concat", *parts, axis=1), weight, bias)])


def _weights(layer: nn.Linear) -> tuple[Floats, Floats]:
    return layer.weight.detach().numpy().T, layer.bias.detach().numpy()


def _slice(graph: GraphBuilder, matrix: str, start: int, stop: int) -> str:
    bounds = (graph.constant([value], dtype=np.int64) for value in (start, stop, 1))
    return graph.node("Slice", matrix, *bounds)
