"""Fitting an ensemble to timings, and writing it as a model's graphs."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import smooth_l1_loss

from heurcache._runtime.arrays import Floats
from heurcache.devices.names import Arch
from heurcache.model.metadata import RecipeSpec
from heurcache.training.learners.table import columns
from heurcache.training.learners.table.discovery import discover
from heurcache.training.learners.table.features import side_features
from heurcache.training.learners.table.lists import FOREIGN_INPUT, Batch, Lists
from heurcache.training.learners.table.measurements import Measurements
from heurcache.training.learners.table.network import Ensemble, Outputs
from heurcache.training.learners.table.roles import Columns
from heurcache.training.learners.table.tiling import PairFeatures
from heurcache.training.loop import train_adamw
from heurcache.training.terms import Linear, Scaled, Term, join, write_graph

_PAIRS_A_STEP = 480
_MIN_PROBLEMS_A_STEP = 4
_SAMPLED_PAIRS = 12_000  # For finding the tiling, and for scaling the pairs' features.
_MAX_CACHED_FEATURES = 2**26
_LEARNING_RATE = 0.01
_WEIGHT_DECAY = 0.2

# The weights of the loss's four terms, which `_loss` describes.
_CHOICE_WEIGHT = 0.1
_REGRET_WEIGHT = 1.0
_RELATIVE_WEIGHT = 3.0
_TIME_WEIGHT = 0.3
# Differences in log time matter among the fastest few, and hardly at all far behind. With a pair's
# loss, its share of the target choice falls at the first rate, and the weight of its errors in
# time falls at the second, down to the minimum.
_CHOICE_FALLOFF = 30.0
_PAIR_WEIGHT_FALLOFF = 2.0
_MIN_PAIR_WEIGHT = 0.1
_MAX_RELATIVE_TARGET = 3.0
# Errors in log time below this are timing noise, and are penalised only quadratically.
_NOISE = 0.03
# The loss of the padding that makes a batch's lists equally long.
_PADDING_LOSS = 1e3


class TimingsFit:
    """Features and weights learnt from `data` alone. Make and use it under `seeded`."""

    def __init__(
        self,
        data: Measurements,
        sides: tuple[RecipeSpec, RecipeSpec],
        arch: Arch,
        members: int,
        seed: int,
    ) -> None:
        self._random = random = np.random.default_rng(seed % 2**63)
        self._lists = lists = Lists(data)
        self.input, self.config = sides
        self._problem_rows = columns.rows_of(self.input, data.problems)
        self._config_rows = columns.rows_of(self.config, data.configs)

        sampled = random.permutation(lists.usable)[: int(_SAMPLED_PAIRS / lists.mean_length)]
        sample = lists.batch(sampled, random)
        problem_rows, config_rows = self._rows(sample)
        problems = Columns.of(self.input, problem_rows)
        configs = Columns.of(self.config, config_rows)
        self._tiling = discover(problems, configs, sample.problem_of, sample.losses, arch)

        self._problem = side_features(self._problem_rows, problems.amounts, divisibility=True)
        self._config = side_features(self._config_rows, configs.amounts, divisibility=False)
        self._unscaled_pair = PairFeatures(self._tiling, len(self.input.params))
        self._pair = Scaled(self._unscaled_pair.of_rows, problem_rows, config_rows)
        # A problem has one more input, which says whether it is foreign.
        widths = self._problem.width + 1, self._config.width, self._pair.width
        self._network = Ensemble(members, widths, float(np.nanmean(sample.log_times)))

    @property
    def compute_units(self) -> set[int]:
        """The numbers of compute units over which the features count waves."""
        return {grid.units for grid in self._tiling.grids}

    @property
    def encoding_width(self) -> int:
        """The width of a problem's encoding, and of a configuration's."""
        return self._network.encoding_width + self._unscaled_pair.width

    def train(self, steps: int, on_step: Callable[[], object]) -> None:
        """Fit the network. It sees every problem once before it sees any again."""
        lists, random = self._lists, self._random
        features = self._problem.compute(self._problem_rows)
        problems = torch.from_numpy(np.column_stack([features, lists.is_foreign * FOREIGN_INPUT]))
        configs = torch.from_numpy(self._config.compute(self._config_rows))
        pair_features_of = self._pair_feature_source()
        batch_size = max(_MIN_PROBLEMS_A_STEP, round(_PAIRS_A_STEP / lists.mean_length))
        queue = lists.usable[:0]

        def next_loss() -> Tensor:
            nonlocal queue
            if len(queue) < batch_size:
                queue = np.concatenate([queue, random.permutation(lists.usable)])
            batch, queue = lists.batch(queue[:batch_size], random), queue[batch_size:]
            distinct_configs, config_of = np.unique(batch.configs, return_inverse=True)
            outputs = self._network(
                problems[batch.problems],
                configs[distinct_configs],
                torch.from_numpy(pair_features_of(batch)),
                torch.from_numpy(batch.problem_of),
                torch.from_numpy(config_of),
            )
            return _loss(outputs, batch)

        train_adamw(
            self._network.parameters(),
            next_loss,
            on_step,
            steps=steps,
            lr=_LEARNING_RATE,
            weight_decay=_WEIGHT_DECAY,
        )

    def graphs(self) -> tuple[bytes, bytes, bytes]:
        """Return the problems' encoder, the configurations' encoder and the scorer."""
        network, pair, width = self._network, self._unscaled_pair, self.encoding_width

        def encode_problem(row: Term) -> list[Term]:
            features = self._problem(row)
            is_foreign = features[0] * 0
            return [network.emit_problem(join([features, is_foreign]), pair.problem_logs(row))]

        def encode_config(row: Term) -> list[Term]:
            return [network.emit_config(self._config(row), pair.config_logs(row))]

        def pair_features(summed_logs: Linear) -> Term:
            return self._pair.of(pair.of_summed_logs(summed_logs))

        def score(problem: Term, config: Term) -> list[Term]:
            return network.emit_pair(problem + config, pair.width, pair_features)

        return (
            write_graph(encode_problem, row=len(self.input.params)),
            write_graph(encode_config, row=len(self.config.params)),
            write_graph(score, problem=width, config=width),
        )

    def _rows(self, batch: Batch) -> tuple[Floats, Floats]:
        """Return the problem's row and the configuration's row of each pair."""
        problems = batch.problems[batch.problem_of]
        return self._problem_rows[problems], self._config_rows[batch.configs]

    def _pair_feature_source(self) -> Callable[[Batch], Floats]:
        """Compute each pair's features once if they all fit in memory, and else at every use."""
        count, width = self._lists.pair_count, self._pair.width
        if count * width > _MAX_CACHED_FEATURES:
            return lambda batch: self._pair.compute(*self._rows(batch))
        cache, is_cached = np.empty((count, width), np.float32), np.zeros(count, np.bool_)

        def cached(batch: Batch) -> Floats:
            if not is_cached[batch.pairs].all():
                cache[batch.pairs] = self._pair.compute(*self._rows(batch))
                is_cached[batch.pairs] = True
            return cache[batch.pairs]

        return cached


