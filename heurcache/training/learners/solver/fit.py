"""Training the solver network. Importing this module imports torch.

The network that is trained differs from the one that is stored in three ways, which
`_stored_weights` undoes and `_load_start` redoes:

- It has one more input, a flag that marks secondary records.
- Its heads are those that `loss` describes, and its log times are centred on zero.
- Its last layer's outputs are mixed, so that similar solvers learn together.
"""

import re
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import Linear, functional

from heurcache._runtime.arrays import Floats
from heurcache.training.learners.conv_features import ConvFeatures
from heurcache.training.learners.solver.examples import Examples
from heurcache.training.learners.solver.loss import (
    MASKED_LOGIT,
    TIME_IN_SCORE,
    Targets,
    batch_loss,
    targets_of,
)
from heurcache.training.learners.solver.network import Layer, SolverWeights
from heurcache.training.learners.solver.settings import SolverSettings
from heurcache.training.loop import train_adamw

_WARM_UP = 0.05
_BETA2 = 0.98
# The value of the flag on a secondary record. On all others it is 0.
_FLAG = np.float32(2)
# This fraction of the secondary records is left unflagged, and so passes for primary. They anchor
# the model's answers on the problems that lie far from every primary record.
_UNFLAGGED_FRACTION = 0.1


def fit(
    examples: Examples,
    names: Sequence[str],
    *,
    weights: NDArray[np.float64],
    is_secondary: NDArray[np.bool_],
    features: ConvFeatures,
    settings: SolverSettings,
    start: SolverWeights | None,
    on_step: Callable[[], object],
) -> SolverWeights:
    """Train a network for the solvers `names`, using torch's current random state.

    Records are drawn in proportion to `weights`. Secondary records come from another device, where
    the answers may differ. The flag lets the network learn from them and still tell them apart. The
    returned network answers as if the flag were off.
    """
    is_flagged = is_secondary & (torch.rand(len(is_secondary)).numpy() > _UNFLAGGED_FRACTION)
    inputs = torch.from_numpy(np.column_stack([features(examples.rows), is_flagged * _FLAG]))
    listed = torch.from_numpy(examples.solvers)
    offer_mask = torch.where(torch.from_numpy(examples.offered), 0.0, MASKED_LOGIT)
    targets = targets_of(torch.from_numpy(examples.times_ms))
    mean_log_time = float((targets.log_time * targets.time_weight).sum(1).mean())
    targets = targets._replace(log_time=targets.log_time - mean_log_time)
    # With the targets in one tensor, a batch of them is selected in one operation.
    stacked_targets = torch.stack(targets, dim=1)

    mixing = _mixing_matrix(names, heads=3 if settings.offer_apart else 2)
    hidden_widths = settings.hidden if start is None else [len(old.bias) for old in start.hidden]
    layers = [Linear(*pair) for pair in pairwise([inputs.shape[1], *hidden_widths, len(mixing)])]
    if start is not None:
        _load_start(layers, start, names, mixing, mean_log_time, settings)
    *hidden_layers, last_layer = layers
    cumulative_weights = torch.from_numpy(np.cumsum(weights)[:-1] / weights.sum())

    def next_loss() -> Tensor:
        draws = torch.rand(settings.batch, dtype=torch.float64)
        batch = torch.searchsorted(cumulative_weights, draws)
        activations = inputs.index_select(0, batch)
        for layer in hidden_layers:
            activations = functional.silu(layer(activations))
        return batch_loss(
            functional.linear(activations, mixing @ last_layer.weight, mixing @ last_layer.bias),
            listed.index_select(0, batch),
            offer_mask.index_select(0, batch),
            Targets(*stacked_targets.index_select(0, batch).unbind(1)),
            settings,
        )

    parameter_groups = [
        {"params": [layer.weight for layer in layers]},
        {"params": [layer.bias for layer in layers], "weight_decay": 0.0},
    ]
    train_adamw(
        parameter_groups,
        next_loss,
        on_step,
        steps=settings.steps,
        lr=settings.rate,
        weight_decay=settings.decay,
        warm_up=_WARM_UP,
        beta2=_BETA2,
    )
    return _stored_weights(layers, names, features, mixing, mean_log_time)


