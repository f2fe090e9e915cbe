"""The metadata of one of MIOpen's two-tower sets, as a model's."""

import logging
from collections.abc import Mapping
from typing import Any

from heurcache.conv.keys import DIRECTIONS_BY_LETTER
from heurcache.errors import ModelCorrupt
from heurcache.miopen.solvers import directions_of
from heurcache.model.metadata import Metadata, Side
from heurcache.model.recipes.two_tower_config import engineered_config_width
from heurcache.model.recipes.two_tower_input import LAYOUT_PARAMS, engineered_input_width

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
