"""TunaNet as a model: its network is the input encoder, and each solver selects one output."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from heurcache._runtime.text import brief
from heurcache.errors import ModelCorrupt
from heurcache.families.conv.keys import DIRECTIONS_BY_LETTER
from heurcache.families.conv.solvers import directions_of
from heurcache.formats.miopen.fdeep import Tower
from heurcache.model.metadata import Known, Metadata, Side
from heurcache.model.recipes.two_tower_config import engineered_config_width
from heurcache.model.recipes.two_tower_input import LAYOUT_PARAMS, engineered_input_width
from heurcache.onnx_graph.builder import GraphBuilder
from heurcache.onnx_graph.cost import MAX_WIDTH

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


_log = logging.getLogger(__name__)

RECIPE = "miopen-two-tower-1"

# Sets that have these derive other values, and their widths need not show it.
_LATER_KEYS = ("kernel_config_derived_features", "kernel_config_raw_exclude")
_NAMED = (*LAYOUT_PARAMS, "precision")


def describe_two_tower(
    document: Mapping[str, Any], widths: tuple[int, int], arch: str, solver: str
) -> Metadata:
    """`widths` are those that the two encoders take. Call it under `blame`."""
    if "outputs" not in document["decodings"]:
        raise ModelCorrupt("it lacks 'decodings.outputs'")
    encodings, constants = (
        {side: document[key].get(side, {}) for side in ("inputs", "outputs")}
        for key in ("encodings", "constants")
    )
    inputs = list(document["input_params"])
    outputs = [name for name in document["output_params"] if name not in constants["outputs"]]
    raw = sum(name not in constants["inputs"] for name in inputs), len(outputs)
    engineered = (
        engineered_input_width(encodings["inputs"]),
        engineered_config_width(outputs, encodings["outputs"]),
    )
    # No field names the generation, so the widths decide.
    if widths != raw:
        if later := [key for key in _LATER_KEYS if key in document]:
            raise ModelCorrupt(f"it has {later[0]}; sets of that generation are not supported")
        if widths != engineered or str(constants["inputs"].get("spatial_dim")) == "3":
            raise ModelCorrupt(
                f"its encoders take widths of {widths[0]} and {widths[1]}, but it describes "
                f"{raw[0]} and {raw[1]} (raw) or {engineered[0]} and {engineered[1]} (engineered, "
                "2D only). Take all three files from one release of MIOpen."
            )
    units = document.get("gpu", {}).get("num_cu")
    if units is None and widths != raw:
        _log.warning("the metadata of %s %s has no gpu.num_cu; MIOpen then takes 0", arch, solver)
    input_options = {
        "engineered": widths != raw,
        "constants": list(constants["inputs"]),
        "encodings": encodings["inputs"],
        "compute_units": int(units or 0),
    }
    config_options = {
        "engineered": widths != raw,
        "split_k": "Fwd" not in solver,
        "encodings": encodings["outputs"],
        "kernel_str_mapping": document["kernel_str_mapping"],
        "conditional_layouts": document.get("conditional_layouts") or {},
        "missing_value_token": document["missing_value_token"],
    }
    return Metadata(
        arch,
        solver,
        Side(RECIPE, inputs, input_options),
        Side(RECIPE, outputs, config_options),
        domain=[_rules(encodings["inputs"], constants["inputs"], solver)],
    )


def _rules(
    encodings: Mapping[str, Any], constants: Mapping[str, Any], solver: str
) -> dict[str, Any]:
    """What never varied in training must be the same, and a class must be one that was there."""
    rules: dict[str, Any] = {"direction": directions_of(solver)}
    rules |= {name: list(encodings[name]) for name in _NAMED if name in encodings}
    is_flat = str(constants.get("spatial_dim")) == "2"
    for name, value in constants.items():
        if name == "direction" and value in DIRECTIONS_BY_LETTER:
            rules[name] = DIRECTIONS_BY_LETTER[value]
        elif name in _NAMED:
            rules[name] = value
        elif str(value).removesuffix(".0").isdecimal() and not (is_flat and name.endswith("_d")):
            rules[name] = int(str(value).removesuffix(".0"))
    return rules