def _mixing_matrix(names: Sequence[str], heads: int) -> Tensor:
    """Return the matrix that mixes the last layer's outputs within each head.

    With it, a gradient step for one solver also moves its twin for the other direction, and moves
    every other solver a little.
    """
    stems = np.array([_name_without_direction(name) for name in names])
    twins = torch.from_numpy(stems[:, None] == stems).float()
    itself = 0.5 * torch.eye(len(names))
    everyone = 0.3 / len(names) ** 0.5
    return torch.kron(torch.eye(heads), (twins + itself + everyone) / 1.5)


def _name_without_direction(solver: str) -> str:
    """Return a name that a forward solver and its backward-data twin have in common."""
    return re.sub("Fwd|Forward|Bwd", "", solver).replace("_stride", "_0_")


def _load_start(
    layers: Sequence[Linear],
    start: SolverWeights,
    names: Sequence[str],
    mixing: Tensor,
    mean_log_time: float,
    settings: SolverSettings,
) -> None:
    """Set the layers' weights so that the network answers as `start` does."""
    score, log_time = _as_matrix(start.score), _as_matrix(start.time)
    log_time[-1] -= mean_log_time
    heads = [score + TIME_IN_SCORE * log_time, log_time]
    if settings.offer_apart:
        heads.append(_as_matrix(start.offer or start.score) - score)
    mixed = np.hstack([_columns_for(names, head, start.names) for head in heads])
    unmixed = np.linalg.solve(mixing.numpy(), mixed.T).T

    first, *others = start.hidden
    with_flag = first._replace(weight=np.pad(first.weight, ((0, 1), (0, 0))))
    for layer, old in zip(layers, [with_flag, *others, _as_layer(unmixed)], strict=True):
        layer.load_state_dict(
            {"weight": torch.tensor(old.weight.T), "bias": torch.tensor(old.bias)}
        )


def _columns_for(names: Sequence[str], head: Floats, old_names: Sequence[str]) -> Floats:
    """Return the head's column for each of `names`. A new solver gets the mean of the old ones."""
    with_mean = np.column_stack([head, head.mean(axis=1)])
    return with_mean[:, [old_names.index(name) if name in old_names else -1 for name in names]]


def _stored_weights(
    layers: Sequence[Linear],
    names: Sequence[str],
    features: ConvFeatures,
    mixing: Tensor,
    mean_log_time: float,
) -> SolverWeights:
    """Return the trained network in the form in which it is stored."""
    *hidden_layers, last_layer = layers
    hidden = [_from_torch(layer.weight, layer.bias) for layer in hidden_layers]
    hidden[0] = hidden[0]._replace(weight=hidden[0].weight[:-1])  # Drop the flag's row.

    mixed = _from_torch(mixing @ last_layer.weight.detach(), mixing @ last_layer.bias.detach())
    offset, log_time, *bonus = np.split(_as_matrix(mixed), len(mixing) // len(names), axis=1)
    score = offset - TIME_IN_SCORE * log_time
    log_time[-1] += mean_log_time
    offer = _as_layer(score + bonus[0]) if bonus else None
    return SolverWeights(features, hidden, _as_layer(score), _as_layer(log_time), names, offer)


def _from_torch(weight: Tensor, bias: Tensor) -> Layer:
    return Layer(weight.detach().numpy().T, bias.detach().numpy())


def _as_matrix(layer: Layer) -> Floats:
    """Return a copy of the layer's weights, with its bias as a last row."""
    return np.vstack(layer)


def _as_layer(matrix: Floats) -> Layer:
    return Layer(weight=matrix[:-1], bias=matrix[-1])
