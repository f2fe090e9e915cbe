"""The network in torch, and its loss. Importing this imports torch."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from heurcache.training.descent import descend
from heurcache.training.learners.conv_features import ConvFeatures
from heurcache.training.learners.solver.examples import Examples
from heurcache.training.learners.solver.network import Layer, SolverWeights
from heurcache.training.learners.solver.rules import family
from heurcache.training.learners.solver.settings import SolverSettings

# A solver's share of the target is (best time / its time) to this power.
_SHARPNESS = 12
# A score is a learnt offset less this many times the predicted log time, so each informs the other.
_TIME_IN_SCORE = 6.0
_REGRET_WEIGHT = 3.0
_MOST_REGRET = 2.0  # In log time. It is also what a failed run costs.
_WARM_UP = 0.05
# This share of the marked records passes for the device's own, which anchors the answers that lie
# far from any of those.
_UNMARKED = 0.1
_ABSENT = -1e4  # As a logit.
_LEAST_LOG = -60.0  # Keeps exp() clear of denormal numbers, which are slow.


class _Targets(NamedTuple):
    """Each is (records, listed solvers), and zero past a record's last solver but for `absent`."""

    absent: Tensor
    share: Tensor
    regret: Tensor
    gain: Tensor  # Best time / its time, less its regret.
    contested: Tensor  # A solver that was timed alone has beaten nothing.
    log_time: Tensor
    time_weight: Tensor


def fit(
    examples: Examples,
    names: Sequence[str],
    *,
    weights: NDArray[np.float64],
    related: NDArray[np.bool_],
    features: ConvFeatures,
    settings: SolverSettings,
    start: SolverWeights | None,
    on_step: Callable[[], object],
) -> SolverWeights:
    """Train on records drawn by `weights`, with torch's present seed.

    `related` records come from another device, whose answers may differ. An input marks them, and
    is then dropped.
    """
    marks = related & (torch.rand(len(related)).numpy() > _UNMARKED)
    inputs = torch.from_numpy(np.column_stack([features(examples.rows), marks * np.float32(2)]))
    targets = _targets(torch.from_numpy(examples.times_ms))
    typical = float((targets.log_time * targets.time_weight).sum(1).mean())
    table = torch.stack(targets._replace(log_time=targets.log_time - typical), dim=1)
    solvers = torch.from_numpy(examples.solvers)
    unoffered = torch.where(torch.from_numpy(examples.offered), 0.0, _ABSENT)
    sharing = _sharing(names, 2 + settings.offer_apart)
    layers = _layers(settings, inputs.shape[1], sharing, names, start, typical)
    bounds = torch.from_numpy(np.cumsum(weights)[:-1] / weights.sum())

    def next_loss() -> Tensor:
        batch = torch.searchsorted(bounds, torch.rand(settings.batch, dtype=torch.float64))
        value = inputs.index_select(0, batch)
        for layer in layers[:-1]:
            value = functional.silu(layer(value))
        return _loss(
            functional.linear(value, sharing @ layers[-1].weight, sharing @ layers[-1].bias),
            solvers.index_select(0, batch),
            unoffered.index_select(0, batch),
            _Targets(*table.index_select(0, batch).unbind(1)),
            settings,
        )

    parameters = [
        {"params": [layer.weight for layer in layers]},
        {"params": [layer.bias for layer in layers], "weight_decay": 0.0},
    ]
    steps, rate, decay = settings.steps, settings.rate, settings.decay
    descend(
        parameters,
        next_loss,
        on_step,
        steps=steps,
        rate=rate,
        decay=decay,
        warm_up=_WARM_UP,
        memory=0.98,
    )
    layers[-1].load_state_dict({k: sharing @ v for k, v in layers[-1].state_dict().items()})
    return _network(layers, names, features, typical)


def _targets(times: Tensor) -> _Targets:
    listed, ran = ~times.isnan(), times.isfinite()
    log_time = torch.where(ran, times.clamp(min=1e-30).log(), torch.inf)
    regret = log_time - log_time.amin(1, keepdim=True)
    share = (-_SHARPNESS * regret).softmax(1)
    bounded = torch.where(listed, regret.clamp(max=_MOST_REGRET), 0)
    return _Targets(
        absent=torch.where(listed, 0.0, _ABSENT),
        share=torch.where(share > 1e-9, share, 0),
        regret=bounded,
        gain=(-regret).exp() - bounded,
        contested=(listed & (listed.sum(1, keepdim=True) > 1)).float(),
        log_time=torch.where(ran, log_time, 0),
        time_weight=(share + ran / ran.sum(1, keepdim=True)) / 2,
    )


