"""Making packages, with test vectors, of MIOpen's sets and of a user's own ONNX encoders."""

import json
import logging
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from heurcache._runtime.text import brief
from heurcache.devices.names import Arch, parse_arch
from heurcache.errors import InvalidInput, ModelCorrupt
from heurcache.families.conv.convolution import ROW_FIELDS
from heurcache.families.conv.problem import ConvProblem
from heurcache.formats.miopen.documents import blame, parse_document
from heurcache.formats.miopen.models import (
    SET_FILE,
    SUFFIX,
    FileSet,
    set_of,
    translate_set,
    with_origin,
)
from heurcache.formats.miopen.translation import RECIPE, describe_two_tower
from heurcache.model.build import assemble
from heurcache.model.metadata import Known, Metadata, metadata_from_json
from heurcache.model.package import METADATA, SCORER, Package, check_solver_name, read_file
from heurcache.model.recipes import config_recipe, input_recipe
from heurcache.model.recipes.plain import ConvRecipe
from heurcache.onnx_graph.reading import stated_widths
from heurcache.ranking.verification import with_checks

_log = logging.getLogger(__name__)

_MIOPEN_SUFFIXES = (SUFFIX, ".ktn.model")
_EXPECTED = (
    "Give files of MIOpen's (*.tn.model), or an input encoder, a config encoder, "
    "perhaps a scorer (*.onnx, in that order) and metadata (*.json)."
)
_CHECKED_CANDIDATES = 8
_CHECKED_PROBLEMS = (
    ConvProblem((32, 64, 56, 56), (128, 64, 3, 3), padding=1, dtype="fp16", layout="NHWC"),
    ConvProblem((8, 256, 28, 20), (512, 256, 1, 1), 2, direction="backward_data"),
    ConvProblem((2, 32, 9, 9), (64, 8, 3, 3), groups=4, dtype="bf16", direction="backward_weights"),
)


def packages_from(paths: Sequence[Path], arch: str | None, solver: str | None) -> list[Package]:
    """Return a package for each model in these files and folders.

    `arch` and `solver` choose among MIOpen's sets, and overrule a user's own metadata.
    """
    check_solver_name(solver)
    files = list(dict.fromkeys(file for path in paths for file in _files_at(path)))
    if all(file.name.endswith(_MIOPEN_SUFFIXES) for file in files):
        packages = [translate_set(one)[0] for one in _chosen_sets(files, arch, solver)]
    else:
        packages = [_own_package(files, arch, solver)]
    return [_with_test_vectors(_for_device(package, arch)) for package in packages]


def _files_at(path: Path) -> list[Path]:
    try:
        names = sorted(os.listdir(path))
    except NotADirectoryError:
        return [path]
    except OSError as error:
        raise InvalidInput(f"{path}: cannot read it: {error.strerror}") from error
    names = [name for name in names if not name.startswith(".")]
    wanted = [name for name in names if name.lower().endswith(".onnx")]
    if wanted:
        documents = [
            name for name in names if name.lower().endswith((".json", f"metadata{SUFFIX}"))
        ]
        wanted += [METADATA] if METADATA in documents else documents
    else:
        wanted = list(filter(SET_FILE.fullmatch, names))
        others = [name for name in names if name.endswith(_MIOPEN_SUFFIXES) and name not in wanted]
        if wanted and others:
            _log.warning("%s: passed over models that are not supported: %s", path, brief(others))
        wanted = wanted or others
    if not wanted:
        raise InvalidInput(f"{path}: nothing to pack in it. {_EXPECTED}")
    return [path / name for name in wanted]


def _chosen_sets(files: list[Path], arch: str | None, solver: str | None) -> list[FileSet]:
    name = arch and parse_arch(arch).name
    named = [
        file
        for file in files
        if (not name or file.name.startswith((f"{name}.", f"{name}_")))
        and (not solver or f"_{solver}_" in file.name)
    ]
    if not named:
        raise InvalidInput(
            f"no set for {' '.join(filter(None, (name, solver)))} among "
            f"{brief([file.name for file in files])}"
        )
    sets: dict[tuple[str, str | None], FileSet] = {}
    for one in map(set_of, named):
        if (first := sets.setdefault((one.arch, one.solver), one)) != one:
            raise InvalidInput(f"{first.paths[0]} and {one.paths[0]} would make the same file")
    return list(sets.values())


