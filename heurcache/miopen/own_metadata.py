"""The metadata that users write for their own encoders: a model file's, with short forms."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from heurcache.conv.problem import ROW_FIELDS
from heurcache.errors import ModelCorrupt
from heurcache.model.metadata import Known, Metadata, metadata_from_json
from heurcache.model.recipes import config_recipe, input_recipe
from heurcache.text import brief

_log = logging.getLogger(__name__)

# The last two are in the metadata of an unzipped model; packing writes them anew.
_FIELDS = (*Metadata._fields, "input_params", "config_params", "format", "sha256")


def complete(document: Mapping[str, Any]) -> Metadata:
    """Fill in what follows from the rest, and check the whole. Call it under `blame`."""
    if unknown := [field for field in document if field not in _FIELDS]:
        _log.warning("ignored the metadata's unknown fields %s", brief(unknown))
    listed = document.get("candidates", [])
    if not isinstance(listed, list):
        raise ModelCorrupt(f"candidates must be a list, not {brief(listed)}")
    candidates = [one if _is_entry(one) else {"name": one} for one in listed]
    sides = {
        "input": _input_side(_side(document, "input")),
        "config": _config_side(_side(document, "config"), [one["name"] for one in candidates]),
    }
    json.dumps(document, allow_nan=False)  # 1e999 reads as infinity, which cannot be stored.
    metadata = metadata_from_json({**document, **sides, "candidates": candidates})
    input_recipe(metadata.input)
    config_recipe(metadata.config)
    return metadata


def _is_entry(candidate: object) -> bool:
    return isinstance(candidate, dict) and {"name"} <= candidate.keys() <= set(Known._fields)


def _side(document: Mapping[str, Any], name: str) -> dict[str, Any]:
    side = document.get(name, {})
    side = {"recipe": side} if isinstance(side, str) else side
    params = document.get(f"{name}_params")
    return dict(side) if params is None else {"params": params, **side}


def _input_side(side: dict[str, Any]) -> dict[str, Any]:
    if side.get("recipe") == "conv-1" or side.get("params") == list(ROW_FIELDS):
        return {"recipe": "conv-1", "params": list(ROW_FIELDS)} | side
    if not side.get("params"):
        raise ModelCorrupt(
            'it does not say what the input encoder reads: list the fields in "input_params", '
            'or for convolutions give "input": "conv-1"'
        )
    return {"recipe": "fields-1"} | side


def _config_side(side: dict[str, Any], names: list[Any]) -> dict[str, Any]:
    if names and isinstance(names[0], str):
        return {"recipe": "one-hot-1", "params": names} | side
    if names and isinstance(names[0], dict):
        return {"recipe": "fields-1", "params": list(names[0])} | side
    if not side.get("params"):
        raise ModelCorrupt(
            'it does not say what the config encoder reads: list the fields in "config_params", '
            'or give "candidates"'
        )
    return {"recipe": "fields-1"} | side