def _loss(
    outputs: Tensor, solvers: Tensor, unoffered: Tensor, targets: _Targets, settings: SolverSettings
) -> Tensor:
    offsets, log_times, *apart = torch.split(outputs, unoffered.shape[1], dim=1)
    scores = offsets - _TIME_IN_SCORE * log_times
    among_listed = (scores.gather(1, solvers) + targets.absent).log_softmax(1).clamp(min=_LEAST_LOG)
    # A find-db lists only the best few, so those that it leaves out must lose as well.
    among_offered = (scores + sum(apart, unoffered)).log_softmax(1).gather(1, solvers)
    errors = (log_times.gather(1, solvers) - targets.log_time).abs()
    # Where one score serves both kinds of ranking, a safe but slow pick must not pay.
    gain = targets.gain + targets.regret if apart else targets.gain
    costs = (
        _REGRET_WEIGHT * targets.regret * among_listed.exp()
        - targets.share
        * (settings.listed_weight * among_listed + settings.offered_weight * among_offered)
        - settings.speed_weight * gain * among_offered.clamp(min=_LEAST_LOG).exp()
    )
    costs = costs * targets.contested + settings.time_weight * targets.time_weight * errors
    return costs.sum() / len(costs)


def _sharing(names: Sequence[str], heads: int) -> Tensor:
    """Return the matrix that mixes the last layer's outputs.

    A step for one solver then also moves its twin of the other direction, and a little all others.
    """
    families = np.array([family(name) for name in names])
    twins = torch.from_numpy(families[:, None] == families).float()
    mixing = (twins + 0.5 * torch.eye(len(names)) + 0.3 / len(names) ** 0.5) / 1.5
    return torch.kron(torch.eye(heads), mixing)


def _layers(
    settings: SolverSettings,
    width: int,
    sharing: Tensor,
    names: Sequence[str],
    start: SolverWeights | None,
    typical: float,
) -> list[torch.nn.Linear]:
    """The last layer gives each solver's score offset, then each one's log time less `typical`.

    With `offer_apart`, it then gives what each score gains where no candidates are passed.
    """
    hidden = settings.hidden if start is None else [len(layer.bias) for layer in start.hidden]
    widths = [width, *hidden, len(sharing)]
    layers = [torch.nn.Linear(*pair) for pair in pairwise(widths)]
    if start is None:
        return layers
    # A solver that is new starts as the average of the others.
    score, time = (np.vstack(head) for head in (start.score, start.time))
    time[-1] -= typical
    columns = [start.names.index(name) if name in start.names else -1 for name in names]
    parts = [score + _TIME_IN_SCORE * time, time]
    if settings.offer_apart:
        parts.append(np.vstack(start.offer or start.score) - score)
    head = np.hstack([np.column_stack([part, part.mean(axis=1)])[:, columns] for part in parts])
    head = np.linalg.solve(sharing.numpy(), head.T).T
    first = start.hidden[0]._replace(weight=np.pad(start.hidden[0].weight, ((0, 1), (0, 0))))
    for layer, old in zip(
        layers, [first, *start.hidden[1:], Layer(head[:-1], head[-1])], strict=True
    ):
        layer.load_state_dict(
            {"weight": torch.tensor(old.weight.T), "bias": torch.tensor(old.bias)}
        )
    return layers


def _network(
    layers: list[torch.nn.Linear], names: Sequence[str], features: ConvFeatures, typical: float
) -> SolverWeights:
    *hidden, head = (
        Layer(layer.weight.detach().numpy().T, layer.bias.detach().numpy()) for layer in layers
    )
    hidden[0] = hidden[0]._replace(weight=hidden[0].weight[:-1])
    offset, time, *apart = np.split(np.vstack(head), len(head.bias) // len(names), axis=1)
    score = offset - _TIME_IN_SCORE * time
    time[-1] += typical
    heads = [Layer(one[:-1], one[-1]) for one in (score, time, *(score + gain for gain in apart))]
    return SolverWeights(features, hidden, heads[0], heads[1], names, *heads[2:])
