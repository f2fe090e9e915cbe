"""Training that starts from an existing solver model.

The model's weights are read back from its file. Its answers to common problems are added to the
training data (rehearsal), so that it does not forget them while it learns from the new records.
"""

from collections.abc import Collection

import numpy as np

from heurcache._runtime.arrays import Floats
from heurcache.errors import InvalidInput
from heurcache.evaluation.judging import rank_each
from heurcache.families.base import Record
from heurcache.families.conv.convolution import ROW_FIELDS
from heurcache.model.network import Network
from heurcache.model.package import INPUT_ENCODER, digest_of, read_file, unpack
from heurcache.onnx_graph.builder import constants_of
from heurcache.ranking.ranker import Ranker
from heurcache.ranking.ranking import rows_of
from heurcache.training.learners.conv_features import (
    GEMM_TERMS,
    MIRRORED_TERMS,
    STEPPED_TERMS,
    ConvFeatures,
)
from heurcache.training.learners.rehearsal import rehearsed_problems
from heurcache.training.learners.solver.network import Layer, SolverWeights, standardised

_REHEARSED_PROBLEMS = 8000
_REHEARSED_SOLVERS = 4  # This is as many as a find-db lists for a problem.


def starting_network(start: Network, rows: Floats) -> SolverWeights:
    """Read the model's weights back from its file, with features standardised on `rows`."""
    unfit = f"cannot start from {start.path}: it is not a solver model that this release trained"
    score_encodings, time_encodings = start.known
    if (
        start.input.params != ROW_FIELDS
        or start.metadata.solver is not None
        or time_encodings is None
    ):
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
    return SolverWeights(features, hidden, score, time, [str(name) for name in start.catalog.names])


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


def rehearsal(start: Ranker, absent_solvers: Collection[str]) -> list[Record]:
    """Return the model's own rankings of common layers, as records that keep it from forgetting."""
    problems = rehearsed_problems(start.network.metadata, _REHEARSED_PROBLEMS)
    records = []
    for problem, ranking in zip(problems, rank_each(start, problems), strict=True):
        rows = rows_of(ranking) if ranking else []
        rows = [row for row in rows if row.time_ms and row.name not in absent_solvers]
        if rows := rows[:_REHEARSED_SOLVERS]:
            # The model's scores are more reliable than its times. So the times are sorted, which
            # gives the best-scored solver the shortest time.
            times_ms = sorted(row.time_ms or 0 for row in rows)
            records.append(Record(problem, tuple(row.name for row in rows), tuple(times_ms)))
    return records
