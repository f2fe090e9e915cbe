"""Starting from a trained model: its weights, and its answers to rehearse while they change."""

import random
from typing import Any

import numpy as np

from heurcache._runtime.arrays import Floats
from heurcache.errors import InvalidInput, InvalidProblem
from heurcache.evaluation.judging import rank_each
from heurcache.families.base import Record
from heurcache.families.conv.convolution import ROW_FIELDS
from heurcache.families.conv.problem import ConvProblem
from heurcache.model.model import Model, metadata_of, network_of
from heurcache.model.package import INPUT_ENCODER, digest_of, read_file, unpack
from heurcache.onnx_graph.builder import constants_of
from heurcache.ranking.ranker import Ranker
from heurcache.training.learners.conv_features import GEMM_TERMS, MIRRORED_TERMS, STEPPED_TERMS
from heurcache.training.learners.solver.network import Layer, SolverWeights, standardised

_REHEARSED_PROBLEMS = 8000
_REHEARSED_SOLVERS = 4  # As many as a find-db lists.

_CHANNELS = (3, 16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 256, 320, 384, 512, 768, 1024, 2048)
_SIZES = (7, 8, 13, 14, 17, 19, 28, 32, 35, 38, 56, 64, 75, 100, 112, 128, 224, 256)
_BATCHES = (1, 2, 3, 4, 8, 16, 24, 32, 64, 100, 128, 256)


def starting_network(start: Model, rows: Floats) -> SolverWeights:
    """Read the model's weights back from its file, with features standardised on `rows`."""
    unfit = f"cannot start from {start.path}: it is not a solver model that this release trained"
    metadata, (score, time) = metadata_of(start), network_of(start).known
    if tuple(metadata.input.params) != ROW_FIELDS or start.solver is not None or time is None:
        raise InvalidInput(unfit)
    data = read_file(start.path)
    if digest_of(data) != start.digest:
        raise InvalidInput(f"cannot start from {start.path}: it has changed since it was loaded")
    stored = constants_of(unpack(data).members[INPUT_ENCODER])
    try:
        terms = {len(one.mix): one for one in (MIRRORED_TERMS, GEMM_TERMS, STEPPED_TERMS)}
        features = standardised(rows, terms[len(stored["first.weight"])])
        hidden = [Layer(*features.unfold(stored["first.weight"], stored["first.bias"]))]
        while f"{(name := f'hidden{len(hidden)}')}.weight" in stored:
            hidden.append(
                Layer(stored[f"{name}.weight"].astype(np.float32), stored[f"{name}.bias"])
            )
    except (KeyError, ValueError) as error:
        raise InvalidInput(unfit) from error
    hidden[-1] = Layer(hidden[-1].weight[:, :-1], hidden[-1].bias[:-1])
    heads = [Layer(matrix[:, :-1].T, matrix[:, -1]) for matrix in (score, time)]
    return SolverWeights(
        features, hidden, heads[0], heads[1], [str(name) for name in start.candidates]
    )


def rehearsal(start: Model) -> list[Record]:
    """Return the model's own rankings of common layers, as records that keep it from forgetting."""
    choices = random.Random(0)
    regions = metadata_of(start).domain or [{}]
    problems = []
    for _ in range(_REHEARSED_PROBLEMS):
        try:
            problems.append(_common_problem(choices, choices.choice(regions)))
        except InvalidProblem:  # A form that only a key can spell, such as mixed types.
            continue
    records = []
    for problem, ranking in zip(problems, rank_each(Ranker(start), problems), strict=True):
        if ranking is not None:
            names = tuple(ranking.names[:_REHEARSED_SOLVERS])
            # Its scores are surer than its times, so the times are dealt out in their order.
            times = np.sort(np.array(ranking.times_ms, float)[:_REHEARSED_SOLVERS])
            records.append(Record(problem, names, tuple(times.tolist())))
    return records


def _common_problem(choices: random.Random, region: Any) -> ConvProblem:
    def allowed(fact: str, default: Any) -> Any:
        value = region.get(fact, default)
        return choices.choice(value) if isinstance(value, list) else value

    axes = 3 if allowed("spatial_dim", 2) == 3 else 2
    inputs, outputs = choices.choices(_CHANNELS, k=2)
    groups = 1
    if choices.random() < 0.1:
        groups = outputs = inputs
    side = choices.choice((1, 1, 1, 3, 3, 3, 5, 7))
    return ConvProblem(
        (choices.choice(_BATCHES), inputs, *[choices.choice(_SIZES)] * axes),
        (outputs, inputs // groups, *[side] * axes),
        stride=choices.choice((1, 1, 1, 2)),
        padding=side // 2,
        groups=groups,
        dtype=allowed("dtype", "fp32"),
        layout=allowed("layout", None),
        direction=allowed("direction", "forward"),
    )