def _own_package(files: list[Path], arch: str | None, solver: str | None) -> Package:
    graphs = [file for file in files if file.suffix.lower() == ".onnx"]
    documents = [file for file in files if file not in graphs]
    if len(graphs) not in (2, 3) or len(documents) != 1:
        raise InvalidInput(f"cannot pack {brief([file.name for file in files])}. {_EXPECTED}")
    # Names that tell a graph's part count for more than the order, which a glob or a folder sorts.
    graphs.sort(key=lambda file: 2 * (SCORER[:5] in file.name) + ("config" in file.name.lower()))
    contents = [read_file(file) for file in graphs]
    widths = [_input_width(file, graph) for file, graph in zip(graphs, contents, strict=True)]
    data = read_file(documents[0])
    with blame(documents[0]):
        document = parse_document(data)
        arch = arch or document.get("arch") or document.get("gpu", {}).get("arch")
        solver = solver or document.get("solver") or document.get("solver_name")
        if not arch:
            raise ModelCorrupt('it names no "arch"; add one, or give --arch')
        name = parse_arch(arch).name
        if "kernel_str_mapping" in document:
            if not solver:
                raise ModelCorrupt("it has no solver_name; give --solver")
            metadata = describe_two_tower(document, (widths[0], widths[1]), name, solver)
            metadata = with_origin(metadata, document, [file.name for file in files])
        else:
            metadata = complete(document | {"arch": name, "solver": solver})
        for side, file, width in zip(
            (metadata.input, metadata.config), graphs, widths, strict=False
        ):
            takes_rows = side.recipe in ("conv-1", "fields-1", "one-hot-1")
            if takes_rows and width and width != len(side.params):
                raise ModelCorrupt(
                    f"it gives {file.name} a width of {len(side.params)} "
                    f"({brief(list(side.params))}), but that takes {width}"
                )
        return _for_device(assemble(metadata, *contents), arch)


def _input_width(file: Path, graph: bytes) -> int:
    """Return the width that a graph's first input states, or 0."""
    with blame(str(file)):
        return next(iter(stated_widths(graph)), None) or 0


def _for_device(package: Package, arch: str | None) -> Package:
    """`gfx942@80` makes a model for that count alone; `MI308X` only says what it learnt on."""
    device = parse_arch(arch) if arch else Arch(package.metadata.arch)
    metadata = package.metadata
    if arch and "@" in arch:
        metadata = metadata._replace(compute_units=device.compute_units)
    elif device.compute_units and not metadata.trained_compute_units:
        metadata = metadata._replace(trained_compute_units=[device.compute_units])
    return package._replace(metadata=metadata)


def _with_test_vectors(package: Package) -> Package:
    metadata = package.metadata
    if metadata.checks:
        return package
    problems: Sequence[Any] = _CHECKED_PROBLEMS
    if not isinstance(input_recipe(metadata.input), ConvRecipe):
        problems = [{name: 16 * (i + 2) for i, name in enumerate(metadata.input.params)}]
    package = with_checks(package, problems, _sample_candidates(metadata))
    for check in package.metadata.checks:
        if not all(map(math.isfinite, [*check["encoding"], *check.get("values", ())])):
            raise ModelCorrupt(f"the encoders give NaN or infinity for {brief(check['problem'])}")
    return package


def _sample_candidates(metadata: Metadata) -> list[Any]:
    samples: list[Any] = [known.name for known in metadata.candidates]
    if metadata.config.recipe == RECIPE:
        for kernel, positions in metadata.config.options["kernel_str_mapping"].items():
            samples.append(f"{kernel}<{', '.join(['32'] * len(positions))}>+2")
    elif metadata.config.recipe == "fields-1" and not samples:
        samples.append({name: 16 * (i + 1) for i, name in enumerate(metadata.config.params)})
    return samples[:_CHECKED_CANDIDATES]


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
