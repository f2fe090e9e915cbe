"""Translating a frugally-deep file into a checked ONNX graph.

MIOpen stores its networks in the JSON format of frugally-deep, a C++ library that runs Keras
models. Files that were exported from Keras 2 and from Keras 3 are both read.
"""

from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

import numpy as np

from heurcache._runtime.text import brief
from heurcache.errors import ModelCorrupt
from heurcache.formats.miopen.documents import blame
from heurcache.formats.miopen.layers import LAYERS, Layer, Tensor, decode_floats
from heurcache.onnx_graph.builder import GraphBuilder
from heurcache.onnx_graph.cost import MAX_WIDTH
from heurcache.onnx_graph.reading import vet
from heurcache.onnx_graph.session import Session

# MIOpen's networks have some twenty layers of at most 512 units.
MAX_LAYER_CALLS = 512
# The absolute tolerance is MIOpen's own. The relative one allows for the rounding of large outputs.
_ABSOLUTE_TOLERANCE = 1e-4
_RELATIVE_TOLERANCE = 1e-5

# A layer may be applied several times. One such call is named by the layer and the call's number.
_Call = tuple[str, int]


class Tower(NamedTuple):
    """One translated network: a serialised ONNX graph from one matrix to another."""

    graph: bytes
    input_width: int
    output_width: int


def translate(document: Mapping[str, Any]) -> Tower:
    """Translate a parsed file, and run the test vectors in it. Call this under `blame`."""
    model = document["architecture"]["config"]
    layers = {layer["name"]: layer for layer in model["layers"]}
    for name, layer in layers.items():
        if layer["class_name"] not in ("InputLayer", *LAYERS):
            raise ModelCorrupt(
                f"its layer {brief(name)} is a {brief(layer['class_name'])}, which is not "
                f"supported. These are: {', '.join(LAYERS)}."
            )
    input_call = _only_call(model["input_layers"], "inputs")
    output_call = _only_call(model["output_layers"], "outputs")
    sources = {
        (name, number): _source_calls(call)
        for name, layer in layers.items()
        for number, call in enumerate(layer["inbound_nodes"])
    }
    graph = GraphBuilder()
    width = _input_width(layers[input_call[0]]["config"], document)
    tensors = {input_call: Tensor(graph.input("row", width), width)}
    weights = document["trainable_params"] or {}
    translators = {
        name: Layer(graph, layer["config"], weights.get(name, {})) for name, layer in layers.items()
    }
    for call in _in_dependency_order(sources):
        if call == input_call:
            continue
        name, _ = call
        if call not in sources:
            raise ModelCorrupt(f"it uses an output of {brief(name)}, which no layer gives")
        with blame(f"its layer {brief(name)}"), np.errstate(all="ignore"):
            apply = LAYERS[layers[name]["class_name"]]
            tensors[call] = apply(translators[name], *(tensors[source] for source in sources[call]))
            _check_width(tensors[call].width)
    output = tensors[output_call]
    tower = Tower(graph.finish([graph.node("Identity", output.name)]), width, output.width)
    vet(tower.graph, [width])
    _run_test_vectors(tower, document.get("tests") or [])
    return tower


def _only_call(references: Any, what: str) -> _Call:
    """Return the network's one input or output. Keras 3 writes it without a list around it."""
    listed = [references] if isinstance(references[0], str) else references
    if len(listed) != 1:
        raise ModelCorrupt(f"it has {len(listed)} {what}, and only one is supported")
    return listed[0][0], listed[0][1]


def _source_calls(call: Any) -> list[_Call]:
    """Return the calls whose outputs this call takes as its inputs."""
    if isinstance(call, dict):  # Keras 3 writes a dict, and Keras 2 a list.
        given = call["args"][0] if call["args"] else call["kwargs"]["inputs"]
        tensors = given if isinstance(given, list) else [given]
        call = [tensor["config"]["keras_history"] for tensor in tensors]
    return [(reference[0], reference[1]) for reference in call]


def _in_dependency_order(sources: Mapping[_Call, list[_Call]]) -> list[_Call]:
    if len(sources) > MAX_LAYER_CALLS:
        raise ModelCorrupt(f"it has more than {MAX_LAYER_CALLS} layers")
    try:
        return list(TopologicalSorter(sources).static_order())
    except CycleError:
        raise ModelCorrupt("its layers form a cycle") from None


def _input_width(config: Mapping[str, Any], document: Mapping[str, Any]) -> int:
    shape = (config.get("batch_input_shape") or config["batch_shape"])[1:]
    if len(shape) != 1:
        raise ModelCorrupt(f"its input has the shape {brief(shape)}; only a vector is supported")
    stated = document.get("input_shapes", [shape])
    if stated != [shape]:
        raise ModelCorrupt(f"input_shapes is {brief(stated)}, but its input layer's is {shape}")
    return _check_width(shape[0])


def _check_width(width: object) -> int:
    if type(width) is not int or not 0 < width <= MAX_WIDTH:
        raise ModelCorrupt(f"a width must be from 1 to {MAX_WIDTH}, not {brief(width)}")
    return width


def _run_test_vectors(tower: Tower, tests: list[Any]) -> None:
    if not tests:
        return
    session = Session(tower.graph, "its translation")
    for number, test in enumerate(tests, 1):
        given = decode_floats(test["inputs"][0]["values"])
        expected = decode_floats(test["outputs"][0]["values"])
        if (given.size, expected.size) != (tower.input_width, tower.output_width):
            raise ModelCorrupt(f"its test vector {number} does not fit its layers' widths")
        computed = session.run(given[None])[0][0]
        with np.errstate(all="ignore"):
            if not np.allclose(computed, expected, _RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE):
                raise ModelCorrupt(
                    f"it fails its test vector {number} by {abs(computed - expected).max():.3g}: "
                    "its weights are not those that it was saved with"
                )
