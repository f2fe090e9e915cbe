"""Whether a tuned row may be written, and how it is fitted to another engine or GPU."""

from collections.abc import Mapping, Sequence
from typing import Any

from heurcache.export.similar import is_same_device
from heurcache.families.serving import SERVING
from heurcache.families.serving.launch import (
    AMD_KEYS,
    KEYS,
    chooses_another_kernel,
    why_invalid,
    with_defaults,
)
from heurcache.families.serving.layer import VLLM, Layer, gpu_for
from heurcache.formats.serving.files import FileName
from heurcache.formats.serving.kept import TunedFile
from heurcache.model.errata import Erratum, forbidden

_MAX_STAGES = 16
# Every release of an engine takes these options, unlike later ones such as USE_TMA.
_LASTING_KEYS = (*KEYS, *AMD_KEYS, "num_ctas", "SPLIT_K")


def why_forbidden(
    row: Mapping[str, Any], name: FileName, layer: Layer, errata: Sequence[Erratum]
) -> str | None:
    """Return the reason of an erratum that forbids the row, as it is written or as it is run."""
    facts = SERVING.facts(layer)
    applicable = [erratum for erratum in errata if erratum.applies(SERVING, facts)]
    if not applicable:
        return None
    launched = with_defaults(row, gpu_for(layer["device"]).is_amd)
    if "BLOCK_SIZE_K" in row:
        launched["BLOCK_SIZE_K"] = _launched_depth(row, name)
    return next(iter(forbidden(applicable, name.solver, [dict(row), launched]).values()), None)


def is_too_deep(row: Mapping[str, Any], name: FileName) -> bool:
    """Say whether the engine would run a tile deeper than the scales' block, with wrong results."""
    has_depth = type(row.get("BLOCK_SIZE_K")) is int
    return has_depth and 0 < name.block_k < _launched_depth(row, name)


def fitted_row(
    source: TunedFile, m: int, name: FileName, layer: Layer, *, may_be_newer: bool
) -> dict[str, Any] | None:
    """Return a row of `source` as it can be written to `name`, or `None` if it cannot.

    `may_be_newer` says that the source may be from a later release than the installed engine.
    """
    row = source.rows[m]
    is_same_engine = source.name.engine == name.engine
    if is_same_engine and not may_be_newer:
        config = dict(row)
    elif chooses_another_kernel(row):
        return None
    else:
        keys = _LASTING_KEYS if is_same_engine else (*KEYS, *AMD_KEYS)
        config = {key: value for key, value in row.items() if key in keys}
    # The engine's authors ran such a row on this GPU, which outweighs our estimate of its limits.
    is_shipped = source.release is not None and is_same_engine and is_same_device(source.name, name)
    if is_shipped and not is_too_deep(config, name):
        return config
    return _cut_down(config, layer)


def _launched_depth(row: Mapping[str, Any], name: FileName) -> Any:
    depth = row["BLOCK_SIZE_K"]
    # vLLM's MoE kernel runs no tile that is deeper than the scales' block.
    is_clamped = name.engine == VLLM and name.experts and name.block_k and type(depth) is int
    return min(depth, name.block_k) if is_clamped else depth


def _cut_down(config: dict[str, Any], layer: Layer) -> dict[str, Any] | None:
    """Return a row, if need be with less depth or fewer stages, or `None` if it cannot launch."""
    if layer["block_k"]:
        config = config | {"BLOCK_SIZE_K": min(config["BLOCK_SIZE_K"], layer["block_k"])}
    features = SERVING.features(layer)
    complete = with_defaults(config, bool(features["is_amd"]))
    if why_invalid(features, complete) is None:
        return config
    for stages in range(min(complete["num_stages"], _MAX_STAGES), 0, -1):
        shallower = complete | {"num_stages": stages}
        if why_invalid(features, shallower) is None:
            return shallower
    return None
