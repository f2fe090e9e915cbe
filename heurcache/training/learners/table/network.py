"""A few small networks that train side by side and answer as one, in torch and in ONNX.

Each member encodes a problem and a configuration apart, joins the two by a sum and a product, adds
the pair's own features, and gives a preference and a time relative to the problem's best.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from heurcache.model.graph import Floats
from heurcache.training.terms import Term, join

WIDTH = 64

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

    def apart(self, rows: Term) -> Term:
        """Give each member its own span of the rows, and their outputs side by side."""
        return join(
            [
                rows.span(member * len(weight), (member + 1) * len(weight)).dense(weight, bias)
                for member, (weight, bias) in enumerate(zip(*self.arrays(), strict=True))
            ]
        )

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

    def emit(self, rows: Term) -> tuple[Term, Term, Term]:
        hidden = swish(self.first.shared(rows))
        return self.addend.apart(hidden), self.factor.apart(hidden), hidden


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
        # What `emit_problem` and `emit_config` give, before the callers' own columns.
        self.problem_width, self.config_width = 2 * self._span + 1, 2 * self._span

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

    def emit_problem(self, features: Term) -> Term:
        addend, factor, hidden = self.problem.emit(features)
        base = self.base.averaged(hidden) * _BASE_GAIN + self._mean_log_time
        return join([addend, factor, base])

    def emit_config(self, features: Term) -> Term:
        return join(self.config.emit(features)[:2])

    def emit_pair(self, problem: Term, config: Term, features: Term) -> list[Term]:
        """Return the score, and the log of the time."""
        span = self._span
        product = problem.span(span, 2 * span) * config.span(span, 2 * span)
        total = self.pair.shared(features) + problem.span(0, span) + config.span(0, span)
        hidden = swish(total + product)
        heads = self.head.averaged(hidden + swish(self.deep.apart(hidden)))
        score = heads.dense([[_PREFERENCE_GAIN / _TIME_WEIGHT], [-1]], [0])
        return [score, heads[1] + problem[2 * span]]


def swish(term: Term) -> Term:
    return term * term.apply("Sigmoid")
