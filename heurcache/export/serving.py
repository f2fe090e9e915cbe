"""The rows of an engine's file: the tuned ones where a model has them, and else its predictions."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from heurcache._runtime.text import some_of
from heurcache.cache.model_cache import ModelCache
from heurcache.devices.gpus import Gpu
from heurcache.devices.names import arch_of
from heurcache.errors import InvalidInput
from heurcache.export.engines import TITLES
from heurcache.families.serving import SERVING
from heurcache.families.serving.launch import (
    AMD_KEYS,
    KEYS,
    chooses_another_kernel,
    why_invalid,
    with_defaults,
)
from heurcache.families.serving.layer import VLLM, Layer, gpu_for
from heurcache.formats.serving.files import FileName, Rows
from heurcache.formats.serving.tuned import kept_files
from heurcache.model.model import network_of

# The batch sizes that the engines' own tuners search.
BATCH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)
_MAX_STAGES = 16
_MAX_LISTED_SIZES = 6
# For these, vLLM runs a kernel that fails unless its configuration has a SPLIT_K.
_DTYPES_THAT_NEED_SPLIT_K = ("int4_w4a16", "int8_w8a16")

_Configs = dict[int, dict[str, Any]]  # By the number of tokens.


class Export(NamedTuple):
    """A file's rows, which all pass the rules of launching, and notes on where they came from."""

    rows: Rows
    notes: list[str]


def rows_for(name: FileName, gpu: Gpu, cache: ModelCache) -> Export:
    """Return the content of a file. Raises `InvalidInput` if no known configuration can run it."""
    arch = str(arch_of(gpu))
    network = network_of(cache.get_model(arch, name.solver))
    if network.family is not SERVING:
        raise InvalidInput(f"{network.path} was not learnt from vLLM's or SGLang's files")
    files = kept_files(network.metadata.provenance, network.path)
    nearest = min(files, key=lambda other: _distance(other, name, gpu), default=None)
    tuned = files[nearest] if nearest and _is_same_layer(nearest, name, gpu) else {}
    # The file's name may spell a GPU that only --arch describes.
    on_known_gpu = name._replace(device=gpu.name if gpu == gpu_for(gpu.name) else arch)
    layers = {m: on_known_gpu.layer(m) for m in tuned or BATCH_SIZES}

    rows: _Configs = {}
    notes: list[str] = []
    if nearest and tuned:
        rows, notes = _tuned_rows(nearest, tuned, layers, name.engine)
    if missing := {m: layer for m, layer in layers.items() if m not in rows}:
        predicted, caveats = _predicted_rows(missing, arch, name.solver, cache)
        rows |= predicted
        notes.append(f"{len(missing)} rows are predictions, never timed on a GPU.")
        if tuned:
            notes.append("The tuned rows in their place could not be shown to launch.")
        elif nearest:
            notes += _differences(nearest, name, gpu)
        notes += caveats
    if name.engine == VLLM and name.dtype in _DTYPES_THAT_NEED_SPLIT_K:
        rows = {m: row | {"SPLIT_K": 1} for m, row in rows.items()}
    return Export({m: rows[m] for m in layers}, notes)


def _tuned_rows(
    source: FileName, tuned: Rows, layers: Mapping[int, Layer], engine: str
) -> tuple[_Configs, list[str]]:
    """Return those of a tuned file's rows that `engine` can be made to launch, and notes."""
    rows = {}
    for m, row in tuned.items():
        if launchable := _made_launchable(row, layers[m], is_same_engine=source.engine == engine):
            rows[m] = launchable
    if not rows:
        return rows, []
    notes = [f"{len(rows)} rows are tuned ones, from {_title(source)}."]
    changed = [str(m) for m in rows if any(rows[m].get(key) != tuned[m].get(key) for key in KEYS)]
    if changed:
        notes.append(
            f"Those of {some_of(changed, _MAX_LISTED_SIZES)} tokens were cut down to the scales' "
            "block or to the shared memory."
        )
    return rows, notes


