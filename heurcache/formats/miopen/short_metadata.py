"""The short form of a model's metadata, which users write by hand for `heurcache pack`.

It may leave out whatever follows from the rest. A candidate may be just its name, a recipe may be
just its name or be left out, and `input_params` and `config_params` may list the params.
"""

import json
import logging
from collections.abc import Mapping
from typing import Any

from heurcache._runtime.text import brief
from heurcache.errors import ModelCorrupt
from heurcache.families.conv.convolution import ROW_FIELDS
from heurcache.model.metadata import KnownCandidate, Metadata, metadata_from_json
from heurcache.model.recipes import config_recipe, input_recipe

_log = logging.getLogger(__name__)

# The metadata of an unzipped model has "sha256". It is accepted, but packing computes it anew.
_FIELDS = (*Metadata._fields, "input_params", "config_params", "sha256")


def complete_metadata(document: Mapping[str, Any]) -> Metadata:
    """Fill in what the document leaves out, and check the whole. Call this under `blame`."""
    unknown = [field for field in document if field not in _FIELDS]
    if unknown:
        _log.warning("ignored the metadata's unknown fields %s", brief(unknown))
    listed = document.get("candidates", [])
    if not isinstance(listed, list):
        raise ModelCorrupt(f"candidates must be a list, not {brief(listed)}")
    candidates = [_full_entry(candidate) for candidate in listed]
    names = [candidate["name"] for candidate in candidates]
    sides = {
        "input": _complete_input(_stated_side(document, "input")),
        "config": _complete_config(_stated_side(document, "config"), names),
    }
    # This raises for a number such as 1e999, which is read as infinity and cannot be stored.
    json.dumps(document, allow_nan=False)
    metadata = metadata_from_json({**document, **sides, "candidates": candidates})
    # Building the recipes checks their options.
    input_recipe(metadata.input)
    config_recipe(metadata.config)
    return metadata


def _full_entry(candidate: object) -> dict[str, Any]:
    """Return a candidate's entry. A mapping with any other keys than an entry's is a name."""
    if isinstance(candidate, dict) and {"name"} <= candidate.keys() <= set(KnownCandidate._fields):
        return candidate
    return {"name": candidate}


def _stated_side(document: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Return what the document says about the recipe of "input" or of "config"."""
    side = document.get(name, {})
    if isinstance(side, str):
        side = {"recipe": side}
    params = document.get(f"{name}_params")
    return dict(side) if params is None else {"params": params, **side}


def _complete_input(side: dict[str, Any]) -> dict[str, Any]:
    if side.get("recipe") == "conv-1" or side.get("params") == list(ROW_FIELDS):
        return {"recipe": "conv-1", "params": list(ROW_FIELDS)} | side
    if not side.get("params"):
        raise ModelCorrupt(
            'it does not say what the input encoder reads: list the fields in "input_params", '
            'or for convolutions give "input": "conv-1"'
        )
    return {"recipe": "fields-1"} | side


def _complete_config(side: dict[str, Any], names: list[Any]) -> dict[str, Any]:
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
