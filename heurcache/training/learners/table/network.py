"""A few small networks that train side by side and answer as one, in torch and in ONNX.

Each member encodes a problem and a configuration apart, joins the two by a sum and a product, adds
the pair's own features, and gives a preference and a time relative to the problem's best.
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

WIDTH = 32

# Outputs start near zero and are wanted over wide ranges; these save the steps of growing there.
_PREFERENCE_GAIN = 4.0
_BASE_GAIN = 2.0
# The score draws on both heads, whose errors differ. This many logits equal a factor e of time.
_TIME_WEIGHT = 80.0


class Outputs(NamedTuple):
    """Each is (members, pairs). A pair's log time is `base + relative`."""

    preference: Tensor
    relative: Tensor
    base: Tensor


class Dense(nn.Module):
    """One layer of every member: (members, rows, inputs) to (members, rows, outputs)."""

    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = 1 / math.sqrt(inputs)
        self.weight = nn.Parameter(torch.empty(members, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(members, 1, outputs))

    def forward(self, rows: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, rows.expand(len(self.weight), -1, -1), self.weight)

    def arrays(self) -> tuple[Floats, Floats]:
        return self.weight.detach().numpy(), self.bias.detach().numpy()[:, 0]

    def shared(self, rows: Term) -> Term:
        """Give every member the same rows, and their outputs side by side."""
        weight, bias = self.arrays()
        return rows.dense(np.hstack(list(weight)), bias.ravel())

    def apart(self, rows: Term, scale: float = 1) -> Term:
        """Give each member its own span of the rows, and their outputs side by side."""
        weights, biases = (one * np.float32(scale) for one in self.arrays())
        if weights.shape[1] <= WIDTH:  # The zeros cost less than the nodes that they save.
            diagonal = np.einsum("mio,mn->mino", weights, np.eye(len(weights)))
            return rows.dense(diagonal.reshape(-1, biases.size), biases.ravel())
        spans = rows.split([weights.shape[1]] * len(weights))
        return join(list(map(Term.dense, spans, weights, biases)))

    def averaged(self, rows: Term) -> Term:
        """Like `apart`, but give the mean of the members' outputs."""
        weight, bias = self.arrays()
        return rows.dense(np.vstack(list(weight)) / len(weight), bias.mean(axis=0))


class _Tower(nn.Module):
    def __init__(self, members: int, inputs: int) -> None:
        super().__init__()
        self.first = Dense(members, inputs, WIDTH)
        self.addend = Dense(members, WIDTH, WIDTH)
        self.factor = Dense(members, WIDTH, WIDTH)

    def forward(self, rows: Tensor, picks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        hidden = silu(self.first(rows))
        addend, factor = self.addend(hidden), self.factor(hidden)
        return addend.index_select(1, picks), factor.index_select(1, picks), hidden

    def emit(self, rows: Term) -> tuple[list[Term], Term]:
        """Return this side's share of `emit_pair`'s two wide terms, and the hidden layer."""
        hidden = swish(self.first.shared(rows))
        addend, factor = self.addend.apart(hidden), self.factor.apart(hidden, 0.5**0.5)
        return [addend - factor * factor, factor], hidden


class Ensemble(nn.Module):
    """`widths` are those of the problem's, the configuration's and the pair's features."""

    def __init__(self, members: int, widths: tuple[int, int, int], mean_log_time: float) -> None:
        super().__init__()
        self._span = members * WIDTH
        self._mean_log_time = mean_log_time
        self.problem = _Tower(members, widths[0])
        self.config = _Tower(members, widths[1])
        self.base = Dense(members, WIDTH, 1)
        self.pair = Dense(members, widths[2], WIDTH)
        self.deep = Dense(members, WIDTH, WIDTH)
        self.head = Dense(members, WIDTH, 2)
        self.width = 2 * self._span + 1  # Of an encoding, before the caller's own columns.

    def forward(
        self, problems: Tensor, configs: Tensor, pairs: Tensor, owners: Tensor, picks: Tensor
    ) -> Outputs:
        """Pair i joins `problems[owners[i]]` with `configs[picks[i]]`."""
        our_addend, our_factor, ours = self.problem(problems, owners)
        addend, factor, _ = self.config(configs, picks)
        hidden = silu(torch.addcmul(self.pair(pairs) + our_addend + addend, our_factor, factor))
        preference, relative = self.head(hidden + silu(self.deep(hidden))).unbind(-1)
        base = self.base(ours)[..., 0].index_select(1, owners) * _BASE_GAIN + self._mean_log_time
        return Outputs(preference * _PREFERENCE_GAIN, relative, base)

    def emit_problem(self, features: Term, extra: Term) -> Term:
        """Both encodings have the same layout, and end with the `extra` columns."""
        wide, hidden = self.problem.emit(features)
        weight, bias = self.base.arrays()
        scale = _BASE_GAIN / len(weight)
        base = hidden.dense(
            np.vstack(list(weight)) * scale, bias.sum(0) * scale + self._mean_log_time
        )
        return join([*wide, base, extra])

    def emit_config(self, features: Term, extra: Term) -> Term:
        return join([*self.config.emit(features)[0], extra[0] * 0, extra])

    def emit_pair(self, both: Term, extra: int, features: Callable[[Linear], Term]) -> list[Term]:
        """Return the score and the log of the time, from the sum of the two encodings.

        A product is half the square of a sum, less the squares that each side has taken off. So
        one node joins the sides, and one problem's row may stand for all its pairs.
        """
        addend, factor, rest = both.split([self._span, self._span, 1 + extra])
        narrow = Linear.of(rest, 1 + extra)
        own = self.pair.shared(features(narrow[range(1, 1 + extra)]))
        hidden = swish(addend + factor * factor + own)
        heads = Linear.of(self.head.averaged(hidden + swish(self.deep.apart(hidden))), 2)
        return [heads[0] * (_PREFERENCE_GAIN / _TIME_WEIGHT) - heads[1], heads[1] + narrow[0]]


def swish(term: Term) -> Term:
    return term.apply("Mul", term.apply("Sigmoid"))
