"""The network, its training and its graphs.

A score is a dot product of the two encodings, plus, where configurations have tiles, a small
network over each pair that sees how the tile fits the problem.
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
from heurcache.training.descent import descend
from heurcache.training.learners.config import features
from heurcache.training.learners.config.contest import Contest, Settings
from heurcache.training.learners.config.features import GEMM_WIDTH, TILE_WIDTH
from heurcache.training.terms import Scaled, Term, compiled, join, write_graph

_NOT_OFFERED = -1e4
# Only the scale of the wave features rests on it, where nothing tells the device's own count.
_TYPICAL_COMPUTE_UNITS = 128


class ConfigNetwork(nn.Module):
    def __init__(self, contest: Contest, settings: Settings) -> None:
        super().__init__()
        self._contest, self._settings = contest, settings
        wins = contest.wins
        rows = conv_rows([win.problem for win in wins])
        self._units = [win.device.compute_units or _TYPICAL_COMPUTE_UNITS for win in wins]
        gemm = compiled(features.gemm, row=len(ROW_FIELDS), units=1)
        self._sizes = gemm(rows, np.array(self._units, np.float32)[:, None])
        self._views = [
            Scaled(one, rows, self._sizes) for one in (features.outline, features.detail)
        ]
        self._outline, self._detail = (
            torch.from_numpy(view.compute(rows, self._sizes)) for view in self._views
        )
        self._devices = sorted({win.group[::2] for win in wins})
        self._device = torch.tensor([self._devices.index(win.group[::2]) for win in wins])

        recipe = InstanceConfig(instance_side(contest.names, {}))
        rows = np.array([recipe.row(name) for name in contest.names], np.float32)
        self._describe = features.config_features(rows)
        self._configs = torch.from_numpy(self._describe.compute(rows))
        # Many configurations share a tile, so training runs the pair network once for each tile.
        tiles = compiled(features.tile, config=len(PARAMS))(rows)
        self._tiles, tile_of = np.unique(tiles, axis=0, return_inverse=True)
        self._tile_of = torch.from_numpy(tile_of.ravel())
        self._fit = compiled(features.fit, sizes=GEMM_WIDTH, tiles=TILE_WIDTH)

        width, pair = settings.width, settings.pair_width
        self.first = nn.Linear(sum(view.width for view in self._views) + len(self._devices), width)
        self.second = nn.Linear(width, width)
        self.towards = nn.Linear(width, settings.rank)
        self.config = nn.Linear(self._describe.width, settings.rank)
        if pair:
            self.context = nn.Linear(width, pair)
            self.fit = nn.Linear(self._fit(self._sizes[:1], tiles[:1]).shape[1], pair)
            self.last = nn.Linear(pair, 1)

    def learn(self, on_step: Callable[[], Any]) -> None:
        """Make each winner likely among the configurations that could have served its problem."""
        settings, winners = self._settings, torch.from_numpy(self._contest.winner)
        weights = torch.tensor([win.weight for win in self._contest.wins])
        drawn = torch.multinomial(weights, settings.steps * settings.batch, replacement=True)
        batches = iter(drawn.view(-1, settings.batch))

        def next_loss() -> Tensor:
            batch = next(batches)
            return functional.cross_entropy(self(batch), winners[batch])

        steps, rate, decay = settings.steps, settings.learning_rate, settings.weight_decay
        descend(self.parameters(), next_loss, on_step, steps=steps, rate=rate, decay=decay)
        for weight in self.parameters():  # Half of each weight's bytes are then zero, and compress.
            weight.data = weight.data.bfloat16().float()

    def forward(self, batch: Tensor) -> Tensor:
        """Score every configuration for the wins numbered `batch`."""
        settings, contest, rows = self._settings, self._contest, batch.numpy()
        detail = functional.dropout(self._detail[batch], settings.dropout, self.training)
        device = torch.eye(len(self._devices))[self._device[batch]]
        hidden = self.first(torch.cat([self._outline[batch], detail * settings.detail, device], 1))
        hidden = hidden.relu() + self.second(hidden.relu()).relu()
        scores: Tensor = self.towards(hidden) @ self.config(self._configs).T
        if settings.pair_width:
            sizes = self._sizes[rows].repeat(len(self._tiles), axis=0)
            fit = torch.from_numpy(self._fit(sizes, np.tile(self._tiles, (len(rows), 1))))
            pairs = self.fit(fit).unflatten(0, (len(rows), -1)) + self.context(hidden)[:, None]
            scores = scores + self.last(pairs.relu_())[..., 0].index_select(1, self._tile_of)
        return scores.masked_fill(
            torch.from_numpy(~contest.offers[contest.offer[rows]]), _NOT_OFFERED
        )

    def graphs(self, arch: str) -> tuple[bytes, bytes, bytes | None]:
        """Return the input encoder, the config encoder and any scorer, for one arch's device."""
        settings, number = self._settings, self._devices.index((arch, False))
        rank, pair, end = settings.rank, settings.pair_width, settings.rank + GEMM_WIDTH
        ((units, _),) = Counter(np.compress(self._device == number, self._units)).most_common(1)

        def encode_problem(row: Term) -> list[Term]:
            zero = row[0] * 0
            sizes = features.gemm(row, zero + units)
            outline, detail = (view(row, sizes) for view in self._views)
            device = zero + np.eye(len(self._devices))[number]
            hidden = _relu(self.first, join([outline, detail * settings.detail, device]))
            hidden += _relu(self.second, hidden)
            towards = _dense(self.towards, hidden)
            return [join([towards, sizes, _dense(self.context, hidden)]) if pair else towards]

        def encode_config(row: Term) -> list[Term]:
            encoding = _dense(self.config, self._describe(row))
            return [join([encoding, features.tile(row)]) if pair else encoding]

        def score(problem: Term, config: Term) -> list[Term]:
            sizes, context = problem.span(rank, end), problem.span(end, end + pair)
            fit = features.fit(sizes, config.span(rank, rank + TILE_WIDTH))
            dot = (problem.span(0, rank) * config.span(0, rank)).dense(np.ones((rank, 1)), [0])
            return [dot + _dense(self.last, (_dense(self.fit, fit) + context).apply("Relu"))]

        widths = {"problem": end + pair, "config": rank + TILE_WIDTH}
        return (
            write_graph(encode_problem, problem=len(ROW_FIELDS)),
            write_graph(encode_config, config=len(PARAMS)),
            write_graph(score, **widths) if pair else None,
        )


def _dense(layer: nn.Linear, rows: Term) -> Term:
    return rows.dense(layer.weight.detach().numpy().T, layer.bias.detach().numpy())


def _relu(layer: nn.Linear, rows: Term) -> Term:
    return _dense(layer, rows).apply("Relu")