def _loss(outputs: Outputs, batch: Batch) -> Tensor:
    """Return the mean loss a problem, summed over members so that each learns as it would alone.

    Two terms train the preferences: the cross-entropy against a choice among the fastest, and the
    expected regret, which is the share of speed that a choice by the preferences would lose. Two
    terms train the times: the error in the relative times, and the error in the absolute times.
    """
    problem_count, list_length = len(batch.problems), int(batch.positions.max()) + 1
    cells = torch.from_numpy(batch.problem_of * list_length + batch.positions)

    def as_lists(values: Tensor, padding: float) -> Tensor:
        """Turn the last axis, of pairs, into an axis of problems and an axis of positions."""
        members = values.shape[:-1]
        padded = values.new_full((*members, problem_count * list_length), padding)
        return padded.index_copy(-1, cells, values).view(*members, problem_count, list_length)

    pair_losses, log_times = torch.from_numpy(batch.losses), torch.from_numpy(batch.log_times)
    losses = as_lists(pair_losses, _PADDING_LOSS)
    log_choices = as_lists(outputs.preference, -_PADDING_LOSS).log_softmax(-1)
    cross_entropy = -((-_CHOICE_FALLOFF * losses).softmax(-1) * log_choices).sum()
    regret = (log_choices.exp() * -(-losses).expm1()).sum()

    is_pair = losses < _PADDING_LOSS
    weights = (-_PAIR_WEIGHT_FALLOFF * losses).exp() + _MIN_PAIR_WEIGHT * is_pair
    weights /= weights.sum(-1, keepdim=True)
    # An error that all of a problem's relative times share changes no ranking, so it is forgiven.
    errors = as_lists(outputs.relative - pair_losses.clamp(max=_MAX_RELATIVE_TARGET), 0)
    shared_errors = (errors * weights).sum(-1, keepdim=True).expand_as(errors)
    relative_errors = smooth_l1_loss(errors, shared_errors, reduction="none", beta=_NOISE)
    time_errors = (outputs.base + outputs.relative.detach() - log_times.nan_to_num()).abs()
    time_errors = as_lists(time_errors * ~log_times.isnan(), 0)

    preference_loss = _CHOICE_WEIGHT * cross_entropy + _REGRET_WEIGHT * regret
    time_loss = ((_RELATIVE_WEIGHT * relative_errors + _TIME_WEIGHT * time_errors) * weights).sum()
    return (preference_loss + time_loss) / problem_count
