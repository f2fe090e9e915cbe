"""Loading MIOpen's own model files.

MIOpen keeps a model as a set of files. TunaNet, which ranks solvers, has a network and metadata.
A two-tower model, which ranks one solver's configurations, has two encoders and metadata.
"""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from heurcache.errors import ModelCorrupt, ModelNotFound
from heurcache.formats.miopen.documents import blame, parse_document
from heurcache.formats.miopen.newer import EMBEDDINGS_SUFFIX, why_newer
from heurcache.model.build import assemble
from heurcache.model.metadata import Metadata, metadata_from_json
from heurcache.model.model import Model, load_model
from heurcache.model.package import Package, digest_of, read_file, unpack
from heurcache.model.recipes import config_recipe, input_recipe

SUFFIX = ".tn.model"
# KernelTuningNet's files are recognised only in order to say that they are not supported.
KERNEL_TUNING_NET_SUFFIX = ".ktn.model"
# The endings of all the files that MIOpen's models come in, whether or not we can read them.
ALL_SUFFIXES = (SUFFIX, KERNEL_TUNING_NET_SUFFIX, EMBEDDINGS_SUFFIX)

_TWO_TOWER_PARTS = ("input_encoder", "kernel_config_encoder", "metadata")
# Matches the name of any file of a set. Its groups are the arch and, if there is one, the solver.
SET_FILE = re.compile(
    rf"([a-z0-9]+)(?:_metadata|_(.+?)_(?:{'|'.join(_TWO_TOWER_PARTS)}))?{re.escape(SUFFIX)}"
)


class FileSet(NamedTuple):
    """The files of one model. `paths` lists its one or two networks, and then its metadata."""

    paths: tuple[Path, ...]
    arch: str
    solver: str | None


def load_miopen_model(paths: Sequence[Path], arch: str, solver: str | None) -> Model:
    """Load a set whose `paths` are in `FileSet`'s order. Raises `ModelCorrupt`."""
    package, digest = translate_set(FileSet(tuple(paths), arch, solver))
    return Model(package, paths[0], digest)


def load_any(path: Path) -> Model:
    """Load a `.hcm` file, or the set of MIOpen's files that `path` belongs to."""
    if path.name.endswith(ALL_SUFFIXES):
        return load_miopen_model(*set_of(path))
    return load_model(path)


def package_at(path: Path) -> tuple[Package, str]:
    """Return the content of the model that `load_any` would load, and its digest."""
    if path.name.endswith(ALL_SUFFIXES):
        return translate_set(set_of(path))
    data = read_file(path)
    return unpack(data), digest_of(data)


def set_of(path: Path) -> FileSet:
    """Return the whole set that `path` belongs to. Raises `ModelNotFound` or `ModelCorrupt`."""
    if path.name.endswith(KERNEL_TUNING_NET_SUFFIX):
        raise ModelNotFound(f"{path}: it is part of a KernelTuningNet, which is not supported")
    if refusal := why_newer(path):
        raise ModelCorrupt(refusal)
    match = SET_FILE.fullmatch(path.name)
    if match is None:
        raise ModelNotFound(
            f"{path}: only its name can tell its arch and solver, so it must be <arch>{SUFFIX}, "
            f"<arch>_metadata{SUFFIX} or <arch>_<solver>_<{'|'.join(_TWO_TOWER_PARTS)}>{SUFFIX}"
        )
    arch, solver = match.groups()
    if solver:
        stems = [f"{arch}_{solver}_{part}" for part in _TWO_TOWER_PARTS]
    else:
        stems = [arch, f"{arch}_metadata"]
    paths = tuple(path.with_name(stem + SUFFIX) for stem in stems)
    missing = [file.name for file in paths if not os.path.lexists(file)]
    if missing:
        raise ModelNotFound(
            f"{path.parent}: MIOpen's set of files is incomplete; missing: {', '.join(missing)}"
        )
    return FileSet(paths, arch, solver)


def translate_set(files: FileSet) -> tuple[Package, str]:
    """Translate a set into a package, and return that with the digest of the set's files."""
    # These modules import `onnx`, which is slow and is not needed to load a `.hcm` file.
    from heurcache.formats.miopen.fdeep import translate
    from heurcache.formats.miopen.translation import describe_tunanet, describe_two_tower

    contents = [read_file(path) for path in files.paths]
    towers = []
    for path, data in zip(files.paths[:-1], contents, strict=False):
        with blame(path):
            towers.append(translate(parse_document(data)))
    with blame(files.paths[-1]):
        document = parse_document(contents[-1])
        if files.solver is None:
            metadata, config_encoder = describe_tunanet(document, towers[0], files.arch)
        else:
            widths = towers[0].input_width, towers[1].input_width
            metadata = describe_two_tower(document, widths, files.arch, files.solver)
            config_encoder = towers[1].graph
        metadata = with_origin(metadata, document, [path.name for path in files.paths])
        return assemble(metadata, towers[0].graph, config_encoder), digest_of(*contents)


def with_origin(metadata: Metadata, document: Mapping[str, Any], names: list[str]) -> Metadata:
    """Record where a set came from, and check its metadata as that of a `.hcm` file is checked."""
    units = document.get("gpu", document).get("num_cu") or []
    if not isinstance(units, list):
        units = [units]
    provenance = {"data": names, "credit": "translated from MIOpen's model files"}
    if isinstance(document.get("generated_on"), str):
        provenance["generated_on"] = document["generated_on"]
    counts = [int(count) for count in units]
    metadata = metadata._replace(trained_compute_units=counts, provenance=provenance)
    checked = metadata_from_json(json.loads(json.dumps(metadata.to_json(), allow_nan=False)))
    # Building the recipes checks their options.
    input_recipe(checked.input)
    config_recipe(checked.config)
    return checked
