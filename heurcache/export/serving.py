"""The rows of an engine's file: tuned ones where a model has them, and else its predictions."""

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
from heurcache.families.serving.launch import AMD_KEYS, KEYS, misfit, with_defaults
from heurcache.families.serving.layer import VLLM, Layer, gpu_for
from heurcache.formats.serving.files import Name, Rows
from heurcache.formats.serving.tuned import kept_files
from heurcache.model.model import network_of

# Those that the engines' own tuners search.
BATCH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)
_MOST_STAGES = 16


class Export(NamedTuple):
    """Every row passes the family's rules of launching. `notes` say where the rows came from."""

    rows: Rows
    notes: list[str]


def rows_for(name: Name, gpu: Gpu, cache: ModelCache) -> Export:
    """Raises `InvalidInput` if nothing that the model knows can run it."""
    arch = str(arch_of(gpu))
    model = cache.get_model(arch, name.solver)
    network = network_of(model)
    if network.family is not SERVING:
        raise InvalidInput(f"{model.path} was not learnt from vLLM's or SGLang's files")
    files = kept_files(network.metadata.provenance, str(model.path))
    nearest = min(files, key=lambda one: _distance(one, name, gpu), default=None)
    tuned = files[nearest] if nearest and _is_same(nearest, name, gpu) else {}
    known = name._replace(device=gpu.name if gpu == gpu_for(gpu.name) else arch)
    layers = {m: known.layer(m) for m in tuned or BATCH_SIZES}
    is_own = nearest is not None and nearest.engine == name.engine
    rows = {m: fitted for m, row in tuned.items() if (fitted := _fitted(row, layers[m], is_own))}
    notes = []
    if nearest and rows:
        notes.append(f"{len(rows)} rows are tuned ones, from {_told(nearest)}.")
        if changed := [
            str(m) for m in rows if any(rows[m].get(k) != tuned[m].get(k) for k in KEYS)
        ]:
            notes.append(
                f"Those of {some_of(changed, 6)} tokens were cut down to the scales' block or to "
                "the shared memory."
            )
    if missing := [m for m in layers if m not in rows]:
        rankings = cache.rank_many(arch, [layers[m] for m in missing], name.solver)
        for m, ranking in zip(missing, rankings, strict=True):
            if ranking.reasons[0] is not None:
                raise InvalidInput(f"nothing is left to pick for {m} tokens: {ranking.reasons[0]}")
            rows[m] = dict(ranking.best)
        notes.append(f"{len(missing)} rows are predictions, never timed on a GPU.")
        if tuned:
            notes.append("The tuned rows in their place could not be shown to launch.")
        elif nearest:
            notes += _how_far(nearest, name, gpu)
        caveats = dict.fromkeys(caveat for one in rankings for caveat in one.caveats)
        notes += [f"{caveat[0].upper()}{caveat[1:]}." for caveat in caveats]
    if name.engine == VLLM and name.dtype in ("int4_w4a16", "int8_w8a16"):
        rows = {m: row | {"SPLIT_K": 1} for m, row in rows.items()}  # Its grouped kernel needs one.
    return Export({m: rows[m] for m in layers}, notes)


def _fitted(row: Mapping[str, Any], layer: Layer, is_own: bool) -> dict[str, Any] | None:
    """Return a tuned row as this engine can launch it, if need be with less depth or stages."""
    if not is_own and (row.get("SPLIT_K", 1) > 1 or row.get("SWAP_AB")):
        return None
    config = {key: value for key, value in row.items() if is_own or key in KEYS + AMD_KEYS}
    config["BLOCK_SIZE_K"] = min(row["BLOCK_SIZE_K"], layer["block_k"] or row["BLOCK_SIZE_K"])
    features = SERVING.features(layer)
    whole = with_defaults(config, features["is_amd"])
    if misfit(features, whole) is None:
        return config
    fewer = (
        whole | {"num_stages": n} for n in range(min(whole["num_stages"], _MOST_STAGES), 0, -1)
    )
    return next((one for one in fewer if misfit(features, one) is None), None)


def _sizes(name: Name) -> dict[str, int]:
    if name.experts is None:
        return {"N": name.n, "K": name.k or 1}
    return {"experts": name.experts, "width": name.n}


def _kind(name: Name) -> tuple[object, ...]:
    return name.dtype, name.block_n, name.block_k, name.per_channel, name.down


def _is_same(other: Name, name: Name, gpu: Gpu) -> bool:
    is_same_gpu = gpu_for(other.device) == gpu or other.device == name.device
    return is_same_gpu and (_sizes(other), _kind(other)) == (_sizes(name), _kind(name))


def _distance(other: Name, name: Name, gpu: Gpu) -> tuple[float, ...]:
    theirs = gpu_for(other.device)
    sizes = zip(_sizes(other).values(), _sizes(name).values(), strict=True)
    return (
        not _is_same(other, name, gpu),
        theirs.is_amd != gpu.is_amd,
        theirs.arch != gpu.arch,
        theirs != gpu,
        abs(math.log(theirs.tflops / gpu.tflops)),
        _kind(other) != _kind(name),
        sum(abs(math.log(a / b)) for a, b in sizes),
        other.device != name.device,
        other.engine != name.engine,
    )


def _how_far(nearest: Name, name: Name, gpu: Gpu) -> list[str]:
    theirs = _sizes(nearest)
    gaps = [f"{k} {n} instead of {theirs[k]}" for k, n in _sizes(name).items() if n != theirs[k]]
    gaps += ["another type or quantisation"] * (_kind(nearest) != _kind(name))
    gaps += ["another GPU: no tuned file is of this one"] * (gpu_for(nearest.device) != gpu)
    return [
        f"The nearest in the training data is {_told(nearest)}.",
        f"Yours has {', '.join(gaps)}.",
    ]


def _told(name: Name) -> str:
    return f"{TITLES[name.engine]}'s {name}"
