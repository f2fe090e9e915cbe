"""Fitting an ensemble to timings, and writing it as a model's graphs."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import smooth_l1_loss

from heurcache._runtime.arrays import Floats
from heurcache.devices.names import Arch
from heurcache.formats.tables.measurements import Measurements
from heurcache.model.metadata import Side
from heurcache.training.descent import descend
from heurcache.training.learners.table import columns
from heurcache.training.learners.table.discovery import Half, discover
from heurcache.training.learners.table.features import side_features
from heurcache.training.learners.table.lists import Batch, Lists
from heurcache.training.learners.table.network import Ensemble, Outputs
from heurcache.training.learners.table.tiling import Pairing
from heurcache.training.terms import Scaled, Term, join, write_graph

_PAIRS_A_STEP = 480
_LEAST_PROBLEMS_A_STEP = 4
_SAMPLED_PAIRS = 12_000
_MOST_CACHED_FEATURES = 2**26
_RATE = 0.01
_DECAY = 0.2

# The loss. Differences in log time matter among the fastest few, and hardly at all far behind.
_SHARPNESS = 30.0
_FOCUS = 2.0
_LEAST_WEIGHT = 0.1
_FAR_BEHIND = 3.0
_NOISE = 0.03
_ABSENT = 1e3
_CHOICE_WEIGHT, _REGRET_WEIGHT, _RELATIVE_WEIGHT, _TIME_WEIGHT = 0.1, 1.0, 3.0, 0.3


class Fit:
    """Features and weights learnt from `data` alone. Make and use it under `seeded`."""

    def __init__(
        self, data: Measurements, sides: tuple[Side, Side], arch: Arch, members: int, seed: int
    ) -> None:
        self._random = random = np.random.default_rng(seed % 2**63)
        self._lists = lists = Lists(data)
        self.input, self.config = sides
        self._problem_rows = columns.rows_of(self.input, data.problems)
        self._config_rows = columns.rows_of(self.config, data.configs)
        sampled = random.permutation(lists.usable)[: int(_SAMPLED_PAIRS / lists.mean_length)]
        sample = lists.batch(sampled, random)
        rows = self._rows(sample)
        ours, theirs = map(_half, (self.input, self.config), rows)
        self._tiling = discover(ours, theirs, sample.owners, sample.losses, arch)
        self._problem = side_features(self._problem_rows, columns.amounts(self.input), sizes=True)
        self._config = side_features(self._config_rows, columns.amounts(self.config), sizes=False)
        self._pairing = Pairing(self._tiling, len(self.input.params))
        self._pair = Scaled(self._pairing.of_rows, *rows)
        widths = self._problem.width + 1, self._config.width, self._pair.width
        mean_log_time = float(np.nanmean(sample.log_times))
        self._network = Ensemble(members, widths, mean_log_time)

    def train(self, steps: int, on_step: Callable[[], object]) -> None:
        lists, random = self._lists, self._random
        # A last input marks foreign problems, so that the network can tell where they differ.
        marked = [self._problem.compute(self._problem_rows), lists.foreign * np.float32(2)]
        problems = torch.from_numpy(np.column_stack(marked))
        configs = torch.from_numpy(self._config.compute(self._config_rows))
        pairs = self._pair_source()
        size = max(_LEAST_PROBLEMS_A_STEP, round(_PAIRS_A_STEP / lists.mean_length))
        queue = lists.usable[:0]

        def next_loss() -> Tensor:
            nonlocal queue
            if len(queue) < size:
                queue = np.concatenate([queue, random.permutation(lists.usable)])
            batch, queue = lists.batch(queue[:size], random), queue[size:]
            distinct, picks = np.unique(batch.configs, return_inverse=True)
            outputs = self._network(
                problems[batch.problems],
                configs[distinct],
                *map(torch.from_numpy, (pairs(batch), batch.owners, picks)),
            )
            return _loss(outputs, batch)

        descend(
            self._network.parameters(), next_loss, on_step, steps=steps, rate=_RATE, decay=_DECAY
        )

    def graphs(self) -> tuple[bytes, bytes, bytes]:
        """Return the two encoders and the scorer."""
        network, pairing, width = self._network, self._pairing, self.encoding_width

        def problem(row: Term) -> list[Term]:
            features = self._problem(row)
            return [network.emit_problem(join([features, features[0] * 0]), pairing.problem(row))]

        def config(row: Term) -> list[Term]:
            return [network.emit_config(self._config(row), pairing.config(row))]

        def scorer(ours: Term, theirs: Term) -> list[Term]:
            return network.emit_pair(
                ours + theirs, pairing.width, lambda both: self._pair.of(pairing.features(both))
            )

        return (
            write_graph(problem, row=len(self.input.params)),
            write_graph(config, row=len(self.config.params)),
            write_graph(scorer, problem=width, config=width),
        )

    @property
    def compute_units(self) -> set[int]:
        """The counts that it reckons waves over."""
        return {grid.units for grid in self._tiling.grids}

    @property
    def encoding_width(self) -> int:
        """The width of a configuration's encoding."""
        return self._network.width + self._pairing.width

    def _rows(self, batch: Batch) -> tuple[Floats, Floats]:
        return self._problem_rows[batch.problems[batch.owners]], self._config_rows[batch.configs]

    def _pair_source(self) -> Callable[[Batch], Floats]:
        """Compute each pair's features once if they fit in memory, and else at every use."""
        count, width = self._lists.pair_count, self._pair.width
        if count * width > _MOST_CACHED_FEATURES:
            return lambda batch: self._pair.compute(*self._rows(batch))
        cache, known = np.empty((count, width), np.float32), np.zeros(count, np.bool_)

        def cached(batch: Batch) -> Floats:
            if not known[batch.pairs].all():
                cache[batch.pairs] = self._pair.compute(*self._rows(batch))
                known[batch.pairs] = True
            return cache[batch.pairs]

        return cached


