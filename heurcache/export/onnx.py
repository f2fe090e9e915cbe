"""A model as one self-contained ONNX graph, for programs that are not written in Python."""

import json
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, compose, helper, numpy_helper, version_converter

from heurcache.errors import InvalidInput, ModelCorrupt
from heurcache.formats.miopen.models import package_at
from heurcache.model.model import Model, network_of
from heurcache.model.network import Network
from heurcache.model.package import INPUT_ENCODER, SCORER
from heurcache.ranking.ranking import MAX_LOG_TIME

INPUT, SCORES, TIMES = "problem", "scores", "times_ms"
_LEAST_OPSET = 17


def standalone_graph(model: Model) -> bytes:
    """Return a graph from rows of raw fields to each known candidate's score and time."""
    network = network_of(model)
    if not model.candidates:
        raise InvalidInput(f"{model.path} holds no candidates of its own, so it has none to score")
    package, digest = package_at(model.path)
    if digest != model.digest:
        raise InvalidInput(f"{model.path} has changed since it was loaded")
    parts = {
        name: onnx.load_model_from_string(package.members[name])
        for name in (INPUT_ENCODER, SCORER)
        if name in package.members
    }
    graph = _Graph(max(_LEAST_OPSET, *map(_opset, parts.values())))
    features = INPUT
    if (scaling := network.input.scaling) is not None:
        features = graph.node("Div", graph.node("Sub", INPUT, scaling[0]), scaling[1])
    encodings = graph.inline(parts[INPUT_ENCODER], features)
    known, values = network.offered, []
    if SCORER in parts:
        values = _score_pairs(graph, parts[SCORER], encodings[0], known.score)
    # As in `Network.values`, dot products give whatever a scorer does not.
    for ours, theirs in list(zip((encodings[0], encodings[-1]), known, strict=True))[len(values) :]:
        if theirs is not None:
            values.append(graph.node("MatMul", ours, theirs.T))
    outputs = {SCORES: values[0]}
    if network.has_times:
        bounds = np.float32(-MAX_LOG_TIME), np.float32(MAX_LOG_TIME)
        outputs[TIMES] = graph.node("Exp", graph.node("Clip", values[1], *bounds))
    result = graph.finish(len(model.input_params), outputs, len(model.candidates))
    helper.set_model_props(result, _description(network))
    return bytes(result.SerializeToString())


def _description(network: Network) -> dict[str, str]:
    metadata = network.metadata
    described = {
        "fields": network.input.params,
        "candidates": network.catalog.names,
        "rules": [{"requires": one.requires, "seen": one.seen} for one in metadata.candidates],
        "domain": metadata.domain,
        "input": metadata.input._asdict(),
    }
    return {name: json.dumps(value) for name, value in described.items()} | {
        "arch": metadata.arch,
        "solver": metadata.solver or "",
        "digest": network.digest,
        "credit": str(metadata.provenance.get("credit", "")),
    }


def _score_pairs(graph: "_Graph", scorer: onnx.ModelProto, ours: str, theirs: Any) -> list[str]:
    """Give the scorer every pair of a problem and a candidate, and fold its columns into rows."""
    count, width = theirs.shape
    spread = graph.node("Unsqueeze", ours, np.array([1]))
    problems = graph.node("Expand", spread, np.array([1, count, 1]))
    zeros = graph.node("Slice", problems, *np.array([[0], [1], [2]]))
    shape = graph.node("Mul", graph.node("Shape", zeros), np.array([1, 1, width]))
    pairs = problems, graph.node("Expand", theirs, shape)
    columns = graph.inline(scorer, *(graph.node("Flatten", side, axis=2) for side in pairs))
    return [graph.node("Reshape", column, np.array([-1, count])) for column in columns]


def _opset(model: onnx.ModelProto) -> int:
    return max(int(one.version) for one in model.opset_import if one.domain in ("", "ai.onnx"))


class _Graph:
    """Joins whole graphs with a few nodes of ours. Methods return the names of values."""

    def __init__(self, opset: int) -> None:
        self._opset = opset
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []

    def node(self, operator: str, *inputs: Any, output: str = "", **attributes: Any) -> str:
        names = []
        for one in inputs:
            names.append(one if isinstance(one, str) else f"constant{len(self._constants)}")
            if not isinstance(one, str):
                self._constants.append(numpy_helper.from_array(np.asarray(one), names[-1]))
        output = output or f"value{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def inline(self, model: onnx.ModelProto, *inputs: str) -> list[str]:
        if _opset(model) != self._opset:
            try:
                model = version_converter.convert_version(model, self._opset)
            except (RuntimeError, version_converter.ConvertError) as error:
                raise ModelCorrupt(f"its graphs cannot be brought to one opset: {error}") from error
        part = compose.add_prefix_graph(model.graph, f"part{len(self._nodes)}/")
        weights = {one.name for one in part.initializer}
        wanted = [one.name for one in part.input if one.name not in weights]
        for source, name in zip(inputs, wanted, strict=True):
            self.node("Identity", source, output=name)
        self._nodes += part.node
        self._constants += part.initializer
        return [one.name for one in part.output]

    def finish(self, width: int, outputs: dict[str, str], count: int) -> onnx.ModelProto:
        def matrix(name: str, columns: int) -> onnx.ValueInfoProto:
            return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", columns])

        results = [matrix(self.node("Identity", v, output=k), count) for k, v in outputs.items()]
        graph = helper.make_graph(
            self._nodes, "heurcache", [matrix(INPUT, width)], results, self._constants
        )
        opsets = [helper.make_opsetid("", self._opset)]
        return helper.make_model_gen_version(graph, opset_imports=opsets)
