"""A model as one self-contained ONNX graph, for programs that are not written in Python."""

import json
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from heurcache._runtime.arrays import Floats
from heurcache.errors import InvalidInput
from heurcache.formats.miopen.models import package_at
from heurcache.model.model import Model, network_of
from heurcache.model.network import Network
from heurcache.model.package import INPUT_ENCODER, MAX_BYTES, SCORER
from heurcache.onnx_graph.builder import DEFAULT_OPSET, GraphBuilder, opset_of
from heurcache.ranking.times import MAX_LOG_TIME

# The names of the exported graph's input and outputs.
INPUT = "problem"
SCORES = "scores"
TIMES = "times_ms"

_MAX_EXPORT_BYTES = 2 * MAX_BYTES  # An export holds little that its model's file does not.


def standalone_graph(model: Model) -> bytes:
    """Return a graph from rows of raw problem fields to each known candidate's score and time."""
    network = network_of(model)
    if not model.candidates:
        raise InvalidInput(
            f"{model.path} holds no candidates of its own, so there is no graph to export"
        )
    # A loaded model does not keep its serialised graphs, so they are read from its file again.
    package, digest = package_at(model.path)
    if digest != model.digest:
        raise InvalidInput(f"{model.path} has changed since it was loaded")
    encoder, scorer = package.members[INPUT_ENCODER], package.members.get(SCORER)
    opsets = [opset_of(part) for part in (encoder, scorer) if part is not None]
    graph = GraphBuilder(max(DEFAULT_OPSET, *opsets))

    features = graph.input(INPUT, len(model.input_params))
    if network.input.scaling is not None:
        mean, deviation = network.input.scaling
        features = graph.node("Div", graph.node("Sub", features, mean), deviation)
    problem_encodings = graph.inline(encoder, features)

    # `values` holds the scores, and then the logarithms of the times if the model has times.
    # As in `Network.values`, dot products give whichever of the two a scorer does not.
    score_encodings, time_encodings = network.offered
    if scorer is not None:
        values = _score_all_pairs(graph, scorer, problem_encodings[0], score_encodings)
    else:
        values = [graph.node("MatMul", problem_encodings[0], score_encodings.T)]
    if len(values) == 1 and time_encodings is not None:
        values.append(graph.node("MatMul", problem_encodings[-1], time_encodings.T))

    outputs = [graph.node("Identity", values[0], output=SCORES)]
    if network.has_times:
        log_times = graph.node("Clip", values[1], -MAX_LOG_TIME, MAX_LOG_TIME)
        outputs.append(graph.node("Exp", log_times, output=TIMES))
    return graph.finish(outputs, width=len(model.candidates), properties=_properties(network))


def is_standalone_graph(path: Path) -> bool:
    """Say whether a file holds what `standalone_graph` returns, and not some other network."""
    if path.stat().st_size > _MAX_EXPORT_BYTES:
        return False
    try:
        model = onnx.ModelProto.FromString(path.read_bytes())
    except DecodeError:
        return False
    inputs = [info.name for info in model.graph.input]
    properties = {entry.key for entry in model.metadata_props}
    return inputs == [INPUT] and properties >= {"fields", "candidates", "digest"}


def _properties(network: Network) -> dict[str, str]:
    """Return what a program needs in order to build the input and to interpret the outputs."""
    metadata = network.metadata
    rules = [{"requires": known.requires, "seen": known.seen} for known in metadata.candidates]
    return {
        "fields": json.dumps(network.input.params),
        "candidates": json.dumps(network.catalog.names),
        "rules": json.dumps(rules),
        "domain": json.dumps(metadata.domain),
        "input": json.dumps(metadata.input._asdict()),
        "arch": metadata.arch,
        "solver": metadata.solver or "",
        "digest": network.digest,
        "credit": str(metadata.provenance.get("credit", "")),
    }


def _score_all_pairs(
    graph: GraphBuilder, scorer: bytes, problem_encodings: str, candidate_encodings: Floats
) -> list[str]:
    """Run the scorer on every pair of a problem and a candidate.

    The scorer takes one row for each pair and gives columns. Each of them is returned as a matrix
    with a row for each problem and a column for each candidate.
    """
    count, width = candidate_encodings.shape
    integers = graph.integers
    # Both sides are expanded to (problems, candidates, the width of their own encoding).
    problems = graph.node("Unsqueeze", problem_encodings, integers([1]))
    problems = graph.node("Expand", problems, integers([1, count, 1]))
    # The number of problems is known only at run time, so the shape is taken from a slice.
    start, end, last_axis = integers([0]), integers([1]), integers([2])
    first_column = graph.node("Slice", problems, start, end, last_axis)
    shape = graph.node("Mul", graph.node("Shape", first_column), integers([1, 1, width]))
    candidates = graph.node("Expand", candidate_encodings, shape)

    pair_rows = [graph.node("Flatten", side, axis=2) for side in (problems, candidates)]
    columns = graph.inline(scorer, *pair_rows)
    return [graph.node("Reshape", column, integers([-1, count])) for column in columns]
