"""Translating the metadata of MIOpen's models into ours.

Both `describe_` functions index into the document freely, so call them under `blame`.
"""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from heurcache._runtime.text import brief
from heurcache.errors import ModelCorrupt
from heurcache.families.conv.keys import DIRECTIONS_BY_LETTER
from heurcache.families.conv.solvers import directions_of
from heurcache.formats.miopen.fdeep import Tower
from heurcache.formats.miopen.newer import NEWER_KIND
from heurcache.model.metadata import KnownCandidate, Metadata, RecipeSpec
from heurcache.model.recipes.two_tower_config import engineered_config_width
from heurcache.model.recipes.two_tower_input import LAYOUT_PARAMS, engineered_input_width
from heurcache.onnx_graph.builder import GraphBuilder
from heurcache.onnx_graph.cost import MAX_WIDTH

_log = logging.getLogger(__name__)

TWO_TOWER_RECIPE = "miopen-two-tower-1"

_MAX_SOLVERS = MAX_WIDTH // 16

# The conditions under which MIOpen consults TunaNet. They are in its source code, not in the files.
_TUNANET_DOMAIN = {
    "spatial_dim": 2,
    "first_layout": "NCHW",
    "dtype": ["fp32", "fp16", "bf16"],
    "stride_h - stride_w": 0,
}
_GFX908_DOMAIN = {"groups": 1, "fil_h - fil_w": 0, "pad_h - pad_w": 0, "dilated": False}
_LATER_ARCHS_DOMAIN = {"dilation_h - dilation_w": 0, "bias": 0}
_TUNANET_CATEGORICAL_FEATURES = ("Direction", "Precision", "Layout")

# A two-tower set that has one of these keys derives other features than those that we know, and
# its encoders' widths need not show that.
_UNSUPPORTED_KEYS = ("kernel_config_derived_features", "kernel_config_raw_exclude")
_TWO_TOWER_CATEGORICAL_PARAMS = (*LAYOUT_PARAMS, "precision")


def describe_tunanet(
    document: Mapping[str, Any], network: Tower, arch: str
) -> tuple[Metadata, bytes]:
    """Return TunaNet's metadata, and a config encoder to go with it.

    TunaNet is a classifier with an output for each solver. Its network becomes our input encoder,
    and each solver is encoded as the one-hot row that selects that solver's output.
    """
    features = list(document["conv_params_used_as_features"])
    encodings = document["encodings"]
    solver_indexes: dict[str, Any] = encodings["solver"]
    output_count, solver_count = document["num_outputs"], document["num_solvers"]
    if (len(features), output_count) != (network.input_width, network.output_width):
        raise ModelCorrupt(
            f"it tells of {len(features)} inputs and {brief(output_count)} outputs, but the "
            f"network's widths are {network.input_width} and {network.output_width}"
        )
    if not (
        0 < len(solver_indexes) <= _MAX_SOLVERS
        and solver_count <= output_count
        and all(type(i) is int and 0 <= i < solver_count for i in solver_indexes.values())
    ):
        raise ModelCorrupt("encodings.solver does not fit num_solvers and num_outputs")

    # On gfx942, MIOpen standardises the features with the statistics of the test split.
    stats = document["stats"]["test" if arch == "gfx942" else "overall"]["features"]
    options = {
        "mean": [stats["mean"][feature] for feature in features],
        "std": [stats["std"][feature] for feature in features],
        "codes": {
            feature: encodings[feature]
            for feature in _TUNANET_CATEGORICAL_FEATURES
            if feature in features
        },
    }

    # The solvers' scores are the last of the network's outputs.
    first_solver_output = output_count - solver_count
    names = sorted(solver_indexes, key=lambda name: solver_indexes[name])
    selection = np.zeros((len(names), output_count), np.float32)
    selection[range(len(names)), [first_solver_output + solver_indexes[name] for name in names]] = 1
    graph = GraphBuilder()
    encoding = graph.node("MatMul", graph.input("row", len(names)), selection)

    metadata = Metadata(
        arch,
        None,
        RecipeSpec("tunanet-1", features, options),
        RecipeSpec("one-hot-1", names),
        # The directions go in `seen` and not in `requires`, so that a solver that a caller passes
        # keeps exactly the score that MIOpen would give it.
        [KnownCandidate(name, seen={"direction": directions_of(name)}) for name in names],
        domain=[_TUNANET_DOMAIN | (_GFX908_DOMAIN if arch == "gfx908" else _LATER_ARCHS_DOMAIN)],
    )
    return metadata, graph.finish([encoding])