def _made_launchable(
    row: Mapping[str, Any], layer: Layer, is_same_engine: bool
) -> dict[str, Any] | None:
    """Return a tuned row, if need be with less depth or fewer stages, or `None` if that fails."""
    if is_same_engine:
        config = dict(row)
    elif chooses_another_kernel(row):
        return None
    else:  # One engine does not take the other's extra options.
        config = {key: value for key, value in row.items() if key in KEYS + AMD_KEYS}
    if layer["block_k"]:
        config["BLOCK_SIZE_K"] = min(config["BLOCK_SIZE_K"], layer["block_k"])
    features = SERVING.features(layer)
    complete = with_defaults(config, features["is_amd"])
    if why_invalid(features, complete) is None:
        return config
    for stages in range(min(complete["num_stages"], _MAX_STAGES), 0, -1):
        shallower = complete | {"num_stages": stages}
        if why_invalid(features, shallower) is None:
            return shallower
    return None


def _predicted_rows(
    layers: Mapping[int, Layer], arch: str, solver: str, cache: ModelCache
) -> tuple[_Configs, list[str]]:
    """Return the model's pick for each layer, and its caveats as sentences."""
    rankings = cache.rank_many(arch, list(layers.values()), solver)
    rows = {}
    for m, ranking in zip(layers, rankings, strict=True):
        if ranking.reasons[0] is not None:
            raise InvalidInput(f"nothing is left to pick for {m} tokens: {ranking.reasons[0]}")
        rows[m] = dict(ranking.best)
    caveats = dict.fromkeys(caveat for ranking in rankings for caveat in ranking.caveats)
    return rows, [f"{caveat[0].upper()}{caveat[1:]}." for caveat in caveats]


def _sizes(name: FileName) -> dict[str, int]:
    if name.experts is None:
        return {"N": name.n, "K": name.k or 1}
    return {"experts": name.experts, "width": name.n}


def _variant(name: FileName) -> tuple[object, ...]:
    """Return all that a name says of its layer, apart from the sizes."""
    return name.dtype, name.block_n, name.block_k, name.per_channel, name.down


def _is_same_layer(other: FileName, name: FileName, gpu: Gpu) -> bool:
    """Say whether `other` is for the same layer on the same GPU, in either engine."""
    is_same_gpu = gpu_for(other.device) == gpu or other.device == name.device
    return is_same_gpu and _sizes(other) == _sizes(name) and _variant(other) == _variant(name)


def _distance(other: FileName, name: FileName, gpu: Gpu) -> tuple[float, ...]:
    """Return a key that sorts files by how unlike `name` they are. The GPU matters most."""
    other_gpu = gpu_for(other.device)
    sizes = zip(_sizes(other).values(), _sizes(name).values(), strict=True)
    return (
        not _is_same_layer(other, name, gpu),
        other_gpu.is_amd != gpu.is_amd,
        other_gpu.arch != gpu.arch,
        other_gpu != gpu,
        abs(math.log(other_gpu.tflops / gpu.tflops)),
        _variant(other) != _variant(name),
        sum(abs(math.log(other_size / size)) for other_size, size in sizes),
        other.device != name.device,
        other.engine != name.engine,
    )


def _differences(nearest: FileName, name: FileName, gpu: Gpu) -> list[str]:
    """Return notes that say how the layer differs from the nearest tuned file."""
    nearest_sizes = _sizes(nearest)
    differences = [
        f"{axis} {size} instead of {nearest_sizes[axis]}"
        for axis, size in _sizes(name).items()
        if size != nearest_sizes[axis]
    ]
    if _variant(nearest) != _variant(name):
        differences.append("another type or quantisation")
    if gpu_for(nearest.device) != gpu:
        differences.append("another GPU: no tuned file is of this one")
    return [
        f"The nearest in the training data is {_title(nearest)}.",
        f"Yours has {', '.join(differences)}.",
    ]


def _title(name: FileName) -> str:
    return f"{TITLES[name.engine]}'s {name}"
