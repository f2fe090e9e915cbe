"""TunaNet as a model: its network is the input encoder, and each solver selects one output."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from heurcache.errors import ModelCorrupt
from heurcache.miopen.fdeep import MAX_WIDTH, Tower
from heurcache.miopen.solvers import directions_of
from heurcache.model.metadata import Known, Metadata, Side
from heurcache.model.onnx_graph import GraphBuilder
from heurcache.text import brief

_MOST_SOLVERS = MAX_WIDTH // 16

# When MIOpen consults the model. These rules are in its source, not in the files.
_RULES = {
    "spatial_dim": 2,
    "first_layout": "NCHW",
    "dtype": ["fp32", "fp16", "bf16"],
    "stride_h - stride_w": 0,
}
_GFX908_RULES = {"groups": 1, "fil_h - fil_w": 0, "pad_h - pad_w": 0, "dilated": False}
_LATER_RULES = {"dilation_h - dilation_w": 0, "bias": 0}


def describe_tunanet(
    document: Mapping[str, Any], network: Tower, arch: str
) -> tuple[Metadata, bytes]:
    """Return the metadata and the config encoder. Call it under `blame`."""
    features = list(document["conv_params_used_as_features"])
    encodings = document["encodings"]
    solvers: dict[str, Any] = encodings["solver"]
    outputs, count = document["num_outputs"], document["num_solvers"]
    if (len(features), outputs) != (network.input_width, network.output_width):
        raise ModelCorrupt(
            f"it tells of {len(features)} inputs and {brief(outputs)} outputs, but the network's "
            f"widths are {network.input_width} and {network.output_width}"
        )
    if not (0 < len(solvers) <= _MOST_SOLVERS and count <= outputs) or not all(
        type(index) is int and 0 <= index < count for index in solvers.values()
    ):
        raise ModelCorrupt("encodings.solver does not fit num_solvers and num_outputs")
    # MIOpen standardises with the statistics of gfx942's test split.
    stats = document["stats"]["test" if arch == "gfx942" else "overall"]["features"]
    options = {name: [stats[name][one] for one in features] for name in ("mean", "std")}
    codes = {one: encodings[one] for one in ("Direction", "Precision", "Layout") if one in features}
    names = sorted(solvers, key=solvers.__getitem__)
    selection = np.zeros((len(names), outputs), np.float32)
    selection[range(len(names)), [outputs - count + solvers[name] for name in names]] = 1
    graph = GraphBuilder()
    selected = graph.node("MatMul", graph.input("row", len(names)), selection)
    metadata = Metadata(
        arch,
        None,
        Side("tunanet-1", features, options | {"codes": codes}),
        Side("one-hot-1", names),
        # `seen`, not `requires`: a solver that a caller passes keeps exactly MIOpen's score.
        [Known(name, seen={"direction": directions_of(name)}) for name in names],
        domain=[_RULES | (_GFX908_RULES if arch == "gfx908" else _LATER_RULES)],
    )
    return metadata, graph.finish([selected])