def describe_two_tower(
    document: Mapping[str, Any], widths: tuple[int, int], arch: str, solver: str
) -> Metadata:
    """Return a two-tower set's metadata. `widths` are the input widths of its two encoders.

    In MIOpen's document, "inputs" describe the problem and "outputs" describe a configuration.
    """
    if "outputs" not in document["decodings"]:
        raise ModelCorrupt("it lacks 'decodings.outputs'")
    input_encodings = document["encodings"].get("inputs", {})
    config_encodings = document["encodings"].get("outputs", {})
    input_constants = document["constants"].get("inputs", {})
    config_constants = document["constants"].get("outputs", {})
    input_params = list(document["input_params"])
    config_params = [name for name in document["output_params"] if name not in config_constants]

    # No field says whether the set takes raw or engineered features, so the widths decide.
    raw = sum(name not in input_constants for name in input_params), len(config_params)
    engineered = (
        engineered_input_width(input_encodings),
        engineered_config_width(config_params, config_encodings),
    )
    is_engineered = widths != raw
    if is_engineered:
        for key in _UNSUPPORTED_KEYS:
            if key in document:
                raise ModelCorrupt(f"this model, which has {key}, {NEWER_KIND}")
        if widths != engineered or str(input_constants.get("spatial_dim")) == "3":
            raise ModelCorrupt(
                f"its encoders take widths of {widths[0]} and {widths[1]}, but it describes "
                f"{raw[0]} and {raw[1]} (raw) or {engineered[0]} and {engineered[1]} (engineered, "
                "2D only). Take all three files from one release of MIOpen."
            )
    compute_units = document.get("gpu", {}).get("num_cu")
    if compute_units is None and is_engineered:
        _log.warning("the metadata of %s %s has no gpu.num_cu; MIOpen then takes 0", arch, solver)

    input_options = {
        "engineered": is_engineered,
        "constants": list(input_constants),
        "encodings": input_encodings,
        "compute_units": int(compute_units or 0),
    }
    config_options = {
        "engineered": is_engineered,
        "split_k": "Fwd" not in solver,
        "encodings": config_encodings,
        "kernel_str_mapping": document["kernel_str_mapping"],
        "conditional_layouts": document.get("conditional_layouts") or {},
        "missing_value_token": document["missing_value_token"],
    }
    return Metadata(
        arch,
        solver,
        RecipeSpec(TWO_TOWER_RECIPE, input_params, input_options),
        RecipeSpec(TWO_TOWER_RECIPE, config_params, config_options),
        domain=[_two_tower_domain(input_encodings, input_constants, solver)],
    )


def _two_tower_domain(
    encodings: Mapping[str, Any], constants: Mapping[str, Any], solver: str
) -> dict[str, Any]:
    """Return the conditions that make a problem like those that the set was trained on.

    A param that never varied in training must have that one value, and a categorical param must
    have a category that occurred in training.
    """
    conditions: dict[str, Any] = {"direction": directions_of(solver)}
    for name in _TWO_TOWER_CATEGORICAL_PARAMS:
        if name in encodings:
            conditions[name] = list(encodings[name])
    is_2d = str(constants.get("spatial_dim")) == "2"
    for name, value in constants.items():
        digits = str(value).removesuffix(".0")
        is_unused_depth = is_2d and name.endswith("_d")
        if name == "direction" and value in DIRECTIONS_BY_LETTER:
            conditions[name] = DIRECTIONS_BY_LETTER[value]
        elif name in _TWO_TOWER_CATEGORICAL_PARAMS:
            conditions[name] = value
        elif digits.isdecimal() and not is_unused_depth:
            conditions[name] = int(digits)
    return conditions