def _half(side: Side, rows: Floats) -> Half:
    return Half(side.params, columns.amounts(side), rows)


def _loss(outputs: Outputs, batch: Batch) -> Tensor:
    """Sum the members' losses, so that each learns as it would alone. Every problem counts once."""
    count, longest = len(batch.problems), int(batch.places.max()) + 1
    cells = torch.from_numpy(batch.owners * longest + batch.places)

    def listed(values: Tensor, absent: float) -> Tensor:
        table = values.new_full((*values.shape[:-1], count * longest), absent)
        return table.index_copy(-1, cells, values).view(*values.shape[:-1], count, longest)

    losses, log_times = torch.from_numpy(batch.losses), torch.from_numpy(batch.log_times)
    gaps = listed(losses, _ABSENT)
    chances = listed(outputs.preference, -_ABSENT).log_softmax(-1)
    total = -_CHOICE_WEIGHT * ((-_SHARPNESS * gaps).softmax(-1) * chances).sum()
    total += _REGRET_WEIGHT * (chances.exp() * -(-gaps).expm1()).sum()
    weights = (-_FOCUS * gaps).exp() + _LEAST_WEIGHT * (gaps < _ABSENT)
    weights /= weights.sum(-1, keepdim=True)
    errors = listed(outputs.relative - losses.clamp(max=_FAR_BEHIND), 0)
    offsets = (errors * weights).sum(-1, keepdim=True).expand_as(errors)
    relative = smooth_l1_loss(errors, offsets, reduction="none", beta=_NOISE)
    misses = (outputs.base + outputs.relative.detach() - log_times.nan_to_num()).abs()
    misses = listed(misses * ~log_times.isnan(), 0)
    return (total + ((_RELATIVE_WEIGHT * relative + _TIME_WEIGHT * misses) * weights).sum()) / count
