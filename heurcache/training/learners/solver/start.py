"""Training that starts from an existing solver model.

The model's weights are read back from its file. Its answers to common problems are added to the
training data (rehearsal), so that it does not forget them while it learns from the new records.
"""

import random
from typing import Any

import numpy as np

from heurcache._runtime.arrays import Floats
from heurcache.errors import InvalidInput, InvalidProblem
from heurcache.evaluation.judging import rank_each
from heurcache.families.base import Record
from heurcache.families.conditions import Conditions
from heurcache.families.conv.convolution import ROW_FIELDS
from heurcache.families.conv.problem import ConvProblem
from heurcache.model.model import Model, network_of
from heurcache.model.package import INPUT_ENCODER, digest_of, read_file, unpack
from heurcache.onnx_graph.builder import constants_of
from heurcache.ranking.ranker import Ranker
from heurcache.training.learners.conv_features import (
    GEMM_TERMS,
    MIRRORED_TERMS,
    STEPPED_TERMS,
    ConvFeatures,
)
from heurcache.training.learners.solver.network import Layer, SolverWeights, standardised

_REHEARSED_PROBLEMS = 8000
_REHEARSED_SOLVERS = 4  # This is as many as a find-db lists for a problem.

# The rehearsed problems are drawn from these values. A value that is repeated is drawn more often.
_CHANNELS = (3, 16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 256, 320, 384, 512, 768, 1024, 2048)
_SIZES = (7, 8, 13, 14, 17, 19, 28, 32, 35, 38, 56, 64, 75, 100, 112, 128, 224, 256)
_BATCHES = (1, 2, 3, 4, 8, 16, 24, 32, 64, 100, 128, 256)
_FILTER_SIZES = (1, 1, 1, 3, 3, 3, 5, 7)
_STRIDES = (1, 1, 1, 2)
_DEPTHWISE_SHARE = 0.1


def starting_network(start: Model, rows: Floats) -> SolverWeights:
    """Read the model's weights back from its file, with features standardised on `rows`."""
    unfit = f"cannot start from {start.path}: it is not a solver model that this release trained"
    score_encodings, time_encodings = network_of(start).known
    if start.input_params != ROW_FIELDS or start.solver is not None or time_encodings is None:
        raise InvalidInput(unfit)
    data = read_file(start.path)
    if digest_of(data) != start.digest:
        raise InvalidInput(f"cannot start from {start.path}: it has changed since it was loaded")
    constants = constants_of(unpack(data).members[INPUT_ENCODER])
    try:
        features, hidden = _hidden_layers(constants, rows)
    except (KeyError, ValueError) as error:
        raise InvalidInput(unfit) from error
    # Drop the constant unit that `SolverWeights.input_encoder` added for the heads' biases.
    hidden[-1] = Layer(hidden[-1].weight[:, :-1], hidden[-1].bias[:-1])
    score = Layer(score_encodings[:, :-1].T, score_encodings[:, -1])
    time = Layer(time_encodings[:, :-1].T, time_encodings[:, -1])
    return SolverWeights(features, hidden, score, time, [str(name) for name in start.candidates])


def _hidden_layers(constants: dict[str, Floats], rows: Floats) -> tuple[ConvFeatures, list[Layer]]:
    """Rebuild the features and the hidden layers from the input encoder's constants."""
    # The file does not name its set of terms, but the first layer has one row for each term.
    terms_by_count = {
        len(terms.feature_matrix): terms for terms in (MIRRORED_TERMS, GEMM_TERMS, STEPPED_TERMS)
    }
    features = standardised(rows, terms_by_count[len(constants["first.weight"])])
    layers = [Layer(*features.unfold(constants["first.weight"], constants["first.bias"]))]
    while f"hidden{len(layers)}.weight" in constants:
        name = f"hidden{len(layers)}"
        weight, bias = constants[f"{name}.weight"], constants[f"{name}.bias"]
        layers.append(Layer(weight.astype(np.float32), bias))
    return features, layers


def rehearsal(start: Model) -> list[Record]:
    """Return the model's own rankings of common layers, as records that keep it from forgetting."""
    rng = random.Random(0)
    regions = network_of(start).metadata.domain or [{}]
    problems = []
    for _ in range(_REHEARSED_PROBLEMS):
        try:
            problems.append(_common_problem(rng, rng.choice(regions)))
        except InvalidProblem:
            # Some regions have a form that only MIOpen's keys can express, such as mixed types.
            continue
    records = []
    for problem, ranking in zip(problems, rank_each(Ranker(start), problems), strict=True):
        if ranking is not None:
            names = tuple(ranking.names[:_REHEARSED_SOLVERS])
            # The model's scores are more reliable than its times. So the times are sorted, which
            # gives the best-scored solver the shortest time.
            times = np.sort(np.array(ranking.times_ms, float)[:_REHEARSED_SOLVERS])
            records.append(Record(problem, names, tuple(times.tolist())))
    return records


def _common_problem(rng: random.Random, region: Conditions) -> ConvProblem:
    """Draw a convolution of common sizes, with a type, layout and direction that `region` has."""

    def draw_allowed(fact: str, default: Any) -> Any:
        allowed = region.get(fact, default)
        return rng.choice(allowed) if isinstance(allowed, list) else allowed

    spatial_dim = 3 if draw_allowed("spatial_dim", 2) == 3 else 2
    in_channels, out_channels = rng.choices(_CHANNELS, k=2)
    groups = 1
    if rng.random() < _DEPTHWISE_SHARE:
        groups = out_channels = in_channels
    filter_size = rng.choice(_FILTER_SIZES)
    batch = rng.choice(_BATCHES)
    image_size = rng.choice(_SIZES)
    return ConvProblem(
        (batch, in_channels, *[image_size] * spatial_dim),
        (out_channels, in_channels // groups, *[filter_size] * spatial_dim),
        stride=rng.choice(_STRIDES),
        padding=filter_size // 2,
        groups=groups,
        dtype=draw_allowed("dtype", "fp32"),
        layout=draw_allowed("layout", None),
        direction=draw_allowed("direction", "forward"),
    )
