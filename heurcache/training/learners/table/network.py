"""An ensemble of small networks that train side by side and answer as one, in torch and in ONNX.

Each member encodes a problem and a configuration separately, joins the two by a sum and a product,
and adds the features of the pair. It gives a preference, and a time relative to the problem's best.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from heurcache._runtime.arrays import Floats
from heurcache.training.terms import Linear, Term, join

HIDDEN_WIDTH = 32

# Outputs start near zero and are wanted over wide ranges. These gains save the steps that the
# weights would need to grow that far.
_PREFERENCE_GAIN = 4.0
_BASE_GAIN = 2.0
# The score draws on both heads, because their errors differ. This many logits of preference count
# as much as a factor of e in time.
_LOGITS_A_LOG_TIME = 80.0


class Outputs(NamedTuple):
    """Each tensor has the shape (members, pairs). A pair's log time is `base + relative`."""

    preference: Tensor
    relative: Tensor
    base: Tensor


class Dense(nn.Module):
    """One layer of every member, from (members, rows, inputs) to (members, rows, outputs)."""

    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = 1 / math.sqrt(inputs)
        self.weight = nn.Parameter(torch.empty(members, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(members, 1, outputs))

    def forward(self, rows: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, rows.expand(len(self.weight), -1, -1), self.weight)

    def arrays(self) -> tuple[Floats, Floats]:
        """Return the members' weights and their biases."""
        return self.weight.detach().numpy(), self.bias.detach().numpy()[:, 0]

    def mean_arrays(self) -> tuple[Floats, Floats]:
        """Return the layer that takes the members' inputs side by side to their mean output."""
        weights, biases = self.arrays()
        return np.vstack(list(weights)) / len(weights), biases.mean(axis=0)

    def emit_shared(self, rows: Term) -> Term:
        """Give every member the same columns, and return their outputs side by side."""
        weights, biases = self.arrays()
        return rows.dense(np.hstack(list(weights)), biases.ravel())

    def emit_separate(self, rows: Term, scale: float = 1) -> Term:
        """Give each member its own run of the columns, and return their outputs side by side."""
        weights, biases = (array * np.float32(scale) for array in self.arrays())
        members, input_width, _ = weights.shape
        if input_width <= HIDDEN_WIDTH:
            # The zeros of a block-diagonal matrix cost less than the nodes that it saves.
            diagonal = np.einsum("mio,mn->mino", weights, np.eye(members))
            return rows.dense(diagonal.reshape(-1, biases.size), biases.ravel())
        inputs = rows.split([input_width] * members)
        return join(list(map(Term.dense, inputs, weights, biases)))


class _Tower(nn.Module):
    """Encodes one side, a problem or a configuration, as an addend and a factor."""

    def __init__(self, members: int, inputs: int) -> None:
        super().__init__()
        self.first = Dense(members, inputs, HIDDEN_WIDTH)
        self.addend = Dense(members, HIDDEN_WIDTH, HIDDEN_WIDTH)
        self.factor = Dense(members, HIDDEN_WIDTH, HIDDEN_WIDTH)

    def forward(self, rows: Tensor, row_of: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each pair's addend and factor, and each row's hidden layer."""
        hidden = silu(self.first(rows))
        addend, factor = self.addend(hidden), self.factor(hidden)
        return addend.index_select(1, row_of), factor.index_select(1, row_of), hidden

    def emit(self, rows: Term) -> tuple[list[Term], Term]:
        """Return this side's addend and factor as `Ensemble.emit_pair` needs them, and `hidden`."""
        hidden = swish(self.first.emit_shared(rows))
        addend = self.addend.emit_separate(hidden)
        factor = self.factor.emit_separate(hidden, 0.5**0.5)
        return [addend - factor * factor, factor], hidden


class Ensemble(nn.Module):
    """`widths` count the features of a problem, of a configuration and of a pair."""

    def __init__(self, members: int, widths: tuple[int, int, int], mean_log_time: float) -> None:
        super().__init__()
        problem_width, config_width, pair_width = widths
        self._hidden_width = members * HIDDEN_WIDTH
        self._mean_log_time = mean_log_time
        self.problem = _Tower(members, problem_width)
        self.config = _Tower(members, config_width)
        self.base = Dense(members, HIDDEN_WIDTH, 1)
        self.pair = Dense(members, pair_width, HIDDEN_WIDTH)
        self.deep = Dense(members, HIDDEN_WIDTH, HIDDEN_WIDTH)
        self.head = Dense(members, HIDDEN_WIDTH, 2)
        # An encoding has the addends, the factors and the base time, and then the caller's columns.
        self.encoding_width = 2 * self._hidden_width + 1

    def forward(
        self,
        problems: Tensor,
        configs: Tensor,
        pairs: Tensor,
        problem_of: Tensor,
        config_of: Tensor,
    ) -> Outputs:
        """Pair i joins `problems[problem_of[i]]` with `configs[config_of[i]]`."""
        problem_addend, problem_factor, problem_hidden = self.problem(problems, problem_of)
        config_addend, config_factor, _ = self.config(configs, config_of)
        addends = self.pair(pairs) + problem_addend + config_addend
        hidden = silu(torch.addcmul(addends, problem_factor, config_factor))
        preference, relative = self.head(hidden + silu(self.deep(hidden))).unbind(-1)
        base = self.base(problem_hidden)[..., 0].index_select(1, problem_of)
        base = base * _BASE_GAIN + self._mean_log_time
        return Outputs(preference * _PREFERENCE_GAIN, relative, base)

    def emit_problem(self, features: Term, extra: Term) -> Term:
        """Return a problem's encoding, which ends with the `extra` columns."""
        addend_and_factor, hidden = self.problem.emit(features)
        weights, biases = self.base.arrays()
        scale = _BASE_GAIN / len(weights)
        base = hidden.dense(
            np.vstack(list(weights)) * scale, biases.sum(0) * scale + self._mean_log_time
        )
        return join([*addend_and_factor, base, extra])

    def emit_config(self, features: Term, extra: Term) -> Term:
        """Return a configuration's encoding. It has a problem's layout, with a base time of 0."""
        addend_and_factor, _ = self.config.emit(features)
        return join([*addend_and_factor, extra[0] * 0, extra])

    def emit_pair(
        self, summed: Term, extra_width: int, pair_features: Callable[[Linear], Term]
    ) -> list[Term]:
        """Return the score and the log of the time, from the sum of the two encodings.

        The product of two factors is half the square of their sum, less half of each one's square,
        which each side has already taken off its addend. So a single Add joins the two sides, and
        one row of a problem can be broadcast over all of its pairs.
        """
        narrow_width = 1 + extra_width
        addend, factor, rest = summed.split([self._hidden_width, self._hidden_width, narrow_width])
        narrow = Linear.of(rest, narrow_width)
        base, extra = narrow[0], narrow[range(1, narrow_width)]
        pair_addend = self.pair.emit_shared(pair_features(extra))
        hidden = swish(addend + factor * factor + pair_addend)
        deep = hidden + swish(self.deep.emit_separate(hidden))
        heads = Linear.of(deep.dense(*self.head.mean_arrays()), 2)
        preference, relative = heads[0], heads[1]
        return [preference * (_PREFERENCE_GAIN / _LOGITS_A_LOG_TIME) - relative, relative + base]


def swish(term: Term) -> Term:
    """Return x * sigmoid(x), which torch calls SiLU."""
    return term.apply("Mul", term.apply("Sigmoid"))
